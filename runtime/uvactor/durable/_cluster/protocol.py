"""The messages between nodes. Each names the node that it is for, since an address outlives an eviction.

The reply to each is a (status, result) pair, as in `Call`.
"""

import msgspec


class Request(msgspec.Struct, array_like=True, tag=0, gc=False):
    """A `Call` on its way to the key's owner."""

    node_id: int
    call_id: int
    kind: int
    type_name: str
    key: str
    name: str
    payload: bytes
    idempotency_key: str | None
    is_nested: bool
    timeout: float  # the seconds that were left when it was sent


class Withdrawal(msgspec.Struct, array_like=True, tag=2):
    """The caller of a `Request` has been cancelled, so the call must not start."""

    node_id: int
    call_id: int


class Delivery(msgspec.Struct, array_like=True, tag=1):
    """Events for the feeds of a node. It is repeated with the same `sequence_number` until acknowledged."""

    node_id: int
    sender_id: int
    sequence_number: int
    events: list[tuple[int, bytes | None]]  # (feed id, event); None ends the feed


type Message = Request | Withdrawal | Delivery
