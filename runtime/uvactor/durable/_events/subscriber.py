"""The subscriber's side of events: this process's feeds, and the subscriptions that share each one."""

import asyncio
import itertools
from collections import deque
from collections.abc import AsyncIterator, Awaitable, Callable, Coroutine
from contextlib import asynccontextmanager, suppress
from typing import Any, Final, Self

import msgspec

from uvactor import ActorError

from .._call import SUBSCRIBE, UNSUBSCRIBE, Call
from .._cluster.protocol import Delivery
from .._encoding.tagged import decode_value
from .._errors import OutcomeUnknown, SubscriptionLost
from .._keys import compute_shard_index
from .._lease import Lease
from .._store.membership import View

_MAX_BACKLOG_COUNT: Final = 10_000
_MAX_BACKLOG_SIZE: Final = 256 * 2**20


class Subscription:
    """An async iterator over one entity's events. After the last one before a gap, it raises `SubscriptionLost`."""

    def __init__(self, description: str) -> None:
        self._description = description
        self._events: deque[bytes] = deque()
        self._backlog_size = 0
        self._lost_reason: str | None = None
        self._is_ready = asyncio.Event()

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> Any:
        while not self._events:
            if self._lost_reason is not None:
                raise SubscriptionLost(
                    f"the subscription to {self._description} has ended: {self._lost_reason}"
                )
            self._is_ready.clear()
            await self._is_ready.wait()
        event = self._events.popleft()
        self._backlog_size -= len(event)
        return decode_value(event)

    def add_event(self, event: bytes) -> None:
        if len(self._events) >= _MAX_BACKLOG_COUNT or self._backlog_size >= _MAX_BACKLOG_SIZE:
            self.mark_lost(
                f"the subscriber fell {len(self._events)} events ({self._backlog_size} bytes) behind"
            )
        if self._lost_reason is None:
            self._events.append(event)
            self._backlog_size += len(event)
            self._is_ready.set()

    def mark_lost(self, reason: str) -> None:
        self._lost_reason = self._lost_reason or reason
        self._is_ready.set()


class _Feed:
    """This process's registration with the owner of one key."""

    def __init__(self, feed_id: int, node_id: int, type_name: str, key: str) -> None:
        self.feed_id = feed_id
        self.type_name = type_name
        self.key = key
        self.shard_index = compute_shard_index(key)
        self.subscriptions: set[Subscription] = set()
        self.failover_count: int | None = None  # of the shard, once the owner has confirmed the feed
        self.error: Exception | None = None  # with which the registration failed
        self.is_settled = asyncio.Event()  # it is confirmed or closed
        self.is_closed = asyncio.Event()
        self._payload = msgspec.msgpack.encode((node_id, feed_id))

    def create_call(self, kind: int) -> Call:
        return Call(kind, self.type_name, self.key, self.shard_index, "subscribe_events", self._payload)


class Subscriber:
    """Keeps this process's feeds. `send_call` routes a request to a key's owner and returns its result."""

    def __init__(
        self,
        lease: Lease,
        send_call: Callable[[Call], Awaitable[bytes]],
        start_task: Callable[[Callable[[], Coroutine[None, None, None]]], None],
    ) -> None:
        self._lease = lease
        self._send_call = send_call
        self._start_task = start_task
        self._view = View(-1, {}, {})
        self._feed_ids = itertools.count()
        self._feeds_by_id: dict[int, _Feed] = {}
        self._feeds_by_key: dict[tuple[str, str], _Feed] = {}
        self._last_sequence_numbers: dict[int, int] = {}  # by the sender's node id

    @asynccontextmanager
    async def subscribe(self, type_name: str, key: str) -> AsyncIterator[Subscription]:
        """Yield a subscription that gets every event committed from now on."""
        while True:
            feed = self._feeds_by_key.get((type_name, key)) or self._open_feed(type_name, key)
            subscription = Subscription(f"{type_name} {key!r}")
            feed.subscriptions.add(subscription)
            try:
                await feed.is_settled.wait()
                if feed.error is not None:
                    raise feed.error
                if not feed.is_closed.is_set():  # otherwise its owner failed meanwhile, so try the next one
                    yield subscription
                    return
            finally:
                subscription.mark_lost("its `async with` block was left")
                feed.subscriptions.remove(subscription)
                if not feed.subscriptions:
                    self._close_feed(feed, "it has no subscribers")

    def receive_delivery(self, delivery: Delivery) -> None:
        """Pass on the events of `delivery`, unless it is a repeat."""
        last_number = self._last_sequence_numbers.get(delivery.sender_id, 0)
        if delivery.node_id == self._lease.node_id and delivery.sequence_number > last_number:
            self._last_sequence_numbers[delivery.sender_id] = delivery.sequence_number
            for feed_id, event in delivery.events:
                self.receive_event(feed_id, event)

    def receive_event(self, feed_id: int, event: bytes | None) -> None:
        """Give `event` to the feed's subscriptions, or end them if it is None."""
        if feed := self._feeds_by_id.get(feed_id):
            if event is None:
                self._close_feed(feed, "the entity's owner could not deliver an event")
            else:
                for subscription in feed.subscriptions:
                    subscription.add_event(event)

    def apply_view(self, view: View) -> None:
        """End the feeds whose shard has failed over."""
        for node_id in self._view.nodes.keys() - view.nodes.keys():
            self._last_sequence_numbers.pop(node_id, None)
        self._view = view
        for feed in list(self._feeds_by_id.values()):
            self._check_failover(feed)

    def close_feeds(self, reason: str) -> None:
        """End every subscription with `SubscriptionLost`."""
        for feed in list(self._feeds_by_id.values()):
            self._close_feed(feed, reason)

    def _open_feed(self, type_name: str, key: str) -> _Feed:
        feed = _Feed(next(self._feed_ids), self._lease.node_id, type_name, key)
        self._start_task(lambda: self._run_feed(feed))
        self._feeds_by_id[feed.feed_id] = self._feeds_by_key[type_name, key] = feed
        return feed

    async def _run_feed(self, feed: _Feed) -> None:
        """Register `feed` with the key's owner, and unregister it once it is closed."""
        try:
            feed.failover_count = msgspec.msgpack.decode(await self._send_call(feed.create_call(SUBSCRIBE)))
        except Exception as error:
            feed.error = None if isinstance(error, OutcomeUnknown) else error
            self._close_feed(feed, str(error))
        self._check_failover(feed)
        feed.is_settled.set()
        await feed.is_closed.wait()
        with suppress(ActorError, TimeoutError):
            await self._send_call(feed.create_call(UNSUBSCRIBE))

    def _check_failover(self, feed: _Feed) -> None:
        shards = self._view.shards.get(feed.type_name)
        if (
            shards
            and feed.failover_count is not None
            and shards[feed.shard_index].failover_count > feed.failover_count
        ):
            self._close_feed(feed, "the process that owned the entity has died or stopped responding")

    def _close_feed(self, feed: _Feed, reason: str) -> None:
        if self._feeds_by_id.pop(feed.feed_id, None):
            del self._feeds_by_key[feed.type_name, feed.key]
            for subscription in feed.subscriptions:
                subscription.mark_lost(reason)
            feed.is_closed.set()
            feed.is_settled.set()
