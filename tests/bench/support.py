"""Starts the mock server, and invokes the command line."""

import json
import shlex
import sys
import time
from contextlib import contextmanager
from http.client import HTTPConnection
from pathlib import Path

from click.testing import CliRunner

from uvactor_bench._cli import cli
from uvactor_bench._processes import HOST, Command, Server

MOCK_SERVER = Path(__file__).with_name("mock_server.py")
SAMPLE_V1 = Path(__file__).with_name("results-v1.json")
SAMPLE_V2 = Path(__file__).with_name("results-v2.json")


def create_mock_arguments(mode, **settings):
    options = (f"{name}={value}" for name, value in settings.items())
    return [sys.executable, "-S", str(MOCK_SERVER), mode, "{port}", *options]


def create_mock_command(mode, **settings):
    return shlex.join(create_mock_arguments(mode, **settings))


@contextmanager
def start_mock_server(mode, **settings):
    """Yield a listening mock server. The readiness check was its first connection."""
    with Server(Command(create_mock_arguments(mode, **settings))) as server:
        server.wait_until_listening()
        yield server


def get_stats(server):
    """Return the mock server's counters, excluding the readiness check and this request."""
    connection = HTTPConnection(HOST, server.port)
    connection.request("GET", "/stats")
    stats = json.load(connection.getresponse())
    connection.close()
    return stats | {"connections": stats["connections"] - 2}


def run_cli(*arguments):
    return CliRunner().invoke(cli, [str(argument) for argument in arguments], catch_exceptions=False)


def wait_until(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.01)
