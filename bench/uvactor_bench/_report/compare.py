"""Compares two stored runs."""

from collections.abc import Iterator
from statistics import median

from .._errors import BenchError
from .._results.schema import Results
from .._results.statistics import Estimate, estimate_unpaired_ratio
from .formatting import Table, format_number, format_ratio
from .metrics import CPU, P99, get_primary_metric
from .tables import format_metric_label

type SeriesKey = tuple[str, str, str, str]  # scenario, load, server, metric

_MIN_CONFIDENCE = 0.9


def create_comparison_table(old: Results, new: Results) -> Table:
    """Return the ratio of every metric that both runs have. Raise `BenchError` if there is none."""
    old_series, new_series = dict(_iterate_series(old)), dict(_iterate_series(new))
    rows = []
    for key, (new_values, higher_is_better) in new_series.items():
        if key in old_series:
            old_values = old_series[key][0]
            ratio = estimate_unpaired_ratio(new_values, old_values)
            medians = format_number(median(old_values)), format_number(median(new_values))
            rows.append([*key, *medians, format_ratio(ratio), _classify_change(ratio, higher_is_better)])
    if not rows:
        raise BenchError("the two runs have no measurement in common")
    notes = [
        "Separate runs also differ by the machine's drift: use the peers' rows as the control.",
        "By chance alone, up to one row in ten is classified as better or worse.",
    ]
    if unmatched_count := len(old_series.keys() ^ new_series.keys()):
        notes.append(f"{unmatched_count} metrics are in only one of the runs.")
    if old.machine != new.machine:
        notes.append("The runs are from different machines, so the ratios don't isolate the code.")
    if old.compiled != new.compiled:
        notes.append("One run used the compiled build, and the other the interpreted build.")
    if (old.settings.duration, old.settings.warmup) != (new.settings.duration, new.settings.warmup):
        notes.append("The runs differ in --duration or --warmup.")
    if old.settings.scale != new.settings.scale and old.suites and new.suites:
        notes.append("The runs differ in --scale.")
    header = ["scenario", "load", "server", "metric", "old", "new", "new / old", "change"]
    return Table("New run compared with old run", header, rows, 4, notes)


def _classify_change(ratio: Estimate | None, higher_is_better: bool) -> str:
    if ratio is None:
        return ""
    if ratio.confidence < _MIN_CONFIDENCE:
        return "too few rounds"
    if ratio.low <= 1 <= ratio.high:
        return "within noise"
    return "better" if (ratio.value > 1) == higher_is_better else "worse"


def _iterate_series(results: Results) -> Iterator[tuple[SeriesKey, tuple[list[float], bool]]]:
    for scenario in results.scenarios:
        for cell in scenario.cells:
            load = f"{cell.connections:,} connections" + (
                f" at {cell.rate_fraction:.0%}" if cell.rate_fraction else ""
            )
            for metric in dict.fromkeys((get_primary_metric(scenario), P99, CPU)):
                # Keyed by title, which changes when --size or --path changes the traffic.
                key = (scenario.title, load, cell.server, metric.label)
                yield key, (metric.get_rounds(cell), metric.higher_is_better)
    for suite in results.suites:
        for result in suite.metrics:
            for name, values in result.rounds.items():
                key = (suite.name, result.workload, name, format_metric_label(result))
                yield key, (values, result.higher_is_better)
