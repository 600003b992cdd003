"""Builds the report of this process, on the endpoint's thread."""

import asyncio
import heapq
import json
import os
import socket
import sys
import threading
import time
from collections.abc import Iterable, Mapping
from concurrent.futures import Future
from contextlib import ExitStack, suppress
from typing import TYPE_CHECKING

import msgspec

from .._core.execution.stacks import StackFrame, get_thread_stack
from .._snapshot import ActorInfo, Snapshot
from . import address
from .report import ActorReport, ProcessReport, SystemReport

if TYPE_CHECKING:
    from .endpoint import OpenSystem

# An event loop that does not run a callback within this many seconds is reported as blocked.
_LOOP_TIMEOUT = 1.0
# The child of a process actor cannot answer while one of its calls holds the GIL.
_CHILD_TIMEOUT = 0.5
_MAX_CHAIN_LENGTH = 10
_MAX_STACK_DEPTH = 30
_ASYNCIO_DIRECTORY = os.path.dirname(asyncio.__file__) + os.sep


def create_encoded_report(systems: Iterable[OpenSystem], max_actors: int) -> bytes:
    """Return the `ProcessReport` of `systems` as JSON, with the `max_actors` most loaded actors of each."""
    # All loops are asked first, so that the timeouts of blocked ones overlap.
    requests = [_SnapshotRequest(system) for system in systems]
    deadline = time.monotonic() + _LOOP_TIMEOUT
    report = ProcessReport(
        os.getpid(), tuple(request.create_report(deadline, max_actors) for request in requests)
    )
    return json.dumps(msgspec.to_builtins(report)).encode()  # unlike msgspec, json encodes a lone surrogate


class _SnapshotRequest:
    """Takes a snapshot on the system's loop, where it is consistent, or on this thread if that loop is blocked."""

    def __init__(self, system: OpenSystem) -> None:
        self._system = system
        self._has_started = threading.Event()
        self._snapshot: Future[Snapshot] = Future()
        with suppress(RuntimeError):  # the loop was closed without closing the system
            system.loop.call_soon_threadsafe(self._capture_on_loop)

    def create_report(self, deadline: float, max_actors: int) -> SystemReport:
        """Wait for the loop until `deadline`, and return the system's report."""
        self._has_started.wait(deadline - time.monotonic())
        is_blocked = self._snapshot.cancel()  # fails once the loop has started the callback
        loop_stack = get_thread_stack(sys._current_frames().get(self._system.thread_id)) if is_blocked else ()
        snapshot = self._system.capture_snapshot() if is_blocked else self._snapshot.result()
        actors = {actor.name: actor for actor in snapshot}
        return SystemReport(
            actor_count=len(actors),
            dead_letters=snapshot.dead_letters,
            restarts=snapshot.restarts,
            is_loop_blocked=is_blocked,
            blocking_actor=next((actor.name for actor in actors.values() if actor.running), None),
            loop_stack=_trim_stack(loop_stack),
            actors=_select_actors(actors, max_actors),
        )

    def _capture_on_loop(self) -> None:
        if self._snapshot.set_running_or_notify_cancel():
            self._has_started.set()
            try:
                self._snapshot.set_result(self._system.capture_snapshot())
            except BaseException as error:
                self._snapshot.set_exception(error)
                raise


def _get_load(actor: ActorInfo) -> tuple[bool, int, float, int]:
    return actor.running, actor.queued, actor.handler_seconds or 0.0, actor.handled


def _select_actors(actors: Mapping[str, ActorInfo], max_actors: int) -> tuple[ActorReport, ...]:
    """Return reports of the `max_actors` most loaded actors, followed by those that end their wait chains."""
    chains = _WaitChains(actors)
    selected = {actor.name: actor for actor in heapq.nlargest(max_actors, actors.values(), key=_get_load)}
    for name in list(selected):
        if (chain := chains.get_chain(name)) and chain[-1] in actors:
            selected.setdefault(chain[-1], actors[chain[-1]])
    child_stacks = _fetch_child_stacks(
        [actor.pid for actor in selected.values() if actor.pid is not None and actor.busy]
    )
    return tuple(
        ActorReport(
            name=actor.name,
            state=actor.state.value,
            queued=actor.queued,
            handled=actor.handled,
            restarts=actor.restarts,
            running=actor.running,
            handler_seconds=actor.handler_seconds,
            message_type=actor.message_type,
            waiting_for=actor.waiting_for,
            stack=_trim_stack(child_stacks.get(actor.pid, actor.stack)),
            pid=actor.pid,
            wait_chain=chains.get_chain(actor.name),
        )
        for actor in selected.values()
    )


def _fetch_child_stacks(pids: list[int]) -> dict[int | None, tuple[StackFrame, ...]]:
    """Return the handler's stack of each process actor in `pids` that answers within `_CHILD_TIMEOUT`."""
    stacks: dict[int | None, tuple[StackFrame, ...]] = {}
    connections = {}
    with ExitStack() as resources:
        for pid in pids:  # All children are asked first, so that the timeouts overlap.
            with suppress(OSError):
                connection = resources.enter_context(socket.socket(socket.AF_UNIX))
                connection.setblocking(False)
                connection.connect(address.get_socket_address(pid, "stack"))
                if address.is_trusted_peer(connection, pid):
                    connections[pid] = connection
        deadline = time.monotonic() + _CHILD_TIMEOUT
        for pid, connection in connections.items():
            connection.settimeout(max(deadline - time.monotonic(), 0.001))
            with suppress(OSError, ValueError), connection.makefile("rb") as reader:
                stacks[pid] = tuple(StackFrame(**frame) for frame in json.loads(reader.read()))
    return stacks


class _WaitChains:
    """Follows waits from actor to actor. Each chain is computed once, so the total time is linear."""

    def __init__(self, actors: Mapping[str, ActorInfo]) -> None:
        self._actors = actors
        self._chains: dict[str, tuple[str, ...]] = {}

    def get_chain(self, name: str) -> tuple[str, ...]:
        """Return the names along the chain of waits that starts at actor `name`, without that name itself."""
        path: list[tuple[str, str]] = []
        current_name = name
        while current_name not in self._chains:
            self._chains[current_name] = ()  # final for the last actor, and ends the walk in a cycle
            if (target := self._choose_target(current_name)) is not None:
                path.append((current_name, target))
                current_name = target
        for waiter, target in reversed(path):
            chain = (target, *self._chains[target])
            if len(chain) > _MAX_CHAIN_LENGTH:
                chain = (*chain[: _MAX_CHAIN_LENGTH - 2], "...", chain[-1])
            self._chains[waiter] = chain
        return self._chains[name]

    def _choose_target(self, name: str) -> str | None:
        """Return the actor that `name` waits for; of several, the one that has been in its handler the longest."""
        waits = self._actors[name].waiting_for if name in self._actors else ()
        return max((wait.actor for wait in waits), key=self._get_handler_seconds, default=None)

    def _get_handler_seconds(self, name: str) -> float:
        actor = self._actors.get(name)
        return (actor and actor.handler_seconds) or 0.0


def _trim_stack(stack: tuple[StackFrame, ...]) -> tuple[StackFrame, ...]:
    """Return the innermost frames of `stack` outside asyncio, so that the last one is the handler's own wait."""
    frames = tuple(frame for frame in stack if not frame.filename.startswith(_ASYNCIO_DIRECTORY))
    return frames[-_MAX_STACK_DEPTH:]
