"""Records latencies in bounded memory."""

# Compiled by mypyc.

from typing import Final

_MIN_SHIFT: Final = 6  # a resolution of 64 ns
_PRECISION_BITS: Final = 10
_BUCKETS_PER_DOUBLING: Final = 1 << _PRECISION_BITS


class LatencyHistogram:
    """Counts durations in nanoseconds, rounded to the three significant figures of an HDR histogram.

    The hdrhistogram library takes longer to record one value than the generator has for a whole request, so
    it receives these counts after the measurement.

    A value is shifted right until it fits 11 bits. Each further shift leaves it in the upper half of that
    range, and so adds 1024 buckets. They are a list, because a dict would allocate and hash a key per value.
    """

    def __init__(self) -> None:
        self.counts: list[int] = []
        self.total = 0
        self.maximum = 0

    def record_value(self, value: int, count: int) -> None:
        self.total += value * count
        if value > self.maximum:
            self.maximum = value
        extra_shift = max(0, value.bit_length() - _PRECISION_BITS - 1 - _MIN_SHIFT)
        index = extra_shift * _BUCKETS_PER_DOUBLING + (value >> (_MIN_SHIFT + extra_shift))
        counts = self.counts
        if index >= len(counts):
            counts.extend([0] * (index + _BUCKETS_PER_DOUBLING - len(counts)))
        counts[index] += count

    def export_counts(self) -> tuple[dict[int, int], int, int]:
        """Return the counts by value, the exact sum and the exact maximum."""
        counts = {_get_bucket_value(index): count for index, count in enumerate(self.counts) if count}
        return counts, self.total, self.maximum


def _get_bucket_value(index: int) -> int:
    extra_shift = max(0, index // _BUCKETS_PER_DOUBLING - 1)
    return (index - extra_shift * _BUCKETS_PER_DOUBLING) << (_MIN_SHIFT + extra_shift)
