"""Message order, mailbox capacity and dead letters."""

import asyncio
import copy
import logging
import time
from collections import deque

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.runtime.support import (
    InjectedError,
    RecordingSystem,
    Worker,
    block_actor,
    for_each_worker_class,
    on_both_loops,
    run_loop_iterations,
    start_task,
)
from uvactor import ActorStopped, ActorSystem, MailboxFull, State, Terminated, run
from uvactor.testing import Probe


@on_both_loops
@for_each_worker_class
async def test_messages_from_one_sender_keep_their_order_across_send_methods(worker_class):
    received = []
    async with RecordingSystem() as system:
        ref = system.spawn(worker_class, received)
        for n in range(0, 400, 4):
            ref.tell(n)
            await ref.send(n + 1)
            assert ref.try_tell(n + 2)
            assert await ref.ask(n + 3) == n + 3
    assert received == list(range(400))


@on_both_loops
async def test_a_handler_finishes_its_awaits_before_the_next_message():
    received = []
    async with RecordingSystem() as system:
        ref = system.spawn(Worker, received)
        blocker = await block_actor(ref)
        ask_task = await start_task(ref.ask("next"))
        assert received == []
        blocker.release()
        assert await ask_task == "next"


@on_both_loops
@for_each_worker_class
async def test_tell_and_send_never_run_the_receiver_inside_the_call(worker_class):
    received = []
    async with RecordingSystem() as system:
        ref = system.spawn(worker_class, received)
        await system.settle()
        ref.tell(1)
        assert received == []
        await system.settle()
        await ref.send(2)
        assert received == [1]


@on_both_loops
async def test_a_full_mailbox_rejects_tell_and_blocks_send_and_ask_in_fifo_order():
    received = []
    async with RecordingSystem() as system:
        ref = system.spawn(Worker, received, mailbox=2, name="small")
        blocker = await block_actor(ref)
        ref.tell(1)
        ref.tell(2)
        with pytest.raises(MailboxFull, match=r"small holds its limit of 2.*send"):
            ref.tell("refused")
        assert not ref.try_tell("refused")
        blocked_tasks = [await start_task(call) for call in (ref.send(3), ref.ask(4), ref.send(5))]
        assert not any(task.done() for task in blocked_tasks)
        blocker.release()
        assert await asyncio.gather(*blocked_tasks) == [None, 4, None]
    assert (received, system.dead_messages) == ([1, 2, 3, 4, 5], [])


@on_both_loops
async def test_the_default_mailbox_capacity_is_100_000():
    async with RecordingSystem() as system:
        ref = system.spawn(Worker)
        assert sum(ref.try_tell(n) for n in range(100_005)) == 100_000


@on_both_loops
async def test_a_cancelled_send_is_not_delivered_and_unblocks_the_next_sender():
    received = []
    async with RecordingSystem() as system:
        ref = system.spawn(Worker, received, mailbox=1)
        blocker = await block_actor(ref)
        ref.tell(1)
        cancelled, remaining = await start_task(ref.send(2)), await start_task(ref.send(3))
        blocker.release()
        cancelled.cancel()
        await remaining
    assert received == [1, 3]


@on_both_loops
async def test_tell_to_a_terminated_actor_is_a_dead_letter_and_other_methods_reject_the_message():
    async with RecordingSystem() as system:
        ref = system.spawn(Worker)
        await ref.stop()
        ref.tell("late")
        assert not ref.try_tell("refused")
        with pytest.raises(ActorStopped):
            await ref.send("refused")
        with pytest.raises(ActorStopped):
            await ref.ask("refused")
        assert system.dead_messages == ["late"]
        assert system.snapshot().dead_letters == 1


@on_both_loops
async def test_stop_kill_and_terminated_bypass_the_mailbox_capacity():
    received = []
    async with RecordingSystem() as system:
        other = system.spawn(Worker)
        watcher, killed = system.spawn(Worker, received, mailbox=1), system.spawn(Worker, mailbox=1)
        await watcher.ask(lambda worker: worker.context.watch(other))
        blocker, _ = await block_actor(watcher), await block_actor(killed)
        watcher.tell("fills it")
        killed.tell("never handled")
        await other.stop()
        await killed.kill()
        stop_task = await start_task(watcher.stop())
        blocker.release()
        await stop_task
    assert received == ["fills it", Terminated(other, State.COMPLETED, None)]
    assert system.dead_messages == ["never handled"]


@on_both_loops
async def test_dead_letters_are_all_counted_and_their_log_is_rate_limited_and_omits_content(caplog):
    async with RecordingSystem() as system:
        ref = system.spawn(Worker, name="terminated-actor")
        await ref.stop()
        for _ in range(1000):
            ref.tell("secret")
        assert system.snapshot().dead_letters == len(system.dead_messages) == 1000
    assert 1 <= len(caplog.records) <= 3
    assert "terminated-actor" in caplog.text
    assert "secret" not in caplog.text


@on_both_loops
async def test_hooks_that_raise_or_create_dead_letters_do_not_affect_actors(caplog):
    def forward_and_raise(envelope):
        terminated.tell(envelope.message)
        raise InjectedError

    async with ActorSystem(on_dead_letter=forward_and_raise, on_message=lambda envelope: 1 / 0) as system:
        terminated = system.spawn(Worker)
        await terminated.stop()
        terminated.tell("late")
        assert await system.spawn(Worker).ask(1) == 1
        assert system.snapshot().dead_letters == 3
    errors = [record.exc_info[0] for record in caplog.records if record.levelno == logging.ERROR]
    assert errors == [InjectedError, InjectedError, ZeroDivisionError]


@on_both_loops
@for_each_worker_class
async def test_sender_is_the_actor_whose_handler_sent_the_message(worker_class):
    async def ask_after_suspending(worker):
        await run_loop_iterations()
        return await target.ask(get_sender)

    def get_sender(worker):
        return worker.context.sender

    async with RecordingSystem() as system:
        source, target, probe = system.spawn(worker_class), system.spawn(worker_class), Probe(system)
        assert await target.ask(get_sender) is None
        assert await source.ask(lambda worker: target.ask(get_sender)) is source
        assert await source.ask(ask_after_suspending) is source
        source.tell(lambda _: target.tell(lambda worker: probe.ref.tell(worker.context.sender)))
        await probe.expect(source)
        assert await target.ask(get_sender) is None


@given(st.lists(st.one_of(st.integers(1, 90), st.sampled_from([2, 3, 5]).map(lambda n: -n))))
def test_selective_receive_matches_a_deque_model(steps):
    """A positive step sends that many messages; a negative step receives all multiples of it."""

    async def compare_with_model(ctx):
        model, numbers = deque(), iter(range(1_000_000))
        for step in [*steps, -1]:
            for _ in range(step):
                model.append(next(numbers))
                ctx.ref.tell(model[-1])
            for expected in [n for n in model if step < 0 and n % step == 0]:
                model.remove(expected)
                assert await ctx.receive(where=lambda n, step=step: n % step == 0) == expected

    async def run_scenario():
        async with RecordingSystem() as system:
            await system.spawn(compare_with_model).result()
        assert system.dead_messages == []

    run(run_scenario())


@on_both_loops
@pytest.mark.parametrize("call", ["send", "ask"])
async def test_calls_started_in_order_arrive_in_order_when_they_yield_to_the_loop(call):
    received = []

    async def call_after_blocking(n):
        time.sleep(0.0003)
        await getattr(ref, call)(n)

    async with RecordingSystem() as system:
        ref = system.spawn(Worker, received)
        await asyncio.gather(*map(call_after_blocking, range(100)))
    assert received == list(range(100))


@on_both_loops
async def test_a_copy_of_a_ref_is_that_ref():
    async with RecordingSystem() as system:
        ref = system.spawn(Worker)
        assert copy.copy(ref) is copy.deepcopy({"to": ref})["to"] is ref
