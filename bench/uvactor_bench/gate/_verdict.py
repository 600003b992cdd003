"""Decides from paired measurements whether a metric regressed.

The ratio of the working tree to the base is estimated from up to 30 pairs. A metric fails if the estimate
exceeds its limit and the 99.9% interval lies above 1. The first condition ignores small real differences,
such as those of code layout. The second bounds the false alarm rate at 1 in 2000 per metric, however noisy
the machine is. An estimate over the limit with a wider interval is inconclusive.

A metric is decided early if its 95% interval is entirely below the limit, or its 99.9% interval entirely
above it.
"""

import re
import statistics
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Literal

from .._errors import BenchError
from .._results.statistics import Estimate, estimate_signed_rank_ratio

type Verdict = Literal["pass", "inconclusive", "fail"]

MAX_PAIRS = 30
DEFAULT_LIMITS = "p50=10%,p99=25%,cpu=7%"
METRIC_LABELS = {"p50": "p50 ms", "p99": "p99 ms", "cpu": "CPU µs/reply"}

_PASS_CONFIDENCE = 0.95
_FAIL_CONFIDENCE = 0.999
#: Differences below these, in each metric's unit, are never a regression.
_MIN_DIFFERENCES = {"p50": 0.02, "p99": 0.25, "cpu": 0.25}
_VERDICTS_BY_SEVERITY: list[Verdict] = ["pass", "inconclusive", "fail"]


def parse_limits(text: str) -> dict[str, float]:
    """Parse `p50=10%,p99=25%` into fractions. An omitted metric keeps its default."""
    limits = {}
    for part in f"{DEFAULT_LIMITS},{text}".split(","):
        match = re.fullmatch(r"\s*(\w+)\s*=\s*(\d+\.?\d*)\s*%\s*", part.lower())
        if match is None or match[1] not in METRIC_LABELS:
            raise BenchError(f"invalid limit {part!r} in --max-regression; the format is {DEFAULT_LIMITS}")
        limits[match[1]] = float(match[2]) / 100
    return limits


@dataclass
class Comparison:
    """The paired values of one metric of one target. `verdict` is None until the metric is decided."""

    target: str
    metric: str
    limit: float
    base_values: list[float] = field(default_factory=list)
    tree_values: list[float] = field(default_factory=list)
    verdict: Verdict | None = None

    def add_pair(self, base_value: float, tree_value: float) -> None:
        """Record a pair and update `verdict`, unless the metric is already decided."""
        if self.verdict is None:
            self.base_values.append(max(base_value, 1e-6))
            self.tree_values.append(max(tree_value, 1e-6))
            self.verdict = self._decide_verdict()

    def estimate_ratio(self, confidence: float = _PASS_CONFIDENCE) -> Estimate:
        ratios = [tree / base for base, tree in zip(self.base_values, self.tree_values, strict=True)]
        return estimate_signed_rank_ratio(ratios, confidence)

    def _decide_verdict(self) -> Verdict | None:
        max_ratio = 1 + max(self.limit, _MIN_DIFFERENCES[self.metric] / statistics.median(self.base_values))
        narrow, wide = self.estimate_ratio(_PASS_CONFIDENCE), self.estimate_ratio(_FAIL_CONFIDENCE)
        if narrow.confidence >= _PASS_CONFIDENCE and narrow.high <= max_ratio:
            return "pass"
        if wide.confidence >= _FAIL_CONFIDENCE and wide.low > max_ratio:
            return "fail"
        if len(self.base_values) < MAX_PAIRS:
            return None
        if wide.value <= max_ratio:
            return "pass"
        return "fail" if wide.low > 1 else "inconclusive"


def combine_verdicts(comparisons: Iterable[Comparison]) -> Verdict:
    """Return the most severe verdict."""
    return max(
        (comparison.verdict or "inconclusive" for comparison in comparisons), key=_VERDICTS_BY_SEVERITY.index
    )
