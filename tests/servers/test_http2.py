"""HTTP/2: negotiation, header translation, concurrency, flow control, timeouts and shutdown."""

import asyncio
import json
import ssl
import sys

import httpx
import pytest
import trustme
from hyperframe.frame import DataFrame, GoAwayFrame, HeadersFrame, RstStreamFrame, WindowUpdateFrame

from tests.servers.frameworks import create_fastapi_app
from tests.servers.http2_clients import PREFACE, FrameClient, build_fields, build_frame
from tests.servers.test_real_programs import run_program
from tests.servers.wire import (
    TIMEOUT,
    build_request,
    create_echo_app,
    create_single_route_app,
    echo_asgi_app,
    get_error_records,
    send_asgi_response,
    start_http_server,
    wait_until,
    wait_until_stable,
)
from uvactor.extras import MissingExtra
from uvactor_servers import Response

MAX_CONCURRENT_STREAMS = 3
INITIAL_WINDOW_SIZE = 4
NO_ERROR = 0
CANCEL = 8


@pytest.fixture(params=["App", "ASGI"])
def app(request):
    return create_echo_app() if request.param == "App" else echo_asgi_app


def start_http2_server(app, **options):
    return start_http_server(app, http2=True, **options)


def create_blocking_app(kind, started_paths, may_continue):
    """Return an application that records each path, and responds once `may_continue` is set."""

    async def handle_request(request):
        started_paths.append(request.path)
        await may_continue.wait()
        return Response()

    async def asgi_app(scope, receive, send):
        if scope["type"] == "http":
            started_paths.append(scope["path"])
            await may_continue.wait()
            await send_asgi_response(send)

    return asgi_app if kind == "ASGI" else create_single_route_app(handle_request, "/{name:path}")


async def test_both_versions_share_one_port(app):
    async with start_http2_server(app) as harness:
        client = await FrameClient.connect(harness)
        client.send_request(1, "/two")
        assert (await client.read_response(1)).body == b"GET /two "
        assert (await harness.ask(build_request("/one", method="PUT"))).body == b"PUT /one "
        assert harness.server.requests["2xx"] == 2


async def test_preface_and_http1_request_may_arrive_byte_by_byte(app):
    async with start_http2_server(app) as harness:
        client, http1_client = FrameClient(await harness.connect()), await harness.connect()
        for byte, http1_byte in zip(PREFACE, build_request(method="POST"), strict=False):
            client.send(bytes([byte]))
            http1_client.send(bytes([http1_byte]))
            await asyncio.sleep(0.002)
        client.send(build_frame(4))
        client.send_request(1)
        assert (await client.read_response(1)).status == 200
        assert (await http1_client.ask(build_request(method="POST")[len(PREFACE) :])).status == 200


async def test_preface_after_http1_request_is_rejected(app):
    async with start_http2_server(app) as harness:
        client = await harness.connect()
        await client.ask(build_request())
        assert (await client.ask(PREFACE)).status == 505


@pytest.mark.parametrize(("server_http2", "client_http2"), [(True, True), (True, False), (False, True)])
async def test_alpn_selects_http2_only_if_both_sides_offer_it(app, server_http2, client_http2):
    authority = trustme.CA()
    server_context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    client_context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    authority.issue_cert("127.0.0.1").configure_cert(server_context)
    authority.configure_trust(client_context)
    body = bytes(range(256)) * 4000
    async with (
        start_http_server(app, ssl=server_context, http2=server_http2) as harness,
        httpx.AsyncClient(
            http2=client_http2, verify=client_context, trust_env=False, timeout=TIMEOUT
        ) as client,
    ):
        response = await client.post(harness.url, content=body)
    assert response.content == b"POST / " + body
    assert response.http_version == ("HTTP/2" if server_http2 and client_http2 else "HTTP/1.1")


async def test_missing_extra_names_install_command(monkeypatch):
    monkeypatch.setitem(sys.modules, "ngh2", None)
    with pytest.raises(MissingExtra, match=r"pip install 'uvactor\[http2\]'"):
        async with start_http2_server(create_echo_app()):
            pass


async def test_scope_has_host_from_authority_and_joined_cookies():
    scopes = []

    async def run_asgi_app(scope, receive, send):
        scopes.append(scope)
        await send_asgi_response(send)

    async with start_http2_server(run_asgi_app, lifespan="off") as harness:
        client = await FrameClient.connect(harness)
        client.send_request(1, "/a%20b?q=1", ("cookie", "a=1"), ("x-tag", "t"), ("cookie", "b=2"))
        await client.read_response(1)
        client.send(
            client.build_headers(
                3, [pair for pair in build_fields() if pair[0] != ":authority"] + [("host", "h")]
            )
        )
        await client.read_response(3)
    assert [scopes[0][key] for key in ("http_version", "path", "query_string")] == ["2", "/a b", b"q=1"]
    assert scopes[0]["headers"] == [(b"host", b"test"), (b"x-tag", b"t"), (b"cookie", b"a=1; b=2")]
    assert scopes[1]["headers"] == [(b"host", b"h")]


async def test_response_omits_connection_specific_headers_and_lowercases_names():
    names = ["Connection", "Keep-Alive", "Proxy-Connection", "Upgrade", "TE"]
    headers = {**dict.fromkeys(names, "close"), "X-Tag": " padded\t"}
    app = create_single_route_app(lambda request: Response("a", headers=headers))
    async with start_http2_server(app) as harness:
        client = await FrameClient.connect(harness)
        for stream_id in (1, 3):
            client.send_request(stream_id)
            response = await client.read_response(stream_id)
            assert response.headers.pop("date")
            assert response.headers == {"x-tag": "padded", "content-length": "1"}


@pytest.mark.parametrize(("method", "status"), [("HEAD", 200), ("GET", 204), ("GET", 304)])
@pytest.mark.parametrize("is_streamed", [False, True])
async def test_head_204_and_304_have_no_data_frames(method, status, is_streamed):
    async def app(scope, receive, send):
        await send({"type": "http.response.start", "status": status})
        await send({"type": "http.response.body", "body": b"body"})

    if not is_streamed:
        app = create_single_route_app(lambda request: Response(b"body", status))
    async with start_http2_server(app, lifespan="off") as harness:
        client = await FrameClient.connect(harness)
        client.send_request(1, method=method)
        frame = await client.read_frame(HeadersFrame)
        assert (frame.fields[":status"], "END_STREAM" in frame.flags) == (str(status), True)
        assert await client.synchronize() == []


async def test_trailers_are_received_and_sent():
    async def return_trailers(request):
        await request.body()
        return Response.json(request.trailers.pairs())

    async def send_trailers(scope, receive, send):
        await send({"type": "http.response.start", "status": 200, "trailers": True})
        await send({"type": "http.response.body", "body": b"data"})
        await send({"type": "http.response.trailers", "headers": [(b"sum", b"9")]})

    async with start_http2_server(create_single_route_app(return_trailers)) as harness:
        client = await FrameClient.connect(harness)
        client.send_request(1, method="POST", end_stream=False)
        client.send(client.build_headers(1, [("sum", "9")]))
        assert json.loads((await client.read_response(1)).body) == [["sum", "9"]]
    async with start_http2_server(send_trailers, lifespan="off") as harness:
        client = await FrameClient.connect(harness)
        client.send_request(1, "/", ("te", "trailers"))
        assert (await client.read_frame(DataFrame)).data == b"data"
        assert (await client.read_frame(HeadersFrame)).fields == {"sum": "9"}


async def test_extra_headers_and_access_log_apply(app, caplog):
    caplog.set_level("INFO", "uvactor.access")
    async with start_http2_server(app, access_log=True, headers=[("X-Tag", "t")]) as harness:
        client = await FrameClient.connect(harness)
        client.send_request(1, "/a?b")
        assert (await client.read_response(1)).headers["x-tag"] == "t"
    assert caplog.messages[0].endswith('"GET /a?b HTTP/2" 200')


async def test_body_in_tiny_frames_is_intact(app):
    body = bytes(range(256)) * 8
    async with start_http2_server(app) as harness:
        client = await FrameClient.connect(harness)
        client.send_request(1, method="POST", end_stream=False)
        client.send(b"".join(build_frame(0, 0, 1, bytes([byte])) for byte in body))
        client.send_data(1, b"", end_stream=True)
        assert (await client.read_response(1)).body == b"POST / " + body


async def test_slow_stream_does_not_delay_later_stream(app):
    async with start_http2_server(app, timeout_graceful_shutdown=0) as harness:
        client = await FrameClient.connect(harness)
        client.send_request(1, "/slow?for=600")
        client.send_request(3, "/fast")
        assert (await client.read_response(3)).body == b"GET /fast "


@pytest.mark.parametrize("kind", ["App", "ASGI"])
async def test_reset_streams_with_running_handlers_count_against_stream_limit(kind):
    started_paths, may_continue = [], asyncio.Event()
    async with start_http2_server(create_blocking_app(kind, started_paths, may_continue)) as harness:
        client = await FrameClient.connect(harness)
        limit = client.server_settings[MAX_CONCURRENT_STREAMS]
        stream_ids = range(1, 2 * limit, 2)
        for stream_id in stream_ids:
            client.send_request(stream_id)
        await wait_until(lambda: len(started_paths) == limit)
        for stream_id in stream_ids:
            client.send_reset(stream_id)
        client.send_request(1001, "/cancelled")
        client.send_request(1003, "/queued")
        await client.synchronize()
        client.send_reset(1001)
        await client.synchronize()
        assert len(started_paths) == limit
        may_continue.set()
        assert (await client.read_response(1003)).status == 200
        assert started_paths[limit:] == ["/queued"]


@pytest.mark.parametrize("kind", ["App", "ASGI"])
async def test_limit_concurrency_counts_streams(kind):
    started_paths, may_continue = [], asyncio.Event()
    app = create_blocking_app(kind, started_paths, may_continue)
    async with start_http2_server(app, limit_concurrency=2) as harness:
        client = await FrameClient.connect(harness)
        for stream_id in (1, 3, 5):
            client.send_request(stream_id)
        assert (await client.read_response(5)).status == 503
        may_continue.set()
        assert (await client.read_response(3)).status == 200


async def test_reset_stream_is_asgi_disconnect(caplog):
    message_types = []

    async def run_asgi_app(scope, receive, send):
        for _ in range(2):
            message_types.append((await receive())["type"])
        await send_asgi_response(send, b"discarded")

    async with start_http2_server(run_asgi_app, lifespan="off") as harness:
        client = await FrameClient.connect(harness)
        client.send_request(1)
        await wait_until(lambda: message_types)
        client.send_reset(1)
        await wait_until(lambda: message_types == ["http.request", "http.disconnect"])
        assert not [frame for frame in await client.synchronize() if frame.stream_id]
    assert not get_error_records(caplog)


async def test_streaming_response_follows_flow_control_and_closes_on_reset(caplog):
    produced, closed = [], []

    async def generate_chunks():
        try:
            while True:
                produced.append(1)
                yield bytes(10_000)
        finally:
            closed.append(True)

    app = create_single_route_app(lambda request: Response.stream(generate_chunks()))
    async with start_http2_server(app) as harness:
        client = await FrameClient.connect(harness, {INITIAL_WINDOW_SIZE: 0})
        client.send_request(1)
        await client.read_frame(HeadersFrame)
        assert await wait_until_stable(lambda: len(produced)) < 20
        client.send_window_update(0, 1_000_000)
        client.send_window_update(1, 1_000_000)
        received_size = 0
        while received_size < 1_000_000:
            received_size += len((await client.read_frame(DataFrame)).data)
        assert await wait_until_stable(lambda: len(produced)) < 120
        client.send_reset(1)
        await wait_until(lambda: closed)
    assert not get_error_records(caplog)


async def test_upload_window_opens_only_as_application_reads():
    may_continue = asyncio.Event()

    async def count_body_bytes(request):
        await may_continue.wait()
        return Response.json(len(await request.body()))

    async with start_http2_server(create_single_route_app(count_body_bytes), timeout_body=0.2) as harness:
        client = await FrameClient.connect(harness)
        window_size = client.server_settings[INITIAL_WINDOW_SIZE]
        client.send_request(1, method="POST", end_stream=False)
        client.send_data(1, bytes(window_size))
        await asyncio.sleep(0.6)  # longer than timeout_body, which must not run while the window is closed
        assert not [frame for frame in await client.synchronize() if frame.stream_id]
        may_continue.set()
        assert (await client.read_frame(WindowUpdateFrame)).stream_id == 1
        client.send_data(1, b"x", end_stream=True)
        assert json.loads((await client.read_response(1)).body) == window_size + 1


async def test_unread_uploads_do_not_exhaust_connection_window(app):
    async with start_http2_server(app, timeout_graceful_shutdown=0) as harness:
        client = await FrameClient.connect(harness)
        for stream_id in range(1, 198, 2):
            client.send_request(stream_id, "/slow?for=600", method="POST", end_stream=False)
            client.send_data(stream_id, bytes(client.server_settings[INITIAL_WINDOW_SIZE]))
        client.send_request(199, method="POST", end_stream=False)
        client.send_data(199, b"body", end_stream=True)
        assert (await client.read_response(199)).body == b"POST / body"


async def test_early_response_reaches_client_that_reads_only_after_sending(app):
    async with (
        start_http2_server(app) as harness,
        httpx.AsyncClient(http1=False, http2=True, trust_env=False, timeout=TIMEOUT) as client,
    ):
        assert (await client.post(f"{harness.url}/unread", content=bytes(2_000_000))).text == "unread"


async def test_unfinished_upload_is_reset_without_error_after_response(app):
    async with start_http2_server(app, timeout_body=0.1) as harness:
        client = await FrameClient.connect(harness)
        client.send_request(1, "/unread", method="POST", end_stream=False)
        assert (await client.read_response(1)).body == b"unread"
        assert (await client.read_frame(RstStreamFrame)).error_code == NO_ERROR


async def test_stalled_body_returns_408_on_its_stream_only(app, caplog):
    async with start_http2_server(app, timeout_body=0.1) as harness:
        client = await FrameClient.connect(harness)
        client.send_request(1, method="POST", end_stream=False)
        assert (await client.read_response(1)).status == 408
        client.send_request(3)
        assert (await client.read_response(3)).status == 200
    assert not get_error_records(caplog)


async def test_stream_whose_window_stays_closed_is_reset_after_timeout_write(app):
    async with start_http2_server(app, timeout_write=0.1) as harness:
        client = await FrameClient.connect(harness, {INITIAL_WINDOW_SIZE: 0})
        client.send_request(1)
        assert (await client.read_frame(RstStreamFrame)).error_code == CANCEL
        client.send_request(3)
        client.send_window_update(3, 100)
        assert (await client.read_response(3)).status == 200


async def test_idle_connection_gets_goaway_even_if_it_pings(app):
    async with start_http2_server(app, timeout_keep_alive=0.1) as harness:
        client = await FrameClient.connect(harness)
        client.send_request(1, "/slow?for=0.3")
        assert (await client.read_response(1)).status == 200
        goaway = asyncio.create_task(client.read_frame(GoAwayFrame))
        while not goaway.done():
            client.send(build_frame(6, payload=bytes(8)))
            await asyncio.sleep(0.02)
        assert (goaway.result().last_stream_id, goaway.result().error_code) == (1, NO_ERROR)


@pytest.mark.parametrize("size", [10, len(PREFACE), 100])
async def test_incomplete_preface_or_header_block_is_closed_after_timeout_head(app, size):
    data = PREFACE + build_frame(4) + build_frame(1, 0, 1, b"\x82")
    async with start_http2_server(app, timeout_head=0.1) as harness:
        client = await harness.connect()
        client.send(data[:size])
        await client.read_until_eof()
        client.close()
        await wait_until(lambda: not len(harness.system.snapshot()))


async def test_shutdown_sends_two_goaways_and_completes_streams_in_flight(app, caplog):
    async with start_http2_server(app) as harness:
        client = await FrameClient.connect(harness)
        client.send_request(1, method="POST", end_stream=False)
        await client.synchronize()
        shutdown = asyncio.create_task(harness.shutdown())
        assert (await client.read_frame(GoAwayFrame)).last_stream_id == 2**31 - 1
        assert (await client.read_frame(GoAwayFrame)).last_stream_id == 1
        client.send_request(3, "/ignored")
        client.send_data(1, b"body", end_stream=True)
        assert (await client.read_response(1)).body == b"POST / body"
        assert await client.client.read_until_eof() == b""
        client.client.close()
        await shutdown
        assert not len(harness.system.snapshot())
    assert not caplog.records


async def test_shutdown_cancels_handlers_that_exceed_timeout(app, caplog):
    async with start_http2_server(app, timeout_graceful_shutdown=0.1) as harness:
        client = await FrameClient.connect(harness)
        for stream_id in (1, 3):
            client.send_request(stream_id, "/slow?for=600")
        await client.synchronize()
        await harness.shutdown()
        assert not len(harness.system.snapshot())
    assert "timeout_graceful_shutdown" in caplog.text
    assert not get_error_records(caplog)


async def test_shutdown_resets_event_stream(caplog):
    async def generate_events():
        yield "data: first\n\n"
        await asyncio.Event().wait()

    headers = {"content-type": "text/event-stream"}
    app = create_single_route_app(lambda request: Response.stream(generate_events(), headers=headers))
    async with start_http2_server(app) as harness:
        client = await FrameClient.connect(harness)
        client.send_request(1)
        await client.read_frame(DataFrame)
        shutdown = asyncio.create_task(harness.shutdown())
        assert (await client.read_frame(RstStreamFrame)).stream_id == 1
        client.client.close()
        await shutdown
    assert not caplog.records


async def test_streams_in_flight_complete_after_client_goaway(app):
    async with start_http2_server(app) as harness:
        client = await FrameClient.connect(harness)
        client.send_request(1, "/slow?for=0.05")
        client.send(GoAwayFrame(0).serialize())
        assert (await client.read_response(1)).body == b"GET /slow "
        assert await client.client.read_until_eof() == b""
        client.client.close()
        await wait_until(lambda: not len(harness.system.snapshot()))


async def test_handlers_finish_and_actors_terminate_after_connection_loss():
    started_paths, may_continue = [], asyncio.Event()
    async with start_http2_server(create_blocking_app("App", started_paths, may_continue)) as harness:
        client = await FrameClient.connect(harness)
        for stream_id in (1, 3, 5):
            client.send_request(stream_id)
        await wait_until(lambda: len(started_paths) == 3)
        client.client.reset()
        await wait_until(lambda: harness.server.open_connections == 0)
        assert len(harness.system.snapshot())
        may_continue.set()
        await wait_until(lambda: not len(harness.system.snapshot()))
        assert harness.system.snapshot().dead_letters == 0


@pytest.mark.filterwarnings("ignore:Duplicate Operation ID")
async def test_fastapi_responds_identically_over_both_versions():
    async with start_http2_server(create_fastapi_app([])) as harness:
        results = []
        for http2 in (False, True):
            async with httpx.AsyncClient(
                base_url=harness.url, http1=not http2, http2=http2, trust_env=False, timeout=TIMEOUT
            ) as client:
                responses = await asyncio.gather(
                    client.get("/login", follow_redirects=True),
                    client.get("/file", headers={"range": "bytes=3-10"}),
                    client.get("/events"),
                    client.get("/openapi.json"),
                    client.delete("/items/a"),
                    client.get("/missing"),
                )
            assert {response.http_version for response in responses} == {"HTTP/2" if http2 else "HTTP/1.1"}
            results.append([(response.status_code, response.content) for response in responses[1:]])
            assert responses[0].json()[-1] == {"a": "1", "b": "2"}
    assert results[0] == results[1]


async def test_curl_uploads_with_prior_knowledge(app):
    if "HTTP2" not in await run_program("curl", "--version"):
        pytest.skip("this curl has no HTTP/2")
    async with start_http2_server(app) as harness:
        flags = ["-q", "-sS", "--noproxy", "*", "--http2-prior-knowledge", "-w", "%{http_version}"]
        output = await run_program("curl", *flags, "--data-binary", "@-", harness.url, stdin=b"x" * 2_000_000)
    assert output == "POST / " + "x" * 2_000_000 + "2"


async def test_nghttp_uploads_with_padding_trailers_and_small_windows(app):
    flags = ["--data=-", "--padding=100", "--trailer=sum: 1", "--window-bits=10", "--expect-continue"]
    async with start_http2_server(app) as harness:
        output = await run_program("nghttp", *flags, harness.url, stdin=b"x" * 1_000_000)
    assert output == "POST / " + "x" * 1_000_000


async def test_h2load_completes_every_request(app):
    async with start_http2_server(app) as harness:
        report = await run_program("h2load", "-n", "2000", "-c", "4", "-m", "100", f"{harness.url}/slow")
    assert "2000 succeeded, 0 failed" in report
