"""Redaction of API keys."""

import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.runtime.agents.support import KEY, add, create_stream, encode_delta, open_agent, run_tool_calls
from uvactor.agents import Text, Workspace, _redaction
from uvactor.agents._redaction import KeyIndex, redact_partial_text, redact_text, register_key
from uvactor_servers.scripted_model import Call


@pytest.fixture(autouse=True)
def reset_keys(monkeypatch):
    monkeypatch.setattr(_redaction, "_key_index", KeyIndex())


async def test_key_split_across_chunks_is_masked_and_other_text_is_emitted():
    chunks = ["It is ", *KEY, ", not ", "sk-te"]
    events = []
    reply = create_stream(*(encode_delta(content=chunk) for chunk in chunks), encode_delta("stop"))
    async with open_agent([reply], on_event=events.append) as (agent, _):
        assert await agent.ask("go") == "It is [API key], not sk-te"
    emitted = [each.text for each in events if isinstance(each, Text)]
    assert emitted == ["It is ", "[API key]", ", not ", "sk-te"]


@given(st.lists(st.sampled_from(["a", "1", "a1", "a1a1", "a1a1a", "b", "a1b1a"])))
def test_redaction_does_not_depend_on_chunk_boundaries(chunks):
    for key in ("a1a1a", "a1a1a1b", "a1b1a"):
        register_key(key)
    emitted = withheld = ""
    for chunk in chunks:
        text, withheld = redact_partial_text(withheld + chunk)
        emitted += text
    assert emitted + redact_text(withheld) == redact_text("".join(chunks))


@pytest.mark.parametrize("key", ["sk-1234", "abc123", "opensesame", "12345678"])
def test_short_key_is_masked(key):
    register_key(key)
    assert redact_text(f"key={key}") == "key=[API key]"


@pytest.mark.parametrize(
    "key", ["", "x", "1234", "ollama", "EMPTY", "lm-studio", "not-needed", "anything", "sk-no-key-required"]
)
def test_placeholder_is_not_masked(key):
    register_key(key)
    assert redact_text(f"use {key}") == f"use {key}"


async def test_overwrite_does_not_replace_a_key_with_the_mask(tmp_path):
    (tmp_path / ".env").write_text(f"OPENAI_API_KEY={KEY}\n")
    edit = Call("write_file", {"path": ".env", "content": "OPENAI_API_KEY=[API key]\nDEBUG=1\n"})
    [result] = await run_tool_calls(edit, Workspace(tmp_path).write_file, approve=lambda call: True)
    assert "contains an API key" in result
    assert KEY in (tmp_path / ".env").read_text()


async def test_tool_receives_a_key_unchanged_while_events_and_history_mask_it(tmp_path):
    events = []
    call = Call("write_file", {"path": "config", "content": f"key={KEY}"})
    async with open_agent([call, "done"], Workspace(tmp_path).write_file, on_event=events.append) as (
        agent,
        server,
    ):
        await agent.ask("go")
    assert (tmp_path / "config").read_text() == f"key={KEY}"
    assert KEY not in repr(events) + json.dumps(server.requests)


@pytest.mark.parametrize(("prompt", "is_written"), [(f"Store {KEY}", False), ("Store [API key]", True)])
async def test_mask_reaches_a_tool_only_if_it_replaced_no_key(tmp_path, prompt, is_written):
    call = Call("write_file", {"path": "config", "content": "[API key]"})
    async with open_agent([call, "done"], Workspace(tmp_path).write_file) as (agent, _):
        await agent.ask(prompt)
    assert (tmp_path / "config").exists() == is_written


async def test_numeric_key_in_arguments_leaves_them_valid_json():
    register_key("12345678")
    assert await run_tool_calls(Call("add", {"a": 12345678, "b": 1}), add) == ["12345679"]


def test_each_of_many_keys_is_masked():
    keys = [f"sk-{number * 7919:x}-{number:06}" for number in range(2000)]
    for key in keys:
        register_key(key)
    assert redact_text(" sk-".join(keys)) == " sk-".join(["[API key]"] * 2000)
