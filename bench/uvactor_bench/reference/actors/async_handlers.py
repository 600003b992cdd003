"""uvactor with `async def` handlers."""

import asyncio

from uvactor import Actor

from .drivers import IntRef, ask_repeatedly, create_awaiting_workloads, create_basic_workloads
from .rounds import main


class RingNode(Actor[int, None]):
    def __init__(self, index: int, nodes: list[IntRef], last_indexes: asyncio.Queue[int]) -> None:
        self.index = index
        self.successor = nodes[(index + 1) % len(nodes)]
        self.last_indexes = last_indexes

    async def receive(self, hop_count: int) -> None:
        if hop_count:
            self.successor.tell(hop_count - 1)
        else:
            self.last_indexes.put_nowait(self.index)


class Counter(Actor[int, int]):
    def __init__(self) -> None:
        self.total = 0

    async def receive(self, amount: int) -> int:
        self.total += amount
        return self.total


class SuspendingCounter(Counter):
    async def receive(self, amount: int) -> int:
        await asyncio.sleep(0)
        self.total += amount
        return self.total


class Caller(Actor[int, int]):
    def __init__(self, counter: IntRef) -> None:
        self.counter = counter

    async def receive(self, count: int) -> int:
        return await ask_repeatedly(self.counter, count)


WORKLOADS = create_basic_workloads(RingNode, Counter)
AWAITING_WORKLOADS = create_awaiting_workloads(Caller, Counter, SuspendingCounter)

if __name__ == "__main__":
    main(WORKLOADS)
