"""The outcomes of `ask`: replies, errors, timeouts, cancellation and deadlock."""

import asyncio
import gc
import weakref

import pytest

from tests.runtime.support import (
    AsyncWorker,
    BlockingMessage,
    InjectedError,
    RecordingSystem,
    SuspendingWorker,
    Worker,
    block_actor,
    for_each_worker_class,
    on_both_loops,
    run_loop_iterations,
    start_task,
)
from uvactor import Actor, ActorFailed, ActorStopped, Deadlock, Restart, State, fan_out

pytestmark = on_both_loops


def create_deferring_message(futures):
    return lambda worker: futures.append(worker.context.defer_reply())


@for_each_worker_class
@pytest.mark.parametrize("policy", ["escalate", "stop", Restart()])
async def test_the_caller_gets_the_exception_and_the_actor_keeps_its_state(worker_class, policy):
    async with RecordingSystem() as system:
        ref = system.spawn(worker_class, on_failure=policy)
        ref.tell("kept")
        for _ in ("queued", "inline"):
            error = InjectedError()
            with pytest.raises(InjectedError) as raised:
                await ref.ask(error)
            assert raised.value is error
        assert await ref.ask(lambda worker: worker.received) == ["kept"]
    assert system.crashes == []


@for_each_worker_class
@pytest.mark.parametrize("exception_class", [asyncio.CancelledError, StopIteration])
async def test_control_flow_exceptions_are_wrapped_in_runtime_error(worker_class, exception_class):
    async with RecordingSystem() as system:
        ref = system.spawn(worker_class, on_failure="stop")
        with pytest.raises(RuntimeError) as raised:
            await ref.ask(exception_class())
        assert isinstance(raised.value.__cause__, exception_class)
        ref.tell(exception_class())
        with pytest.raises(ActorFailed):
            await ref.result()


async def test_ask_timeout_does_not_cancel_the_handler_and_its_later_error_is_logged(caplog):
    async def block_then_raise(worker):
        await blocker(worker)
        raise InjectedError

    async with RecordingSystem() as system:
        ref, blocker = system.spawn(Worker, name="slow"), BlockingMessage()
        await system.settle()
        with pytest.raises(TimeoutError, match="reply from slow"):
            await ref.ask(block_then_raise, timeout=0.01)
        blocker.release()
        assert await ref.ask(1) == 1
    assert not blocker.cancelled
    assert [record.exc_info[0] for record in caplog.records] == [InjectedError]


async def test_a_cancelled_ask_is_a_dead_letter_whether_queued_or_blocked_on_capacity():
    received = []
    async with RecordingSystem() as system:
        ref = system.spawn(Worker, received, mailbox=2)
        blocker = await block_actor(ref)
        with pytest.raises(TimeoutError):
            await ref.ask("timed out", timeout=0.001)
        cancelled = await start_task(ref.ask("cancelled"))
        with pytest.raises(TimeoutError):
            await ref.ask("never enqueued", timeout=0.001)
        cancelled.cancel()
        blocker.release()
    assert received == []
    assert sorted(system.dead_messages) == ["cancelled", "never enqueued", "timed out"]


@pytest.mark.parametrize("termination", ["kill", "fail"])
async def test_in_flight_queued_and_blocked_asks_raise_when_the_actor_terminates(termination):
    async def raise_on_trigger(ctx):
        await trigger.wait()
        raise InjectedError

    trigger = asyncio.Event()
    async with RecordingSystem() as system:
        ref = system.spawn(Worker, mailbox=1, on_failure="stop")
        await ref.ask(lambda worker: worker.context.spawn(raise_on_trigger))
        tasks = [
            await start_task(call)
            for call in (ref.ask(BlockingMessage()), ref.ask(2), ref.ask(3), ref.send(4))
        ]
        await ref.kill() if termination == "kill" else trigger.set()
        errors = [type(error) for error in await asyncio.gather(*tasks, return_exceptions=True)]
    in_flight_error = ActorStopped if termination == "kill" else ActorFailed
    assert errors == [in_flight_error, in_flight_error, ActorStopped, ActorStopped]
    assert system.dead_messages == [2]


@pytest.mark.parametrize("timeout", [None, 60])
async def test_cancellation_takes_precedence_over_a_simultaneous_reply(timeout):
    async with RecordingSystem() as system:
        ref = system.spawn(Worker)
        blocker = await block_actor(ref)
        call_soon = asyncio.get_running_loop().call_soon
        ask_task = await start_task(ref.ask(lambda _: call_soon(ask_task.cancel), timeout=timeout))
        blocker.release()
        with pytest.raises(asyncio.CancelledError):
            await ask_task


async def test_a_long_chain_of_asks_does_not_overflow_the_stack():
    class Forwarder(Actor):
        def __init__(self, next_ref):
            self.next_ref = next_ref

        async def receive(self, n):
            return n if self.next_ref is None else await self.next_ref.ask(n + 1)

    async with RecordingSystem() as system:
        ref = None
        for _ in range(3000):
            ref = system.spawn(Forwarder, ref)
        await system.settle()
        assert await ref.ask(1) == 3000


async def test_the_actor_handles_other_messages_while_a_reply_is_deferred():
    futures = []
    async with RecordingSystem() as system:
        ref = system.spawn(Worker)
        asks = [await start_task(ref.ask(create_deferring_message(futures))) for _ in range(4)]
        assert await ref.ask("meanwhile") == "meanwhile"
        asks[3].cancel()
        await run_loop_iterations()
        futures[0].set_result("late")
        futures[1].set_exception(InjectedError())
        futures[2].cancel()
        futures[3].set_result("for a cancelled caller")
        result, error, cancelled, _ = await asyncio.gather(*asks, return_exceptions=True)
        assert (result, type(error), type(cancelled)) == ("late", InjectedError, ActorStopped)


@pytest.mark.parametrize(("termination", "error"), [("stop", ActorStopped), ("crash", ActorFailed)])
async def test_a_deferred_ask_raises_when_the_instance_terminates(termination, error):
    futures = []
    async with RecordingSystem() as system:
        ref = system.spawn(Worker, on_failure=Restart())
        ask_task = await start_task(ref.ask(create_deferring_message(futures)))
        await ref.stop() if termination == "stop" else ref.tell(InjectedError())
        with pytest.raises(error):
            await ask_task
        futures[0].set_result("ignored")


async def test_on_stop_can_resolve_a_deferred_reply():
    futures = []

    class FlushingWorker(Worker):
        def on_stop(self):
            futures[0].set_result("flushed")

    async with RecordingSystem() as system:
        ref = system.spawn(FlushingWorker)
        ask_task = await start_task(ref.ask(create_deferring_message(futures)))
        await ref.stop()
        assert await ask_task == "flushed"


CALLS = {
    "ask": lambda ref: ref.ask(1),
    "result": lambda ref: ref.result(),
    "stop": lambda ref: ref.stop(),
    "fan_out": lambda ref: fan_out([ref], 1),
}


@pytest.mark.parametrize("call", CALLS)
@pytest.mark.parametrize(("worker_class", "is_started"), [(Worker, True), (SuspendingWorker, False)])
async def test_a_cycle_of_waits_is_a_deadlock_that_names_its_actors(worker_class, call, is_started):
    async with RecordingSystem() as system:
        a, b, c = (system.spawn(worker_class, name=name) for name in "abc")
        if is_started:
            await system.settle()
        with pytest.raises(Deadlock, match="a -> a"):
            await a.ask(lambda _: CALLS[call](a))
        with pytest.raises(Deadlock, match="c -> a -> b -> c"):
            await a.ask(lambda _: b.ask(lambda _: c.ask(lambda _: CALLS[call](a))))
        assert await fan_out([b, c], "alive") == ["alive"] * 2


async def test_blocking_on_the_capacity_of_its_own_mailbox_is_a_deadlock():
    async def send_twice(worker):
        await ref.send(1)
        await ref.send(2)

    async with RecordingSystem() as system:
        ref = system.spawn(Worker, mailbox=1)
        with pytest.raises(Deadlock):
            await ref.ask(send_twice)


async def test_a_child_that_waits_for_its_parent_to_terminate_is_a_deadlock():
    async with RecordingSystem() as system:
        parent = system.spawn(Worker, name="parent")
        child = await parent.ask(lambda worker: worker.context.spawn(Worker, name="child"))
        with pytest.raises(Deadlock, match="child -> parent -> child"):
            await child.ask(lambda _: parent.stop())
        assert parent.state is State.RUNNING


async def test_a_child_that_asks_its_restarting_parent_from_on_stop_gets_a_deadlock():
    class Child(Worker):
        async def on_stop(self):
            with pytest.raises(Deadlock):
                await parent.ask(1)

    async with RecordingSystem() as system:
        parent = system.spawn(Worker, on_failure=Restart())
        await parent.ask(lambda worker: worker.context.spawn(Child))
        await system.settle()
        parent.tell(InjectedError())
        assert await parent.ask("back") == "back"


async def test_a_pool_deadlocks_only_when_every_member_is_waiting():
    async with RecordingSystem() as system:
        pool = system.pool(AsyncWorker, size=2)
        assert await pool.ask(lambda _: pool.ask("second member")) == "second member"
        with pytest.raises(Deadlock):
            await pool.ask(lambda _: pool.ask(lambda _: pool.ask("no idle member")))


async def test_a_task_that_the_handler_does_not_wait_for_may_ask_it():
    async def create_background_task(worker):
        task = await start_task(ref.ask("from the background"))
        return [task]

    async with RecordingSystem() as system:
        ref = system.spawn(Worker)
        [task] = await ref.ask(create_background_task)
        assert await task == "from the background"


async def test_asking_the_caller_after_replying_or_deferring_is_not_a_deadlock():
    async def reply_then_ask_caller(ctx):
        await ctx.receive()
        caller = ctx.sender
        ctx.reply("first")
        return await caller.ask("second")

    async def defer_then_ask_caller(worker):
        asyncio.get_running_loop().call_soon(worker.context.defer_reply().set_result, "deferred")
        await worker.context.sender.ask("back")

    async with RecordingSystem() as system:
        caller, function, other = (
            system.spawn(Worker),
            system.spawn(reply_then_ask_caller),
            system.spawn(Worker),
        )
        assert await caller.ask(lambda _: function.ask(1)) == "first"
        assert await function.result() == "second"
        assert await caller.ask(lambda _: other.ask(defer_then_ask_caller)) == "deferred"


async def test_an_unreferenced_deferred_reply_is_garbage_collected_after_the_ask_times_out():
    futures = weakref.WeakSet()
    async with RecordingSystem() as system:
        ref = system.spawn(Worker)
        for _ in range(3):
            with pytest.raises(TimeoutError):
                await ref.ask(lambda worker: futures.add(worker.context.defer_reply()), timeout=0.001)
        await asyncio.sleep(0)
        gc.collect()
        assert len(futures) == 0


async def test_a_function_that_receives_in_a_subtask_can_be_asked_by_its_callee():
    async def receive_in_subtask(ctx, other):
        async def reply_once():
            ctx.reply(await ctx.receive())

        async with asyncio.TaskGroup() as tasks:
            tasks.create_task(reply_once())
            await asyncio.sleep(0)
            return await other.ask(lambda _: ctx.ref.ask("echo"))

    async with RecordingSystem() as system:
        assert await system.spawn(receive_in_subtask, system.spawn(Worker)).result() == "echo"
