"""Which context variables an actor inherits, and which travel with a message."""

import asyncio
import contextvars

import pytest

from tests.runtime.support import RecordingSystem, Worker, block_actor, for_each_worker_class, start_task
from uvactor import Restart, lowlevel

request_id = contextvars.ContextVar("request_id", default=None)


def get_request_id(worker):
    return request_id.get()


async def call_as_request(value, function):
    async def run_request():
        request_id.set(value)
        return await function()

    return await asyncio.create_task(run_request())


async def test_an_actor_inherits_from_the_owner_of_its_scope_not_from_a_request():
    async def spawn_in_both_scopes():
        async with system.scope() as scope:
            long_lived = system.spawn(Worker, on_failure=Restart())
            return await long_lived.ask(get_request_id), await scope.spawn(Worker).ask(get_request_id)

    async with RecordingSystem() as system:
        assert await call_as_request("request", spawn_in_both_scopes) == (None, "request")


async def test_a_child_does_not_inherit_the_context_of_a_port_message():
    children = []
    async with RecordingSystem() as system:
        parent = system.spawn(Worker)
        context = await parent.ask(lambda worker: worker.context)
        template = contextvars.Context()
        template.run(request_id.set, "request")
        lowlevel.Port(parent, lambda _: children.append(context.spawn(Worker)), template).deliver(None)
        assert await children[0].ask(get_request_id) is None


@for_each_worker_class
@pytest.mark.parametrize("is_pool", [False, True])
async def test_a_propagated_value_is_visible_for_one_message(worker_class, is_pool):
    async with RecordingSystem() as system:
        system.propagate_context_var(request_id)
        ref = system.pool(worker_class, size=1) if is_pool else system.spawn(worker_class)
        assert await call_as_request("first", lambda: ref.ask(get_request_id)) == "first"
        assert await ref.ask(get_request_id) is None


async def test_a_propagated_value_crosses_tell_send_and_threads():
    def record_request_id(worker):
        values.append(request_id.get())

    async def send_in_every_way():
        ref.tell(record_request_id)
        blocked_send = await start_task(ref.send(record_request_id))
        blocker.release()
        await blocked_send
        await system.settle()
        await asyncio.to_thread(ref.tell_threadsafe, record_request_id)

    values = []
    async with RecordingSystem() as system:
        system.propagate_context_var(request_id)
        ref = system.spawn(Worker, mailbox=1)
        blocker = await block_actor(ref)
        await call_as_request("request", send_in_every_way)
    assert values == ["request"] * 3


async def test_a_propagated_value_reaches_a_function_actor_but_not_its_children():
    async def reply_with_values(ctx):
        async for _ in ctx:
            child = ctx.spawn(Worker)
            own_value = request_id.get()
            ask = asyncio.create_task(child.ask(get_request_id), context=contextvars.Context())
            ctx.reply((own_value, await ask))

    async with RecordingSystem() as system:
        system.propagate_context_var(request_id)
        ref = system.spawn(reply_with_values)
        assert await call_as_request("request", lambda: ref.ask(1)) == ("request", None)
        assert await ref.ask(1) == (None, None)
