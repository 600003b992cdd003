"""A raw-socket client, a server harness and sample applications for byte-level tests."""

import asyncio
import socket
import struct
from contextlib import AsyncExitStack, asynccontextmanager
from dataclasses import dataclass

import pytest

from tests.runtime.support import wait_until as wait_until
from uvactor import ActorSystem
from uvactor_servers import App, Response, listen, serve

TIMEOUT = 20  # seconds; only a failing test waits this long

# Marks a test of behaviour that HTTP/1.1 and HTTP/2 share. The fixture is in conftest.py.
over_both_versions = pytest.mark.usefixtures("http_version")


async def wait_until_stable(get_value):
    """Poll `get_value()` and return its result once two consecutive results are equal."""
    previous_value = None
    while (value := get_value()) != previous_value:
        previous_value = value
        await asyncio.sleep(0.15)
    return value


def build_request(target="/", *headers, method="GET", body=None, version="1.1"):
    lines = [f"{method} {target} HTTP/{version}", "Host: test", *headers]
    if body is not None:
        lines.append(f"Content-Length: {len(body)}")
    return "\r\n".join([*lines, "", ""]).encode("latin-1") + (body or b"")


def build_chunked_request(target, *chunks, end=b"0\r\n\r\n"):
    head = build_request(target, "Transfer-Encoding: chunked", method="POST")
    return head + b"".join(b"%x\r\n%b\r\n" % (len(chunk), chunk) for chunk in chunks) + end


@dataclass
class RawResponse:
    status: int
    headers: dict
    body: bytes = b""
    trailers: dict | None = None


class ResponseReader:
    def __init__(self, reader):
        self.reader = reader

    async def _read_fields(self):
        fields = {}
        while (line := await self.reader.readuntil(b"\r\n")) != b"\r\n":
            name, value = line[:-2].decode("latin-1").split(": ", 1)
            fields[name] = f"{fields[name]}\n{value}" if name in fields else value
        return fields

    async def read_head(self):
        async with asyncio.timeout(TIMEOUT):
            version, status, _ = (await self.reader.readuntil(b"\r\n")).split(b" ", 2)
            assert version == b"HTTP/1.1"
            return RawResponse(int(status), await self._read_fields())

    async def read_chunk(self):
        async with asyncio.timeout(TIMEOUT):
            size = int(await self.reader.readuntil(b"\r\n"), 16)
            return (await self.reader.readexactly(size + 2))[:-2] if size else b""

    async def read_response(self):
        response = await self.read_head()
        async with asyncio.timeout(TIMEOUT):
            if "content-length" in response.headers:
                response.body = await self.reader.readexactly(int(response.headers["content-length"]))
            elif "transfer-encoding" in response.headers:
                while chunk := await self.read_chunk():
                    response.body += chunk
                response.trailers = await self._read_fields()
            elif response.status not in (100, 101, 204, 304):
                response.body = await self.reader.read()
        return response

    async def read_until_eof(self):
        """Read and return all bytes up to the server's EOF."""
        return await asyncio.wait_for(self.reader.read(), TIMEOUT)

    async def read_exactly(self, size):
        return await asyncio.wait_for(self.reader.readexactly(size), TIMEOUT)


class Client(ResponseReader):
    def __init__(self, reader, writer):
        super().__init__(reader)
        self.writer = writer
        self.send = writer.write
        self.half_close = writer.write_eof
        self.close = writer.close

    async def ask(self, data):
        """Send `data` and return the next response."""
        self.send(data)
        return await self.read_response()

    def reset(self):
        """Abort the connection with a TCP RST."""
        sock = self.writer.get_extra_info("socket")
        sock.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
        self.writer.transport.abort()


class ServerHarness:
    """A running server, its actor system and the clients connected to it."""

    def __init__(self, system, server, exit_stack):
        self.system = system
        self.server = server
        self.url = server.url
        self.shutdown = exit_stack.aclose
        self.clients = []

    async def connect(self, **options):
        if self.server.port:
            streams = await asyncio.open_connection(self.server.host, self.server.port, **options)
        else:
            streams = await asyncio.open_unix_connection(self.server.host, **options)
        self.clients.append(Client(*streams))
        return self.clients[-1]

    async def ask(self, data):
        """Send `data` on a new connection and return the response."""
        return await (await self.connect()).ask(data)


@asynccontextmanager
async def _run_server(start_server):
    async with ActorSystem() as system, AsyncExitStack() as exit_stack:
        harness = ServerHarness(
            system, await exit_stack.enter_async_context(start_server(system)), exit_stack
        )
        try:
            yield harness
        finally:
            for client in harness.clients:
                client.writer.transport.abort()


def start_http_server(app, **options):
    return _run_server(lambda system: serve(system, app, **{"port": 0, **options}))


def start_tcp_server(factory, *args, **options):
    return _run_server(lambda system: listen(system, factory, *args, **{"port": 0, **options}))


def create_echo_app():
    """Return an App that responds with the request's method, path and body.

    `/unread` responds without reading the body, and `/slow?for=SECONDS` sleeps first.
    """
    app = App()

    @app.route("/{rest:path}", methods=["GET", "POST", "PUT", "OPTIONS"])
    async def echo_request(request):
        if request.path == "/unread":
            return Response("unread")
        if request.path == "/slow":
            await asyncio.sleep(float(request.query.get("for", 0)))
        return Response(f"{request.method} {request.path} ".encode() + await request.body())

    return app


async def echo_asgi_app(scope, receive, send):
    """Respond as the App of `create_echo_app` does, through ASGI."""
    if scope["type"] != "http":
        return
    body = b"unread"
    if scope["path"] == "/slow":
        await asyncio.sleep(float(scope["query_string"].removeprefix(b"for=") or 0))
    if scope["path"] != "/unread":
        body = f"{scope['method']} {scope['path']} ".encode()
        message = {"more_body": True}
        while message["more_body"]:
            message = await receive()
            if message["type"] == "http.disconnect":
                return
            body += message["body"]
    await send_asgi_response(send, body)


async def send_asgi_response(send, body=b"", status=200):
    headers = [(b"content-length", b"%d" % len(body))]
    await send({"type": "http.response.start", "status": status, "headers": headers})
    await send({"type": "http.response.body", "body": body})


def create_single_route_app(handler, path="/"):
    app = App()
    app.route(path, methods=["GET", "POST"])(handler)
    return app


def get_error_records(caplog):
    return [record for record in caplog.records if record.levelname in ("ERROR", "CRITICAL")]


def has_ipv6():
    try:
        socket.create_server(("::1", 0), family=socket.AF_INET6).close()
    except OSError:
        return False
    return True
