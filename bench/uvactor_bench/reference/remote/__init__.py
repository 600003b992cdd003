"""An ask to an actor in another process, compared with a bare NATS request and a Ray actor call.

The caller stays on its initial core. The callee, and the broker or Ray's daemons, share the other core. Every
call increments a counter and returns the total, and the totals are checked.
"""

import os
import sys
from pathlib import Path

from uvactor_bench.suite import (
    Builder,
    Implementation,
    Metric,
    Program,
    Suite,
    Unavailable,
    Workload,
    get_package_versions,
    get_tool_output,
)

from .broker import find_nats_server

__all__ = ["SUITE"]

_RATE = [Metric("rate", "asks/s", higher_is_better=True)]
_WORKLOADS = [
    Workload("sequential", "Remote ask, one at a time", _RATE, estimated_seconds=1.8),
    Workload("in_flight", "Remote ask, 100 in flight", _RATE, estimated_seconds=3.5),
]
_WORKLOAD_NAMES = [workload.name for workload in _WORKLOADS]
_INSTALL_RAY = "make tools-full, or set RAY_PYTHON to a Python 3.14 that has ray, uvloop and psutil"


def _create_nats_builder(module: str) -> Builder:
    def build_program(directory: Path) -> Program:
        server_version = get_tool_output([find_nats_server(), "--version"], "apt install nats-server")
        versions = {"nats-server": server_version.rpartition(" v")[2], **get_package_versions("nats-py")}
        return Program([sys.executable, "-P", "-m", f"{__name__}.{module}"], versions)

    return build_program


def _build_ray(directory: Path) -> Program:
    """Run Ray, which has no Python 3.15 build, in its own interpreter with only this package added."""
    python = os.environ.get("RAY_PYTHON", "")
    if not os.path.exists(python):
        raise Unavailable(f"Ray is not installed; run: {_INSTALL_RAY}")
    print_version = "import importlib.metadata as metadata; print(metadata.version('ray'))"
    version = get_tool_output([python, "-P", "-c", print_version], _INSTALL_RAY)
    (directory / "uvactor_bench").symlink_to(Path(__file__).parents[2])
    command = ["env", f"PYTHONPATH={directory}", python, "-P", "-m", f"{__name__}.ray_call"]
    return Program(command, {"ray": version})


SUITE = Suite(
    "remote",
    "Actors across processes",
    _WORKLOADS,
    [
        Implementation("uvactor", _WORKLOAD_NAMES, _create_nats_builder("uvactor_ask")),
        Implementation("nats-py", _WORKLOAD_NAMES, _create_nats_builder("nats_request")),
        # Ray takes several seconds to start, so by default it runs only the workload that suits it best.
        Implementation("ray", _WORKLOAD_NAMES, _build_ray, ["sequential"]),
    ],
)
