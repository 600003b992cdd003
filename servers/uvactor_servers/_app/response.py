"""`Response`: the return value of a handler."""

# Compiled by mypyc.

from collections.abc import AsyncIterable, Iterable, Mapping
from typing import Any, Final

import msgspec
from mypy_extensions import mypyc_attr

from .._http.fields import create_section
from .._http.headers import Headers
from .._http.response_headers import (
    PLAIN_TEXT_HEADERS,
    ResponseHeaders,
    check_status,
    create_content_type_headers,
)

HeadersLike = Mapping[str, str] | Iterable[tuple[str, str]]


def _convert_for_json(value: object) -> object:
    """Convert a `str` subclass or a mapping, which msgspec does not encode, to its built-in type."""
    if isinstance(value, str):
        return value.encode().decode()  # str() may return the subclass
    if isinstance(value, Mapping):
        return dict(value)
    raise TypeError(f"Response.json() cannot encode {type(value).__name__}")


_encode_json: Final = msgspec.json.Encoder(enc_hook=_convert_for_json).encode
_NO_HEADERS: Final = ResponseHeaders()
_JSON_HEADERS: Final = create_content_type_headers(b"application/json")


@mypyc_attr(allow_interpreted_subclasses=True)
class Response:
    """An HTTP response. Unless it is a stream, it can be returned any number of times.

    `headers` is a mapping, or pairs if a name repeats. An invalid name, or a control character in a value,
    raises `ValueError`. The server adds Date and the framing headers.
    """

    __slots__ = ("_body", "_chunks", "_headers", "_status")

    def __init__(self, body: object = b"", status: int = 200, headers: HeadersLike | None = None) -> None:
        check_status(status)
        self._body = encode_body(body)
        self._status = status
        self._headers = _NO_HEADERS if headers is None else _encode_headers(headers)
        self._chunks: AsyncIterable[bytes | str] | None = None

    @staticmethod
    def text(text: str, status: int = 200, headers: HeadersLike | None = None) -> Response:
        """Return a response with `text` encoded as UTF-8, by default of type text/plain."""
        return _create_typed_response(text.encode(), status, headers, PLAIN_TEXT_HEADERS)

    @staticmethod
    def json(value: object, status: int = 200, headers: HeadersLike | None = None) -> Response:
        """Return a response with `value` as JSON. Accepts all that msgspec encodes, including dataclasses."""
        return _create_typed_response(_encode_json(value), status, headers, _JSON_HEADERS)

    @staticmethod
    def stream(
        chunks: AsyncIterable[bytes | str], status: int = 200, headers: HeadersLike | None = None
    ) -> Response:
        """Return a response that sends each chunk as it is yielded. A disconnect closes the iterator."""
        if not hasattr(chunks, "__aiter__"):
            raise TypeError(f"Response.stream() takes an async iterable, not {type(chunks).__name__}")
        response = Response(b"", status, headers)
        response._chunks = chunks
        return response

    @property
    def status(self) -> int:
        """The status code, from 200 to 599."""
        return self._status

    @status.setter
    def status(self, status: int) -> None:
        check_status(status)
        self._status = status

    @property
    def body(self) -> Any:
        """The body as bytes. It can be set to any value that the constructor accepts."""
        return self._body

    @body.setter
    def body(self, body: Any) -> None:
        self._body = encode_body(body)

    @property
    def headers(self) -> Headers:
        """The headers, read-only and without the framing headers."""
        return Headers(create_section(self._headers.fields))

    def __repr__(self) -> str:
        return f"<Response {self._status}>"


def _forbid_property_deletion(name: str) -> None:
    """Wrap a settable property of `Response`, because deleting a compiled one crashes the interpreter."""
    descriptor = vars(Response)[name]
    setattr(Response, name, property(descriptor.__get__, descriptor.__set__, doc=descriptor.__doc__))


_forbid_property_deletion("status")
_forbid_property_deletion("body")


def encode_body(body: object) -> bytes:
    """Return `body` as bytes, encoding text as UTF-8. Raises `TypeError` for any other type."""
    if isinstance(body, bytes):
        return body
    if isinstance(body, str):
        return body.encode()
    if isinstance(body, bytearray | memoryview):
        return bytes(body)
    raise TypeError(f"body must be bytes or str, not {type(body).__name__}; for JSON, use Response.json()")


def _create_typed_response(
    body: bytes, status: int, headers: HeadersLike | None, default_headers: ResponseHeaders
) -> Response:
    response = Response(body, status, headers)
    if headers is None:
        response._headers = default_headers
    elif response._headers.content_type is None and default_headers.content_type is not None:
        response._headers.add_header(b"content-type", default_headers.content_type)
    return response


def _encode_headers(headers: Any) -> ResponseHeaders:
    encoded = ResponseHeaders()
    if isinstance(headers, dict):  # compiled code iterates over a dict without creating objects
        for name, value in headers.items():
            _add_header(encoded, name, value)
        return encoded
    if isinstance(headers, Headers):
        headers = headers.pairs()
    for name, value in headers.items() if hasattr(headers, "items") else headers:
        _add_header(encoded, name, value)
    return encoded


def _add_header(headers: ResponseHeaders, name: object, value: object) -> None:
    if not isinstance(name, str) or not isinstance(value, str):
        raise TypeError(f"header names and values must be str, not {name!r}: {type(value).__name__}")
    try:
        headers.add_header(name.encode("latin-1"), value.encode("latin-1"))
    except UnicodeEncodeError:
        raise ValueError(f"header {name!r} has a character outside Latin-1; percent-encode it") from None
