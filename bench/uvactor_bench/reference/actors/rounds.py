"""Sizes and measurement shared by the Python programs. channels.go and actors.erl use the same sizes.

A workload does its set-up, then runs `for count in rounds:` and performs `count` operations per iteration.
The iterator decides what is measured: time, memory or, in a test, nothing.
"""

import gc
import json
import sys
import time
from collections.abc import Callable, Coroutine, Iterable, Iterator, Mapping

import psutil
import uvloop

Rounds = Iterable[int]
Workloads = Mapping[str, Callable[[Rounds], object]]

RING_SIZE = 503
SUSPENDING_ACTOR_COUNT = 100
POOL_SIZE = 8
CALLER_COUNT = 50
TIMER_DELAY = 0.001
ROUND_SIZES = {
    "ring": 10_000,
    "tell": 10_000,
    "ask": 2_000,
    "ask_between": 2_000,
    "suspend": 10_000,
    "spawn": 1_000,
    "pool": 5_000,
    "timers": 10_000,
    "scopes": 1_000,
}
IDLE_ACTOR_COUNT = 40_000  # at scale 1.0
MIN_IDLE_ACTOR_COUNT = 10_000  # fewer would fit in memory that the allocator has already reserved


def check_result(actual: object, expected: object) -> None:
    """Raise `RuntimeError` unless the values are equal, so that no metric is reported for incorrect work."""
    if actual != expected:
        raise RuntimeError(f"the workload returned {actual!r}, expected {expected!r}")


def run_workload(workload: Callable[[Rounds], object], rounds: Rounds) -> None:
    """Run a workload to completion, on uvloop if it is a coroutine function."""
    result = workload(rounds)
    if isinstance(result, Coroutine):
        uvloop.run(result)


def generate_timed_rounds(count: int, seconds: float, metrics: dict[str, float]) -> Iterator[int]:
    """Yield one warm-up round, then rounds for `seconds`. Store the operations per second in `metrics`."""
    yield count
    operation_count, elapsed, start = 0, 0.0, time.perf_counter()
    while not operation_count or elapsed < seconds:
        yield count
        operation_count += count
        elapsed = time.perf_counter() - start
    metrics["rate"] = operation_count / elapsed


def generate_memory_round(count: int, metrics: dict[str, float]) -> Iterator[int]:
    """Yield one round. Store the growth of the resident set per operation in `metrics`."""
    process = psutil.Process()
    gc.collect()
    initial_size = process.memory_info().rss
    yield count
    gc.collect()
    metrics["memory"] = (process.memory_info().rss - initial_size) / count


def main(workloads: Workloads, max_idle_actor_count: int = sys.maxsize) -> None:
    """Measure the workload named on the command line, and print its metrics."""
    name, scale = sys.argv[1], float(sys.argv[2])
    metrics: dict[str, float] = {}
    if name == "memory":
        count = max(MIN_IDLE_ACTOR_COUNT, round(IDLE_ACTOR_COUNT * scale))
        rounds = generate_memory_round(min(count, max_idle_actor_count), metrics)
    else:
        rounds = generate_timed_rounds(ROUND_SIZES[name], scale, metrics)
    run_workload(workloads[name], rounds)
    print(json.dumps(metrics))
