"""Actors and helpers shared by the runtime tests."""

import asyncio
import functools
import inspect

import psutil
import pytest

from uvactor import Actor, ActorSystem
from uvactor.testing import run_virtual

on_both_loops = pytest.mark.parametrize(
    "anyio_backend", [("asyncio", {"use_uvloop": True}), ("asyncio", {})], ids=["uvloop", "asyncio"]
)


class InjectedError(Exception):
    """The exception that tests raise to make an actor fail."""


class Worker(Actor):
    """Raises a message that is an exception, calls one that is callable, and records any other."""

    def __init__(self, received=None):
        self.received = [] if received is None else received

    def receive(self, message):
        if isinstance(message, BaseException):
            raise message
        if callable(message):
            return message(self)
        self.received.append(message)
        return message


class AsyncWorker(Worker):
    async def receive(self, message):
        result = super().receive(message)
        return await result if inspect.isawaitable(result) else result


class SuspendingWorker(AsyncWorker):
    async def receive(self, message):
        await asyncio.sleep(0)
        return await super().receive(message)


for_each_worker_class = pytest.mark.parametrize("worker_class", [Worker, AsyncWorker, SuspendingWorker])


class LifecycleRecorder(Worker):
    """Appends `start LABEL` to `events` in `on_start`, and `stop LABEL` in `on_stop`."""

    def __init__(self, label, events):
        super().__init__()
        self.label = label
        self.events = events

    def on_start(self):
        self.events.append(f"start {self.label}")

    def on_stop(self):
        self.events.append(f"stop {self.label}")


class BlockingMessage:
    """A message that suspends a `Worker`'s handler until `release` is called."""

    def __init__(self):
        self.entered = asyncio.Event()
        self.released = asyncio.Event()
        self.cancelled = False

    async def __call__(self, worker):
        self.entered.set()
        try:
            await self.released.wait()
        except asyncio.CancelledError:
            self.cancelled = True
            raise

    def release(self):
        self.released.set()


async def block_actor(ref):
    """Suspend the handler of `ref`, and return the `BlockingMessage` that releases it."""
    blocker = BlockingMessage()
    ref.tell(blocker)
    await blocker.entered.wait()
    return blocker


async def start_task(coroutine):
    """Create a task for `coroutine` and run the event loop until the task is suspended."""
    task = asyncio.ensure_future(coroutine)
    await run_loop_iterations()
    return task


async def run_loop_iterations(iteration_count=10):
    for _ in range(iteration_count):
        await asyncio.sleep(0)


class RecordingSystem(ActorSystem):
    """A system that records dead letters and crashes, and asserts on exit that no task or actor leaked."""

    def __init__(self, **hooks):
        self.dead_messages = []
        self.crashes = []
        super().__init__(
            on_dead_letter=lambda envelope: self.dead_messages.append(envelope.message),
            on_crash=lambda ref, error: self.crashes.append((ref, error)),
            **hooks,
        )

    async def __aenter__(self):
        self.tasks_before = asyncio.all_tasks()
        return await super().__aenter__()

    async def __aexit__(self, *exc_info):
        try:
            await super().__aexit__(*exc_info)
        finally:
            assert asyncio.all_tasks() <= self.tasks_before
            assert len(self.snapshot()) == 0


def in_virtual_time(test):
    """Wrap the async function `test` so that it runs on the virtual clock."""

    @functools.wraps(test)
    def run_test(*args, **kwargs):
        run_virtual(test(*args, **kwargs))

    return run_test


def get_loop_time():
    return asyncio.get_running_loop().time()


async def wait_until(condition):
    """Poll `condition()` until its result is true, and return that. Raises TimeoutError after 40 seconds."""
    async with asyncio.timeout(40):
        while not (value := condition()):
            await asyncio.sleep(0.005)
    return value


def has_exited(pid):
    try:
        return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True
