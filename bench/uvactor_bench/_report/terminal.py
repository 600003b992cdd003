"""Prints tables to the terminal."""

import rich.box
import rich.table
from rich.console import Console

from .formatting import Table


def create_console(stderr: bool = False) -> Console:
    """Return a console that doesn't interpret markup or emoji codes."""
    return Console(stderr=stderr, markup=False, highlight=False, emoji=False, log_path=False)


def print_table(table: Table) -> None:
    output = rich.table.Table(
        box=rich.box.SIMPLE_HEAD, pad_edge=False, show_edge=False, collapse_padding=True
    )
    for index, heading in enumerate(table.header):
        # A heading may wrap, but a value is never truncated, even if the terminal must wrap the line.
        width = max(len(text) for text in [*heading.split(), *(row[index] for row in table.rows)])
        output.add_column(
            heading, justify="left" if index < table.label_column_count else "right", width=width
        )
    for row in table.rows:
        output.add_row(*row)
    console = create_console()
    console.width = 1000
    console.print(f"\n{table.title}", style="bold")
    console.print(output)
    for note in table.notes:
        console.print(note, style="dim")
