"""Converts the counters that the runtime and the servers maintain into metric families, at each scrape."""

import asyncio
import re
import sys
import threading
from collections.abc import Iterator

from prometheus_client import Metric, registry
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily

from uvactor import ActorSystem
from uvactor.inspection import get_open_systems
lazy from uvactor.durable.admin import get_statistics

from .._server import Server
from ._histogram import create_histogram
from ._loop_lag import LoopLagMonitor

# Actor names can come from users' data, so the number of values of the `kind` label is bounded.
_MAX_KINDS = 50
_OTHER_KIND = "other"
_KIND_PATTERN = re.compile(r"[A-Za-z_][A-Za-z_0-9]{0,63}")
_LOOP_TIMEOUT = 10.0


class Collector(registry.Collector):
    """A prometheus_client collector for `system` and `servers`, to register with your own registry.

    Create it on the system's event loop. It can then be scraped from that thread or from any other.
    """

    def __init__(self, system: ActorSystem, *servers: Server) -> None:
        self._system = system
        self._servers = servers
        self._loop = asyncio.get_running_loop()
        self._thread = threading.current_thread()
        self._kinds = {_OTHER_KIND}
        self._lag_monitor = LoopLagMonitor()

    def collect(self) -> list[Metric]:
        """Return the current values. This takes a snapshot, whose cost grows with the number of actors."""
        if threading.current_thread() is self._thread:
            return [
                *self._collect_server_metrics(),
                *self._collect_actor_metrics(),
                *_collect_entity_metrics(),
                self._lag_monitor.create_family(),
            ]

        async def collect_on_loop() -> list[Metric]:
            return self.collect()

        return asyncio.run_coroutine_threadsafe(collect_on_loop(), self._loop).result(_LOOP_TIMEOUT)

    def _get_systems(self) -> list[ActorSystem]:
        return [self._system]

    def _collect_server_metrics(self) -> Iterator[Metric]:
        open_connections = GaugeMetricFamily(
            "uvactor_connections_open", "Open connections.", labels=["server"]
        )
        connections = CounterMetricFamily("uvactor_connections", "Accepted connections.", labels=["server"])
        requests = CounterMetricFamily(
            "uvactor_http_requests", "HTTP responses, by status class.", labels=["server", "status"]
        )
        for server in self._servers:
            open_connections.add_metric([server.url], server.open_connections)
            connections.add_metric([server.url], server.total_connections)
            for status_class, count in server.requests.items():
                requests.add_metric([server.url, status_class], count)
        yield from (open_connections, connections, requests)

    def _collect_actor_metrics(self) -> Iterator[Metric]:
        snapshots = [system.snapshot() for system in self._get_systems()]
        depths_by_kind: dict[str, list[int]] = {kind: [] for kind in self._kinds}
        for snapshot in snapshots:
            for actor in snapshot:
                depths_by_kind.setdefault(self._assign_kind(actor.name), []).append(actor.queued)
        for name, description, aggregate in (
            ("uvactor_actors", "Running actors.", len),
            ("uvactor_mailbox_messages", "Messages queued in all mailboxes.", sum),
            ("uvactor_mailbox_depth_max", "Messages queued in the deepest mailbox.", _get_max_depth),
        ):
            family = GaugeMetricFamily(name, description, labels=["kind"])
            for kind, depths in sorted(depths_by_kind.items()):
                family.add_metric([kind], aggregate(depths))
            yield family
        restart_count = sum(snapshot.restarts for snapshot in snapshots)
        dead_letter_count = sum(snapshot.dead_letters for snapshot in snapshots)
        yield CounterMetricFamily("uvactor_restarts", "Actor restarts.", restart_count)
        yield CounterMetricFamily(
            "uvactor_dead_letters", "Messages that were never handled.", dead_letter_count
        )

    def _assign_kind(self, actor_name: str) -> str:
        """Return the `kind` label of an actor, which is the first word of its name: `room` for `room-lobby`."""
        match = _KIND_PATTERN.match(actor_name)
        kind = match[0].rstrip("_0123456789") if match else ""
        if kind and len(self._kinds) < _MAX_KINDS:
            self._kinds.add(kind)
        return kind if kind in self._kinds else _OTHER_KIND


class ApplicationCollector(Collector):
    """The command's collector, which also covers the systems that the application's lifespan has opened."""

    def __init__(self, system: ActorSystem, *servers: Server) -> None:
        super().__init__(system, *servers)
        # A system that a request opens later is excluded: the counters would decrease when it closes.
        self._startup_systems = get_open_systems()

    def _get_systems(self) -> list[ActorSystem]:
        return [system for system in get_open_systems() if system in self._startup_systems]


def _collect_entity_metrics() -> Iterator[Metric]:
    """Yield the totals over all entity stores of this process, if it uses entities."""
    if "uvactor.durable" not in sys.modules:
        return
    statistics = get_statistics()
    yield GaugeMetricFamily("uvactor_entities_active", "Entities in memory.", statistics.active_count)
    yield CounterMetricFamily("uvactor_entity_calls", "Calls handled by entities.", statistics.call_count)
    yield create_histogram(
        "uvactor_entity_commit_duration_seconds",
        "Duration of a group commit.",
        statistics.COMMIT_SECONDS_BOUNDS,
        statistics.commit_seconds_histogram,
        statistics.commit_seconds,
    )
    yield create_histogram(
        "uvactor_entity_commit_batch_size",
        "Writes in a group commit.",
        statistics.BATCH_SIZE_BOUNDS,
        statistics.batch_size_histogram,
        statistics.committed_write_count,
    )


def _get_max_depth(depths: list[int]) -> int:
    return max(depths, default=0)
