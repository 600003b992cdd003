"""A durable counter per key. Run it with: uvactor http counter:app --workers 2"""

from dataclasses import dataclass

from uvactor.durable import Entity, open_entities
from uvactor_servers import App, Request, Response


@dataclass
class CounterState:
    count: int = 0


class Counter(Entity[CounterState]):
    async def increment(self) -> int:
        self.state.count += 1
        return self.state.count  # sent once the new state is on disk


app = App(lifespan=lambda system: open_entities(system, [Counter], store="counters.db"))


@app.post("/counters/{key}")
async def increment_counter(request: Request) -> Response:
    counter = request.state.get_proxy(Counter, request.params["key"])
    return Response.json({"count": await counter.increment()})
