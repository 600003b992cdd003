"""`Ref.ask_threadsafe`: an ask that starts on the event loop while its caller's thread blocks."""

import asyncio
import math
import threading
import time
from typing import TYPE_CHECKING, cast

from .waiter import REPLY, Waiter, validate_timeout

if TYPE_CHECKING:
    from ..execution.isolated_cell import IsolatedCell
    from .ref import Ref

# A closed loop drops its pending callbacks without notice, so a blocked caller has to poll for that.
_LOOP_CHECK_INTERVAL = 0.5


class _ThreadState(threading.local):
    actor: IsolatedCell | None = None  # the thread actor that owns this thread


thread_state = _ThreadState()


class _ThreadsafeAsk:
    """The state of one ask. Its methods run on the event loop; the caller reads it once `is_done` is set."""

    def __init__(self, ref: Ref, caller: IsolatedCell | None) -> None:
        self.is_done = threading.Event()
        self.reply: object = None
        self.error: BaseException | None = None
        self._ref = ref
        self._caller = caller
        self._future: asyncio.Future[object] | None = None

    def submit_message(self, message: object) -> None:
        try:
            self._ref._cell.system.threadsafe_queue.flush()  # this thread's earlier messages come first
            cell = self._ref._get_recipient(message)
        except Exception as error:  # from the `key` of a pool
            self.error = error
            self.is_done.set()
            return
        waiter = Waiter(REPLY, self._caller, cell)
        future = self._future = waiter.create_outcome_future()
        future.add_done_callback(self._store_outcome)
        if self._caller is not None:
            self._caller.wait_for_future(future)
        cell.submit_request(message, waiter)
        if cell.timers is not None:
            cell.timers.release_withheld_timers()

    def cancel_ask(self) -> None:
        if self._future is not None:
            self._future.cancel()

    def _store_outcome(self, future: asyncio.Future[object]) -> None:
        if not future.cancelled():
            self.error = future.exception()
            self.reply = future.result() if self.error is None else None
            self.is_done.set()


def ask_threadsafe[M, R](self: Ref[M, R], message: M, timeout: float | None = None) -> R:
    """Send `message` from another thread, and block that thread until the reply arrives.

    Raises:
        RuntimeError: The calling thread is the event loop's, which this call would block.
        ActorFailed, ActorStopped, Deadlock, TimeoutError, or the handler's exception: As for `ask`.
    """
    cell = self._cell
    loop = cell.dispatcher.loop
    validate_timeout(timeout)
    if not cell.is_open or loop.is_closed():
        raise cell.create_stopped_error()
    if threading.get_ident() == cell.dispatcher.thread_id:
        raise RuntimeError(
            "ask_threadsafe() would block the event loop's thread; use `await ref.ask(message)`"
        )
    caller = thread_state.actor
    ask = _ThreadsafeAsk(
        self, caller if caller is not None and caller.dispatcher is cell.dispatcher else None
    )
    # The timeout is measured on this thread, so that it also expires while the event loop is blocked.
    deadline = math.inf if timeout is None else time.monotonic() + timeout
    loop.call_soon_threadsafe(ask.submit_message, message)  # runs in a copy of this thread's context
    try:
        while not ask.is_done.wait(min(_LOOP_CHECK_INTERVAL, deadline - time.monotonic())):
            if time.monotonic() >= deadline:
                raise TimeoutError(
                    f"timed out after {timeout:g} s waiting for a reply from {cell.get_name()}"
                )
            if loop.is_closed() and not ask.is_done.is_set():
                raise cell.create_stopped_error()
    finally:
        if not ask.is_done.is_set() and not loop.is_closed():
            loop.call_soon_threadsafe(ask.cancel_ask)
    if ask.error is not None:
        raise ask.error
    return cast("R", ask.reply)
