"""The API for code that connects actors to servers, brokers and other event sources.

Call these on the event loop's thread.
"""

import asyncio
from collections.abc import Callable
from typing import Protocol, cast

from ._core.events import Named, Watchable
from ._core.execution.dispatcher import get_running_dispatcher
from ._core.messaging.port import Port
from ._core.messaging.ref import Ref, create_mailbox_full_error
from ._core.messaging.waiter import REPLY, Waiter
from ._core.supervision import lifecycle
from ._core.supervision.states import NEW
from ._system import ActorSystem

__all__ = [
    "Named",
    "PendingRequest",
    "Port",
    "Watchable",
    "current_actor",
    "report_dead_letter",
    "request_kill",
    "request_stop",
    "start_actor",
    "start_ask",
    "stop_actor",
    "submit_request",
]


class PendingRequest(Protocol):
    """The handle that `submit_request` returns."""

    @property
    def is_started(self) -> bool:
        """Whether a handler has taken the message."""

    @property
    def is_blocked(self) -> bool:
        """Whether the message is waiting for mailbox capacity."""

    def cancel(self, report_dead_letter: bool = True) -> None:
        """Drop the callback, and withdraw the message unless a handler has taken it."""


def start_actor(ref: Ref) -> None:
    """Run the factory and `on_start` of a newly spawned actor inline, so that its first message can be too."""
    cell = ref._cell
    if cell.phase == NEW:
        cell.dispatcher.run_inline(cell)


def stop_actor(ref: Ref) -> None:
    """Like `request_stop`, but stop an idle actor inline. Call this from an I/O callback."""
    ref._cell.dispatcher.start_io_time_slice()
    lifecycle.stop_inline(ref._cell)


def request_stop(ref: Ref) -> None:
    """Stop the actor like `Ref.stop`, without waiting for its termination."""
    lifecycle.request_stop(ref._cell)


def request_kill(ref: Ref) -> None:
    """Kill the actor like `Ref.kill`, without waiting for its termination."""
    lifecycle.kill_actor(ref._cell)


def start_ask[M, R](ref: Ref[M, R], message: M) -> asyncio.Future[R]:
    """Send `message` now, and return a future for the reply. Cancelling the future abandons the ask.

    An idle actor runs inline, so the future may already be done.

    Raises:
        ActorStopped: The actor is stopping or has terminated.
        MailboxFull: The mailbox is at capacity.
    """
    cell = ref._get_recipient(message)
    if not cell.is_open:
        raise cell.create_stopped_error()
    if cell.mailbox.is_full():
        raise create_mailbox_full_error(cell)
    waiter = Waiter(REPLY, None, cell)
    cell.submit_request(message, waiter)
    return cast("asyncio.Future[R]", waiter.create_outcome_future())


def submit_request[M](
    ref: Ref[M],
    message: M,
    callback: Callable[[object, BaseException | None, bool], object],
    expects_reply: bool = True,
) -> PendingRequest:
    """Start an ask, or a send if `expects_reply` is false, that needs neither a task nor a future.

    `callback(value, error, is_started)` is called once, synchronously, when the request completes, which may
    be before this returns. If the mailbox is full, the message waits for capacity in order with other senders.
    """
    return ref._submit_request(message, callback, expects_reply)


def current_actor() -> Ref | None:
    """Return the actor whose handler is making this call, or None."""
    dispatcher = get_running_dispatcher()
    return None if dispatcher is None or dispatcher.current is None else dispatcher.current.ref


def report_dead_letter(system: ActorSystem, message: object, target: Named, reason: str) -> None:
    """Count and log a message that will never reach `target`, and pass it to `on_dead_letter`."""
    system._get_node().system.report_dead_letter(message, current_actor(), target, reason)
