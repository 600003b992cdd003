"""The tables of an entity store, which are the same in SQLite and PostgreSQL. Times are Unix milliseconds."""

from typing import Final

from .._errors import StateError
from .database import Operation, Query

FORMAT_VERSION: Final = 1

_STATEMENTS: Final = (
    # One row. `epoch` increases with every change to uvactor_nodes or uvactor_shards.
    """CREATE TABLE uvactor_metadata (
    format_version BIGINT NOT NULL,
    epoch BIGINT NOT NULL)""",
    # `state` is JSON, or NULL for the default state. `version` increases with every write.
    """CREATE TABLE uvactor_entities (
    type {text} NOT NULL,
    key {text} NOT NULL,
    version BIGINT NOT NULL,
    state TEXT,
    PRIMARY KEY (type, key)) {table_options}""",
    "CREATE INDEX uvactor_entities_without_state ON uvactor_entities (type, key) WHERE state IS NULL",
    """CREATE TABLE uvactor_alarms (
    type {text} NOT NULL,
    key {text} NOT NULL,
    name {text} NOT NULL,
    shard BIGINT NOT NULL,
    due_at BIGINT NOT NULL,
    failure_count BIGINT NOT NULL,
    PRIMARY KEY (type, key, name)) {table_options}""",
    "CREATE INDEX uvactor_alarms_by_due_at ON uvactor_alarms (due_at, shard)",
    # The results of calls with an idempotency key, as MessagePack in Base64.
    """CREATE TABLE uvactor_results (
    type {text} NOT NULL,
    key {text} NOT NULL,
    idempotency_key {text} NOT NULL,
    fingerprint TEXT NOT NULL,
    result TEXT NOT NULL,
    expires_at BIGINT NOT NULL,
    PRIMARY KEY (type, key, idempotency_key)) {table_options}""",
    "CREATE INDEX uvactor_results_by_expires_at ON uvactor_results (expires_at)",
    # The last two tables describe the running processes, and hold no user data.
    """CREATE TABLE uvactor_nodes (
    node_id BIGINT PRIMARY KEY,
    address TEXT NOT NULL,
    types TEXT NOT NULL,
    is_leaving BIGINT NOT NULL,
    suspected_epoch BIGINT,
    heartbeat BIGINT NOT NULL)""",
    """CREATE TABLE uvactor_shards (
    type {text} NOT NULL,
    shard BIGINT NOT NULL,
    node_id BIGINT,
    failover_count BIGINT NOT NULL,
    subscribers TEXT,
    PRIMARY KEY (type, shard)) {table_options}""",
)


def create_tables() -> Operation[None]:
    """Create the tables of an empty store."""
    for statement in _STATEMENTS:
        yield Query(statement)
    yield Query("INSERT INTO uvactor_metadata VALUES ($1, 0)", (FORMAT_VERSION,))


def check_format(store_name: str) -> Operation[None]:
    """Raise `StateError` if this release can't read the store's format."""
    versions = yield Query("SELECT format_version FROM uvactor_metadata", column_count=1)
    if len(versions) != 1:
        raise StateError(f"entity store {store_name!r} is damaged: uvactor_metadata has {len(versions)} rows")
    if versions[0][0] != FORMAT_VERSION:
        raise StateError(
            f"entity store {store_name!r} has format version {versions[0][0]}, but this release of uvactor "
            f"reads version {FORMAT_VERSION}; upgrade uvactor"
        )
