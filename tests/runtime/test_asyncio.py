"""Compatibility of async handlers with asyncio, and fair scheduling on the event loop."""

import asyncio
import contextvars
import time

import aiohttp
import anyio
import httpx
import pytest

from tests.runtime.support import (
    AsyncWorker,
    BlockingMessage,
    InjectedError,
    RecordingSystem,
    Worker,
    for_each_worker_class,
    on_both_loops,
    run_loop_iterations,
    start_task,
)
from uvactor import ActorSystem, Deadlock, Restart, State, lowlevel

pytestmark = on_both_loops

context_var = contextvars.ContextVar("variable")


async def get_current_task(worker):
    return [asyncio.current_task()]


async def ask_queued_and_inline(handler):
    async with RecordingSystem() as system:
        ref = system.spawn(AsyncWorker)
        return [await ref.ask(handler), await ref.ask(handler)]


async def test_each_actor_has_one_real_task_from_its_first_statement():
    async def compare_task_across_sleep(worker):
        first = asyncio.current_task()
        await asyncio.sleep(0.001)
        assert asyncio.current_task() is first
        return [first]

    test_task = asyncio.current_task()
    async with RecordingSystem() as system:
        a, b = system.spawn(AsyncWorker, name="a"), system.spawn(AsyncWorker)
        [task] = await a.ask(get_current_task)
        assert type(task) is asyncio.Task
        assert await a.ask(compare_task_across_sleep) == [task]
        assert await a.ask(lambda _: b.ask(get_current_task)) not in ([task], [test_task])
        assert asyncio.current_task() is test_task
        assert "name='a'" in repr(task)
        assert task.get_stack()


@pytest.mark.parametrize("timeout_seconds", [0, 0.005])
async def test_asyncio_timeout_cancels_a_handlers_await(timeout_seconds):
    async def exceed_timeout(worker):
        with pytest.raises(TimeoutError):
            async with asyncio.timeout(timeout_seconds):
                await asyncio.sleep(100)
        return asyncio.current_task().cancelling()

    assert await ask_queued_and_inline(exceed_timeout) == [0, 0]


async def test_a_failed_task_group_leaves_no_pending_cancellation_for_the_next_message():
    async def raise_error():
        raise InjectedError

    async def run_failing_task_group(worker):
        assert asyncio.current_task().cancelling() == 0
        with pytest.RaisesGroup(InjectedError):
            async with asyncio.TaskGroup() as group:
                group.create_task(raise_error())
                group.create_task(asyncio.sleep(100))
        return "done"

    assert await ask_queued_and_inline(run_failing_task_group) == ["done", "done"]


async def test_anyio_cancel_scopes_task_groups_and_threads_work_in_a_handler():
    async def use_anyio(worker):
        with anyio.move_on_after(0.005) as timeout:
            await anyio.sleep(100)
        with anyio.CancelScope() as cancelled_scope:
            cancelled_scope.cancel()
            await anyio.sleep(100)
        async with anyio.create_task_group() as group:
            group.start_soon(anyio.sleep, 100)
            group.cancel_scope.cancel()
        return timeout.cancelled_caught, cancelled_scope.cancelled_caught, await anyio.to_thread.run_sync(int)

    assert await ask_queued_and_inline(use_anyio) == [(True, True, 0)] * 2


async def test_an_anyio_task_group_can_span_from_on_start_to_on_stop():
    class TaskGroupOwner(AsyncWorker):
        async def on_start(self):
            self.group = await anyio.create_task_group().__aenter__()
            self.group.start_soon(anyio.sleep, 100)

        async def on_stop(self):
            self.group.cancel_scope.cancel()
            await self.group.__aexit__(None, None, None)

    async with RecordingSystem() as system:
        ref, blocker = system.spawn(TaskGroupOwner), BlockingMessage()
        ref.tell(blocker)
        await blocker.entered.wait()
        await ref.kill()
    assert ref.state is State.CANCELLED


async def test_httpx_and_aiohttp_work_in_a_handler():
    async def send_response(reader, writer):
        await reader.readuntil(b"\r\n\r\n")
        writer.write(b"HTTP/1.1 200 OK\r\nContent-Length: 2\r\nConnection: close\r\n\r\nhi")
        writer.close()

    async def fetch_twice(worker):
        async with httpx.AsyncClient(trust_env=False) as client:
            first = (await client.get(url)).text
        async with aiohttp.ClientSession() as session, session.get(url) as response:
            return first, await response.text()

    async with await asyncio.start_server(send_response, "127.0.0.1", 0) as server, ActorSystem() as system:
        url = f"http://127.0.0.1:{server.sockets[0].getsockname()[1]}"
        assert await system.spawn(AsyncWorker).ask(fetch_twice) == ("hi", "hi")


async def test_two_actors_can_await_the_same_future():
    async with RecordingSystem() as system:
        shared = asyncio.get_running_loop().create_future()
        asks = [asyncio.ensure_future(system.spawn(AsyncWorker).ask(lambda _: shared)) for _ in range(2)]
        await run_loop_iterations()
        shared.set_result("both")
        assert await asyncio.gather(*asks) == ["both", "both"]


async def test_kill_cancels_the_awaited_future_before_the_task_takes_over_an_inline_handler():
    async with RecordingSystem() as system:
        ref, awaited = system.spawn(AsyncWorker), asyncio.get_running_loop().create_future()
        await ref.ask("create the handler task")
        await run_loop_iterations()
        assert lowlevel.Port(ref, lambda _: AsyncWorker().receive(lambda _: awaited)).deliver(None)
        await ref.kill()
    assert awaited.cancelled()


@pytest.mark.parametrize("iteration_count", [0, 10])
async def test_an_external_cancellation_between_messages_affects_no_handler(iteration_count):
    async with RecordingSystem() as system:
        ref = system.spawn(AsyncWorker)
        [task] = await ref.ask(get_current_task)
        task.cancel()
        await run_loop_iterations(iteration_count)
        assert await ref.ask(lambda _: asyncio.sleep(0.001, "completed")) == "completed"


async def test_an_external_cancellation_during_a_message_fails_only_that_message():
    async with RecordingSystem() as system:
        ref = system.spawn(AsyncWorker)
        [task] = await ref.ask(get_current_task)
        cancelled_ask = await start_task(ref.ask(BlockingMessage()))
        next_ask = await start_task(ref.ask(lambda _: asyncio.sleep(0.001, "completed")))
        task.cancel()
        with pytest.raises(RuntimeError, match="CancelledError"):
            await cancelled_ask
        assert await next_ask == "completed"


@for_each_worker_class
async def test_each_actor_has_its_own_copy_of_the_spawners_context_vars(worker_class):
    async with RecordingSystem() as system:
        context_var.set("spawner")
        a, b = system.spawn(worker_class, on_failure=Restart()), system.spawn(worker_class)
        context_var.set("caller")
        await a.ask(lambda _: context_var.set("a"))
        assert [await ref.ask(lambda _: context_var.get()) for ref in (a, b)] == ["a", "spawner"]
        assert context_var.get() == "caller"
        a.tell(InjectedError())
        assert await a.ask(lambda _: context_var.get()) == "spawner"


async def spin_on_tell(system, done):
    def tell_self(worker):
        if not done.is_set():
            worker.context.ref.tell(tell_self)

    system.spawn(Worker).tell(tell_self)
    await system.settle()


async def spin_on_ask(system, done):
    ref = system.spawn(Worker)
    while not done.is_set():
        await ref.ask(bool)


async def spin_on_send(system, done):
    ref = system.spawn(Worker, mailbox=10**12)
    while not done.is_set():
        await ref.send(bool)


async def spin_on_ask_in_handler(system, done):
    await system.spawn(Worker).ask(lambda _: spin_on_ask(system, done))


async def spin_on_receive(system, done):
    async def tell_and_receive(ctx):
        while not done.is_set():
            ctx.ref.tell(1)
            await ctx.receive()

    await system.spawn(tell_and_receive).result()


@pytest.mark.parametrize(
    "spin", [spin_on_tell, spin_on_ask, spin_on_send, spin_on_ask_in_handler, spin_on_receive]
)
async def test_timers_fire_during_a_busy_message_loop(spin):
    done = asyncio.Event()
    async with RecordingSystem() as system:
        asyncio.get_running_loop().call_later(0.02, done.set)
        await spin(system, done)
    assert done.is_set()


async def test_the_event_loop_runs_after_each_slow_handler():
    events = []
    async with RecordingSystem() as system:
        ref = system.spawn(Worker)
        await system.settle()
        for _ in range(10):
            ref.tell(lambda _: (time.sleep(0.002), events.append("handler")))
        while events.count("handler") < 10:
            await asyncio.sleep(0)
            events.append("loop")
    assert "handler handler" not in " ".join(events)


async def test_a_long_mailbox_does_not_starve_another_actor():
    received = []
    async with RecordingSystem() as system:
        flooded, other = system.spawn(Worker, received), system.spawn(Worker, received)
        for n in range(1000):
            flooded.tell(n)
        other.tell("other")
    assert received.index("other") < 3


async def test_sleep_0_starts_a_task_that_the_handler_created():
    async def create_and_poll_task(worker):
        task = asyncio.create_task(do_nothing())
        await asyncio.sleep(0)
        return task.done()

    async def do_nothing():
        pass

    async with RecordingSystem() as system:
        ref = system.spawn(Worker)
        assert [await ref.ask(create_and_poll_task) for _ in range(3)] == [True] * 3


async def test_an_eager_task_is_not_part_of_the_handler_that_created_it():
    def create_eager_task(loop, coroutine, **options):
        return asyncio.Task(coroutine, loop=loop, context=options.get("context"), eager_start=True)

    async def ask_first_actor(worker):
        return await first.ask("hello")

    async def ask_in_background_task(worker):
        return [asyncio.create_task(second.ask(ask_first_actor))]

    async def ask_through_map(worker):
        await worker.context.map(second.ask, [ask_first_actor])

    loop = asyncio.get_running_loop()
    async with RecordingSystem() as system:
        first, second = system.spawn(Worker), system.spawn(Worker)
        await system.settle()
        loop.set_task_factory(create_eager_task)
        try:
            (task,) = await first.ask(ask_in_background_task)
            assert await task == "hello"
            for handler in (ask_through_map, lambda worker: second.ask(ask_first_actor)):
                with pytest.raises(Deadlock):
                    await first.ask(handler, timeout=5)
        finally:
            loop.set_task_factory(None)


async def test_sleep_zero_resumes_each_handler_after_the_callbacks_that_it_scheduled():
    async def count_callbacks(ctx):
        callbacks, counts = [], []
        for _ in range(3):
            asyncio.get_running_loop().call_soon(callbacks.append, None)
            await asyncio.sleep(0)
            counts.append(len(callbacks))
        return counts

    async with ActorSystem() as system:
        refs = [system.spawn(count_callbacks) for _ in range(10)]
        assert [await ref.result() for ref in refs] == [[1, 2, 3]] * 10
