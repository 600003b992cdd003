"""Presents results as terminal tables, charts, Markdown and HTML, and writes the output directory."""
