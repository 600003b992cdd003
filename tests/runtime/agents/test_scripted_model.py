"""The scripted server, tested with the official `openai` client."""

import openai
import pytest

from tests.runtime.agents.support import IMAGE_PART, KEY, serve_script
from uvactor_servers.scripted_model import Call, Reply

USER = {"role": "user", "content": "hi"}
RESULT = {"role": "tool", "tool_call_id": "a", "content": "1"}
TOOL = {"type": "function", "function": {"name": "add", "parameters": {"type": "object"}}}


def create_call_message(*ids, name="add", arguments="{}"):
    calls = [
        {"id": each, "type": "function", "function": {"name": name, "arguments": arguments}} for each in ids
    ]
    return {"role": "assistant", "tool_calls": calls}


def create_client(server, key=KEY):
    return openai.AsyncOpenAI(
        base_url=server.url, api_key=key, max_retries=0, _strict_response_validation=True
    )


@pytest.mark.parametrize("streamed", [False, True])
async def test_official_client_completes_a_conversation(streamed):
    script = [
        Reply("Adding these.", [Call("add", {"a": 1, "b": "twenty-two"}), Call("add")]),
        "Voilà, c'est fait.",
    ]
    async with serve_script(script) as (_, server), create_client(server) as client:

        async def complete(messages):
            request = {"model": "m", "messages": messages, "tools": [TOOL]}
            if not streamed:
                return await client.chat.completions.create(**request)
            async with client.chat.completions.stream(
                **request, stream_options={"include_usage": True}
            ) as events:
                return await events.get_final_completion()

        first = await complete([USER])
        message = first.choices[0].message
        answers = [RESULT | {"tool_call_id": call.id} for call in message.tool_calls]
        second = await complete([USER, message, *answers])
    assert (message.content, first.choices[0].finish_reason) == ("Adding these.", "tool_calls")
    assert [call.function.arguments for call in message.tool_calls] == ['{"a":1,"b":"twenty-two"}', "{}"]
    assert second.choices[0].message.content == "Voilà, c'est fait."
    assert second.usage.prompt_tokens > first.usage.prompt_tokens


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"messages": []}, "messages"),
        ({"messages": [USER, RESULT]}, "no open tool call"),
        ({"messages": [USER, create_call_message("a"), RESULT, RESULT]}, "no open tool call"),
        ({"messages": [USER, create_call_message("a", "b"), RESULT]}, "not followed by a tool message: b"),
        ({"messages": [USER, create_call_message("a"), USER, RESULT]}, "not followed by a tool message: a"),
        ({"messages": [USER, create_call_message("a", "a"), RESULT]}, "share an id"),
        ({"messages": [USER, create_call_message()]}, "tool_calls"),
        ({"messages": [USER, create_call_message("a", arguments="{"), RESULT]}, "not a JSON object"),
        ({"messages": [USER, create_call_message("a", arguments={}), RESULT]}, "arguments"),
        ({"messages": [USER, create_call_message("a", name="a.b"), RESULT]}, "name"),
        ({"messages": [USER, {"role": "assistant", "content": None}]}, "neither content"),
        ({"messages": [USER, {"role": "assistant", "content": ""}]}, "neither content"),
        ({"messages": [USER, create_call_message("a"), RESULT | {"content": [IMAGE_PART]}]}, "only text"),
        ({"tools": []}, "tools"),
        ({"stream_options": {"include_usage": True}}, "only with stream"),
    ],
)
async def test_invalid_request_is_rejected(fields, message):
    async with serve_script(["unused"]) as (_, server), create_client(server) as client:
        with pytest.raises(openai.BadRequestError, match=message):
            await client.chat.completions.create(**{"model": "m", "messages": [USER]} | fields)
    assert server.requests == []


async def test_key_and_extra_fields_are_required_and_script_exhaustion_is_reported():
    async with serve_script([Reply(calls=[Call("add")], extra={"reasoning_content": "hm"})]) as (_, server):
        async with create_client(server, "wrong") as client:
            with pytest.raises(openai.AuthenticationError):
                await client.chat.completions.create(model="m", messages=[USER])
        async with create_client(server) as client:
            reply = await client.chat.completions.create(model="m", messages=[USER])
            call_id = reply.choices[0].message.tool_calls[0].id
            without_extra_fields = [USER, create_call_message(call_id), RESULT | {"tool_call_id": call_id}]
            with pytest.raises(openai.BadRequestError, match="reasoning_content must be sent back"):
                await client.chat.completions.create(model="m", messages=without_extra_fields)
            with pytest.raises(openai.BadRequestError, match="no reply left"):
                await client.chat.completions.create(model="m", messages=[USER])
