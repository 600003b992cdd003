"""The reference application as a uvactor `App`."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from uvactor import Actor, ActorSystem, Ref
from uvactor_servers import App, Request, Response

from . import LARGE_BODY, ROUTE_COUNT, STOCK_LEVELS, STREAM_CHUNK, STREAM_CHUNK_COUNT, TIMER_SECONDS
from .service import BackendClient, create_receipt


class InventoryActor(Actor[str, int]):
    def __init__(self) -> None:
        self.levels = dict(STOCK_LEVELS)
        self.lookup_count = 0

    def receive(self, sku: str) -> int:
        self.lookup_count += 1
        return self.levels.get(sku, 0)


@asynccontextmanager
async def start_inventory(system: ActorSystem) -> AsyncIterator[Ref[str, int]]:
    yield system.spawn(InventoryActor)


app = App(lifespan=start_inventory, per_worker_state=True)
backend = BackendClient()


@app.get("/")
def get_root(request: Request) -> Response:
    return Response()


@app.get("/async")
async def get_async(request: Request) -> Response:
    return Response()


@app.get("/timer")
async def await_timer(request: Request) -> Response:
    await asyncio.sleep(TIMER_SECONDS)
    return Response()


@app.get("/backend/{key}")
async def query_backend(request: Request) -> Response:
    return Response(await backend.send_request(request.params["key"]), headers={"content-type": "text/plain"})


@app.get("/users/{id}")
def get_user(request: Request) -> Response:
    agent = request.headers.get("user-agent")
    return Response.json({"id": request.params["id"], "q": request.query.get("q"), "agent": agent})


@app.post("/orders")
async def create_order(request: Request) -> Response:
    return Response.json(create_receipt(await request.json()))


@app.get("/stock/{sku}")
async def get_stock(request: Request) -> Response:
    sku = request.params["sku"]
    return Response.json({"sku": sku, "level": await request.state.ask(sku)})


@app.get("/large")
def get_large_body(request: Request) -> Response:
    return Response(LARGE_BODY, headers={"content-type": "application/octet-stream"})


async def generate_chunks() -> AsyncIterator[bytes]:
    for _ in range(STREAM_CHUNK_COUNT):
        yield STREAM_CHUNK


@app.get("/stream")
def stream_chunks(request: Request) -> Response:
    return Response.stream(generate_chunks(), headers={"content-type": "application/octet-stream"})


@app.post("/upload")
async def receive_upload(request: Request) -> Response:
    size = 0
    async for chunk in request.stream():
        size += len(chunk)
    return Response.text(str(size))


def get_id(request: Request) -> Response:
    return Response.text(request.params["id"])


many_routes_app = App()
for index in range(ROUTE_COUNT):
    many_routes_app.get(f"/api/r{index}/{{id}}")(get_id)
