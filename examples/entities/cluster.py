"""The counter service on several machines. On each, set NATS_URL and DATABASE_URL, and run: uvactor http cluster:app"""

import os
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from counter import Counter, increment_counter

from uvactor import ActorSystem
from uvactor.durable import Entities, open_entities
from uvactor.remote import connect
from uvactor_servers import App


@asynccontextmanager
async def lifespan(system: ActorSystem) -> AsyncIterator[Entities]:
    async with (
        connect(system, os.environ["NATS_URL"]) as cluster,
        open_entities(system, [Counter], store=os.environ["DATABASE_URL"], cluster=cluster) as entities,
    ):
        yield entities


app = App(lifespan=lifespan)
app.post("/counters/{key}")(increment_counter)
