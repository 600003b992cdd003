"""HTTP workers that share one counter. With nats-server running, start these in this directory:

python shared_counter.py
uvactor http shared_counter:app --workers 2
curl -X POST http://127.0.0.1:8000/hits
"""

import os
from contextlib import asynccontextmanager

import uvactor
from uvactor.remote import connect
from uvactor_servers import App, Request, Response

NATS_URL = os.environ.get("NATS_URL", "nats://127.0.0.1:4222")


class Counter(uvactor.Actor[int, int]):
    total = 0

    def receive(self, amount: int) -> int:
        self.total += amount
        return self.total


async def serve_counter() -> None:
    async with uvactor.ActorSystem() as system, connect(system, NATS_URL) as cluster:
        counter = system.spawn(Counter)
        await cluster.export(counter, "counter", message=int)
        print("exported", flush=True)
        await counter.result()


@asynccontextmanager
async def lifespan(system):
    async with connect(system, NATS_URL) as cluster:
        yield cluster.ref("counter", reply=int)


app = App(lifespan=lifespan, per_worker_state=True)  # each worker has a reference, not a counter


@app.post("/hits")
async def record_hit(request: Request) -> Response:
    try:
        return Response.json({"hits": await request.state.ask(1), "worker": os.getpid()})
    except uvactor.ActorStopped:
        return Response.text("the counter is unavailable", status=503)


if __name__ == "__main__":
    uvactor.run(serve_counter())
