"""The scenarios, the suites, and the presets that select among them."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from importlib import import_module

from .._processes import WireProtocol
from .._results.schema import MAIN_PEERS, ScenarioKind
from ..load import Echo, Http, Traffic, WebSocketEcho
from ..reference.servers import LARGE_BODY, ROUTE_COUNT, STREAM_CHUNK, STREAM_CHUNK_COUNT
from ..suite import Suite
from .servers import Role

#: The module that defines each suite's `SUITE`.
SUITE_MODULES = {
    **{
        name: f"uvactor_bench.reference.{name}"
        for name in ("actors", "agents", "remote", "entities", "isolation")
    },
    "startup": f"{__package__}.startup",
}


@dataclass(frozen=True)
class Scenario:
    """One kind of load on a server.

    `extra_peers` are measured only in a full run. A peer in `peer_connection_counts` is measured only at that
    subset of `connection_counts`.
    """

    name: str
    title: str
    role: Role
    traffic: Traffic
    connection_counts: tuple[int, ...] = (200,)
    peers: tuple[str, ...] = MAIN_PEERS
    extra_peers: tuple[str, ...] = ()
    peer_connection_counts: Mapping[str, tuple[int, ...]] = field(default_factory=dict)
    kind: ScenarioKind = "closed"
    duration_factor: float = 1  # lengthens the measurement of a load with a long cycle
    timeout_factor: float = 1
    min_warmup_requests: int = 0
    needs_backend: bool = False
    server_core_count: int = 1

    @property
    def protocol(self) -> WireProtocol:
        return "echo" if self.role == "echo" else "http"

    def get_connection_counts(self, server: str) -> tuple[int, ...]:
        return self.peer_connection_counts.get(server, self.connection_counts)


_USER_AGENT = "Mozilla/5.0 (X11; Linux x86_64; rv:140.0) Gecko/20100101 Firefox/140.0"
_BROWSER_HEADERS = (
    f"User-Agent: {_USER_AGENT}",
    "Accept: application/json, text/plain, */*",
    "Accept-Language: en-GB,en;q=0.7",
    "Accept-Encoding: gzip, deflate, br, zstd",
    "Referer: https://shop.example/account",
    "Cookie: basket=7f3c9a1e5b2d4c68; theme=dark; consent=necessary",
    "Sec-Fetch-Dest: empty",
    "Sec-Fetch-Mode: cors",
    "Sec-Fetch-Site: same-origin",
    "Priority: u=0",
)
_EMPTY = Http(expected_body=b"")
_USER = Http(
    "/users/42?q=red+shoes&page=2",
    headers=_BROWSER_HEADERS,
    expected_body=b'{"id":"42","q":"red shoes","agent":"%b"}' % _USER_AGENT.encode(),
)
_ORDER = Http(
    "/orders",
    "POST",
    ("Content-Type: application/json",),
    b'{"customer":"c-1042","items":[{"sku":"anvil","quantity":1,"cents":12900},'
    b'{"sku":"rope","quantity":3,"cents":850},{"sku":"magnet","quantity":2,"cents":1999}]}',
    expected_body=b'{"customer":"c-1042","total":19448}',
)
_STOCK = Http("/stock/anvil", expected_body=b'{"sku":"anvil","level":12}')
_BACKEND = Http("/backend/session-42", expected_body=b"session-42")
_LAST_ROUTE = Http(f"/api/r{ROUTE_COUNT - 1}/42", expected_body=b"42")
_STREAM = Http("/stream", expected_body=STREAM_CHUNK * STREAM_CHUNK_COUNT)
_UPLOAD = Http("/upload", "POST", body=bytes(1 << 20), expected_body=b"%d" % (1 << 20))
_HTTP2 = replace(_EMPTY, http2=True, pipeline=10)
_INCREMENT = Http("/counters/{random:10000}", "POST")
_CURVE = (200, 400, 600, 800, 1000)

_NATIVE_PEERS = ("fasthttp", "bun")
_ROUTING_PEERS = ("granian-rsgi", "aiohttp")
_STREAMING_PEERS = ("granian-rsgi", "uvicorn")
_ASGI_PEERS = ("uvicorn", "granian")
_WEBSOCKET_PEERS = ("picows", "node-ws")


def _create_http_scenario(
    name: str, title: str, traffic: Http, connection_count: int = 200, python_peers: tuple[str, ...] = ()
) -> Scenario:
    """Return a closed-loop scenario on the reference application."""
    extra_peers = (*_NATIVE_PEERS, *python_peers)
    return Scenario(name, f"HTTP, {title}", "app", traffic, (connection_count,), extra_peers=extra_peers)


def _create_durable_scenario(name: str, title: str, traffic: Http = _INCREMENT) -> Scenario:
    # 50,000 random requests touch 99% of 10,000 keys.
    return Scenario(
        name, f"Durable counter, {title}", "durable", traffic, peers=("node-sqlite",), timeout_factor=6,
        min_warmup_requests=50_000 if traffic == _INCREMENT else 0,
    )  # fmt: skip


_ALL_SCENARIOS = (
    Scenario(
        "http", "HTTP, empty GET /", "empty", _EMPTY, _CURVE, extra_peers=(*_NATIVE_PEERS, *_ROUTING_PEERS),
        peer_connection_counts=dict.fromkeys(_NATIVE_PEERS, (200, 1000)) | dict.fromkeys(_ROUTING_PEERS, (200,)),
    ),
    Scenario(
        "echo", "Echo, 1 KiB", "echo", Echo(), _CURVE, extra_peers=("bun", "uvloop", "asyncio"),
        peer_connection_counts={"bun": (200, 1000), "uvloop": (200,), "asyncio": (200,)},
    ),
    replace(_create_http_scenario("http-backend", "route that awaits a backend", _BACKEND), needs_backend=True),
    replace(
        _create_durable_scenario("durable", "10,000 keys"),
        connection_counts=(1, 200, 1000), extra_peers=("node-sqlite-unbatched", "fastapi-redis"),
        peer_connection_counts={"node-sqlite-unbatched": (1,), "fastapi-redis": (200, 1000)},
    ),
    # workerd is compared only here: 10,000 keys would cost it 30,000 descriptors and a very long warm-up.
    replace(
        _create_durable_scenario("durable-hot-key", "one key", replace(_INCREMENT, path="/counters/hot")),
        extra_peers=("workerd",),
    ),
    replace(_create_durable_scenario("durable-workers", "two workers on one core"), peers=("uvactor-2-workers",)),
    _create_http_scenario("http-timer", "route that awaits a 1 ms timer", Http("/timer", expected_body=b"")),
    _create_http_scenario("http-async", "async handler", Http("/async", expected_body=b"")),
    _create_http_scenario("http-json", "JSON route with browser headers", _USER, python_peers=_ROUTING_PEERS),
    _create_http_scenario("http-post", "POST of JSON", _ORDER),
    _create_http_scenario("http-actor", "route that asks a stateful actor", _STOCK),
    _create_http_scenario("http-pipelined", "16 pipelined requests", replace(_EMPTY, pipeline=16)),
    _create_http_scenario("http-large", "100 KiB response", Http("/large", expected_body=LARGE_BODY)),
    _create_http_scenario("http-stream", "response streamed in 64 chunks of 1 KiB", _STREAM, 200, _STREAMING_PEERS),
    _create_http_scenario("http-upload", "1 MiB upload", _UPLOAD, 20, _STREAMING_PEERS),
    _create_http_scenario("http-churn", "a new connection per request", replace(_EMPTY, reconnect=True)),
    replace(
        _create_http_scenario("http-connect", "new connections under load", replace(_USER, probe_count=4), 1000),
        kind="connect",
    ),
    replace(_create_http_scenario("http-10k", "10,000 connections", _EMPTY, 10_000), duration_factor=2),
    Scenario("http-rate", "HTTP, fixed rate at 80% load", "app", _EMPTY, (1000,), kind="rate"),
    Scenario("http-sweep", "HTTP, sweep of rates", "app", _EMPTY, kind="sweep"),
    Scenario("http-overload", "HTTP, twice the capacity", "app", _USER, (4000,), kind="overload"),
    Scenario("http-wrk", "HTTP, empty GET /, with wrk", "app", _EMPTY, (200, 1000), kind="wrk"),
    Scenario(
        "http-workers", "HTTP, one and two workers on two cores", "app", _USER, (1000,), ("uvactor-2-workers",),
        server_core_count=2,
    ),
    Scenario(
        "http-routes", f"HTTP, the last of {ROUTE_COUNT} routes", "routes", _LAST_ROUTE, extra_peers=_NATIVE_PEERS
    ),
    Scenario("https", "HTTPS, JSON route", "tls", _USER, extra_peers=(*_NATIVE_PEERS, *_STREAMING_PEERS)),
    Scenario("http2", "HTTP/2, 10 streams per connection", "http2", _HTTP2, (20,), extra_peers=("granian-rsgi",)),
    Scenario("asgi", "Bare ASGI application", "asgi", _EMPTY, peers=_ASGI_PEERS),
    Scenario("asgi-http2", "ASGI over HTTP/2, 10 streams per connection", "asgi-http2", _HTTP2, (20,), ("granian",)),
    Scenario("fastapi", "FastAPI route", "fastapi", _USER, peers=_ASGI_PEERS),
    Scenario(
        "websocket", "WebSocket echo, 1 KiB", "websocket", WebSocketEcho("/echo"), (200,), _WEBSOCKET_PEERS, ("bun",)
    ),
    Scenario(
        "websocket-broadcast", "WebSocket broadcast, 128 B", "websocket",
        WebSocketEcho("/broadcast", 128, broadcast=True), (1000,), _WEBSOCKET_PEERS, ("bun",),
    ),
    Scenario(
        "asgi-websocket", "ASGI WebSocket echo, 1 KiB", "asgi-websocket", WebSocketEcho("/echo"), peers=_ASGI_PEERS
    ),
    Scenario(
        "asgi-websocket-1m", "ASGI WebSocket echo, 1 MB", "asgi-websocket", WebSocketEcho("/echo", 1_000_000), (10,),
        _ASGI_PEERS,
    ),
    Scenario("echo-64", "Echo, 64 B", "echo", Echo(64), extra_peers=("bun",)),
    Scenario("echo-48k", "Echo, 48 KiB", "echo", Echo(48 * 1024), extra_peers=("bun",)),
    Scenario("echo-64k", "Echo, 64 KiB", "echo", Echo(64 * 1024), extra_peers=("bun",)),
    Scenario(
        "echo-stream", "Streaming echo", "echo", Echo(1024, stream_seconds=0.5), (1000,), extra_peers=("bun",),
        kind="stream",
    ),
)  # fmt: skip
SCENARIOS = {scenario.name: scenario for scenario in _ALL_SCENARIOS}


@dataclass(frozen=True)
class Preset:
    """The size of a run.

    `warmup` is the length of one warm-up interval, and `scale` multiplies the size of the suites' workloads.
    `extremes_only` keeps only the lowest and highest connection count of each scenario.
    """

    name: str
    scenarios: tuple[str, ...]
    rounds: int
    duration: float
    warmup: float = 0.15
    scale: float = 1.0
    rounds_per_process: int = 1
    extremes_only: bool = False


QUICK = Preset("quick", ("http", "echo", "http-backend", "durable"), 1, 0.25, 0.05, 0.05, extremes_only=True)
DEFAULT = Preset("default", ("http", "echo", "http-backend", "durable"), 5, 0.75)
#: Variants of other scenarios, which run only when they are selected by name.
_OPTIONAL_SCENARIOS = (
    "http-10k",
    "http-routes",
    "http-rate",
    "http-sweep",
    "http-wrk",
    "echo-64",
    "echo-64k",
)
FULL = Preset(
    "full",
    (*(name for name in SCENARIOS if name not in _OPTIONAL_SCENARIOS), *SUITE_MODULES),
    rounds=9,
    duration=1.0,
    rounds_per_process=9,
)


def load_suite(name: str) -> Suite:
    suite: Suite = import_module(SUITE_MODULES[name]).SUITE
    return suite
