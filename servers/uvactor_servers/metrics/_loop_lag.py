"""Measures event loop lag: how much later than scheduled a timer runs."""

import asyncio
import bisect
import time
import weakref
from contextvars import Context

from prometheus_client.core import HistogramMetricFamily

from ._histogram import create_histogram

_SAMPLE_INTERVAL = 0.1
_BUCKET_BOUNDS = (0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1.0, 2.5, 5.0, 10.0)


class LoopLagMonitor:
    """Samples the lag of the running loop into a histogram, from construction until it is garbage-collected."""

    def __init__(self) -> None:
        self._bucket_counts = [0] * (len(_BUCKET_BOUNDS) + 1)
        self._total_seconds = 0.0
        self._schedule_sample()

    def create_family(self) -> HistogramMetricFamily:
        """Return the histogram of all samples so far."""
        return create_histogram(
            "uvactor_event_loop_lag_seconds",
            "Delay of a timer that is scheduled every 0.1 s.",
            _BUCKET_BOUNDS,
            self._bucket_counts,
            self._total_seconds,
        )

    def _schedule_sample(self) -> None:
        reference, due_time = weakref.ref(self), time.monotonic() + _SAMPLE_INTERVAL

        def on_timer() -> None:
            if (monitor := reference()) is not None:
                monitor._record_sample(max(0.0, time.monotonic() - due_time))

        asyncio.get_running_loop().call_later(_SAMPLE_INTERVAL, on_timer, context=Context())

    def _record_sample(self, lag: float) -> None:
        self._bucket_counts[bisect.bisect_left(_BUCKET_BOUNDS, lag)] += 1
        self._total_seconds += lag
        self._schedule_sample()
