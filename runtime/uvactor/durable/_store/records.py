"""Operations on the entities' own data: state, alarms and the results of idempotent calls."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Final, NamedTuple

from .database import Operation, Query, Row, Value

_PURGE_CHUNK_SIZE: Final = 1000


class NodeEvicted(Exception):
    """The node that tried to commit is no longer a member, so other nodes own its shards."""


class VersionConflict(Exception):
    """An entity's stored version is not the one that a write expected."""


class AlarmRow(NamedTuple):
    """A pending alarm. The first three fields identify it."""

    type_name: str
    key: str
    name: str
    due_at: int
    failure_count: int


@dataclass(slots=True)
class Changes:
    """The rows of one group commit, each in the column order of its table."""

    entities: list[Sequence[Value]] = field(default_factory=list)
    cleared_alarms: list[Sequence[Value]] = field(default_factory=list)  # (type, key): all of that entity's
    cancelled_alarms: list[Sequence[Value]] = field(default_factory=list)  # (type, key, name)
    alarms: list[Sequence[Value]] = field(default_factory=list)
    results: list[Sequence[Value]] = field(default_factory=list)


def check_membership(node_id: int) -> Operation[None]:
    """Raise `NodeEvicted` unless `node_id` is a member. It then stays one until the transaction ends."""
    if not (
        yield Query("SELECT 1 FROM uvactor_nodes WHERE node_id = $1 {lock_row}", (node_id,), column_count=1)
    ):
        raise NodeEvicted


def commit_changes(node_id: int, changes: Changes) -> Operation[None]:
    """Apply `changes`, on condition that the node is a member and each entity has the preceding version."""
    yield from check_membership(node_id)
    written_count = yield Query(
        "INSERT INTO uvactor_entities SELECT * FROM {rows} AS input WHERE true "
        "ON CONFLICT (type, key) DO UPDATE SET version = excluded.version, state = excluded.state "
        "WHERE uvactor_entities.version = excluded.version - 1",
        rows=changes.entities,
        row_types="ttit",
    )
    if written_count != len(changes.entities):
        raise VersionConflict
    yield from write_alarms_and_results(changes)


def write_alarms_and_results(changes: Changes) -> Operation[None]:
    """Apply the alarms and results of `changes`."""
    if changes.cleared_alarms:
        yield Query(
            "DELETE FROM uvactor_alarms WHERE (type, key) IN (SELECT * FROM {rows} AS input)",
            rows=changes.cleared_alarms,
            row_types="tt",
        )
    if changes.cancelled_alarms:
        yield Query(
            "DELETE FROM uvactor_alarms WHERE (type, key, name) IN (SELECT * FROM {rows} AS input)",
            rows=changes.cancelled_alarms,
            row_types="ttt",
        )
    if changes.alarms:
        yield Query(
            "INSERT INTO uvactor_alarms SELECT * FROM {rows} AS input WHERE true ON CONFLICT (type, key, name) "
            "DO UPDATE SET due_at = excluded.due_at, failure_count = excluded.failure_count",
            rows=changes.alarms,
            row_types="tttiii",
        )
    if changes.results:
        yield Query(
            "INSERT INTO uvactor_results SELECT * FROM {rows} AS input WHERE true "
            "ON CONFLICT (type, key, idempotency_key) DO UPDATE "
            "SET fingerprint = excluded.fingerprint, result = excluded.result, expires_at = excluded.expires_at",
            rows=changes.results,
            row_types="ttttti",
        )


def read_entities(entity_ids: Sequence[tuple[str, ...]]) -> Operation[list[Row]]:
    """Return (type, key, version, state) for each stored (type, key)."""
    rows: list[Row] = yield Query(
        "SELECT type, key, version, CAST(state AS TEXT) FROM {rows} AS input CROSS JOIN uvactor_entities "
        "WHERE type = column1 AND key = column2",
        rows=entity_ids,
        row_types="tt",
        column_count=4,
    )
    return rows


def read_results(result_ids: Sequence[tuple[str, ...]]) -> Operation[list[Row]]:
    """Return the row of each stored (type, key, idempotency key)."""
    rows: list[Row] = yield Query(
        "SELECT type, key, idempotency_key, fingerprint, result, expires_at "
        "FROM {rows} AS input CROSS JOIN uvactor_results "
        "WHERE type = column1 AND key = column2 AND idempotency_key = column3",
        rows=result_ids,
        row_types="ttt",
        column_count=6,
    )
    return rows


def read_alarms(alarm_ids: Sequence[tuple[str, ...]]) -> Operation[list[Row]]:
    """Return (type, key, name, due_at) for each stored (type, key, name)."""
    rows: list[Row] = yield Query(
        "SELECT type, key, name, due_at FROM {rows} AS input CROSS JOIN uvactor_alarms "
        "WHERE type = column1 AND key = column2 AND name = column3",
        rows=alarm_ids,
        row_types="ttt",
        column_count=4,
    )
    return rows


def read_owned_alarms(node_id: int, start: int, end: int, limit: int) -> Operation[list[AlarmRow]]:
    """Return the earliest `limit` alarms in the shards of `node_id` that are due from `start` to before `end`."""
    rows = yield Query(
        "SELECT type, key, name, due_at, failure_count FROM uvactor_alarms AS alarms "
        "WHERE due_at >= $2 AND due_at < $3 "
        "AND $1 = (SELECT node_id FROM uvactor_shards WHERE type = alarms.type AND shard = alarms.shard) "
        "ORDER BY due_at LIMIT $4",
        (node_id, start, end, limit),
        column_count=5,
    )
    return sorted((AlarmRow(*row) for row in rows), key=lambda alarm: alarm.due_at)


def postpone_alarm(alarm: AlarmRow, due_at: int) -> Operation[None]:
    """Count a failure of `alarm` and move it to `due_at`, unless it has been set or cancelled since."""
    yield Query(
        "UPDATE uvactor_alarms SET due_at = $5, failure_count = failure_count + 1 "
        "WHERE type = $1 AND key = $2 AND name = $3 AND due_at = $4",
        (alarm.type_name, alarm.key, alarm.name, alarm.due_at, due_at),
    )


def read_keys(type_name: str, after_key: str, limit: int) -> Operation[list[str]]:
    """Return up to `limit` keys of `type_name` that have stored state, in order, starting after `after_key`."""
    rows = yield Query(
        "SELECT key FROM uvactor_entities WHERE type = $1 AND key > $2 AND state IS NOT NULL ORDER BY key LIMIT $3",
        (type_name, after_key, limit),
        column_count=1,
    )
    return sorted(key for (key,) in rows)


def purge_expired_rows(now: int) -> Operation[bool]:
    """Delete some of the expired results and of the entity rows without state. Return whether more remain.

    An entity that is active keeps counting from its version, since a write to a missing row is an insert.
    """
    result_count = yield Query(
        "DELETE FROM uvactor_results WHERE expires_at <= $1 AND (type, key, idempotency_key) IN "
        "(SELECT type, key, idempotency_key FROM uvactor_results WHERE expires_at <= $1 LIMIT $2)",
        (now, _PURGE_CHUNK_SIZE),
    )
    entity_count = yield Query(
        "DELETE FROM uvactor_entities WHERE state IS NULL AND (type, key) IN "
        "(SELECT type, key FROM uvactor_entities WHERE state IS NULL LIMIT $1)",
        (_PURGE_CHUNK_SIZE,),
    )
    return _PURGE_CHUNK_SIZE in (result_count, entity_count)
