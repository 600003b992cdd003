"""Limits on pending calls and unsent replies, and the withdrawal of calls, on both transports."""

import asyncio
import time

import pytest

from tests.runtime.remote.support import DEAD_AFTER, Recorder, open_node, open_node_pair
from tests.runtime.support import wait_until
from uvactor import Actor, MailboxFull
from uvactor.remote import NotDelivered, Unreachable, _admission, _rpc_server, _send_window
from uvactor.remote.lowlevel import start_remote_ask


async def export_blocked_actor(caller, exporter):
    """Export an actor that is handling "running", and whose mailbox is full with "queued"."""
    received, unblocked = [], asyncio.Event()
    await exporter.export_actor(Recorder, "slow", received, unblocked, mailbox=1)
    slow = caller.cluster.ref("slow")
    await slow.send("running")
    await slow.send("queued")
    return slow, received, unblocked


async def test_send_and_ask_wait_for_capacity_beyond_dead_after(address):
    async with open_node_pair(address, dead_after=DEAD_AFTER) as (caller, exporter):
        slow, received, unblocked = await export_blocked_actor(caller, exporter)
        calls = [asyncio.create_task(slow.send("sent")), asyncio.create_task(slow.ask("asked"))]
        done, _ = await asyncio.wait(calls, timeout=DEAD_AFTER)
        unblocked.set()
        assert not done
        assert await asyncio.gather(*calls) == [None, "asked"]
        assert received == ["running", "queued", "sent", "asked"]


async def test_tell_to_full_mailbox_is_one_dead_letter(address):
    async with open_node_pair(address) as (caller, exporter):
        slow, received, unblocked = await export_blocked_actor(caller, exporter)
        slow.tell("dropped")
        await wait_until(lambda: exporter.dead_letters)
        unblocked.set()
        await slow.ask("last")
        assert (caller.dead_letters, exporter.dead_letters) == ([], ["dropped"])
        assert received == ["running", "queued", "last"]


@pytest.mark.parametrize("mailbox", [1, 7, 100_000])
async def test_burst_preserves_order_and_accounts_for_every_message(address, mailbox):
    async def tell_number(number):
        log.tell(number)

    async with open_node_pair(address) as (caller, exporter):
        received = []
        await exporter.export_actor(Recorder, "log", received, mailbox=mailbox)
        log = caller.cluster.ref("log")
        await asyncio.gather(
            *((log.send, log.ask, tell_number)[number % 3](number) for number in range(3000))
        )
        await log.ask(3000)
        assert received == sorted(received)
        assert sorted(received + exporter.dead_letters) == list(range(3001))
        assert all(number % 3 == 2 for number in exporter.dead_letters)


@pytest.mark.parametrize("timeout", [0.05, 0.6], ids=["immediate timer", "deferred timer"])
@pytest.mark.parametrize("method_name", ["send", "ask"])
async def test_timeout_withdraws_a_call_that_waits_for_capacity(address, method_name, timeout):
    async with open_node_pair(address) as (caller, exporter):
        slow, received, unblocked = await export_blocked_actor(caller, exporter)
        start_time = time.monotonic()
        with pytest.raises(TimeoutError, match=f"no reply from 'slow' within timeout={timeout} s"):
            await getattr(slow, method_name)("late", timeout=timeout)
        assert time.monotonic() - start_time > timeout - 0.01
        slow.tell("marker")  # arrives after the cancellation
        await wait_until(lambda: "marker" in exporter.dead_letters)
        unblocked.set()
        await slow.ask("last")
        assert received == ["running", "queued", "last"]


async def test_cancelled_ask_in_the_mailbox_becomes_a_dead_letter(address):
    async with open_node_pair(address) as (caller, exporter):
        received, unblocked = [], asyncio.Event()
        await exporter.export_actor(Recorder, "slow", received, unblocked)
        slow = caller.cluster.ref("slow")
        await slow.send("running")
        reply = start_remote_ask(slow, "cancelled")
        await wait_until(exporter.count_inbound_calls)
        reply.cancel()
        await wait_until(lambda: not exporter.count_inbound_calls())
        unblocked.set()
        await slow.ask("last")
        assert (received, exporter.dead_letters) == (["running", "last"], ["cancelled"])


async def test_send_window_limits_bytes(address):
    async with open_node_pair(address) as (caller, exporter):
        received = []
        await exporter.export_actor(Recorder, "log", received)
        log, megabyte = caller.cluster.ref("log"), b"x" * 1_000_000
        for _ in range(34):
            log.tell(megabyte)
        with pytest.raises(MailboxFull, match=r"await ref\.send"):
            log.tell("rejected")
        await asyncio.gather(log.send("sent"), log.ask("asked"))
        assert received == [megabyte] * 34 + ["sent", "asked"]


async def test_send_window_limits_call_count(address, monkeypatch):
    monkeypatch.setattr(_send_window, "MAX_IN_FLIGHT_CALLS", 3)
    async with open_node_pair(address) as (caller, exporter):
        received = []
        await exporter.export_actor(Recorder, "log", received)
        log = caller.cluster.ref("log")
        for number in range(3):
            log.tell(number)
        with pytest.raises(MailboxFull):
            log.tell("rejected")
        start_remote_ask(log, "cancelled while waiting").cancel()
        assert await asyncio.gather(*map(log.ask, range(3, 50))) == list(range(3, 50))
        assert received == list(range(50))


async def test_export_limits_calls_that_wait_for_its_mailbox(address, monkeypatch):
    monkeypatch.setattr(_rpc_server, "MAX_WAITING_CALLS", 1)
    async with open_node_pair(address) as (caller, exporter):
        slow, received, unblocked = await export_blocked_actor(caller, exporter)
        first, second = start_remote_ask(slow, 1), start_remote_ask(slow, 2)
        with pytest.raises(MailboxFull, match="already waiting") as raised:
            await second
        assert isinstance(raised.value, NotDelivered)
        unblocked.set()
        assert await first == 1
        assert await slow.ask(3) == 3
        assert received == ["running", "queued", 1, 3]


PAGE = bytes(50_000)


class PageStore(Actor):
    def __init__(self, on_message):
        self.on_message = on_message

    def receive(self, key):
        self.on_message(key)
        return PAGE


class SuspendingPageStore(PageStore):
    async def receive(self, key):
        if key == 0:
            await asyncio.sleep(0.1)  # the other asks queue up in the mailbox
        return super().receive(key)


@pytest.fixture
def small_reply_buffer(monkeypatch):
    monkeypatch.setattr(_admission, "HIGH_WATER_MARK", 2 * len(PAGE))


@pytest.mark.parametrize("mailbox", [10, 100_000])
@pytest.mark.parametrize("factory", [PageStore, SuspendingPageStore])
async def test_unsent_replies_are_bounded_without_failing_a_call(
    address, factory, mailbox, small_reply_buffer
):
    def record_message(key):
        received.append(key)
        buffer_sizes.append(exporter.count_unsent_reply_bytes())

    async with open_node_pair(address) as (caller, exporter):
        received, buffer_sizes = [], []
        await exporter.export_actor(factory, "store", record_message, mailbox=mailbox)
        replies = await asyncio.gather(*map(caller.cluster.ref("store").ask, range(300)))
        assert replies == [PAGE] * 300
        assert received == list(range(300))
        assert exporter.dead_letters == []
        assert max(buffer_sizes) < 3 * len(PAGE)


async def test_tell_does_not_overtake_asks_that_are_paused(address, small_reply_buffer):
    async with open_node_pair(address) as (caller, exporter):
        received, replies = [], []
        await exporter.export_actor(SuspendingPageStore, "store", received.append)
        store = caller.cluster.ref("store")
        for key in range(60):
            if key in (10, 20):
                store.tell(key)
            else:
                replies.append(start_remote_ask(store, key))
        await asyncio.gather(*replies)
        assert received == list(range(60))


async def test_deferred_replies_past_the_hard_limit_become_errors(broker, small_reply_buffer):
    class Deferrer(Actor):
        def receive(self, message):
            deferred_replies.append(self.context.defer_reply())

    async with open_node_pair(broker.url) as (caller, exporter):
        deferred_replies = []
        await exporter.export_actor(Deferrer, "deferrer")
        replies = [start_remote_ask(caller.cluster.ref("deferrer"), key) for key in range(200)]
        await wait_until(lambda: len(deferred_replies) == 200)
        for deferred_reply in deferred_replies:
            deferred_reply.set_result(PAGE)
        outcomes = await asyncio.gather(*replies, return_exceptions=True)
        assert {type(outcome) for outcome in outcomes} == {bytes, Unreachable}


async def test_completed_calls_and_watches_retain_no_state(address):
    async with open_node(address, dead_after=DEAD_AFTER) as node:
        for number in range(200):
            node.cluster.ref(f"name-{number}").tell(number)
        await node.start_watch("missing")
        client = node.cluster._client
        await wait_until(lambda: not (client.pending_calls or client.windows or client.watches._watchers))
        assert node.dead_letters == list(range(200))
