"""The summary table: uvactor's advantage over Node.js, Go and the fastest other peer in every scenario."""

from collections.abc import Iterator, Mapping

from .._results.schema import MAIN_PEERS, SUBJECT, Cell, Results, ScenarioResult
from .formatting import SATURATION_MARK, SATURATION_NOTE, Table, format_number, format_ratio
from .metrics import CPU, THROUGHPUT, CellMetric, get_primary_metric, is_generator_saturated
from .tables import get_caveats

_HEADER = [
    "scenario", "connections", "metric", SUBJECT, *(f"over {peer}" for peer in MAIN_PEERS),
    "best other peer", "over that peer",
]  # fmt: skip


def create_summary_table(results: Results) -> Table:
    """Compare the servers at the lowest and the highest load level of each scenario."""
    rows = [
        row for scenario in results.scenarios if scenario.kind != "sweep" for row in _create_rows(scenario)
    ]
    notes = [
        f"A ratio above 1 is a win for {SUBJECT}, and below 1 a loss. A tie is an interval that includes 1."
    ]
    if any(SATURATION_MARK in text for row in rows for text in row):
        notes.append(SATURATION_NOTE)
    notes += [caveat for scenario in results.scenarios for caveat in get_caveats(scenario)]
    used = [index for index in range(len(_HEADER)) if any(row[index] for row in rows)]
    header, *rows = ([row[index] for index in used] for row in (_HEADER, *rows))
    return Table("Summary", header, rows, 3, notes)


def _create_rows(scenario: ScenarioResult) -> Iterator[list[str]]:
    levels = [cells for cells in scenario.group_by_load().values() if SUBJECT in cells and len(cells) > 1]
    primary_metric = get_primary_metric(scenario)
    for cells in levels[:1] + levels[1:][-1:] if len(levels) > 3 else levels:
        if primary_metric is THROUGHPUT and any(map(is_generator_saturated, cells.values())):
            yield _create_row(scenario, cells, CPU)
        yield _create_row(scenario, cells, primary_metric)


def _create_row(scenario: ScenarioResult, cells: Mapping[str, Cell], metric: CellMetric) -> list[str]:
    subject = cells[SUBJECT]

    def get_mark(cell: Cell) -> str:
        return SATURATION_MARK if metric is not CPU and is_generator_saturated(cell) else ""

    def format_advantage(peer: Cell | None) -> str:
        return format_ratio(metric.compare_cells(subject, peer)) + get_mark(peer) if peer else ""

    others = [cell for name, cell in cells.items() if name not in (SUBJECT, *MAIN_PEERS)]
    best_other = (max if metric.higher_is_better else min)(others, key=metric.get_median, default=None)
    return [
        scenario.name,
        f"{subject.connections:,}",
        metric.label,
        format_number(metric.get_median(subject)) + get_mark(subject),
        *(format_advantage(cells.get(peer)) for peer in MAIN_PEERS),
        best_other.server if best_other else "",
        format_advantage(best_other),
    ]
