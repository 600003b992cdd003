"""The calling side of the RPC layer: call ids, reply correlation and failure reporting."""

import asyncio
import threading
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Final

from msgspec.msgpack import Decoder

from uvactor import ActorError, ActorSystem
from uvactor.lowlevel import report_dead_letter

from ._call import Call
from ._errors import (
    ActorStoppedNotDelivered,
    BadMessage,
    BadMessageNotDelivered,
    MailboxFullNotDelivered,
    Unreachable,
    UnreachableNotDelivered,
)
from ._protocol import SUCCESS, TELL, decode_failure, decode_payload, encode_payload
from ._send_window import SendWindow
from ._timeouts import CallTimeouts
from ._transport import Transport
from ._watch import WatchRegistry

_CLOSED_REASON: Final = "this node's connection is closed"


@dataclass(frozen=True)
class _DeadLetterTarget:
    name: str


class RpcClient:
    """Tracks every call that this node has started until it is answered, fails or is withdrawn."""

    def __init__(self, system: ActorSystem, transport: Transport) -> None:
        self.pending_calls: dict[int, Call] = {}
        self.windows: dict[str, SendWindow] = {}  # only for names that have pending calls
        self.timeouts = CallTimeouts()
        self.watches = WatchRegistry(transport)
        self._system = system
        self._transport = transport
        self._loop = asyncio.get_running_loop()
        self._thread_id = threading.get_ident()
        self._last_call_id = 0
        self._is_closed = False

    def check_thread(self) -> None:
        """Raise `RuntimeError` unless called on the event loop's thread."""
        if threading.get_ident() != self._thread_id:
            raise RuntimeError(
                "a RemoteRef can only be used on its event loop's thread; "
                "from another thread, use loop.call_soon_threadsafe(ref.tell, message)"
            )

    def start_call(self, name: str, kind: bytes, message: object, decoder: Decoder[Any] | None) -> Call:
        """Send `message` to `name`. A failure goes to the returned future, or to a dead letter for a tell.

        Raises `MailboxFull` for a tell if the send window is full, because a tell cannot wait.
        """
        self.check_thread()
        call = Call(loop=self._loop)
        call.client = self
        call.id = self._last_call_id = self._last_call_id + 1
        call.name = name
        call.decoder = decoder
        if kind == TELL:
            call.tell_message = message
        if self._is_closed:
            self._report_failure(call, ActorStoppedNotDelivered(f"cannot call {name!r}: {_CLOSED_REASON}"))
            return call
        try:
            call.payload = encode_payload(kind, message, self._transport.max_payload_size, "the message")
        except BadMessage as error:
            self._report_failure(call, BadMessageNotDelivered(str(error)))
            return call
        window = self.windows.get(name)
        if window is None:
            window = self.windows[name] = SendWindow(name, self._transport)
        elif kind == TELL and not window.has_capacity():
            raise MailboxFullNotDelivered(
                f"{len(window.in_flight_calls)} messages ({window.in_flight_bytes} bytes) to {name!r} are "
                "in flight; use `await ref.send(message)` to wait for capacity"
            )
        self.pending_calls[call.id] = call
        window.add_call(call)
        return call

    def receive_reply(self, call_id: int, payload: bytes) -> None:
        """Complete the call `call_id`. A reply to a call that is no longer pending is ignored."""
        call = self.pending_calls.get(call_id)
        if call is None:
            return
        self._remove_call(call)
        try:
            if not payload.startswith(SUCCESS):
                self._report_failure(call, decode_failure(payload))
            elif call.decoder is None:
                call.set_result(None)
            else:
                call.set_result(decode_payload(call.decoder, payload, "the reply"))
        except BadMessage as error:
            self._report_failure(call, error)

    def withdraw_call(self, call: Call) -> None:
        """Stop tracking a call whose caller was cancelled or timed out, and withdraw its message."""
        if call.id in self.pending_calls:
            if call.id in self.windows[call.name].in_flight_calls:
                self._transport.withdraw_call(call)
            self._remove_call(call)

    def fail_call(self, call: Call, error: ActorError) -> None:
        """Complete `call` with `error`, unless it is no longer pending."""
        if call.id in self.pending_calls:
            self._remove_call(call)
            self._report_failure(call, error)

    def fail_calls(self, name: str, reason: str, is_written: Callable[[Call], bool]) -> None:
        """Fail every call to `name`: with `Unreachable` if `is_written(call)`, otherwise as not delivered."""
        window = self.windows.pop(name, None)
        if window is None:
            return
        calls = [(call, is_written(call)) for call in window.in_flight_calls.values()]
        calls += [(call, False) for call in (window.waiting_calls or {}).values()]
        # Unregister all of them first: a dead-letter hook may start or cancel calls.
        for call, _ in calls:
            del self.pending_calls[call.id]
        undelivered_type = UnreachableNotDelivered if self._is_closed else ActorStoppedNotDelivered
        for call, was_written in calls:
            if was_written:
                self._report_failure(call, Unreachable(f"{reason}; the message may have been handled"))
            else:
                self._report_failure(call, undelivered_type(f"{reason}; the message was not delivered"))

    def close(self) -> None:
        """Fail every pending call and watch, and all later ones."""
        self._is_closed = True
        for name in list(self.windows):
            self.fail_calls(
                name,
                f"no reply from {name!r}: {_CLOSED_REASON}",
                lambda call: not self._transport.is_call_buffered(call),
            )
        self.watches.close(_CLOSED_REASON)

    def _remove_call(self, call: Call) -> None:
        del self.pending_calls[call.id]
        window = self.windows[call.name]
        window.remove_call(call)
        if not window.in_flight_calls:
            del self.windows[call.name]

    def _report_failure(self, call: Call, error: ActorError) -> None:
        if hasattr(call, "tell_message"):
            report_dead_letter(self._system, call.tell_message, _DeadLetterTarget(call.name), str(error))
        elif not call.done():
            call.set_exception(error)
