"""`uvactor-bench run`."""

from dataclasses import replace
from pathlib import Path

import click

from .._errors import BenchError
from .._processes import Command
from .._report.store import HTML_FILE, Checkpoint, check_output_directory, save_results
from .._report.summary import create_summary_table
from .._report.tables import create_scenario_tables, create_suite_table
from .._report.terminal import create_console, print_table
from .._results.merge import check_same_machine, merge_results
from .._results.schema import RESULTS_FILE, Results, read_results
from .._run.plan import Plan, TrafficOverrides
from .._run.provenance import describe_machine
from .._run.runner import Runner
from .._run.scenarios import DEFAULT, FULL, QUICK, SCENARIOS, SUITE_MODULES
from .options import (
    DIRECTORY,
    Number,
    add_load_options,
    p99_limit_option,
    parse_connection_counts,
    parse_named_commands,
)

_SCENARIO_NAMES = [*SCENARIOS, *SUITE_MODULES]


def _describe_defaults(setting: str) -> str:
    return "{:g}; quick {:g}; full {:g}".format(
        *(getattr(preset, setting) for preset in (DEFAULT, QUICK, FULL))
    )


def _split_names(ctx: click.Context, param: click.Parameter, values: tuple[str, ...]) -> tuple[str, ...]:
    return tuple(dict.fromkeys(name.strip() for value in values for name in value.split(",")))


@click.command("run")
@click.option("--quick", is_flag=True, help="A smoke test.")
@click.option("--full", is_flag=True, help="The published run: all peers, and nine rounds of one second.")
@click.option(
    "--scenario",
    "scenarios",
    multiple=True,
    metavar="NAME[,NAME...]",
    callback=_split_names,
    help=f"Run only these: {', '.join(_SCENARIO_NAMES)}. SUITE:WORKLOAD selects one workload of a suite.",
)
@click.option(
    "--server",
    "servers",
    multiple=True,
    metavar="NAME[,NAME...]",
    callback=_split_names,
    help="Measure only these servers or suite implementations.",
)
@click.option(
    "--add",
    "user_servers",
    multiple=True,
    metavar="NAME=COMMAND",
    callback=parse_named_commands,
    help="Also measure the server that COMMAND starts on 127.0.0.1:{port}.",
)
@click.option(
    "--out", "directory", type=DIRECTORY, default="results", show_default=True, help="The output directory."
)
@click.option("--append", is_flag=True, help="Add to the results that are stored in the output directory.")
@click.option("--no-report", is_flag=True, help="Write only results.json; `plot` writes the other files.")
@click.option("--rounds", type=click.IntRange(1, 100), help=f"[default: {_describe_defaults('rounds')}]")
@click.option(
    "--rounds-per-process",
    type=click.IntRange(1, 100),
    help=f"Rounds between restarts of the servers.  [default: {_describe_defaults('rounds_per_process')}]",
)
@click.option(
    "--scale",
    type=Number(0.001, 100),
    help=f"The size of suite workloads.  [default: {_describe_defaults('scale')}]",
)
@click.option(
    "--connections",
    "-c",
    "connection_counts",
    multiple=True,
    metavar="N[,N...]",
    callback=parse_connection_counts,
    help="[default: the scenario's]",
)
@add_load_options(
    _describe_defaults("duration"),
    f"Seconds in each warm-up interval; 0 for no warm-up.  [default: {_describe_defaults('warmup')}]",
)
@p99_limit_option
def run_benchmarks(
    quick: bool,
    full: bool,
    scenarios: tuple[str, ...],
    servers: tuple[str, ...],
    user_servers: dict[str, str],
    directory: Path,
    append: bool,
    no_report: bool,
    rounds: int | None,
    rounds_per_process: int | None,
    scale: float | None,
    connection_counts: list[int],
    duration: float | None,
    warmup: float | None,
    timeout: float,
    overrides: TrafficOverrides,
    p99_limit: float,
) -> None:
    """Start the servers, measure them in alternating rounds, and write results.json, charts and a report."""
    if quick and full:
        raise click.UsageError("give --quick or --full, not both")
    preset = QUICK if quick else FULL if full else DEFAULT
    preset = replace(
        preset,
        scenarios=scenarios or preset.scenarios,
        rounds=rounds or preset.rounds,
        rounds_per_process=rounds_per_process or preset.rounds_per_process,
        scale=scale or preset.scale,
        duration=duration or preset.duration,
        warmup=preset.warmup if warmup is None else warmup,
    )
    commands = {name: Command.from_shell_line(line) for name, line in user_servers.items()}
    plan = Plan(preset, timeout, p99_limit, servers, commands, connection_counts, overrides)
    plan.validate_names()
    check_output_directory(directory, _SCENARIO_NAMES)
    stored = read_results(directory) if append and (directory / RESULTS_FILE).exists() else None
    if stored:
        check_same_machine(stored, describe_machine())

    checkpoint = Checkpoint(directory)
    try:
        results = Runner(plan, create_console(stderr=True), directory).execute_plan(checkpoint.save_results)
        try:  # saved before printing, so that a closed pipe can't lose the run
            merged = merge_results(stored, results) if stored else results
            directory = save_results(merged, directory, not no_report, is_appended=stored is not None)
            checkpoint.remove_directory()
        finally:
            _print_results(results)
    finally:
        if checkpoint.directory:
            click.echo(f"The finished scenarios are in {checkpoint.directory / RESULTS_FILE}.", err=True)
    click.echo(
        f"\nWrote {directory / RESULTS_FILE}" + ("." if no_report else f", {HTML_FILE} and the charts.")
    )
    if results.has_failures:
        failed = dict.fromkeys(problem.server for problem in results.problems if problem.status == "failed")
        raise BenchError(f"failed: {', '.join(failed)}")


def _print_results(results: Results) -> None:
    tables = [table for scenario in results.scenarios for table in create_scenario_tables(scenario, results)]
    for table in (*tables, *map(create_suite_table, results.suites), create_summary_table(results)):
        if table.rows:
            print_table(table)
