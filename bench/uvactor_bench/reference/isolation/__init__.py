"""Thread actors compared with Pykka, and process actors compared with `ProcessPoolExecutor`.

The thread workloads run on one core. The process workloads use two, shared by the parent and its children.
Every program checks the result of every round.
"""

from uvactor_bench.suite import Implementation, Metric, Suite, Workload, create_python_builder

__all__ = ["SUITE"]


def _create_workload(name: str, title: str, unit: str) -> Workload:
    return Workload(name, title, [Metric("rate", unit, higher_is_better=True)], estimated_seconds=1.5)


_THREAD_WORKLOADS = [
    _create_workload("thread_tell", "Tell to a thread actor", "messages/s"),
    _create_workload("thread_ask", "Sequential asks to a thread actor", "asks/s"),
]
_PROCESS_WORKLOADS = [
    _create_workload("small_calls", "Small concurrent calls to a pool of two processes", "calls/s"),
    _create_workload("large_array", "A 6 MB numpy array to a process and back", "round trips/s"),
    _create_workload("cpu_bound", "CPU-bound calls on a pool of two processes", "calls/s"),
]
_THREAD_NAMES = [workload.name for workload in _THREAD_WORKLOADS]
_PROCESS_NAMES = [workload.name for workload in _PROCESS_WORKLOADS]

SUITE = Suite(
    "isolation",
    "Thread actors and process actors",
    _THREAD_WORKLOADS + _PROCESS_WORKLOADS,
    [
        Implementation(
            "uvactor",
            _THREAD_NAMES + _PROCESS_NAMES,
            create_python_builder(f"{__name__}.uvactor_actors", "numpy"),
        ),
        Implementation("pykka", _THREAD_NAMES, create_python_builder(f"{__name__}.pykka_actor", "pykka")),
        Implementation(
            "process-pool-executor",
            _PROCESS_NAMES,
            create_python_builder(f"{__name__}.executor_pool", "numpy"),
            optional_workloads=["cpu_bound"],
        ),
        # The baseline for the speed-up of uvactor's pool of two.
        Implementation("pool-of-one", ["cpu_bound"], create_python_builder(f"{__name__}.pool_of_one")),
    ],
)
