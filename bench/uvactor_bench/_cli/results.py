"""`uvactor-bench plot` and `uvactor-bench compare`, which read stored results."""

from pathlib import Path

import click

from .._report.compare import create_comparison_table
from .._report.store import HTML_FILE, MARKDOWN_FILE, write_report
from .._report.terminal import print_table
from .._results.schema import read_results
from .options import DIRECTORY

_RESULTS_PATH = click.Path(path_type=Path)


@click.command("plot")
@click.argument("results", type=_RESULTS_PATH)
@click.option("--out", "directory", type=DIRECTORY, help="The output directory.  [default: that of RESULTS]")
def plot_results(results: Path, directory: Path | None) -> None:
    """Write the charts and reports of stored results."""
    directory = directory or (results if results.is_dir() else results.parent)
    write_report(read_results(results), directory)
    click.echo(f"Wrote {directory / HTML_FILE}, {MARKDOWN_FILE} and the charts.")


@click.command("compare")
@click.argument("old", type=_RESULTS_PATH)
@click.argument("new", type=_RESULTS_PATH)
def compare_runs(old: Path, new: Path) -> None:
    """Compare two stored runs."""
    print_table(create_comparison_table(read_results(old), read_results(new)))
