"""`timeout_unread_body`: uploads that are blocked because the application does not read them."""

import asyncio
from contextlib import asynccontextmanager

import pytest

from tests.servers.http2_clients import FrameClient
from tests.servers.wire import (
    build_request,
    create_single_route_app,
    get_error_records,
    send_asgi_response,
    start_http_server,
    wait_until,
)
from uvactor_servers import ClientDisconnected, Response

BUFFERED_SIZE = 200_000  # pauses an HTTP/1 connection, and fits in the window of an HTTP/2 stream

pytestmark = pytest.mark.parametrize("http2", [False, True])


class DelayedReader:
    """An application that reads the body once `may_read` is set. `results` has its size, or None on disconnect."""

    def __init__(self, interface):
        self.may_read = asyncio.Event()
        self.results = []
        self.app = create_single_route_app(self.handle_request) if interface == "App" else self.handle_asgi

    async def handle_request(self, request):
        await self.may_read.wait()
        try:
            self.results.append(len(await request.body()))
        except ClientDisconnected:
            self.results.append(None)
        return Response("done")

    async def handle_asgi(self, scope, receive, send):
        if scope["type"] != "http":
            return
        await self.may_read.wait()
        size, message = 0, {"more_body": True}
        while message.get("more_body"):
            message = await receive()
            size += len(message.get("body", b""))
        self.results.append(size if message["type"] == "http.request" else None)
        await send_asgi_response(send, b"done")


@pytest.fixture(params=["App", "ASGI"])
def reader(request):
    return DelayedReader(request.param)


class Upload:
    """The client of one POST request whose body has `size` bytes."""

    def __init__(self, client, http2, size, headers):
        self.client, self.http2, self.remaining_size = client, http2, size
        if http2:
            client.send_request(1, "/", *headers, method="POST", end_stream=False)
        else:
            lines = [f"{name}: {value}" for name, value in headers]
            client.send(build_request("/", f"Content-Length: {size}", *lines, method="POST"))

    def send_body(self, size):
        self.remaining_size -= size
        if self.http2:
            self.client.send_data(1, bytes(size), end_stream=not self.remaining_size)
        else:
            self.client.send(bytes(size))

    async def read_response(self):
        return await (self.client.read_response(1) if self.http2 else self.client.read_response())


@asynccontextmanager
async def start_upload(app, http2, size, *headers, **options):
    async with start_http_server(app, http2=http2, **options) as harness:
        client = await (FrameClient.connect(harness) if http2 else harness.connect())
        yield Upload(client, http2, size, headers)


@pytest.mark.parametrize("expects_continue", [False, True])
async def test_unread_upload_gets_503_and_handler_sees_disconnect(reader, http2, expects_continue, caplog):
    headers = [("expect", "100-continue")] if expects_continue else []
    async with start_upload(reader.app, http2, 1_000_000, *headers, timeout_unread_body=0.1) as upload:
        if not expects_continue:
            upload.send_body(BUFFERED_SIZE)
        assert (await upload.read_response()).status == 503
        reader.may_read.set()
        await wait_until(lambda: reader.results)
    assert reader.results == [None]
    assert caplog.text.count("timeout_unread_body=0.1 s") == 1
    assert not get_error_records(caplog)


async def test_handler_may_read_later_than_timeout_body(reader, http2):
    async with start_upload(reader.app, http2, BUFFERED_SIZE + 1, timeout_body=0.2) as upload:
        upload.send_body(BUFFERED_SIZE)
        await asyncio.sleep(0.5)
        upload.send_body(1)
        reader.may_read.set()
        assert (await upload.read_response()).body == b"done"
    assert reader.results == [BUFFERED_SIZE + 1]


async def test_completely_received_body_has_no_timeout(reader, http2):
    size = 64 * 1024  # the last byte pauses an HTTP/1 connection
    async with start_upload(reader.app, http2, size, timeout_unread_body=0.1) as upload:
        upload.send_body(size)
        await asyncio.sleep(0.3)
        reader.may_read.set()
        assert (await upload.read_response()).body == b"done"


async def test_response_progress_restarts_timeout(http2):
    async def generate_chunks():
        for _ in range(40):
            yield b"x"
            await asyncio.sleep(0.02)

    app = create_single_route_app(lambda request: Response.stream(generate_chunks()))
    async with start_upload(app, http2, BUFFERED_SIZE + 1, timeout_unread_body=0.4) as upload:
        upload.send_body(BUFFERED_SIZE)
        assert (await upload.read_response()).body == b"x" * 40
