"""The logical clock by which a node measures the silence of other nodes.

Wall-clock time would cause false positives, because a node that is busy or has a backlog receives nothing
either. So with each heartbeat the node publishes an echo to itself, behind all of its queued output, and the
clock advances one tick only after the echo has returned, or while there is no connection.
"""

import logging
import time
from typing import Final

from .client import NatsClient
from .protocol import HEARTBEATS_PER_DEAD_AFTER, MAX_MISSED_HEARTBEATS
from .send_queue import SendQueue

logger: Final = logging.getLogger("uvactor.remote")


class HeartbeatClock:
    """Counts ticks, measures this node's lag, and reconnects when the broker is unresponsive."""

    def __init__(self, nats_client: NatsClient, send_queue: SendQueue, dead_after: float) -> None:
        self.tick = 0
        self.interval = dead_after / HEARTBEATS_PER_DEAD_AFTER
        self.echo_subject = ""  # set once the client knows its inbox prefix
        self._nats_client = nats_client
        self._send_queue = send_queue
        self._echoed_tick = -1
        self._echo_sent_at = time.monotonic()  # of the last echo that returned
        self._received_count = 0
        self._silent_heartbeats = 0
        self._was_connected = True

    def get_lag(self) -> float:
        """Return the seconds by which this node's event loop is behind the broker. Thread-safe."""
        if not self._nats_client.is_connected:
            return 0.0
        return max(0.0, time.monotonic() - self._echo_sent_at - self.interval)

    async def run_heartbeat(self) -> None:
        """Advance the clock if the last echo has returned, and publish the next one."""
        is_connected, received_count = self._nats_client.is_connected, self._nats_client.received_count
        if is_connected != self._was_connected:
            self._was_connected = is_connected
            logger.warning("NATS connection %s", "restored" if is_connected else "lost")
        is_silent = is_connected and received_count == self._received_count
        self._silent_heartbeats = self._silent_heartbeats + 1 if is_silent else 0
        self._received_count = received_count
        if self._silent_heartbeats >= MAX_MISSED_HEARTBEATS:
            self.tick += MAX_MISSED_HEARTBEATS
            self._silent_heartbeats = 0
            self._nats_client.abort_socket()
            await self._nats_client.force_reconnect()
        elif self._echoed_tick == self.tick or not is_connected:
            self.tick += 1
        self.publish_echo()

    def publish_echo(self) -> None:
        """Publish an echo, unless an earlier one is still queued."""
        payload = f"{self.tick} {time.monotonic()}".encode()
        self._send_queue.add_publication(self.echo_subject, (self.echo_subject, payload, ""))

    def on_echo(self, subject: str, payload: bytes, reply_subject: str) -> None:
        """Record that the broker has processed everything that was queued before this echo."""
        tick, sent_at = payload.split()
        self._echoed_tick, self._echo_sent_at = int(tick), float(sent_at)

    def on_echo_refused(self) -> None:
        """Count a refused echo as returned. Otherwise the clock would stop, and lost calls would never fail."""
        self._echoed_tick, self._echo_sent_at = self.tick, time.monotonic()
        self._silent_heartbeats = 0
