"""The parts of a response that may suspend: an async handler and a streamed body."""

from collections.abc import AsyncIterable

from .._http.stream import HttpStream
from .._transport.protocol_async import drain
from .response import Response
from .send import send_chunk, send_exception, try_send_response


async def send_result(stream: HttpStream, result: object) -> None:
    """Await a handler's `result` if it is awaitable, and send the response."""
    try:
        if hasattr(result, "__await__"):
            result = await result
        if try_send_response(stream, result):
            return
        if not isinstance(result, Response) or result._chunks is None:
            raise TypeError(f"a handler must return a Response, not {type(result).__name__}")
        await _send_chunks(stream, result, result._chunks)
    except Exception as error:
        send_exception(stream, error)


async def _send_chunks(stream: HttpStream, response: Response, chunks: AsyncIterable[bytes | str]) -> None:
    iterator = aiter(chunks)
    try:
        if stream.is_closing:
            return
        stream.start_response(response._status, response._headers, response._headers.content_length)
        if stream.has_response_body:
            stream.is_streaming = True
            stream.defer_flush()
            async for chunk in iterator:
                if send_chunk(stream, chunk):
                    await drain(stream)
    finally:
        stream.is_streaming = False
        if hasattr(iterator, "aclose"):
            await iterator.aclose()
    stream.end_response(None)
