"""Introspection of asyncio: what a suspended task is waiting for, and who is waiting for it.

asyncio has no public API for the first question, so this module reads private attributes, and is the only
one in the runtime that does. Whatever it does not recognize counts as able to complete, so an unknown kind of
wait can hide a deadlock but never causes a false one.
"""

import asyncio
import inspect
from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING

from ..execution.handler_task import SUSPENDED, HandlerTask
from ..execution.stacks import iterate_coroutine_frames

if TYPE_CHECKING:
    from ..execution.cell import Cell

type AnyFuture = asyncio.Future[object]


class DependentFuture(asyncio.Future[None]):
    """A future of the runtime that completes only after all of `get_dependencies()` have made progress."""

    __slots__ = ("get_dependencies",)
    get_dependencies: Callable[[], Iterable[Cell | AnyFuture]]


def create_dependent_future(get_dependencies: Callable[[], Iterable[Cell | AnyFuture]]) -> DependentFuture:
    future = DependentFuture()
    future.get_dependencies = get_dependencies
    return future


def get_future_dependencies(future: AnyFuture) -> tuple[list[object], bool]:
    """Return the futures and cells that `future` waits for, and whether any one of them is enough."""
    if future.done():
        return [], False
    if isinstance(future, asyncio.Task):
        return _get_task_dependencies(future)
    if isinstance(future, DependentFuture):
        return list(future.get_dependencies()), False
    if (children := getattr(future, "_children", None)) is not None:  # asyncio.gather
        return list(children), False
    for callback, _ in getattr(future, "_callbacks", None) or ():
        if inspect.isfunction(callback) and callback.__qualname__ == "shield.<locals>._outer_done_callback":
            return [inspect.getclosurevars(callback).nonlocals["inner"]], False
    return [], False


def _get_task_dependencies(task: asyncio.Task[object]) -> tuple[list[object], bool]:
    coroutine: object = task.get_coro()
    awaited: AnyFuture | None = getattr(task, "_fut_waiter", None)
    if isinstance(coroutine, HandlerTask):
        awaited = coroutine.awaited_future
    if awaited is None or awaited.done():
        return [], False
    # These functions await a plain future that a callback completes; their local variables tell what for.
    frames = list(iterate_coroutine_frames(coroutine))
    function_name = frames[-1].f_code.co_qualname if frames else ""
    if function_name in ("TaskGroup._aexit", "TaskGroup.__aexit__"):  # asyncio's and anyio's
        return list(getattr(frames[-1].f_locals.get("self"), "_tasks", ())), False
    if function_name == "_wait" and frames[-1].f_globals is vars(asyncio.tasks):
        arguments = frames[-1].f_locals
        if arguments["timeout"] is None:  # `asyncio.wait` with a timeout polls; it does not fail
            return list(arguments["fs"]), arguments["return_when"] == asyncio.FIRST_COMPLETED
    if len(frames) > 1 and frames[-2].f_code.co_qualname == "_AsCompletedIterator._wait_for_one":
        return list(frames[-2].f_locals["self"]._todo), True
    return [awaited], False


def is_awaited_by_handler(future: AnyFuture | None) -> bool:
    """Return True if `future` is the Task of an actor in a call, or if such a Task transitively awaits it."""
    visited = {future}
    stack = [future]
    while stack:
        future = stack.pop()
        coroutine: object = future.get_coro() if isinstance(future, asyncio.Task) else None
        if isinstance(coroutine, HandlerTask):
            if coroutine.state == SUSPENDED or coroutine.is_current():
                return True
        elif parents := getattr(future, "_asyncio_awaited_by", None):
            stack += parents - visited
            visited.update(parents)
    return False
