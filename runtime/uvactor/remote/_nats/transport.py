"""The NATS transport: maps calls and replies to subjects, and runs the heartbeat."""

import asyncio
import logging
import math
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Final

from msgspec.msgpack import encode

from uvactor.lowlevel import report_dead_letter

from .._admission import Peer
from .._call import Call
from .._errors import ActorStoppedNotDelivered, Unreachable
from .._protocol import SUCCESS, TELL, Termination, encode_failure
from .._rpc_client import RpcClient
from .._rpc_server import Export
from .._transport import ExportLostCallback, wait_until
from .client import CONNECTION_ERRORS, Listener, NatsClient, Refusal, parse_server_urls
from .clock import HeartbeatClock
from .failure_detector import FailureDetector
from .heartbeat import PROPAGATION_DELAY, HeartbeatResponder
from .protocol import CALL_PREFIX, CANCEL_PREFIX, MAX_MISSED_HEARTBEATS, TERMINATION_PREFIX
from .send_queue import SendQueue

logger: Final = logging.getLogger("uvactor.remote")

# Even a single export is in a queue group, so that the broker never delivers one call to two actors.
_QUEUE_GROUP: Final = "uvactor"
# How long the state of an idle sender is kept: far longer than a message can be delayed.
_SENDER_RETENTION: Final = 120.0


@dataclass(slots=True)
class _Sender:
    """A node that has called this one."""

    peer: Peer
    last_call_ids: dict[str, int] = field(default_factory=dict)  # by export id
    previous_call_ids: dict[str, int] = field(default_factory=dict)  # of the previous retention period


class NatsTransport:
    """Implements `Transport` on a NATS server or cluster."""

    _client: RpcClient
    _on_export_lost: ExportLostCallback
    _reply_prefix: str
    _detector: FailureDetector

    def __init__(
        self, servers: str | Sequence[str], dead_after: float, options: Mapping[str, object]
    ) -> None:
        if not 0 < dead_after < math.inf:
            raise ValueError(f"dead_after must be a positive number of seconds, not {dead_after!r}")
        if options.get("no_echo"):
            raise ValueError("no_echo=True is not supported: a node must receive its own publications")
        self._urls = parse_server_urls(servers)
        self._options = options
        self._nats_client = NatsClient(self._on_refusal)
        self._send_queue = SendQueue(self._nats_client)
        self._clock = HeartbeatClock(self._nats_client, self._send_queue, dead_after)
        self._responder: HeartbeatResponder | None = None  # created by the first export
        self._responder_lock = asyncio.Lock()
        self._call_listeners: dict[Export, Listener] = {}
        self._cancel_listeners: dict[Export, Listener] = {}
        self._senders: dict[str, _Sender] = {}
        self._tasks: list[asyncio.Task[None]] = []

    @property
    def max_payload_size(self) -> int:
        return self._nats_client.max_payload

    @property
    def is_connected(self) -> bool:
        return self._nats_client.is_connected

    @property
    def is_idle(self) -> bool:
        return self._send_queue.is_empty or not self.is_connected

    async def open(self, client: RpcClient, on_export_lost: ExportLostCallback) -> None:
        self._client = client
        self._on_export_lost = on_export_lost
        nats_client = self._nats_client
        await nats_client.open(self._urls, self._options)
        sender = nats_client.new_inbox()
        self._reply_prefix = f"{sender}."
        self._clock.echo_subject = nats_client.new_inbox()
        detector = FailureDetector(client, self._send_queue, self._clock, sender, nats_client.new_inbox())
        self._detector = detector
        self._tasks.append(asyncio.create_task(self._send_queue.run_send_loop()))
        try:
            listeners = [
                await nats_client.add_listener(self._clock.echo_subject, self._clock.on_echo),
                await nats_client.add_listener(f"{sender}.*", self._on_reply),
                await nats_client.add_listener(
                    f"{detector.export_status_prefix}>", detector.on_export_status
                ),
                await nats_client.add_listener(detector.node_status_subject, detector.on_node_status),
                await nats_client.add_listener(f"{TERMINATION_PREFIX}>", detector.on_termination),
            ]
            await nats_client.verify_listeners(*listeners)
        except CONNECTION_ERRORS as error:
            raise ConnectionError(f"cannot connect to NATS: {error}") from error
        self._tasks.append(asyncio.create_task(self._run_heartbeat_loop()))

    async def flush(self) -> None:
        await wait_until(lambda: self.is_idle)
        await self._nats_client.try_wait_for_broker(math.inf)

    async def close(self) -> None:
        for task in self._tasks:
            task.cancel()
        close_operations = [self._nats_client.force_close()]
        if self._responder is not None:
            close_operations.append(self._responder.close())
        await asyncio.gather(*close_operations)
        if self._tasks:
            await asyncio.wait(self._tasks)

    async def _run_heartbeat_loop(self) -> None:
        next_eviction_time = 0.0
        while not self._nats_client.is_closed:
            previous_tick = self._clock.tick
            self._nats_client.retry_refused_listeners()
            await self._clock.run_heartbeat()
            if self._clock.tick != previous_tick:
                self._detector.check_liveness()
            if time.monotonic() > next_eviction_time:
                next_eviction_time = time.monotonic() + _SENDER_RETENTION
                self._evict_idle_senders()
            await asyncio.sleep(self._clock.interval)
        error = self._nats_client.last_error
        logger.error("NATS connection closed permanently: %s", error)
        self._client.close()
        for export in list(self._cancel_listeners):
            self._on_export_lost(export, error)

    def _on_refusal(self, refusal: Refusal) -> None:
        if refusal.subject == self._clock.echo_subject.lower():
            self._clock.on_echo_refused()
        elif refusal.is_publication:
            self._detector.on_refusal(refusal.subject, refusal.text)

    # Outgoing calls

    def send_call(self, call: Call) -> None:
        call.confirmed_tick = self._clock.tick
        self._send_queue.add_publication(
            call.id, (CALL_PREFIX + call.name, call.payload, f"{self._reply_prefix}{call.id}")
        )

    def withdraw_call(self, call: Call) -> None:
        if not self._send_queue.withdraw_publication(call.id):
            self._detector.record_abandoned_call(call.name)
            reply_subject = f"{self._reply_prefix}{call.id}"
            self._send_queue.add_publication(
                -call.id, (CANCEL_PREFIX + call.name, reply_subject.encode(), "")
            )

    def is_call_buffered(self, call: Call) -> bool:
        return call.id in self._send_queue

    def start_watch(self, name: str) -> None:
        self._detector.start_watch(name)

    def stop_watch(self, name: str) -> None:
        self._detector.stop_watch(name)

    def _on_reply(self, subject: str, payload: bytes, reply_subject: str) -> None:
        call_id = int(subject.rpartition(".")[2])
        if payload:
            self._client.receive_reply(call_id, payload)
        elif (call := self._client.pending_calls.get(call_id)) is not None:
            self._client.fail_call(call, ActorStoppedNotDelivered(f"{call.name!r} is not exported"))

    # Exports

    async def add_export(self, export: Export) -> None:
        nats_client = self._nats_client
        responder = await self._get_or_open_responder()
        try:
            await responder.claim_name(export)
            cancel_listener = await nats_client.add_listener(CANCEL_PREFIX + export.name, self._on_cancel)
            self._cancel_listeners[export] = cancel_listener
            on_call = partial(self._on_call, export)
            call_listener = await nats_client.add_listener(CALL_PREFIX + export.name, on_call, _QUEUE_GROUP)
            self._call_listeners[export] = call_listener
            await nats_client.verify_listeners(cancel_listener, call_listener)
            if nats_client.is_clustered:
                await asyncio.sleep(PROPAGATION_DELAY)
        except BaseException as error:
            await self.stop_accepting(export)
            export.abort_calls()
            await self._release_name(export, responder)
            if isinstance(error, CONNECTION_ERRORS):
                raise ConnectionError(f"cannot export {export.name!r}: {error}") from error
            raise

    async def stop_accepting(self, export: Export) -> None:
        if listener := self._call_listeners.pop(export, None):
            await self._nats_client.remove_listeners([listener], self._clock.interval * MAX_MISSED_HEARTBEATS)

    async def remove_export(self, export: Export, termination: Termination) -> None:
        responder = self._responder
        assert responder is not None
        await self._release_name(export, responder)
        # Published last, so that a watcher that reacts to it finds the name free.
        responder.termination_count += 1
        termination.node_id = responder.node_id
        termination.sequence_number = responder.termination_count
        self._send_queue.add_publication(export, (TERMINATION_PREFIX + export.name, encode(termination), ""))

    async def _get_or_open_responder(self) -> HeartbeatResponder:
        async with self._responder_lock:
            if self._responder is None:
                responder = HeartbeatResponder(self._clock, self._get_peer, self._on_conflict)
                try:
                    await responder.open(self._urls, self._options)
                except BaseException:
                    await responder.close()
                    raise
                self._responder = responder
            return self._responder

    async def _release_name(self, export: Export, responder: HeartbeatResponder) -> None:
        if listener := self._cancel_listeners.pop(export, None):
            await self._nats_client.remove_listeners([listener], timeout=0)
        await responder.release_name(export)

    def _on_conflict(self, export: Export) -> None:
        self._on_export_lost(export, ValueError(f"{export.name!r} is already exported by an older node"))

    # Incoming calls

    def _get_peer(self, inbox: str) -> Peer | None:
        sender = self._senders.get(inbox)
        return None if sender is None else sender.peer

    def _on_call(self, export: Export, subject: str, payload: bytes, reply_subject: str) -> None:
        inbox, _, digits = reply_subject.rpartition(".")
        if not digits.isdecimal():
            report_dead_letter(export.system, payload, export.ref, "the message was not sent by a RemoteRef")
            return
        sender = self._senders.get(inbox)
        if sender is None:
            peer = Peer(self._send_queue.reply_buffer, partial(self._write_reply, inbox))
            sender = self._senders[inbox] = _Sender(peer)
        call_id = int(digits)
        # When a sender fails over to another server, calls routed through the first can arrive late.
        if call_id > (sender.last_call_ids.get(export.id) or sender.previous_call_ids.get(export.id, 0)):
            sender.last_call_ids[export.id] = call_id
            export.receive_call(sender.peer, call_id, payload)
            return
        error = Unreachable(f"call {call_id} to {export.name!r} arrived after a later call and was rejected")
        if payload.startswith(TELL):
            report_dead_letter(export.system, payload, export.ref, str(error))
            sender.peer.send_reply(call_id, SUCCESS)
        else:
            sender.peer.send_reply(call_id, encode_failure(error, is_undelivered=True))

    def _on_cancel(self, subject: str, payload: bytes, reply_subject: str) -> None:
        inbox, _, digits = payload.decode().rpartition(".")
        if peer := self._get_peer(inbox):
            peer.cancel_call(int(digits))

    def _write_reply(self, inbox: str, call_id: int, payload: bytes) -> None:
        self._send_queue.add_publication(object(), (f"{inbox}.{call_id}", payload, ""), is_reply=True)

    def _evict_idle_senders(self) -> None:
        self._senders = {
            inbox: sender
            for inbox, sender in self._senders.items()
            if sender.last_call_ids or sender.peer.pending_calls
        }
        for sender in self._senders.values():
            sender.previous_call_ids, sender.last_call_ids = sender.last_call_ids, {}
