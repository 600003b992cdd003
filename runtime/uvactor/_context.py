"""The interface through which an actor acts as itself."""

import asyncio
import logging
from collections.abc import AsyncIterator, Callable, Coroutine
from typing import Any, cast

from ._core.events import MISSING, Watchable
from ._core.execution.cell import Cell, get_sender
from ._core.execution.function_cell import (
    FunctionCell,
    MessageIterator,
    require_function_cell,
    send_explicit_reply,
)
from ._core.execution.function_cell_async import receive_message
from ._core.execution.timers import Timer, start_timer
from ._core.messaging.deferred_replies import defer_reply
from ._core.messaging.ref import Ref
from ._core.options import validate_seconds
from ._core.supervision import lifecycle
from ._core.supervision.scope_node import ScopeNode
from ._core.supervision.states import initialize_as_terminated
from ._core.supervision.watches import WatchSet
from ._scope import Scope


class ActorLogger(logging.LoggerAdapter[logging.Logger]):
    """Adds an actor's name to each record. A named logger per actor would never be freed."""

    def __init__(self, actor_name: str) -> None:
        super().__init__(logging.getLogger("uvactor.actor"), {"actor": actor_name}, merge_extra=True)
        self._actor_name = actor_name

    def log(self, level: int, msg: object, *args: object, **kwargs: Any) -> None:
        if self.isEnabledFor(level):
            name = self._actor_name.replace("%", "%%") if args else self._actor_name
            kwargs["stacklevel"] = kwargs.get("stacklevel", 1) + 1
            super().log(level, f"[{name}] {msg}", *args, **kwargs)


class Context[M = Any](Scope):
    """An actor's handle on itself, and the scope of its children. `M` is the type of its messages."""

    __slots__ = ("_cell",)

    def __init__(self, cell: Cell) -> None:
        self._cell = cell
        if (history := cell.spec.restart_history) is not None:
            history.invalidate_context = self._invalidate

    @property
    def ref(self) -> Ref[M]:
        """The reference to this actor."""
        return self._cell.ref

    @property
    def sender(self) -> Ref | None:
        """The actor whose handler sent the current message, or None."""
        return get_sender(self._cell.origin)

    @property
    def log(self) -> logging.LoggerAdapter[logging.Logger]:
        """A logger for `uvactor.actor` that prefixes the actor's name, and sets the record's `actor`."""
        return ActorLogger(self._cell.get_name())

    def stop(self, result: object = MISSING) -> None:
        """Close the mailbox, and terminate after the queued messages. `Ref.result` returns `result`."""
        cell = self._get_cell()
        if result is not MISSING:
            cell.stop_result = result
        lifecycle.request_stop(cell)

    def watch(self, ref: Watchable) -> None:
        """Receive one `Terminated` message when `ref` terminates. A restart is not a termination."""
        cell = self._get_cell()
        if cell.watches is None:
            cell.watches = WatchSet(cell)
        cell.watches.add_watch(ref)

    def after(self, seconds: float, message: M) -> Timer:
        """Receive `message` once, after `seconds`."""
        validate_seconds("the delay", seconds)
        return start_timer(self._cell, seconds, message, False)

    def every(self, seconds: float, message: M) -> Timer:
        """Receive `message` at a fixed rate. Ticks that are missed while the event loop is blocked are skipped."""
        validate_seconds("the interval", seconds, positive=True)
        return start_timer(self._cell, seconds, message, True)

    def defer_reply(self) -> asyncio.Future[Any]:
        """Return a future whose result or exception answers the current ask, in place of the return value.

        Completing it is always safe, also if the message was not an ask or the caller has stopped waiting.
        """
        return defer_reply(self._get_cell())

    def receive(
        self, timeout: float | None = None, where: Callable[[M], object] | None = None
    ) -> Coroutine[object, Any, M]:
        """Return the next message of a function actor, or the first one that `where` accepts.

        The other messages stay queued in order, and a timeout or a cancellation loses none.

        Raises:
            ActorStopped: The actor is stopping, and no such message is left.
            TimeoutError: No such message arrived within `timeout` seconds.
        """
        cell = require_function_cell(self._cell, "receive")
        return receive_message(cell, timeout, where, False)  # type: ignore[return-value]

    def reply(self, value: object) -> None:
        """Answer the message that a function actor received last. An ask left unanswered gets None."""
        send_explicit_reply(self._cell, value)

    def __aiter__(self) -> AsyncIterator[M]:
        """Iterate over the messages of a function actor, until it is stopped and its mailbox is empty."""
        return cast("AsyncIterator[M]", MessageIterator(require_function_cell(self._cell, "receive")))

    def _invalidate(self) -> None:
        """Behave like the context of a terminated actor from now on, because the instance is being replaced."""
        cell = self._cell
        cell_class = FunctionCell if isinstance(cell, FunctionCell) else Cell
        placeholder = self._cell = cell_class(cell.scope, cell.spec, 1)
        placeholder.strong_ref = cell.ref
        initialize_as_terminated(placeholder, cell.exit_reason)

    def _get_node(self) -> ScopeNode:
        return self._cell.get_child_scope()

    def _get_cell(self) -> Cell:
        self._cell.dispatcher.check_thread()
        return self._cell
