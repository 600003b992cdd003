"""The detailed tables of each scenario and suite, and of the `load` command."""

from collections.abc import Iterable

from .._results.schema import SUBJECT, Cell, MetricResult, Results, ScenarioResult, SuiteResult
from .._results.statistics import estimate_median
from ..load import REDIRECT_WARNING, Measurement, find_highest_rate
from .formatting import SATURATION_MARK, SATURATION_NOTE, Table, format_estimate, format_number, format_ratio
from .metrics import (
    BANDWIDTH,
    CPU,
    GENERATOR_BUSY,
    LATENCY_METRICS,
    MEMORY,
    SEND_LAG,
    THROUGHPUT,
    estimate_advantage,
    get_primary_metric,
    is_generator_saturated,
)

_FIXED_RATE_NOTE = "Latency runs from the scheduled send time. A missed round did not achieve the rate."
_NOTES_BY_KIND = {
    "wrk": "wrk adds synthetic samples to its latencies, so only its throughput is comparable.",
    "stream": "Latency runs from connecting to the first echoed byte. A starved client received no byte during "
    "its 500 ms of writing. A reply is the echo of one write.",
    "connect": "Latency runs from connecting to the response, for 4 clients that reconnect for each request.",
    "rate": f"All servers get the same rate, a fraction of the better main peer's capacity. {_FIXED_RATE_NOTE}",
    "sweep": f"The load is a fraction of each server's own capacity. {_FIXED_RATE_NOTE}",
    "overload": "Requests are scheduled at twice each server's own capacity, so latency includes a growing queue "
    "in the generator. Compare throughput and memory.",
}
#: Known biases of a measurement, by scenario and server.
_CAVEATS = {
    ("durable", "workerd"): "workerd creates a database per key, and the warm-up ends before it has created all "
    "10,000. Its durable figures include that cost and understate its steady state; durable-hot-key excludes it.",
    ("http-stream", "fasthttp"): "fasthttp flushes a streamed body every 4 KiB, so it makes more system calls in "
    "http-stream than a server that coalesces the chunks.",
}  # fmt: skip
_UNPAIRED_NOTE = (
    "Some servers were measured in separate runs. Their ratios are unpaired and include machine drift."
)


def create_scenario_tables(scenario: ScenarioResult, results: Results) -> list[Table]:
    """Return the table of all cells, followed by any table specific to the scenario's kind."""
    tables = [create_cell_table(scenario)]
    if scenario.kind == "sweep":
        tables.append(_create_sweep_table(scenario, results.settings.p99_limit_ms))
    if scenario.kind == "wrk":
        tables += [
            create_cross_check_table(other, scenario) for other in results.scenarios if other.name == "http"
        ]
    return [table for table in tables if table.rows]


def create_cell_table(scenario: ScenarioResult) -> Table:
    """Return every cell of a scenario, as medians over the rounds."""
    subject, rows = _get_subject(scenario), []
    compared_metrics = [get_primary_metric(scenario), CPU]
    if compared_metrics[0] is THROUGHPUT and any(map(is_generator_saturated, scenario.cells)):
        compared_metrics.reverse()
    for cells in scenario.group_by_load().values():
        for cell in cells.values():
            row = _format_cell(scenario, cell)
            if len(scenario.servers) > 1 and scenario.kind != "sweep":
                for metric in compared_metrics:
                    is_comparable = subject in cells and cell.server != subject
                    advantage = metric.compare_cells(cells[subject], cell) if is_comparable else None
                    row[f"{subject}'s advantage in {metric.label}"] = format_ratio(advantage)
            rows.append(row)
    if scenario.kind == "sweep":  # a fraction is a different rate for each server, so group by server
        rows.sort(key=lambda row: scenario.servers.index(row["server"]))
    return Table(scenario.title, list(rows[0]), [list(row.values()) for row in rows], 2, _get_notes(scenario))


def _format_cell(scenario: ScenarioResult, cell: Cell) -> dict[str, str]:
    rate_metric = BANDWIDTH if scenario.kind == "stream" else THROUGHPUT
    row = {"connections": f"{cell.connections:,}", "server": cell.server}
    if cell.rate_fraction:
        row["load"] = f"{cell.rate_fraction:.0%}"
        row["missed rounds"] = str(sum(measurement.missed_rate for measurement in cell.rounds))
    mark = SATURATION_MARK if is_generator_saturated(cell) else ""
    row[rate_metric.label] = format_estimate(estimate_median(rate_metric.get_rounds(cell)), mark)
    row |= {
        metric.label: format_number(metric.get_median(cell)) for metric in (CPU, *LATENCY_METRICS, MEMORY)
    }
    if scenario.kind == "stream":
        starved_counts, client_counts = zip(*((m.starved, m.samples) for m in cell.rounds), strict=True)
        row["starved"] = f"{sum(starved_counts):,} of {sum(client_counts):,}"
    row[GENERATOR_BUSY.label] = f"{GENERATOR_BUSY.get_median(cell):.0%}"
    if cell.rate_fraction:
        row[SEND_LAG.label] = format_number(SEND_LAG.get_median(cell))
    return row


def _get_subject(scenario: ScenarioResult) -> str:
    """Return the server that the others are compared with."""
    return SUBJECT if SUBJECT in scenario.servers else scenario.servers[0]


def get_caveats(scenario: ScenarioResult) -> list[str]:
    """Return the known biases that affect the servers measured in `scenario`."""
    return [_CAVEATS[key] for server in scenario.servers if (key := (scenario.name, server)) in _CAVEATS]


def _get_notes(scenario: ScenarioResult) -> list[str]:
    notes = [_NOTES_BY_KIND[scenario.kind]] if scenario.kind in _NOTES_BY_KIND else []
    notes += get_caveats(scenario)
    if any(map(is_generator_saturated, scenario.cells)):
        notes.append(SATURATION_NOTE)
    if any(
        len({cell.run_index for cell in cells.values()}) > 1 for cells in scenario.group_by_load().values()
    ):
        notes.append(_UNPAIRED_NOTE)
    measurements = [measurement for cell in scenario.cells for measurement in cell.rounds]
    if count := sum(measurement.was_preempted for measurement in measurements):
        notes.append(
            f"Other processes preempted the generator in {count} of {len(measurements)} measurements."
        )
    if count := sum(measurement.has_short_window for measurement in measurements):
        notes.append(
            f"Mean latency exceeded a quarter of the window in {count} of {len(measurements)} measurements, "
            "so their throughput is coarse."
        )
    if count := sum(measurement.has_high_send_lag for measurement in measurements):
        notes.append(
            f"The generator's send lag was over half of p99 in {count} of {len(measurements)} measurements."
        )
    redirecting_servers = dict.fromkeys(
        cell.server for cell in scenario.cells for m in cell.rounds if m.redirected
    )
    return notes + [f"{server}: {REDIRECT_WARNING}." for server in redirecting_servers]


def _create_sweep_table(scenario: ScenarioResult, p99_limit_ms: float) -> Table:
    """Return the highest rate at which each server met `p99_limit_ms`."""
    sweeps: dict[tuple[int, str], list[Cell]] = {}
    for cell in scenario.cells:
        sweeps.setdefault((cell.connections, cell.server), []).append(cell)
    highest_rates = {
        key: [
            find_highest_rate(steps, p99_limit_ms)
            for steps in zip(*(cell.rounds for cell in cells), strict=False)
        ]
        for key, cells in sweeps.items()
    }
    subject, rows = _get_subject(scenario), []
    for (connections, server), rates in highest_rates.items():
        advantage = None
        if server != subject and (connections, subject) in sweeps:
            is_paired = sweeps[connections, subject][0].run_index == sweeps[connections, server][0].run_index
            advantage = estimate_advantage(highest_rates[connections, subject], rates, True, is_paired)
        rows.append(
            [f"{connections:,}", server, format_estimate(estimate_median(rates)), format_ratio(advantage)]
        )
    header = ["connections", "server", THROUGHPUT.label, f"{subject}'s advantage"]
    note = "The highest of the rates tried in each round, or 0 if none met the limit."
    return Table(f"Highest rate with p99 within {p99_limit_ms:g} ms", header, rows, 2, [note])


def create_cross_check_table(built_in: ScenarioResult, wrk: ScenarioResult) -> Table:
    """Compare the throughput that the built-in generator and wrk measured for the same load."""
    rows = []
    for level, cells in wrk.group_by_load().items():
        for server, wrk_cell in cells.items():
            if built_in_cell := built_in.group_by_load().get(level, {}).get(server):
                medians = (format_number(THROUGHPUT.get_median(cell)) for cell in (built_in_cell, wrk_cell))
                ratio = THROUGHPUT.compare_cells(built_in_cell, wrk_cell)
                rows.append([f"{wrk_cell.connections:,}", server, *medians, format_ratio(ratio)])
    header = ["connections", "server", "built-in", "wrk", "built-in / wrk"]
    return Table("Replies per second by generator", header, rows, 2)


def create_suite_table(suite: SuiteResult) -> Table:
    """Return every implementation's median, and the advantage of each uvactor variant over each peer."""
    names = dict.fromkeys(name for metric in suite.metrics for name in metric.rounds)
    subjects = [name for name in names if name.startswith(SUBJECT)]
    rows = []
    for metric in suite.metrics:
        labels = [metric.title, format_metric_label(metric)]
        for name, values in metric.rounds.items():
            advantages = [
                estimate_advantage(
                    metric.rounds[subject],
                    values,
                    metric.higher_is_better,
                    is_paired=metric.run_indexes.get(subject, 0) == metric.run_indexes.get(name, 0),
                )
                if name not in subjects and subject in metric.rounds
                else None
                for subject in subjects
            ]
            rows.append(
                [*labels, name, format_estimate(estimate_median(values)), *map(format_ratio, advantages)]
            )
            labels = ["", ""]
    header = ["workload", "metric", "implementation", "median", *(f"{name}'s advantage" for name in subjects)]
    is_unpaired = any(len({m.run_indexes.get(name, 0) for name in m.rounds}) > 1 for m in suite.metrics)
    notes = [_UNPAIRED_NOTE] if is_unpaired else []
    return Table(suite.title, header, rows, 3, notes + _describe_short_workloads(suite))


def _describe_short_workloads(suite: SuiteResult) -> list[str]:
    """Return a note for each workload that has fewer rounds than the others, and so a lower confidence."""
    round_counts = {metric.workload: min(map(len, metric.rounds.values())) for metric in suite.metrics}
    return [
        f"The {workload} workload has {count} rounds, so its confidence is "
        f"{estimate_median(range(count)).confidence:.0%}."
        for workload, count in round_counts.items()
        if count < max(round_counts.values())
    ]


def format_metric_label(metric: MetricResult) -> str:
    return f"{metric.metric}, {metric.unit}"


def create_measurement_table(title: str, measurements: Iterable[Measurement]) -> Table:
    """Return the output of `load`: one row per rate."""
    rows = [
        [
            format_number(m.rate) if m.rate else "closed loop",
            "≥" * m.lower_bound + format_number(m.throughput),
            *(format_number(metric.get_value(m) or 0) for metric in LATENCY_METRICS),
            f"{m.generator.busy:.0%}",
            format_number(m.generator.lag_p99_ms) if m.rate else "",
        ]
        for m in measurements
    ]
    header = ["rate", *(metric.label for metric in (THROUGHPUT, *LATENCY_METRICS, GENERATOR_BUSY, SEND_LAG))]
    column_count = len(header) if any(row[-1] for row in rows) else -1  # a closed loop has no send lag
    return Table(title, header[:column_count], [row[:column_count] for row in rows])
