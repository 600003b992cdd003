"""The coroutine that awaits a connection's `async def` handler."""

from collections.abc import Awaitable
from typing import TYPE_CHECKING

from .._errors import ClientDisconnected

if TYPE_CHECKING:
    from .protocol import TcpProtocol


async def await_handler(protocol: TcpProtocol, result: Awaitable[object]) -> None:
    """Await `result`, then resume the delivery of input. A disconnect of this peer is not an error."""
    try:
        await result
    except ClientDisconnected:
        if not protocol.is_closing:
            raise
    protocol.on_handler_complete()
