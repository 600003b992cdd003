"""From the `store` argument to an open database with a checked schema."""

import asyncio
import os
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from pathlib import Path
from typing import Final

from uvactor.extras import require

from .._errors import StateError
from .database import Access, Database, Operation, Query, StoreUnavailable
from .schema import check_format, create_tables
from .sqlite import FileDatabase, MemoryDatabase

MEMORY: Final = ":memory:"
_OPEN_TIMEOUT: Final = 30.0
_SCHEMA_LOCK_ID: Final = int.from_bytes(b"uvactor")

type Location = str | os.PathLike[str]


def is_postgres_url(location: Location) -> bool:
    """Return whether `location` names a PostgreSQL database."""
    return os.fspath(location).startswith(("postgresql://", "postgres://"))


@asynccontextmanager
async def open_database(location: Location, *, may_create: bool) -> AsyncIterator[Database]:
    """Yield the database at `location`. Raises `StateError` if it isn't a usable store."""
    database = _create_database(os.fspath(location), may_create)
    try:
        try:
            async with asyncio.timeout(_OPEN_TIMEOUT):
                await _prepare_database(database, may_create)
        except TimeoutError:
            raise StateError(
                f"entity store {database.name!r} did not open in {_OPEN_TIMEOUT:g} s: "
                "it is locked or unreachable, or the clock is virtual, which needs store=':memory:'"
            ) from None
        except OSError as error:
            raise StateError(f"entity store {database.name!r} can't be opened: {error}") from error
        except StoreUnavailable as error:
            raise StateError(str(error)) from error
        yield database
    finally:
        await database.close()


def _create_database(location: str, may_create: bool) -> Database:
    if location == MEMORY:
        return MemoryDatabase()
    if is_postgres_url(location):
        require("postgres", "asyncpg")
        from .postgres import PostgresDatabase

        return PostgresDatabase(location)
    if not location or "://" in location:
        scheme = location.partition("://")[0]
        described = f"a {scheme}:// URL" if location else "an empty string"
        raise ValueError(f"store must be a file path, {MEMORY!r} or a postgresql:// URL, not {described}")
    # Resolved, so that every spelling of the path leads to the same node directory.
    path = Path(location).expanduser().resolve()
    if not path.parent.is_dir():
        raise StateError(f"entity store {str(path)!r} can't be opened: its directory does not exist")
    if path.is_dir():
        raise StateError(f"entity store {str(path)!r} is a directory; name a file in it")
    if not may_create and not path.exists():
        raise StateError(f"entity store {str(path)!r} does not exist")
    return FileDatabase(path)


async def _prepare_database(database: Database, may_create: bool) -> None:
    if not isinstance(database, FileDatabase | MemoryDatabase):
        await database.run_once(Access.WRITE, _prepare_postgres(database.name, may_create))
        return
    # Nothing is written before the file is known to be empty, or a store in a supported format.
    is_store = await database.run(Access.SNAPSHOT, _identify_sqlite, database.name)
    if not is_store and not may_create:
        raise StateError(f"{database.name!r} is empty, and not an entity store")
    if isinstance(database, FileDatabase) and may_create:
        await database.enable_wal()
    if not is_store:
        await database.run(Access.WRITE, _create_sqlite, database.name)


def _identify_sqlite(name: str) -> Operation[bool]:
    """Return True for a store and False for an empty database. Raises `StateError` for anything else."""
    tables = yield Query("SELECT name FROM sqlite_schema", column_count=1)
    if not tables:
        return False
    if ["uvactor_metadata"] not in tables:
        raise StateError(f"{name!r} is not an entity store: it is another application's SQLite database")
    yield from check_format(name)
    return True


def _create_sqlite(name: str) -> Operation[None]:
    if not (yield from _identify_sqlite(name)):  # another process may have been first
        yield from create_tables()


def _prepare_postgres(name: str, may_create: bool) -> Operation[None]:
    [[synchronous_commit]] = yield Query("SHOW synchronous_commit", column_count=1)
    if synchronous_commit == "off":
        raise StateError(f"entity store {name!r} has synchronous_commit=off, which can lose committed calls")
    yield Query("SELECT pg_advisory_xact_lock($1)", (_SCHEMA_LOCK_ID,))
    tables = yield Query(
        "SELECT 1 FROM pg_tables WHERE tablename = 'uvactor_metadata' AND schemaname = ANY(current_schemas(false))",
        column_count=1,
    )
    if not tables:
        if not may_create:
            raise StateError(f"{name!r} is not an entity store: it has no table uvactor_metadata")
        yield from create_tables()
    yield from check_format(name)
