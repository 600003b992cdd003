"""API for packages that are built on the RPC layer. Call it on the event loop's thread."""

import asyncio

from ._cluster import Cluster
from ._connect import connect_ipc
from ._protocol import ASK
from ._ref import RemoteRef

__all__ = ["connect_ipc", "get_max_message_size", "is_connected", "start_remote_ask"]


def start_remote_ask[R](ref: RemoteRef[R], message: object) -> asyncio.Future[R]:
    """Start an ask without a coroutine, Task or timeout, and return the future of its reply.

    The future receives every error that `RemoteRef.ask` raises, so it may already be done. Cancelling it
    withdraws the message unless its handler has started.
    """
    return ref._client.start_call(ref.name, ASK, message, ref._decoder)


def get_max_message_size(cluster: Cluster) -> int:
    """Return the size limit, in bytes, of a message or reply encoded as MessagePack."""
    return cluster._transport.max_payload_size - len(ASK)


def is_connected(cluster: Cluster) -> bool:
    """Return whether `cluster` is open and, on NATS, currently connected to a broker."""
    return cluster._transport.is_connected
