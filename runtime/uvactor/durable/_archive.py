"""A store's contents without its entity classes: listing, and export and import as JSON Lines.

The first line of an archive is a header with the format's version, and the last has the number of entities,
so that a truncated archive is detected. Each line between is one entity, with its alarms and results.
"""

import asyncio
import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Annotated, Final, Literal

import msgspec

from ._cluster.presence import TablePresence, probe_lock_file
from ._encoding.state import MAX_STATE_SIZE
from ._errors import StateError
from ._keys import check_name, compute_shard_index
from ._store.database import Access, Database, Operation, Query, Row
from ._store.location import Location, open_database
from ._store.membership import exchange_heartbeats, read_view
from ._store.records import Changes, read_entities, write_alarms_and_results
from ._store.sqlite import FileDatabase

ARCHIVE_VERSION: Final = 1
_KEY_PAGE_SIZE: Final = 1000
_ENTITY_PAGE_SIZE: Final = 256
_NULL: Final = msgspec.Raw(b"null")

type _Count = Annotated[int, msgspec.Meta(ge=0, le=2**62)]


class _Header(msgspec.Struct):
    format: Literal["uvactor-entities"]
    version: int


class _Footer(msgspec.Struct, forbid_unknown_fields=True):
    entity_count: int


class _Alarm(msgspec.Struct, forbid_unknown_fields=True):
    name: str
    due_at: _Count
    failure_count: _Count = 0


class _Result(msgspec.Struct, forbid_unknown_fields=True):
    idempotency_key: str
    fingerprint: str
    result: str
    expires_at: _Count


class _Record(msgspec.Struct, forbid_unknown_fields=True):
    type: str
    key: str
    state: msgspec.Raw = _NULL
    alarms: list[_Alarm] = []
    results: list[_Result] = []


async def list_entities(
    store: Location, type_name: str | None, on_entity: Callable[[str, str], object]
) -> None:
    """Call `on_entity(type_name, key)` for each entity that has stored state, optionally of one type only."""

    def read_pages() -> Operation[None]:
        last_id = (type_name or "", "")
        while rows := (
            yield Query(
                "SELECT type, key FROM uvactor_entities WHERE (type, key) > ($1, $2) AND state IS NOT NULL "
                "ORDER BY type, key LIMIT $3",
                (*last_id, _KEY_PAGE_SIZE),
                column_count=2,
            )
        ):
            for last_id in sorted(map(tuple, rows)):
                if type_name not in (None, last_id[0]):
                    return
                on_entity(*last_id)

    async with open_database(store, may_create=False) as database:
        await database.run_once(Access.READ, read_pages())


async def read_entity(store: Location, type_name: str, key: str) -> bytes | None:
    """Return an entity's line of an archive, or None if nothing is stored for it."""
    check_name("type", type_name)
    check_name("key", key)
    async with open_database(store, may_create=False) as database:
        records = await database.run(Access.SNAPSHOT, _read_records, [(type_name, key)])
    return _encode_record(records[0]) if records else None


async def export_store(store: Location, write: Callable[[bytes], object]) -> int:
    """Pass a consistent snapshot of `store` to `write`, line by line. Return the number of entities."""

    def write_records() -> Operation[int]:
        entity_count = 0
        last_id: tuple[str, ...] = ("", "")
        page = "SELECT DISTINCT type, key FROM {} WHERE (type, key) > ($1, $2) ORDER BY type, key LIMIT $3"
        write(msgspec.json.encode(_Header("uvactor-entities", ARCHIVE_VERSION)) + b"\n")
        while True:
            entity_ids: set[tuple[str, ...]] = set()
            for table in ("uvactor_entities", "uvactor_alarms", "uvactor_results"):
                rows = yield Query(page.format(table), (*last_id, _ENTITY_PAGE_SIZE), column_count=2)
                entity_ids.update(map(tuple, rows))
            if not (page_ids := sorted(entity_ids)[:_ENTITY_PAGE_SIZE]):
                write(msgspec.json.encode(_Footer(entity_count)) + b"\n")
                return entity_count
            last_id = page_ids[-1]
            for record in (yield from _read_records(page_ids)):
                write(_encode_record(record) + b"\n")
                entity_count += 1

    async with open_database(store, may_create=False) as database:
        return await database.run_once(Access.SNAPSHOT, write_records())


async def import_store(store: Location, lines: Iterable[str]) -> int:
    """Add the entities of an archive to `store`, all or none. Return their number.

    Raises `ValueError` for an invalid archive, and `StateError` if the store is in use or has one of the keys.
    """
    records = _parse_archive(lines)
    first_records = list(itertools.islice(records, 1))  # so that a file of another kind creates no store
    async with open_database(store, may_create=True) as database:
        await _check_unused(database)
        return await database.run_once(Access.WRITE, _insert_records(itertools.chain(first_records, records)))


def _encode_record(record: _Record) -> bytes:
    try:
        record.state = msgspec.Raw(msgspec.json.format(bytes(record.state), indent=-1))  # onto one line
    except msgspec.DecodeError as error:
        raise StateError(f"the stored state of {record.type} {record.key!r} is not JSON: {error}") from error
    return msgspec.json.encode(record)


def _read_records(entity_ids: Sequence[tuple[str, ...]]) -> Operation[list[_Record]]:
    def read_rows(table: str, columns: str) -> Operation[Sequence[Row]]:
        rows = yield Query(
            f"SELECT type, key, {columns} FROM {{rows}} AS input CROSS JOIN {table} "
            "WHERE type = column1 AND key = column2",
            rows=entity_ids,
            row_types="tt",
            column_count=3 + columns.count(","),
        )
        return sorted(map(tuple, rows))

    records = {entity_id: _Record(entity_id[0], entity_id[1]) for entity_id in entity_ids}
    for type_name, key, _, state in (yield from read_entities(entity_ids)):
        if state is not None:
            records[type_name, key].state = msgspec.Raw(state.encode(errors="surrogateescape"))
    for type_name, key, *fields in (yield from read_rows("uvactor_alarms", "name, due_at, failure_count")):
        records[type_name, key].alarms.append(_Alarm(*fields))
    result_columns = "idempotency_key, fingerprint, result, expires_at"
    for type_name, key, *fields in (yield from read_rows("uvactor_results", result_columns)):
        records[type_name, key].results.append(_Result(*fields))
    return [record for record in records.values() if record.state != _NULL or record.alarms or record.results]


def _parse_archive(lines: Iterable[str]) -> Iterator[_Record]:
    numbered_lines = ((number, line) for number, line in enumerate(lines, 1) if line.strip())
    try:
        header = msgspec.json.decode(next(numbered_lines, (0, ""))[1], type=_Header)
    except msgspec.DecodeError:
        raise ValueError(
            "this is not an archive: its first line isn't the header that export writes"
        ) from None
    if header.version != ARCHIVE_VERSION:
        raise ValueError(
            f"the archive has version {header.version}, but this release reads {ARCHIVE_VERSION}"
        )
    for entity_count, (number, line) in enumerate(numbered_lines):
        try:
            if "entity_count" in msgspec.json.decode(line, type=dict[str, msgspec.Raw]):
                expected_count = msgspec.json.decode(line, type=_Footer).entity_count
                if expected_count != entity_count:
                    raise ValueError(
                        f"entity_count is {expected_count}, but {entity_count} entities precede it"
                    )
                if next(numbered_lines, None):
                    raise ValueError("more lines follow the entity_count line")
                return
            record = msgspec.json.decode(line, type=_Record)
            _check_record(record)
        except ValueError as error:
            raise ValueError(f"line {number} of the archive: {error}") from None
        yield record
    raise ValueError("the archive is truncated: its last line, with entity_count, is missing")


def _check_record(record: _Record) -> None:
    check_name("type", record.type)
    check_name("key", record.key)
    names_by_field = {
        "an alarm's name": [alarm.name for alarm in record.alarms],
        "idempotency_key": [result.idempotency_key for result in record.results],
    }
    for description, names in names_by_field.items():
        for name in names:
            check_name(description, name)
        if len(set(names)) < len(names):
            raise ValueError(f"{description} is repeated")
    if len(record.state) > MAX_STATE_SIZE:
        raise ValueError(f"state has {len(record.state)} bytes, and the limit is {MAX_STATE_SIZE}")


def _insert_records(records: Iterable[_Record]) -> Operation[int]:
    entity_count = 0
    for page in itertools.batched(records, _ENTITY_PAGE_SIZE, strict=False):
        entity_ids: list[tuple[str, ...]] = [(record.type, record.key) for record in page]
        existing_ids = {(record.type, record.key) for record in (yield from _read_records(entity_ids))}
        changes = Changes()
        for record in page:
            entity_id, shard_index = (record.type, record.key), compute_shard_index(record.key)
            if entity_id in existing_ids:
                raise StateError(
                    f"{record.type} {record.key!r} is already stored or repeated; nothing was imported"
                )
            existing_ids.add(entity_id)
            changes.entities.append(
                (*entity_id, 1, None if record.state == _NULL else bytes(record.state).decode())
            )
            changes.alarms += (
                (*entity_id, alarm.name, shard_index, alarm.due_at, alarm.failure_count)
                for alarm in record.alarms
            )
            changes.results += ((*entity_id, *msgspec.structs.astuple(result)) for result in record.results)
        yield Query(
            "INSERT INTO uvactor_entities SELECT * FROM {rows} AS input WHERE true ON CONFLICT (type, key) "
            "DO UPDATE SET version = uvactor_entities.version + 1, state = excluded.state",
            rows=changes.entities,
            row_types="ttit",
        )
        yield from write_alarms_and_results(changes)
        entity_count += len(page)
    return entity_count


async def _check_unused(database: Database) -> None:
    """Raise `StateError` if a running process hosts entities, since it may have the imported keys in memory."""
    hosts = [
        node for node in (await database.run(Access.SNAPSHOT, read_view, 0)).nodes.values() if node.type_names
    ]
    if isinstance(database, FileDatabase):
        hosts = [node for node in hosts if probe_lock_file(database, node.address) is not None]
    elif hosts:
        before = await database.run(Access.READ, exchange_heartbeats, None)
        await asyncio.sleep(TablePresence.silence_timeout)
        after = await database.run(Access.READ, exchange_heartbeats, None)
        hosts = [node for node in hosts if before.get(node.node_id) != after.get(node.node_id)]
    if hosts:
        raise StateError(
            f"entity store {database.name!r} is in use by {len(hosts)} running process(es); stop them first"
        )
