"""Renders tables and text as Markdown."""

import re

from .formatting import Table


def render_table(table: Table) -> str:
    """Return the table, followed by a paragraph for each note."""
    alignments = [":--" if index < table.label_column_count else "--:" for index in range(len(table.header))]
    header, *rows = ([escape_text(text) for text in row] for row in (table.header, *table.rows))
    lines = "\n".join(f"| {' | '.join(row)} |" for row in (header, alignments, *rows))
    return "\n\n".join([lines, *map(escape_text, table.notes)])


def escape_text(text: str) -> str:
    """Escape `text` so that it renders literally on one line. Brackets form a link only before a parenthesis."""
    return re.sub(r"[\\`*_<>|&~$#!]|(?<=\])\(", r"\\\g<0>", " ".join(text.split()))
