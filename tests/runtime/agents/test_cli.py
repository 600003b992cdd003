"""The `uvactor-agent` command, on pipes and on a terminal."""

import asyncio
import json
import os
import pty
import signal
import subprocess
import sys
from contextlib import asynccontextmanager, suppress
from pathlib import Path

import pytest

from tests.runtime.agents.support import (
    COMMAND_WITH_CHILD,
    KEY,
    MCP_SERVER,
    create_error,
    create_stream,
    encode_delta,
    get_tool_results,
    serve_script,
    wait_for_child_pid,
)
from tests.runtime.support import has_exited, wait_until
from uvactor_servers.scripted_model import Call, Reply

COMMAND = Path(sys.executable).with_name("uvactor-agent")
TOUCH = Call("execute_command", {"command": "touch", "arguments": ["ran"]})
OVERWRITE = Call("write_file", {"path": "old", "content": "new"})


@pytest.fixture(autouse=True)
def enter_temporary_directory(tmp_path, monkeypatch, clear_environment):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("OPENAI_API_KEY", KEY)
    monkeypatch.setenv("PYTHONWARNINGS", "error")
    Path("old").write_text("old")


@asynccontextmanager
async def start_command(server, *arguments, **streams):
    streams = dict.fromkeys(["stdin", "stdout", "stderr"], subprocess.PIPE) | streams
    command = [COMMAND, "--model", "m", "--base-url", server.url, *arguments]
    with subprocess.Popen(command, text=True, start_new_session=True, **streams) as process:
        try:
            yield process
        finally:
            process.kill()


async def wait_for_exit(process, text=""):
    stdout, stderr = await asyncio.to_thread(process.communicate, text)
    return process.returncode, stdout, stderr


async def run_command(server, *arguments, text=""):
    async with start_command(server, *arguments) as process:
        return await wait_for_exit(process, text)


async def test_stdout_contains_only_the_verbatim_answer_and_no_key(monkeypatch):
    monkeypatch.setenv("PYTHONIOENCODING", "ascii")
    Path(".env").write_text("OPENAI_API_KEY=sk-from-the-file")
    step = Reply("Let me look.", [Call("read_file", {"path": ".env"}), TOUCH, OVERWRITE])
    async with serve_script([step, "It is \x1bhidden…"]) as (_, server):
        status, stdout, stderr = await run_command(server, text="What is the key?")
    assert (status, stdout) == (0, "It is \x1bhidden…\n")
    assert 'Let me look.\n> read_file {"path": ".env"}\n' in stderr
    assert "needs --allow-commands" in stderr
    read, *refused = get_tool_results(server.requests[1])
    assert read == "OPENAI_API_KEY=[API key]"
    assert ["refused" in each for each in refused] == [True, True]
    assert (Path("ran").exists(), Path("old").read_text()) == (False, "old")


async def test_allow_commands_approves_commands_and_overwrites():
    Path("work").mkdir()
    Path("old").rename("work/old")
    async with serve_script([Reply(calls=[TOUCH, OVERWRITE]), "done"]) as (_, server):
        status, _, _ = await run_command(
            server, "go", "--allow-commands", "--workspace=work", "--search-url", server.url
        )
    assert (status, Path("work/ran").exists(), Path("work/old").read_text()) == (0, True, "new")
    assert "web_search" in [tool["function"]["name"] for tool in server.requests[0]["tools"]]


@pytest.mark.parametrize(
    ("line", "arguments", "status", "message"),
    [
        (Call("list_files"), ["go", "--max-steps=1"], 1, "step limit of 1"),
        (create_error(401, f"bad\nkey {KEY}"), ["go"], 1, "HTTP 401: bad key [API key]"),
        ("", ["go", "--conversation=old"], 1, "old is not a conversation"),
        ("", [], 2, "the prompt is empty"),
    ],
    ids=["step limit", "model error", "bad file", "no prompt"],
)
async def test_failure_prints_one_line_and_sets_the_exit_status(line, arguments, status, message):
    async with serve_script([line]) as (_, server):
        code, stdout, stderr = await run_command(server, *arguments)
    assert (code, stdout, stderr.count("\n")) == (status, "", 1), stderr
    assert message in stderr


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
async def test_interrupt_kills_the_process_group_of_a_command(tmp_path, number):
    async with (
        serve_script([Call("execute_command", COMMAND_WITH_CHILD)]) as (_, server),
        start_command(server, "go", "--allow-commands") as process,
    ):
        pid = await wait_for_child_pid(tmp_path)
        process.send_signal(number)
        status, _, stderr = await wait_for_exit(process)
    assert (status, stderr.splitlines()[1:]) == (130, ["uvactor-agent: interrupted"])
    await wait_until(lambda: has_exited(pid))


async def test_conversation_file_is_locked_and_survives_sigkill(tmp_path):
    script = [
        Call("calculator", {"expression": "6 * 7"}),
        Call("execute_command", COMMAND_WITH_CHILD),
        "back",
    ]
    flags = ["--allow-commands", "--conversation", "chats/one.jsonl"]
    async with serve_script(script) as (_, server), start_command(server, "go", *flags) as process:
        pid = await wait_for_child_pid(tmp_path)
        status, _, stderr = await run_command(server, "me too", *flags)
        assert (status, stderr) == (1, "uvactor-agent: chats/one.jsonl is in use by another agent\n")
        process.kill()
        await wait_for_exit(process)
        await wait_until(lambda: has_exited(pid))
        Path("pid").unlink()
        assert (await run_command(server, "well?", *flags))[:2] == (0, "back\n")
    finished, unknown = get_tool_results(server.requests[-1])
    assert (finished, Path("pid").exists()) == ("42", False)
    assert "outcome is unknown" in unknown


class PseudoTerminal:
    def __init__(self):
        self.master, self.slave = pty.openpty()
        os.set_blocking(self.master, False)
        self.streams = dict.fromkeys(["stdin", "stdout", "stderr"], self.slave)
        self.text = b""
        self._matched_offset = 0

    def _has_output(self, expected):
        with suppress(BlockingIOError):
            self.text += os.read(self.master, 65536)
        return expected in self.text[self._matched_offset :]

    async def wait_for_output(self, expected, reply=b""):
        await wait_until(lambda: self._has_output(expected))
        self._matched_offset = self.text.index(expected, self._matched_offset) + len(expected)
        os.write(self.master, reply)


@pytest.fixture
def terminal():
    terminal = PseudoTerminal()
    yield terminal
    os.close(terminal.master)
    os.close(terminal.slave)


async def test_chat_streams_text_requests_approval_and_survives_a_model_error(terminal):
    rest = asyncio.Event()
    slow = create_stream(
        encode_delta(content="first \x1b]0;title\x07half"),
        rest,
        encode_delta("stop", content=", second half"),
    )
    hidden = Call("execute_command", {"command": "touch", "arguments": ["\u202eran"]})
    async with (
        serve_script([slow, create_error(400, "too long"), hidden, TOUCH, OVERWRITE, "done"]) as (_, server),
        start_command(server, **terminal.streams) as process,
    ):
        await terminal.wait_for_output(b"you> ", b"one\n")
        await terminal.wait_for_output(b"half")
        rest.set()
        await terminal.wait_for_output(b"you> ", b"two\n")
        await terminal.wait_for_output(b"too long")
        await terminal.wait_for_output(b"you> ", b"three\n")
        await terminal.wait_for_output(b'["\\u202eran"]}? [y/N] ', b"\n")
        await terminal.wait_for_output(b"[y/N] ", b"y\n")
        await terminal.wait_for_output(b'Allow overwriting "old"? [y/N] ', b"use a new file\n")
        await terminal.wait_for_output(b"you> ", b"\x04")
        assert await asyncio.to_thread(process.wait) == 0
    assert get_tool_results(server.requests[-1])[-1].endswith("the user replied: use a new file")
    assert b"\x1b]" not in terminal.text
    assert (sorted(os.listdir()), Path("old").read_text()) == (["old", "ran"], "old")
    assert [each["content"] for each in server.requests[-1]["messages"] if each["role"] == "user"] == [
        "one",
        "three",
    ]
    assert os.get_blocking(terminal.slave)


async def test_input_typed_before_the_approval_prompt_is_discarded(terminal):
    os.write(terminal.master, b"y\n")
    async with (
        serve_script([TOUCH, "done"]) as (_, server),
        start_command(server, "go", **terminal.streams) as process,
    ):
        await terminal.wait_for_output(b"[y/N] ", b"n\n")
        assert await asyncio.to_thread(process.wait) == 0
    assert not Path("ran").exists()


async def test_ctrl_c_during_an_answer_exits_with_one_line(terminal):
    endless = create_stream(encode_delta(content="half"), asyncio.Event())
    async with (
        serve_script([endless]) as (_, server),
        start_command(server, "go", **terminal.streams) as process,
    ):
        await terminal.wait_for_output(b"half")
        process.send_signal(signal.SIGINT)
        assert await asyncio.to_thread(process.wait) == 130
        await terminal.wait_for_output(b"interrupted\r\n")
    assert terminal.text == b"half\r\nuvactor-agent: interrupted\r\n"


@pytest.mark.parametrize(("arguments", "question"), [([], b"you> "), (["go"], b"[y/N] ")])
async def test_ctrl_c_at_a_prompt_exits_with_one_line(terminal, arguments, question):
    async with (
        serve_script([TOUCH]) as (_, server),
        start_command(server, *arguments, **terminal.streams) as process,
    ):
        await terminal.wait_for_output(question)
        await asyncio.sleep(0.1)  # readline misses a signal between printing its prompt and waiting.
        process.send_signal(signal.SIGINT)
        await terminal.wait_for_output(b"\nuvactor-agent: interrupted")
        assert await asyncio.to_thread(process.wait) == 130
    assert b"Traceback" not in terminal.text
    assert os.get_blocking(terminal.slave)


def test_missing_extra_prints_the_install_command():
    code = (
        f"import runpy, sys; sys.modules['aiohttp'] = None; runpy.run_path('{COMMAND}', run_name='__main__')"
    )
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert done.returncode == 1
    assert done.stderr == "uvactor-agent: aiohttp is not installed; run: pip install 'uvactor[agents]'\n"


@pytest.mark.parametrize("encoding", ["utf-8-sig", "cp1252", "utf-16-le"])
async def test_piped_prompt_must_be_utf_8(encoding):
    Path("prompt").write_text("café\nau lait", encoding=encoding, newline="\r\n")
    with open("prompt") as prompt:
        async with serve_script(["ok"]) as (_, server), start_command(server, stdin=prompt) as process:
            status, _, stderr = await wait_for_exit(process, None)
    if encoding == "utf-8-sig":
        assert server.requests[0]["messages"][-1]["content"] == "café\nau lait"
    else:
        assert (status, server.requests) == (2, [])
        assert "not valid UTF-8" in stderr


@pytest.mark.parametrize("is_approved", [False, True])
async def test_mcp_tools_require_approval_and_receive_only_configured_variables(monkeypatch, is_approved):
    monkeypatch.setenv("SERVICE_TOKEN", "configured")
    entry = {"command": sys.executable, "args": [MCP_SERVER], "env": {"TOKEN": "${SERVICE_TOKEN}"}}
    config = {"mcpServers": {"tools": entry, "unused": {"command": "false", "disabled": True}}}
    Path("mcp.json").write_text(json.dumps(config), encoding="utf-8-sig")
    async with serve_script([Call("get_environment"), "done"]) as (_, server):
        status, _, stderr = await run_command(
            server, "go", "--mcp-config=mcp.json", *["--allow-commands"] * is_approved
        )
    assert status == 0, stderr
    assert {"calculator", "tools_calculator"} <= {
        tool["function"]["name"] for tool in server.requests[0]["tools"]
    }
    [result] = get_tool_results(server.requests[1])
    if is_approved:
        assert json.loads(result)["TOKEN"] == "configured"
        assert not {"OPENAI_API_KEY", "SERVICE_TOKEN"} & set(json.loads(result))
    else:
        assert "refused" in result
