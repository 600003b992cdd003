"""uvactor with function actors."""

import asyncio

from uvactor import Context

from .drivers import IntRef, ask_repeatedly, create_awaiting_workloads, create_basic_workloads
from .rounds import main


async def run_ring_node(
    ctx: Context[int], index: int, nodes: list[IntRef], last_indexes: asyncio.Queue[int]
) -> None:
    successor = nodes[(index + 1) % len(nodes)]
    async for hop_count in ctx:
        if hop_count:
            successor.tell(hop_count - 1)
        else:
            last_indexes.put_nowait(index)


async def run_counter(ctx: Context[int]) -> None:
    total = 0
    async for amount in ctx:
        total += amount
        ctx.reply(total)


async def run_suspending_counter(ctx: Context[int]) -> None:
    total = 0
    async for amount in ctx:
        await asyncio.sleep(0)
        total += amount
        ctx.reply(total)


async def run_caller(ctx: Context[int], target: IntRef) -> None:
    async for count in ctx:
        ctx.reply(await ask_repeatedly(target, count))


WORKLOADS = {
    **create_basic_workloads(run_ring_node, run_counter),
    **create_awaiting_workloads(run_caller, run_counter, run_suspending_counter),
}

if __name__ == "__main__":
    main(WORKLOADS)
