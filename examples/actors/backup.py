"""Run a job with a timeout, and fall back to a second job if the first times out."""

import asyncio

import uvactor
from uvactor import ActorFailed, ActorSystem, Context


async def fetch_quote(ctx: Context[None], source: str, latency: float) -> str:
    await asyncio.sleep(latency)
    return f"quote from the {source}"


async def main() -> None:
    async with ActorSystem() as system:
        # With on_failure="stop", the timeout fails this actor only, and result() reports it.
        primary_job = system.spawn(fetch_quote, "exchange", 60, timeout=0.1, on_failure="stop")
        try:
            quote = await primary_job.result()
        except ActorFailed:
            print(f"the primary job {primary_job.state.value}")
            quote = await system.spawn(fetch_quote, "cache", 0.01).result()
        print(quote)


if __name__ == "__main__":
    uvactor.run(main())
