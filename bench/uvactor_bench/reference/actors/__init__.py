"""Message rates and memory of actors, compared with asyncio, Pykka, Go and Erlang, each on one core.

Every program runs one warm-up round, repeats rounds of the same size for a fixed time, and checks the result
of each. Memory is the growth of the resident set in Python. In Go and Erlang it is the runtime's own count,
which excludes allocator overhead.
"""

import subprocess
from functools import partial
from pathlib import Path

from uvactor_bench.suite import (
    Implementation,
    Metric,
    Program,
    Suite,
    Unavailable,
    Workload,
    create_python_builder,
    get_tool_output,
)

__all__ = ["SUITE"]

_PRINT_OTP_VERSION = (
    'Path = filename:join([code:root_dir(), "releases", erlang:system_info(otp_release), "OTP_VERSION"]),'
    "{ok, Version} = file:read_file(Path), io:put_chars(Version), halt()."
)


def _create_rate_workload(name: str, title: str, unit: str) -> Workload:
    return Workload(name, title, [Metric("rate", unit, higher_is_better=True)])


def _compile_program(*command: str) -> None:
    build = subprocess.run(command, capture_output=True, text=True, cwd=Path(__file__).parent)
    if build.returncode:
        raise Unavailable(f"{command[0]} exited with status {build.returncode}: {build.stdout}{build.stderr}")


def _build_go(directory: Path) -> Program:
    version = get_tool_output(["go", "env", "GOVERSION"], "conda install -c conda-forge go-nocgo")
    executable = str(directory.absolute() / "channels")
    _compile_program("go", "build", "-o", executable, "channels.go")
    return Program([executable], {"go": version.removeprefix("go")})


def _build_erlang(directory: Path, variant: tuple[str, ...] = ()) -> Program:
    version = get_tool_output(
        ["erl", "-noinput", "-eval", _PRINT_OTP_VERSION], "conda install -c conda-forge erlang"
    )
    output = str(directory.absolute())
    _compile_program("erlc", "-o", output, "actors.erl")
    command = ["erl", "+S", "1:1", "-noinput", "-pa", output, "-run", "actors", "main", *variant]
    return Program(command, {"erlang": version})


_BASIC = ["ring", "tell", "ask", "spawn", "memory"]
_AWAITING = ["ask_between", "suspend"]
_COMMON = [*_BASIC, *_AWAITING]
_ALL = [*_COMMON, "pool", "timers", "scopes"]
_OPTIONAL = ["ask_between"]
_OPTIONAL_EXCEPT_RING = [name for name in _COMMON if name not in ("ring", "memory")]

SUITE = Suite(
    "actors",
    "Actors on one core",
    [
        _create_rate_workload("ring", "A token passed around a ring of 503 actors", "messages/s"),
        _create_rate_workload("tell", "Tell to one actor", "messages/s"),
        _create_rate_workload("ask", "Ask from a task", "asks/s"),
        _create_rate_workload("ask_between", "Ask between two async actors", "asks/s"),
        _create_rate_workload("suspend", "100 actors whose handlers suspend once per message", "messages/s"),
        _create_rate_workload("spawn", "Spawn, ask once and stop", "actors/s"),
        _create_rate_workload("pool", "50 tasks that ask a pool of 8 actors", "asks/s"),
        _create_rate_workload("timers", "Timers that each deliver a message", "timers/s"),
        _create_rate_workload("scopes", "A scope or task group with one child", "scopes/s"),
        Workload(
            "memory",
            "Memory of an idle actor",
            [Metric("memory", "bytes", higher_is_better=False)],
            max_rounds=3,
        ),
    ],
    [
        # `def` handlers, except in the two workloads whose handlers must await.
        Implementation("uvactor", _ALL, create_python_builder(f"{__name__}.def_handlers"), _OPTIONAL),
        Implementation(
            "uvactor-async", _BASIC, create_python_builder(f"{__name__}.async_handlers"), ["spawn"]
        ),
        Implementation(
            "uvactor-function",
            _COMMON,
            create_python_builder(f"{__name__}.functions"),
            _OPTIONAL_EXCEPT_RING,
        ),
        Implementation("asyncio-queue", _ALL, create_python_builder(f"{__name__}.asyncio_queues"), _OPTIONAL),
        Implementation(
            "pykka",
            [*_BASIC, "ask_between"],
            create_python_builder(f"{__name__}.pykka_threads", "pykka"),
            _OPTIONAL_EXCEPT_RING,
        ),
        Implementation("go", _COMMON, _build_go, _AWAITING),
        Implementation("erlang", _COMMON, _build_erlang, _AWAITING),
        Implementation("erlang-plain", ["tell", "ask"], partial(_build_erlang, variant=("plain",))),
    ],
)
