"""Request: its attributes, body and client address."""

import asyncio
import json
from dataclasses import dataclass
from urllib.parse import parse_qs, parse_qsl

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.servers.wire import (
    build_chunked_request,
    build_request,
    create_echo_app,
    create_single_route_app,
    get_error_records,
    over_both_versions,
    start_http_server,
    wait_until_stable,
)
from uvactor_servers import ClientDisconnected, Query, Response


async def test_request_exposes_its_attributes():
    requests = []

    async def handle_request(request):
        requests.append(request)
        return Response(await request.body() + await request.body())

    async with start_http_server(create_single_route_app(handle_request, "/{x}")) as harness:
        client = await harness.connect()
        headers = ("X-Tag: one  ", "x-tag: two", "Empty:", "Transfer-Encoding: chunked")
        head = build_request("http://other/a%20b?q=1&q=2+3&blank", *headers, method="POST")
        assert (await client.ask(head + b"1\r\nx\r\n0\r\nSum: 9\r\n\r\n")).body == b"xx"
        (received,) = requests
        assert (received.method, received.path, received.scheme, received.state) == (
            "POST",
            "/a b",
            "http",
            None,
        )
        assert received.peer == client.writer.get_extra_info("sockname")
        assert (dict(received.query), received.query.get_all("q")) == ({"q": "1", "blank": ""}, ["1", "2 3"])
        assert (received.headers["X-TAG"], received.headers.get_all("x-Tag")) == ("one", ["one", "two"])
        assert (received.headers.get("Host"), received.headers["empty"], received.headers.get("no", 0)) == (
            "other",
            "",
            0,
        )
        assert "Sum" not in received.headers
        assert received.trailers.pairs() == [("sum", "9")]


@given(st.text("ab=&+%20C3A9;é"))
def test_query_parsing_matches_standard_library(query):
    assert Query(query.encode()).pairs() == parse_qsl(query, keep_blank_values=True)
    parsed = Query(query.encode())
    assert {name: parsed.get_all(name) for name in parsed} == parse_qs(query, keep_blank_values=True)
    assert parsed.get_all("absent") == []


@dataclass
class Wrapped:
    value: object


async def wrap_json(request):
    return Response.json(Wrapped(await request.json()), status=201, headers={"X-A": "b"})


@pytest.mark.parametrize("prefix", [b"", b"\xef\xbb\xbf"], ids=["plain", "with a byte order mark"])
@over_both_versions
async def test_json_round_trips(prefix):
    async with start_http_server(create_single_route_app(wrap_json)) as harness:
        response = await harness.ask(build_request(method="POST", body=prefix + '["é", 1.5]'.encode()))
        assert (response.status, json.loads(response.body)) == (201, {"value": ["é", 1.5]})
        assert (response.headers["content-type"], response.headers["x-a"]) == ("application/json", "b")


@pytest.mark.parametrize(
    "body", [b"", b"{", b'"\xff"', b"[" * 100_000, b"1e999"], ids=lambda body: repr(body[:5])
)
@over_both_versions
async def test_invalid_json_returns_400(body, caplog):
    async with start_http_server(create_single_route_app(wrap_json)) as harness:
        response = await harness.ask(build_request(method="POST", body=body))
        assert response.status == 400
        assert response.body.startswith(b"The body is not valid JSON")
    assert not get_error_records(caplog)


@over_both_versions
async def test_body_over_limit_returns_413_early():
    async with start_http_server(create_echo_app(), limit_request_body=10) as harness:
        assert (await harness.ask(build_request(method="POST", body=b"x" * 10))).status == 200
        expect_continue_request = build_request(
            "/", "Content-Length: 11", "Expect: 100-continue", method="POST"
        )
        assert (await harness.ask(expect_continue_request)).status == 413
        client = await harness.connect()
        client.send(build_chunked_request("/", b"x" * 6, end=b""))
        await asyncio.sleep(0.02)
        assert (await client.ask(b"5\r\nxxxxx\r\n")).status == 413


async def test_streamed_upload_has_no_size_limit_and_applies_backpressure():
    may_continue = asyncio.Event()

    async def count_body_bytes(request):
        await may_continue.wait()
        return Response.json(sum([len(chunk) async for chunk in request.stream()]))

    async with start_http_server(
        create_single_route_app(count_body_bytes), limit_request_body=10, timeout_body=0.2
    ) as harness:
        client = await harness.connect()
        client.send(build_request(method="POST", body=b"x" * 30_000_000))
        assert await wait_until_stable(client.writer.transport.get_write_buffer_size) > 15_000_000
        may_continue.set()
        assert (await client.read_response()).body == b"30000000"


@over_both_versions
async def test_reading_body_after_streaming_raises(caplog):
    async def read_body_twice(request):
        async for _ in request.stream():
            pass
        return Response(await request.body())

    async with start_http_server(create_single_route_app(read_body_twice)) as harness:
        assert (await harness.ask(build_request(method="POST", body=b"x"))).status == 500
    assert "already been streamed" in caplog.text


@pytest.mark.parametrize(
    ("allowed", "forwarded_for", "peer", "scheme"),
    [
        ("127.0.0.1", "6.6.6.6, 203.0.113.9", ["203.0.113.9", 0], "https"),
        ("127.0.0.1, 10.0.0.0/8", "6.6.6.6, 203.0.113.9:81, 10.1.2.3", ["203.0.113.9", 81], "https"),
        (["127.0.0.1"], "[2001:db8::1]:81", ["2001:db8::1", 81], "https"),
        ("127.0.0.1", "2001:db8::1", ["2001:db8::1", 0], "https"),
        ("*", "6.6.6.6, 203.0.113.9", ["6.6.6.6", 0], "https"),
        ("127.0.0.1", "", None, "https"),
        ("10.0.0.1", "203.0.113.9", None, "http"),
        (None, "203.0.113.9", None, "http"),
    ],
)
@over_both_versions
async def test_only_trusted_proxy_headers_are_applied(allowed, forwarded_for, peer, scheme):
    options = {"forwarded_allow_ips": allowed} if allowed else {"proxy_headers": False}
    app = create_single_route_app(lambda request: Response.json([request.peer, request.scheme]))
    async with start_http_server(app, **options) as harness:
        client = await harness.connect()
        response = await client.ask(
            build_request("/", f"X-Forwarded-For: {forwarded_for}", "X-Forwarded-Proto: https")
        )
        assert json.loads(response.body) == [peer or list(client.writer.get_extra_info("sockname")), scheme]


@over_both_versions
async def test_body_read_after_response_is_complete_or_raises():
    requests = []

    def store_request(request):
        requests.append(request)
        return Response(status=202)

    async with start_http_server(create_single_route_app(store_request)) as harness:
        client = await harness.connect()
        upload = build_request(method="POST", body=b"hello")
        await client.ask(upload[:-2])
        await client.ask(upload[-2:] + upload)
        with pytest.raises(ClientDisconnected, match="before its body was received"):
            await requests[0].body()
        assert await requests[1].body() == b"hello"


async def test_json_converts_to_a_type_and_names_the_invalid_field():
    @dataclass
    class Bid:
        amount: int

    async def place_bid(request):
        return Response(repr((await request.json(Bid)).amount))

    async with start_http_server(create_single_route_app(place_bid)) as harness:
        assert (await harness.ask(build_request(method="POST", body=b'{"amount": 12}'))).body == b"12"
        response = await harness.ask(build_request(method="POST", body=b'{"amount": "12"}'))
    assert response.status == 400
    assert b"$.amount" in response.body


@pytest.mark.parametrize("is_streamed", [False, True])
async def test_body_can_be_read_again_after_a_timeout(is_streamed):
    has_timed_out = asyncio.Event()

    async def read_twice(request):
        with pytest.raises(TimeoutError):
            await asyncio.wait_for(request.body(), 0.01)
        has_timed_out.set()
        if is_streamed:
            return Response(b"".join([chunk async for chunk in request.stream()]))
        return Response(await request.body())

    async with start_http_server(create_single_route_app(read_twice)) as harness:
        client = await harness.connect()
        upload = build_request(method="POST", body=b"hello")
        client.send(upload[:-2])
        await has_timed_out.wait()
        assert (await client.ask(upload[-2:])).body == b"hello"
