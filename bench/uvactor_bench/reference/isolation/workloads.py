"""The handlers, round sizes and measurement that all implementations of this suite share."""

import json
import math
import os
import sys

lazy import numpy
lazy import numpy.typing

from uvactor_bench.reference.actors.rounds import Workloads, generate_timed_rounds, run_workload
from uvactor_bench.suite import SPARE_CPU

type Frame = numpy.typing.NDArray[numpy.uint8]

POOL_SIZE = 2
CPU_CALL_ITERATIONS = 100_000
_ROUND_SIZES = {
    "thread_tell": 10_000,
    "thread_ask": 2_000,
    "small_calls": 2_000,
    "large_array": 5,
    "cpu_bound": 40,
}
_DURATION = 1.0  # Seconds at scale 1.0.


def square_number(number: int) -> int:
    return number * number


def sum_squares(count: int) -> int:
    """Return the sum of the first `count` squares, computed in the interpreter."""
    total = 0
    for number in range(count):
        total += number * number
    return total


def create_frame() -> Frame:
    """Return one 1080p RGB video frame, which is 6.2 MB."""
    return numpy.zeros((1080, 1920, 3), numpy.uint8)


def increment_corners(frame: Frame) -> Frame:
    """Increment the first and the last byte, which lets the caller verify each round trip."""
    frame.flat[[0, -1]] += 1
    return frame


def measure_workload(workloads: Workloads) -> None:
    """Measure the workload that the command line names, and print its metrics."""
    name, scale = sys.argv[1], float(sys.argv[2])
    if not name.startswith("thread_") and sys.platform == "linux" and SPARE_CPU in os.environ:
        os.sched_setaffinity(0, os.sched_getaffinity(0) | {int(os.environ[SPARE_CPU])})
    metrics: dict[str, float] = {}
    # Below a scale of 0.1, one round of the full size would take longer than the whole measurement.
    round_size = math.ceil(_ROUND_SIZES[name] * min(1, 10 * scale))
    run_workload(workloads[name], generate_timed_rounds(round_size, _DURATION * scale, metrics))
    print(json.dumps(metrics))
