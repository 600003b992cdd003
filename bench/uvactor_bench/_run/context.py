"""The state that all scenarios and suites of one run share."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from .plan import Plan
from .servers import ServerBuilder


@dataclass(frozen=True)
class RunContext:
    """`on_step` receives a progress description. `on_error` receives the scenario, the server and the error."""

    plan: Plan
    builder: ServerBuilder
    on_step: Callable[[str], None]
    on_error: Callable[[str, str, Exception], None]


def rotate_order[Item](items: Sequence[Item], offset: int) -> list[Item]:
    """Rotate `items` by `offset`, so that each is measured first equally often."""
    index = offset % len(items) if items else 0
    return [*items[index:], *items[:index]]
