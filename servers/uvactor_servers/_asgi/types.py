"""The types of the ASGI interface."""

from collections.abc import Awaitable, Callable
from typing import Any, Protocol

# Frameworks declare incompatible types for the scope, `receive` and `send`, and all must be accepted.
ASGIApp = Callable[[Any, Any, Any], Awaitable[None]]

AsgiScope = dict[str, Any]
AsgiMessage = dict[str, Any]


class AsgiCall(Protocol):
    """The server's side of one call of the application, for an HTTP request or a WebSocket."""

    def receive(self) -> Awaitable[AsgiMessage]: ...

    def send(self, message: AsgiMessage) -> Awaitable[None]: ...

    def is_disconnected(self) -> bool: ...

    def on_return(self) -> None:
        """Clean up after the application has returned."""

    def on_error(self) -> None:
        """Clean up after the application has raised an exception."""
