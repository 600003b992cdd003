"""The wait-for graph, built on demand from the present state of actors and tasks.

A node is something that may be unable to make progress. It needs all of its dependencies to make progress
first, or any one of them if `is_any_of` is set. A node with no dependencies can make progress.

    node                    depends on
    ----------------------  -----------------------------------------------------------------------------
    actor in a call         its Task, or the `ask_threadsafe` that blocks its thread
    actor being stopped     the task that stops its children, or the sibling that a restart stops first
    pool                    any one of its members
    task or future          what it awaits; see `task_graph.py`
    ask, send               the target actor; nothing if the reply is deferred and the target is serving
    result, stop, kill      the subtree of the target actor
    subtree                 the actor, and the subtree of each child that is not a daemon

A node depends only on what blocks it now. A later stage of the same wait is examined by a later check.
"""

from collections.abc import Iterable
from typing import cast

from ..execution.cell import Cell
from ..execution.function_cell import FunctionCell
from ..execution.handler_task import SUSPENDED
from ..execution.pool_cell import PoolCell
from ..supervision.states import WAITING
from .task_graph import AnyFuture, get_future_dependencies
from .waiter import TERMINATION, Waiter

# How a subject is examined. Any task of a function actor may call `receive` or `reply`, so the actor is
# blocked only if all of them are: ANY_TASK turns the all-of nodes below it into any-of nodes.
DEFAULT = 0
ANY_TASK = 1
SUBTREE = 2

type _Key = tuple[object, int]


class Node:
    """A cell, waiter or future in the wait-for graph."""

    __slots__ = ("blocker_count", "dependencies", "dependents", "is_any_of", "subject")

    def __init__(self, subject: object) -> None:
        self.subject = subject
        self.dependencies: list[Node] = []
        self.dependents: list[Node] = []
        self.is_any_of = False
        self.blocker_count = 0  # dependencies that must still make progress; the node is blocked if positive


def get_root(cell: Cell, max_serial: int) -> _Key | None:
    """Return the node from which to search for the waiters of `cell`, or None if that is unnecessary."""
    if cell.is_active or cell.children is not None:
        waiters = list(cell.waiters or ())
        if any(waiter.serial <= max_serial for waiter in waiters):
            if any(waiter.kind == TERMINATION for waiter in waiters):
                return cell, SUBTREE
            return cell, DEFAULT
    return None


def index_waiters(targets: Iterable[Cell]) -> dict[object, Waiter]:
    """Return the waiters of `targets` by their futures."""
    waiters = (waiter for cell in targets for waiter in list(cell.waiters or ()))
    return {waiter.future: waiter for waiter in waiters if waiter.future is not None}


class WaitGraph:
    """The part of the wait-for graph that is reachable from `roots`."""

    def __init__(self, roots: Iterable[_Key], waiters_by_future: dict[object, Waiter]) -> None:
        self.has_foreign_tasks = False  # tasks whose waits can change without the runtime noticing
        self._waiters_by_future = waiters_by_future
        nodes: dict[_Key, Node] = {key: Node(key[0]) for key in roots}
        unexpanded = list(nodes.items())
        while unexpanded:
            (subject, mode), node = unexpanded.pop()
            keys, node.is_any_of = self._get_dependencies(subject, mode)
            node.blocker_count = min(len(keys), 1) if node.is_any_of else len(keys)
            for key in keys:
                if (dependency := nodes.get(key)) is None:
                    dependency = nodes[key] = Node(key[0])
                    unexpanded.append((key, dependency))
                node.dependencies.append(dependency)
                dependency.dependents.append(node)
        self.nodes = list(nodes.values())

    def clear(self) -> None:
        """Remove the edges, whose reference cycles would keep actors alive until a garbage collection."""
        for node in self.nodes:
            node.dependencies.clear()
            node.dependents.clear()

    def _get_dependencies(self, subject: object, mode: int) -> tuple[list[_Key], bool]:
        if isinstance(subject, Waiter):
            return _get_waiter_dependencies(subject), False
        if isinstance(subject, Cell):
            if mode == SUBTREE:
                children = subject.children.get_members() if subject.children is not None else []
                subtrees: list[_Key] = [(child, SUBTREE) for child in children if not child.spec.is_daemon]
                return [(subject, DEFAULT), *subtrees], False
            return self._get_actor_dependencies(subject)
        if (waiter := self._waiters_by_future.get(subject)) is not None:
            return [(waiter, DEFAULT)], False
        dependencies, is_any_of = get_future_dependencies(cast("AnyFuture", subject))
        if any(hasattr(dependency, "get_coro") for dependency in dependencies):
            self.has_foreign_tasks = True
        if mode == ANY_TASK and not any(isinstance(dependency, Cell) for dependency in dependencies):
            pending = [future for future in dependencies if not cast("AnyFuture", future).done()]
            if is_any_of and len(pending) < len(dependencies):
                return [], False
            return [(future, ANY_TASK) for future in pending], True
        return [(dependency, DEFAULT) for dependency in dependencies], is_any_of

    def _get_actor_dependencies(self, cell: Cell) -> tuple[list[_Key], bool]:
        handler_task, reason = cell.handler_task, cell.exit_reason
        if cell.stop_children_task is not None:
            return [(cell.stop_children_task, DEFAULT)], False
        if (blocking_future := cell.get_blocking_future()) is not None:
            return [(blocking_future, DEFAULT)], False
        if handler_task is not None and handler_task.state == SUSPENDED:
            if not isinstance(cell, FunctionCell) or reason is not None:
                return [(handler_task.task, DEFAULT)], False
            if cell.is_receiving():
                return [], False
            keys: list[_Key] = [(handler_task.task, ANY_TASK)]
            if cell.receiving_task is not None and not cell.receiving_task.done():
                self.has_foreign_tasks = True
                keys.append((cell.receiving_task, ANY_TASK))
            return keys, True
        if cell.status != WAITING:
            return [], False
        if reason is not None and reason.restart_group is not None:
            sibling = reason.restart_group.get_blocking_sibling(cell)
            return [] if sibling is None else [(sibling, DEFAULT)], False
        if isinstance(cell, PoolCell):
            # With no open member, the queued messages wait until the last member has terminated.
            open_members = [member for member in cell.members if member.is_open]
            return [(member, DEFAULT) for member in open_members or cell.members], bool(open_members)
        return [], False


def _get_waiter_dependencies(waiter: Waiter) -> list[_Key]:
    target = waiter.target
    if not waiter.is_pending():
        return []
    if waiter.kind == TERMINATION:
        return [(target, SUBTREE)]
    if waiter.deferred_reply is not None and target.exit_reason is None:
        return []  # any callback may send the reply
    return [(target, DEFAULT)]
