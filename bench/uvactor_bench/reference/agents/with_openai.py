"""A minimal tool loop on the bare `openai` client, which both peer libraries use."""

import json
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import Any

from uvactor_bench.reference.agents import harness
from uvactor_bench.reference.agents.openai_client import create_openai_client

_PARAMETERS = {
    "type": "object",
    "properties": {"a": {"type": "integer"}, "b": {"type": "integer"}},
    "required": ["a", "b"],
}


@asynccontextmanager
async def open_library(url: str, tool: harness.Tool) -> AsyncIterator[harness.ConversationRunner]:
    function = {"name": tool.__name__, "description": tool.__doc__, "parameters": _PARAMETERS}
    tools: list[Any] = [{"type": "function", "function": function}]
    async with create_openai_client(url) as client:

        async def run_conversation(prompt: str) -> str:
            messages: list[Any] = [
                {"role": "system", "content": harness.INSTRUCTIONS},
                {"role": "user", "content": prompt},
            ]
            while True:
                reply = await client.chat.completions.create(
                    model=harness.MODEL, messages=messages, tools=tools
                )
                message = reply.choices[0].message
                if not message.tool_calls:
                    return message.content or ""
                messages.append(message.to_dict())
                for call in message.tool_calls:
                    assert call.type == "function"
                    arguments = json.loads(call.function.arguments)
                    result = await tool(arguments["a"], arguments["b"])
                    messages.append({"role": "tool", "tool_call_id": call.id, "content": result})

        yield run_conversation


if __name__ == "__main__":
    harness.main(open_library)
