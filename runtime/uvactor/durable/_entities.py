"""`open_entities` and the `Entities` object that it yields."""

import os
from collections.abc import AsyncIterator, Iterable
from contextlib import AbstractAsyncContextManager, AsyncExitStack, asynccontextmanager
from typing import Any, Final

from uvactor import ActorSystem
from uvactor.remote import Cluster
from uvactor.remote.lowlevel import connect_ipc, get_max_message_size

from ._entity import Entity
from ._entity_type import EntityType
from ._node import Node
from ._proxy import Proxy, create_proxy_class
from ._settings import Settings, check_timeout
from ._store.location import MEMORY, is_postgres_url, open_database
from ._store.records import read_keys
from ._store.sqlite import FileDatabase
from ._target import Target

_MAX_MESSAGE_SIZE: Final = 16 * 2**20
_ENVELOPE_SIZE: Final = 4096  # reserved for the names and keys around a payload
_KEY_PAGE_SIZE: Final = 1000


class Entities:
    """The entities of one store. `open_entities` creates it."""

    def __init__(self, node: Node, entity_types: Iterable[EntityType]) -> None:
        self._node = node
        self._proxy_classes: dict[type, tuple[type[Proxy], float]] = {}
        for entity_type in entity_types:
            self._add_proxy_class(entity_type)

    def get_proxy[E: Entity[Any]](
        self, cls: type[E], key: str, idempotency_key: str | None = None, timeout: float | None = None
    ) -> E:
        """Return an object whose methods call the entity of class `cls` with `key`, wherever it runs.

        With `idempotency_key`, a call is retried after a failure and takes effect once: a repeat within 24
        hours gets the first result. `timeout` replaces the default timeout of each call, in seconds.
        """
        proxy_class, default_timeout = self._proxy_classes.get(cls) or self._add_foreign_type(cls)
        if timeout is not None:
            check_timeout("timeout", timeout)
        proxy = proxy_class()
        proxy._target = Target(self._node.host, key, idempotency_key, timeout or default_timeout)
        return proxy  # type: ignore[return-value]  # it has the methods of `cls`

    def subscribe_events(
        self, cls: type[Entity[Any]], key: str
    ) -> AbstractAsyncContextManager[AsyncIterator[Any]]:
        """Subscribe to an entity's events for the length of an `async with`, which yields an async iterator.

        It gets every event that commits after the block is entered, in order, or raises `SubscriptionLost`.
        """
        self.get_proxy(cls, key)  # validates both
        return self._node.subscriber.subscribe(cls.type_name, key)

    async def list_keys(self, cls: type[Entity[Any]]) -> AsyncIterator[str]:
        """Yield the keys of `cls` that have stored state, in order of code points, without activating them."""
        last_key = ""
        while keys := await self._node.read_store(read_keys, cls.type_name, last_key, _KEY_PAGE_SIZE):
            for last_key in keys:
                yield last_key

    def _add_proxy_class(self, entity_type: EntityType) -> tuple[type[Proxy], float]:
        node = self._node
        timeout = entity_type.cls.call_timeout or node.settings.call_timeout
        check_timeout(f"{entity_type.name}.call_timeout", timeout)
        entry = self._proxy_classes[entity_type.cls] = (
            create_proxy_class(entity_type, node.router),
            timeout,
        )
        return entry

    def _add_foreign_type(self, cls: type[Entity[Any]]) -> tuple[type[Proxy], float]:
        """Prepare for calls to a class that only other processes host."""
        entity_type = EntityType(cls)
        if entity_type.name not in self._node.membership.view.shards:
            raise ValueError(
                f"no process hosts {entity_type.name}; add it to the entity_types of open_entities"
            )
        return self._add_proxy_class(entity_type)


def _collect_entity_types(classes: Iterable[type[Entity[Any]]]) -> dict[str, EntityType]:
    """Return `classes` and their companions, checked, by type name."""
    if isinstance(classes, type):
        raise TypeError(f"entity_types must be a list of classes, such as [{classes.__name__}]")
    entity_types: dict[str, EntityType] = {}
    pending = list(classes)
    while pending:
        entity_type = EntityType(pending.pop(0))
        if (known := entity_types.setdefault(entity_type.name, entity_type)) is entity_type:
            pending += entity_type.cls.companion_types
        elif known.cls is not entity_type.cls:
            raise ValueError(f"{known.cls!r} and {entity_type.cls!r} have the same type_name {known.name!r}")
    return entity_types


@asynccontextmanager
async def open_entities(
    system: ActorSystem,
    entity_types: Iterable[type[Entity[Any]]],
    *,
    store: str | os.PathLike[str],
    cluster: Cluster | None = None,
    idle_timeout: float = 60,
    max_active: int = 100_000,
    call_timeout: float = 30,
    dependencies: object = None,
    client_only: bool = False,
) -> AsyncIterator[Entities]:
    """Open a store and host `entity_types` in `system`, for the length of an `async with`.

    Every process that opens the same store shares its entities. Leaving the block finishes the running calls
    and hands this process's keys to the others.

    store: the path of an SQLite file, which is created if missing; ":memory:"; or a postgresql:// URL.
    cluster: with PostgreSQL, the NATS connection from `uvactor.remote.connect` that carries the calls.
    idle_timeout: the seconds without a call after which an entity is deactivated.
    max_active: the number of active entities above which the least recently used is deactivated.
    call_timeout: the default timeout of a call, in seconds.
    dependencies: any object, which entities get as `self.dependencies`.
    client_only: call the entities that other processes host, and host none.

    Raises `StateError` if the store can't be opened, and `TypeError` if a class can't work as an entity.
    """
    if is_postgres_url(store) and cluster is None:
        raise ValueError(
            "a postgresql:// store needs cluster=, from uvactor.remote.connect, to carry the calls"
        )
    if cluster is not None and not is_postgres_url(store):
        raise ValueError(
            "cluster= is for a postgresql:// store; the processes that share a file need no broker"
        )
    if client_only and store == MEMORY:
        raise ValueError(f"client_only=True needs a store that other processes can open, not {MEMORY!r}")
    known_types = _collect_entity_types(entity_types)
    transport_limit = _MAX_MESSAGE_SIZE if cluster is None else get_max_message_size(cluster) - _ENVELOPE_SIZE
    settings = Settings(
        hosted_types={} if client_only else known_types,
        is_shared=store != MEMORY,
        idle_timeout=idle_timeout,
        max_active=max_active,
        call_timeout=call_timeout,
        max_message_size=min(transport_limit, _MAX_MESSAGE_SIZE),
        dependencies=dependencies,
    )
    async with AsyncExitStack() as stack:
        database = await stack.enter_async_context(open_database(store, may_create=True))
        if isinstance(database, FileDatabase):
            cluster = await stack.enter_async_context(connect_ipc(system, database.node_directory))
        node = Node(database, cluster, settings)
        node.host.entities = entities = Entities(node, known_types.values())
        async with node.run(system):
            yield entities
