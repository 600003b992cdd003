"""The result of one measurement interval. The field names are the keys of results.json and `load --json`."""

from collections.abc import Iterable, Mapping
from typing import Annotated, Protocol, Self

from hdrh.histogram import HdrHistogram
from msgspec import Meta, Struct

from ._connection_pool import HistogramCounts

#: The percentiles of `Latency.spectrum`, evenly spaced on the axis of the percentile chart.
PERCENTILES = (0.0, 25.0, 50.0, 75.0, 90.0, 95.0, 98.0, 99.0, 99.5, 99.8, 99.9, 99.95, 99.99)

REDIRECT_WARNING = "the replies are redirects, which aren't followed; check the path and its trailing slash"

_SATURATION_THRESHOLD = 0.9
_MAX_PREEMPTED_FRACTION = 0.2
_MIN_ACHIEVED_RATE_FRACTION = 0.97  # replies that cross the window's edges lower the measured rate slightly

NonNegative = Annotated[float, Meta(ge=0)]


class ResourceMeter(Protocol):
    """Reads the resource usage of the server under test."""

    def get_cpu_seconds(self) -> float: ...

    def get_peak_memory_mb(self) -> float: ...


class Latency(Struct, frozen=True):
    """A latency distribution, in milliseconds."""

    mean: NonNegative
    p50: NonNegative
    p99: NonNegative
    p999: NonNegative
    max: NonNegative
    spectrum: Annotated[list[NonNegative], Meta(min_length=len(PERCENTILES), max_length=len(PERCENTILES))]

    @classmethod
    def from_percentiles(cls, values: Mapping[float, float], mean: float, maximum: float) -> Self:
        """Convert from nanoseconds. `values` has an entry for each of `PERCENTILES`."""
        ms = {percentile: round(min(values[percentile], maximum) / 1e6, 4) for percentile in PERCENTILES}
        return cls(round(mean / 1e6, 4), ms[50], ms[99], ms[99.9], round(maximum / 1e6, 4), [*ms.values()])

    @classmethod
    def from_histograms(cls, histograms: Iterable[HistogramCounts]) -> Self:
        """Merge the histograms of the generator processes."""
        all_counts, totals, maximums = zip(*histograms, strict=True)
        if not any(all_counts):
            return cls.from_percentiles(dict.fromkeys(PERCENTILES, 0.0), 0, 0)
        merged = HdrHistogram(64, max(*maximums, 1 << 20), 3)
        for counts in all_counts:
            for value, count in counts.items():
                merged.record_value(value, count)
        values = merged.get_percentile_to_value_dict(PERCENTILES)
        return cls.from_percentiles(values, sum(totals) / merged.get_total_count(), max(maximums))


class GeneratorUsage(Struct, frozen=True):
    """The utilization of the busiest generator process, and its send lag at a fixed rate."""

    cpu: NonNegative
    busy: NonNegative
    lag_p99_ms: NonNegative = 0.0
    lag_max_ms: NonNegative = 0.0


class Measurement(Struct, kw_only=True):
    """The metrics of one measurement interval. They are valid only if `errors` is 0."""

    connections: int
    seconds: Annotated[float, Meta(gt=0)]
    throughput: NonNegative
    samples: int
    latency_ms: Latency
    generator: GeneratorUsage
    errors: int = 0
    causes: dict[str, int] = {}
    first_invalid_reply: str = ""
    status_counts: dict[int, int] = {}
    rate: NonNegative | None = None
    unsent: int = 0
    starved: int = 0
    reconnects: int = 0
    redirected: bool = False
    bytes_per_second: NonNegative | None = None
    server_cpu_us: NonNegative | None = None
    server_busy: NonNegative | None = None
    server_memory_mb: NonNegative | None = None
    lower_bound: bool = False

    def __post_init__(self) -> None:
        self.lower_bound = self.is_generator_saturated and self.generator.busy >= (self.server_busy or 0)

    @property
    def is_generator_saturated(self) -> bool:
        """True if the generator was at least 90% busy, unless it achieved a fixed rate regardless."""
        return (self.rate is None or self.missed_rate) and self.generator.busy >= _SATURATION_THRESHOLD

    @property
    def missed_rate(self) -> bool:
        """True if a fixed rate was requested and not achieved."""
        if self.rate is None:
            return False
        return self.unsent > 0 or self.throughput + 1 / self.seconds < _MIN_ACHIEVED_RATE_FRACTION * self.rate

    @property
    def was_preempted(self) -> bool:
        """True if the generator was runnable but not running for a significant part of the interval."""
        return self.generator.busy - self.generator.cpu > _MAX_PREEMPTED_FRACTION

    @property
    def has_high_send_lag(self) -> bool:
        """True if the generator's send lag is a significant part of p99."""
        return self.generator.lag_p99_ms > max(0.5, self.latency_ms.p99 / 2)

    @property
    def has_short_window(self) -> bool:
        """True if a closed loop's window is under four mean latencies, which makes its throughput coarse."""
        return self.rate is None and self.latency_ms.mean / 1000 > self.seconds / 4

    def describe_errors(self) -> str:
        """Return the error counts and the first invalid reply, on one line."""
        parts = [f"{cause} ({count:,}x)" for cause, count in self.causes.items()]
        if self.first_invalid_reply:
            parts.append(f"received {self.first_invalid_reply}")
        return "; ".join(parts)

    def get_warnings(self) -> list[str]:
        """Return the conditions that limit how far the metrics can be trusted."""
        warnings = [REDIRECT_WARNING] if self.redirected else []
        if self.missed_rate:
            unsent = f", and {self.unsent:,} requests were never sent" if self.unsent else ""
            warnings.append(f"missed the rate: {self.throughput:,.0f} of {self.rate:,.0f} per second{unsent}")
        if self.lower_bound:
            warnings.append(
                "the generator was saturated, so the throughput is a lower bound; try --processes"
            )
        if self.has_high_send_lag:
            lag = self.generator.lag_p99_ms
            warnings.append(f"the generator's send lag was {lag:.2f} ms at p99; run it on a dedicated core")
        if self.has_short_window:
            warnings.append("mean latency exceeds a quarter of the window; increase --duration")
        if self.was_preempted:
            warnings.append("other processes preempted the generator; measure on an idle machine")
        if self.starved:
            warnings.append(f"{self.starved:,} of {self.samples:,} clients received no byte while writing")
        if self.reconnects:
            warnings.append(
                f"the server closed {self.reconnects:,} connections gracefully; they were reopened"
            )
        return warnings
