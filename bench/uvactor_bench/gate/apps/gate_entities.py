"""A route that updates an entity. The store is in memory, so that the disk adds no noise."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from dataclasses import dataclass

from uvactor import ActorSystem
from uvactor.durable import Entities, Entity, open_entities
from uvactor_servers import App, Request, Response


@dataclass
class CounterState:
    count: int = 0


class Counter(Entity[CounterState]):
    async def increment_count(self) -> None:
        self.state.count += 1


@asynccontextmanager
async def open_counters(system: ActorSystem) -> AsyncIterator[Entities]:
    async with open_entities(system, [Counter], store=":memory:") as entities:
        yield entities


app = App(lifespan=open_counters)


@app.get("/counters/{key}")
async def increment_counter(request: Request) -> Response:
    await request.state.get_proxy(Counter, request.params["key"]).increment_count()
    return Response()
