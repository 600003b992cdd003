# Compiled by mypyc.
"""Creation of cells from the arguments of `spawn` and `pool`."""

import functools
import inspect
import pickle
import sys
from collections.abc import Callable, Hashable
from types import FunctionType
from typing import Final, cast

from .actor import Actor
from .execution.cell import Cell
from .execution.function_cell import FunctionCell
from .execution.handler_task import is_async_function
from .execution.isolated_cell import IsolatedCell
from .execution.pool_cell import PoolCell
from .execution.spec import ActorSpec
from .messaging.ref import Ref
from .options import Restart, SpawnOptions, validate_count, validate_spawn_options
from .supervision import lifecycle
from .supervision.restart import RestartHistory
from .supervision.scope_node import ScopeNode

DEFAULT_MAILBOX_CAPACITY: Final = 100_000

_FUNCTION: Final[object] = FunctionType  # a Final saves compiled code a dictionary lookup


def spawn_actor(
    scope: ScopeNode, factory: Callable[..., object], args: tuple[object, ...], options: SpawnOptions
) -> Ref:
    """Create an actor in `scope`, and schedule its start."""
    scope.check_open()
    return _spawn_cell(scope, factory, args, options).ref


def _spawn_cell(
    scope: ScopeNode, factory: Callable[..., object], args: tuple[object, ...], options: SpawnOptions
) -> Cell:
    label = _get_label(factory)
    cell_class = _select_cell_class(scope, factory, args, label, options)
    cell = cell_class(scope, _create_spec(scope, factory, args, label, options), _get_capacity(options))
    _register_and_start(cell, options)
    return cell


def spawn_pool(
    scope: ScopeNode,
    factory: Callable[..., object],
    args: tuple[object, ...],
    size: int,
    key: Callable[..., Hashable] | None,
    options: SpawnOptions,
) -> Ref:
    """Create a pool of `size` actors. `name`, `timeout` and `daemon` apply to it, the rest to each member."""
    scope.check_open()
    label = _get_label(factory)
    _select_cell_class(scope, factory, args, label, options)  # validate before anything is created
    validate_count("size", size)
    if key is not None and not callable(key):
        raise TypeError(f"key must be a function of the message, not {key!r}")
    pool_options, member_options = options.copy(), options.copy()
    member_options.update({"name": None, "timeout": None, "daemon": False})
    if isinstance(options.get("on_failure"), Restart):
        pool_options["on_failure"] = "escalate"
    spec = _create_spec(scope, factory, (), f"{label}Pool", pool_options)
    pool = PoolCell(scope, spec, _get_capacity(options), key)
    _register_and_start(pool, pool_options)
    for _ in range(size):
        pool.add_member(_spawn_cell(pool.get_child_scope(), factory, args, member_options))
    return pool.ref


def _create_spec(
    scope: ScopeNode,
    factory: Callable[..., object],
    args: tuple[object, ...],
    label: str,
    options: SpawnOptions,
) -> ActorSpec:
    scope.system.spawn_count += 1
    spec = ActorSpec(factory, args, label, scope.system.spawn_count)
    if options:
        policy = options.get("on_failure", "escalate")
        if isinstance(policy, str):
            spec.on_failure = policy
        else:
            spec.restart_history = RestartHistory(policy, scope.copy_context_vars())
        spec.is_daemon = bool(options.get("daemon"))
        spec.is_process = bool(options.get("process"))
        spec.name = options.get("name")
    return spec


def _get_capacity(options: SpawnOptions) -> int:
    return min(options["mailbox"], sys.maxsize) if "mailbox" in options else DEFAULT_MAILBOX_CAPACITY


def _register_and_start(cell: Cell, options: SpawnOptions) -> None:
    spec, dispatcher = cell.spec, cell.dispatcher
    cell.scope.cells[cell] = None
    if spec.name is not None:
        cell.system.names[spec.name] = cell.ref
    if (timeout := options.get("timeout")) is not None:
        spec.timeout_handle = dispatcher.loop.call_later(
            timeout, lifecycle.fail_with_timeout, cell, timeout, context=dispatcher.empty_context_vars
        )
    cell.schedule_if_idle()


def _select_cell_class(
    scope: ScopeNode, factory: object, args: tuple[object, ...], label: str, options: SpawnOptions
) -> type[Cell]:
    """Validate `options` for this kind of `factory`, and return the class of cell that runs it."""
    is_function = _is_async_callable(factory)
    if options:
        validate_spawn_options(options, scope.system.names)
        if is_function and options.get("on_failure") == "resume":
            raise ValueError(
                f'{label} is a function, which can\'t resume after raising; use "stop" or Restart()'
            )
        if options.get("thread"):
            if is_function or inspect.iscoroutinefunction(getattr(factory, "receive", None)):
                raise ValueError(
                    f"thread=True is for an Actor with a blocking `def receive`, but {label} is async"
                )
            return IsolatedCell
        if options.get("process"):
            if is_function:
                raise ValueError(f"process=True is for an Actor subclass, but {label} is a function actor")
            _check_picklable(label, (factory, args))
            return IsolatedCell
    return FunctionCell if is_function else Cell


def _check_picklable(label: str, value: object) -> None:
    buffers: list[pickle.PickleBuffer] = []  # collected so that they are not copied
    try:
        pickle.dumps(value, pickle.HIGHEST_PROTOCOL, buffer_callback=buffers.append)
    except Exception as error:
        raise TypeError(
            f"process=True requires {label} to be defined at module level, with picklable arguments: {error}"
        ) from error


def _is_async_callable(function: object) -> bool:
    """Return True for an `async def`, also behind a partial, a `functools.wraps` decorator or `__call__`."""
    if is_async_function(function):
        return True
    if isinstance(function, type):
        return False
    if isinstance(function, functools.partial):
        return _is_async_callable(function.func)
    assert callable(function)
    candidates = (function, inspect.unwrap(function), type(function).__call__)
    return any(map(inspect.iscoroutinefunction, candidates))


def _get_label(factory: object) -> str:
    """Return the prefix of the actor's default name. Raise `TypeError` if `factory` cannot be spawned."""
    factory_type = type(factory)
    if factory_type is _FUNCTION:
        return cast(FunctionType, factory).__name__
    if isinstance(factory, type):
        if not issubclass(factory, Actor):
            raise TypeError(f"{factory.__name__} is not an actor; derive it from uvactor.Actor")
        return factory.__name__
    if isinstance(factory, Actor):
        name = type(factory).__name__
        raise TypeError(
            f"pass the class, so that a restart can create a new instance: spawn({name}, *args), not {name}(...)"
        )
    if inspect.iscoroutine(factory):
        factory.close()
        name = factory.__name__
        raise TypeError(f"pass the function without calling it: spawn({name}, *args), not {name}(...)")
    if not callable(factory):
        raise TypeError(f"spawn needs an Actor subclass or an `async def` function, not {factory!r}")
    while isinstance(factory, functools.partial):
        factory = factory.func
    return str(getattr(factory, "__name__", type(factory).__name__))
