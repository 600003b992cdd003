"""The exporting side of the RPC layer: decodes calls, submits them to the actor and encodes the replies."""

import time
from typing import Any, Final
from uuid import uuid4

from msgspec.msgpack import Decoder

from uvactor import ActorStopped, ActorSystem, MailboxFull, Ref
from uvactor.lowlevel import PendingRequest, report_dead_letter, submit_request

from ._admission import Peer
from ._errors import BadMessage, Unreachable
from ._protocol import (
    ASK,
    SEND,
    SUCCESS,
    TELL,
    decode_payload,
    encode_failure,
    encode_payload,
    validate_name,
)
from ._send_window import MAX_IN_FLIGHT_BYTES, MAX_IN_FLIGHT_CALLS
from ._transport import Transport

# A send window bounds the calls of one node. These limits bound the calls of all nodes that wait outside
# one mailbox, because it is full or because their peer is paused.
MAX_WAITING_CALLS: Final = 4 * MAX_IN_FLIGHT_CALLS
MAX_WAITING_BYTES: Final = 4 * MAX_IN_FLIGHT_BYTES


class Export:
    """An actor that other nodes can call by name."""

    def __init__(
        self,
        system: ActorSystem,
        transport: Transport,
        ref: Ref[Any, Any],
        name: str,
        decoder: Decoder[object],
        is_group: bool,
    ) -> None:
        validate_name(name)
        self.system = system
        self.transport = transport
        self.ref = ref
        self.name = name
        self.decoder = decoder
        self.is_group = is_group
        self.id = f"{time.time_ns():020}-{uuid4().hex}"  # sorts by creation time
        self.is_accepting = True
        self.pending_calls: dict[InboundCall, None] = {}  # an ordered set
        self.waiting_call_count = 0
        self.waiting_bytes = 0

    def receive_call(self, peer: Peer, call_id: int, payload: bytes) -> None:
        """Submit a call from `peer` to the actor, or queue it if `peer` is paused."""
        call = InboundCall(self, peer, call_id, payload)
        self.pending_calls[call] = None
        peer.pending_calls[call_id] = call
        if not self.is_accepting:
            call.send_failure(ActorStopped(f"{self.name!r} is no longer exported"), is_started=False)
        elif not peer.is_paused():
            call.submit_message()
        elif call.start_waiting():
            peer.queue_call(call)

    def abort_calls(self) -> None:
        """Answer every pending call with an error that says whether its handler had started."""
        self.is_accepting = False
        for call in list(self.pending_calls):
            is_started = call.request is not None and call.request.is_started
            call.withdraw_request()
            reason = f"{self.name!r} is no longer exported"
            if is_started:
                call.send_failure(
                    Unreachable(f"{reason}; the message may have been handled"), is_started=True
                )
            else:
                call.send_failure(ActorStopped(reason), is_started=False)


class InboundCall:
    """A call that this node has received and not yet answered."""

    def __init__(self, export: Export, peer: Peer, call_id: int, payload: bytes) -> None:
        self.export = export
        self.peer = peer
        self.id = call_id
        self.payload = payload
        self.request: PendingRequest | None = None
        self._is_waiting = False
        self._is_finished = False

    def submit_message(self) -> None:
        """Decode the message and pass it to the actor. The reply may be sent before this returns."""
        export = self.export
        kind = self.payload[:1]
        message: object = self.payload
        self._stop_waiting()
        try:
            if kind not in (ASK, TELL, SEND):
                raise BadMessage(f"export {export.name!r} received a call of unknown kind {kind!r}")
            message = decode_payload(export.decoder, self.payload, "the message")
            if kind != ASK:
                self.peer.last_one_way_call_id = max(self.id, self.peer.last_one_way_call_id)
            if kind == TELL:
                export.ref.tell(message)
                self._send_reply(SUCCESS)
                return
            request = submit_request(export.ref, message, self._on_outcome, kind == ASK)
        except Exception as error:  # includes an exception from a pool's `key` function
            self._reject_message(message, error)
            return
        if not self._is_finished:
            self.request = request
            self.peer.has_submitted_calls = True
            if request.is_blocked:
                self.start_waiting()

    def start_waiting(self) -> bool:
        """Count this call against the export's limits on waiting calls. Past them, reject it and return False."""
        export = self.export
        if export.waiting_call_count >= MAX_WAITING_CALLS or export.waiting_bytes >= MAX_WAITING_BYTES:
            self.withdraw_request(report_dead_letter=False)
            error = MailboxFull(
                f"{export.waiting_call_count} calls ({export.waiting_bytes} bytes) are already waiting for "
                f"the mailbox of {export.name!r}"
            )
            self._reject_message(self.payload, error)
            return False
        self._is_waiting = True
        export.waiting_call_count += 1
        export.waiting_bytes += len(self.payload)
        return True

    def withdraw_request(self, report_dead_letter: bool = True) -> None:
        """Cancel the request to the actor, which skips the message unless its handler has started."""
        self._stop_waiting()
        request = self.request
        if request is not None:
            self.request = None
            request.cancel(report_dead_letter)

    def cancel_without_reply(self) -> None:
        """Withdraw the call without a reply, because its caller no longer waits for one."""
        self.withdraw_request()
        self._unregister_call()

    def send_failure(self, error: BaseException, is_started: bool) -> None:
        """Reply with `error`. `is_started` is False only if no handler has seen the message."""
        self._send_reply(encode_failure(error, not is_started))

    def _reject_message(self, message: object, error: Exception) -> None:
        kind = self.payload[:1]
        if kind not in (ASK, SEND):
            report_dead_letter(self.export.system, message, self.export.ref, str(error))
        if kind == TELL:
            self._send_reply(SUCCESS)  # otherwise the sender would report a second dead letter
        else:
            self.send_failure(error, is_started=False)

    def _on_outcome(self, value: object, error: BaseException | None, is_started: bool) -> None:
        # This runs before the actor handles its next message, so the reply is encoded before any later
        # message can mutate it.
        if error is not None:
            self.send_failure(error, is_started)
            return
        max_size = self.export.transport.max_payload_size
        try:
            payload = encode_payload(SUCCESS, value, max_size, "the reply")
            self.peer.reply_buffer.check_capacity(len(payload), max_size)
        except (BadMessage, Unreachable) as reply_error:
            self.send_failure(reply_error, is_started=True)
        else:
            self._send_reply(payload)

    def _send_reply(self, payload: bytes) -> None:
        if self._unregister_call():
            self.peer.send_reply(self.id, payload)

    def _unregister_call(self) -> bool:
        """Unregister the call. Return False if that has already happened."""
        if self._is_finished:
            return False
        self._is_finished = True
        self.request = None
        self._stop_waiting()
        del self.export.pending_calls[self]
        self.peer.remove_call(self.id)
        return True

    def _stop_waiting(self) -> None:
        if self._is_waiting:
            self._is_waiting = False
            self.export.waiting_call_count -= 1
            self.export.waiting_bytes -= len(self.payload)
