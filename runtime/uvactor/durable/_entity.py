"""The base class of durable entities."""

import math
from datetime import datetime
from typing import TYPE_CHECKING, Any, ClassVar

from ._encoding.tagged import encode_value
from ._hosting.activation_async import wait_for_commit
from ._keys import check_name

if TYPE_CHECKING:
    from ._entities import Entities
    from ._hosting.activation import Activation

_MAX_TIMESTAMP = 253_402_300_799  # the end of the year 9999


class Entity[State]:
    """An actor that is addressed by class and key, and whose `state` survives the process.

    `State` is a dataclass or a `msgspec.Struct` in which every field has a default. Each public `async def`
    of a subclass is a call: a transaction over the state, alarms and events, which commits when the method
    returns and rolls back when it raises. Other attributes of the instance are neither stored nor rolled back.
    """

    type_name: ClassVar[str] = "Entity"
    """The name under which the entities are stored. Each subclass's own name, unless it sets another."""

    call_timeout: ClassVar[float | None] = None
    """The default timeout of calls to this type in seconds, in place of the one of `open_entities`."""

    companion_types: ClassVar[tuple[type[Entity[Any]], ...]] = ()
    """Entity classes that are hosted wherever this one is."""

    key: str
    state: State
    _activation: Activation

    def __init_subclass__(cls, **kwargs: object) -> None:
        super().__init_subclass__(**kwargs)
        if "type_name" not in vars(cls):
            cls.type_name = cls.__name__

    @property
    def entities(self) -> Entities:
        """The store's entities, for calls to others."""
        return self._activation.host.entities

    @property
    def dependencies(self) -> Any:
        """The `dependencies` argument of `open_entities` in this process."""
        return self._activation.host.dependencies

    @property
    def idempotency_key(self) -> str | None:
        """The idempotency key of the running call, if it has one."""
        return self._activation.idempotency_key

    def set_alarm(self, name: str, delay: float | None = None, *, at: datetime | float | None = None) -> None:
        """Have `on_alarm(name)` called `delay` seconds from now, or `at` an aware datetime or a Unix time.

        It replaces a pending alarm with the same name. An alarm in the past fires at once.
        """
        activation = self._get_activation("set_alarm")
        if not activation.shard.entity_type.has_alarm_hook:
            raise TypeError(f"{type(self).__name__} can't set an alarm, since it defines no on_alarm")
        check_name("an alarm's name", name)
        if delay is not None and at is None:
            timestamp = activation.host.get_time() + delay
        elif delay is not None or at is None:
            raise TypeError("set_alarm takes exactly one of delay and at")
        elif not isinstance(at, datetime):
            timestamp = at
        elif at.utcoffset() is None:
            raise ValueError(f"at must have a time zone, as datetime.now(UTC) does, but is {at!r}")
        else:
            timestamp = at.timestamp()
        if not timestamp <= _MAX_TIMESTAMP:
            raise ValueError(f"an alarm must be due before the year 10000, not at delay={delay!r}, at={at!r}")
        activation.change_alarm(name, math.ceil(max(timestamp, 0) * 1000))

    def cancel_alarm(self, name: str) -> None:
        """Cancel the alarm `name`, if it is pending."""
        activation = self._get_activation("cancel_alarm")
        check_name("an alarm's name", name)
        activation.change_alarm(name, None)

    def publish_event(self, event: object) -> None:
        """Send a copy of `event` to this entity's subscribers once the call has committed."""
        self._get_activation("publish_event").add_event(encode_value(event))

    def delete_state(self) -> None:
        """Remove the stored state and all pending alarms. `state` is then the default again."""
        self._get_activation("delete_state").delete_state()

    async def save_state(self) -> None:
        """Commit the call's changes so far, and wait until they are on disk. A later rollback keeps them."""
        activation = self._get_activation("save_state")
        activation.commit_changes()
        await wait_for_commit(activation)

    async def on_activate(self) -> None:
        """Run after the state has been loaded, before the first call, as a transaction of its own."""

    async def on_deactivate(self) -> None:
        """Run before the instance is dropped from memory. It doesn't run if the process dies."""

    async def on_alarm(self, name: str) -> None:
        """Handle the alarm `name`, as a transaction. If it raises, the alarm is retried with backoff."""
        raise NotImplementedError(
            f"{type(self).__name__} has set the alarm {name!r}, but defines no on_alarm"
        )

    @staticmethod
    def migrate_state(stored: dict[str, Any]) -> dict[str, Any]:
        """Convert stored JSON to the present fields. It runs on every load, so also on up-to-date state."""
        return stored

    def _get_activation(self, method_name: str) -> Activation:
        activation: Activation | None = getattr(self, "_activation", None)
        if activation is None or activation.entity is not self or not activation.is_in_transaction:
            raise RuntimeError(
                f"{method_name}() works only during a call or a hook of this {type(self).__name__}; "
                "call its methods through entities.get_proxy()"
            )
        return activation
