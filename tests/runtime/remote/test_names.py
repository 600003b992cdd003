"""Valid names, name conflicts and groups."""

import asyncio
import signal
from contextlib import AsyncExitStack

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.runtime.remote.support import (
    DEAD_AFTER,
    Echo,
    Recorder,
    open_node,
    open_node_pair,
    suspend_process,
)
from tests.runtime.support import wait_until
from uvactor import ActorStopped
from uvactor.remote._nats.heartbeat import HeartbeatResponder
from uvactor.remote._protocol import validate_name


async def test_name_cannot_contain_a_wildcard_or_separator(address):
    async with open_node(address) as node:
        for name in ["", "*", ">", "a.*", "a.>", "a b", "a\r\nPUB x 0", "a..b", ".a", "a\0", "a" * 201]:
            with pytest.raises(ValueError, match="invalid export name"):
                node.cluster.ref(name)
            with pytest.raises(ValueError, match="invalid export name"):
                await node.export_actor(Echo, name)


@given(st.text("ab.*> \t\r\né\udc80"))
def test_name_is_valid_only_if_it_is_a_literal_subject(name):
    is_literal = all(token and set(token) <= set("abé") for token in name.split("."))
    try:
        validate_name(name)
    except ValueError:
        assert not is_literal
    else:
        assert is_literal


async def test_names_may_contain_dots_slashes_and_any_script(address):
    async with open_node_pair(address) as (caller, exporter):
        for name in ["rooms", "rooms.7", "/a/b", "räume/東京", "😀" * 200]:
            received = []
            await exporter.export_actor(Recorder, name, received)
            assert [await caller.cluster.ref(name).ask(name)] == received


@pytest.mark.parametrize("is_same_node", [True, False])
async def test_name_in_use_is_rejected(address, is_same_node):
    async with open_node_pair(address) as (caller, exporter):
        received = []
        await exporter.export_actor(Recorder, "name", received)
        with pytest.raises(ValueError, match="'name' is already exported"):
            await (exporter if is_same_node else caller).export_actor(Echo, "name")
        assert await asyncio.gather(*map(caller.cluster.ref("name").ask, range(20))) == received


async def test_name_is_released_when_its_actor_terminates(address):
    async with open_node_pair(address) as (caller, exporter):
        echo = caller.cluster.ref("echo")
        for number in range(3):
            ref = await exporter.export_actor(Echo, "echo")
            assert await echo.ask(number) == number
            termination = await caller.establish_watch("echo")
            await ref.stop()
            await termination
            with pytest.raises(ActorStopped):
                await echo.ask(number)


async def test_only_a_running_actor_can_be_exported(address):
    async with open_node(address) as node:
        with pytest.raises(TypeError, match="ref must be a Ref"):
            await node.cluster.export(Echo, "echo", message=int)
        ref = node.system.spawn(Echo)
        await ref.stop()
        with pytest.raises(ActorStopped, match="has terminated"):
            await node.cluster.export(ref, "echo", message=int)


@pytest.mark.parametrize("is_same_node", [True, False])
@pytest.mark.parametrize("is_first_group", [True, False])
async def test_name_is_shared_only_if_both_exports_are_groups(broker, is_first_group, is_same_node):
    async with open_node_pair(broker.url) as (caller, exporter):
        await exporter.export_actor(Echo, "name", group=is_first_group)
        with pytest.raises(ValueError, match="'name' is already exported"):
            await (exporter if is_same_node else caller).export_actor(Echo, "name", group=not is_first_group)


async def test_group_distributes_messages_and_handles_each_once(broker):
    async with open_node_pair(broker.url) as (caller, exporter):
        shares = [], [], []
        members = zip((caller, exporter, exporter), shares, strict=True)
        await asyncio.gather(
            *(node.export_actor(Recorder, "pool", share, group=True) for node, share in members)
        )
        await asyncio.gather(*map(caller.cluster.ref("pool").ask, range(300)))
        assert sorted(number for share in shares for number in share) == list(range(300))
        assert all(share and share == sorted(share) for share in shares)


async def test_exactly_one_concurrent_export_of_a_name_succeeds(broker):
    async with AsyncExitStack() as stack:
        nodes = [await stack.enter_async_context(open_node(broker.url)) for _ in range(4)]
        for name in "abcde":
            exports = (node.export_actor(Echo, name) for node in nodes)
            outcomes = await asyncio.gather(*exports, return_exceptions=True)
            assert sorted(type(outcome).__name__ for outcome in outcomes) == ["Ref", *["ValueError"] * 3]


async def test_export_that_waits_for_its_name_blocks_no_other_export(broker, start_node):
    suspend_process(await start_node(broker.url, "worker"))
    async with open_node(broker.url, dead_after=1000) as node:
        waiting_export = asyncio.create_task(node.export_actor(Echo, "worker"))
        names = [f"room.{number}" for number in range(300)]
        refs = await asyncio.gather(*(node.export_actor(Echo, name) for name in names))
        assert await asyncio.gather(*(node.cluster.ref(name).ask(name) for name in names)) == names
        with pytest.raises(ValueError, match="already exported"):
            await node.export_actor(Echo, "worker")
        waiting_export.cancel()
        await asyncio.gather(asyncio.wait([waiting_export]), *(ref.stop() for ref in refs))
        await wait_until(lambda: not node.cluster._exports_by_name)


@pytest.mark.parametrize("is_announcement_lost", [False, True])
async def test_newer_of_two_conflicting_exports_is_removed(
    broker, start_node, caplog, monkeypatch, is_announcement_lost
):
    older_process = await start_node(broker.url, "worker")
    suspend_process(older_process)
    if is_announcement_lost:
        send_publications = HeartbeatResponder._send_publications

        def drop_announcements(responder, publications):
            send_publications(
                responder, [one for one in publications if not one[0].startswith("uvactor.held.")]
            )

        monkeypatch.setattr(HeartbeatResponder, "_send_publications", drop_announcements)
    async with open_node(broker.url, dead_after=DEAD_AFTER) as node:
        await node.export_actor(Echo, "worker")
        older_process.send_signal(signal.SIGCONT)
        await wait_until(lambda: "already exported by an older node" in caplog.text)
        await wait_until(lambda: not node.cluster._stopping_exports)
        assert {await node.cluster.ref("worker").ask("pid") for _ in range(20)} == {older_process.pid}
