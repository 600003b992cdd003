"""The entry points, each of which combines the RPC layer with one transport."""

import os
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager

from uvactor import ActorSystem
from uvactor.extras import require

from ._cluster import Cluster, open_cluster
from ._ipc.transport import IpcTransport
lazy from ._nats.transport import NatsTransport


@asynccontextmanager
async def connect(
    system: ActorSystem,
    servers: str | Sequence[str] = "nats://127.0.0.1:4222",
    *,
    dead_after: float = 5.0,
    drain_timeout: float = 30.0,
    **options: object,
) -> AsyncIterator[Cluster]:
    """Connect `system` to a NATS server or cluster for the duration of an `async with` block.

    `servers` is a URL, several URLs separated by commas, or a list. The failure of another node is detected
    within `dead_after` seconds. A normal exit waits up to `drain_timeout` seconds for the system's actors to
    be idle and for pending calls in both directions. `options`, such as `user`, `password`, `token`,
    `user_credentials` and `tls`, are passed to nats-py.

    Raises `ConnectionError` if no server accepts the connection. A connection that is lost later is
    re-established.
    """
    require("nats", "nats")
    transport = NatsTransport(servers, dead_after, options)
    async with open_cluster(system, transport, drain_timeout, waits_for_actors=True) as cluster:
        yield cluster


@asynccontextmanager
async def connect_ipc(
    system: ActorSystem, directory: str | os.PathLike[str], *, drain_timeout: float = 30.0
) -> AsyncIterator[Cluster]:
    """Connect `system` to the processes of the same user that share `directory`, through Unix sockets.

    Each export listens on one socket in `directory`, which is created with mode 0700 if it is missing.
    `group=True` is not supported, and a frozen process is not detected. A normal exit waits up to
    `drain_timeout` seconds for pending calls in both directions, but not for the system's actors.

    Raises `PermissionError` if `directory` belongs to another user, or if other users can access it and it
    contains anything but sockets.
    """
    async with open_cluster(
        system, IpcTransport(directory), drain_timeout, waits_for_actors=False
    ) as cluster:
        yield cluster
