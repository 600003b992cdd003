"""The suite that measures start-up: the time from starting a server's process to its first HTTP response."""

import json
import sys
import time
from functools import partial
from pathlib import Path

from .._processes import Command, Server
from .._results.schema import MAIN_PEERS, SUBJECT
from ..load import Http
from ..suite import Implementation, Metric, Program, Suite, Workload
from .servers import ServerBuilder


def _build_program(name: str, directory: Path) -> Program:
    builder = ServerBuilder(directory)
    command = builder.create_command(name, "app")
    return Program([sys.executable, "-P", "-m", __name__, *command.arguments], builder.versions)


def _measure_startup(arguments: list[str]) -> dict[str, float]:
    start = time.perf_counter()
    with Server(Command(arguments)) as server:
        server.wait_until_listening()
        server.detect_protocol(timeout=30)  # returns at the first response
        elapsed = time.perf_counter() - start
        with server.open_generator(Http(expected_body=b""), 1, timeout=30) as generator:
            server.check_measurement(generator.measure_interval(0.01))
        return {"time": elapsed * 1000, "memory": server.get_peak_memory_mb()}


SUITE = Suite(
    "startup",
    "Server start-up",
    [
        Workload(
            "first_response",
            "From starting the process to its first response",
            [Metric("time", "ms", higher_is_better=False), Metric("memory", "MB", higher_is_better=False)],
            estimated_seconds=0.7,
        )
    ],
    [
        Implementation(name, ["first_response"], partial(_build_program, name))
        for name in (SUBJECT, *MAIN_PEERS, "bun", "uvicorn", "granian-rsgi")
    ],
)

if __name__ == "__main__":
    print(json.dumps(_measure_startup(sys.argv[1:-2])))  # the runner appends the workload and the scale
