"""The decoded context of a request, estimates of its size, and rewrites for servers that reject it.

A rewrite changes only what later requests contain. The stored conversation keeps the original messages.
"""

import re
from collections.abc import Buffer, Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from typing import Self

import msgspec

from uvactor.agents._content import get_message_text
from uvactor.agents._conversation.history import EMPTY_REPLY, ContextRecord, History
from uvactor.agents._events import JsonObject

# An image counts as this many bytes of text, since its token count does not depend on its encoded size.
_IMAGE_SIZE_ESTIMATE = 4000
# Quotes inside JSON strings are escaped, so text content never matches.
_IMAGE_URL_FIELD = re.compile(rb'"url":"data:[^"]*"')
_STANDARD_FIELDS = {"role", "content", "tool_calls", "tool_call_id", "id", "type", "function"}


def estimate_size(messages: Iterable[JsonObject | msgspec.Raw]) -> int:
    """Return the encoded size of `messages` in bytes, with a fixed size for each image."""
    total = 0
    for message in messages:
        encoded: Buffer = message if isinstance(message, msgspec.Raw) else msgspec.json.encode(message)
        total += memoryview(encoded).nbytes
        for match in _IMAGE_URL_FIELD.finditer(encoded):
            total += _IMAGE_SIZE_ESTIMATE - (match.end() - match.start())
    return total


@dataclass(frozen=True, slots=True)
class Context:
    """The messages of a request: the earlier turns, the current prompt, and the current turn's steps."""

    earlier_turns: list[JsonObject]
    prompt: JsonObject
    steps: list[JsonObject]

    @classmethod
    def from_history(cls, history: History) -> Self:
        """Decode the context of `history`, which has a turn in progress."""
        messages, index = [msgspec.json.decode(each) for each in history.context], history.prompt_index
        return cls(messages[:index], messages[index], messages[index + 1 :])

    def get_messages(self) -> list[JsonObject]:
        """Return all messages in order."""
        return [*self.earlier_turns, self.prompt, *self.steps]

    def get_reducible_size(self) -> int:
        """Return the estimated size without the prompt, which is never rewritten."""
        return estimate_size(self.earlier_turns) + estimate_size(self.steps)

    def create_record(self) -> ContextRecord:
        """Return the record that makes this the conversation's context."""
        return ContextRecord(self.get_messages(), len(self.earlier_turns))

    def map_messages(self, function: Callable[[JsonObject], JsonObject]) -> Context:
        """Return a context with `function` applied to each message except the prompt."""
        return Context([*map(function, self.earlier_turns)], self.prompt, [*map(function, self.steps)])


def find_last_reply(messages: list[JsonObject]) -> int:
    """Return the index of the last assistant message, or `len(messages)` if there is none."""
    indexes = (index for index in reversed(range(len(messages))) if messages[index]["role"] == "assistant")
    return next(indexes, len(messages))


def remove_images(message: JsonObject, reason: str) -> JsonObject:
    """Return `message` with a note that gives `reason` instead of each image."""
    if not isinstance(message.get("content"), list):
        return message
    return message | {"content": get_message_text(message, f"[image omitted: {reason}]")}


def find_extra_fields(messages: Iterable[JsonObject]) -> set[str]:
    """Return the names of the non-standard fields of `messages` and of their tool calls."""
    objects = [*(message, *(message.get("tool_calls") or ())) for message in messages]
    return {*fields for fields in objects} - _STANDARD_FIELDS


def remove_fields(message: JsonObject, names: set[str]) -> JsonObject:
    """Return `message` without the fields in `names`, in it and in its tool calls."""
    return {
        name: [remove_fields(call, names) for call in value] if name == "tool_calls" and value else value
        for name, value in message.items()
        if name not in names
    }


def _enforce_alternation(context: Context) -> Context:
    """Insert a reply after each turn that ended without one, and replace empty tool results."""
    context = context.map_messages(
        lambda each: each | {"content": "[empty]"} if each["role"] == "tool" and not each["content"] else each
    )
    messages: list[JsonObject] = []
    for message in [*context.earlier_turns, context.prompt]:
        if message["role"] == "user" and messages and messages[-1]["role"] != "assistant":
            messages.append({"role": "assistant", "content": EMPTY_REPLY})
        messages.append(message)
    return replace(context, earlier_turns=messages[:-1])


def _omit_unaccepted_step(context: Context) -> Context:
    """Replace the previous turn's last step with a note, if no reply to its tool results was received."""
    index = find_last_reply(context.earlier_turns)
    if index == len(context.earlier_turns) or not (calls := context.earlier_turns[index].get("tool_calls")):
        return context
    names = ", ".join(call["function"]["name"] for call in calls)
    note = f"[I called {names}. The calls and their results are omitted, because the server rejected them.]"
    return replace(
        context, earlier_turns=[*context.earlier_turns[:index], {"role": "assistant", "content": note}]
    )


def generate_repairs(context: Context, rejected_fields: set[str]) -> Iterator[tuple[str, Context]]:
    """Yield a description and a rewrite of `context` for each possible cause of a rejection.

    `rejected_fields` are the non-standard fields that the server's error names. The rewrites that remove the
    least information come first. Nothing is yielded if the context has nothing that a server might reject.
    """

    def omit_images(original: Context) -> Context:
        return original.map_messages(lambda each: remove_images(each, "the server rejected it"))

    def omit_fields(original: Context, names: set[str]) -> Context:
        return original.map_messages(lambda each: remove_fields(each, names))

    def combine_repairs(original: Context) -> Context:
        repaired = omit_fields(original, find_extra_fields(original.get_messages()))
        return _enforce_alternation(_omit_unaccepted_step(omit_images(repaired)))

    attempted = [context]
    for description, repair in {
        f"without the fields {sorted(rejected_fields)}": lambda each: omit_fields(each, rejected_fields),
        "without images": omit_images,
        "with alternating roles and no empty result": _enforce_alternation,
        "without the previous turn's last tool calls": _omit_unaccepted_step,
        "with standard text messages only": combine_repairs,
    }.items():
        if (candidate := repair(context)) not in attempted:
            attempted.append(candidate)
            yield description, candidate
