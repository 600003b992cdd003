"""Appends a run to stored results, so that a long benchmark can be measured in parts."""

from msgspec.structs import replace

from .._errors import BenchError
from .schema import FORMAT_VERSION, Machine, MetricResult, Results, ScenarioResult, SuiteResult


def check_same_machine(stored: Results, machine: Machine) -> None:
    """Raise `BenchError` unless `stored` was measured on `machine`."""
    if stored.machine != machine:
        raise BenchError(
            f"can't append: the stored results are from another machine ({stored.machine.cpu}, "
            f"{stored.machine.cores} cores, {stored.machine.system}); choose another directory with --out"
        )


def merge_results(stored: Results, new: Results) -> Results:
    """Return `stored` with the measurements of `new`, which replace those of the same server and load."""
    run_index = len(stored.runs)
    scenarios = {scenario.name: scenario for scenario in stored.scenarios}
    for scenario in new.scenarios:
        scenarios[scenario.name] = _merge_scenario(scenarios.get(scenario.name), scenario, run_index)
    suites = {suite.name: suite for suite in stored.suites}
    for suite in new.suites:
        suites[suite.name] = _merge_suite(suites.get(suite.name), suite, run_index)

    retried = {(problem.scenario, problem.server) for problem in new.problems}
    retried |= {
        (scenario.name, server) for scenario in new.scenarios for server in (*scenario.servers, "all")
    }
    retried |= {
        (label, name)
        for suite in new.suites
        for metric in suite.metrics
        for label in (suite.name, f"{suite.name}:{metric.workload}")
        for name in metric.rounds
    }
    unresolved = [problem for problem in stored.problems if (problem.scenario, problem.server) not in retried]
    return replace(
        stored,
        format=FORMAT_VERSION,
        versions=stored.versions | new.versions,
        scenarios=list(scenarios.values()),
        suites=list(suites.values()),
        problems=unresolved + new.problems,
        appended_runs=stored.appended_runs + new.runs,
    )


def _merge_scenario(stored: ScenarioResult | None, new: ScenarioResult, run_index: int) -> ScenarioResult:
    # The title changes with the traffic, and cells with different traffic are not comparable.
    stored_cells = stored.cells if stored and stored.title == new.title else []
    new_cells = [replace(cell, run_index=run_index) for cell in new.cells]
    cells = {(cell.server, cell.connections, cell.rate_fraction): cell for cell in stored_cells + new_cells}
    return replace(new, cells=list(cells.values()))


def _merge_suite(stored: SuiteResult | None, new: SuiteResult, run_index: int) -> SuiteResult:
    metrics: dict[tuple[str, str], MetricResult] = {
        (metric.workload, metric.metric): metric for metric in (stored.metrics if stored else [])
    }
    for metric in new.metrics:
        previous = metrics.get((metric.workload, metric.metric), metric)
        metrics[metric.workload, metric.metric] = replace(
            metric,
            rounds=previous.rounds | metric.rounds,
            run_indexes=previous.run_indexes | dict.fromkeys(metric.rounds, run_index),
        )
    return replace(new, metrics=list(metrics.values()))
