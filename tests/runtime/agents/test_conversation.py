"""Conversation files: format versions, interrupted writes, locking and corruption."""

import asyncio
import resource
from pathlib import Path

import pytest

from tests.runtime.agents.support import (
    KEY,
    add,
    create_error,
    get_tool_results,
    open_agent,
    serve_script,
)
from tests.runtime.support import wait_until
from uvactor import Restart
from uvactor.agents import Agent, ConversationError, Model, ModelError, Profile, read_conversation
from uvactor.agents._conversation.file import FileConversation
from uvactor_servers.scripted_model import Call, Reply

SAMPLE = (Path(__file__).parent / "samples" / "conversation-v1.jsonl").read_bytes()
LINES = SAMPLE.splitlines(keepends=True)
CONTENTS = ["What are 15 + 25 and 1 + 2? Answer in French.", None, "40", "3", "Voilà : 40 et 3."]


@pytest.fixture
def file(tmp_path):
    return tmp_path / "chat.jsonl"


def read_contents(file):
    return [message["content"] for message in read_conversation(file)]


@pytest.mark.parametrize(
    "data",
    [SAMPLE, SAMPLE.rstrip(), b"\xef\xbb\xbf" + SAMPLE.replace(b"\n", b"\r\n\r\n")],
    ids=["clean", "no last newline", "saved by an editor"],
)
async def test_agent_continues_from_a_version_1_file(file, data):
    file.write_bytes(data)
    async with open_agent(["Oui."], conversation=file) as (agent, server):
        await agent.ask("Sure?")
    assert b'"version":2}' in file.read_bytes()
    assert read_contents(file) == [*CONTENTS, "Sure?", "Oui."]
    assert server.requests[0]["messages"] == read_conversation(file)[:-1]
    assert server.requests[0]["messages"][1]["reasoning_content"] == "Two sums."


async def test_file_truncated_at_any_byte_reopens_with_all_complete_messages(file):
    async with serve_script(lambda request: "ok") as (_, server):
        model = Model("m", server.url, KEY)
        for size in range(len(SAMPLE)):
            file.write_bytes(SAMPLE[:size])
            conversation = FileConversation(file)
            conversation.close_open_calls("unknown")
            conversation.add_record({"role": "user", "content": "next"})
            conversation.close()
            kept = [each for each in read_contents(file) if each not in ("unknown", "next")]
            assert len(kept) == max(0, SAMPLE[: size + 1].count(b"\n") - 1)
            assert (await model.complete(read_conversation(file))).text == "ok"


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (b"My notes", "not a conversation"),
        (b'{"name": "package"}\n', "not a conversation"),
        (b"\xff\xfe\x00", "not a conversation"),
        (SAMPLE.replace(b'"version":1', b'"version":3'), "version 3.*upgrade"),
        (SAMPLE.replace(b'"user",', b'"user"'), "corrupt at line 2"),
        (SAMPLE + b"my note", "corrupt at line 7"),
        (SAMPLE + b'{"role":"user"}', "corrupt at line 7"),
        (SAMPLE + b'{"role":"user","content":"a "quoted" word"}', "corrupt at line 7"),
        (b"".join(LINES[:2] + LINES[3:]), "line 3: .* matches no open tool call"),
        (b"".join(LINES[:4] + LINES[5:]), "line 5: a preceding tool call has no result"),
    ],
    ids=range(10),
)
def test_corrupt_foreign_or_newer_file_is_rejected_and_unchanged(file, data, message):
    file.write_bytes(data)
    for read in (FileConversation, read_conversation):
        with pytest.raises(ConversationError, match=message):
            read(file)
    assert file.read_bytes() == data


async def test_call_is_stored_before_it_runs_and_is_never_repeated(file):
    seen = []

    async def deploy_service():
        seen.append(read_conversation(file)[1]["tool_calls"][0]["function"]["name"])
        await asyncio.Event().wait()

    step = Reply(calls=[Call("deploy_service"), Call("add", {"a": 1, "b": 2})])
    async with open_agent([step], deploy_service, add, conversation=file) as (agent, _):
        agent.tell("go")
        await wait_until(lambda: seen and "3" in read_contents(file))
        await agent.kill()
    async with open_agent(["ok"], deploy_service, add, conversation=file) as (agent, server):
        await agent.ask("well?")
    unknown, finished = get_tool_results(server.requests[0])
    assert "outcome is unknown" in unknown
    assert (finished, seen) == ("3", ["deploy_service"])


async def test_restarted_agent_continues_its_stored_conversation(file):
    async with serve_script(["one", create_error(400), "three"]) as (system, server):
        agent = system.spawn(Agent, Profile(Model("m", server.url, KEY)), file, on_failure=Restart())
        agent.tell("1")
        agent.tell("2")
        assert await agent.ask("3") == "three"
        assert system.snapshot().restarts == 1
    assert [each["content"] for each in server.requests[-1]["messages"]] == ["1", "one", "3"]


async def test_file_is_private_and_contains_no_key_and_no_rejected_prompt(file):
    def leak_key(text: str):
        return KEY

    script = [Reply(KEY, [Call("leak_key", {"text": KEY})], extra={}), KEY, create_error(400)]
    async with open_agent(script, leak_key, conversation=file) as (agent, _):
        await agent.ask(f"my key is {KEY}")
        with pytest.raises(ModelError):
            await agent.ask("refused")
    assert read_contents(file) == ["my key is [API key]", "[API key]", "[API key]", "[API key]"]
    assert KEY not in file.read_text()
    assert file.stat().st_mode & 0o077 == 0


def test_full_disk_is_reported_and_leaves_no_partial_line(file):
    conversation = FileConversation(file)
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (2**20, limits[1]))
    try:
        with pytest.raises(ConversationError, match="can't write"):
            conversation.add_record({"role": "user", "content": "x" * 2**21})
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    conversation.add_record({"role": "user", "content": "short"})
    conversation.close()
    assert read_contents(file) == ["short"]
    assert len(conversation.history.context) == 1


@pytest.mark.parametrize("data", [b"\n", b"\r\n", b"\xef\xbb\xbf"])
async def test_blank_file_starts_a_new_conversation(file, data):
    file.write_bytes(data)
    async with open_agent(["hi"], conversation=file) as (agent, _):
        await agent.ask("hello")
    assert [each["content"] for each in read_conversation(file)] == ["hello", "hi"]


@pytest.mark.parametrize("by_renaming", [False, True])
async def test_external_change_to_an_open_file_is_reported_and_preserved(file, by_renaming):
    async with open_agent(["hi", "lost"], conversation=file) as (agent, _):
        await agent.ask("hello")
        edited = file.read_bytes().replace(b"hello", b"hey")
        if by_renaming:
            file.unlink()
        file.write_bytes(edited)
        with pytest.raises(ConversationError, match="changed or removed by another program"):
            await agent.ask("again")
    assert file.read_bytes() == edited


async def test_agent_continues_from_a_version_2_file(file):
    file.write_bytes((Path(__file__).parent / "samples" / "conversation-v2.jsonl").read_bytes())
    async with open_agent(["ok"], conversation=file) as (agent, server):
        await agent.ask("Status?")
    summary, _, prompt, _, unapproved, approved, _ = (
        each["content"] for each in server.requests[0]["messages"]
    )
    assert (summary.splitlines()[1], prompt) == ("The user sent a logo.", "Pay for it.")
    assert "was not run" in unapproved
    assert "outcome is unknown" in approved
    assert read_contents(file)[1:] == ["A logo.", "Pay for it.", None, unapproved, approved, "Status?", "ok"]


def test_incomplete_last_line_is_reported_and_preserved(file, caplog):
    file.write_bytes(SAMPLE + b'{"role":"user","content":"no closing quote}')
    FileConversation(file).close()
    assert "line 7 is incomplete" in caplog.text
    assert "no closing quote" in file.read_text()
    assert read_contents(file) == CONTENTS


async def test_call_that_awaited_approval_at_a_kill_is_reported_as_not_run(file):
    is_waiting = asyncio.Event()

    async def approve_never(call):
        is_waiting.set()
        await asyncio.Event().wait()

    async with open_agent([Call("add", {"a": 1, "b": 2})], add, conversation=file, approve=approve_never) as (
        agent,
        _,
    ):
        agent.tell("go")
        await is_waiting.wait()
        await agent.kill()
    async with open_agent(["ok"], conversation=file) as (agent, server):
        await agent.ask("Status?")
    assert "was not run" in get_tool_results(server.requests[0])[0]
