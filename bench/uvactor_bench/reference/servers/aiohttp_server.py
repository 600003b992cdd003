"""The reference application on aiohttp and uvloop. Arguments: http|routes PORT."""

import asyncio
import sys

import msgspec
import uvloop
from aiohttp import web

from ..garbage_collection import tune_garbage_collector
from . import BACKLOG, LARGE_BODY, ROUTE_COUNT, STREAM_CHUNK, STREAM_CHUNK_COUNT, TIMER_SECONDS
from .service import BackendClient, Inventory, create_receipt

routes = web.RouteTableDef()
backend = BackendClient()
inventory = Inventory()


def create_json_response(value: object) -> web.Response:
    return web.Response(body=msgspec.json.encode(value), content_type="application/json")


@routes.get("/")
@routes.get("/async")
async def get_root(request: web.Request) -> web.Response:
    return web.Response()


@routes.get("/timer")
async def await_timer(request: web.Request) -> web.Response:
    await asyncio.sleep(TIMER_SECONDS)
    return web.Response()


@routes.get("/backend/{key}")
async def query_backend(request: web.Request) -> web.Response:
    return web.Response(body=await backend.send_request(request.match_info["key"]), content_type="text/plain")


@routes.get("/users/{id}")
async def get_user(request: web.Request) -> web.Response:
    agent = request.headers.get("User-Agent")
    return create_json_response({"id": request.match_info["id"], "q": request.query.get("q"), "agent": agent})


@routes.post("/orders")
async def create_order(request: web.Request) -> web.Response:
    return create_json_response(create_receipt(msgspec.json.decode(await request.read())))


@routes.get("/stock/{sku}")
async def get_stock(request: web.Request) -> web.Response:
    sku = request.match_info["sku"]
    return create_json_response({"sku": sku, "level": inventory.get_level(sku)})


@routes.get("/large")
async def get_large_body(request: web.Request) -> web.Response:
    return web.Response(body=LARGE_BODY)


@routes.get("/stream")
async def stream_chunks(request: web.Request) -> web.StreamResponse:
    response = web.StreamResponse()
    await response.prepare(request)
    for _ in range(STREAM_CHUNK_COUNT):
        await response.write(STREAM_CHUNK)
    return response


@routes.post("/upload")
async def receive_upload(request: web.Request) -> web.Response:
    size = 0
    async for chunk in request.content.iter_any():
        size += len(chunk)
    return web.Response(text=str(size))


async def get_id(request: web.Request) -> web.Response:
    return web.Response(text=request.match_info["id"])


def main(mode: str, port: str) -> None:
    app = web.Application()
    app.add_routes(routes)
    if mode == "routes":
        app.add_routes(web.get(f"/api/r{index}/{{id}}", get_id) for index in range(ROUTE_COUNT))
    tune_garbage_collector()
    loop = uvloop.new_event_loop()
    web.run_app(app, host="127.0.0.1", port=int(port), backlog=BACKLOG, access_log=None, loop=loop)


if __name__ == "__main__":
    main(*sys.argv[1:])
