"""Finding out what a busy actor is doing: snapshots, call graphs and the log of blocking handlers."""

import asyncio
import time

from tests.runtime.support import AsyncWorker, RecordingSystem, Worker, in_virtual_time, start_task
from uvactor import WaitInfo
from uvactor._core.execution import watchdog


async def sleep_in_handler(worker):
    await asyncio.sleep(10)


@in_virtual_time
async def test_a_snapshot_follows_a_wait_to_the_line_where_it_ends():
    async with RecordingSystem() as system:
        client, server = system.spawn(AsyncWorker, name="client"), system.spawn(AsyncWorker, name="server")
        system.spawn(Worker, name="idle")
        client.tell(lambda _: asyncio.gather(server.ask(sleep_in_handler)))
        await asyncio.sleep(3)
        client_info, server_info, idle_info = snapshot = system.snapshot()
    assert client_info.waiting_for == (WaitInfo("reply", "server"),)
    assert (server_info.handler_seconds, server_info.message_type) == (3, "function")
    assert [frame.function for frame in server_info.stack] == [
        "AsyncWorker.receive",
        "sleep_in_handler",
        "sleep",
    ]
    assert f"at {__file__}:{sleep_in_handler.__code__.co_firstlineno + 1}" in str(snapshot)
    assert (idle_info.handler_seconds, idle_info.message_type, idle_info.stack) == (None, None, ())


@in_virtual_time
async def test_an_ask_appears_in_the_asyncio_call_graph():
    async def get_awaiting_tasks(worker):
        await asyncio.sleep(1)
        return [graph.future for graph in asyncio.capture_call_graph().awaited_by]

    async with RecordingSystem() as system:
        ref = system.spawn(AsyncWorker)
        for _ in range(2):
            task = await start_task(ref.ask(get_awaiting_tasks))
            assert await task == [task]


async def test_a_handler_that_blocks_the_loop_is_logged_once(caplog, monkeypatch):
    def block_until_logged(worker):
        deadline = time.monotonic() + 30
        while not caplog.records and time.monotonic() < deadline:
            time.sleep(0.01)
        time.sleep(0.1)
        return system.snapshot()

    monkeypatch.setattr(watchdog, "BLOCKING_THRESHOLD", 0.02)
    monkeypatch.setattr(watchdog, "_SAMPLE_INTERVAL", 0.01)
    async with RecordingSystem() as system:
        [info] = await system.spawn(Worker, name="blocker").ask(block_until_logged)
    [message] = [message for message in caplog.messages if "block_until_logged" in message]
    assert "actor 'blocker' has blocked the event loop" in message
    assert info.running
    assert info.handler_seconds >= 0.1
