"""Thread actors, and sending messages from other threads."""

import asyncio
import contextvars
import sqlite3
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.runtime.support import (
    InjectedError,
    RecordingSystem,
    Worker,
    block_actor,
    get_loop_time,
    on_both_loops,
    run_loop_iterations,
    start_task,
)
from uvactor import Actor, ActorStopped, Deadlock, MailboxFull, Restart, State
from uvactor.testing import Probe, run_virtual

pytestmark = on_both_loops


async def test_a_thread_actor_is_created_run_and_stopped_on_one_dedicated_thread():
    class Database(Actor):
        def __init__(self):
            self.connection = sqlite3.connect(":memory:")  # Raises if another thread uses it.

        def receive(self, query):
            return threading.current_thread(), self.connection.execute(query).fetchone()

        def on_stop(self):
            self.connection.close()

    async with RecordingSystem() as system:
        ref = system.spawn(Database, thread=True, on_failure=Restart())
        thread, row = await ref.ask("select 1")
        with pytest.raises(sqlite3.OperationalError):
            await ref.ask("invalid sql")
        ref.tell("invalid sql")
        assert await ref.ask("select 2") == (thread, (2,))
    assert (row, ref.state) == ((1,), State.COMPLETED)
    assert thread is not threading.current_thread()
    assert not thread.is_alive()


async def test_a_blocking_handler_does_not_block_the_loop_and_kill_waits_for_it():
    entered, released = threading.Event(), threading.Event()
    async with RecordingSystem() as system:
        ref = system.spawn(Worker, thread=True)
        ref.tell(lambda _: (entered.set(), released.wait(30)))
        await asyncio.to_thread(entered.wait)
        kill_task = await start_task(ref.kill())
        assert not kill_task.done()
        released.set()
        await kill_task
    assert ref.state is State.CANCELLED


async def test_a_pool_of_thread_actors_blocks_in_parallel():
    barrier = threading.Barrier(3)
    async with RecordingSystem() as system:
        pool = system.pool(Worker, size=3, thread=True)
        assert sorted(await system.map(pool.ask, [lambda _: barrier.wait(30)] * 3)) == [0, 1, 2]


@pytest.mark.parametrize("exception_class", [StopIteration, asyncio.CancelledError])
async def test_control_flow_exceptions_on_a_thread_are_wrapped_in_runtime_error(exception_class):
    async with RecordingSystem() as system:
        with pytest.raises(RuntimeError):
            await system.spawn(Worker, thread=True).ask(exception_class())


async def test_tell_threadsafe_keeps_each_threads_order():
    def produce_messages(name):
        for n in range(2000):
            ref.tell_threadsafe((name, n))

    received = []
    async with RecordingSystem() as system:
        ref = system.spawn(Worker, received)
        await asyncio.gather(*(asyncio.to_thread(produce_messages, name) for name in "abc"))
        ref.tell_threadsafe(("loop", 0))
    assert all([n for sender, n in received if sender == name] == list(range(2000)) for name in "abc")
    assert received[-1] == ("loop", 0)


async def test_tell_threadsafe_respects_capacity_and_reports_dead_letters():
    async with RecordingSystem() as system:
        ref = system.spawn(Worker, mailbox=5)
        await block_actor(ref)
        with pytest.raises(MailboxFull):
            await asyncio.to_thread(lambda: [ref.tell_threadsafe(n) for n in range(6)])
        await ref.kill()
        await asyncio.to_thread(ref.tell_threadsafe, "late")
    assert system.dead_messages == [0, 1, 2, 3, 4, "late"]


async def test_a_thread_actor_tells_with_tell_threadsafe():
    async with RecordingSystem() as system:
        probe = Probe(system)
        system.spawn(Worker, thread=True).tell(lambda _: probe.ref.tell_threadsafe("from the thread"))
        await probe.expect("from the thread", timeout=30)


@pytest.mark.parametrize(
    "call",
    [
        lambda system, ref: ref.tell(1),
        lambda system, ref: ref.try_tell(1),
        lambda system, ref: asyncio.run(ref.ask(1)),
        lambda system, ref: asyncio.run(ref.send(1)),
        lambda system, ref: asyncio.run(ref.stop()),
        lambda system, ref: asyncio.run(ref.kill()),
        lambda system, ref: asyncio.run(ref.result()),
        lambda system, ref: system.spawn(Worker),
    ],
)
async def test_any_other_call_from_another_thread_names_tell_threadsafe(call):
    async with RecordingSystem() as system:
        ref = system.spawn(Worker)
        with pytest.raises(RuntimeError, match="tell_threadsafe"):
            await asyncio.to_thread(call, system, ref)
        with pytest.raises(InjectedError):
            await ref.ask(InjectedError())


@pytest.mark.parametrize("termination", ["stop", "scope exit"])
async def test_a_threadsafe_message_sent_before_termination_is_handled(termination):
    received = []
    async with RecordingSystem() as system:
        ref = system.spawn(Worker, received)
        await system.settle()
        thread = threading.Thread(target=ref.tell_threadsafe, args=["early"])
        thread.start()
        thread.join()
        if termination == "stop":
            await ref.stop()
    assert (received, system.dead_messages) == (["early"], [])


async def test_ask_threadsafe_returns_the_reply_or_raises_and_follows_earlier_tells():
    def call_actor():
        ref.tell_threadsafe("told")
        assert ref.ask_threadsafe(lambda worker: list(worker.received)) == ["told"]
        with pytest.raises(InjectedError):
            ref.ask_threadsafe(InjectedError())

    async with RecordingSystem() as system:
        ref = system.spawn(Worker)
        await asyncio.to_thread(call_actor)
        with pytest.raises(RuntimeError, match="would block the event loop"):
            ref.ask_threadsafe(1)
    with pytest.raises(ActorStopped):
        await asyncio.to_thread(ref.ask_threadsafe, 1)


async def test_ask_threadsafe_times_out_while_the_loop_is_blocked_and_withdraws_its_message():
    async with RecordingSystem() as system:
        ref = system.spawn(Worker)
        blocker = await block_actor(ref)
        with ThreadPoolExecutor() as executor:
            error = executor.submit(ref.ask_threadsafe, "withdrawn", timeout=0.01).exception(timeout=30)
        await run_loop_iterations()
        blocker.release()
    assert (type(error), system.dead_messages) == (TimeoutError, ["withdrawn"])


async def test_a_cycle_through_ask_threadsafe_is_a_deadlock():
    async with RecordingSystem() as system:
        on_thread, on_loop = system.spawn(Worker, thread=True), system.spawn(Worker)
        for message in [
            lambda _: on_thread.ask_threadsafe(1),
            lambda _: on_loop.ask_threadsafe(lambda _: on_thread.ask(1)),
        ]:
            with pytest.raises(Deadlock):
                await on_thread.ask(message, timeout=30)


async def test_the_virtual_clock_advances_while_a_thread_actor_waits_for_an_ask():
    async def reply_after_timer(ctx):
        ctx.after(3600, "due")
        await ctx.receive(where="due".__eq__)
        ctx.reply(await ctx.receive())

    async def run_scenario():
        async with RecordingSystem() as system:
            target, caller = system.spawn(reply_after_timer), system.spawn(Worker, thread=True)
            caller.tell(lambda _: target.ask_threadsafe("reply"))
        return await caller.result(), get_loop_time()

    assert await asyncio.to_thread(run_virtual, run_scenario()) == ("reply", 3600)


async def test_each_message_of_a_batch_has_its_own_sender_and_propagated_values():
    request_id = contextvars.ContextVar("request_id", default=None)
    observed = []

    def record_context(worker):
        observed.append((worker.context.sender, request_id.get()))

    def send_messages(worker):
        for number in range(200):
            with request_id.set(number):
                ref.tell(record_context)
            ref.tell(record_context)

    async with RecordingSystem() as system:
        system.propagate_context_var(request_id)
        ref, sender = system.spawn(Worker, thread=True), system.spawn(Worker)
        await sender.ask(send_messages)
        with request_id.set("from a thread"):
            await asyncio.to_thread(ref.ask_threadsafe, record_context)
    expected = [(sender, value) for number in range(200) for value in (number, None)]
    assert observed == [*expected, (None, "from a thread")]


async def test_async_hooks_of_a_thread_actor_run_on_the_loop_with_the_whole_context():
    class Parent(Worker):
        async def on_start(self):
            self.child = self.context.spawn(Worker)

    async with RecordingSystem() as system:
        ref = system.spawn(Parent, thread=True)
        assert await ref.ask(lambda parent: parent.child.ask_threadsafe("reply")) == "reply"
