"""Flow control on the exporting node: a bound on the replies that are encoded but not yet written.

A send window bounds the size of calls, but a small call can have a large reply. The only lossless way to
bound replies is to delay the handlers that produce them. So while a connection has more than
`HIGH_WATER_MARK` bytes of unsent replies, its peers are paused: their new calls wait outside the mailbox, and
so do their asks that were in a mailbox but had not started. The actor keeps serving other callers.

Replies that can no longer be delayed, such as deferred ones, may exceed the mark. Past a hard limit they
are replaced by an error.
"""

import asyncio
from collections import OrderedDict
from collections.abc import Callable
from typing import TYPE_CHECKING, Final

from ._errors import Unreachable

if TYPE_CHECKING:
    from ._rpc_server import InboundCall

HIGH_WATER_MARK: Final = 32 * 2**20
_HARD_LIMIT_FACTOR: Final = 4
# Calls that a peer submits per event loop iteration while it resumes.
_RESUME_BATCH_SIZE: Final = 1024


class ReplyBuffer:
    """Counts the unsent reply bytes of one connection, and resumes its paused peers as they are written."""

    def __init__(self) -> None:
        self.size = 0
        self._paused_peers: dict[Peer, None] = {}  # an ordered set
        self._is_resume_scheduled = False

    def check_capacity(self, reply_size: int, max_payload_size: int) -> None:
        """Raise `Unreachable` if a reply of `reply_size` bytes would exceed the hard limit."""
        if self.size > HIGH_WATER_MARK and (
            self.size + reply_size > _HARD_LIMIT_FACTOR * max(HIGH_WATER_MARK, max_payload_size)
        ):
            raise Unreachable(
                f"the message was handled, but its reply ({reply_size} bytes) was discarded because the "
                f"exporting node has {self.size} bytes of unsent replies"
            )

    def release_bytes(self, byte_count: int) -> None:
        """Record that the transport has written `byte_count` bytes of replies."""
        self.size -= byte_count
        if self._paused_peers:
            self._schedule_resume()

    def add_paused_peer(self, peer: Peer) -> None:
        """Resume `peer` when at most half of the high-water mark is in use."""
        self._paused_peers[peer] = None
        self._schedule_resume()

    def _schedule_resume(self) -> None:
        if not self._is_resume_scheduled and self.size <= HIGH_WATER_MARK // 2:
            self._is_resume_scheduled = True
            asyncio.get_running_loop().call_soon(self._resume_peers)

    def _resume_peers(self) -> None:
        self._is_resume_scheduled = False
        for peer in list(self._paused_peers):
            if self.size > HIGH_WATER_MARK:
                break
            del self._paused_peers[peer]  # if it pauses again it goes last, so no peer starves
            peer.submit_queued_calls()


class Peer:
    """A calling node as the exporting node sees it.

    `write_reply(call_id, payload)` passes a reply to the transport, which calls
    `reply_buffer.release_bytes` once it has written it.
    """

    def __init__(self, reply_buffer: ReplyBuffer, write_reply: Callable[[int, bytes], None]) -> None:
        self.reply_buffer = reply_buffer
        self.pending_calls: dict[int, InboundCall] = {}  # in order of arrival
        self.last_one_way_call_id = 0  # the last tell or send that was submitted
        self.has_submitted_calls = False  # since asks were last withdrawn from mailboxes
        self._write_reply = write_reply
        self._queued_calls: OrderedDict[int, InboundCall] = OrderedDict()

    def is_paused(self) -> bool:
        """Return whether a new call must be queued instead of submitted."""
        return self.reply_buffer.size > HIGH_WATER_MARK or bool(self._queued_calls)

    def queue_call(self, call: InboundCall) -> None:
        """Keep `call` out of its mailbox until this peer resumes."""
        self._queued_calls[call.id] = call
        self.reply_buffer.add_paused_peer(self)

    def remove_call(self, call_id: int) -> None:
        """Unregister a call that was answered or cancelled."""
        self.pending_calls.pop(call_id, None)
        if self._queued_calls:
            self._queued_calls.pop(call_id, None)

    def cancel_call(self, call_id: int) -> None:
        """Cancel the call `call_id` if it is pending."""
        call = self.pending_calls.get(call_id)
        if call is not None:
            call.cancel_without_reply()

    def send_reply(self, call_id: int, payload: bytes) -> None:
        """Pass a reply to the transport, and pause if that exceeds the high-water mark."""
        self.reply_buffer.size += len(payload)
        self._write_reply(call_id, payload)
        if self.has_submitted_calls and self.reply_buffer.size > HIGH_WATER_MARK:
            self._withdraw_unstarted_asks()

    def submit_queued_calls(self) -> None:
        """Submit one batch of the queued calls, stopping early at the high-water mark."""
        for _ in range(_RESUME_BATCH_SIZE):
            if not self._queued_calls or self.reply_buffer.size > HIGH_WATER_MARK:
                break
            self._queued_calls.popitem(last=False)[1].submit_message()
        if self._queued_calls:
            self.reply_buffer.add_paused_peer(self)

    def _withdraw_unstarted_asks(self) -> None:
        """Move asks from their mailboxes back to the front of the queue, preserving their order."""
        self.has_submitted_calls = False
        # A tell or send cannot be withdrawn, so the asks before it must stay or it would overtake them.
        calls = [
            call
            for call in self.pending_calls.values()
            if call.id > self.last_one_way_call_id
            and call.request is not None
            and not call.request.is_started
        ]
        for call in reversed(calls):
            call.withdraw_request(report_dead_letter=False)
            if call.start_waiting():
                self.queue_call(call)
                self._queued_calls.move_to_end(call.id, last=False)
