"""The parent process of `--workers` and `--reload`: its table of workers, and its start-up and shutdown."""

import asyncio
import itertools
import logging
import socket
from collections.abc import Awaitable, Callable
from contextlib import AsyncExitStack, ExitStack
from dataclasses import dataclass, field

import uvactor

from .._options import Options
from .._process.config import Config
from .._process.environment import create_server_options
from .._process.signals import ShutdownController, exit_immediately
from .._transport.sockets import raise_descriptor_limit
from . import channel
from .accept_balancer import FIRST_COUNTER_INDEX
from .handle import KILL_MARGIN, WorkerHandle
from .shared_sockets import SharedSockets
lazy from .metrics import serve_worker_metrics

log = logging.getLogger("uvactor.servers")

# Starts and replaces workers until it is cancelled.
type Policy = Callable[[WorkerManager], Awaitable[None]]

# The other workers take over the new connections of a worker whose loop has been blocked for this many seconds.
_UNRESPONSIVE_TIMEOUT = 2.0


@dataclass(eq=False)
class Slot:
    """An entry of the worker table. Its index, which labels the metrics, and its sockets outlive each worker."""

    index: int
    sockets: list[socket.socket]
    worker: WorkerHandle | None = None  # None before the first worker is ready, and after scaling down
    restart_count: int = 0
    lock: asyncio.Lock = field(default_factory=asyncio.Lock)  # held while a replacement starts


class WorkerManager:
    """Starts worker processes, and ensures that a responsive worker accepts from every socket."""

    def __init__(self, config: Config, sockets: SharedSockets) -> None:
        self.config = config
        self.slots: list[Slot] = []
        self.workers: set[WorkerHandle] = set()  # every running process, including starting and retiring ones
        # False at start-up, when the first worker to be ready would otherwise get all the early connections.
        self.is_lending_enabled = False
        self._sockets = sockets

    def add_slot(self) -> Slot:
        """Append a slot without a worker and return it."""
        self.slots.append(Slot(len(self.slots), self._sockets.create_slot_sockets()))
        self.assign_sockets()
        return self.slots[-1]

    def start_worker(self, slot: Slot) -> WorkerHandle:
        """Start a process on the sockets of `slot` and return its handle. The caller sets `slot.worker`."""
        used_indexes = {worker.counter_index for worker in self.workers}
        counter_index = next(
            index for index in itertools.count(FIRST_COUNTER_INDEX) if index not in used_indexes
        )
        descriptors = [sock.fileno() for sock in slot.sockets]
        start = channel.StartWorker(self.config, descriptors, self._sockets.counter_descriptor, counter_index)
        worker = WorkerHandle(start, on_change=self.assign_sockets)
        self.workers.add(worker)
        worker.exit_task.add_done_callback(lambda _: self.workers.discard(worker))
        return worker

    def assign_sockets(self) -> None:
        """Lend the sockets of each slot that has no responsive worker to all responsive workers, and recall others."""
        if not (self.is_lending_enabled and self._sockets.are_per_slot):
            return
        responsive_workers = {
            slot.index: slot.worker
            for slot in self.slots
            if slot.worker
            and slot.worker.is_serving
            and slot.worker.unanswered_seconds < _UNRESPONSIVE_TIMEOUT
        }
        unserved_indexes = {slot.index for slot in self.slots} - responsive_workers.keys()
        for worker in responsive_workers.values():
            for index in unserved_indexes - worker.borrowed_slots:
                descriptors = [sock.fileno() for sock in self.slots[index].sockets]
                if worker.send_message(channel.BorrowSockets(index), descriptors):
                    worker.borrowed_slots.add(index)
            for index in worker.borrowed_slots - unserved_indexes:
                if worker.send_message(channel.ReturnSockets(index)):
                    worker.borrowed_slots.remove(index)


def run_parent(config: Config, policy: Policy) -> None:
    """Run `policy` until it raises or a signal requests shutdown, and then stop the workers.

    Raises `SystemExit(1)` if a worker's shutdown failed.
    """
    options = Options(**create_server_options(config))
    raise_descriptor_limit()  # each worker takes several descriptors of the parent
    if not uvactor.run(_manage_workers(config, options, policy)):
        raise SystemExit(1)


async def _manage_workers(config: Config, options: Options, policy: Policy) -> bool:
    with ExitStack() as socket_stack:
        manager = WorkerManager(config, SharedSockets(options, config.workers, socket_stack))
        policy_task = asyncio.create_task(_run_policy(manager, policy))

        def force_exit(signal_number: int) -> None:
            for worker in list(manager.workers):
                worker.kill()
            exit_immediately(signal_number)

        def begin_shutdown() -> None:
            log.info("Shutting down; send the signal again to exit immediately")
            policy_task.cancel()

        timeout = config.max_shutdown_duration + 5 * KILL_MARGIN  # the workers' own timeouts expire first
        ShutdownController(timeout, force_exit, stops_on_hangup=config.reload).set_callback(begin_shutdown)
        await asyncio.wait([policy_task])
        manager.is_lending_enabled = False
    # The parent's sockets are now closed, so new connections are refused as soon as the workers close theirs.
    results = await asyncio.gather(*(worker.stop() for worker in manager.workers))
    if not policy_task.cancelled():
        policy_task.result()
    return all(results)


async def _run_policy(manager: WorkerManager, policy: Policy) -> None:
    async with AsyncExitStack() as stack:
        if manager.config.metrics_port is not None:
            system = await stack.enter_async_context(uvactor.ActorSystem())
            metrics_server = await stack.enter_async_context(serve_worker_metrics(system, manager))
            log.info("Metrics on %s/metrics", metrics_server.url)
        await policy(manager)
