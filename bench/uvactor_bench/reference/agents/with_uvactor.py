"""One actor for each conversation."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from uvactor import ActorSystem
from uvactor.agents import Agent, Model, Profile
from uvactor_bench.reference.agents import harness


@asynccontextmanager
async def open_library(url: str, tool: harness.Tool) -> AsyncIterator[harness.ConversationRunner]:
    model = Model(harness.MODEL, url, harness.API_KEY)
    profile = Profile(model, harness.INSTRUCTIONS, [tool], max_steps=harness.MAX_STEPS)
    async with ActorSystem() as system:

        async def run_conversation(prompt: str) -> str:
            agent = system.spawn(Agent, profile)
            answer: str = await agent.ask(prompt)
            await agent.stop()
            return answer

        yield run_conversation


if __name__ == "__main__":
    harness.main(open_library)
