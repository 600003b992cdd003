"""The metrics of a cell, and the comparison of two cells."""

import statistics
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from .._results.schema import Cell, ScenarioResult
from .._results.statistics import Estimate, estimate_paired_ratio, estimate_unpaired_ratio
from ..load import Measurement


@dataclass(frozen=True)
class CellMetric:
    """One number of a measurement. `label` heads a table column, and `title` a chart."""

    label: str
    title: str
    get_value: Callable[[Measurement], float | None]
    higher_is_better: bool = False

    def get_rounds(self, cell: Cell) -> list[float]:
        return [self.get_value(measurement) or 0.0 for measurement in cell.rounds]

    def get_median(self, cell: Cell) -> float:
        return statistics.median(self.get_rounds(cell))

    def compare_cells(self, subject: Cell, peer: Cell) -> Estimate | None:
        """Return the advantage of `subject` over `peer`."""
        is_paired = subject.run_index == peer.run_index
        return estimate_advantage(
            self.get_rounds(subject), self.get_rounds(peer), self.higher_is_better, is_paired
        )


THROUGHPUT = CellMetric("replies/s", "Replies per second", lambda m: m.throughput, higher_is_better=True)
BANDWIDTH = CellMetric(
    "MB/s", "MB per second", lambda m: (m.bytes_per_second or 0) / 1e6, higher_is_better=True
)
MEAN = CellMetric("mean ms", "Mean latency (ms)", lambda m: m.latency_ms.mean)
P50 = CellMetric("p50 ms", "p50 latency (ms)", lambda m: m.latency_ms.p50)
P99 = CellMetric("p99 ms", "p99 latency (ms)", lambda m: m.latency_ms.p99)
P999 = CellMetric("p99.9 ms", "p99.9 latency (ms)", lambda m: m.latency_ms.p999)
MAXIMUM = CellMetric("max ms", "Maximum latency (ms)", lambda m: m.latency_ms.max)
CPU = CellMetric("CPU µs/reply", "Server CPU per reply (µs)", lambda m: m.server_cpu_us)
MEMORY = CellMetric("peak MB", "Peak memory (MB)", lambda m: m.server_memory_mb)
GENERATOR_BUSY = CellMetric("generator busy", "Generator utilization", lambda m: m.generator.busy)
SEND_LAG = CellMetric("lag p99 ms", "p99 send lag (ms)", lambda m: m.generator.lag_p99_ms)
FIRST_BYTE = CellMetric("first byte, mean ms", "Mean time to first byte (ms)", lambda m: m.latency_ms.mean)
LATENCY_METRICS = (MEAN, P50, P99, P999, MAXIMUM)


def get_primary_metric(scenario: ScenarioResult) -> CellMetric:
    """Return the metric by which a scenario ranks its servers."""
    return {"stream": FIRST_BYTE, "connect": FIRST_BYTE, "rate": P99, "sweep": P99}.get(
        scenario.kind, THROUGHPUT
    )


def is_generator_saturated(cell: Cell) -> bool:
    """Return True if the generator was over 90% busy in most rounds."""
    return 2 * sum(measurement.is_generator_saturated for measurement in cell.rounds) > len(cell.rounds)


def estimate_advantage(
    subject: Sequence[float], peer: Sequence[float], higher_is_better: bool, is_paired: bool
) -> Estimate | None:
    """Return how many times better `subject` is. Below 1 is a loss, in whichever direction the metric runs."""
    estimate_ratio = estimate_paired_ratio if is_paired else estimate_unpaired_ratio
    return estimate_ratio(subject, peer) if higher_is_better else estimate_ratio(peer, subject)
