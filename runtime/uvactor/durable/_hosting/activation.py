# Compiled by mypyc.
"""An entity in memory: its instance, its transaction and its uncommitted writes.

An activation has at most two writes: one that the committer is storing, and the open one, into which further
transactions merge. `encoded_state` is the state after both. A transaction compares with it to find out whether
anything changed, and rolls back to it.

If a write fails, memory is ahead of the store. The activation then has a `failure`, which is the outcome of
every call that has seen the lost state, and its actor loads it again before the next call.
"""

import asyncio
from collections.abc import Sequence
from contextvars import ContextVar
from typing import TYPE_CHECKING, Any, Final, final

from .._call import INVOKE, REDIRECTED, RETURNED, UNKNOWN, Call
from .._encoding.method import Method
from .._encoding.state import StateCodec
from .._encoding.tagged import decode_exception
from .shard import Shard
from .write import Write

if TYPE_CHECKING:
    from .host import Host

# Set in an entity's actor, and so also in the tasks that its methods create.
CURRENT_ACTIVATION: Final[ContextVar[Activation | None]] = ContextVar("uvactor.durable", default=None)


@final
class Activation:
    """The transactional state of one key. All methods are synchronous; `EntityActor` does the waiting."""

    def __init__(self, host: Host, shard: Shard, key: str) -> None:
        self.host = host
        self.shard = shard
        self.key = key
        self.codec: StateCodec = shard.entity_type.codec
        self._methods: dict[str, Method] = shard.entity_type.methods
        self.ref: Any = None
        self.last_used = 0.0
        self.is_running = False
        self.is_deactivating = False
        self.is_retired = False  # the key's next call gets a new activation

        self.entity: Any = None
        self.version = 0
        self.encoded_state = b""
        self.has_stored_state = False
        self.has_generated_defaults = False  # which a reload would generate differently
        self.failure: tuple[int, bytes] | None = None
        self.committing_write: Write | None = None
        self.open_write: Write | None = None

        # The running transaction.
        self.is_in_transaction = False
        self.idempotency_key: str | None = None
        self.firing_alarm: str | None = None  # to be deleted when the transaction ends
        self._deleted_state: bytes | None = None  # the JSON of the default that `delete_state` installed
        self._alarms: dict[str, int | None] | None = None
        self._events: list[bytes] | None = None

    # Loading

    def is_loaded(self) -> bool:
        return self.entity is not None and self.failure is None

    def load_entity(self, row: Sequence[Any] | None) -> None:
        """Create the instance from the stored (version, state), or from the default if there is no row."""
        stored: str | None = None if row is None else row[1]
        state, self.encoded_state, self.has_generated_defaults = self.codec.load_state(self.key, stored)
        self.version = 0 if row is None else row[0]
        self.has_stored_state = stored is not None
        cls: Any = self.shard.entity_type.cls
        entity = cls.__new__(cls)
        entity._activation = self
        entity.key = self.key
        entity.state = state
        entity.__init__()
        self.entity = entity

    def unload_entity(self) -> None:
        """Drop the instance, so that the next call loads the stored state."""
        self.entity = None
        if not self.is_retired:
            self.failure = None

    # A transaction

    def begin_call(self, call: Call) -> bool:
        """Begin the transaction of `call`. Return False if the call must not start."""
        if self.failure is not None or self.host.get_loop_time() > call.deadline:
            return False
        call.is_started = True
        self.idempotency_key = call.idempotency_key
        self.is_in_transaction = True
        return True

    def get_method(self, name: str) -> Method:
        method = self._methods.get(name)
        if method is None:
            type_name = self.shard.entity_type.name
            raise AttributeError(f"{type_name} has no method {name!r} in the process that owns the key")
        return method

    def start_method(self, call: Call) -> Any:
        """Begin the transaction of `call` and return its method's coroutine, or None if it must not start."""
        method = self.get_method(call.name)
        arguments = method.decode_arguments(call.payload)
        return method.invoke(self.entity, arguments) if self.begin_call(call) else None

    def commit_result(self, call: Call, value: object) -> bytes:
        """Commit the transaction of `call`, provided that its caller can be given `value`. Return it encoded."""
        result = self.get_method(call.name).encode_result(value)
        self.host.check_message_size("the result", result)
        self.commit_transaction()
        return result

    def change_alarm(self, name: str, due_at: int | None) -> None:
        """Set the alarm `name` to the Unix time `due_at` in milliseconds, or cancel it with None."""
        if self._alarms is None:
            self._alarms = {}
        self._alarms[name] = due_at

    def add_event(self, event: bytes) -> None:
        self.host.check_message_size("the event", event)
        if self._events is None:
            self._events = []
        self._events.append(event)

    def delete_state(self) -> None:
        self.entity.state, self._deleted_state = self.codec.create_default()
        self._alarms = None

    def commit_changes(self) -> None:
        """Merge the transaction's changes so far into the open write. Raises `StateError` if they are invalid."""
        if self.failure is not None:
            raise decode_exception(self.failure[1])
        encoded = self.codec.encode_if_changed(self.entity.state, self.encoded_state)
        is_deleting = self._deleted_state is not None
        if encoded is not None or is_deleting or self.has_generated_defaults:
            if encoded is not None:
                self.encoded_state = encoded
            self.has_stored_state = not is_deleting or self.encoded_state != self._deleted_state
            self.has_generated_defaults = False
            write = self._get_versioned_write()
            if is_deleting:
                self._deleted_state = None
                write.clears_alarms = True
                write.alarms = None
        if self._alarms is not None:
            self._commit_alarms(self._alarms)
        if self._events is not None:
            write = self._get_open_write()
            if write.events is None:
                write.events = []
            write.events.extend(self._events)
            self._events = None

    def _commit_alarms(self, alarms: dict[str, int | None]) -> None:
        write = self._get_versioned_write()
        if write.alarms is None:
            write.alarms = {}
        write.alarms.update(alarms)
        self._alarms = None
        if self.firing_alarm in alarms:
            self.firing_alarm = None

    def commit_transaction(self) -> None:
        """End the transaction, and keep its changes."""
        self.commit_changes()
        # The alarm is deleted only now, so that it fires again after `save_state` and a crash.
        if self.firing_alarm is not None:
            self._commit_alarms({self.firing_alarm: None})
        self.is_in_transaction = False
        self.idempotency_key = None

    def add_result(self, idempotency_key: str, fingerprint: str, result: str, expires_at: int) -> None:
        """Store the result of the idempotent call that has just committed, in the same write."""
        write = self._get_versioned_write()
        if write.results is None:
            write.results = {}
        write.results[idempotency_key] = fingerprint, result, expires_at

    def roll_back_transaction(self) -> None:
        """End the transaction, if there is one, and discard its changes."""
        if self.is_in_transaction:
            self.is_in_transaction = False
            self.idempotency_key = None
            self.firing_alarm = None
            self._deleted_state = None
            self._alarms = None
            self._events = None
            self.entity.state, self.encoded_state = self.codec.restore_state(self.encoded_state)

    # The output gate

    def finish_call(self, call: Call, status: int, result: bytes) -> None:
        """Set the outcome of `call`, and deliver it once all that it may have seen is on disk."""
        failure = self.failure
        if failure is not None:
            if call.is_started:
                call.finish(failure[0], failure[1])
            else:
                call.finish(REDIRECTED, b"")
            return
        call.status = status
        call.result = result
        if self.open_write is not None or not self.host.lease.is_valid():
            # Without a lease, even an empty commit is needed: it proves that this node still owns the key.
            self._get_open_write().calls.append(call)
        elif self.committing_write is not None:
            self.committing_write.calls.append(call)
        else:
            call.deliver()

    def has_uncommitted_output(self) -> bool:
        """Return whether memory may be ahead of the store."""
        return self.open_write is not None or self.committing_write is not None or self.failure is not None

    def create_commit_future(self) -> asyncio.Future[tuple[int, bytes]]:
        """Return a future that is done once the writes so far are on disk, with their outcome."""
        barrier = Call(INVOKE, "", "", 0, "", b"")
        barrier.is_started = True
        future: asyncio.Future[tuple[int, bytes]] = self.host.loop.create_future()
        barrier.future = future
        self.finish_call(barrier, RETURNED, b"")
        return future

    def get_uncommitted_writes(self) -> list[Write]:
        """Return the writes that the store may not have yet, newest first."""
        return [write for write in (self.open_write, self.committing_write) if write is not None]

    def _get_open_write(self) -> Write:
        write = self.open_write
        if write is None:
            write = self.open_write = Write(self)
            self.host.committer.add_write(write)
        return write

    def _get_versioned_write(self) -> Write:
        write = self._get_open_write()
        if write.version == 0:
            self.version += 1
            write.version = self.version
        write.state = self.encoded_state if self.has_stored_state else None
        return write

    def close_open_write(self) -> None:
        """The committer has taken the open write; further transactions go into a new one."""
        self.committing_write = self.open_write
        self.open_write = None

    def remove_write(self, write: Write) -> None:
        if self.committing_write is write:
            self.committing_write = None

    def invalidate_state(self, status: int, result: bytes) -> None:
        """Fail the uncommitted writes and the running call with this outcome, and have the state reloaded."""
        self.failure = status, result
        write = self.committing_write
        if status == UNKNOWN and write is not None and write.events is not None:
            self.host.publisher.drop_feeds(self.shard, self.key)  # the events may have been committed
        for write in self.get_uncommitted_writes():
            write.fail(status, result)
        self.committing_write = None
        self.open_write = None
