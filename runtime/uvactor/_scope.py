"""The methods that every scope has: `spawn`, `pool`, `map`, `scope` and `lookup`."""

from collections.abc import Awaitable, Callable, Coroutine, Hashable, Iterable
from typing import TYPE_CHECKING, Any, Unpack, get_args, overload

from ._core.actor import Actor
from ._core.messaging.ref import Ref
from ._core.options import SpawnOptions, Strategy, validate_count
from ._core.spawn import spawn_actor, spawn_pool
from ._core.supervision.scope_block import ScopeBlock, enter_nested_block
from ._core.supervision.scope_node import ScopeNode
from ._map import ConcurrentMap
from ._scope_manager import ScopeManager

if TYPE_CHECKING:
    from ._context import Context

_STRATEGIES: tuple[str, ...] = get_args(Strategy.__value__)


class Scope:
    """The owner of a set of actors, none of which outlives it: an `ActorSystem`, `NestedScope` or `Context`."""

    __slots__ = ()

    def _get_node(self) -> ScopeNode:
        raise NotImplementedError

    @overload
    def spawn[M, R, *Args](
        self, factory: Callable[[*Args], Actor[M, R]], /, *args: *Args, **options: Unpack[SpawnOptions]
    ) -> Ref[M, R]: ...

    @overload
    def spawn[M, *Args](
        self,
        factory: Callable[[Context[M], *Args], Coroutine[object, Any, object]],
        /,
        *args: *Args,
        **options: Unpack[SpawnOptions],
    ) -> Ref[M]: ...

    def spawn[*Args](
        self, factory: Callable[..., object], /, *args: *Args, **options: Unpack[SpawnOptions]
    ) -> Ref:
        """Start an actor: the `Actor` that `factory(*args)` returns, or the function `factory(ctx, *args)`.

        The actor starts after this call has returned, and accepts messages immediately.

        Options:
            name: A name for `lookup`, unique in the system until the actor terminates.
            mailbox: The mailbox capacity; 100,000 messages by default.
            on_failure: "escalate" (the default), "stop", "resume" or a `Restart`.
            timeout: The maximum lifetime in seconds, including restarts.
            daemon: If true, the scope does not wait for the actor, and kills it last.
            thread: If true, the actor's `def` methods run on a dedicated thread, and may block.
            process: If true, the actor runs in a child process, and its messages are pickled.
        """
        return spawn_actor(self._get_node(), factory, args, options)

    @overload
    def pool[M, R, *Args](
        self,
        factory: Callable[[*Args], Actor[M, R]],
        /,
        *args: *Args,
        size: int,
        key: Callable[[M], Hashable] | None = None,
        **options: Unpack[SpawnOptions],
    ) -> Ref[M, R]: ...

    @overload
    def pool[M, *Args](
        self,
        factory: Callable[[Context[M], *Args], Coroutine[object, Any, object]],
        /,
        *args: *Args,
        size: int,
        key: Callable[[M], Hashable] | None = None,
        **options: Unpack[SpawnOptions],
    ) -> Ref[M]: ...

    def pool[*Args](
        self,
        factory: Callable[..., object],
        /,
        *args: *Args,
        size: int,
        key: Callable[..., Hashable] | None = None,
        **options: Unpack[SpawnOptions],
    ) -> Ref:
        """Start `size` actors behind one `Ref`. The options are those of `spawn`.

        An idle member takes the next message. With `key`, all messages with an equal `key(message)` go to
        the same member, in order.
        """
        return spawn_pool(self._get_node(), factory, args, size, key, options)

    @overload
    async def map[T, R](
        self, fn: Callable[[T], Awaitable[R]], items: Iterable[T], *, limit: int | None = None
    ) -> list[R]: ...

    @overload
    async def map[T, R](
        self, fn: Callable[[T], R], items: Iterable[T], *, limit: int | None = None
    ) -> list[R]: ...

    async def map[T](
        self, fn: Callable[[T], object], items: Iterable[T], *, limit: int | None = None
    ) -> list[Any]:
        """Return `fn(item)` for each item, in order, with at most `limit` calls in flight.

        The first error cancels the other calls and is raised.
        """
        self._get_node().dispatcher.check_thread()
        if limit is not None:
            validate_count("limit", limit)
        return await ConcurrentMap(fn).run(items, limit)

    def scope(self, *, strategy: Strategy = "one_for_one") -> NestedScope:
        """Return a nested scope for `async with`. `strategy` selects which siblings restart with a failed actor."""
        if strategy not in _STRATEGIES:
            raise ValueError(f"strategy must be one of {', '.join(_STRATEGIES)}, not {strategy!r}")
        return NestedScope(self, strategy)

    def lookup(self, name: str) -> Ref:
        """Return the running actor named `name`, anywhere in the system, or raise `KeyError`."""
        node = self._get_node()
        node.dispatcher.check_thread()
        if name not in node.system.names:
            raise KeyError(f"no running actor is named {name!r}")
        return node.system.names[name]


class NestedScope(ScopeManager, Scope):
    """The scope that `Scope.scope` returns. It lasts for one `async with` block."""

    def __init__(self, parent: Scope, strategy: Strategy) -> None:
        self._parent = parent
        self._strategy = strategy

    def _enter_block(self) -> ScopeBlock:
        return enter_nested_block(self._parent._get_node(), self._strategy)
