"""Measures the servers of one scenario in alternating rounds."""

import math
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress

from .._errors import BenchError, EmptyWindow
from .._processes import Command, CoreAssignment, Server, pin_to_cores
from .._results.schema import MAIN_PEERS, SUBJECT, Cell, ScenarioResult
from ..load import SWEEP_FRACTIONS, Http, Measurement, measure_with_wrk
from .context import RunContext, rotate_order
from .scenarios import Scenario
from .servers import SERVERS
from .warmup import JIT_WARMUP_REQUESTS, estimate_warmup_seconds, warm_up_server

#: The fixed rates of each scenario kind that has them, as fractions of closed-loop throughput.
_RATE_FRACTIONS = {"rate": (0.8,), "sweep": SWEEP_FRACTIONS, "overload": (2.0,)}
_WARMUP_CONNECTION_COUNT = 200
# Typical overheads of a measurement and of a server process, for the estimate of a run's duration.
_CONNECT_SECONDS = 0.06
_START_SECONDS = 0.25


class ServerRounds:
    """Collects a scenario's cells. A server that fails loses its measurements and skips later rounds."""

    def __init__(
        self, context: RunContext, scenario: Scenario, cores: CoreAssignment, commands: dict[str, Command]
    ) -> None:
        self.name = scenario.name
        self._context = context
        self._scenario = scenario
        self._cores = cores
        self._commands = commands
        self._measurements: dict[tuple[str, int, float | None], list[Measurement]] = {}
        self._servers: dict[str, Server] = {}
        self._warm_servers: set[str] = set()

    def count_steps(self) -> int:
        """Return the number of measurements that all rounds together take."""
        load_count = 1 + len(_RATE_FRACTIONS.get(self._scenario.kind, ()))
        cell_count = sum(len(self._scenario.get_connection_counts(name)) for name in self._commands)
        return self._context.plan.preset.rounds * load_count * cell_count

    def estimate_seconds(self) -> float:
        preset = self._context.plan.preset
        step_seconds = preset.duration * self._scenario.duration_factor + preset.warmup / 2 + _CONNECT_SECONDS
        if self._scenario.kind in ("overload", "stream"):
            step_seconds *= 1.5  # their requests continue after the window
        start_seconds = sum(
            _START_SECONDS + estimate_warmup_seconds(preset.warmup, self._get_min_warmup_requests(name))
            for name in self._commands
        )
        process_count = math.ceil(preset.rounds / preset.rounds_per_process)
        return self.count_steps() * step_seconds + process_count * start_seconds

    def run_rounds(self, round_indexes: range) -> None:
        """Start a new process of every server, and measure these rounds on it."""
        with ExitStack() as stack, pin_to_cores(self._cores.generator):
            self._start_servers(stack)
            # Idle servers keep running, so that the measurements being compared are seconds apart.
            for round_index in round_indexes:
                for offset, connection_count in enumerate(self._scenario.connection_counts, round_index):
                    self._measure_load_levels(offset, connection_count)

    def get_result(self) -> ScenarioResult | None:
        cells = [
            Cell(server, connection_count, rate_fraction, rounds)
            for name in self._commands
            for (server, connection_count, rate_fraction), rounds in self._measurements.items()
            if server == name
        ]
        scenario = self._scenario
        return ScenarioResult(scenario.name, scenario.title, scenario.kind, cells) if cells else None

    def _start_servers(self, stack: ExitStack) -> None:
        builder, environment = self._context.builder, {}
        self._warm_servers.clear()
        if self._scenario.needs_backend and self._commands:
            backend = stack.enter_context(
                Server(builder.create_command("uvloop", "echo"), self._cores.generator)
            )
            backend.wait_until_listening()
            environment["BENCH_BACKEND_PORT"] = str(backend.port)
        ca_file = builder.certificate_file if self._scenario.role == "tls" else None
        for name, command in list(self._commands.items()):
            data_directory = stack.enter_context(
                tempfile.TemporaryDirectory(dir=builder.directory, ignore_cleanup_errors=True)
            )
            command = command.substitute_placeholder("data_directory", data_directory)
            command = command.add_environment(environment | {"BENCH_DATA_DIRECTORY": data_directory})
            with self._exclude_on_error(name):
                self._servers[name] = stack.enter_context(Server(command, self._cores.server, ca_file))
                self._servers[name].wait_until_listening()

    def _measure_load_levels(self, order_offset: int, connection_count: int) -> None:
        closed_loop = self._measure_servers(order_offset, connection_count, {})
        levels: dict[float | None, dict[str, Measurement]] = {}
        for fraction in _RATE_FRACTIONS.get(self._scenario.kind, ()):
            rates = {
                name: round(fraction * value, 1) for name, value in self._get_capacities(closed_loop).items()
            }
            levels[fraction] = self._measure_servers(order_offset, connection_count, rates)
        for rate_fraction, measurements in (levels or {None: closed_loop}).items():
            for name, measurement in measurements.items():
                self._measurements.setdefault((name, connection_count, rate_fraction), []).append(measurement)

    def _get_capacities(self, closed_loop: Mapping[str, Measurement]) -> dict[str, float]:
        """Return each server's throughput, or in a "rate" scenario the best main peer's for all."""
        capacities = {name: max(measurement.throughput, 1) for name, measurement in closed_loop.items()}
        if self._scenario.kind != "rate" or not capacities:
            return capacities
        main_peers = [name for name in capacities if name in MAIN_PEERS]
        peers = main_peers or [name for name in capacities if name != SUBJECT] or [SUBJECT]
        return dict.fromkeys(capacities, max(capacities[name] for name in peers))

    def _measure_servers(
        self, order_offset: int, connection_count: int, rates: Mapping[str, float]
    ) -> dict[str, Measurement]:
        measurements = {}
        scenario = self._scenario
        names = [name for name in self._commands if connection_count in scenario.get_connection_counts(name)]
        for name in rotate_order(names, order_offset):
            self._context.on_step(f"{scenario.name}: {name}, {connection_count:,} connections")
            with self._exclude_on_error(name):
                measurements[name] = self._measure_server(name, connection_count, rates.get(name))
        return measurements

    def _measure_server(self, name: str, connection_count: int, rate: float | None) -> Measurement:
        plan, scenario, server = self._context.plan, self._scenario, self._servers[name]
        traffic = plan.get_traffic(scenario, name)
        duration, timeout = (
            plan.preset.duration * scenario.duration_factor,
            plan.timeout * scenario.timeout_factor,
        )
        process_count = max(1, len(self._cores.generator))
        if name not in self._warm_servers:
            self._warm_servers.add(name)
            if plan.preset.warmup:
                # With few connections, the warm-up would end before it had loaded the scenario's keys.
                warmup_connection_count = _WARMUP_CONNECTION_COUNT
                if not scenario.min_warmup_requests:
                    warmup_connection_count = min(warmup_connection_count, max(scenario.connection_counts))
                with server.open_generator(
                    traffic, warmup_connection_count, timeout, process_count
                ) as generator:
                    warm_up_server(server, generator, plan.preset.warmup, self._get_min_warmup_requests(name))
        with server.open_generator(traffic, connection_count, timeout, process_count) as generator:
            if scenario.kind != "wrk":
                with suppress(EmptyWindow):
                    measurement = generator.measure_interval(duration, plan.preset.warmup / 2, rate, server)
                    if not server.check_measurement(measurement).has_short_window:
                        return measurement
                # The replies were too slow for the window. The first attempt serves as the warm-up.
                return server.check_measurement(generator.measure_interval(4 * duration, 0, rate, server))
            server.check_measurement(generator.measure_interval(0.05))  # wrk doesn't validate bodies
        assert isinstance(traffic, Http)
        return server.check_measurement(
            measure_with_wrk(server.endpoint, traffic, connection_count, duration, timeout, server)
        )

    def _get_min_warmup_requests(self, name: str) -> int:
        has_jit = name not in SERVERS or SERVERS[name].has_jit  # a user's server may have a JIT compiler
        return max(self._scenario.min_warmup_requests, JIT_WARMUP_REQUESTS if has_jit else 0)

    @contextmanager
    def _exclude_on_error(self, name: str) -> Iterator[None]:
        try:
            yield
        except BenchError as error:
            del self._commands[name]
            self._context.on_error(self._scenario.name, name, error)
