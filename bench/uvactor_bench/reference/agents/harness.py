"""The agent workloads. An implementation supplies only a function that runs one conversation."""

import asyncio
import json
import os
import resource
import subprocess
import sys
import time
from collections.abc import Awaitable, Callable
from contextlib import AbstractAsyncContextManager
from pathlib import Path

import uvloop

MODEL = "scripted"
API_KEY = "none"
INSTRUCTIONS = "Count with the add tool."
MAX_STEPS = 100_000

Tool = Callable[[int, int], Awaitable[str]]
#: Runs a new conversation from a prompt, and returns the answer.
ConversationRunner = Callable[[str], Awaitable[str]]
#: Configures a library, given the server's URL and the tool.
LibraryOpener = Callable[[str, Tool], AbstractAsyncContextManager[ConversationRunner]]

_STEP_DELAY = 0.2


def _create_tool(padding: int) -> Tool:
    async def add(a: int, b: int) -> str:
        """Add two numbers."""
        return f"{a + b} {'.' * padding}"

    return add


async def _run_counting_conversation(run_conversation: ConversationRunner, steps: int) -> None:
    answer = await run_conversation(f"Count to {steps - 1}")
    if answer != str(steps - 1):
        raise RuntimeError(f"the count to {steps - 1} returned {answer!r}")


async def _measure_cpu_per_step(
    run_conversation: ConversationRunner, conversations: int, steps: int
) -> dict[str, float]:
    start = time.process_time()
    for _ in range(conversations):
        await _run_counting_conversation(run_conversation, steps)
    return {"cpu_per_step": (time.process_time() - start) / (conversations * steps) * 1e6}


async def _measure_concurrent_agents(run_conversation: ConversationRunner, agents: int) -> dict[str, float]:
    start = time.perf_counter()
    await asyncio.gather(*(_run_counting_conversation(run_conversation, 3) for _ in range(agents)))
    return {"time": time.perf_counter() - start, "peak_memory": _get_peak_memory() / 1e6}


def _get_peak_memory() -> int:
    """Return the peak resident size of this process, in bytes."""
    if sys.platform == "linux":  # where ru_maxrss starts from the parent's size
        return int(Path("/proc/self/status").read_text().split("VmHWM:")[1].split()[0]) * 1024
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss


async def _measure_workload(
    open_library: LibraryOpener, url: str, workload: str, scale: float
) -> dict[str, float]:
    def scale_size(size: int) -> int:
        return max(2, round(size * scale))

    async with open_library(url, _create_tool(padding=1000 if workload == "long" else 0)) as run_conversation:
        # A first conversation keeps lazy imports and schema generation out of the metrics.
        await _run_counting_conversation(run_conversation, 3)
        match workload:
            case "steps":
                return await _measure_cpu_per_step(run_conversation, conversations=scale_size(50), steps=3)
            case "long":
                return await _measure_cpu_per_step(run_conversation, conversations=1, steps=scale_size(100))
            case "concurrent":
                return await _measure_concurrent_agents(run_conversation, scale_size(1000))
    raise ValueError(f"there is no workload named {workload}")


def main(open_library: LibraryOpener) -> None:
    """Run the workload named on the command line, and print its metrics."""
    workload, scale = sys.argv[1], float(sys.argv[2])
    os.environ["no_proxy"] = "*"
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    target_limit = 10_000 if hard == resource.RLIM_INFINITY else hard
    resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, target_limit), hard))

    command = [
        sys.executable,
        "-m",
        f"{__package__}.server",
        str(_STEP_DELAY if workload == "concurrent" else 0),
    ]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as server:
        assert server.stdout
        if not (url := server.stdout.readline().strip()):
            sys.exit("the scripted server did not start")
        print(json.dumps(uvloop.run(_measure_workload(open_library, url, workload, scale))))
