"""The HTTP/2 client, on ngh2: by ALPN with TLS, and by prior knowledge without."""

# Compiled by mypyc.

from collections.abc import Callable

from ngh2 import Connection, NGH2Error, Role
from ngh2.events import ConnectionClosed, DataReceived, GoAwayReceived, ResponseReceived, StreamClosed

from ._client import Client, ClientError, ClientGroup, format_excerpt
from ._http_response import ResponseValidator
from ._traffic import Http

_INITIAL_WINDOW_SIZE_SETTING = 4
_WINDOW_SIZE = 1 << 24  # large enough that flow control doesn't limit the server


class Http2Client(Client):
    """Sends each batch of requests as concurrent streams."""

    def __init__(
        self,
        group: ClientGroup,
        traffic: Http,
        encode_request: Callable[[], tuple[list[tuple[bytes, bytes]], bytes]],
    ) -> None:
        super().__init__(group)
        self.encode_request = encode_request
        self.batch_size = traffic.pipeline
        self.reconnect = traffic.reconnect
        self.expected_body = traffic.expected_body
        self.session = _create_session()
        self.validators: dict[int, ResponseValidator] = {}
        self.has_received_settings = False
        self.has_received_goaway = False

    def send_request(self) -> None:
        self.pending_count = self.batch_size
        for _ in range(self.batch_size):
            headers, body = self.encode_request()
            stream_id = self.session.send_request(headers, end_stream=not body)
            if body:
                self.session.send_data(stream_id, body, end_stream=True)
            self.validators[stream_id] = ResponseValidator(self.group, self.expected_body)
        self.write(self.session.data_to_send())

    def on_data(self, data: bytes) -> int:
        if not self.has_received_settings:
            self._check_server_preface(data)
        try:
            self.session.receive_data(data)
            self.write(self.session.data_to_send())
        except NGH2Error as error:
            raise ClientError(f"wrong bytes: HTTP/2 protocol error ({error})") from None
        valid_count = 0
        for event in self.session.events():
            if isinstance(event, ResponseReceived):
                self.validators[event.stream_id].status = int(event.headers[0][1])  # :status is first
            elif isinstance(event, DataReceived):
                self.validators[event.stream_id].add_body_chunk(event.data)
            elif isinstance(event, StreamClosed):
                validator = self.validators.pop(event.stream_id)
                if event.error_code or not validator.status:
                    raise ClientError(f"connection lost: HTTP/2 stream reset with code {event.error_code}")
                self.pending_count -= 1
                if validator.finish_response():
                    valid_count += 1
            elif isinstance(event, (GoAwayReceived, ConnectionClosed)):
                if event.error_code:
                    raise ClientError(f"connection lost: HTTP/2 GOAWAY with code {event.error_code}")
                self.has_received_goaway = True
        if self.pending_count == 0 and (self.reconnect or self.has_received_goaway):
            if not self.reconnect:
                self.group.reconnect_count += 1
            self.close(reset=True)
            self.session = _create_session()
            self.has_received_settings = self.has_received_goaway = False
        return valid_count

    def on_eof(self) -> int:
        if not self.has_received_settings:
            raise ClientError("connection lost: closed before any HTTP/2 frame; check that HTTP/2 is enabled")
        return super().on_eof()

    def _check_server_preface(self, data: bytes) -> None:
        self.has_received_settings = True
        if data.startswith(b"HTTP/") or (self.tls is not None and self.tls.get_alpn_protocol() != "h2"):
            self.group.record_invalid_reply(format_excerpt(data))
            raise ClientError("wrong bytes: the server does not support HTTP/2")


def _create_session() -> Connection:
    session = Connection(Role.CLIENT)
    session.initiate_connection({_INITIAL_WINDOW_SIZE_SETTING: _WINDOW_SIZE})
    session.set_local_window_size(_WINDOW_SIZE)
    return session
