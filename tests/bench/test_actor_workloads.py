"""The actor workloads. `make bench-actors` times the Python ones with pytest-benchmark."""

from importlib import import_module

import pytest

from uvactor import Actor
from uvactor_bench.reference import actors
from uvactor_bench.reference.actors import drivers, rounds

PROGRAMS = {
    program: import_module(f"{actors.__name__}.{program}").WORKLOADS
    for program in ["def_handlers", "async_handlers", "functions", "asyncio_queues", "pykka_threads"]
}


@pytest.mark.parametrize(
    ("name", "program"),
    [(name, program) for program in PROGRAMS for name in PROGRAMS[program] if name in rounds.ROUND_SIZES],
)
def test_a_workload_completes_its_rounds_with_the_expected_result(benchmark, name, program):
    count = rounds.ROUND_SIZES[name] // (10 if benchmark.disabled else 1)

    def run_two_rounds():
        remaining = iter([count, count])
        rounds.run_workload(PROGRAMS[program][name], remaining)
        return list(remaining)

    benchmark.group = name
    assert benchmark(run_two_rounds) == []


class ConstantCounter(Actor):
    def receive(self, amount):
        return 0


@pytest.mark.parametrize(
    "driver",
    [
        drivers.measure_tell,
        drivers.measure_ask,
        drivers.measure_suspend,
        drivers.measure_spawn,
        drivers.measure_memory,
    ],
)
async def test_a_workload_fails_if_the_actor_does_not_do_the_work(driver):
    with pytest.raises(RuntimeError, match="the workload returned 0"):
        await driver(ConstantCounter, [100])


def test_the_warmup_round_is_not_counted(monkeypatch):
    clock = iter([10.0, 10.5, 11.0])
    monkeypatch.setattr(rounds.time, "perf_counter", lambda: next(clock))
    metrics = {}
    assert list(rounds.generate_timed_rounds(100, 1.0, metrics)) == [100, 100, 100]
    assert metrics == {"rate": 200}
