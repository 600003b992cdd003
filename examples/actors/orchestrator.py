"""A function actor sends strings to a child actor, which reverses them and tells the sender."""

import asyncio
import logging
import sys

import uvactor
from uvactor import Actor, ActorSystem, Context


class Reverser(Actor[str, None]):
    async def receive(self, text: str) -> None:
        self.context.log.info("reversing %s", text)
        await asyncio.sleep(0.01)
        assert self.context.sender is not None
        self.context.sender.tell(text[::-1])


async def reverse_words(ctx: Context[str], words: list[str]) -> list[str]:
    worker = ctx.spawn(Reverser, name="worker")
    reversed_words = []
    for word in words:
        ctx.log.info("sending %s", word)
        worker.tell(word)
        reversed_words.append(await ctx.receive(timeout=5))
        ctx.log.info("received %s", reversed_words[-1])
    return reversed_words


async def main() -> None:
    async with ActorSystem() as system:
        orchestrator = system.spawn(reverse_words, ["stressed", "drawer"], name="orchestrator")
        print(await orchestrator.result())


if __name__ == "__main__":
    logging.basicConfig(level=logging.INFO, format="%(message)s", stream=sys.stdout)
    uvactor.run(main())
