"""The coroutines that wait for the actors of a scope: to be idle, and to terminate with their parent."""

import asyncio
import contextvars
from typing import TYPE_CHECKING

from ..messaging.deferred_replies import reject_replies_to_children
from .shutdown import ScopeShutdown, create_idle_future
from .states import COMPLETED

if TYPE_CHECKING:
    from ..execution.cell import Cell
    from .scope_node import ScopeNode


async def wait_until_idle(scope: ScopeNode) -> None:
    """Wait until all actors below `scope`, except daemons, are idle at the same time."""
    scope.system.threadsafe_queue.flush()
    wait = scope.wait_monitor.begin_wait(scope)
    try:
        while scope.active_count > 0:
            future = create_idle_future(scope)
            try:
                await future
            finally:
                scope.remove_idle_future(future)
    finally:
        scope.wait_monitor.end_wait(wait)


def start_stopping_children(parent: Cell, children: ScopeNode) -> asyncio.Task[None]:
    """Start a task that terminates the `children` of `parent`, and then schedules `parent`."""
    loop = parent.dispatcher.loop
    task = asyncio.Task(
        _stop_children(parent, children), loop=loop, context=contextvars.Context()
    )  # never eager

    def resume_parent(task: asyncio.Task[None]) -> None:
        if parent.stop_children_task is task:
            parent.stop_children_task = None
            parent.schedule()

    task.add_done_callback(resume_parent)
    return task


async def _stop_children(parent: Cell, children: ScopeNode) -> None:
    is_graceful = parent.exit_reason is COMPLETED
    if is_graceful:
        reject_replies_to_children(parent, children)
    # In a killed tree every level waits at once, and monitoring each would be quadratic in the depth.
    shutdown = ScopeShutdown(children, is_graceful, is_monitored=is_graceful)
    try:
        while (future := shutdown.advance()) is not None:
            await future
    finally:
        shutdown.end_monitoring()
