"""The `openai` client of the peers, configured as its documentation advises for high concurrency."""

import httpx2
from openai import AsyncOpenAI, DefaultAioHttpClient

from uvactor_bench.reference.agents import harness


def create_openai_client(url: str) -> AsyncOpenAI:
    limits = httpx2.Limits(max_connections=10_000, max_keepalive_connections=10_000)
    transport = DefaultAioHttpClient(limits=limits)
    # With the default of 5 s to connect, a busy loop would time out and repeat its requests.
    return AsyncOpenAI(
        base_url=url, api_key=harness.API_KEY, http_client=transport, timeout=600, max_retries=0
    )
