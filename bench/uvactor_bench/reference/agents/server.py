"""A scripted model that counts by calling `add`, then returns the total. Runs until its standard input closes."""

import asyncio
import os
import sys
from typing import Any

import uvactor
from uvactor_bench.suite import SPARE_CPU
from uvactor_servers.scripted_model import Call, Reply, scripted_model


def create_reply(request: dict[str, Any], delay: float) -> Reply:
    """Compute the reply from the whole history, so that a client that drops messages gets a wrong total."""
    messages = request["messages"]
    target = next(int(message["content"].split()[-1]) for message in messages if message["role"] == "user")
    results = [message["content"] for message in messages if message["role"] == "tool"]
    total = int(results[-1].split()[0]) if results else 0
    if len(results) == target:
        return Reply(str(total), delay=delay)
    return Reply(calls=[Call("add", {"a": total, "b": 1})], delay=delay)


async def main(delay: float) -> None:
    async with (
        uvactor.ActorSystem() as system,
        scripted_model(system, lambda request: create_reply(request, delay), record=False) as server,
    ):
        print(server.url, flush=True)
        await asyncio.to_thread(sys.stdin.read)


if __name__ == "__main__":
    if sys.platform == "linux" and SPARE_CPU in os.environ:
        os.sched_setaffinity(0, {int(os.environ[SPARE_CPU])})
    uvactor.run(main(float(sys.argv[1])))
