"""Assembly of one valid assistant message from a Chat Completions response. It performs no I/O."""

import re
import secrets
from collections import defaultdict
from collections.abc import Container
from dataclasses import dataclass, field

import msgspec

from uvactor.agents._events import JsonObject, Usage
from uvactor.agents._redaction import redact_json, redact_text

MAX_TOOL_NAME_LENGTH = 64

_INVALID_NAME_CHARACTER = re.compile(r"[^a-zA-Z0-9_-]")
# Any other finish reason, including an unknown one, means that the generation was interrupted.
_TOOL_FINISH_REASONS = {"tool_calls", "tool_call", "tool_use", "function_call"}
_TEXT_FINISH_REASONS = {"stop", "stop_sequence", "eos", "eos_token", "end_turn", "complete"}
# Fields whose deltas are always fragments of one text, even if they happen to be equal.
_STREAMED_TEXT_FIELDS = {"reasoning", "reasoning_content", "reasoning_text", "thinking"}

_decode_arguments = msgspec.json.Decoder(JsonObject | None).decode


@dataclass(frozen=True, slots=True)
class ParsedCall:
    """A tool call in a reply, with unredacted `arguments`. If they are invalid, `error` gives the reason."""

    id: str
    name: str
    arguments: JsonObject
    error: str | None


@dataclass(frozen=True, slots=True)
class ModelReply:
    """The result of one model request. `message` is redacted, and valid in a later request."""

    message: JsonObject
    text: str
    calls: list[ParsedCall]
    finish_reason: str | None
    is_complete: bool
    usage: Usage


class _Choice(msgspec.Struct):
    index: int | None = None
    message: JsonObject | None = None
    delta: JsonObject | None = None
    finish_reason: str | None = None


class _TokenCounts(msgspec.Struct):
    prompt_tokens: int | None = None
    completion_tokens: int | None = None


class Completion(msgspec.Struct):
    """A complete response, or one chunk of a streamed response."""

    choices: list[_Choice] | None = None
    usage: _TokenCounts | None = None
    error: object = None


decode_completion = msgspec.json.Decoder(Completion).decode


def normalize_tool_name(name: str) -> str:
    """Convert `name` to a function name that every server accepts."""
    return _INVALID_NAME_CHARACTER.sub("_", name)[:MAX_TOOL_NAME_LENGTH] or "_"


class _ExtraFields:
    """Non-standard fields of a message or a call. Some servers require them in later requests."""

    def __init__(self) -> None:
        self._fragments: defaultdict[str, list[object]] = defaultdict(list)

    def add_fragments(self, fields: JsonObject) -> None:
        for name, value in fields.items():
            if value is not None and value != []:
                self._fragments[name].append(value)

    def merge_fragments(self, excluded_names: Container[str], keep_repeated: bool) -> JsonObject:
        """Return each field's redacted value.

        A value that is identical in several deltas labels the deltas and is not a fragment. It is included
        once if `keep_repeated` is true, and omitted otherwise.
        """
        merged: JsonObject = {}
        for name, fragments in self._fragments.items():
            if name in excluded_names:
                continue
            if name in _STREAMED_TEXT_FIELDS or not 1 < fragments.count(fragments[0]) == len(fragments):
                merged[name] = _concatenate_fragments(fragments)
            elif keep_repeated:
                merged[name] = fragments[0]
        return redact_json(merged) if merged else merged


def _concatenate_fragments(fragments: list[object]) -> object:
    match fragments[0]:
        case str():
            return "".join(each for each in fragments if isinstance(each, str))
        case list():
            return [*each for each in fragments if isinstance(each, list)]
        case dict():
            return {**each for each in fragments if isinstance(each, dict)}
    return fragments[-1]


@dataclass(slots=True)
class _PartialCall:
    id: str = ""
    name: str = ""
    argument_fragments: list[str] = field(default_factory=list)
    extra_fields: _ExtraFields = field(default_factory=_ExtraFields)

    def is_ended_by(self, call_id: str, index: int | None, name: str, arguments: object) -> bool:
        """Return True if a delta with these values starts a new call, and False if it continues this one.

        Servers may omit the index or the id, reuse either for every call, or repeat the name in each delta.
        """
        if not name or not self.name:
            return False
        if name != self.name or (call_id and call_id != self.id) or (not call_id and index is None):
            return True
        fragments = self.argument_fragments
        if not (arguments and fragments and fragments[-1].rstrip().endswith("}")):
            return False
        return _parse_arguments("".join(fragments), interruption=None)[1] is None


class ReplyBuilder:
    """Assembles a reply from chunks. An unstreamed response is a stream of one chunk.

    Some gateways return the text and each tool call as separate choices, so all choices are merged. If the
    request asked for alternative choices (`has_alternatives`), only the first is used.
    """

    def __init__(self, has_alternatives: bool) -> None:
        self.has_choices = False
        self._has_alternatives = has_alternatives
        self._has_deltas = False
        self._finish_reason: str | None = None
        self._text_fragments: list[str] = []
        self._calls: list[_PartialCall] = []
        self._calls_by_index: dict[int | None, _PartialCall] = {}
        self._extra_fields = _ExtraFields()
        self._usage = Usage()

    @property
    def has_finish_reason(self) -> bool:
        """Whether the server has reported the end of the generation."""
        return self._finish_reason is not None

    @property
    def has_calls(self) -> bool:
        """Whether the reply contains a tool call."""
        return bool(self._calls)

    def add_chunk(self, completion: Completion) -> str:
        """Merge `completion` into the reply, and return the text that it adds."""
        if counts := completion.usage:
            self._usage = Usage(counts.prompt_tokens or 0, counts.completion_tokens or 0)
        text = ""
        for choice in completion.choices or ():
            if not (self._has_alternatives and choice.index):
                text += self._add_choice(choice)
        self._text_fragments.append(text)
        return text

    def _add_choice(self, choice: _Choice) -> str:
        self.has_choices = True
        if choice.finish_reason and not self._is_interrupted():
            self._finish_reason = choice.finish_reason
        fields = choice.delta or choice.message or {}
        if is_delta := bool(choice.delta):
            self._has_deltas = True
        elif self._has_deltas:
            # A final `message` repeats the deltas, but may be the first to list the calls.
            fields = {} if self._calls else {"tool_calls": fields.get("tool_calls")}

        fields.pop("role", None)
        calls = fields.pop("tool_calls", None)
        legacy_call = fields.pop("function_call", None)
        for delta in calls or ([{"index": 0, "function": legacy_call}] if legacy_call else ()):
            self._add_call_delta(delta, is_complete=not is_delta)
        content = fields.pop("content", None) or ""
        if isinstance(content, list):
            content = "".join(part.get("text", "") for part in content)
        text: str = content + (fields.pop("refusal", None) or "")
        self._extra_fields.add_fragments(fields)
        return text

    def _add_call_delta(self, delta: JsonObject, is_complete: bool) -> None:
        index, call_id = delta.pop("index", None), str(delta.pop("id", None) or "")
        function = delta.pop("function", None) or {}
        name, arguments = function.get("name") or "", function.get("arguments")
        delta.pop("type", None)

        call = None if is_complete else self._calls_by_index.get(index)
        if call is None or call.is_ended_by(call_id, index, name, arguments):
            call = _PartialCall()
            self._calls.append(call)
        # A later delta without an index continues the most recent call.
        self._calls_by_index[index] = self._calls_by_index[None] = call

        call.id = call.id or call_id
        call.name = call.name or name
        if not isinstance(arguments, str | None):
            arguments = msgspec.json.encode(arguments).decode()
        if arguments:
            call.argument_fragments.append(arguments)
        call.extra_fields.add_fragments(delta)

    def _is_interrupted(self) -> bool:
        reason = (self._finish_reason or "stop").lower()
        return reason not in _TEXT_FINISH_REASONS and reason not in _TOOL_FINISH_REASONS

    def build_reply(self, excluded_fields: Container[str]) -> ModelReply:
        """Return the assembled reply, without the non-standard fields named in `excluded_fields`."""
        text = redact_text("".join(self._text_fragments))
        interruption = self._finish_reason if self._is_interrupted() else None
        calls: dict[str, ParsedCall] = {}
        stored_calls = []
        for partial in self._calls:
            # Nine alphanumeric characters is the only id format that every server accepts.
            call_id = partial.id if partial.id and partial.id not in calls else secrets.token_hex(5)[:9]
            name = normalize_tool_name(partial.name)
            source = "".join(partial.argument_fragments).strip()
            arguments, error = _parse_arguments(source, interruption if partial is self._calls[-1] else None)
            calls[call_id] = ParsedCall(call_id, name, arguments, error)
            # Decoded values are redacted, not the JSON text, which a mask could make invalid.
            if not arguments or (redacted := redact_json(arguments)) != arguments:
                source = msgspec.json.encode(redacted).decode() if arguments else "{}"
            stored_calls.append(
                {"id": call_id, "type": "function", "function": {"name": name, "arguments": source}}
                | partial.extra_fields.merge_fragments(excluded_fields, keep_repeated=True)
            )

        message: JsonObject = {"role": "assistant", "content": text}
        message |= self._extra_fields.merge_fragments(excluded_fields, keep_repeated=False)
        if stored_calls:
            message |= {"content": text or None, "tool_calls": stored_calls}
        # The server announced a tool call but failed to parse it.
        is_call_missing = self._finish_reason in _TOOL_FINISH_REASONS and not calls and not text.strip()
        is_complete = interruption is None and not is_call_missing
        return ModelReply(message, text, list(calls.values()), self._finish_reason, is_complete, self._usage)


def _parse_arguments(source: str, interruption: str | None) -> tuple[JsonObject, str | None]:
    """Return the decoded arguments and None, or empty arguments and an error message for the model.

    `interruption` is the finish reason if the generation may have ended inside `source`.
    """
    if not source and interruption is None:
        return {}, None
    try:
        return _decode_arguments(source) or {}, None
    except (msgspec.DecodeError, RecursionError) as error:
        if interruption:
            return (
                {},
                f"the arguments were truncated (finish_reason={interruption!r}); send shorter arguments",
            )
        return {}, f"the arguments must be a JSON object: {error}"
