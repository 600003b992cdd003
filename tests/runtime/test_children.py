"""Termination of a parent whose children have pending asks to it."""

import asyncio
import contextlib

import pytest

from tests.runtime.support import InjectedError, RecordingSystem, Worker, on_both_loops, run_loop_iterations
from uvactor import Actor, Deadlock, State

pytestmark = on_both_loops


async def ask_directly(ctx, parent, message):
    await parent.ask(message)


async def ask_from_task_group(ctx, parent, message):
    async with asyncio.TaskGroup() as tasks:
        tasks.create_task(parent.ask(message))
        tasks.create_task(parent.ask(message))


@pytest.mark.parametrize("child", [ask_directly, ask_from_task_group])
async def test_a_parent_may_return_with_its_childrens_asks_queued(child):
    async def return_first_message(ctx):
        for number in range(3):
            ctx.spawn(child, ctx.ref, number)
        first = await ctx.receive()
        await run_loop_iterations()
        return first

    async with RecordingSystem() as system:
        assert await system.spawn(return_first_message).result(timeout=5) == 0
    assert not system.crashes


async def test_a_stopping_parent_fails_the_deferred_asks_of_its_children():
    def defer_reply(worker):
        worker.context.defer_reply()

    async with RecordingSystem() as system:
        parent = system.spawn(Worker)
        child = await parent.ask(lambda worker: worker.context.spawn(ask_directly, parent, defer_reply))
        await run_loop_iterations()
        async with asyncio.timeout(5):
            await parent.stop()
        assert parent.state is child.state is State.COMPLETED


@pytest.mark.parametrize("daemon", [False, True])
@pytest.mark.parametrize("body_raises", [False, True])
async def test_asking_the_handler_that_is_exiting_the_scope_from_on_stop_is_a_deadlock(daemon, body_raises):
    deadlock_errors = []

    class Reporter(Actor):
        async def on_stop(self):
            try:
                await parent.ask("report")
            except Deadlock as deadlock:
                deadlock_errors.append(deadlock)

    async def run_nested_scope(worker):
        with contextlib.suppress(InjectedError):
            async with worker.context.scope() as scope:
                scope.spawn(Reporter, daemon=daemon)
                await run_loop_iterations()
                if body_raises:
                    raise InjectedError

    async with RecordingSystem() as system:
        parent = system.spawn(Worker)
        await parent.ask(run_nested_scope, timeout=5)
    assert len(deadlock_errors) == 1
