"""Three researchers answer one question concurrently, and a synthesizer merges their notes."""

from _demo import open_demo_model

import uvactor
from uvactor.agents import Agent, Profile

NOTES = {
    "cost": "One process needs one machine.",
    "speed": "A message within a process needs no network.",
    "risk": "A crash takes everything down together.",
}


def create_reply(request):
    instructions, prompt = (message["content"] for message in request["messages"])
    for aspect, note in NOTES.items():
        if aspect in instructions:
            return note
    return f"In short: {' '.join(prompt.splitlines())}"


async def main():
    async with uvactor.ActorSystem() as system, open_demo_model(system, create_reply) as model:
        researchers = [
            system.spawn(Agent, Profile(model, f"Answer in one line, thinking only of {aspect}."))
            for aspect in ("cost", "speed", "risk")
        ]
        synthesizer = system.spawn(Agent, Profile(model, "Join these notes into one short paragraph."))

        notes = await uvactor.fan_out(researchers, "Should a small service run as one process?")
        print(await synthesizer.ask("\n".join(notes)))


uvactor.run(main())
