"""`ProcessPoolExecutor`, called with `submit` from a plain thread, which is faster than through asyncio.

Each call has its own future, as each `ask` does. `map(chunksize=)` would make a chunk one call.
"""

from collections.abc import Callable, Iterable
from concurrent.futures import ProcessPoolExecutor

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


def call_concurrently(
    pool: ProcessPoolExecutor, function: Callable[[int], int], items: Iterable[int]
) -> list[int]:
    futures = [pool.submit(function, item) for item in items]
    return [future.result() for future in futures]


def make_small_calls(rounds: Rounds) -> None:
    with ProcessPoolExecutor(POOL_SIZE) as pool:
        for count in rounds:
            check_result(
                call_concurrently(pool, square_number, range(count)), list(map(square_number, range(count)))
            )


def transfer_large_array(rounds: Rounds) -> None:
    with ProcessPoolExecutor(1) as pool:
        frame, expected = create_frame(), 0
        for count in rounds:
            for _ in range(count):
                frame = pool.submit(increment_corners, frame).result()
            expected = (expected + count) % 256
            check_result((frame.flat[0], frame.flat[-1]), (expected, expected))


def make_cpu_bound_calls(rounds: Rounds) -> None:
    expected = sum_squares(CPU_CALL_ITERATIONS)
    with ProcessPoolExecutor(POOL_SIZE) as pool:
        for count in rounds:
            check_result(
                call_concurrently(pool, sum_squares, [CPU_CALL_ITERATIONS] * count), [expected] * count
            )


if __name__ == "__main__":
    measure_workload(
        {
            "small_calls": make_small_calls,
            "large_array": transfer_large_array,
            "cpu_bound": make_cpu_bound_calls,
        }
    )
