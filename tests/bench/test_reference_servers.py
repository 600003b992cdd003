"""Every reference server gives the expected replies in each scenario that it supports."""

import socket
import subprocess
import sys
from http.client import HTTPConnection

import pytest

from uvactor_bench._processes import HOST, Server
from uvactor_bench._run.scenarios import SCENARIOS
from uvactor_bench._run.servers import SERVERS, ServerBuilder
from uvactor_bench.suite import Unavailable

# In the roles left out, each server has the same command as in the "app" role.
ROLES = [
    (name, role)
    for name, spec in SERVERS.items()
    for role in spec.roles
    if role not in ("empty", "asgi") or "app" not in spec.roles
]


@pytest.fixture(scope="module")
def builder(tmp_path_factory):
    return ServerBuilder(tmp_path_factory.mktemp("builds"))


@pytest.fixture(scope="module")
def backend(builder):
    with Server(builder.create_command("uvloop", "echo")) as server:
        server.wait_until_listening()
        yield server


@pytest.fixture
def create_server(builder, backend, tmp_path):
    def create_state(name, role):
        try:
            command = builder.create_command(name, role).substitute_placeholder("data_directory", tmp_path)
        except Unavailable as error:
            pytest.skip(str(error))
        environment = {"BENCH_BACKEND_PORT": str(backend.port), "BENCH_DATA_DIRECTORY": str(tmp_path)}
        ca_file = builder.certificate_file if role == "tls" else None
        return Server(command.add_environment(environment), ca_file=ca_file)

    return create_state


@pytest.mark.parametrize(("name", "role"), [pair for pair in ROLES if pair[1] != "durable"])
def test_server_gives_the_expected_replies(name, role, create_server):
    with create_server(name, role) as server:
        server.wait_until_listening()
        for traffic in {scenario.traffic for scenario in SCENARIOS.values() if scenario.role == role}:
            with server.open_generator(traffic, 2, 30) as generator:
                seconds = 0.3 if getattr(traffic, "stream_seconds", 0) else 0.02
                assert server.check_measurement(generator.measure_interval(seconds)).samples > 0


@pytest.mark.parametrize("name", [name for name, role in ROLES if role == "durable"])
def test_acknowledged_increments_survive_sigkill(name, create_server):
    counts = []
    for keys in ("aab", "ab"):
        with create_server(name, "durable") as server:
            server.wait_until_listening()
            connection = HTTPConnection(HOST, server.port, timeout=60)
            for key in keys:
                connection.request("POST", f"/counters/{key}")
                counts.append(connection.getresponse().read())
            connection.close()
    assert counts == [b"1", b"2", b"1", b"3", b"2"]


def test_go_coalesces_the_chunks_of_a_streamed_response(create_server):
    with create_server("go", "app") as server:
        server.wait_until_listening()
        with (
            socket.create_connection((HOST, server.port), timeout=30) as client,
            client.makefile("rb") as reader,
        ):
            client.sendall(b"GET /stream HTTP/1.1\r\nHost: localhost\r\nConnection: close\r\n\r\n")
            chunked_body = reader.read().partition(b"\r\n\r\n")[2]
    assert int(chunked_body.partition(b"\r\n")[0], 16) == 64 * 1024


@pytest.mark.parametrize("module", ["asgi_app", "rsgi_app", "fastapi_app"])
def test_the_applications_of_python_peers_freeze_their_imports(module):
    program = f"import gc, uvactor_bench.reference.servers.{module}; print(gc.get_freeze_count())"
    assert int(subprocess.check_output([sys.executable, "-c", program])) > 1000
