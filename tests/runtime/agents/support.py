"""Scripted servers, responses and polling helpers for the agent tests."""

import asyncio
import json
from contextlib import asynccontextmanager
from pathlib import Path

from tests.runtime.support import wait_until
from uvactor import ActorSystem
from uvactor.agents import Agent, Image, Model, Profile
from uvactor_servers import Response
from uvactor_servers.scripted_model import scripted_model

KEY = "sk-test-0123456789abcdef"
TIMEOUT = 40
MCP_SERVER = str(Path(__file__).with_name("mcp_server.py"))
IMAGE = Image(b"\x89PNG\r\n\x1a\n", "image/png")
IMAGE_PART = {"type": "image_url", "image_url": {"url": "data:image/png;base64,iVBORw0KGgo="}}
# A command whose child process survives unless the whole process group is killed.
COMMAND_WITH_CHILD = {"command": "sh", "arguments": ["-c", "echo started; sleep 100 & echo $! > pid; wait"]}


def add(a: int, b: int) -> int:
    """Add two numbers."""
    return a + b


@asynccontextmanager
async def serve_script(script, api_key=KEY, **options):
    async with ActorSystem() as system, scripted_model(system, script, api_key=api_key, **options) as server:
        yield system, server


@asynccontextmanager
async def open_agent(script, *tools, conversation=None, retries=0, context_window=None, **profile):
    async with serve_script(script, max_context_tokens=context_window) as (system, server):
        model = Model("m", server.url, KEY, retries=retries)
        yield system.spawn(Agent, Profile(model, tools=tools, **profile), conversation), server


def get_tool_results(request):
    return [message["content"] for message in request["messages"] if message["role"] == "tool"]


def get_contents(request):
    return [message["content"] for message in request["messages"]]


async def run_tool_calls(reply, *tools, **profile):
    """Return the tool results that the model receives after it sends `reply`."""
    async with open_agent([reply, "done"], *tools, **profile) as (agent, server):
        assert await agent.ask("go") == "done"
    return get_tool_results(server.requests[-1])


def create_completion(finish_reason="stop", **message):
    return Response.json({"choices": [{"message": message, "finish_reason": finish_reason}]})


def encode_delta(finish_reason=None, **delta):
    chunk = {"choices": [{"index": 0, "delta": delta, "finish_reason": finish_reason}]}
    return f"data: {json.dumps(chunk, ensure_ascii=False)}\n\n".encode()


def create_stream(*chunks):
    """Return a streamed response. An asyncio.Event among `chunks` pauses the stream until it is set."""

    async def generate_chunks():
        for chunk in chunks:
            if isinstance(chunk, asyncio.Event):
                await chunk.wait()
            else:
                yield chunk

    return Response.stream(generate_chunks(), headers={"content-type": "text/event-stream"})


def create_error(status, message="no", headers=None, **error):
    return Response.json({"error": {"message": message, **error}}, status=status, headers=headers)


async def wait_for_child_pid(directory):
    file = directory / "pid"
    return int(await wait_until(lambda: file.exists() and file.read_text()))
