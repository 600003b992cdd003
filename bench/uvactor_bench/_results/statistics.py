"""Medians and ratios over rounds, with distribution-free confidence intervals."""

import math
import statistics
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache
from itertools import combinations_with_replacement

_DEFAULT_CONFIDENCE = 0.9


@dataclass(frozen=True)
class Estimate:
    """A value, and an interval that contains the true value with probability `confidence`.

    If there are too few samples for the requested confidence, the interval is their whole range.
    """

    value: float
    low: float
    high: float
    confidence: float


def estimate_median(values: Sequence[float]) -> Estimate:
    """Return the median, with the sign test's narrowest interval of at least 90% confidence."""
    null_counts = [math.comb(len(values), count) for count in range(len(values) + 1)]
    return _estimate_from_order_statistics(values, null_counts, _DEFAULT_CONFIDENCE)


def estimate_paired_ratio(numerators: Sequence[float], denominators: Sequence[float]) -> Estimate | None:
    """Return the median of the per-round ratios, in which drift of the machine's speed cancels."""
    if len(numerators) != len(denominators) or min(denominators, default=0) <= 0:
        return None
    return estimate_median([top / bottom for top, bottom in zip(numerators, denominators, strict=True)])


def estimate_unpaired_ratio(numerators: Sequence[float], denominators: Sequence[float]) -> Estimate | None:
    """Return the Hodges-Lehmann ratio of two separate runs, with the Mann-Whitney interval."""
    if not numerators or min(denominators, default=0) <= 0:
        return None
    ratios = [top / bottom for top in numerators for bottom in denominators]
    null_counts = _count_mann_whitney_orderings(len(numerators), len(denominators))
    return _estimate_from_order_statistics(ratios, null_counts, _DEFAULT_CONFIDENCE)


def estimate_signed_rank_ratio(ratios: Sequence[float], confidence: float) -> Estimate:
    """Return the Hodges-Lehmann estimate of paired `ratios`, with Wilcoxon's signed-rank interval.

    It needs about two thirds as many pairs as the median, but assumes that the log ratios are symmetric.
    That holds when both sides run the same code, which is the case that must not raise a false alarm.
    """
    means = [math.sqrt(first * second) for first, second in combinations_with_replacement(ratios, 2)]
    return _estimate_from_order_statistics(means, _count_signed_rank_sums(len(ratios)), confidence)


def _estimate_from_order_statistics(
    values: Sequence[float], null_counts: Sequence[int], confidence: float
) -> Estimate:
    """Trim both ends of `values` while the interval keeps `confidence`.

    `null_counts[k]` is proportional to the probability that exactly k values are below the true value.
    """
    ordered, total = sorted(values), sum(null_counts)
    trimmed_count, tail = 0, null_counts[0]
    while 1 - 2 * (tail + null_counts[trimmed_count + 1]) / total >= confidence:
        trimmed_count += 1
        tail += null_counts[trimmed_count]
    low, high = ordered[trimmed_count], ordered[-1 - trimmed_count]
    return Estimate(statistics.median(ordered), low, high, 1 - 2 * tail / total)


def _count_mann_whitney_orderings(m: int, n: int) -> list[int]:
    """Count the orderings of m and n values for each U: the coefficients of the Gaussian binomial."""
    counts = [1] + [0] * (m * n)
    for i in range(1, m + 1):
        for u in range(m * n, n + i - 1, -1):
            counts[u] -= counts[u - n - i]
        for u in range(i, m * n + 1):
            counts[u] += counts[u - i]
    return counts


@cache
def _count_signed_rank_sums(n: int) -> list[int]:
    """Count the subsets of the ranks 1 to n for each sum."""
    counts = [1] + [0] * (n * (n + 1) // 2)
    for rank in range(1, n + 1):
        for rank_sum in range(len(counts) - 1, rank - 1, -1):
            counts[rank_sum] += counts[rank_sum - rank]
    return counts
