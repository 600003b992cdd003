"""Draining and closing a node."""

import asyncio
import os
import threading
from contextlib import suppress

import pytest

import uvactor
from tests.runtime.remote.support import Echo, Recorder, connect_to_address, open_node
from tests.runtime.support import wait_until
from uvactor import ActorStopped, ActorSystem, State
from uvactor.remote import NotDelivered, Unreachable
from uvactor.remote.lowlevel import is_connected, start_remote_ask


@pytest.mark.parametrize("run", [asyncio.run, uvactor.run], ids=["asyncio", "uvloop"])
def test_node_leaks_no_task_thread_or_descriptor(address, run):
    async def use_node():
        async with open_node(address) as node:
            await node.export_actor(Echo, "echo")
            assert await node.cluster.ref("echo").ask(1) == 1
        await wait_until(lambda: len(asyncio.all_tasks()) == 1)

    run(use_node())  # the first event loop of a process opens descriptors that later ones share
    threads, descriptor_count = set(threading.enumerate()), len(os.listdir("/dev/fd"))
    run(use_node())
    assert set(threading.enumerate()) <= threads
    assert len(os.listdir("/dev/fd")) <= descriptor_count


async def test_node_works_with_an_eager_task_factory(address):
    asyncio.get_running_loop().set_task_factory(asyncio.eager_task_factory)
    try:
        async with open_node(address) as node:
            await node.export_actor(Echo, "echo")
            assert await node.cluster.ref("echo").ask(1) == 1
    finally:
        asyncio.get_running_loop().set_task_factory(None)


async def test_drain_delivers_pending_tells(address):
    async with open_node(address) as exporter:
        received = []
        await exporter.export_actor(Recorder, "log", received)
        async with open_node(address) as caller:
            await caller.export_actor(Recorder, "own", received)
            caller.cluster.ref("own").tell("own")
            for number in range(2000):
                caller.cluster.ref("log").tell(number)
        await exporter.system.settle()
        assert (len(received), caller.dead_letters) == (2001, [])


async def test_drain_waits_for_busy_actors_on_nats(broker):
    async def tell_after_delay(context, target):
        await asyncio.sleep(0.05)
        target.tell("late")

    async with open_node(broker.url) as exporter:
        received = []
        await exporter.export_actor(Recorder, "log", received)
        async with open_node(broker.url) as caller:
            caller.system.spawn(tell_after_delay, caller.cluster.ref("log"))
        await exporter.system.settle()
        assert received == ["late"]


async def test_drain_does_not_wait_for_busy_actors_on_unix_sockets(socket_directory):
    async with ActorSystem() as system, asyncio.timeout(20):
        unblocked = asyncio.Event()
        async with connect_to_address(system, socket_directory) as cluster:
            system.spawn(Recorder, [], unblocked).tell(1)
        assert not is_connected(cluster)
        unblocked.set()


async def test_every_call_during_a_drain_is_answered_or_not_delivered(address):
    async def ask_until_rejected(first_number):
        with suppress(NotDelivered):
            for number in range(first_number, 10**9, 20):
                replies.append(await ref.ask(number))

    async with open_node(address) as caller:
        ref, received, replies = caller.cluster.ref("log"), [], []
        async with open_node(address) as exporter:
            await exporter.export_actor(Recorder, "log", received)
            callers = asyncio.gather(*map(ask_until_rejected, range(20)))
            await wait_until(lambda: len(received) > 200)
        await callers
        assert sorted(replies) == sorted(received)


async def test_group_member_that_drains_under_load_fails_no_ask(broker):
    async def ask_repeatedly():
        while not has_exited:
            assert await pool.ask(1) == 1

    async with open_node(broker.url) as caller:
        await caller.export_actor(Echo, "pool", group=True)
        pool, has_exited, received = caller.cluster.ref("pool"), False, []
        callers = asyncio.gather(*(ask_repeatedly() for _ in range(20)))
        async with open_node(broker.url) as exporter:
            await exporter.export_actor(Recorder, "pool", received, group=True)
            await wait_until(lambda: len(received) > 100)
        has_exited = True
        await callers


@pytest.mark.parametrize("raises_exception", [True, False], ids=["exception", "drain timeout"])
async def test_close_distinguishes_started_calls_from_queued_ones(address, raises_exception):
    async with open_node(address, dead_after=1000) as caller, ActorSystem() as system:
        received, unblocked = [], asyncio.Event()
        actor = system.spawn(Recorder, received, unblocked, daemon=True)
        with suppress(KeyError):
            async with connect_to_address(system, address, drain_timeout=0.05) as cluster:
                await cluster.export(actor, "blocked", message=int)
                termination = await caller.establish_watch("blocked")
                started, queued = (start_remote_ask(caller.cluster.ref("blocked"), key) for key in (1, 2))
                await wait_until(lambda: received and any(info.queued for info in system.snapshot()))
                if raises_exception:
                    raise KeyError
        with pytest.raises(Unreachable, match="no longer exported") as raised:
            await started
        assert not isinstance(raised.value, NotDelivered)
        with pytest.raises(NotDelivered, match="no longer exported"):
            await queued
        assert (await termination).state is (State.CANCELLED if raises_exception else State.COMPLETED)
        unblocked.set()
        await actor.stop()
        assert received == [1]


async def test_references_fail_after_the_node_has_closed(address):
    async with ActorSystem() as system:
        async with connect_to_address(system, address) as cluster:
            ref = cluster.ref("any")
            assert is_connected(cluster)
        assert not is_connected(cluster)
        with pytest.raises(ActorStopped, match="closed"):
            await ref.ask(1)
        assert isinstance(start_remote_ask(ref, 1).exception(), NotDelivered)
        ref.tell(1)
        assert system.snapshot().dead_letters == 1
        terminations = []
        ref.add_watcher(terminations.append)
        await wait_until(lambda: terminations)
        assert isinstance(terminations[0].error, Unreachable)
