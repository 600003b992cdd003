"""Actors without a library: a Task that reads an `asyncio.Queue`, on uvloop."""

import asyncio
from collections.abc import Callable, Coroutine
from typing import Self

from .rounds import (
    CALLER_COUNT,
    POOL_SIZE,
    RING_SIZE,
    SUSPENDING_ACTOR_COUNT,
    TIMER_DELAY,
    Rounds,
    check_result,
    main,
)

# An amount, and the future for the reply, or None for a tell.
Mailbox = asyncio.Queue[tuple[int, asyncio.Future[int] | None]]


class TaskSet:
    """Starts tasks, and cancels them on exit. Cheaper than a `TaskGroup`, which also supervises."""

    def __init__(self) -> None:
        self.tasks: list[asyncio.Task[None]] = []

    def spawn_actor(self, body: Callable[..., Coroutine[object, None, None]], *args: object) -> Mailbox:
        mailbox = Mailbox()
        self.tasks.append(asyncio.create_task(body(mailbox, *args)))
        return mailbox

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *exc_info: object) -> None:
        for task in self.tasks:
            task.cancel()
        await asyncio.wait(self.tasks)


def send_request(mailbox: Mailbox, amount: int) -> asyncio.Future[int]:
    reply = asyncio.get_running_loop().create_future()
    mailbox.put_nowait((amount, reply))
    return reply


async def call_repeatedly(mailbox: Mailbox, count: int) -> int:
    total = 0
    for _ in range(count):
        total = await send_request(mailbox, 1)
    return total


async def run_counter(mailbox: Mailbox, suspends: bool = False) -> None:
    total = 0
    while True:
        amount, reply = await mailbox.get()
        if suspends:
            await asyncio.sleep(0)
        total += amount
        if reply is not None:
            reply.set_result(total)


async def run_caller(mailbox: Mailbox, target: Mailbox) -> None:
    while True:
        count, reply = await mailbox.get()
        total = await call_repeatedly(target, count)
        if reply is not None:
            reply.set_result(total)


async def measure_ring(rounds: Rounds) -> None:
    last_indexes: asyncio.Queue[int] = asyncio.Queue()
    mailboxes = [asyncio.Queue[int]() for _ in range(RING_SIZE)]

    async def run_ring_node(index: int) -> None:
        mailbox, successor = mailboxes[index], mailboxes[(index + 1) % RING_SIZE]
        while True:
            if hop_count := await mailbox.get():
                successor.put_nowait(hop_count - 1)
            else:
                last_indexes.put_nowait(index)

    async with TaskSet() as actors:
        actors.tasks += [asyncio.create_task(run_ring_node(index)) for index in range(RING_SIZE)]
        for count in rounds:
            mailboxes[0].put_nowait(count)
            check_result(await last_indexes.get(), count % RING_SIZE)


async def measure_tell(rounds: Rounds) -> None:
    async with TaskSet() as actors:
        mailbox = actors.spawn_actor(run_counter)
        expected = 0
        for count in rounds:
            for _ in range(count):
                mailbox.put_nowait((1, None))
            expected += count
            check_result(await send_request(mailbox, 0), expected)


async def measure_ask(rounds: Rounds) -> None:
    async with TaskSet() as actors:
        mailbox = actors.spawn_actor(run_counter)
        expected = 0
        for count in rounds:
            expected += count
            check_result(await call_repeatedly(mailbox, count), expected)


async def measure_ask_between(rounds: Rounds) -> None:
    async with TaskSet() as actors:
        mailbox = actors.spawn_actor(run_caller, actors.spawn_actor(run_counter))
        expected = 0
        for count in rounds:
            expected += count
            check_result(await send_request(mailbox, count), expected)


async def measure_suspend(rounds: Rounds) -> None:
    async with TaskSet() as actors:
        mailboxes = [actors.spawn_actor(run_counter, True) for _ in range(SUSPENDING_ACTOR_COUNT)]
        expected = 0
        for count in rounds:
            for _ in range(count // SUSPENDING_ACTOR_COUNT):
                for mailbox in mailboxes:
                    mailbox.put_nowait((1, None))
            expected += count
            check_result(sum([await send_request(mailbox, 0) for mailbox in mailboxes]), expected)


async def measure_spawn(rounds: Rounds) -> None:
    for count in rounds:
        async with TaskSet() as actors:
            mailboxes = [actors.spawn_actor(run_counter) for _ in range(count)]
            check_result(sum([await send_request(mailbox, 1) for mailbox in mailboxes]), count)


async def measure_memory(rounds: Rounds) -> None:
    async with TaskSet() as actors:
        for count in rounds:
            for _ in range(count):
                check_result(await send_request(actors.spawn_actor(run_counter), 1), 1)


async def run_doubler(mailbox: Mailbox) -> None:
    while True:
        amount, reply = await mailbox.get()
        if reply is not None:
            reply.set_result(2 * amount)


async def measure_pool(rounds: Rounds) -> None:
    async def sum_replies(count: int) -> int:
        return sum([await send_request(mailbox, 1) for _ in range(count)])

    async with TaskSet() as actors:
        mailbox = Mailbox()
        actors.tasks += [asyncio.create_task(run_doubler(mailbox)) for _ in range(POOL_SIZE)]
        for count in rounds:
            sums = await asyncio.gather(*(sum_replies(count // CALLER_COUNT) for _ in range(CALLER_COUNT)))
            check_result(sum(sums), 2 * count)


async def measure_timers(rounds: Rounds) -> None:
    loop, mailbox = asyncio.get_running_loop(), asyncio.Queue[int]()
    for count in rounds:
        for _ in range(count):
            loop.call_later(TIMER_DELAY, mailbox.put_nowait, 1)
        check_result(sum([await mailbox.get() for _ in range(count)]), count)


async def measure_scopes(rounds: Rounds) -> None:
    async def append_result(results: list[int]) -> None:
        results.append(1)

    for count in rounds:
        results: list[int] = []
        for _ in range(count):
            async with asyncio.TaskGroup() as group:
                group.create_task(append_result(results))
        check_result(len(results), count)


WORKLOADS = {
    workload.__name__.removeprefix("measure_"): workload
    for workload in (
        measure_ring,
        measure_tell,
        measure_ask,
        measure_ask_between,
        measure_suspend,
        measure_spawn,
        measure_memory,
        measure_pool,
        measure_timers,
        measure_scopes,
    )
}

if __name__ == "__main__":
    main(WORKLOADS)
