# Compiled by mypyc.
"""One attempt at a call: to the local host or to the key's owner, within its deadline.

`router_async.py` repeats the attempts.
"""

import asyncio
import secrets
from collections.abc import Callable
from functools import partial
from typing import Any, Final, final

from uvactor.remote import BadMessage, NotDelivered

from .._call import INVOKE, REDIRECTED, Call, create_failure
from .._errors import OutcomeUnknown
from .._hosting.activation import CURRENT_ACTIVATION, Activation
from .._hosting.host import Host
from .._store.membership import View
from .peers import Peers
from .protocol import Request, Withdrawal

_SWEEP_INTERVAL: Final = 0.5
_REPLY_GRACE_PERIOD: Final = 0.5  # a node's last replies may arrive after the view that it has left
_get_current_activation: Final[Callable[[], Activation | None]] = CURRENT_ACTIVATION.get


def describe_call(call: Call) -> str:
    return f"{call.type_name}.{call.name} on key {call.key!r}"


def _finish_remote_call(call: Call, reply: Any) -> None:
    call.reply = None
    error = None if reply.cancelled() else reply.exception()
    if reply.cancelled() or (error is not None and not isinstance(error, NotDelivered)):
        cause = error or "it has died or stopped responding"
        message = f"lost contact with the process that had {describe_call(call)}: {cause}"
        call.finish(*create_failure(OutcomeUnknown(message)))
    elif error is None:
        status, result = reply.result()
        call.finish(status, result)
    elif isinstance(error, BadMessage):
        call.finish(*create_failure(error))
    else:
        call.finish(REDIRECTED, b"")


def _expire_call(call: Call) -> None:
    if call.future is not None and not call.future.done():
        call.future.set_exception(TimeoutError())


@final
class Router:
    """Routes calls, and tracks those that wait for a commit or for another node."""

    def __init__(self, host: Host, peers: Peers, request_refresh: Callable[[], None]) -> None:
        self.host = host
        self.peers = peers
        self.request_refresh = request_refresh
        self._create_future: Callable[[], Any] = host.loop.create_future
        self._waiting_calls: dict[int, Call] = {}
        self._last_call_id = secrets.randbits(60)  # so that no two nodes use the same
        self._sweep_timer: asyncio.TimerHandle | None = None

    def begin_call(self, call: Call) -> Activation | None:
        """Start the timeout of `call`. Return the calling entity, if the call must first wait for its commits."""
        call.deadline = self.host.get_loop_time() + call.timeout
        caller = _get_current_activation()
        call.is_nested = caller is not None
        return caller if caller is not None and caller.has_uncommitted_output() else None

    def route_call(self, call: Call) -> Any:
        """Return the reference of the local actor to ask. Otherwise send or finish `call`, and return None."""
        host = self.host
        self._last_call_id += 1
        call.call_id = self._last_call_id
        shard = host.find_shard(call)
        if shard is None:
            self._send_to_owner(call)
        elif call.kind == INVOKE:
            return host.get_activation(shard, call).ref
        else:
            host.publisher.change_feed(shard, call)
        return None

    def create_future(self, call: Call) -> Any:
        """Return a future that is done when `call` is delivered, or raises `TimeoutError` at its deadline."""
        call.future = self._create_future()
        call.registry = self._waiting_calls
        self._waiting_calls[call.call_id] = call
        if call.timeout <= 2 * _SWEEP_INTERVAL:
            self._start_timer(call)
        if self._sweep_timer is None:
            self._sweep_timer = self.host.loop.call_later(_SWEEP_INTERVAL, self._sweep_waiting_calls)
        return call.future

    def abandon_call(self, call: Call) -> None:
        """Withdraw `call` if it has not started, since its caller has timed out or been cancelled."""
        call.withdraw()
        if call.reply is not None:
            call.reply.cancel()
            if call.node_id in self.peers.view.nodes and not self.host.is_closed:
                # If the owner doesn't get this, the call's deadline still applies there.
                withdrawal = self.peers.send_message(Withdrawal(call.node_id, call.call_id))
                withdrawal.add_done_callback(partial(_finish_remote_call, call))
                self.host.loop.call_later(_REPLY_GRACE_PERIOD, withdrawal.cancel)

    def apply_view(self, view: View) -> None:
        """Fail the calls that are in flight to a node that is no longer a member."""
        for call in self._waiting_calls.values():
            if call.reply is not None and call.node_id not in view.nodes:
                self.host.loop.call_later(_REPLY_GRACE_PERIOD, call.reply.cancel)

    def close(self) -> None:
        """Fail all calls that are in flight to other nodes."""
        for call in list(self._waiting_calls.values()):
            if call.reply is not None:
                call.reply.cancel()
        if self._sweep_timer is not None:
            self._sweep_timer.cancel()

    def _send_to_owner(self, call: Call) -> None:
        """Send `call` to the owner in the current view, or redirect it if that is no other node."""
        shards = self.peers.view.shards.get(call.type_name)
        node_id = shards[call.shard_index].node_id if shards else None
        if node_id is None or node_id == self.host.lease.node_id or self.host.is_closed:
            call.finish(REDIRECTED, b"")
            return
        request = Request(
            node_id,
            call.call_id,
            call.kind,
            call.type_name,
            call.key,
            call.name,
            call.payload,
            call.idempotency_key,
            call.is_nested,
            call.deadline - self.host.get_loop_time(),
        )
        call.node_id = node_id
        reply = call.reply = self.peers.send_message(request)
        reply.add_done_callback(partial(_finish_remote_call, call))

    def _sweep_waiting_calls(self) -> None:
        """Start the timers of the calls near their deadline. A timer for each would be much of a call's cost."""
        horizon = self.host.get_loop_time() + 2 * _SWEEP_INTERVAL
        for call in self._waiting_calls.values():
            if call.deadline <= horizon and not call.has_timer:
                self._start_timer(call)
        self._sweep_timer = None
        if self._waiting_calls:
            self._sweep_timer = self.host.loop.call_later(_SWEEP_INTERVAL, self._sweep_waiting_calls)

    def _start_timer(self, call: Call) -> None:
        call.has_timer = True
        self.host.loop.call_later(max(call.deadline - self.host.get_loop_time(), 0.0), _expire_call, call)
