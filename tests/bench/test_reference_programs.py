"""Every implementation of every suite prints the metrics of its workloads."""

import json
import subprocess

import pytest

from uvactor_bench._run.scenarios import SUITE_MODULES, load_suite
from uvactor_bench.suite import Unavailable

SUITES = {name: load_suite(name) for name in SUITE_MODULES}


def select_workloads(suite, implementation):
    """Return all workloads of uvactor and of the compiled programs, and one of each Python peer.

    test_actor_workloads.py runs the other Python actor workloads without a process for each.
    """
    workloads = [workload for workload in suite.workloads if workload.name in implementation.workloads]
    if implementation.name in ("go", "erlang-plain", "erlang"):
        return workloads
    if suite.name == "actors":
        return [workloads[0], workloads[-1]] if implementation.name == "uvactor" else workloads[-1:]
    return workloads if implementation.name == "uvactor" else workloads[:1]


@pytest.mark.parametrize(
    ("suite", "implementation"),
    [(suite, implementation) for suite in SUITES.values() for implementation in suite.implementations],
    ids=lambda value: value.name,
)
def test_implementation_prints_its_metrics(suite, implementation, tmp_path):
    try:
        program = implementation.build(tmp_path)
    except Unavailable as error:
        pytest.skip(str(error))
    for workload in select_workloads(suite, implementation):
        output = subprocess.check_output([*program.arguments, workload.name, "0.005"], text=True)
        metrics = json.loads(output.splitlines()[-1])
        assert list(metrics) == [metric.name for metric in workload.metrics]
        assert min(metrics.values()) > 0
