"""One pydantic-ai agent, with a run for each conversation."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from pydantic_ai import Agent, UsageLimits
from pydantic_ai.models.openai import OpenAIChatModel
from pydantic_ai.providers.openai import OpenAIProvider

from uvactor_bench.reference.agents import harness
from uvactor_bench.reference.agents.openai_client import create_openai_client


@asynccontextmanager
async def open_library(url: str, tool: harness.Tool) -> AsyncIterator[harness.ConversationRunner]:
    async with create_openai_client(url) as client:
        model = OpenAIChatModel(harness.MODEL, provider=OpenAIProvider(openai_client=client))
        agent = Agent(model, instructions=harness.INSTRUCTIONS, tools=[tool])
        limits = UsageLimits(request_limit=harness.MAX_STEPS)

        async def run_conversation(prompt: str) -> str:
            return str((await agent.run(prompt, usage_limits=limits)).output)

        async with agent:
            yield run_conversation


if __name__ == "__main__":
    harness.main(open_library)
