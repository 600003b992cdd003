# Compiled by mypyc.
"""One entity's part of a group commit."""

from typing import TYPE_CHECKING, final

from .._call import Call
from .._store.records import Changes

if TYPE_CHECKING:
    from .activation import Activation


@final
class Write:
    """The merged transactions of one entity, and the output that waits for them to be on disk."""

    def __init__(self, activation: Activation) -> None:
        self.activation = activation
        self.version = 0  # that the entity's row gets; 0 while there is only output, and nothing to store
        self.state: bytes | None = None  # None stands for the default state
        self.clears_alarms = False  # before `alarms` apply
        self.alarms: dict[str, int | None] | None = None  # by name: the due time, or None to cancel
        self.results: dict[str, tuple[str, str, int]] | None = None  # by idempotency key: the other columns
        self.events: list[bytes] | None = None
        self.calls: list[Call] = []
        self.is_done = False

    def add_rows(self, changes: Changes) -> None:
        """Append what this write stores to `changes`."""
        if self.version == 0:
            return
        shard = self.activation.shard
        type_name: str = shard.entity_type.name
        key = self.activation.key
        state = self.state
        changes.entities.append((type_name, key, self.version, None if state is None else state.decode()))
        if self.clears_alarms:
            changes.cleared_alarms.append((type_name, key))
        if self.alarms is not None:
            for name, due_at in self.alarms.items():
                if due_at is None:
                    changes.cancelled_alarms.append((type_name, key, name))
                else:
                    changes.alarms.append((type_name, key, name, shard.index, due_at, 0))
        if self.results is not None:
            for idempotency_key, (fingerprint, result, expires_at) in self.results.items():
                changes.results.append((type_name, key, idempotency_key, fingerprint, result, expires_at))

    def complete(self) -> None:
        """Release the events and the calls, now that the write is on disk."""
        if self.is_done:
            return
        self.is_done = True
        activation = self.activation
        activation.remove_write(self)
        if self.events is not None:
            activation.host.publisher.publish_events(activation.shard, activation.key, self.events)
        for call in self.calls:
            call.deliver()

    def fail(self, status: int, result: bytes) -> None:
        """Give every waiting call this outcome in place of its own."""
        self.is_done = True
        for call in self.calls:
            call.finish(status, result)
