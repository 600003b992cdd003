"""Group commit: the open writes of all entities share one database transaction, and so one sync."""

import asyncio
import logging
import time
from collections.abc import Callable
from typing import Final

from .._call import create_failure
from .._errors import OutcomeUnknown, StateError
from .._lease import Lease
from .._statistics import record_commit
from .._store.database import Access, Database
from .._store.records import Changes, NodeEvicted, VersionConflict, commit_changes, read_entities
from .write import Write

logger: Final = logging.getLogger("uvactor.durable")


class Committer:
    """Runs one commit at a time. Writes that arrive meanwhile form the next one, so batches grow with the load."""

    def __init__(
        self, database: Database, lease: Lease, timeout: float, on_alarm_stored: Callable[[int], None]
    ) -> None:
        self._database = database
        self._lease = lease
        self._timeout = timeout
        self._on_alarm_stored = on_alarm_stored
        self._open_writes: list[Write] = []
        self._has_open_writes = asyncio.Event()
        self._is_failing = False

    def add_write(self, write: Write) -> None:
        """Include `write` in the next commit."""
        if not self._open_writes:
            self._has_open_writes.set()
        self._open_writes.append(write)

    async def run(self) -> None:
        """Commit batches until cancelled."""
        while True:
            await self._has_open_writes.wait()
            self._has_open_writes.clear()
            writes = [write for write in self._open_writes if not write.is_done]
            self._open_writes = []
            for write in writes:
                write.activation.close_open_write()
            await self._commit_batch(writes)
            del writes

    async def _commit_batch(self, writes: list[Write]) -> None:
        """Complete or fail each of `writes`."""
        name = self._database.name
        try:
            async with asyncio.timeout(self._timeout):
                await self._store_writes(writes)
        except TimeoutError:
            message = f"entity store {name!r} did not confirm the commit in {self._timeout:g} s"
            self._fail_writes(writes, OutcomeUnknown(message))
        except NodeEvicted:
            self._lease.expires_at = 0.0
            message = f"this process was unresponsive, and another has taken over its keys in {name!r}"
            self._fail_writes(writes, OutcomeUnknown(message))
        except (StateError, OutcomeUnknown) as error:
            self._fail_writes(writes, error)
        except Exception as error:
            self._fail_writes(writes, OutcomeUnknown(f"the commit to entity store {name!r} raised {error!r}"))
        else:
            for write in writes:
                write.complete()

    async def _store_writes(self, writes: list[Write]) -> None:
        node_id = self._lease.node_id
        while writes := [write for write in writes if not write.is_done]:
            changes = Changes()
            for write in writes:
                write.add_rows(changes)
            if not changes.entities and self._lease.is_valid():
                return
            started_at = time.perf_counter()
            try:
                await self._database.run(Access.WRITE, commit_changes, node_id, changes)
            except VersionConflict:
                await self._fail_conflicting_writes([write for write in writes if write.version])
                continue
            record_commit(len(changes.entities), time.perf_counter() - started_at)
            self._is_failing = False
            if changes.alarms:
                self._on_alarm_stored(min(int(row[4] or 0) for row in changes.alarms))
            return

    async def _fail_conflicting_writes(self, writes: list[Write]) -> None:
        """Fail the writes whose row has changed, as after a commit that timed out and then succeeded."""
        writes_by_id = {
            (write.activation.shard.entity_type.name, write.activation.key): write for write in writes
        }
        for type_name, key, version, _ in await self._database.run(
            Access.READ, read_entities, list(writes_by_id)
        ):
            write = writes_by_id[type_name, key]
            if version != write.version - 1:
                message = f"{type_name} {key!r} has version {version} in the store, not {write.version - 1}"
                self._fail_writes([write], OutcomeUnknown(f"{message}; the call ran on outdated state"))

    def _fail_writes(self, writes: list[Write], error: Exception) -> None:
        if not self._is_failing:
            self._is_failing = True
            logger.error("a commit failed, and its entities will be reloaded: %s", error)
        status, result = create_failure(error.with_traceback(None))
        for write in writes:
            if not write.is_done:
                write.activation.invalidate_state(status, result)
