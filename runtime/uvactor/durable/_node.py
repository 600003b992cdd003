"""One process's part in a store: it connects the components, starts them and shuts them down in order."""

import asyncio
import contextvars
import itertools
import logging
import secrets
from collections.abc import AsyncIterator, Callable, Coroutine
from contextlib import asynccontextmanager, suppress
from typing import Final

from uvactor import Actor, ActorError, ActorStopped, ActorSystem, Context, Ref, Terminated
from uvactor.remote import Cluster
from uvactor.remote.lowlevel import is_connected

from ._call import Call
from ._cluster.endpoint import EntityEndpoint
from ._cluster.membership import Membership
from ._cluster.peers import Peers
from ._cluster.placement import Placement
from ._cluster.presence import FilePresence, Presence, TablePresence
from ._cluster.protocol import Message
from ._cluster.router import Router
from ._cluster.router_async import send_call
from ._errors import StateError
from ._events.publisher import Publisher
from ._events.subscriber import Subscriber
from ._hosting.activation import CURRENT_ACTIVATION, Activation
from ._hosting.actor import EntityActor
from ._hosting.alarms import AlarmScheduler
from ._hosting.committer import Committer
from ._hosting.host import Host
from ._lease import Lease
from ._settings import Settings
from ._store.database import Access, Database, Operation
from ._store.membership import View
from ._store.records import purge_expired_rows
from ._store.sqlite import FileDatabase

logger: Final = logging.getLogger("uvactor.durable")

_SHARED_PURGE_INTERVAL: Final = 60.0
_PRIVATE_PURGE_INTERVAL: Final = 12 * 3600.0  # long, as each purge slows a test on the virtual clock
_JOIN_TIMEOUT: Final = 30.0
_INTERRUPTED_DRAIN_TIMEOUT: Final = 5.0  # after a cancellation or Ctrl-C; a second one ends the wait
_MAX_KEY_LENGTH_IN_NAME: Final = 60
# A shared store is also read at this interval, which covers a step of the system clock.
_SHARED_ALARM_INTERVAL_MS: Final = 5000
_PRIVATE_ALARM_INTERVAL_MS: Final = 365 * 24 * 3600 * 1000
_actor_numbers: Final = itertools.count(1)


class EntitySupervisor(Actor[None, Context[None]]):
    """The parent of a node's actors. It replies with its context, in which they are spawned."""

    def receive(self, message: None) -> Context[None]:
        return self.context


class Node:
    """The components of one `open_entities` block."""

    def __init__(self, database: Database, cluster: Cluster | None, settings: Settings) -> None:
        self.settings = settings
        self._database = database
        self._cluster = cluster
        self._address = f"entities-{secrets.token_hex(8)}"
        self._tasks: set[asyncio.Task[None]] = set()
        self._task_context = contextvars.copy_context()  # so that no task inherits a request's variables
        self._task_context.run(CURRENT_ACTIVATION.set, None)
        self._actor_classes = {name: type(name, (EntityActor,), {}) for name in settings.hosted_types}

        lease = Lease()
        self.host = Host(database, lease, settings)
        self._peers = Peers(cluster)
        self.membership = Membership(
            database,
            lease,
            self._address,
            list(settings.hosted_types),
            is_reachable=lambda: cluster is None or is_connected(cluster),
            on_view=self._apply_view,
            on_evicted=self._handle_eviction,
        )
        self.router = Router(self.host, self._peers, self.membership.request_refresh)
        self.subscriber = Subscriber(lease, self._send_subscription_call, self._start_task)
        self._placement = Placement(self.host, self.membership, settings.hosted_types)
        alarm_interval_ms = _SHARED_ALARM_INTERVAL_MS if settings.is_shared else _PRIVATE_ALARM_INTERVAL_MS
        self._alarms = AlarmScheduler(database, self.host, alarm_interval_ms)
        self.host.committer = Committer(database, lease, settings.store_timeout, self._alarms.schedule_read)
        self.host.publisher = Publisher(self.host, self._peers, self.subscriber.receive_event)

    @asynccontextmanager
    async def run(self, system: ActorSystem) -> AsyncIterator[None]:
        """Be a member of the store for the length of an `async with`."""
        presence = self._create_presence()
        supervisor = system.spawn(EntitySupervisor, name=f"entities:{self._address[-16:]}")
        drain_timeout = min(self.settings.call_timeout, _INTERRUPTED_DRAIN_TIMEOUT)
        try:
            await self._start_actors(supervisor)
            await self._join_store(presence)
            try:
                yield
            except Exception, SystemExit:
                drain_timeout = self.settings.call_timeout
                raise
            drain_timeout = self.settings.call_timeout
        finally:
            try:
                await self._leave_store(drain_timeout)
            finally:
                await self._close(supervisor, presence)

    async def read_store[T, *Args](self, create: Callable[[*Args], Operation[T]], *args: *Args) -> T:
        """Run a read operation, within the call timeout."""
        self._check_open()
        async with asyncio.timeout(self.settings.call_timeout):
            return await self._database.run(Access.READ, create, *args)

    def _check_open(self) -> None:
        if self.host.is_closed:
            raise ActorStopped(
                f"entity store {self._database.name!r} is closed: its `open_entities` block was left"
            )

    def _create_presence(self) -> Presence | None:
        if isinstance(self._database, FileDatabase):
            return FilePresence(self._database, self._address)
        return TablePresence(self._database) if self.settings.is_shared else None

    async def _start_actors(self, supervisor: Ref[None, Context[None]]) -> None:
        scope = await supervisor.ask(None)

        def spawn_actor(activation: Activation) -> object:
            type_name = activation.shard.entity_type.name
            name = f"{type_name}:{activation.key[:_MAX_KEY_LENGTH_IN_NAME]!r}-{next(_actor_numbers)}"
            return scope.spawn(self._actor_classes[type_name], activation, name=name, on_failure="resume")

        self.host.spawn_actor = spawn_actor
        supervisor.add_watcher(self._handle_termination)
        if self._cluster is not None:
            arguments = self.host, self.subscriber.receive_delivery, self.membership.request_refresh
            endpoint = scope.spawn(EntityEndpoint, *arguments, on_failure="resume")
            await self._cluster.export(endpoint, self._address, message=Message)

    async def _join_store(self, presence: Presence | None) -> None:
        try:
            async with asyncio.timeout(_JOIN_TIMEOUT):
                await self.membership.join(presence)
        except TimeoutError:
            raise StateError(
                f"entity store {self._database.name!r} was locked for {_JOIN_TIMEOUT:g} s"
            ) from None
        if presence is not None:
            self._start_task(lambda: self.membership.run(presence))
        if self.settings.hosted_types:
            for run in (
                self.host.committer.run,
                self._placement.run,
                self._alarms.run,
                self._purge_periodically,
            ):
                self._start_task(run)

    async def _leave_store(self, drain_timeout: float) -> None:
        is_graceful = not self.host.is_closed  # it is closed if the actors were killed
        try:
            if is_graceful:
                await self._placement.drain_for_exit(drain_timeout)
        finally:
            self.membership.stop_changes()
            await self._placement.leave_store()
        if is_graceful and self.settings.hosted_types and self.membership.view.nodes:
            # Keep redirecting until the other nodes have read the view, so that none loses a call to the close.
            await asyncio.sleep(1.5 * self.membership.heartbeat_interval)

    async def _close(self, supervisor: Ref[None, Context[None]], presence: Presence | None) -> None:
        self._stop_components()
        try:
            await supervisor.kill()
            if self._tasks:
                await asyncio.wait(self._tasks)
        finally:
            if presence is not None:
                presence.close()

    def _stop_components(self) -> None:
        self.host.close()
        self.router.close()
        self.host.publisher.close_outboxes()
        self.subscriber.close_feeds("the `open_entities` block was left")
        for task in self._tasks:
            task.cancel()

    def _handle_termination(self, terminated: Terminated) -> None:
        self._stop_components()

    def _apply_view(self, view: View) -> None:
        self._peers.apply_view(view)
        self._placement.apply_view(view)
        self.host.publisher.remove_departed_nodes(view)
        self.subscriber.apply_view(view)
        self.router.apply_view(view)
        self._alarms.schedule_read(0)

    def _handle_eviction(self) -> None:
        if self.host.is_closed:
            return
        reason = f"this process was unresponsive, and others took over its keys in {self._database.name!r}"
        logger.warning("%s; it joins again", reason)
        self.host.abandon_shards(reason)
        self.host.publisher.close_outboxes()
        self.subscriber.close_feeds(reason)

    async def _send_subscription_call(self, call: Call) -> bytes:
        call.timeout = float(self.settings.call_timeout)
        return await send_call(self.router, call, bytes)

    async def _purge_periodically(self) -> None:
        while True:
            await asyncio.sleep(
                _SHARED_PURGE_INTERVAL if self.settings.is_shared else _PRIVATE_PURGE_INTERVAL
            )
            with suppress(ActorError):  # the commits report a store that is failing
                while await self._database.run(Access.WRITE, purge_expired_rows, self.host.get_time_ms()):
                    await asyncio.sleep(0)

    def _start_task(self, run: Callable[[], Coroutine[None, None, None]]) -> None:
        self._check_open()
        task = asyncio.create_task(run(), context=self._task_context.copy())
        self._tasks.add(task)
        task.add_done_callback(self._handle_task_exit)

    def _handle_task_exit(self, task: asyncio.Task[None]) -> None:
        self._tasks.remove(task)
        if not task.cancelled() and (error := task.exception()) is not None:
            logger.critical(
                "closing entity store %r after an internal error", self._database.name, exc_info=error
            )
            self._stop_components()
