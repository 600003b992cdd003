"""The Chat Completions client: response variants, streaming, retries, timeouts and connections."""

import asyncio
import email.utils
import json
import logging
import socket
import time
import traceback

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.runtime.agents.support import (
    KEY,
    add,
    create_completion,
    create_error,
    create_stream,
    encode_delta,
    get_tool_results,
    open_agent,
    run_tool_calls,
    serve_script,
)
from uvactor import ActorSystem, fan_out
from uvactor.agents import (
    Agent,
    IncompleteAnswer,
    Model,
    ModelError,
    Profile,
    StepDone,
    Text,
    Usage,
    _http_client,
)
from uvactor.agents._model import client
from uvactor.agents._model.failures import parse_retry_delay
from uvactor.agents._model.sse import EventParser
from uvactor_servers import App, Response, serve
from uvactor_servers.scripted_model import Call, Reply

HELLO = [{"role": "user", "content": "hello"}]
DONE = b"data: [DONE]\n\n"


@pytest.fixture(autouse=True)
def shorten_backoff(monkeypatch):
    monkeypatch.setattr(client, "_INITIAL_BACKOFF", 0.001)


def create_call(arguments, name="add", **fields):
    return {"function": {"name": name, "arguments": arguments}, **fields}


async def test_requests_contain_no_empty_tool_list_call_list_or_assistant_message():
    async with open_agent([create_completion(content=None, tool_calls=[]), "two"]) as (agent, server):
        assert [await agent.ask("1"), await agent.ask("2")] == ["", "two"]
    assert "tools" not in server.requests[1]
    assert server.requests[1]["messages"][1] == {"role": "assistant", "content": "[no reply]"}


@pytest.mark.parametrize(
    ("arguments", "finish_reason", "result", "replayed"),
    [
        ("", "tool_calls", "5", {}),
        (None, "tool_calls", "5", {}),
        ("null", "tool_calls", "5", {}),
        ({"n": 7}, "tool_calls", "7", {"n": 7}),
        ('{"n": 7}', "stop", "7", {"n": 7}),
        ("{n: 7}", "tool_calls", "must be a JSON object", {}),
        ("[7]", "tool_calls", "must be a JSON object", {}),
        ('{"n": 7', "length", "truncated", {}),
        ("", "length", "truncated", {}),
    ],
)
async def test_any_arguments_get_a_result_and_are_replayed_as_an_object(
    arguments, finish_reason, result, replayed
):
    def echo_number(n: int = 5):
        return n

    reply = create_completion(finish_reason, tool_calls=[create_call(arguments, "echo_number", id="a")])
    async with open_agent([reply, "done"], echo_number) as (agent, server):
        await agent.ask("go")
    _, assistant, tool = server.requests[1]["messages"]
    assert json.loads(assistant["tool_calls"][0]["function"]["arguments"]) == replayed
    assert result in tool["content"]


async def test_text_with_finish_reason_tool_calls_is_an_answer():
    async with open_agent([create_completion("tool_calls", content="hi")]) as (agent, _):
        assert await agent.ask("go") == "hi"


@pytest.mark.parametrize("fields", [{}, {"id": ""}, {"id": "same", "index": 0}])
async def test_missing_and_duplicate_call_ids_are_replaced(fields):
    calls = [create_call('{"a": 1, "b": 1}', **fields), create_call('{"a": 2, "b": 2}', **fields)]
    assert await run_tool_calls(create_completion(tool_calls=calls), add) == ["2", "4"]


async def test_invalid_tool_name_is_normalized_in_the_history():
    [result] = await run_tool_calls(Call("multi_tool_use.parallel"), add)
    assert "unknown tool" in result


def create_fragment(arguments, **fields):
    return {"function": {"arguments": arguments}, **fields}


@pytest.mark.parametrize(
    "deltas",
    [
        [
            create_call('{"a":1,', id="x"),
            create_fragment('"b":1}'),
            create_call('{"a":2,', id="y"),
            create_fragment('"b":2}'),
        ],
        [create_call('{"a":1,'), create_fragment('"b":1}'), create_call('{"a":2,"b":2}')],
        [create_call('{"a":1,"b":1}', id="x", index=0), create_call('{"a":2,"b":2}', id="y", index=0)],
        [create_call('{"a":1,"b":1}', id="x", index=0), create_call('{"a":2,"b":2}', id="x", index=0)],
        [create_call('{"a":1,"b":1}', id="", index=0), create_call('{"a":2,"b":2}', id="", index=0)],
        [
            create_call('{"a":1,', index=0),
            create_call('{"a":2,', index=1),
            create_fragment('"b":1}', index=0),
            create_fragment('"b":2}', index=1),
        ],
        [
            create_call('{"a":1,', id="x", index=0),
            create_call('"b":1}', id="x", index=0),
            create_call({"a": 2, "b": 2}, index=1),
        ],
        [
            create_call('{"a":1,', id="x", index=0),
            create_call('"b":1}', index=0),
            create_call('{"a":2,"b":2}', index=1),
        ],
    ],
    ids=[
        "no index",
        "neither",
        "one index",
        "one index, one id",
        "one index, no id",
        "interleaved",
        "repeated id",
        "repeated name",
    ],
)
async def test_streamed_calls_are_separated(deltas):
    reply = create_stream(*(encode_delta(tool_calls=[delta]) for delta in deltas), DONE)
    assert await run_tool_calls(reply, add) == ["2", "4"]


@pytest.mark.parametrize("on_event", [None, lambda event: None], ids=["whole", "streamed"])
async def test_non_standard_fields_are_sent_back(on_event):
    signed = Call("add", {"a": 1, "b": 2}, extra={"extra_content": {"google": {"thought_signature": "s"}}})
    reply = Reply(calls=[signed], extra={"reasoning_content": "a sum"})
    assert await run_tool_calls(reply, add, on_event=on_event) == ["3"]


async def test_streamed_reasoning_is_concatenated_and_excluded_from_the_answer():
    reply = create_stream(
        encode_delta(reasoning_content="th"),
        encode_delta(reasoning_content="ink"),
        encode_delta("stop", content="hi"),
    )
    async with open_agent([reply, "bye"]) as (agent, server):
        assert await agent.ask("1") == "hi"
        await agent.ask("2")
    assert server.requests[1]["messages"][1]["reasoning_content"] == "think"


async def test_stream_may_contain_comments_split_characters_and_long_lines():
    seen, events = asyncio.Event(), []
    split = encode_delta(content="é")
    middle = split.index("é".encode()) + 1
    usage = b'data: {"choices":[],"usage":{"prompt_tokens":3,"completion_tokens":4}}\r\n\r\n'
    long = encode_delta("stop", content="x" * 2**20)
    reply = create_stream(
        b": ping\n\n", encode_delta(content="caf") + split[:middle], seen, split[middle:], long, usage, DONE
    )
    async with open_agent([reply], on_event=lambda each: (events.append(each), seen.set())) as (agent, _):
        assert await agent.ask("go") == "café" + "x" * 2**20
    assert events[:2] == [Text(agent.name, text, events[0].turn_id) for text in ("caf", "é")]
    assert events[-1] == StepDone(agent.name, Usage(3, 4), events[0].turn_id)


@given(st.lists(st.text(min_size=1)), st.sampled_from(["\n", "\r\n", "\r"]), st.integers(1, 20))
def test_events_do_not_depend_on_chunk_boundaries(texts, newline, size):
    payloads = [json.dumps(text, ensure_ascii=False) for text in texts]
    data = "".join(f"data: {each}{newline}: note{newline * 2}" for each in payloads).encode("utf-8-sig")
    parser = EventParser()
    parsed = [
        each for start in range(0, len(data), size) for each in parser.parse_chunk(data[start : start + size])
    ]
    assert [json.loads(data) for _, data in parsed] == texts


@pytest.mark.parametrize(
    ("ending", "message"),
    [
        (b'data: {"error":{"message":"overheated"}}\n\n', "overheated"),
        (b":\n", "ended"),
        (DONE, "without a finish_reason"),
        (b'error: {"message":"crashed"}\n\n' + DONE, "crashed"),
        (b"event: error\ndata: crashed\n\n", "crashed"),
    ],
)
async def test_failed_stream_is_retried_only_if_no_text_was_emitted(ending, message):
    script = [
        create_stream(encode_delta(content="par"), ending),
        "whole",
        create_stream(encode_delta(content="par"), ending),
        "unused",
    ]
    async with serve_script(script) as (_, server):
        model, shown = Model("m", server.url, KEY), []
        assert (await model.complete(HELLO)).text == "whole"
        with pytest.raises(ModelError, match=message):
            await model.complete(HELLO, on_text=shown.append)
    assert shown == ["par"]


@pytest.mark.parametrize("status", [408, 409, 429, 500, 503])
async def test_transient_failure_is_retried(status):
    async with open_agent([create_error(status), create_error(status), "hi"], retries=2) as (agent, _):
        assert await agent.ask("go") == "hi"


@pytest.mark.parametrize(
    ("response", "attempts", "message"),
    [
        (lambda: create_error(500, "broken"), 3, r"HTTP 500: broken \(after 3 attempts\)"),
        (lambda: create_error(400, "too long"), 1, "HTTP 400: too long"),
        (lambda: create_error(429, "pay up", code="insufficient_quota"), 1, "pay up"),
        (lambda: create_error(429, headers={"retry-after": "3600"}), 1, "Retry-After is 3600 s"),
        (lambda: create_error(429, headers={"retry-after-ms": "200000"}), 1, "Retry-After is 200 s"),
        (lambda: create_error(500, headers={"x-should-retry": "false"}), 1, "HTTP 500"),
        (lambda: create_error(400, headers={"x-should-retry": "true"}), 3, "HTTP 400"),
        (lambda: create_stream(b'data: {"error":{"message":"invalid","code":400}}\n\n'), 1, "invalid"),
        (lambda: Response(status=307, headers={"location": "/elsewhere"}), 1, "redirected to /elsewhere"),
        (lambda: Response.text("<html>\nsign in</html>"), 1, "not a chat completion.*<html> sign in"),
        (lambda: Response.json({"choices": []}), 1, "no choices"),
        (lambda: create_completion(tool_calls=[7]), 1, "not a chat completion"),
        (lambda: create_completion(content=7), 1, "not a chat completion"),
    ],
)
async def test_permanent_failure_names_its_cause(response, attempts, message):
    async with open_agent(lambda request: response(), retries=2) as (agent, server):
        with pytest.raises(ModelError, match=message):
            await agent.ask("go")
    assert len(server.requests) == attempts


async def test_retry_waits_for_the_requested_delay():
    async with open_agent([create_error(429, headers={"retry-after": "0.3"}), "hi"], retries=1) as (agent, _):
        start = time.monotonic()
        await agent.ask("go")
        assert time.monotonic() - start > 0.29


def test_retry_after_may_be_a_date_or_invalid():
    assert (
        50 < parse_retry_delay({"Retry-After": email.utils.formatdate(time.time() + 100, usegmt=True)}) <= 100
    )
    assert [
        parse_retry_delay({"Retry-After": text})
        for text in ("", "soon", "-1", "nan", "Mon, 1 Jan 123456 00:00:00 GMT")
    ] == [None] * 5


async def test_key_in_an_error_response_is_redacted_in_errors_and_logs(caplog):
    caplog.set_level(logging.DEBUG)
    wrong = "sk-wrong-0123456789"
    async with serve_script([create_error(500, "x" * 490 + KEY), create_error(500, KEY)]) as (_, server):
        for key in (wrong, KEY):
            model = Model("m", server.url, key, retries=1)
            with pytest.raises(ModelError, match=r"\[API key\]") as caught:
                await model.complete(HELLO)
            assert caught.value.__context__ is None
            assert key[:8] not in "".join(traceback.format_exception(caught.value)) + repr(Profile(model))
    assert "retrying" in caplog.text
    assert KEY[:8] not in caplog.text


async def test_timeout_and_refused_connection_raise_model_error():
    never = asyncio.Event()
    async with serve_script([create_stream(encode_delta(content="a"), never)]) as (_, server):
        with pytest.raises(ModelError, match=r"unresponsive for timeout=0\.2 s"):
            await Model("m", server.url, KEY, timeout=0.2, retries=0).complete(HELLO)
        never.set()
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        with pytest.raises(ModelError, match=r"127\.0\.0\.1.*after 2 attempts"):
            await Model("m", f"http://127.0.0.1:{unused.getsockname()[1]}", timeout=2, retries=1).complete(
                HELLO
            )


async def test_stream_may_last_longer_than_the_timeout():
    async def generate_slowly():
        for _ in range(30):
            yield encode_delta(content="a")
            await asyncio.sleep(0.05)
        yield encode_delta("stop")

    async with serve_script(
        [Response.stream(generate_slowly(), headers={"content-type": "text/event-stream"})]
    ) as (
        _,
        server,
    ):
        assert (await Model("m", server.url, KEY, timeout=1.4, retries=0).complete(HELLO)).text == "a" * 30


async def test_oversized_response_is_rejected(monkeypatch):
    monkeypatch.setattr(_http_client, "MAX_RESPONSE_SIZE", 2**20)
    async with open_agent(["x" * 2**21], retries=2) as (agent, _):
        with pytest.raises(ModelError, match=r"limit of 1 MiB$"):
            await agent.ask("go")


async def test_more_than_100_requests_can_be_in_flight():
    barrier = asyncio.Barrier(120)

    async def wait_for_all_requests(request):
        await barrier.wait()
        return "hi"

    async with serve_script(wait_for_all_requests) as (system, server):
        profile = Profile(Model("m", server.url, KEY))
        assert await fan_out([system.spawn(Agent, profile) for _ in range(120)], "go") == ["hi"] * 120


@pytest.fixture
async def recording_server():
    app, seen = App(), []

    @app.post("/v1/chat/completions")
    async def record_request(request):
        await request.body()
        seen.append((request.peer, request.headers.get("host"), request.headers.get("authorization")))
        return create_stream(encode_delta("stop", content="hi"), DONE)

    async with ActorSystem() as system, serve(system, app, port=0) as server:
        yield f"http://127.0.0.1:{server.port}", seen


async def test_sequential_agents_reuse_one_connection(recording_server):
    url, seen = recording_server
    async with ActorSystem() as system:
        for name in "abc":
            agent = system.spawn(Agent, Profile(Model(name, f"{url}/v1")))
            await agent.ask("go")
            await agent.stop()
    assert len(seen) == 3
    assert len(set(seen)) == 1


async def test_proxy_is_used_except_for_loopback_hosts(recording_server, monkeypatch):
    proxy, seen = recording_server
    monkeypatch.setenv("http_proxy", proxy)
    async with serve_script(lambda request: "direct", api_key=None) as (_, server):
        assert (await Model("m", server.url).complete(HELLO)).text == "direct"
        monkeypatch.setattr(_http_client, "_LOOPBACK_HOSTS", ())
        assert (await Model("m", server.url).complete(HELLO)).text == "hi"
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        assert (await Model("m", server.url).complete(HELLO)).text == "direct"
    [(_, host, authorization)] = seen
    assert host in server.url
    assert authorization is None


async def test_settings_default_to_the_environment_and_usage_accumulates(monkeypatch):
    events = []
    async with serve_script([Call("add", {"a": 1, "b": 2}), "3"]) as (system, server):
        monkeypatch.setenv("OPENAI_BASE_URL", f" {server.url}/chat/completions/ ")
        monkeypatch.setenv("OPENAI_API_KEY", f"{KEY}\n")
        model = Model("m", options={"temperature": 0})
        await system.spawn(Agent, Profile(model, tools=[add], on_event=events.append)).ask("go")
    first, second = (each.usage for each in events if isinstance(each, StepDone))
    assert model.usage == first + second
    assert second.input_tokens > first.input_tokens > 0
    assert server.requests[1]["temperature"] == 0
    assert get_tool_results(server.requests[1]) == ["3"]


async def test_large_request_is_sent_completely():
    async with open_agent([lambda request: str(len(request["messages"][0]["content"]))]) as (agent, _):
        assert await agent.ask("x" * 3_000_000) == "3000000"


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({}, "pass base_url or set OPENAI_BASE_URL"),
        ({"base_url": "localhost:8000"}, "must have the form http://"),
        ({"base_url": "http://me:pw@127.0.0.1"}, "must not contain"),
        ({"base_url": "http://127.0.0.1", "api_key": "two\nlines"}, "line break"),
        ({"base_url": "http://127.0.0.1", "options": {"stream": True}}, "can't set stream"),
    ],
)
def test_invalid_settings_are_rejected_at_construction(arguments, message):
    with pytest.raises(ValueError, match=message):
        Model("m", **arguments)


async def test_timeout_covers_an_upload_that_the_server_does_not_read():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        model = Model("m", f"http://127.0.0.1:{listener.getsockname()[1]}", timeout=0.3, retries=0)
        with pytest.raises(ModelError, match="unresponsive"):
            await model.complete([{"role": "user", "content": "x" * 2**24}])


async def test_stream_options_are_omitted_after_the_server_rejects_them():
    def create_reply(request):
        return create_error(422, "unknown field stream_options") if "stream_options" in request else "hi"

    async with open_agent(create_reply, on_event=lambda event: None) as (agent, server):
        assert [await agent.ask("1"), await agent.ask("2")] == ["hi", "hi"]
    assert ["stream_options" in each for each in server.requests] == [True, False, False]


async def test_field_that_repeats_in_every_delta_is_not_sent_back():
    deltas = [encode_delta(reasoning="ha", channel="analysis")] * 2
    async with open_agent([create_stream(*deltas, encode_delta("stop", content="hi")), "bye"]) as (
        agent,
        server,
    ):
        await agent.ask("1")
        await agent.ask("2")
    assert server.requests[1]["messages"][1] == {"role": "assistant", "content": "hi", "reasoning": "haha"}


SUM_CALL = create_call('{"a":1,"b":1}')


@pytest.mark.parametrize(
    "create_reply",
    [
        lambda: create_completion("function_call", function_call=SUM_CALL["function"]),
        lambda: Response.json(
            {
                "choices": [
                    {"message": {"content": "Adding."}},
                    {"index": 1, "message": {"tool_calls": [SUM_CALL]}},
                ]
            }
        ),
        lambda: create_stream(
            encode_delta(content="Adding."),
            b"data: %b\n\n" % json.dumps({"choices": [{"message": {"tool_calls": [SUM_CALL]}}]}).encode(),
            DONE,
        ),
    ],
    ids=["function_call", "second choice", "final message"],
)
async def test_tool_call_in_a_non_standard_position_is_run(create_reply):
    assert await run_tool_calls(create_reply(), add) == ["2"]


async def test_announced_but_missing_tool_call_is_not_an_answer():
    async with open_agent([create_completion("tool_calls")]) as (agent, _):
        with pytest.raises(IncompleteAnswer, match="tool_calls"):
            await agent.ask("go")
