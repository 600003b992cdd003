"""examples/agents/chat_service.py on two workers, with turns that are killed by SIGKILL or cancelled."""

import asyncio
import json
import os
import socket
import subprocess
import sys
from contextlib import asynccontextmanager, contextmanager, suppress
from pathlib import Path

import httpx
import psutil
import pytest

from tests.runtime.agents.support import (
    TIMEOUT,
    create_stream,
    encode_delta,
    get_tool_results,
    serve_script,
)
from tests.runtime.support import has_exited, wait_until
from uvactor_servers.scripted_model import Call

EXAMPLES = Path(__file__).parents[3] / "examples" / "agents"


def kill_processes(processes):
    for process in processes:
        with suppress(psutil.NoSuchProcess):
            process.kill()


@contextmanager
def start_service(directory, model_url, listener):
    environment = os.environ | {
        "OPENAI_BASE_URL": model_url,
        "OPENAI_MODEL": "m",
        "PYTHONPATH": str(EXAMPLES),
    }
    command = [Path(sys.executable).with_name("uvactor"), "http", "chat_service:app", "--workers", "2"]
    command += ["--fd", str(listener.fileno())]
    with subprocess.Popen(command, cwd=directory, env=environment, pass_fds=[listener.fileno()]) as process:
        manager = psutil.Process(process.pid)
        try:
            yield manager
        finally:
            kill_processes([manager, *manager.children(recursive=True)])


@asynccontextmanager
async def subscribe_events(client):
    async with client.stream("GET", "/chats/ada/events") as response:
        lines = response.aiter_lines()
        assert await anext(lines) == ": subscribed"

        async def wait_for_event(event_type):
            async for line in lines:
                if line and (event := json.loads(line.removeprefix("data: ")))["type"] == event_type:
                    return event
            raise AssertionError(f"the stream ended without a {event_type} event")

        yield wait_for_event
        await lines.aclose()


@pytest.mark.parametrize("stage", ["tool call", "model request"])
async def test_turn_resumes_after_sigkill_without_repeating_its_tool_call(tmp_path, stage):
    orders, may_answer = tmp_path / "orders.log", asyncio.Event()
    if stage == "tool call":
        os.mkfifo(orders)  # The tool blocks while it opens this file.

    def create_reply(request):
        if not get_tool_results(request):
            return Call("place_order", {"item": "pizza"})
        return create_stream(
            encode_delta(content="It is "), may_answer, encode_delta("stop", content="ordered.")
        )

    with socket.create_server(("127.0.0.1", 0)) as listener:
        url = f"http://127.0.0.1:{listener.getsockname()[1]}"
        limits = httpx.Limits(max_keepalive_connections=0)
        async with (
            serve_script(create_reply, api_key=None) as (_, model),
            httpx.AsyncClient(base_url=url, timeout=TIMEOUT, limits=limits) as client,
        ):

            async def post_prompt():
                return await client.post(
                    "/chats/ada", content="A pizza.", headers={"idempotency-key": "first"}
                )

            with start_service(tmp_path, model.url, listener) as manager:
                async with subscribe_events(client) as wait_for_event:
                    request = asyncio.create_task(post_prompt())
                    await wait_for_event("ToolCall" if stage == "tool call" else "Text")
                processes = [manager, *manager.children(recursive=True)]
                assert len(processes) >= 3
            await wait_until(lambda: all(has_exited(each.pid) for each in processes))
            with pytest.raises(httpx.TransportError):
                await request
            if stage == "tool call":
                orders.unlink()
                orders.touch()

            request_count = len(model.requests)
            with start_service(tmp_path, model.url, listener):
                await wait_until(lambda: len(model.requests) > request_count)  # No client has connected yet.
                async with subscribe_events(client) as wait_for_event:
                    may_answer.set()
                    outcome = await wait_for_event("TurnDone")
                assert (outcome["answer"], outcome["turn_id"]) == ("It is ordered.", "first")
                assert (await post_prompt()).text == "It is ordered."
                for content in (b"\xff", b"A salad."):
                    headers = {"idempotency-key": "first"}
                    response = await client.post("/chats/ada", content=content, headers=headers)
                    assert response.status_code == 400
                messages = (await client.get("/chats/ada")).json()
                assert (await client.get("/chats/grace")).json() == []

    assert [message["role"] for message in messages] == ["user", "assistant", "tool", "assistant"]
    if stage == "tool call":
        assert orders.read_text() == ""
        assert "outcome is unknown" in messages[2]["content"]
    else:
        assert (orders.read_text(), messages[2]["content"]) == ("'pizza'\n", "ordered pizza")


async def test_turns_are_cancelled_through_any_worker(tmp_path):
    users = [f"user{number}" for number in range(8)]  # Their entities spread over both workers.
    with socket.create_server(("127.0.0.1", 0)) as listener:
        url = f"http://127.0.0.1:{listener.getsockname()[1]}"
        async with (
            serve_script(lambda request: create_stream(asyncio.Event()), api_key=None) as (_, model),
            httpx.AsyncClient(base_url=url, timeout=TIMEOUT, headers={"idempotency-key": "first"}) as client,
        ):
            with start_service(tmp_path, model.url, listener):
                requests = asyncio.gather(*(client.post(f"/chats/{user}", content="Hi.") for user in users))
                await wait_until(lambda: model.requests)
                for user in users:
                    assert (await client.delete(f"/chats/{user}/turns/first")).status_code == 202
                assert all(response.text.endswith("was cancelled") for response in await requests)
