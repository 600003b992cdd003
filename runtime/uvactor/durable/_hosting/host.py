# Compiled by mypyc.
"""The shards that this node owns, and the set of active entities in them."""

import asyncio
import time
from collections import OrderedDict
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, Final, final

from .._call import DEACTIVATE, INVOKE, SUBSCRIBE, UNSUBSCRIBE, Call, create_failure
from .._errors import OutcomeUnknown
from .._keys import SHARD_COUNT
from .._lease import Lease
from .._statistics import STATISTICS
from .._store.batch_reader import BatchReader
from .._store.database import Database
from .._store.records import read_alarms, read_entities, read_results
from .activation import Activation
from .shard import DRAINING, SERVING, Shard

if TYPE_CHECKING:
    from .._entities import Entities
    from .._events.publisher import Publisher
    from .._settings import Settings
    from .committer import Committer

_DEACTIVATION: Final = Call(DEACTIVATE, "", "", 0, "", b"")
_MAX_DEACTIVATIONS_PER_SWEEP: Final = 500


@final
class Host:
    """Activates entities on demand, and deactivates the idle and the least recently used ones."""

    # Set by `Node`, since these in turn refer to the host.
    entities: Entities
    committer: Committer
    publisher: Publisher
    spawn_actor: Callable[[Activation], object]

    def __init__(self, database: Database, lease: Lease, settings: Settings) -> None:
        self.loop = asyncio.get_running_loop()
        self.get_loop_time: Callable[[], float] = self.loop.time
        self.lease = lease
        self.dependencies: object = settings.dependencies
        self.max_message_size: int = settings.max_message_size
        self.entity_reader = BatchReader(database, read_entities, settings.store_timeout)
        self.result_reader = BatchReader(database, read_results, settings.store_timeout)
        self.alarm_reader = BatchReader(database, read_alarms, settings.store_timeout)
        self.shards: dict[str, list[Shard | None]] = {}
        for type_name in settings.hosted_types:
            self.shards[type_name] = [None] * SHARD_COUNT
        self.is_closed = False
        self._idle_timeout: float = settings.idle_timeout
        self._max_active: int = settings.max_active
        # An in-memory store follows the event loop's clock, which may be virtual.
        self._clock_offset = None if settings.is_shared else time.time() - self.get_loop_time()
        self._by_last_use: Any = OrderedDict()  # of the activations that are not deactivating, oldest first
        self._move_to_end: Callable[[Activation], None] = self._by_last_use.move_to_end
        self._sweep_timer: asyncio.TimerHandle | None = None

    def get_time(self) -> float:
        """Return the Unix time by which alarms fire and results expire."""
        offset = self._clock_offset
        return time.time() if offset is None else offset + self.get_loop_time()

    def get_time_ms(self) -> int:
        return int(self.get_time() * 1000)

    def check_message_size(self, description: str, encoded: bytes) -> None:
        """Raise `ValueError` if `encoded` couldn't be sent to another node, whether or not it has to be."""
        if len(encoded) > self.max_message_size:
            raise ValueError(
                f"{description} has {len(encoded)} bytes when encoded, and the limit is {self.max_message_size}"
            )

    # Admission

    def find_shard(self, call: Call) -> Shard | None:
        """Return the shard of `call` if this node can take the call now."""
        shards = self.shards.get(call.type_name)
        shard = None if shards is None else shards[call.shard_index]
        if shard is None or not self.lease.is_valid():
            return None
        if shard.phase == SERVING:
            return shard
        is_exempt = call.is_nested or call.kind == SUBSCRIBE or call.kind == UNSUBSCRIBE
        return shard if shard.phase == DRAINING and is_exempt else None

    def get_activation(self, shard: Shard, call: Call) -> Activation:
        """Return the activation for the key of `call`, creating it if there is none."""
        if call.kind == INVOKE:
            STATISTICS.call_count += 1
        activation = shard.activations.get(call.key)
        if activation is not None:
            return activation
        activation = Activation(self, shard, call.key)
        activation.ref = self.spawn_actor(activation)
        activation.last_used = self.get_loop_time()
        shard.activations[call.key] = activation
        STATISTICS.active_count += 1
        if len(self._by_last_use) >= self._max_active:
            self.request_deactivation(next(iter(self._by_last_use)))
        self._by_last_use[activation] = None
        if self._sweep_timer is None:
            self._sweep_timer = self.loop.call_later(self._idle_timeout, self._deactivate_idle)
        return activation

    def mark_running(self, activation: Activation) -> None:
        activation.is_running = True
        activation.last_used = self.get_loop_time()

    def mark_idle(self, activation: Activation) -> None:
        activation.is_running = False
        self._mark_used(activation)

    def _mark_used(self, activation: Activation) -> None:
        activation.last_used = self.get_loop_time()
        if not activation.is_deactivating:
            self._move_to_end(activation)

    # Deactivation

    def request_deactivation(self, activation: Activation) -> None:
        """Have `activation` unload and stop after the calls that it has queued."""
        if activation.is_deactivating:
            return
        if activation.ref.try_tell(_DEACTIVATION):
            activation.is_deactivating = True
            del self._by_last_use[activation]
        else:  # its mailbox is full
            self._mark_used(activation)

    def _deactivate_idle(self) -> None:
        self._sweep_timer = None
        delay = 0.0
        for _ in range(_MAX_DEACTIVATIONS_PER_SWEEP):
            if not self._by_last_use:
                return
            oldest: Activation = next(iter(self._by_last_use))
            delay = oldest.last_used + self._idle_timeout - self.get_loop_time()
            if delay > 0:
                break
            if oldest.is_running:
                self._mark_used(oldest)
            else:
                self.request_deactivation(oldest)
        self._sweep_timer = self.loop.call_later(max(delay, 0.001), self._deactivate_idle)

    def remove_activation(self, activation: Activation) -> None:
        """Stop routing calls to `activation`."""
        if not activation.is_retired:
            activation.is_retired = True
            activation.is_deactivating = True
            self._by_last_use.pop(activation, None)
            del activation.shard.activations[activation.key]
            STATISTICS.active_count -= 1

    # Shards

    def get_owned_shards(self) -> list[Shard]:
        return [shard for shards in self.shards.values() for shard in shards if shard is not None]

    def is_owner_of(self, shard: Shard) -> bool:
        """Return whether `shard` has been neither handed over nor abandoned."""
        return self.shards[shard.entity_type.name][shard.index] is shard

    def remove_shard(self, shard: Shard) -> None:
        if self.is_owner_of(shard):
            self.shards[shard.entity_type.name][shard.index] = None

    def abandon_shards(self, reason: str) -> None:
        """Give up all shards at once. Calls that are running or uncommitted get `OutcomeUnknown(reason)`."""
        status, result = create_failure(OutcomeUnknown(reason))
        for shard in self.get_owned_shards():
            self.remove_shard(shard)
            for activation in list(shard.activations.values()):
                activation.invalidate_state(status, result)
                self.request_deactivation(activation)
                self.remove_activation(activation)

    def close(self) -> None:
        """Abandon what is left, and cancel the timer and the reads."""
        self.is_closed = True
        self.abandon_shards("the entity store was closed during the call")
        if self._sweep_timer is not None:
            self._sweep_timer.cancel()
        for reader in (self.entity_reader, self.result_reader, self.alarm_reader):
            reader.close()
