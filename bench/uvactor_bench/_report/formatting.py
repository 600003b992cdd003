"""The table type that all output formats share, and the text of numbers and ratios."""

from dataclasses import dataclass, field

from .._results.statistics import Estimate

SATURATION_MARK = "†"
SATURATION_NOTE = (
    f"{SATURATION_MARK} The load generator was over 90% busy in most rounds, so it may have limited throughput "
    "and added latency. Compare CPU per reply."
)


@dataclass(frozen=True)
class Table:
    """Rows of text. The first `label_column_count` columns are aligned left, and the others right."""

    title: str
    header: list[str]
    rows: list[list[str]]
    label_column_count: int = 1
    notes: list[str] = field(default_factory=list)


def format_number(value: float) -> str:
    """Round to three significant figures, or to an integer from 100 up."""
    return f"{value:,.0f}" if abs(value) >= 99.95 or value == 0 else f"{value:#.3g}"


def format_estimate(estimate: Estimate, mark: str = "") -> str:
    interval = (
        f" [{format_number(estimate.low)}, {format_number(estimate.high)}]" if estimate.confidence else ""
    )
    return format_number(estimate.value) + mark + interval


def format_ratio(ratio: Estimate | None) -> str:
    """Return the ratio with its interval, or "tie" with its interval if the rounded interval includes 1."""
    if ratio is None:
        return ""
    if not ratio.confidence:
        return f"{ratio.value:.2f}x"
    value = "tie" if round(ratio.low, 2) <= 1 <= round(ratio.high, 2) else f"{ratio.value:.2f}x"
    return f"{value} [{ratio.low:.2f}, {ratio.high:.2f}]"
