"""uvactor with `def` handlers, and `async def` ones in the workloads that must await."""

import asyncio

from uvactor import Actor, ActorSystem, Context

from .async_handlers import AWAITING_WORKLOADS
from .drivers import IntRef, create_basic_workloads
from .rounds import CALLER_COUNT, POOL_SIZE, TIMER_DELAY, Rounds, check_result, main


class RingNode(Actor[int, None]):
    def __init__(self, index: int, nodes: list[IntRef], last_indexes: asyncio.Queue[int]) -> None:
        self.index = index
        self.successor = nodes[(index + 1) % len(nodes)]
        self.last_indexes = last_indexes

    def receive(self, hop_count: int) -> None:
        if hop_count:
            self.successor.tell(hop_count - 1)
        else:
            self.last_indexes.put_nowait(self.index)


class Counter(Actor[int, int]):
    def __init__(self) -> None:
        self.total = 0

    def receive(self, amount: int) -> int:
        self.total += amount
        return self.total


class Doubler(Actor[int, int]):
    def receive(self, amount: int) -> int:
        return 2 * amount


class TimerCounter(Actor[int, None]):
    """A positive message starts that many timers, each of which sends 0."""

    def __init__(self, totals: asyncio.Queue[int]) -> None:
        self.totals = totals
        self.started_count = self.fired_count = 0

    def receive(self, count: int) -> None:
        if count:
            self.started_count, self.fired_count = count, 0
            for _ in range(count):
                self.context.after(TIMER_DELAY, 0)
        else:
            self.fired_count += 1
            if self.fired_count == self.started_count:
                self.totals.put_nowait(self.fired_count)


async def measure_pool(rounds: Rounds) -> None:
    async def sum_replies(count: int) -> int:
        return sum([await pool.ask(1) for _ in range(count)])

    async with ActorSystem() as system:
        pool = system.pool(Doubler, size=POOL_SIZE)
        for count in rounds:
            sums = await asyncio.gather(*(sum_replies(count // CALLER_COUNT) for _ in range(CALLER_COUNT)))
            check_result(sum(sums), 2 * count)


async def measure_timers(rounds: Rounds) -> None:
    totals: asyncio.Queue[int] = asyncio.Queue()
    async with ActorSystem() as system:
        ref = system.spawn(TimerCounter, totals)
        for count in rounds:
            ref.tell(count)
            check_result(await totals.get(), count)


async def measure_scopes(rounds: Rounds) -> None:
    async def append_result(context: Context[None], results: list[int]) -> None:
        results.append(1)

    async with ActorSystem() as system:
        for count in rounds:
            results: list[int] = []
            for _ in range(count):
                async with system.scope() as scope:
                    scope.spawn(append_result, results)
            check_result(len(results), count)


WORKLOADS = {
    **create_basic_workloads(RingNode, Counter),
    **AWAITING_WORKLOADS,
    "pool": measure_pool,
    "timers": measure_timers,
    "scopes": measure_scopes,
}

if __name__ == "__main__":
    main(WORKLOADS)
