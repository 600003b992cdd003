"""The coroutine methods of `Request`, which wait for the body."""

import asyncio
from codecs import BOM_UTF8
from functools import lru_cache
from io import BytesIO
from typing import TYPE_CHECKING, Any, Self, overload

import msgspec

from .._errors import HTTPError
from .._http.stream import HttpStream

if TYPE_CHECKING:
    from .request import Request

_decode_json = msgspec.json.Decoder().decode
_get_typed_decoder = lru_cache(maxsize=1024)(msgspec.json.Decoder)


async def read_body(self: Request) -> bytes:
    """Return the whole body. Cancellation loses no data.

    Raises `HTTPError(413)` if it exceeds the `limit_request_body` option.
    """
    body = self._try_read_body()
    return await _receive_body(self) if body is None else body


@overload
async def read_json[T](self: Request, type: type[T]) -> T: ...
@overload
async def read_json(self: Request, type: object = None) -> Any: ...
async def read_json(self: Request, type: Any = None) -> Any:
    """Return the body parsed as JSON, and converted to `type` if that is given.

    `type` is any type that msgspec decodes, such as a dataclass or `list[int]`. Raises `HTTPError(400)` if the
    body is not valid JSON or does not match `type`.
    """
    decode = _decode_json if type is None else _get_typed_decoder(type).decode
    body = self._try_read_body()
    if body is None:
        body = await _receive_body(self)
    try:
        return decode(body.removeprefix(BOM_UTF8))
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
        is_mismatch = type is not None and isinstance(error, msgspec.ValidationError)
        problem = "does not have the expected type" if is_mismatch else "is not valid JSON"
        raise HTTPError(400, f"The body {problem}: {error}") from None


async def _receive_body(request: Request) -> bytes:
    buffer = BytesIO()
    try:
        async for chunk in BodyIterator(request._stream, request._partial_body):
            request._check_body_size()
            buffer.write(chunk)
    except asyncio.CancelledError:
        request._partial_body = buffer.getvalue()
        request._is_body_claimed = False
        raise
    body = request._body = buffer.getvalue()
    return body


class BodyIterator:
    """Yields `first_chunk`, unless it is empty, and then the unread chunks of the request body."""

    def __init__(self, stream: HttpStream, first_chunk: bytes) -> None:
        self._stream = stream
        self._first_chunk = first_chunk

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> bytes:
        chunk = self._first_chunk or self._stream.read_body()
        self._first_chunk = b""
        while not chunk:
            if self._stream.request.is_complete:
                raise StopAsyncIteration
            await self._stream.wait_for_state_change()
            chunk = self._stream.read_body()
        return chunk
