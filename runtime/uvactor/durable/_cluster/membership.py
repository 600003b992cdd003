"""This node's membership: its view of the nodes, its lease, and the eviction of nodes that have failed."""

import asyncio
import logging
import math
import time
from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import Final

from uvactor import ActorError

from .._lease import Lease
from .._store import membership as operations
from .._store.database import Access, Database, Operation, StoreUnavailable
from .._store.membership import View
from .._store.records import NodeEvicted
from .presence import Presence

logger: Final = logging.getLogger("uvactor.durable")

_LEASE_DURATION: Final = 2.5
_EVICTION_DELAY: Final = 3.0  # longer than the lease, by a margin for clocks that run at different rates
_MIN_REFRESH_INTERVAL: Final = 0.005
_CHANGE_TIMEOUT: Final = 10.0
_STORE_ERRORS: Final = (ActorError, StoreUnavailable, NodeEvicted, OSError)  # TimeoutError is an OSError


class _FailureDetector:
    """Decides from the heartbeats which nodes to suspect or remove."""

    def __init__(self, silence_timeout: float) -> None:
        self._silence_timeout = silence_timeout
        self._observed_at = 0.0
        self._heartbeats: dict[int, tuple[int | None, float]] = {}  # by node id: the value, and since when
        self._suspicions: dict[int, float] = {}  # by suspected_epoch: when this node first saw it

    def record_heartbeats(self, heartbeats: dict[int, int | None], view: View) -> None:
        now = time.monotonic()
        # After a gap in its own observations, such as an outage of the store, silence proves nothing.
        previous = self._heartbeats if now - self._observed_at < self._silence_timeout / 2 else {}
        self._observed_at = now
        self._heartbeats = {
            node_id: previous[node_id]
            if node_id in previous and previous[node_id][0] == value
            else (value, now)
            for node_id, value in heartbeats.items()
        }
        epochs = (node.suspected_epoch for node in view.nodes.values() if node.suspected_epoch is not None)
        self._suspicions = {epoch: self._suspicions.get(epoch, now) for epoch in epochs}

    def find_changes(self, view: View, own_id: int) -> Iterator[Operation[None]]:
        """Yield the membership changes that the observations call for."""
        now = self._observed_at
        for node in view.nodes.values():
            heartbeat, since = self._heartbeats.get(node.node_id, (0, now))
            if node.node_id == own_id:
                continue
            if heartbeat is None:
                yield operations.remove_node(node.node_id)
            elif node.suspected_epoch is None:
                if now - since > self._silence_timeout:
                    yield operations.mark_suspected(own_id, node.node_id)
            elif now - self._suspicions.get(node.suspected_epoch, now) > _EVICTION_DELAY:
                yield operations.remove_node(node.node_id, node.suspected_epoch)


class Membership:
    """Keeps `view` and the lease current."""

    def __init__(
        self,
        database: Database,
        lease: Lease,
        address: str,
        type_names: list[str],
        *,
        is_reachable: Callable[[], bool],
        on_view: Callable[[View], None],
        on_evicted: Callable[[], None],
    ) -> None:
        self.view = View(-1, {}, {})
        self.heartbeat_interval = 0.0
        self._database = database
        self._lease = lease
        self._address = address
        self._type_names = type_names
        self._is_reachable = is_reachable
        self._on_view = on_view
        self._on_evicted = on_evicted
        self._detector = _FailureDetector(math.inf)
        self._is_refresh_requested = asyncio.Event()
        self._is_refreshed = asyncio.Event()
        self._is_failing = False
        self._is_stopped = False

    async def join(self, presence: Presence | None) -> None:
        """Become a member, and remove the nodes whose processes have exited, such as this one's predecessor.

        `presence` is None for a store that no other process can open.
        """
        await self._apply_change(operations.add_node, self._lease.node_id, self._address, self._type_names)
        if presence is None:
            self._lease.expires_at = math.inf
        else:
            self.heartbeat_interval = presence.heartbeat_interval
            self._detector = _FailureDetector(presence.silence_timeout)
            await self._exchange_heartbeats(presence)
            await self._evict_failed_nodes()

    async def try_change[*Args](self, create: Callable[[*Args], Operation[None]], *args: *Args) -> bool:
        """Apply the membership change `create(*args)`. Return False if it is not known to have committed."""
        try:
            async with asyncio.timeout(_CHANGE_TIMEOUT):
                await self._apply_change(create, *args)
        except _STORE_ERRORS as error:
            self._log_failure(error)
            return False
        return True

    def request_refresh(self) -> None:
        """Read the view soon, and not only at the next heartbeat."""
        self._is_refresh_requested.set()

    def stop_changes(self) -> None:
        """Make no further change unasked, so that the node doesn't join again after it has left."""
        self._is_stopped = True

    async def run(self, presence: Presence) -> None:
        """Maintain the membership until cancelled. Reads have a task of their own, as a write may block."""
        async with asyncio.TaskGroup() as tasks:
            tasks.create_task(self._run_reads(presence))
            tasks.create_task(self._run_changes())

    async def _run_reads(self, presence: Presence) -> None:
        next_heartbeat_at = 0.0
        while True:
            self._is_refresh_requested.clear()
            try:
                async with asyncio.timeout(_LEASE_DURATION):
                    await self._refresh_view()
                    if time.monotonic() >= next_heartbeat_at:
                        next_heartbeat_at = time.monotonic() + 0.9 * self.heartbeat_interval
                        await self._exchange_heartbeats(presence)
                        self._is_refreshed.set()
                        self._is_failing = False
            except _STORE_ERRORS as error:
                self._log_failure(error)
                await asyncio.sleep(self.heartbeat_interval)
                continue
            await asyncio.sleep(_MIN_REFRESH_INTERVAL)
            with suppress(TimeoutError):
                async with asyncio.timeout(next_heartbeat_at - time.monotonic() + _MIN_REFRESH_INTERVAL):
                    await self._is_refresh_requested.wait()

    async def _run_changes(self) -> None:
        while True:
            await self._is_refreshed.wait()
            self._is_refreshed.clear()
            if self._is_stopped or not self._is_reachable():  # the nodes that callers can reach take over
                continue
            node_id = self._lease.node_id
            if (node := self.view.nodes.get(node_id)) is None:
                await self.try_change(operations.add_node, node_id, self._address, self._type_names)
            elif node.suspected_epoch is not None:
                await self.try_change(operations.clear_suspicion, node_id)
            else:
                await self._evict_failed_nodes()

    async def _evict_failed_nodes(self) -> None:
        def run_changes() -> Operation[None]:
            for change in self._detector.find_changes(view, node_id):
                yield from change

        view, node_id = self.view, self._lease.node_id
        if next(self._detector.find_changes(view, node_id), None) is not None:
            await self.try_change(run_changes)

    async def _exchange_heartbeats(self, presence: Presence) -> None:
        node_id = self._lease.node_id if self._is_reachable() else None
        self._detector.record_heartbeats(
            await presence.exchange_heartbeats(node_id, self.view.nodes.values()), self.view
        )

    async def _refresh_view(self) -> None:
        started_at, node_id, view = time.monotonic(), self._lease.node_id, self.view
        epoch = await self._database.run_once(Access.READ, operations.read_epoch())
        if epoch < view.epoch:  # the database was restored from a backup, and may know nothing of this node
            self._reset_identity()
            self.view = View(-1, {}, {})
        elif epoch > view.epoch:
            view = await self._database.run_once(Access.SNAPSHOT, operations.read_view(node_id))
        self._apply_view(view, node_id, started_at)

    async def _apply_change[*Args](self, create: Callable[[*Args], Operation[None]], *args: *Args) -> None:
        started_at, node_id = time.monotonic(), self._lease.node_id
        view = await self._database.run(
            Access.WRITE, lambda: operations.change_membership(node_id, create(*args))
        )
        self._apply_view(view, node_id, started_at)

    def _apply_view(self, view: View, reader_id: int, read_at: float) -> None:
        """Adopt `view`, which was current at some time after `read_at`, and renew the lease from then."""
        if reader_id != self._lease.node_id:
            return
        if view.epoch > self.view.epoch:
            was_member = reader_id in self.view.nodes
            for node_id in self.view.nodes.keys() - view.nodes.keys():
                if self.view.nodes[node_id].suspected_epoch is not None:
                    logger.warning(
                        "node %s was unresponsive and is removed", self.view.nodes[node_id].address
                    )
            self.view = view
            if was_member and reader_id not in view.nodes:
                self._reset_identity()
            self._on_view(view)
        node = self.view.nodes.get(reader_id)
        if node is not None and node.suspected_epoch is None:
            self._lease.expires_at = max(self._lease.expires_at, read_at + _LEASE_DURATION)

    def _reset_identity(self) -> None:
        self._lease.reset()
        self._on_evicted()

    def _log_failure(self, error: Exception) -> None:
        if not self._is_failing:
            self._is_failing = True
            reason = str(error) or type(error).__name__
            logger.warning("can't update the membership in entity store %r: %s", self._database.name, reason)
