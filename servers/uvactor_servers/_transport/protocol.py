"""`BaseProtocol`: the asyncio protocol that joins one socket to one actor.

States
------

    accepted --connection_made--> open --close--> closing --connection_lost--> lost
                                    |                ^
                                    +-----abort------+

accepted  The TLS handshake is in progress. A plain-text connection leaves this state immediately.
open      `is_connected`. Input goes to the subclass, and output to the transport.
closing   `is_closing`. Buffered output drains, new output is dropped, and input is discarded.
lost      `is_lost`. The socket is closed. The actor may still be running a handler, so the connection
          remains in its `ConnectionManager` until the actor has terminated too.

Three flags are independent of the state: `is_eof` (the peer has closed its sending side), `is_read_paused`
and `is_write_paused`.

Events
------

A subclass buffers what `handle_input` receives and does all its work in `process_pending`, which this class
calls after every other event that can unblock work: end-of-file, a drained write buffer, a new time slice,
the loss of the connection. `process_pending` inspects the current state and not the event, so a redundant
call is harmless. Coroutines work the same way: they loop on `wait_for_state_change` until their condition
holds.

Handlers run inline, inside `process_pending`, and what they do can call it again. `is_coalescing_writes` is
set for the duration of the outer call. It makes the nested call return immediately, and it lets all
responses to one read share one system call.

Output and backpressure
-----------------------

    write() -> _output -> flush() -> [WriteBuffer, while the peer is slow] -> transport -> kernel

The transport calls `pause_writing` when the peer reads too slowly. The subclass then stops dispatching
input, its input buffer fills, it calls `set_reading_paused`, and TCP flow control blocks the peer. A
producer that is not driven by input awaits `drain` whenever `should_drain` returns True.

Closing
-------

Closing a socket that has unread input makes the kernel send RST, which can destroy a response that the
peer has not read yet. If the peer may still be sending, `close(linger=True)` therefore sends FIN only, and
discards input until the peer closes, becomes idle, or exceeds the linger timeout in `timeouts.py`.
"""

# Compiled by mypyc.

import asyncio
import logging
import socket
import time
from collections.abc import Callable
from typing import Any, Final, cast

from uvactor import Ref, State, Terminated
from uvactor.lowlevel import request_kill, start_actor

from .connection_manager import ConnectionManager
from .notifier import ChangeNotifier
from .sockets import Address, set_reset_on_close, shut_down_socket
from .timeouts import TimeoutTracker, check_linger_timeout, check_write_timeout
from .write_buffer import MAX_WRITE_SIZE, WriteBuffer

log: Final = logging.getLogger("uvactor.servers")

# Reading pauses while this much input is buffered for the application.
INPUT_HIGH_WATER: Final = 64 * 1024
# Coalesced writes are flushed when they reach this size.
_MAX_COALESCED_SIZE: Final = 64 * 1024
_MAX_CONCATENATED_SIZE: Final = 1024
# Chunks of this average size are passed to writev(), because joining them would cost more.
_MIN_VECTORED_CHUNK_SIZE: Final = 4 * 1024
# Output of this size is flushed immediately, while it is in the CPU cache. Less goes to the `IoBatcher`.
_MAX_BATCHED_SIZE: Final = 8 * 1024
# One read can contain thousands of requests, lines or frames, and a producer whose peer reads fast enough
# never blocks. Both yield to the loop after this many seconds, as actors do.
_TIME_SLICE: Final = 0.001

_NO_TRANSPORT: Final = asyncio.Transport()
_get_time: Final = time.monotonic


class BaseProtocol:
    """The transport-level state of one connection. A subclass implements an application protocol."""

    def __init__(self, manager: ConnectionManager, sock: socket.socket, peer: Address | None) -> None:
        self.manager = manager
        self.sock = sock
        self.peer = peer
        self.transport: asyncio.Transport = _NO_TRANSPORT
        self.ref: Ref[Any, Any] | None = None  # the connection's actor, until it terminates
        self.timeout = TimeoutTracker()
        self.notifier = ChangeNotifier()
        self.exceeds_concurrency_limit = False
        self.is_connected = False
        self.is_closing = False
        self.is_lost = False
        self.is_eof = False
        self.is_read_paused = False
        self.is_write_paused = False
        self.is_coalescing_writes = False
        self.is_yielding = False  # the time slice has expired, and `process_pending` is scheduled
        self.is_flush_scheduled = False  # by the `IoBatcher`
        self.deferred_input = b""  # that the `IoBatcher` has postponed
        self._is_orphaned = False  # lost, while its actor is still working
        self.is_in_read = False
        self.is_lingering = False
        self._local_address: tuple[str, int | None] | None = None
        self._transport_write: Callable[[bytes | bytearray | memoryview], None] = self.transport.write
        self._output = b""  # small writes are concatenated, which is faster than joining a list
        self._output_chunks: list[bytes] | None = None  # replaces `_output` once that is large
        self._output_size = 0
        self._write_buffer: WriteBuffer | None = None
        self._slice_batch_number = -1
        self._slice_deadline = 0.0

    # Methods for subclasses to implement.

    def spawn_actor(self) -> None:
        """Spawn the connection's actor and assign it to `ref`."""
        raise NotImplementedError

    def handle_input(self, data: bytes) -> None:
        """Buffer or process `data` from the peer."""
        raise NotImplementedError

    def process_pending(self) -> None:
        """Do all work that the current state allows."""
        raise NotImplementedError

    def on_actor_terminated(self, state: State) -> None:
        """Close the connection after its actor has terminated in `state`."""
        raise NotImplementedError

    def is_handler_running(self) -> bool:
        """Return True if the actor has input of this connection left to handle."""
        return False

    def disable_keep_alive(self) -> None:
        """Tell the peer, if the protocol can, that the server has begun to shut down."""

    def shutdown(self) -> None:
        """Finish the work in flight, then close."""
        raise NotImplementedError

    def check_protocol_timeouts(self, now: float) -> None:
        """Enforce the application protocol's timeouts. Called periodically while open and writable."""

    # The asyncio protocol interface.

    def connection_made(self, transport: asyncio.Transport) -> None:
        self.transport = transport
        self._transport_write = transport.write
        self.is_connected = True
        if self.is_closing:
            transport.abort()
            return
        try:
            self.spawn_actor()
        except Exception:
            log.exception("closing connection from %s: failed to spawn its actor", self.peer)
            self.abort()
        ref = self.ref
        if ref is not None:
            ref.add_watcher(self._handle_actor_termination)
            start_actor(ref)  # otherwise the first read would wait for the dispatcher

    def replace_transport(self, transport: asyncio.Transport) -> None:
        """Continue on `transport`, which is reading, in place of an `InitialTransport`."""
        self.transport = transport
        self._transport_write = transport.write
        self.is_read_paused = False  # the next read pauses it again if necessary

    def data_received(self, data: bytes) -> None:
        self.manager.io_batcher.schedule_read(self, data)

    def process_deferred_input(self) -> None:
        data = self.deferred_input
        if len(data):
            self.deferred_input = b""
            self.process_input(data)

    def process_input(self, data: bytes) -> None:
        """Pass `data` to the subclass now. An exception aborts this connection, and no other in its batch."""
        if self.is_closing:
            self.timeout.reset()
            return
        batcher = self.manager.io_batcher
        batcher.open_batch()
        self.is_in_read = True
        try:
            self.handle_input(data)
        except Exception:
            log.exception("closing connection from %s: internal error", self.peer)
            self.kill()
        self.is_in_read = False
        if batcher.flush_if_due():
            self.manager.poller.poll_if_due()

    def eof_received(self) -> bool:
        self.process_deferred_input()
        self.is_eof = True
        if self.manager.is_tls:
            self.is_closing = True  # a TLS transport has no half-close, and is closing itself
        elif self.is_lingering and self._write_buffer is None:
            self.transport.close()
        self.notifier.notify_all()
        self.process_pending()
        return not self.manager.is_tls

    def connection_lost(self, error: Exception | None) -> None:
        if self.is_lost:
            return
        self.is_closing = self.is_lost = True
        self.is_write_paused = False
        self._write_buffer = None
        self.manager.open_connections -= 1
        self.notifier.notify_all()
        if self.ref is None:
            self.manager.remove_connection(self)
            return
        if self.is_handler_running():
            self._count_as_orphan()
        self.process_pending()

    def _count_as_orphan(self) -> None:
        if not self._is_orphaned:
            self._is_orphaned = True
            self.manager.orphan_count += 1

    def pause_writing(self) -> None:
        self.is_write_paused = True

    def resume_writing(self) -> None:
        self.timeout.unsent_size = -1
        # Deferred, because the transport calls this from inside its own write, which is not reentrant.
        self.manager.loop.call_soon(self._resume_output)

    def _resume_output(self) -> None:
        if self.is_lost:
            return
        self.is_write_paused = False
        if self._write_buffer is not None:
            self._send_write_buffer(self._write_buffer)
        if not self.is_write_paused:
            self.notifier.notify_all()
            self.process_pending()

    def _handle_actor_termination(self, terminated: Terminated) -> None:
        self.ref = None
        self.on_actor_terminated(terminated.state)
        if self._is_orphaned:
            self.manager.orphan_count -= 1
        if self.is_lost:
            self.manager.remove_connection(self)

    # Input and scheduling.

    def get_local_address(self) -> tuple[str, int | None] | None:
        """Return the server's address and port on this connection, or a Unix socket's path and None."""
        if self._local_address is None:
            address = self.transport.get_extra_info("sockname")
            self._local_address = address[:2] if isinstance(address, tuple) else (address, None)
        return self._local_address

    def yield_if_time_slice_expired(self) -> None:
        """Set `is_yielding` until the next loop iteration if this connection has used its time slice.

        Call this after each request, line or frame that more input follows.
        """
        if not self.is_yielding and self._is_time_slice_expired():
            self.is_yielding = True
            self.manager.loop.call_soon(self._resume_after_yield)

    def _is_time_slice_expired(self) -> bool:
        """Return True if this connection has run for too long. The first call in an iteration starts the slice."""
        batcher = self.manager.io_batcher
        batcher.open_batch()
        if self._slice_batch_number == batcher.batch_number:
            return _get_time() >= self._slice_deadline
        self._slice_batch_number = batcher.batch_number
        self._slice_deadline = _get_time() + _TIME_SLICE
        return False

    def _resume_after_yield(self) -> None:
        self.is_yielding = False
        self.process_pending()

    def set_reading_paused(self, is_paused: bool) -> None:
        if is_paused != self.is_read_paused and not self.is_closing:
            self.is_read_paused = is_paused
            if is_paused:
                self.transport.pause_reading()
            else:
                self.transport.resume_reading()
            if self.manager.is_tls:
                if is_paused:
                    self._limit_tls_read_ahead()
                else:
                    self.manager.loop.call_soon(self._limit_tls_read_ahead)  # after its buffer is delivered

    def _limit_tls_read_ahead(self) -> None:
        # A paused TLS transport reads ahead, and uvloop's discards that data if it reaches end-of-file.
        if not self.is_lost and not self.transport.is_closing():
            cast(Any, self.transport).set_read_buffer_limits(1 if self.is_read_paused else None)

    def wait_for_state_change(self) -> asyncio.Future[None]:
        """Return a future that resolves at the next state change. The caller rechecks its condition."""
        return self.notifier.create_waiter()

    # Output.

    def write(self, data: bytes) -> None:
        """Append `data` to the output, which is sent at the next flush or when it reaches 64 KiB."""
        self.append_output(data)
        if self._output_size >= _MAX_COALESCED_SIZE:
            self.flush()

    def append_output(self, data: bytes) -> None:
        """Like `write`, but never flush. A call of `write` must follow."""
        size = len(data)
        if size == 0 or self.is_closing:
            return
        if self._output_size == 0:
            self._output = data
        elif self._output_chunks is not None:
            self._output_chunks.append(data)
        elif self._output_size + size <= _MAX_CONCATENATED_SIZE:
            self._output += data
        else:
            self._output_chunks = [self._output, data]
        self._output_size += size

    def schedule_flush(self) -> None:
        """Send the output now, or with the current batch of writes."""
        if self._output_size == 0:
            return
        if self._output_size >= _MAX_BATCHED_SIZE and not self.is_flush_scheduled:
            self.flush()
            return
        batcher = self.manager.io_batcher
        batcher.schedule_flush(self)
        if not self.is_in_read:  # `process_input` does this itself
            batcher.flush_if_due()

    def defer_flush(self) -> None:
        """Send the output by the next loop iteration. Use this when more output is likely to follow."""
        self.manager.io_batcher.defer_flush(self)

    def stop_coalescing_writes(self) -> None:
        self.is_coalescing_writes = False
        self.schedule_flush()

    def flush(self) -> None:
        """Pass the output to the transport, or to the write buffer if the transport is paused."""
        size = self._output_size
        if size == 0:
            return
        data, chunks = self._output, self._output_chunks
        self._output = b""
        self._output_chunks = None
        self._output_size = 0
        if self.is_closing:
            return
        if size > MAX_WRITE_SIZE or self.is_write_paused:
            self._buffer_output(chunks or [data])
        elif chunks is None:
            self._transport_write(data)
        elif size >= _MIN_VECTORED_CHUNK_SIZE * len(chunks) and not self.manager.is_tls:
            self.transport.writelines(chunks)
        else:
            self._transport_write(b"".join(chunks))

    def _buffer_output(self, chunks: list[bytes]) -> None:
        buffer = self._write_buffer
        if buffer is None:
            buffer = self._write_buffer = WriteBuffer()
        for chunk in chunks:
            buffer.append(chunk)
        self._send_write_buffer(buffer)

    def _send_write_buffer(self, buffer: WriteBuffer) -> None:
        while buffer.size and not self.is_write_paused:
            if self.transport.is_closing():
                self.is_closing = True
                return
            self._transport_write(buffer.pop_chunk())
        if not buffer.size:
            self._write_buffer = None
            if self.is_closing:
                self._close_transport()

    def get_write_buffer_size(self) -> int:
        return 0 if self._write_buffer is None else self._write_buffer.size

    def should_drain(self) -> bool:
        """Return True if a producer that has just written must await `drain`."""
        return self.is_write_paused or self.is_closing or self._is_time_slice_expired()

    # Closing.

    def close(self, linger: bool) -> None:
        """Send the buffered output, then close. Pass `linger=True` if the peer may still be sending."""
        if self.is_closing:
            return
        if not self.is_connected:
            self.abort()
            return
        self.flush()
        self.set_reading_paused(False)
        self.is_closing = True
        self.is_lingering = linger
        self.notifier.notify_all()
        if self._write_buffer is None:
            self._close_transport()

    def _close_transport(self) -> None:
        if self.transport.is_closing():
            return
        if self.is_lingering and not self.is_eof and not self.manager.is_tls:
            self.transport.write_eof()
        else:
            self.transport.close()

    def abort(self) -> None:
        """Close immediately. If that discards output, send RST, so that the peer detects the truncation."""
        self.is_closing = True
        if not self.is_connected:
            shut_down_socket(self.sock, socket.SHUT_RDWR)  # fails the TLS handshake in progress
        elif not self.is_lost:
            if self._output_size or self._write_buffer is not None or self._has_transport_output():
                set_reset_on_close(self.sock, True)
            self.transport.abort()

    def _has_transport_output(self) -> bool:
        # A TLS transport whose socket has been closed no longer has a buffer to ask about.
        return self.sock.fileno() >= 0 and self.transport.get_write_buffer_size() > 0

    def reset(self) -> None:
        """Abort with RST, which the peer cannot mistake for an orderly close."""
        if not self.is_lost:
            set_reset_on_close(self.sock, True)
        self.abort()

    def kill(self) -> None:
        """Abort the connection and cancel its actor's handler."""
        self.flush()
        self.abort()
        if self.ref is not None:
            request_kill(self.ref)

    # Timeouts.

    def check_timeouts(self, now: float) -> None:
        """Enforce the timeout of the current state. The `ConnectionManager` calls this periodically."""
        if not self.is_connected:
            return
        if self.is_lost:
            if self.ref is not None:
                self._count_as_orphan()  # for example, by a slow `on_stop`
        elif self.is_write_paused or (self.is_closing and self._has_transport_output()):
            self.timeout.reset()
            check_write_timeout(self, now)
        elif self.is_closing:
            check_linger_timeout(self, now)
        else:
            self.check_protocol_timeouts(now)

    def is_reset_by_peer(self) -> bool:
        """Return True if the socket has an error, which a transport detects only when it reads or writes."""
        return self.transport.is_closing() or bool(self.sock.getsockopt(socket.SOL_SOCKET, socket.SO_ERROR))
