"""`AgentEntity`: durable conversations, their events, and their size limits."""

import asyncio
import json
from contextlib import asynccontextmanager
from pathlib import Path

import msgspec
import pydantic
import pytest

from tests.runtime.agents.support import (
    IMAGE,
    IMAGE_PART,
    KEY,
    TIMEOUT,
    add,
    create_error,
    create_stream,
    encode_delta,
    get_contents,
    get_tool_results,
    serve_script,
)
from tests.runtime.support import wait_until
from uvactor import ActorSystem
from uvactor.agents import (
    AgentEntity,
    AgentError,
    ContextCompacted,
    ConversationError,
    Image,
    Model,
    ModelError,
    Profile,
    StepDone,
    Text,
    ToolCall,
    ToolResult,
    TurnCancelled,
    TurnDone,
    _entity,
)
from uvactor.durable import open_entities
from uvactor_servers.scripted_model import Call

SUM = Call("add", {"a": 1, "b": 2})


class Chat(AgentEntity):
    def create_profile(self):
        return self.dependencies

    async def load_sample(self) -> None:
        sample = Path(__file__).parent / "samples" / "entity-state-v2.json"
        self.state = msgspec.json.decode(sample.read_bytes(), type=type(self.state))

    async def store_interrupted_turn(self, prompt: str) -> None:
        self.state.records.append({"role": "user", "content": prompt})
        self.state.active_turn = _entity._ActiveTurn("interrupted")


@asynccontextmanager
async def open_chats(script, *tools, store=":memory:", context_window=None, **options):
    async with serve_script(script, max_context_tokens=context_window) as (system, server):
        profile = Profile(Model("m", server.url, KEY, retries=0), tools=tools, **options)
        async with open_entities(system, [Chat], store=store, dependencies=profile) as entities:
            yield entities, server


async def collect_turn(events):
    collected = [await anext(events)]
    while not isinstance(collected[-1], TurnDone):
        collected.append(await anext(events))
    return collected


async def test_each_key_has_a_conversation_that_survives_a_restart(tmp_path):
    async with open_chats([SUM, "3", "hello"], add, store=tmp_path / "chats.db") as (entities, server):
        assert await entities.get_proxy(Chat, "a").send_prompt(["Add.", IMAGE]) == "3"
        await entities.get_proxy(Chat, "b").send_prompt("hi")
    assert get_contents(server.requests[-1]) == ["hi"]
    async with open_chats(["yes"], store=tmp_path / "chats.db") as (entities, server):
        chat = entities.get_proxy(Chat, "a")
        await chat.send_prompt("Sure?")
        assert [each["content"] for each in await chat.read_messages(-3, 2)] == ["3", "Sure?"]
        with pytest.raises(ValueError, match="limit must not be negative"):
            await chat.read_messages(limit=-1)
    assert get_contents(server.requests[0]) == [
        [{"type": "text", "text": "Add."}, IMAGE_PART],
        None,
        "3",
        "3",
        "Sure?",
    ]


async def test_events_arrive_during_the_turn_which_outlives_its_caller():
    resume = asyncio.Event()
    answer = create_stream(encode_delta(content="a"), resume, encode_delta("stop", content="b"))
    async with (
        open_chats([SUM, answer], add) as (entities, _),
        entities.subscribe_events(Chat, "a") as events,
    ):
        caller = asyncio.create_task(entities.get_proxy(Chat, "a").send_prompt("go"))
        received = [await anext(events) for _ in range(4)]
        caller.cancel()
        resume.set()
        received += await collect_turn(events)
    assert [type(each) for each in received] == [
        StepDone,
        ToolCall,
        ToolResult,
        Text,
        Text,
        StepDone,
        TurnDone,
    ]
    assert received[-1] == TurnDone("a", "ab", None)
    assert len({each.turn_id for each in received}) == 1


async def test_failed_turn_is_reported_and_retains_only_completed_steps():
    script = [create_error(401), SUM, create_error(503), "ok"]
    async with open_chats(script, add) as (entities, server), entities.subscribe_events(Chat, "a") as events:
        chat = entities.get_proxy(Chat, "a")
        for status in (401, 503):
            with pytest.raises(ModelError) as caught:
                await chat.send_prompt(str(status))
            assert caught.value.status == status
            assert f"HTTP {status}" in (await collect_turn(events))[-1].error
        await chat.send_prompt("again")
    assert get_contents(server.requests[-1]) == ["503", None, "3", "again"]


async def test_compacted_messages_remain_readable_until_the_conversation_is_deleted():
    prompts = [f"{number} {'x' * 600}" for number in range(15)]
    async with open_chats(lambda request: "ok", context_window=1000) as (entities, _):
        chat = entities.get_proxy(Chat, "a")
        async with entities.subscribe_events(Chat, "a") as events:
            received = []
            for prompt in prompts:
                await chat.send_prompt(prompt)
                received += await collect_turn(events)
        assert sum(isinstance(each, ContextCompacted) for each in received) >= 2
        assert [each["content"] for each in await chat.read_messages()] == [*(each, "ok") for each in prompts]
        await chat.delete_conversation()
        assert await chat.read_messages() == []
        for entity_type in (Chat, *Chat.companion_types):
            assert [key async for key in entities.list_keys(entity_type)] == []


async def test_conversation_may_exceed_the_size_limit_of_an_entity():
    def take_screenshot():
        return Image(bytes(6 * 2**20), "image/png")

    async with open_chats(["ok"] * 4 + [Call("take_screenshot"), "ok"], take_screenshot) as (
        entities,
        server,
    ):
        chat = entities.get_proxy(Chat, "a")
        for _ in range(4):
            await chat.send_prompt([Image(bytes(1_800_000), "image/png")])
        with pytest.raises(ConversationError, match="limit of 7 MiB"):
            await chat.send_prompt([take_screenshot()])
        assert await chat.send_prompt("Take a screenshot.") == "ok"
        assert "images omitted" in get_tool_results(server.requests[-1])[0]
        assert len(json.dumps(await chat.read_messages())) > 8 * 2**20


async def test_agent_tool_and_typed_answer():
    class Total(pydantic.BaseModel):
        value: int

    async with serve_script(["3"]) as (_, helper_server):
        tool = Profile(Model("m", helper_server.url, KEY)).as_tool("ask_helper", "Ask the helper.")
        script = [Call("ask_helper", {"task": "1 + 2"}), Call("final_answer", {"value": 3})]
        async with open_chats(script, tool, answer=Total) as (entities, server):
            assert await entities.get_proxy(Chat, "a").send_prompt("go") == '{"value":3}'
    assert get_tool_results(server.requests[1]) == ["3"]


async def test_interrupted_turn_in_a_version_2_state_is_finished_before_the_next_prompt():
    async with open_chats(["resumed", "next"], add) as (entities, server):
        await entities.get_proxy(Chat, "a").load_sample()
        assert await entities.get_proxy(Chat, "a").send_prompt("And?") == "next"
        assert await entities.get_proxy(Chat, "a", "second").send_prompt("Add.") == "resumed"
    assert "outcome is unknown" in get_tool_results(server.requests[0])[0]
    assert get_contents(server.requests[1])[-2:] == ["resumed", "And?"]


async def test_retry_after_many_later_turns_does_not_repeat_a_resumed_or_failed_turn():
    script = ["resumed", SUM, create_error(503), *["ok"] * 20]
    async with open_chats(script, add) as (entities, server):
        await entities.get_proxy(Chat, "a").load_sample()
        with pytest.raises(ModelError):
            await entities.get_proxy(Chat, "a", "failed").send_prompt("go")
        for number in range(20):
            await entities.get_proxy(Chat, "a", str(number)).send_prompt("hi")
        with pytest.raises(ValueError, match=r"'second' was already used .* different prompt"):
            await entities.get_proxy(Chat, "a", "second").send_prompt("Subtract.")
        assert await entities.get_proxy(Chat, "a", "second").send_prompt("Add.") == "resumed"
        with pytest.raises(AgentError, match="HTTP 503"):
            await entities.get_proxy(Chat, "a", "failed").send_prompt("go")
    assert len(server.requests) == len(script)


async def test_retry_runs_a_turn_that_failed_in_its_first_request():
    async with open_chats([create_error(503), "ok"]) as (entities, server):
        chat = entities.get_proxy(Chat, "a", "key")
        with pytest.raises(ModelError):
            await chat.send_prompt("go")
        assert await chat.send_prompt("go") == "ok"
    assert get_contents(server.requests[-1]) == ["go"]


async def test_expired_outcome_is_ignored_and_deleted(monkeypatch):
    monkeypatch.setattr(_entity, "RECORD_LIFETIME", 0)
    async with open_chats([SUM, create_error(503), "ok"], add) as (entities, _):
        chat = entities.get_proxy(Chat, "a", "key")
        with pytest.raises(ModelError):
            await chat.send_prompt("go")
        assert await chat.send_prompt("go") == "ok"
        async with asyncio.timeout(TIMEOUT):
            while [key async for key in entities.list_keys(_entity.TurnRecord)]:
                await asyncio.sleep(0.01)


async def test_cancelling_a_turn_ends_its_tool_call_and_keeps_the_conversation_valid(tmp_path):
    states = []

    async def wait_forever():
        try:
            states.append("started")
            await asyncio.Event().wait()
        finally:
            states.append("cancelled")

    store = tmp_path / "chats.db"
    async with (
        open_chats([Call("wait_forever"), "ok"], wait_forever, store=store) as (entities, server),
        ActorSystem() as client_system,
        open_entities(client_system, [Chat], store=store, client_only=True) as client,
        client.subscribe_events(Chat, "a") as events,
    ):
        chat = entities.get_proxy(Chat, "a")
        caller = asyncio.create_task(chat.send_prompt("go"))
        turn_id = (await anext(events)).turn_id
        await wait_until(lambda: states)
        await Chat.cancel_turn(client, "a", turn_id)
        with pytest.raises(TurnCancelled, match=turn_id):
            await caller
        assert states == ["started", "cancelled"]
        assert (await collect_turn(events))[-1].error.startswith("TurnCancelled")
        assert await chat.send_prompt("again") == "ok"
    assert "outcome is unknown" in get_tool_results(server.requests[-1])[0]


async def test_cancelled_turn_without_a_reply_leaves_no_prompt_and_is_not_repeated():
    async with open_chats([create_stream(asyncio.Event()), "ok"]) as (entities, server):
        callers = [asyncio.create_task(entities.get_proxy(Chat, "a", "running").send_prompt("go"))]
        await wait_until(lambda: server.requests)
        callers.append(asyncio.create_task(entities.get_proxy(Chat, "a", "queued").send_prompt("go")))
        for turn_id in ("queued", "running"):
            await Chat.cancel_turn(entities, "a", turn_id)
        for caller in [*callers, entities.get_proxy(Chat, "a", "running").send_prompt("go")]:
            with pytest.raises(TurnCancelled):
                await caller
        chat = entities.get_proxy(Chat, "a", "completed")
        assert await chat.send_prompt("next") == "ok"
        await Chat.cancel_turn(entities, "a", "completed")
        assert await chat.send_prompt("next") == "ok"
    assert [get_contents(request) for request in server.requests] == [["go"], ["next"]]


@pytest.mark.parametrize("is_cancelled", [False, True])
async def test_resumed_turn_that_is_rejected_or_cancelled_leaves_no_prompt(is_cancelled):
    def create_reply(request):
        if get_contents(request)[-1] == "next":
            return "ok"
        return create_stream(asyncio.Event()) if is_cancelled else create_error(400)

    async with open_chats(create_reply) as (entities, _):
        chat = entities.get_proxy(Chat, "a")
        await chat.store_interrupted_turn("go")
        if is_cancelled:
            await Chat.cancel_turn(entities, "a", "interrupted")
        await chat.send_prompt("next")
        assert [each["content"] for each in await chat.read_messages()] == ["next", "ok"]
