"""Nodes, actors and polling helpers for the tests of `uvactor.remote`."""

import asyncio
import os
import signal
from contextlib import asynccontextmanager
from dataclasses import dataclass
from pathlib import Path

import pytest

from tests.runtime.support import wait_until
from uvactor import Actor, ActorSystem
from uvactor.remote import Cluster, connect
from uvactor.remote._ipc.transport import IpcTransport
from uvactor.remote.lowlevel import connect_ipc
from uvactor_bench.reference.remote.broker import find_nats_server
from uvactor_bench.suite import Unavailable

ROOT = Path(__file__).parents[3]
# For the tests that wait for the failure detector.
DEAD_AFTER = 1.5


def require_nats_server():
    """Skip the test if nats-server is missing, or fail it in CI."""
    try:
        find_nats_server()
    except Unavailable as error:
        (pytest.fail if os.environ.get("CI") == "true" else pytest.skip)(str(error))


def connect_to_address(system, address, drain_timeout=30, **nats_options):
    """Connect through Unix sockets if `address` is a directory, and otherwise through NATS."""
    if str(address).startswith("/"):
        return connect_ipc(system, address, drain_timeout=drain_timeout)
    return connect(system, address, drain_timeout=drain_timeout, **nats_options)


@dataclass
class Node:
    system: ActorSystem
    cluster: Cluster
    dead_letters: list

    @property
    def transport(self):
        return self.cluster._transport

    async def export_actor(self, factory, name, *args, message=object, group=False, **options):
        ref = self.system.spawn(factory, *args, **options)
        await self.cluster.export(ref, name, message=message, group=group)
        return ref

    def start_watch(self, name):
        """Return a future of the `Terminated` that an actor receives when it watches `name`."""

        async def watch_name(context):
            context.watch(self.cluster.ref(name))
            return await context.receive()

        return asyncio.ensure_future(self.system.spawn(watch_name).result())

    async def establish_watch(self, name):
        """Like `start_watch`, but return only after the exporter has responded."""
        termination = self.start_watch(name)
        await wait_until(lambda: self.is_watch_established(name))
        return termination

    def is_watch_established(self, name):
        if name not in self.cluster._client.watches._watchers:
            return False
        if isinstance(self.transport, IpcTransport):
            return self.transport._client_connections[name]._is_established
        return self.transport._detector._watches[name].node is not None

    def count_queued_messages(self):
        return sum(actor.queued for actor in self.system.snapshot())

    def count_unsent_reply_bytes(self):
        if isinstance(self.transport, IpcTransport):
            return sum(one._peer.reply_buffer.size for one in self.transport._get_server_connections())
        return self.transport._send_queue.reply_buffer.size

    def count_inbound_calls(self):
        return sum(len(export.pending_calls) for export in self.cluster._active_exports)


@asynccontextmanager
async def open_node(address, **options):
    dead_letters = []
    async with (
        asyncio.timeout(60),  # a hang then fails with a traceback
        ActorSystem(on_dead_letter=lambda envelope: dead_letters.append(envelope.message)) as system,
        connect_to_address(system, address, **options) as cluster,
    ):
        yield Node(system, cluster, dead_letters)


@asynccontextmanager
async def open_node_pair(address, **options):
    """Yield `(caller, exporter)`: two nodes in this process, each with its own system."""
    async with open_node(address, **options) as exporter, open_node(address, **options) as caller:
        yield caller, exporter


def suspend_process(process):
    """Send SIGSTOP, and wait until every thread of `process` has stopped."""
    process.send_signal(signal.SIGSTOP)
    os.waitpid(process.pid, os.WUNTRACED)


class Echo(Actor):
    def receive(self, message):
        return message


class FunctionCaller(Actor):
    """Replies with `function(message)`."""

    def __init__(self, function):
        self.function = function

    def receive(self, message):
        return self.function(message)


class Recorder(Actor):
    """Appends each message to `received`, waits for the event `unblocked` if given, and echoes."""

    def __init__(self, received, unblocked=None):
        self.received = received
        self.unblocked = unblocked

    async def receive(self, message):
        self.received.append(message)
        if self.unblocked is not None:
            await self.unblocked.wait()
        return message
