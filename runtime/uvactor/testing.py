"""Utilities for testing actors: a probe that records messages, and a virtual clock."""

import asyncio
from collections.abc import Callable, Coroutine
from typing import Any

from . import Actor, Ref, Scope
from ._virtual_time import VirtualTimeLoop

__all__ = ["Probe", "run_virtual"]


class _Recorder[M](Actor[M, object]):
    def __init__(self, queue: asyncio.Queue[M], reply: Callable[[M], object] | None) -> None:
        self.queue = queue
        self.reply = reply

    def receive(self, message: M) -> object:
        self.queue.put_nowait(message)
        return None if self.reply is None else self.reply(message)


class Probe[M = Any]:
    """A test double for an actor: pass `ref` to the code under test, then assert on the messages.

    It answers asks with `reply(message)`, or None. An unmet expectation raises `AssertionError`.
    """

    def __init__(
        self, scope: Scope, *, name: str | None = None, reply: Callable[[M], object] | None = None
    ) -> None:
        self._queue: asyncio.Queue[M] = asyncio.Queue()
        self.ref: Ref[M] = scope.spawn(_Recorder[M], self._queue, reply, name=name)

    async def receive(self, timeout: float = 3.0) -> M:
        """Return the next message, or raise `AssertionError` after `timeout` seconds."""
        try:
            async with asyncio.timeout(timeout):
                return await self._queue.get()
        except TimeoutError:
            raise AssertionError(f"{self.ref.name} got no message in {timeout:g} s") from None

    async def expect(self, *messages: M, timeout: float = 3.0) -> None:
        """Assert that `messages` are the next to arrive, in order, each within `timeout`."""
        for expected in messages:
            if (actual := await self.receive(timeout)) != expected:
                raise AssertionError(f"{self.ref.name} expected {expected!r}, but got {actual!r}")

    async def expect_nothing(self, seconds: float = 0.05) -> None:
        """Assert that no message is queued, and that none arrives within `seconds`."""
        await asyncio.sleep(seconds)
        if not self._queue.empty():
            raise AssertionError(f"{self.ref.name} expected nothing, but got {self._queue.get_nowait()!r}")


def run_virtual[T](main: Coroutine[object, Any, T]) -> T:
    """Run `main` on an event loop whose clock advances to the next timer whenever no callback is ready.

    The clock starts at 0. It is paused while a thread actor runs, but not during socket or process I/O.
    """
    with asyncio.Runner(loop_factory=VirtualTimeLoop) as runner:
        return runner.run(main)
