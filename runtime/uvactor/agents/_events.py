"""The events of a turn.

In each event, `agent` is the actor's name or the entity's key, and `turn_id` identifies the turn. Events are
tagged structs: `msgspec.json.encode` writes the class name in a `type` field.
"""

from typing import Any

import msgspec
from msgspec.structs import astuple

type JsonObject = dict[str, Any]


class Usage(msgspec.Struct, frozen=True):
    """Token counts as the server reported them, or zero if it reported none. Supports `+`."""

    input_tokens: int = 0
    output_tokens: int = 0

    def __add__(self, other: Usage) -> Usage:
        return Usage(self.input_tokens + other.input_tokens, self.output_tokens + other.output_tokens)


class _BaseEvent(msgspec.Struct, frozen=True, tag=True, eq=False):
    """Equality and hashing that exclude `turn_id`, which is random and the last field of every event."""

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, _BaseEvent) or type(other) is not type(self):
            return NotImplemented
        return astuple(self)[:-1] == astuple(other)[:-1]

    def __ne__(self, other: object) -> bool:  # Struct defines its own, which does not call `__eq__`.
        return not self == other

    def __hash__(self) -> int:
        return hash(astuple(self)[:-1])


class Text(_BaseEvent, frozen=True):
    """The next chunk of text that the model generated."""

    agent: str
    text: str
    turn_id: str = ""


class StepDone(_BaseEvent, frozen=True):
    """A model request has completed."""

    agent: str
    usage: Usage
    turn_id: str = ""


class ToolCall(_BaseEvent, frozen=True):
    """The model requested a tool call. `arguments` are not yet validated or converted."""

    agent: str
    id: str
    name: str
    arguments: JsonObject
    turn_id: str = ""


class ToolResult(_BaseEvent, frozen=True):
    """A tool call has completed. `content` is the text that the model receives."""

    agent: str
    call: ToolCall
    content: str
    failed: bool
    turn_id: str = ""


class ContextCompacted(_BaseEvent, frozen=True):
    """Later requests contain `summary` instead of older messages.

    `summary` is empty if truncating the latest tool results was sufficient.
    """

    agent: str
    summary: str
    turn_id: str = ""


class TurnDone(_BaseEvent, frozen=True):
    """A turn of an `AgentEntity` has ended, with either an `answer` or the message of an `error`."""

    agent: str
    answer: str | None
    error: str | None
    turn_id: str = ""


Event = Text | StepDone | ToolCall | ToolResult | ContextCompacted | TurnDone
