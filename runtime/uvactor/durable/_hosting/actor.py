"""The actor of one entity. It loads the state, and runs calls, alarms and hooks as transactions."""

import asyncio
import base64
from collections.abc import Awaitable, Callable
from typing import Final

from uvactor import Actor

from .._call import DEACTIVATE, INVOKE, RAISED, REDIRECTED, RETURNED, Call, create_failure
from .._encoding.tagged import encode_exception
from .._errors import OutcomeUnknown
from .._store.database import Row
from .activation import CURRENT_ACTIVATION, Activation

_RESULT_LIFETIME_MS: Final = 24 * 60 * 60 * 1000


class EntityActor(Actor[Call, None]):
    """Handles the calls to one key. Outcomes go into the `Call`, so an exception from `ask` is the runtime's."""

    def __init__(self, activation: Activation) -> None:
        self._activation = activation

    def on_start(self) -> None:
        CURRENT_ACTIVATION.set(self._activation)

    async def receive(self, call: Call) -> None:
        activation = self._activation
        if call.kind == DEACTIVATE:
            return await self._deactivate_entity()
        if activation.is_retired:
            return call.finish(REDIRECTED, b"")
        host = activation.host
        host.mark_running(activation)
        result: bytes | None = None  # stays None if the call must not start
        try:
            if not activation.is_loaded():
                await self._activate_entity()
            if call.kind != INVOKE:
                result = await self._fire_alarm(call)
            elif call.idempotency_key is not None:
                result = await self._invoke_once(call, call.idempotency_key)
            elif (coroutine := activation.start_method(call)) is not None:
                result = activation.commit_result(call, await coroutine)
        except BaseException as error:
            self._fail_call(call, error)
        else:
            activation.finish_call(call, REDIRECTED if result is None else RETURNED, result or b"")
        finally:
            host.mark_idle(activation)
        return None

    def _fail_call(self, call: Call, error: BaseException) -> None:
        """Roll back, and make `error` the outcome. Re-raises it if it terminates the actor."""
        activation = self._activation
        activation.roll_back_transaction()
        if isinstance(error, asyncio.CancelledError) and not activation.host.is_closed:
            # The method awaited something that was cancelled. That must not look like the caller's cancellation.
            error = RuntimeError(f"{call.type_name}.{call.name} was cancelled").with_traceback(
                error.__traceback__
            )
        if not isinstance(error, Exception):
            call.finish(*create_failure(OutcomeUnknown(f"{call.type_name}.{call.name} was interrupted")))
            raise error
        activation.finish_call(call, RAISED, encode_exception(error))

    async def _invoke_once(self, call: Call, idempotency_key: str) -> bytes | None:
        """Return the stored result for `idempotency_key`, or else run the method and store its result."""
        activation = self._activation
        host = activation.host
        method = activation.get_method(call.name)
        fingerprint = method.compute_fingerprint(method.decode_arguments(call.payload))
        stored: Row | None
        for write in activation.get_uncommitted_writes():
            if write.results and idempotency_key in write.results:
                stored = write.results[idempotency_key]
                break
        else:
            stored = await host.result_reader.read_row(call.type_name, call.key, idempotency_key)
        if stored and stored[2] > host.get_time_ms():
            if stored[0] != fingerprint:
                raise ValueError(
                    f"idempotency_key={idempotency_key!r} was already used on {call.type_name} {call.key!r} "
                    "with another method or other arguments"
                )
            return base64.b64decode(stored[1])
        if (coroutine := activation.start_method(call)) is None:
            return None
        result = activation.commit_result(call, await coroutine)
        expires_at = host.get_time_ms() + _RESULT_LIFETIME_MS
        activation.add_result(idempotency_key, fingerprint, base64.b64encode(result).decode(), expires_at)
        return result

    async def _fire_alarm(self, call: Call) -> bytes | None:
        """Run `on_alarm`, unless a call has cancelled or moved the alarm since the scheduler read it."""
        activation = self._activation
        for write in activation.get_uncommitted_writes():
            if write.clears_alarms or call.name in (write.alarms or ()):
                return b""
        row = await activation.host.alarm_reader.read_row(call.type_name, call.key, call.name)
        if row is None or row[0] > activation.host.get_time_ms():
            return b""
        if not activation.begin_call(call):
            return None
        activation.firing_alarm = call.name
        await activation.entity.on_alarm(call.name)
        activation.commit_transaction()
        return b""

    async def _activate_entity(self) -> None:
        activation = self._activation
        await self._unload_entity()
        entity_type = activation.shard.entity_type
        activation.load_entity(await activation.host.entity_reader.read_row(entity_type.name, activation.key))
        if entity_type.has_activate_hook and activation.failure is None:
            try:
                await self._run_hook(activation.entity.on_activate)
            except BaseException:
                await self._wait_for_writes()
                activation.unload_entity()
                raise

    async def _unload_entity(self) -> None:
        """Run `on_deactivate`, and drop the instance once its writes have ended."""
        activation = self._activation
        if activation.entity is not None and activation.shard.entity_type.has_deactivate_hook:
            try:
                await self._run_hook(activation.entity.on_deactivate)
            except Exception:
                if activation.failure is None:  # otherwise the hook's commit was bound to fail
                    self.context.log.exception("on_deactivate raised; its changes are rolled back")
        await self._wait_for_writes()
        activation.unload_entity()

    async def _deactivate_entity(self) -> None:
        """Unload and stop. The calls that are queued behind this one are redirected to a new activation."""
        activation = self._activation
        activation.host.mark_running(activation)
        try:
            await self._unload_entity()
        finally:
            activation.host.remove_activation(activation)
            self.context.stop()

    async def _run_hook(self, hook: Callable[[], Awaitable[None]]) -> None:
        activation = self._activation
        activation.is_in_transaction = True
        try:
            await hook()
            activation.commit_transaction()
        finally:
            activation.roll_back_transaction()

    async def _wait_for_writes(self) -> None:
        if self._activation.has_uncommitted_output():
            await self._activation.create_commit_future()
