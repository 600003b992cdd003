"""Validation of requests, by the rules that hosted services enforce."""

from typing import Annotated, Literal

import msgspec
from msgspec import Meta, Struct

_Name = Annotated[str, Meta(pattern=r"^[a-zA-Z0-9_-]{1,64}\Z")]
_Id = Annotated[str, Meta(min_length=1)]
_Content = str | list[dict[str, object]]


class _FunctionCall(Struct):
    name: _Name
    arguments: str


class _Call(Struct):
    id: _Id
    type: Literal["function"]
    function: _FunctionCall


class _System(Struct, tag_field="role", tag="system"):
    content: _Content


class _Developer(_System, tag="developer"):
    pass


class _User(_System, tag="user"):
    pass


class _Assistant(Struct, tag_field="role", tag="assistant"):
    content: _Content | None = None
    tool_calls: Annotated[list[_Call], Meta(min_length=1)] | None = None


class _ToolMessage(Struct, tag_field="role", tag="tool"):
    tool_call_id: _Id
    content: _Content


class _Schema(Struct):
    type: Literal["object"]


class _Function(Struct):
    name: _Name
    description: str | None = None
    parameters: _Schema | None = None


class _Tool(Struct):
    type: Literal["function"]
    function: _Function


class _Request(Struct):
    model: _Id
    messages: Annotated[list[_System | _Developer | _User | _Assistant | _ToolMessage], Meta(min_length=1)]
    tools: Annotated[list[_Tool], Meta(min_length=1)] | None = None
    tool_choice: object = None
    stream: bool | None = None
    stream_options: dict[str, object] | None = None


def validate_request(body: object) -> None:
    """Raise ValueError, or msgspec's ValidationError, for the first violation in a request body."""
    request = msgspec.convert(body, _Request)
    if request.stream_options is not None and not request.stream:
        raise ValueError("stream_options is allowed only with stream")
    if request.tool_choice is not None and not request.tools:
        raise ValueError("tool_choice is allowed only with tools")

    open_call_ids: set[str] = set()
    for index, message in enumerate(request.messages):
        if isinstance(message, _ToolMessage):
            if message.tool_call_id not in open_call_ids:
                raise ValueError(f"messages[{index}] matches no open tool call")
            if isinstance(message.content, list) and any(
                part.get("type") != "text" for part in message.content
            ):
                raise ValueError(f"messages[{index}] is a tool message, which can contain only text")
            open_call_ids.remove(message.tool_call_id)
        elif open_call_ids:
            break
        elif isinstance(message, _Assistant):
            open_call_ids = _validate_assistant_message(message, f"messages[{index}]")
    if open_call_ids:
        raise ValueError(
            f"these tool calls are not followed by a tool message: {', '.join(sorted(open_call_ids))}"
        )


def _validate_assistant_message(message: _Assistant, location: str) -> set[str]:
    """Raise ValueError if `message` is invalid, and otherwise return the ids of its tool calls."""
    calls = message.tool_calls or []
    if not message.content and not calls:
        raise ValueError(f"{location} has neither content nor tool_calls")
    for call in calls:
        try:
            msgspec.json.decode(call.function.arguments, type=dict)
        except msgspec.DecodeError:
            raise ValueError(f"the arguments of {call.id} in {location} are not a JSON object") from None
    call_ids = {call.id for call in calls}
    if len(call_ids) < len(calls):
        raise ValueError(f"two tool calls in {location} share an id")
    return call_ids
