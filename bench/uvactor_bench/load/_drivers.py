"""The generator's event loop, and the policies that decide when each client sends.

A measurement interval has three phases: warm-up, window and drain. Throughput counts the replies that arrive
in the window. Latency covers every request sent in the window, however late its reply. All times are in
nanoseconds.
"""

# Compiled by mypyc.

import ssl
from collections import deque
from collections.abc import Callable
from time import perf_counter_ns
from typing import Final

from ._client import Client, ClientError, ClientGroup
from ._echo_client import EchoClient
from ._histogram import LatencyHistogram
from ._poller import WRITABLE, run_signal_handlers

_MILLISECOND: Final = 1_000_000
_TIMEOUT_CHECK_INTERVAL: Final = 50 * _MILLISECOND
_MAX_CONCURRENT_CONNECTS: Final = 64  # fits the listen backlog of nearly any server
_MAX_WRITES_PER_ITERATION: Final = 16  # small, so that a streaming client's first byte is read promptly
_MAX_UNECHOED_SIZE: Final = 256 * 1024  # a streaming client pauses at this many bytes
_FINISHED: Final = -1
# Compiled code reads a `Final` directly, but looks an imported name up in the module's dict on every call.
_read_clock: Final = perf_counter_ns


class Driver:
    """Runs the clients for one measurement interval. A subclass decides when they send."""

    def __init__(self, group: ClientGroup, clients: list[Client], timeout: int) -> None:
        self.group = group
        self.clients = clients
        self.timeout = timeout
        self.live_count = len(clients)
        self.in_flight_count = 0  # clients that are waiting for a reply
        self.warmup_start = 0
        self.window_start = 0
        self.window_end = 0
        self.latency = LatencyHistogram()
        self.send_lag = LatencyHistogram()
        self.window_reply_count = 0
        self.drain_reply_count = 0
        self.idle_time = 0
        self.unsent_count = 0
        self.starved_count = 0

    def dispatch_requests(self, now: int) -> int:
        """Send the requests that are due. Return the delay until the next one, or `_FINISHED`."""
        raise NotImplementedError

    def on_idle(self, client: Client, now: int) -> None:
        """Handle a client that has received all its replies."""

    def on_read(self, client: Client, reply_count: int, now: int) -> None:
        if reply_count and client.sent_at >= self.window_start and client.records_latency:
            self.latency.record_value(now - client.scheduled_at, reply_count)

    def run_interval(self, warmup: int, duration: int, on_window_start: Callable[[], None]) -> None:
        now = self.warmup_start = _read_clock()
        self.window_start = now + warmup
        self.window_end = self.window_start + duration
        poll = self.group.poller.poll
        is_warming_up = True
        next_timeout_check = now + _TIMEOUT_CHECK_INTERVAL
        while self.live_count:
            if is_warming_up and now >= self.window_start:
                is_warming_up = False
                on_window_start()
            previous_in_flight_count = self.in_flight_count
            delay = self.dispatch_requests(now)
            if delay == _FINISHED and not self.in_flight_count:
                break
            idle_since = now if self.in_flight_count == previous_in_flight_count else _read_clock()
            ready: list[tuple[int, int]] = poll(0)
            if not ready and delay:
                ready = self._wait_for_events(idle_since, delay if delay > 0 else _TIMEOUT_CHECK_INTERVAL)
            for descriptor, events in ready:
                self._handle_events(self.group.clients_by_descriptor[descriptor], events)
            if now >= next_timeout_check:
                # `now` was read before the poll, so a pause of this process never counts as a timeout.
                self._expire_requests(now)
                run_signal_handlers()
                next_timeout_check = now + _TIMEOUT_CHECK_INTERVAL
            now = _read_clock()

    def send_timed_request(self, client: Client, scheduled_at: int, now: int) -> None:
        client.scheduled_at = scheduled_at
        client.sent_at = now
        self.send_request(client)

    def send_request(self, client: Client) -> None:
        if not client.pending_count:
            self.in_flight_count += 1
        try:
            client.send_request()
        except OSError as error:
            self._fail_client(client, _describe_error(error), True)

    def _wait_for_events(self, idle_since: int, delay: int) -> list[tuple[int, int]]:
        if idle_since < self.window_start:
            delay = min(delay, self.window_start - idle_since)
        # epoll rounds its timeout up to whole milliseconds, so the end of a delay is spent in a busy loop.
        sleep = min(delay, _TIMEOUT_CHECK_INTERVAL) - 3 * _MILLISECOND // 2
        ready: list[tuple[int, int]] = self.group.poller.poll(sleep / 1e9) if sleep > 0 else []
        self.idle_time += max(0, min(_read_clock(), self.window_end) - max(idle_since, self.window_start))
        return ready

    def _handle_events(self, client: Client, events: int) -> None:
        was_in_flight = client.pending_count > 0  # an idle client can receive pings and session tickets
        try:
            if events & WRITABLE:
                client.flush()
            if events == WRITABLE:
                return
            reply_count = client.receive()
        except BlockingIOError:
            return
        except (ClientError, OSError) as error:
            self._fail_client(client, _describe_error(error), was_in_flight)
            return
        now = _read_clock()
        if now >= self.window_end:
            self.drain_reply_count += reply_count
        elif now >= self.window_start:
            self.window_reply_count += reply_count
        self.on_read(client, reply_count, now)
        if was_in_flight and not client.pending_count:
            self.in_flight_count -= 1
            self.on_idle(client, now)

    def _expire_requests(self, now: int) -> None:
        for client in self.clients:
            if client.pending_count and now - client.sent_at > self.timeout:
                self._fail_client(client, f"timeout: no reply within {self.timeout / 1e9:g} s", True)

    def _fail_client(self, client: Client, cause: str, was_in_flight: bool) -> None:
        self.group.record_error(cause)
        client.close()
        client.has_failed = True
        client.pending_count = 0
        self.live_count -= 1
        if was_in_flight:
            self.in_flight_count -= 1


_TLS_ERROR_HINTS: Final = {
    "WRONG_VERSION_NUMBER": "; the server does not use TLS on this port, so check the URL's scheme",
    "TLSV1_ALERT_NO_APPLICATION_PROTOCOL": "; the server rejected the HTTP version, which --http2 selects",
}


def _describe_error(error: Exception) -> str:
    if isinstance(error, ssl.SSLCertVerificationError):
        return f"TLS certificate rejected: {error.verify_message}; --ca-file selects the trusted CAs"
    if isinstance(error, ssl.SSLError):
        return f"TLS error: {error.reason}{_TLS_ERROR_HINTS.get(str(error.reason), '')}"
    if isinstance(error, ConnectionRefusedError):
        return "connection refused"
    if isinstance(error, ConnectionError):
        return f"connection lost: {error.strerror}"
    return f"connection failed: {error.strerror}" if isinstance(error, OSError) else str(error)


class ConnectionCheck(Driver):
    """Connects every client and completes one exchange on it, before any measurement."""

    def __init__(self, group: ClientGroup, clients: list[Client], timeout: int) -> None:
        super().__init__(group, clients, timeout)
        self.started_count = 0

    def dispatch_requests(self, now: int) -> int:
        while self.started_count < len(self.clients) and not self.group.error_counts:
            if self.in_flight_count >= _MAX_CONCURRENT_CONNECTS:
                return _TIMEOUT_CHECK_INTERVAL
            self.send_timed_request(self.clients[self.started_count], now, now)
            self.started_count += 1
        return _FINISHED


class ClosedLoop(Driver):
    """Each client sends its next request as soon as it has the previous reply."""

    def dispatch_requests(self, now: int) -> int:
        if now == self.warmup_start:
            for client in self.clients:
                sent_at = _read_clock()
                self.send_timed_request(client, sent_at, sent_at)
        return self.window_end - now if now < self.window_end else _FINISHED

    def on_idle(self, client: Client, now: int) -> None:
        if now < self.window_end:
            self.send_timed_request(client, now, now)


class Broadcast(Driver):
    """The first client sends a message as soon as every client has received the previous one."""

    def dispatch_requests(self, now: int) -> int:
        if now >= self.window_end or self.group.error_counts:
            return _FINISHED
        if not self.in_flight_count:
            for client in reversed(self.clients):
                self.send_timed_request(client, now, now)
        return self.window_end - now


class FixedRate(Driver):
    """Sends requests on a schedule. Latency runs from the scheduled time, even if no client was free."""

    def __init__(self, group: ClientGroup, clients: list[Client], timeout: int, rate: float) -> None:
        super().__init__(group, clients, timeout)
        self.request_interval = 1e9 / rate
        self.sent_count = 0
        self.idle_clients: deque[Client] = deque(clients)

    def dispatch_requests(self, now: int) -> int:
        # Requests scheduled in the window are still sent after it, so that a stall at its end is measured.
        if now >= self.window_end + min(self.timeout, self.window_end - self.window_start):
            scheduled_count = int((self.window_end - self.warmup_start) / self.request_interval)
            self.unsent_count = max(0, scheduled_count - self.sent_count)
            return _FINISHED
        while True:
            scheduled_at = self.warmup_start + int(self.sent_count * self.request_interval)
            if scheduled_at >= self.window_end:
                return self.window_end - now if now < self.window_end else _FINISHED
            if scheduled_at > now:
                return scheduled_at - now
            if not self.idle_clients:
                return _TIMEOUT_CHECK_INTERVAL
            client = self.idle_clients.popleft()
            if not client.has_failed:
                sent_at = _read_clock()
                if sent_at >= self.window_start:
                    self.send_lag.record_value(sent_at - max(scheduled_at, client.idle_since), 1)
                self.sent_count += 1
                self.send_timed_request(client, scheduled_at, sent_at)

    def on_idle(self, client: Client, now: int) -> None:
        client.idle_since = now
        self.idle_clients.append(client)


class Streaming(Driver):
    """Each client connects, writes for `lifetime` while it reads the echo, and reconnects.

    Latency is the time from connecting to the first byte. A client with no byte at the end of its lifetime is
    counted as starved, and keeps waiting so that its true latency is recorded.
    """

    def __init__(self, group: ClientGroup, clients: list[Client], timeout: int, lifetime: int) -> None:
        super().__init__(group, clients, timeout + lifetime)
        self.lifetime = lifetime
        self.client_index = 0

    def dispatch_requests(self, now: int) -> int:
        if now == self.warmup_start:
            self._stagger_lifetimes(now)
        if now >= self.window_end:
            return _FINISHED
        write_count = 0
        for _ in range(len(self.clients)):
            self.client_index = (self.client_index + 1) % len(self.clients)
            client = self.clients[self.client_index]
            assert isinstance(client, EchoClient)
            if not client.has_failed and self._try_write(client, now):
                write_count += 1
                if write_count == _MAX_WRITES_PER_ITERATION:
                    break
        return 0 if write_count else 2 * _MILLISECOND

    def on_read(self, client: Client, reply_count: int, now: int) -> None:
        assert isinstance(client, EchoClient)
        if not client.has_received_data:
            client.has_received_data = True
            if client.sent_at >= self.window_start:
                self.latency.record_value(now - client.sent_at, 1)
                if now - client.sent_at > self.lifetime:
                    self.starved_count += 1

    def _stagger_lifetimes(self, now: int) -> None:
        """Spread the expiry of the open connections, so that new connections arrive at an even rate."""
        for index, client in enumerate(self.clients, 1):
            assert isinstance(client, EchoClient)
            client.has_received_data = True
            client.sent_at = now - self.lifetime * index // len(self.clients)

    def _try_write(self, client: EchoClient, now: int) -> bool:
        if now - client.sent_at < self.lifetime:
            if client.unsent is not None or client.pending_size >= _MAX_UNECHOED_SIZE:
                return False
            self.send_request(client)
        elif client.pending_count:
            return False
        else:
            client.close(reset=True)
            client.has_received_data = False
            connected_at = _read_clock()
            self.send_timed_request(client, connected_at, connected_at)
        return True
