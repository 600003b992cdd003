"""Routes whose cost is dominated by a suspension, and by actor messages."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from uvactor import Actor, ActorSystem, Ref
from uvactor_servers import App, Request, Response

_MESSAGE_COUNT = 50


class Counter(Actor[int, int]):
    total = 0

    async def receive(self, amount: int) -> int:
        self.total += amount
        return self.total


@asynccontextmanager
async def start_counter(system: ActorSystem) -> AsyncIterator[Ref[int, int]]:
    yield system.spawn(Counter)


app = App(lifespan=start_counter)


@app.get("/suspend")
async def suspend_once(request: Request) -> Response:
    await asyncio.sleep(0)
    return Response()


@app.get("/messages")
async def send_messages(request: Request) -> Response:
    counter = request.state
    for _ in range(_MESSAGE_COUNT):
        counter.tell(1)
        await counter.ask(-1)
    return Response()
