"""The reference application in ASGI, without a framework."""

import asyncio
from collections.abc import Awaitable, Callable
from typing import Any
from urllib.parse import parse_qsl

import msgspec

from uvactor_bench.reference.garbage_collection import tune_garbage_collector

from . import LARGE_BODY, STREAM_CHUNK, STREAM_CHUNK_COUNT, TIMER_SECONDS
from .service import BackendClient, Inventory, create_receipt

type Message = dict[str, Any]
type Receive = Callable[[], Awaitable[Message]]
type Send = Callable[[Message], Awaitable[None]]

_JSON, _TEXT, _BINARY = b"application/json", b"text/plain", b"application/octet-stream"

backend = BackendClient()
inventory = Inventory()


async def app(scope: Message, receive: Receive, send: Send) -> None:
    if scope["type"] != "http":
        await (run_lifespan if scope["type"] == "lifespan" else echo_messages)(receive, send)
        return
    method, path = scope["method"], scope["path"]
    status, content_type, body = 200, None, b""
    if method == "GET" and path in ("/", "/async"):
        pass
    elif method == "GET" and path == "/timer":
        await asyncio.sleep(TIMER_SECONDS)
    elif method == "GET" and path.startswith("/backend/"):
        content_type, body = _TEXT, await backend.send_request(path.removeprefix("/backend/"))
    elif method == "GET" and path.startswith("/users/"):
        query = dict(parse_qsl(scope["query_string"].decode()))
        agent = dict(scope["headers"]).get(b"user-agent", b"").decode()
        user = {"id": path.removeprefix("/users/"), "q": query.get("q"), "agent": agent}
        content_type, body = _JSON, msgspec.json.encode(user)
    elif method == "POST" and path == "/orders":
        while (message := await receive()).get("more_body"):
            body += message["body"]
        content_type, body = (
            _JSON,
            msgspec.json.encode(create_receipt(msgspec.json.decode(body + message["body"]))),
        )
    elif method == "GET" and path.startswith("/stock/"):
        sku = path.removeprefix("/stock/")
        content_type, body = _JSON, msgspec.json.encode({"sku": sku, "level": inventory.get_level(sku)})
    elif method == "GET" and path == "/large":
        content_type, body = _BINARY, LARGE_BODY
    elif method == "GET" and path == "/stream":
        await stream_chunks(send)
        return
    elif method == "POST" and path == "/upload":
        size = 0
        while (message := await receive()).get("more_body"):
            size += len(message["body"])
        content_type, body = _TEXT, b"%d" % (size + len(message["body"]))
    else:
        status = 404
    headers = [(b"content-length", b"%d" % len(body))]
    if content_type:
        headers.append((b"content-type", content_type))
    await send({"type": "http.response.start", "status": status, "headers": headers})
    await send({"type": "http.response.body", "body": body})


async def stream_chunks(send: Send) -> None:
    await send({"type": "http.response.start", "status": 200, "headers": [(b"content-type", _BINARY)]})
    for _ in range(STREAM_CHUNK_COUNT):
        await send({"type": "http.response.body", "body": STREAM_CHUNK, "more_body": True})
    await send({"type": "http.response.body", "body": b""})


async def echo_messages(receive: Receive, send: Send) -> None:
    await receive()
    await send({"type": "websocket.accept"})
    while (message := await receive())["type"] == "websocket.receive":
        await send({"type": "websocket.send", "bytes": message["bytes"]})


async def run_lifespan(receive: Receive, send: Send) -> None:
    for phase in ("startup", "shutdown"):
        await receive()
        await send({"type": f"lifespan.{phase}.complete"})


tune_garbage_collector()
