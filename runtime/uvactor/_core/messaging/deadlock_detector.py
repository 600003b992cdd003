# Compiled by mypyc.
"""Schedules the search for deadlocks, which is in `deadlock.py`.

A cycle can be closed by a new wait, but also by a restart, a kill, a pool member's exit or a scope's exit.
So the whole wait-for graph is searched, shortly after anything has changed while waits are pending. Starting a
wait then costs O(1), a short wait is never examined, and an idle system has no timer.
"""

import asyncio
import contextvars
from typing import TYPE_CHECKING, Final, final

from mypy_extensions import i64

from .deadlock import resolve_deadlocks

if TYPE_CHECKING:
    from ..execution.cell import Cell
    from ..execution.timers import TimerSet

CHECK_DELAY: Final = 0.1
_DELAY_PER_NODE: Final = 0.0001  # spaces out the searches of a large graph, to a few percent of the CPU
_MAX_POLL_DELAY: Final = 1e8  # three years; ends the polling on a virtual clock


@final
class DeadlockDetector:
    """Tracks which actors of one event loop have waiters, and runs the search."""

    def __init__(self, loop: asyncio.AbstractEventLoop) -> None:
        self.targets: dict[Cell, None] = {}
        self._loop = loop
        self._withheld_timer_sets: dict[TimerSet, None] = {}
        self._last_serial: i64 = 0
        self._timer: asyncio.TimerHandle | None = None
        self._is_check_scheduled = False  # as opposed to a poll, which can be far in the future
        self._has_changed = False  # since the check was scheduled
        self._check_delay = CHECK_DELAY

    def allocate_serial(self) -> i64:
        """Return the serial number for a new waiter."""
        self._last_serial += 1
        return self._last_serial

    def add_target(self, target: Cell) -> None:
        """Record that `target` has a new waiter."""
        self.targets[target] = None
        self.notify_change()

    def remove_target(self, target: Cell) -> None:
        self.targets.pop(target, None)

    def add_withheld_timers(self, timers: TimerSet) -> None:
        """Retry `timers` at each check, since a handler may start to wait for their actor indirectly."""
        self._withheld_timer_sets[timers] = None

    def has_withheld_timers(self) -> bool:
        return len(self._withheld_timer_sets) > 0

    def remove_withheld_timers(self, timers: TimerSet) -> None:
        self._withheld_timer_sets.pop(timers, None)

    def notify_change(self) -> None:
        """Report that the wait-for graph may have gained an edge."""
        if self._is_check_scheduled:
            self._has_changed = True
        elif len(self.targets) > 0:
            self._schedule_check(self._check_delay)
            self._is_check_scheduled = True

    def cancel_check(self) -> None:
        if self._timer is not None:
            self._timer.cancel()
            self._timer = None
        self._is_check_scheduled = self._has_changed = False

    def _schedule_check(self, delay: float) -> None:
        self.cancel_check()
        self._timer = self._loop.call_later(
            delay, self._run_check, self._last_serial, delay, context=contextvars.Context()
        )

    def _run_check(self, max_serial: int, delay: float) -> None:
        has_changed = self._has_changed
        self.cancel_check()
        for timers in list(self._withheld_timer_sets):
            timers.release_withheld_timers()
        node_count, must_poll = resolve_deadlocks(list(self.targets), max_serial)
        self._check_delay = max(CHECK_DELAY, node_count * _DELAY_PER_NODE)
        if has_changed or self._is_check_scheduled:
            self.notify_change()
        elif (must_poll or self._withheld_timer_sets) and self.targets and delay < _MAX_POLL_DELAY:
            # A task that a handler awaits can start to await another task without the runtime noticing.
            self._schedule_check(max(2 * delay, self._check_delay))
