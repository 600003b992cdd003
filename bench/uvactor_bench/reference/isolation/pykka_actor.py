"""Pykka, with the same programs as in the actor suite."""

from uvactor_bench.reference.actors import pykka_threads

from .workloads import measure_workload

if __name__ == "__main__":
    measure_workload({"thread_tell": pykka_threads.measure_tell, "thread_ask": pykka_threads.measure_ask})
