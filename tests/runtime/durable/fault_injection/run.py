"""Runs workers on one store while it injects faults, and checks the history that they record."""

import asyncio
import fcntl
import itertools
import json
import random
import resource
import signal
import sys
import tempfile
from collections import Counter
from contextlib import AsyncExitStack, suppress
from dataclasses import dataclass
from pathlib import Path

import psutil

from tests.runtime.durable.fault_injection.checker import find_violations, group_calls_by_key
from tests.runtime.durable.fault_injection.worker import Ledger
from tests.runtime.durable.servers import PostgresServer, TcpProxy, create_nats_server
from tests.runtime.durable.support import TIMEOUT, Store
from tests.runtime.support import wait_until

ROOT = Path(__file__).parents[4]
TAKEOVER_SECONDS = 10  # at a time scale of 1, longer than it takes to evict a silent node
PROCESS_FAULTS = ["kill_worker", "freeze_worker", "replace_worker", "fill_disk"]
FAULTS = {
    "sqlite": [*PROCESS_FAULTS, "freeze_worker_briefly"],
    "postgres": [*PROCESS_FAULTS, "restart_postgres", "restart_nats", "cut_off_postgres", "cut_off_nats"],
}


@dataclass
class Worker:
    process: asyncio.subprocess.Process
    proxies: dict
    is_ready: asyncio.Event
    reader: asyncio.Task


@dataclass
class Report:
    violations: list
    outcome_counts: Counter
    fault_counts: Counter


def is_stopped(pid):
    """Return True if a signal has stopped every thread of the process."""
    thread_ids = [thread.id for thread in psutil.Process(pid).threads()] if psutil.LINUX else [pid]
    return all(psutil.Process(thread_id).status() == psutil.STATUS_STOPPED for thread_id in thread_ids)


class FaultRun:
    def __init__(self, store_kind, seed, time_scale, mutation):
        self.store_kind = store_kind
        self.generator = random.Random(seed)
        self.seed = seed
        self.time_scale = time_scale
        self.mutation = mutation
        self.records = []
        self.crashes = []
        self.workers = []
        self.worker_numbers = itertools.count()
        self.stack = AsyncExitStack()

    def create_store(self):
        if self.store_kind == "sqlite":
            self.store = Store(f"{self.stack.enter_context(tempfile.TemporaryDirectory())}/entities.db")
        else:
            self.postgres = self.stack.enter_context(PostgresServer())
            self.nats = self.stack.enter_context(create_nats_server())
            self.store = Store(self.postgres.url, self.nats.url)

    async def add_worker(self):
        name = f"{self.seed}-{next(self.worker_numbers)}"
        arguments, proxies = [self.store.location], {}
        if self.store.nats_url:
            for server, url in (("postgres", self.store.location), ("nats", self.store.nats_url)):
                proxies[server] = await self.stack.enter_async_context(TcpProxy(url))
            arguments = [proxies["postgres"].url, "--nats", proxies["nats"].url]
        process = await asyncio.create_subprocess_exec(
            *(sys.executable, "-m", "tests.runtime.durable.fault_injection.worker"),
            *(name, *arguments, f"--time-scale={self.time_scale}"),
            *([f"--mutation={self.mutation}"] if self.mutation else []),
            stdout=asyncio.subprocess.PIPE,
            stderr=asyncio.subprocess.PIPE,
            cwd=ROOT,
        )
        is_ready = asyncio.Event()
        worker = Worker(process, proxies, is_ready, asyncio.create_task(self.read_output(process, is_ready)))
        self.stack.push_async_callback(self.stop_worker, worker, signal.SIGKILL)
        self.workers.append(worker)
        await asyncio.wait_for(is_ready.wait(), TIMEOUT)

    async def read_output(self, process, is_ready):
        reading_log = asyncio.create_task(process.stderr.read())
        async for line in process.stdout:
            self.records.append(json.loads(line))
            is_ready.set()
        log = (await reading_log).decode()
        if await process.wait() not in (0, -signal.SIGKILL) or "CRITICAL" in log:
            self.crashes.append(f"a worker exited with status {process.returncode}: {log[-3000:]}")
        is_ready.set()

    async def stop_worker(self, worker, signal_number):
        with suppress(ProcessLookupError, ValueError):
            self.workers.remove(worker)
            worker.process.send_signal(signal_number)
        with suppress(ProcessLookupError):
            if signal_number == signal.SIGKILL:
                worker.process.kill()
        await asyncio.wait_for(asyncio.shield(worker.reader), TIMEOUT)

    def choose_worker(self):
        return self.generator.choice(self.workers)

    async def kill_worker(self):
        await self.stop_worker(self.choose_worker(), signal.SIGKILL)
        await self.add_worker()

    async def replace_worker(self):
        await self.add_worker()
        await self.stop_worker(self.choose_worker(), signal.SIGTERM)

    async def freeze_worker(self):
        """Stop a worker for so long that the others take over its keys."""
        worker = self.choose_worker()
        if self.store_kind == "sqlite":  # outside a transaction, or it would keep the others from writing
            with open(f"{self.store.location}-nodes/writer") as lock:
                await asyncio.to_thread(fcntl.flock, lock, fcntl.LOCK_EX)
                await asyncio.sleep(0.2)  # so that it has a commit waiting, which runs when it resumes
                worker.process.send_signal(signal.SIGSTOP)
                await wait_until(lambda: is_stopped(worker.process.pid))  # or it could still take the lock
        else:
            worker.process.send_signal(signal.SIGSTOP)
        async with asyncio.timeout(TIMEOUT):
            while len(await self.store.run_sql("SELECT 1 FROM uvactor_nodes")) >= len(self.workers):
                await asyncio.sleep(0.1)
        await self.wait_for_progress()
        worker.process.send_signal(signal.SIGCONT)

    async def freeze_worker_briefly(self):
        """Stop a worker at any point, and resume it at any stage of its eviction."""
        worker = self.choose_worker()
        worker.process.send_signal(signal.SIGSTOP)
        await asyncio.sleep(self.generator.uniform(0, TAKEOVER_SECONDS * self.time_scale))
        worker.process.send_signal(signal.SIGCONT)

    async def fill_disk(self):
        if self.store_kind == "postgres":
            await self.store.run_sql(
                "CREATE FUNCTION refuse_write() RETURNS trigger LANGUAGE plpgsql AS "
                "'BEGIN RAISE EXCEPTION USING ERRCODE = ''disk_full''; END'"
            )
            await self.store.run_sql(
                "CREATE TRIGGER full_disk AFTER INSERT ON uvactor_entities EXECUTE FUNCTION refuse_write()"
            )
            await asyncio.sleep(0.7)
            await self.store.run_sql("DROP FUNCTION refuse_write CASCADE")
        elif hasattr(resource, "prlimit"):
            for size_limit in (0, resource.RLIM_INFINITY):
                for worker in self.workers:
                    resource.prlimit(
                        worker.process.pid, resource.RLIMIT_FSIZE, (size_limit, resource.RLIM_INFINITY)
                    )
                await asyncio.sleep(0.7)

    async def restart_server(self, server):
        await asyncio.to_thread(server.kill)
        await asyncio.sleep(self.generator.uniform(0, 5 * self.time_scale))
        await asyncio.to_thread(server.start)

    async def restart_postgres(self):
        await self.restart_server(self.postgres)

    async def restart_nats(self):
        await self.restart_server(self.nats)

    async def partition_proxy(self, proxy):
        proxy.partition()
        await asyncio.sleep(TAKEOVER_SECONDS * self.time_scale + 0.5)
        proxy.heal()

    async def cut_off_postgres(self):
        await self.partition_proxy(self.choose_worker().proxies["postgres"])

    async def cut_off_nats(self):
        await self.partition_proxy(self.choose_worker().proxies["nats"])

    async def wait_for_progress(self):
        """Wait until calls succeed again, which the run requires after each fault."""
        first_index = len(self.records)
        async with asyncio.timeout(TIMEOUT):
            while sum(record["event"] == "returned" for record in self.records[first_index:]) < 150:
                assert not self.crashes, self.crashes[0]
                await asyncio.sleep(0.1)

    async def read_final_states(self):
        async with self.store.open_node(Ledger) as entities, asyncio.timeout(TIMEOUT):
            while await self.store.run_sql("SELECT 1 FROM uvactor_alarms"):
                await asyncio.sleep(0.1)
            return {
                key: await entities.get_proxy(Ledger, key).get_state()
                for key in group_calls_by_key(self.records)
            }


async def run_with_faults(store_kind, seed, *, seconds=0, faults=None, time_scale=1, mutation=None):
    """Inject each of `faults` in random order, and again until `seconds` have passed. Return a `Report`."""
    run = FaultRun(store_kind, seed, time_scale, mutation)
    faults = faults or FAULTS[store_kind]
    fault_counts = Counter()
    deadline = asyncio.get_running_loop().time() + seconds
    async with run.stack:
        run.create_store()
        await asyncio.gather(*(run.add_worker() for _ in range(3)))
        while not fault_counts or asyncio.get_running_loop().time() < deadline:
            for fault in run.generator.sample(faults, len(faults)):
                await run.wait_for_progress()
                await getattr(run, fault)()
                fault_counts[fault] += 1
        await run.wait_for_progress()
        await asyncio.gather(*(run.stop_worker(worker, signal.SIGTERM) for worker in list(run.workers)))
        violations = run.crashes + find_violations(run.records, await run.read_final_states())
    calls = [call for calls in group_calls_by_key(run.records).values() for call in calls]
    outcomes = ("returned" if call.results else "failed" if call.has_failed else "unknown" for call in calls)
    return Report(violations, Counter(outcomes), fault_counts)
