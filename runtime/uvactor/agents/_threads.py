"""Execution of blocking functions outside the event loop.

Each call gets a daemon thread. `ThreadPoolExecutor` joins its threads at interpreter exit, so one cancelled
tool that never returns would keep the process alive, and would occupy a worker permanently. Starting a thread
costs little compared with the model request that precedes every tool call.
"""

import asyncio
import concurrent.futures
import contextvars
import threading
import weakref
from collections.abc import Callable

_MAX_CONCURRENT_CALLS = 256

# An entry exists only while a call on that loop references the semaphore.
_semaphores: weakref.WeakValueDictionary[asyncio.AbstractEventLoop, asyncio.Semaphore] = (
    weakref.WeakValueDictionary()
)


async def run_in_thread[Result](function: Callable[[], Result]) -> Result:
    """Call `function` on a new thread, in a copy of the caller's context variables.

    Cancellation ends the wait. A function that has started runs to completion, and its result is discarded.
    """
    future = concurrent.futures.Future[Result]()

    def run_function() -> None:
        if not future.set_running_or_notify_cancel():
            return
        try:
            try:
                future.set_result(function())
            except StopIteration as error:  # An asyncio Future can't store this exception.
                raise RuntimeError("the function raised StopIteration") from error
        except BaseException as error:
            future.set_exception(error)

    semaphore = _semaphores.setdefault(asyncio.get_running_loop(), asyncio.Semaphore(_MAX_CONCURRENT_CALLS))
    async with semaphore:
        context = contextvars.copy_context()
        threading.Thread(target=run_function, name="uvactor-tool", daemon=True, context=context).start()
        return await asyncio.wrap_future(future)
