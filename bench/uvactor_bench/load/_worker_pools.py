"""Spreads the connections over several generator processes."""

import multiprocessing
import signal
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from multiprocessing.connection import Connection

from .._errors import BenchError
from ._connection_pool import ConnectionPool, IntervalSample
from ._traffic import Endpoint, Traffic

#: Runs one interval in every process. Takes the arguments of `ConnectionPool.run_interval`.
type IntervalRunner = Callable[[float, float, float | None, Callable[[], None]], list[IntervalSample]]


@contextmanager
def open_worker_pools(
    endpoint: Endpoint, traffic: Traffic, connection_count: int, timeout: float, process_count: int
) -> Iterator[IntervalRunner]:
    """Start `process_count` processes that each own a `ConnectionPool`, and kill them on exit."""
    context = multiprocessing.get_context("spawn")
    channels: list[Connection] = []

    def run_interval(
        duration: float, warmup: float, rate: float | None, on_window_start: Callable[[], None]
    ) -> list[IntervalSample]:
        for channel in channels:
            channel.send((duration, warmup, rate and rate / process_count))
        time.sleep(warmup)
        on_window_start()
        return [sample for channel in channels for sample in _receive_samples(channel)]

    with ExitStack() as stack:
        for index in range(process_count):
            channel, worker_channel = context.Pipe()
            channels.append(stack.enter_context(channel))
            pool = ConnectionPool(
                endpoint, traffic, len(range(index, connection_count, process_count)), timeout
            )
            with worker_channel:
                process = context.Process(target=_run_worker, args=(pool, worker_channel), daemon=True)
                process.start()
            stack.callback(process.join)
            stack.callback(process.kill)
        for channel in channels:
            _receive_samples(channel)  # an empty list signals that the worker has connected
        yield run_interval


def _receive_samples(channel: Connection) -> list[IntervalSample]:
    try:
        message: list[IntervalSample] | BenchError = channel.recv()
    except EOFError:
        raise BenchError("a load generator process exited unexpectedly") from None
    if isinstance(message, BenchError):
        raise message
    return message


def _run_worker(pool: ConnectionPool, channel: Connection) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the parent handles Ctrl-C
    with suppress(EOFError, BrokenPipeError):
        try:
            with pool:
                channel.send([])
                while True:
                    duration, warmup, rate = channel.recv()
                    channel.send([pool.run_interval(duration, warmup, rate, lambda: None)])
        except BenchError as error:
            channel.send(error)
