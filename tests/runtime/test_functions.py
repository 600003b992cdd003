"""Function actors."""

import asyncio
import functools

import pytest

from tests.runtime.support import (
    InjectedError,
    RecordingSystem,
    Worker,
    on_both_loops,
    run_loop_iterations,
    start_task,
)
from uvactor import ActorFailed, ActorStopped, Restart, State

pytestmark = on_both_loops


async def collect_messages(ctx, label):
    return [label, await ctx.receive(timeout=5), await ctx.receive()]


async def test_the_return_value_is_the_result_and_unreceived_messages_are_dead_letters():
    async with RecordingSystem() as system:
        job = system.spawn(functools.partial(collect_messages, label="A"))
        for message in "xyz":
            job.tell(message)
        assert await job.result(timeout=30) == ["A", "x", "y"]
    assert (job.name, system.dead_messages) == ("collect_messages-1", ["z"])


async def test_ask_returns_the_reply_or_none_if_the_function_does_not_reply():
    async def double_positive_numbers(ctx):
        async for n in ctx:
            if n == 0:
                return
            if n > 0:
                ctx.reply(n * 2)

    async with RecordingSystem() as system:
        ref = system.spawn(double_positive_numbers)
        assert [await ref.ask(n) for n in (2, -1, 3, 0)] == [4, None, 6, None]


async def test_stop_raises_from_receive_once_the_mailbox_is_empty_and_is_not_a_failure():
    async def echo_messages(ctx):
        while True:
            ctx.reply(await ctx.receive())

    async with RecordingSystem() as system:
        ref = system.spawn(echo_messages)
        ref.tell("queued")
        await ref.stop()
        assert (ref.state, await ref.result()) == (State.COMPLETED, "queued")


async def test_actor_stopped_from_another_actor_is_a_failure():
    async def stop_then_ask(ctx, other):
        ctx.stop()
        await other.ask(1)

    async with RecordingSystem() as system:
        other = system.spawn(Worker)
        await other.stop()
        with pytest.raises(ActorFailed) as raised:
            await system.spawn(stop_then_ask, other, on_failure="stop").result()
    assert isinstance(raised.value.__cause__, ActorStopped)


async def test_selective_receive_preserves_order_and_tests_each_message_once():
    predicate_arguments = []

    async def receive_selectively(ctx):
        matching_message = await ctx.receive(where=lambda n: predicate_arguments.append(n) or n == 3)
        return [matching_message, *[n async for n in ctx]]

    async with RecordingSystem() as system:
        ref = system.spawn(receive_selectively)
        for n in range(5):
            ref.tell(n)
            await system.settle()
    assert (await ref.result(), predicate_arguments) == ([3, 0, 1, 2, 4], [0, 1, 2, 3])


@pytest.mark.parametrize("style", ["parameter", "context manager"])
async def test_a_message_that_arrives_as_the_receive_times_out_is_not_lost(style):
    async def receive_with_short_timeout(ctx):
        received = []
        while len(received) < 60:
            asyncio.get_running_loop().call_later(0.001, ctx.ref.tell, len(received))
            try:
                async with asyncio.timeout(None if style == "parameter" else 0.001):
                    received.append(await ctx.receive(timeout=0.001 if style == "parameter" else None))
            except TimeoutError:
                received.append(await ctx.receive(timeout=30))
        return received

    async with RecordingSystem() as system:
        assert await system.spawn(receive_with_short_timeout).result() == list(range(60))


async def test_receive_times_out_while_non_matching_messages_arrive():
    async def receive_selectively(ctx):
        ctx.every(0.001, "non-matching")
        with pytest.raises(TimeoutError):
            await ctx.receive(timeout=0.02, where=lambda message: False)
        return await ctx.receive()

    async with RecordingSystem() as system:
        assert await system.spawn(receive_selectively).result() == "non-matching"


async def test_a_crash_fails_the_unanswered_ask_and_a_restart_calls_the_function_again():
    async def reply_with_reciprocal(ctx):
        async for n in ctx:
            ctx.reply(1 / n)

    async with RecordingSystem() as system:
        ref = system.spawn(reply_with_reciprocal, on_failure=Restart())
        crashing_ask, queued_ask = asyncio.ensure_future(ref.ask(0)), asyncio.ensure_future(ref.ask(2))
        with pytest.raises(ActorFailed):
            await crashing_ask
        assert await queued_ask == 0.5
    assert system.dead_messages == [0]


async def test_a_function_that_suppresses_the_cancellation_cannot_receive_again():
    async def suppress_cancellation(ctx):
        try:
            await ctx.receive()
        except asyncio.CancelledError:
            await ctx.receive()
        raise InjectedError

    async with RecordingSystem() as system:
        ref = system.spawn(suppress_cancellation)
        await system.settle()
        await ref.kill()
    assert ref.state is State.CANCELLED


async def test_a_subtask_may_receive_but_only_one_at_a_time():
    async def receive_in_subtask(ctx):
        first = await start_task(ctx.receive())
        with pytest.raises(RuntimeError, match="already receiving"):
            await ctx.receive()
        ctx.ref.tell("for the subtask")
        return await first

    async with RecordingSystem() as system:
        assert await system.spawn(receive_in_subtask).result() == "for the subtask"


async def test_a_pending_receive_raises_when_the_function_returns():
    async def leak_receive_task(ctx):
        return [await start_task(ctx.receive())]

    async with RecordingSystem() as system:
        [task] = await system.spawn(leak_receive_task).result()
        await run_loop_iterations()
        assert isinstance(task.exception(), ActorStopped)


@pytest.mark.parametrize("message_first", [True, False])
async def test_a_cancellation_and_a_message_in_one_loop_iteration_are_both_delivered(message_first):
    async def receive_after_cancellation(ctx):
        tasks.append(asyncio.current_task())
        with pytest.raises(asyncio.CancelledError):
            await ctx.receive()
        return [await ctx.receive(), await ctx.receive()]

    tasks = []
    async with RecordingSystem() as system:
        ref = system.spawn(receive_after_cancellation)
        await system.settle()
        for action in (lambda: ref.tell(1), tasks[0].cancel)[:: 1 if message_first else -1]:
            action()
        await ref.ask(2)
        assert await ref.result() == [1, 2]


async def test_a_decorated_function_and_a_callable_object_are_actors_too():
    async def double_number(ctx, n):
        return 2 * n

    @functools.wraps(double_number)
    def call_wrapped(*args):
        return double_number(*args)

    class Doubler:
        async def __call__(self, ctx, n):
            return 2 * n

    async with RecordingSystem() as system:
        for factory in call_wrapped, Doubler(), functools.partial(call_wrapped):
            assert await system.spawn(factory, 21).result() == 42


@pytest.mark.parametrize("task_state", ["waiting", "not started", "iterating"])
async def test_a_task_leaked_by_a_crashed_function_receives_no_message_after_the_restart(task_state):
    tasks = []
    restarted = asyncio.Event()

    async def iterate_messages(ctx):
        async for _ in ctx:
            await restarted.wait()

    async def crash_on_first_run(ctx):
        if not tasks:
            tasks.append(
                asyncio.create_task(iterate_messages(ctx) if task_state == "iterating" else ctx.receive())
            )
            if task_state == "iterating":
                ctx.ref.tell("for the first instance")
            if task_state != "not started":
                await run_loop_iterations()
            raise InjectedError
        restarted.set()
        await run_loop_iterations()
        return await ctx.receive()

    async with RecordingSystem() as system:
        ref = system.spawn(crash_on_first_run, on_failure=Restart(limit=1))
        await restarted.wait()
        ref.tell("hello")
        assert await ref.result(timeout=1) == "hello"
    assert tasks[0].done()


async def test_the_return_value_answers_the_last_ask():
    async def double_number(ctx):
        return 2 * await ctx.receive()

    async with RecordingSystem() as system:
        assert await system.spawn(double_number).ask(21) == 42
