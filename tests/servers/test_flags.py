"""Parsing of the command's flags and environment variables, and loading of what they name. No process starts."""

import dataclasses
import os
import ssl
import sys
from pathlib import Path

import pytest
from click.testing import CliRunner
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from uvicorn.main import main as uvicorn_command

import uvactor
from tests.servers.command import APP_DIR_FLAGS
from uvactor_servers import Options, StartupError, cli
from uvactor_servers._process.config import Config
from uvactor_servers._process.loader import create_app, import_app, import_loop_factory


@pytest.fixture
def parse_flags(monkeypatch):
    """Return a function that gives the `Config` of `uvactor http ARGUMENTS`, or its last line of error output."""
    monkeypatch.setattr(sys, "path", sys.path.copy())

    def parse_flags(*arguments, **variables):
        configs = []
        with monkeypatch.context() as patch:
            patch.setattr(os, "environ", {**os.environ, **variables})
            patch.setattr(cli, "_run_command", configs.append)
            result = CliRunner().invoke(cli.main, ["http", *map(str, arguments)], catch_exceptions=False)
        return configs[0] if configs else result.stderr.splitlines()[-1]

    return parse_flags


def get_setting(config, name):
    return config.options[name] if name in config.options else getattr(config, name)


def test_version_names_the_build():
    build = "compiled" if uvactor.COMPILED else "interpreted"
    assert CliRunner().invoke(cli.main, ["--version"]).output == f"uvactor {uvactor.__version__} ({build})\n"


def test_default_flags_equal_the_library_defaults(parse_flags):
    config = parse_flags()
    assert Options(**config.options) == Options()
    assert config == Config(command="http", options=config.options)


def test_every_http_limit_and_timeout_has_a_flag(parse_flags):
    names = {field.name for field in dataclasses.fields(Options)} - {"limit_line"}
    expected = {name: 7 for name in names if name.startswith(("limit_", "timeout_"))}
    config = parse_flags(*(f"--{name.replace('_', '-')}=7" for name in expected))
    assert len(expected) > 8
    assert {name: config.options[name] for name in expected} == expected


@pytest.mark.parametrize(
    ("flag", "name", "expected"),
    [
        ("--timeout-keep-alive=5s", "timeout_keep_alive", 5),
        ("--timeout-keep-alive=250 ms", "timeout_keep_alive", 0.25),
        ("--timeout-worker-healthcheck=2m", "timeout_worker_healthcheck", 120),
        ("--timeout-graceful-shutdown=inf", "timeout_graceful_shutdown", float("inf")),
        ("--limit-request-body=10MB", "limit_request_body", 10_000_000),
        ("--limit-request-body=1.5MiB", "limit_request_body", 3 * 2**19),
        ("--limit-request-head=8k", "limit_request_head", 8192),
        ("--ws-max-size=1_000", "ws_max_size", 1000),
        ("--host=[::1]", "host", "::1"),
        ("--host= localhost ", "host", "localhost"),
        ("--uds=~/app.sock", "uds", os.path.expanduser("~/app.sock")),
        ("--lifespan=ON", "lifespan", "on"),
        ("--log-level=DEBUG", "log_level", "debug"),
        ("--header=X-Origin: https://a.test:1", "headers", (("X-Origin", "https://a.test:1"),)),
    ],
)
def test_common_spellings_of_a_value_are_accepted(parse_flags, flag, name, expected):
    assert get_setting(parse_flags(flag), name) == expected


@pytest.mark.parametrize("spelling", ["2", "required", "CERT_REQUIRED", "ssl.CERT_REQUIRED"])
def test_ssl_cert_reqs_takes_a_number_or_a_name(parse_flags, spelling):
    config = parse_flags("--ssl-certfile=a", "--ssl-ca-certs=b", "--ssl-cert-reqs", spelling)
    assert config.ssl_cert_reqs is ssl.CERT_REQUIRED


@pytest.mark.parametrize(
    ("arguments", "expected_error"),
    [
        ("--timeout-keep-alive -1", "--timeout-keep-alive must be"),
        ("--timeout-keep-alive nan", "--timeout-keep-alive must be"),
        ("--timeout-keep-alive 1,5", "not a duration"),
        ("--timeout-worker-healthcheck 0", "--timeout-worker-healthcheck must be greater than 0"),
        ("--timeout-lame-duck inf", "--timeout-lame-duck must be a finite number"),
        ("--limit-request-body 1.5", "not a whole number of bytes"),
        ("--backlog 0", "--backlog must be"),
        ("--backlog 99999999999", "--backlog must be"),
        ("--forwarded-allow-ips 10.0.0", "--forwarded-allow-ips"),
        ("--host 127.0.0.1:8000", "without a scheme or port"),
        ("--host http://localhost", "without a scheme or port"),
        ("--header server", "must have the form Name:value"),
        ("--header a(:b", "--header"),
        ("--uds=", "--uds must be"),
        ("--fd 3 --uds app.sock", "--fd and --uds are mutually exclusive"),
        ("--workers 0", "--workers"),
        ("--workers 2 --reload", "--reload runs one worker"),
        ("--ssl-keyfile key.pem", "--ssl-keyfile requires --ssl-certfile"),
        ("--ssl-certfile a --ssl-cert-reqs 2", "--ssl-cert-reqs requires --ssl-ca-certs"),
        ("--ssl-cert-reqs yes", "must be none, optional or required"),
        ("--limit-max-requests-jitter 5", "requires --limit-max-requests"),
        ("--factory", "--factory requires MODULE:APP"),
        ("--interface wsgi", "WsgiToAsgi"),
        ("--no-date-header", "every response has a Date header"),
    ],
)
def test_an_invalid_flag_is_named(parse_flags, arguments, expected_error):
    assert expected_error in parse_flags(*arguments.split())


@settings(suppress_health_check=[HealthCheck.function_scoped_fixture], max_examples=60)
@given(
    st.sampled_from(["--timeout-head", "--limit-request-body", "--host", "--header", "--ssl-cert-reqs"]),
    st.text("0123456789.,_-+ :[]ekKmMibsh\N{ARABIC-INDIC DIGIT THREE}\r\n", max_size=8),
)
def test_any_flag_value_gives_a_config_or_an_error_line(parse_flags, flag, value):
    result = parse_flags(f"{flag}={value}")
    assert isinstance(result, Config) or flag in result


def test_every_flag_and_variable_of_uvicorn_is_recognised():
    parameters = cli.serve_http.params
    flags = {flag for parameter in parameters for flag in (*parameter.opts, *parameter.secondary_opts)}
    variables = {variable for parameter in parameters for variable in parameter.envvar}
    for parameter in uvicorn_command.params:
        if parameter.name != "version":
            assert {*parameter.opts, *parameter.secondary_opts} <= flags
            assert f"UVICORN_{parameter.name.upper()}" in variables


def test_environment_variables_apply_unless_a_flag_overrides_them(parse_flags):
    variables = {
        "UVICORN_APP": "main:app",
        "UVICORN_PORT": "81",
        "UVICORN_PROXY_HEADERS": "false",
        "UVICORN_HEADERS": "a:1 b:2",
        "UVICORN_HTTP": "httptools",
        "UVICORN_SERVER_HEADER": "0",
        "WEB_CONCURRENCY": "3",
        "FORWARDED_ALLOW_IPS": "10.0.0.0/8",
    }
    config = parse_flags("--port=82", **variables)
    assert (config.app, config.workers, config.options["port"]) == ("main:app", 3, 82)
    assert config.options["proxy_headers"] is False
    assert config.options["headers"] == (("a", "1"), ("b", "2"))
    assert config.options["forwarded_allow_ips"] == "10.0.0.0/8"
    assert parse_flags("--reload", **variables).workers == 1
    assert parse_flags(FORWARDED_ALLOW_IPS="").options["forwarded_allow_ips"] == ""


@pytest.mark.parametrize(
    ("variable", "value"),
    [
        ("UVICORN_PORT", "tcp://10.0.0.1:80"),
        ("UVICORN_BACKLOG", "0"),
        ("UVICORN_SSL_KEYFILE", "key.pem"),
        ("UVICORN_HTTP", "h11"),
        ("UVICORN_WS_MAX_QUEUE", "1"),
        ("UVICORN_DATE_HEADER", "false"),
        ("WEB_CONCURRENCY", "auto"),
    ],
)
def test_an_invalid_or_unsupported_variable_is_named(parse_flags, variable, value):
    assert variable in parse_flags(**{variable: value})


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig"])
def test_env_file_sets_flags_but_does_not_override_the_environment(parse_flags, tmp_path, encoding):
    (tmp_path / "env").write_bytes(
        "WEB_CONCURRENCY=3\r\nexport UVICORN_PORT='81'\r\nUVICORN_BACKLOG=1".encode(encoding)
    )
    config = parse_flags("--env-file", tmp_path / "env", UVICORN_BACKLOG="2")
    assert (config.workers, config.options["port"], config.options["backlog"]) == (3, 81, 2)


def test_an_undecodable_env_file_is_named(parse_flags, tmp_path):
    (tmp_path / "env").write_text("A=1", encoding="utf-16")
    assert "cannot read --env-file" in parse_flags("--env-file", tmp_path / "env")


@pytest.mark.parametrize("statement", ['TOKEN="secret', "TOKEN: secret", "set TOKEN=secret"])
def test_an_invalid_env_file_line_is_reported_by_number_without_its_value(parse_flags, tmp_path, statement):
    (tmp_path / "env").write_text(f"# comment\nA=1\n\n{statement}\nB=2\n", newline="\r\n")
    message = parse_flags("--env-file", tmp_path / "env")
    assert "line 4 is not NAME=VALUE" in message
    assert "secret" not in message


def test_listen_fds_applies_only_to_the_process_that_it_names(parse_flags):
    assert parse_flags(LISTEN_FDS="2", LISTEN_PID=str(os.getpid())).descriptors == (3, 4)
    assert parse_flags(LISTEN_FDS="2", LISTEN_PID="1" + str(os.getpid())).descriptors == ()
    assert "LISTEN_FDS must be" in parse_flags(LISTEN_FDS="x", LISTEN_PID=str(os.getpid()))


@pytest.mark.parametrize(
    ("arguments", "expected_error"),
    [
        ("deployed", "must have the form MODULE:APP"),
        (".deployed:app", "must have the form MODULE:APP"),
        ("absent.inner:app", "no module 'absent.inner' in "),
        ("deployed.py:app", "try deployed:app"),
        ("src/main.py:app", "try src.main:app"),
        ("deployed:absent", "has no attribute 'absent'"),
        ("deployed:create_app()", "add --factory"),
        ("deployed:create_app", "add --factory"),
        ("deployed:wsgi_app", "is a WSGI application; wrap it in asgiref.wsgi.WsgiToAsgi"),
        ("deployed:os", "neither an App nor an ASGI 3 application$"),
        ("deployed:asgi_app --factory", "without required arguments"),
        ("deployed:os.getpid --factory", "the result of deployed:os.getpid is neither"),
        ("--loop trio", "--loop must be uvloop, asyncio"),
        ("--loop absent:create_loop", "no module 'absent'"),
        ("--loop deployed:wsgi_app", "without required arguments"),
    ],
)
def test_an_invalid_import_string_is_explained(parse_flags, arguments, expected_error):
    config = parse_flags(*APP_DIR_FLAGS, *arguments.split())
    with pytest.raises(StartupError, match=expected_error):
        create_app(import_loop_factory(config) and import_app(config), config)


ANNOTATED_SOURCE = """
import functools

async def function(scope: Missing, receive: missing.Receive[int], send: Missing | None) -> Missing: ...

async def invalid(scope: {}["key"], receive: 1 / 0, send: [x for x in Missing] or Missing): ...

class Application:
    def __init__(self, debug: Missing = False): ...
    async def __call__(self, scope: Missing, receive: Missing, send: Missing): ...

def factory[T: Missing]() -> Missing[T]:
    return function

instance = Application()
method = instance.__call__
partial = functools.partial(Application.__call__, instance)
"""


@pytest.mark.parametrize(
    "arguments",
    ["function", "invalid", "instance", "method", "partial", "factory --factory", "Application --factory"],
)
def test_annotations_of_an_application_are_not_evaluated(parse_flags, tmp_path, arguments):
    Path(tmp_path, "annotated_app.py").write_text(ANNOTATED_SOURCE)
    config = parse_flags("--app-dir", tmp_path, *f"annotated_app:{arguments}".split())
    create_app(import_app(config), config)({}, None, None).close()
    assert sys.modules.pop("annotated_app").__file__ == str(tmp_path / "annotated_app.py")
