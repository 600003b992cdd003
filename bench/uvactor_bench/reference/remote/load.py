"""The workload that every implementation runs, and the broker and callee processes that it needs."""

import asyncio
import json
import multiprocessing
import os
import sys
import time
from collections.abc import Awaitable, Callable, Coroutine
from contextlib import suppress

import psutil
import uvloop

from uvactor_bench.suite import SPARE_CPU

from .broker import NatsServer

ReadyCallback = Callable[[], object]

CALLER_COUNTS = {"sequential": 1, "in_flight": 100}
_WARMUP_FRACTION = 0.25
_START_TIMEOUT = 60.0


async def measure_call_rate(increment_counter: Callable[[], Awaitable[int]]) -> None:
    """Run the workload named on the command line, and print its metrics."""
    caller_count, seconds = CALLER_COUNTS[sys.argv[1]], float(sys.argv[2])
    totals: list[int] = [await increment_counter()]
    _move_children_to_spare_core()

    async def call_until(deadline: float) -> None:
        totals.append(await increment_counter())
        while time.perf_counter() < deadline:
            totals.append(await increment_counter())

    async def measure_interval(seconds: float) -> float:
        before, start = len(totals), time.perf_counter()
        await asyncio.gather(*(call_until(start + seconds) for _ in range(caller_count)))
        return (len(totals) - before) / (time.perf_counter() - start)

    await measure_interval(seconds * _WARMUP_FRACTION)
    rate = await measure_interval(seconds)
    if sorted(totals) != list(range(1, len(totals) + 1)):
        raise RuntimeError("the totals show a call that was lost or handled twice")
    print(json.dumps({"rate": rate}))


def _move_children_to_spare_core() -> None:
    if sys.platform == "linux" and SPARE_CPU in os.environ:
        for child in psutil.Process().children(recursive=True):
            with suppress(psutil.NoSuchProcess):
                for thread in child.threads():
                    with suppress(ProcessLookupError):
                        os.sched_setaffinity(thread.id, {int(os.environ[SPARE_CPU])})


def run_over_nats(
    callee: Callable[[str, ReadyCallback], Coroutine[object, None, None]],
    caller: Callable[[str], Coroutine[object, None, None]],
) -> None:
    """Start a broker and, in a process of its own, `callee`. Run `caller` once that is ready."""
    # A fork is safe, as this process has no event loop and no other thread yet.
    fork_context = multiprocessing.get_context("fork")
    ready = fork_context.Event()
    with NatsServer() as broker:
        process = fork_context.Process(target=lambda: uvloop.run(callee(broker.url, ready.set)))
        process.start()
        try:
            if not ready.wait(_START_TIMEOUT):
                raise RuntimeError("the callee did not start")
            uvloop.run(caller(broker.url))
        finally:
            process.kill()
            process.join()
