"""FastAPI in front of a pool of actors that do blocking work, each on its own thread.

pip install fastapi
uvactor http fastapi_pool:app --app-dir examples/servers
curl localhost:8000/hashes -H 'content-type: application/json' -d '{"password": "correct horse"}'
"""

import hashlib
import secrets
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from fastapi import FastAPI, HTTPException, Request
from pydantic import BaseModel, Field

from uvactor import Actor, ActorSystem, Ref

THREAD_COUNT = 4
HASH_TIMEOUT = 5.0


class Password(BaseModel):
    password: str = Field(min_length=8, max_length=1024)


class Hash(BaseModel):
    salt: str
    scrypt: str


class Hasher(Actor[str, Hash]):
    def receive(self, password: str) -> Hash:
        salt = secrets.token_bytes(16)
        digest = hashlib.scrypt(password.encode(), salt=salt, n=2**14, r=8, p=5)  # releases the GIL
        return Hash(salt=salt.hex(), scrypt=digest.hex())


@asynccontextmanager
async def lifespan(app: FastAPI) -> AsyncIterator[dict[str, Ref[str, Hash]]]:
    # The app has its own system, so it runs under any ASGI server, and under FastAPI's TestClient.
    async with ActorSystem() as system:
        yield {"hashers": system.pool(Hasher, size=THREAD_COUNT, thread=True)}


app = FastAPI(lifespan=lifespan)


@app.post("/hashes")
async def create_hash(body: Password, request: Request) -> Hash:
    try:
        return await request.state.hashers.ask(body.password, timeout=HASH_TIMEOUT)
    except TimeoutError:
        # The pool skips asks that have timed out, so its queue drains after an overload.
        raise HTTPException(503, "The server is overloaded", headers={"retry-after": "1"}) from None
