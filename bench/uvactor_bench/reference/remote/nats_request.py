"""Bare nats-py on uvloop: `request` on one side, a subscription's callback on the other."""

import asyncio

import nats
from msgspec.msgpack import Decoder, encode
from nats.aio.msg import Msg

from .load import ReadyCallback, measure_call_rate, run_over_nats

decode = Decoder(int).decode


async def run_callee(url: str, signal_ready: ReadyCallback) -> None:
    total = 0

    async def add_amount(request: Msg) -> None:
        nonlocal total
        total += decode(request.data)
        await request.respond(encode(total))

    async with await nats.connect(url) as client:
        await client.subscribe("counter", cb=add_amount)
        await client.flush()
        await client.flush()  # the first flush sends its PING before the SUB
        signal_ready()
        await asyncio.Future()


async def run_caller(url: str) -> None:
    async with await nats.connect(url) as client:

        async def increment_counter() -> int:
            return decode((await client.request("counter", encode(1), timeout=30)).data)

        await measure_call_rate(increment_counter)


if __name__ == "__main__":
    run_over_nats(run_callee, run_caller)
