"""Process-wide counters of the entities, for metrics."""

from bisect import bisect_left
from copy import deepcopy
from typing import ClassVar, Final

import msgspec


class Statistics(msgspec.Struct):
    """Totals over all the stores that this process has opened.

    Each histogram has one count per upper bound, and a last one for larger values. They are not cumulative.
    """

    COMMIT_SECONDS_BOUNDS: ClassVar[tuple[float, ...]] = (0.0005, 0.001, 0.0025, 0.005, 0.01, 0.025, 0.1, 1.0)
    BATCH_SIZE_BOUNDS: ClassVar[tuple[int, ...]] = (1, 4, 16, 64, 256, 1024)

    commit_seconds_histogram: list[int]
    batch_size_histogram: list[int]
    active_count: int = 0
    call_count: int = 0
    commit_count: int = 0
    commit_seconds: float = 0.0
    committed_write_count: int = 0


STATISTICS: Final = Statistics(
    [0] * (len(Statistics.COMMIT_SECONDS_BOUNDS) + 1), [0] * (len(Statistics.BATCH_SIZE_BOUNDS) + 1)
)


def record_commit(write_count: int, seconds: float) -> None:
    """Count one group commit of `write_count` entities that took `seconds`."""
    STATISTICS.commit_count += 1
    STATISTICS.commit_seconds += seconds
    STATISTICS.committed_write_count += write_count
    STATISTICS.commit_seconds_histogram[bisect_left(Statistics.COMMIT_SECONDS_BOUNDS, seconds)] += 1
    STATISTICS.batch_size_histogram[bisect_left(Statistics.BATCH_SIZE_BOUNDS, write_count)] += 1


def get_statistics() -> Statistics:
    """Return a copy of this process's entity counters."""
    return deepcopy(STATISTICS)
