"""The command as a real process: start-up errors, addresses, TLS, the environment and logging."""

import json
import os
import signal
import socket
import ssl
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest
import trustme
from cryptography.hazmat.primitives import serialization

from tests.servers.command import (
    APP_DIR_FLAGS,
    UVACTOR,
    get_startup_error,
    start_app,
    start_process,
    start_server,
)
from tests.servers.wire import build_request
from uvactor_servers import StartupError
from uvactor_servers._process.config import Config
from uvactor_servers._process.tls import create_tls_context

with_and_without_workers = pytest.mark.parametrize("workers", ["--workers=1", "--workers=2"])


@pytest.fixture(scope="module")
def pem_directory(tmp_path_factory):
    directory, authority = tmp_path_factory.mktemp("pem"), trustme.CA()
    certificate = authority.issue_cert("127.0.0.1")
    authority.cert_pem.write_to_path(directory / "authority")
    authority.private_key_pem.write_to_path(directory / "other-key")
    certificate.cert_chain_pems[0].write_to_path(directory / "cert")
    certificate.private_key_pem.write_to_path(directory / "key")
    encrypted_key = serialization.load_pem_private_key(
        certificate.private_key_pem.bytes(), None
    ).private_bytes(
        serialization.Encoding.PEM,
        serialization.PrivateFormat.PKCS8,
        serialization.BestAvailableEncryption(b"secret"),
    )
    (directory / "encrypted-key").write_bytes(encrypted_key)
    return directory


@pytest.mark.parametrize(
    ("overrides", "expected_error"),
    [
        ({"ssl_certfile": "absent"}, "cannot read 'absent'.*No such file"),
        ({"ssl_keyfile": "."}, "cannot read .*Is a directory"),
        ({"ssl_certfile": "key", "ssl_keyfile": "cert"}, "expected a PEM certificate"),
        ({"ssl_keyfile": "other-key"}, "does not match the certificate"),
        ({"ssl_keyfile": "encrypted-key"}, "set --ssl-keyfile-password"),
        ({"ssl_keyfile": "encrypted-key", "ssl_keyfile_password": "wrong"}, "password"),
        ({"ssl_ca_certs": "key"}, "--ssl-ca-certs 'key' has no valid PEM certificate"),
        ({"ssl_ciphers": "UNKNOWN"}, "--ssl-ciphers 'UNKNOWN' selects no"),
    ],
)
def test_an_invalid_tls_setting_is_explained(pem_directory, monkeypatch, overrides, expected_error):
    monkeypatch.chdir(pem_directory)
    config = Config(command="http", options={}, **{"ssl_certfile": "cert", "ssl_keyfile": "key", **overrides})
    with pytest.raises(StartupError, match=expected_error):
        create_tls_context(config)


@pytest.mark.parametrize("mode", ["--workers=1", "--workers=2", "--reload"])
def test_a_startup_error_is_one_line(mode, tmp_path):
    with socket.create_server(("127.0.0.1", 0), reuse_port=True) as occupied:
        port = occupied.getsockname()[1]
        output = get_startup_error(mode, "--port", port, cwd=tmp_path)
    assert output == f"Error: cannot listen on 127.0.0.1:{port}: Address already in use\n"
    [line] = get_startup_error(mode, "absent:app", "--log-level=warning", cwd=tmp_path).splitlines()
    assert line.startswith("Error: no module 'absent'")


@with_and_without_workers
def test_an_error_in_the_application_module_keeps_its_traceback(workers, tmp_path):
    (tmp_path / "main.py").write_text("import os\nimport not_installed\n")
    output = get_startup_error("main:app", workers, cwd=tmp_path)
    assert 'main.py", line 2' in output
    assert output.count("No module named 'not_installed'") == 1


@pytest.mark.parametrize(
    ("flag", "module", "extra"),
    [
        ("--reload", "watchfiles", "reload"),
        ("--metrics-port=0", "prometheus_client", "metrics"),
        (f"--env-file={os.devnull}", "dotenv", "dotenv"),
    ],
)
def test_a_missing_extra_is_one_line(flag, module, extra):
    program = f"import sys; sys.modules[{module!r}] = None; {UVACTOR[-1]}"
    command = [sys.executable, "-c", program, "http", "--port=0", flag]
    result = subprocess.run(command, capture_output=True, text=True)
    assert result.stderr == f"Error: {module} is not installed; run: pip install 'uvactor[{extra}]'\n"


async def test_echo_returns_its_input():
    async with start_server("echo") as server:
        client = await server.connect()
        client.send(b"hello")
        assert await client.read_exactly(5) == b"hello"


async def test_the_default_application_returns_an_empty_200_and_logs_one_line():
    async with start_server("http") as server:
        assert await server.fetch_text("/") == ""
        assert server.output == f"INFO: Listening on {server.url}\n"


async def test_a_single_process_freezes_its_heap_and_imports_no_optional_library():
    async with start_app("create_app", "--factory") as server:
        assert int(await server.fetch_text()) == server.pid
        assert server.get_workers() == []
        assert int(await server.fetch_text("/frozen")) > 1000
        assert await server.fetch_text("/loop") == "uvloop"
        modules = set((await server.fetch_text("/modules")).split())
        assert not modules & {
            "prometheus_client",
            "watchfiles",
            "websockets",
            "multiprocessing",
            "dotenv",
            "yaml",
        }


@pytest.mark.parametrize(("loop", "workers"), [("asyncio", 1), ("asyncio:new_event_loop", 2)])
async def test_loop_flag_selects_the_event_loop(loop, workers):
    async with start_app("app", "--loop", loop, "--workers", workers) as server:
        assert await server.fetch_text("/loop") == "asyncio.unix_events"
        server.send_signal(signal.SIGTERM)
        assert await server.wait_for_exit() == 0


async def test_http_flags_and_variables_reach_an_asgi_application():
    flags = ["--forwarded-allow-ips=127.0.0.1", "--access-log", "--lifespan=off", "--header", "Server: test"]
    env = {**os.environ, "UVICORN_ROOT_PATH": "/api", "UVICORN_PROT": "1"}
    async with start_app("asgi_app", *flags, env=env) as server:
        request = build_request("/a", "X-Forwarded-For: 192.0.2.7", "X-Forwarded-Proto: https")
        response = await (await server.connect()).ask(request)
        assert (response.body, response.headers["server"]) == (b"https 192.0.2.7 /api /api/a", "test")
        await server.wait_for_output(r'INFO: 192.0.2.7:0 - "GET /a HTTP/1.1" 200')
        assert "'UVICORN_PROT' matches no flag" in server.output


@with_and_without_workers
async def test_tls_is_served_with_an_encrypted_key(pem_directory, workers):
    flags = ["--ssl-certfile=cert", "--ssl-keyfile=encrypted-key", "--ssl-keyfile-password=secret"]
    async with start_server("http", *flags, workers, cwd=pem_directory) as server:
        assert (
            await server.fetch_text(ssl=ssl.create_default_context(cafile=pem_directory / "authority")) == ""
        )
        assert server.url.startswith("https://")


async def test_client_certificates_and_ciphers_are_enforced(pem_directory):
    cipher = "ECDHE-ECDSA-AES128-GCM-SHA256"
    flags = ["--ssl-certfile=cert", "--ssl-keyfile=key", "--ssl-ca-certs=authority", "--ssl-cert-reqs=2"]
    async with start_server("http", *flags, "--ssl-ciphers", cipher, cwd=pem_directory) as server:
        context = ssl.create_default_context(cafile=pem_directory / "authority")
        context.maximum_version = ssl.TLSVersion.TLSv1_2
        with pytest.raises((ssl.SSLError, ConnectionResetError)):
            await server.connect(ssl=context)
        context.load_cert_chain(pem_directory / "cert", pem_directory / "key")
        client = await server.connect(ssl=context)
        assert (await client.ask(build_request())).status == 200
        assert client.writer.get_extra_info("cipher")[0] == cipher


@with_and_without_workers
async def test_a_unix_socket_replaces_only_a_stale_socket(workers):
    with tempfile.TemporaryDirectory() as directory:  # pytest's paths are too long for a socket
        path = Path(directory, "app.sock")
        flags = ["--uds", path, workers]
        path.write_text("user data")
        assert get_startup_error(*flags) == f"Error: cannot listen on {path}: Address already in use\n"
        assert path.read_text() == "user data"
        path.unlink()
        with socket.socket(socket.AF_UNIX) as stale_socket:
            stale_socket.bind(str(path))
        async with start_server("http", *flags) as server:
            assert "already in use" in get_startup_error(*flags)
            assert await server.fetch_text() == ""
            server.send_signal(signal.SIGTERM)
            assert await server.wait_for_exit() == 0
        assert not path.exists()


@with_and_without_workers
@pytest.mark.parametrize("source", ["--fd", "stdin", "systemd"])
async def test_an_inherited_socket_is_served_and_outlives_the_server(source, workers):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        command = [*UVACTOR, "http", "deployed:app", *APP_DIR_FLAGS, "--port=0", workers]
        if source == "--fd":
            command, options = [*command, "--fd", listener.fileno()], {"pass_fds": [listener.fileno()]}
        elif source == "stdin":
            command, options = [*command, "--fd", 0], {"stdin": listener}
        else:
            script = 'export LISTEN_PID=$$ LISTEN_FDS=1; exec "$@" 3<&0 </dev/null'
            command, options = ["sh", "-c", script, "sh", *command], {"stdin": listener}
        async with start_process(*command, **options) as server:
            await server.wait_until_listening()
            assert server.url == f"http://127.0.0.1:{listener.getsockname()[1]}"
            assert await server.fetch_text("/env/LISTEN_FDS") == "unset"
            server.send_signal(signal.SIGTERM)
            assert await server.wait_for_exit() == 0
            await server.connect()  # waits in the backlog for the next server


def test_a_descriptor_that_is_no_bound_stream_socket_is_refused():
    assert get_startup_error("--fd=99") == "Error: cannot listen on descriptor 99: Bad file descriptor\n"
    with socket.socket() as unbound:
        assert "not a bound stream socket" in get_startup_error("--fd=0", stdin=unbound)


@with_and_without_workers
async def test_closed_standard_streams_do_not_affect_requests_or_the_exit_status(workers):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        command = [*UVACTOR, "http", "deployed:app", *APP_DIR_FLAGS, workers, "--fd", listener.fileno()]
        script = 'exec "$@" <&- >&- 2>&-'
        async with start_process("sh", "-c", script, "sh", *command, pass_fds=[listener.fileno()]) as server:
            server.url = f"http://127.0.0.1:{listener.getsockname()[1]}"
            response = await (await server.connect()).ask(build_request("/echo", method="POST", body=b"body"))
            assert response.body == b"body"
            server.send_signal(signal.SIGTERM)
            assert await server.wait_for_exit() == 0


async def test_a_single_process_exits_at_its_request_limit():
    async with start_app("app_with_lifespan", "--limit-max-requests=3") as server:
        assert await server.fetch_pids(3) == {server.pid}
        assert await server.wait_for_exit() == 0
        assert "Reached the limit of 3 requests" in server.output
        assert "lifespan ended" in server.output


FAILING_LIFESPAN_SOURCE = """
import asyncio, contextlib, os
import fastapi, uvactor_servers

async def fail_on_request():
    while not os.path.exists("fail"):
        await asyncio.sleep(0.01)
    raise ValueError("background task failed")

@contextlib.asynccontextmanager
async def lifespan(argument):
    async with asyncio.TaskGroup() as tasks:
        tasks.create_task(fail_on_request())
        yield

asgi_app = fastapi.FastAPI(lifespan=lifespan)
app = uvactor_servers.App(lifespan=lifespan)
"""


@pytest.mark.parametrize("app", ["main:app", "main:asgi_app"])
async def test_a_lifespan_that_fails_after_startup_ends_the_server(app, tmp_path):
    (tmp_path / "main.py").write_text(FAILING_LIFESPAN_SOURCE)
    async with start_server("http", app, cwd=tmp_path) as server:
        (tmp_path / "fail").touch()
        assert await server.wait_for_exit() == 1
        assert "background task failed" in server.output


async def test_dictconfig_in_the_application_does_not_silence_tracebacks():
    async with start_app("app") as server:
        assert (await (await server.connect()).ask(build_request("/raise?reconfigure"))).status == 500
        await server.wait_for_output("ValueError: error in the handler")


def create_log_config(server_logger, access_logger):
    return {
        "version": 1,
        "formatters": {
            "server": {"format": "server %(process)d %(message)s"},
            "access": {"format": "access %(method)s %(path)s %(status)d %(duration)f"},
        },
        "handlers": {
            name: {"class": "logging.StreamHandler", "formatter": name} for name in ("server", "access")
        },
        "loggers": {
            server_logger: {"handlers": ["server"], "level": "INFO"},
            access_logger: {"handlers": ["access"], "level": "INFO", "propagate": False},
        },
    }


@pytest.mark.parametrize(("file_name", "logger"), [("log.json", "uvactor"), ("log.yaml", "uvicorn")])
async def test_log_config_applies_to_the_parent_and_the_workers(file_name, logger, tmp_path):
    text = json.dumps(create_log_config(logger, f"{logger}.access"))
    (tmp_path / file_name).write_text(text, encoding="utf-8-sig")
    async with start_app(
        "app", "--workers=2", "--access-log", "--log-config", tmp_path / file_name
    ) as server:
        assert server.output.startswith(f"server {server.pid} Listening on")
        await server.fetch_text("/sleep?seconds=0.05")
        assert float((await server.wait_for_output(r"access GET /sleep 200 (\S+)\n"))[1]) > 0.04
        await (await server.connect()).ask(build_request("/raise"))
        await server.wait_for_output(rf"(?s)server (?!{server.pid})\d+ .*error in the handler")


async def test_an_ini_log_config_may_configure_only_the_root_logger(tmp_path):
    (tmp_path / "log.ini").write_text(
        "[loggers]\nkeys=root\n[handlers]\nkeys=main\n[formatters]\nkeys=main\n"
        "[logger_root]\nlevel=ERROR\nhandlers=main\n[handler_main]\nclass=StreamHandler\nformatter=main\n"
        "[formatter_main]\nformat=root: %(message)s\n",
        encoding="utf-8-sig",
        newline="\r\n",
    )
    async with start_server("http", "--log-config", tmp_path / "log.ini", "--log-level=info") as server:
        assert server.output == f"root: Listening on {server.url}\n"


@pytest.mark.parametrize(
    ("file_name", "text"),
    [
        ("log.json", "{"),
        ("log.json", '{"version": 1, "root": {"handlers": ["absent"]}}'),
        ("log.ini", "text"),
    ],
)
def test_an_invalid_log_config_is_one_line(file_name, text, tmp_path):
    (tmp_path / file_name).write_text(text)
    [line] = get_startup_error("--log-config", file_name, cwd=tmp_path).splitlines()
    assert line.startswith(f"Error: invalid --log-config '{file_name}': ")


@pytest.mark.parametrize(
    ("file_name", "text", "actual"),
    [("log.yaml", "# comment\n", "an empty document"), ("log.json", "[]", "list")],
)
def test_a_log_config_must_be_a_mapping(file_name, text, actual, tmp_path):
    (tmp_path / file_name).write_text(text)
    message = get_startup_error("--log-config", file_name, cwd=tmp_path)
    assert f"expected a mapping with the key 'version', not {actual}" in message
