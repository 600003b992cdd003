"""The tools of an MCP server, through the official SDK.

The SDK's context managers must be entered and exited in one Task, and they cancel that Task if the transport
fails. Each connection therefore has a Task of its own, and a failure reaches the caller only as a `ToolError`.

A lost connection is replaced by the next call, so a server that keeps crashing restarts at most once per call.
"""

import asyncio
import base64
import importlib
import itertools
import logging
import os
from collections.abc import AsyncIterator, Callable, Iterator, Mapping, Sequence
from contextlib import AsyncExitStack, ExitStack, asynccontextmanager, contextmanager
from contextvars import Context, ContextVar, copy_context
from dataclasses import dataclass
from functools import partial
from typing import TextIO

import pydantic
lazy import httpx2
lazy import mcp
lazy import mcp.types
lazy from mcp.client.streamable_http import streamable_http_client

from uvactor.agents._content import Image
from uvactor.agents._errors import ToolError
from uvactor.agents._http_client import MAX_RESPONSE_SIZE, get_proxy_url, parse_server_url
from uvactor.agents._model.failures import format_excerpt
from uvactor.agents._model.response import MAX_TOOL_NAME_LENGTH, normalize_tool_name
from uvactor.agents._redaction import redact_text
from uvactor.agents._threads import run_in_thread
from uvactor.agents._tools.results import format_result
from uvactor.agents._tools.subprocesses import call_on_exit, read_pipe, supervise_process_group
from uvactor.agents._tools.tool import Tool
from uvactor.extras import require

DEFAULT_TIMEOUT = 120.0

_MAX_TOOL_LIST_PAGES = 1000
_STDERR_TAIL_SIZE = 400
# The SDK does not expose the server's process id, so a shell writes it to standard error before `exec`.
_LAUNCHER = ["-c", 'echo $$ >&2; exec "$@"', "sh"]

_SDK_MODULES = ("mcp.client.client", "mcp.client.stdio", "mcp.client.streamable_http")

_logger = logging.getLogger("uvactor.agents.mcp")
# Set in a connection's Task, and inherited by the SDK's Tasks.
_current_connection: ContextVar[_Connection] = ContextVar("mcp_connection")


@dataclass(frozen=True)
class ServerConfig:
    """The parameters of `open_mcp_tools`, and the server's `name` in messages."""

    name: str
    command: Sequence[str] | None
    url: str | None
    env: Mapping[str, str] | None
    cwd: str | os.PathLike[str] | None
    headers: Mapping[str, str] | None
    timeout: float


class _Connection:
    """One client session, and the process of a stdio server. It starts once `previous` has been closed."""

    def __init__(self, config: ServerConfig, context: Context, previous: _Connection | None = None) -> None:
        self._config = config
        self._client: mcp.Client | None = None
        self._failure = "the connection was closed"
        self._is_server_lost = False
        self._has_timed_out = False
        self._stderr_tail = b""
        self._invalid_output = ""
        self._close_requested = asyncio.Event()
        self._start_deadline: asyncio.Timeout | None = None
        self._tools: list[mcp.types.Tool] = []
        self._connected: asyncio.Future[None] = asyncio.get_running_loop().create_future()
        self._session_task = asyncio.create_task(
            self._run_session(previous), name=f"mcp-{config.name}", context=context
        )

    def is_lost(self) -> bool:
        """Return True if the start-up has failed, or the server has since exited, hung or ended the session."""
        return self._session_task.done() or (self._connected.done() and self._is_server_lost)

    async def probe_after_timeout(self) -> None:
        """If a call to a stdio server has timed out, mark the server as lost unless it still responds."""
        if self._has_timed_out and self._config.url is None and self._client is not None:
            try:
                async with asyncio.timeout(self._config.timeout):
                    await self._client.list_tools(cache_mode="bypass")  # Current servers have no `ping`.
            except TimeoutError, mcp.ConnectionClosedError:
                self._is_server_lost = True
            except Exception as error:
                _logger.debug("%s: the probe failed: %s", self._config.name, self._describe_error(error))
            self._has_timed_out = False

    async def wait_for_tools(self) -> list[mcp.types.Tool]:
        """Return the server's tools once it is connected. Raises `ToolError` if the connection failed."""
        await asyncio.wait([self._connected, self._session_task], return_when=asyncio.FIRST_COMPLETED)
        if not self._connected.done():
            raise self._create_error(f"failed to start: {self._failure}")
        return self._tools

    async def close(self) -> None:
        """End the session, and wait until the server's process group has been killed."""
        self._close_requested.set()
        if self._start_deadline is not None and not self._start_deadline.expired():
            self._start_deadline.reschedule(0)
        await asyncio.wait([self._session_task])

    def record_invalid_output(self, line: str) -> None:
        """Log a line of standard output that is not a JSON-RPC message, and keep it for a timeout's message."""
        self._invalid_output = format_excerpt(redact_text(line))
        _logger.debug("%s: invalid standard output: %r", self._config.name, self._invalid_output)

    async def _run_session(self, previous: _Connection | None) -> None:
        if previous is not None:
            await previous.close()
        if self._close_requested.is_set():
            return
        _current_connection.set(self)
        try:
            async with AsyncExitStack() as stack:
                try:
                    async with asyncio.timeout(self._config.timeout) as self._start_deadline:
                        client = await self._connect_client(stack)
                        self._tools = await _list_all_tools(client)
                finally:
                    self._start_deadline = None
                self._client = client
                self._connected.set_result(None)
                await self._close_requested.wait()
        except Exception as error:
            self._failure = self._describe_error(error)
        finally:
            self._client = None

    async def _connect_client(self, stack: AsyncExitStack) -> mcp.Client:
        config = self._config
        if config.url is not None:
            url = parse_server_url(config.url)
            # The read timeout is disabled: `timeout` applies to each call as a whole.
            timeouts = httpx2.Timeout(config.timeout, read=None)
            proxy = get_proxy_url(url)
            transport = httpx2.AsyncHTTPTransport(proxy=proxy, limits=httpx2.Limits(max_connections=None))
            http_client = httpx2.AsyncClient(headers=config.headers, timeout=timeouts, transport=transport)
            streams = streamable_http_client(
                str(url),
                http_client=await stack.enter_async_context(http_client),
                max_sse_event_size=MAX_RESPONSE_SIZE,
                keep_open_on_network_error=True,
            )
        else:
            assert config.command is not None
            if config.cwd is not None and not os.path.isdir(config.cwd):
                raise NotADirectoryError(f"cwd={os.fspath(config.cwd)!r} is not a directory")
            # The SDK adds only HOME, LOGNAME, PATH, SHELL, TERM and USER to `env`.
            parameters = mcp.StdioServerParameters(
                command="/bin/sh",
                args=[*_LAUNCHER, *map(os.fspath, config.command)],
                env=dict(config.env or {}),
                cwd=None if config.cwd is None else os.fspath(config.cwd),
            )
            streams = mcp.stdio_client(parameters, errlog=stack.enter_context(self._supervise_server()))
        return await stack.enter_async_context(mcp.Client(streams))

    @contextmanager
    def _supervise_server(self) -> Iterator[TextIO]:
        """Yield the server's standard error stream, log what it receives, and finally kill the process group.

        The SDK kills the group only if the server itself does not exit, which would leave its children running.
        """
        has_process_id = False

        def handle_exit() -> None:
            self._is_server_lost = True
            supervision.close()  # A child that holds standard output open would keep pending calls waiting.

        def handle_output(chunk: bytes) -> None:
            nonlocal has_process_id
            if not has_process_id:
                first_line, _, chunk = chunk.partition(b"\n")
                if has_process_id := first_line.isdigit():
                    supervision.enter_context(supervise_process_group(int(first_line)))
                    call_on_exit(int(first_line), handle_exit)
            if chunk:
                self._stderr_tail = (self._stderr_tail + chunk)[-2 * _STDERR_TAIL_SIZE :]
                _logger.debug("%s: %r", self._config.name, redact_text(chunk.decode(errors="replace")))

        read_descriptor, write_descriptor = os.pipe()
        with (
            ExitStack() as supervision,
            open(read_descriptor, "rb"),
            open(write_descriptor, "w") as stderr,
            read_pipe(read_descriptor, handle_output),
        ):
            yield stderr

    async def call_tool(self, name: str, arguments: dict[str, object]) -> str | list[str | Image]:
        """Call the server's tool `name`. Raises `ToolError` for every failure."""
        if self._client is None:
            raise self._create_error(f"is disconnected: {self._failure}")
        try:
            async with asyncio.timeout(self._config.timeout):
                result = await self._client.call_tool(name, arguments)
        except Exception as error:
            self._has_timed_out |= isinstance(error, TimeoutError)
            # Over HTTP, a closed connection affects one request, and the session continues.
            is_stdio_closed = self._config.url is None and isinstance(error, mcp.ConnectionClosedError)
            self._is_server_lost |= is_stdio_closed or isinstance(error, mcp.SessionNotFoundError)
            raise self._create_error(f"failed in tool {name}: {self._describe_error(error)}") from None
        parts = [_convert_block(block) for block in result.content]
        if result.structured_content is not None and not any(isinstance(part, str) for part in parts):
            parts.append(format_result(result.structured_content)[0])
        text = "\n".join(part for part in parts if isinstance(part, str))
        if result.is_error:
            raise ToolError(text or f"tool {name} reported an error without a message")
        return parts if any(isinstance(part, Image) for part in parts) else text

    def _describe_error(self, error: BaseException) -> str:
        while isinstance(error, BaseExceptionGroup):
            error = error.exceptions[0]
        if isinstance(error, TimeoutError):
            # Output without a final newline makes the response that follows it invalid.
            suffix = f" (invalid standard output: {self._invalid_output})" if self._invalid_output else ""
            return f"no response within timeout={self._config.timeout:g} s{suffix}"
        return format_excerpt(f"{type(error).__name__}: {error}")

    def _create_error(self, description: str) -> ToolError:
        # The tail is twice as long as the excerpt, so that a key at the excerpt's start is still recognised.
        stderr = format_excerpt(redact_text(self._stderr_tail.decode(errors="replace"))[-_STDERR_TAIL_SIZE:])
        suffix = f" (standard error: {stderr})" if stderr else ""
        return ToolError(f"MCP server {self._config.name!r} {description}{suffix}")


class _Server:
    """An MCP server for the duration of a block, across any number of connections."""

    def __init__(self, config: ServerConfig) -> None:
        self._config = config
        # A later connection must not inherit the context variables of the call that happens to start it.
        self._context = copy_context()
        self._is_closed = False
        self.connection = _Connection(config, self._context.copy())

    async def call_tool(self, name: str, /, **arguments: object) -> str | list[str | Image]:
        """Call the tool `name`, on a new connection if the last one was lost. No call is sent twice."""
        await self.connection.probe_after_timeout()
        if self._is_closed:
            raise ToolError(
                f"MCP server {self._config.name!r} is closed: the open_mcp_tools block has exited"
            )
        if self.connection.is_lost():
            _logger.warning("the connection to MCP server %r was lost; opening a new one", self._config.name)
            self.connection = _Connection(self._config, self._context.copy(), self.connection)
        connection = self.connection
        await connection.wait_for_tools()
        return await connection.call_tool(name, arguments)

    async def close(self) -> None:
        """Close the connection, and refuse later calls."""
        self._is_closed = True
        await self.connection.close()


def _filter_parse_error(record: logging.LogRecord) -> bool:
    """Suppress the unredacted traceback that the SDK logs for each invalid line from one of our servers."""
    connection, error = _current_connection.get(None), record.exc_info and record.exc_info[1]
    if connection is None or not isinstance(error, pydantic.ValidationError):
        return True
    connection.record_invalid_output(str(error.errors()[0]["input"]))
    return False


def _load_sdk() -> None:
    """Import the SDK and install the log filter. The import is too slow to run on the event loop."""
    for name in _SDK_MODULES:
        importlib.import_module(name)
    logging.getLogger("mcp.client.stdio").addFilter(_filter_parse_error)


async def _list_all_tools(client: mcp.Client) -> list[mcp.types.Tool]:
    if client.server_capabilities.tools is None:
        return []
    tools: list[mcp.types.Tool] = []
    cursor = None
    for _ in range(_MAX_TOOL_LIST_PAGES):
        page = await client.list_tools(cursor=cursor)
        tools += page.tools
        if not (cursor := page.next_cursor):
            return tools
    raise ToolError(f"the tool list exceeds {_MAX_TOOL_LIST_PAGES} pages")


def _convert_block(block: mcp.types.ContentBlock) -> str | Image:
    """Convert a content block to text or an image. Other binary content is described, not included."""
    content = block.resource if isinstance(block, mcp.types.EmbeddedResource) else block
    if isinstance(content, mcp.types.TextContent | mcp.types.TextResourceContents):
        return content.text
    if isinstance(content, mcp.types.ResourceLink):
        return f"[resource {content.name}: {content.uri}]"
    data = content.blob if isinstance(content, mcp.types.BlobResourceContents) else content.data
    try:
        return Image(base64.b64decode(data), content.mime_type or "")
    except ValueError:
        return f"[{content.mime_type or 'binary'} content omitted]"


def reserve_tool_name(candidates: Sequence[str], used_names: set[str]) -> str:
    """Add a valid, unused name to `used_names` and return it: one of `candidates`, or the last with a number."""
    names = [normalize_tool_name(each) for each in candidates]
    numbered = (f"{names[-1][: MAX_TOOL_NAME_LENGTH - 6]}_{number}" for number in itertools.count(2))
    name = next(each for each in itertools.chain(names, numbered) if each not in used_names)
    used_names.add(name)
    return name


@asynccontextmanager
async def connect_server(
    config: ServerConfig, assign_name: Callable[[str], str]
) -> AsyncIterator[list[Tool]]:
    """Connect to a server and yield its tools. `assign_name` maps the server's tool names to valid names."""
    require("mcp", "mcp")
    await run_in_thread(_load_sdk)
    server = _Server(config)
    try:
        yield [
            # The server validates the arguments, and its schema may use a dialect that `jsonschema` rejects.
            Tool._create_unvalidated(
                assign_name(tool.name),
                tool.description or "",
                tool.input_schema,
                partial(server.call_tool, tool.name),
                ask_first=True,
            )
            for tool in await server.connection.wait_for_tools()
        ]
    finally:
        await server.close()


@asynccontextmanager
async def open_mcp_tools(
    command: Sequence[str] | None = None,
    *,
    url: str | None = None,
    env: Mapping[str, str] | None = None,
    cwd: str | os.PathLike[str] | None = None,
    headers: Mapping[str, str] | None = None,
    prefix: str = "",
    timeout: float = DEFAULT_TIMEOUT,
) -> AsyncIterator[list[Tool]]:
    """Connect to an MCP server, and yield its tools for the duration of the block.

    `command` starts a stdio server, in `cwd` and with the variables in `env`. `url` selects a streamable HTTP
    server, which receives `headers`. `prefix` is prepended to each tool's name. `timeout` limits the start-up
    and each call. Raises `ToolError` if the first connection fails. After a stdio server has exited, the next
    call restarts it.
    """
    if (command is None) == (url is None):
        raise ValueError("pass exactly one of command and url")
    if command is not None and (isinstance(command, str) or not command):
        raise TypeError(f"command must be a list of a program and its arguments, not {command!r}")
    if (url is None and headers) or (url is not None and (env or cwd)):
        raise ValueError("env and cwd apply only to command, and headers only to url")
    if not timeout > 0:
        raise ValueError(f"timeout must be greater than 0, not {timeout}")
    name = os.path.basename(command[0]) if command else str(parse_server_url(url or "").origin())
    config = ServerConfig(name, command, url, env, cwd, headers, timeout)
    used_names: set[str] = set()
    async with connect_server(config, lambda each: reserve_tool_name([prefix + each], used_names)) as tools:
        yield tools
