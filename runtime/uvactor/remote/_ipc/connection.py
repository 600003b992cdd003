"""The protocol on one Unix socket, between one calling node and one export.

A frame is a 4-byte big-endian length followed by a MessagePack map from integer keys to payloads, so one
call to msgspec encodes or decodes all the entries of an event loop iteration.

    key     client to server        server to client
    id      a call                  its reply
    -id     cancels the call id
    0                               HELLO first; GOAWAY and a `Termination` last

The client writes nothing before HELLO, so calls on a connection that was never accepted are known to be
undelivered. The server answers every call that it has read before it sends GOAWAY, and ignores later ones,
so the calls that are unanswered at GOAWAY are undelivered too.
"""

import asyncio
import logging
from collections.abc import Callable
from typing import Final, cast

from msgspec import DecodeError
from msgspec.msgpack import Decoder, decode, encode

from uvactor import ActorStopped, State

from .._admission import Peer, ReplyBuffer
from .._call import Call
from .._errors import Unreachable
from .._protocol import Termination
from .._rpc_client import RpcClient
from .._rpc_server import Export

logger: Final = logging.getLogger("uvactor.remote")

# 64 MiB of data, and an allowance for the encoding around it.
MAX_PAYLOAD_SIZE: Final = 64 * 2**20 + 1024
_TARGET_FRAME_SIZE: Final = 256 * 2**10
_MAX_FRAME_SIZE: Final = 2 * MAX_PAYLOAD_SIZE
_HEADER_SIZE: Final = 4
_CONTROL_KEY: Final = 0
_HELLO: Final = b"uvactor-ipc/1"
_GOAWAY: Final = b"!"
_CANCEL: Final = b"c"
# How long a server waits after GOAWAY for the client to read the remaining replies and disconnect.
_LINGER_TIMEOUT: Final = 30.0
_FRAME_DECODER: Final = Decoder(dict[int, bytes])


class FramedConnection(asyncio.Protocol):
    """Framing and write batching for both ends of a connection."""

    def __init__(self) -> None:
        self.unsent_entries: dict[int, bytes] = {}
        self._unsent_bytes = 0
        self._loop = asyncio.get_running_loop()
        self._transport: asyncio.Transport | None = None
        self._read_buffer = bytearray()
        self._is_writable = False
        self._is_flush_scheduled = False
        self._is_reading = False

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = cast(asyncio.Transport, transport)

    def data_received(self, data: bytes) -> None:
        buffer = self._read_buffer
        buffer.extend(data)
        self._is_reading = True
        try:
            while len(buffer) >= _HEADER_SIZE:
                frame_end = _HEADER_SIZE + int.from_bytes(buffer[:_HEADER_SIZE])
                if frame_end > _MAX_FRAME_SIZE:
                    raise DecodeError(f"frame of {frame_end} bytes exceeds the limit of {_MAX_FRAME_SIZE}")
                if len(buffer) < frame_end:
                    break
                entries = _FRAME_DECODER.decode(buffer[_HEADER_SIZE:frame_end])
                del buffer[:frame_end]
                self._handle_entries(entries)
        except DecodeError as error:
            logger.warning("closing IPC connection after invalid data: %s", error)
            self.abort()
        finally:
            self._is_reading = False
        self._flush_entries()

    def pause_writing(self) -> None:
        self._is_writable = False

    def resume_writing(self) -> None:
        self._is_writable = True
        self._schedule_flush()

    def abort(self) -> None:
        """Close the socket and discard unsent data."""
        self._is_writable = False
        if self._transport is not None:
            self._transport.abort()

    def has_unsent_data(self) -> bool:
        """Return whether any output is buffered in this process."""
        transport = self._transport
        return bool(self.unsent_entries) or (transport is not None and transport.get_write_buffer_size() > 0)

    def _queue_entry(self, key: int, payload: bytes, is_last_in_batch: bool) -> None:
        """Write an entry at the end of this read or loop iteration, or at once if `is_last_in_batch`."""
        self.unsent_entries[key] = payload
        self._unsent_bytes += len(payload)
        if self._is_reading:
            return
        if is_last_in_batch:
            self._flush_entries()
        elif not self._is_flush_scheduled:
            self._schedule_flush()

    def _schedule_flush(self) -> None:
        self._is_flush_scheduled = True
        self._loop.call_soon(self._run_scheduled_flush)

    def _run_scheduled_flush(self) -> None:
        self._is_flush_scheduled = False
        self._flush_entries()

    def _flush_entries(self) -> None:
        # Entries stay here while the socket is not writable, so that they can still be withdrawn.
        transport = self._transport
        while self.unsent_entries and self._is_writable and transport and not transport.is_closing():
            previous_size = self._unsent_bytes
            body = encode(self._take_frame_entries())
            transport.write(len(body).to_bytes(_HEADER_SIZE) + body)
            self._on_entries_written(previous_size - self._unsent_bytes)

    def _take_frame_entries(self) -> dict[int, bytes]:
        if self._unsent_bytes <= _TARGET_FRAME_SIZE:
            entries = self.unsent_entries
            self.unsent_entries = {}
            self._unsent_bytes = 0
            return entries
        entries = {}
        size = 0
        for key, payload in self.unsent_entries.items():
            entries[key] = payload
            size += len(payload)
            if size >= _TARGET_FRAME_SIZE:
                break
        for key in entries:
            del self.unsent_entries[key]
        self._unsent_bytes -= size
        return entries

    def _handle_entries(self, entries: dict[int, bytes]) -> None:
        raise NotImplementedError

    def _on_entries_written(self, byte_count: int) -> None:
        """Account for `byte_count` bytes of payloads that were passed to the socket."""


class ClientConnection(FramedConnection):
    """The calling end. It is used once: after a disconnect, the next call creates another."""

    def __init__(self, name: str, client: RpcClient, on_closed: Callable[[str], None]) -> None:
        super().__init__()
        self._name = name
        self._client = client
        self._on_closed = on_closed
        self._is_established = False
        self._is_closed = False

    def send_call(self, call: Call) -> None:
        """Write `call`: at once if it is the only one in flight, otherwise with the current batch."""
        self._queue_entry(call.id, call.payload, len(self._client.windows[self._name].in_flight_calls) == 1)

    def withdraw_call(self, call: Call) -> None:
        """Discard `call` if it is unsent; otherwise ask the server to cancel it."""
        if self.unsent_entries.pop(call.id, None) is None:
            self._queue_entry(-call.id, _CANCEL, False)
        else:
            self._unsent_bytes -= len(call.payload)

    def connection_lost(self, exc: Exception | None) -> None:
        if not self._is_established:
            self.fail_connect("the exporting process closed its socket")
            return
        reason = f"the connection to {self._name!r} was lost"
        self._close_connection(reason, State.FAILED, Unreachable(reason), may_be_handled=True)

    def fail_connect(self, cause: str) -> None:
        """Fail the calls and watches of a connection that could not be established."""
        reason = f"{self._name!r} is not exported ({cause})"
        self._close_connection(reason, State.FAILED, ActorStopped(reason), may_be_handled=False)

    def _handle_entries(self, entries: dict[int, bytes]) -> None:
        client = self._client
        for key, payload in entries.items():
            if key != _CONTROL_KEY:
                client.receive_reply(key, payload)
            elif payload == _HELLO:
                self._is_established = self._is_writable = True
            elif payload.startswith(_GOAWAY):
                termination = decode(payload[1:], type=Termination)
                reason = f"{self._name!r} is no longer exported"
                self._close_connection(
                    reason, termination.state, termination.create_error(), may_be_handled=False
                )
            else:
                self.fail_connect(f"expected protocol {_HELLO!r}, received {payload[:40]!r}")

    def _close_connection(
        self, reason: str, state: State, error: BaseException | None, may_be_handled: bool
    ) -> None:
        if self._is_closed:
            return
        self._is_closed = True
        self.abort()
        self._on_closed(self._name)
        self._client.watches.notify_watchers(self._name, state, error)
        self._client.fail_calls(
            self._name, reason, lambda call: may_be_handled and call.id not in self.unsent_entries
        )


class ServerConnection(FramedConnection):
    """The exporting end. It is a member of `open_connections` while its socket is open."""

    def __init__(self, export: Export, open_connections: set[ServerConnection]) -> None:
        super().__init__()
        self.export = export
        self._open_connections = open_connections
        self._peer = Peer(ReplyBuffer(), self._write_reply)
        self._linger_timer: asyncio.TimerHandle | None = None

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        super().connection_made(transport)
        if not self.export.is_accepting:
            self.abort()
            return
        self._open_connections.add(self)
        self._is_writable = True
        self._queue_entry(_CONTROL_KEY, _HELLO, True)
        self._peer.reply_buffer.size = 0  # HELLO is not a reply

    def connection_lost(self, exc: Exception | None) -> None:
        self._open_connections.discard(self)
        self._is_writable = False
        if self._linger_timer is not None:
            self._linger_timer.cancel()
        for call_id in list(self._peer.pending_calls):
            self._peer.cancel_call(call_id)

    def send_goaway(self, termination: Termination, lingering_connections: set[ServerConnection]) -> None:
        """Send `termination` after the queued replies, and stay in `lingering_connections` until the client closes.

        Closing first could fail a concurrent write by the client, which would then discard unread replies.
        """
        self._open_connections = lingering_connections
        lingering_connections.add(self)
        self._linger_timer = self._loop.call_later(_LINGER_TIMEOUT, self.abort)
        self._queue_entry(_CONTROL_KEY, _GOAWAY + encode(termination), True)

    def _handle_entries(self, entries: dict[int, bytes]) -> None:
        if self._linger_timer is not None:
            return
        export = self.export
        peer = self._peer
        for key, payload in entries.items():
            if key > 0:
                export.receive_call(peer, key, payload)
            else:
                peer.cancel_call(-key)

    def _write_reply(self, call_id: int, payload: bytes) -> None:
        self._queue_entry(call_id, payload, not self._peer.pending_calls)

    def _on_entries_written(self, byte_count: int) -> None:
        self._peer.reply_buffer.release_bytes(byte_count)
