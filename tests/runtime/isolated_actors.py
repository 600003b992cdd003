"""Actors and messages for the tests of thread and process actors.

A child process imports this module, so it avoids slow imports such as pytest.
"""

import asyncio
import contextvars
import ctypes
import logging
import os
import signal
import subprocess
import time
from pathlib import Path
lazy import multiprocessing

lazy from opentelemetry import baggage, trace

from uvactor import Actor

request_id = contextvars.ContextVar("request_id", default=None)


class CommandActor(Actor):
    """Handles a tuple `(method_name, *arguments)` by calling that method, and echoes any other message."""

    def __init__(self):
        self.values = []
        self.timers = []

    def receive(self, message):
        if isinstance(message, tuple):
            return getattr(self, message[0])(*message[1:])
        return message

    def append_value(self, value):
        self.values.append(value)
        return value

    def append_to_file(self, path, value):
        with path.open("a") as file:
            print(value, file=file)

    def get_values(self):
        return self.values

    def get_pid(self):
        return os.getpid()

    def call_function(self, function, *arguments):
        return function(*arguments)

    def raise_error(self, error_class, *arguments):
        raise error_class(*arguments)

    def block_until_released(self, directory):
        """Create the file `entered`, and block until the file `released` exists."""
        (directory / "entered").touch()
        deadline = time.monotonic() + 60
        while not (directory / "released").exists() and time.monotonic() < deadline:
            time.sleep(0.002)

    def block_in_c(self, directory):
        (directory / "entered").touch()
        ctypes.PyDLL(None).sleep(60)  # PyDLL holds the GIL during the call.

    def block_in_background(self, directory):
        asyncio.get_running_loop().call_soon(self.block_in_c, directory)

    async def sleep_until_cancelled(self, directory):
        (directory / "entered").touch()
        await asyncio.sleep(60)

    async def get_request_id(self):
        await asyncio.sleep(0)
        return request_id.get()

    def kill_process(self):
        os.kill(os.getpid(), signal.SIGKILL)

    def start_subprocess(self):
        self.values.append(subprocess.Popen(["sleep", "60"]))
        return self.values[-1].pid

    def start_unpicklable_timer(self):
        self.context.after(1, lambda: None)

    def ask_actor(self, ref, message):
        return ref.ask_threadsafe(message)

    def create_lambda(self):
        return lambda: None

    def start_timer(self, method_name, seconds, message):
        self.timers.append(getattr(self.context, method_name)(seconds, message))

    def cancel_timers(self):
        for timer in self.timers:
            timer.cancel()

    def stop_actor(self, *result):
        self.context.stop(*result)

    def write_log(self, text):
        self.context.log.debug("disabled")
        self.context.log.warning("text: %s", text, extra={"request_id": 7})

    def get_context_attribute(self, name):
        return getattr(self.context, name)


class HookRecorder(CommandActor):
    """Appends the name of each hook to the file `path`, and fails in the hook `failing_hook`."""

    def __init__(self, path: Path, failing_hook=None, crashes=False):
        super().__init__()
        self.path, self.failing_hook, self.crashes = path, failing_hook, crashes
        self.record_hook("__init__")

    def record_hook(self, name):
        self.append_to_file(self.path, name)
        if name == self.failing_hook:
            self.kill_process() if self.crashes else self.raise_error(ValueError, name)

    async def on_start(self):
        self.start_task = asyncio.current_task()
        await asyncio.sleep(0)
        self.record_hook("on_start")

    async def on_stop(self):
        await asyncio.sleep(0)
        assert asyncio.current_task() is self.start_task
        self.record_hook("on_stop")


class Ticker(CommandActor):
    """Starts a periodic timer in `__init__`, and stops itself at the third tick."""

    def __init__(self, interval):
        super().__init__()
        self.timer = self.context.every(interval, ("count_tick",))

    def count_tick(self):
        self.values.append("tick")
        if len(self.values) == 3:
            self.timer.cancel()
            self.context.stop("three ticks")


class FailsToUnpickle:
    def __reduce__(self):
        return int, ("not a number",)


class TwoArgumentError(Exception):
    """Pickles, and then fails to unpickle, because `args` doesn't match the parameters of `__init__`."""

    def __init__(self, code, reason):
        super().__init__(f"{code}: {reason}")
        self.code = code


class FormattingError(Exception):
    """`pickle` alone would apply the prefix twice."""

    def __init__(self, code):
        super().__init__(f"status {code}")
        self.code = code


class UnpicklableAttributeError(Exception):
    def __init__(self, code):
        super().__init__(code)
        self.code = code
        self.callback = lambda: None


def raise_exception_group():
    inner_group = ExceptionGroup("inner", [FormattingError(404)])
    raise ExceptionGroup("outer", [TwoArgumentError(7, "denied"), inner_group])


def terminate_forked_process():
    """Fork a process that logs and then sleeps, send it SIGTERM, and return its exit code."""
    fork_context = multiprocessing.get_context("fork")
    has_started = fork_context.Event()

    def log_and_sleep():
        logging.getLogger("forked").warning("from the forked process")
        has_started.set()
        time.sleep(10)

    process = fork_context.Process(target=log_and_sleep)
    process.start()
    has_started.wait()
    process.terminate()
    process.join()
    return process.exitcode


def raise_local_error():
    class LocalError(Exception):
        pass

    raise LocalError("details")


class TraceReader(Actor):
    """Replies with the current trace id, span id and baggage."""

    def __init__(self):
        self.get_current_span = trace.get_current_span  # Imports OpenTelemetry before the first message.

    def receive(self, message):
        span_context = self.get_current_span().get_span_context()
        return span_context.trace_id, span_context.span_id, dict(baggage.get_all())
