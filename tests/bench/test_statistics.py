"""Medians, ratios and their confidence intervals."""

import random

import pytest
from hypothesis import given
from hypothesis import strategies as st

from uvactor_bench._results.statistics import (
    Estimate,
    estimate_median,
    estimate_paired_ratio,
    estimate_signed_rank_ratio,
    estimate_unpaired_ratio,
)

ROUNDS = st.lists(st.floats(0.01, 1e6), min_size=1, max_size=12)


def test_intervals_are_those_of_the_sign_and_mann_whitney_tables():
    assert estimate_median([7]) == Estimate(7, 7, 7, 0)
    assert estimate_median([5, 1, 4, 2, 3]) == Estimate(3, 1, 5, 1 - 2 / 32)
    assert estimate_median(range(1, 11)) == Estimate(5.5, 2, 9, 1 - 22 / 1024)
    assert estimate_unpaired_ratio([2, 4, 6], [1, 2, 4]) == Estimate(2, 0.5, 6, pytest.approx(0.9))
    assert estimate_unpaired_ratio([1] * 5, [1] * 5).confidence == pytest.approx(1 - 24 / 252)


def test_drift_that_both_sides_share_cancels():
    assert estimate_paired_ratio([20, 200, 2], [10, 100, 1]) == Estimate(2, 2, 2, 0.75)


def test_a_zero_or_missing_denominator_has_no_ratio():
    assert (
        estimate_paired_ratio([1, 2], [1, 0])
        is estimate_paired_ratio([], [])
        is estimate_unpaired_ratio([1], [0])
        is None
    )


@pytest.mark.parametrize("ratio", [estimate_paired_ratio, estimate_unpaired_ratio])
def test_an_interval_contains_the_true_value_at_its_stated_confidence(ratio):
    rng = random.Random(2)

    def sample_rounds(level):
        return [level * rng.lognormvariate(0, 0.4) for _ in range(6)]

    estimates = [ratio(sample_rounds(3), sample_rounds(2)) for _ in range(2000)]
    coverage = sum(estimate.low <= 1.5 <= estimate.high for estimate in estimates) / len(estimates)
    assert coverage == pytest.approx(estimates[0].confidence, abs=0.025)


@given(ROUNDS, ROUNDS)
def test_an_estimate_lies_inside_its_interval(new, old):
    for estimate in estimate_median(new), estimate_unpaired_ratio(new, old):
        assert estimate.low <= estimate.value <= estimate.high


def test_signed_rank_confidence_matches_the_wilcoxon_table():
    assert estimate_signed_rank_ratio([1.0] * 6, 0.95).confidence == 1 - 2 / 64
    assert estimate_signed_rank_ratio([1.0] * 10, 0.95).confidence == 1 - 2 * 25 / 1024
    assert estimate_signed_rank_ratio([1, 4, 16], 0.5).value == 4
