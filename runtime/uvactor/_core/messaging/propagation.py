# Compiled by mypyc.
"""Context variables that travel with messages; see `ActorSystem.propagate_context_var`."""

import contextvars
from typing import TYPE_CHECKING, Final, final

from ..events import MISSING

if TYPE_CHECKING:
    from ..execution.cell import Cell

_MISSING: Final = MISSING


@final
class MessageContext:
    """The origin of a message that carries context variables: its sender, and the values that were set."""

    def __init__(self, sender: Cell | None, values: dict[contextvars.ContextVar[object], object]) -> None:
        self.sender = sender
        self.values = values


def capture_message_context(
    variables: list[contextvars.ContextVar[object]], sender: Cell | None
) -> MessageContext:
    """Read `variables` in the current context."""
    values: dict[contextvars.ContextVar[object], object] = {}
    for variable in variables:
        value = variable.get(_MISSING)
        if value is not _MISSING:
            values[variable] = value
    return MessageContext(sender, values)


@final
class AppliedValues:
    """Sets a message's values in `context_vars`, or in the current context if that is None, until restored."""

    def __init__(self, message_context: MessageContext, context_vars: contextvars.Context | None) -> None:
        self._context_vars = context_vars
        # Children inherit this copy, because they outlive the message.
        self.previous_context_vars = (
            contextvars.copy_context() if context_vars is None else context_vars.copy()
        )
        self._tokens = [
            variable.set(value) if context_vars is None else context_vars.run(variable.set, value)
            for variable, value in message_context.values.items()
        ]

    def restore_previous_values(self) -> None:
        for token in self._tokens:
            if self._context_vars is not None:
                self._context_vars.run(token.var.reset, token)
                continue
            try:
                token.var.reset(token)
            except ValueError:
                pass  # the function actor, or the task that received the message, has finished
