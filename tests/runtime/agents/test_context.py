"""Compaction of a full context, and recovery from a context that the server rejects."""

import json
import random
import re

import pytest

from tests.runtime.agents.support import (
    IMAGE,
    add,
    create_completion,
    create_error,
    get_contents,
    get_tool_results,
    open_agent,
)
from uvactor.agents import ContextCompacted, Image, ModelError, Text, read_conversation
from uvactor.agents._model.failures import classify_http_error
from uvactor_servers.scripted_model import Call, Reply

PADDING = " lorem ipsum" * 50


def is_summary_request(request):
    return str(get_contents(request)[0]).startswith("Summarise")


def list_facts(request):
    """Reply with every fact in the request, both as a summary and as an answer."""
    return " ".join(sorted(set(re.findall(r"fact\d+", json.dumps(request))))) or "no facts"


def generate_text(length: int, padding: str = "") -> str:
    """Return text of the given length."""
    return "é" * length


@pytest.mark.parametrize(
    "limit", [{"context_window": 1000}, {"max_context_tokens": 1000}], ids=["server", "profile"]
)
async def test_long_conversation_is_summarized_and_every_message_stays_stored(tmp_path, limit):
    events, file = [], tmp_path / "chat.jsonl"
    prompts = [f"fact{number:02}{PADDING}" for number in range(20)]
    async with open_agent(list_facts, conversation=file, on_event=events.append, **limit) as (agent, server):
        answers = [await agent.ask(prompt) for prompt in prompts]
    assert answers[-1].split() == [f"fact{number:02}" for number in range(20)]
    assert max(len(json.dumps(request, separators=",:")) for request in server.requests) <= 4000
    assert [each["content"] for each in read_conversation(file)] == [
        *pair for pair in zip(prompts, answers, strict=True)
    ]
    index = next(index for index, event in enumerate(events) if isinstance(event, ContextCompacted))
    assert "fact00" in events[index].summary
    assert (type(events[index + 1]), events[index + 1].turn_id) == (Text, events[index].turn_id)

    async with open_agent(list_facts, conversation=file) as (agent, reopened):
        await agent.ask("again")
    assert reopened.requests[0]["messages"][:-2] == server.requests[-1]["messages"]


async def test_result_larger_than_the_context_is_truncated_only_in_requests(tmp_path):
    script = [Call("generate_text", {"length": 40_000}), "done"]
    async with open_agent(script, generate_text, conversation=tmp_path / "chat", context_window=1000) as (
        agent,
        server,
    ):
        assert await agent.ask("go") == "done"
    [result] = get_tool_results(server.requests[1])
    assert re.fullmatch(r"é{500,}\n\[truncated.*", result)
    assert read_conversation(tmp_path / "chat")[2]["content"] == "é" * 40_000


@pytest.mark.parametrize("seed", range(8))
async def test_random_conversation_always_fits_and_keeps_calls_with_their_results(seed):
    generator = random.Random(seed)

    def generate_length():
        return int(10 ** generator.uniform(0, 4.3))

    def create_reply(request):
        if is_summary_request(request):
            return "s" * generate_length()
        assert prompt in get_contents(request)
        if generator.random() < 0.4:
            return "a" * generate_length()
        arguments = {"length": generate_length(), "padding": "p" * generate_length()}
        return Reply(calls=[Call("generate_text", arguments)] * generator.randint(1, 4))

    async with open_agent(create_reply, generate_text, context_window=1500, max_steps=100) as (agent, _):
        for number in range(8):
            prompt = f"prompt {number}{PADDING}"
            assert (await agent.ask(prompt)).startswith("a")


@pytest.mark.parametrize(
    ("summary", "last_prompt", "message"),
    [
        (lambda: create_error(503, "overloaded"), PADDING * 3, "overloaded"),
        (lambda: Reply("partial", finish_reason="abort"), PADDING * 3, "no complete summary"),
        (lambda: "", PADDING * 3, "no complete summary"),
        (lambda: "summary", PADDING * 10, "maximum context length"),
    ],
    ids=["failed summary", "incomplete summary", "empty summary", "oversized prompt"],
)
async def test_failed_compaction_leaves_the_conversation_unchanged(tmp_path, summary, last_prompt, message):
    def create_reply(request):
        return summary() if is_summary_request(request) else "ok"

    file = tmp_path / "chat.jsonl"
    async with open_agent(create_reply, conversation=file, context_window=1000) as (agent, server):
        for _ in range(4):
            await agent.ask(PADDING)
        stored = file.read_bytes()
        with pytest.raises(ModelError, match=message):
            await agent.ask(last_prompt)
        assert file.read_bytes() == stored
        await agent.ask("short")
    assert get_contents(server.requests[-1]) == [PADDING, "ok"] * 4 + ["short"]


async def test_summary_that_always_reaches_the_token_limit_is_used_with_a_warning(caplog):
    def create_reply(request):
        return Reply("partial", finish_reason="length") if is_summary_request(request) else "ok"

    async with open_agent(create_reply, context_window=1000) as (agent, server):
        assert [await agent.ask(PADDING) for _ in range(8)] == ["ok"] * 8
    assert get_contents(server.requests[-1])[0].endswith("partial")
    assert "reached the output token limit" in caplog.text


async def test_prompt_above_max_context_tokens_is_rejected_without_a_request():
    async with open_agent([], max_context_tokens=100) as (agent, _):
        with pytest.raises(ModelError, match="exceeds max_context_tokens=100"):
            await agent.ask(PADDING)


async def test_image_size_does_not_count_as_text():
    image = Image(b"x" * 100_000, "image/png")
    async with open_agent(["ok"], max_context_tokens=2000) as (agent, _):
        assert await agent.ask([image]) == "ok"


@pytest.mark.parametrize(
    ("status", "message", "expected"),
    [
        (413, "", True),
        (400, "request (9000 tokens) exceeds the available context size (2048 tokens)", True),
        (400, "prompt is too long: 210000 tokens > 200000 maximum", True),
        (400, "The input token count (5) exceeds the maximum number of tokens allowed (4)", True),
        (422, "`inputs` tokens + `max_new_tokens` must be <= 4096", True),
        (500, "Context size has been exceeded", True),
        (429, "Request too large: token limit per minute", False),
        (400, "Unsupported parameter: max_tokens", False),
    ],
)
def test_context_overflow_is_recognized(status, message, expected):
    assert classify_http_error(status, "", {}, message.encode()).is_context_overflow == expected


async def test_rejected_field_is_removed_and_omitted_from_later_replies():
    def create_reply(request):
        if "reasoning" in json.dumps(request):
            return create_error(400, "property 'reasoning' is unsupported")
        return create_completion(content="ok", reasoning="text", signature="s")

    async with open_agent(create_reply) as (agent, server):
        assert [await agent.ask(prompt) for prompt in "123"] == ["ok"] * 3
    assert len(server.requests) == 4
    assert server.requests[-1]["messages"][1]["signature"] == "s"


async def test_tool_image_is_omitted_for_a_model_without_vision():
    def take_screenshot():
        return IMAGE

    def create_reply(request):
        if "image_url" in json.dumps(request):
            return create_error(500, "image input is not supported")
        return get_contents(request)[-1] if get_tool_results(request) else Call("take_screenshot")

    async with open_agent(create_reply, take_screenshot) as (agent, _):
        assert "image omitted" in await agent.ask("go")
        with pytest.raises(ModelError, match="not supported"):
            await agent.ask(["And this?", IMAGE])
        assert await agent.ask("next") == "next"


async def test_rejected_tool_result_fails_only_its_own_turn():
    def create_reply(request):
        if "3" in get_tool_results(request):
            return create_error(400, "blocked by the content filter")
        return Call("add", {"a": 1, "b": 2}) if len(request["messages"]) == 1 else "ok"

    async with open_agent(create_reply, add) as (agent, server):
        with pytest.raises(ModelError, match="content filter"):
            await agent.ask("go")
        assert await agent.ask("next") == "ok"
    assert "I called add" in get_contents(server.requests[-1])[1]


async def test_reply_is_inserted_for_a_server_that_requires_alternating_roles():
    script = [Call("add", {"a": 1, "b": 2}), create_error(503), create_error(400, "user after tool"), "ok"]
    async with open_agent(script, add) as (agent, server):
        with pytest.raises(ModelError):
            await agent.ask("go")
        assert await agent.ask("next") == "ok"
    assert get_contents(server.requests[-1]) == ["go", None, "3", "[no reply]", "next"]
