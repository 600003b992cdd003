"""Converts per-bucket counts to a Prometheus histogram, whose buckets are cumulative."""

import itertools
from collections.abc import Sequence

from prometheus_client.core import HistogramMetricFamily


def create_histogram(
    name: str, description: str, bounds: Sequence[float], bucket_counts: Sequence[int], total: float
) -> HistogramMetricFamily:
    """Return a histogram from a count for each upper bound in `bounds`, and a last count for larger values."""
    labels = [*(str(float(bound)) for bound in bounds), "+Inf"]
    buckets = list(zip(labels, itertools.accumulate(bucket_counts), strict=True))
    return HistogramMetricFamily(name, description, buckets=buckets, sum_value=total)
