"""The `web_search` tool, which queries a SearXNG instance. The model reads the tools' docstrings."""

import os

import aiohttp
import msgspec

from uvactor.agents._errors import ToolError
from uvactor.agents._http_client import build_endpoint_url, get_proxy_url, get_shared_session, read_body

SEARCH_VARIABLE = "SEARXNG_URL"

_MAX_RESULTS = 10
_TIMEOUT = aiohttp.ClientTimeout(total=30)
_STATUS_HINTS = {
    302: "; redirects are not followed, so remove any !! prefix from the query",
    403: "; check that search.formats includes json",
}


class _Entry(msgspec.Struct):
    """A result, a direct answer or an infobox."""

    answer: str | None = None
    infobox: str | None = None
    title: str | None = None
    url: str | None = None
    content: str | None = None

    def format_text(self) -> str:
        return "\n".join(filter(None, [self.answer, self.infobox or self.title, self.url, self.content]))


class _SearchResponse(msgspec.Struct):
    results: list[_Entry]
    answers: list[_Entry | str] = []
    infoboxes: list[_Entry] = []
    unresponsive_engines: list[list[object]] = []


class SearchEngine:
    """A SearXNG instance that has the JSON format enabled. Its `web_search` method is a tool."""

    def __init__(self, url: str) -> None:
        self._url = build_endpoint_url(url, "/search")
        self._proxy_url = get_proxy_url(self._url)

    async def web_search(self, query: str) -> str:
        """Search the web. Returns the title, the URL and an excerpt of each top result."""
        page = await self._fetch_results(query)
        entries = [*page.answers, *page.infoboxes, *page.results[:_MAX_RESULTS]]
        texts = [text for each in entries if (text := each if isinstance(each, str) else each.format_text())]
        if failures := "; ".join(": ".join(map(str, each)) for each in page.unresponsive_engines):
            if not texts:
                raise ToolError(f"the search returned no results, and these engines failed: {failures}")
            texts.append(f"[The results may be incomplete. These engines failed: {failures}]")
        return "\n\n".join(texts) or "no results"

    async def _fetch_results(self, query: str) -> _SearchResponse:
        url = self._url.update_query(q=query, format="json")
        session = await get_shared_session()
        try:
            # SearXNG redirects a query that starts with `!!` to another site, which must not receive it.
            async with session.get(
                url, proxy=self._proxy_url, timeout=_TIMEOUT, allow_redirects=False
            ) as response:
                if (status := response.status) != 200:
                    raise ToolError(
                        f"the search server returned HTTP {status}{_STATUS_HINTS.get(status, '')}"
                    )
                return msgspec.json.decode(await read_body(response), type=_SearchResponse)
        except (aiohttp.ClientError, TimeoutError) as error:
            raise ToolError(f"the search request failed: {str(error) or 'timeout'}") from None
        except msgspec.DecodeError as error:
            raise ToolError(f"the search server's response is not SearXNG JSON: {error}") from None


async def web_search(query: str) -> str:
    """Search the web. Returns the title, the URL and an excerpt of each top result."""
    if not (url := os.environ.get(SEARCH_VARIABLE)):
        raise ToolError(f"no search server is configured: {SEARCH_VARIABLE} is not set")
    return await SearchEngine(url).web_search(query)
