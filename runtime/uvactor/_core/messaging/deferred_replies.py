"""Replies that are sent after the handler has returned; see `Context.defer_reply`.

A deferred ask stays in `Cell.waiters` until it is answered or its instance terminates.
"""

import asyncio
from typing import TYPE_CHECKING

from ..errors import ActorStopped, wrap_control_flow_exception

if TYPE_CHECKING:
    from ..execution.cell import Cell
    from ..supervision.scope_node import ScopeNode
    from ..supervision.states import ExitReason
    from .waiter import Waiter


class DeferredReply(asyncio.Future[object]):
    """A future that answers an ask in the call that completes it, without a callback through the event loop."""

    __slots__ = ("ask",)
    ask: Waiter

    def set_result(self, result: object, /) -> None:
        super().set_result(result)
        ask = self._take_ask()
        if not ask.is_done:
            ask.target.last_reply = result
            ask.set_result(result)

    def set_exception(self, exception: type | BaseException, /) -> None:
        super().set_exception(exception)
        error = self.exception()
        assert error is not None
        self._take_ask().set_handler_exception(wrap_control_flow_exception(error))

    def cancel(self, msg: object = None) -> bool:
        if not super().cancel(msg):
            return False
        ask = self._take_ask()
        ask.set_exception(ActorStopped(f"{ask.target.get_name()} cancelled its deferred reply"))
        return True

    def _take_ask(self) -> Waiter:
        ask = self.ask
        del self.ask  # breaks the reference cycle with the waiter
        return ask


def defer_reply(cell: Cell) -> asyncio.Future[object]:
    """Return the future that answers the current ask, or an unconnected one if the message is not an ask."""
    ask = cell.get_current_ask()
    if ask is None:
        return cell.dispatcher.loop.create_future()
    if ask.deferred_reply is None:
        future = ask.deferred_reply = DeferredReply(loop=cell.dispatcher.loop)
        future.ask = ask
        ask.unlink_call_graph()
        if ask.is_pending():
            ask.register()
            if cell.timers is not None:
                cell.timers.release_withheld_timers()
    return ask.deferred_reply


def reject_replies_to_children(cell: Cell, children: ScopeNode) -> None:
    """Fail the deferred asks of a stopping actor's descendants, which would keep them from becoming idle."""
    if asks := _get_deferred_asks(cell):
        descendants = set(children.get_descendants(include_daemons=False))
        for ask in asks:
            if ask.caller in descendants:
                ask.set_exception(cell.create_stopped_error())


def finish_deferred_replies(cell: Cell, reason: ExitReason) -> None:
    """Fail the asks that are unanswered after `on_stop`. Their futures stay pending, so a late reply is safe."""
    for ask in _get_deferred_asks(cell):
        ask.set_exception(reason.create_error(cell.get_name()))


def _get_deferred_asks(cell: Cell) -> list[Waiter]:
    return [ask for ask in cell.waiters or () if ask.deferred_reply is not None]
