"""The main program of a process actor's child process. `process_worker` is its counterpart."""

import asyncio
import contextlib
import fcntl
import functools
import logging
import os
import signal
import socket
import sys
import threading
from collections.abc import Awaitable, Callable
from typing import Any, NoReturn, cast
lazy import multiprocessing.spawn

import uvloop

from .._context import ActorLogger
from .._core.actor import Actor, call_actor_factory
from .._core.errors import SerializationError
from .._core.execution.isolated_cell import Call
from .._core.execution.stacks import StackFrame, get_coroutine_stack, get_thread_stack
from .._core.messaging.propagation import AppliedValues
from .._inspection.endpoint import open_stack_endpoint
from .batch_runner import BatchRunner
from .channel import Frame, FrameReader, FrameWriter
from .context import IsolatedContext, RequestSender
from .context_vars import ValueImporter
from .serialization import (
    Serialized,
    SerializedException,
    deserialize_value,
    serialize_exception,
    serialize_value,
)

_SERIALIZED_NONE = serialize_value(None)
_DEFAULT_SIGNAL_HANDLERS: dict[int, Callable[..., object] | signal.Handlers] = {
    signal.SIGINT: signal.default_int_handler,
    signal.SIGTERM: signal.SIG_DFL,
}


class ProcessContext[M](IsolatedContext[M]):
    """The context of a process actor, which has no cell in this process."""

    __slots__ = ("_log",)

    def __init__(self, actor_name: str, send_request: RequestSender) -> None:
        self._log = ActorLogger(actor_name)
        self._connect_to_loop(send_request)

    @property
    def log(self) -> logging.LoggerAdapter[logging.Logger]:
        return self._log

    def __getattr__(self, name: str) -> NoReturn:
        if name != "_cell":
            raise AttributeError(f"'Context' object has no attribute {name!r}")
        raise RuntimeError(
            "the context of a process actor supports only after(), every(), stop() and log; "
            "to reach other actors, return a reply and let the caller forward it"
        )


class _ForwardingHandler(logging.Handler):
    """Sends log records to the parent, whose logging configuration then applies to them."""

    def __init__(self, send_frame: Callable[[Frame], None]) -> None:
        super().__init__()
        self._send_frame = send_frame

    def emit(self, record: logging.LogRecord) -> None:
        try:
            self.format(record)  # Stores the traceback in `exc_text`.
            attributes = {
                name: value if type(value) in (str, int, float, bool, type(None)) else repr(value)
                for name, value in vars(record).items()
                if name not in ("msg", "args", "exc_info")
            }
            self._send_frame(("on_log_record", attributes | {"msg": record.getMessage()}))
        except Exception:
            self.handleError(record)


class _ActorHost:
    """Holds the actor instance, and runs the batches that the parent sends.

    All of the instance's code runs in one Task, as it does for an actor on the parent's loop.
    """

    def __init__(self, sock: socket.socket, token_reader: int) -> None:
        self._socket = sock
        self._token_reader = token_reader
        self._reader = FrameReader(sock, lambda frame: getattr(self, frame[0])(*frame[1:]))
        self._writer = FrameWriter(sock)
        self._write_lock = threading.Lock()  # Any thread may log or use the context.
        self._runner = BatchRunner(self._take_token, self._report_reply, self._report_end)
        self._batches: asyncio.Queue[list[Call]] = asyncio.Queue()
        self._awaiting_task: asyncio.Task[Any] | None = None
        self._applied_values: AppliedValues | None = None
        self._value_importer = ValueImporter()
        self._thread_id = threading.get_ident()
        self._actor_name = ""
        self._instance: Actor[Any, Any] = Actor()

    async def serve_batches(self) -> None:
        """Run batches until the parent asks this process to exit."""
        loop = asyncio.get_running_loop()
        loop.add_reader(self._socket.fileno(), self._reader.read_chunk)
        # `add_reader` cleared this flag. A reply must be written completely before the next call starts.
        self._socket.setblocking(True)
        with contextlib.suppress(asyncio.QueueShutDown):
            while True:
                coroutine = self._runner.start_batch(await self._batches.get())
                while coroutine is not None:
                    coroutine = self._runner.resume_batch(*await self._await_call(coroutine))

    def get_stack(self) -> tuple[StackFrame, ...]:
        """Return the stack of the current call, whether it is executing or suspended. Any thread may call this."""
        task = self._awaiting_task
        if task is not None and asyncio.current_task(task.get_loop()) is not task:
            return get_coroutine_stack(task.get_coro())
        return get_thread_stack(sys._current_frames().get(self._thread_id))

    async def _await_call(self, coroutine: object) -> tuple[object, BaseException | None]:
        task = self._awaiting_task = asyncio.current_task()
        assert task is not None
        try:
            return await cast(Awaitable[object], coroutine), None
        except BaseException as error:
            return None, error
        finally:
            self._awaiting_task = None
            while task.uncancel():
                pass

    def _take_token(self) -> bool:
        try:
            return bool(os.read(self._token_reader, 1))
        except BlockingIOError:
            return False

    def _send_frame(self, frame: Frame) -> None:
        with self._write_lock:
            self._writer.write_frame(frame)

    def _send_context_request(self, *request: object) -> None:
        try:
            serialized = serialize_value(request)
        except Exception as error:
            raise TypeError(
                f"can't pickle a timer's message or the result of process actor {self._actor_name!r}: {error}"
            ) from error
        self._send_frame(("on_context_request", serialized))

    def _serialize_outcome(
        self, result: object, error: BaseException | None, is_ask: bool
    ) -> tuple[Serialized, SerializedException | None]:
        if error is None:
            try:
                return serialize_value(result), None
            except Exception as cause:
                if not is_ask:  # No caller gets this result.
                    return _SERIALIZED_NONE, None
                error = TypeError(
                    f"can't pickle the reply of type {type(result).__name__} "
                    f"from process actor {self._actor_name!r}: {cause}"
                )
        return _SERIALIZED_NONE, serialize_exception(error)

    def _report_reply(self, index: int, result: object) -> None:
        self._send_frame(("on_reply", index, *self._serialize_outcome(result, None, is_ask=True)))

    def _report_end(
        self, started_count: int, result: object, error: BaseException | None, elapsed: float
    ) -> None:
        is_ask = self._runner.current_call is not None and self._runner.current_call.is_ask
        outcome = self._serialize_outcome(result, error, is_ask)
        self._send_frame(("on_batch_end", started_count, *outcome, is_ask, elapsed))

    def _load_argument(self, serialized: Serialized, subject: str) -> Any:
        """Begin a call: discard the previous message's context variables, and unpickle the argument."""
        if self._applied_values is not None:
            self._applied_values.restore_previous_values()
            self._applied_values = None
        try:
            return deserialize_value(serialized)
        except Exception as error:
            raise SerializationError(
                f"can't unpickle {subject} in process actor {self._actor_name!r}: {error}"
            ) from error

    # The frames that the parent sends.

    def configure_process(
        self, actor_name: str, argv: list[str], main_location: dict[str, str], log_levels: dict[str, int]
    ) -> None:
        self._actor_name = actor_name
        sys.argv = argv
        vars(sys.modules["__main__"])["__getattr__"] = functools.partial(_get_main_attribute, main_location)
        handler = _ForwardingHandler(self._send_frame)
        logging.root.addHandler(handler)
        # The frames of a forked process would interleave with those of this one.
        os.register_at_fork(after_in_child=lambda: logging.root.removeHandler(handler))
        for name, level in {"root": logging.NOTSET, **log_levels}.items():
            logging.getLogger(name).setLevel(level)

    def queue_batch(self, requests: list[tuple[str, Serialized, bool]]) -> None:
        calls = [
            Call(getattr(self, name), argument, is_ask, None, None) for name, argument, is_ask in requests
        ]
        self._batches.put_nowait(calls)

    def cancel_call(self) -> None:
        if self._awaiting_task is not None:
            self._awaiting_task.cancel()

    def exit_process(self) -> None:
        self._batches.shutdown()

    # The calls of a batch.

    def create_instance(self, serialized: Serialized) -> None:
        factory, args, label = self._load_argument(serialized, "the class or its arguments")
        context = ProcessContext[Any](self._actor_name, self._send_context_request)
        self._instance = call_actor_factory(factory, args, label, context)

    def run_hook(self, serialized: Serialized) -> object:
        return self._load_argument(serialized, "a hook")(self._instance)

    def handle_message(self, serialized: Serialized) -> object:
        return self._instance.receive(self._load_argument(serialized, "a message"))

    def handle_message_with_values(self, serialized: Serialized) -> object:
        message, exported_values = self._load_argument(serialized, "a message")
        self._applied_values = AppliedValues(self._value_importer.import_values(exported_values), None)
        return self._instance.receive(message)

    def handle_port_message(self, serialized: Serialized) -> object:
        handler, message = self._load_argument(serialized, "a message")
        return handler(message)


def _get_main_attribute(main_location: dict[str, str], name: str) -> object:
    """Import the parent's main module when a pickle first refers to it, and return its attribute `name`.

    An actor that is defined elsewhere therefore never runs the main module again.
    """
    if name.startswith("__"):
        raise AttributeError(name)
    bootstrap_module = sys.modules["__main__"]
    try:
        multiprocessing.spawn.prepare(main_location)
    except (Exception, SystemExit) as error:
        raise ImportError(
            f"importing the main module for {name} raised {error!r}; "
            'put the code that starts the program under `if __name__ == "__main__":`'
        ) from error
    if sys.modules["__main__"] is bootstrap_module:
        raise ImportError(
            f"{name} is defined in a main module that can't be imported; move it to another module"
        )
    return getattr(sys.modules["__main__"], name)


def _exit_with_parent(liveness_reader: int) -> None:
    """Kill this process group when the parent's end of the liveness pipe closes."""
    if sys.platform == "linux":
        # The kernel sends the signal, so this works while a C call holds the GIL.
        fcntl.fcntl(liveness_reader, fcntl.F_SETOWN, -os.getpid())
        fcntl.fcntl(liveness_reader, fcntl.F_SETSIG, signal.SIGKILL)
        fcntl.fcntl(liveness_reader, fcntl.F_SETFL, os.O_ASYNC)

    def wait_and_kill() -> None:  # For other platforms, and for a parent that has exited already.
        os.read(liveness_reader, 1)
        os.killpg(0, signal.SIGKILL)

    threading.Thread(target=wait_and_kill, name="uvactor-parent-liveness", daemon=True).start()


def _ignore_signal(*_: object) -> None:
    pass


def _restore_signal_handlers() -> None:
    """Let a process that the actor forked be terminated, as `multiprocessing` requires."""
    for signal_number, default_handler in _DEFAULT_SIGNAL_HANDLERS.items():
        if signal.getsignal(signal_number) is _ignore_signal:
            signal.signal(signal_number, default_handler)


def run_child(socket_descriptor: int, token_reader: int, liveness_reader: int) -> None:
    """Run one actor instance for the parent that passed these file descriptors."""
    for descriptor in (socket_descriptor, token_reader, liveness_reader):
        os.set_inheritable(descriptor, False)
    _exit_with_parent(liveness_reader)
    # A service manager may signal every process of the service, but the parent decides when its actors
    # stop. Unlike SIG_IGN, a handler is not inherited by the programs that the actor runs.
    for signal_number in _DEFAULT_SIGNAL_HANDLERS:
        signal.signal(signal_number, _ignore_signal)
    os.register_at_fork(after_in_child=_restore_signal_handlers)
    # The socket stays open until the interpreter exits, so that `atexit` callbacks can log.
    host = _ActorHost(socket.socket(fileno=socket_descriptor), token_reader)
    with open_stack_endpoint(host.get_stack):
        uvloop.run(host.serve_batches())
