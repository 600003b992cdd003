# Compiled by mypyc.
"""Function actors: one long call that takes its messages from the mailbox itself.

While the function waits in `receive`, it is paused in its `HandlerTask` and `IDLE` like any other actor, so a
message resumes it from the run queue or inline. A task that the function started can also receive; that one
waits on a future. A message leaves the mailbox only in the step that returns it, so a cancellation or a
timeout cannot lose it.
"""

import asyncio
import contextvars
from collections.abc import Awaitable, Callable
from typing import Final, final

from mypy_extensions import i64

from ..errors import ActorStopped, wrap_control_flow_exception
from ..events import MISSING
from ..messaging.waiter import validate_timeout
from ..supervision import lifecycle
from ..supervision.scope_node import ScopeNode
from ..supervision.states import BUSY, SERVING, set_phase, set_status
from .cell import Cell
from .function_cell_async import receive_message
from .handler_task import PAUSED
from .handler_task_async import PAUSE
from .spec import ActorSpec

_receive_message: Final = receive_message
_sleep: Final = asyncio.sleep
_PAUSE: Final = PAUSE


@final
class FunctionCell(Cell):
    """The cell of a function actor."""

    def __init__(self, scope: ScopeNode, spec: ActorSpec, capacity: i64) -> None:
        super().__init__(scope, spec, capacity)
        self.is_yielding = False  # a `receive` has yielded to the event loop at the end of a time slice
        self.receiving_task: asyncio.Task[object] | None = None  # the last other task to wait in `receive`
        self._receive_future: asyncio.Future[None] | None = None  # what that task is waiting on
        self._timeout_handle: asyncio.TimerHandle | None = None
        self._is_timed_out = False
        self._skipped_count: i64 = 0  # messages that the current `where` has rejected
        self._stop_signal: ActorStopped | None = None

    def start_instance(self) -> None:
        set_phase(self, SERVING)
        self.call(_call_actor_function, self, self.context_vars)

    def can_resume(self) -> bool:
        return False

    def get_receiving_context_vars(self) -> contextvars.Context | None:
        return None

    def is_receiving(self) -> bool:
        """Return True if some task would take a message now, whatever the function itself is waiting for."""
        return self._receive_future is not None or self.is_yielding

    # Resuming the function

    def schedule_if_idle(self) -> None:
        future = self._receive_future
        if future is None:
            super().schedule_if_idle()
        elif not future.done():
            self.set_active()
            future.set_result(None)

    def run_next_message(self) -> None:
        self.run_lifecycle_step()

    def run_lifecycle_step(self) -> None:
        handler_task = self.handler_task
        if handler_task is None or handler_task.state != PAUSED:
            lifecycle.advance_phase(self)
            return
        set_status(self, BUSY)
        if handler_task.resume_paused_call():
            self.finish_async_call(handler_task)

    def handle_message(self, message: object, origin: object) -> None:
        self.mailbox.append(message, origin)
        self.run_lifecycle_step()

    # The steps of `receive_message`. Each call from the interpreter is a large part of a message's cost, so
    # there are only two, and both return what to await next, or None once a message is current.

    def begin_receive(
        self, timeout: float | None, where: Callable[..., object] | None, is_iterating: bool
    ) -> object:
        """Finish the previous message, and look for the next unless the time slice has expired."""
        self.dispatcher.check_thread()
        validate_timeout(timeout)
        handler_task = self.handler_task
        if self._receive_future is not None or (handler_task is not None and handler_task.state == PAUSED):
            raise RuntimeError(f"another task is already receiving the messages of {self.get_name()}")
        self._finish_message(None)
        self._cancel_timeout()
        self._skipped_count = 0
        self.is_yielding = self.dispatcher.is_time_slice_expired()
        return _sleep(0) if self.is_yielding else self.continue_receive(timeout, where, is_iterating)

    def continue_receive(
        self, timeout: float | None, where: Callable[..., object] | None, is_iterating: bool
    ) -> object:
        """Look for a message that `where` accepts."""
        return None if self._take_message(where) else self._prepare_to_wait(timeout, is_iterating)

    def _take_message(self, where: Callable[..., object] | None) -> bool:
        """Make the first message that `where` accepts the current message. Return False if there is none."""
        # The second condition identifies a task that outlived an instance which is being restarted.
        if self.is_interrupted or (self.phase != SERVING and self.is_open):
            raise asyncio.CancelledError
        mailbox = self.mailbox
        while self._skipped_count < mailbox.count:
            message = mailbox.get_message(self._skipped_count)
            if where is not None and not where(message):
                self._skipped_count += 1
                continue
            origin = mailbox.get_origin(self._skipped_count)
            mailbox.remove(self._skipped_count)
            if self.begin_message(message, origin):
                self._cancel_timeout()
                return True
        return False

    def _prepare_to_wait(self, timeout: float | None, is_iterating: bool) -> object:
        """Return what to await for a message: `PAUSE`, or a future in another task. Raise on a stop or a timeout."""
        dispatcher = self.dispatcher
        if not self.is_open:
            if is_iterating:
                raise StopAsyncIteration
            self._stop_signal = ActorStopped(f"{self.get_name()} is stopping, and has no message left")
            raise self._stop_signal
        if timeout is not None:
            if self._is_timed_out:
                raise TimeoutError(f"{self.get_name()} received no message within timeout={timeout:g} s")
            if self._timeout_handle is None:
                self._timeout_handle = dispatcher.loop.call_later(float(timeout), self._expire_timeout)
        if self.handler_task is not None and self.handler_task.is_current():
            return _PAUSE
        self.receiving_task = asyncio.current_task()
        future = self._receive_future = dispatcher.loop.create_future()
        self.set_inactive()
        return future

    def end_wait(self, awaited: object) -> None:
        """Clean up after a wait for anything but `PAUSE`."""
        if not asyncio.isfuture(awaited):
            self.is_yielding = False
        elif self._receive_future is awaited:
            self._receive_future = None
            self.set_active()
            self.dispatcher.deadlock_detector.notify_change()

    def _finish_message(self, default_reply: object) -> None:
        """Clear the current message, replying with `default_reply` if the function has not replied."""
        ask = self.get_current_ask()
        if ask is not None and ask.deferred_reply is None:
            ask.set_result(default_reply)
        self.clear_message()

    def _expire_timeout(self) -> None:
        self._is_timed_out = True
        self.schedule_if_idle()

    def _cancel_timeout(self) -> None:
        if self._timeout_handle is not None:
            self._timeout_handle.cancel()
            self._timeout_handle = None
            self._is_timed_out = False

    # Termination

    def finish_call(self, result: object, error: BaseException | None) -> bool:
        self.schedule_if_idle()  # wakes a task that outlived the function and is still receiving
        self._receive_future = self.receiving_task = None
        self._cancel_timeout()
        if error is None:
            self._finish_message(result)
            if result is not None or self.stop_result is MISSING:
                self.stop_result = result
            lifecycle.mark_completed(self)
        elif self._is_stop_signal(error):
            ask = self.get_current_ask()
            if ask is not None and ask.deferred_reply is None:
                ask.set_exception(error)
            self.clear_message()
            lifecycle.mark_completed(self)
        else:
            if not lifecycle.is_runtime_cancellation(self, error):
                lifecycle.fail_actor(self, wrap_control_flow_exception(error))
            lifecycle.abandon_message(self)
            self.clear_message()
        self._stop_signal = None
        self.set_active()
        lifecycle.advance_phase(self)
        return False

    def _is_stop_signal(self, error: BaseException) -> bool:
        """Return True if `error` only reports that this actor or an ancestor is stopping."""
        while isinstance(error, BaseExceptionGroup) and len(error.exceptions) == 1:
            error = error.exceptions[0]
        return error is self._stop_signal or lifecycle.is_ancestor_stopped_error(self, error)


def _call_actor_function(cell: Cell) -> object:
    """Call the function of a function actor, and return its coroutine."""
    return cell.spec.factory(cell.system.create_context(cell), *cell.spec.args)


def require_function_cell(cell: Cell, method_name: str) -> FunctionCell:
    """Return `cell`, or raise `RuntimeError` if it is a class actor, which cannot call `Context.method_name`."""
    if not isinstance(cell, FunctionCell):
        raise RuntimeError(
            f"context.{method_name}() is for function actors; an Actor gets each message in its own "
            "receive(), and replies by returning"
        )
    return cell


def send_explicit_reply(cell: Cell, value: object) -> None:
    """Reply with `value` to the current message of a function actor, for `Context.reply`."""
    cell.dispatcher.check_thread()
    require_function_cell(cell, "reply").send_reply(value)


@final
class MessageIterator:
    """The iterator of `async for message in ctx`. It ends when its instance does."""

    def __init__(self, cell: FunctionCell) -> None:
        self._cell = cell
        self._context_vars = cell.context_vars  # identifies the instance: a restart replaces it

    def __aiter__(self) -> MessageIterator:
        return self

    def __anext__(self) -> Awaitable[object]:
        if self._context_vars is not self._cell.context_vars:
            raise StopAsyncIteration
        return _receive_message(self._cell, None, None, True)
