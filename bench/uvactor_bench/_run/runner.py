"""Executes a plan: builds the servers and programs, then measures every scenario in each round."""

import math
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from datetime import UTC, datetime
from pathlib import Path

from rich.console import Console
from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn, TimeElapsedColumn

import uvactor

from .._errors import BenchError
from .._processes import CoreAssignment, Server, WireProtocol
from .._results.schema import FORMAT_VERSION, Problem, Results, Settings
from ..load import get_wrk_version, raise_descriptor_limit
from ..suite import Suite, Unavailable
from .context import RunContext
from .plan import Plan
from .program_rounds import ProgramRounds
from .provenance import describe_machine, get_installed_commit, redact_output
from .scenarios import Scenario
from .server_rounds import ServerRounds
from .servers import ServerBuilder


class Runner:
    """Prints its progress, and each missing or failed server, to `console`.

    Builds and databases go into a temporary directory under `parent_directory`. The system's temporary
    directory may be in memory, where a sync costs nothing.
    """

    def __init__(self, plan: Plan, console: Console, parent_directory: Path) -> None:
        self._plan = plan
        self._console = console
        self._parent_directory = parent_directory.absolute()
        self._problems: list[Problem] = []
        columns = BarColumn(), TaskProgressColumn(), TimeElapsedColumn(), TextColumn("{task.description}")
        # Refreshed only between measurements, because a refresh thread would preempt the generator.
        self._progress = Progress(*columns, console=console, auto_refresh=False, transient=True)
        self._progress_task = self._progress.add_task("building", total=None)

    def execute_plan(self, save_checkpoint: Callable[[Results], None]) -> Results:
        """Run all rounds. `save_checkpoint` receives the results so far after each scenario and suite."""
        plan, preset, cores = self._plan, self._plan.preset, CoreAssignment.choose_cores()
        created, commit = datetime.now(UTC).replace(microsecond=0), get_installed_commit()
        with (
            tempfile.TemporaryDirectory(prefix=".running-", dir=self._parent_directory) as directory,
            self._progress,
        ):
            context = RunContext(
                plan, ServerBuilder(Path(directory)), self._advance_progress, self._record_problem
            )
            protocols = self._detect_user_protocols()
            scenarios = [
                self._build_servers(context, scenario, protocols) for scenario in plan.get_scenarios()
            ]
            suites = [self._build_programs(context, suite) for suite in plan.get_suites()]
            results = Results(
                format=FORMAT_VERSION,
                created=created,
                commit=commit,
                compiled=uvactor.COMPILED,
                machine=describe_machine(),
                versions=context.builder.versions,
                settings=Settings(
                    preset=preset.name,
                    rounds=preset.rounds,
                    duration=preset.duration,
                    warmup=preset.warmup,
                    timeout=plan.timeout,
                    scale=preset.scale,
                    p99_limit_ms=plan.p99_limit_ms,
                    rounds_per_process=preset.rounds_per_process,
                    generator_processes=max(1, len(cores.generator)),
                ),
                scenarios=[],
                suites=[],
                problems=self._problems,
            )
            for _ in self._run_all_rounds([*scenarios, *suites]):
                results.scenarios = [scenario for rounds in scenarios if (scenario := rounds.get_result())]
                results.suites = [suite for rounds in suites if (suite := rounds.get_result())]
                if results.scenarios or results.suites:
                    save_checkpoint(results)
        return results

    def _run_all_rounds(self, collectors: list[ServerRounds | ProgramRounds]) -> Iterator[None]:
        """Run the rounds, and yield each time that a collector has stopped its processes."""
        preset = self._plan.preset
        step_count = sum(collector.count_steps() for collector in collectors)
        if not step_count and not any(problem.status == "failed" for problem in self._problems):
            raise BenchError("none of the selected servers can run any of the selected scenarios")
        self._progress.update(self._progress_task, total=step_count)
        minutes = math.ceil(sum(collector.estimate_seconds() for collector in collectors) / 60)
        self._console.print(f"{step_count:,} measurements, in about {minutes} min")
        for first_index in range(0, preset.rounds, preset.rounds_per_process):
            for collector in collectors:
                if not self._console.is_terminal and collector.count_steps():
                    self._console.log(f"{collector.name}, from round {first_index + 1} of {preset.rounds}")
                collector.run_rounds(range(preset.rounds)[first_index:][: preset.rounds_per_process])
                yield

    def _detect_user_protocols(self) -> dict[str, WireProtocol]:
        protocols = {}
        for name, command in self._plan.user_servers.items():
            with self._record_errors("start", name), Server(command) as server:
                server.wait_until_listening()
                protocol = server.detect_protocol(self._plan.timeout)
                if all(scenario.protocol != protocol for scenario in self._plan.get_scenarios()):
                    raise BenchError(f"the server's protocol is {protocol}, which no selected scenario uses")
                protocols[name] = protocol
        return protocols

    def _build_servers(
        self, context: RunContext, scenario: Scenario, protocols: dict[str, WireProtocol]
    ) -> ServerRounds:
        commands = {}
        cores = CoreAssignment.choose_cores(scenario.server_core_count)
        names = self._plan.select_servers(scenario, protocols)
        with self._record_errors(scenario.name, "all"):
            _check_resources(scenario, cores)
            if names and scenario.kind == "wrk":
                context.builder.versions["wrk"] = get_wrk_version()
            for name in names:
                with self._record_errors(scenario.name, name):
                    user_command = self._plan.user_servers.get(name)
                    commands[name] = user_command or context.builder.create_command(name, scenario.role)
        return ServerRounds(context, scenario, cores, commands)

    def _build_programs(self, context: RunContext, suite: Suite) -> ProgramRounds:
        programs = {}
        for implementation in suite.implementations:
            is_selected = not self._plan.servers or implementation.name in self._plan.servers
            if is_selected and any(workload.name in implementation.workloads for workload in suite.workloads):
                with self._record_errors(suite.name, implementation.name):
                    program = implementation.build(Path(tempfile.mkdtemp(dir=context.builder.directory)))
                    programs[implementation.name] = program
                    context.builder.versions.update(program.versions)
        return ProgramRounds(context, suite, CoreAssignment.choose_cores(), programs)

    @contextmanager
    def _record_errors(self, scenario: str, server: str) -> Iterator[None]:
        try:
            yield
        except (Unavailable, BenchError) as error:
            self._record_problem(scenario, server, error)

    def _record_problem(self, scenario: str, server: str, error: Exception) -> None:
        is_missing = isinstance(error, Unavailable)
        problem = Problem(scenario, server, "missing" if is_missing else "failed", redact_output(str(error)))
        if not (is_missing and any(previous.message == problem.message for previous in self._problems)):
            self._console.print(f"{scenario}: {server} {problem.status}: {error}", soft_wrap=True)
        self._problems.append(problem)

    def _advance_progress(self, description: str) -> None:
        self._progress.update(self._progress_task, advance=1, description=description, refresh=True)


def _check_resources(scenario: Scenario, cores: CoreAssignment) -> None:
    """Raise `Unavailable` if this machine has too few cores or file descriptors for `scenario`."""
    if scenario.server_core_count > 1 and not cores.server:
        raise Unavailable(
            f"scaling can't be measured here: it needs {2 * scenario.server_core_count} cores on Linux, "
            f"{scenario.server_core_count} for the server and as many for the load generator"
        )
    try:
        raise_descriptor_limit(max(scenario.connection_counts))
    except BenchError as error:
        raise Unavailable(str(error)) from None
    if scenario.role == "durable":
        with suppress(BenchError):
            raise_descriptor_limit(16_000)  # workerd keeps each active object's database files open
