"""A condition variable for callbacks, which cannot acquire the lock of an `asyncio.Condition`."""

# Compiled by mypyc.

import asyncio
from collections.abc import Callable
from contextvars import Context
from typing import Final, final

# Module constants, because compiled code would otherwise look these attributes up on every use.
_create_future: Final[Callable[[], asyncio.Future[None]]] = asyncio.Future
_is_done: Final[Callable[..., object]] = asyncio.Future.done
_set_result: Final[Callable[..., object]] = asyncio.Future.set_result
_remove_done_callback: Final[Callable[..., object]] = asyncio.Future.remove_done_callback
_get_current_task: Final = asyncio.current_task
_run_in_context: Final[Callable[..., object]] = Context.run


@final
class ChangeNotifier:
    """Wakes the coroutines that wait for a state change. Each of them then rechecks its own condition."""

    def __init__(self) -> None:
        self._waiters: list[asyncio.Future[None]] | None = None
        self._prune_threshold = 0

    def create_waiter(self) -> asyncio.Future[None]:
        """Return a future that the next `notify_all` or `resume_all` resolves."""
        waiter = _create_future()
        waiters = self._waiters
        if waiters is None:
            self._waiters = [waiter]
            self._prune_threshold = 1
            return waiter
        if len(waiters) >= self._prune_threshold:
            # Cancelled waiters are removed only when the list has doubled, which keeps the cost amortised O(1).
            waiters = self._waiters = [other for other in waiters if not _is_done(other)]
            self._prune_threshold = 2 * len(waiters) + 1
        waiters.append(waiter)
        return waiter

    def notify_all(self) -> None:
        """Wake the waiters in the next event loop iteration."""
        waiters = self._waiters
        if waiters is not None:
            self._waiters = None
            for waiter in waiters:
                if not _is_done(waiter):
                    _set_result(waiter, None)

    def resume_all(self) -> None:
        """Run the waiters inline, up to their next suspension. Call this only from a read callback.

        That saves a loop callback for each read, and the input is consumed while it is in the CPU cache and
        before it pauses reading. The waiters may reenter the caller, so its state must be consistent.
        """
        waiters = self._waiters
        if waiters is None or _get_current_task() is not None:  # asyncio cannot step a task inside another
            self.notify_all()
            return
        self._waiters = None
        for waiter in waiters:
            if not _is_done(waiter):
                _resolve_inline(waiter)


def _resolve_inline(waiter: asyncio.Future[None]) -> None:
    """Resolve `waiter` and call its done callbacks, which `set_result` would only schedule."""
    callbacks = waiter._callbacks or []
    for callback, _ in callbacks:
        _remove_done_callback(waiter, callback)
    _set_result(waiter, None)
    for callback, context in callbacks:
        _run_in_context(context, callback, waiter)
