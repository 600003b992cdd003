"""The coroutine methods of `Ref`.

After a wait that did not suspend, these yield to the event loop once before raising a runtime error. If the
cause is a failure that is also cancelling the caller's scope, that cancellation then arrives first, as it
would after a wait that did suspend.
"""

import asyncio
from typing import TYPE_CHECKING, Any, cast

from ..events import State
from ..supervision import lifecycle
from ..supervision.states import TERMINATED
from .waiter import Waiter, validate_timeout

if TYPE_CHECKING:
    from .ref import Ref


async def send[M](self: Ref[M], message: M) -> None:
    """Enqueue `message`, waiting for capacity if the mailbox is full.

    The message's position in the order is fixed before this first suspends. Cancellation withdraws the
    message only while it is still waiting for capacity.

    Raises:
        ActorStopped: The actor is stopping or has terminated.
        Deadlock: The wait is part of a cycle.
    """
    waiter = self._start_send(message)
    if waiter is not None:
        await (asyncio.sleep(0) if waiter.is_done else _wait_until_done(waiter, None))
        waiter.get_result()


async def ask[M, R](self: Ref[M, R], message: M, timeout: float | None = None) -> R:
    """Send `message` and return the reply, or raise the handler's exception.

    A timeout or a cancellation ends only the wait: a handler that has started runs to completion, and a
    message that is still queued becomes a dead letter.

    Raises:
        ActorFailed, ActorStopped: The actor terminated before it replied.
        Deadlock: The wait is part of a cycle.
        TimeoutError: There was no reply within `timeout` seconds.
    """
    outcome: Any = self._start_ask(message, timeout)
    if type(outcome) is not Waiter:
        return outcome  # type: ignore[no-any-return]  # `cast` would cost a call
    if not outcome.is_done:
        await _wait_until_done(outcome, timeout)
    elif not outcome.is_handler_error:
        await asyncio.sleep(0)
    return cast("R", outcome.get_result())


async def result(self: Ref, timeout: float | None = None) -> Any:
    """Wait for the actor to terminate, and return its result.

    Raises:
        ActorFailed: The actor failed, or exceeded the `timeout` passed to `spawn`.
        ActorStopped: The actor was killed.
        Deadlock: The wait is part of a cycle.
        TimeoutError: The actor was still running after `timeout` seconds.
    """
    cell = self._cell
    validate_timeout(timeout)
    await _wait_for_termination(self._prepare_termination_wait(False), timeout)
    assert cell.exit_reason is not None
    if cell.exit_reason.state is not State.COMPLETED:
        raise cell.exit_reason.create_error(cell.get_name())
    return cell.get_result()


async def stop(self: Ref) -> None:
    """Close the mailbox, let the actor handle the queued messages, and return after its `on_stop`.

    A cancellation or a `Deadlock` ends only the wait; the actor still stops.
    """
    waiter = self._prepare_termination_wait(False)
    self._cell.system.threadsafe_queue.flush()
    if not lifecycle.stop_inline(self._cell):
        await _wait_for_termination(waiter, None)
        await asyncio.sleep(0)


async def kill(self: Ref) -> None:
    """Cancel the running handler, turn the queued messages into dead letters, and return after `on_stop`.

    A cancellation or a `Deadlock` ends only the wait; the actor still terminates.
    """
    waiter = self._prepare_termination_wait(True)
    lifecycle.kill_actor(self._cell)
    await _wait_for_termination(waiter, None)


async def _wait_for_termination(waiter: Waiter, timeout: float | None) -> None:
    if waiter.target.phase != TERMINATED:
        await _wait_until_done(waiter, timeout)
        waiter.get_result()


async def _wait_until_done(waiter: Waiter, timeout: float | None) -> None:
    try:
        await waiter.start_waiting(timeout)
    except BaseException:
        waiter.cancel()
        raise
