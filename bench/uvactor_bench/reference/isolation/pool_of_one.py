"""uvactor's CPU-bound workload on a pool of one process."""

import functools

from .uvactor_actors import make_cpu_bound_calls
from .workloads import measure_workload

if __name__ == "__main__":
    measure_workload({"cpu_bound": functools.partial(make_cpu_bound_calls, pool_size=1)})
