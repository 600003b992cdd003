"""`get_current_system` finds the system that contains the caller."""

import asyncio
import contextvars

import pytest

from uvactor import Actor, ActorSystem, get_current_system


class Caller(Actor):
    def receive(self, function):
        return function()


async def get_system():
    return get_current_system()


async def test_returns_the_innermost_system_in_its_block_tasks_and_threads():
    async with ActorSystem() as outer:
        async with ActorSystem() as inner:
            assert get_current_system() is inner
            assert await asyncio.create_task(get_system()) is inner
            assert await asyncio.to_thread(get_current_system) is inner
        assert get_current_system() is outer


async def test_returns_the_system_of_the_running_actor():
    async def enter_nested_system():
        async with ActorSystem() as nested:
            return get_current_system() is nested

    async with ActorSystem() as outer, ActorSystem():
        actor = outer.spawn(Caller)
        assert await actor.ask(get_current_system) is outer
        assert await actor.ask(enter_nested_system)


async def test_unrelated_task_gets_the_only_system_of_the_loop():
    async with ActorSystem() as system:
        assert await asyncio.create_task(get_system(), context=contextvars.Context()) is system
        async with ActorSystem():
            with pytest.raises(RuntimeError, match="2 running"):
                await asyncio.create_task(get_system(), context=contextvars.Context())


async def test_raises_outside_a_system():
    async with ActorSystem():
        pass
    with pytest.raises(RuntimeError, match="outside an ActorSystem"):
        get_current_system()
