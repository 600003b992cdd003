# Compiled by mypyc.
"""Takes a `Snapshot` of a system's actors.

It only reads, and tolerates concurrent changes, so another thread can take a snapshot of a blocked loop.
"""

import sys
from types import FrameType
from typing import TYPE_CHECKING, Final, Literal, cast, final

from ._core.events import MISSING
from ._core.execution.cell import NOT_SUSPENDED, Cell
from ._core.execution.handler_task import SUSPENDED
from ._core.execution.isolated_cell import IsolatedCell
from ._core.execution.pool_cell import PoolCell
from ._core.execution.stacks import StackFrame, get_coroutine_stack, get_thread_stack
from ._core.messaging.task_graph import AnyFuture, get_future_dependencies
from ._core.messaging.threadsafe_ask import ask_threadsafe
from ._core.messaging.wait_graph import index_waiters
from ._core.messaging.waiter import Waiter
from ._core.supervision.scope_node import ScopeNode
from ._snapshot import ActorInfo, Snapshot, WaitInfo

if TYPE_CHECKING:
    from ._isolation.process_worker import ProcessWorker

_WAIT_KINDS: Final[tuple[Literal["reply", "capacity", "termination"], ...]] = (
    "reply",
    "capacity",
    "termination",
)


def take_snapshot(root: ScopeNode) -> Snapshot:
    """Describe the actors below `root`."""
    describer = _ActorDescriber(root)
    # Breadth-first, so that each actor's children are a slice of the list and come after it.
    cells = root.get_members()
    child_counts: list[int] = []
    for cell in cells:
        children = [] if cell.children is None else cell.children.get_members()
        child_counts.append(len(children))
        cells.extend(children)
    # In reverse, so that children are described before their parent, and in the order of the parents.
    infos: list[ActorInfo] = []
    start = 0
    for index in range(len(cells) - 1, -1, -1):
        end = start + child_counts[index]
        infos.append(
            describer.describe_actor(cells[index], tuple(infos[start:end][::-1]) if end > start else ())
        )
        start = end
    return Snapshot(tuple(infos[start:][::-1]), root.system.dead_letter_count, root.system.restart_count)


def _describe_waiter(waiter: Waiter) -> WaitInfo:
    return WaitInfo(_WAIT_KINDS[waiter.kind], waiter.target.get_name())


def _get_member_waits(cell: Cell) -> tuple[WaitInfo, ...]:
    """Return the members that the queued messages of `cell` wait for, if it is a pool."""
    if not isinstance(cell, PoolCell) or cell.mailbox.count == 0:
        return ()
    return tuple(WaitInfo("member", member.get_name()) for member in list(cell.members) if member.is_active)


def _get_child_pid(cell: Cell) -> int | None:
    if isinstance(cell, IsolatedCell) and cell.spec.is_process:
        return cast("ProcessWorker", cell.worker).get_pid()
    return None


def _skip_threadsafe_ask(innermost_frame: FrameType | None) -> FrameType | None:
    """Return the frame that called `ask_threadsafe`, or `innermost_frame` if the thread is not in that call."""
    frame = innermost_frame
    while frame is not None and frame.f_code is not ask_threadsafe.__code__:
        frame = frame.f_back
    return innermost_frame if frame is None else frame.f_back


@final
class _ActorDescriber:
    """Builds the `ActorInfo` of each actor of one snapshot."""

    def __init__(self, root: ScopeNode) -> None:
        dispatcher = self._dispatcher = root.dispatcher
        self._now = dispatcher.get_time()
        self._running_cell = cell = dispatcher.current
        self._thread_frames = sys._current_frames()
        self._waiters_by_future = index_waiters(list(dispatcher.deadlock_detector.targets))
        # A handler whose ask runs inline is on the stack below its target, and has no registered waiter.
        self._inline_targets: dict[Cell, Cell] = {}
        while cell is not None and (ask := cell.get_current_ask()) is not None and ask.future is None:
            if ask.caller is None or ask.caller in self._inline_targets or ask.callback is not None:
                break
            self._inline_targets[ask.caller] = cell
            cell = ask.caller

    def describe_actor(self, cell: Cell, children: tuple[ActorInfo, ...]) -> ActorInfo:
        history = cell.spec.restart_history
        is_active, is_running = cell.is_active, cell is self._running_cell
        message, suspended_at = cell.message, cell.suspended_at
        seconds = None
        if is_active and suspended_at != NOT_SUSPENDED:
            seconds = max(0.0, self._now - suspended_at)
        elif is_running or cell in self._inline_targets:
            seconds = self._dispatcher.watchdog.get_blocked_seconds()
        return ActorInfo(
            cell.get_name(),
            cell.get_state(),
            is_active,
            cell.mailbox.count + cell.mailbox.reserved_count,
            cell.handled_count,
            0 if history is None else history.count,
            children,
            is_running,
            seconds,
            None if message is MISSING else type(message).__qualname__,
            _get_member_waits(cell) or (self._get_waits(cell) if is_active else ()),
            self._get_stack(cell) if is_active else (),
            _get_child_pid(cell),
        )

    def _get_stack(self, cell: Cell) -> tuple[StackFrame, ...]:
        thread_id = self._dispatcher.thread_id if cell is self._running_cell else cell.get_thread_id()
        if thread_id is not None:
            return get_thread_stack(_skip_threadsafe_ask(self._thread_frames.get(thread_id)))
        handler_task = cell.handler_task
        if handler_task is None or handler_task.state != SUSPENDED:
            return ()
        return get_coroutine_stack(handler_task.get_coroutine())

    def _get_waits(self, cell: Cell) -> tuple[WaitInfo, ...]:
        if (target := self._inline_targets.get(cell)) is not None:
            return (WaitInfo("reply", target.get_name()),)
        handler_task = cell.handler_task
        if handler_task is not None and (waiter := self._waiters_by_future.get(handler_task.awaited_future)):
            return (_describe_waiter(waiter),)
        task: object = cell.stop_children_task or cell.get_blocking_future()
        if task is None and handler_task is not None:
            task = handler_task.task
        waits: dict[WaitInfo, None] = {}
        queue: list[object] = [] if task is None else [task]
        visited = set(queue)
        for subject in queue:
            if isinstance(subject, Cell):
                waits[WaitInfo("scope", subject.get_name())] = None
            elif (waiter := self._waiters_by_future.get(subject)) is not None:
                waits[_describe_waiter(waiter)] = None
            else:
                for dependency in get_future_dependencies(cast("AnyFuture", subject))[0]:
                    if dependency not in visited:
                        visited.add(dependency)
                        queue.append(dependency)
        return tuple(waits)
