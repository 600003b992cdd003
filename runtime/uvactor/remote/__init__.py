"""Actors across processes and machines.

The package has two layers. The RPC layer numbers calls, encodes messages, applies backpressure and
matches replies to calls. A transport, defined in `_transport`, carries the encoded payloads and detects
failures: `_nats` through a broker, `_ipc` through Unix sockets.

    RemoteRef -> RpcClient -> SendWindow -> transport -> Export -> Peer -> mailbox

Delivery is at most once. No payload is retransmitted and every call is acknowledged, so a lost message
is always reported to its sender.
"""

from ._cluster import Cluster
from ._connect import connect
from ._errors import BadMessage, NotDelivered, RemoteError, Unreachable
from ._ref import RemoteRef

__all__ = ["BadMessage", "Cluster", "NotDelivered", "RemoteError", "RemoteRef", "Unreachable", "connect"]
