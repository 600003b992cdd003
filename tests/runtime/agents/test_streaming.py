"""`stream_turn`: event delivery and cancellation."""

import asyncio

import pytest

from tests.runtime.agents.support import (
    IMAGE,
    KEY,
    add,
    create_error,
    create_stream,
    encode_delta,
    get_contents,
    get_tool_results,
    open_agent,
    serve_script,
)
from uvactor import Actor, ActorStopped
from uvactor.agents import (
    Agent,
    Model,
    ModelError,
    Profile,
    StepDone,
    Text,
    ToolCall,
    ToolResult,
    stream_turn,
)
from uvactor_servers import Response
from uvactor_servers.scripted_model import Call


async def test_turn_yields_its_events_and_then_has_an_answer():
    callback_events = []
    script = [Call("add", {"a": 1, "b": 2}), "3", "next"]
    async with open_agent(script, add, on_event=callback_events.append) as (agent, _):
        async with stream_turn(agent, ["Add.", IMAGE]) as turn:
            with pytest.raises(RuntimeError, match="no answer yet"):
                _ = turn.answer
            events = [event async for event in turn]
        await agent.ask("again")
    assert turn.answer == "3"
    assert [type(event) for event in events] == [StepDone, ToolCall, ToolResult, Text, StepDone]
    assert events == [event for event in callback_events if event.turn_id == turn.id]
    assert {event.turn_id for event in events} == {turn.id}
    assert len({event.turn_id for event in callback_events}) == 2


@pytest.mark.parametrize("key", [None, lambda prompt: prompt[-1]])
async def test_concurrent_turns_on_a_pool_receive_only_their_own_events(key):
    async def collect_text(pool, prompt):
        async with stream_turn(pool, prompt) as turn:
            return "".join([event.text async for event in turn if isinstance(event, Text)])

    prompts = [f"a prompt that spans several chunks, number {number}" for number in range(9)]
    async with serve_script(lambda request: get_contents(request)[-1]) as (system, server):
        pool = system.pool(Agent, Profile(Model("m", server.url, KEY)), size=3, key=key)
        assert await asyncio.gather(*(collect_text(pool, prompt) for prompt in prompts)) == prompts


@pytest.mark.parametrize("is_forwarded", [False, True])
async def test_early_exit_closes_the_model_request_and_removes_the_prompt(is_forwarded):
    is_closed = asyncio.Event()

    async def generate_chunks():
        try:
            yield encode_delta(content="partial")
            await asyncio.Event().wait()
        finally:
            is_closed.set()

    class Forwarder(Actor):
        async def receive(self, message):
            return await agent.ask(message)

    endless = Response.stream(generate_chunks(), headers={"content-type": "text/event-stream"})
    async with serve_script([endless, "ok"]) as (system, server):
        agent = system.spawn(Agent, Profile(Model("m", server.url, KEY)))
        async with stream_turn(system.spawn(Forwarder) if is_forwarded else agent, "cancelled") as turn:
            assert (await anext(turn)).text == "partial"
        await is_closed.wait()
        assert await agent.ask("next") == "ok"
    assert get_contents(server.requests[1]) == ["next"]
    with pytest.raises(RuntimeError, match="cancelled"):
        _ = turn.answer


@pytest.mark.parametrize(("stage", "expected"), [("approval", "was not run"), ("tool", "outcome is unknown")])
async def test_cancelling_the_consumer_cancels_approval_and_tools(stage, expected):
    is_waiting, log = asyncio.Event(), []

    async def wait_in_stage(name):
        if name == stage:
            is_waiting.set()
            try:
                await asyncio.Event().wait()
            finally:
                log.append("cancelled")
        return True

    async def make_payment():
        await wait_in_stage("tool")
        log.append("paid")

    async def consume_turn():
        async with stream_turn(agent, "pay") as turn:
            return [event async for event in turn]

    script = [Call("make_payment"), "ok"]
    async with open_agent(script, make_payment, approve=lambda call: wait_in_stage("approval")) as (
        agent,
        server,
    ):
        consumer = asyncio.create_task(consume_turn())
        await is_waiting.wait()
        consumer.cancel()
        await asyncio.wait([consumer])
        assert log == ["cancelled"]
        assert await agent.ask("next") == "ok"
    assert expected in get_tool_results(server.requests[1])[0]


async def test_queued_turn_is_withdrawn_without_affecting_the_running_turn():
    resume = asyncio.Event()
    reply = create_stream(encode_delta(content="a"), resume, encode_delta("stop", content="b"))
    async with open_agent([reply]) as (agent, server), stream_turn(agent, "first") as turn:
        await anext(turn)
        async with stream_turn(agent, "withdrawn"):
            pass
        resume.set()
        assert len([event async for event in turn]) == 2
    assert (turn.answer, len(server.requests)) == ("ab", 1)


async def test_turn_error_and_agent_kill_are_raised_by_the_iterator():
    endless = create_stream(encode_delta(content="a"), asyncio.Event())
    async with open_agent([create_error(401), endless]) as (agent, _):
        with pytest.raises(ModelError, match="401"):
            async with stream_turn(agent, "first") as turn:
                await anext(turn)
        async with stream_turn(agent, "second") as turn:
            await anext(turn)
            await agent.kill()
            with pytest.raises(ActorStopped):
                await anext(turn)
