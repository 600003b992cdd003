"""A call from start to end: its attempts, and the waits between them."""

import asyncio
from collections.abc import Callable
from typing import Final

from uvactor import ActorFailed, ActorStopped

from .._call import RAISED, RETURNED, UNKNOWN, Call, create_failure
from .._encoding.tagged import decode_exception
from .._errors import OutcomeUnknown
from .._hosting.activation_async import wait_for_commit
from .router import Router, describe_call

_MIN_RETRY_DELAY: Final = 0.002
_MAX_RETRY_DELAY: Final = 0.1


async def send_call[T](router: Router, call: Call, decode_result: Callable[[bytes], T]) -> T:
    """Have the owner of the key run `call`, and return its decoded result or raise its exception."""
    if (caller := router.begin_call(call)) is not None:
        await wait_for_commit(caller)
    retry_delay = 0.0
    remaining = call.timeout
    while True:
        try:
            if (ref := router.route_call(call)) is not None:
                await ref.ask(call, remaining)
            if not call.is_delivered:
                await router.create_future(call)
        except TimeoutError:
            router.abandon_call(call)
            raise TimeoutError(f"{describe_call(call)} got no reply in {call.timeout:g} s") from None
        except asyncio.CancelledError:
            router.abandon_call(call)
            raise
        except ActorStopped, ActorFailed:
            if call.is_started:
                call.finish(*create_failure(OutcomeUnknown(f"{describe_call(call)} was interrupted")))
        if call.status == RETURNED:
            return decode_result(call.result)
        if call.status == RAISED or (call.status == UNKNOWN and call.idempotency_key is None):
            raise decode_exception(call.result)
        remaining = await _wait_before_retry(router, call, retry_delay)
        retry_delay = min(max(2 * retry_delay, _MIN_RETRY_DELAY), _MAX_RETRY_DELAY)
        call = call.copy_request()


async def _wait_before_retry(router: Router, call: Call, delay: float) -> float:
    """Sleep for `delay` while the view is refreshed, and return the seconds left until the deadline."""
    host = router.host
    if host.is_closed:
        if call.status == UNKNOWN:
            raise decode_exception(call.result)
        raise ActorStopped(f"can't call {describe_call(call)}: the `open_entities` block has been left")
    router.request_refresh()
    await asyncio.sleep(min(delay, call.deadline - host.get_loop_time()))
    if (remaining := call.deadline - host.get_loop_time()) > 0:
        return remaining
    is_hosted = any(call.type_name in node.type_names for node in router.peers.view.nodes.values())
    reason = "its owner was unavailable" if is_hosted else f"no running process hosts {call.type_name}"
    raise TimeoutError(f"{describe_call(call)} got no reply in {call.timeout:g} s: {reason}")
