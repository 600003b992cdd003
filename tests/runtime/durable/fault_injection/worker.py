"""A process that hosts `Ledger` entities and calls them, and prints each call's start and end as JSON."""

import argparse
import asyncio
import itertools
import json
import logging
import os
import random
import signal
import time
from contextlib import suppress
from dataclasses import dataclass, field

import uvactor
from tests.runtime.durable.support import Store
from uvactor.durable import Entity, OutcomeUnknown, StateError, SubscriptionLost
from uvactor.durable._cluster import membership, presence
from uvactor.durable._hosting import committer
from uvactor.durable._store import records

KEY_COUNT = 8
KEY_LIFETIME = 30  # seconds, after which clients move to new keys, so that no state grows large
CLIENT_COUNT = 6


@dataclass
class LedgerState:
    entries: list[str] = field(default_factory=list)
    fired_alarms: list[str] = field(default_factory=list)


class Ledger(Entity[LedgerState]):
    """An append-only list. Its final contents give the order in which all calls must appear to have run."""

    async def append(self, entry: str, delay: float, has_alarm: bool, should_raise: bool) -> int:
        self.state.entries.append(entry)
        self.publish_event(len(self.state.entries))
        if has_alarm:
            self.set_alarm(entry, 0.3)
        if delay:
            await asyncio.sleep(delay)
        if should_raise:
            raise LookupError(entry)
        return len(self.state.entries)

    async def read_tail(self) -> tuple[int, str | None]:
        return len(self.state.entries), self.state.entries[-1] if self.state.entries else None

    async def get_state(self) -> LedgerState:
        return self.state

    async def on_alarm(self, name: str) -> None:
        self.state.fired_alarms.append(name)


def print_record(**fields):
    os.write(1, json.dumps({"time": time.monotonic(), **fields}).encode() + b"\n")


def choose_key(generator):
    return f"{int(time.monotonic() // KEY_LIFETIME)}-{generator.randrange(KEY_COUNT)}"


async def run_client(entities, name, is_stopping):
    generator = random.Random(name)
    for number in itertools.count():
        if is_stopping.is_set():
            return
        call_id, key = f"{name}.{number}", choose_key(generator)
        kind = generator.choice(["read", "read", "append", "append", "idempotent", "alarm", "raise"])
        ledger = entities.get_proxy(Ledger, key, call_id if kind == "idempotent" else None, timeout=2)
        print_record(event="start", call_id=call_id, key=key, kind=kind)
        try:
            if kind == "read":
                result = await ledger.read_tail()
            else:
                arguments = call_id, generator.choice([0, 0, 0.03]), kind == "alarm", kind == "raise"
                result = await ledger.append(*arguments)
                if kind == "idempotent":
                    print_record(event="returned", call_id=call_id, result=result)
                    result = await ledger.append(*arguments)
        except LookupError, StateError:
            print_record(event="failed", call_id=call_id)
        except OutcomeUnknown, TimeoutError:
            pass
        else:
            print_record(event="returned", call_id=call_id, result=result)
        await asyncio.sleep(generator.uniform(0, 0.03))


async def follow_events(entities, name):
    generator = random.Random(name)
    while True:
        key, previous = choose_key(generator), None
        with suppress(SubscriptionLost, TimeoutError):
            async with asyncio.timeout(10), entities.subscribe_events(Ledger, key) as events:
                async for length in events:
                    if previous not in (None, length - 1):
                        print_record(event="gap", key=key, previous=previous, length=length)
                    previous = length


def scale_failure_detection(factor):
    membership._LEASE_DURATION *= factor
    membership._EVICTION_DELAY *= factor
    for cls in (presence.FilePresence, presence.TablePresence):
        cls.silence_timeout *= factor
        cls.heartbeat_interval *= factor


def remove_output_gate():
    """Report each commit as done at once, and store it a moment later."""
    last_commit = None

    async def store_later(self, changes, previous_commit):
        await asyncio.sleep(0.2)
        if previous_commit:
            await asyncio.wait([previous_commit])
        await self._database.run(committer.Access.WRITE, records.commit_changes, self._lease.node_id, changes)

    async def store_writes(self, writes):
        nonlocal last_commit
        changes = records.Changes()
        for write in writes:
            write.add_rows(changes)
        last_commit = asyncio.create_task(store_later(self, changes, last_commit))

    committer.Committer._store_writes = store_writes


def remove_version_check():
    """Make every write unconditional, on the entity's version and on the node's membership alike."""

    def commit_changes(node_id, changes):
        yield records.Query(
            "INSERT INTO uvactor_entities SELECT * FROM {rows} AS input WHERE true "
            "ON CONFLICT (type, key) DO UPDATE SET version = excluded.version, state = excluded.state",
            rows=changes.entities,
            row_types="ttit",
        )
        yield from records.write_alarms_and_results(changes)

    committer.commit_changes = commit_changes


MUTATIONS = {"no-output-gate": remove_output_gate, "no-version-check": remove_version_check}


async def run_worker(options):
    is_stopping = asyncio.Event()
    asyncio.get_running_loop().add_signal_handler(signal.SIGTERM, is_stopping.set)
    async with Store(options.store, options.nats).open_node(Ledger, max_active=2, call_timeout=4) as entities:
        print_record(event="ready")
        follower = asyncio.create_task(follow_events(entities, options.name))
        names = [f"{options.name}.{index}" for index in range(CLIENT_COUNT)]
        await asyncio.gather(*(run_client(entities, name, is_stopping) for name in names))
        if follower.done():
            follower.result()
        follower.cancel()


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("name")
    parser.add_argument("store")
    parser.add_argument("--nats")
    parser.add_argument("--time-scale", type=float, default=1)
    parser.add_argument("--mutation", choices=MUTATIONS)
    options = parser.parse_args()
    logging.basicConfig(format="%(levelname)s %(message)s")
    scale_failure_detection(options.time_scale)
    if options.mutation:
        MUTATIONS[options.mutation]()
    uvactor.run(run_worker(options))
