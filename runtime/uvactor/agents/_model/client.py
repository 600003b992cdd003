"""Chat Completions requests, with timeouts and retries."""

import asyncio
import logging
import os
import random
import re
from collections.abc import AsyncIterator, Callable, Mapping, Sequence
from contextlib import aclosing, suppress

import aiohttp
import msgspec

from uvactor.agents._errors import ModelError
from uvactor.agents._events import Usage
from uvactor.agents._http_client import (
    ResponseTooLarge,
    build_endpoint_url,
    get_proxy_url,
    get_shared_session,
    read_body,
    read_chunks,
)
from uvactor.agents._model.failures import (
    MALFORMED_JSON_ERRORS,
    AttemptFailed,
    classify_embedded_error,
    classify_http_error,
    extract_error_message,
    format_excerpt,
)
from uvactor.agents._model.response import ModelReply, ReplyBuilder, decode_completion
from uvactor.agents._model.sse import EventParser
from uvactor.agents._redaction import KEY_VARIABLE, redact_partial_text, redact_text, register_key

URL_VARIABLE = "OPENAI_BASE_URL"

_CONNECT_TIMEOUT = 30.0
_INITIAL_BACKOFF = 0.5
_MAX_BACKOFF = 8.0
_DRAIN_TIMEOUT = 0.5
_UPLOAD_CHUNK_SIZE = 2**18
_RESERVED_OPTIONS = {"model", "messages", "tools", "stream"}
_OPTIONS_REQUIRING_TOOLS = ("tool_choice", "parallel_tool_calls")

_logger = logging.getLogger("uvactor.agents")


class Model:
    """A model on an OpenAI-compatible Chat Completions server. Any number of agents can share one.

    `base_url` and `api_key` default to OPENAI_BASE_URL and OPENAI_API_KEY; an empty key sends no
    `Authorization` header. `options`, such as `{"temperature": 0}`, are added to every request. `timeout`
    limits the seconds without progress while a request is sent or its response is read. Responses are streamed
    if a turn's events have a consumer, unless `stream` is false. `usage` is the total of all requests.
    """

    def __init__(
        self,
        name: str,
        base_url: str | None = None,
        api_key: str | None = None,
        *,
        options: Mapping[str, object] | None = None,
        timeout: float = 600.0,
        retries: int = 3,
        stream: bool = True,
    ) -> None:
        base_url = base_url or os.environ.get(URL_VARIABLE)
        if not base_url:
            raise ValueError(f"no model server is configured: pass base_url or set {URL_VARIABLE}")
        environment_key = os.environ.get(KEY_VARIABLE, "")
        key = (environment_key if api_key is None else api_key).strip()
        if not re.fullmatch(r"[!-~]*", key):
            raise ValueError("api_key contains a space, a line break or a non-ASCII character")
        if not timeout > 0:
            raise ValueError(f"timeout must be greater than 0, not {timeout}")
        if retries < 0:
            raise ValueError(f"retries must be at least 0, not {retries}")
        if reserved := _RESERVED_OPTIONS.intersection(options or ()):
            raise ValueError(f"options can't set {', '.join(sorted(reserved))}")
        register_key(key)
        register_key(environment_key)

        self.name = name
        self.usage = Usage()
        # Non-standard message fields that this server generates but rejects in requests.
        self._rejected_fields: set[str] = set()
        self._accepts_stream_options = True
        self._url = build_endpoint_url(base_url, "/chat/completions")
        self._proxy_url = get_proxy_url(self._url)
        self._headers = {"Content-Type": "application/json"}
        if key:
            self._headers["Authorization"] = f"Bearer {key}"
        self._options = dict(options or {})
        self._timeout = timeout
        self._socket_timeouts = aiohttp.ClientTimeout(
            sock_connect=min(timeout, _CONNECT_TIMEOUT), sock_read=timeout
        )
        self._retries = retries
        self._stream = stream

    def __repr__(self) -> str:
        return redact_text(f"<Model {self.name} at {self._url.with_query(None)}>")

    async def complete(
        self,
        messages: Sequence[Mapping[str, object] | msgspec.Raw],
        tools: Sequence[Mapping[str, object] | msgspec.Raw] = (),
        on_text: Callable[[str], object] | None = None,
    ) -> ModelReply:
        """Send one request, with retries. `messages` and `tools` are in Chat Completions format.

        `on_text` receives each chunk of the reply's text. Raises `ModelError`.
        """
        attempt_count = 1
        while True:
            is_streamed = on_text is not None and self._stream
            has_stream_options = is_streamed and self._accepts_stream_options
            body = self._encode_request(messages, tools, is_streamed, has_stream_options)
            reader = _ResponseReader(self, on_text)
            try:
                reply = await self._send_request(body, reader)
            except AttemptFailed as failure:
                # The error is raised outside this block, so that it has no `__context__`: aiohttp's
                # exceptions reference the request's headers, and therefore the key.
                message = redact_text(f"{self.name} at {self._url.origin()}: {failure}")
                status, delay, is_overflow = failure.status, failure.retry_delay, failure.is_context_overflow
                # A retry would emit the same text twice.
                is_retryable = failure.is_retryable and not reader.has_emitted_text
            else:
                self.usage += reply.usage
                return reply
            if has_stream_options and status in (400, 422) and "stream_options" in message:
                self._accepts_stream_options = False
                continue
            if not is_retryable or attempt_count > self._retries:
                suffix = f" (after {attempt_count} attempts)" if attempt_count > 1 else ""
                raise ModelError(message + suffix, status, is_overflow)
            if delay is None:
                delay = min(_INITIAL_BACKOFF * 2 ** (attempt_count - 1), _MAX_BACKOFF) * random.uniform(
                    0.5, 1
                )
            _logger.info("%s; retrying in %.1f s", message, delay)
            await asyncio.sleep(delay)
            attempt_count += 1

    def _encode_request(
        self, messages: Sequence[object], tools: Sequence[object], is_streamed: bool, has_stream_options: bool
    ) -> bytes:
        request: dict[str, object] = {"model": self.name, "messages": messages}
        if is_streamed:
            request["stream"] = True
        if has_stream_options:
            request["stream_options"] = {"include_usage": True}
        request |= self._options
        if tools:
            request["tools"] = tools
        else:
            for name in _OPTIONS_REQUIRING_TOOLS:
                request.pop(name, None)
        return msgspec.json.encode(request)

    async def _send_request(self, body: bytes, reader: _ResponseReader) -> ModelReply:
        """Make one attempt. Raises `AttemptFailed`."""
        try:
            async with await self._post_body(body) as response:
                return await reader.read_reply(response)
        except aiohttp.SocketTimeoutError:
            message = f"the server was unresponsive for timeout={self._timeout:g} s"
            raise AttemptFailed(message, is_retryable=True) from None
        except aiohttp.ClientError as error:
            is_retryable = not isinstance(error, aiohttp.ClientSSLError | ResponseTooLarge)
            message = format_excerpt(str(error) or type(error).__name__)
            raise AttemptFailed(message, is_retryable=is_retryable) from None

    async def _post_body(self, body: bytes) -> aiohttp.ClientResponse:
        """Send `body`, and return the response as soon as its headers have arrived.

        aiohttp's read timeout starts only after the upload, so a separate deadline covers a server that stops
        reading. Each chunk that the socket accepts extends it.
        """
        session, loop = await get_shared_session(), asyncio.get_running_loop()
        is_waiting = True

        async def iterate_chunks() -> AsyncIterator[bytes]:
            for start in range(0, len(body), _UPLOAD_CHUNK_SIZE):
                if is_waiting and not deadline.expired():
                    deadline.reschedule(loop.time() + self._timeout)
                yield body[start : start + _UPLOAD_CHUNK_SIZE]

        try:
            async with asyncio.timeout(self._timeout) as deadline:
                return await session.post(
                    self._url,
                    data=body if len(body) <= _UPLOAD_CHUNK_SIZE else iterate_chunks(),
                    headers=self._headers | {"Content-Length": str(len(body))},
                    proxy=self._proxy_url,
                    timeout=self._socket_timeouts,
                    allow_redirects=False,  # The conversation is sent only to the configured URL.
                )
        except TimeoutError:
            if deadline.expired():
                raise aiohttp.SocketTimeoutError from None
            raise
        finally:
            is_waiting = False


class _ResponseReader:
    """Reads one response. Its content type decides whether it is parsed as a stream."""

    def __init__(self, model: Model, on_text: Callable[[str], object] | None) -> None:
        self.has_emitted_text = False
        self._on_text = on_text
        self._withheld_text = ""
        self._rejected_fields = model._rejected_fields
        self._builder = ReplyBuilder(has_alternatives=model._options.get("n", 1) != 1)

    async def read_reply(self, response: aiohttp.ClientResponse) -> ModelReply:
        """Read the response to its end. Raises `AttemptFailed` or `aiohttp.ClientError`."""
        if response.status >= 300:
            body = await read_body(response)
            raise classify_http_error(response.status, response.reason or "", response.headers, body)
        if response.content_type == "text/event-stream":
            await self._read_stream(response)
        else:
            self._add_chunk(await read_body(response))
        if not self._builder.has_choices:
            raise AttemptFailed("the response has no choices", is_retryable=False)
        try:
            reply = self._builder.build_reply(self._rejected_fields)
        except MALFORMED_JSON_ERRORS as error:
            raise AttemptFailed(
                f"the response is not a chat completion ({error})", is_retryable=False
            ) from None
        self._emit_text(redact_text(self._withheld_text))
        return reply

    async def _read_stream(self, response: aiohttp.ClientResponse) -> None:
        has_done_marker = await self._read_events(response)
        # Servers also send [DONE] after aborting a generation, so text needs a finish reason. Tool calls do
        # not: truncated arguments are invalid JSON.
        if not self._builder.has_finish_reason and not (has_done_marker and self._builder.has_calls):
            raise AttemptFailed("the stream ended without a finish_reason", is_retryable=True)
        # The connection can be reused only if the end of the body has arrived.
        with suppress(TimeoutError, aiohttp.ClientError):
            async with asyncio.timeout(_DRAIN_TIMEOUT):
                await response.content.wait_eof()

    async def _read_events(self, response: aiohttp.ClientResponse) -> bool:
        """Process the stream's events. Returns True if it ended with `[DONE]`."""
        parser = EventParser()
        async with aclosing(read_chunks(response)) as chunks:
            async for chunk in chunks:
                for event_type, data in parser.parse_chunk(chunk):
                    if event_type == b"error":
                        raise classify_embedded_error(data)
                    if data == b"[DONE]":
                        return True
                    if event_type != b"ping":
                        self._add_chunk(data)
        return False

    def _add_chunk(self, data: bytes) -> None:
        try:
            completion = decode_completion(data)
            text = self._builder.add_chunk(completion)
        except MALFORMED_JSON_ERRORS as error:
            message = f"the response is not a chat completion ({error}): {extract_error_message(data)}"
            raise AttemptFailed(message, is_retryable=False) from None
        if completion.error:
            raise classify_embedded_error(data)
        if text and self._on_text:
            text, self._withheld_text = redact_partial_text(self._withheld_text + text)
            self._emit_text(text)

    def _emit_text(self, text: str) -> None:
        if text and self._on_text:
            self.has_emitted_text = True
            self._on_text(text)
