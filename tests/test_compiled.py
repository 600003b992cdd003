"""The compiled build behaves like the interpreted one."""

import inspect

import pytest

from uvactor import Actor, ActorSystem, Ref
from uvactor_servers import Request


def test_async_methods_are_coroutine_functions():
    methods = Ref.send, Ref.ask, Ref.result, Ref.stop, Ref.kill, Request.body, Request.json
    assert all(map(inspect.iscoroutinefunction, methods))


async def test_a_missing_await_emits_a_runtime_warning():
    async with ActorSystem() as system:
        with pytest.warns(RuntimeWarning, match="'send' was never awaited"):
            system.spawn(Actor).send("lost")
