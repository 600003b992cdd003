# Compiled by mypyc.
"""Runs an actor's coroutines with a real `asyncio.Task` as the current task.

`asyncio.timeout`, `TaskGroup`, anyio and most clients need `asyncio.current_task()` to return a Task that
they can cancel. But creating a Task per message, or waking one, costs several times more than a message. So
each actor gets one Task that serves only as an identity. It takes its first step on creation, awaits a
`ParkingFuture`, and stays parked until it is retired. This class does the Task's real work:

- To run a step, it makes the Task current, resumes the coroutine, and restores the previous current task.
  A handler thus starts inside the call that delivers its message, and most finish there.
- If the coroutine yields a future, it adds its own done callback, which runs the next step.
- `Task.cancel()` calls `cancel()` on the parking future, which forwards it to `on_task_cancel`. That follows
  asyncio's rules: cancel the awaited future if possible, or else throw `CancelledError` into the coroutine
  at its next step, unless `Task.uncancel()` has withdrawn the request by then.

    state      the coroutine                          resumed by
    ---------  -------------------------------------  -----------------------------------
    NO_CALL    there is none                          `start_call`
    RUNNING    is executing
    SUSPENDED  awaits a future, or `sleep(0)`         an event loop callback
    PAUSED     awaits `ctx.receive` with no message   the cell, through `resume_paused_call`

A cancellation belongs to one call. A Task that has a cancellation request outstanding between calls is
retired, and the next call gets a new Task.
"""

import asyncio
import contextvars
import inspect
from collections.abc import Callable, Coroutine
from types import CoroutineType, FunctionType
from typing import TYPE_CHECKING, Any, Final, final

from mypy_extensions import i64

from .handler_task_async import (
    FINISHED,
    PAUSE_REQUEST,
    SEND_TO_FINISHED_GENERATOR,
    ParkingFuture,
    await_foreign_coroutine,
)
from .trampoline import Trampoline

if TYPE_CHECKING:
    from .cell import Cell

NO_CALL: Final = 0
RUNNING: Final = 1
SUSPENDED: Final = 2
PAUSED: Final = 3

# Module constants, because compiled code would otherwise look these attributes up on every use.
_swap_current_task: Final[Callable[[object, object], object]] = vars(asyncio.tasks)["_swap_current_task"]
_add_awaited_by: Final[Callable[..., object]] = asyncio.future_add_to_awaited_by
_discard_awaited_by: Final[Callable[..., object]] = asyncio.future_discard_from_awaited_by
_run_in_context: Final[Callable[..., object]] = contextvars.Context.run
_complete_future: Final[Callable[..., object]] = asyncio.Future.set_result
_NATIVE_COROUTINE: Final[type] = CoroutineType
_INT: Final[type] = int
_FUNCTION: Final[type] = FunctionType
_COROUTINE_FLAG: Final[i64] = inspect.CO_COROUTINE
_create_task: Final[Callable[..., Any]] = asyncio.Task
_get_current_task: Final = asyncio.current_task
_FINISHED: Final = FINISHED
_PAUSE_REQUEST: Final = PAUSE_REQUEST

_IDLE_TRAMPOLINE: Final = Trampoline()  # never runs; it gives the Task of an idle actor a frame to show

_MAX_CACHED_TYPES: Final = 1000  # bounds the cache when classes are created at run time
_is_coroutine_type: Final[dict[type, bool]] = {}


def is_coroutine(value: object) -> bool:
    """Return True if the type of `value` is a coroutine type. Unlike `isinstance`, run no code of `value`."""
    value_type = type(value)
    if value_type is _NATIVE_COROUTINE:
        return True
    if value_type is _INT:
        return False
    result = _is_coroutine_type.get(value_type)
    if result is None:
        if len(_is_coroutine_type) >= _MAX_CACHED_TYPES:
            _is_coroutine_type.clear()
        result = _is_coroutine_type[value_type] = issubclass(value_type, Coroutine)
    return result


def is_async_function(function: Any) -> bool:
    """Return True if `function` is a plain `async def` function."""
    function_type = type(function)
    if function_type is not _FUNCTION:
        return False
    flags: i64 = function.__code__.co_flags
    return flags & _COROUTINE_FLAG != 0


@final
class HandlerTask:
    """Runs the coroutines of one actor, one at a time. To its `asyncio.Task`, this object is the coroutine."""

    def __init__(self, cell: Cell) -> None:
        self.cell = cell
        self.dispatcher = cell.dispatcher
        self.state: i64 = NO_CALL
        self.context_vars = cell.context_vars  # of the current call
        self.awaited_future: asyncio.Future[object] | None = None
        self.result: object = None  # these two hold the outcome of a call until the cell takes it
        self.error: BaseException | None = None
        self.is_retired = False
        self._must_cancel = False  # a cancellation is due at the next step
        self._cancel_message: object = None
        self._was_cancelled = False  # the Task was cancelled during this call
        self._is_interrupted = False  # ... by the runtime
        self._wake_callback: Any = None
        self._parking_future: ParkingFuture | None = None
        self._trampoline = _IDLE_TRAMPOLINE
        self.task: asyncio.Task[object] | None = None

    def create_task(self) -> None:
        """Create the Task. It starts eagerly, so it is parked when this returns."""
        self.task = _create_task(
            self,
            loop=self.dispatcher.loop,
            name=self.cell.get_name(),
            context=self.cell.get_task_context_vars(),
            eager_start=True,
        )

    def retire(self) -> None:
        """Let the Task finish. No call may be in progress."""
        parking_future = self._parking_future
        self.close()
        if parking_future is not None:
            _complete_future(parking_future, None)

    def is_current(self) -> bool:
        return _get_current_task(self.dispatcher.loop) is self.task

    # Running a call

    def start_call(self, coroutine: Any, context_vars: contextvars.Context) -> bool:
        """Run `coroutine` up to its first suspension. Return True if it finished instead."""
        if type(coroutine) is not _NATIVE_COROUTINE:
            coroutine = await_foreign_coroutine(coroutine)
        self.context_vars = context_vars
        trampoline = self._trampoline = self.dispatcher.trampolines.acquire_trampoline()
        return self._run_step(trampoline.send, coroutine)

    def resume_paused_call(self) -> bool:
        """Resume a function actor that waits for a message. Return True if the function finished."""
        return self._resume(None)

    def _resume(self, error: BaseException | None) -> bool:
        if self._must_cancel:
            self._must_cancel = False
            if not isinstance(error, asyncio.CancelledError) and self._has_cancel_request():
                message = self._cancel_message
                error = asyncio.CancelledError() if message is None else asyncio.CancelledError(message)
        trampoline = self._trampoline
        return self._run_step(trampoline.send if error is None else trampoline.generator.throw, error)

    def _run_step(self, resume: object, argument: object) -> bool:
        dispatcher = self.dispatcher
        outer_cell = dispatcher.current
        outer_task: object = None
        trampoline = self._trampoline
        self.state = RUNNING
        dispatcher.step_count += 1
        try:
            dispatcher.current = self.cell
            outer_task = _swap_current_task(dispatcher.loop, self.task)
            yielded = _run_in_context(self.context_vars, resume, argument)
        finally:
            dispatcher.current = outer_cell
            _swap_current_task(dispatcher.loop, outer_task)
        if yielded is not _FINISHED:
            return self._suspend(yielded)
        self.result = trampoline.result
        self.error = trampoline.error
        self._trampoline = _IDLE_TRAMPOLINE
        dispatcher.trampolines.release_trampoline(trampoline)
        self.state = NO_CALL
        self.context_vars = self.cell.context_vars  # a `Port` message's own context must not stay alive
        if self._was_cancelled:
            self._reset_cancellation()
        return True

    def _suspend(self, yielded: Any) -> bool:
        """Arrange the next step for a coroutine that has yielded. Return True if it finished after all."""
        if self.cell.is_interrupted:
            self._request_interrupt()
        if self._must_cancel and not self._has_cancel_request():
            self._must_cancel = False
        if yielded is _PAUSE_REQUEST:
            self.state = PAUSED
            self.cell.on_call_paused(self._must_cancel)
            return False
        dispatcher = self.dispatcher
        if yielded is None:
            dispatcher.resume_in_next_iteration(self)
        elif getattr(yielded, "_asyncio_future_blocking", False) is not True:
            return self._resume(RuntimeError(f"a handler awaited {yielded!r}, which is no asyncio future"))
        else:
            yielded._asyncio_future_blocking = False
            if yielded is self.task or yielded.get_loop() is not dispatcher.loop:
                return self._resume(
                    RuntimeError(f"a handler awaited its own Task, or a future of another loop: {yielded!r}")
                )
            self.awaited_future = yielded
            if self._wake_callback is None:
                self._wake_callback = self.wake
            yielded.add_done_callback(self._wake_callback, context=dispatcher.empty_context_vars)
            _add_awaited_by(yielded, self.task)
            if self._must_cancel and yielded.cancel(self._cancel_message):
                self._must_cancel = False
        self.state = SUSPENDED
        self.cell.on_call_suspended()
        return False

    def wake(self, future: asyncio.Future[object] | None) -> None:
        """Run the next step of a suspended call: `future` is done, or is None after `sleep(0)`."""
        if self.state != SUSPENDED or future is not self.awaited_future:
            return  # `recover` has already resumed the call
        try:
            error: BaseException | None = None
            if future is not None:
                self.awaited_future = None
                _discard_awaited_by(future, self.task)
                error = _get_exception(future)
            self.dispatcher.exempt_next_message()
            if self._resume(error):
                self.cell.finish_resumed_call(self)
        except BaseException as runtime_error:
            self.cell.system.abort(runtime_error)

    def recover(self) -> None:
        """Resume a cancelled call whose wake-up callback may have been lost to an asynchronous exception."""
        if self.state == SUSPENDED and self._was_cancelled and self.is_resume_pending():
            self.wake(self.awaited_future)

    # Cancellation

    def interrupt(self) -> None:
        """Cancel the call, once. A call that is executing is cancelled when it next suspends."""
        if self.state >= SUSPENDED:
            self._request_interrupt()

    def _request_interrupt(self) -> None:
        if not self._is_interrupted and self.task is not None:
            self.task.cancel()
            self._is_interrupted = True

    def on_task_cancel(self, message: object) -> None:
        """Apply a `Task.cancel(message)` to the current call."""
        if self.state == NO_CALL:
            self.retire()
            return
        self._was_cancelled = True
        if self.awaited_future is None or not self.awaited_future.cancel(message):
            self._must_cancel = True
            self._cancel_message = message
            if self.state == PAUSED:
                self.cell.schedule_if_idle()

    def is_resume_pending(self) -> bool:
        """Return True if the next step is already determined, by a finished future or a cancellation."""
        future = self.awaited_future
        return self._must_cancel if future is None else future.done()

    def is_cancellation_pending(self) -> bool:
        future = self.awaited_future
        return (self._must_cancel and self._has_cancel_request()) or (
            future is not None and future.cancelled()
        )

    def _has_cancel_request(self) -> bool:
        return self.task is not None and self.task.cancelling() > 0

    def _reset_cancellation(self) -> None:
        if self._is_interrupted and self.task is not None:
            self.task.uncancel()
        self._was_cancelled = self._is_interrupted = self._must_cancel = False
        self._cancel_message = None
        if self._has_cancel_request():
            self.retire()

    # The coroutine protocol, through which the Task parks and later finishes

    @property
    def send(self) -> object:
        return SEND_TO_FINISHED_GENERATOR if self.is_retired else self._park_task

    def _park_task(self, value: object) -> object:
        parking_future = self._parking_future = ParkingFuture(loop=self.dispatcher.loop)
        parking_future.handler_task = self
        parking_future._asyncio_future_blocking = True
        return parking_future

    def throw(self, error: BaseException) -> object:
        self.close()
        raise error

    def close(self) -> None:
        self.is_retired = True
        self._trampoline = _IDLE_TRAMPOLINE
        self.task = self._parking_future = self._wake_callback = None

    def __await__(self) -> object:
        raise TypeError("the coroutine of an actor's Task cannot be awaited; use `await ref.result()`")

    # `Task.get_stack`, `asyncio.capture_call_graph`, debuggers and anyio read these from a Task's coroutine.

    def get_coroutine(self) -> object:
        """Return the coroutine of the suspended call, or None."""
        return self._trampoline.generator.gi_yieldfrom

    @property
    def cr_await(self) -> object:
        return getattr(self.get_coroutine(), "cr_await", None)

    @property
    def cr_code(self) -> object:
        return getattr(self.get_coroutine(), "cr_code", self._trampoline.generator.gi_code)

    @property
    def cr_frame(self) -> object:
        return getattr(self.get_coroutine(), "cr_frame", self._trampoline.generator.gi_frame)

    @property
    def cr_running(self) -> object:
        return self._trampoline.generator.gi_running

    @property
    def cr_suspended(self) -> object:
        return self._trampoline.generator.gi_suspended


def _get_exception(future: asyncio.Future[object]) -> BaseException | None:
    try:
        future.result()
    except BaseException as error:
        return error
    return None
