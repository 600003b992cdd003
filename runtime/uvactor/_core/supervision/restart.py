"""Restarts: the limit, the backoff, and the siblings that restart together."""

import asyncio
import bisect
import contextvars
from collections import deque
from collections.abc import Callable
from typing import TYPE_CHECKING

from ..options import Restart

if TYPE_CHECKING:
    from ..execution.cell import Cell

_MAX_BACKOFF_DOUBLINGS = 64


class RestartHistory:
    """The restarts of one actor, and what is needed to replace its instance."""

    __slots__ = ("_recent_times", "_total_backoff", "context_vars", "count", "invalidate_context", "policy")

    def __init__(self, policy: Restart, context_vars: contextvars.Context) -> None:
        self.policy = policy
        self.context_vars = context_vars  # each new instance starts with a copy
        self.count = 0
        self.invalidate_context: Callable[[], None] | None = None  # of the current instance's `Context`
        self._recent_times: deque[float] | None = None
        self._total_backoff = 0.0

    def record_restart(self, now: float) -> float | None:
        """Record a restart and return its backoff delay, or return None if it would exceed the limit."""
        now -= self._total_backoff
        recent_times = self._recent_times = self._recent_times or deque()
        while recent_times and recent_times[0] <= now - self.policy.within:
            recent_times.popleft()
        if len(recent_times) >= self.policy.limit:
            return None
        recent_times.append(now)
        delay: float = self.policy.backoff * 2.0 ** min(len(recent_times) - 1, _MAX_BACKOFF_DOUBLINGS)
        self._total_backoff += delay
        return delay


class RestartGroup:
    """Actors that restart together: they stop in reverse spawn order, and start in order after the backoff."""

    def __init__(self, members: list[Cell], delay: float, loop: asyncio.AbstractEventLoop) -> None:
        self.members = dict.fromkeys(members)
        self.is_due = False
        self._running_members = dict.fromkeys(members)
        self._delay = delay
        self._loop = loop
        self._timer: asyncio.Handle | None = None

    def has_backoff(self) -> bool:
        return self._delay > 0

    def get_blocking_sibling(self, cell: Cell) -> Cell | None:
        """Return the member whose turn it is to stop, unless that is `cell` or all have stopped."""
        stopping_member = next(reversed(self._running_members), None)
        return None if stopping_member is cell else stopping_member

    def mark_stopped(self, cell: Cell) -> None:
        """Let the next member stop after `cell`, or start the backoff if it was the last."""
        if self.get_blocking_sibling(cell) is not None:
            self._running_members.pop(cell, None)
        elif self._running_members:
            self._running_members.popitem()  # unlike `pop`, leaves no deleted entry for `reversed` to skip
        if self._running_members:
            next(reversed(self._running_members)).schedule_if_idle()
        elif self._timer is None:
            self._timer = self._loop.call_later(
                self._delay, self._start_members, context=contextvars.Context()
            )

    def remove_member(self, cell: Cell) -> None:
        """Continue without `cell`, which is terminating permanently."""
        del self.members[cell]
        self.mark_stopped(cell)
        if not self.members and self._timer is not None:
            self._timer.cancel()

    def _start_members(self) -> None:
        self.is_due = True
        for cell in self.members:
            cell.schedule_if_idle()


def create_restart_group(failed: Cell) -> RestartGroup | None:
    """Return the actors to restart after `failed` has failed, or None if its policy allows no restart."""
    history, loop = failed.spec.restart_history, failed.dispatcher.loop
    if history is None or (delay := history.record_restart(loop.time())) is None:
        return None
    strategy, candidates = failed.scope.strategy, failed.scope.restart_candidates
    if candidates is None:
        return RestartGroup([failed], delay, loop)
    start = (
        bisect.bisect_left(candidates, failed.spec.serial, key=_get_serial)
        if strategy == "rest_for_one"
        else 0
    )
    return RestartGroup(candidates[start:], delay, loop)


def add_restart_candidate(cell: Cell) -> None:
    """Let a started actor with a `Restart` policy be restarted together with a failed sibling."""
    if (candidates := cell.scope.restart_candidates) is not None:
        bisect.insort(candidates, cell, key=_get_serial)


def remove_restart_candidate(cell: Cell) -> None:
    if candidates := cell.scope.restart_candidates:
        index = bisect.bisect_left(candidates, cell.spec.serial, key=_get_serial)
        if index < len(candidates) and candidates[index] is cell:
            del candidates[index]


def invalidate_instance(cell: Cell) -> None:
    """Keep tasks and callbacks that outlive an instance from reaching the next through its Context or Task."""
    history = cell.spec.restart_history
    if history is not None and history.invalidate_context is not None:
        history.invalidate_context()
        history.invalidate_context = None
    cell.retire_task()


def reset_for_restart(cell: Cell) -> None:
    """Count the restart, and discard what belonged to the previous instance."""
    history = cell.spec.restart_history
    assert history is not None
    history.count += 1
    cell.system.restart_count += 1
    cell.context_vars = history.context_vars.copy()
    cell.children = cell.timers = cell.watches = None


def _get_serial(cell: Cell) -> int:
    return cell.spec.serial
