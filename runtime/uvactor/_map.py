"""Concurrent calls whose results are returned in order: `Scope.map` and `fan_out`."""

import asyncio
import inspect
import time
import types
from collections.abc import Awaitable, Callable, Generator, Iterable
from typing import cast

from ._core.events import ActorRef
from ._core.execution.cell import Cell
from ._core.execution.dispatcher import TIME_SLICE, get_running_dispatcher
from ._core.messaging.task_graph import create_dependent_future
from ._core.system_state import logger


async def fan_out[M, R](refs: Iterable[ActorRef[M, R]], message: M) -> list[R]:
    """Ask all of `refs` concurrently, and return the replies in order. The first error cancels the rest."""
    return cast("list[R]", await ConcurrentMap(lambda ref: ref.ask(message)).run(refs, None))


class ConcurrentMap:
    """One run of `map`. Each call gets a task that starts eagerly, so most need no event loop iteration."""

    def __init__(self, function: Callable[..., object]) -> None:
        dispatcher = get_running_dispatcher()
        self._function = function
        self._calling_actor = None if dispatcher is None else dispatcher.get_awaiting_actor()
        self._results: list[object] = []
        self._errors: list[BaseException] = []
        self._running_tasks: set[asyncio.Task[object]] = set()
        self._progress_future: asyncio.Future[None] | None = None
        self._parent_task = asyncio.current_task()

    async def run(self, items: Iterable[object], limit: int | None) -> list[object]:
        """Return the result for each item, with at most `limit` calls in flight, or raise the first error."""
        errors = self._errors
        try:
            await self._start_calls(items, limit)
            while self._running_tasks and not errors:
                await self._wait_for_progress()
        except BaseException as error:
            errors.insert(0, error)
        for task in self._running_tasks:
            task.cancel()
        while self._running_tasks:
            try:
                await self._wait_for_progress()
            except asyncio.CancelledError as cancellation:
                errors.insert(0, cancellation)
        if others := [
            error for error in errors[1:] if isinstance(error, Exception) and error is not errors[0]
        ]:
            logger.error(
                "map or fan_out raised its first error, and suppressed these",
                exc_info=ExceptionGroup("calls failed", others),
            )
        if errors:
            raise errors[0]
        return self._results

    async def _start_calls(self, items: Iterable[object], limit: int | None) -> None:
        loop = asyncio.get_running_loop()
        slice_deadline = time.monotonic() + TIME_SLICE
        for index, item in enumerate(items):
            self._results.append(None)
            task: asyncio.Task[object] = loop.create_task(self._call(index, item), eager_start=True)
            if not task.done():
                self._running_tasks.add(task)
                task.add_done_callback(self._on_task_done)
                if self._parent_task is not None:
                    asyncio.future_add_to_awaited_by(task, self._parent_task)
            elif task.cancelled():
                self._on_task_done(task)
            if limit is not None and len(self._running_tasks) >= limit:
                await self._wait_for_progress()
                slice_deadline = time.monotonic() + TIME_SLICE
            elif time.monotonic() >= slice_deadline:
                await asyncio.sleep(0)
                slice_deadline = time.monotonic() + TIME_SLICE
            if self._errors:
                return

    async def _call(self, index: int, item: object) -> None:
        actor = self._calling_actor
        try:
            call = self._get_result(item)
            self._results[index] = await (call if actor is None else _run_as_actor(actor, call.__await__()))
        except asyncio.CancelledError, GeneratorExit:
            raise
        except BaseException as error:
            self._errors.append(error)

    async def _get_result(self, item: object) -> object:
        result = self._function(item)
        return await result if inspect.isawaitable(result) else result

    def _on_task_done(self, task: asyncio.Task[object]) -> None:
        self._running_tasks.discard(task)
        if task.cancelled() and not self._errors:
            self._errors.append(RuntimeError("a call of map or fan_out raised CancelledError"))
        if self._progress_future is not None and not self._progress_future.done():
            self._progress_future.set_result(None)

    def _wait_for_progress(self) -> Awaitable[None]:
        """Return a future that completes when a call does. It tells the deadlock detector about the calls."""
        self._progress_future = create_dependent_future(self._running_tasks.copy)
        return self._progress_future


@types.coroutine
def _run_as_actor(cell: Cell, steps: Generator[object, None, object]) -> Generator[object, None, object]:
    """Run each step of a coroutine with `cell` as the current actor, which makes it the sender of messages."""
    dispatcher = cell.dispatcher
    task = asyncio.current_task()
    error: BaseException | None = None
    while True:
        outer_cell, outer_task = dispatcher.current, dispatcher.map_task
        try:
            dispatcher.current, dispatcher.map_task = cell, task
            dispatcher.step_count += 1
            awaited = steps.send(None) if error is None else steps.throw(error)
        except StopIteration as stop:
            return stop.value
        finally:
            dispatcher.current, dispatcher.map_task = outer_cell, outer_task
            error = None
        try:
            yield awaited
        except BaseException as thrown:
            error = thrown
