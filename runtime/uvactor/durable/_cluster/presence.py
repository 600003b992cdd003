"""Heartbeats, by which nodes tell a running node from a silent or a dead one."""

import fcntl
import os
from collections.abc import Collection
from functools import partial
from typing import Protocol

from .._store.database import Access, Database
from .._store.membership import NodeRow, exchange_heartbeats
from .._store.sqlite import FileDatabase


class Presence(Protocol):
    """Sends this node's heartbeat, and reads those of the others."""

    heartbeat_interval: float
    silence_timeout: float  # after which a node is suspected

    async def exchange_heartbeats(
        self, node_id: int | None, nodes: Collection[NodeRow]
    ) -> dict[int, int | None]:
        """Send a heartbeat unless `node_id` is None. Return a value per node that changes with each of its
        heartbeats, or None if its process has provably exited.
        """

    def close(self) -> None:
        """Release what marks this node as running."""


class FilePresence:
    """For SQLite. A node locks a file, which the kernel unlocks when it exits, and sets its modification time.

    That works across containers that share the store's volume, and needs no free disk space.
    """

    heartbeat_interval = 0.2
    silence_timeout = 5.0

    def __init__(self, database: FileDatabase, address: str) -> None:
        self._database = database
        self._path = database.node_directory / f"{address}.lock"
        self._descriptor = os.open(self._path, os.O_RDWR | os.O_CREAT, 0o600)
        fcntl.flock(self._descriptor, fcntl.LOCK_EX)

    async def exchange_heartbeats(
        self, node_id: int | None, nodes: Collection[NodeRow]
    ) -> dict[int, int | None]:
        return await self._database.run_in_reader(partial(self._touch_and_probe, list(nodes)))

    def close(self) -> None:
        self._path.unlink(missing_ok=True)
        os.close(self._descriptor)

    def _touch_and_probe(self, nodes: list[NodeRow]) -> dict[int, int | None]:
        os.utime(self._path)
        return {node.node_id: probe_lock_file(self._database, node.address) for node in nodes}


def probe_lock_file(database: FileDatabase, address: str) -> int | None:
    """Return the time of the last heartbeat at `address`. If its process has exited, delete its files instead."""
    try:
        with (database.node_directory / f"{address}.lock").open("rb") as file:
            try:
                fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
            except BlockingIOError:
                return os.fstat(file.fileno()).st_mtime_ns
    except FileNotFoundError:
        return None
    for path in database.node_directory.glob(f"{address}*"):
        path.unlink(missing_ok=True)
    return None


class TablePresence:
    """For PostgreSQL. A node increments a counter in its row. Nothing proves that a process has exited."""

    heartbeat_interval = 0.5
    silence_timeout = 3.5

    def __init__(self, database: Database) -> None:
        self._database = database

    async def exchange_heartbeats(
        self, node_id: int | None, nodes: Collection[NodeRow]
    ) -> dict[int, int | None]:
        return {**await self._database.run_once(Access.READ, exchange_heartbeats(node_id))}

    def close(self) -> None:
        pass
