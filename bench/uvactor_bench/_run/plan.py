"""Resolves the command line's selections into scenarios, suites and the servers of each."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace

from .._errors import BenchError
from .._processes import Command, WireProtocol
from .._results.schema import SUBJECT
from ..load import Http, Traffic, WebSocketEcho
from ..suite import Suite
from .scenarios import FULL, SCENARIOS, SUITE_MODULES, Preset, Scenario, load_suite
from .servers import SERVERS

#: The roles whose scenarios a user's own server can take: plain TCP echo, or HTTP/1.1 without TLS.
_USER_SERVER_ROLES = ("echo", "empty", "app", "routes", "asgi", "fastapi", "durable")


@dataclass(frozen=True)
class TrafficOverrides:
    """The user's changes to the traffic. None, or no headers, keeps the scenario's value."""

    size: int | None = None
    path: str | None = None
    method: str | None = None
    headers: tuple[str, ...] = ()
    body: bytes | None = None

    def apply_to(self, traffic: Traffic) -> Traffic:
        """Return `traffic` with the overrides that apply to its protocol."""
        if isinstance(traffic, Http):
            return self.apply_to_request(traffic)
        if isinstance(traffic, WebSocketEcho):
            traffic = replace(traffic, path=self.path or traffic.path, headers=traffic.headers + self.headers)
        return replace(traffic, size=self.size or traffic.size)

    def apply_to_request(self, request: Http) -> Http:
        """Return `request` with the HTTP overrides. A changed request has no expected body."""
        if self == TrafficOverrides(self.size):
            return request
        return replace(
            request,
            path=self.path or request.path,
            method=(self.method or ("POST" if self.body else request.method)).upper(),
            headers=request.headers + self.headers,
            body=request.body if self.body is None else self.body,
            expected_body=None,
        )


@dataclass(frozen=True)
class Plan:
    """The selections of one run. Empty `servers` and `connection_counts` select each scenario's own."""

    preset: Preset
    timeout: float = 5.0
    p99_limit_ms: float = 10.0
    servers: Sequence[str] = ()
    user_servers: Mapping[str, Command] = field(default_factory=dict)
    connection_counts: Sequence[int] = ()
    overrides: TrafficOverrides = TrafficOverrides()

    def validate_names(self) -> None:
        """Raise `BenchError` for an unknown scenario, workload or server."""
        for name in self.preset.scenarios:
            if name not in SCENARIOS and name.partition(":")[0] not in SUITE_MODULES:
                choices = ", ".join([*SCENARIOS, *SUITE_MODULES])
                raise BenchError(f"there is no scenario {name!r}; choose from {choices}")
        self.get_scenarios()
        programs = [program.name for suite in self.get_suites() for program in suite.implementations]
        built_in = dict.fromkeys([*SERVERS, *programs])
        for name in self.user_servers:
            if name in built_in:
                raise BenchError(f"{name} is the name of a built-in server; choose another name for --add")
        for name in self.servers:
            if name not in built_in and name not in self.user_servers:
                raise BenchError(f"there is no server {name!r}; choose from {', '.join(built_in)}")

    def get_scenarios(self) -> list[Scenario]:
        return [
            self._apply_selections(SCENARIOS[name]) for name in self.preset.scenarios if name in SCENARIOS
        ]

    def get_suites(self) -> list[Suite]:
        """Return the selected suites. `SUITE:WORKLOAD` selects one workload."""
        selections: dict[str, list[str]] = {}
        for name in self.preset.scenarios:
            suite_name, _, workload_name = name.partition(":")
            if suite_name in SUITE_MODULES:
                selections.setdefault(suite_name, []).append(workload_name)
        return [self._select_workloads(load_suite(name), workloads) for name, workloads in selections.items()]

    def select_servers(self, scenario: Scenario, protocols: Mapping[str, WireProtocol]) -> list[str]:
        """Return the servers to measure in `scenario`. `protocols` has the protocol of each user server."""
        extra_peers = scenario.extra_peers if self.preset.name == FULL.name else ()
        names = dict.fromkeys(self.servers or (SUBJECT, *scenario.peers, *extra_peers))
        selected = [name for name in names if name in SERVERS and scenario.role in SERVERS[name].roles]
        if scenario.role in _USER_SERVER_ROLES:
            selected += [name for name, protocol in protocols.items() if protocol == scenario.protocol]
        return selected

    def get_traffic(self, scenario: Scenario, server: str) -> Traffic:
        """Return the scenario's traffic, without the expected body for a user's server."""
        if server in self.user_servers and isinstance(scenario.traffic, Http):
            return replace(scenario.traffic, expected_body=None)
        return scenario.traffic

    def _apply_selections(self, scenario: Scenario) -> Scenario:
        counts = self.connection_counts or scenario.connection_counts
        if self.preset.extremes_only and not self.connection_counts:
            counts = (counts[0], counts[-1])
        traffic = self.overrides.apply_to(scenario.traffic)
        title = scenario.title if traffic == scenario.traffic else f"{scenario.name}, {traffic}"
        if self.servers or self.connection_counts:
            scenario = replace(scenario, peer_connection_counts={})
        return replace(scenario, title=title, traffic=traffic, connection_counts=tuple(sorted(set(counts))))

    def _select_workloads(self, suite: Suite, names: list[str]) -> Suite:
        """Reduce `suite` to the workloads in `names`, in which "" stands for the whole suite.

        An implementation keeps an optional workload only if the workload or the implementation was named.
        """
        available = [workload.name for workload in suite.workloads]
        for name in names:
            if name and name not in available:
                raise BenchError(f"{suite.name} has no workload {name!r}; choose from {', '.join(available)}")
        workloads = [workload for workload in suite.workloads if workload.name in names or "" in names]
        implementations = []
        for implementation in suite.implementations:
            skipped = set() if self.servers else set(implementation.optional_workloads) - set(names)
            selected = [name for name in implementation.workloads if name not in skipped]
            implementations.append(replace(implementation, workloads=selected))
        return replace(suite, workloads=workloads, implementations=implementations)
