"""The root scope, and the functions that run and find one."""

import asyncio
import contextvars
import inspect
import os
import threading
from collections.abc import Callable, Coroutine
from typing import Any

import uvloop

from ._context import Context
from ._core.errors import Deadlock
from ._core.events import Envelope
from ._core.execution.cell import Cell
from ._core.execution.dispatcher import acquire_dispatcher, release_dispatcher
from ._core.messaging.ref import Ref
from ._core.supervision.recovery import recover_stalled_actors
from ._core.supervision.scope_block import ScopeBlock
from ._core.supervision.scope_node import ScopeNode
from ._core.supervision.scope_node_async import wait_until_idle
from ._core.system_state import SystemState
from ._inspection.endpoint import register_system, unregister_system
from ._isolation import create_worker
from ._scope import Scope
from ._scope_manager import ScopeManager
from ._snapshot import Snapshot
from ._snapshot_builder import take_snapshot

_entered_system = contextvars.ContextVar["ActorSystem | None"]("uvactor.system", default=None)
_running_systems: dict[SystemState, ActorSystem] = {}


class ActorSystem(ScopeManager, Scope):
    """The root of a tree of actors. Use it with `async with`, in any running asyncio event loop.

    The hooks are plain functions, called on the event loop. Their exceptions are logged.

    Args:
        on_dead_letter: Called with the `Envelope` of each message that will never be handled.
        on_crash: Called with the `Ref` and the exception each time that a failure policy is applied.
        on_message: Called with the `Envelope` of each message, just before it is handled.
    """

    def __init__(
        self,
        *,
        on_dead_letter: Callable[[Envelope], object] | None = None,
        on_crash: Callable[[Ref, BaseException], object] | None = None,
        on_message: Callable[[Envelope], object] | None = None,
    ) -> None:
        self._hooks = on_dead_letter, on_crash, on_message
        self._entering_actor: Cell | None = None
        self._outer_system: ActorSystem | None = None
        for hook in self._hooks:
            if hook is not None and (not callable(hook) or inspect.iscoroutinefunction(hook)):
                raise TypeError(
                    f"a hook must be a plain `def`, not {hook!r}; for async work, let it tell an actor"
                )

    async def settle(self) -> None:
        """Wait until all actors except daemons are idle at the same time. Pending timers are not awaited.

        Raises:
            Deadlock: The caller is one of those actors.
        """
        root = self._get_node()
        root.dispatcher.check_thread()
        if (caller := root.dispatcher.get_awaiting_actor()) is not None:
            node = caller.counting_scope
            while node is not None and node is not root:
                node = node.counting_parent
            if node is root:
                raise Deadlock(
                    f"{caller.get_name()} would wait for itself to be idle; call settle() outside the actors"
                )
        await asyncio.sleep(0)
        await wait_until_idle(root)

    def snapshot(self) -> Snapshot:
        """Return the state of every running actor. Printing the result shows the supervision tree."""
        root = self._get_node()
        root.dispatcher.check_thread()
        return take_snapshot(root)

    def propagate_context_var(self, variable: contextvars.ContextVar[Any]) -> None:
        """Make the sender's value of `variable` travel with each message to an actor of this system.

        The handler sees that value, and so do the tasks that it starts and the messages that it sends. After
        the handler, the actor's own value is restored.
        """
        if not isinstance(variable, contextvars.ContextVar):
            raise TypeError(f"variable must be a contextvars.ContextVar, not {variable!r}")
        root = self._get_node()
        root.dispatcher.check_thread()
        root.system.add_propagated_var(variable)

    def _enter_block(self) -> ScopeBlock:
        dispatcher = acquire_dispatcher()
        state = SystemState(dispatcher, Context, create_worker, self._abort, *self._hooks)
        root = ScopeNode(dispatcher, state, None, None, "one_for_one")
        block = self._block = ScopeBlock(root, self._release_resources)  # before other threads can find it
        self._entering_actor = dispatcher.current
        self._outer_system = _entered_system.get()
        _entered_system.set(self)
        _running_systems[state] = self
        register_system(self, lambda: take_snapshot(root))
        return block

    def _release_resources(self) -> None:
        node = self._get_node()
        node.system.threadsafe_queue.close()
        del _running_systems[node.system]
        unregister_system(self)
        release_dispatcher(node.dispatcher)
        if _entered_system.get() is self:  # a test fixture may exit the system in another context
            _entered_system.set(self._outer_system)

    def _abort(self, error: BaseException) -> None:
        """Fail the system with an exception that belongs to no actor, or raise it if the system has exited."""
        root = self._get_node()
        dispatcher, block = root.dispatcher, root.block
        if block is None:
            raise error
        if threading.get_ident() != dispatcher.thread_id:
            dispatcher.loop.call_soon_threadsafe(self._abort, error)
        elif not any(failure is error for failure in block.failures):
            dispatcher.loop.call_soon(recover_stalled_actors, root)
            block.record_failure(error)


def get_current_system() -> ActorSystem:
    """Return the `ActorSystem` that the calling code runs in.

    In an actor, that is the actor's system. Elsewhere it is the innermost system whose `async with` block
    contains the call or started the calling task, or else the only system on the running event loop.

    Raises:
        RuntimeError: No system is running, or several are and none contains the caller.
    """
    loop = asyncio._get_running_loop()
    systems = list(_running_systems.values())
    local_systems = [system for system in systems if system._get_node().dispatcher.loop is loop]
    actor = local_systems[0]._get_node().dispatcher.current if local_systems else None
    system = _entered_system.get()
    while system is not None and system not in systems:
        system = system._outer_system
    if system is not None and (actor is None or actor is system._entering_actor):
        return system
    if actor is not None:
        return _running_systems[actor.system]
    if len(local_systems) == 1:
        return local_systems[0]
    raise RuntimeError(
        f"get_current_system() was called outside an ActorSystem ({len(local_systems)} running on this event "
        "loop); call it in an actor or inside `async with ActorSystem()`"
    )


def run[T](main: Coroutine[object, Any, T], *, debug: bool | None = None) -> T:
    """Run the coroutine `main` on a new uvloop event loop, like `asyncio.run`."""
    # If a standard stream is closed, libuv gets its descriptor and aborts the process on closing it.
    while (descriptor := os.open(os.devnull, os.O_RDWR)) <= 2:
        os.set_inheritable(descriptor, True)
    os.close(descriptor)
    return uvloop.run(main, debug=debug)
