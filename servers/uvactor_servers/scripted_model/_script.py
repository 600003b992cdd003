"""The entries of a script, and their encoding as Chat Completions responses."""

import secrets
import time
from collections.abc import AsyncIterator, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import msgspec

type JsonObject = dict[str, Any]

BYTES_PER_TOKEN = 4
_CHUNK_LENGTH = 8  # Characters in one streamed chunk.


@dataclass(frozen=True)
class Call:
    """A tool call. If `arguments` is a string, it is sent unchanged, even if it is invalid.

    `extra` contains non-standard fields of the call, which the client must include in later requests.
    """

    name: str
    arguments: Mapping[str, object] | str = field(default_factory=dict)
    extra: Mapping[str, object] = field(default_factory=dict)


@dataclass(frozen=True)
class Reply:
    """One reply of the model, sent after `delay` seconds.

    `extra` contains non-standard fields of the message. If there are calls, later requests must include them.
    """

    text: str = ""
    calls: Sequence[Call] = ()
    delay: float = 0.0
    finish_reason: str | None = None
    extra: Mapping[str, object] = field(default_factory=dict)


class Completion:
    """The response to one request. Its token counts are the byte counts divided by `BYTES_PER_TOKEN`."""

    def __init__(self, reply: Reply, model: str, request_size: int) -> None:
        self.calls = [_encode_call(call) for call in reply.calls]
        self._reply = reply
        self._finish_reason = reply.finish_reason or ("tool_calls" if reply.calls else "stop")
        self._common_fields = {
            "id": f"chatcmpl-{secrets.token_hex(8)}",
            "created": int(time.time()),
            "model": model,
        }
        output = reply.text + "".join(call["function"]["arguments"] for call in self.calls)
        input_tokens, output_tokens = (
            1 + size // BYTES_PER_TOKEN for size in (request_size, len(output.encode()))
        )
        self._usage = {
            "prompt_tokens": input_tokens,
            "completion_tokens": output_tokens,
            "total_tokens": input_tokens + output_tokens,
        }

    def build_body(self) -> JsonObject:
        """Return the body of an unstreamed response."""
        message: JsonObject = {"role": "assistant", "content": self._reply.text, **self._reply.extra}
        if self.calls:
            message |= {"content": self._reply.text or None, "tool_calls": self.calls}
        choice = {"index": 0, "message": message, "finish_reason": self._finish_reason}
        return self._common_fields | {"object": "chat.completion", "choices": [choice], "usage": self._usage}

    async def generate_events(self, include_usage: bool) -> AsyncIterator[bytes]:
        """Yield the server-sent events of a streamed response."""
        for delta in self._generate_deltas():
            yield self._encode_event(choices=[{"index": 0, "delta": delta, "finish_reason": None}])
        yield self._encode_event(choices=[{"index": 0, "delta": {}, "finish_reason": self._finish_reason}])
        if include_usage:
            yield self._encode_event(choices=[], usage=self._usage)
        yield b"data: [DONE]\n\n"

    def _generate_deltas(self) -> Iterator[JsonObject]:
        yield {"role": "assistant", "content": "", **self._reply.extra}
        for chunk in _split_text(self._reply.text):
            yield {"content": chunk}
        for index, call in enumerate(self.calls):
            yield {"tool_calls": [call | {"index": index, "function": call["function"] | {"arguments": ""}}]}
            for chunk in _split_text(call["function"]["arguments"]):
                yield {"tool_calls": [{"index": index, "function": {"arguments": chunk}}]}

    def _encode_event(self, **fields: object) -> bytes:
        return b"data: %b\n\n" % msgspec.json.encode(
            self._common_fields | {"object": "chat.completion.chunk"} | fields
        )


def _encode_call(call: Call) -> JsonObject:
    arguments = call.arguments
    if not isinstance(arguments, str):
        arguments = msgspec.json.encode(dict(arguments)).decode()
    function = {"name": call.name, "arguments": arguments}
    return {"id": f"call_{secrets.token_hex(8)}", "type": "function", "function": function, **call.extra}


def _split_text(text: str) -> Iterator[str]:
    return (text[start : start + _CHUNK_LENGTH] for start in range(0, len(text), _CHUNK_LENGTH))
