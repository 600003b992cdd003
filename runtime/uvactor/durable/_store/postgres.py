"""The PostgreSQL driver. It keeps no session state, so it also works through a transaction pooler."""

import asyncio
from functools import cache
from typing import Final
from urllib.parse import urlsplit

import asyncpg

from .._errors import OutcomeUnknown, StateError
from .database import Access, Database, Operation, Query, StoreUnavailable

_MAX_CONNECTIONS: Final = 8
_CONNECT_TIMEOUT: Final = 5.0
_STATEMENT_TIMEOUT: Final = 30.0
_ARRAY_TYPES: Final = {"t": "text[]", "i": "bigint[]"}
_BEGIN: Final = {
    Access.SNAPSHOT: "BEGIN ISOLATION LEVEL REPEATABLE READ READ ONLY",
    # The timeout releases the row locks of a node that is stopped or partitioned inside a transaction.
    Access.WRITE: "BEGIN ISOLATION LEVEL READ COMMITTED; SET LOCAL idle_in_transaction_session_timeout = '5s'",
}
# SQLSTATE prefixes: connection lost, transaction rolled back, too many connections, shutdown or start-up,
# idle transaction ended, and a standby that is not yet promoted.
_TRANSIENT_STATES: Final = ("08", "40", "53300", "57", "25P03", "25006")


@cache
def _translate_sql(sql: str, row_types: str) -> str:
    """Return PostgreSQL's form of a query's `sql`. Input rows are passed as one array per column."""
    columns = ", ".join(
        f"unnest(${number}::{_ARRAY_TYPES[letter]}) AS column{number}"
        for number, letter in enumerate(row_types, 1)
    )
    return sql.format(
        rows=f"(SELECT {columns})", text='TEXT COLLATE "C"', table_options="", lock_row="FOR KEY SHARE"
    )


class PostgresDatabase(Database):
    """A few connections, opened on demand. One that sees an error or a cancellation is discarded."""

    def __init__(self, url: str) -> None:
        parts = urlsplit(url)
        self.name = f"{parts.scheme}://{parts.netloc.rpartition('@')[2]}{parts.path}"
        self._url = url
        self._idle_connections: list[asyncpg.Connection] = []
        self._connection_slots = asyncio.Semaphore(_MAX_CONNECTIONS)

    async def run_once[T](self, access: Access, operation: Operation[T]) -> T:
        connection = None
        is_committing = False
        try:
            async with self._connection_slots:
                connection = self._idle_connections.pop() if self._idle_connections else await self._connect()
                if access is not Access.READ:
                    await connection.execute(_BEGIN[access])
                result = await self._run_queries(connection, operation)
                if access is not Access.READ:
                    is_committing = access is Access.WRITE
                    await connection.execute("COMMIT")
                self._idle_connections.append(connection)
                connection = None
                return result
        except (OSError, asyncpg.PostgresError, asyncpg.InterfaceError, asyncpg.InternalClientError) as error:
            message = f"entity store {self.name!r}: {str(error) or type(error).__name__}"
            if is_committing:
                raise OutcomeUnknown(f"{message}; the commit was not confirmed") from error
            if isinstance(error, asyncpg.PostgresError) and not error.sqlstate.startswith(_TRANSIENT_STATES):
                raise StateError(message) from error
            raise StoreUnavailable(message) from error
        finally:
            if connection is not None:
                connection.terminate()

    async def close(self) -> None:
        while self._idle_connections:
            self._idle_connections.pop().terminate()

    async def _connect(self) -> asyncpg.Connection:
        return await asyncpg.connect(self._url, timeout=_CONNECT_TIMEOUT, command_timeout=_STATEMENT_TIMEOUT)

    async def _run_queries[T](self, connection: asyncpg.Connection, operation: Operation[T]) -> T:
        result: object = None
        while True:
            try:
                query = operation.send(result)
            except StopIteration as stop:
                value: T = stop.value
                return value
            result = await self._run_query(connection, query)

    @staticmethod
    async def _run_query(connection: asyncpg.Connection, query: Query) -> object:
        if query.row_types and not query.rows:
            return [] if query.column_count else 0
        sql = _translate_sql(query.sql, query.row_types)
        arguments = zip(*query.rows, strict=True) if query.row_types else query.parameters
        if query.column_count:
            return await connection.fetch(sql, *arguments)
        row_count = (await connection.execute(sql, *arguments)).rpartition(" ")[2]  # of "INSERT 0 5"
        return int(row_count) if row_count.isdecimal() else 0
