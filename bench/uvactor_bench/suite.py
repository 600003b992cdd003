"""The interface between the runner and a suite: a set of programs that each measure their own workload.

The runner starts `program.arguments + [workload.name, str(scale)]` as a new process on the server's core.
At scale 1.0 the program should measure for about a second or less. Its last line of output is a JSON object
that maps each metric name to a number.

The Ray program imports this module under Python 3.14, so it uses only the standard library.
"""

import shutil
import subprocess
import sys
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from importlib.metadata import PackageNotFoundError, version
from pathlib import Path

#: The environment variable that holds the index of the load generator's core, for a broker or mock server
#: that a program starts. It is unset on platforms without CPU affinity.
SPARE_CPU = "UVACTOR_BENCH_SPARE_CPU"


class Unavailable(Exception):
    """An implementation can't run on this machine. The message names the missing requirement."""


@dataclass(frozen=True)
class Metric:
    """One number that a workload reports."""

    name: str
    unit: str
    higher_is_better: bool


@dataclass(frozen=True)
class Workload:
    """One task that each implementation performs with its own library.

    `estimated_seconds` is a program's mean run time at scale 1.0, for the estimate of a run's duration.
    `max_rounds` limits a workload that takes many seconds, or whose result hardly varies.
    """

    name: str
    title: str
    metrics: Sequence[Metric]
    estimated_seconds: float = 1.25
    max_rounds: int = sys.maxsize


@dataclass(frozen=True)
class Program:
    """A command line, and the versions of the packages that it uses, which are stored with the results."""

    arguments: Sequence[str]
    versions: Mapping[str, str] = field(default_factory=dict)


#: Builds a program in the given temporary directory, or raises `Unavailable`.
type Builder = Callable[[Path], Program]


@dataclass(frozen=True)
class Implementation:
    """One library or language, and the names of the workloads that it supports.

    The subset in `optional_workloads` runs only if the workload or the implementation is selected by name.
    """

    name: str
    workloads: Sequence[str]
    build: Builder
    optional_workloads: Sequence[str] = ()


@dataclass(frozen=True)
class Suite:
    """Workloads and their implementations. The name of each of uvactor's starts with "uvactor"."""

    name: str
    title: str
    workloads: Sequence[Workload]
    implementations: Sequence[Implementation]


def get_package_versions(*packages: str) -> dict[str, str]:
    """Return the installed version of each PyPI package, or raise `Unavailable`."""
    try:
        return {package: version(package) for package in packages}
    except PackageNotFoundError as error:
        raise Unavailable(f"{error.name} is not installed; run: pip install {error.name}") from None


def get_tool_output(command: Sequence[str], install_command: str) -> str:
    """Run `command` and return its output. Raise `Unavailable` if it is missing or fails."""
    if shutil.which(command[0]) is None:
        raise Unavailable(f"{command[0]} is not on PATH; run: {install_command}")
    process = subprocess.run(command, capture_output=True, text=True, stdin=subprocess.DEVNULL)
    if process.returncode:
        raise Unavailable(f"{command[0]} exited with status {process.returncode}; run: {install_command}")
    return process.stdout.strip()


def create_python_builder(module: str, *packages: str) -> Builder:
    """Return a builder that runs `module` in this interpreter and requires the PyPI `packages`."""
    # -P keeps the working directory off sys.path, where a user's agents.py would shadow a library.
    return lambda directory: Program([sys.executable, "-P", "-m", module], get_package_versions(*packages))
