"""Send one query to three shards concurrently, and merge their replies."""

import uvactor
from uvactor import Actor, ActorSystem, fan_out


class Shard(Actor[str, list[str]]):
    def __init__(self, words: list[str]) -> None:
        self.words = words

    def receive(self, prefix: str) -> list[str]:
        return [word for word in self.words if word.startswith(prefix)]


async def main() -> None:
    async with ActorSystem() as system:
        partitions = [["mail", "loop"], ["scope", "mailbox"], ["main", "timer"]]
        shards = [system.spawn(Shard, words) for words in partitions]
        replies = await fan_out(shards, "mai")
        print(sorted(word for reply in replies for word in reply))


if __name__ == "__main__":
    uvactor.run(main())
