"""The parts of `HandlerTask` that must be interpreted: generators, coroutines and a `Future` subclass."""

import asyncio
import types
from collections.abc import Awaitable, Generator
from typing import TYPE_CHECKING, Final

if TYPE_CHECKING:
    from .handler_task import HandlerTask
    from .trampoline import Trampoline

FINISHED: Final[object] = sentinel("FINISHED")
PAUSE_REQUEST: Final[object] = sentinel("PAUSE_REQUEST")


@types.coroutine
def run_trampoline(trampoline: Trampoline) -> Generator[object, Generator[object, None, object]]:
    """Run each coroutine that is sent in, store its outcome on `trampoline`, and yield `FINISHED`.

    What the coroutine yields passes through. A coroutine that is stepped directly returns by raising
    `StopIteration`, which costs more than a whole message; `yield from` gets the result without an exception.
    """
    while True:
        try:
            trampoline.result = yield from (yield FINISHED)
        except GeneratorExit:
            raise
        except BaseException as error:
            trampoline.error = error


def _create_finished_generator() -> Generator[None]:
    generator = (None for _ in ())
    generator.close()
    return generator


SEND_TO_FINISHED_GENERATOR: Final[object] = _create_finished_generator().send
"""Raises `StopIteration` without the traceback that compiled code would build, at a cost of microseconds."""


async def await_foreign_coroutine(coroutine: Awaitable[object]) -> object:
    """Wrap a coroutine that is not native, such as one compiled by Cython, so that `yield from` accepts it."""
    return await coroutine


class _Pause:
    __await__ = (PAUSE_REQUEST,).__iter__  # a built-in method, so awaiting creates no Python frame


PAUSE: Final[Awaitable[None]] = _Pause()  # type: ignore[assignment]
"""Awaited by a function actor that has no message. The dispatcher resumes it."""


class ParkingFuture(asyncio.Future[None]):
    """The future that an actor's Task awaits for its whole life.

    `Task.cancel` delegates to the future that the Task awaits, and anyio reads that future's state to decide
    whether to cancel. This one passes both on to the `HandlerTask`, which knows what the handler awaits.
    """

    __slots__ = ("handler_task",)
    handler_task: HandlerTask

    def cancel(self, msg: object = None) -> bool:
        self.handler_task.on_task_cancel(msg)
        return True

    def done(self) -> bool:
        return self.handler_task.is_resume_pending()

    def cancelled(self) -> bool:
        return self.handler_task.is_cancellation_pending()
