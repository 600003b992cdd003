# Compiled by mypyc.
"""One caller's wait for an actor: for a reply, for mailbox capacity, or for its termination."""

import asyncio
import math
from collections.abc import Callable
from typing import TYPE_CHECKING, Final, final

from mypy_extensions import i64

from ..events import MISSING
from .propagation import MessageContext, capture_message_context
from .task_graph import is_awaited_by_handler

if TYPE_CHECKING:
    from ..execution.cell import Cell

REPLY: Final = 0
CAPACITY: Final = 1
TERMINATION: Final = 2
_DESCRIPTIONS: Final = ("a reply from", "mailbox capacity of", "the termination of")

_get_current_task: Final = asyncio.current_task
_add_awaited_by: Final[Callable[..., object]] = asyncio.future_add_to_awaited_by
_discard_awaited_by: Final[Callable[..., object]] = asyncio.future_discard_from_awaited_by


def validate_timeout(timeout: float | None) -> None:
    if timeout is not None and math.isnan(timeout):
        raise ValueError("timeout must be a number of seconds or None, not NaN")


@final
class Waiter:
    """A pending `ask`, `send`, `result`, `stop` or `kill`.

    The outcome is stored here, so a wait that completes inline needs no future. Otherwise it reaches the
    caller in one of three ways: `start_waiting` for a coroutine, `create_outcome_future`, or `callback`.
    The first two register the waiter in `target.waiters`, where the deadlock detector finds it.
    """

    def __init__(self, kind: i64, caller: Cell | None, target: Cell) -> None:
        self.kind = kind
        self.caller = caller
        self.target = target
        self.is_done = False
        self.is_started = False  # a handler has taken the message
        self.value: object = None
        self.error: BaseException | None = None
        self.is_handler_error = False  # `error` must be logged if the caller does not receive it
        self.reports_dead_letter: bool = kind == REPLY  # when the message is withdrawn
        self.serial: i64 = target.dispatcher.deadlock_detector.allocate_serial()  # the creation order
        self.is_registered = False
        self.future: asyncio.Future[object] | None = None
        self.callback: Callable[[object, BaseException | None, bool], object] | None = None
        self.deferred_reply: asyncio.Future[object] | None = None
        self._caller_task: asyncio.Task[object] | None = None  # set by `start_waiting`
        self._linked_task: asyncio.Task[object] | None = None
        self._timeout_handle: asyncio.TimerHandle | None = None
        variables = target.system.propagated_vars
        self.message_context: MessageContext | None = (
            None if variables is None else capture_message_context(variables, caller)
        )

    # The caller's side

    def start_waiting(self, timeout: float | None) -> asyncio.Future[object]:
        """Return a future to await before `get_result`. Call `cancel` if the await raises."""
        loop = self.target.dispatcher.loop
        future = self.future = loop.create_future()
        self._caller_task = _get_current_task(loop)
        if timeout is not None:
            self._timeout_handle = loop.call_later(float(timeout), self._expire_timeout, timeout)
        self.register()
        self.link_call_graph()
        if self.target.dispatcher.deadlock_detector.has_withheld_timers():
            self._release_withheld_timers()
        return future

    def _release_withheld_timers(self) -> None:
        """Fire the timers that an exiting scope has withheld, and that this wait may depend on."""
        cells, children = [self.target], self.target.children
        if self.kind == TERMINATION and self.target.is_open and children is not None:
            cells += children.get_descendants(include_daemons=True)
        for cell in cells:
            if cell.timers is not None:
                cell.timers.release_withheld_timers()

    def create_outcome_future(self) -> asyncio.Future[object]:
        """Return a future that receives the outcome itself. Cancelling it cancels the wait."""
        future = self.future = self.target.dispatcher.loop.create_future()
        if self.is_done:
            self._complete_future(future)
        else:
            self.register()
            future.add_done_callback(self._on_future_done, context=self.target.dispatcher.empty_context_vars)
        return future

    def get_result(self) -> object:
        """Return the value of a finished wait, or raise its exception."""
        if self.error is None:
            return self.value
        raise self._take_error()

    def cancel(self, report_dead_letter: bool = True) -> None:
        """Abandon the wait, even if it has just finished. A message that has not started is skipped."""
        self.callback = None
        if not report_dead_letter:
            self.reports_dead_letter = False
        if not self.is_done:
            self.target.recall_unstarted_calls()
            self._finish()
        if self.is_handler_error and self.error is not None:
            self._log_unreceived_error(self._take_error())

    @property
    def is_blocked(self) -> bool:
        """Whether the message is waiting for mailbox capacity."""
        blocked_senders = self.target.mailbox.blocked_senders
        return blocked_senders is not None and self in blocked_senders

    # The actor's side

    def is_pending(self) -> bool:
        """Return True if the caller still waits. Its future is cancelled one loop iteration before `cancel`."""
        return not self.is_done and (self.future is None or not self.future.cancelled())

    def try_start(self, message: object) -> bool:
        """Return True if `message` should be handled; otherwise account for it as withdrawn."""
        if self.is_pending():
            self.is_started = True
            return True
        self._report_withdrawn(message)
        return False

    def on_capacity_available(self, message: object) -> None:
        """Move `message` into the mailbox, which completes a `send`."""
        mailbox = self.target.mailbox
        if self.kind == REPLY:
            mailbox.append(message, self)
        elif self.is_pending():
            mailbox.append(message, self.caller if self.message_context is None else self.message_context)
            self.set_result(None)

    def set_result(self, value: object) -> None:
        if not self.is_done:
            self.value = value
            self._finish()

    def set_exception(self, error: BaseException) -> None:
        if not self.is_done:
            self.error = error
            self._finish()

    def set_handler_exception(self, error: BaseException) -> None:
        """Pass the handler's exception to the caller, or log it if the caller no longer waits."""
        if self.is_pending():
            self.is_handler_error = True
            self.set_exception(error)
        else:
            self._log_unreceived_error(error)

    def redirect(self, member: Cell) -> None:
        """Wait for a pool's `member` instead of the pool."""
        was_registered = self.is_registered
        self._unregister()
        self.target = member
        if was_registered:
            self.register()

    # The wait-for graph

    def register(self) -> None:
        if not self.is_registered:
            self.is_registered = True
            target = self.target
            if target.waiters is None:
                target.waiters = {}
            target.waiters[self] = None
            target.dispatcher.deadlock_detector.add_target(target)

    def _unregister(self) -> None:
        if self.is_registered:
            self.is_registered = False
            target = self.target
            waiters = target.waiters
            if waiters is not None:
                waiters.pop(self, None)
                if len(waiters) == 0:
                    target.waiters = None
                    target.dispatcher.deadlock_detector.remove_target(target)

    def is_awaited_by_handler(self) -> bool:
        """Return True if a handler waits for this, directly or through other tasks."""
        if (
            self.caller is not None
            and self.future is not None
            and self.caller.get_blocking_future() is self.future
        ):
            return True
        return self.is_pending() and is_awaited_by_handler(self._caller_task or self.future)

    def link_call_graph(self) -> None:
        """Show the target's Task as awaited by the caller's in `asyncio.capture_call_graph`."""
        handler_task = self.target.handler_task
        if handler_task is None or self._caller_task is None or self._linked_task is not None:
            return
        if self.kind == REPLY and not self.is_done and self.deferred_reply is None:
            self._linked_task = handler_task.task
            _add_awaited_by(self._linked_task, self._caller_task)

    def unlink_call_graph(self) -> None:
        if self._linked_task is not None:
            _discard_awaited_by(self._linked_task, self._caller_task)
            self._linked_task = None

    # Completion

    def _finish(self) -> None:
        self.is_done = True
        future = self.future
        if future is not None:
            if not future.done():
                self._complete_future(future)
            self.unlink_call_graph()
            if self._timeout_handle is not None:
                self._timeout_handle.cancel()
                self._timeout_handle = None
        self._unregister()
        if self.target.mailbox.blocked_senders is not None:
            message = self.target.mailbox.remove_blocked_sender(self)
            if message is not MISSING:
                self._report_withdrawn(message)
        callback = self.callback
        if callback is not None:
            self.callback = None
            error, self.error = self.error, None
            try:
                callback(self.value, error, self.is_started)
            except BaseException as callback_error:
                self.target.system.report_hook_error(callback, callback_error)

    def _complete_future(self, future: asyncio.Future[object]) -> None:
        if self._caller_task is None and self.error is not None:
            future.set_exception(self._take_error())
        else:
            future.set_result(self.value)

    def _on_future_done(self, future: object) -> None:
        self.cancel()

    def _expire_timeout(self, timeout: float) -> None:
        self.target.recall_unstarted_calls()
        description = f"{_DESCRIPTIONS[self.kind]} {self.target.get_name()}"
        self.set_exception(TimeoutError(f"timed out after {timeout:g} s waiting for {description}"))

    def _report_withdrawn(self, message: object) -> None:
        if self.reports_dead_letter:
            self.target.report_dead_letter(message, self, "the caller stopped waiting before it was handled")

    def _log_unreceived_error(self, error: BaseException) -> None:
        self.target.system.log_actor_error(self.target, "after its caller had stopped waiting", error)

    def _take_error(self) -> BaseException:
        # If it stayed here, the error would form a reference cycle with the frames in its traceback.
        error = self.error
        self.error = None
        assert error is not None
        return error
