"""The stages of the soak test. Each stage records checks: a measurement, its limit, and whether it passed."""

import asyncio
import json
import re
import signal
import sys
import time
from collections import Counter
from contextlib import AsyncExitStack
from dataclasses import dataclass
from random import Random
from statistics import median

import psutil

from tests.servers.command import ROOT, start_process
from tests.servers.wire import TIMEOUT, wait_until_stable
from tests.soak import clients, websocket_clients

MB = 1_000_000
DESCRIPTOR_LIMIT = 256
SERVER_TIMEOUT = 5.0  # short, so that timeouts expire many times in a run
MAX_MEMORY_PER_STALLED_CLIENT = 3 * MB
# From the second quarter of the run, by when the allocator has reached its working size, to the last.
MAX_MEMORY_GROWTH = 5 * MB
WARM_UP_SECONDS = 60
MAX_MEMORY_GROWTH_DURING_WARM_UP = 25 * MB
# Allows for caches. Unlike resident memory, this count reveals a leak of one object per connection.
MAX_RETAINED_BLOCKS = 10_000
BEHAVIOURS = [*clients.BEHAVIOURS, *websocket_clients.BEHAVIOURS]


@dataclass
class Check:
    name: str
    measurement: str
    passed: bool = True

    def __str__(self):
        return f"{'ok' if self.passed else 'FAILED':8}{self.name:48}{self.measurement}"


async def run_soak(seconds, seed=0):
    """Run all stages, with `seconds` of mixed load, and return their checks."""
    command = [sys.executable, "-W", "error", "-m", "tests.soak.server", SERVER_TIMEOUT, DESCRIPTOR_LIMIT]
    async with start_process(*command, cwd=ROOT) as server:
        soak = Soak(server, json.loads((await server.wait_for_output(r"Ports (.*)\n"))[1]), Random(seed))
        await soak.warm_up_server()
        await soak.measure_stalled_clients()
        await soak.run_mixed_load(seconds)
        await soak.exhaust_descriptors()
        await soak.stop_server()
        return soak.checks


class Soak:
    def __init__(self, server, ports, random):
        self.ports = ports
        self.server_timeout = SERVER_TIMEOUT
        self.totals = Counter()
        self.checks = []
        self._server = server
        self._process = psutil.Process(server.pid)
        self._random = random
        self._mismatches = Counter()
        self._failures = Counter()
        self._idle_descriptor_count = 0

    async def warm_up_server(self):
        """Use each protocol once, so that its imports and libuv's spare descriptor do not count as growth."""
        for server_name in clients.ALL_SERVERS:
            await self._run_behaviour(clients.trigger_handler_error, server_name, self._random)
        for server_name in clients.HTTP1_SERVERS:
            await self._run_behaviour(websocket_clients.trigger_websocket_error, server_name, self._random)
        self._idle_descriptor_count = await wait_until_stable(self._process.num_fds)

    async def measure_stalled_clients(self):
        """Check the memory per client that never reads. This runs early, before freed memory can hide it."""
        cases = [(name, clients.send_unread_pipeline) for name in clients.BYTE_STREAM_SERVERS]
        cases += [
            (name, clients.request_unread_stream) for name in (*clients.HTTP1_SERVERS, *clients.HTTP2_SERVERS)
        ]
        increases = []
        async with AsyncExitStack() as stack:
            for server_name, stall_client in cases:
                initial_memory = self._get_memory()
                stall_client(
                    await stack.enter_async_context(clients.open_connection(self, server_name, self._random))
                )
                await wait_until_stable(
                    lambda: (self._get_memory(), round(sum(self._process.cpu_times()), 1))
                )
                increases.append(self._get_memory() - initial_memory)
        measurement = f"{max(increases) / MB:.1f} MB at most (limit {MAX_MEMORY_PER_STALLED_CLIENT / MB:g})"
        self._add_check(
            "memory per stalled client", measurement, max(increases) <= MAX_MEMORY_PER_STALLED_CLIENT
        )
        await self._check_descriptor_count("descriptors after the stalled clients")

    async def run_mixed_load(self, seconds):
        """Run all behaviours concurrently, and check that memory and descriptors do not grow."""
        initial_block_count = await self._fetch_block_count()
        deadline = time.monotonic() + seconds

        async def repeat_behaviour(behaviour, server_names, random):
            while time.monotonic() < deadline:
                await self._run_behaviour(behaviour, random.choice(server_names), random)

        memory_samples, descriptor_samples = [], []
        async with asyncio.TaskGroup() as tasks:
            for behaviour, client_count, server_names in BEHAVIOURS:
                for _ in range(client_count):
                    tasks.create_task(
                        repeat_behaviour(behaviour, server_names, Random(self._random.random()))
                    )
            while time.monotonic() < deadline or len(memory_samples) < 8:
                await asyncio.sleep(min(seconds / 40, 0.5))
                memory_samples.append(self._get_memory())
                descriptor_samples.append(self._process.num_fds())
        for behaviour, _, _ in BEHAVIOURS:
            count = self.totals[behaviour.__name__]
            self._add_check(f"clients: {behaviour.__name__.replace('_', ' ')}", f"{count:,}", count > 0)

        medians = _compute_quarter_medians(memory_samples)
        limit = MAX_MEMORY_GROWTH if seconds >= WARM_UP_SECONDS else MAX_MEMORY_GROWTH_DURING_WARM_UP
        measurement = (
            f"{', '.join(f'{size / MB:.1f}' for size in medians)} MB (limit +{limit / MB:g} after the 2nd)"
        )
        self._add_check("memory, median of each quarter", measurement, medians[3] - medians[1] <= limit)
        measurement = ", ".join(f"{count:g}" for count in _compute_quarter_medians(descriptor_samples))
        self._add_check("descriptors, median of each quarter", measurement)
        await self._check_descriptor_count("descriptors after the load")
        retained_count = await self._fetch_block_count() - initial_block_count
        measurement = f"{retained_count:+,} on {initial_block_count:,} (limit +{MAX_RETAINED_BLOCKS:,})"
        self._add_check(
            "Python memory blocks after the load", measurement, retained_count <= MAX_RETAINED_BLOCKS
        )

    async def exhaust_descriptors(self):
        """Check that clients which connect at the descriptor limit are served when others disconnect."""
        async with AsyncExitStack() as idle_connections:
            for _ in range(DESCRIPTOR_LIMIT + 50):
                await idle_connections.enter_async_context(clients.open_connection(self, "tcp", self._random))
            await self._server.wait_for_output("cannot accept connections")
            pending_clients = asyncio.gather(
                *(
                    self._run_behaviour(clients.pipeline_requests, name, self._random)
                    for name in clients.ALL_SERVERS
                )
            )
            await asyncio.sleep(0.3)
            release_time = time.monotonic()
        results = await pending_clients
        delay = time.monotonic() - release_time
        measurement = (
            f"{sum(results)} of {len(results)} served, {delay:.2f} s after descriptors were released"
        )
        self._add_check("clients waiting at the descriptor limit", measurement, all(results))
        await self._check_descriptor_count("descriptors after the exhaustion")

    async def stop_server(self):
        """Send SIGTERM, and check the exit status, the log and the results of all clients."""
        self._server.send_signal(signal.SIGTERM)
        status = await self._server.wait_for_exit()
        volume = f"in {self.totals['responses']:,} responses, {self.totals['bytes'] / MB:,.0f} MB"
        self._add_check(
            "responses with a wrong byte",
            f"{_format_errors(self._mismatches)} {volume}",
            not self._mismatches,
        )
        self._add_check("valid requests that failed", _format_errors(self._failures), not self._failures)
        expected_line = re.compile(r"Ports |Blocks |ERROR: cannot accept connections|Actors left: 0$")
        lines = [line for line in self._server.output.splitlines() if not expected_line.match(line)]
        self._add_check("unexpected lines in the log", "\n".join([str(len(lines)), *lines[:40]]), not lines)
        self._add_check("exit status after SIGTERM", str(status), status == 0)

    async def _run_behaviour(self, behaviour, server_name, random):
        """Run `behaviour` on a new connection, record its result, and return whether it succeeded."""
        try:
            async with clients.open_connection(self, server_name, random) as connection:
                await behaviour(connection)
        except Exception as error:
            errors = self._mismatches if isinstance(error, clients.PayloadMismatch) else self._failures
            errors[f"{behaviour.__name__} on {server_name}: {type(error).__name__}: {error}"] += 1
            await asyncio.sleep(0.1)
            return False
        self.totals[behaviour.__name__] += 1
        return True

    async def _check_descriptor_count(self, name):
        deadline, idle_count = time.monotonic() + TIMEOUT, self._idle_descriptor_count
        while (count := self._process.num_fds()) > idle_count and time.monotonic() < deadline:
            await asyncio.sleep(0.02)
        self._add_check(name, f"{count} ({idle_count} at the start)", count <= idle_count)

    async def _fetch_block_count(self):
        report_count = self._server.output.count("Blocks ")
        self._server.send_signal(signal.SIGUSR1)
        return int((await self._server.wait_for_output(r"Blocks (\d+)\n", report_count + 1))[1])

    def _get_memory(self):
        return self._process.memory_info().rss

    def _add_check(self, name, measurement, passed=True):
        self.checks.append(Check(name, measurement, passed))


def _compute_quarter_medians(samples):
    count = len(samples)
    return [median(samples[count * index // 4 : count * (index + 1) // 4]) for index in range(4)]


def _format_errors(errors):
    return "; ".join([str(errors.total()), *(f"{count} x {error}" for error, count in errors.most_common(5))])
