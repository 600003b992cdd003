"""The API for event sources in `uvactor.lowlevel`."""

import contextvars
from types import SimpleNamespace

import pytest

from tests.runtime.support import InjectedError, RecordingSystem, Worker, block_actor, on_both_loops
from uvactor import ActorFailed, ActorStopped, MailboxFull, State, lowlevel

pytestmark = on_both_loops


async def test_a_port_runs_an_idle_actor_inline_and_otherwise_enqueues_beyond_capacity():
    received = []
    async with RecordingSystem() as system:
        ref = system.spawn(Worker, received, mailbox=1)
        port = lowlevel.Port(ref, lambda data: received.append((data, lowlevel.current_actor())))
        await system.settle()
        assert port.deliver("now")
        assert received == [("now", ref)]
        blocker = await block_actor(ref)
        ref.tell("told")
        assert not port.deliver("queued")
        blocker.release()
        await ref.stop()
        assert not port.deliver("late")
    assert (received[1:], system.dead_messages) == (["told", ("queued", ref)], ["late"])


async def test_a_port_with_a_context_gives_each_message_a_fresh_copy():
    context_var, received = contextvars.ContextVar("variable"), []

    async def record_and_set_variable(value):
        received.append(context_var.get())
        context_var.set(value)

    template = contextvars.Context()
    template.run(context_var.set, "template")
    async with RecordingSystem() as system:
        port = lowlevel.Port(system.spawn(Worker), record_and_set_variable, template)
        port.deliver(1)
        port.deliver(2)
    assert received == ["template", "template"]


async def test_a_port_handlers_exception_follows_the_failure_policy():
    async with RecordingSystem() as system:
        ref = system.spawn(Worker, on_failure="stop")
        lowlevel.Port(ref, Worker().receive).deliver(InjectedError())
        with pytest.raises(ActorFailed):
            await ref.result()


async def test_start_ask_enqueues_immediately_and_returns_a_future():
    async with RecordingSystem() as system:
        ref = system.spawn(Worker, mailbox=3)
        reply, error, cancelled = (
            lowlevel.start_ask(ref, message) for message in (1, InjectedError(), "cancelled")
        )
        with pytest.raises(MailboxFull):
            lowlevel.start_ask(ref, 4)
        cancelled.cancel()
        lowlevel.request_stop(ref)
        with pytest.raises(ActorStopped):
            lowlevel.start_ask(ref, 4)
        assert await reply == 1
        with pytest.raises(InjectedError):
            await error
    assert system.dead_messages == ["cancelled"]


async def test_request_kill_cancels_the_actor_and_report_dead_letter_calls_the_hook():
    async with RecordingSystem() as system:
        ref = system.spawn(Worker)
        await block_actor(ref)
        lowlevel.request_kill(ref)
        lowlevel.report_dead_letter(system, "lost", SimpleNamespace(name="remote actor"), "connection lost")
    assert (ref.state, system.dead_messages) == (State.CANCELLED, ["lost"])


async def test_start_ask_on_an_idle_actor_returns_a_completed_future():
    async with RecordingSystem() as system:
        ref = system.spawn(Worker)
        await system.settle()
        assert lowlevel.start_ask(ref, 1).result() == 1


async def test_a_port_into_a_pool_routes_by_key():
    members = set()
    async with RecordingSystem() as system:
        pool = system.pool(Worker, size=3, key=len)
        port = lowlevel.Port(pool, lambda message: members.add(lowlevel.current_actor()))
        for _ in range(3):
            await system.settle()
            port.deliver("same")
    assert len(members) == 1


async def test_start_actor_lets_the_first_port_message_run_inline():
    received = []
    async with RecordingSystem() as system:
        refs = [system.spawn(Worker) for _ in range(3)]
        for index in (1, 2):
            lowlevel.start_actor(refs[index])
            assert lowlevel.Port(refs[index], received.append).deliver(index)
        assert await refs[0].ask(0) == 0
        lowlevel.stop_actor(refs[1])
        assert refs[1].state is State.COMPLETED
    assert received == [1, 2]


async def test_submit_request_waits_for_capacity_and_calls_back_synchronously():
    def submit(message, **options):
        return lowlevel.submit_request(ref, message, lambda *outcome: outcomes.append(outcome), **options)

    outcomes = []
    async with RecordingSystem() as system:
        ref = system.spawn(Worker, mailbox=1)
        requests = [submit("first"), submit("withdrawn"), submit("sent", expects_reply=False)]
        assert [request.is_blocked for request in requests] == [False, True, True]
        requests[1].cancel(report_dead_letter=False)
    assert outcomes == [(None, None, False), ("first", None, True)]
    assert system.dead_messages == []
