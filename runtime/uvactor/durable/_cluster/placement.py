"""Takes the shards that the view assigns to this node, and hands over those that it should no longer own.

A handover *drains* its shards: new calls are redirected, and wait at their callers, while the entities finish,
commit and deactivate. A shard with a long call would keep its other keys waiting, so it moves later.
"""

import asyncio
from collections.abc import Iterable
from contextlib import suppress
from typing import Final

from .._entity_type import EntityType
from .._hosting.host import Host
from .._hosting.shard import DRAINING, RELEASING, SERVING, Shard
from .._store import membership as operations
from .._store.membership import ShardId, View
from .membership import Membership

_DRAIN_TIMEOUT: Final = 1.0
_LONG_CALL_DURATION: Final = 0.5
_POLL_INTERVAL: Final = 0.002
_RETRY_DELAY: Final = 0.1
_FINAL_CHANGE_TIMEOUT: Final = 3.0


class Placement:
    """Keeps this node's shards in line with the view and with its quota."""

    def __init__(self, host: Host, membership: Membership, entity_types: dict[str, EntityType]) -> None:
        self._host = host
        self._membership = membership
        self._entity_types = entity_types
        self._is_view_changed = asyncio.Event()
        self._handover_lock = asyncio.Lock()

    def apply_view(self, view: View) -> None:
        """Start serving the shards that `view` newly assigns to this node."""
        host = self._host
        for type_name, shards in host.shards.items():
            for index, row in enumerate(view.shards.get(type_name, ())):
                if row.node_id == host.lease.node_id and shards[index] is None and not host.is_closed:
                    shard = shards[index] = Shard(self._entity_types[type_name], index, row.failover_count)
                    host.publisher.restore_feeds(shard, row.subscribers, view)
        self._is_view_changed.set()

    async def run(self) -> None:
        """Hand over surplus shards whenever there are any, until cancelled."""
        while True:
            await self._is_view_changed.wait()
            self._is_view_changed.clear()
            while await self._hand_over_surplus(skip_long_calls=True):
                await asyncio.sleep(_RETRY_DELAY)

    async def drain_for_exit(self, timeout: float) -> None:
        """Hand over the shards that another node can take, and drain the rest, within `timeout` seconds."""
        host = self._host
        with suppress(TimeoutError):
            async with asyncio.timeout(timeout):
                if len(self._membership.view.nodes) > 1 and await self._mark_leaving():
                    refuse_at = host.get_loop_time() + timeout / 2
                    while await self._hand_over_surplus(skip_long_calls=host.get_loop_time() < refuse_at):
                        await asyncio.sleep(_POLL_INTERVAL)
                async with self._handover_lock:
                    while not self._start_draining(host.get_owned_shards()):
                        await asyncio.sleep(_POLL_INTERVAL)

    async def leave_store(self) -> None:
        """Abandon the calls that are running, and leave the store. Shards that are not drained fail over."""
        host = self._host
        feeds = self._encode_feeds(shard for shard in host.get_owned_shards() if shard.is_drained())
        host.close()
        with suppress(TimeoutError):
            async with asyncio.timeout(_FINAL_CHANGE_TIMEOUT):
                await self._membership.try_change(operations.leave_store, host.lease.node_id, feeds)

    async def _mark_leaving(self) -> bool:
        with suppress(TimeoutError):
            async with asyncio.timeout(_FINAL_CHANGE_TIMEOUT):
                return await self._membership.try_change(operations.mark_leaving, self._host.lease.node_id)
        return False

    async def _hand_over_surplus(self, *, skip_long_calls: bool) -> bool:
        """Hand over what can move now of the shards beyond the quota. Return whether there were any."""
        async with self._handover_lock:
            has_surplus = False
            selected: list[Shard] = []
            started_before = self._host.get_loop_time() - _LONG_CALL_DURATION
            for type_name, shards in self._host.shards.items():
                owned = [shard for shard in shards if shard is not None]
                if (surplus_count := len(owned) - self._get_quota(type_name, len(owned))) > 0:
                    has_surplus = True
                    if skip_long_calls:
                        owned = [shard for shard in owned if not shard.has_call_older_than(started_before)]
                    selected += sorted(owned, key=lambda shard: len(shard.activations))[:surplus_count]
            if selected:
                await self._release_shards(await self._drain_shards(selected))
            return has_surplus

    def _get_quota(self, type_name: str, owned_count: int) -> int:
        view = self._membership.view
        quotas = view.compute_quotas(type_name)
        own_node = view.nodes.get(self._host.lease.node_id)
        if own_node is None or own_node.suspected_epoch is not None:
            return owned_count
        if any(view.nodes[node_id].is_leaving or view.nodes[node_id].suspected_epoch for node_id in quotas):
            return owned_count  # no node could keep them
        return quotas.get(own_node.node_id, 0)

    async def _drain_shards(self, shards: list[Shard]) -> list[Shard]:
        """Return those of `shards` that drain in time, now closed to all calls. The others resume serving."""
        deadline = self._host.get_loop_time() + _DRAIN_TIMEOUT
        while not self._start_draining(shards) and self._host.get_loop_time() < deadline:
            await asyncio.sleep(_POLL_INTERVAL)
        for shard in shards:
            shard.phase = RELEASING if shard.is_drained() else SERVING
        return [shard for shard in shards if shard.phase == RELEASING]

    def _start_draining(self, shards: list[Shard]) -> bool:
        """Deactivate the entities of `shards`, including any activated since. Return whether all are drained."""
        for shard in shards:
            if shard.phase == SERVING:
                shard.phase = DRAINING
            for activation in shard.activations.values():
                self._host.request_deactivation(activation)
        return all(shard.is_drained() for shard in shards)

    async def _release_shards(self, shards: list[Shard]) -> None:
        """Record the handover. It is repeated until it is confirmed, as an unconfirmed one may have committed."""
        host = self._host
        node_id = host.lease.node_id
        feeds = self._encode_feeds(shard for shard in shards if host.is_owner_of(shard))
        while feeds and not await self._membership.try_change(operations.release_shards, node_id, feeds):
            await asyncio.sleep(_RETRY_DELAY)
        for shard in shards:
            host.remove_shard(shard)
        self.apply_view(self._membership.view)  # which may have assigned some of them back

    def _encode_feeds(self, shards: Iterable[Shard]) -> dict[ShardId, str | None]:
        encode = self._host.publisher.encode_feeds
        return {(shard.entity_type.name, shard.index): encode(shard) for shard in shards}
