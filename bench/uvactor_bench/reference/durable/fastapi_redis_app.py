"""The durable counter on FastAPI and Redis with `appendfsync always`. Redis shares the server's core."""

import asyncio
import os
import subprocess
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from pathlib import Path

from fastapi import FastAPI
from fastapi.responses import PlainTextResponse
from redis.asyncio import ConnectionPool, Redis, UnixDomainSocketConnection
from redis.exceptions import ConnectionError as RedisConnectionError

from uvactor_bench.reference.garbage_collection import tune_garbage_collector

os.chdir(os.environ["BENCH_DATA_DIRECTORY"])  # a relative socket path stays within the 100-byte limit
_SOCKET_PATH = "redis.sock"

# One connection per concurrent request, so that Redis can group all their writes into one sync.
redis = Redis(
    connection_pool=ConnectionPool(UnixDomainSocketConnection, max_connections=10_000, path=_SOCKET_PATH)
)


@asynccontextmanager
async def run_redis(app: FastAPI) -> AsyncIterator[None]:
    command = ["redis-server", "--port", "0", "--unixsocket", _SOCKET_PATH, "--tcp-backlog", "4096"]
    command += ["--save", "", "--appendonly", "yes", "--appendfsync", "always", "--loglevel", "warning"]
    Path(_SOCKET_PATH).unlink(missing_ok=True)
    with subprocess.Popen(command) as process:
        try:
            while not await is_redis_ready():
                if process.poll() is not None:
                    raise RuntimeError(f"redis-server exited with status {process.returncode}")
                await asyncio.sleep(0.01)
            yield
        finally:
            process.terminate()


async def is_redis_ready() -> bool:
    try:
        return Path(_SOCKET_PATH).exists() and bool(await redis.ping())
    except RedisConnectionError:
        return False


app = FastAPI(lifespan=run_redis)


@app.post("/counters/{key}")
async def increment_counter(key: str) -> PlainTextResponse:
    return PlainTextResponse(str(await redis.incr(key)))


tune_garbage_collector()
