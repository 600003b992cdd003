"""The workloads on uvactor. Each takes actor factories, so that all three actor styles share it."""

import asyncio
from collections.abc import Callable
from functools import partial
from typing import Any

from uvactor import ActorSystem, Ref

from .rounds import RING_SIZE, SUSPENDING_ACTOR_COUNT, Rounds, Workloads, check_result

Factory = Callable[..., Any]
IntRef = Ref[int, Any]


async def measure_ring(ring_node: Factory, rounds: Rounds) -> None:
    last_indexes: asyncio.Queue[int] = asyncio.Queue()
    async with ActorSystem() as system:
        # An actor starts after `spawn` has returned, so each sees the complete list.
        nodes: list[IntRef] = []
        nodes.extend(system.spawn(ring_node, index, nodes, last_indexes) for index in range(RING_SIZE))
        for count in rounds:
            nodes[0].tell(count)
            check_result(await last_indexes.get(), count % RING_SIZE)


async def measure_tell(counter: Factory, rounds: Rounds) -> None:
    async with ActorSystem() as system:
        ref = system.spawn(counter)
        expected = 0
        for count in rounds:
            for _ in range(count):
                ref.tell(1)
            expected += count
            check_result(await ref.ask(0), expected)


async def ask_repeatedly(ref: IntRef, count: int) -> int:
    total = 0
    for _ in range(count):
        total = await ref.ask(1)
    return total


async def measure_ask(counter: Factory, rounds: Rounds) -> None:
    async with ActorSystem() as system:
        ref = system.spawn(counter)
        expected = 0
        for count in rounds:
            expected += count
            check_result(await ask_repeatedly(ref, count), expected)


async def measure_ask_between(caller: Factory, counter: Factory, rounds: Rounds) -> None:
    async with ActorSystem() as system:
        ref = system.spawn(caller, system.spawn(counter))
        expected = 0
        for count in rounds:
            expected += count
            check_result(await ref.ask(count), expected)


async def measure_suspend(counter: Factory, rounds: Rounds) -> None:
    async with ActorSystem() as system:
        refs = [system.spawn(counter) for _ in range(SUSPENDING_ACTOR_COUNT)]
        expected = 0
        for count in rounds:
            for _ in range(count // SUSPENDING_ACTOR_COUNT):
                for ref in refs:
                    ref.tell(1)
            expected += count
            check_result(sum([await ref.ask(0) for ref in refs]), expected)


async def measure_spawn(counter: Factory, rounds: Rounds) -> None:
    async with ActorSystem() as system:
        for count in rounds:
            async with system.scope() as scope:
                refs = [scope.spawn(counter) for _ in range(count)]
                check_result(sum([await ref.ask(1) for ref in refs]), count)


async def measure_memory(counter: Factory, rounds: Rounds) -> None:
    async with ActorSystem() as system:
        refs = []
        for count in rounds:
            for _ in range(count):
                refs.append(system.spawn(counter))
                check_result(await refs[-1].ask(1), 1)


def create_basic_workloads(ring_node: Factory, counter: Factory) -> Workloads:
    """Return the workloads in which no handler awaits."""
    with_counter = {
        driver.__name__.removeprefix("measure_"): partial(driver, counter)
        for driver in (measure_tell, measure_ask, measure_spawn, measure_memory)
    }
    return {"ring": partial(measure_ring, ring_node), **with_counter}


def create_awaiting_workloads(caller: Factory, counter: Factory, suspending_counter: Factory) -> Workloads:
    """Return the workloads in which a handler awaits."""
    return {
        "ask_between": partial(measure_ask_between, caller, counter),
        "suspend": partial(measure_suspend, suspending_counter),
    }
