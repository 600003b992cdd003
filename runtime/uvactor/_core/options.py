"""The options of `spawn`, `pool` and `scope`, and their validation.

Options are validated in the call that passes them, so that the traceback points to the mistake.
"""

import math
from collections.abc import Container
from dataclasses import dataclass
from typing import Literal, TypedDict


@dataclass(frozen=True, slots=True)
class Restart:
    """The failure policy that replaces the instance, and keeps the `Ref` and the mailbox.

    Attributes:
        limit: The maximum number of restarts in `within` seconds. One more failure escalates.
        within: The length of the sliding window in seconds. Backoff delays do not count towards it, so a
            crash loop escalates however long they are.
        backoff: The delay in seconds before the first restart in the window. Each further one doubles it.
    """

    limit: int = 3
    within: float = 5.0
    backoff: float = 0.0

    def __post_init__(self) -> None:
        validate_count("limit", self.limit, minimum=0)
        validate_seconds("within", self.within, positive=True)
        validate_seconds("backoff", self.backoff)


type FailurePolicy = Literal["escalate", "stop", "resume"] | Restart
type Strategy = Literal["one_for_one", "one_for_all", "rest_for_one"]


class SpawnOptions(TypedDict, total=False):
    """The keyword arguments of `Scope.spawn` and `Scope.pool`."""

    name: str | None
    mailbox: int
    on_failure: FailurePolicy
    timeout: float | None
    daemon: bool
    thread: bool
    process: bool


def validate_spawn_options(options: SpawnOptions, registered_names: Container[str]) -> None:
    """Raise `TypeError` or `ValueError` for an unknown option, an invalid value or a name in use."""
    if not SpawnOptions.__optional_keys__.issuperset(options):
        unknown_keys = options.keys() - SpawnOptions.__optional_keys__
        raise TypeError(
            f"{min(unknown_keys)!r} is not one of the options {', '.join(SpawnOptions.__annotations__)}; "
            "pass the actor's own arguments by position, or with functools.partial"
        )
    if "mailbox" in options:
        validate_count("mailbox", options["mailbox"])
    if options.get("timeout") is not None:
        validate_seconds("timeout", options["timeout"])
    if options.get("thread") and options.get("process"):
        raise ValueError("thread=True and process=True are mutually exclusive")
    policy = options.get("on_failure", "escalate")
    if policy not in ("escalate", "stop", "resume") and not isinstance(policy, Restart):
        raise ValueError(f'on_failure must be "escalate", "stop", "resume" or Restart(...), not {policy!r}')
    if (name := options.get("name")) is not None:
        if not isinstance(name, str):
            raise TypeError(f"name must be a str, not {name!r}")
        if not name or not name.isprintable():
            raise ValueError(f"name must be non-empty printable text, not {name!r}")
        if name in registered_names:
            raise ValueError(f"the name {name!r} is taken; choose another, or use lookup({name!r})")


def validate_count(name: str, value: object, minimum: int = 1) -> None:
    """Raise unless `value`, passed for the parameter `name`, is an int of at least `minimum`."""
    if isinstance(value, bool) or not isinstance(value, int):
        raise TypeError(f"{name} must be an int, not {value!r}")
    if value < minimum:
        raise ValueError(f"{name} must be at least {minimum}, not {value}")


def validate_seconds(name: str, value: object, positive: bool = False) -> None:
    """Raise unless `value`, passed for the parameter `name`, is a duration; above zero if `positive`."""
    if isinstance(value, bool) or not isinstance(value, (float, int)):
        raise TypeError(f"{name} must be a number of seconds, not {value!r}")
    if math.isnan(value) or value < 0 or (positive and value == 0):
        raise ValueError(f"{name} must be {'more than' if positive else 'at least'} 0 seconds, not {value}")
