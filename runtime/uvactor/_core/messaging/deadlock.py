"""Finds the cycles of the wait-for graph, and fails one wait in each.

The search is linear in the size of the graph:

1. Mark the nodes that can make progress, starting from those with no dependencies. Each node that remains
   blocked has a blocked dependency, so following them always leads into a cycle.
2. Start where blocked nodes depend only on each other (a sink component). A cycle through a pool is no
   deadlock if another member is only blocked by a different cycle, so that one must be broken first.
3. Walk until a node repeats. Fail the newest wait of that cycle, mark what it unblocks, and continue.

`deadlock_detector.py` decides when to search.
"""

from ..errors import Deadlock
from ..execution.cell import Cell
from .wait_graph import Node, WaitGraph, get_root, index_waiters
from .waiter import Waiter

_MAX_NAMES_IN_ERROR = 20


def resolve_deadlocks(targets: list[Cell], max_serial: int) -> tuple[int, bool]:
    """Fail a wait in each cycle that is reachable from a waiter whose serial is at most `max_serial`.

    `targets` are all actors that have waiters. Return the size of the graph that was examined, and whether it
    can change without the runtime noticing.
    """
    roots = [root for cell in targets if (root := get_root(cell, max_serial)) is not None]
    if not roots:
        return len(targets), False
    graph = WaitGraph(roots, index_waiters(targets))
    _mark_unblocked([node for node in graph.nodes if node.blocker_count == 0])
    victims: list[tuple[Waiter, BaseException]] = []
    for start in _sort_sinks_first([node for node in graph.nodes if node.blocker_count > 0]):
        _break_cycles_from(start, victims)
    graph.clear()
    for waiter, error in victims:
        waiter.set_exception(error)
    return len(targets) + len(graph.nodes), graph.has_foreign_tasks or bool(victims)


def _mark_unblocked(unblocked: list[Node]) -> None:
    """Propagate progress from the nodes in `unblocked` to their dependents."""
    while unblocked:
        for dependent in unblocked.pop().dependents:
            dependent.blocker_count -= 1
            if dependent.blocker_count == 0:
                unblocked.append(dependent)


def _sort_sinks_first(blocked: list[Node]) -> list[Node]:
    """Return `blocked` in reverse postorder of the reversed graph, as in Kosaraju's algorithm."""
    unvisited = set(blocked)
    postorder: list[Node] = []
    for start in blocked:
        if start not in unvisited:
            continue
        unvisited.remove(start)
        stack = [(start, iter(start.dependents))]
        while stack:
            node = next((node for node in stack[-1][1] if node in unvisited), None)
            if node is None:
                postorder.append(stack.pop()[0])
            else:
                unvisited.remove(node)
                stack.append((node, iter(node.dependents)))
    return postorder[::-1]


def _break_cycles_from(start: Node, victims: list[tuple[Waiter, BaseException]]) -> None:
    """Add to `victims` until `start` is no longer blocked."""
    path, indexes = [start], {start: 0}
    while path:
        node = path[-1]
        if node.blocker_count <= 0:
            del indexes[path.pop()]
            continue
        while node.dependencies[-1].blocker_count <= 0:
            node.dependencies.pop()
        dependency = node.dependencies[-1]
        if dependency not in indexes:
            indexes[dependency] = len(path)
            path.append(dependency)
            continue
        cycle = path[indexes[dependency] :]
        victim = max(cycle, key=_get_victim_priority)
        if isinstance(victim.subject, Waiter):  # a cycle of tasks alone is not the runtime's to break
            victims.append((victim.subject, _create_error(victim.subject, cycle, cycle.index(victim))))
        victim.blocker_count = 0
        _mark_unblocked([victim])
        while victim in indexes:  # the rest of the path was reached through the victim
            del indexes[path.pop()]


def _get_victim_priority(node: Node) -> tuple[bool, int]:
    """Prefer a deferred ask, whose terminating target is going to fail it anyway, and then the newest wait."""
    if not isinstance(waiter := node.subject, Waiter):
        return False, -1
    return waiter.deferred_reply is not None, waiter.serial


def _create_error(waiter: Waiter, cycle: list[Node], victim_index: int) -> BaseException:
    reason = waiter.target.exit_reason
    if waiter.deferred_reply is not None and reason is not None:
        return reason.create_error(waiter.target.get_name())
    subjects = [node.subject for node in cycle[victim_index:] + cycle[:victim_index]]
    cells = list(dict.fromkeys(subject for subject in subjects if isinstance(subject, Cell)))
    names = [cell.get_name() for cell in [cells[-1], *cells[:_MAX_NAMES_IN_ERROR]]]
    if len(cells) > _MAX_NAMES_IN_ERROR:
        names.append(f"({len(cells) - _MAX_NAMES_IN_ERROR} more)")
    return Deadlock(
        f"{' -> '.join(names)}: each actor is waiting for the next; "
        "let one of them use tell() or context.defer_reply()"
    )
