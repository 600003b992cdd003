"""Watching remote names."""

import asyncio

import nats
import pytest

from tests.runtime.remote.support import DEAD_AFTER, Echo, open_node, open_node_pair
from tests.runtime.support import wait_until
from uvactor import ActorStopped, State
from uvactor.remote import Unreachable


@pytest.mark.parametrize(("method_name", "state"), [("stop", State.COMPLETED), ("kill", State.CANCELLED)])
async def test_watcher_receives_the_final_state(address, method_name, state):
    async with open_node_pair(address) as (caller, exporter):
        ref = await exporter.export_actor(Echo, "echo")
        termination = await caller.establish_watch("echo")
        await getattr(ref, method_name)()
        terminated = await termination
        assert (terminated.ref, terminated.state) == (caller.cluster.ref("echo"), state)


async def test_watcher_receives_the_exception(address):
    async def raise_key_error(context):
        raise KeyError(await context.receive())

    async with open_node_pair(address) as (caller, exporter):
        await exporter.export_actor(raise_key_error, "failing", on_failure="stop")
        termination = await caller.establish_watch("failing")
        caller.cluster.ref("failing").tell("key")
        terminated = await termination
        assert (terminated.state, str(terminated.error)) == (State.FAILED, "KeyError: 'key'")


async def test_watch_of_unexported_name_terminates_immediately(address):
    async with open_node(address, dead_after=1000) as node:
        assert type((await node.start_watch("missing")).error) is ActorStopped


async def test_process_that_exits_notifies_its_watchers(address, start_node):
    process = await start_node(address, "worker")
    async with open_node(address) as node:
        termination = await node.establish_watch("worker")
        node.cluster.ref("worker").tell("stop")
        assert (await termination).state is State.COMPLETED
        assert await process.wait() == 0


async def test_new_export_of_the_name_does_not_hide_a_crash(address, start_node):
    process = await start_node(address, "worker")
    async with open_node(address, dead_after=DEAD_AFTER) as node:
        termination = await node.establish_watch("worker")
        process.kill()
        await process.wait()
        await node.export_actor(Echo, "worker")
        assert isinstance((await termination).error, Unreachable)


async def test_removed_watcher_is_not_called(address):
    async with open_node_pair(address) as (caller, exporter):
        ref = await exporter.export_actor(Echo, "echo")
        notifications = []
        caller.cluster.ref("echo").add_watcher(notifications.append)
        termination = await caller.establish_watch("echo")
        caller.cluster.ref("echo").remove_watcher(notifications.append)
        await ref.stop()
        await termination
        assert notifications == []


async def test_group_terminates_with_its_last_member(broker):
    async with open_node_pair(broker.url, dead_after=DEAD_AFTER) as (caller, exporter):
        first, last = [await node.export_actor(Echo, "pool", group=True) for node in (caller, exporter)]
        termination = await caller.establish_watch("pool")
        await first.stop()
        done, _ = await asyncio.wait([termination], timeout=DEAD_AFTER)
        assert not done
        await last.kill()
        assert (await termination).state is State.CANCELLED


async def test_lost_termination_notice_ends_only_its_own_watch(broker, monkeypatch):
    async with open_node_pair(broker.url, dead_after=DEAD_AFTER) as (caller, exporter):
        stopped, running = [await exporter.export_actor(Echo, name) for name in ("stopped", "running")]
        terminations = [await caller.establish_watch(name) for name in ("stopped", "running")]
        with monkeypatch.context() as patch:
            patch.setattr("uvactor.remote._nats.transport.TERMINATION_PREFIX", "discarded.")
            await stopped.stop()
            assert isinstance((await terminations[0]).error, Unreachable)
        await running.stop()
        assert (await terminations[1]).state is State.COMPLETED


async def test_idle_traffic_does_not_grow_with_the_number_of_names(broker):
    async def record_subject(message):
        subjects.append(message.subject)

    async with open_node_pair(broker.url, dead_after=DEAD_AFTER) as (caller, exporter):
        names = [f"name-{number}" for number in range(100)]
        await asyncio.gather(*(exporter.export_actor(Echo, name) for name in names))
        terminations, subjects = [], []
        for name in names:
            caller.cluster.ref(name).add_watcher(terminations.append)
        await wait_until(lambda: all(map(caller.is_watch_established, names)))
        async with await nats.connect(broker.url) as monitor:
            await monitor.subscribe("uvactor.>", cb=record_subject)
            await wait_until(lambda: subjects.count("uvactor.nodes") > 3)
        assert {subject.split(".")[1] for subject in subjects} == {"node", "nodes"}
        assert terminations == []
