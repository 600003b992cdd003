"""A conversation as a log of records, and the state that replaying them produces.

A record is one JSON object. It is either a Chat Completions message or one of the control records below. The
log is append-only and keeps every message. The *context* is the list of messages that the next request
contains: every message extends it, and a `context` record replaces it.

`Conversation` subclasses decide where the log is stored.
"""

from typing import Literal

import msgspec

from uvactor.agents._content import get_message_text
from uvactor.agents._events import JsonObject

FORMAT_VERSION = 2
# Some servers reject an assistant message without content, so the context contains this text instead.
EMPTY_REPLY = "[no reply]"
ANSWER_TOOL_NAME = "final_answer"
ANSWER_REMINDER = f"Give your answer by calling {ANSWER_TOOL_NAME}."
TOOL_IMAGES_CAPTION = "Images from the preceding tool results:"

_OUTCOME_UNKNOWN = (
    "Error: this call was interrupted and its outcome is unknown. It may have taken effect in full, in part "
    "or not at all. Check before you repeat it."
)
_NOT_APPROVED = "Error: this call was not run, because it was interrupted while it awaited approval."


class _Function(msgspec.Struct):
    name: str
    arguments: str


class _Call(msgspec.Struct):
    id: str
    function: _Function


class _Part(msgspec.Struct):
    type: Literal["text", "image_url"]
    text: str = ""


class _Record(msgspec.Struct, tag_field="role"):
    pass


class _UserMessage(_Record, tag="user"):
    content: str | list[_Part]


class _AssistantMessage(_Record, tag="assistant"):
    content: str | None = None
    tool_calls: list[_Call] | None = None


class _ToolMessage(_Record, tag="tool"):
    tool_call_id: str
    content: str | list[_Part]


class ContextRecord(_Record, tag="context"):
    """Replaces the context. `prompt_index` is the index of the current turn's prompt in `messages`."""

    messages: list[JsonObject]
    prompt_index: int


class ApprovalRecord(_Record, tag="approval"):
    """A call started or stopped waiting for approval. A call that is still waiting has certainly not run."""

    tool_call_id: str
    is_pending: bool


class RedactionRecord(_Record, tag="redaction"):
    """An API key was masked, so the model may take the mask for the original text."""


class FragmentRecord(_Record, tag="fragment"):
    """Preserves an incomplete last line that was found when the file was opened."""

    text: str


_decode_record = msgspec.json.Decoder(
    _UserMessage
    | _AssistantMessage
    | _ToolMessage
    | ContextRecord
    | ApprovalRecord
    | RedactionRecord
    | FragmentRecord
).decode


class History:
    """The state of a conversation after a sequence of records. Its context is always in a valid order.

    Messages stay encoded, so that building a request only copies them. With `keep_transcript`, `transcript`
    collects every message, including those that a `context` record removed from the context.
    """

    def __init__(self, keep_transcript: bool = False) -> None:
        self.context: list[msgspec.Raw] = []
        self.prompt_index = 0
        self.has_masked_key = False
        self.calls_awaiting_approval: set[str] = set()
        self._transcript: list[bytes] | None = [] if keep_transcript else None
        # The last step's results are buffered until all have arrived, to add them in the order of the calls.
        self._results: dict[str, bytes | None] = {}
        self._missing_result_count = 0
        self._has_result_images = False

    def apply_record(self, line: bytes) -> None:
        """Update the state. Raises ValueError or `msgspec.DecodeError` if the record is invalid here."""
        match record := _decode_record(line):
            case _ToolMessage():
                self._add_result(record, line)
            case ApprovalRecord(tool_call_id=call_id, is_pending=True):
                self.calls_awaiting_approval.add(call_id)
            case ApprovalRecord(tool_call_id=call_id):
                self.calls_awaiting_approval.discard(call_id)
            case RedactionRecord():
                self.has_masked_key = True
            case FragmentRecord():
                pass
            case _ if self._results:
                raise ValueError("a preceding tool call has no result")
            case ContextRecord():
                self.context = [msgspec.Raw(msgspec.json.encode(each)) for each in record.messages]
                self.prompt_index = record.prompt_index
            case _UserMessage():
                if record.content != ANSWER_REMINDER:
                    self.prompt_index = len(self.context)
                self._add_message(line, line)
            case _AssistantMessage():
                self._add_reply(record, line)

    def _add_message(self, stored_line: bytes, context_line: bytes) -> None:
        self.context.append(msgspec.Raw(context_line))
        if self._transcript is not None:
            self._transcript.append(stored_line)

    def _add_reply(self, reply: _AssistantMessage, line: bytes) -> None:
        context_line = line
        if reply.tool_calls is not None:
            results = dict.fromkeys(call.id for call in reply.tool_calls)
            if not 0 < len(results) == len(reply.tool_calls):
                raise ValueError("tool_calls is empty or contains a duplicate id")
            self._results, self._missing_result_count = results, len(results)
        elif not reply.content or reply.content.isspace():
            context_line = msgspec.json.encode({"role": "assistant", "content": EMPTY_REPLY})
        self._add_message(line, context_line)

    def _add_result(self, result: _ToolMessage, line: bytes) -> None:
        if self._results.get(result.tool_call_id, line) is not None:
            raise ValueError(f"tool_call_id {result.tool_call_id!r} matches no open tool call")
        self._results[result.tool_call_id] = line
        self._missing_result_count -= 1
        self._has_result_images |= isinstance(result.content, list)
        self.calls_awaiting_approval.discard(result.tool_call_id)
        if self._missing_result_count:
            return
        lines = [each for each in self._results.values() if each is not None]
        if self._transcript is not None:
            self._transcript += lines
        self.context += map(msgspec.Raw, _separate_images(lines) if self._has_result_images else lines)
        self._results, self._has_result_images = {}, False

    def get_open_call_ids(self) -> list[str]:
        """Return the ids of the last step's calls that have no result."""
        return [call_id for call_id, result in self._results.items() if result is None]

    def decode_transcript(self) -> list[JsonObject]:
        """Return every message. Requires `keep_transcript`."""
        assert self._transcript is not None
        return [msgspec.json.decode(line) for line in [*self._transcript, *self._results.values()] if line]


def _separate_images(result_lines: list[bytes]) -> list[bytes]:
    """Move the images of tool messages to one following user message: most servers accept them only there."""
    messages, parts = [], [{"type": "text", "text": TOOL_IMAGES_CAPTION}]
    for message in map(msgspec.json.decode, result_lines):
        if isinstance(content := message["content"], list):
            parts += (part for part in content if part["type"] != "text")
            message["content"] = get_message_text(message, image_placeholder="").rstrip("\n")
        messages.append(message)
    return [msgspec.json.encode(each) for each in [*messages, {"role": "user", "content": parts}]]


class Conversation:
    """One agent's conversation, in memory only. A subclass overrides the storage methods to persist it."""

    # The encoded size, in bytes, above which the storage requires the context to be reduced.
    max_context_size: int | None = None

    def __init__(self) -> None:
        self.history = History()
        # The estimated size and the reported input tokens of the last request, to calibrate estimates.
        self.last_request_usage = (0, 0)
        # For each file that the model has read: the first line that it has not seen, or None if it saw all.
        self.first_unread_lines: dict[str, int | None] = {}
        self._is_prompt_last_record = False

    def add_record(self, record: JsonObject | _Record) -> None:
        """Store `record` and apply it. Raises `ConversationError`, and then changes nothing."""
        line = msgspec.json.encode(record)
        self._store_record(line)
        self._is_prompt_last_record = False
        self.history.apply_record(line)

    def add_prompt(self, content: str | list[JsonObject]) -> None:
        """Start a turn with a user message."""
        self.close_open_calls()
        self.add_record({"role": "user", "content": content})
        self._is_prompt_last_record = True

    def remove_unanswered_prompt(self) -> None:
        """Remove the current turn's prompt, unless a record was added after it."""
        if self._is_prompt_last_record:
            self._remove_last_record()
            self._is_prompt_last_record = False
            self.history.context.pop()

    def add_result(self, call_id: str, content: str | list[JsonObject]) -> None:
        """Add the result of a tool call."""
        self.add_record({"role": "tool", "tool_call_id": call_id, "content": content})

    def close_open_calls(self, content: str = _OUTCOME_UNKNOWN) -> None:
        """Add a result for each call that has none: `content`, unless the call still awaited approval."""
        for call_id in self.history.get_open_call_ids():
            is_awaiting_approval = call_id in self.history.calls_awaiting_approval
            self.add_result(call_id, _NOT_APPROVED if is_awaiting_approval else content)

    def close_cancelled_turn(self) -> None:
        """Make the conversation valid for the next prompt, after its current turn was cancelled."""
        self.close_open_calls()
        # The next turn may belong to another user, and must not act on the cancelled prompt.
        self.remove_unanswered_prompt()

    def has_capacity(self, size: int) -> bool:
        """Return True if the storage can take `size` more bytes before the context is next reduced."""
        return True

    async def sync_records(self) -> None:
        """Wait until all records are durable."""

    def close(self) -> None:
        """Release the storage."""

    def _store_record(self, line: bytes) -> None:
        """Append an encoded record to the storage."""

    def _remove_last_record(self) -> None:
        """Remove the last record from the storage."""
