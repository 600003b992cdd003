"""Delivers a socket's input to a `Connection` actor, one message at a time."""

# Compiled by mypyc.

import socket
from collections.abc import Awaitable, Callable
from typing import Any, Final, cast, final

from uvactor import Ref, Scope, State
from uvactor.lowlevel import Port, current_actor, request_stop, stop_actor

from .._options import Options
from .._transport.connection_manager import ConnectionManager
from .._transport.protocol import INPUT_HIGH_WATER, BaseProtocol, log
from .._transport.sockets import Address
from .protocol_async import await_handler

_EOF: Final = "end of file"  # the message that stands for the peer's end-of-file
_PARTIAL_LINE: Final = "partial line"  # the message that stands for the input after the last LF
_CARRIAGE_RETURN: Final = 13


@final
class TcpService(ConnectionManager):
    """The connections of one TCP server, and the function that spawns their actors."""

    def __init__(
        self, actor_scope: Scope, options: Options, spawn_connection: Callable[[TcpProtocol], Ref[Any, Any]]
    ) -> None:
        super().__init__(actor_scope, options)
        self.spawn_connection = spawn_connection


@final
class TcpProtocol(BaseProtocol):
    """Buffers input while the actor is busy or the peer is not reading.

    The input stays out of the mailbox, so the buffer is bounded in bytes and the actor can still receive
    messages from other actors.
    """

    def __init__(self, service: TcpService, sock: socket.socket, peer: Address | None) -> None:
        super().__init__(service, sock, peer)
        self._service = service
        self._port: Port | None = None
        self._data_handler: Callable[[bytes], object] | None = None
        self._eof_handler: Callable[[], object] | None = None
        self._partial_line_handler: Callable[[bytes], object] | None = None
        self._splits_lines = False
        self._input = bytearray()
        self._input_size = 0
        self._search_offset = 0  # `_input` has no line terminator before this index
        self._is_handler_running = False  # or its message is in the mailbox
        self._is_eof_delivered = False
        self._is_shutting_down = False
        self._is_input_closed = False  # the actor receives no more input

    def spawn_actor(self) -> None:
        if self.exceeds_concurrency_limit:
            self.close(linger=False)
        else:
            self.ref = self._service.spawn_connection(self)

    def set_handlers(
        self,
        data_handler: Callable[[bytes], object],
        eof_handler: Callable[[], object],
        partial_line_handler: Callable[[bytes], object] | None,
    ) -> None:
        """Start to deliver input to the constructed actor, as lines if there is a `partial_line_handler`."""
        assert self.ref is not None
        self._data_handler = data_handler
        self._eof_handler = eof_handler
        self._partial_line_handler = partial_line_handler
        self._splits_lines = partial_line_handler is not None
        self._port = Port(self.ref, self._call_handler)
        self.process_pending()

    # From the socket to the actor.

    def handle_input(self, data: bytes) -> None:
        if self._is_input_closed or self._is_shutting_down:
            return
        if self._input_size or self._splits_lines or not self._can_deliver():
            self._input.extend(data)
            self._input_size += len(data)
            self._deliver_messages(None)
        else:
            self._deliver_messages(data)
        if len(data) >= INPUT_HIGH_WATER:
            self.yield_if_time_slice_expired()  # the transport repeats a read that filled its buffer

    def process_pending(self) -> None:
        self._deliver_messages(None)

    def _can_deliver(self) -> bool:
        is_blocked = self._is_handler_running or self.is_write_paused or self.is_yielding
        return not (is_blocked or self._is_input_closed or self._port is None)

    def _deliver_messages(self, message: object) -> None:
        """Deliver `message`, unless it is None, and then buffered input until the actor is busy."""
        if self.is_coalescing_writes:
            return  # a nested call, from a handler that the loop below is running
        self.is_coalescing_writes = True
        while self._can_deliver():
            if message is None:
                message = self._take_message()
            port = self._port
            if message is None or port is None:
                break
            self._is_handler_running = True
            port.deliver(message)
            message = None
            if self._input_size:
                self.yield_if_time_slice_expired()
        self.stop_coalescing_writes()
        self.set_reading_paused(self._input_size >= INPUT_HIGH_WATER and not self._can_deliver())

    def _take_message(self) -> object:
        """Return the next data, line or `_EOF`, or None. Stop the actor if no more input can arrive."""
        if self._input_size:
            message = self._take_line() if self._splits_lines else self._take_input(self._input_size, 0)
            if message is not None or self._is_input_closed:
                return message
        if self.is_eof and not self._is_eof_delivered:
            self._is_eof_delivered = True
            return _EOF
        if self.is_lost or self._is_shutting_down:
            self._stop_actor()
        return None

    def _take_line(self) -> object:
        newline_index = self._input.find(b"\n", self._search_offset)
        size = self._input_size if newline_index < 0 else newline_index
        if size and self._input[size - 1] == _CARRIAGE_RETURN:
            size -= 1
        limit = self.manager.options.limit_line
        if size > limit:
            log.warning("closing connection from %s: a line exceeds limit_line=%d bytes", self.peer, limit)
            self.close_and_stop_actor()
            return None
        if newline_index >= 0:
            return self._take_input(size, newline_index + 1 - size)
        if self.is_eof:
            return _PARTIAL_LINE
        self._search_offset = self._input_size
        return None

    def _take_input(self, size: int, terminator_size: int) -> bytes:
        data = bytes(self._input[:size])
        del self._input[: size + terminator_size]
        self._input_size -= size + terminator_size
        self._search_offset = 0
        return data

    def _call_handler(self, message: object) -> object:
        """Call the user's handler for `message`. Runs as the actor, which awaits a returned coroutine."""
        result: object = None
        if isinstance(message, bytes):
            if self._data_handler is not None:
                result = self._data_handler(message)
        elif message is _PARTIAL_LINE and self._partial_line_handler is not None:
            result = self._partial_line_handler(self._take_input(self._input_size, 0))
        elif self._eof_handler is not None:
            result = self._eof_handler()
        if result is not None and hasattr(result, "__await__"):
            return await_handler(self, cast(Awaitable[object], result))
        self.on_handler_complete()
        return None

    def is_handler_running(self) -> bool:
        return self._is_handler_running or self._input_size > 0

    def on_handler_complete(self) -> None:
        self._is_handler_running = False
        self.process_pending()

    # From the actor to the socket.

    def send_data(self, data: object) -> None:
        if not isinstance(data, bytes):
            if not isinstance(data, bytearray | memoryview):
                raise TypeError(f"write() takes bytes, not {type(data).__name__}")
            data = bytes(data)  # the caller may reuse its buffer
        if self.is_write_paused:
            self._enforce_output_limit()
        self.write(data)
        if not self.is_coalescing_writes:
            self.schedule_flush()

    def _enforce_output_limit(self) -> None:
        # Replies need no limit, because backpressure pauses the input that causes them. It cannot pause
        # other actors.
        is_reply = self._is_handler_running and current_actor() is self.ref
        limit = self.manager.options.limit_output
        if not is_reply and not self.is_closing and self.get_write_buffer_size() > limit:
            log.warning(
                "closing connection from %s: unsent output exceeds limit_output=%d bytes", self.peer, limit
            )
            self.abort()

    # Termination.

    def check_protocol_timeouts(self, now: float) -> None:
        # After end-of-file the transport stops reading, so it does not notice a reset or a keep-alive failure.
        if self.is_eof and self.is_reset_by_peer():
            self.abort()

    def close_and_stop_actor(self) -> None:
        self.close(linger=True)
        self._stop_actor()

    def shutdown(self) -> None:
        self._is_shutting_down = True
        self.process_pending()

    def _stop_actor(self) -> None:
        self._is_input_closed = True
        if self.ref is None:
            return
        if self.is_lost:
            stop_actor(self.ref)  # inline, so that connection churn cannot outpace the dispatcher
        else:
            request_stop(self.ref)

    def on_actor_terminated(self, state: State) -> None:
        self._is_input_closed = True
        self._port = self._data_handler = self._eof_handler = self._partial_line_handler = None
        self.close(linger=self._input_size > 0 or not self._is_shutting_down)


@final
class TcpProtocolFactory:
    """Creates the protocol of each connection of one TCP server."""

    def __init__(self, service: TcpService) -> None:
        self._service = service

    def __call__(self, sock: socket.socket, peer: Address | None) -> BaseProtocol:
        return TcpProtocol(self._service, sock, peer)
