"""Run ten jobs of 0.1 s concurrently on a pool of ten actors."""

import asyncio

import uvactor
from uvactor import Actor, ActorSystem


class Squarer(Actor[int, int]):
    async def receive(self, number: int) -> int:
        await asyncio.sleep(0.1)
        return number * number


async def main() -> None:
    loop = asyncio.get_running_loop()
    async with ActorSystem() as system:
        pool = system.pool(Squarer, size=10)
        start_time = loop.time()
        squares = await system.map(pool.ask, range(10))
        print(f"{squares} in {loop.time() - start_time:.1f} s")


if __name__ == "__main__":
    uvactor.run(main())
