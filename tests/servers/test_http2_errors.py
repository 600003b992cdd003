"""HTTP/2 under invalid input: the error cases of RFC 9113, request limits, and floods."""

import asyncio
import time
import tracemalloc
from contextlib import suppress

import pytest
from h2.errors import ErrorCodes
from h2.settings import SettingCodes
from hyperframe.frame import GoAwayFrame, HeadersFrame, RstStreamFrame

from tests.servers.http2_clients import PREFACE, FrameClient, build_fields, build_frame
from tests.servers.wire import (
    TIMEOUT,
    build_request,
    create_echo_app,
    create_single_route_app,
    get_error_records,
    start_http_server,
    wait_until,
    wait_until_stable,
)
from uvactor_servers import Response

DATA, HEADERS, PRIORITY, RST_STREAM, SETTINGS, PUSH_PROMISE, PING, GOAWAY, WINDOW_UPDATE, CONTINUATION = (
    range(10)
)
END_STREAM, END_HEADERS = 1, 4
PROTOCOL_ERROR = ErrorCodes.PROTOCOL_ERROR
FRAME_SIZE_ERROR = ErrorCodes.FRAME_SIZE_ERROR
FLOW_CONTROL_ERROR = ErrorCodes.FLOW_CONTROL_ERROR
GET_BLOCK = b"\x82\x86\x84\x01\x01a"  # HPACK for GET http://a/
OPEN_STREAM = build_frame(HEADERS, END_HEADERS, 1, GET_BLOCK)
OPEN_BLOCK = build_frame(HEADERS, 0, 1, GET_BLOCK)


def build_setting(identifier, value):
    return build_frame(SETTINGS, payload=identifier.to_bytes(2) + value.to_bytes(4))


def build_get(stream_id):
    return build_frame(HEADERS, END_HEADERS | END_STREAM, stream_id, GET_BLOCK)


# Keyed by the section of RFC 9113.
CONNECTION_ERRORS = {
    "4.2 oversized frame": (build_frame(HEADERS, END_HEADERS, 1, bytes(16385)), FRAME_SIZE_ERROR),
    "4.3 invalid HPACK": (build_frame(HEADERS, END_HEADERS, 1, b"\x80"), ErrorCodes.COMPRESSION_ERROR),
    "4.3 frame inside header block": (OPEN_BLOCK + build_frame(PING, payload=bytes(8)), PROTOCOL_ERROR),
    "5.1 DATA on idle stream": (build_frame(DATA, 0, 1, b"x"), PROTOCOL_ERROR),
    "5.1 RST_STREAM on idle stream": (build_frame(RST_STREAM, 0, 1, bytes(4)), PROTOCOL_ERROR),
    "5.1 WINDOW_UPDATE on idle stream": (build_frame(WINDOW_UPDATE, 0, 1, b"\0\0\0\1"), PROTOCOL_ERROR),
    "5.1 DATA after END_STREAM": (build_get(1) + build_frame(DATA, 0, 1, b"x"), ErrorCodes.STREAM_CLOSED),
    "5.1 HEADERS after END_STREAM": (build_get(1) * 2, ErrorCodes.STREAM_CLOSED),
    "5.1.1 even stream id": (build_get(2), PROTOCOL_ERROR),
    "5.1.2 too many streams": (b"".join(map(build_get, range(1, 203, 2))), PROTOCOL_ERROR),
    "6.1 DATA on stream 0": (build_frame(DATA, 0, 0, b"x"), PROTOCOL_ERROR),
    "6.1 excess padding": (OPEN_STREAM + build_frame(DATA, 8, 1, b"\x05x"), PROTOCOL_ERROR),
    "6.2 HEADERS on stream 0": (build_get(0), PROTOCOL_ERROR),
    "6.3 short PRIORITY": (build_frame(PRIORITY, 0, 1, bytes(4)), FRAME_SIZE_ERROR),
    "6.4 RST_STREAM on stream 0": (build_frame(RST_STREAM, 0, 0, bytes(4)), PROTOCOL_ERROR),
    "6.4 short RST_STREAM": (OPEN_STREAM + build_frame(RST_STREAM, 0, 1, bytes(3)), FRAME_SIZE_ERROR),
    "6.5 ACK with payload": (build_frame(SETTINGS, 1, 0, bytes(6)), FRAME_SIZE_ERROR),
    "6.5 SETTINGS on a stream": (build_frame(SETTINGS, 0, 1), PROTOCOL_ERROR),
    "6.5 short SETTINGS": (build_frame(SETTINGS, 0, 0, bytes(5)), FRAME_SIZE_ERROR),
    "6.5.2 invalid ENABLE_PUSH": (build_setting(2, 2), PROTOCOL_ERROR),
    "6.5.2 invalid INITIAL_WINDOW_SIZE": (build_setting(4, 2**31), FLOW_CONTROL_ERROR),
    "6.5.2 invalid MAX_FRAME_SIZE": (build_setting(5, 100), PROTOCOL_ERROR),
    "6.7 PING on a stream": (build_frame(PING, 0, 1, bytes(8)), PROTOCOL_ERROR),
    "6.7 short PING": (build_frame(PING, 0, 0, bytes(7)), FRAME_SIZE_ERROR),
    "6.8 GOAWAY on a stream": (build_frame(GOAWAY, 0, 1, bytes(8)), PROTOCOL_ERROR),
    "6.9 zero increment": (build_frame(WINDOW_UPDATE, 0, 0, bytes(4)), PROTOCOL_ERROR),
    "6.9.1 window overflow": (build_frame(WINDOW_UPDATE, 0, 0, b"\x7f\xff\xff\xff"), FLOW_CONTROL_ERROR),
    "6.10 CONTINUATION without HEADERS": (build_frame(CONTINUATION, END_HEADERS, 1), PROTOCOL_ERROR),
    "6.10 CONTINUATION on other stream": (OPEN_BLOCK + build_frame(CONTINUATION, 0, 3), PROTOCOL_ERROR),
    "8.4 PUSH_PROMISE": (
        OPEN_STREAM + build_frame(PUSH_PROMISE, END_HEADERS, 1, b"\0\0\0\2"),
        PROTOCOL_ERROR,
    ),
}


@pytest.mark.parametrize(("data", "error_code"), CONNECTION_ERRORS.values(), ids=CONNECTION_ERRORS)
async def test_connection_error_sends_goaway_and_closes(data, error_code, caplog):
    async with start_http_server(create_echo_app(), http2=True) as harness:
        client = await FrameClient.connect(harness)
        client.send(data)
        assert (await client.read_frame(GoAwayFrame)).error_code == error_code
        assert await client.client.read_until_eof() == b""
        client.client.close()
        await wait_until(lambda: not len(harness.system.snapshot()))
    assert not get_error_records(caplog)


async def test_first_frame_must_be_settings():
    async with start_http_server(create_echo_app(), http2=True) as harness:
        client = FrameClient(await harness.connect())
        client.send(PREFACE + build_get(1))
        assert (await client.read_frame(GoAwayFrame)).error_code == PROTOCOL_ERROR


async def test_unknown_frames_flags_and_settings_are_ignored():
    async with start_http_server(create_echo_app(), http2=True) as harness:
        client = await FrameClient.connect(harness)
        client.send(build_frame(0xEE, payload=b"x") + build_setting(0xEE, 1))
        client.send(build_frame(HEADERS, END_HEADERS | END_STREAM | 0x40, 1, GET_BLOCK))
        assert (await client.read_response(1)).status == 200


def build_fields_without(name):
    return [pair for pair in build_fields() if pair[0] != name]


MALFORMED_REQUESTS = {
    "upper-case name": (build_fields("/", ("X-Tag", "a")), b""),
    "line break in value": (build_fields("/", ("x-tag", "a\r\nb: c")), b""),
    "NUL in value": (build_fields("/", ("x-tag", "a\0")), b""),
    "leading space in value": (build_fields("/", ("x-tag", " a")), b""),
    "Connection": (build_fields("/", ("connection", "close")), b""),
    "Transfer-Encoding": (build_fields("/", ("transfer-encoding", "chunked")), b""),
    "TE other than trailers": (build_fields("/", ("te", "gzip")), b""),
    "unknown pseudo-header": (build_fields("/", (":other", "a")), b""),
    "response pseudo-header": (build_fields("/", (":status", "200")), b""),
    "repeated pseudo-header": (build_fields("/", (":path", "/b")), b""),
    "pseudo-header after field": ([("x-tag", "a"), *build_fields()], b""),
    "no method": (build_fields_without(":method"), b""),
    "no scheme": (build_fields_without(":scheme"), b""),
    "no path": (build_fields_without(":path"), b""),
    "no authority": (build_fields_without(":authority"), b""),
    "userinfo in authority": ([(":authority", "u@h"), *build_fields_without(":authority")], b""),
    "empty path": (build_fields(""), b""),
    "space in path": (build_fields("/a b"), b""),
    "relative path": (build_fields("a"), b""),
    "body shorter than Content-Length": (build_fields("/", ("content-length", "2"), method="POST"), b"a"),
    "body longer than Content-Length": (build_fields("/", ("content-length", "2"), method="POST"), b"abc"),
    "two lengths": (build_fields("/", *[("content-length", "1")] * 2, method="POST"), b"a"),
}


@pytest.mark.parametrize(("fields", "body"), MALFORMED_REQUESTS.values(), ids=MALFORMED_REQUESTS)
async def test_malformed_request_is_stream_error(fields, body, caplog):
    async with start_http_server(create_echo_app(), http2=True) as harness:
        client = await FrameClient.connect(harness)
        client.send(client.build_headers(1, fields, end_stream=False))
        client.send_data(1, body, end_stream=True)
        frame = await client.read_frame(HeadersFrame, RstStreamFrame, GoAwayFrame)
        assert (type(frame), frame.error_code) == (RstStreamFrame, PROTOCOL_ERROR)
        client.send_request(3)
        assert (await client.read_response(3)).status == 200
    assert not get_error_records(caplog)


REJECTED_REQUESTS = {
    "Host differs from authority": (build_fields("/", ("host", "other")), 400),
    "other scheme": ([(":scheme", "ftp"), *build_fields_without(":scheme")], 400),
    "CONNECT": ([(":method", "CONNECT"), (":authority", "test:443")], 501),
    "long path": (build_fields("/" + "x" * 16384), 414),
    "large head": (build_fields("/", *[("x", "x" * 1000)] * 66), 431),
    "many fields": (build_fields("/", *[("x", "x")] * 200), 431),
}


@pytest.mark.parametrize(("fields", "status"), REJECTED_REQUESTS.values(), ids=REJECTED_REQUESTS)
async def test_rejected_request_gets_status_and_connection_stays_open(fields, status):
    async with start_http_server(create_echo_app(), http2=True) as harness:
        client = await FrameClient.connect(harness)
        client.send(client.build_headers(1, fields))
        assert (await client.read_response(1)).status == status
        client.send_request(3)
        assert (await client.read_response(3)).status == 200


async def test_too_many_trailers_return_431():
    async with start_http_server(create_echo_app(), http2=True) as harness:
        client = await FrameClient.connect(harness)
        client.send_request(1, method="POST", end_stream=False)
        client.send(client.build_headers(1, [("x", "x")] * 201))
        assert (await client.read_response(1)).status == 431


async def test_data_beyond_stream_window_is_flow_control_error():
    async with start_http_server(create_echo_app(), http2=True, timeout_graceful_shutdown=0) as harness:
        client = await FrameClient.connect(harness)
        client.send_request(1, "/slow?for=600", method="POST", end_stream=False)
        client.send_data(1, bytes(client.server_settings[4] + 1))
        assert (await client.read_frame(RstStreamFrame, GoAwayFrame)).error_code == FLOW_CONTROL_ERROR


FLOODS = {
    "resets": lambda: b"".join(
        build_get(stream_id) + build_frame(RST_STREAM, 0, stream_id, bytes(4))
        for stream_id in range(1, 40_000, 2)
    ),
    "malformed requests": lambda: b"".join(
        build_frame(HEADERS, END_HEADERS | END_STREAM, stream_id, b"\x82")
        for stream_id in range(1, 60_000, 2)
    ),
    "settings": lambda: build_frame(SETTINGS) * 50_000,
    "pings": lambda: build_frame(PING, payload=bytes(8)) * 50_000,
    "empty DATA": lambda: OPEN_STREAM + build_frame(DATA, 0, 1) * 50_000,
    "empty CONTINUATION": lambda: OPEN_BLOCK + build_frame(CONTINUATION, 0, 1) * 50_000,
    "large CONTINUATION": lambda: OPEN_BLOCK + build_frame(CONTINUATION, 0, 1, b"\x90" * 16384) * 50,
}


@pytest.mark.parametrize("build_flood", FLOODS.values(), ids=FLOODS)
async def test_flood_closes_connection_with_bounded_memory(build_flood, caplog):
    flood = build_flood()
    async with start_http_server(create_echo_app(), http2=True) as harness:
        client = await FrameClient.connect(harness)
        tracemalloc.start()
        try:
            client.send(flood)
            assert (await harness.ask(build_request())).status == 200
            with suppress(ConnectionResetError):
                await client.client.read_until_eof()
            peak_size = tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()
        assert peak_size < 5_000_000
    assert not get_error_records(caplog)


async def test_client_that_never_opens_window_holds_at_most_stream_limit_of_responses():
    requests = []

    def respond(request):
        requests.append(request.path)
        return Response(bytes(1000))

    async with start_http_server(create_single_route_app(respond), http2=True) as harness:
        client = await FrameClient.connect(harness, {4: 0})
        for stream_id in range(1, 200, 2):
            client.send_request(stream_id)
        await wait_until(lambda: len(requests) == 100)
        assert (await harness.ask(build_request())).status == 200
        client.send_request(201)
        await client.read_frame(GoAwayFrame, RstStreamFrame)
        assert len(requests) == 101


async def test_reading_pauses_while_client_reads_no_output():
    app = create_single_route_app(lambda request: Response(bytes(30_000_000)))
    async with start_http_server(app, http2=True, timeout_graceful_shutdown=0) as harness:
        client = await FrameClient.connect(harness, {4: 2**30})
        client.send_window_update(0, 2**30)
        client.send_request(1, method="POST", end_stream=False)
        await client.read_frame(HeadersFrame)
        client.send(build_frame(0xEE, payload=bytes(16384)) * 2000)
        assert await wait_until_stable(client.client.writer.transport.get_write_buffer_size) > 15_000_000


async def test_blocking_handlers_of_one_connection_yield_to_event_loop():
    handled = []

    def block_briefly(request):
        handled.append(1)
        time.sleep(0.003)
        return Response()

    async with start_http_server(create_single_route_app(block_briefly), http2=True) as harness:
        client = await FrameClient.connect(harness)
        client.send(b"".join(map(build_get, range(1, 200, 2))))
        max_per_iteration = 0
        async with asyncio.timeout(TIMEOUT):
            while (previous_count := len(handled)) < 100:
                await asyncio.sleep(0)
                max_per_iteration = max(max_per_iteration, len(handled) - previous_count)
    assert max_per_iteration < 20


@pytest.mark.parametrize("size", [0, 65_535])
async def test_end_of_stream_that_flow_control_blocks_is_reset_after_timeout_write(size):
    async def generate_body():
        yield bytes(size)
        await asyncio.sleep(0.01)

    app = create_single_route_app(lambda request: Response.stream(generate_body()))
    async with start_http_server(app, http2=True, timeout_write=0.1) as harness:
        client = await FrameClient.connect(harness, {SettingCodes.INITIAL_WINDOW_SIZE: size})
        client.send_request(1)
        frame = await asyncio.wait_for(client.read_frame(RstStreamFrame), TIMEOUT)
        assert frame.error_code == ErrorCodes.CANCEL
