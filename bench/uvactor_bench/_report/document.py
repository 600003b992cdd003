"""The Markdown report, and the self-contained HTML page that is rendered from it."""

import textwrap
from base64 import b64encode
from collections.abc import Collection, Iterator, Mapping
from importlib.resources import files

from markdown_it import MarkdownIt

from .._results.schema import Results, RunInfo, ScenarioResult, SuiteResult
from .._results.statistics import estimate_median
from .markdown import escape_text, render_table
from .summary import create_summary_table
from .tables import create_scenario_tables, create_suite_table

HEADLINE_CHART = "headline.png"
_TITLE = "uvactor benchmarks"


def get_chart_name(result: ScenarioResult | SuiteResult) -> str:
    return f"{result.name}.png"


def render_markdown(results: Results, chart_names: Collection[str]) -> str:
    return "\n\n".join(_generate_blocks(results, chart_names)) + "\n"


def render_html(markdown: str, charts: Mapping[str, bytes]) -> str:
    """Convert the Markdown report to a page with the charts embedded."""
    body = MarkdownIt("commonmark", {"html": False}).enable("table").render(markdown)
    for name, image in charts.items():
        body = body.replace(
            f'<img src="{name}"', f'<img src="data:image/png;base64,{b64encode(image).decode()}"'
        )
    style = files(__package__).joinpath("report.css").read_text(encoding="utf-8")
    return (
        '<!doctype html>\n<html lang="en">\n<meta charset="utf-8">\n'
        '<meta name="viewport" content="width=device-width, initial-scale=1">\n'
        f"<title>{_TITLE}</title>\n<style>\n{style}</style>\n{body}</html>\n"
    )


def _generate_blocks(results: Results, chart_names: Collection[str]) -> Iterator[str]:
    yield f"# {_TITLE}"
    yield "\n".join(f"- **{label}:** {escape_text(text)}" for label, text in _describe_setup(results).items())
    if HEADLINE_CHART in chart_names:
        yield f"![Throughput and p99 latency by connection count]({HEADLINE_CHART})"
    if (summary := create_summary_table(results)).rows:
        yield f"## {summary.title}"
        yield render_table(summary)
    yield from _generate_problem_blocks(results)
    for scenario in results.scenarios:
        yield from _generate_heading(scenario, results, {cell.run_index for cell in scenario.cells})
        cell_table, *other_tables = create_scenario_tables(scenario, results)
        yield render_table(cell_table)
        for table in other_tables:
            yield f"### {escape_text(table.title)}"
            yield render_table(table)
    for suite in results.suites:
        run_indexes = {metric.run_indexes.get(name, 0) for metric in suite.metrics for name in metric.rounds}
        yield from _generate_heading(suite, results, run_indexes)
        yield render_table(create_suite_table(suite))


def _generate_heading(
    result: ScenarioResult | SuiteResult, results: Results, run_indexes: set[int]
) -> Iterator[str]:
    yield f"## {escape_text(result.title)} (`{result.name}`)"
    if results.appended_runs:
        yield f"Measured in run {', '.join(str(index + 1) for index in sorted(run_indexes))}."
    yield f"![Charts of {result.name}]({get_chart_name(result)})"


def _describe_setup(results: Results) -> dict[str, str]:
    machine = results.machine
    pinning = "server and generator on separate cores" if machine.pinned else "processes not pinned to cores"
    return {
        "Machine": f"{machine.cpu}, {machine.cores} cores, {machine.memory_gb:g} GiB, {machine.system}; {pinning}",
        "Versions": ", ".join(f"{name} {version}" for name, version in results.versions.items()),
        "Statistics": "Values are medians over alternating rounds, and ratios are taken within each round. "
        "Brackets are confidence intervals.",
        **{
            f"Run {number}" if results.appended_runs else "Run": _describe_run(run)
            for number, run in enumerate(results.runs, 1)
        },
    }


def _describe_run(run: RunInfo) -> str:
    settings = run.settings
    text = (
        f"{run.created:%Y-%m-%d %H:%M} UTC, {'compiled' if run.compiled else 'interpreted'} build of commit "
        f"{run.commit or 'unknown'}. Rounds: {settings.rounds} of {settings.duration:g} s, "
        f"{min(settings.rounds_per_process, settings.rounds)} per server process. Suite scale: {settings.scale:g}."
    )
    if settings.rounds > 1:
        text += f" Confidence: {estimate_median(range(settings.rounds)).confidence:.0%}."
    if settings.preset == "quick":
        text += " A quick run is a smoke test, too short to quote."
    return text


def _generate_problem_blocks(results: Results) -> Iterator[str]:
    scenarios_by_problem: dict[tuple[str, str, str], list[str]] = {}
    for problem in results.problems:
        scenarios_by_problem.setdefault((problem.server, problem.status, problem.message), []).append(
            problem.scenario
        )
    if scenarios_by_problem:
        yield "## Not measured"
    for (server, status, message), scenarios in scenarios_by_problem.items():
        yield f"**{escape_text(server)}: {status}** in {escape_text(', '.join(scenarios))}"
        yield textwrap.indent("\n".join(message.splitlines()), "    ")
