"""The interface between the store's operations and the two database drivers."""

import asyncio
import enum
from abc import ABC, abstractmethod
from collections.abc import Callable, Generator, Sequence
from typing import Any, Final, NamedTuple

_RETRY_DELAY: Final = 0.1

type Value = str | int | None
type Row = Sequence[Any]


class Query(NamedTuple):
    """One SQL statement, in the subset that SQLite and PostgreSQL share.

    `sql` has either `$1`-style `parameters`, or a `{rows}` table expression that stands for `rows`, with the
    columns `column1`, `column2` and so on. All values are text, 64-bit integers or NULL.
    """

    sql: str
    parameters: Sequence[Value] = ()
    rows: Sequence[Sequence[Value]] = ()
    row_types: str = ""  # one letter per column of `rows`: "t" for text, "i" for integer
    column_count: int = 0  # of a SELECT, whose result is its rows; any other result is the changed row count


type Operation[T] = Generator[Query, Any, T]


class Access(enum.Enum):
    """The transaction that an operation needs."""

    READ = enum.auto()  # none: each query sees the latest commit
    SNAPSHOT = enum.auto()  # all queries see the same commit
    WRITE = enum.auto()  # atomic, and synced to disk before it returns
    SETUP = enum.auto()  # none, but it changes the file; only for SQLite


class StoreUnavailable(Exception):
    """The database is unreachable or locked, and the operation certainly had no effect."""


class Database(ABC):
    """Runs operations. Besides their own exceptions, it raises `StateError` if the database refused one,
    and `OutcomeUnknown` if a write may have committed. A write that is cancelled may also have committed.
    """

    name: str  # for messages; never contains a password

    @abstractmethod
    async def run_once[T](self, access: Access, operation: Operation[T]) -> T:
        """Run `operation` and return its result, or raise `StoreUnavailable`."""

    @abstractmethod
    async def close(self) -> None:
        """Close all connections."""

    async def run[T, *Args](self, access: Access, create: Callable[[*Args], Operation[T]], *args: *Args) -> T:
        """Run the operation `create(*args)`, retrying for as long as the database is unavailable."""
        while True:
            try:
                return await self.run_once(access, create(*args))
            except StoreUnavailable:
                await asyncio.sleep(_RETRY_DELAY)
