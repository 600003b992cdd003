"""The live feed of examples/entities/auction_live.py."""

import json
import signal
from contextlib import AsyncExitStack

import httpx

from tests.servers.command import ROOT, start_server
from tests.servers.test_websocket import connect_websocket
from tests.servers.wire import TIMEOUT


async def test_every_feed_receives_each_change_across_workers(tmp_path):
    flags = ["--app-dir", ROOT / "examples" / "entities", "--workers", 2]
    async with (
        start_server("http", "auction_live:app", *flags, cwd=tmp_path) as server,
        httpx.AsyncClient(base_url=server.url, trust_env=False, timeout=TIMEOUT) as client,
        AsyncExitStack() as stack,
    ):
        assert "<title>Live auction</title>" in (await client.get("/")).text
        feeds = [
            await stack.enter_async_context(connect_websocket(server, "/auctions/a/live")) for _ in range(6)
        ]
        for feed in feeds:
            assert json.loads(await feed.recv()) == {"highest_bid": None, "status": "new"}
        bid = {"bidder": "Ann", "amount": 5}
        (await client.put("/auctions/a", json=600)).raise_for_status()
        (await client.post("/auctions/a/bids", json=bid)).raise_for_status()
        for feed in feeds:
            assert json.loads(await feed.recv()) == {"highest_bid": None, "status": "open"}
            assert json.loads(await feed.recv()) == {"highest_bid": bid, "status": "open"}
        server.send_signal(signal.SIGTERM)
        for feed in feeds:
            await feed.wait_closed()
            assert feed.close_code == 1012
        assert await server.wait_for_exit() == 0
        assert "Traceback" not in server.output
