"""MCP tools, against servers that are built with the official SDK."""

import asyncio
import dataclasses
import functools
import json
import logging
import os
import signal
import sys
import threading
from contextlib import asynccontextmanager

import mcp
import pytest
from mcp import types
from mcp.server.lowlevel import Server

from tests.runtime.agents.mcp_server import create_server
from tests.runtime.agents.support import (
    IMAGE_PART,
    KEY,
    MCP_SERVER,
    get_tool_results,
    open_agent,
    run_tool_calls,
    wait_for_child_pid,
)
from tests.runtime.support import has_exited, wait_until
from uvactor import ActorSystem
from uvactor.agents import Model, ToolError, open_mcp_tools, stream_turn
from uvactor.agents._tools import mcp as mcp_module
from uvactor_servers import serve
from uvactor_servers.scripted_model import Call, Reply

COMMAND = [sys.executable, MCP_SERVER]


@asynccontextmanager
async def serve_over_http(app):
    async with ActorSystem() as system, serve(system, app, port=0, timeout_graceful_shutdown=0.1) as server:
        yield f"{server.url}/mcp"


async def call_tool(tools, name, **arguments):
    [tool] = [each for each in tools if each.name == name]
    return await tool._bind_arguments(arguments)()


async def verify_results(tools):
    step = Reply(
        calls=[Call("add", {"a": 1, "b": 2}), Call("add"), Call("calculator"), Call("take_screenshot")]
    )
    async with open_agent([step, "done"], *tools) as (agent, server):
        await agent.ask("go")
    definition = server.requests[0]["tools"][0]["function"]
    assert (definition["description"], definition["parameters"]["required"]) == (
        "Add two numbers.",
        ["a", "b"],
    )
    total, invalid, failed, screenshot = get_tool_results(server.requests[1])
    assert (total, screenshot) == ("3", "The screen:\n[image 1]")
    assert invalid.startswith("Error")
    assert failed.startswith("Error")
    assert "out of stock" in failed
    assert server.requests[1]["messages"][-1]["content"][1:] == [IMAGE_PART]


async def test_stdio_server_returns_results_despite_noise_and_leaves_no_process(monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", KEY)
    async with open_mcp_tools(COMMAND, env={"NAMED_KEY": "value"}) as tools:
        assert await call_tool(tools, "print_noise") == "printed"
        await verify_results(tools)
        environment = json.loads(await call_tool(tools, "get_environment"))
        assert [name for name in environment if "KEY" in name] == ["NAMED_KEY"]
        pids = await start_child(tools)
    await wait_until(lambda: all(map(has_exited, pids)))
    with pytest.raises(ToolError, match="block has exited"):
        await call_tool(tools, "add", a=1, b=2)


async def start_child(tools):
    """Return the process ids of the server and of a new child of it."""
    return [*map(int, (await call_tool(tools, "start_child")).split())]


@pytest.mark.parametrize(("name", "is_restarted"), [("block_loop", True), ("wait_forever", False)])
async def test_server_is_restarted_after_a_timeout_only_if_it_is_blocked(name, is_restarted):
    async with open_mcp_tools(COMMAND) as tools:
        old_pids = await start_child(tools)
        # The short timeout must not apply to a start-up, or to the requests of a responsive server.
        connection = tools[0]._function.func.__self__.connection
        config = connection._config
        connection._config = dataclasses.replace(config, timeout=0.3)
        [result] = await run_tool_calls(Call(name), *tools)
        assert "timeout=0.3 s" in result
        if not is_restarted:
            connection._config = config
        new_pids = await start_child(tools)
        assert (new_pids[0] != old_pids[0]) is is_restarted
    await wait_until(lambda: all(map(has_exited, old_pids + new_pids)))


async def test_server_that_crashes_in_a_call_is_restarted_once_by_concurrent_calls(caplog):
    async with open_mcp_tools(COMMAND) as tools:
        old_pids = await start_child(tools)
        [result] = await run_tool_calls(Call("exit_process"), *tools)
        assert "fatal error" in result
        first_pids, second_pids = await asyncio.gather(start_child(tools), start_child(tools))
        assert first_pids[0] == second_pids[0] != old_pids[0]
        await wait_until(lambda: all(map(has_exited, old_pids)))
    await wait_until(lambda: all(map(has_exited, first_pids + second_pids)))
    assert caplog.text.count("was lost; opening a new one") == 1


async def test_server_that_dies_while_idle_is_restarted_even_after_a_failed_restart(tmp_path):
    # The background process keeps the server's standard output open after its death.
    script = 'test -e broken && exit 1; sleep 100 & exec "$@"'
    async with open_mcp_tools(["sh", "-c", script, "sh", *COMMAND], cwd=tmp_path) as tools:
        server_pid, child_pid = await start_child(tools)
        (tmp_path / "broken").touch()
        os.kill(server_pid, signal.SIGKILL)
        await wait_until(lambda: has_exited(child_pid))
        with pytest.raises(ToolError, match="failed to start"):
            await call_tool(tools, "add", a=1, b=2)
        (tmp_path / "broken").unlink()
        assert await call_tool(tools, "add", a=1, b=2) == "3"


@pytest.mark.parametrize(
    ("command", "message"),
    [(["/no/such/program"], "not found"), (["sh", "-c", "echo bad flag >&2"], "bad flag")],
)
async def test_start_up_failure_reports_standard_error(command, message):
    with pytest.raises(ToolError, match=f"failed to start.*{message}"):
        async with open_mcp_tools(command):
            pass


@pytest.mark.parametrize("is_cancelled", [False, True])
async def test_unresponsive_start_up_leaves_no_process(tmp_path, is_cancelled):
    async def connect_server():
        command = ["sh", "-c", "sleep 100 & echo $! > pid; cat > /dev/null"]
        async with open_mcp_tools(command, cwd=tmp_path, timeout=100 if is_cancelled else 1):
            pass

    task = asyncio.create_task(connect_server())
    pid = await wait_for_child_pid(tmp_path)
    if is_cancelled:
        task.cancel()
    with pytest.raises(asyncio.CancelledError if is_cancelled else ToolError):
        await task
    await wait_until(lambda: has_exited(pid))


async def test_http_server_receives_headers_and_survives_a_cancelled_call():
    app, authorizations = create_server().streamable_http_app(), []

    async def record_headers(scope, receive, send):
        if scope["type"] == "http":
            authorizations.append(dict(scope["headers"]).get(b"authorization"))
        await app(scope, receive, send)

    async with (
        serve_over_http(record_headers) as url,
        open_mcp_tools(url=url, headers={"Authorization": "a"}) as tools,
    ):
        request_count = len(authorizations)
        async with open_agent([Call("wait_forever")], *tools) as (agent, _), stream_turn(agent, "go"):
            await wait_until(lambda: len(authorizations) > request_count)
        await verify_results(tools)
    assert set(authorizations) == {b"a"}


async def test_stopped_http_server_gives_a_tool_error_and_does_not_cancel_the_caller():
    http_server = serve_over_http(create_server().streamable_http_app())
    url = await http_server.__aenter__()
    async with open_mcp_tools(url=url) as tools:
        await http_server.__aexit__(None, None, None)
        with pytest.raises(ToolError, match="failed in tool add"):
            await call_tool(tools, "add", a=1, b=2)


async def test_http_server_that_lost_the_session_is_reconnected(monkeypatch):
    # Only the protocol versions with a handshake have sessions.
    monkeypatch.setattr(mcp, "Client", functools.partial(mcp.Client, mode="legacy"))
    app, session_ids, expired_ids = create_server().streamable_http_app(), set(), set()

    async def expire_sessions(scope, receive, send):
        if session_id := dict(scope.get("headers", ())).get(b"mcp-session-id"):
            session_ids.add(session_id)
            if session_id in expired_ids:
                scope["headers"] = [*(dict(scope["headers"]) | {b"mcp-session-id": b"unknown"}).items()]
        await app(scope, receive, send)

    async with serve_over_http(expire_sessions) as url, open_mcp_tools(url=url) as tools:
        expired_ids |= session_ids
        with pytest.raises(ToolError, match="SessionNotFoundError"):
            await call_tool(tools, "add", a=1, b=2)
        assert await call_tool(tools, "add", a=1, b=2) == "3"
    assert len(session_ids) == 2


async def test_paged_tool_list_with_invalid_and_colliding_names():
    names = ["files.read", "files/read", "x" * 100, "x" * 101]

    async def list_tools(context, params):
        index = int(params.cursor or 0) if params else 0
        next_cursor = str(index + 1) if index + 1 < len(names) else None
        tool = types.Tool(name=names[index], input_schema={"type": "object"})
        return types.ListToolsResult(tools=[tool], next_cursor=next_cursor)

    async def return_name(context, params):
        return types.CallToolResult(content=[], structured_content={"name": params.name})

    app = Server("paged", on_list_tools=list_tools, on_call_tool=return_name).streamable_http_app()
    async with serve_over_http(app) as url, open_mcp_tools(url=url, prefix="a_") as tools:
        assert [tool.name for tool in tools[:2]] == ["a_files_read", "a_files_read_2"]
        results = await run_tool_calls(Reply(calls=[Call(tool.name) for tool in tools]), *tools)
    assert [json.loads(each)["name"] for each in results] == names


@pytest.mark.parametrize(
    "arguments",
    [{}, {"command": "python server.py"}, {"url": "localhost"}, {"command": ["x"], "headers": {"a": "b"}}],
)
async def test_invalid_arguments_are_rejected(arguments):
    with pytest.raises((TypeError, ValueError), match=r"command|URL"):
        async with open_mcp_tools(**arguments):
            pass


async def test_invalid_standard_output_is_redacted_and_reported_without_a_traceback(caplog):
    Model("m", "http://127.0.0.1", KEY)
    caplog.set_level(logging.DEBUG, "uvactor.agents.mcp")
    with pytest.raises(ToolError, match=r"timeout=2 s \(invalid standard output: using \[API key\]\)"):
        async with open_mcp_tools(["sh", "-c", f"echo using {KEY}; cat > /dev/null"], timeout=2):
            pass
    assert "using [API key]" in caplog.text
    assert KEY not in caplog.text
    assert not any(record.exc_info for record in caplog.records)


async def test_missing_working_directory_is_named(tmp_path):
    with pytest.raises(ToolError, match=r"cwd='.*missing' is not a directory"):
        async with open_mcp_tools(COMMAND, cwd=tmp_path / "missing"):
            pass


async def test_sdk_is_imported_outside_the_event_loop(monkeypatch):
    threads = []
    monkeypatch.setattr(mcp_module, "_load_sdk", lambda: threads.append(threading.current_thread()))
    with pytest.raises(ToolError):
        async with open_mcp_tools(["true"]):
            pass
    assert [thread is threading.current_thread() for thread in threads] == [False]
