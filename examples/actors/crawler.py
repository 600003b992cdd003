"""Crawl an in-memory site with a pool of three fetchers that restart when they crash."""

import asyncio
from dataclasses import dataclass

import uvactor
from uvactor import Actor, ActorSystem, Envelope, Ref, Restart

SITE = {
    "/": ["/docs", "/blog", "/flaky", "/about"],
    "/docs": ["/", "/docs/api"],
    "/docs/api": [],
    "/blog": ["/about"],
    "/flaky": ["/hidden"],
    "/about": [],
    "/hidden": [],
}
urls_that_fail_once = {"/flaky"}


async def fetch_links(url: str) -> list[str]:
    await asyncio.sleep(0.01)
    if url in urls_that_fail_once:
        urls_that_fail_once.remove(url)
        raise ConnectionResetError(url)
    return SITE[url]


@dataclass
class Fetch:
    url: str


class Fetcher(Actor[Fetch, None]):
    def __init__(self, frontier: Ref[list[str], None]) -> None:
        self.frontier = frontier

    async def receive(self, job: Fetch) -> None:
        await self.frontier.send(await fetch_links(job.url))


class Frontier(Actor[list[str], None]):
    def __init__(self, visited_urls: set[str]) -> None:
        self.visited_urls = visited_urls
        self.fetchers = self.context.pool(
            Fetcher, self.context.ref, size=3, name="fetchers", on_failure=Restart(backoff=0.01)
        )

    def receive(self, urls: list[str]) -> None:
        for url in set(urls) - self.visited_urls:
            self.visited_urls.add(url)
            self.fetchers.tell(Fetch(url))


async def main() -> None:
    def retry_fetch(envelope: Envelope) -> None:
        # The message that crashed a fetcher is a dead letter. The restart limit bounds the retries.
        if isinstance(envelope.message, Fetch):
            print("retrying", envelope.message.url)
            system.lookup("fetchers").tell(envelope.message)

    visited_urls: set[str] = set()
    async with ActorSystem(on_dead_letter=retry_fetch) as system:
        system.spawn(Frontier, visited_urls).tell(["/"])
    # Exiting the block waited until every actor was idle, so the crawl is complete.
    print(sorted(visited_urls))


if __name__ == "__main__":
    uvactor.run(main())
