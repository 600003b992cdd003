"""`uvactor-bench gate`."""

import sys
import tempfile
from pathlib import Path
from typing import TextIO

import click

from .._errors import BenchError, TargetFailed
from .._report.terminal import create_console, print_table
from .._run.plan import TrafficOverrides
from .._run.provenance import redact_output
from ..gate import (
    DEFAULT_LIMITS,
    Comparison,
    Gate,
    GateSettings,
    combine_verdicts,
    create_gate_table,
    encode_gate_json,
    parse_limits,
    prepare_user_targets,
    prepare_uvactor_targets,
    render_gate_markdown,
)
from .options import CONNECTION_COUNT, add_load_options


@click.command("gate")
@click.option("--base", required=True, metavar="REF", help="The commit to compare the working tree with.")
@click.option("--command", help="Starts your server on 127.0.0.1:{port}.  [default: uvactor's own servers]")
@click.option("--build", help="With --command: a shell command to run once in each tree first.")
@click.option("--path", "paths", multiple=True, help="With --command: a path to request. May be repeated.")
@click.option("--max-regression", default=DEFAULT_LIMITS, show_default=True, metavar="LIMITS")
@click.option("--connections", "-c", "connection_count", type=CONNECTION_COUNT, default=50, show_default=True)
@add_load_options(
    "0.16 to 1.2 per side and pair, depending on the server's rate",
    "Seconds of load on each new process before measuring.  [default: 1 with --command, else 0.05]",
    has_path_option=False,
)
@click.option("--json", "as_json", is_flag=True, help="Print one JSON object.")
@click.option(
    "--markdown",
    "markdown_file",
    type=click.File("a", encoding="utf-8", lazy=False),
    help="Append a summary to this file, such as $GITHUB_STEP_SUMMARY.",
)
def run_gate(
    base: str,
    command: str | None,
    build: str | None,
    paths: tuple[str, ...],
    max_regression: str,
    connection_count: int,
    duration: float | None,
    warmup: float | None,
    timeout: float,
    overrides: TrafficOverrides,
    as_json: bool,
    markdown_file: TextIO | None,
) -> None:
    """Compare the working tree's latency and CPU per reply with those of a base commit.

    Exits 1 on a regression or a failing server, and 2 if it can't start.
    """
    if (build or paths) and not command:
        raise click.UsageError("--build and --path need --command")
    if warmup is None:
        warmup = 1.0 if command else 0.05  # a user's server may have a JIT compiler
    log = create_console(stderr=True).out
    comparisons: list[Comparison] = []
    failure = None
    with tempfile.TemporaryDirectory(prefix="uvactor-gate-") as directory:
        try:
            limits = parse_limits(max_regression)
            if command:
                targets = prepare_user_targets(base, command, build, paths, Path(directory), log)
            else:
                targets = prepare_uvactor_targets(base, Path(directory), log)
            gate = Gate(GateSettings(connection_count, duration, warmup, timeout, overrides), log)
            comparisons = gate.compare_targets(targets, limits)
        except TargetFailed as error:
            failure = str(error)
        except BenchError as error:
            raise click.UsageError(str(error)) from None
    verdict = "fail" if failure else combine_verdicts(comparisons)
    if markdown_file:
        markdown_file.write(render_gate_markdown(verdict, comparisons, failure and redact_output(failure)))
    if as_json:
        click.echo(encode_gate_json(verdict, comparisons, failure))
    elif failure:
        click.echo(f"{failure}\n{verdict}")
    else:
        print_table(create_gate_table(comparisons))
        click.echo(verdict)
    sys.exit(int(verdict == "fail"))
