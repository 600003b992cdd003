"""The validated arguments of `open_entities`."""

import math
from dataclasses import dataclass

from ._entity_type import EntityType


@dataclass(frozen=True, slots=True)
class Settings:
    """What the parts of a node need to know. Raises `ValueError` for a value that is out of range."""

    hosted_types: dict[str, EntityType]
    is_shared: bool  # other processes can open the store
    idle_timeout: float
    max_active: int
    call_timeout: float
    max_message_size: int
    dependencies: object

    def __post_init__(self) -> None:
        check_timeout("idle_timeout", self.idle_timeout)
        check_timeout("call_timeout", self.call_timeout)
        if not isinstance(self.max_active, int) or self.max_active < 1:
            raise ValueError(f"max_active must be a positive integer, not {self.max_active!r}")

    @property
    def store_timeout(self) -> float:
        """The timeout of a read or a commit. It is shorter than a call's, so that the caller learns the cause."""
        return max(self.call_timeout / 2, 1.0)


def check_timeout(name: str, seconds: object) -> None:
    """Raise `ValueError` unless `seconds` is a positive, finite number."""
    if not (isinstance(seconds, int | float) and 0 < seconds < math.inf):
        raise ValueError(f"{name} must be a positive, finite number of seconds, not {seconds!r}")
