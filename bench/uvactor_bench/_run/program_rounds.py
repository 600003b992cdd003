"""Runs the programs of one suite in alternating rounds."""

import subprocess
from collections.abc import Mapping

import msgspec

from .._errors import BenchError
from .._processes import Command, CoreAssignment, Process
from .._results.schema import MetricResult, SuiteResult
from ..suite import SPARE_CPU, Program, Suite, Workload
from .context import RunContext, rotate_order

_PROGRAM_TIMEOUT = 600
_PROGRAM_START_SECONDS = 0.5


class ProgramRounds:
    """Collects a suite's metrics. A program that fails loses its values for that workload only."""

    def __init__(
        self, context: RunContext, suite: Suite, cores: CoreAssignment, programs: Mapping[str, Program]
    ) -> None:
        self.name = suite.name
        self._context = context
        self._suite = suite
        self._cores = cores
        self._programs = programs
        # The metrics of each round, by workload and implementation.
        self._reports: dict[str, dict[str, list[dict[str, float]]]] = {
            workload.name: {
                implementation.name: []
                for implementation in suite.implementations
                if implementation.name in programs and workload.name in implementation.workloads
            }
            for workload in suite.workloads
        }

    def count_steps(self) -> int:
        """Return the number of programs that all rounds together run."""
        return sum(map(self._count_programs, self._suite.workloads))

    def estimate_seconds(self) -> float:
        scale = self._context.plan.preset.scale
        return sum(
            self._count_programs(workload) * max(_PROGRAM_START_SECONDS, workload.estimated_seconds * scale)
            for workload in self._suite.workloads
        )

    def run_rounds(self, round_indexes: range) -> None:
        """Run every workload once per round, each time in a new process."""
        for round_index in round_indexes:
            for workload in self._suite.workloads:
                if round_index >= workload.max_rounds:
                    continue
                reports, label = self._reports[workload.name], f"{self._suite.name}:{workload.name}"
                for name in rotate_order(list(reports), round_index):
                    self._context.on_step(f"{label}: {name}")
                    try:
                        reports[name].append(self._run_program(name, workload))
                    except BenchError as error:
                        del reports[name]
                        self._context.on_error(label, name, error)

    def get_result(self) -> SuiteResult | None:
        metrics = [
            MetricResult(
                workload.name,
                workload.title,
                metric.name,
                metric.unit,
                metric.higher_is_better,
                {name: [report[metric.name] for report in rounds] for name, rounds in reports.items()},
            )
            for workload in self._suite.workloads
            if any((reports := self._reports[workload.name]).values())
            for metric in workload.metrics
        ]
        return SuiteResult(self._suite.name, self._suite.title, metrics) if metrics else None

    def _count_programs(self, workload: Workload) -> int:
        return len(self._reports[workload.name]) * min(self._context.plan.preset.rounds, workload.max_rounds)

    def _run_program(self, name: str, workload: Workload) -> dict[str, float]:
        arguments = [*self._programs[name].arguments, workload.name, str(self._context.plan.preset.scale)]
        environment = {SPARE_CPU: str(self._cores.generator[0])} if self._cores.generator else {}
        with Process(Command(arguments, environment), self._cores.server) as process:
            try:
                if process.popen.wait(_PROGRAM_TIMEOUT):
                    raise process.create_error("the program failed")
            except subprocess.TimeoutExpired:
                raise process.create_error(f"the program timed out after {_PROGRAM_TIMEOUT} s") from None
            # Standard error goes to the same file, so a warning at exit may follow the metrics.
            line = next((line for line in reversed(process.read_last_lines()) if line.startswith("{")), "")
            try:
                report = msgspec.json.decode(line)
                return {metric.name: float(report[metric.name]) for metric in workload.metrics}
            except msgspec.DecodeError, KeyError, TypeError, ValueError:
                expected = ", ".join(metric.name for metric in workload.metrics)
                raise process.create_error(f"the last line is not a JSON object with {expected}") from None
