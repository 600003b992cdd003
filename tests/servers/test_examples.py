"""The programs in examples/servers, run as their documentation says."""

import asyncio
import hashlib
import signal
import sys

import httpx

from tests.servers.command import ROOT, start_process, start_server
from tests.servers.wire import TIMEOUT

EXAMPLES = ROOT / "examples" / "servers"


def create_http_client(server):
    return httpx.AsyncClient(base_url=server.url, trust_env=False, timeout=TIMEOUT)


async def assert_lines(client, *lines):
    for line in lines:
        assert await asyncio.wait_for(client.reader.readline(), TIMEOUT) == f"{line}\n".encode()


async def test_chat_separates_rooms_and_announces_disconnections():
    async with start_process(sys.executable, EXAMPLES / "chat.py", 0) as server:
        await server.wait_until_listening()
        ann, bob = await server.connect(), await server.connect()
        ann.send(b"ann\r\n")
        await assert_lines(ann, "* What is your name?", "* ann joined lobby")
        bob.send(b"bob\nhello\x1b\n/who\n/join games\nalone here\n/dance\n")
        await assert_lines(ann, "* bob joined lobby", "bob: hello", "* bob left lobby")
        await assert_lines(
            bob, "* What is your name?", "* bob joined lobby", "bob: hello", "* in lobby: ann, bob"
        )
        await assert_lines(
            bob, "* bob joined games", "bob: alone here", "* The commands are /join ROOM, /who and /quit"
        )
        ann.send(b"/join games\n")
        await assert_lines(ann, "* ann joined games")
        bob.reset()
        await assert_lines(ann, "* bob left games")
        ann.send(b"/quit\n")
        assert await ann.read_until_eof() == b""
        server.send_signal(signal.SIGINT)
        assert await server.wait_for_exit() == 0
        assert server.output == f"Listening on {server.url}\n"


async def test_key_value_service_counts_every_write_and_streams_its_changes():
    async with (
        start_server("http", "key_value:app", "--app-dir", EXAMPLES) as server,
        create_http_client(server) as client,
    ):
        await asyncio.gather(*(client.put("/keys/busy", json=value) for value in range(20)))
        assert (await client.get("/keys/busy")).json()["version"] == 20
        assert (await client.put("/keys/colour", content="not JSON")).status_code == 400
        async with client.stream("GET", "/events") as event_stream:
            lines = event_stream.aiter_lines()
            assert [await anext(lines) for _ in range(2)] == [": subscribed", ""]
            await client.put("/keys/colour", json="green\n")
            await client.delete("/keys/colour")
            data = r'data: {"key":"colour","value":"green\n","version":1}'
            assert [await anext(lines) for _ in range(6)] == [
                "event: put",
                data,
                "",
                "event: delete",
                data,
                "",
            ]
            await lines.aclose()
        assert (await client.get("/keys/colour")).status_code == 404
        server.send_signal(signal.SIGTERM)
        assert await server.wait_for_exit() == 0


async def test_fastapi_computes_hashes_in_the_pool():
    async with (
        start_server("http", "fastapi_pool:app", "--app-dir", EXAMPLES) as server,
        create_http_client(server) as client,
    ):
        result = (await client.post("/hashes", json={"password": "correct horse"})).json()
        salt = bytes.fromhex(result["salt"])
        assert result["scrypt"] == hashlib.scrypt(b"correct horse", salt=salt, n=2**14, r=8, p=5).hex()
        assert (await client.post("/hashes", json={"password": "short"})).status_code == 422
        server.send_signal(signal.SIGTERM)
        assert await server.wait_for_exit() == 0
