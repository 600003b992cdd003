"""What is derived once from an `Entity` subclass: its state codec and its callable methods."""

import inspect
import typing
from typing import Any, Final

from ._encoding.method import Method, substitute_type_variables
from ._encoding.state import StateCodec
from ._entity import Entity
from ._keys import check_name

_HOOK_NAMES: Final = frozenset(["on_activate", "on_deactivate", "on_alarm"])


def _bind_type_variables(cls: type, substitutions: dict[object, object]) -> dict[object, object]:
    """Add to `substitutions` the type argument for each type variable of the base classes of `cls`."""
    for base in vars(cls).get("__orig_bases__", cls.__bases__):
        origin = typing.get_origin(base) or base
        for variable, argument in zip(
            getattr(origin, "__parameters__", ()), typing.get_args(base), strict=False
        ):
            substitutions[variable] = substitute_type_variables(argument, substitutions)
        _bind_type_variables(origin, substitutions)
    return substitutions


class EntityType:
    """An `Entity` subclass, checked. Raises `TypeError` if the class can't work as an entity."""

    def __init__(self, cls: type[Entity[Any]]) -> None:
        if not (isinstance(cls, type) and issubclass(cls, Entity)):
            raise TypeError(f"expected a subclass of Entity, not {cls!r}")
        check_name(f"{cls.__name__}.type_name", cls.type_name)
        substitutions = _bind_type_variables(cls, {})
        if (state_type := substitutions.get(Entity.__type_params__[0])) is None:
            raise TypeError(
                f"{cls.__name__} must name its state class: class {cls.__name__}(Entity[MyState])"
            )
        self.cls = cls
        self.name = cls.type_name
        migrate = None if cls.migrate_state is Entity.migrate_state else cls.migrate_state
        self.codec = StateCodec(self.name, state_type, migrate)
        self.has_activate_hook = cls.on_activate is not Entity.on_activate
        self.has_alarm_hook = cls.on_alarm is not Entity.on_alarm
        self.has_deactivate_hook = cls.on_deactivate is not Entity.on_deactivate
        self.methods: dict[str, Method] = {}
        for name, member in inspect.getmembers_static(cls):
            is_async = inspect.isfunction(member) and inspect.iscoroutinefunction(
                inspect.unwrap(member, stop=inspect.iscoroutinefunction)
            )
            if name in _HOOK_NAMES:
                if not is_async:
                    raise TypeError(f"{cls.__name__}.{name} must be an `async def`")
            elif is_async and not name.startswith("_") and member is not getattr(Entity, name, None):
                if hasattr(Entity, name) or name in ("key", "state"):
                    raise TypeError(f"{cls.__name__}.{name} hides a member of Entity; rename the method")
                self.methods[name] = Method(self.name, name, member, substitutions)
