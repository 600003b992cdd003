"""Proxies: objects with an entity's methods, each of which sends a call to one key."""

import functools
import inspect
from collections.abc import Callable, Coroutine
from typing import NoReturn

from ._cluster.router import Router
from ._cluster.router_async import send_call
from ._encoding.method import Method
from ._entity_type import EntityType
from ._target import Target


class Proxy:
    """The base of the class that `create_proxy_class` derives for an entity type."""

    __slots__ = ("_target",)
    _target: Target

    @property
    def key(self) -> str:
        return self._target.key

    def __repr__(self) -> str:
        return f"<{type(self).__name__} key={self.key!r}>"

    def __getattr__(self, name: str) -> NoReturn:
        raise AttributeError(
            f"{type(self).__name__} has no attribute {name!r}: only public `async def` methods can be called",
            name=name,
            obj=self,
        )


def create_proxy_class(entity_type: EntityType, router: Router) -> type[Proxy]:
    """Return a subclass of `Proxy` with one method for each callable method of `entity_type`."""

    def create_proxy_method(method: Method) -> Callable[..., Coroutine[None, None, object]]:
        decode_result = method.decode_result

        # Not an `async def`: the arguments are copied at once, and the call costs one coroutine less.
        @inspect.markcoroutinefunction
        @functools.wraps(getattr(entity_type.cls, method.name))
        def call_method(self: Proxy, /, *args: object, **kwargs: object) -> Coroutine[None, None, object]:
            return send_call(router, self._target.create_call(method, args, kwargs), decode_result)

        return call_method

    methods = {name: create_proxy_method(method) for name, method in entity_type.methods.items()}
    return type(f"{entity_type.cls.__name__}Proxy", (Proxy,), {"__slots__": (), **methods})
