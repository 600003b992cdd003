"""Property-based tests of request handling, with bytes fed to the protocol and no socket.

HYPOTHESIS_PROFILE=thorough runs many more examples.
"""

import asyncio
import logging
import re
from contextlib import contextmanager
from functools import lru_cache
from logging.handlers import BufferingHandler

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.servers.test_http import INVALID_REQUESTS
from tests.servers.test_websocket import HANDSHAKE, EchoApp
from tests.servers.wire import (
    ResponseReader,
    build_chunked_request,
    build_request,
    create_echo_app,
    echo_asgi_app,
)
from uvactor import ActorSystem
from uvactor_servers import Options
from uvactor_servers._asgi.lifespan import run_asgi_service
from uvactor_servers._http1.protocol import Http1ProtocolFactory

OPTIONS = Options(limit_request_line=100, limit_request_head=400, limit_request_fields=8, lifespan="off")
# The connections of one service share a factory, and with it a parser.
get_protocol_factory = lru_cache(maxsize=1)(Http1ProtocolFactory)


class FakeTransport:
    """A transport that records its output and asserts that no write follows EOF."""

    def __init__(self, protocol):
        self.protocol = protocol
        self.written = b""
        self.is_reading = True
        self.is_write_closed = self.closed = False
        protocol.connection_made(self)

    def write(self, data):
        assert not self.is_write_closed
        self.written += data

    def pause_reading(self):
        self.is_reading = False

    def resume_reading(self):
        self.is_reading = True

    def write_eof(self):
        self.is_write_closed = True

    def close(self):
        self.is_write_closed = self.closed = True
        asyncio.get_running_loop().call_soon(self.protocol.connection_lost, None)

    def is_closing(self):
        return self.closed

    def get_extra_info(self, name):
        return ("127.0.0.1", 80)


async def run_loop_until(condition):
    for _ in range(1000):
        if condition():
            return
        await asyncio.sleep(0)
    pytest.fail("condition is still false after 1000 event loop iterations")


async def run_connection(service, chunks, iteration_count=3):
    """Feed `chunks` and EOF to a new connection, and return its output without Date headers."""
    protocol = get_protocol_factory(service)(None, ("127.0.0.1", 1))
    service.add_connection(protocol)
    transport = FakeTransport(protocol)
    for chunk in filter(None, chunks):
        await run_loop_until(lambda: transport.is_reading or transport.closed)
        if not transport.closed:
            protocol.data_received(chunk)
        for _ in range(iteration_count):
            await asyncio.sleep(0)
    await run_loop_until(lambda: transport.is_reading or transport.closed)
    if not transport.closed:
        protocol.eof_received()
    await run_loop_until(lambda: not service.count_unfinished())
    return re.sub(rb"date: [^\r]*\r\n", b"", transport.written)


def start_service(kind, system):
    if kind == "App":
        return create_echo_app()._run_service(system, OPTIONS)
    return run_asgi_service(system, OPTIONS, echo_asgi_app if kind == "ASGI" else EchoApp())


@contextmanager
def assert_no_warnings_logged():
    handler = BufferingHandler(1000)
    handler.setLevel(logging.WARNING)
    logging.root.addHandler(handler)
    try:
        yield
    finally:
        logging.root.removeHandler(handler)
    assert [handler.format(record) for record in handler.buffer] == []


def split_bytes(data, split_offsets):
    boundaries = sorted({0, len(data), *(offset % (len(data) + 1) for offset in split_offsets)})
    return [data[start:end] for start, end in zip(boundaries, boundaries[1:], strict=False)]  # noqa: RUF007


UPGRADE = ("Connection: upgrade", "Upgrade: h2c")
VALID_INPUTS = [
    build_request("/"),
    b"\r\n" + build_request("/slow"),
    build_request("/a%20b?q=1", "X-A: b  ", "Empty:", "X-Forwarded-For: 10.0.0.1"),
    build_request("http://other/path"),
    build_request("/", method="POST", body=b"GET /smuggled HTTP/1.1\r\n\r\n"),
    build_request("/unread", method="POST", body=b"GET /smuggled HTTP/1.1\r\n\r\n"),
    build_request("/", *UPGRADE),
    build_request("/", *UPGRADE, method="PUT", body=b"body"),
    build_request("/", *UPGRADE, "Transfer-Encoding: chunked", method="PUT") + b"1\r\nx\r\n0\r\nT: v\r\n\r\n",
    build_request("/", "Connection: keep-alive", version="1.0"),
    build_request("/", "Connection: close"),
    build_chunked_request("/", b"one", b"\r\n0\r\n\r\n", end=b"1;ext=1\r\nx\r\n0\r\nA: b\r\nC:\r\n\r\n"),
    build_chunked_request("/unread", b"one"),
]
INVALID_INPUTS = [data for data, _ in INVALID_REQUESTS.values() if len(data) < 100] + [
    build_request("/" + "x" * 100),
    build_request("/", "X: " + "x" * 400),
    build_request("/", *["X: x"] * 8),
]
TOKENS = [
    *(f"{header}\r\n".encode() for header in (*UPGRADE, *HANDSHAKE, "Expect: 100-continue", "Host: b")),
    *(b"Content-Length: 3\r\n", b"Transfer-Encoding: chunked\r\n", b"Connection: close\r\n", b"0\r\n\r\n"),
    *(b"\r\n", b"\n", b"\r", b" ", b"\t", b"\0", b"\xff", b"%", b"#", b"?", b":", b"*", b"HTTP/1.0", b"-1"),
]
split_offsets = st.lists(st.integers(0, 2000), max_size=12) | st.just(range(2000))


@st.composite
def draw_mutated_requests(draw):
    data = b"".join(
        draw(st.lists(st.sampled_from(VALID_INPUTS * 3 + INVALID_INPUTS), min_size=1, max_size=3))
    )
    for _ in range(draw(st.integers(0, 3))):
        line_starts = [0, *(match.end() for match in re.finditer(b"\n", data))]
        index = draw(st.sampled_from(line_starts) | st.integers(0, len(data)))
        inserted = draw(st.sampled_from(TOKENS) | st.binary(max_size=3))
        data = data[:index] + inserted + data[index + draw(st.sampled_from([0, 0, 0, 1, 5])) :]
    return data


@pytest.mark.parametrize("kind", ["App", "ASGI"])
@given(
    st.lists(st.sampled_from(VALID_INPUTS * 4 + INVALID_INPUTS), min_size=1, max_size=5),
    split_offsets,
    st.integers(0, 3),
)
async def test_responses_are_independent_of_read_boundaries(kind, requests, split_offsets, iteration_count):
    data = b"".join(requests)
    async with ActorSystem() as system, start_service(kind, system) as service:
        unsplit_output = await run_connection(service, [data])
        assert unsplit_output.startswith(b"HTTP/1.1 ")
        assert b"GET /smuggled \r" not in unsplit_output
        assert (
            await run_connection(service, split_bytes(data, split_offsets), iteration_count) == unsplit_output
        )


@pytest.mark.parametrize("kind", ["App", "ASGI"])
@given(draw_mutated_requests(), split_offsets, st.integers(0, 3))
async def test_mutated_requests_get_valid_responses_and_leave_no_state(
    kind, data, split_offsets, iteration_count
):
    with assert_no_warnings_logged():
        async with ActorSystem() as system, start_service(kind, system) as service:
            stream = asyncio.StreamReader()
            stream.feed_data(await run_connection(service, split_bytes(data, split_offsets), iteration_count))
            stream.feed_eof()
            while not stream.at_eof():
                response = await ResponseReader(stream).read_response()
                assert (
                    response.status in (100, 200, 400, 404, 405, 414, 431, 501, 505) or b"websocket" in data
                )
                assert response.headers.get("connection") != "close" or stream.at_eof()
            next_output = await run_connection(service, [build_request("/next", method="POST", body=b"x")])
            assert next_output == b"HTTP/1.1 200 OK\r\ncontent-length: 12\r\n\r\nPOST /next x"


@given(
    st.lists(
        st.binary(max_size=12).map(lambda data: data[:1] + bytes([0x80 | len(data), 0, 0, 0, 0]) + data)
    ),
    split_offsets,
)
async def test_arbitrary_bytes_after_websocket_handshake_close_cleanly(frames, split_offsets):
    data = build_request("/", *HANDSHAKE, "Sec-WebSocket-Extensions: permessage-deflate") + b"".join(frames)
    with assert_no_warnings_logged():
        async with ActorSystem() as system, start_service("WebSocket", system) as service:
            assert (await run_connection(service, split_bytes(data, split_offsets))).startswith(
                b"HTTP/1.1 101 "
            )
