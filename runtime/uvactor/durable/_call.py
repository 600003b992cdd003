# Compiled by mypyc.
"""One request to the owner of a key, from its creation to its outcome."""

import asyncio
import math
from typing import Final, final

from ._encoding.tagged import encode_exception
from ._errors import OutcomeUnknown

# Kinds of request. The numbers are part of the protocol between nodes.
INVOKE: Final = 0  # `name` is the method
SUBSCRIBE: Final = 1
UNSUBSCRIBE: Final = 2
FIRE_ALARM: Final = 3  # `name` is the alarm; only from the owner itself
DEACTIVATE: Final = 4  # only from the owner itself

# Statuses, likewise.
RETURNED: Final = 0  # `result` is the encoded result
RAISED: Final = 1  # `result` is the encoded exception
REDIRECTED: Final = 2  # it certainly did not run, and may be sent again
UNKNOWN: Final = 3  # it may have committed; `result` is the encoded OutcomeUnknown


def create_failure(error: BaseException) -> tuple[int, bytes]:
    """Return the outcome of a call that failed with `error` outside the entity's own code."""
    return UNKNOWN if isinstance(error, OutcomeUnknown) else RAISED, encode_exception(error)


@final
class Call:
    """A request and its outcome. The outcome is set when the method ends, and delivered once it is on disk."""

    def __init__(
        self, kind: int, type_name: str, key: str, shard_index: int, name: str, payload: bytes
    ) -> None:
        self.kind = kind
        self.type_name = type_name
        self.key = key
        self.shard_index = shard_index
        self.name = name
        self.payload = payload
        self.idempotency_key: str | None = None
        self.is_nested = False  # made by an entity, whose own call can't end without it
        self.deadline = math.inf  # on the event loop's clock; past it, the call doesn't start
        self.timeout = 0.0  # as the caller gave it
        self.call_id = 0
        self.registry: dict[int, Call] | None = None  # which holds it by `call_id` until it is delivered
        self.node_id = -1  # to which it was sent, if that is another node
        self.reply: asyncio.Future[tuple[int, bytes]] | None = None  # from that node
        self.has_timer = False
        self.is_started = False  # the entity's method has been entered
        self.is_delivered = False
        self.status = REDIRECTED
        self.result = b""
        self.future: asyncio.Future[tuple[int, bytes]] | None = None  # only if someone has to wait

    def deliver(self) -> None:
        """Release the outcome to the caller."""
        self.is_delivered = True
        if self.registry is not None:
            self.registry.pop(self.call_id, None)
        future = self.future
        if future is not None and not future.done():
            future.set_result((self.status, self.result))

    def finish(self, status: int, result: bytes) -> None:
        """Set the outcome and deliver it, unless one has been delivered."""
        if not self.is_delivered:
            self.status = status
            self.result = result
            self.deliver()

    def withdraw(self) -> None:
        """Keep the call from starting, since its caller has left."""
        self.deadline = -math.inf

    def copy_request(self) -> Call:
        """Return a new call with the same request, for another attempt."""
        call = Call(self.kind, self.type_name, self.key, self.shard_index, self.name, self.payload)
        call.idempotency_key = self.idempotency_key
        call.is_nested = self.is_nested
        call.deadline = self.deadline
        call.timeout = self.timeout
        return call
