"""The entity workloads, on a SQLite store. Arguments: DIRECTORY WORKLOAD SCALE."""

import asyncio
import json
import subprocess
import sys
import tempfile
import time
from collections.abc import Awaitable, Callable, Iterator
from itertools import batched
from pathlib import Path

import psutil

import uvactor
from uvactor import ActorSystem
from uvactor.durable import Entities, open_entities
from uvactor.durable.admin import import_store

from ..actors.rounds import check_result, generate_memory_round, generate_timed_rounds
from .counter import Counter

# At scale 1.0.
_STORED_KEY_COUNT = 1_000_000
_ACTIVE_KEY_COUNT = 50_000
_SCAN_MAX_ACTIVE = 10_000
_ALARM_DUE_AT = 4_102_444_800_000  # the year 2100, in milliseconds
_BATCH_SIZE = 1000
_MIN_ACTIVE_KEY_COUNT = 2000  # fewer could fit in memory that the allocator has already reserved


async def call_keys[Result](
    entities: Entities, keys: range, call: Callable[[Counter], Awaitable[Result]], expected: Result
) -> None:
    """Call each key's entity, in concurrent batches, and check every result."""
    for batch in batched(keys, _BATCH_SIZE, strict=False):
        results = await asyncio.gather(*(call(entities.get_proxy(Counter, str(key))) for key in batch))
        check_result(set(results), {expected})


async def measure_call_rate(store: str, workload: str, scale: float) -> dict[str, float]:
    metrics: dict[str, float] = {}
    async with ActorSystem() as system, open_entities(system, [Counter], store=store) as entities:
        counter = entities.get_proxy(Counter, "key")
        result = expected = await counter.increment_count()
        call = counter.get_count if workload == "read" else counter.increment_count
        for count in generate_timed_rounds(2000 if workload == "read" else 50, scale, metrics):
            for _ in range(count):
                result = await call()
            expected += 0 if workload == "read" else count
            check_result(result, expected)
    return metrics


async def measure_active_memory(store: str, scale: float) -> dict[str, float]:
    metrics: dict[str, float] = {}
    async with ActorSystem() as system, open_entities(system, [Counter], store=store) as entities:
        await call_keys(entities, range(-_BATCH_SIZE, 0), lambda counter: counter.increment_count(), 1)
        for count in generate_memory_round(
            max(_MIN_ACTIVE_KEY_COUNT, round(_ACTIVE_KEY_COUNT * scale)), metrics
        ):
            await call_keys(entities, range(count), lambda counter: counter.increment_count(), 1)
    return metrics


def generate_archive(key_count: int) -> Iterator[str]:
    """Yield the lines of an export in which every tenth key has a pending alarm."""
    yield json.dumps({"format": "uvactor-entities", "version": 1})
    for key in range(key_count):
        alarms = [] if key % 10 else [{"name": "reset", "due_at": _ALARM_DUE_AT + key}]
        yield json.dumps({"type": "Counter", "key": str(key), "state": {"count": 1}, "alarms": alarms})
    yield json.dumps({"entity_count": key_count})


async def measure_large_store(store: str, key_count: int) -> dict[str, float]:
    """Measure the time from opening the store to the first reply, and the process's resident size."""
    process, start = psutil.Process(), time.perf_counter()
    async with (
        ActorSystem() as system,
        open_entities(system, [Counter], store=store, max_active=_SCAN_MAX_ACTIVE) as entities,
    ):
        check_result(await entities.get_proxy(Counter, "0").get_count(), 1)
        metrics = {
            "startup_time": (time.perf_counter() - start) * 1000,
            "startup_memory": process.memory_info().rss / 1e6,
        }
        await call_keys(entities, range(0, key_count, 10), lambda counter: counter.get_count(), 1)
        return metrics | {"scan_memory": process.memory_info().rss / 1e6}


def main(directory: str, workload: str, scale_text: str) -> None:
    scale = float(scale_text)
    large_store, key_count = Path(directory, f"large-{scale}.db"), round(_STORED_KEY_COUNT * scale)
    if workload == "populate":
        uvactor.run(import_store(str(large_store), generate_archive(key_count)))
        return
    if workload == "large_store":
        if not large_store.exists():  # once per run, in another process so that its memory isn't counted
            command = [sys.executable, "-P", "-m", f"{__package__}.with_entities", directory, "populate"]
            subprocess.run([*command, scale_text], check=True)
        metrics = uvactor.run(measure_large_store(str(large_store), key_count))
    else:
        with tempfile.TemporaryDirectory(dir=directory) as store_directory:
            store = f"{store_directory}/counters.db"
            if workload == "memory":
                metrics = uvactor.run(measure_active_memory(store, scale))
            else:
                metrics = uvactor.run(measure_call_rate(store, workload, scale))
    print(json.dumps(metrics))


if __name__ == "__main__":
    main(*sys.argv[1:])
