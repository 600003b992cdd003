"""The `uvactor-bench` command group. Each subcommand parses its arguments in its own module."""

import click

from .._errors import BenchError
from .gate import run_gate
from .load import load_server
from .results import compare_runs, plot_results
from .run import run_benchmarks


class _ErrorReportingGroup(click.Group):
    def invoke(self, ctx: click.Context) -> object:
        try:
            return super().invoke(ctx)
        except BenchError as error:
            raise click.ClickException(str(error)) from None


@click.group(
    cls=_ErrorReportingGroup,
    commands=[run_benchmarks, load_server, run_gate, plot_results, compare_runs],
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 110},
)
@click.version_option(package_name="uvactor")
def cli() -> None:
    """Load TCP, HTTP and WebSocket servers, compare them, and detect regressions."""
