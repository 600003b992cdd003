"""uvactor, with `thread=True` and `process=True`."""

from collections.abc import Callable

from uvactor import Actor, ActorSystem
from uvactor_bench.reference.actors.rounds import Rounds, check_result

from .workloads import (
    CPU_CALL_ITERATIONS,
    POOL_SIZE,
    create_frame,
    increment_corners,
    measure_workload,
    square_number,
    sum_squares,
)


class Counter(Actor[int, int]):
    total = 0

    def receive(self, amount: int) -> int:
        self.total += amount
        return self.total


class FunctionCaller[M, R](Actor[M, R]):
    def __init__(self, function: Callable[[M], R]) -> None:
        self.function = function

    def receive(self, message: M) -> R:
        return self.function(message)


async def tell_thread(rounds: Rounds) -> None:
    async with ActorSystem() as system:
        counter = system.spawn(Counter, thread=True)
        expected = 0
        for count in rounds:
            for _ in range(count):
                counter.tell(1)
            expected += count
            check_result(await counter.ask(0), expected)


async def ask_thread(rounds: Rounds) -> None:
    async with ActorSystem() as system:
        counter = system.spawn(Counter, thread=True)
        expected = total = 0
        for count in rounds:
            for _ in range(count):
                total = await counter.ask(1)
            expected += count
            check_result(total, expected)


async def make_small_calls(rounds: Rounds) -> None:
    async with ActorSystem() as system:
        pool = system.pool(FunctionCaller[int, int], square_number, size=POOL_SIZE, process=True)
        await system.settle()
        for count in rounds:
            check_result(await system.map(pool.ask, range(count)), list(map(square_number, range(count))))


async def transfer_large_array(rounds: Rounds) -> None:
    async with ActorSystem() as system:
        actor = system.spawn(FunctionCaller, increment_corners, process=True)
        frame, expected = create_frame(), 0
        for count in rounds:
            for _ in range(count):
                frame = await actor.ask(frame)
            expected = (expected + count) % 256
            check_result((frame.flat[0], frame.flat[-1]), (expected, expected))


async def make_cpu_bound_calls(rounds: Rounds, pool_size: int = POOL_SIZE) -> None:
    expected = sum_squares(CPU_CALL_ITERATIONS)
    async with ActorSystem() as system:
        pool = system.pool(FunctionCaller[int, int], sum_squares, size=pool_size, process=True)
        await system.settle()
        for count in rounds:
            check_result(await system.map(pool.ask, [CPU_CALL_ITERATIONS] * count), [expected] * count)


if __name__ == "__main__":
    measure_workload(
        {
            "thread_tell": tell_thread,
            "thread_ask": ask_thread,
            "small_calls": make_small_calls,
            "large_array": transfer_large_array,
            "cpu_bound": make_cpu_bound_calls,
        }
    )
