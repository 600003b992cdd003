"""An agent whose model is unavailable is replaced by a backup, which continues the stored conversation."""

import tempfile
from pathlib import Path

from _demo import open_demo_model

import uvactor
from uvactor.agents import Agent, AgentError, Model, Profile
from uvactor_servers import Response
from uvactor_servers.scripted_model import scripted_model


class Failover(uvactor.Actor[str, str]):
    def __init__(self, profiles: list[Profile], conversation: Path) -> None:
        first, *self.backups = profiles
        self.conversation = conversation
        self.agent = self.context.spawn(Agent, first, conversation)

    async def receive(self, prompt: str) -> str:
        while self.backups:
            try:
                return await self.agent.ask(prompt)
            except AgentError as error:
                print("replacing the agent:", error)
            await self.agent.stop()
            self.agent = self.context.spawn(Agent, self.backups.pop(0), self.conversation)
        return await self.agent.ask(prompt)


# The first model is always a script: it answers once and then fails.
FAILING_SCRIPT = ["Noted.", Response.json({"error": {"message": "overloaded"}}, status=503)]


def quote_first_prompt(request):
    return f"You said: {request['messages'][0]['content']}"


async def main(directory):
    async with (
        uvactor.ActorSystem() as system,
        scripted_model(system, FAILING_SCRIPT) as failing_server,
        open_demo_model(system, quote_first_prompt) as backup,
    ):
        primary = Model("failing", failing_server.url, api_key="", retries=0)
        assistant = system.spawn(Failover, [Profile(primary), Profile(backup)], directory / "chat.jsonl")
        print(await assistant.ask("The release is on Friday."))
        print(await assistant.ask("When is the release?"))


with tempfile.TemporaryDirectory() as directory:
    uvactor.run(main(Path(directory)))
