"""The OpenAI Agents SDK, with a run for each conversation."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from agents import Agent, OpenAIChatCompletionsModel, Runner, function_tool, set_tracing_disabled

from uvactor_bench.reference.agents import harness
from uvactor_bench.reference.agents.openai_client import create_openai_client


@asynccontextmanager
async def open_library(url: str, tool: harness.Tool) -> AsyncIterator[harness.ConversationRunner]:
    set_tracing_disabled(True)
    async with create_openai_client(url) as client:
        model = OpenAIChatCompletionsModel(harness.MODEL, client)
        agent = Agent("counter", instructions=harness.INSTRUCTIONS, tools=[function_tool(tool)], model=model)

        async def run_conversation(prompt: str) -> str:
            # Runs that share one Agent each check all the others, which is quadratic in the concurrency.
            return str((await Runner.run(agent.clone(), prompt, max_turns=harness.MAX_STEPS)).final_output)

        yield run_conversation


if __name__ == "__main__":
    harness.main(open_library)
