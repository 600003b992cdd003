"""Timeouts of remote calls, without a timer for each call."""

import asyncio
import contextvars
from typing import Final

from ._call import Call

_SCAN_INTERVAL: Final = 0.25


class CallTimeouts:
    """Fails calls at their deadlines.

    Creating and cancelling a timer is a large part of a fast call's cost, and most calls complete long
    before their deadline. So a call gets its own timer only once a periodic scan finds it still pending, or
    at once if its timeout could expire before that scan.
    """

    def __init__(self) -> None:
        self._loop = asyncio.get_running_loop()
        self._deadlines: dict[Call, tuple[float, float]] = {}  # (deadline, timeout) of calls without a timer
        self._timers: dict[Call, asyncio.TimerHandle] = {}
        self._scan_timer: asyncio.TimerHandle | None = None

    def start_timeout(self, call: Call, timeout: float) -> None:
        """Withdraw `call` and fail it with `TimeoutError` after `timeout` seconds."""
        if timeout <= 2 * _SCAN_INTERVAL:
            self._timers[call] = self._loop.call_later(timeout, _expire_call, call, timeout)
            return
        self._deadlines[call] = (self._loop.time() + timeout, timeout)
        if self._scan_timer is None:
            self._scan_timer = self._loop.call_later(
                _SCAN_INTERVAL, self._create_timers, context=contextvars.Context()
            )

    def cancel_timeout(self, call: Call) -> None:
        """Undo `start_timeout`."""
        if self._deadlines.pop(call, None) is None:
            self._timers.pop(call).cancel()

    def _create_timers(self) -> None:
        self._scan_timer = None
        for call, (deadline, timeout) in self._deadlines.items():
            self._timers[call] = self._loop.call_at(deadline, _expire_call, call, timeout)
        self._deadlines.clear()


def _expire_call(call: Call, timeout: float) -> None:
    if not call.done():
        call.set_exception(TimeoutError(f"no reply from {call.name!r} within timeout={timeout:g} s"))
        call.client.withdraw_call(call)
