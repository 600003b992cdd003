"""The programs in examples/remote."""

import asyncio
import os
import re
import sys
from pathlib import Path

import httpx

from tests.runtime.remote.support import ROOT

UVACTOR = str(Path(sys.executable).with_name("uvactor"))


def get_example_options(broker):
    return {"cwd": ROOT / "examples/remote", "env": os.environ | {"NATS_URL": broker.url}}


async def test_two_http_workers_share_one_counter(broker, start_process):
    counter = await start_process(sys.executable, "shared_counter.py", **get_example_options(broker))
    command = [UVACTOR, "http", "shared_counter:app", "--workers", "2", "--port", "0"]
    server = await start_process(*command, stderr=asyncio.subprocess.STDOUT, **get_example_options(broker))
    assert await counter.stdout.readline() == b"exported\n"
    url = re.search(r"http://\S+", (await server.stdout.readline()).decode())[0] + "/hits"
    replies = []
    async with (
        asyncio.timeout(60),
        httpx.AsyncClient(headers={"Connection": "close"}, trust_env=False) as client,
    ):
        while len({reply["worker"] for reply in replies}) < 2:
            replies.append((await client.post(url)).json())
        assert [reply["hits"] for reply in replies] == list(range(1, len(replies) + 1))
        counter.kill()
        await counter.wait()
        assert (await client.post(url, timeout=30)).status_code == 503
    server.terminate()
    assert await server.wait() == 0


async def test_agents_on_two_nodes_form_one_group(broker, start_process):
    program = [sys.executable, "agent_pool.py"]
    for node in [
        await start_process(*program, "serve", name, **get_example_options(broker))
        for name in ("east", "west")
    ]:
        assert await node.stdout.readline() == b"exported\n"
    questions = [f"question {number}" for number in range(40)]
    client = await start_process(*program, "ask", *questions, **get_example_options(broker))
    answers = [line.split(" received: ") for line in (await client.stdout.read()).decode().splitlines()]
    assert [question for _, question in answers] == questions
    assert {node for node, _ in answers} == {"east", "west"}
