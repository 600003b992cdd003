"""The regression gate: measures the working tree and a base commit in alternating pairs, and decides."""

from ._builds import Target, prepare_user_targets, prepare_uvactor_targets
from ._output import create_gate_table, encode_gate_json, render_gate_markdown
from ._pairs import Gate, GateSettings
from ._verdict import DEFAULT_LIMITS, Comparison, combine_verdicts, parse_limits

__all__ = [
    "DEFAULT_LIMITS",
    "Comparison",
    "Gate",
    "GateSettings",
    "Target",
    "combine_verdicts",
    "create_gate_table",
    "encode_gate_json",
    "parse_limits",
    "prepare_user_targets",
    "prepare_uvactor_targets",
    "render_gate_markdown",
]
