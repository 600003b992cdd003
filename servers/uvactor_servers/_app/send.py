"""Converts a handler's result or exception into a response on its stream."""

# Compiled by mypyc.

from .._errors import ClientDisconnected, HTTPError
from .._http.message import UNKNOWN_LENGTH
from .._http.stream import HttpStream
from .._transport.protocol import log
from .response import Response, encode_body


def try_send_response(stream: HttpStream, result: object) -> bool:
    """Send `result` and return True if it is a `Response` that does not stream its body."""
    if not isinstance(result, Response) or result._chunks is not None:
        return False
    if stream.is_closing:
        return True
    status, headers, body = result._status, result._headers, result._body
    length = headers.content_length
    if length != UNKNOWN_LENGTH and length != len(body) and stream.request.method != "HEAD" and status != 304:
        raise ValueError(f"content-length is {length}, but the body has {len(body)} bytes")
    stream.send_response(status, headers, body)
    return True


def send_chunk(stream: HttpStream, chunk: object) -> bool:
    """Send one chunk of a streamed body. Return True if the caller must `drain` the stream."""
    stream.write_body(encode_body(chunk))
    stream.flush()
    return stream.should_drain()


def send_exception(stream: HttpStream, error: Exception) -> None:
    """Respond with an `HTTPError`. Log any other exception, except a disconnect, and respond with 500."""
    if isinstance(error, HTTPError):
        stream.send_error(error)
    elif not (stream.is_closing and isinstance(error, ClientDisconnected)):
        log.error("the handler of %s failed", stream.request.format_for_log(), exc_info=error)
        stream.send_error(HTTPError(500))
