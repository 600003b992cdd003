"""Operations on the member nodes and on which of them owns each shard.

Every change runs inside `change_membership`, which serialises it with the others, gives the shards that have
no owner to the remaining nodes, and returns the resulting view.
"""

import json
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple

from .._keys import SHARD_COUNT
from .database import Operation, Query, Value
from .records import check_membership

type ShardId = tuple[str, int]


class NodeRow(NamedTuple):
    """A process that has the store open. It gets a new `node_id` if it joins again after an eviction."""

    node_id: int
    address: str
    type_names: list[str]  # that it hosts
    is_leaving: bool
    suspected_epoch: int | None  # when another node marked it for eviction


class ShardRow(NamedTuple):
    """The owner of a shard."""

    node_id: int | None
    failover_count: int  # how often it has moved without a handover
    subscribers: str | None  # JSON, from the last handover


@dataclass(frozen=True, slots=True)
class View:
    """The membership tables at one epoch."""

    epoch: int
    nodes: dict[int, NodeRow]
    shards: dict[str, list[ShardRow]]

    def compute_quotas(self, type_name: str) -> dict[int, int]:
        """Return how many shards of `type_name` each node should own. Leaving nodes are the last resort."""
        hosts = [node for node in self.nodes.values() if type_name in node.type_names]
        available = [node for node in hosts if not node.is_leaving and node.suspected_epoch is None]
        node_ids = sorted(node.node_id for node in available or hosts)
        return {
            node_id: len(range(index, SHARD_COUNT, len(node_ids))) for index, node_id in enumerate(node_ids)
        }


def read_epoch() -> Operation[int]:
    """Return the epoch of the current view."""
    [[epoch]] = yield Query("SELECT epoch FROM uvactor_metadata", column_count=1)
    return int(epoch)


def read_view(reader_id: int) -> Operation[View]:
    """Return the current view. It has the subscribers only of the shards that `reader_id` owns."""
    epoch = yield from read_epoch()
    node_rows = yield Query(
        "SELECT node_id, address, types, is_leaving, suspected_epoch FROM uvactor_nodes", column_count=5
    )
    shard_rows = yield Query(
        "SELECT type, shard, node_id, failover_count, CASE WHEN node_id = $1 THEN subscribers END "
        "FROM uvactor_shards",
        (reader_id,),
        column_count=5,
    )
    view = View(epoch, {}, {})
    for node_id, address, type_names, is_leaving, suspected_epoch in node_rows:
        view.nodes[node_id] = NodeRow(
            node_id, address, json.loads(type_names), bool(is_leaving), suspected_epoch
        )
    for type_name, _, *fields in sorted(shard_rows, key=lambda row: row[1]):
        view.shards.setdefault(type_name, []).append(ShardRow(*fields))
    return view


def exchange_heartbeats(node_id: int | None) -> Operation[dict[int, int]]:
    """Increment the heartbeat of `node_id`, and return the heartbeats of all nodes."""
    yield Query("UPDATE uvactor_nodes SET heartbeat = heartbeat + 1 WHERE node_id = $1", (node_id,))
    return dict((yield Query("SELECT node_id, heartbeat FROM uvactor_nodes", column_count=2)))


def change_membership(node_id: int, change: Operation[None]) -> Operation[View]:
    """Run `change` on behalf of `node_id`, assign the shards that have no owner, and return the new view."""
    yield Query("UPDATE uvactor_metadata SET epoch = epoch + 1")  # also locks out other changes
    yield from change
    view = yield from read_view(node_id)
    assignments: list[tuple[Value, ...]] = []
    for type_name, shards in view.shards.items():
        deficits = Counter(view.compute_quotas(type_name))
        deficits.subtract(shard.node_id for shard in shards if shard.node_id is not None)
        unowned = (index for index, shard in enumerate(shards) if shard.node_id is None)
        assignments += ((type_name, *pair) for pair in zip(unowned, deficits.elements(), strict=False))
    if not assignments:
        return view
    yield Query(
        "UPDATE uvactor_shards SET node_id = column3 FROM {rows} AS input WHERE type = column1 AND shard = column2",
        rows=assignments,
        row_types="tii",
    )
    return (yield from read_view(node_id))


def add_node(node_id: int, address: str, type_names: list[str]) -> Operation[None]:
    """Add a node that hosts `type_names`, and the shards of any type that is new."""
    yield Query(
        "INSERT INTO uvactor_nodes VALUES ($1, $2, $3, 0, NULL, 0) ON CONFLICT DO NOTHING",
        (node_id, address, json.dumps(type_names)),
    )
    yield Query(
        "INSERT INTO uvactor_shards (type, shard, failover_count) SELECT column1, column2, 0 "
        "FROM {rows} AS input WHERE true ON CONFLICT DO NOTHING",
        rows=[(type_name, index) for type_name in type_names for index in range(SHARD_COUNT)],
        row_types="ti",
    )


def mark_leaving(node_id: int) -> Operation[None]:
    """Have other nodes take the shards of `node_id`."""
    yield Query("UPDATE uvactor_nodes SET is_leaving = 1 WHERE node_id = $1", (node_id,))


def mark_suspected(node_id: int, suspect_id: int) -> Operation[None]:
    """Stop `suspect_id` from renewing its lease, as the first step of its eviction by `node_id`."""
    yield from check_membership(node_id)
    yield Query(
        "UPDATE uvactor_nodes SET suspected_epoch = (SELECT epoch FROM uvactor_metadata) "
        "WHERE node_id = $1 AND suspected_epoch IS NULL",
        (suspect_id,),
    )


def clear_suspicion(node_id: int) -> Operation[None]:
    """Cancel the eviction of `node_id`, which is running again."""
    yield Query("UPDATE uvactor_nodes SET suspected_epoch = NULL WHERE node_id = $1", (node_id,))


def remove_node(node_id: int, suspected_epoch: int | None = None) -> Operation[None]:
    """Remove a node and free its shards. With `suspected_epoch`, only if that suspicion still stands."""
    removed_count = yield Query(
        "DELETE FROM uvactor_nodes WHERE node_id = $1 AND (suspected_epoch = $2 OR $2 IS NULL)",
        (node_id, suspected_epoch),
    )
    if removed_count:
        yield Query(
            "UPDATE uvactor_shards SET node_id = NULL, failover_count = failover_count + 1, subscribers = NULL "
            "WHERE node_id = $1",
            (node_id,),
        )


def release_shards(node_id: int, subscribers: Mapping[ShardId, str | None]) -> Operation[None]:
    """Give up shards of `node_id`, leaving each one's `subscribers` for its next owner."""
    yield Query(
        "UPDATE uvactor_shards SET node_id = NULL, subscribers = column3 FROM {rows} AS input "
        "WHERE type = column1 AND shard = column2 AND node_id = column4",
        rows=[(*shard_id, encoded, node_id) for shard_id, encoded in subscribers.items()],
        row_types="titi",
    )


def leave_store(node_id: int, subscribers: Mapping[ShardId, str | None]) -> Operation[None]:
    """Hand over the shards in `subscribers` and remove `node_id`. Its other shards fail over."""
    yield from release_shards(node_id, subscribers)
    yield from remove_node(node_id)
