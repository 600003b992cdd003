"""Measures pairs of new server processes until every metric is decided.

Both servers of a pair run at the same time and are loaded in short alternating intervals, so that a slow
period of the machine affects both. Latency is measured at a fixed rate. CPU per reply is measured in a closed
loop, because at partial load a slower server sleeps less and batches more, which hides its regression.
"""

import random
import statistics
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass

from .._errors import TargetFailed
from .._processes import Command, CoreAssignment, Server, pin_to_cores
from .._run.plan import TrafficOverrides
from ..load import REDIRECT_WARNING, Echo, Http, LoadGenerator, Measurement, Traffic, raise_descriptor_limit
from ._builds import BASE, WORKING_TREE, Target
from ._verdict import Comparison

_RATE_FRACTION = 0.4
_INTERVALS_PER_SIDE = 4  # for each kind of load in a pair
_CALIBRATION_SECONDS = 0.4
_REQUESTS_PER_INTERVAL = 500  # enough for a p99
_MIN_INTERVAL, _MAX_INTERVAL = 0.04, 0.3


@dataclass(frozen=True)
class GateSettings:
    """`duration` is each side's time under each kind of load in a pair. None derives it from the server's rate."""

    connection_count: int
    duration: float | None
    warmup: float
    timeout: float
    overrides: TrafficOverrides


@dataclass(frozen=True)
class _CalibratedTarget:
    name: str
    commands: Mapping[str, Command]
    traffic: Traffic
    rate: float
    interval: float


class Gate:
    def __init__(self, settings: GateSettings, log: Callable[[str], None]) -> None:
        self._settings = settings
        self._log = log
        self._cores = CoreAssignment.choose_cores()

    def compare_targets(self, targets: Sequence[Target], limits: Mapping[str, float]) -> list[Comparison]:
        """Return a decided comparison per target and metric. Raise `TargetFailed` at any invalid reply."""
        raise_descriptor_limit(2 * self._settings.connection_count)
        with pin_to_cores(self._cores.generator):
            calibrated = [self._calibrate_target(target) for target in targets]
            comparisons = [
                [Comparison(target.name, metric, limit) for metric, limit in limits.items()]
                for target in calibrated
            ]
            for pair_number, order in enumerate(generate_balanced_orders(), 1):
                if all(comparison.verdict for group in comparisons for comparison in group):
                    break
                self._log(f"Pair {pair_number}")
                for target, group in zip(calibrated, comparisons, strict=True):
                    if undecided := [comparison for comparison in group if comparison.verdict is None]:
                        needs_latency = any(comparison.metric != "cpu" for comparison in undecided)
                        values = self._measure_pair(target, order, needs_latency)
                        for comparison in undecided:
                            metric = comparison.metric
                            comparison.add_pair(values[BASE][metric], values[WORKING_TREE][metric])
        return [comparison for group in comparisons for comparison in group]

    def _calibrate_target(self, target: Target) -> _CalibratedTarget:
        """Measure the base's capacity, and derive the fixed rate and the interval length from it."""
        settings = self._settings
        with _annotate_error(BASE), Server(target.commands[BASE], self._cores.server) as server:
            server.wait_until_listening()
            name = target.name or server.detect_protocol(settings.timeout)
            traffic = settings.overrides.apply_to(target.traffic or (Echo() if name == "echo" else Http()))
            with server.open_generator(traffic, settings.connection_count, settings.timeout) as generator:
                server.check_measurement(generator.measure_interval(max(settings.warmup, _MIN_INTERVAL)))
                closed_loop = server.check_measurement(generator.measure_interval(_CALIBRATION_SECONDS))
        if closed_loop.redirected:
            self._log(f"Note: {REDIRECT_WARNING}")
        # Little's law gives the capacity even if a reply takes longer than the calibration.
        rate = _RATE_FRACTION * settings.connection_count / (closed_loop.latency_ms.mean / 1000)
        self._log(f"{name}: {rate:,.0f} requests per second, {_RATE_FRACTION:.0%} of the base's capacity")
        interval = min(max(_REQUESTS_PER_INTERVAL / rate, _MIN_INTERVAL), _MAX_INTERVAL)
        if settings.duration:
            interval = settings.duration / _INTERVALS_PER_SIDE
        return _CalibratedTarget(name, target.commands, traffic, rate, interval)

    def _measure_pair(
        self, target: _CalibratedTarget, order: Sequence[str], needs_latency: bool
    ) -> dict[str, dict[str, float]]:
        """Return the metrics of each side. The closed loop always runs, as it also warms the servers up."""
        settings = self._settings
        servers: dict[str, Server] = {}
        generators: dict[str, LoadGenerator] = {}

        def measure_side(side: str, seconds: float, rate: float | None) -> Measurement:
            with _annotate_error(side):
                measurement = generators[side].measure_interval(seconds, rate=rate, meter=servers[side])
                return servers[side].check_measurement(measurement)

        def measure_alternately(rate: float | None) -> dict[str, list[Measurement]]:
            measurements: dict[str, list[Measurement]] = {side: [] for side in order}
            for side in [*order, *reversed(order)] * (_INTERVALS_PER_SIDE // 2):
                measurements[side].append(measure_side(side, target.interval, rate))
            return measurements

        with ExitStack() as stack:
            for side in order:
                with _annotate_error(side):
                    servers[side] = stack.enter_context(Server(target.commands[side], self._cores.server))
                    servers[side].wait_until_listening()
            for side in order:
                generator = servers[side].open_generator(
                    target.traffic, settings.connection_count, settings.timeout
                )
                generators[side] = stack.enter_context(generator)
                measure_side(side, max(settings.warmup, 0.001), None)
            values = {
                side: {"cpu": statistics.median(m.server_cpu_us or 0 for m in measurements)}
                for side, measurements in measure_alternately(None).items()
            }
            if needs_latency:
                for side, measurements in measure_alternately(target.rate).items():
                    values[side]["p50"] = statistics.median(m.latency_ms.p50 for m in measurements)
                    values[side]["p99"] = statistics.median(m.latency_ms.p99 for m in measurements)
        return values


def generate_balanced_orders() -> Iterator[Sequence[str]]:
    """Yield random orders of the sides, in which each side is first once in every two pairs."""
    while True:
        yield from random.sample([(BASE, WORKING_TREE), (WORKING_TREE, BASE)], 2)


@contextmanager
def _annotate_error(side: str) -> Iterator[None]:
    try:
        yield
    except TargetFailed as error:
        raise TargetFailed(f"{side}: {error}") from None
