# Compiled by mypyc.
"""A shard that this node owns: the unit in which keys move between nodes."""

from typing import TYPE_CHECKING, Final, final

if TYPE_CHECKING:
    from .._entity_type import EntityType
    from .activation import Activation

SERVING: Final = 0
DRAINING: Final = 1  # takes only the calls of running entities, which would otherwise never finish
RELEASING: Final = 2  # takes nothing: the handover may already have committed


@final
class Shard:
    """The active entities and the subscriptions of one shard."""

    def __init__(self, entity_type: EntityType, index: int, failover_count: int) -> None:
        self.entity_type = entity_type
        self.index = index
        self.failover_count = failover_count
        self.phase = SERVING
        self.activations: dict[str, Activation] = {}
        self.feeds: dict[str, set[tuple[int, int]]] = {}  # by key: (subscriber's node id, feed id)
        self.pending_event_count = 0  # sent to other nodes, and not yet acknowledged

    def is_drained(self) -> bool:
        """Return whether another node could take over now without overtaking a commit or an event."""
        return not self.activations and self.pending_event_count == 0

    def has_call_older_than(self, loop_time: float) -> bool:
        """Return whether a call that started before `loop_time` is still running."""
        return any(
            activation.is_running and activation.last_used < loop_time
            for activation in self.activations.values()
        )
