# Compiled by mypyc.
"""Monitors waits for the actors of a scope: it recovers stalled actors, and later logs the busy ones.

Nearly all waits are short, and an event loop timer would cost more than they do. So the waits of a system
share one timer, which is set for the oldest and is not cancelled when a wait ends.
"""

import asyncio
import logging
from typing import TYPE_CHECKING, Final, final

from .recovery import recover_stalled_actors

if TYPE_CHECKING:
    from ..execution.dispatcher import Dispatcher
    from .scope_node import ScopeNode

_RECOVERY_DELAY: Final = 0.5
_REPORT_DELAY: Final = 5.0
_MIN_TIMER_DELAY: Final = 0.01
_MAX_NAMES_IN_LOG: Final = 10


@final
class MonitoredWait:
    """One wait for the actors of `scope`."""

    def __init__(self, scope: ScopeNode, start_time: float) -> None:
        self.scope = scope
        self.start_time = start_time
        self.report_timer: asyncio.TimerHandle | None = None  # set once it has lasted `_RECOVERY_DELAY`


@final
class WaitMonitor:
    """The monitored waits of one system."""

    def __init__(self, dispatcher: Dispatcher) -> None:
        self._dispatcher = dispatcher
        self._recent_waits: dict[MonitoredWait, None] = {}  # not yet recovered, oldest first
        self._timer: asyncio.TimerHandle | None = None
        self._timer_due_time = 0.0

    def begin_wait(self, scope: ScopeNode) -> MonitoredWait:
        """Start to monitor a wait for `scope`. Pass the result to `end_wait`."""
        now = self._dispatcher.get_time()
        wait = MonitoredWait(scope, now)
        self._recent_waits[wait] = None
        if now > self._timer_due_time:
            self._timer = None  # it may still fire, but an asynchronous exception may have discarded it
        if self._timer is None:
            self._schedule_check(now)
        return wait

    def end_wait(self, wait: MonitoredWait) -> None:
        self._recent_waits.pop(wait, None)
        if wait.report_timer is not None:
            wait.report_timer.cancel()

    def cancel_check(self) -> None:
        if self._timer is not None:
            self._timer.cancel()
            self._timer = None

    def _schedule_check(self, now: float) -> None:
        self.cancel_check()
        if len(self._recent_waits) > 0:
            oldest_wait = next(iter(self._recent_waits))
            delay = max(_MIN_TIMER_DELAY, oldest_wait.start_time + _RECOVERY_DELAY - now)
            self._timer_due_time = now + delay
            self._timer = self._dispatcher.loop.call_later(
                delay, self._check_waits, context=self._dispatcher.empty_context_vars
            )

    def _check_waits(self) -> None:
        dispatcher = self._dispatcher
        now = dispatcher.get_time()
        for wait in list(self._recent_waits):
            if now < wait.start_time + _RECOVERY_DELAY:
                break
            self._recent_waits.pop(wait, None)
            delay = wait.start_time + _REPORT_DELAY - now
            wait.report_timer = dispatcher.loop.call_later(
                delay, _report_busy_actors, wait.scope, context=dispatcher.empty_context_vars
            )
            recover_stalled_actors(wait.scope)
        self._schedule_check(now)


def _report_busy_actors(scope: ScopeNode) -> None:
    recover_stalled_actors(scope)
    names = [cell.get_name() for cell in scope.get_descendants(include_daemons=True) if cell.is_active]
    if names:
        scope.system.write_log(
            logging.WARNING,
            f"still waiting after {_REPORT_DELAY:g} s for {len(names)} busy actor(s): "
            f"{', '.join(names[:_MAX_NAMES_IN_LOG])}; an actor that never becomes idle needs daemon=True",
        )
