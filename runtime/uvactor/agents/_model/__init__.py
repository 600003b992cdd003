"""The Chat Completions client."""
