"""The guarantees that thread actors and process actors keep while their messages move in batches."""

import asyncio
import logging

import pytest

from tests.runtime.isolated_actors import CommandActor, Ticker
from tests.runtime.support import RecordingSystem, get_loop_time, in_virtual_time, start_task, wait_until
from uvactor import ActorStopped, MailboxFull, Restart, State, lowlevel


@pytest.fixture(params=["thread", "process"])
def isolation(request):
    return {request.param: True}


async def grow_batch_size(system, ref):
    """Send bursts of quick messages, so that the following ones share a batch."""
    for _ in range(3):
        await system.map(ref.ask, range(100))


async def test_messages_keep_their_order_and_each_ask_gets_its_own_reply(isolation):
    async with RecordingSystem() as system:
        ref = system.spawn(CommandActor, **isolation)
        replies = {}
        for number in range(5000):
            if number % 7:
                ref.tell(("append_value", number))
            else:
                replies[number] = lowlevel.start_ask(ref, ("append_value", number))
        assert await ref.ask(("get_values",)) == list(range(5000))
        assert all(reply.result() == number for number, reply in replies.items())
        assert [actor.handled for actor in system.snapshot()] == [5001]


async def test_a_reply_is_not_delayed_by_a_later_message_of_its_batch(isolation, tmp_path):
    async with RecordingSystem() as system:
        ref = system.spawn(CommandActor, **isolation)
        await grow_batch_size(system, ref)
        ref.tell("first")
        reply = lowlevel.start_ask(ref, "second")
        ref.tell(("block_until_released", tmp_path))
        assert await asyncio.wait_for(reply, 30) == "second"
        (tmp_path / "released").touch()


async def test_batched_messages_count_against_the_mailbox_capacity(isolation, tmp_path):
    async with RecordingSystem() as system:
        ref = system.spawn(CommandActor, mailbox=5, **isolation)
        await grow_batch_size(system, ref)
        ref.tell(("block_until_released", tmp_path))
        accepted_count = 0
        for _ in range(20):
            while ref.try_tell(("append_value", accepted_count)):
                accepted_count += 1
            await asyncio.sleep(0.001)
        await wait_until((tmp_path / "entered").exists)
        assert accepted_count == 5
        with pytest.raises(MailboxFull):
            await asyncio.to_thread(ref.tell_threadsafe, "rejected")
        blocked_send = await start_task(ref.send(("append_value", 5)))
        assert not blocked_send.done()
        (tmp_path / "released").touch()
        assert await ref.ask(("get_values",)) == list(range(6))


async def test_kill_makes_exactly_the_unstarted_messages_dead_letters(isolation, tmp_path):
    output_path = tmp_path / "handled"
    output_path.touch()
    async with RecordingSystem() as system:
        ref = system.spawn(CommandActor, **isolation)
        await grow_batch_size(system, ref)
        for number in range(2000):
            ref.tell(("append_to_file", output_path, number))
        await wait_until(output_path.read_text)
        await ref.kill()
    handled = [int(line) for line in output_path.read_text().split()]
    assert handled + [message[2] for message in system.dead_messages] == list(range(2000))


async def test_a_failure_in_a_batch_restarts_the_actor_before_the_next_message(isolation):
    failing_message = ("raise_error", ValueError)
    async with RecordingSystem() as system:
        ref = system.spawn(CommandActor, on_failure=Restart(), **isolation)
        await grow_batch_size(system, ref)
        for message in [("append_value", 1), failing_message, ("append_value", 2), ("append_value", 3)]:
            ref.tell(message)
        assert await ref.ask(("get_values",)) == [2, 3]
    assert system.dead_messages == [failing_message]


async def test_a_cancelled_ask_is_withdrawn_from_its_batch(isolation, tmp_path):
    async with RecordingSystem() as system:
        ref = system.spawn(CommandActor, **isolation)
        await grow_batch_size(system, ref)
        ref.tell(("block_until_released", tmp_path))
        with pytest.raises(TimeoutError):
            await ref.ask(("append_value", "withdrawn"), timeout=0.001)
        (tmp_path / "released").touch()
        assert await ref.ask(("get_values",)) == []
    assert system.dead_messages == [("append_value", "withdrawn")]


async def test_a_slow_message_does_not_keep_its_batch_from_other_pool_members(isolation, tmp_path):
    async with RecordingSystem() as system:
        pool = system.pool(CommandActor, size=2, **isolation)
        await system.settle()
        await grow_batch_size(system, pool)
        pool.tell(("block_until_released", tmp_path))
        for number in range(100):
            pool.tell(number)
        replies = [lowlevel.start_ask(pool, number) for number in range(100)]
        assert await asyncio.wait_for(asyncio.gather(*replies), 30) == list(range(100))
        (tmp_path / "released").touch()
    assert system.dead_messages == []


@pytest.mark.parametrize("termination", ["stop", "kill"])
async def test_every_ask_to_a_terminating_pool_gets_a_reply_or_is_a_dead_letter(isolation, termination):
    async with RecordingSystem() as system:
        pool = system.pool(CommandActor, size=2, **isolation)
        await grow_batch_size(system, pool)
        replies = [lowlevel.start_ask(pool, number) for number in range(1000)]
        await replies[50]
        await getattr(pool, termination)()
        outcomes = await asyncio.gather(*replies, return_exceptions=True)
    rejected = [number for number, outcome in enumerate(outcomes) if isinstance(outcome, ActorStopped)]
    assert all(outcome == number or number in rejected for number, outcome in enumerate(outcomes))
    assert sorted(system.dead_messages) == (rejected if termination == "kill" else [])


async def test_a_keyed_pool_keeps_the_order_of_each_key(isolation):
    async with RecordingSystem() as system:
        pool = system.pool(CommandActor, size=2, key=lambda message: "same", **isolation)
        for number in range(2000):
            pool.tell(("append_value", number))
        assert await pool.ask(("get_values",)) == list(range(2000))


async def test_on_message_is_called_for_each_message(isolation):
    envelopes = []
    async with RecordingSystem(on_message=envelopes.append) as system:
        ref = system.spawn(CommandActor, **isolation)
        for number in range(50):
            ref.tell(number)
    assert [envelope.message for envelope in envelopes] == list(range(50))


async def test_the_actor_can_use_timers_stop_and_log(isolation, caplog):
    caplog.set_level(logging.INFO)
    async with RecordingSystem() as system:
        assert await system.spawn(Ticker, 0.001, **isolation).result(timeout=30) == "three ticks"
        ref = system.spawn(CommandActor, name="isolated", **isolation)
        await ref.ask(("start_timer", "after", 3600, "cancelled"))
        await ref.ask(("cancel_timers",))
        await ref.ask(("write_log", "100%"))
        with pytest.raises(ValueError, match="the interval"):
            await ref.ask(("start_timer", "every", 0, "invalid"))
        await ref.ask(("start_timer", "after", 0.001, ("stop_actor", "result")))
        assert (await ref.result(timeout=30), ref.state) == ("result", State.COMPLETED)
    (record,) = [record for record in caplog.records if record.name == "uvactor.actor"]
    assert (record.getMessage(), record.actor, record.request_id) == ("[isolated] text: 100%", "isolated", 7)
    assert (record.funcName, system.dead_messages) == ("write_log", [])


@in_virtual_time
async def test_timers_run_on_the_virtual_clock(isolation):
    async with RecordingSystem() as system:
        assert await system.spawn(Ticker, 3600, **isolation).result() == "three ticks"
        assert get_loop_time() == 3 * 3600
