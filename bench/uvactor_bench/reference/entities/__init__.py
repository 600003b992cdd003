"""Durable entities within one process: call rates, start-up with a large store, and memory."""

import sys
from pathlib import Path

from uvactor_bench.suite import Implementation, Metric, Program, Suite, Workload, create_python_builder

__all__ = ["SUITE"]

_RATE = [Metric("rate", "calls/s", higher_is_better=True)]
_WORKLOADS = [
    Workload("read", "Sequential calls that change no state", _RATE),
    Workload("write", "Sequential calls that each sync a write", _RATE),
    Workload(
        "large_store",
        "A store with 1,000,000 keys and 100,000 alarms",
        [
            Metric("startup_time", "ms", higher_is_better=False),
            Metric("startup_memory", "MB", higher_is_better=False),
            # After reading a tenth of the keys with max_active=10,000.
            Metric("scan_memory", "MB", higher_is_better=False),
        ],
        estimated_seconds=12,
        max_rounds=3,
    ),
    Workload(
        "memory",
        "Memory of an active entity",
        [Metric("memory", "bytes", higher_is_better=False)],
        estimated_seconds=4,
        max_rounds=3,
    ),
]


def _build_uvactor(directory: Path) -> Program:
    return Program([sys.executable, "-P", "-m", f"{__name__}.with_entities", str(directory)])


def _build_sqlite(directory: Path) -> Program:
    return Program([sys.executable, "-P", "-m", f"{__name__}.with_sqlite", str(directory)])


SUITE = Suite(
    "entities",
    "Durable entities on one core",
    _WORKLOADS,
    [
        Implementation("uvactor", [workload.name for workload in _WORKLOADS], _build_uvactor),
        Implementation("plain-ask", ["read"], create_python_builder(f"{__name__}.with_plain_ask")),
        Implementation("sqlite", ["write"], _build_sqlite),
    ],
)
