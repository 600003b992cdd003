"""The calling node's record of one tell, send or ask."""

import asyncio
from typing import TYPE_CHECKING, Any

from msgspec.msgpack import Decoder

if TYPE_CHECKING:
    from ._rpc_client import RpcClient


class Call(asyncio.Future[Any]):
    """One outgoing call, which is also the future of its reply.

    Subclassing `Future` saves an allocation per call, and lets `cancel` withdraw the message without a done
    callback, which would cost every call a pass through the event loop. `RpcClient` sets the attributes.
    """

    __slots__ = ("client", "confirmed_tick", "decoder", "id", "name", "payload", "tell_message")

    client: RpcClient
    id: int  # increases with each call that the node starts
    name: str
    payload: bytes
    decoder: Decoder[Any] | None  # for the reply to an ask
    tell_message: object  # set for a tell only, to report as a dead letter if the call fails
    confirmed_tick: int  # used by the NATS failure detector

    def cancel(self, msg: object = None) -> bool:
        """Cancel the future, and withdraw the message unless its handler has started."""
        if not super().cancel(msg):
            return False
        self.client.withdraw_call(self)
        return True
