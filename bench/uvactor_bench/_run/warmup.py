"""Warms a server up until its rate is steady."""

import time

from .._processes import Server
from ..load import LoadGenerator

#: Node.js needs over 100,000 requests to finish optimizing the JSON route.
JIT_WARMUP_REQUESTS = 120_000

_MAX_INTERVALS = 25
_STEADY_SPEEDUP = 1.05


def estimate_warmup_seconds(interval: float, min_requests: int) -> float:
    """Return the typical duration of `warm_up_server`."""
    return interval * (20 if min_requests else 4)


def warm_up_server(server: Server, generator: LoadGenerator, interval: float, min_requests: int = 0) -> None:
    """Run closed-loop intervals until one is less than 5% faster than the best before it.

    Continue until `min_requests` have been served, but stop after 25 intervals, or after twice their nominal
    time if slow replies prolong them. An `interval` of 0 skips the warm-up.
    """
    request_count = best_throughput = 0.0
    deadline = time.monotonic() + 2 * _MAX_INTERVALS * interval
    for _ in range(_MAX_INTERVALS if interval else 0):
        throughput = server.check_measurement(generator.measure_interval(interval)).throughput
        request_count += throughput * interval
        is_steady = throughput < _STEADY_SPEEDUP * best_throughput and request_count >= min_requests
        if is_steady or time.monotonic() > deadline:
            return
        best_throughput = max(best_throughput, throughput)
