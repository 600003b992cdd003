"""The SQLite driver: one connection that writes and one that reads, each on a thread of its own.

The `sqlite3` module releases the GIL for every row that it steps, and a thread waits up to 5 ms to get it
back from a busy event loop. So each query is a single step: input rows are bound to one multi-row statement,
and SQLite aggregates the output rows into one JSON array.
"""

import asyncio
import fcntl
import json
import os
import sqlite3
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import lru_cache, partial
from itertools import chain
from pathlib import Path
from queue import SimpleQueue
from typing import Any, Final

from .._errors import OutcomeUnknown, StateError
from .database import Access, Database, Operation, Query, StoreUnavailable

_MAX_ROWS_PER_STATEMENT: Final = 1024
_MAX_ROWS_PER_SELECT: Final = 32  # keeps the aggregated result under SQLite's limit of 1 GB
_BUSY_TIMEOUT: Final = 1.0
_CLOSE_TIMEOUT: Final = 5.0
_MAX_IDLE_WAL_SIZE: Final = 64 * 2**20
_BEGIN: Final = {Access.SNAPSHOT: "BEGIN", Access.WRITE: "BEGIN IMMEDIATE"}


@lru_cache(maxsize=512)
def _translate_sql(sql: str, row_count: int, row_width: int, column_count: int) -> str:
    """Return SQLite's form of a query's `sql`, for `row_count` input rows."""
    placeholders = ",".join([f"({','.join('?' * row_width)})"] * row_count)
    sql = sql.replace("$", "?").format(
        rows=f"(VALUES {placeholders})", text="TEXT", table_options="WITHOUT ROWID", lock_row=""
    )
    if not column_count:
        return sql
    columns = ",".join(f"c{index}" for index in range(column_count))
    return f"WITH output({columns}) AS ({sql}) SELECT json_group_array(json_array({columns})) FROM output"


def _split_query(query: Query) -> Iterator[tuple[str, list[Any]]]:
    """Yield the statements of `query`. Row counts are powers of two, so that few statements get prepared."""
    if not query.row_types:
        yield _translate_sql(query.sql, 0, 0, query.column_count), list(query.parameters)
    max_count = _MAX_ROWS_PER_SELECT if query.column_count else _MAX_ROWS_PER_STATEMENT
    start = 0
    while remaining := len(query.rows) - start:
        count = min(max_count, 1 << remaining.bit_length() - 1)
        sql = _translate_sql(query.sql, count, len(query.row_types), query.column_count)
        yield sql, list(chain.from_iterable(query.rows[start : start + count]))
        start += count


class _Connection:
    """A connection that opens on first use, and translates SQLite's errors."""

    def __init__(self, path: str) -> None:
        self._path = path
        self._connection: sqlite3.Connection | None = None

    def run_operation[T](self, access: Access, operation: Operation[T]) -> T:
        is_committing = False
        try:
            connection = self._connection or self._connect()
            try:
                if access in _BEGIN:
                    connection.execute(_BEGIN[access])
                result = self._run_queries(connection, operation)
                is_committing = access is Access.WRITE
                connection.commit()
            except BaseException:
                connection.rollback()
                raise
        except sqlite3.Error as error:
            name = getattr(error, "sqlite_errorname", "")
            if name.startswith(("SQLITE_BUSY", "SQLITE_LOCKED", "SQLITE_PROTOCOL")):
                raise StoreUnavailable(str(error)) from error
            message = f"entity store {self._path!r}: {error} ({name})"
            # A commit that could not write its pages is void. One that could not sync them may still count.
            if is_committing and name not in ("SQLITE_FULL", "SQLITE_IOERR_WRITE"):
                raise OutcomeUnknown(message) from error
            raise StateError(message) from error
        return result

    def close(self) -> None:
        if self._connection is not None:
            self._connection.close()

    def _connect(self) -> sqlite3.Connection:
        connection = sqlite3.connect(
            self._path, timeout=_BUSY_TIMEOUT, isolation_level=None, cached_statements=256
        )
        try:
            # Invalid UTF-8 in one row then fails that key alone, and not every row of the query.
            connection.text_factory = partial(str, errors="surrogateescape")
            connection.execute("PRAGMA synchronous = FULL")
            connection.execute("PRAGMA fullfsync = ON")  # on macOS, fsync alone doesn't flush the drive
            connection.execute(f"PRAGMA journal_size_limit = {_MAX_IDLE_WAL_SIZE}")
        except BaseException:
            connection.close()
            raise
        self._connection = connection
        return connection

    @staticmethod
    def _run_queries[T](connection: sqlite3.Connection, operation: Operation[T]) -> T:
        result: object = None
        while True:
            try:
                query = operation.send(result)
            except StopIteration as stop:
                value: T = stop.value
                return value
            cursors = (connection.execute(*statement) for statement in _split_query(query))
            if query.column_count:
                result = [row for cursor in cursors for row in json.loads(cursor.fetchone()[0])]
            else:
                result = sum(cursor.rowcount for cursor in cursors)


def _set_outcome[T](future: asyncio.Future[T], result: T, error: Exception | None) -> None:
    if future.done():
        return
    if error is None:
        future.set_result(result)
    else:
        future.set_exception(error)


class _Worker:
    """A daemon thread that runs functions in order. An executor would keep the process from exiting while
    the thread waits for a lock that a stopped process holds.
    """

    def __init__(self, name: str) -> None:
        self._loop = asyncio.get_running_loop()
        self._jobs: SimpleQueue[tuple[Callable[[], object], asyncio.Future[Any]] | None] = SimpleQueue()
        threading.Thread(target=self._run_jobs, name=name, daemon=True).start()

    def submit[T](self, function: Callable[[], T]) -> asyncio.Future[T]:
        """Queue `function`. Cancelling the returned future skips it, unless it has started."""
        future: asyncio.Future[T] = self._loop.create_future()
        self._jobs.put((function, future))
        return future

    def stop(self) -> None:
        self._jobs.put(None)

    def _run_jobs(self) -> None:
        while job := self._jobs.get():
            self._run_job(*job)
            del job  # or the last operation's data would stay in memory

    def _run_job(self, function: Callable[[], object], future: asyncio.Future[Any]) -> None:
        if future.cancelled():
            return
        result, error = None, None
        try:
            result = function()
        except Exception as raised:
            error = raised
        with suppress(RuntimeError):  # the event loop has been closed
            self._loop.call_soon_threadsafe(_set_outcome, future, result, error)


class MemoryDatabase(Database):
    """A private in-memory database. It does no I/O, so it runs on the event loop, and works in virtual time."""

    def __init__(self) -> None:
        self.name = ":memory:"
        self._connection = _Connection(self.name)

    async def run_once[T](self, access: Access, operation: Operation[T]) -> T:
        return self._connection.run_operation(access, operation)

    async def close(self) -> None:
        self._connection.close()


class FileDatabase(Database):
    """A database file in WAL mode, which several processes of one machine may share."""

    def __init__(self, path: Path) -> None:
        self.name = str(path)
        self.node_directory = path.with_name(f"{path.name}-nodes")
        self._write_connection = _Connection(self.name)
        self._read_connection = _Connection(self.name)
        self._writer = _Worker("uvactor-store-writer")
        self._reader = _Worker("uvactor-store-reader")
        self._lock_descriptor: int | None = None

    async def run_once[T](self, access: Access, operation: Operation[T]) -> T:
        if access is Access.WRITE or access is Access.SETUP:
            return await self._writer.submit(partial(self._run_write, access, operation))
        return await self._reader.submit(partial(self._read_connection.run_operation, access, operation))

    def run_in_reader[T](self, function: Callable[[], T]) -> asyncio.Future[T]:
        """Run the blocking `function` on the reader thread."""
        return self._reader.submit(function)

    async def enable_wal(self) -> None:
        """Switch the file to write-ahead logging, which SQLite allows only outside a transaction."""

        def set_journal_mode() -> Operation[None]:
            yield Query("PRAGMA journal_mode = WAL")

        await self.run(Access.SETUP, set_journal_mode)

    async def close(self) -> None:
        closing = [self._reader.submit(self._read_connection.close), self._writer.submit(self._close_writer)]
        self._reader.stop()
        self._writer.stop()
        await asyncio.wait(closing, timeout=_CLOSE_TIMEOUT)

    def _run_write[T](self, access: Access, operation: Operation[T]) -> T:
        with self._lock_for_writing():
            return self._write_connection.run_operation(access, operation)

    @contextmanager
    def _lock_for_writing(self) -> Iterator[None]:
        """Queue behind the other processes' writers. SQLite's own lock would be polled with sleeps."""
        if self._lock_descriptor is None:
            self.node_directory.mkdir(0o700, exist_ok=True)
            self._lock_descriptor = os.open(self.node_directory / "writer", os.O_RDWR | os.O_CREAT, 0o600)
        fcntl.flock(self._lock_descriptor, fcntl.LOCK_EX)
        try:
            yield
        finally:
            fcntl.flock(self._lock_descriptor, fcntl.LOCK_UN)

    def _close_writer(self) -> None:
        self._write_connection.close()
        if self._lock_descriptor is not None:
            os.close(self._lock_descriptor)
