# Compiled by mypyc.
"""The run queue of one event loop, and the time slice that keeps actors from starving the loop.

The dispatcher runs one message of each queued actor in rotation. After about a millisecond it returns to the
event loop, which polls for I/O and then calls it again. Messages handled inline count against the same slice.
"""

import asyncio
import contextvars
import threading
import time
from collections.abc import Callable
from typing import TYPE_CHECKING, Final, final

from mypy_extensions import i64

from ..messaging.deadlock_detector import DeadlockDetector
from .trampoline import TrampolinePool
from .watchdog import Watchdog

if TYPE_CHECKING:
    from ..supervision.scope_node import ScopeNode
    from .cell import Cell
    from .handler_task import HandlerTask

TIME_SLICE: Final = 0.001
# Reading the clock costs a third of a message. So the number of messages between two readings doubles, up to
# _MAX_CHECK_INTERVAL, for as long as the readings are less than _FAST_INTERVAL seconds apart.
_MAX_CHECK_INTERVAL: Final = 16
_FAST_INTERVAL: Final = 0.0001
_MAX_INLINE_DEPTH: Final = 16  # bounds the stack: a deeper ask goes through the run queue

_get_monotonic_time: Final = time.monotonic
_get_thread_id: Final = threading.get_ident


@final
class Dispatcher:
    """Schedules the actors of all systems on one event loop."""

    def __init__(self, loop: asyncio.AbstractEventLoop) -> None:
        self.loop = loop
        self.thread_id = _get_thread_id()
        self.system_count = 0
        self.current: Cell | None = None  # the actor whose code is executing
        self.map_task: object = None  # the task of `map` or `fan_out` that is executing as `current`
        self.step_count: i64 = 0  # how often an actor's code was entered; the watchdog samples it
        self.inline_depth: i64 = 0
        # For the runtime's own callbacks, which must not keep the context variables of a request alive.
        self.empty_context_vars = contextvars.Context()
        # uvloop's clock stands still while the loop is blocked; the virtual clock is a BaseEventLoop's.
        self._is_uvloop = not isinstance(loop, asyncio.BaseEventLoop)
        self.get_time: Callable[[], float] = _get_monotonic_time if self._is_uvloop else loop.time
        self._yielded_tasks: list[HandlerTask] = []  # in `sleep(0)`, with no callback scheduled yet
        self._is_in_batch = False  # the running callback ends with `_end_batch`
        self._queue_head: Cell | None = None  # a linked list through `Cell.next_in_queue`
        self._queue_tail: Cell | None = None
        self._run_handle: asyncio.Handle | None = None  # set while a run is scheduled or in progress
        self._slice_deadline = 0.0  # 0 until the first clock reading of the slice
        self._last_check_time = 0.0
        self._check_interval: i64 = 1
        self._messages_until_check: i64 = 0
        self.deadlock_detector = DeadlockDetector(loop)
        self.trampolines = TrampolinePool()
        self.watchdog = Watchdog(self)

    def check_thread(self) -> None:
        """Raise `RuntimeError` unless the caller is on the event loop's thread."""
        if _get_thread_id() != self.thread_id:
            raise RuntimeError(
                "actors can only be used from their event loop's thread; "
                "from any other thread, use ref.tell_threadsafe(message) or ref.ask_threadsafe(message)"
            )

    def get_awaiting_actor(self) -> Cell | None:
        """Return the actor whose handler an `await` in the calling code would suspend.

        That is `current`, except in an eager task, which starts inside a handler but is independent of it.
        """
        cell = self.current
        if cell is None:
            return None
        task = asyncio.current_task(self.loop)
        handler_task = cell.handler_task
        is_handler = task is self.map_task or (handler_task is not None and task is handler_task.task)
        return cell if is_handler else None

    def get_timer_tick(self) -> float:
        """Return a clock reading with the resolution of the loop's timers, which is 1 ms on uvloop."""
        now = self.get_time()
        return now // 0.001 if self._is_uvloop else now

    # Handlers that yield to the event loop

    def resume_in_next_iteration(self, handler_task: HandlerTask) -> None:
        """Resume `handler_task` in the next loop iteration, after every callback that is already scheduled.

        The handlers that yield during one callback of the dispatcher share one callback, scheduled at its end.
        """
        self._yielded_tasks.append(handler_task)
        if not self._is_in_batch:
            self._end_batch()

    def _end_batch(self) -> None:
        self._is_in_batch = False
        handler_tasks = self._yielded_tasks
        if len(handler_tasks) > 0:
            self.loop.call_soon(self._resume_yielded_tasks, handler_tasks, context=self.empty_context_vars)
            self._yielded_tasks = []

    def _resume_yielded_tasks(self, handler_tasks: list[HandlerTask]) -> None:
        self._is_in_batch = True
        try:
            for handler_task in handler_tasks:
                handler_task.wake(None)
        finally:
            self._end_batch()

    # The run queue

    def enqueue(self, cell: Cell) -> None:
        """Append `cell` to the run queue."""
        tail = self._queue_tail
        self._queue_tail = cell
        if tail is None:
            self._queue_head = cell
            self._schedule_run()
        else:
            tail.next_in_queue = cell

    def is_enqueued(self, cell: Cell) -> bool:
        return cell.next_in_queue is not None or cell is self._queue_tail

    def can_run_inline(self) -> bool:
        return self.inline_depth < _MAX_INLINE_DEPTH

    def run_inline_if_next(self, cell: Cell) -> None:
        """Run one step of `cell` now if it is first in the run queue, which preserves the order of actors."""
        if cell is self._queue_head and not self.is_time_slice_expired():
            self.run_inline(cell)

    def run_members_inline(self, scope: ScopeNode) -> None:
        """Run the actors of `scope` now, for as long as one of them is first in the run queue."""
        while self.can_run_inline():
            cell = self._queue_head
            if cell is None or cell.scope is not scope or self.is_time_slice_expired():
                return
            self.run_inline(cell)

    def run_inline(self, cell: Cell) -> None:
        """Take `cell` out of the run queue and run one step of it now, if it is queued."""
        if not self.can_run_inline() or not self.is_enqueued(cell):
            return
        previous = self._queue_head
        if previous is not cell:  # move it to the front
            while previous is not None and previous.next_in_queue is not cell:
                previous = previous.next_in_queue
            assert previous is not None
            previous.next_in_queue = cell.next_in_queue
            if cell is self._queue_tail:
                self._queue_tail = previous
            cell.next_in_queue = self._queue_head
            self._queue_head = cell
        self.inline_depth += 1
        try:
            self._run_queue_head(cell)
        finally:
            self.inline_depth -= 1

    def reschedule_run(self) -> None:
        """Replace the scheduled run with a new one, in case an exception has discarded its callback."""
        if self._run_handle is not None:
            self._run_handle.cancel()
            self._run_handle = None
        self._end_batch()
        self._schedule_run()

    def _schedule_run(self) -> None:
        if self._run_handle is None:
            self._run_handle = self.loop.call_soon(self._run_time_slice, context=self.empty_context_vars)

    def _run_time_slice(self) -> None:
        self._end_time_slice()
        self._is_in_batch = True
        self.inline_depth += 1
        try:
            while self._queue_head is not None and not self.is_time_slice_expired():
                self._run_queue_head(self._queue_head)
        finally:
            self.inline_depth -= 1
            self._run_handle = None
            self._end_time_slice()
            self._end_batch()
            if self._queue_head is not None:
                self._schedule_run()

    def _run_queue_head(self, cell: Cell) -> None:
        self._queue_head = cell.next_in_queue
        if self._queue_head is None:
            self._queue_tail = None
        else:
            cell.next_in_queue = None
        try:
            cell.run_next_message()
        except BaseException as error:
            cell.system.abort(error)

    # The time slice

    def start_io_time_slice(self) -> None:
        """Start a new time slice for a message from an I/O callback, since the loop has just polled."""
        if self.inline_depth == 0:
            self._slice_deadline = 0.0
            self._messages_until_check = 2  # lets the handler make one ask without reading the clock

    def exempt_next_message(self) -> None:
        """Exempt one message from the time slice, for a handler that has just yielded to the loop."""
        if self._messages_until_check < 2:
            self._messages_until_check = 2

    def is_time_slice_expired(self) -> bool:
        """Count one message, and return True if the caller must yield to the event loop before handling it."""
        self._messages_until_check -= 1
        return self._messages_until_check <= 0 and self._check_clock()

    def _check_clock(self) -> bool:
        now = _get_monotonic_time()
        if self._slice_deadline == 0.0:
            self._slice_deadline = now + TIME_SLICE
            self._check_interval = 1
            self._schedule_run()  # which ends the slice in the next loop iteration
        elif now >= self._slice_deadline:
            return True
        elif now - self._last_check_time > _FAST_INTERVAL:
            self._check_interval = 1
        elif self._check_interval < _MAX_CHECK_INTERVAL:
            self._check_interval *= 2
        self._last_check_time = now
        self._messages_until_check = self._check_interval
        return False

    def _end_time_slice(self) -> None:
        self._slice_deadline = 0.0
        self._messages_until_check = 0


# Systems on one loop share a dispatcher, so that senders, deadlock detection and fairness span all of them.
_dispatchers: Final[dict[asyncio.AbstractEventLoop, Dispatcher]] = {}


def acquire_dispatcher() -> Dispatcher:
    """Return the running loop's dispatcher, creating it for the first system."""
    loop = asyncio.get_running_loop()
    dispatcher = _dispatchers.get(loop)
    if dispatcher is None:
        dispatcher = Dispatcher(loop)
        dispatcher.watchdog.start()
        _dispatchers[loop] = dispatcher
    dispatcher.system_count += 1
    return dispatcher


def release_dispatcher(dispatcher: Dispatcher) -> None:
    """Undo `acquire_dispatcher`. The last system shuts the dispatcher down."""
    dispatcher.system_count -= 1
    if dispatcher.system_count == 0:
        del _dispatchers[dispatcher.loop]
        dispatcher.deadlock_detector.cancel_check()
        dispatcher.watchdog.stop()


def get_running_dispatcher() -> Dispatcher | None:
    """Return the running loop's dispatcher, or None if no system is running on it."""
    return _dispatchers.get(asyncio.get_running_loop())
