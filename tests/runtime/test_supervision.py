"""The failure policies and the restart strategies."""

import asyncio

import pytest

import uvactor
from tests.runtime.support import (
    BlockingMessage,
    InjectedError,
    LifecycleRecorder,
    RecordingSystem,
    Worker,
    block_actor,
    for_each_worker_class,
    get_loop_time,
    in_virtual_time,
    on_both_loops,
    start_task,
)
from uvactor import ActorFailed, ActorStopped, Restart, State


async def crash_immediately(ctx):
    raise InjectedError


def create_spawning_message(*args, **options):
    return lambda worker: worker.context.spawn(*args, **options)


@on_both_loops
@for_each_worker_class
async def test_escalation_kills_siblings_cancels_the_body_and_lists_the_other_policies(worker_class):
    error = InjectedError()
    with pytest.RaisesGroup(ActorFailed) as raised:
        async with RecordingSystem() as system:
            sibling = system.spawn(Worker)
            blocker = await block_actor(sibling)
            system.spawn(worker_class).tell(error)
            await asyncio.Event().wait()
    assert raised.value.exceptions[0].__cause__ is error
    assert all(choice in raised.value.__notes__[0] for choice in ('"stop"', '"resume"', "Restart"))
    assert (sibling.state, blocker.cancelled) == (State.CANCELLED, True)
    assert asyncio.current_task().cancelling() == 0
    await asyncio.sleep(0)


@on_both_loops
@pytest.mark.parametrize("awaited_call", ["result", "ask", "stop", "nothing"])
@pytest.mark.parametrize("hook", ["receive", "on_stop"])
async def test_an_escalated_failure_raises_an_exception_group_whatever_the_body_awaits(awaited_call, hook):
    class FaultyWorker(Worker):
        def on_stop(self):
            if hook == "on_stop":
                raise InjectedError

    with pytest.RaisesGroup(ActorFailed):
        async with RecordingSystem() as system:
            ref = system.spawn(FaultyWorker)
            await system.settle()
            if hook == "receive":
                ref.tell(InjectedError())
            elif awaited_call == "result":
                ref.tell(lambda worker: worker.context.stop())
            if awaited_call == "ask":
                await ref.ask(1)
            if awaited_call == "stop":
                await ref.stop()
            if awaited_call in ("stop", "result"):
                await ref.result()


@on_both_loops
async def test_an_exception_from_the_scope_body_propagates_unwrapped():
    with pytest.raises(InjectedError):  # noqa: PT012
        async with RecordingSystem() as system:
            ref = system.spawn(Worker)
            await block_actor(ref)
            raise InjectedError
    assert ref.state is State.CANCELLED


@on_both_loops
async def test_a_child_that_fails_on_its_first_step_fails_every_ancestor():
    async def spawn_descendants(ctx, depth):
        ctx.spawn(spawn_descendants, depth - 1) if depth else ctx.spawn(crash_immediately)
        await ctx.receive()

    with pytest.RaisesGroup(ActorFailed) as raised:
        async with RecordingSystem() as system:
            system.spawn(spawn_descendants, 1500)
    error = raised.value.exceptions[0]
    while error.__cause__:
        error = error.__cause__
    assert isinstance(error, InjectedError)


@on_both_loops
async def test_a_timeout_escalates_and_is_never_restarted():
    with pytest.RaisesGroup(ActorFailed):
        async with RecordingSystem() as system:
            ref = system.spawn(Worker, timeout=0.01, on_failure=Restart())
            await ref.result()
    assert ref.state is State.TIMED_OUT


@on_both_loops
@pytest.mark.parametrize("policy", ["escalate", "stop", "resume", Restart()])
async def test_system_exit_propagates_unwrapped_under_every_policy(policy):
    with pytest.raises(SystemExit):  # noqa: PT012
        async with RecordingSystem() as system:
            parent = system.spawn(Worker, on_failure=policy)
            child = await parent.ask(create_spawning_message(Worker, on_failure=policy))
            await child.ask(SystemExit(3))


@on_both_loops
async def test_the_stop_policy_terminates_one_actor_and_resume_continues_and_both_are_logged(caplog):
    async with RecordingSystem() as system:
        stopping, resuming = (
            system.spawn(Worker, on_failure="stop"),
            system.spawn(Worker, on_failure="resume"),
        )
        for ref in (stopping, resuming):
            ref.tell("before")
            ref.tell(InjectedError())
            ref.tell("after")
        await system.settle()
        assert await resuming.ask(lambda worker: worker.received) == ["before", "after"]
        assert (stopping.state, system.dead_messages) == (State.FAILED, ["after"])
    assert [record.exc_info[0] for record in caplog.records if record.exc_info] == [
        InjectedError,
        InjectedError,
    ]


@on_both_loops
@for_each_worker_class
async def test_a_restart_keeps_the_mailbox_in_order_through_repeated_crashes(worker_class):
    received, first, second = [], InjectedError(), InjectedError()
    async with RecordingSystem() as system:
        ref = system.spawn(worker_class, received, on_failure=Restart(limit=2))
        instance = await ref.ask(lambda worker: worker)
        for message in (1, first, 2, 3, second, 4):
            ref.tell(message)
        assert await ref.ask(lambda worker: worker) is not instance
        assert system.snapshot().restarts == 2
    assert (received, system.dead_messages) == ([1, 2, 3, 4], [first, second])


@on_both_loops
async def test_a_crash_while_stopping_restarts_to_finish_the_queue():
    received = []
    async with RecordingSystem() as system:
        ref = system.spawn(Worker, received, on_failure=Restart())
        for message in (InjectedError(), 1, InjectedError()):
            ref.tell(message)
        await ref.stop()
    assert (received, ref.state) == ([1], State.COMPLETED)


@on_both_loops
async def test_a_failure_beyond_the_restart_limit_escalates():
    with pytest.RaisesGroup(ActorFailed):
        async with RecordingSystem() as system:
            system.spawn(crash_immediately, on_failure=Restart(limit=3))
    assert len(system.crashes) == 4


@on_both_loops
async def test_a_childs_failure_restarts_its_parent_with_new_children():
    events = []

    class Parent(LifecycleRecorder):
        def on_start(self):
            super().on_start()
            self.context.spawn(LifecycleRecorder, "child", events, name="child")

    async with RecordingSystem() as system:
        system.spawn(Parent, "parent", events, on_failure=Restart())
        await system.settle()
        first = system.lookup("child")
        first.tell(InjectedError())
        await system.settle()
        assert system.lookup("child") is not first
    assert events == ["start parent", "start child", "stop child", "stop parent"] * 2


@on_both_loops
@pytest.mark.parametrize(
    ("strategy", "expected"),
    [
        ("one_for_one", "stop b, start b"),
        ("rest_for_one", "stop c, stop b, start b, start c"),
        ("one_for_all", "stop c, stop b, stop a, start a, start b, start c"),
    ],
)
async def test_a_strategy_restarts_siblings_that_have_restart(strategy, expected):
    events = []
    async with RecordingSystem() as system, system.scope(strategy=strategy) as scope:
        _, b, _ = (scope.spawn(LifecycleRecorder, label, events, on_failure=Restart()) for label in "abc")
        scope.spawn(LifecycleRecorder, "without Restart", events)
        await system.settle()
        events.clear()
        b.tell(InjectedError())
        await system.settle()
        assert ", ".join(events) == expected


@on_both_loops
async def test_a_sibling_restart_fails_the_in_flight_ask_and_keeps_the_mailbox():
    async with RecordingSystem() as system, system.scope(strategy="one_for_all") as scope:
        failing, sibling = (scope.spawn(Worker, on_failure=Restart(limit=1)) for _ in range(2))
        blocker = BlockingMessage()
        in_flight, queued = await start_task(sibling.ask(blocker)), await start_task(sibling.ask("queued"))
        failing.tell(InjectedError())
        with pytest.raises(ActorStopped, match="restarted"):
            await in_flight
        assert (await queued, system.dead_messages[1:]) == ("queued", [blocker])
        sibling.tell(InjectedError())  # The sibling restart did not count against its limit.
        assert await sibling.ask(1) == 1


@in_virtual_time
async def test_backoff_doubles_and_resets_after_the_restart_window():
    start_times = []

    class StartTimeRecorder(Worker):
        def on_start(self):
            start_times.append(get_loop_time())

    async with RecordingSystem() as system:
        ref = system.spawn(StartTimeRecorder, on_failure=Restart(limit=3, within=100, backoff=1))
        for _ in range(2):
            for _ in range(3):
                ref.tell(InjectedError())
            await ref.ask("restarted")
            await asyncio.sleep(1000)
    assert start_times == [0, 1, 3, 7, 1008, 1010, 1014]


@pytest.mark.parametrize("termination", ["stop", "kill", "scope exit"])
@in_virtual_time
async def test_backoff_does_not_delay_termination(termination):
    async with RecordingSystem() as system:
        ref = system.spawn(crash_immediately, on_failure=Restart(backoff=60))
        await system.settle()
        if termination != "scope exit":
            await getattr(ref, termination)()
    assert (get_loop_time(), len(system.crashes)) == (0, 1)


@in_virtual_time
async def test_a_crash_loop_escalates_even_if_backoff_exceeds_the_window():
    with pytest.RaisesGroup(ActorFailed):
        async with RecordingSystem() as system:
            system.spawn(crash_immediately, on_failure=Restart(limit=3, within=5, backoff=10))
            await asyncio.sleep(1000)
    assert get_loop_time() == 10 + 20 + 40


@on_both_loops
async def test_an_ask_that_got_its_reply_before_the_crash_is_not_a_dead_letter():
    async def reply_then_crash(ctx):
        ctx.reply(await ctx.receive())
        raise InjectedError

    async with RecordingSystem() as system:
        assert await system.spawn(reply_then_crash, on_failure=Restart()).ask(1) == 1
    assert system.dead_messages == []


@pytest.mark.parametrize("run", [asyncio.run, uvactor.run])
def test_event_loop_shutdown_kills_a_system_in_a_background_task(run):
    system, refs, tasks = RecordingSystem(), [], []

    async def run_system():
        async with system:
            refs.extend(system.spawn(Worker, on_failure=Restart()) for _ in range(20))
            for ref in refs:
                ref.tell(lambda _: asyncio.Event().wait())
            await asyncio.Event().wait()

    async def run_scenario():
        tasks.append(asyncio.create_task(run_system()))
        await asyncio.sleep(0.01)

    run(run_scenario())
    assert ({ref.state for ref in refs}, system.crashes) == ({State.CANCELLED}, [])


async def test_a_stale_context_or_task_does_not_affect_the_restarted_instance():
    async def get_context_and_task(worker):
        return worker.context, asyncio.current_task()

    async with RecordingSystem() as system:
        ref = system.spawn(Worker, on_failure=Restart())
        context, task = await ref.ask(get_context_and_task)
        ref.tell(InjectedError())
        blocker = await block_actor(ref)

        task.cancel()
        context.stop("stale")
        context.after(0, "late")
        with pytest.raises(RuntimeError, match="closed"):
            context.spawn(Worker)
        blocker.release()

        assert context.ref is ref
        assert await ref.ask("alive") == "alive"
        assert not blocker.cancelled
    assert await ref.result() == "alive"
    assert system.dead_messages[-1] == "late"
