"""HTTP/1.1 on real sockets. Each test runs against an App and against an ASGI application."""

import asyncio
import time
from email.utils import parsedate_to_datetime

import pytest

from tests.servers.wire import (
    build_chunked_request,
    build_request,
    create_echo_app,
    echo_asgi_app,
    get_error_records,
    over_both_versions,
    start_http_server,
    wait_until,
    wait_until_stable,
)


@pytest.fixture(params=["App", "ASGI"])
def app(request):
    return create_echo_app() if request.param == "App" else echo_asgi_app


@over_both_versions
async def test_connection_serves_sequential_requests(app):
    async with start_http_server(app) as harness:
        client = await harness.connect()
        first = await client.ask(build_request("/a"))
        second = await client.ask(build_request("/b", method="POST", body=b"hello"))
        assert (first.status, first.body, second.body) == (200, b"GET /a ", b"POST /b hello")
        assert abs(parsedate_to_datetime(first.headers["date"]).timestamp() - time.time()) < 30
        assert "connection" not in second.headers
        assert (harness.server.open_connections, harness.server.total_connections) == (1, 1)
        assert harness.server.requests == {"1xx": 0, "2xx": 2, "3xx": 0, "4xx": 0, "5xx": 0}


async def test_connection_actor_terminates_with_connection(app):
    async with start_http_server(app) as harness:
        client = await harness.connect()
        await client.ask(build_request())
        (actor,) = harness.system.snapshot()
        assert actor.name.startswith("HttpConnection")
        assert actor.handled == (app is not echo_asgi_app)  # an ASGI call runs in a task of its own
        client.reset()
        await wait_until(lambda: not len(harness.system.snapshot()))
        assert harness.server.open_connections == 0
        assert harness.system.snapshot().dead_letters == 0


async def test_pipelined_responses_stay_ordered_when_first_is_slow(app):
    async with start_http_server(app) as harness:
        client = await harness.connect()
        client.send(build_request("/slow?for=0.05") + b"".join(build_request(f"/{n}") for n in range(3000)))
        bodies = [(await client.read_response()).body for _ in range(3001)]
        assert bodies == [b"GET /slow ", *(b"GET /%d " % n for n in range(3000))]


@pytest.mark.parametrize("first", ["/slow?for=60", "/"], ids=["slow first request", "unread responses"])
async def test_reading_pauses_while_pipelined_requests_are_pending(app, first):
    async with start_http_server(app, timeout_graceful_shutdown=0) as harness:
        client = await harness.connect()
        client.send(build_request(first) + build_request("/" + "x" * 4000) * 10_000)
        assert await wait_until_stable(client.writer.transport.get_write_buffer_size) > 10_000_000


async def test_half_closed_client_receives_responses(app):
    async with start_http_server(app) as harness:
        client = await harness.connect()
        client.send(build_request("/slow?for=0.05") + build_request("/next"))
        client.half_close()
        assert [(await client.read_response()).body for _ in range(2)] == [b"GET /slow ", b"GET /next "]
        assert await client.read_until_eof() == b""


@over_both_versions
async def test_head_returns_get_headers_without_body(app):
    async with start_http_server(app) as harness:
        client = await harness.connect()
        client.send(build_request("/a", method="HEAD") + build_request("/b"))
        assert (await client.read_head()).headers["content-length"] == "8"
        assert (await client.read_response()).body == b"GET /b "


async def test_http_10_keep_alive_requires_connection_header(app):
    async with start_http_server(app) as harness:
        client = await harness.connect()
        keep_alive_response = await client.ask(b"GET / HTTP/1.0\r\nConnection: Keep-Alive\r\n\r\n")
        assert keep_alive_response.headers["connection"] == "keep-alive"
        assert (await client.ask(b"GET / HTTP/1.0\r\n\r\n")).headers["connection"] == "close"
        assert await client.read_until_eof() == b""


async def test_no_request_is_served_after_connection_close(app):
    async with start_http_server(app) as harness:
        client = await harness.connect()
        response = await client.ask(build_request("/a", "Connection: close") + build_request("/b"))
        assert (response.body, response.headers["connection"], await client.read_until_eof()) == (
            b"GET /a ",
            "close",
            b"",
        )
        assert (await harness.ask(build_request("/c"))).body == b"GET /c "


@over_both_versions
async def test_chunked_body_is_decoded(app):
    async with start_http_server(app) as harness:
        response = await harness.ask(
            build_chunked_request("/", b"one ", b"two", end=b"0\r\nChecksum: 1\r\n\r\n")
        )
        assert response.body == b"POST / one two"


@over_both_versions
async def test_large_body_round_trips(app):
    body = bytes(range(256)) * 20_000
    async with start_http_server(app) as harness:
        assert (await harness.ask(build_request(method="POST", body=body))).body == b"POST / " + body


@pytest.mark.parametrize("upgrade", ["h2c", "websocket"])
async def test_declined_upgrade_preserves_request_body(app, upgrade):
    headers = ("Connection: Upgrade, HTTP2-Settings", f"Upgrade: {upgrade}", "HTTP2-Settings: AAMAAABk")
    async with start_http_server(app) as harness:
        client = await harness.connect()
        client.send(build_request("/a", *headers, method="POST", body=b"body"))
        client.send(
            build_request("/b", *headers, "Transfer-Encoding: chunked", method="PUT") + b"1\r\nx\r\n0\r\n\r\n"
        )
        client.send(build_request("/c", *headers, method="OPTIONS") + build_request("/d"))
        bodies = [(await client.read_response()).body for _ in range(4)]
        assert bodies == [b"POST /a body", b"PUT /b x", b"OPTIONS /c ", b"GET /d "]


@pytest.mark.parametrize(
    ("target", "path"),
    [
        ("http://h", "/"),
        ("http://h?q", "/"),
        ("HTTPS://h:443/a/b?q=/c", "/a/b"),
        ("/caf%C3%A9%20x", "/café x"),
        ("/a//double", "/a//double"),
        ("/a#fragment", "/a"),
    ],
)
async def test_request_target_is_normalized_to_decoded_path(app, target, path):
    async with start_http_server(app) as harness:
        assert (await harness.ask(build_request(target))).body.decode() == f"GET {path} "


@over_both_versions
async def test_100_continue_is_sent_on_first_body_read(app):
    async with start_http_server(app) as harness:
        client = await harness.connect()
        expect_continue_request = build_request(
            "/", "Expect: 100-Continue", "Content-Length: 2", method="POST"
        )
        assert (await client.ask(expect_continue_request)).status == 100
        assert (await client.ask(b"ok")).body == b"POST / ok"


async def test_unread_expect_continue_body_gets_no_100_and_closes_connection(app):
    async with start_http_server(app) as harness:
        client = await harness.connect()
        response = await client.ask(
            build_request("/unread", "Expect: 100-continue", "Content-Length: 2", method="POST")
        )
        assert (response.status, response.headers["connection"], await client.read_until_eof()) == (
            200,
            "close",
            b"",
        )


@over_both_versions
async def test_small_unread_body_is_discarded_and_connection_reused(app):
    async with start_http_server(app) as harness:
        client = await harness.connect()
        assert (
            await client.ask(build_request("/unread", "Content-Length: 100000", method="POST"))
        ).status == 200
        assert (await client.ask(b"x" * 100_000 + build_request("/next"))).body == b"GET /next "


@pytest.mark.parametrize(
    ("data", "status"),
    [
        (lambda: build_request("/unread", method="POST", body=b"x" * 8_000_000), 200),
        (lambda: build_chunked_request("/unread", b"x" * 8_000_000), 200),
        (lambda: build_request("/", "X: " + "x" * 8_000_000), 431),
    ],
    ids=["declared", "chunked", "rejected"],
)
async def test_early_response_reaches_client_that_reads_only_after_sending(app, data, status):
    async with start_http_server(app) as harness:
        client = await harness.connect()
        client.writer.transport.pause_reading()
        client.send(data())
        await client.writer.drain()
        client.writer.transport.resume_reading()
        assert (await client.read_response()).status == status
        assert await client.read_until_eof() == b""


POST = b"POST / HTTP/1.1\r\nHost: a\r\n"
INVALID_REQUESTS = {
    "TLS handshake": (b"\x16\x03\x01\x02\x00\x01", 400),
    "no Host": (b"GET / HTTP/1.1\r\n\r\n", 400),
    "two Hosts": (build_request("/", "Host: other"), 400),
    "invalid Host": (b"GET / HTTP/1.1\r\nHost: a/b c\r\n\r\n", 400),
    "no version": (b"GET /\r\n\r\n", 400),
    "HTTP/2.0": (build_request(version="2.0"), 505),
    "HTTP/2.0 kept alive": (build_request("/", "Proxy-Connection: keep-alive", version="2.0"), 505),
    "HTTP/2 preface": (b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n", 505),
    "bare LF": (b"GET / HTTP/1.1\nHost: a\n\n", 400),
    "folded header": (build_request("/", "A: b", " c"), 400),
    "space before colon": (build_request("/", "A : b"), 400),
    "NUL in a value": (build_request("/", "A: b\0c"), 400),
    "CONNECT": (build_request("host:443", method="CONNECT"), 501),
    "asterisk form for GET": (build_request("*"), 400),
    "other scheme": (build_request("ftp://h/"), 400),
    "userinfo in target": (build_request("http://u@h/"), 400),
    "chunked on 1.0": (b"POST / HTTP/1.0\r\nTransfer-Encoding: chunked\r\n\r\n0\r\n\r\n", 400),
    "unknown coding": (POST + b"Transfer-Encoding: gzip, chunked\r\n\r\n0\r\n\r\n", 501),
    "chunked not last": (POST + b"Transfer-Encoding: chunked, gzip\r\n\r\n", 400),
    "empty coding": (POST + b"Transfer-Encoding:\r\n\r\n", 400),
    "length and chunked": (POST + b"Content-Length: 5\r\nTransfer-Encoding: chunked\r\n\r\n0\r\n\r\n", 400),
    "two lengths": (POST + b"Content-Length: 1\r\nContent-Length: 2\r\n\r\nab", 400),
    "signed length": (POST + b"Content-Length: +1\r\n\r\na", 400),
    "length overflow": (POST + b"Content-Length: " + b"9" * 30 + b"\r\n\r\n", 400),
    "invalid chunk size": (build_chunked_request("/", end=b"zz\r\n"), 400),
    "long line": (build_request("/" + "x" * 16384), 414),
    "large head": (build_request("/", *["X: " + "x" * 1000] * 66), 431),
    "many headers": (build_request("/", *["X: x"] * 200), 431),
    "unterminated header": (POST + b"X: " + b"x" * 200_000, 431),
    "unterminated padding": (POST + b"X: " + b" " * 200_000, 431),
    "unterminated chunk extension": (build_chunked_request("/", end=b"1;" + b"x" * 200_000), 431),
    "large trailers": (
        build_chunked_request("/", end=b"0\r\n" + b"X: %b\r\n" % (b"x" * 1000) * 66 + b"\r\n"),
        431,
    ),
    "many trailers": (build_chunked_request("/", end=b"0\r\n" + b"X: x\r\n" * 201 + b"\r\n"), 431),
}


@pytest.mark.parametrize(("data", "status"), INVALID_REQUESTS.values(), ids=INVALID_REQUESTS)
async def test_invalid_request_is_rejected_in_order_without_affecting_other_connections(
    app, data, status, caplog
):
    async with start_http_server(app) as harness:
        other_client, client = await harness.connect(), await harness.connect()
        assert (await client.ask(build_request("/slow") + data)).status == 200
        error_response = await client.read_response()
        assert (
            error_response.status,
            error_response.headers["connection"],
            await client.read_until_eof(),
        ) == (
            status,
            "close",
            b"",
        )
        assert (await other_client.ask(build_request("/valid"))).body == b"GET /valid "
    assert not get_error_records(caplog)


async def test_request_exactly_at_each_limit_is_served(app):
    async with start_http_server(app) as harness:
        client = await harness.connect()
        assert (await client.ask(build_request("/" + "x" * (16384 - len("GET / HTTP/1.1"))))).status == 200
        assert (await client.ask(build_request("/", *["X: x"] * 199))).status == 200
        assert (await client.ask(build_request("/", "X: " + "x" * 65_000))).status == 200
        assert (
            await client.ask(POST + b"Content-Length: " + b"0" * 5000 + b"1 \r\n\r\nx")
        ).body == b"POST / x"


@pytest.mark.parametrize("data", [POST, POST + b"Content-Length: 5\r\n\r\nab"], ids=["head", "body"])
async def test_truncated_request_returns_400(app, data, caplog):
    async with start_http_server(app) as harness:
        client = await harness.connect()
        client.send(data)
        client.half_close()
        assert (await client.read_response()).status == 400
    assert not get_error_records(caplog)


async def test_slow_request_head_returns_408(app):
    async with start_http_server(app, timeout_head=0.1) as harness:
        client = await harness.connect()
        client.send(POST)
        response = asyncio.create_task(client.read_response())
        while not response.done():
            client.send(b"X")
            await asyncio.sleep(0.01)
        assert response.result().status == 408


@over_both_versions
async def test_stalled_body_returns_408_and_slow_body_is_served(app, caplog):
    async with start_http_server(app, timeout_body=0.4) as harness:
        stalled, slow = await harness.connect(), await harness.connect()
        stalled.send(POST + b"Content-Length: 30\r\n\r\nab")
        slow.send(POST + b"Content-Length: 30\r\n\r\n")
        for _ in range(30):
            await asyncio.sleep(0.02)
            slow.send(b"x")
        assert ((await stalled.read_response()).status, (await slow.read_response()).status) == (408, 200)
    assert not get_error_records(caplog)


async def test_idle_timeout_closes_idle_connections_but_not_active_requests(app):
    async with start_http_server(app, timeout_keep_alive=0.05, timeout_head=0.1) as harness:
        idle_client, client = await harness.connect(), await harness.connect()
        assert (await client.ask(build_request("/slow?for=0.3"))).status == 200
        assert (await client.read_until_eof(), await idle_client.read_until_eof()) == (b"", b"")


async def test_write_timeout_closes_peer_that_stops_reading(app):
    async with start_http_server(app, timeout_write=0.1) as harness:
        client = await harness.connect()
        client.send(build_request(method="POST", body=b"x" * 12_000_000))
        await wait_until(lambda: harness.server.requests["2xx"] == 1 and harness.server.open_connections == 0)


@over_both_versions
async def test_connections_over_limit_concurrency_get_503_until_capacity_is_available(app):
    async with start_http_server(app, limit_concurrency=1) as harness:
        first = await harness.connect()
        assert (await harness.ask(build_request())).status == 503
        assert (await first.ask(build_request())).status == 200
        for client in harness.clients:
            client.close()
        await wait_until(lambda: harness.server.open_connections == 0)
        assert (await harness.ask(build_request())).status == 200


async def test_shutdown_closes_idle_connections_and_completes_in_flight_requests(app):
    async with start_http_server(app) as harness:
        idle, slow, in_head, in_body = [await harness.connect() for _ in range(4)]
        await idle.ask(build_request())
        slow.send(build_request("/slow?for=0.2") + build_request("/queued"))
        in_head.send(POST)
        in_body.send(POST + b"Content-Length: 2\r\n\r\na")
        shutdown = asyncio.create_task(harness.shutdown())
        assert await idle.read_until_eof() == b""
        with pytest.raises(ConnectionRefusedError):
            await harness.connect()
        assert (await slow.read_response()).body == b"GET /slow "
        for client, remaining_data, body in [
            (slow, b"", b"GET /queued "),
            (in_head, b"\r\n", b"POST / "),
            (in_body, b"b", b"POST / ab"),
        ]:
            response = await client.ask(remaining_data)
            assert (response.body, response.headers["connection"]) == (body, "close")
            client.close()
        await shutdown
        assert not len(harness.system.snapshot())


async def test_shutdown_cancels_and_logs_requests_that_exceed_timeout(app, caplog):
    async with start_http_server(app, timeout_graceful_shutdown=0.1) as harness:
        client = await harness.connect()
        client.send(build_request("/slow?for=600"))
        await harness.shutdown()
        assert await client.read_until_eof() == b""
        assert not len(harness.system.snapshot())
    assert "still running after timeout_graceful_shutdown=0.1 s" in caplog.text
    assert not get_error_records(caplog)


async def test_access_log_is_off_by_default_and_escapes_client_text(app, caplog):
    caplog.set_level("INFO", "uvactor.access")
    for access_log in (False, True):
        async with start_http_server(app, access_log=access_log) as harness:
            await harness.ask(build_request('/a"b?c=%0A', 'X-Forwarded-For: x" 1\t2'))
    assert caplog.messages == ['x%22%201%092:0 - "GET /a%22b?c=%0A HTTP/1.1" 200']


async def test_blank_lines_on_one_connection_do_not_count_toward_head_limit_of_another(app):
    async with start_http_server(app, limit_request_head=1000) as harness:
        blank_line_client, other = await harness.connect(), await harness.connect()
        blank_line_client.send(b"\r\n" * 450)
        await asyncio.sleep(0.05)
        head = build_request("/", "Cookie: " + "x" * 500)
        other.send(head[:-4])
        await asyncio.sleep(0.05)
        assert (await other.ask(head[-4:])).status == 200


async def test_body_timeout_excludes_time_queued_after_slow_request(app):
    async with start_http_server(app, timeout_body=0.2) as harness:
        client = await harness.connect()
        upload = build_request("/b", method="POST", body=b"hello")
        client.send(build_request("/slow?for=0.6") + upload[:-2])
        await asyncio.sleep(0.05)
        assert (await client.ask(upload[-2:])).status == 200
        assert (await client.read_response()).body == b"POST /b hello"
