"""The WebSocket echo and broadcast client, on the sans-I/O layer of `websockets`."""

# Compiled by mypyc.

from websockets.client import ClientProtocol
from websockets.frames import Frame, Opcode
from websockets.http11 import Response
from websockets.uri import WebSocketURI

from ._client import MAX_READ_SIZE, UNSOLICITED_DATA, Client, ClientError, ClientGroup, format_excerpt
from ._echo_client import PAYLOAD_COUNT, Payloads, create_mismatch_error
from ._traffic import Endpoint, Template, WebSocketEcho, encode_target, split_headers


class FrameCache:
    """Each payload serialized once in both directions, because framing costs as much as the server's work."""

    def __init__(self, size: int) -> None:
        self.messages = Payloads(size).messages
        self.client_frames = [Frame(Opcode.BINARY, message).serialize(mask=True) for message in self.messages]
        self.server_frames = [
            Frame(Opcode.BINARY, message).serialize(mask=False) for message in self.messages
        ]


class WebSocketClient(Client):
    """Sends binary messages, and compares every byte of each echo.

    Input that equals the expected frame needs no parsing. Anything else, such as a ping or a fragmented
    message, goes to the parser.
    """

    def __init__(
        self, group: ClientGroup, endpoint: Endpoint, traffic: WebSocketEcho, frames: FrameCache, index: int
    ) -> None:
        super().__init__(group)
        self.frames = frames
        self.headers = split_headers(traffic.headers)
        self.is_broadcast = traffic.broadcast
        self.is_sender = index == 0 or not traffic.broadcast
        self.message_index = 0 if traffic.broadcast else index % PAYLOAD_COUNT
        path, _, query = Template(encode_target(traffic.path)).render().decode().partition("?")
        uri = WebSocketURI(endpoint.tls, endpoint.host, endpoint.port, path, query)
        self.protocol = ClientProtocol(uri, max_size=None)
        self.read_size = min(len(frames.server_frames[0]) + 1, MAX_READ_SIZE)
        self.is_parsing = True
        self.matched_size = 0  # bytes of the expected frame received without parsing
        self.fragments: list[bytes] = []

    def send_request(self) -> None:
        self.pending_count = 1
        if self.socket is None:
            request = self.protocol.connect()
            for name, value in self.headers:
                if name.lower() == "host":
                    del request.headers[name]
                request.headers[name] = value
            self.protocol.send_request(request)
            self.write(b"".join(self.protocol.data_to_send()))
        elif self.is_sender:
            self.write(self.frames.client_frames[self.message_index])

    def on_data(self, data: bytes) -> int:
        if not self.is_parsing:
            frame = self.frames.server_frames[self.message_index]
            if self.pending_count and (data == frame or frame.startswith(data, self.matched_size)):
                self.matched_size += len(data)
                if self.matched_size <= len(frame):
                    return self._complete_message() if self.matched_size == len(frame) else 0
                raise ClientError(UNSOLICITED_DATA)
            data = frame[: self.matched_size] + data
            self.is_parsing = True
        return self._parse_frames(data)

    def _parse_frames(self, data: bytes) -> int:
        protocol = self.protocol
        protocol.receive_data(data)
        error = protocol.handshake_exc or protocol.parser_exc
        if error is not None:
            self.group.record_invalid_reply(format_excerpt(data))
            raise ClientError(f"wrong bytes: WebSocket error ({error})")
        self.write(b"".join(protocol.data_to_send()))  # pongs
        valid_count = 0
        for event in protocol.events_received():
            if isinstance(event, Response):
                if self.is_broadcast:  # no message may be sent before all clients are connected
                    self.pending_count = 0
                    valid_count += 1
                else:
                    self.send_request()
            elif isinstance(event, Frame):
                valid_count += self._handle_frame(event)
        return valid_count

    def _handle_frame(self, frame: Frame) -> int:
        if frame.opcode is Opcode.CLOSE:
            raise ClientError(f"connection lost: WebSocket closed with code {self.protocol.close_rcvd}")
        if frame.opcode is Opcode.PING or frame.opcode is Opcode.PONG:
            return 0
        if frame.opcode is Opcode.TEXT or not self.pending_count:
            self.group.record_invalid_reply(format_excerpt(bytes(frame.data)))
            raise ClientError("wrong bytes: a text message" if self.pending_count else UNSOLICITED_DATA)
        self.fragments.append(bytes(frame.data))
        if not frame.fin:
            return 0
        message, expected = b"".join(self.fragments), self.frames.messages[self.message_index]
        self.fragments.clear()
        if message != expected:
            raise create_mismatch_error(self.group, message, expected)
        return self._complete_message()

    def _complete_message(self) -> int:
        self.message_index = (self.message_index + 1) % PAYLOAD_COUNT
        self.pending_count = self.matched_size = 0
        self.is_parsing = False
        return 1
