"""The `Context` methods that an actor can call on its own thread or in its own process.

Timers and the mailbox belong to the event loop. So `after`, `every`, `stop` and `Timer.cancel` send a
request there, through the same ordered channel as the replies, and return without waiting.
"""

import itertools
from collections.abc import Callable
from typing import Any

from .._context import Context
from .._core.events import MISSING
from .._core.execution.timers import LoopTimer, Timer
from .._core.options import validate_seconds

#: Takes the name of a `ContextRequestHandler` method, followed by its arguments.
type RequestSender = Callable[..., None]

_MIN_TIMERS_TO_PRUNE = 64


class IsolatedTimer(Timer):
    """Refers to a timer on the event loop."""

    __slots__ = ("_send_request", "_timer_id")

    def __init__(self, send_request: RequestSender, timer_id: int) -> None:
        self._send_request = send_request
        self._timer_id = timer_id

    def cancel(self) -> None:
        self._send_request("cancel_timer", self._timer_id)


class IsolatedContext[M](Context[M]):
    """The base of the contexts of thread actors and process actors."""

    __slots__ = ("_send_request", "_timer_ids")

    def _connect_to_loop(self, send_request: RequestSender) -> None:
        self._send_request = send_request
        self._timer_ids = itertools.count()

    def stop(self, result: object = MISSING) -> None:
        self._send_request("stop_actor", *([] if result is MISSING else [result]))

    def after(self, seconds: float, message: M) -> Timer:
        validate_seconds("the delay", seconds)
        return self._request_timer(seconds, message, is_periodic=False)

    def every(self, seconds: float, message: M) -> Timer:
        validate_seconds("the interval", seconds, positive=True)
        return self._request_timer(seconds, message, is_periodic=True)

    def _request_timer(self, seconds: float, message: M, is_periodic: bool) -> Timer:
        timer_id = next(self._timer_ids)
        self._send_request("start_timer", timer_id, seconds, message, is_periodic)
        return IsolatedTimer(self._send_request, timer_id)


class ContextRequestHandler:
    """Executes the requests of one `IsolatedContext` on the event loop.

    `context` belongs to the same actor instance, so a request that arrives after a restart has no effect
    on the new instance.
    """

    def __init__(self, context: Context[Any]) -> None:
        self._context = context
        self._timers: dict[int, Timer] = {}
        self._prune_threshold = _MIN_TIMERS_TO_PRUNE

    def handle_request(self, method_name: str, *arguments: object) -> None:
        getattr(self, method_name)(*arguments)

    def stop_actor(self, result: object = MISSING) -> None:
        Context.stop(self._context, result)

    def start_timer(self, timer_id: int, seconds: float, message: object, is_periodic: bool) -> None:
        start = Context[Any].every if is_periodic else Context[Any].after
        self._timers[timer_id] = start(self._context, seconds, message)
        if len(self._timers) > self._prune_threshold:  # Remove the timers that have fired.
            self._timers = {
                key: timer
                for key, timer in self._timers.items()
                if isinstance(timer, LoopTimer) and timer._is_pending()
            }
            self._prune_threshold = 2 * len(self._timers) + _MIN_TIMERS_TO_PRUNE

    def cancel_timer(self, timer_id: int) -> None:
        if (timer := self._timers.pop(timer_id, None)) is not None:
            timer.cancel()
