"""Detects lost calls and terminated exports on the calling node.

NATS does not report that a subscriber has died or that a message was dropped, so the caller probes. A probe
of a name reveals which nodes export it. From then on each of those nodes gets one probe per tick, however
many calls and watches depend on it, and a name is probed again only when something about it is in doubt.

A call fails when no node has listed it as pending for `MAX_MISSED_HEARTBEATS` ticks. A node whose event loop
lags has not read its latest calls, so its lag extends that limit.

A watch is *attached* to one node that exports its name, and terminates on that export's `Termination` or when
the node stops replying. Terminations are numbered per node. If one is missing, the node's watches are
detached, and each is probed by name until it is attached again or expires.
"""

from dataclasses import dataclass, field
from typing import Final

from msgspec.msgpack import decode

from uvactor import ActorStopped, State

from .._errors import Unreachable, UnreachableNotDelivered
from .._protocol import Termination
from .._rpc_client import RpcClient
from .._send_window import SendWindow
from .clock import HeartbeatClock
from .protocol import (
    CALL_PREFIX,
    HEARTBEATS_PER_DEAD_AFTER,
    MAX_MISSED_HEARTBEATS,
    NAME_PROBE_PREFIX,
    NODE_PROBE_PREFIX,
    TERMINATION_PREFIX,
    ExportStatus,
    NodeStatus,
)
from .send_queue import SendQueue

# Ticks without an expected message after which names are probed individually.
_SUSPICION_TICKS: Final = 2


@dataclass(slots=True, eq=False)
class _Node:
    """An exporting node that calls or watches depend on."""

    confirmed_tick: int
    termination_count: int  # every notice up to this number is accounted for
    reported_termination_count: int = 0  # what the node had sent at `reported_tick`
    reported_tick: int = 0
    is_lagging: bool = False
    lag_by_tick: dict[int, float] = field(default_factory=dict)
    watches: set[_Watch] = field(default_factory=set)


@dataclass(slots=True, eq=False)
class _Watch:
    name: str
    confirmed_tick: int  # used while detached
    node: _Node | None = None
    export: ExportStatus | None = None
    member_termination: Termination | None = None  # of the group member that terminated last


@dataclass(slots=True)
class _Target:
    """A name with calls in flight."""

    node_ids: set[str] = field(default_factory=set)
    refusal: str = ""  # the broker's error text, if it has refused a call
    refused_count: int = 0
    abandoned_count: int = 0  # calls that were written and then dropped without a reply


class FailureDetector:
    """Probes exporting nodes, and fails the calls and watches that they do not confirm."""

    def __init__(
        self, client: RpcClient, send_queue: SendQueue, clock: HeartbeatClock, sender: str, status_inbox: str
    ) -> None:
        self.export_status_prefix = f"{status_inbox}.export."
        self.node_status_subject = f"{status_inbox}.node"
        self._client = client
        self._send_queue = send_queue
        self._clock = clock
        self._sender = sender.encode()
        self._nodes: dict[str, _Node] = {}
        self._targets: dict[str, _Target] = {}
        self._watches: dict[str, _Watch] = {}
        self._detached_watches: set[_Watch] = set()

    def start_watch(self, name: str) -> None:
        """Start monitoring `name`."""
        watch = self._watches[name] = _Watch(name, self._clock.tick)
        self._detached_watches.add(watch)
        self._probe_name(name)

    def stop_watch(self, name: str) -> None:
        """Stop monitoring `name`, if it is monitored."""
        if watch := self._watches.pop(name, None):
            (self._detached_watches if watch.node is None else watch.node.watches).discard(watch)

    def record_abandoned_call(self, name: str) -> None:
        """Record that a written call to `name` is no longer in flight, though the broker may yet refuse it."""
        self._get_target(name).abandoned_count += 1

    def check_liveness(self) -> None:
        """Fail what has expired, and send the probes of this tick."""
        expired_tick = self._clock.tick - MAX_MISSED_HEARTBEATS
        for node in self._nodes.values():
            node.lag_by_tick = {tick: lag for tick, lag in node.lag_by_tick.items() if tick > expired_tick}
            self._check_node(node)
        for watch in list(self._detached_watches):
            if watch.confirmed_tick <= expired_tick:
                error = Unreachable(f"export {watch.name!r} did not reply to probes {self._describe_limit()}")
                self._client.watches.notify_watchers(watch.name, State.FAILED, error)
            else:
                self._probe_name(watch.name)
        self._targets = {name: self._get_target(name) for name in self._client.windows}
        for window in list(self._client.windows.values()):
            self._check_calls(window)
        called_node_ids = {node_id for target in self._targets.values() for node_id in target.node_ids}
        self._nodes = {
            node_id: node
            for node_id, node in self._nodes.items()
            if node.watches or (node_id in called_node_ids and node.confirmed_tick > expired_tick)
        }
        for node_id in self._nodes:
            subject = NODE_PROBE_PREFIX + node_id
            self._send_queue.add_publication(subject, (subject, self._sender, self.node_status_subject))

    def on_export_status(self, subject: str, payload: bytes, reply_subject: str) -> None:
        """Handle a reply to the probe of a name."""
        name = subject.removeprefix(self.export_status_prefix)
        watch = self._watches.get(name)
        if not payload:
            if watch is not None:
                self._on_no_responders(watch)
            return
        status = decode(payload, type=ExportStatus)
        node_id = status.node_id or status.export_id
        node = self._nodes.setdefault(node_id, _Node(self._clock.tick, status.termination_count))
        self._confirm_node(node, status.lag, status.pending_ids)
        if name in self._client.windows:
            self._get_target(name).node_ids.add(node_id)
        if watch is not None and status.is_established:
            self._confirm_watch(watch, node, status)

    def on_node_status(self, subject: str, payload: bytes, reply_subject: str) -> None:
        """Handle a reply to the probe of a node."""
        if not payload:  # proves nothing: the node may be reconnecting
            return
        status = decode(payload, type=NodeStatus)
        node = self._nodes.get(status.node_id)
        if node is None:
            return
        self._confirm_node(node, status.lag, status.pending_ids)
        node.is_lagging = status.lag > self._clock.interval
        # Notices use another connection than this status, so they get some ticks to arrive.
        if node.termination_count >= node.reported_termination_count or node.is_lagging:
            node.reported_termination_count = status.termination_count
            node.reported_tick = self._clock.tick
        elif self._clock.tick - node.reported_tick >= _SUSPICION_TICKS:
            node.termination_count = status.termination_count
            for watch in list(node.watches):
                self._detach_watch(watch)

    def on_termination(self, subject: str, payload: bytes, reply_subject: str) -> None:
        """Handle the notice that an export has terminated."""
        termination = decode(payload, type=Termination)
        node = self._nodes.get(termination.node_id)
        if node is not None and termination.sequence_number == node.termination_count + 1:
            node.termination_count += 1
        watch = self._watches.get(subject.removeprefix(TERMINATION_PREFIX))
        if watch is None:
            return
        if termination.is_group:  # a group terminates with its last member
            watch.member_termination = termination
            self._detach_watch(watch)
            self._probe_name(watch.name)
        elif watch.export is None or watch.export.export_id == termination.export_id:
            self._client.watches.notify_watchers(watch.name, termination.state, termination.create_error())

    def on_refusal(self, subject: str, text: str) -> None:
        """Report a publication that the broker denied. `subject` is in lower case."""
        for watch in list(self._detached_watches):
            if watch.export is None and subject == NAME_PROBE_PREFIX + watch.name.lower():
                error = Unreachable(f"cannot watch {watch.name!r}: NATS reported {text}")
                self._client.watches.notify_watchers(watch.name, State.FAILED, error)
        windows = [one for one in self._client.windows.values() if subject == CALL_PREFIX + one.name.lower()]
        for window in windows:
            self._get_target(window.name).refusal = text
        if len(windows) != 1:
            return
        # The error does not identify the call, and permissions can change between two calls. Only when there
        # is one error for each unanswered call is it certain that none was delivered. Otherwise they expire.
        window, target = windows[0], self._get_target(windows[0].name)
        target.refused_count += 1
        if target.refused_count == len(window.in_flight_calls) + target.abandoned_count:
            target.refused_count = target.abandoned_count = 0
            for call in list(window.in_flight_calls.values()):
                self._send_queue.withdraw_publication(call.id)
                error = UnreachableNotDelivered(f"cannot call {window.name!r}: NATS reported {text}")
                self._client.fail_call(call, error)

    def _get_target(self, name: str) -> _Target:
        return self._targets.get(name) or self._targets.setdefault(name, _Target())

    def _describe_limit(self) -> str:
        return f"within dead_after={self._clock.interval * HEARTBEATS_PER_DEAD_AFTER:g} s"

    def _probe_name(self, name: str) -> None:
        subject = NAME_PROBE_PREFIX + name
        self._send_queue.add_publication(subject, (subject, self._sender, self.export_status_prefix + name))

    def _confirm_node(self, node: _Node, lag: float, pending_ids: list[int]) -> None:
        tick = node.confirmed_tick = self._clock.tick
        node.lag_by_tick[tick] = max(lag, node.lag_by_tick.get(tick, 0.0))
        for call_id in pending_ids:
            if (call := self._client.pending_calls.get(call_id)) is not None:
                call.confirmed_tick = tick

    def _check_node(self, node: _Node) -> None:
        silent_ticks = self._clock.tick - node.confirmed_tick
        if silent_ticks > _SUSPICION_TICKS:
            node.is_lagging = False
            for watch in list(node.watches):
                # A group may have a live member elsewhere. Any other watch can only expire.
                if silent_ticks >= MAX_MISSED_HEARTBEATS or (watch.export and watch.export.is_group):
                    self._detach_watch(watch)

    def _check_calls(self, window: SendWindow) -> None:
        target = self._get_target(window.name)
        target.node_ids = {node_id for node_id in target.node_ids if node_id in self._nodes}
        nodes = [self._nodes[node_id] for node_id in target.node_ids]
        # The largest recent lag, not the latest: a node that has just caught up still has replies in transit.
        lag = max((lag for node in nodes for lag in node.lag_by_tick.values()), default=0.0)
        expired_tick = self._clock.tick - MAX_MISSED_HEARTBEATS - int(lag / self._clock.interval)
        suspect_tick = self._clock.tick - _SUSPICION_TICKS
        suspect_calls = [
            call for call in window.in_flight_calls.values() if call.confirmed_tick <= suspect_tick
        ]
        if suspect_calls and not any(node.is_lagging for node in nodes):
            self._probe_name(window.name)
        reason = f"export {window.name!r} did not confirm the call {self._describe_limit()}"
        if target.refusal:
            reason += f" (NATS reported {target.refusal})"
        for call in suspect_calls:
            if call.confirmed_tick > expired_tick:
                continue
            if self._send_queue.withdraw_publication(call.id):
                error: Unreachable = UnreachableNotDelivered(f"{reason}; the message was not sent")
            else:
                target.abandoned_count += 1
                error = Unreachable(f"{reason}; the message may have been handled")
            self._client.fail_call(call, error)

    def _confirm_watch(self, watch: _Watch, node: _Node, status: ExportStatus) -> None:
        known = watch.export
        if known and known.export_id != status.export_id and not (known.is_group and status.is_group):
            return  # another actor has taken the name; the watched one remains unconfirmed
        if watch.member_termination and watch.member_termination.export_id == status.export_id:
            return  # sent before that member terminated
        watch.export = status
        watch.confirmed_tick = self._clock.tick
        # A status that predates a notice from its node may be stale, and an attached watch is not probed.
        if watch.node is None and status.node_id and status.termination_count >= node.termination_count:
            watch.member_termination = None
            watch.node = node
            node.watches.add(watch)
            self._detached_watches.remove(watch)

    def _detach_watch(self, watch: _Watch) -> None:
        if watch.node is not None:
            watch.confirmed_tick = watch.node.confirmed_tick
            watch.node.watches.remove(watch)
            watch.node = None
            self._detached_watches.add(watch)

    def _on_no_responders(self, watch: _Watch) -> None:
        # Once an export is known, this alone proves nothing: its node may be reconnecting.
        if termination := watch.member_termination:
            self._client.watches.notify_watchers(watch.name, termination.state, termination.create_error())
        elif watch.export is None:
            error = ActorStopped(f"{watch.name!r} is not exported")
            self._client.watches.notify_watchers(watch.name, State.FAILED, error)
