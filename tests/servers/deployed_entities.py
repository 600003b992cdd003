"""An application with a durable counter per key, which the command's tests serve. Its store is in the cwd."""

from dataclasses import dataclass

from uvactor.durable import Entity, open_entities
from uvactor_servers import App, Response


@dataclass
class CounterState:
    count: int = 0


class Counter(Entity[CounterState]):
    async def increment(self) -> int:
        self.state.count += 1
        return self.state.count


app = App(lifespan=lambda system: open_entities(system, [Counter], store="counters.db"))


@app.get("/{key}")
async def increment_counter(request):
    key = request.params["key"]
    return Response(f"{key} {await request.state.get_proxy(Counter, key).increment()}")
