"""Cycles of waits raise `Deadlock` however they were closed, and nothing else does."""

import asyncio

import anyio
import pytest

from tests.runtime.support import AsyncWorker, InjectedError, RecordingSystem, get_loop_time, in_virtual_time
from uvactor import Deadlock, lowlevel


async def await_in_task_group(awaitable):
    async with asyncio.TaskGroup() as group:
        group.create_task(awaitable)


async def await_in_anyio_task_group(awaitable):
    async with anyio.create_task_group() as group:
        group.start_soon(lambda: awaitable)


async def await_with_wait(awaitable):
    task = asyncio.ensure_future(awaitable)
    await asyncio.wait([task])
    task.result()


async def await_as_completed(awaitable):
    for future in asyncio.as_completed([awaitable]):
        await future


async def await_late_in_subtask(awaitable):
    task = asyncio.ensure_future(awaitable)
    await asyncio.gather(asyncio.ensure_future(sleep_then_await(task)))


async def sleep_then_await(task):
    await asyncio.sleep(60)
    await task


@pytest.mark.parametrize(
    "combinator",
    [
        asyncio.gather,
        asyncio.shield,
        asyncio.ensure_future,
        await_in_task_group,
        await_in_anyio_task_group,
        await_with_wait,
        await_as_completed,
        await_late_in_subtask,
    ],
)
@in_virtual_time
async def test_a_cycle_through_tasks_is_detected(combinator):
    async with RecordingSystem() as system:
        first, second = system.spawn(AsyncWorker), system.spawn(AsyncWorker)
        with pytest.RaisesGroup(Deadlock, allow_unwrapped=True):
            await first.ask(lambda _: combinator(second.ask(lambda _: first.ask(1))))


@pytest.mark.parametrize("eager_start", [False, True])
@in_virtual_time
async def test_a_task_that_the_handler_does_not_depend_on_is_no_cycle(eager_start):
    async def ask_in_background(worker):
        task = asyncio.create_task(second.ask(lambda _: first.ask("reply")), eager_start=eager_start)
        await asyncio.sleep(1)
        await asyncio.wait([task], timeout=1)
        await asyncio.wait([task, asyncio.create_task(asyncio.sleep(1))], return_when=asyncio.FIRST_COMPLETED)
        return [task]

    async with RecordingSystem() as system:
        first, second = system.spawn(AsyncWorker), system.spawn(AsyncWorker)
        [task] = await first.ask(ask_in_background)
        assert await task == "reply"


@in_virtual_time
async def test_a_function_actor_whose_other_task_will_receive_is_no_cycle():
    async def reply_later(ctx):
        await asyncio.sleep(5)
        ctx.reply(await ctx.receive())

    async def ask_self(ctx):
        return await asyncio.gather(ctx.ref.ask("reply"), reply_later(ctx))

    async with RecordingSystem() as system:
        assert await system.spawn(ask_self).result() == ["reply", None]


@in_virtual_time
async def test_a_pool_deadlocks_only_when_its_last_other_member_exits():
    async def fail_later(worker):
        await asyncio.sleep(10)
        raise InjectedError

    async with RecordingSystem() as system:
        pool = system.pool(AsyncWorker, size=2, on_failure="stop")
        pool.tell(fail_later)
        with pytest.raises(Deadlock):
            await pool.ask(lambda _: pool.ask(1))
        assert 10 <= get_loop_time() < 10.5


@in_virtual_time
async def test_two_saturated_pools_that_ask_each_other_lose_one_ask():
    async def ask_after_delay(pool):
        await asyncio.sleep(1)
        return await pool.ask("reply")

    async with RecordingSystem() as system:
        first, second = system.pool(AsyncWorker, size=4), system.pool(AsyncWorker, size=4)
        asks = [first.ask(lambda _: ask_after_delay(second)) for _ in range(4)]
        asks += [second.ask(lambda _: ask_after_delay(first)) for _ in range(4)]
        outcomes = await asyncio.gather(*asks, return_exceptions=True)
    assert outcomes.count("reply") == 7
    assert [type(outcome) for outcome in outcomes if outcome != "reply"] == [Deadlock]


@in_virtual_time
async def test_a_cycle_through_the_future_of_start_ask_is_detected():
    async with RecordingSystem() as system:
        first, second = system.spawn(AsyncWorker), system.spawn(AsyncWorker)
        with pytest.raises(Deadlock):
            await first.ask(lambda _: lowlevel.start_ask(second, lambda _: first.ask(1)))


@in_virtual_time
async def test_a_long_wait_leaves_no_timer_running():
    async with RecordingSystem() as system:
        ref = system.spawn(AsyncWorker)
        result_task = asyncio.create_task(ref.result())
        await asyncio.sleep(1)
        assert [timer for timer in asyncio.get_running_loop()._scheduled if not timer.cancelled()] == []
    await result_task
