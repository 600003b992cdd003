"""The policy of `--workers N`: replaces workers, checks their health, and handles SIGHUP, SIGTTIN and SIGTTOU.

Every replacement follows one procedure, `_replace_worker`: start a new process on the slot's sockets, wait until
it is ready, and only then retire the old one. If the new one fails to start, the old one is unaffected.
"""

import asyncio
import logging
import signal
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from uvactor.inspection import InspectionError, fetch_report

from .._errors import StartupError
from .._process.config import MAX_WORKERS, Config, WorkerStartupError
from .handle import WorkerHandle
from .manager import Slot, WorkerManager, run_parent

log = logging.getLogger("uvactor.servers")

# The delay before a replacement doubles for as long as workers fail within `_MIN_UPTIME` seconds.
_INITIAL_RESTART_DELAY = 0.1
_MAX_RESTART_DELAY = 10.0
_MIN_UPTIME = 30.0
_MAX_PING_INTERVAL = 0.5
_STACK_TIMEOUT = 3.0
_START_ERRORS = (StartupError, WorkerStartupError, OSError)


def run_workers(config: Config) -> None:
    """Serve with `config.workers` processes until shutdown."""
    run_parent(config, lambda manager: _Supervisor(manager).supervise_workers())


class _Supervisor:
    """Runs one task for each slot in use, one for health checks, and one that handles signals in order."""

    def __init__(self, manager: WorkerManager) -> None:
        self._manager = manager
        self._config = manager.config
        self._tasks = asyncio.TaskGroup()
        self._slot_tasks: list[asyncio.Task[None]] = []  # for the slots in use, which are the first ones
        self._retirements: dict[Slot, asyncio.Task[bool]] = {}  # stops the previous worker of each slot
        self._pending_signals: list[int] = []
        self._signal_event = asyncio.Event()
        self._startup_timeout = self._config.timeout_worker_healthcheck

    async def supervise_workers(self) -> None:
        """Start the workers and supervise them until cancelled. Raises if no worker can be started."""
        try:
            with self._queue_signals():
                await self._start_initial_workers()
                async with self._tasks:
                    for slot in self._manager.slots:
                        self._slot_tasks.append(self._tasks.create_task(self._supervise_slot(slot)))
                    self._tasks.create_task(self._check_health())
                    await self._handle_signals()
        except ExceptionGroup as group:
            raise group.exceptions[0] from None  # workers that cannot start all report the same reason

    async def _start_initial_workers(self) -> None:
        start_time = time.monotonic()
        slots = [self._manager.add_slot() for _ in range(self._config.workers)]
        workers = []
        async with asyncio.TaskGroup() as tasks:
            for slot in slots:
                slot.worker = self._manager.start_worker(slot)
                workers.append(slot.worker)
                tasks.create_task(slot.worker.wait_until_ready())
        # An application that takes minutes to start must still be replaceable.
        self._startup_timeout += 2 * (time.monotonic() - start_time)
        self._manager.is_lending_enabled = True
        pids = ", ".join(str(worker.pid) for worker in workers)
        log.info("Listening on %s with %d workers (processes %s)", workers[0].url, len(workers), pids)

    async def _replace_worker(self, slot: Slot) -> None:
        """Make a new process the worker of `slot`, and begin to retire the previous one. Hold `slot.lock`.

        Raises one of `_START_ERRORS`, with the slot unchanged, if the new process does not become ready.
        """
        worker = self._manager.start_worker(slot)
        try:
            async with asyncio.timeout(self._startup_timeout):
                await worker.wait_until_ready()
        except TimeoutError:
            await worker.stop()
            raise StartupError(
                f"process {worker.pid} was not ready within {self._startup_timeout:.1f} s"
            ) from None
        except _START_ERRORS:
            await worker.stop()
            raise
        previous_worker, slot.worker = slot.worker, worker
        self._manager.assign_sockets()
        log.info("worker %d is now process %d", slot.index, worker.pid)
        if previous_worker is not None:
            slot.restart_count += 1
            self._retirements[slot] = self._tasks.create_task(previous_worker.stop(is_retiring=True))

    async def _supervise_slot(self, slot: Slot) -> None:
        """Replace the worker of `slot` whenever it exits or reaches its request limit."""
        delay = _INITIAL_RESTART_DELAY
        while (worker := slot.worker) is not None:
            await _wait_for_first(worker.exit_task, worker.stop_request, worker.request_limit)
            if slot in self._retirements:
                # Retiring processes would accumulate if the limit is reached faster than they exit.
                await _wait_for_first(worker.exit_task, worker.stop_request, self._retirements[slot])
            if slot.worker is not worker:
                continue  # a rolling restart has replaced it
            if time.monotonic() - worker.start_time >= _MIN_UPTIME:
                delay = _INITIAL_RESTART_DELAY
            description = f"worker {slot.index} (process {worker.pid})"
            if worker.exit_task.done():
                log.warning("%s %s; replacing it in %g s", description, await worker.wait_for_exit(), delay)
            else:
                log.info("%s reached the limit of %d requests", description, worker.request_limit.result())
                if await self._try_replacement(slot, worker):
                    continue
            while slot.worker is worker:
                await asyncio.sleep(delay)
                delay = min(2 * delay, _MAX_RESTART_DELAY)
                await self._try_replacement(slot, worker)

    async def _try_replacement(self, slot: Slot, worker: WorkerHandle) -> bool:
        """Replace `worker` if it still occupies `slot`. On failure return False, or raise if no worker serves."""
        async with slot.lock:
            try:
                if slot.worker is worker:
                    await self._replace_worker(slot)
            except _START_ERRORS as error:
                # The cause may be temporary, and is no reason to stop the workers that still serve.
                if not any(other.is_serving for other in self._manager.workers):
                    raise
                log.error("worker %d failed to start: %s", slot.index, error)
                return False
        return True

    async def _check_health(self) -> None:
        """Ping each worker's loop, reassign the sockets of a blocked worker, and kill it at the timeout."""
        timeout = self._config.timeout_worker_healthcheck
        interval = min(_MAX_PING_INTERVAL, timeout / 4)
        while True:
            await asyncio.sleep(interval)
            for slot in self._manager.slots:
                if (worker := slot.worker) is not None and worker.is_serving:
                    worker.send_ping(interval)
                    if worker.unanswered_seconds >= timeout:
                        worker.is_stopping = True
                        self._tasks.create_task(self._kill_blocked_worker(slot, worker))
            self._manager.assign_sockets()

    async def _kill_blocked_worker(self, slot: Slot, worker: WorkerHandle) -> None:
        """Log the stack of `worker` and kill it. The slot's task then replaces it."""
        try:
            report = await asyncio.to_thread(fetch_report, worker.pid, max_actors=0, timeout=_STACK_TIMEOUT)
            details = report.format_blocked_loops() or "its event loop has just resumed"
        except InspectionError as error:
            details = f"no stack is available: {error}"
        finally:
            worker.kill()
        log.error(
            "killed worker %d (process %d): its event loop was blocked for timeout_worker_healthcheck=%g s\n%s",
            slot.index,
            worker.pid,
            self._config.timeout_worker_healthcheck,
            details,
        )

    @contextmanager
    def _queue_signals(self) -> Iterator[None]:
        """Append SIGHUP, SIGTTIN and SIGTTOU to `_pending_signals` while inside the block."""
        loop = asyncio.get_running_loop()

        def queue_signal(number: int) -> None:
            # A rolling restart that has not begun also covers every later SIGHUP.
            if number != signal.SIGHUP or number not in self._pending_signals:
                self._pending_signals.append(number)
                self._signal_event.set()

        previous_handlers = {
            number: signal.signal(
                number, lambda number, frame: loop.call_soon_threadsafe(queue_signal, number)
            )
            for number in (signal.SIGHUP, signal.SIGTTIN, signal.SIGTTOU)
        }
        try:
            yield
        finally:
            for number, handler in previous_handlers.items():
                signal.signal(number, handler)

    async def _handle_signals(self) -> None:
        while True:
            await self._signal_event.wait()
            self._signal_event.clear()
            while self._pending_signals:
                match self._pending_signals.pop(0):
                    case signal.SIGHUP:
                        await self._restart_workers()
                    case signal.SIGTTIN:
                        await self._add_worker()
                    case signal.SIGTTOU:
                        await self._remove_worker()

    async def _restart_workers(self) -> None:
        """Replace the workers one at a time, and stop at the first replacement that fails to start."""
        slots = self._manager.slots[: len(self._slot_tasks)]
        log.info("Received SIGHUP; restarting %d workers", len(slots))
        for slot in slots:
            try:
                async with slot.lock:
                    await self._replace_worker(slot)
            except _START_ERRORS as error:
                log.error(
                    "worker %d failed to start: %s\nAborted the restart; the workers keep running",
                    slot.index,
                    error,
                )
                return
            await asyncio.shield(self._retirements[slot])
        log.info("Restarted %d workers", len(slots))

    async def _add_worker(self) -> None:
        index, slots = len(self._slot_tasks), self._manager.slots
        if index == MAX_WORKERS:
            log.warning("ignored SIGTTIN: the maximum is %d workers", MAX_WORKERS)
            return
        try:
            slot = slots[index] if index < len(slots) else self._manager.add_slot()
            await self._replace_worker(slot)
        except _START_ERRORS as error:
            log.error("worker %d failed to start: %s", index, error)
        else:
            self._slot_tasks.append(self._tasks.create_task(self._supervise_slot(slot)))
            log.info("Received SIGTTIN; the worker count is now %d", len(self._slot_tasks))

    async def _remove_worker(self) -> None:
        if len(self._slot_tasks) == 1:
            log.warning("ignored SIGTTOU: the minimum is 1 worker")
            return
        slot = self._manager.slots[len(self._slot_tasks) - 1]
        async with slot.lock:
            self._slot_tasks.pop().cancel()
            worker, slot.worker = slot.worker, None
        if worker is not None:
            await worker.stop(is_retiring=True)
        log.info("Received SIGTTOU; the worker count is now %d", len(self._slot_tasks))


async def _wait_for_first(*futures: asyncio.Future[Any]) -> None:
    """Wait until one of `futures` is done. Cancellation does not propagate to them."""
    await asyncio.wait(futures, return_when=asyncio.FIRST_COMPLETED)
