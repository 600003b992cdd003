"""The owner's side of events: the registered feeds, and an ordered outbox for each subscribing node."""

import asyncio
import itertools
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from typing import Final, NamedTuple

import msgspec

from uvactor import ActorError

from .._call import REDIRECTED, RETURNED, SUBSCRIBE, Call
from .._cluster.peers import Peers
from .._cluster.protocol import Delivery
from .._hosting.host import Host
from .._hosting.shard import Shard
from .._store.membership import View

_MAX_OUTBOX_SIZE: Final = 64 * 2**20
_ENTRY_OVERHEAD: Final = 100  # bytes, in memory and more than on the wire
_RETRY_DELAY: Final = 0.1

type _Feeds = dict[str, set[tuple[int, int]]]


class _Entry(NamedTuple):
    shard: Shard
    key: str
    feed_id: int
    event: bytes | None  # None ends the feed

    @property
    def size(self) -> int:
        return len(self.event or b"") + _ENTRY_OVERHEAD


class _Outbox:
    """The events that one node has not acknowledged."""

    def __init__(self) -> None:
        self.entries: deque[_Entry] = deque()
        self.size = 0
        self.task: asyncio.Task[None] | None = None

    def append_entry(self, entry: _Entry) -> None:
        self.entries.append(entry)
        self.size += entry.size
        entry.shard.pending_event_count += 1

    def take_entries(self, max_size: float) -> list[_Entry]:
        """Remove and return the oldest entries: as many as fit in `max_size`, and at least one."""
        entries: list[_Entry] = []
        while self.entries and (not entries or self.entries[0].size <= max_size):
            entries.append(self.entries.popleft())
            self.size -= entries[-1].size
            max_size -= entries[-1].size
        return entries


def _mark_settled(entries: list[_Entry]) -> None:
    for entry in entries:
        entry.shard.pending_event_count -= 1


class Publisher:
    """Sends committed events to feeds. `deliver_locally` takes those of this node's own feeds."""

    def __init__(
        self, host: Host, peers: Peers, deliver_locally: Callable[[int, bytes | None], None]
    ) -> None:
        self._host = host
        self._peers = peers
        self._deliver_locally = deliver_locally
        self._outboxes: dict[int, _Outbox] = {}
        self._sequence_numbers = itertools.count(1)

    def change_feed(self, shard: Shard, call: Call) -> None:
        """Handle a SUBSCRIBE or UNSUBSCRIBE request. Its result is the shard's failover count."""
        node_id, feed_id = msgspec.msgpack.decode(call.payload, type=tuple[int, int])
        if call.kind != SUBSCRIBE:
            self._remove_feed(shard, call.key, node_id, feed_id)
        elif node_id in self._peers.view.nodes:
            shard.feeds.setdefault(call.key, set()).add((node_id, feed_id))
        else:  # the subscriber has joined since this node read the view
            return call.finish(REDIRECTED, b"")
        return call.finish(RETURNED, msgspec.msgpack.encode(shard.failover_count))

    def publish_events(self, shard: Shard, key: str, events: list[bytes]) -> None:
        """Send the committed `events` of `key` to its feeds."""
        for event in events:
            for node_id, feed_id in list(shard.feeds.get(key, ())):
                self._send_entry(node_id, _Entry(shard, key, feed_id, event))

    def drop_feeds(self, shard: Shard, key: str) -> None:
        """End the feeds of `key` with `SubscriptionLost`."""
        for node_id, feed_id in shard.feeds.pop(key, ()):
            self._send_entry(node_id, _Entry(shard, key, feed_id, None))

    def encode_feeds(self, shard: Shard) -> str | None:
        """Return the feeds of `shard` for its next owner."""
        return msgspec.json.encode(shard.feeds).decode() if shard.feeds else None

    def restore_feeds(self, shard: Shard, encoded: str | None, view: View) -> None:
        """Register the feeds that the previous owner of `shard` left."""
        if encoded is not None:
            shard.feeds = msgspec.json.decode(encoded, type=_Feeds)
            self._remove_departed_feeds(shard, view)

    def remove_departed_nodes(self, view: View) -> None:
        """Forget the feeds and the outboxes of the nodes that are not in `view`."""
        for shard in self._host.get_owned_shards():
            self._remove_departed_feeds(shard, view)
        for node_id in self._outboxes.keys() - view.nodes.keys():
            self._close_outbox(node_id)

    def close_outboxes(self) -> None:
        """Discard all unacknowledged events."""
        for node_id in list(self._outboxes):
            self._close_outbox(node_id)

    def _close_outbox(self, node_id: int) -> None:
        outbox = self._outboxes.pop(node_id)
        _mark_settled(outbox.take_entries(float("inf")))
        if outbox.task is not None:
            outbox.task.cancel()

    def _remove_departed_feeds(self, shard: Shard, view: View) -> None:
        departed = [
            (key, *feed) for key, feeds in shard.feeds.items() for feed in feeds if feed[0] not in view.nodes
        ]
        for key, node_id, feed_id in departed:
            self._remove_feed(shard, key, node_id, feed_id)

    @staticmethod
    def _remove_feed(shard: Shard, key: str, node_id: int, feed_id: int) -> None:
        if feeds := shard.feeds.get(key):
            feeds.discard((node_id, feed_id))
            if not feeds:
                del shard.feeds[key]

    def _send_entry(self, node_id: int, entry: _Entry) -> None:
        if node_id == self._host.lease.node_id:
            self._deliver_locally(entry.feed_id, entry.event)
            return
        if (outbox := self._outboxes.get(node_id)) is None:
            outbox = self._outboxes[node_id] = _Outbox()
        outbox.append_entry(entry)
        if outbox.size > _MAX_OUTBOX_SIZE:
            self._drop_backlog(node_id, outbox)
        if outbox.task is None:
            outbox.task = asyncio.create_task(self._send_deliveries(node_id, outbox))

    def _drop_backlog(self, node_id: int, outbox: _Outbox) -> None:
        """Replace the queued events by one entry per feed that ends it."""
        entries = outbox.take_entries(float("inf"))
        _mark_settled(entries)
        for entry in {entry._replace(event=None) for entry in entries}:
            self._remove_feed(entry.shard, entry.key, node_id, entry.feed_id)
            outbox.append_entry(entry)

    async def _send_deliveries(self, node_id: int, outbox: _Outbox) -> None:
        while entries := outbox.take_entries(self._host.max_message_size):
            events = [(entry.feed_id, entry.event) for entry in entries]
            delivery = Delivery(node_id, self._host.lease.node_id, next(self._sequence_numbers), events)
            try:
                while not await self._try_delivery(delivery):
                    await asyncio.sleep(_RETRY_DELAY)
            finally:
                _mark_settled(entries)
        outbox.task = None

    async def _try_delivery(self, delivery: Delivery) -> bool:
        with suppress(ActorError):
            await self._peers.send_message(delivery)
            return True
        return False
