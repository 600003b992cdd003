"""The generator's interface: runs measurement intervals and summarizes their counters."""

import time
from collections import Counter
from collections.abc import Iterable, Mapping
from contextlib import ExitStack
from typing import Self

from .._errors import EmptyWindow
from ._connection_pool import ConnectionPool, raise_descriptor_limit
from ._measurement import GeneratorUsage, Latency, Measurement, ResourceMeter
from ._traffic import Endpoint, Http, Traffic, WebSocketEcho
from ._worker_pools import IntervalRunner, open_worker_pools

#: The rates of a sweep, as fractions of the server's closed-loop throughput.
SWEEP_FRACTIONS = (0.25, 0.5, 0.7, 0.85, 1.0)


class LoadGenerator:
    """A context manager that holds `connection_count` connections. `timeout` applies to each reply."""

    def __init__(
        self,
        endpoint: Endpoint,
        traffic: Traffic,
        connection_count: int,
        timeout: float = 5.0,
        process_count: int = 1,
    ) -> None:
        self._pool_arguments = endpoint, traffic, connection_count, timeout
        self._traffic = traffic
        self._connection_count = connection_count
        # A broadcast is synchronized across all connections, so it needs a single process.
        is_broadcast = isinstance(traffic, WebSocketEcho) and traffic.broadcast
        self._process_count = 1 if is_broadcast else min(process_count, connection_count)
        self._exit_stack = ExitStack()

    def __enter__(self) -> Self:
        raise_descriptor_limit(self._connection_count)
        self._run_interval: IntervalRunner
        if self._process_count > 1:
            pools = open_worker_pools(*self._pool_arguments, self._process_count)
            self._run_interval = self._exit_stack.enter_context(pools)
        else:
            pool = self._exit_stack.enter_context(ConnectionPool(*self._pool_arguments))
            self._run_interval = lambda *arguments: [pool.run_interval(*arguments)]
        return self

    def __exit__(self, *exc_info: object) -> None:
        self._exit_stack.close()

    def measure_interval(
        self,
        duration: float,
        warmup: float = 0.0,
        rate: float | None = None,
        meter: ResourceMeter | None = None,
    ) -> Measurement:
        """Run a closed loop, or `rate` requests per second in total. After an error, send nothing."""
        readings: list[tuple[float, float]] = []

        def read_clocks() -> None:
            readings.append((time.perf_counter(), meter.get_cpu_seconds() if meter else 0.0))

        samples = self._run_interval(duration, warmup, rate, read_clocks)
        read_clocks()
        elapsed = max(readings[-1][0] - readings[0][0], duration)
        server_cpu = readings[-1][1] - readings[0][1]
        error_counts = _sum_counts(sample.error_counts for sample in samples)
        sample_count = sum(sum(sample.latency[0].values()) for sample in samples)
        if not sample_count and not error_counts:
            raise EmptyWindow(f"no request was sent in the {duration:g} s window; increase --duration")
        status_counts = _sum_counts(sample.status_counts for sample in samples)
        send_lag = Latency.from_histograms(sample.send_lag for sample in samples)
        throughput = sum(sample.window_reply_count for sample in samples) / duration
        reply_count = sum(sample.window_reply_count + sample.drain_reply_count for sample in samples)
        busy = max(0.0, 1 - min(sample.idle_seconds for sample in samples) / duration)
        return Measurement(
            connections=self._connection_count,
            seconds=duration,
            throughput=round(throughput, 2),
            samples=sample_count,
            latency_ms=Latency.from_histograms(sample.latency for sample in samples),
            generator=GeneratorUsage(
                cpu=round(max(sample.cpu_seconds for sample in samples) / elapsed, 3),
                busy=0.0 if error_counts else round(busy, 3),
                lag_p99_ms=send_lag.p99,
                lag_max_ms=send_lag.max,
            ),
            errors=sum(error_counts.values()),
            causes=error_counts,
            first_invalid_reply=next(filter(None, (sample.first_invalid_reply for sample in samples)), ""),
            status_counts=status_counts,
            rate=rate,
            unsent=sum(sample.unsent_count for sample in samples),
            starved=sum(sample.starved_count for sample in samples),
            reconnects=sum(sample.reconnect_count for sample in samples),
            redirected=any(300 <= status < 400 and status != 304 for status in status_counts),
            bytes_per_second=None
            if isinstance(self._traffic, Http)
            else round(throughput * self._traffic.size),
            server_cpu_us=round(1e6 * server_cpu / reply_count, 3) if meter and reply_count else None,
            server_busy=round(server_cpu / elapsed, 3) if meter else None,
            server_memory_mb=meter.get_peak_memory_mb() if meter else None,
        )


def find_highest_rate(sweep: Iterable[Measurement], p99_limit_ms: float) -> float:
    """Return the highest throughput among the steps that met their rate and `p99_limit_ms`, or 0."""
    passed = (step for step in sweep if not step.missed_rate and step.latency_ms.p99 <= p99_limit_ms)
    return max((step.throughput for step in passed), default=0.0)


def _sum_counts[Key: (int, str)](counters: Iterable[Mapping[Key, int]]) -> dict[Key, int]:
    total: Counter[Key] = Counter()
    for counter in counters:
        total.update(counter)
    return dict(total)
