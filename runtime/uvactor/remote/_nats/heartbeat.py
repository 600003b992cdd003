"""Answers liveness probes for this node's exports, and detects conflicts over their names.

The responder has its own thread and NATS connection, so a blocked event loop is not mistaken for a dead node.

A node claims a name by probing it. Two nodes that cannot reach each other can both succeed, so each claim is
also announced to all exporting nodes, and the newer of two conflicting exports is removed. Announcements are
numbered, and each node periodically publishes only its count. A node that has missed an announcement
repeats its own, so an idle cluster sends nothing per name.
"""

import asyncio
import itertools
import random
import threading
import time
from collections.abc import Callable, Coroutine, Mapping
from concurrent.futures import Future
from dataclasses import dataclass, field
from functools import partial
from typing import Final
from uuid import uuid4

import uvloop
from msgspec.msgpack import decode, encode
from msgspec.structs import replace

from .._admission import Peer
from .._protocol import create_name_conflict_error
from .._rpc_server import Export
from .client import Listener, NatsClient, Publication, Refusal
from .clock import HeartbeatClock
from .protocol import (
    CLAIM_COUNT_SUBJECT,
    CLAIM_PREFIX,
    HEARTBEATS_PER_DEAD_AFTER,
    MAX_MISSED_HEARTBEATS,
    NAME_PROBE_PREFIX,
    NODE_PROBE_PREFIX,
    ClaimCount,
    ExportStatus,
    NodeStatus,
)

# Time for a subscription to reach the other servers of a cluster, which NATS does not acknowledge.
PROPAGATION_DELAY: Final = 0.1
_MAX_CLAIM_BACKOFF: Final = 0.05
# The claim count of a node is discarded after this many seconds without a message from it.
_NODE_RETENTION: Final = 600.0
# These callbacks belong to the user's event loop, and the node's main connection already invokes them.
_EVENT_CALLBACK_OPTIONS: Final = frozenset(
    [
        "error_cb",
        "disconnected_cb",
        "closed_cb",
        "reconnected_cb",
        "discovered_server_cb",
        "lame_duck_mode_cb",
    ]
)


@dataclass(slots=True)
class _Claim:
    status: ExportStatus
    listeners: list[Listener] = field(default_factory=list)


class HeartbeatResponder:
    """Call the public methods on the node's event loop. The private ones run on the responder's thread.

    `get_peer` is called on the responder's thread, and `on_conflict` on the node's event loop.
    """

    def __init__(
        self,
        clock: HeartbeatClock,
        get_peer: Callable[[str], Peer | None],
        on_conflict: Callable[[Export], None],
    ) -> None:
        self.node_id = uuid4().hex
        self.termination_count = 0  # incremented by the node's event loop
        self._clock = clock
        self._get_peer = get_peer
        self._on_conflict = on_conflict
        self._node_loop = asyncio.get_running_loop()
        self._nats_client = NatsClient(self._on_refusal)
        self._claims: dict[str, dict[Export, _Claim]] = {}
        self._claim_count = 0
        self._remote_claim_counts: dict[str, tuple[int, float]] = {}  # node id -> (count, time received)
        self._has_missed_claim = False
        self._probe_inbox = ""
        self._probe_ids = itertools.count()
        self._pending_probes: dict[str, tuple[str, asyncio.Future[bytes]]] = {}  # by reply subject
        self._loop = uvloop.new_event_loop()
        self._stop_request: Future[None] = Future()
        self._thread = threading.Thread(target=self._run_thread, name="uvactor-heartbeat", daemon=True)
        self._thread.start()

    async def open(self, urls: list[str], options: Mapping[str, object]) -> None:
        """Connect to NATS, or raise `ConnectionError`."""
        await self._run_on_thread(self._open_connection(urls, options))

    async def claim_name(self, export: Export) -> None:
        """Claim the name of `export`, or raise `ValueError` if another node has it."""
        await self._run_on_thread(self._claim_name(export))

    async def release_name(self, export: Export) -> None:
        """Undo `claim_name`, even if it failed."""
        await self._run_on_thread(self._release_name(export))

    async def close(self) -> None:
        """Disconnect, and wait for the thread to exit."""
        self._stop_request.set_result(None)
        await asyncio.to_thread(self._thread.join)

    def _run_on_thread(self, coroutine: Coroutine[object, None, None]) -> asyncio.Future[None]:
        return asyncio.wrap_future(asyncio.run_coroutine_threadsafe(coroutine, self._loop))

    def _run_thread(self) -> None:
        with asyncio.Runner(loop_factory=lambda: self._loop) as runner:
            runner.run(self._run_until_stopped())

    async def _run_until_stopped(self) -> None:
        stop_request = asyncio.wrap_future(self._stop_request)
        while not stop_request.done():
            if self._probe_inbox and self._nats_client.is_connected:
                self._publish_claim_count()
            await asyncio.wait([stop_request], timeout=self._clock.interval * HEARTBEATS_PER_DEAD_AFTER / 3)
        await self._nats_client.force_close()

    async def _open_connection(self, urls: list[str], options: Mapping[str, object]) -> None:
        client = self._nats_client
        options = {key: value for key, value in options.items() if key not in _EVENT_CALLBACK_OPTIONS}
        # With no_echo, only other nodes answer this node's probes.
        options |= {"no_echo": True, "ping_interval": self._clock.interval, "max_outstanding_pings": 3}
        await client.open(urls, options)
        probe_inbox = client.new_inbox()
        await client.verify_listeners(
            await client.add_listener(f"{probe_inbox}.*", self._on_probe_reply),
            await client.add_listener(NODE_PROBE_PREFIX + self.node_id, self._on_node_probe),
            await client.add_listener(f"{CLAIM_PREFIX}>", self._on_claim),
            await client.add_listener(CLAIM_COUNT_SUBJECT, self._on_claim_count),
        )
        self._probe_inbox = probe_inbox

    def _send_publications(self, publications: list[Publication]) -> None:
        self._nats_client.write_publications(publications)
        self._nats_client.schedule_drain()

    # Claims

    async def _claim_name(self, export: Export) -> None:
        # Subscribing before probing guarantees that of two concurrent claimants, at least one sees the other.
        client = self._nats_client
        while True:
            claim = _Claim(ExportStatus(export.id, export.is_group, False, node_id=self.node_id))
            self._claims.setdefault(export.name, {})[export] = claim
            callback = partial(self._on_name_probe, export, claim)
            claim.listeners.append(await client.add_listener(NAME_PROBE_PREFIX + export.name, callback))
            await client.verify_listeners(*claim.listeners)
            if client.is_clustered:
                await asyncio.sleep(PROPAGATION_DELAY)
            owner = await self._find_owner(export.name)
            if owner is None or (owner.is_established and owner.is_group and export.is_group):
                claim.status.is_established = True
                self._announce_claims([(export.name, claim)])
                return
            if owner.is_established:
                raise create_name_conflict_error(export.name)
            await self._release_name(export)
            await asyncio.sleep(
                random.uniform(0, _MAX_CLAIM_BACKOFF + 4 * PROPAGATION_DELAY * client.is_clustered)
            )

    async def _find_owner(self, name: str) -> ExportStatus | None:
        subject, reply_subject = NAME_PROBE_PREFIX + name, f"{self._probe_inbox}.{next(self._probe_ids)}"
        reply: asyncio.Future[bytes] = self._loop.create_future()
        self._pending_probes[reply_subject] = (subject, reply)
        try:
            self._send_publications([(subject, b"", reply_subject)])
            payload = await asyncio.wait_for(reply, self._clock.interval * MAX_MISSED_HEARTBEATS)
        except TimeoutError:
            # This raises if it is the broker that is unresponsive, and not the owner.
            await self._nats_client.wait_for_broker()
            return None
        finally:
            del self._pending_probes[reply_subject]
        return decode(payload, type=ExportStatus) if payload else None

    async def _release_name(self, export: Export) -> None:
        claims = self._claims.get(export.name, {})
        if claim := claims.pop(export, None):
            if not claims:
                del self._claims[export.name]
            await self._nats_client.remove_listeners(claim.listeners, self._clock.interval)

    def _on_probe_reply(self, subject: str, payload: bytes, reply_subject: str) -> None:
        if (probe := self._pending_probes.get(subject)) and not probe[1].done():
            probe[1].set_result(payload)

    def _on_refusal(self, refusal: Refusal) -> None:
        for probe_subject, reply in self._pending_probes.values():
            if probe_subject.lower() == refusal.subject and not reply.done():
                reply.set_exception(ConnectionError(f"NATS reported {refusal.text}"))

    def _announce_claims(self, claims: list[tuple[str, _Claim]]) -> None:
        publications = []
        for name, claim in claims:
            if claim.status.is_established:
                self._claim_count += 1
                status = replace(claim.status, claim_count=self._claim_count)
                publications.append((CLAIM_PREFIX + name, encode(status), ""))
        self._send_publications(publications)

    def _publish_claim_count(self) -> None:
        self._nats_client.retry_refused_listeners()
        if self._has_missed_claim:
            self._has_missed_claim = False
            self._announce_claims(
                [(name, claim) for name, claims in self._claims.items() for claim in claims.values()]
            )
        self._send_publications(
            [(CLAIM_COUNT_SUBJECT, encode(ClaimCount(self.node_id, self._claim_count)), "")]
        )
        oldest_time = time.monotonic() - _NODE_RETENTION
        self._remote_claim_counts = {
            node_id: entry for node_id, entry in self._remote_claim_counts.items() if entry[1] > oldest_time
        }

    def _record_claim_count(self, node_id: str, claim_count: int, expected_increase: int) -> None:
        previous_count, _ = self._remote_claim_counts.get(node_id, (0, 0.0))
        self._remote_claim_counts[node_id] = (claim_count, time.monotonic())
        if node_id and claim_count != previous_count + expected_increase:
            self._has_missed_claim = True

    def _on_claim_count(self, subject: str, payload: bytes, reply_subject: str) -> None:
        count = decode(payload, type=ClaimCount)
        self._record_claim_count(count.node_id, count.claim_count, expected_increase=0)

    def _on_claim(self, subject: str, payload: bytes, reply_subject: str) -> None:
        other, name = decode(payload, type=ExportStatus), subject.removeprefix(CLAIM_PREFIX)
        self._record_claim_count(other.node_id, other.claim_count, expected_increase=1)
        for export, claim in self._claims.get(name, {}).items():
            if not claim.status.is_established:
                self._has_missed_claim = True  # compare the two again if this claim succeeds
            elif other.is_group and export.is_group:
                continue
            elif other.export_id < export.id:
                self._node_loop.call_soon_threadsafe(self._on_conflict, export)
            else:
                self._announce_claims([(name, claim)])

    # Liveness

    def _on_name_probe(
        self, export: Export, claim: _Claim, subject: str, payload: bytes, reply_subject: str
    ) -> None:
        # The node's event loop mutates the tables of pending calls. `copy` is atomic.
        peer = self._get_peer(payload.decode())
        pending_ids = [call.id for call in export.pending_calls.copy() if call.peer is peer]
        status = replace(claim.status, lag=self._clock.get_lag(), termination_count=self.termination_count)
        self._send_status(reply_subject, status, pending_ids)

    def _on_node_probe(self, subject: str, payload: bytes, reply_subject: str) -> None:
        peer = self._get_peer(payload.decode())
        status = NodeStatus(self.node_id, self._clock.get_lag(), self.termination_count, [])
        self._send_status(reply_subject, status, [] if peer is None else list(peer.pending_calls.copy()))

    def _send_status(self, subject: str, status: ExportStatus | NodeStatus, pending_ids: list[int]) -> None:
        if not subject:
            return
        chunk_size = self._nats_client.max_payload // 16  # an id takes at most 9 bytes
        self._send_publications(
            [
                (subject, encode(replace(status, pending_ids=pending_ids[start : start + chunk_size])), "")
                for start in range(0, len(pending_ids) or 1, chunk_size)
            ]
        )
