"""The cost of a round trip on Unix sockets, for both nodes together. Time it with `--benchmark-enable`."""

import asyncio
from contextlib import AsyncExitStack

import msgspec
import pytest
import uvloop

from tests.runtime.remote.support import Echo
from uvactor import Actor, ActorSystem
from uvactor.remote.lowlevel import connect_ipc, start_remote_ask


class Message(msgspec.Struct, array_like=True):
    key: str
    amount: int


class DeferredEcho(Actor):
    def receive(self, message):
        self.context.defer_reply().set_result(message)


@pytest.mark.parametrize("call_count", [1, 1000])
@pytest.mark.parametrize("factory", [Echo, DeferredEcho])
def test_batch_of_round_trips(benchmark, socket_directory, factory, call_count):
    """Each measured run makes 1000 round trips, `call_count` at a time, so its milliseconds are µs per call."""
    message = Message("key", 1)

    async def run_batches(ref):
        for _ in range(1000 // call_count):
            replies = [start_remote_ask(ref, message) for _ in range(call_count)]
            await replies[-1]
        return [reply.result() for reply in replies]

    async def run_benchmark():
        loop = asyncio.get_running_loop()
        async with AsyncExitStack() as stack:
            system = await stack.enter_async_context(ActorSystem())
            cluster = await stack.enter_async_context(connect_ipc(system, socket_directory))
            await cluster.export(system.spawn(factory), "echo", message=Message)
            ref = cluster.ref("echo", reply=Message)
            # The fixture is synchronous, so it runs on a thread and submits each run to this loop.
            return await asyncio.to_thread(
                benchmark, lambda: asyncio.run_coroutine_threadsafe(run_batches(ref), loop).result()
            )

    assert uvloop.run(run_benchmark()) == [message] * call_count
