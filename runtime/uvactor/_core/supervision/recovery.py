"""Completes state transitions that an asynchronous exception has interrupted.

A signal handler can raise, typically `SystemExit` or `KeyboardInterrupt`, in any interpreted frame: between
two steps of a transition, or before the first line of an event loop callback. No `try` can cover that. It can
leave an actor that nothing will ever run again, and whose scope would wait for it indefinitely.

So a scope whose exit takes long checks the invariant of `states.py`, that someone is responsible for each
actor, and takes over where no one is. For an actor in a consistent state, each step here has no effect.
"""

from typing import TYPE_CHECKING

from . import lifecycle
from .states import BUSY, QUEUED, TERMINATED

if TYPE_CHECKING:
    from ..execution.cell import Cell
    from .scope_node import ScopeNode


def recover_stalled_actors(scope: ScopeNode) -> None:
    """Resume the stalled actors below `scope`. Call this directly from the event loop, outside any actor."""
    scope.dispatcher.reschedule_run()
    for cell in scope.get_descendants(include_daemons=True):
        if cell.phase == TERMINATED:
            lifecycle.finish_termination(cell)
            continue
        if scope.is_killed:
            lifecycle.kill_actor(cell)
        _recover_actor(cell)
        if cell.children is not None and cell.children.is_killed:
            _wake_shutdown(cell.children)
    if scope.is_killed:
        _wake_shutdown(scope)


def _recover_actor(cell: Cell) -> None:
    if cell.stop_children_task is not None and cell.stop_children_task.done():
        cell.stop_children_task = None
        cell.schedule()
    elif cell.status == QUEUED and not cell.dispatcher.is_enqueued(cell):
        cell.dispatcher.enqueue(cell)
    elif cell.status == BUSY and not cell.has_call_in_progress():
        # The outcome of its call is lost, so the instance cannot continue.
        cell.retire_task()
        lifecycle.kill_actor(cell)
        lifecycle.abandon_message(cell)
        cell.clear_message()
        cell.schedule()
    if cell.exit_reason is not None and cell.exit_reason.restart_group is None:
        lifecycle.apply_exit_reason(cell, cell.exit_reason)
        if cell.handler_task is not None:
            cell.handler_task.recover()


def _wake_shutdown(scope: ScopeNode) -> None:
    scope.complete_idle_futures()
    scope.complete_termination_futures()
