"""An error is a `NotDelivered` exactly when no handler saw the message, on both transports."""

import asyncio
import pickle

import pytest

from tests.runtime.remote.support import DEAD_AFTER, Echo, Recorder, open_node, open_node_pair
from tests.runtime.support import wait_until
from uvactor import Actor, ActorFailed, ActorStopped
from uvactor.remote import NotDelivered, RemoteError, Unreachable
from uvactor.remote._protocol import Failure


async def test_call_to_unexported_name_fails_immediately(address):
    async with open_node(address, dead_after=1000) as node:
        missing = node.cluster.ref("missing")
        missing.tell("told")
        for call in (missing.ask, missing.send):
            with pytest.raises(ActorStopped, match="'missing' is not exported") as raised:
                await call(1, timeout=None)
            assert isinstance(raised.value, NotDelivered)
            assert not isinstance(raised.value, Unreachable)
        assert node.dead_letters == ["told"]


async def test_ask_queued_behind_a_crash_is_not_delivered(address):
    async def crash_when_queued(context):
        await wait_until(exporter.count_queued_messages)
        raise OSError("disk")

    async with open_node_pair(address) as (caller, exporter):
        await exporter.export_actor(crash_when_queued, "failing", on_failure="stop")
        with pytest.raises(ActorFailed) as raised:
            await caller.cluster.ref("failing").ask(1)
        assert isinstance(raised.value, NotDelivered)


async def test_kill_distinguishes_the_running_ask_from_queued_and_blocked_calls(address):
    async with open_node_pair(address) as (caller, exporter):
        received = []
        actor = await exporter.export_actor(Recorder, "blocked", received, asyncio.Event(), mailbox=1)
        ref = caller.cluster.ref("blocked")
        calls = asyncio.gather(ref.ask(0), ref.ask(1), ref.ask(2), ref.send(3), return_exceptions=True)
        await wait_until(lambda: received and exporter.count_inbound_calls() == 4)
        await actor.kill()
        errors = await calls
        assert all(isinstance(error, ActorStopped) for error in errors)
        assert [isinstance(error, NotDelivered) for error in errors] == [False, True, True, True]
        assert received == [0]


async def test_error_in_pool_key_function_is_not_delivered(address):
    async with open_node_pair(address) as (caller, exporter):
        await exporter.cluster.export(exporter.system.pool(Echo, size=2, key=len), "pool", message=object)
        pool = caller.cluster.ref("pool")
        with pytest.raises(RemoteError, match="TypeError") as raised:
            await pool.ask(1)
        assert isinstance(raised.value, NotDelivered)
        assert await pool.ask("valid") == "valid"


async def test_not_delivered_from_a_nested_call_does_not_describe_the_outer_call(address):
    class Forwarder(Actor):
        async def receive(self, message):
            return await exporter.cluster.ref("missing").ask(message)

    async with open_node_pair(address) as (caller, exporter):
        await exporter.export_actor(Forwarder, "forwarder")
        with pytest.raises(ActorStopped, match="'missing' is not exported") as raised:
            await caller.cluster.ref("forwarder").ask(1)
        assert type(raised.value) is ActorStopped


async def test_call_in_flight_to_a_killed_process_may_have_been_handled(address, start_node):
    process = await start_node(address, "worker")
    async with open_node(address, dead_after=DEAD_AFTER) as node:
        termination, worker = await node.establish_watch("worker"), node.cluster.ref("worker")
        ask_task = asyncio.create_task(worker.ask("defer", timeout=None))
        await process.stdout.readline()
        process.kill()
        with pytest.raises(Unreachable, match="may have been handled") as raised:
            await ask_task
        assert not isinstance(raised.value, NotDelivered)
        assert type((await termination).error) is Unreachable
        with pytest.raises(NotDelivered):
            await worker.ask(1)
        replacement = await start_node(address, "worker")
        assert await worker.ask("pid") == replacement.pid


@pytest.mark.parametrize("type_name", ["ActorStopped", "BadMessage", "MailboxFull", "KeyError"])
def test_not_delivered_errors_can_be_pickled(type_name):
    error = Failure(type_name, "text", is_undelivered=True).to_exception()
    copy = pickle.loads(pickle.dumps(error))
    assert isinstance(copy, NotDelivered)
    assert (type(copy), str(copy)) == (type(error), str(error))
