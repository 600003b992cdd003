"""Collect individual asks into batches, and make one expensive call per batch."""

import asyncio

import uvactor
from uvactor import Actor, ActorSystem, Timer

BATCH_SIZE = 4
MAX_BATCH_DELAY = 0.05


class Flush:
    """The timer message that processes a partial batch."""


async def compute_lengths(texts: list[str]) -> list[int]:
    print("batch of", len(texts))
    await asyncio.sleep(0.01)
    return [len(text) for text in texts]


class Batcher(Actor[str | Flush]):
    def __init__(self) -> None:
        self.pending_requests: list[tuple[str, asyncio.Future[int]]] = []
        self.flush_timer: Timer | None = None

    async def receive(self, message: str | Flush) -> None:
        if isinstance(message, str):
            # The caller keeps waiting until this future is resolved, but the handler returns now.
            self.pending_requests.append((message, self.context.defer_reply()))
            self.flush_timer = self.flush_timer or self.context.after(MAX_BATCH_DELAY, Flush())
        is_batch_ready = isinstance(message, Flush) or len(self.pending_requests) == BATCH_SIZE
        if self.flush_timer and is_batch_ready:
            self.flush_timer.cancel()
            batch, self.pending_requests, self.flush_timer = self.pending_requests, [], None
            try:
                lengths = await compute_lengths([text for text, _ in batch])
            except Exception as error:
                for _, reply in batch:
                    reply.set_exception(error)
            else:
                for (_, reply), length in zip(batch, lengths, strict=True):
                    reply.set_result(length)


async def main() -> None:
    async with ActorSystem() as system:
        batcher = system.spawn(Batcher)
        print(await system.map(batcher.ask, ["a" * length for length in range(1, 11)]))


if __name__ == "__main__":
    uvactor.run(main())
