"""One connection to NATS: nats-py's client, adapted to fail fast at first and reconnect indefinitely later.

This is the only module that uses private members of nats-py, which is pinned to one minor release for them:

    _process_msg, _sid       synchronous dispatch of messages, in the order read
    _process_err             a broker error must not close the client permanently
    _transport               synchronous batched writes, and abort
    _setup_server_pool       percent-encoded credentials in URLs
    _pending_data_size       closing without a write to a dead socket
"""

import asyncio
import logging
import re
from collections.abc import Callable, Coroutine, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, Final
from urllib.parse import unquote

from nats.aio.client import Client, ErrorCallback
from nats.aio.subscription import Subscription
from nats.errors import Error
from nats.protocol.command import pub_cmd, sub_cmd

logger: Final = logging.getLogger("uvactor.remote")

type Publication = tuple[str, bytes, str]  # subject, payload, reply subject
type MessageCallback = Callable[[str, bytes, str], None]
type RefusalCallback = Callable[[Refusal], None]

# What nats-py raises without a connection. uvloop raises RuntimeError for a closed transport.
CONNECTION_ERRORS: Final = (Error, OSError, RuntimeError)
RECONNECT_DELAY: Final = 0.2
_CLOSE_TIMEOUT: Final = 1.0
_MAX_LOGGED_REFUSALS: Final = 1000
# nats-py converts error text to lower case. The broker quotes the subject as a Go string.
_PERMISSION_ERROR_PATTERN: Final = re.compile(
    r'permissions violation for (publish|subscription) [a-z ]+ "((?:[^"\\]|\\.)*)"'
)


@dataclass(frozen=True, slots=True)
class Refusal:
    """A publication or subscription that the broker's permissions deny."""

    is_publication: bool
    subject: str  # in lower case
    text: str


@dataclass(slots=True, eq=False)
class Listener:
    """A subscription whose callback runs synchronously."""

    sid: int
    subject: str
    queue_group: str
    callback: MessageCallback
    subscription: Subscription | None = None
    refusal: str | None = None  # the broker's error text, if it has refused the subscription


def parse_server_urls(servers: str | Sequence[str]) -> list[str]:
    """Return the URLs in `servers`, splitting at every comma that is not part of a password."""
    urls = []
    for text in [servers] if isinstance(servers, str) else servers:
        for part in re.split(r",\s*(?=[a-z]+://)", text):
            credentials, separator, hosts = part.strip().rpartition("@")
            urls += [credentials + separator + host.strip() for host in hosts.split(",") if host.strip()]
    if not urls:
        raise ValueError(f"servers must contain at least one URL, not {servers!r}")
    return urls


class NatsClient(Client):
    """A NATS connection. `on_refusal` is called when the broker denies a publication or subscription."""

    def __init__(self, on_refusal: RefusalCallback) -> None:
        super().__init__()
        self.received_count = 0
        self.last_reported_error: Exception | None = None
        self._on_refusal = on_refusal
        self._user_error_callback: ErrorCallback | None = None
        self._listeners: dict[int, Listener] = {}
        self._unverified_listeners: set[Listener] = set()
        self._refused_listeners: set[Listener] = set()
        self._logged_refusals: set[str] = set()
        self._next_sync_task: asyncio.Task[Exception | None] | None = None
        self._background_tasks: set[asyncio.Task[object]] = set()

    @property
    def is_clustered(self) -> bool:
        return len(self.servers) > 1

    async def open(self, urls: list[str], options: Mapping[str, Any]) -> None:
        """Connect, or raise `ConnectionError` with the cause after two attempts on each server."""
        self._user_error_callback = options.get("error_cb")
        overrides: dict[str, Any] = {"error_cb": self._report_error, "max_reconnect_attempts": 1}
        try:
            await self.connect(urls, **{"reconnect_time_wait": RECONNECT_DELAY, **options, **overrides})
        except BaseException as error:
            await self.force_close()
            if not isinstance(error, Error | OSError):
                raise
            hosts = ", ".join(url.rpartition("@")[2] for url in urls)  # omits passwords
            cause = self.last_reported_error or error
            reason = str(cause) or repr(cause)
            if isinstance(cause, ConnectionResetError):  # the reset can arrive before the server's error text
                reason += "; the server may have refused the credentials"
            raise ConnectionError(f"cannot connect to NATS at {hosts}: {reason}") from cause
        self.options["max_reconnect_attempts"] = options.get("max_reconnect_attempts", -1)

    async def force_close(self) -> None:
        """Close in any state, discarding buffered output."""
        # With pending data, `close` writes to a socket that may be dead and fails before it stops its tasks.
        self._pending_data_size = 0
        for task in self._background_tasks:
            task.cancel()
        try:
            with suppress(*CONNECTION_ERRORS):
                async with asyncio.timeout(_CLOSE_TIMEOUT):
                    await self.close()
        finally:
            self.abort_socket()

    def abort_socket(self) -> None:
        """Abort the socket. nats-py only closes it, which waits for an unresponsive broker to read."""
        if writer := self._get_stream_writer():
            writer.transport.abort()

    async def wait_for_broker(self) -> None:
        """Wait until the broker has processed all earlier output, and its responses have been dispatched.

        The callers of one event loop iteration share the round trip. Raises `ConnectionError`.
        """
        task = self._next_sync_task
        if task is None:
            task = self._next_sync_task = self._start_task(self._ping_broker())
        await asyncio.wait([task])
        if task.cancelled():
            raise ConnectionError("the NATS connection is closed")
        if error := task.result():
            raise ConnectionError(f"the NATS server did not respond: {error}") from error

    async def try_wait_for_broker(self, timeout: float) -> None:
        """Like `wait_for_broker`, but return without an error if disconnected or after `timeout` seconds."""
        if self.is_connected and timeout > 0:
            with suppress(ConnectionError, TimeoutError):
                async with asyncio.timeout(timeout):
                    await self.wait_for_broker()

    async def add_listener(self, subject: str, callback: MessageCallback, queue_group: str = "") -> Listener:
        """Subscribe to `subject`, and call `callback` for each message as it is parsed.

        nats-py's own callbacks go through a queue and a task per subscription. That costs an event loop
        iteration, drops messages when the queue is full, and reorders messages across subscriptions.
        """
        # Registered first, because a message can arrive before `subscribe` returns.
        listener = Listener(self._sid + 1, subject, queue_group, callback)
        self._listeners[listener.sid] = listener
        self._unverified_listeners.add(listener)
        listener.subscription = await self.subscribe(subject, queue_group)
        return listener

    async def verify_listeners(self, *listeners: Listener) -> None:
        """Wait until the broker has accepted `listeners`. Raise `ConnectionError` if it refuses one."""
        await self.wait_for_broker()
        self._unverified_listeners.difference_update(listeners)
        for listener in listeners:
            if listener.refusal is not None:
                raise ConnectionError(
                    f"NATS refused a subscription to {listener.subject!r}: {listener.refusal}"
                )

    async def remove_listeners(self, listeners: Sequence[Listener], timeout: float) -> None:
        """Unsubscribe, but dispatch for up to `timeout` seconds the messages that are already in transit."""
        try:
            for listener in listeners:
                self._refused_listeners.discard(listener)
                if listener.subscription is not None:
                    with suppress(*CONNECTION_ERRORS):
                        await listener.subscription.unsubscribe()
            await self.try_wait_for_broker(timeout)
        finally:
            for listener in listeners:
                self._listeners.pop(listener.sid, None)
                self._unverified_listeners.discard(listener)
                self._refused_listeners.discard(listener)

    def retry_refused_listeners(self) -> None:
        """Repeat the subscriptions that the broker has refused or revoked, in case they are now permitted."""
        listeners, self._refused_listeners = self._refused_listeners, set()
        if listeners:
            self._write_commands([sub_cmd(one.subject, one.queue_group, one.sid) for one in listeners])

    def write_publications(self, publications: Iterable[Publication]) -> None:
        """Publish synchronously, unlike `publish`. The subjects must be valid. Disconnected, do nothing."""
        max_size = self.max_payload  # the broker disconnects a client that exceeds it
        self._write_commands(
            [pub_cmd(subject, reply, data) for subject, data, reply in publications if len(data) <= max_size]
        )

    def can_write_immediately(self) -> bool:
        """Return whether a write reaches the socket: no output is buffered, and it is not a WebSocket."""
        writer = self._get_stream_writer()
        return writer is not None and not writer.is_closing() and not writer.transport.get_write_buffer_size()

    async def drain_output(self) -> None:
        """Wait until the socket accepts more output. A WebSocket sends nothing until this is called."""
        if self.is_connected and self._transport:
            with suppress(*CONNECTION_ERRORS):
                await self._transport.drain()  # type: ignore[no-untyped-call]

    def schedule_drain(self) -> None:
        """Run `drain_output` in a task if the connection is a WebSocket."""
        if self._get_stream_writer() is None:
            self._start_task(self.drain_output())

    def _start_task[T](self, coroutine: Coroutine[object, None, T]) -> asyncio.Task[T]:
        task = asyncio.Task(coroutine)  # never eager, whatever the loop's task factory
        self._background_tasks.add(task)
        task.add_done_callback(self._background_tasks.discard)
        return task

    async def _report_error(self, error: Exception) -> None:
        self.last_reported_error = error
        # An outage causes an error per reconnect attempt. The transport logs the outage once.
        logger.log(logging.WARNING if self.is_connected else logging.DEBUG, "NATS error: %s", error)
        if self._user_error_callback is not None:
            try:
                await self._user_error_callback(error)
            except Exception:  # it would otherwise terminate nats-py's read or reconnect task
                logger.exception("error_cb raised an exception")

    def _get_stream_writer(self) -> asyncio.StreamWriter | None:
        return getattr(self._transport, "_io_writer", None)

    def _write_commands(self, commands: list[bytes]) -> None:
        if self.is_connected and self._transport is not None:
            try:
                self._transport.write(b"".join(commands))
            except CONNECTION_ERRORS:
                pass  # the read task detects a lost connection

    async def _ping_broker(self) -> Exception | None:
        self._next_sync_task = None
        try:
            # nats-py writes a PING ahead of its buffered output, so only a second PING follows that output.
            await self.flush()
            await self.flush()
        except CONNECTION_ERRORS as error:
            return error
        return None

    def _setup_server_pool(self, connect_url: list[str]) -> None:
        super()._setup_server_pool(connect_url)
        for server in self._server_pool:
            if server.url_credentials is not None:
                user, password = server.url_credentials
                server.url_credentials = (unquote(user), password and unquote(password))

    async def _process_msg(self, sid: int, subject: bytes, reply: bytes, data: bytes, headers: bytes) -> None:
        self.received_count += 1
        listener = self._listeners.get(sid)
        if listener is not None:
            try:
                listener.callback(subject.decode(), data, reply.decode())
            except Exception as error:  # any client of the broker can publish any bytes
                await self._report_error(error)

    async def _process_err(self, err_msg: str) -> None:
        text = err_msg.strip("'")
        if match := _PERMISSION_ERROR_PATTERN.match(text):
            subject = re.sub(r"\\(.)", r"\1", match[2])
            if match[1] == "subscription":
                self._mark_refused(
                    [one for one in self._listeners.values() if one.subject.lower() == subject], text
                )
            self._on_refusal(Refusal(match[1] == "publish", subject, text))
        elif "maximum subscriptions" in text and self._unverified_listeners:
            self._mark_refused(self._unverified_listeners, text)  # the error does not name the subject
        elif self.options["allow_reconnect"]:
            # nats-py would close permanently, though the cause, such as a configuration error, may be temporary.
            await self._report_error(Error(f"nats: {text}"))
            await self.force_reconnect()
            return
        else:
            await super()._process_err(err_msg)
            return
        # A refusal recurs with every heartbeat, so each is reported once.
        if text not in self._logged_refusals:
            if len(self._logged_refusals) >= _MAX_LOGGED_REFUSALS:
                self._logged_refusals.clear()
            self._logged_refusals.add(text)
            await self._report_error(Error(f"nats: {text}"))

    def _mark_refused(self, listeners: Iterable[Listener], text: str) -> None:
        for listener in listeners:
            listener.refusal = text
            self._refused_listeners.add(listener)
