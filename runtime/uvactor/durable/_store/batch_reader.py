"""Coalesces the lookups of many entities into few queries."""

import asyncio
from collections.abc import Callable, Sequence

from .database import Access, Database, Operation, Row

type RowId = tuple[str, ...]


class BatchReader:
    """Looks up rows by primary key. The lookups made while one query runs share the next one."""

    def __init__(
        self, database: Database, read_rows: Callable[[Sequence[RowId]], Operation[list[Row]]], timeout: float
    ) -> None:
        self._database = database
        self._read_rows = read_rows
        self._timeout = timeout
        self._lookups: list[tuple[RowId, asyncio.Future[Row | None]]] = []
        self._task: asyncio.Task[None] | None = None

    def read_row(self, *row_id: str) -> asyncio.Future[Row | None]:
        """Return a future of the row's columns after its primary key, or of None if there is no such row."""
        future: asyncio.Future[Row | None] = asyncio.get_running_loop().create_future()
        self._lookups.append((row_id, future))
        if self._task is None:
            self._task = asyncio.create_task(self._run_queries())
        return future

    def close(self) -> None:
        """Cancel the query in flight."""
        if self._task is not None:
            self._task.cancel()

    async def _run_queries(self) -> None:
        while self._lookups:
            lookups, self._lookups = self._lookups, []
            try:
                rows = await self._fetch_rows([row_id for row_id, _ in lookups])
            except Exception as error:
                for _, future in lookups:
                    if not future.done():
                        future.set_exception(error)
            else:
                for row_id, future in lookups:
                    if not future.done():
                        future.set_result(rows.get(row_id))
        self._task = None

    async def _fetch_rows(self, row_ids: list[RowId]) -> dict[RowId, Row]:
        try:
            async with asyncio.timeout(self._timeout):
                rows = await self._database.run(Access.READ, self._read_rows, row_ids)
        except TimeoutError:
            name = self._database.name
            raise TimeoutError(
                f"entity store {name!r} did not answer a read in {self._timeout:g} s"
            ) from None
        width = len(row_ids[0])
        return {tuple(row[:width]): row[width:] for row in rows}
