"""The coroutine methods of `HttpCall`."""

from typing import TYPE_CHECKING

from .._errors import ClientDisconnected
from .._transport.protocol_async import drain
from .types import AsgiMessage

if TYPE_CHECKING:
    from .http import HttpCall


async def receive(self: HttpCall) -> AsgiMessage:
    """Return the next part of the request body or, after it, wait for the disconnect."""
    while (message := self.poll_message()) is None:
        await self.stream.wait_for_state_change()
    return message


async def send(self: HttpCall, message: AsgiMessage) -> None:
    """Send a part of the response, and wait under backpressure."""
    if self.process_message(message):
        try:
            await drain(self.stream)
        except ClientDisconnected:
            pass  # receive() reports the disconnect
