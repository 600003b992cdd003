# Compiled by mypyc.
"""The arguments of `spawn`, as stored for the lifetime of an actor."""

import asyncio
from collections.abc import Callable
from typing import TYPE_CHECKING, final

from mypy_extensions import i64

if TYPE_CHECKING:
    from ..supervision.restart import RestartHistory


@final
class ActorSpec:
    """The configuration of an actor, which is shared by all of its instances."""

    def __init__(
        self, factory: Callable[..., object], args: tuple[object, ...], label: str, serial: i64
    ) -> None:
        self.factory = factory
        self.args = args
        self.label = label
        self.serial = serial  # the spawn order within the system
        self.name: str | None = None
        self.is_daemon = False
        self.is_process = False
        self.on_failure = "escalate"  # applies when there is no `Restart` policy, or its limit is exceeded
        self.restart_history: RestartHistory | None = None
        self.timeout_handle: asyncio.TimerHandle | None = None

    def release_arguments(self) -> None:
        """Drop the references to user objects once no further instance will be created."""
        self.factory = object
        self.args = ()
        self.restart_history = None
