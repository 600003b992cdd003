"""The actor that other nodes send their requests and event deliveries to."""

from collections.abc import Callable

from uvactor import Actor

from .._call import INVOKE, REDIRECTED, RETURNED, Call
from .._hosting.host import Host
from .._keys import compute_shard_index
from .protocol import Delivery, Message, Withdrawal


class EntityEndpoint(Actor[Message, tuple[int, bytes] | None]):
    """Passes each request to its entity without waiting for it. The output gate sends the reply."""

    def __init__(
        self, host: Host, receive_delivery: Callable[[Delivery], None], request_refresh: Callable[[], None]
    ) -> None:
        self._host = host
        self._receive_delivery = receive_delivery
        self._request_refresh = request_refresh
        self._calls: dict[int, Call] = {}

    def receive(self, message: Message) -> tuple[int, bytes] | None:
        if isinstance(message, Delivery):
            self._receive_delivery(message)
            return RETURNED, b""
        if isinstance(message, Withdrawal):
            if withdrawn_call := self._calls.get(message.call_id):
                withdrawn_call.withdraw()
            return RETURNED, b""
        host = self._host
        key = message.key
        call = Call(
            message.kind, message.type_name, key, compute_shard_index(key), message.name, message.payload
        )
        call.idempotency_key = message.idempotency_key
        call.is_nested = message.is_nested
        call.deadline = host.get_loop_time() + message.timeout
        shard = host.find_shard(call) if message.node_id == host.lease.node_id else None
        if shard is not None and call.kind != INVOKE:
            host.publisher.change_feed(shard, call)
        elif shard is not None and host.get_activation(shard, call).ref.try_tell(call):
            call.future = self.context.defer_reply()
            call.call_id, call.registry = message.call_id, self._calls
            self._calls[message.call_id] = call
            return None
        if call.status == REDIRECTED:
            self._request_refresh()  # the sender may have a newer view
        return call.status, call.result
