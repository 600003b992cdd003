"""The behaviours of HTTP/1.1, HTTP/2 and TCP clients, each on one connection.

A behaviour raises `PayloadMismatch` for a wrong response, and any other exception for a missing one.
"""

import asyncio
import socket
from contextlib import asynccontextmanager, suppress

from tests.servers.http2_clients import TranslatingClient
from tests.servers.wire import Client, build_chunked_request, build_request
from tests.soak.payload import generate_payload

KIB = 1024
UNBOUNDED_SIZE = 10**12
HTTP1_SERVERS = ("app", "asgi")
HTTP2_SERVERS = ("app-http2", "asgi-http2")
BYTE_STREAM_SERVERS = (*HTTP1_SERVERS, "tcp")  # for behaviours that split or repeat raw bytes
ALL_SERVERS = (*BYTE_STREAM_SERVERS, *HTTP2_SERVERS)


class PayloadMismatch(Exception):
    pass


class Connection:
    """A connection to the server named `server_name`."""

    def __init__(self, client, server_name, random, soak):
        self.client = client
        self.server_name = server_name
        self.random = random
        self.server_timeout = soak.server_timeout
        self._totals = soak.totals

    def build_download(self, size, route="bytes"):
        """Return a request for `size` bytes, and the seed of those bytes."""
        seed = self.random.getrandbits(48)
        if self.server_name == "tcp":
            return f"{seed} {size}\n".encode(), seed
        return build_request(f"/{route}/{seed}/{size}"), seed

    def build_random_request(self, max_size):
        """Return a request to a random route, and the expected response body."""
        size = int(max_size ** self.random.random())
        route = (
            "bytes"
            if self.server_name == "tcp"
            else self.random.choice(["bytes", "stream", "echo", "chunked"])
        )
        request, seed = self.build_download(size, route)
        body = generate_payload(seed, size)
        if route == "echo":
            request = build_request("/echo", method="POST", body=body)
        elif route == "chunked":
            request = build_chunked_request("/echo", *filter(None, [body[: size // 3], body[size // 3 :]]))
        return request, body

    async def expect_response(self, expected_body):
        if self.server_name == "tcp":
            body = await self.client.read_exactly(len(expected_body))
        else:
            response = await self.client.read_response()
            assert response.status == 200, f"status {response.status}"
            body = response.body
        self.check_body(body, expected_body)

    def check_body(self, body, expected_body):
        if body != expected_body:
            raise PayloadMismatch(f"{len(body)} bytes differ from the {len(expected_body)} expected")
        self._totals["responses"] += 1
        self._totals["bytes"] += len(body)

    def pause_reading(self):
        self.client.writer.transport.pause_reading()


@asynccontextmanager
async def open_connection(soak, server_name, random):
    client_class = TranslatingClient if server_name in HTTP2_SERVERS else Client
    client = client_class(*await asyncio.open_connection("127.0.0.1", soak.ports[server_name]))
    # With a fixed receive buffer, a client that does not read soon causes backpressure in the server.
    client.writer.get_extra_info("socket").setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 128 * KIB)
    try:
        yield Connection(client, server_name, random, soak)
    finally:
        client.writer.transport.abort()


async def send_sequential_requests(connection):
    for _ in range(connection.random.randint(1, 30)):
        request, expected_body = connection.build_random_request(256 * KIB)
        connection.client.send(request)
        await connection.expect_response(expected_body)


async def pipeline_requests(connection):
    """Send many requests at once. On HTTP/2 they are concurrent streams."""
    exchanges = [connection.build_random_request(8 * KIB) for _ in range(connection.random.randint(2, 50))]
    connection.client.send(b"".join(request for request, _ in exchanges))
    for _, expected_body in exchanges:
        await connection.expect_response(expected_body)


async def half_close_after_request(connection):
    request, seed = connection.build_download(size := connection.random.randint(1, 8 * KIB))
    connection.client.send(request)
    connection.client.half_close()
    await connection.expect_response(generate_payload(seed, size))


async def read_response_slowly(connection):
    size = connection.random.randint(256 * KIB, 6144 * KIB)
    request, seed = connection.build_download(size, "bytes" if size < 1024 * KIB else "stream")
    connection.client.send(request)
    read_task = asyncio.ensure_future(connection.expect_response(generate_payload(seed, size)))
    for _ in range(5):
        connection.pause_reading()
        await asyncio.sleep(connection.random.uniform(0.02, 0.15))
        connection.client.writer.transport.resume_reading()
        await asyncio.sleep(0)
    await read_task


async def write_request_slowly(connection):
    request, expected_body = connection.build_random_request(4 * KIB)
    offsets = sorted(connection.random.choices(range(len(request)), k=12))
    for start, end in zip([0, *offsets], [*offsets, len(request)], strict=True):
        connection.client.send(request[start:end])
        await asyncio.sleep(connection.random.uniform(0, 0.04))
    await connection.expect_response(expected_body)


async def trigger_handler_error(connection):
    if connection.server_name == "tcp":
        connection.client.send(b"crash\n")
        connection.check_body(await connection.client.read_until_eof(), b"")
    elif connection.random.random() < 0.5:
        response = await connection.client.ask(build_request("/crash"))
        assert response.status == 500, f"status {response.status}"
    else:
        with suppress(asyncio.IncompleteReadError, ConnectionResetError):
            await connection.client.ask(build_request("/crash-in-body"))
            raise PayloadMismatch("a truncated response appeared complete")
    await asyncio.sleep(0.01)


async def reset_connection(connection):
    random = connection.random
    request, _ = random.choice(
        [connection.build_random_request(256 * KIB), connection.build_download(1024 * KIB, "stream")]
    )
    connection.client.send(request[: random.choice([None, random.randrange(len(request))])])
    await asyncio.sleep(random.uniform(0, 0.03))
    with suppress(OSError):
        connection.client.reset()


async def stall_request(connection):
    request = build_request("/echo", method="POST", body=bytes(100))
    connection.client.send(request[: connection.random.randint(1, 140)])
    response = await connection.client.read_response()
    assert response.status == 408, f"status {response.status}"


def send_unread_pipeline(connection):
    """Request gigabytes in many pipelined requests, and read nothing."""
    connection.pause_reading()
    request, _ = connection.build_download(64 * KIB)
    connection.client.send(request * (8192 * KIB // len(request)))


def request_unread_stream(connection):
    connection.pause_reading()
    connection.client.send(connection.build_download(UNBOUNDED_SIZE, "stream")[0])


async def leave_responses_unread(connection):
    is_pipeline = connection.server_name == "tcp" or (
        connection.server_name in HTTP1_SERVERS and connection.random.random() < 0.5
    )
    (send_unread_pipeline if is_pipeline else request_unread_stream)(connection)
    # Some clients disconnect first, and the server closes the others at its timeout.
    await asyncio.sleep(connection.random.uniform(0.1, 1.5) * connection.server_timeout)


# Each behaviour, its number of concurrent clients, and the servers to which it applies.
BEHAVIOURS = [
    (send_sequential_requests, 12, ALL_SERVERS),
    (pipeline_requests, 3, ALL_SERVERS),
    (half_close_after_request, 1, ("app", "tcp")),
    (read_response_slowly, 4, ALL_SERVERS),
    (write_request_slowly, 12, BYTE_STREAM_SERVERS),
    (trigger_handler_error, 2, ALL_SERVERS),
    (reset_connection, 4, ALL_SERVERS),
    (stall_request, 6, HTTP1_SERVERS),
    (leave_responses_unread, 6, ALL_SERVERS),
]
