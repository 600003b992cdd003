"""No actor outlives its scope."""

import asyncio
import re
import signal
import subprocess
import sys
import weakref

import pytest

from tests.runtime.support import (
    AsyncWorker,
    InjectedError,
    LifecycleRecorder,
    RecordingSystem,
    Worker,
    block_actor,
    get_loop_time,
    in_virtual_time,
    on_both_loops,
    start_task,
)
from uvactor import ActorFailed, Deadlock, State


async def wait_until_cancelled(ctx, events):
    try:
        await asyncio.Event().wait()
    finally:
        events.append("kill daemon")


@on_both_loops
async def test_scope_exit_stops_actors_in_reverse_order_children_first_then_kills_daemons():
    events = []

    def spawn_children(worker):
        worker.context.spawn(LifecycleRecorder, "b1", events)
        worker.context.spawn(LifecycleRecorder, "b2", events)

    async with RecordingSystem() as system:
        system.spawn(LifecycleRecorder, "a", events)
        daemon = system.spawn(wait_until_cancelled, events, daemon=True)
        system.spawn(LifecycleRecorder, "b", events).tell(spawn_children)
        system.spawn(LifecycleRecorder, "c", events)
    assert events[5:] == ["stop c", "stop b2", "stop b1", "stop b", "stop a", "kill daemon"]
    assert daemon.state is State.CANCELLED


@on_both_loops
async def test_scope_exit_waits_until_all_actors_are_idle_simultaneously():
    received = []

    def create_forwarding_message(remaining_count, target, source):
        async def forward_message(worker):
            await asyncio.sleep(0)
            target.tell(
                create_forwarding_message(remaining_count - 1, source, target) if remaining_count else "last"
            )

        return forward_message

    async with RecordingSystem() as system:
        a, b = system.spawn(Worker, received), system.spawn(Worker, received)
        a.tell(create_forwarding_message(200, b, a))
    assert (received, system.dead_messages) == (["last"], [])


@on_both_loops
async def test_messages_sent_from_on_stop_reach_the_parent_and_earlier_actors():
    received = []

    class Reporter(Worker):
        def __init__(self, target):
            self.target = target

        def on_stop(self):
            self.target.tell("report")

    async with RecordingSystem() as system:
        pool = system.pool(Worker, received, size=2)
        parent = system.spawn(Worker, received)
        parent.tell(lambda worker: worker.context.spawn(Reporter, parent))
        system.spawn(Reporter, pool)
    assert (received, system.dead_messages) == (["report", "report"], [])


@on_both_loops
async def test_a_function_that_returns_waits_for_its_children():
    received = []

    async def run_parent(ctx):
        child = ctx.spawn(Worker, received)
        child.tell(lambda _: asyncio.sleep(0.01))
        child.tell("finished")

    async with RecordingSystem() as system:
        await system.spawn(run_parent).result()
        assert received == ["finished"]


@on_both_loops
async def test_a_nested_scope_exits_and_fails_independently():
    async with RecordingSystem() as system:
        outer = system.spawn(Worker)
        await block_actor(system.spawn(Worker, daemon=True))
        blocker = await block_actor(outer)
        async with system.scope() as scope:
            inner = scope.spawn(Worker)
        assert inner.state is State.COMPLETED
        with pytest.RaisesGroup(ActorFailed):
            async with system.scope() as scope:
                scope.spawn(Worker).tell(InjectedError())
                await asyncio.Event().wait()
        blocker.release()
        assert await outer.ask(1) == 1


@on_both_loops
async def test_a_scope_in_a_handler_raises_its_failure_in_that_handler():
    async def run_failing_scope(worker):
        with pytest.RaisesGroup(ActorFailed):
            async with worker.context.scope() as scope:
                scope.spawn(Worker).tell(InjectedError())
                await asyncio.Event().wait()
        await asyncio.sleep(0)
        return "recovered"

    async with RecordingSystem() as system:
        assert await system.spawn(Worker).ask(run_failing_scope) == "recovered"


@on_both_loops
@pytest.mark.parametrize("cancel_point", ["in the body", "during exit"])
async def test_cancellation_kills_the_actors_and_waits_for_them_even_if_repeated(cancel_point):
    on_stop_released, refs = asyncio.Event(), []

    class SlowStopWorker(Worker):
        async def on_stop(self):
            await on_stop_released.wait()

    async def run_system():
        async with RecordingSystem() as system:
            refs.append(system.spawn(SlowStopWorker))
            await block_actor(refs[0])
            if cancel_point == "in the body":
                await asyncio.Event().wait()

    task = await start_task(run_system())
    for _ in range(3):
        task.cancel()
        await asyncio.sleep(0.001)
    assert not task.done()
    on_stop_released.set()
    with pytest.raises(asyncio.CancelledError):
        await task
    assert refs[0].state is State.CANCELLED


@on_both_loops
async def test_an_outer_scope_terminates_the_actors_of_an_inner_scope_that_is_still_open():
    async with RecordingSystem() as system:
        scope = await system.scope().__aenter__()
        ref = scope.spawn(Worker)
    assert ref.state is State.COMPLETED
    with pytest.raises(RuntimeError, match="closed"):
        scope.spawn(Worker)


@on_both_loops
async def test_settle_treats_a_receiving_function_as_idle_and_raises_deadlock_inside_an_actor():
    async def collect_messages(ctx):
        return [message async for message in ctx]

    async with RecordingSystem() as system:
        ref = system.spawn(collect_messages)
        ref.tell(1)
        await system.settle()
        assert [(actor.busy, actor.handled) for actor in system.snapshot()] == [(False, 1)]
        with pytest.raises(Deadlock):
            await system.spawn(Worker).ask(lambda _: system.settle())
    assert await ref.result() == [1]


@in_virtual_time
async def test_a_slow_scope_exit_logs_the_busy_actors(caplog):
    async with RecordingSystem() as system:
        system.spawn(Worker, name="quick").tell(lambda _: asyncio.sleep(4))
        system.spawn(Worker, name="slow-worker").tell(lambda _: asyncio.sleep(6))
    assert get_loop_time() == 6
    assert "slow-worker" in caplog.text
    assert "quick" not in caplog.text


def test_ctrl_c_kills_the_actors_and_runs_on_stop():
    program = """
import asyncio, uvactor

class Sleeper(uvactor.Actor):
    async def receive(self, message):
        print("sleeping", flush=True)
        await asyncio.sleep(100)

    async def on_stop(self):
        await asyncio.sleep(0)
        print("stopped")

async def main():
    async with uvactor.ActorSystem() as system:
        system.spawn(Sleeper).tell(1)

try:
    uvactor.run(main())
except KeyboardInterrupt:
    print("interrupted")
"""
    with subprocess.Popen([sys.executable, "-c", program], stdout=-1, stderr=-1, text=True) as process:
        assert process.stdout.readline() == "sleeping\n"
        process.send_signal(signal.SIGINT)
        assert process.communicate(timeout=30) == ("stopped\ninterrupted\n", "")


@on_both_loops
async def test_children_whose_messages_a_stopping_parent_rejects_do_not_fail():
    async def produce_items(ctx, parent):
        while True:
            await parent.send("item")
            await asyncio.sleep(0)

    async def report_after_delay(worker):
        await asyncio.sleep(0.01)
        await parent.send("report")

    def spawn_children(worker):
        worker.context.spawn(produce_items, parent)
        worker.context.spawn(Worker).tell(report_after_delay)

    async with RecordingSystem() as system:
        parent = system.spawn(Worker)
        await parent.ask(spawn_children)
        await parent.stop()
    assert (parent.state, system.crashes, system.dead_messages) == (State.COMPLETED, [], [report_after_delay])


@on_both_loops
@pytest.mark.parametrize("ask_time", ["before", "after"])
async def test_a_child_that_asks_the_handler_that_is_exiting_its_scope_gets_deadlock(ask_time):
    async def child(ctx):
        await asyncio.sleep(0.01 if ask_time == "after" else 0)
        with pytest.raises(Deadlock):
            await parent.ask("anything")
        return "refused"

    async def run_child(worker):
        async with worker.context.scope() as scope:
            ref = scope.spawn(child)
            await asyncio.sleep(0.01 if ask_time == "before" else 0)
        return await ref.result()

    async with RecordingSystem() as system:
        parent = system.spawn(Worker)
        assert await parent.ask(run_child) == "refused"


class SlowStopWorker(Worker):
    async def on_stop(self):
        await asyncio.sleep(2)


async def fail_scope_with_slow_exit(system, error_source):
    async with system.scope() as scope:
        await scope.spawn(SlowStopWorker).ask("started")
        if error_source == "body":
            raise InjectedError
        scope.spawn(Worker).tell(InjectedError())
        await asyncio.Event().wait()


@pytest.mark.parametrize("error_source", ["body", "actor"])
@in_virtual_time
async def test_a_cancellation_superseded_by_an_error_is_raised_at_the_next_await(error_source):
    async def continue_after_error(system):
        with pytest.raises((InjectedError, ExceptionGroup)):
            await fail_scope_with_slow_exit(system, error_source)
        await asyncio.sleep(60)

    async with RecordingSystem() as system:
        task = asyncio.create_task(continue_after_error(system))
        await asyncio.sleep(1)
        task.cancel()
        await asyncio.wait([task])
    assert (task.cancelled(), task.cancelling(), get_loop_time()) == (True, 1, 2)


@pytest.mark.parametrize("error_source", ["body", "actor"])
@in_virtual_time
async def test_a_timeout_superseded_by_an_error_leaves_no_pending_cancellation(error_source):
    async with RecordingSystem() as system:
        with pytest.raises((InjectedError, ExceptionGroup)):
            async with asyncio.timeout(1):
                await fail_scope_with_slow_exit(system, error_source)
        await asyncio.sleep(60)


@pytest.mark.parametrize("actor_count", [0, 1])
@on_both_loops
async def test_a_loop_of_scopes_yields_to_the_event_loop(actor_count):
    async with RecordingSystem() as system:
        timer = asyncio.create_task(asyncio.sleep(0.01))
        while not timer.done():
            async with system.scope() as scope:
                refs = [scope.spawn(Worker) for _ in range(actor_count)]
            assert [ref.state for ref in refs] == [State.COMPLETED] * actor_count


@in_virtual_time
async def test_each_overlapping_exit_is_reported_five_seconds_after_it_began(caplog):
    async def run_scope(name, start_delay, duration):
        await asyncio.sleep(start_delay)
        async with system.scope() as scope:
            scope.spawn(AsyncWorker, name=name).tell(lambda _: asyncio.sleep(duration))

    async with RecordingSystem() as system:
        scopes = asyncio.gather(run_scope("short", 0, 0.3), run_scope("a", 0.2, 9), run_scope("b", 0.4, 9))
        await asyncio.sleep(5.1)
        for expected_names in ([], ["a"], ["a", "b"]):
            assert re.findall(r"busy actor\(s\): (\w+)", caplog.text) == expected_names
            await asyncio.sleep(0.2)
        await scopes


@in_virtual_time
async def test_a_terminated_actor_is_freed_without_the_garbage_collector():
    class Result:
        pass

    async def return_result(context):
        contexts.append(context)
        return Result()

    contexts = []
    async with RecordingSystem() as system:
        async with system.scope() as scope:
            ref = scope.spawn(return_result)
        result = weakref.ref(await ref.result())
        await asyncio.sleep(1)
        assert contexts[0].ref is ref
        del ref
        ref = contexts.pop().ref
        assert await ref.result() is result()
        del ref
        assert result() is None
