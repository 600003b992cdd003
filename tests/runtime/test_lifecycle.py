"""Terminal states, `stop` and `kill`, watches, and the release of a terminated actor's memory."""

import asyncio
import gc
import weakref

import pytest

from tests.runtime.support import (
    InjectedError,
    LifecycleRecorder,
    RecordingSystem,
    Worker,
    block_actor,
    for_each_worker_class,
    on_both_loops,
    start_task,
)
from uvactor import Actor, ActorFailed, ActorStopped, Restart, State, Terminated
from uvactor.testing import Probe

pytestmark = on_both_loops


@for_each_worker_class
async def test_stop_drains_the_mailbox_and_the_result_is_the_last_reply(worker_class):
    received = []
    async with RecordingSystem() as system:
        ref = system.spawn(worker_class, received)
        ref.tell(1)
        ref.tell(2)
        assert ref.state is State.RUNNING
        await ref.stop()
        assert (received, ref.state, await ref.result()) == ([1, 2], State.COMPLETED, 2)
        await ref.stop()
        await ref.kill()
        assert ref.state is State.COMPLETED


async def test_the_value_given_to_stop_is_the_result():
    received = []
    async with RecordingSystem() as system:
        ref = system.spawn(Worker, received)
        ref.tell(lambda worker: worker.context.stop("done"))
        ref.tell("was queued")
        assert await ref.result() == "done"
    assert received == ["was queued"]


@pytest.mark.parametrize("hook", ["__init__", "on_start", "receive", "on_stop"])
@pytest.mark.parametrize("suspends", [False, True])
async def test_an_exception_in_any_hook_fails_the_actor(hook, suspends):
    error = InjectedError()

    def raise_immediately(self, *_):
        raise error

    async def raise_after_suspending(self, *_):
        await asyncio.sleep(0)
        raise error

    faulty_class = type(
        "Faulty",
        (Worker,),
        {hook: raise_after_suspending if suspends and hook != "__init__" else raise_immediately},
    )
    async with RecordingSystem() as system:
        ref = system.spawn(faulty_class, on_failure="stop")
        ref.tell(1)
        await ref.stop()
        with pytest.raises(ActorFailed) as raised:
            await ref.result()
    assert (ref.state, raised.value.__cause__, system.crashes) == (State.FAILED, error, [(ref, error)])


async def test_exceeding_the_actor_timeout_cancels_the_handler():
    async with RecordingSystem() as system:
        ref = system.spawn(Worker, timeout=0.2, on_failure="stop")
        blocker = await block_actor(ref)
        with pytest.raises(ActorFailed) as raised:
            await ref.result()
    assert isinstance(raised.value.__cause__, TimeoutError)
    assert (ref.state, blocker.cancelled) == (State.TIMED_OUT, True)


async def test_kill_cancels_the_handler_skips_the_queue_and_returns_after_on_stop():
    events = []

    class SlowStopWorker(Worker):
        async def on_stop(self):
            await asyncio.sleep(0.01)
            events.append("stopped")

    async with RecordingSystem() as system:
        ref = system.spawn(SlowStopWorker, on_failure=Restart())
        blocker = await block_actor(ref)
        ref.tell("queued")
        await asyncio.gather(ref.kill(), ref.kill(), ref.stop())
        assert (events, blocker.cancelled, ref.state) == (["stopped"], True, State.CANCELLED)
        with pytest.raises(ActorStopped, match="killed"):
            await ref.result()
    assert (system.dead_messages, system.crashes) == (["queued"], [])


async def test_kill_does_not_cancel_on_stop():
    on_stop_entered, on_stop_released = asyncio.Event(), asyncio.Event()

    class FlushingWorker(Worker):
        async def on_stop(self):
            on_stop_entered.set()
            await on_stop_released.wait()

    async with RecordingSystem() as system:
        ref = system.spawn(FlushingWorker)
        tasks = [await start_task(ref.stop())]
        await on_stop_entered.wait()
        tasks.append(await start_task(ref.kill()))
        assert ref.state is State.RUNNING
        on_stop_released.set()
        await asyncio.gather(*tasks)
        assert ref.state is State.COMPLETED


@for_each_worker_class
async def test_an_actor_can_kill_itself(worker_class):
    async with RecordingSystem() as system:
        ref = system.spawn(worker_class)
        with pytest.raises(ActorStopped):
            await ref.ask(lambda _: ref.kill())
        await ref.stop()
        assert ref.state is State.CANCELLED


async def test_on_stop_runs_only_for_an_instance_that_started():
    events = []

    class FailingStartWorker(LifecycleRecorder):
        def on_start(self):
            raise InjectedError

    async with RecordingSystem() as system:
        await system.spawn(LifecycleRecorder, "killed first", events).kill()
        await system.spawn(FailingStartWorker, "failed", events, on_failure="stop").stop()
        await system.spawn(LifecycleRecorder, "stopped", events).stop()
    assert events == ["start stopped", "stop stopped"]


async def test_a_result_timeout_limits_only_the_wait():
    async with RecordingSystem() as system:
        ref = system.spawn(Worker)
        with pytest.raises(TimeoutError):
            await ref.result(timeout=0.001)
        assert await ref.ask(1) == 1


async def test_a_watcher_gets_one_terminated_message_on_termination_or_immediately_if_already_terminated():
    received, first, last = [], InjectedError(), InjectedError()
    async with RecordingSystem() as system:
        watcher = system.spawn(Worker, received)
        with pytest.RaisesGroup(ActorFailed):
            async with system.scope() as scope:
                ref = scope.spawn(Worker, on_failure=Restart(limit=1))
                for _ in range(2):
                    await watcher.ask(lambda worker: worker.context.watch(ref))
                ref.tell(first)
                await ref.ask("restarted")
                assert received == []
                ref.tell(last)
        await system.settle()
        assert received == [Terminated(ref, State.FAILED, last)]
        watcher.tell(lambda worker: worker.context.watch(ref))
    assert received == [Terminated(ref, State.FAILED, last)] * 2


async def test_context_is_available_in_init():
    class Parent(Actor):
        def __init__(self, probe):
            self.context.spawn(Worker).tell(lambda _: probe.tell(self.context.ref))

    async with RecordingSystem() as system:
        probe = Probe(system)
        await probe.expect(system.spawn(Parent, probe.ref))


async def test_a_name_is_reserved_until_its_actor_terminates():
    async with RecordingSystem() as system:
        ref = system.spawn(Worker, name="one", on_failure=Restart())
        with pytest.raises(ValueError, match="'one' is taken"):
            system.spawn(Worker, name="one")
        ref.tell(InjectedError())
        assert await ref.ask(lambda worker: worker.context.lookup("one")) is system.lookup("one") is ref
        await ref.stop()
        with pytest.raises(KeyError, match="one"):
            system.lookup("one")
        assert system.spawn(Worker, name="one").name == "one"


@for_each_worker_class
@pytest.mark.parametrize("termination", ["stop", "kill"])
async def test_a_terminated_actor_is_garbage_collected(worker_class, termination):
    class Payload(list):
        pass

    def create_timers_and_watch(worker):
        worker.context.after(3600, worker.received)
        worker.context.every(3600, worker.received)
        worker.context.watch(other)
        return weakref.ref(worker), weakref.ref(worker.received)

    def count_live_cells():
        gc.collect()
        return sum(type(item).__name__ == "Cell" for item in gc.get_objects())

    async with RecordingSystem() as system:
        other = system.spawn(Worker)
        initial_cell_count = count_live_cells()
        ref = system.spawn(worker_class, Payload(), name="named", timeout=3600)
        instance, payload = await ref.ask(create_timers_and_watch)
        await other.ask(lambda worker, ref=ref: worker.context.watch(ref))
        await getattr(ref, termination)()
        await system.settle()
        await other.ask(lambda worker: worker.received.clear())
        system.dead_messages.clear()
        assert (instance(), payload()) == (None, None)
        del ref
        assert count_live_cells() <= initial_cell_count
