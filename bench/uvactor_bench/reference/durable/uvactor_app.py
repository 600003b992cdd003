"""The durable counter as a uvactor entity, with the default durability."""

import os
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from pathlib import Path

from uvactor import ActorSystem
from uvactor.durable import Entities, open_entities
from uvactor_servers import App, Request, Response

from ..entities.counter import Counter


@asynccontextmanager
async def open_counters(system: ActorSystem) -> AsyncIterator[Entities]:
    store = str(Path(os.environ["BENCH_DATA_DIRECTORY"], "counters.db"))
    async with open_entities(system, [Counter], store=store) as entities:
        yield entities


app = App(lifespan=open_counters)


@app.post("/counters/{key}")
async def increment_counter(request: Request) -> Response:
    return Response.text(str(await request.state.get_proxy(Counter, request.params["key"]).increment_count()))
