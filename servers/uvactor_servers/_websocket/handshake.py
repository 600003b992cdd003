"""Validates a WebSocket upgrade request and negotiates compression."""

import logging
from typing import cast

from websockets.datastructures import Headers
from websockets.extensions.permessage_deflate import PerMessageDeflate, ServerPerMessageDeflateFactory
from websockets.http11 import Request
from websockets.server import ServerProtocol

from .._http.response_headers import ResponseHeaders, create_content_type_headers
from .._http.stream import HttpStream
from .session import WebSocketSession

_log = logging.getLogger("uvactor.servers.websocket")

# 4 KiB windows keep the compressor of a connection near 50 KB. zlib's defaults take six times that.
_DEFLATE = ServerPerMessageDeflateFactory(
    server_max_window_bits=12, client_max_window_bits=12, compress_settings={"memLevel": 5}
)
_HANDSHAKE_HEADER_PREFIXES = (b"connection", b"upgrade", b"sec-websocket-")


def create_session(stream: HttpStream) -> WebSocketSession | None:
    """Return a session for the application to accept or reject, or respond to an invalid handshake."""
    stream.request.keep_alive = False
    extensions = [_DEFLATE] if stream.service.options.ws_per_message_deflate else None
    negotiator = ServerProtocol(extensions=extensions, logger=_log)
    request_headers = Headers(
        (name.decode(), value.decode("ascii", "backslashreplace"))
        for name, value in stream.request.get_header_pairs()
        if name.startswith(_HANDSHAKE_HEADER_PREFIXES)
    )
    response = negotiator.accept(Request("/", request_headers))
    if response.status_code != 101:
        headers = create_content_type_headers(b"text/plain; charset=utf-8")
        headers.add_header(b"sec-websocket-version", b"13")
        stream.send_response(response.status_code, headers, bytes(response.body))
        return None
    headers = ResponseHeaders()
    for name, value in response.headers.raw_items():
        if name.startswith("Sec-"):
            headers.add_header(name.encode(), value.encode())
    offered_names = ",".join(request_headers.get_all("sec-websocket-protocol")).split(",")
    subprotocols = [name.strip() for name in offered_names if name.strip()]
    compression = cast(PerMessageDeflate, negotiator.extensions[0]) if negotiator.extensions else None
    return WebSocketSession(stream, headers, subprotocols, compression)
