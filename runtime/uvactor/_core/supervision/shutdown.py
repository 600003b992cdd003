# Compiled by mypyc.
"""The order in which the actors of a scope terminate.

`ScopeShutdown` is a state machine and not a coroutine, so that it can be compiled, and so that a shutdown whose
actors all stop inline creates no future. Its caller awaits what `advance` returns, until that is None.
"""

import asyncio
from collections.abc import Callable
from typing import TYPE_CHECKING, final

from ..messaging.task_graph import create_dependent_future
from . import lifecycle
from .states import TERMINATED
from .wait_monitor import MonitoredWait

if TYPE_CHECKING:
    from ..execution.cell import Cell
    from .scope_node import ScopeNode


@final
class ScopeShutdown:
    """Terminates all actors below `scope`.

    A graceful shutdown waits until the scope is idle, stops the actors (last spawned first, children first),
    and then kills the daemons. Any other kills all actors, and so does a graceful one once the scope is killed.
    """

    def __init__(self, scope: ScopeNode, is_graceful: bool, is_monitored: bool) -> None:
        self._scope = scope
        self._is_graceful = is_graceful
        self._is_monitored = is_monitored
        self._monitored_wait: MonitoredWait | None = None
        self._remaining_cells: list[Cell] | None = None  # in preorder; None until the scope has been idle
        self._stopping_cell: Cell | None = None

    def advance(self) -> asyncio.Future[None] | None:
        """Take all steps that need no wait. Return the future to await next, or None if no actor is left."""
        scope = self._scope
        future = self._stop_actors() if self._is_graceful else None
        if future is None:
            lifecycle.kill_scope(scope)
            if not scope.has_members():
                self.end_monitoring()
                return None
            future = _create_termination_future(scope, scope.get_members)
        if self._is_monitored and self._monitored_wait is None:
            self._monitored_wait = scope.wait_monitor.begin_wait(scope)
        return future

    def end_monitoring(self) -> None:
        """End the monitoring of the wait. Call this when abandoning an unfinished shutdown."""
        if self._monitored_wait is not None:
            self._scope.wait_monitor.end_wait(self._monitored_wait)
            self._monitored_wait = None

    def _stop_actors(self) -> asyncio.Future[None] | None:
        """Stop actors until a wait is needed, and return its future. Return None if only killing remains."""
        scope = self._scope
        if not scope.is_exiting:
            scope.begin_exit()
        if self._remaining_cells is None and not scope.has_members():
            return None
        while not scope.is_killed:
            cell, remaining_cells = self._stopping_cell, self._remaining_cells
            if cell is not None and cell.phase != TERMINATED:
                return _create_termination_future(cell.scope, self._get_stopping_cells)
            if remaining_cells is not None and len(remaining_cells) == 0:
                break
            if scope.active_count > 0:  # after a stop, they handle what its `on_stop` has sent
                return create_idle_future(scope)
            if remaining_cells is None:
                scope.close()
                self._remaining_cells = scope.get_descendants(include_daemons=False)
                continue
            cell = self._stopping_cell = remaining_cells.pop()
            if not cell.is_active:
                cell.counting_scope = scope  # counting it in each ancestor would be O(depth) per actor
            lifecycle.stop_inline(cell)
        return None

    def _get_stopping_cells(self) -> list[Cell]:
        return [] if self._stopping_cell is None else [self._stopping_cell]


def create_idle_future(scope: ScopeNode) -> asyncio.Future[None]:
    """Return a future that completes when all actors below `scope`, except daemons, are idle."""
    future = create_dependent_future(scope.get_active_descendants)
    scope.add_idle_future(future)
    scope.dispatcher.deadlock_detector.notify_change()
    return future


def _create_termination_future(
    scope: ScopeNode, get_dependencies: Callable[[], list[Cell]]
) -> asyncio.Future[None]:
    """Return a future that completes when a member of `scope` terminates."""
    future = create_dependent_future(get_dependencies)
    scope.add_termination_future(future)
    scope.dispatcher.deadlock_detector.notify_change()
    return future
