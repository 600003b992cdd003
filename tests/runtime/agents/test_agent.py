"""The agent loop: tool calls, answers, approval and events."""

import asyncio
import contextvars
import datetime
import functools
import subprocess
import sys
import threading
from typing import Annotated, Literal

import pydantic
import pytest

from tests.runtime.agents.support import (
    IMAGE,
    IMAGE_PART,
    KEY,
    TIMEOUT,
    add,
    create_error,
    get_tool_results,
    open_agent,
    run_tool_calls,
    serve_script,
)
from tests.runtime.support import wait_until
from uvactor import ActorFailed, State
from uvactor.agents import (
    Agent,
    Image,
    IncompleteAnswer,
    Model,
    ModelError,
    Profile,
    StepDone,
    StepLimit,
    Text,
    Tool,
    ToolCall,
    ToolError,
    ToolResult,
    require_approval,
)
from uvactor_servers.scripted_model import Call, Reply

SUM = Call("add", {"a": 15, "b": 25})


class Location(pydantic.BaseModel):
    city: str
    near: list[Location] = []


async def test_agent_calls_a_tool_and_retains_the_conversation():
    async with open_agent([SUM, "40", "yes"], add, instructions="Be brief.") as (agent, server):
        assert await agent.ask("15 + 25?") == "40"
        assert await agent.ask("Sure?") == "yes"
    assert [(each["role"], each["content"]) for each in server.requests[-1]["messages"]] == [
        ("system", "Be brief."),
        ("user", "15 + 25?"),
        ("assistant", None),
        ("tool", "40"),
        ("assistant", "40"),
        ("user", "Sure?"),
    ]


async def test_schema_is_generated_from_the_signature_and_arguments_are_converted():
    def book_trip(
        day: datetime.date,
        /,
        location: Location,
        json: Literal["a", "b"] = "a",
        *,
        title: Annotated[int, pydantic.Field(gt=0, description="How many")] = 1,
    ):
        """Book a trip."""
        return {"weekday": day.weekday(), "location": location, "rest": (json, title)}

    reply = Call("book_trip", {"day": "2024-01-02", "location": {"city": "Oslo"}})
    async with open_agent([reply, "done"], book_trip) as (agent, server):
        await agent.ask("go")
    function = server.requests[0]["tools"][0]["function"]
    assert (function["name"], function["description"]) == ("book_trip", "Book a trip.")
    assert function["parameters"]["required"] == ["day", "location"]
    title = {"type": "integer", "exclusiveMinimum": 0, "default": 1, "description": "How many"}
    assert function["parameters"]["properties"]["title"] == title
    assert get_tool_results(server.requests[1]) == [
        '{"weekday":1,"location":{"city":"Oslo","near":[]},"rest":["a",1]}'
    ]


async def test_partials_and_callable_objects_are_tools():
    class Doubler:
        async def __call__(self, n: int):
            return 2 * n

    calls = [Call("add", {"a": 1}), Call("add", {"a": 1, "b": 0}), Call("Doubler", {"n": 4})]
    fixed, overridden, doubled = await run_tool_calls(
        Reply(calls=calls), functools.partial(add, b=10), Doubler()
    )
    assert (fixed, doubled) == ("11", "8")
    assert "b: Extra inputs are not permitted" in overridden


async def test_calls_of_a_step_run_concurrently_and_sync_tools_run_on_threads():
    threads, tasks, user = threading.Barrier(40), asyncio.Barrier(2), contextvars.ContextVar("user")
    user.set("me")

    def run_sync(n: int):
        threads.wait(60)
        return f"{user.get()}{n}"

    async def run_async():
        await tasks.wait()
        return "met"

    calls = [Call("run_async"), *(Call("run_sync", {"n": n}) for n in range(40)), Call("run_async")]
    expected = ["met", *(f"me{n}" for n in range(40)), "met"]
    assert await run_tool_calls(Reply(calls=calls), run_sync, run_async) == expected


@pytest.mark.parametrize(
    ("error", "expected"),
    [
        (KeyError("x"), "Error: KeyError: 'x'"),
        (ToolError("no such order"), "Error: no such order"),
        (SystemExit(2), "Error: SystemExit: 2"),
        (StopIteration(), "StopIteration"),
        (asyncio.CancelledError(), "outcome is unknown"),
        (ValueError(KEY), "Error: ValueError: [API key]"),
    ],
)
async def test_tool_exception_is_reported_to_the_model(error, expected):
    def run_sync():
        raise error

    async def run_async():
        raise error

    *failures, total = await run_tool_calls(
        Reply(calls=[Call("run_sync"), Call("run_async"), SUM]), run_sync, run_async, add
    )
    assert [expected in each for each in failures] == [True, True]
    assert total == "40"


async def test_invalid_arguments_and_unknown_tools_are_reported_to_the_model():
    invalid, unknown = await run_tool_calls(Reply(calls=[Call("add", {"a": "x"}), Call("sub")]), add)
    assert "a: Input should be a valid integer" in invalid
    assert "b: Field required" in invalid
    assert unknown == "Error: unknown tool sub; the tools are: add"


async def test_long_result_is_truncated_with_a_notice_and_without_a_partial_key():
    texts = ["é" * 50_000, "x" * 50_001, "x" * 49_990 + KEY + "y" * 10**6, "bad \udcff name"]

    def get_text(n: int):
        return texts[n]

    complete, truncated, secret, surrogate = await run_tool_calls(
        Reply(calls=[Call("get_text", {"n": n}) for n in range(4)]), get_text
    )
    assert complete == texts[0]
    assert truncated == "x" * 50_000 + "\n[truncated: the result exceeds 50,000 characters]"
    assert "x[API key]y\n[truncated" in secret
    assert surrogate == "bad ? name"


async def test_step_limit_raises_and_the_conversation_remains_valid():
    async with open_agent([SUM, SUM, "ok"], add, max_steps=2) as (agent, server):
        with pytest.raises(StepLimit, match="step limit of 2"):
            await agent.ask("loop")
        assert len(server.requests) == 2
        assert await agent.ask("stop") == "ok"
    ran, skipped = get_tool_results(server.requests[-1])
    assert ran == "40"
    assert "not run" in skipped


async def test_rejected_prompt_is_removed_and_completed_steps_are_retained():
    async with open_agent([create_error(400), SUM, create_error(500), "ok"], add) as (agent, server):
        for prompt in ("too long", "sum"):
            with pytest.raises(ModelError):
                await agent.ask(prompt)
        await agent.ask("again")
    assert [each["content"] for each in server.requests[-1]["messages"]] == ["sum", None, "40", "again"]


@pytest.mark.parametrize("reason", ["length", "content_filter", "abort", "error", "unknown_reason"])
async def test_interrupted_generation_raises_incomplete_answer(reason):
    async with open_agent([Reply("The ans", finish_reason=reason)]) as (agent, _):
        with pytest.raises(IncompleteAnswer, match=reason) as caught:
            await agent.ask("go")
    assert caught.value.text == "The ans"


async def test_typed_answer_is_validated_and_can_be_corrected():
    good = Call("final_answer", {"city": "Oslo"})
    script = ["Oslo!", Call("final_answer", {"town": "Oslo"}), good, '{"city": "Bergen"}']
    async with open_agent(script, answer=Location, max_steps=3) as (agent, server):
        assert await agent.ask("Where?") == Location(city="Oslo")
        assert await agent.ask("And?") == Location(city="Bergen")
    assert "final_answer" in server.requests[1]["messages"][-1]["content"]
    assert "city: Field required" in get_tool_results(server.requests[2])[0]


async def test_approve_is_called_once_for_each_valid_call():
    asked, ran = [], []

    async def approve(call):
        asked.append(call.arguments)
        return call.arguments["n"] == 1

    async def delete_item(n: int):
        await require_approval()
        ran.append(n)

    calls = [Call("delete_item", {"n": n}) for n in (1, 2, "x")] + [SUM]
    results = await run_tool_calls(
        Reply(calls=calls), delete_item, Tool(add, ask_first=False), approve=approve
    )
    assert (asked, ran) == ([{"n": 1}, {"n": 2}], [1])
    assert "refused" in results[1]
    assert results[3] == "40"


@pytest.mark.parametrize(
    "approve",
    [lambda call: None, lambda call: 1 / 0, lambda call: 1, lambda call: "yes", lambda call: [False]],
)
async def test_only_true_approves_a_call(approve):
    [result] = await run_tool_calls(SUM, add, approve=approve)
    assert result.startswith("Error")


async def test_events_are_emitted_in_order():
    events = []
    script = [Reply("Adding.", [SUM]), "It comes to 40."]
    async with open_agent(script, add, on_event=events.append) as (agent, _):
        await agent.ask("go")
    assert [type(each) for each in events] == [Text, StepDone, ToolCall, ToolResult, Text, Text, StepDone]
    assert events[3] == ToolResult(agent.name, events[2], "40", False, events[0].turn_id)
    assert events[2].arguments == SUM.arguments
    assert events[4].text + events[5].text == "It comes to 40."


async def test_on_event_exception_reaches_the_caller_and_the_history_remains_valid():
    def on_event(event):
        if isinstance(event, ToolCall):
            raise BrokenPipeError

    async with open_agent([SUM, "ok"], add, on_event=on_event) as (agent, _):
        with pytest.raises(BrokenPipeError):
            await agent.ask("go")
        assert await agent.ask("again") == "ok"


async def test_agent_tool_spawns_a_new_child_for_each_call():
    def create_reply(request):
        if "tools" not in request:
            [message] = request["messages"]
            return create_error(400, "no") if message["content"] == "c" else message["content"].upper()
        return "|".join(get_tool_results(request)) or Reply(
            calls=[Call("shout", {"task": each}) for each in "abc"]
        )

    async with serve_script(create_reply) as (system, server):
        model = Model("m", server.url, KEY)
        lead = system.spawn(Agent, Profile(model, tools=[Profile(model).as_tool("shout", "Shout.")]))
        assert (await lead.ask("go")).startswith("A|B|Error: ModelError")
        [info] = [each for each in system.snapshot() if each.name == lead.name]
        assert not info.children


async def test_actor_timeout_cancels_child_agents_and_their_tools():
    started, ended = [], []

    async def wait_forever():
        started.append(True)
        try:
            await asyncio.Event().wait()
        finally:
            ended.append(True)

    async with serve_script([Call("member", {"task": "wait"}), Call("wait_forever")]) as (system, server):
        model = Model("m", server.url, KEY)
        profile = Profile(model, tools=[Profile(model, tools=[wait_forever]).as_tool("member", "Waits.")])
        lead = system.spawn(Agent, profile, timeout=3, on_failure="stop")
        lead.tell("go")
        await wait_until(lambda: started)
        with pytest.raises(ActorFailed):
            await lead.result()
        assert (lead.state, ended) == (State.TIMED_OUT, [True])


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"tools": [add, add]}, "two tools are named add"),
        ({"tools": [lambda: 1]}, "invalid tool name"),
        ({"tools": [subprocess.call]}, "only named parameters"),
        ({"max_steps": 0}, "at least 1"),
        ({"answer": int}, "pydantic model"),
        ({"on_event": asyncio.sleep}, "synchronous"),
        ({"approve": True}, "must be a function"),
        ({"max_context_tokens": 0}, "at least 1"),
    ],
)
def test_invalid_profile_is_rejected_at_construction(options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        Profile(Model("m", "http://127.0.0.1"), **options)


def test_importing_uvactor_does_not_import_agents():
    code = "import sys, uvactor; print({'uvactor.agents', 'aiohttp', 'pydantic'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "set()\n"


async def test_denial_reason_is_sent_to_the_model():
    assert await run_tool_calls(SUM, add, approve=lambda call: "over the limit") == [
        "Error: refused: over the limit"
    ]


async def test_sync_tool_cannot_skip_require_approval():
    def delete_all():
        require_approval()
        return "deleted"

    [result] = await run_tool_calls(Call("delete_all"), delete_all)
    assert "must be an async def" in result


async def test_approval_does_not_outlive_its_call():
    contexts = []

    async def capture_context():
        contexts.append(contextvars.copy_context())

    await run_tool_calls(Call("capture_context"), capture_context, approve=lambda call: True)
    with pytest.raises(ToolError, match="after the tool call had finished"):
        await contexts[0].run(require_approval)


async def test_images_in_a_prompt_and_in_tool_results_are_sent_in_user_messages(tmp_path):
    def take_screenshot(is_nested: bool = False):
        return {"screen": IMAGE} if is_nested else IMAGE

    step = Reply(calls=[Call("take_screenshot"), SUM, Call("take_screenshot", {"is_nested": True})])
    async with open_agent([step, "done"], take_screenshot, add, conversation=tmp_path / "chat") as (
        agent,
        server,
    ):
        await agent.ask(["What is this?", IMAGE])
    prompt, _, *results, images = server.requests[1]["messages"]
    assert prompt["content"] == [{"type": "text", "text": "What is this?"}, IMAGE_PART]
    assert [each["content"] for each in results] == ["[image 1]", "40", '{"screen":"[image 1]"}']
    assert (images["role"], images["content"][1:]) == ("user", [IMAGE_PART] * 2)
    async with open_agent(["again"], conversation=tmp_path / "chat") as (agent, reopened):
        await agent.ask("And now?")
    assert reopened.requests[0]["messages"][:-2] == server.requests[1]["messages"]


@pytest.mark.parametrize("prompt", [7, b"bytes", IMAGE, [], ["text", None]])
async def test_invalid_prompt_is_rejected(prompt):
    async with open_agent([]) as (agent, _):
        with pytest.raises((TypeError, ValueError), match="prompt must"):
            await agent.ask(prompt)


@pytest.mark.parametrize(("data", "media_type"), [("a.png", "image/png"), (b"", "image/png"), (b"x", "png")])
def test_invalid_image_is_rejected(data, media_type):
    with pytest.raises((TypeError, ValueError), match="must"):
        Image(data, media_type)


def test_cancelled_sync_tool_does_not_prevent_exit():
    code = """
import asyncio, threading
from uvactor.agents._threads import run_in_thread

async def main():
    task = asyncio.create_task(run_in_thread(threading.Event().wait))
    await asyncio.sleep(0.1)
    task.cancel()

asyncio.run(main())
"""
    assert subprocess.run([sys.executable, "-c", code], timeout=TIMEOUT).returncode == 0
