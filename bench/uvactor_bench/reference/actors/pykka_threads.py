"""Pykka, which gives each actor a thread. It uses plain messages, which are faster than its proxies."""

from collections.abc import Iterator
from contextlib import contextmanager
from queue import SimpleQueue
from typing import Any

from pykka import ActorRef, ActorRegistry, ThreadingActor

from .rounds import RING_SIZE, Rounds, check_result, main

# Operating systems limit a process to a few thousand threads.
MAX_THREAD_COUNT = 1_000


class RingNode(ThreadingActor):
    def __init__(self, index: int, nodes: list[ActorRef[Any]], last_indexes: SimpleQueue[int]) -> None:
        super().__init__()
        self.index = index
        self.nodes = nodes
        self.last_indexes = last_indexes

    def on_receive(self, message: int) -> None:
        if message:
            self.nodes[(self.index + 1) % RING_SIZE].tell(message - 1)
        else:
            self.last_indexes.put(self.index)


class Counter(ThreadingActor):
    total = 0

    def on_receive(self, message: int) -> int:
        self.total += message
        return self.total


class Caller(ThreadingActor):
    def __init__(self, counter: ActorRef[Counter]) -> None:
        super().__init__()
        self.counter = counter

    def on_receive(self, message: int) -> int:
        return ask_repeatedly(self.counter, message)


@contextmanager
def stop_actors_on_exit() -> Iterator[None]:
    try:
        yield
    finally:
        ActorRegistry.stop_all()


def ask_repeatedly(ref: ActorRef[Counter], count: int) -> int:
    total = 0
    for _ in range(count):
        total = ref.ask(1, block=True)
    return total


@stop_actors_on_exit()
def measure_ring(rounds: Rounds) -> None:
    last_indexes: SimpleQueue[int] = SimpleQueue()
    nodes: list[ActorRef[Any]] = []
    nodes.extend(RingNode.start(index, nodes, last_indexes) for index in range(RING_SIZE))
    for count in rounds:
        nodes[0].tell(count)
        check_result(last_indexes.get(), count % RING_SIZE)


@stop_actors_on_exit()
def measure_tell(rounds: Rounds) -> None:
    ref = Counter.start()
    expected = 0
    for count in rounds:
        for _ in range(count):
            ref.tell(1)
        expected += count
        check_result(ref.ask(0), expected)


@stop_actors_on_exit()
def measure_ask(rounds: Rounds) -> None:
    ref = Counter.start()
    expected = 0
    for count in rounds:
        expected += count
        check_result(ask_repeatedly(ref, count), expected)


@stop_actors_on_exit()
def measure_ask_between(rounds: Rounds) -> None:
    ref = Caller.start(Counter.start())
    expected = 0
    for count in rounds:
        expected += count
        check_result(ref.ask(count), expected)


def measure_spawn(rounds: Rounds) -> None:
    for count in rounds:
        with stop_actors_on_exit():
            refs = [Counter.start() for _ in range(count)]
            check_result(sum(ref.ask(1, block=True) for ref in refs), count)


@stop_actors_on_exit()
def measure_memory(rounds: Rounds) -> None:
    for count in rounds:
        for _ in range(count):
            check_result(Counter.start().ask(1), 1)


WORKLOADS = {
    workload.__name__.removeprefix("measure_"): workload
    for workload in (
        measure_ring,
        measure_tell,
        measure_ask,
        measure_ask_between,
        measure_spawn,
        measure_memory,
    )
}

if __name__ == "__main__":
    main(WORKLOADS, max_idle_actor_count=MAX_THREAD_COUNT)
