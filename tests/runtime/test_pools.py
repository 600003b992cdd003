"""Pools, `map` and `fan_out`."""

import asyncio
import itertools
import time

import pytest

from tests.runtime.support import (
    AsyncWorker,
    BlockingMessage,
    InjectedError,
    RecordingSystem,
    Worker,
    block_actor,
    for_each_worker_class,
    get_loop_time,
    in_virtual_time,
    on_both_loops,
    start_task,
)
from uvactor import Actor, ActorFailed, ActorStopped, MailboxFull, Restart, State, fan_out


def get_own_ref(worker):
    return worker.context.ref


async def sleep_and_reply(ctx):
    async for seconds in ctx:
        ctx.reply(await asyncio.sleep(seconds, seconds))


class Sleeper(Actor):
    async def receive(self, seconds):
        return await asyncio.sleep(seconds, seconds)


@pytest.mark.parametrize("worker_class", [Sleeper, sleep_and_reply])
@in_virtual_time
async def test_an_idle_member_receives_the_next_message(worker_class):
    async with RecordingSystem() as system:
        pool = system.pool(worker_class, size=2)
        assert await system.map(pool.ask, [4, 1, 1, 1, 1]) == [4, 1, 1, 1, 1]
    assert get_loop_time() == 4


@on_both_loops
@for_each_worker_class
async def test_idle_members_are_selected_round_robin(worker_class):
    async with RecordingSystem() as system:
        pool = system.pool(worker_class, size=3)
        await system.settle()
        assert len({await pool.ask(get_own_ref) for _ in range(3)}) == 3


@on_both_loops
async def test_equal_keys_go_to_one_member_in_order():
    handled = {}

    class Member(Actor):
        async def receive(self, message):
            await asyncio.sleep(0)
            handled.setdefault(message[0], []).append((self, message[1]))

    async with RecordingSystem() as system:
        pool = system.pool(Member, size=4, key=lambda message: message[0])
        for n, key in itertools.product(range(20), range(10)):
            pool.tell((key, n))
    assert all(events == [(events[0][0], n) for n in range(20)] for events in handled.values())
    assert len({events[0][0] for events in handled.values()}) == 4


@on_both_loops
async def test_a_pool_has_one_bounded_mailbox_and_stop_drains_it():
    received = []
    async with RecordingSystem() as system:
        pool = system.pool(Worker, received, size=2, mailbox=2, name="pool")
        blockers = [await block_actor(pool), await block_actor(pool)]
        pool.tell(1)
        pool.tell(2)
        with pytest.raises(MailboxFull):
            pool.tell(3)
        stop_task = await start_task(system.lookup("pool").stop())
        for blocker in blockers:
            blocker.release()
        await stop_task
        assert (sorted(received), pool.state, len(system.snapshot())) == ([1, 2], State.COMPLETED, 0)


@on_both_loops
@pytest.mark.parametrize("key", [None, id])
async def test_killing_a_pool_fails_every_ask(key):
    async with RecordingSystem() as system:
        pool = system.pool(Worker, size=2, key=key)
        asks = [await start_task(pool.ask(BlockingMessage())) for _ in range(5)]
        await pool.kill()
        assert {type(error) for error in await asyncio.gather(*asks, return_exceptions=True)} == {
            ActorStopped
        }
        assert not pool.try_tell(1)


@on_both_loops
async def test_members_restart_independently_and_no_message_is_lost():
    received = []
    async with RecordingSystem() as system:
        pool = system.pool(Worker, received, size=3, on_failure=Restart(limit=10))
        for n in range(10):
            pool.tell(InjectedError())
            pool.tell(n)
    assert sorted(received) == list(range(10))


@on_both_loops
async def test_a_members_failure_escalates_through_the_pool():
    with pytest.RaisesGroup(ActorFailed):
        async with RecordingSystem() as system:
            system.pool(Worker, size=2).tell(InjectedError())


@on_both_loops
async def test_a_pool_shrinks_as_members_stop_and_terminates_with_the_last():
    async with RecordingSystem() as system:
        pool = system.pool(Worker, size=2, on_failure="stop")
        pool.tell(InjectedError())
        assert await pool.ask("one left") == "one left"
        pool.tell(InjectedError())
        with pytest.raises(ActorFailed):
            await pool.ask("none left")
        await pool.stop()
        assert pool.state is State.FAILED


@in_virtual_time
async def test_map_preserves_order_respects_limit_and_consumes_items_lazily():
    consumption_times = []

    def generate_items():
        for seconds in (3, 1, 1, 1, 2):
            consumption_times.append(get_loop_time())
            yield seconds

    async with RecordingSystem() as system:
        assert await system.map(lambda n: asyncio.sleep(n, n), generate_items(), limit=2) == [3, 1, 1, 1, 2]
        assert await system.map(str, range(1000)) == [str(n) for n in range(1000)]
        assert await system.map(str, []) == []
    assert consumption_times == [0, 0, 1, 2, 3]


@on_both_loops
async def test_the_first_error_in_map_cancels_the_rest_and_is_raised():
    async def block_or_raise(blocker):
        if blocker is None:
            raise InjectedError
        await blocker(None)

    blockers = [BlockingMessage(), BlockingMessage(), None, BlockingMessage()]
    async with RecordingSystem() as system:
        with pytest.raises(InjectedError):
            await system.map(block_or_raise, blockers, limit=3)
    assert [blockers[0].cancelled, blockers[1].cancelled, blockers[3].entered.is_set()] == [True, True, False]


@on_both_loops
async def test_cancelling_map_cancels_its_calls():
    blockers = [BlockingMessage(), BlockingMessage()]
    async with RecordingSystem() as system:
        map_task = await start_task(system.map(lambda blocker: blocker(None), blockers))
        map_task.cancel()
        with pytest.raises(asyncio.CancelledError):
            await map_task
    assert all(blocker.cancelled for blocker in blockers)


@on_both_loops
async def test_fan_out_returns_replies_in_order_and_sends_as_the_calling_actor():
    async with RecordingSystem() as system:
        caller, *refs = (system.spawn(AsyncWorker) for _ in range(4))
        assert await fan_out(refs, get_own_ref) == refs
        assert await caller.ask(lambda _: fan_out(refs, lambda worker: worker.context.sender)) == [caller] * 3


@on_both_loops
async def test_the_first_error_in_fan_out_cancels_the_other_asks():
    async with RecordingSystem() as system:
        busy, idle, error = system.spawn(Worker), system.spawn(Worker), InjectedError()
        blocker = await block_actor(busy)
        with pytest.raises(InjectedError):
            await fan_out([busy, idle], error)
        blocker.release()
    assert system.dead_messages == [error]


async def test_the_errors_that_map_cannot_raise_are_logged_together(caplog):
    async def raise_error(number):
        await asyncio.sleep(0)
        raise InjectedError(number)

    async with RecordingSystem() as system:
        with pytest.raises(InjectedError, match="0"):
            await system.map(raise_error, range(3))
    (record,) = caplog.records
    assert [error.args for error in record.exc_info[1].exceptions] == [(1,), (2,)]


@pytest.mark.parametrize("step", [1, 8, 1000, 2**40])
async def test_evenly_spaced_keys_reach_every_member(step):
    async with RecordingSystem() as system:
        pool = system.pool(Worker, size=8, key=int)
        for key in range(0, 800 * step, step):
            pool.tell(key)
        await system.settle()
        assert min(member.handled for member in system.snapshot().actors[0].children) > 50


async def test_map_yields_to_the_loop_between_slow_calls():
    def block_briefly(item):
        time.sleep(0.002)
        asyncio.get_running_loop().call_soon(events.append, "loop")
        events.append("call")

    events = []
    async with RecordingSystem() as system:
        await system.map(block_briefly, range(3))
    assert events == ["call", "loop"] * 3
