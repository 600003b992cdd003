"""A node's lifecycle on any transport: opening, exporting, draining and closing."""

import asyncio
import logging
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager, suppress
from functools import partial
from typing import Any, Final, overload

from msgspec.msgpack import Decoder

from uvactor import ActorStopped, ActorSystem, Ref, State, Terminated
from uvactor.lowlevel import current_actor

from ._protocol import ASK, Failure, Termination, create_name_conflict_error
from ._ref import RemoteRef
from ._rpc_client import RpcClient
from ._rpc_server import Export
from ._transport import Transport, wait_until

logger: Final = logging.getLogger("uvactor.remote")

_FLUSH_TIMEOUT: Final = 1.0
# With more, a name's probe could time out merely because the node is busy with the other exports.
_MAX_CONCURRENT_EXPORTS: Final = 100


@asynccontextmanager
async def open_cluster(
    system: ActorSystem, transport: Transport, drain_timeout: float, *, waits_for_actors: bool
) -> AsyncIterator[Cluster]:
    """Open `transport` and yield its `Cluster`. Drain it on a normal exit, and close it on any exit.

    With `waits_for_actors`, draining also waits for every actor of `system` to be idle.
    """
    if not drain_timeout >= 0:
        raise ValueError(f"drain_timeout must be a non-negative number of seconds, not {drain_timeout!r}")
    cluster = Cluster(system, transport)
    state = State.CANCELLED
    try:
        await transport.open(cluster._client, cluster._on_export_lost)
        yield cluster
        await cluster._drain_calls(drain_timeout, waits_for_actors)
        state = State.COMPLETED
    finally:
        await cluster._close_node(state)


class Cluster:
    """This node's connection to the other nodes. `connect` creates it."""

    def __init__(self, system: ActorSystem, transport: Transport) -> None:
        self._system = system
        self._transport = transport
        self._client = RpcClient(system, transport)
        # An export is starting, then active (with the watcher of its actor), then stopping.
        self._starting_exports: set[Export] = set()
        self._active_exports: dict[Export, Callable[[Terminated], None]] = {}
        self._stopping_exports: dict[Export, asyncio.Task[None]] = {}
        self._exports_by_name: dict[str, list[Export]] = {}  # in all three phases
        self._export_semaphore = asyncio.Semaphore(_MAX_CONCURRENT_EXPORTS)
        self._is_closing = False

    @overload
    def ref[R](self, name: str, *, reply: type[R]) -> RemoteRef[R]: ...
    @overload
    def ref(self, name: str, *, reply: object = ...) -> RemoteRef[Any]: ...
    def ref(self, name: str, *, reply: object = Any) -> RemoteRef[Any]:
        """Return a reference to the current or a future export of `name`, with replies decoded as `reply`."""
        return RemoteRef(self._client, name, Decoder(reply))

    async def export(self, ref: Ref[Any, Any], name: str, *, message: object, group: bool = False) -> None:
        """Make an actor or pool callable as `name` until it terminates or this node disconnects.

        Only messages that decode as the type `message` reach it. If every export of a name has
        `group=True`, each message goes to one of them.

        Raises `ValueError` if the name is invalid or in use, `ActorStopped` if the actor has terminated,
        and `ConnectionError` if the node is disconnected or the broker refuses the subscription.
        """
        if not isinstance(ref, Ref):
            raise TypeError(f"ref must be a Ref returned by spawn() or pool(), not {ref!r}")
        async with self._export_semaphore:
            while stop_tasks := self._get_stop_tasks(name):
                await asyncio.wait(stop_tasks)
            export = Export(self._system, self._transport, ref, name, Decoder(message), group)
            if ref.state is not State.RUNNING:
                raise ActorStopped(f"cannot export {name!r}: actor {ref.name!r} has terminated")
            if self._is_closing or not self._transport.is_connected:
                raise ConnectionError(f"cannot export {name!r}: this node is not connected")
            if name in self._exports_by_name and not (group and self._exports_by_name[name][0].is_group):
                raise create_name_conflict_error(name)
            self._exports_by_name.setdefault(name, []).append(export)
            self._starting_exports.add(export)
            try:
                await self._transport.add_export(export)
            except BaseException:
                self._release_name(export)
                raise
            finally:
                self._starting_exports.remove(export)
        self._active_exports[export] = partial(self._on_actor_terminated, export)
        ref.add_watcher(self._active_exports[export])

    def _get_stop_tasks(self, name: str) -> list[asyncio.Task[None]]:
        exports = self._exports_by_name.get(name, ())
        return [self._stopping_exports[export] for export in exports if export in self._stopping_exports]

    def _release_name(self, export: Export) -> None:
        self._exports_by_name[export.name].remove(export)
        if not self._exports_by_name[export.name]:
            del self._exports_by_name[export.name]

    def _on_actor_terminated(self, export: Export, terminated: Terminated) -> None:
        self._stop_export(export, terminated.state, terminated.error)

    def _on_export_lost(self, export: Export, error: BaseException | None) -> None:
        if export in self._active_exports:
            logger.error("%r is no longer exported by this node: %s", export.name, error)
            self._stop_export(export, State.FAILED, error)

    def _stop_export(self, export: Export, state: State, error: BaseException | None) -> None:
        if watcher := self._active_exports.pop(export, None):
            export.ref.remove_watcher(watcher)
            failure = None if error is None else Failure.from_exception(error)
            termination = Termination(export.id, export.is_group, state.name, failure)
            # Not `create_task`: an eager task factory could finish the task before it is registered.
            self._stopping_exports[export] = asyncio.Task(self._remove_export(export, termination))

    async def _remove_export(self, export: Export, termination: Termination) -> None:
        try:
            await self._transport.stop_accepting(export)
            export.abort_calls()
            await self._transport.remove_export(export, termination)
        finally:
            del self._stopping_exports[export]
            self._release_name(export)

    async def _drain_calls(self, timeout: float, waits_for_actors: bool) -> None:
        """Stop accepting calls, then wait for the pending calls in both directions."""
        self._is_closing = True
        try:
            async with asyncio.timeout(timeout):
                await self._wait_for_own_messages()
                await asyncio.gather(*map(self._transport.stop_accepting, self._active_exports))
                if waits_for_actors and current_actor() is None:  # an actor would wait for itself
                    await self._system.settle()
                await wait_until(self._is_idle)
        except TimeoutError:
            logger.warning(
                "disconnecting with busy actors or pending calls after drain_timeout=%s s", timeout
            )

    async def _wait_for_own_messages(self) -> None:
        """Wait until the messages that this node has sent to its own exports have arrived."""
        calls = [
            call
            for call in self._client.pending_calls.values()
            if call.name in self._exports_by_name and not call.payload.startswith(ASK)
        ]
        for call in calls:
            await wait_until(lambda: call.id not in self._client.pending_calls)  # noqa: B023
        await self._flush_transport()

    def _is_idle(self) -> bool:
        return (
            not self._client.pending_calls
            and not any(export.pending_calls for export in self._active_exports)
            and self._transport.is_idle
        )

    async def _flush_transport(self) -> None:
        with suppress(TimeoutError):
            async with asyncio.timeout(_FLUSH_TIMEOUT):
                await self._transport.flush()

    async def _close_node(self, state: State) -> None:
        self._is_closing = True
        try:
            await wait_until(lambda: not self._starting_exports)
            for export in list(self._active_exports):
                self._stop_export(export, state, None)
            await wait_until(lambda: not self._stopping_exports)
            await self._flush_transport()
        finally:
            for task in self._stopping_exports.values():
                task.cancel()
            self._client.close()
            await self._transport.close()
