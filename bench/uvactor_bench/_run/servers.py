"""The servers that can be measured, and the commands that build and start them."""

import platform
import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

from .._errors import TargetFailed
from .._processes import HOST, Command, Process
from .._results.schema import SUBJECT
from ..reference import durable, servers
from ..suite import Builder, Program, Unavailable, get_package_versions, get_tool_output

#: The application and protocol that a server is started with. "empty" needs only `GET /`. "app", "tls" and
#: "http2" have all reference routes. In the ASGI roles, uvactor runs the same ASGI application as its peers.
type Role = Literal[
    "echo", "empty", "app", "routes", "tls", "http2", "websocket", "durable",
    "asgi", "asgi-http2", "asgi-websocket", "fastapi",
]  # fmt: skip

_SERVER_SOURCES = Path(servers.__file__).parent
_DURABLE_SOURCES = Path(durable.__file__).parent
_DEBIAN_GOPATH = Path("/usr/share/gocode")
_INSTALL_NPM_TOOLS = "make tools-full, or npm install --global"

_PYTHON = [sys.executable, "-P"]
_ADDRESS = ["--host", HOST, "--port", "{port}"]
_APP = f"{servers.__name__}.uvactor_app:app"
_ASGI_APP = f"{servers.__name__}.asgi_app:app"
_FASTAPI_APP = f"{servers.__name__}.fastapi_app:app"
_DURABLE_APP = f"{durable.__name__}.uvactor_app:app"
_TLS_FLAGS = ["--ssl-certfile={certificate_file}", "--ssl-keyfile={key_file}"]


@dataclass(frozen=True)
class ServerSpec:
    """A server's command line is its program, its arguments for one of its `roles`, and `final_arguments`."""

    build: Builder
    roles: Mapping[Role, Sequence[str]]
    final_arguments: Sequence[str] = ("{port}",)
    has_jit: bool = False
    environment: Mapping[str, str] = field(default_factory=dict)


def _create_python_builder(arguments: Sequence[str], *packages: str) -> Builder:
    return lambda directory: Program([*_PYTHON, *arguments], get_package_versions(*packages))


def _create_node_builder(script: Path) -> Builder:
    def build_program(directory: Path) -> Program:
        version = get_tool_output(["node", "--version"], "conda install -c conda-forge nodejs")
        return Program(["node", str(script)], {"node": version.removeprefix("v")})

    return build_program


def _build_node_ws(directory: Path) -> Program:
    program = _create_node_builder(_SERVER_SOURCES / "node.mjs")(directory)
    versions = dict(program.versions)
    for package in ("ws", "bufferutil"):  # without bufferutil, ws unmasks frames in JavaScript
        print_version = ["node", "-p", f"require('{package}'); require('{package}/package.json').version"]
        versions[package] = get_tool_output(
            print_version, "npm install ws bufferutil, and set NODE_PATH to its node_modules"
        )
    return Program(program.arguments, versions)


def _build_bun(directory: Path) -> Program:
    version = get_tool_output(["bun", "--version"], f"{_INSTALL_NPM_TOOLS} bun")
    return Program(["bun", "--no-install", str(_SERVER_SOURCES / "bun.mjs")], {"bun": version})


def _build_workerd(directory: Path) -> Program:
    version = get_tool_output(["workerd", "--version"], f"{_INSTALL_NPM_TOOLS} workerd").split()[1]
    return Program(["workerd", "serve", str(_DURABLE_SOURCES / "workerd.capnp")], {"workerd": version})


def _build_go(directory: Path, source: str = "nethttp.go", gopath: Path | None = None) -> Program:
    version = get_tool_output(["go", "env", "GOVERSION"], "conda install -c conda-forge go-nocgo")
    executable = str(directory.absolute() / Path(source).stem)
    environment = {"CGO_ENABLED": "0"} | ({"GO111MODULE": "off", "GOPATH": str(gopath)} if gopath else {})
    command = Command(["go", "build", "-o", executable, source, "service.go"], environment, _SERVER_SOURCES)
    with Process(command) as compiler:
        if compiler.popen.wait():
            raise compiler.create_error(f"{version} failed to build {source}, which needs Go 1.24 or later")
    return Program([executable], {"go": version.removeprefix("go")})


def _build_fasthttp(directory: Path) -> Program:
    package = "golang-github-valyala-fasthttp-dev"
    if not (_DEBIAN_GOPATH / "src/github.com/valyala/fasthttp").is_dir():
        raise Unavailable(f"fasthttp's source is not installed; run: apt install {package}")
    program = _build_go(directory, "fasthttp.go", _DEBIAN_GOPATH)
    version = get_tool_output(
        ["dpkg-query", "-Wf=${source:Upstream-Version}", package], f"apt install {package}"
    )
    return Program(program.arguments, {**program.versions, "fasthttp": version})


def _build_fastapi_redis(directory: Path) -> Program:
    server_version = get_tool_output(["redis-server", "--version"], "apt install redis-server")
    versions = get_package_versions("fastapi", "redis", "hiredis", *_UVICORN_PACKAGES)
    versions["redis-server"] = server_version.partition(" v=")[2].split()[0]
    return Program([*_PYTHON, "-m", "uvicorn"], versions)


def _select_modes(*roles: Role) -> dict[Role, list[str]]:
    """Return the arguments of a reference server whose first argument is its mode."""
    return {role: ["http" if role in ("empty", "app") else role] for role in roles}


_build_uvactor = _create_python_builder(["-c", "from uvactor_servers.cli import main; main()"], "uvloop")
_UVICORN_PACKAGES = ("uvicorn", "zuvloop", "zttp")
_ASGI_SERVER_FLAGS = [*_ADDRESS, "--loop=zuvloop", f"--backlog={servers.BACKLOG}", "--no-access-log"]
_UVICORN_FLAGS = [
    *_ASGI_SERVER_FLAGS, "--http=zttp", "--timeout-keep-alive=75", "--no-proxy-headers", "--no-server-header",
]  # fmt: skip
_GRANIAN_FLAGS = [*_ASGI_SERVER_FLAGS, "--backpressure=16384"]
_GRANIAN_HTTP1 = ["--http=1", "--no-ws", "--http1-pipeline-flush"]
_GRANIAN_TLS = [*_GRANIAN_HTTP1, "--ssl-certificate={certificate_file}", "--ssl-keyfile={key_file}"]
_build_granian = _create_python_builder(["-m", "granian"], "granian", "zuvloop")
_build_node_sqlite = _create_node_builder(_DURABLE_SOURCES / "node_sqlite.mjs")
# GOMAXPROCS is for platforms without CPU affinity, from which Go would infer it. At the default GOGC, a heap
# this small is collected every few thousand requests.
_GO_ENVIRONMENT = {"GOMAXPROCS": "1", "GOGC": "400"}

SERVERS: dict[str, ServerSpec] = {
    SUBJECT: ServerSpec(
        _build_uvactor,
        {
            "echo": ["echo"],
            "empty": ["http", _APP],
            "app": ["http", _APP],
            "routes": ["http", f"{servers.__name__}.uvactor_app:many_routes_app"],
            "tls": ["http", _APP, *_TLS_FLAGS],
            "http2": ["http", _APP, "--http2"],
            "websocket": ["http", f"{servers.__name__}.uvactor_websocket_app:app"],
            "durable": ["http", _DURABLE_APP],
            "asgi": ["http", _ASGI_APP],
            "asgi-http2": ["http", _ASGI_APP, "--http2"],
            "asgi-websocket": ["http", _ASGI_APP],
            "fastapi": ["http", _FASTAPI_APP],
        },
        _ADDRESS,
    ),
    "uvactor-2-workers": ServerSpec(
        _build_uvactor, {"app": ["http", _APP], "durable": ["http", _DURABLE_APP]}, [*_ADDRESS, "--workers=2"]
    ),
    "node": ServerSpec(
        _create_node_builder(_SERVER_SOURCES / "node.mjs"),
        _select_modes("echo", "empty", "app", "routes", "tls", "http2"),
        has_jit=True,
    ),
    "node-ws": ServerSpec(_build_node_ws, _select_modes("websocket"), has_jit=True),
    "node-sqlite": ServerSpec(_build_node_sqlite, {"durable": ["group-commit"]}, has_jit=True),
    "node-sqlite-unbatched": ServerSpec(_build_node_sqlite, {"durable": ["commit-per-request"]}),
    "bun": ServerSpec(
        _build_bun,
        _select_modes("echo", "empty", "app", "routes", "tls", "websocket"),
        has_jit=True,
        environment={"DO_NOT_TRACK": "1", "NODE_ENV": "production"},
    ),
    "go": ServerSpec(
        _build_go,
        _select_modes("echo", "empty", "app", "routes", "tls", "http2"),
        environment=_GO_ENVIRONMENT,
    ),
    "fasthttp": ServerSpec(
        _build_fasthttp, _select_modes("empty", "app", "routes", "tls"), environment=_GO_ENVIRONMENT
    ),
    "uvicorn": ServerSpec(
        _create_python_builder(["-m", "uvicorn"], *_UVICORN_PACKAGES),
        {
            "empty": [_ASGI_APP],
            "app": [_ASGI_APP],
            "tls": [_ASGI_APP, *_TLS_FLAGS],
            "asgi": [_ASGI_APP],
            "asgi-websocket": [_ASGI_APP],
            "fastapi": [_FASTAPI_APP],
        },
        _UVICORN_FLAGS,
    ),
    "granian": ServerSpec(
        _build_granian,
        {
            "empty": [_ASGI_APP, *_GRANIAN_HTTP1],
            "app": [_ASGI_APP, *_GRANIAN_HTTP1],
            "http2": [_ASGI_APP, "--http=2", "--no-ws"],
            "asgi": [_ASGI_APP, *_GRANIAN_HTTP1],
            "asgi-http2": [_ASGI_APP, "--http=2", "--no-ws"],
            "asgi-websocket": [_ASGI_APP, "--http=1"],
            "fastapi": [_FASTAPI_APP, *_GRANIAN_HTTP1],
        },
        [*_GRANIAN_FLAGS, "--interface=asgi"],
    ),
    "granian-rsgi": ServerSpec(
        _build_granian,
        {
            "empty": _GRANIAN_HTTP1,
            "app": _GRANIAN_HTTP1,
            "tls": _GRANIAN_TLS,
            "http2": ["--http=2", "--no-ws"],
        },
        [f"{servers.__name__}.rsgi_app:app", *_GRANIAN_FLAGS, "--interface=rsgi"],
    ),
    "aiohttp": ServerSpec(
        _create_python_builder(["-m", f"{servers.__name__}.aiohttp_server"], "aiohttp"),
        _select_modes("empty", "app", "routes"),
    ),
    "picows": ServerSpec(
        _create_python_builder(["-m", f"{servers.__name__}.picows_server"], "picows"), {"websocket": []}
    ),
    "uvloop": ServerSpec(
        _create_python_builder(["-m", f"{servers.__name__}.uvloop_server"], "uvloop"),
        _select_modes("echo", "empty"),
    ),
    "asyncio": ServerSpec(_create_python_builder(["-m", f"{servers.__name__}.asyncio_server"]), {"echo": []}),
    "fastapi-redis": ServerSpec(
        _build_fastapi_redis, {"durable": [f"{durable.__name__}.fastapi_redis_app:app"]}, _UVICORN_FLAGS
    ),
    "workerd": ServerSpec(
        _build_workerd,
        {"durable": []},
        [f"--socket-addr=http={HOST}:{{port}}", "--directory-path=data={data_directory}"],
        has_jit=True,
    ),
}


class ServerBuilder:
    """Builds each server at most once in `directory`, and collects the versions of all that were used."""

    def __init__(self, directory: Path) -> None:
        self.directory = directory
        self.versions = {
            "python": platform.python_version(),
            **get_package_versions("uvactor", "uvloop", "httptools", "msgspec"),
        }
        self.certificate_file, self._key_file = directory / "certificate.pem", directory / "key.pem"
        self._programs: dict[str, Program | Unavailable | TargetFailed] = {}

    def create_command(self, name: str, role: Role) -> Command:
        """Return the command of a server in `SERVERS`.

        Raise `Unavailable` if a requirement is missing, or `TargetFailed` if the build fails.
        """
        spec, program = SERVERS[name], self._build_program(name)
        if role == "fastapi":
            self.versions |= get_package_versions("fastapi")
        elif role.endswith(("websocket", "http2")):
            self.versions |= get_package_versions("ngh2" if role.endswith("http2") else "websockets")
        self.versions |= program.versions
        command = Command([*program.arguments, *spec.roles[role], *spec.final_arguments], spec.environment)
        return self._add_certificate(command) if role == "tls" else command

    def _build_program(self, name: str) -> Program:
        if name not in self._programs:
            try:
                self._programs[name] = SERVERS[name].build(self.directory)
            except (Unavailable, TargetFailed) as error:
                self._programs[name] = error
        program = self._programs[name]
        if isinstance(program, Exception):
            raise program
        return program

    def _add_certificate(self, command: Command) -> Command:
        """Give `command` a self-signed P-256 certificate for the loopback address."""
        certificate, key = str(self.certificate_file), str(self._key_file)
        if not self.certificate_file.exists():
            openssl = ["openssl", "req", "-config", "/dev/null", "-x509", "-nodes", "-subj", "/CN=benchmark"]
            openssl += [
                "-newkey",
                "ec",
                "-pkeyopt",
                "ec_paramgen_curve:P-256",
                "-keyout",
                key,
                "-out",
                certificate,
            ]
            get_tool_output([*openssl, "-addext", f"subjectAltName=IP:{HOST}"], "apt install openssl")
        return (
            command.substitute_placeholder("certificate_file", certificate)
            .substitute_placeholder("key_file", key)
            .add_environment({"BENCH_CERTIFICATE_FILE": certificate, "BENCH_KEY_FILE": key})
        )
