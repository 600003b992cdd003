"""The `HttpStream` of HTTP/2: one request and its response, with flow control in both directions.

Request body: the client may send one window of data, and gets more only as the application reads.
Response body: ngh2 queues it until the client's window opens. The producer is paused while that queue is full.
"""

# Compiled by mypyc.

import asyncio
from typing import TYPE_CHECKING, Final, final

from .._errors import HTTPError
from .._http.message import UNKNOWN_LENGTH, RequestMessage
from .._http.response_headers import ResponseHeaders
from .._http.stream import HttpStream
from .._transport.notifier import ChangeNotifier
from .._transport.protocol import log
from .._transport.timeouts import TimeoutTracker
from .fields import Field, append_response_fields

if TYPE_CHECKING:
    from .protocol import Http2Protocol

RECEIVE_WINDOW_SIZE: Final = 256 * 1024
NO_ERROR: Final = 0x0
_INTERNAL_ERROR: Final = 0x2
_CANCEL: Final = 0x8

_OUTPUT_HIGH_WATER: Final = 64 * 1024
# Each buffered chunk costs an object, so tiny DATA frames are merged after this many.
_MAX_CHUNK_COUNT: Final = 256
# Some clients read the response only after sending the whole body, so an unread body is discarded for this
# long before the stream is reset.
_MAX_DISCARD_TIME: Final = 5.0
_STATUS_VALUES: Final = [b"%d" % status for status in range(600)]


@final
class Http2Stream(HttpStream):
    """A request that shares its connection with others."""

    def __init__(self, protocol: Http2Protocol, stream_id: int, request: RequestMessage) -> None:
        super().__init__(protocol.service, protocol, request)
        self.stream_id = stream_id
        self.notifier = ChangeNotifier()
        self.is_handler_counted = False  # by the scheduler, against the stream limit
        self._protocol = protocol
        self._is_detached = False  # the application sees a disconnect, and its output is dropped
        self._is_output_ended = False  # END_STREAM has been submitted
        self._unacknowledged_size = 0
        self._chunk_count = 0
        self._written_size = 0
        self._previous_sent_size = 0  # at the last timeout check
        self._read_timeout = TimeoutTracker()
        self._write_timeout = TimeoutTracker()

    # State.

    @property
    def is_closing(self) -> bool:
        return self._is_detached or self.connection.is_closing

    @property
    def is_write_paused(self) -> bool:
        if self._written_size < _OUTPUT_HIGH_WATER or self.is_closing:
            return False
        return self._get_queued_size() >= _OUTPUT_HIGH_WATER

    def _get_queued_size(self) -> int:
        size: int = self._protocol.session.queued_body_size(self.stream_id)
        return size

    def wait_for_state_change(self) -> asyncio.Future[None]:
        if self.is_write_paused:
            self._protocol.paused_streams.add(self)
        return self.notifier.create_waiter()

    def flush(self) -> None:
        self._protocol.schedule_processing()

    def defer_flush(self) -> None:
        self._protocol.schedule_processing()

    # The request body.

    def receive_body(self, data: bytes, is_last: bool) -> None:
        request = self.request
        self._unacknowledged_size += len(data)
        if len(data):
            request.append_body(data)
            self._chunk_count += 1
            if request.is_body_discarded:
                self.on_body_consumed(len(data))
            else:
                self._read_timeout.reset()
                if self._chunk_count > _MAX_CHUNK_COUNT:
                    self._chunk_count = 0
                    request.merge_chunks()
        if is_last:
            request.is_complete = True
            request.expects_continue = False
        self.notifier.notify_all()

    def on_body_consumed(self, size: int) -> None:
        self._chunk_count = 0
        if self._unacknowledged_size and not self.connection.is_closing:
            # The application takes all buffered data at once, so nothing remains unread.
            self._protocol.session.acknowledge_received_data(self._unacknowledged_size, self.stream_id)
            self._unacknowledged_size = 0
            self._protocol.schedule_processing()

    # The response.

    def write_continue(self) -> None:
        self._protocol.session.send_informational_response(self.stream_id, [(b":status", b"100")])
        self._protocol.schedule_processing()

    def write_head(self, status: int, headers: ResponseHeaders, content_length: int) -> None:
        if self.is_closing:
            return
        header_list: list[Field] = [(b":status", _STATUS_VALUES[status])]
        if not headers.has_date:
            header_list.append((b"date", self.service.date))
        append_response_fields(header_list, self.service.extra_fields)
        append_response_fields(header_list, headers.fields)
        if content_length != UNKNOWN_LENGTH:
            header_list.append((b"content-length", str(content_length).encode()))
        self._is_output_ended = content_length == 0 or not self.has_response_body
        self._protocol.session.send_response(self.stream_id, header_list, end_stream=self._is_output_ended)

    def write_data(self, data: bytes) -> None:
        if not self.is_closing:
            self._written_size += len(data)
            self._protocol.session.send_data(self.stream_id, data)

    def write_end(self, trailers: ResponseHeaders | None) -> None:
        protocol = self._protocol
        if not self._is_output_ended and not self.is_closing:
            self._is_output_ended = True
            header_list: list[Field] = []
            if trailers is not None:
                append_response_fields(header_list, trailers.fields)
            if len(header_list):
                protocol.session.send_trailers(self.stream_id, header_list)
            else:
                protocol.session.end_stream(self.stream_id)
        self.on_body_consumed(0)
        # After an error, this is the server's response, and the handler may still be running.
        if self.request.error is None:
            protocol.scheduler.release_handler(self)
        self.notifier.notify_all()
        protocol.schedule_processing()

    def on_handler_finished(self) -> None:
        self._protocol.scheduler.release_handler(self)

    # Termination.

    def reject_request(self, error: HTTPError) -> None:
        """Respond with `error` in place of the application, which sees a disconnect."""
        self.request.error = error
        self.fail_request(error)
        self.detach_application()

    def abort_response(self) -> None:
        self._send_reset(_INTERNAL_ERROR)

    def _send_reset(self, error_code: int) -> None:
        if not self.connection.is_closing:
            self._protocol.session.reset_stream(self.stream_id, error_code)
            self._protocol.schedule_processing()
        self.detach_application()

    def handle_close(self, error_code: int) -> None:
        """React to the end of the stream, by END_STREAM in both directions or by a reset from either side."""
        self.on_body_consumed(0)  # returns unread data to the connection's window
        if error_code != NO_ERROR or not self._is_output_ended or not self.request.is_complete:
            self.detach_application()

    def detach_application(self) -> None:
        """Make the application see a disconnect."""
        if not self._is_detached:
            self._is_detached = True
            self.notifier.notify_all()
            self._protocol.scheduler.cancel_stream(self)

    # Timeouts.

    def check_timeouts(self, now: float, is_connection_sending: bool) -> None:
        """Enforce the body and write timeouts. `is_connection_sending` is true if any stream progressed."""
        options, request = self.service.options, self.request
        queued_size = self._get_queued_size()
        sent_size = self._written_size - queued_size
        # A stream whose own window is open may be waiting for streams that ngh2 sends first.
        is_queued_behind_others = (
            is_connection_sending and self._protocol.session.stream_remote_window_size(self.stream_id) > 0
        )
        has_sent_data = sent_size != self._previous_sent_size
        # A stream that has ended in both directions is still open only if its END_STREAM awaits the window.
        has_unsent_output = queued_size > 0 or (self._is_output_ended and request.is_complete)
        if not has_unsent_output or has_sent_data or is_queued_behind_others:
            self._previous_sent_size = sent_size
            self._write_timeout.reset()
        elif self._write_timeout.has_expired("window", now, options.timeout_write):
            log.info(
                "resetting HTTP/2 stream from %s: peer read no data for timeout_write=%g s (%d bytes unsent)",
                self.connection.peer,
                options.timeout_write,
                queued_size,
            )
            self._send_reset(_CANCEL)
            return

        if request.is_complete:
            return
        if self.is_finished:
            discard_time = min(options.timeout_body, _MAX_DISCARD_TIME)
            if not queued_size and self._read_timeout.has_expired("discard", now, discard_time):
                self._send_reset(NO_ERROR)
        elif self.connection.is_read_paused:
            self._read_timeout.reset()
        elif self._is_upload_blocked():
            if has_sent_data or queued_size or (request.expects_continue and self.status):
                self._read_timeout.reset()
            elif self._read_timeout.has_expired("unread body", now, options.timeout_unread_body):
                self.reject_request(self.report_unread_body())
        elif self._read_timeout.has_expired("request body", now, options.timeout_body):
            self.reject_request(HTTPError(408, "Timed out while reading the request body"))

    def _is_upload_blocked(self) -> bool:
        """Return True if the client may be unable to send body data until the application reads."""
        # ngh2 sends WINDOW_UPDATE after half a window is consumed, so less unread data leaves the window open.
        is_window_full = self._unacknowledged_size >= RECEIVE_WINDOW_SIZE // 2
        return is_window_full or self.request.expects_continue
