"""The worker of a process actor, in the parent process. `child_main` is its counterpart."""

import logging
import multiprocessing  # noqa: F401  Importing it lets `pickle` find the child's `__mp_main__` here.
import signal
import sys
from collections.abc import Callable

from .._context import Context
from .._core.actor import Actor
from .._core.errors import SerializationError
from .._core.execution.isolated_cell import Call, IsolatedCell
from .._core.execution.spec import ActorSpec
from .._core.supervision.states import COMPLETED, CREATING, SERVING, STARTING, STOPPING
from .channel import Frame
from .child_process import ChildProcess
from .context import ContextRequestHandler
from .context_vars import ValueExporter
from .serialization import (
    Serialized,
    SerializedException,
    deserialize_exception,
    deserialize_value,
    get_serialized_size,
    serialize_value,
)

# Seconds for which an interrupted call may keep running. If it ends in time, `on_stop` can run.
_INTERRUPT_TIMEOUT = 0.5
# Seconds for which the child may run its `atexit` callbacks and non-daemon threads after `on_stop`.
_EXIT_TIMEOUT = 5.0
# Seconds within which the child must start `on_stop` after a kill or a failure.
_UNRESPONSIVE_TIMEOUT = 2.0
_MAX_BATCH_BYTES = 1024 * 1024


class _InstanceProxy(Actor[object, None]):
    """Represents the child's instance. It overrides both hooks, so that the lifecycle calls them."""

    def on_start(self) -> None: ...

    def on_stop(self) -> None: ...


class ProcessWorker:
    """Runs each instance of one actor in a new child process."""

    def __init__(self, cell: IsolatedCell) -> None:
        self._cell = cell
        self._child: ChildProcess | None = None
        self._request_handler: ContextRequestHandler | None = None
        self._batch_size = 0
        self._value_exporter = ValueExporter(cell.system)
        # The outcome of the instance's last hook, which the cell gets once the child has exited.
        self._final_outcome: tuple[object, BaseException | None] | None = None

    def create_instance(self, spec: ActorSpec) -> object:
        """Return what the cell holds in place of the instance that the child has created."""
        return _InstanceProxy()

    def send_batch(self, calls: list[Call]) -> int:
        requests = self._create_requests(calls)
        if self._cell.phase == CREATING:
            self._start_child()
        assert self._child is not None
        self._batch_size = len(requests)
        self._child.grant_tokens(len(requests))
        self._child.send_frame(("queue_batch", requests))
        if self._cell.phase == STOPPING and self._cell.exit_reason is not COMPLETED:
            # A background task or thread may be blocking the child, which must not block a kill.
            self._child.schedule_kill_if_unresponsive(_UNRESPONSIVE_TIMEOUT)
        return len(requests)

    def revoke_tokens(self) -> int:
        return 0 if self._child is None else self._child.revoke_tokens(self._batch_size)

    def interrupt_call(self) -> None:
        if self._child is not None:
            self._child.send_frame(("cancel_call",))
            # A virtual clock is paused during a call, so only a timer without a delay fires.
            self._child.schedule_kill(_INTERRUPT_TIMEOUT if self._cell.virtual_clock is None else 0)

    def get_thread_id(self) -> None:
        return None

    def get_pid(self) -> int | None:
        """Return the id of the child process, if one is running. Any thread may call this."""
        child = self._child
        return None if child is None else child.pid

    def has_instance(self) -> bool:
        return self._child is not None

    def close(self) -> None:
        self._request_handler = None  # The child exited together with its instance.

    def _start_child(self) -> None:
        self._request_handler = ContextRequestHandler(Context(self._cell))
        self._child = ChildProcess(self._cell.dispatcher.loop, self._handle_frame, self._handle_exit)
        self._child.send_frame(
            ("configure_process", self._cell.get_name(), sys.argv, _locate_main(), _get_log_levels())
        )

    def _create_requests(self, calls: list[Call]) -> list[tuple[str, Serialized, bool]]:
        """Serialize a prefix of `calls`. A call that can't be pickled raises only once it is the first."""
        requests: list[tuple[str, Serialized, bool]] = []
        byte_count = 0
        for call in calls:
            method_name, argument = self._translate_call(call)
            try:
                serialized = serialize_value(argument)
            except Exception as error:
                if requests:
                    break
                subject = f"a message of type {type(call.argument).__name__}"
                raise SerializationError(
                    f"can't pickle {'the arguments' if self._cell.phase == CREATING else subject} "
                    f"for process actor {self._cell.get_name()!r}: {error}"
                ) from error
            requests.append((method_name, serialized, call.is_ask))
            byte_count += get_serialized_size(serialized)
            if byte_count >= _MAX_BATCH_BYTES:
                break
        return requests

    def _translate_call(self, call: Call) -> tuple[str, object]:
        """Return the name of the child's method that performs `call`, and its argument."""
        cell = self._cell
        if call.function is cell.handler:
            if (message_context := call.get_message_context()) is None:
                return "handle_message", call.argument
            return "handle_message_with_values", (
                call.argument,
                self._value_exporter.export_values(message_context),
            )
        if cell.phase == CREATING:
            return "create_instance", (cell.spec.factory, cell.spec.args, cell.spec.label)
        if cell.phase == SERVING:
            return "handle_port_message", (call.function, call.argument)
        return "run_hook", call.function

    def _handle_frame(self, frame: Frame) -> None:
        handler: Callable[..., None] = getattr(self, frame[0])
        try:
            handler(*frame[1:])
        except BaseException as error:
            # From a log filter or a signal handler. Later frames must not be lost.
            self._cell.system.report_hook_error(handler, error)

    def _load_outcome(
        self, result: Serialized, error: SerializedException | None, is_ask: bool
    ) -> tuple[object, BaseException | None]:
        if error is not None:
            return None, deserialize_exception(error)
        try:
            return deserialize_value(result), None
        except Exception as cause:
            failure = TypeError(
                f"can't unpickle the reply of process actor {self._cell.get_name()!r}: {cause}"
            )
            failure.__cause__ = cause
            return None, failure if is_ask else None

    def _handle_exit(self, return_code: int) -> None:
        assert self._child is not None
        pid, was_killed = self._child.pid, self._child.was_killed
        self._cell.recall_unstarted_calls()
        self._child = None
        outcome, self._final_outcome = self._final_outcome, None
        if outcome is not None:
            self._cell.on_batch_end(1, *outcome, 0.0)
        elif was_killed:
            self._cell.on_worker_exit(None)
        else:
            description = _describe_return_code(return_code)
            self._cell.on_worker_exit(
                ChildProcessError(f"process {pid} of actor {self._cell.get_name()!r} {description}")
            )

    # The frames that the child sends.

    def on_reply(self, index: int, result: Serialized, error: SerializedException | None) -> None:
        self._cell.on_reply(index, *self._load_outcome(result, error, is_ask=True))

    def on_batch_end(
        self,
        started_count: int,
        result: Serialized,
        error: SerializedException | None,
        is_ask: bool,
        elapsed: float,
    ) -> None:
        cell, child = self._cell, self._child
        assert child is not None
        child.cancel_kill()
        value, exception = self._load_outcome(result, error, is_ask)
        if cell.phase == CREATING:
            value = self.create_instance(cell.spec)
        failed_to_start = cell.phase in (CREATING, STARTING) and exception is not None
        if cell.phase == STOPPING or failed_to_start or (cell.phase == CREATING and cell.exit_reason):
            self._final_outcome = value, exception
            child.send_frame(("exit_process",))
            child.schedule_kill(_EXIT_TIMEOUT)
        else:
            cell.on_batch_end(started_count, value, exception, elapsed)

    def on_context_request(self, request: Serialized) -> None:
        assert self._request_handler is not None
        try:
            arguments = deserialize_value(request)
        except Exception as error:
            self._cell.system.log_actor_error(self._cell, "while its context request was unpickled", error)
        else:
            self._request_handler.handle_request(*arguments)

    def on_log_record(self, attributes: dict[str, object]) -> None:
        record = logging.makeLogRecord(attributes)
        logger = logging.getLogger(record.name)
        if logger.isEnabledFor(record.levelno):
            logger.handle(record)


def _locate_main() -> dict[str, str]:
    """Return the location of `__main__`, as `multiprocessing.spawn.prepare` takes it."""
    namespace = vars(sys.modules["__main__"])
    if namespace.get("__spec__") is not None:
        return {"init_main_from_name": namespace["__spec__"].name}
    return {"init_main_from_path": namespace["__file__"]} if "__file__" in namespace else {}


def _get_log_levels() -> dict[str, int]:
    """Return the level of each logger that has one, so that the child sends only the enabled records."""
    loggers = [logging.root, *logging.root.manager.loggerDict.values()]
    return {
        logger.name: logger.level for logger in loggers if isinstance(logger, logging.Logger) and logger.level
    }


def _describe_return_code(return_code: int) -> str:
    if return_code >= 0:
        return f"exited with status {return_code}"
    name = signal.Signals(-return_code).name if -return_code in signal.Signals else f"signal {-return_code}"
    return f"was killed by {name}"
