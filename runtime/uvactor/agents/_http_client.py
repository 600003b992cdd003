"""The HTTP session that all agents on an event loop share, and size-limited reading of responses."""

import asyncio
import urllib.request
from collections.abc import AsyncGenerator

import aiohttp
from yarl import URL

MAX_RESPONSE_SIZE = 64 * 2**20

_LOOPBACK_HOSTS = ("localhost", "127.0.0.1", "::1")


class ResponseTooLarge(aiohttp.ClientError):
    """A response body exceeded `MAX_RESPONSE_SIZE` bytes."""


type _SessionOwner = AsyncGenerator[aiohttp.ClientSession]
_sessions: dict[asyncio.AbstractEventLoop, tuple[aiohttp.ClientSession, _SessionOwner]] = {}


async def get_shared_session() -> aiohttp.ClientSession:
    """Return the running loop's session, which is closed when the loop shuts down."""
    loop = asyncio.get_running_loop()
    if loop not in _sessions:
        owner = _open_session(loop)
        _sessions[loop] = await anext(owner), owner
    return _sessions[loop][0]


async def _open_session(loop: asyncio.AbstractEventLoop) -> _SessionOwner:
    """Yield a session, and close it when `asyncio.run` finalises the loop's async generators.

    That finalisation is the only shutdown hook that asyncio offers a library.
    """
    # The number of agents bounds the connections. aiohttp's default limit would queue all but 100 requests.
    connector = aiohttp.TCPConnector(limit=0)
    try:
        async with aiohttp.ClientSession(connector=connector, cookie_jar=aiohttp.DummyCookieJar()) as session:
            yield session
    finally:
        del _sessions[loop]


def parse_server_url(text: str) -> URL:
    """Parse an HTTP or HTTPS URL without credentials. Raises ValueError, which never quotes `text`."""
    try:
        url = URL(text.strip())
    except ValueError:
        url = URL()
    if url.scheme not in ("http", "https") or not url.host:
        raise ValueError("the server URL must have the form http://HOST[:PORT][/PATH] or https://...")
    if url.user or url.password:
        raise ValueError("the server URL must not contain a user name or a password")
    return url


def build_endpoint_url(base_url: str, path: str) -> URL:
    """Append `path` to `base_url` unless it already ends with it. The query string is preserved."""
    url = parse_server_url(base_url)
    return url.with_path(url.path.rstrip("/").removesuffix(path) + path, keep_query=True)


def get_proxy_url(url: URL) -> str | None:
    """Return the proxy that the environment configures for `url`, or None.

    Callers cache the result: aiohttp's `trust_env` would repeat the lookup for every request.
    """
    proxy = urllib.request.getproxies().get(url.scheme)
    if not proxy or url.host in _LOOPBACK_HOSTS or urllib.request.proxy_bypass(f"{url.host}:{url.port}"):
        return None
    return proxy if "://" in proxy else f"http://{proxy}"


async def read_chunks(response: aiohttp.ClientResponse) -> AsyncGenerator[bytes]:
    """Yield the chunks of the body as they arrive. Raises `ResponseTooLarge`."""
    size = 0
    while chunk := await response.content.readany():
        size += len(chunk)
        if size > MAX_RESPONSE_SIZE:
            raise ResponseTooLarge(f"the response exceeds the limit of {MAX_RESPONSE_SIZE // 2**20} MiB")
        yield chunk


async def read_body(response: aiohttp.ClientResponse) -> bytes:
    """Return the complete body. Raises `ResponseTooLarge`."""
    return b"".join([chunk async for chunk in read_chunks(response)])
