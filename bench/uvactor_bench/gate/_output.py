"""The gate's result as a table, as JSON and as Markdown."""

from collections.abc import Sequence
from statistics import median

import msgspec

from .._report.formatting import Table, format_number, format_ratio
from .._report.markdown import escape_text, render_table
from ._verdict import METRIC_LABELS, Comparison, Verdict


def create_gate_table(comparisons: Sequence[Comparison]) -> Table:
    rows = [
        [
            comparison.target,
            METRIC_LABELS[comparison.metric],
            format_number(median(comparison.base_values)),
            format_number(median(comparison.tree_values)),
            format_ratio(comparison.estimate_ratio()),
            f"+{100 * comparison.limit:g}%",
            str(len(comparison.base_values)),
            comparison.verdict or "",
        ]
        for comparison in comparisons
    ]
    header = ["target", "metric", "base", "tree", "tree / base", "limit", "pairs", "verdict"]
    notes = ["Lower is better. Brackets are 95% confidence intervals."]
    if any(comparison.verdict == "inconclusive" for comparison in comparisons):
        notes.append(
            "An inconclusive metric is over its limit but within the noise; rerun with a longer --duration."
        )
    return Table("Working tree compared with base", header, rows, 2, notes)


def encode_gate_json(verdict: Verdict, comparisons: Sequence[Comparison], error: str | None) -> bytes:
    metrics = [
        {**msgspec.to_builtins(comparison), "ratio": comparison.estimate_ratio()}
        for comparison in comparisons
    ]
    return msgspec.json.encode({"verdict": verdict, "error": error, "metrics": metrics})


def render_gate_markdown(verdict: Verdict, comparisons: Sequence[Comparison], error: str | None) -> str:
    """Return a summary for a pull request."""
    details = escape_text(error) if error else render_table(create_gate_table(comparisons))
    return f"### Performance gate: {verdict}\n\n{details}\n\n"
