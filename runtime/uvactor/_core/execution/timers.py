# Compiled by mypyc.
"""The timers of `Context.after` and `Context.every`.

An event loop timer costs many times more than a message. So consecutive timers of one actor that the loop
would fire at the same time share one, in a `TimerGroup`.

A scope exits once its actors are idle, which a repeating timer could prevent indefinitely. So a timer that
comes due during the exit is withheld, unless another actor's handler is waiting for its actor.
"""

import asyncio
from typing import TYPE_CHECKING, final

from mypy_extensions import mypyc_attr

from ..messaging.waiter import TERMINATION

if TYPE_CHECKING:
    from ..supervision.scope_node import ScopeNode
    from .cell import Cell


@mypyc_attr(allow_interpreted_subclasses=True)
class Timer:
    """The handle that `Context.after` and `Context.every` return."""

    def cancel(self) -> None:
        """Stop the timer. A message that it has already enqueued is still delivered."""
        raise NotImplementedError


@final
class LoopTimer(Timer):
    """A timer that was started on the event loop's thread."""

    def __init__(self, timer_set: TimerSet, message: object, interval: float) -> None:
        self._timer_set = timer_set
        self._message = message
        self._interval = interval  # 0 for a one-shot timer
        self._due_time: float = timer_set.cell.dispatcher.loop.time() + interval if interval > 0 else 0.0
        self._group: TimerGroup | None = None

    def cancel(self) -> None:
        self._leave_group()
        self._timer_set.timers.pop(self, None)
        self._message = None

    def _is_pending(self) -> bool:
        return self in self._timer_set.timers

    def _join_group(self, group: TimerGroup) -> None:
        self._group = group
        group.timers[self] = None

    def _leave_group(self) -> None:
        group = self._group
        if group is not None:
            self._group = None
            group.remove_timer(self)

    def _fire(self) -> None:
        self._leave_group()
        cell = self._timer_set.cell
        message = self._message
        if not cell.is_open:
            self._discard()
        elif cell.scope.is_within_exiting_scope() and not self._timer_set.is_actor_awaited():
            self._timer_set.withhold_timer(self)
        elif self._interval == 0:
            self.cancel()
            cell.enqueue_message(message, cell)  # may exceed the capacity: the message was in memory anyway
        else:
            self._schedule_next_tick(cell.dispatcher.loop)
            if cell.mailbox.is_full():
                cell.report_dead_letter(message, cell, "the mailbox was full")
            else:
                cell.enqueue_message(message, cell)

    def _schedule_next_tick(self, loop: asyncio.AbstractEventLoop) -> None:
        missed_ticks = max(0.0, (loop.time() - self._due_time) // self._interval)
        self._due_time += (missed_ticks + 1) * self._interval
        group = TimerGroup(0.0, 0.0)
        group.handle = loop.call_at(self._due_time, group.fire_timers)
        self._join_group(group)

    def _discard(self) -> None:
        """Cancel the timer of a terminating actor. The message of a one-shot timer becomes a dead letter."""
        cell, message = self._timer_set.cell, self._message
        self.cancel()
        if self._interval == 0:
            cell.report_dead_letter(message, cell, "the actor terminated before the timer was due")


@final
class TimerGroup:
    """The timers that share one event loop timer, in the order in which they were started."""

    def __init__(self, start_tick: float, delay: float) -> None:
        self.start_tick = start_tick
        self.delay = delay
        self.timers: dict[LoopTimer, None] = {}
        self.handle: asyncio.Handle | None = None  # None once it has fired or was cancelled

    def remove_timer(self, timer: LoopTimer) -> None:
        self.timers.pop(timer, None)
        if len(self.timers) == 0 and self.handle is not None:
            self.handle.cancel()
            self.handle = None

    def fire_timers(self) -> None:
        self.handle = None
        timers = self.timers
        self.timers = {}
        for timer in timers:
            if timer._group is self:  # `on_dead_letter` may have cancelled it
                timer._fire()


@final
class TimerSet:
    """The timers of one instance."""

    def __init__(self, cell: Cell) -> None:
        self.cell = cell
        self.timers: dict[LoopTimer, None] = {}
        self._withheld_timers: list[LoopTimer] = []
        self._last_group: TimerGroup | None = None

    def get_or_create_group(self, delay: float) -> TimerGroup:
        """Return a group that fires `delay` seconds from now."""
        dispatcher = self.cell.dispatcher
        tick = dispatcher.get_timer_tick()
        group = self._last_group
        if group is None or group.handle is None or group.start_tick != tick or group.delay != delay:
            group = self._last_group = TimerGroup(tick, delay)
            group.handle = dispatcher.loop.call_later(
                delay, group.fire_timers, context=dispatcher.empty_context_vars
            )
        return group

    def cancel_all(self) -> None:
        for timer in list(self.timers):
            if timer in self.timers:  # `on_dead_letter` may have cancelled it
                timer._discard()
        self.release_withheld_timers()

    def is_actor_awaited(self) -> bool:
        """Return True if the actor owes a deferred reply, or a handler waits for it or for an ancestor's result.

        The wait may depend on a timer, and the scope's exit depends on the wait.
        """
        waiters = self.cell.waiters or {}
        if any(waiter.deferred_reply is not None or waiter.is_awaited_by_handler() for waiter in waiters):
            return True
        scope: ScopeNode | None = self.cell.scope
        while scope is not None and not scope.is_exiting:
            waiters = {} if scope.owner is None else scope.owner.waiters or {}
            if any(waiter.kind == TERMINATION and waiter.is_awaited_by_handler() for waiter in waiters):
                return True
            scope = scope.parent
        return False

    def withhold_timer(self, timer: LoopTimer) -> None:
        self._withheld_timers.append(timer)
        self.cell.dispatcher.deadlock_detector.add_withheld_timers(self)

    def release_withheld_timers(self) -> None:
        """Fire the withheld timers again. Each is withheld anew if no handler waits for the actor yet."""
        if self._withheld_timers:
            timers, self._withheld_timers = self._withheld_timers, []
            self.cell.dispatcher.deadlock_detector.remove_withheld_timers(self)
            for timer in timers:
                if timer in self.timers:
                    timer._fire()


def start_timer(cell: Cell, seconds: float, message: object, repeat: bool) -> Timer:
    """Deliver `message` to `cell` after `seconds`, and again at that interval if `repeat` is true."""
    cell.dispatcher.check_thread()
    timer_set = cell.timers
    if timer_set is None:
        timer_set = cell.timers = TimerSet(cell)
    timer = LoopTimer(timer_set, message, seconds if repeat else 0.0)
    timer._join_group(timer_set.get_or_create_group(seconds))
    timer_set.timers[timer] = None
    if cell.exit_reason is not None:
        timer._discard()
    return timer
