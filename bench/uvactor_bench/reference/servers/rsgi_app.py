"""The reference application in RSGI, granian's native interface."""

import asyncio
from typing import Any
from urllib.parse import parse_qsl

import msgspec

from uvactor_bench.reference.garbage_collection import tune_garbage_collector

from . import LARGE_BODY, STREAM_CHUNK, STREAM_CHUNK_COUNT, TIMER_SECONDS
from .service import BackendClient, Inventory, create_receipt

_JSON = [("content-type", "application/json")]
_TEXT = [("content-type", "text/plain")]
_BINARY = [("content-type", "application/octet-stream")]

backend = BackendClient()
inventory = Inventory()


async def app(scope: Any, protocol: Any) -> None:
    method, path = scope.method, scope.path
    if method == "GET" and path in ("/", "/async"):
        protocol.write(200, [])
    elif method == "GET" and path == "/timer":
        await asyncio.sleep(TIMER_SECONDS)
        protocol.write(200, [])
    elif method == "GET" and path.startswith("/backend/"):
        protocol.write_bytes(200, _TEXT, await backend.send_request(path.removeprefix("/backend/")))
    elif method == "GET" and path.startswith("/users/"):
        query, agent = dict(parse_qsl(scope.query_string)), scope.headers.get("user-agent")
        user = {"id": path.removeprefix("/users/"), "q": query.get("q"), "agent": agent}
        protocol.write_bytes(200, _JSON, msgspec.json.encode(user))
    elif method == "POST" and path == "/orders":
        receipt = create_receipt(msgspec.json.decode(await protocol.read()))
        protocol.write_bytes(200, _JSON, msgspec.json.encode(receipt))
    elif method == "GET" and path.startswith("/stock/"):
        sku = path.removeprefix("/stock/")
        protocol.write_bytes(200, _JSON, msgspec.json.encode({"sku": sku, "level": inventory.get_level(sku)}))
    elif method == "GET" and path == "/large":
        protocol.write_bytes(200, _BINARY, LARGE_BODY)
    elif method == "GET" and path == "/stream":
        writer = protocol.writer(200, _BINARY)
        for _ in range(STREAM_CHUNK_COUNT):
            await writer.write_bytes(STREAM_CHUNK)
    elif method == "POST" and path == "/upload":
        size = 0
        async for chunk in protocol.reader():
            size += len(chunk)
        protocol.write_str(200, _TEXT, str(size))
    else:
        protocol.write(404, [])


tune_garbage_collector()
