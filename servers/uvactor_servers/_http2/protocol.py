"""One HTTP/2 connection: moves bytes between the socket and ngh2, and ngh2's events to the streams.

    _unparsed --receive_data--> session --events--> streams --> scheduler --> application
    socket <--data_to_send-- session <--send_response, send_data-- streams <-------+

Both `receive_data` and `data_to_send` can close streams inside ngh2. Their events are always applied before
any handler runs, so a stream that is not `is_closing` is also open in ngh2.

A stream only submits output and calls `schedule_processing`. All responses of one loop iteration are then
serialized together and share one system call. Output stays in ngh2 while the socket is not writable.

What bounds a hostile client
----------------------------

Request bodies    One receive window for each stream, which reopens only as the application reads.
Responses         A stream stays open until its response is sent, or until `timeout_write` resets it.
Resets            ngh2 limits their rate, and the scheduler counts the handlers of reset streams.
Header blocks     ngh2 limits their decoded size and the number of CONTINUATION frames.
Control frames    More than `_MAX_CONTROL_FRAMES_PER_SECOND` ends the connection.
Unread output     Input can cause output, so only `_MAX_INPUT_WHILE_BLOCKED` is parsed while none can be sent.
"""

# Compiled by mypyc.

import socket
from contextvars import Context
from typing import Final, final

import ngh2

from uvactor import State
from uvactor.lowlevel import request_stop

from .._http.service import HttpService
from .._options import Options
from .._transport.protocol import INPUT_HIGH_WATER, BaseProtocol, log
from .._transport.sockets import Address
from .fields import parse_request, parse_trailers
from .scheduler import MAX_CONCURRENT_STREAMS, HandlerCounter, StreamScheduler
from .stream import NO_ERROR, RECEIVE_WINDOW_SIZE, Http2Stream

# ngh2 reopens a window after half of it is consumed. At twice the sum of the stream windows, unread streams
# can therefore never close the connection's window for the others.
_CONNECTION_WINDOW_SIZE: Final = 2 * MAX_CONCURRENT_STREAMS * RECEIVE_WINDOW_SIZE
_PARSE_CHUNK_SIZE: Final = 16 * 1024
_SEND_CHUNK_SIZE: Final = 64 * 1024
_MAX_INPUT_WHILE_BLOCKED: Final = 256 * 1024
_MAX_CONTROL_FRAMES_PER_SECOND: Final = 2000
_MAX_RESPONSE_HEAD_SIZE: Final = 1024 * 1024
_MIN_FRAME_SIZE_LIMIT: Final = 16 * 1024
_HPACK_FIELD_OVERHEAD: Final = 32
_ENHANCE_YOUR_CALM: Final = 0xB


@final
class Http2Protocol(BaseProtocol):
    def __init__(
        self, service: HttpService, handler_counter: HandlerCounter, sock: socket.socket, peer: Address | None
    ) -> None:
        super().__init__(service, sock, peer)
        self.service = service
        self.session = _create_session(service.options)
        self.scheduler = StreamScheduler(self, handler_counter)
        self.paused_streams: set[Http2Stream] = set()  # their producers wait for queued output to be sent
        self._streams: dict[int, Http2Stream] = {}  # those that are open in ngh2, by id
        self._unparsed = b""
        self._parse_offset = 0
        self._input_since_output = 0
        self._is_processing_scheduled = False
        self._has_received_request = False
        self._has_sent_body_data = False  # since the last timeout check
        self._control_frame_count = 0
        self._control_frame_period_start = 0.0
        self._empty_context = Context()

    def spawn_actor(self) -> None:
        self.ref = self.service.spawn_actor()

    def is_handler_running(self) -> bool:
        return self.scheduler.handler_count > 0

    # The processing loop.

    def handle_input(self, data: bytes) -> None:
        self._unparsed = self._unparsed[self._parse_offset :] + data if len(self._unparsed) else data
        self._parse_offset = 0
        self.process_pending()

    def schedule_processing(self) -> None:
        """Send the submitted output, and start waiting streams, by the next loop iteration."""
        if not self._is_processing_scheduled and not self.is_coalescing_writes:
            self._is_processing_scheduled = True
            self.service.loop.call_soon(self._run_scheduled_processing, context=self._empty_context)

    def _run_scheduled_processing(self) -> None:
        self._is_processing_scheduled = False
        self.process_pending()

    def process_pending(self) -> None:
        if self.is_coalescing_writes:
            return  # a nested call, from a handler that the loop below is running
        self.is_coalescing_writes = True
        scheduler = self.scheduler
        try:
            while not self.is_closing and not self.is_yielding:
                if scheduler.can_start_stream():
                    scheduler.start_next_stream()
                elif self._can_parse():
                    self._parse_input()
                else:
                    break
                if scheduler.can_start_stream() or len(self._unparsed):
                    self.yield_if_time_slice_expired()
            self._send_output()
        except ngh2.NGH2Error as error:
            # ngh2 has discarded the session, so it cannot send GOAWAY.
            log.info("closing HTTP/2 connection from %s: %s", self.peer, error)
            self.close(linger=True)
        finally:
            self.stop_coalescing_writes()
        self.set_reading_paused(len(self._unparsed) - self._parse_offset >= INPUT_HIGH_WATER)
        if self.is_eof and not self.is_yielding:
            self.close(linger=False)  # HTTP/2 has no use for a half-close, so this is a disconnect
        if self.is_closing:
            self._release_streams()

    # Input.

    def _can_parse(self) -> bool:
        return len(self._unparsed) > 0 and (
            not self.is_write_paused or self._input_since_output < _MAX_INPUT_WHILE_BLOCKED
        )

    def _parse_input(self) -> None:
        if self._parse_offset:
            self._send_output()  # acknowledgements must not accumulate in ngh2 during a long read
            if self.is_closing:
                return
        data = self._unparsed[self._parse_offset : self._parse_offset + _PARSE_CHUNK_SIZE]
        self._parse_offset += len(data)
        self._input_since_output += len(data)
        if self._parse_offset == len(self._unparsed):
            self._unparsed = b""
            self._parse_offset = 0
        self.session.receive_data(data)
        self._handle_events()
        if self._control_frame_count > _MAX_CONTROL_FRAMES_PER_SECOND:
            log.info(
                "closing HTTP/2 connection from %s: more than %d control frames in one second",
                self.peer,
                _MAX_CONTROL_FRAMES_PER_SECOND,
            )
            self._terminate_connection(_ENHANCE_YOUR_CALM)

    def _handle_events(self) -> None:
        for event in self.session.events():
            if isinstance(event, ngh2.RequestReceived):
                self._open_stream(event)
            elif isinstance(event, ngh2.StreamClosed):
                self._close_stream(event)
            elif isinstance(event, ngh2.DataReceived):
                self._streams[event.stream_id].receive_body(event.data, event.end_stream)
                if not event.data and not event.end_stream:
                    self._control_frame_count += 1
            elif isinstance(event, ngh2.TrailersReceived):
                self._receive_trailers(event)
            elif isinstance(event, ngh2.StreamReset):
                if event.stream_id in self._streams:
                    self._streams[event.stream_id].detach_application()
            elif isinstance(event, ngh2.ConnectionClosed):
                self.close(linger=True)
            elif not isinstance(event, ngh2.WindowUpdated):
                self._control_frame_count += 1

    def _open_stream(self, event: ngh2.RequestReceived) -> None:
        stream_id = event.stream_id
        request = parse_request(event.headers, not event.end_stream, self.service.options)
        stream = self._streams[stream_id] = Http2Stream(self, stream_id, request)
        self.scheduler.add_stream(stream)
        self._has_received_request = True
        self.timeout.reset()

    def _receive_trailers(self, event: ngh2.TrailersReceived) -> None:
        stream = self._streams[event.stream_id]
        error = parse_trailers(stream.request, event.headers, self.service.options)
        if error is not None:
            # The response is deferred, because a later event of this batch may already have closed the stream.
            stream.request.error = error
            self.service.loop.call_soon(stream.reject_request, error)
        else:
            stream.receive_body(b"", is_last=True)

    def _close_stream(self, event: ngh2.StreamClosed) -> None:
        stream = self._streams.pop(event.stream_id, None)
        if stream is None:  # ngh2 reset it as malformed
            self._control_frame_count += 1
            return
        if event.local_error is not None:
            log.error(
                "cannot send the response to %s: %s", stream.request.format_for_log(), event.local_error
            )
        stream.handle_close(event.error_code)

    # Output.

    def _send_output(self) -> None:
        queued_size = self.session.queued_body_size()
        while not self.is_write_paused and not self.is_closing:
            self._input_since_output = 0
            data = self.session.data_to_send(_SEND_CHUNK_SIZE)
            self.write(data)
            self._handle_events()
            if not data:
                break
            if len(data) == _SEND_CHUNK_SIZE:
                self.yield_if_time_slice_expired()
                if self.is_yielding:
                    break
        if self.session.queued_body_size() != queued_size:
            self._has_sent_body_data = True
        if len(self.paused_streams):
            for stream in [stream for stream in self.paused_streams if not stream.is_write_paused]:
                self.paused_streams.remove(stream)
                stream.notifier.notify_all()

    # Timeouts and termination.

    def check_timeouts(self, now: float) -> None:
        if now - self._control_frame_period_start >= 1.0:
            self._control_frame_period_start = now
            self._control_frame_count = 0
        super().check_timeouts(now)

    def check_protocol_timeouts(self, now: float) -> None:
        options = self.service.options
        if len(self._streams):
            self.timeout.reset()
            for stream in list(self._streams.values()):
                stream.check_timeouts(now, self._has_sent_body_data)
            self._has_sent_body_data = False
            return
        self.scheduler.stop_idle_actors()
        idle_timeout = options.timeout_keep_alive if self._has_received_request else options.timeout_head
        if self.timeout.has_expired("idle", now, idle_timeout):
            self._terminate_connection(NO_ERROR)

    def _terminate_connection(self, error_code: int) -> None:
        """Send GOAWAY and close, without waiting for open streams."""
        if not self.is_closing:
            self.session.terminate_connection(error_code)
            self.write(self.session.data_to_send())
            self.close(linger=True)
        self.schedule_processing()

    def disable_keep_alive(self) -> None:
        """Send a GOAWAY that stops the client from opening streams, but admits those in transit."""
        if not self.is_closing:
            self.session.send_shutdown_notice()
            self.process_pending()

    def shutdown(self) -> None:
        """Send the final GOAWAY. ngh2 reports `ConnectionClosed` after the last stream."""
        if not self.is_closing:
            self.session.send_goaway()
            for stream in list(self._streams.values()):
                stream.shutdown()
            self.process_pending()

    def _release_streams(self) -> None:
        """Tell the handlers that the connection is closing. Stop its actor once they have all finished."""
        streams = list(self._streams.values())
        self._streams.clear()
        self.paused_streams.clear()
        for stream in streams:
            stream.detach_application()
        self.scheduler.stop_idle_actors()
        if self.is_lost and self.ref is not None and not self.scheduler.has_actors():
            request_stop(self.ref)

    def on_actor_terminated(self, state: State) -> None:
        self.scheduler.kill_actors()
        self._terminate_connection(NO_ERROR)

    def kill(self) -> None:
        # The connection's actor stops after the others, so that shutdown waits for their clean-up.
        self.abort()
        self.scheduler.kill_actors()


def _create_session(options: Options) -> ngh2.Connection:
    # ngh2's header limits end the whole connection. They are set above the server's, which fail one stream.
    max_field_count = 4 * options.limit_request_fields + 256
    max_head_size = 2 * options.limit_request_head + max_field_count * _HPACK_FIELD_OVERHEAD
    configuration = ngh2.Configuration(
        auto_window_update=False,
        max_inbound_header_count=max_field_count,
        max_inbound_header_list_size=max_head_size,
        max_continuations=max(8, max_head_size // _MIN_FRAME_SIZE_LIMIT),
        max_send_header_block_length=_MAX_RESPONSE_HEAD_SIZE,
    )
    session = ngh2.Connection(ngh2.Role.SERVER, configuration)
    session.initiate_connection(
        {
            ngh2.Setting.MAX_CONCURRENT_STREAMS: MAX_CONCURRENT_STREAMS,
            ngh2.Setting.INITIAL_WINDOW_SIZE: RECEIVE_WINDOW_SIZE,
        }
    )
    session.set_local_window_size(_CONNECTION_WINDOW_SIZE)
    return session
