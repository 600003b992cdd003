# Compiled by mypyc.
"""An entity's state as JSON, with the checks that keep stored data whole.

msgspec encodes without regard to annotations, writes NaN as null, and skips unknown fields when it decodes.
So a state is stored only if it decodes to the same values and types, and loaded only if no stored field
would be lost.
"""

from collections.abc import Callable
from typing import Any, Final, final

import msgspec

from .._errors import StateError
from .annotations import check_annotation
from .fields import find_unknown_field, get_field_names
from .round_trip import find_difference, may_hide_change

MAX_STATE_SIZE: Final = 8 * 1024 * 1024
_encode_json: Final[Callable[[object], bytes]] = msgspec.json.Encoder().encode


@final
class StateCodec:
    """Encodes and decodes the state of one entity type."""

    def __init__(self, type_name: str, state_type: Any, migrate: Callable[[Any], object] | None) -> None:
        if not isinstance(state_type, type) or get_field_names(state_type) is None:
            raise TypeError(
                f"the state of {type_name} must be a dataclass or a msgspec.Struct, not {state_type!r}"
            )
        check_annotation(state_type, f"a field of {state_type.__name__}")
        self._type_name = type_name
        self._state_type: Any = state_type
        self._migrate = migrate
        self.decode: Callable[[bytes], object] = msgspec.json.Decoder(state_type).decode
        try:
            default = state_type()
        except TypeError as error:
            raise TypeError(f"every field of {state_type.__name__} must have a default: {error}") from error
        self._encoded_default = self.encode_if_changed(default, b"") or b""

    def create_default(self) -> tuple[object, bytes]:
        """Return a default state and its JSON."""
        state = self._state_type()
        encoded = _encode_json(state)
        return state, self._encoded_default if encoded == self._encoded_default else encoded

    def encode_if_changed(self, state: object, previous: bytes) -> bytes | None:
        """Return the JSON of `state`, or None if it is `previous`. Raises `StateError` if it can't be stored."""
        try:
            if type(state) is not self._state_type:
                raise TypeError(f"state must be a {self._state_type.__name__}, not {type(state).__name__}")
            encoded = _encode_json(state)
            is_changed = encoded != previous
            if is_changed or may_hide_change(state):
                self._check_round_trip(state, encoded)
        except Exception as error:  # `__post_init__` and `__eq__` may raise anything
            raise StateError(f"the state of {self._type_name} can't be stored: {error}") from error
        return encoded if is_changed else None

    def load_state(self, key: str, stored: str | None) -> tuple[object, bytes, bool]:
        """Return the state for the JSON `stored`, its own JSON, and whether it must be stored to stay the same.

        That is so if a default factory, such as a clock or a random id, supplied a field.
        """
        if stored is None:
            state, encoded = self.create_default()
            return state, encoded, encoded != self._encoded_default
        try:
            source = stored.encode()
            if self._migrate is not None:
                source = self._run_migration(self._migrate, source)
            state = self.decode(source)
            encoded = _encode_json(state)
            if encoded == source:
                return state, encoded, False
            unknown = find_unknown_field(msgspec.json.decode(source), state, "state")
            if unknown is not None:
                raise TypeError(f"the class has no field for {unknown}")
            return state, encoded, _encode_json(self.decode(source)) != encoded
        except Exception as error:
            raise StateError(
                f"the stored state of {self._type_name} {key!r} can't be loaded: {error}; "
                "it is unchanged, and migrate_state can convert it"
            ) from error

    def restore_state(self, encoded: bytes) -> tuple[object, bytes]:
        """Return the state that `encoded` stands for, and its JSON, in which a set may have a new order."""
        state = self.decode(encoded)
        return state, _encode_json(state)

    def _run_migration(self, migrate: Callable[[Any], object], source: bytes) -> bytes:
        stored = msgspec.json.decode(source)
        try:
            return _encode_json(migrate(stored))
        except Exception as error:
            raise ValueError(
                f"migrate_state raised {error!r} (it runs on every load, so also on state that is up to date)"
            ) from error

    def _check_round_trip(self, state: object, encoded: bytes) -> None:
        if len(encoded) > MAX_STATE_SIZE:
            raise ValueError(f"its JSON has {len(encoded)} bytes, and the limit is {MAX_STATE_SIZE}")
        difference = find_difference(state, self.decode(encoded))
        if difference is not None:
            raise ValueError(f"state{difference}")
