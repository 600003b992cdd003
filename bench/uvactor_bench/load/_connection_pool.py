"""The connections of one generator process, and the raw counters of a measurement interval."""

import gc
import resource
import socket
import time
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Self

from uvactor.extras import MissingExtra, require

from .._errors import BenchError
from ._client import Client, ClientGroup
from ._drivers import Broadcast, ClosedLoop, ConnectionCheck, Driver, FixedRate, Streaming
from ._echo_client import EchoClient, Payloads
from ._http1_client import Http1Client
from ._traffic import Echo, Endpoint, Http, Traffic, WebSocketEcho
lazy from ._http2_client import Http2Client
lazy from ._websocket_client import FrameCache, WebSocketClient

_RESERVED_DESCRIPTORS = 128

#: Counts by value, the exact sum and the exact maximum, in nanoseconds.
type HistogramCounts = tuple[dict[int, int], int, int]


@dataclass(frozen=True)
class IntervalSample:
    """The counters of one generator process for one measurement interval."""

    window_reply_count: int
    drain_reply_count: int
    latency: HistogramCounts
    send_lag: HistogramCounts
    idle_seconds: float
    cpu_seconds: float
    unsent_count: int
    starved_count: int
    reconnect_count: int
    status_counts: dict[int, int]
    error_counts: dict[str, int]
    first_invalid_reply: str


class ConnectionPool:
    """Entering the context opens the connections and completes one exchange on each."""

    def __init__(self, endpoint: Endpoint, traffic: Traffic, connection_count: int, timeout: float) -> None:
        self._endpoint = endpoint
        self._traffic = traffic
        self._connection_count = connection_count
        self._timeout = _to_nanoseconds(timeout)

    def __enter__(self) -> Self:
        endpoint = self._endpoint
        is_http2 = isinstance(self._traffic, Http) and self._traffic.http2
        try:
            if is_http2:
                require("http2", "ngh2")
            elif isinstance(self._traffic, WebSocketEcho):
                require("websockets", "websockets")
            addresses = socket.getaddrinfo(endpoint.host, endpoint.port, type=socket.SOCK_STREAM)
        except MissingExtra as error:
            raise BenchError(str(error)) from None
        except (OSError, UnicodeError) as error:
            raise BenchError(f"can't resolve {endpoint.host}: {error}") from None
        tls_context = endpoint.create_tls_context("h2" if is_http2 else "http/1.1")
        for attempt, (family, _, _, _, address) in enumerate(addresses, 1):
            self._group = ClientGroup(family, address, endpoint.host, tls_context)
            self._clients = self._create_clients()
            check = ConnectionCheck(self._group, self._clients, self._timeout)
            check.run_interval(0, 0, lambda: None)
            # A name such as localhost has several addresses, and the server may listen on only one.
            is_unreachable = not check.drain_reply_count and any(
                cause.startswith(("connection refused", "connection failed"))
                for cause in self._group.error_counts
            )
            if not is_unreachable or attempt == len(addresses):
                break
            self.__exit__()
        return self

    def __exit__(self, *exc_info: object) -> None:
        for client in self._clients:
            client.close()
        self._group.poller.close()

    def run_interval(
        self, duration: float, warmup: float, rate: float | None, on_window_start: Callable[[], None]
    ) -> IntervalSample:
        """Run one measurement interval. After any earlier error, send nothing."""
        group, driver = self._group, self._create_driver(rate)
        cpu_start = time.process_time()

        def start_window() -> None:
            nonlocal cpu_start
            cpu_start = time.process_time()
            if not group.error_counts:
                group.status_counts = [0] * len(group.status_counts)
            on_window_start()

        if not group.error_counts:
            gc.disable()  # a collection would be measured as server latency
            try:
                driver.run_interval(_to_nanoseconds(warmup), _to_nanoseconds(duration), start_window)
            finally:
                gc.enable()
        return IntervalSample(
            window_reply_count=driver.window_reply_count,
            drain_reply_count=driver.drain_reply_count,
            latency=driver.latency.export_counts(),
            send_lag=driver.send_lag.export_counts(),
            idle_seconds=driver.idle_time / 1e9,
            cpu_seconds=time.process_time() - cpu_start,
            unsent_count=driver.unsent_count,
            starved_count=driver.starved_count,
            reconnect_count=group.reconnect_count,
            status_counts={status: count for status, count in enumerate(group.status_counts) if count},
            error_counts=dict(group.error_counts),
            first_invalid_reply=group.first_invalid_reply,
        )

    def _create_clients(self) -> list[Client]:
        endpoint, traffic, group = self._endpoint, self._traffic, self._group
        indexes = range(self._connection_count)
        if isinstance(traffic, Echo):
            payloads = Payloads(traffic.size)
            return [EchoClient(group, payloads, index) for index in indexes]
        if isinstance(traffic, WebSocketEcho):
            frames = FrameCache(traffic.size)
            return [WebSocketClient(group, endpoint, traffic, frames, index) for index in indexes]
        if traffic.http2:
            encode_request = traffic.create_http2_encoder(endpoint)
            return [Http2Client(group, traffic, encode_request) for _ in indexes]
        encode_batch = traffic.create_http1_encoder(endpoint.authority)
        clients: list[Client] = [Http1Client(group, traffic, encode_batch) for _ in indexes]
        if traffic.probe_count:
            for client in clients:
                client.records_latency = False
            probe = replace(traffic, reconnect=True)
            encode_probe = probe.create_http1_encoder(endpoint.authority)
            clients += [Http1Client(group, probe, encode_probe) for _ in range(traffic.probe_count)]
        return clients

    def _create_driver(self, rate: float | None) -> Driver:
        arguments = self._group, self._clients, self._timeout
        match self._traffic:
            case Echo(stream_seconds=lifetime) if lifetime:
                return Streaming(*arguments, _to_nanoseconds(lifetime))
            case WebSocketEcho(broadcast=True):
                return Broadcast(*arguments)
        return ClosedLoop(*arguments) if rate is None else FixedRate(*arguments, float(rate))


def raise_descriptor_limit(connection_count: int) -> None:
    """Raise the soft limit on open files to fit `connection_count`. New child processes inherit it."""
    required = connection_count + _RESERVED_DESCRIPTORS
    soft_limit, hard_limit = resource.getrlimit(resource.RLIMIT_NOFILE)
    if soft_limit == resource.RLIM_INFINITY or soft_limit >= required:
        return
    try:
        resource.setrlimit(resource.RLIMIT_NOFILE, (required, hard_limit))
    except ValueError, OSError:
        raise BenchError(
            f"{connection_count:,} connections need {required:,} file descriptors, which exceeds the hard "
            "limit; raise `ulimit -Hn`"
        ) from None


def _to_nanoseconds(seconds: float) -> int:
    return round(seconds * 1e9)
