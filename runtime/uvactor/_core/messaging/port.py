# Compiled by mypyc.
"""Delivery of messages from I/O callbacks."""

import contextvars
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, final

if TYPE_CHECKING:
    from ..execution.cell import Cell
    from .ref import Ref


@final
class Port:
    """Delivers messages from an event source, such as a socket, to an actor.

    `handler(message)`, a `def` or an `async def`, runs instead of the actor's `receive`, under the same rules.
    These messages are exempt from the mailbox capacity, so the source must pause while `deliver` returns
    False. With `context`, each message runs in a new copy of it, not in the actor's own context variables.
    A function actor has no `receive` to replace, and gets these messages like any others.
    """

    def __init__(
        self, ref: Ref, handler: Callable[[Any], object], context: contextvars.Context | None = None
    ) -> None:
        self._cell = ref._cell
        self._handler = handler
        self._copy_context_vars = None if context is None else context.copy

    def deliver(self, message: object) -> bool:
        """Start the handler inline and return True if the actor is idle.

        Otherwise return False: the message is enqueued, or is a dead letter if the mailbox is closed.
        Call this on the event loop's thread only.
        """
        cell = self._cell.route_message(message)
        if not cell.is_open:
            cell.report_dead_letter(message, None, "the mailbox is closed")
            return False
        cell.dispatcher.start_io_time_slice()
        return cell.run_inline_or_enqueue(message, self)

    def _get_context_vars(self, cell: Cell) -> contextvars.Context:
        copy_context_vars = self._copy_context_vars
        return cell.context_vars if copy_context_vars is None else copy_context_vars()
