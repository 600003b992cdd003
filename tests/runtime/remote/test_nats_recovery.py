"""Nodes and brokers that are killed, suspended or restarted. Asks have no timeout, so a hang fails a test."""

import asyncio
import itertools
import signal
import time
from contextlib import ExitStack, asynccontextmanager, suppress

import pytest

from tests.runtime.remote.support import DEAD_AFTER, Echo, open_node, require_nats_server, suspend_process
from tests.runtime.support import wait_until
from uvactor import ActorStopped, State
from uvactor.remote import NotDelivered, Unreachable
from uvactor.remote.lowlevel import is_connected
from uvactor_bench.reference.remote.broker import NatsServer


@pytest.fixture(autouse=True)
def _require_nats_server():
    require_nats_server()


class LoadGenerator:
    """Sends increasing numbers by tell, send and ask, and records the outcome of each."""

    def __init__(self, node):
        self.worker = node.cluster.ref("worker")
        self.numbers = itertools.count()
        self.confirmed, self.undelivered, self.told = [], [], []
        self.is_running = True

    async def call_repeatedly(self, call):
        while self.is_running:
            self.told.append(next(self.numbers))
            self.worker.tell(self.told[-1])
            number = next(self.numbers)
            try:
                assert await call(number, timeout=None) in (number, None)
                self.confirmed.append(number)
            except ActorStopped as error:
                if isinstance(error, NotDelivered):
                    self.undelivered.append(number)
                await asyncio.sleep(0.01)

    async def wait_for_progress(self):
        target_count = len(self.confirmed) + 300
        await wait_until(lambda: len(self.confirmed) >= target_count)


@asynccontextmanager
async def generate_load(node):
    """Run a `LoadGenerator`, and on exit check its records against what the worker handled."""
    load = LoadGenerator(node)
    callers = asyncio.gather(*map(load.call_repeatedly, [load.worker.ask, load.worker.send] * 10))
    await load.wait_for_progress()
    yield load
    load.is_running = False
    await callers
    await wait_until(lambda: not node.cluster._client.pending_calls)
    handled = await load.worker.ask("numbers")
    assert handled == sorted(set(handled)), "a message was handled twice or out of order"
    assert set(load.confirmed) <= set(handled)
    assert set(load.undelivered).isdisjoint(handled)
    assert set(load.told) <= set(handled + node.dead_letters), "a tell was lost without a dead letter"


async def wait_until_reachable(worker):
    while True:
        with suppress(ActorStopped):
            return await worker.ask("pid")
        await asyncio.sleep(0.02)


async def test_suspended_node_fails_its_calls_and_watches(broker, start_node):
    process = await start_node(broker.url, "worker")
    async with open_node(broker.url, dead_after=DEAD_AFTER) as node:
        termination, worker = await node.establish_watch("worker"), node.cluster.ref("worker")
        ask_task = asyncio.create_task(worker.ask("defer", timeout=None))
        await process.stdout.readline()
        suspend_process(process)
        with pytest.raises(
            Unreachable, match=f"'worker' did not confirm the call within dead_after={DEAD_AFTER}"
        ):
            await ask_task
        terminated = await termination
        assert (terminated.state, type(terminated.error)) == (State.FAILED, Unreachable)
        worker.tell("lost")
        await wait_until(lambda: node.dead_letters == ["lost"])


async def test_crash_of_a_group_member_fails_only_its_own_asks(broker, start_node):
    victim = await start_node(broker.url, "pool", "--group")
    async with open_node(broker.url, dead_after=DEAD_AFTER) as node:
        termination, pool = await node.establish_watch("pool"), node.cluster.ref("pool")
        survivor = await start_node(broker.url, "pool", "--group")
        asks = [asyncio.create_task(pool.ask("defer", timeout=None)) for _ in range(40)]
        ask_counts = {victim: 0, survivor: 0}

        async def count_asks(process):
            async for _ in process.stdout:
                ask_counts[process] += 1

        counters = asyncio.gather(*map(count_asks, ask_counts))
        await wait_until(lambda: sum(ask_counts.values()) == len(asks))
        victim.kill()
        await wait_until(lambda: sum(ask.done() for ask in asks) >= ask_counts[victim])
        assert await pool.ask("pid") == survivor.pid
        await asyncio.wait([termination], timeout=DEAD_AFTER)
        assert (sum(not ask.done() for ask in asks), termination.done()) == (ask_counts[survivor], False)
        survivor.kill()
        assert {type(error) for error in await asyncio.gather(*asks, return_exceptions=True)} == {Unreachable}
        await asyncio.gather(termination, counters)


async def test_exporter_with_a_blocked_loop_is_not_reported_dead(broker, start_node):
    await start_node(broker.url, "worker")
    async with open_node(broker.url, dead_after=DEAD_AFTER) as node:
        termination, worker = await node.establish_watch("worker"), node.cluster.ref("worker")
        blocking_ask = asyncio.create_task(worker.ask(["block", 1.5 * DEAD_AFTER]))
        await asyncio.sleep(0.1)
        assert await worker.ask(1) == 1  # unread in the exporter's socket until the loop resumes
        assert (await blocking_ask, termination.done()) == ("unblocked", False)
        termination.cancel()


async def test_caller_with_a_blocked_loop_reports_no_failure(broker, start_node):
    await start_node(broker.url, "worker")
    async with open_node(broker.url, dead_after=DEAD_AFTER) as node:
        termination = await node.establish_watch("worker")
        ask_task = asyncio.create_task(node.cluster.ref("worker").ask(["block", 0.5]))
        await asyncio.sleep(0)
        time.sleep(DEAD_AFTER)
        assert (await ask_task, termination.done()) == ("unblocked", False)
        termination.cancel()


async def test_exports_and_references_survive_a_broker_restart_under_load(broker, start_node):
    await start_node(broker.url, "worker")
    async with open_node(broker.url, dead_after=DEAD_AFTER) as node, generate_load(node) as load:
        broker.kill()
        broker.start()
        await load.wait_for_progress()
        with pytest.raises(ValueError, match="already exported"):
            await node.export_actor(Echo, "worker")


async def test_short_outage_preserves_watches_and_buffered_messages(broker, start_node):
    await start_node(broker.url, "worker")
    async with open_node(broker.url) as node:
        termination, worker = await node.establish_watch("worker"), node.cluster.ref("worker")
        broker.kill()
        await wait_until(lambda: not is_connected(node.cluster))
        worker.tell(1)
        broker.start()
        assert (await worker.ask("numbers"), termination.done()) == ([1], False)
        termination.cancel()


@pytest.mark.parametrize("fault", ["killed", "suspended"])
async def test_long_outage_fails_pending_calls_and_then_recovers(broker, start_node, fault):
    await start_node(broker.url, "worker")
    async with open_node(broker.url, dead_after=DEAD_AFTER) as node:
        termination, worker = await node.establish_watch("worker"), node.cluster.ref("worker")
        broker.kill() if fault == "killed" else suspend_process(broker.process)
        messages = [b"x" * 1_000_000] * 20  # more than the socket buffers
        for message in messages:
            worker.tell(message)
        with pytest.raises(Unreachable) as raised:
            await worker.ask(1, timeout=None)
        assert isinstance(raised.value, NotDelivered)  # it never left the send queue
        assert isinstance((await termination).error, Unreachable)
        assert node.dead_letters == messages
        broker.kill()
        broker.start()
        await wait_until_reachable(worker)
        assert await worker.ask("numbers") == []


@pytest.mark.parametrize("failed_side", ["caller", "exporter"])
async def test_cluster_of_three_servers_survives_the_loss_of_one(start_node, failed_side):
    cluster_flags = ["--cluster_name", "test", "--cluster", "nats://127.0.0.1:-1"]
    with ExitStack() as stack:
        seed_server = stack.enter_context(NatsServer(*cluster_flags))
        servers = {
            side: stack.enter_context(NatsServer(*cluster_flags, "--routes", seed_server.route))
            for side in ("caller", "exporter")
        }
        await start_node(servers["exporter"].url, "worker")
        async with open_node(servers["caller"].url, dead_after=DEAD_AFTER, dont_randomize=True) as node:
            await wait_until_reachable(node.cluster.ref("worker"))
            async with generate_load(node) as load:
                servers[failed_side].kill()
                await load.wait_for_progress()


async def test_messages_dropped_for_a_slow_consumer_become_dead_letters(start_node, tmp_path):
    config_path = tmp_path / "nats.conf"
    config_path.write_text("max_pending: 1MB")
    with NatsServer("--config", str(config_path)) as broker:
        process = await start_node(broker.url, "worker")
        async with open_node(broker.url, dead_after=DEAD_AFTER) as node:
            suspend_process(process)
            worker = node.cluster.ref("worker")
            for number in range(200):
                worker.tell([number, b"x" * 100_000])
            await wait_until(lambda: not node.cluster._client.pending_calls)
            process.send_signal(signal.SIGCONT)
            await wait_until_reachable(worker)
            dropped = set(range(200)) - set(await worker.ask("numbers"))
            assert dropped
            assert dropped <= {number for number, _ in node.dead_letters}
