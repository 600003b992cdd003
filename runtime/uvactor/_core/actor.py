"""The base class of actors, and the construction of an instance."""

import inspect
import threading
from collections.abc import Callable, Coroutine
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from .._context import Context
    from .execution.cell import Cell


class _ConstructionState(threading.local):
    context: object = None  # of the actor whose factory is running on this thread


_construction = _ConstructionState()


class _ContextDuringInit:
    """A descriptor that provides `self.context` in `__init__`, before the instance attribute is set."""

    def __get__(self, instance: object, owner: type) -> object:
        if instance is None:
            return self
        if _construction.context is None:
            raise AttributeError(
                f"this {owner.__name__} instance has no context; create it with spawn({owner.__name__})"
            )
        return _construction.context


class Actor[M = Any, R = Any]:
    """An actor that receives messages of type `M` and replies with `R`.

    Define `receive`, and optionally `on_start` and `on_stop`. Each may be `def` or `async def`.
    """

    if TYPE_CHECKING:
        context: Context[M]
    else:
        context = _ContextDuringInit()

    def receive(self, message: M, /) -> R | Coroutine[object, Any, R]:
        """Handle one message and return the reply."""
        raise NotImplementedError(
            f"{type(self).__name__} received a message, but defines no receive(self, message)"
        )

    def on_start(self) -> Coroutine[object, Any, None] | None:
        """Initialize the instance before its first message. Each restart runs this on the new instance."""

    def on_stop(self) -> Coroutine[object, Any, None] | None:
        """Clean up after the children have terminated. Runs once for each instance whose `on_start` returned."""


def create_instance(cell: Cell) -> Actor:
    """Create an instance of the class actor `cell`, with a new `Context`."""
    spec = cell.spec
    return call_actor_factory(spec.factory, spec.args, spec.label, cell.system.create_context(cell))


def call_actor_factory(
    factory: Callable[..., object], args: tuple[object, ...], label: str, context: object
) -> Actor:
    """Return the actor `factory(*args)`, which has `context` from the start of its `__init__`."""
    outer_context = _construction.context
    _construction.context = context
    try:
        instance = factory(*args)
        context_attribute = getattr(instance, "context", None)
    finally:
        _construction.context = outer_context
    if not isinstance(instance, Actor):
        if inspect.iscoroutine(instance):
            instance.close()
        raise TypeError(
            f"{label} returned a {type(instance).__name__}, not an Actor; "
            "spawn an Actor subclass, or an `async def` function whose first parameter is its context"
        )
    if type(context_attribute) is not type(context):
        raise TypeError(f"{label} sets `context`, which holds the actor's own Context; rename yours")
    object.__setattr__(instance, "context", context)
    return instance
