"""The flags of `uvactor http` and `uvactor echo`, and their conversion to a `Config`.

A flag that corresponds to a field of `Options` takes its default value and help text from that field. Every
flag of `uvactor http` also has an environment variable, named as uvicorn names it.
"""

import dataclasses
import logging
import os
import re
from collections.abc import Mapping
from typing import Any

import click
from click import Context, Parameter
from click.core import ParameterSource

from uvactor.extras import MissingExtra

from .._errors import StartupError
from .._options import Options
from .._process.config import MAX_WORKERS, Command, Config
from .._process.environment import get_systemd_descriptors, load_env_file
from .._process.logs import LOG_LEVELS
from .parameter_types import Duration, Header, Host, Size, UserPath, VerifyMode
from .uvicorn_flags import FIXED_SETTINGS

log = logging.getLogger("uvactor.servers")

_VARIABLE_PREFIX = "UVICORN_"
_ENV_FILE_VARIABLES_KEY = "uvactor.env_file_variables"  # in `Context.meta`
_OPTION_FIELDS = {field.name: field for field in dataclasses.fields(Options)}
_CONFIG_DEFAULTS = {field.name: field.default for field in dataclasses.fields(Config)}
_ECHO_OPTIONS = (
    *("host", "port", "uds", "backlog", "limit_concurrency"),
    *("timeout_head", "timeout_write", "timeout_graceful_shutdown"),
)
_NON_HTTP_OPTIONS = ("sock", "ssl", "reuse_port", "limit_line")
_SIZE_OPTIONS = (
    "limit_output",
    "limit_request_line",
    "limit_request_head",
    "limit_request_body",
    "ws_max_size",
)
# Repeatable flags, whose field and variable have a plural name.
_SINGULAR_NAMES = ("header", "reload_dir", "reload_include", "reload_exclude")
_PORT = click.IntRange(0, 65535)

# click's arguments for the fields of `Options` whose default value does not determine the flag.
_OPTION_OVERRIDES: dict[str, dict[str, object]] = {
    **{name: {"type": Size()} for name in _SIZE_OPTIONS},
    "host": {"type": Host()},
    "port": {"type": _PORT, "metavar": "PORT"},
    "uds": {"type": UserPath(readable=False)},
    "headers": {"type": Header(), "multiple": True},
    "limit_concurrency": {"type": int},
    "lifespan": {"type": click.Choice(["auto", "on", "off"], case_sensitive=False)},
    "ws_per_message_deflate": {"type": bool},
    # click treats an empty variable as unset. Here it means that no proxy is trusted.
    "forwarded_allow_ips": {
        "default": lambda: os.environ.get("FORWARDED_ALLOW_IPS", Options.forwarded_allow_ips),
        "show_default": f"$FORWARDED_ALLOW_IPS or {Options.forwarded_allow_ips}",
    },
}

# Each flag on the left has no effect without the one on the right.
_FLAG_DEPENDENCIES = {
    "ssl_keyfile": "ssl_certfile",
    "ssl_keyfile_password": "ssl_certfile",
    "ssl_ciphers": "ssl_certfile",
    "ssl_ca_certs": "ssl_certfile",
    "ssl_cert_reqs": "ssl_ca_certs",
    "reload_dirs": "reload",
    "reload_includes": "reload",
    "reload_excludes": "reload",
    "limit_max_requests_jitter": "limit_max_requests",
}


class _Flag(click.Option):
    """An option that is named in errors as the user set it: by its flag or by its environment variable."""

    def __init__(self, name: str, help: str = "", *, is_switch: bool = False, **attributes: Any) -> None:
        spelling = (name[:-1] if name[:-1] in _SINGULAR_NAMES else name).replace("_", "-")
        declaration = f"--{spelling}/--no-{spelling}" if is_switch else f"--{spelling}"
        if name in _CONFIG_DEFAULTS:
            attributes.setdefault("default", _CONFIG_DEFAULTS[name])
        super().__init__([declaration, name], help=help, **attributes)

    def get_error_hint(self, ctx: Context | None) -> str:
        if ctx is not None and ctx.get_parameter_source(self.name) is ParameterSource.ENVIRONMENT:
            return next(variable for variable in self.envvar or () if os.environ.get(variable))
        return self.opts[0]


def create_echo_flags() -> list[Parameter]:
    """Return the parameters of `uvactor echo`."""
    return [*map(_create_option_flag, _ECHO_OPTIONS), *_create_process_flags()]


def create_http_flags() -> list[Parameter]:
    """Return the parameters of `uvactor http`."""
    parameters: list[Parameter] = [
        click.Argument(["app"], metavar="[MODULE:APP]", required=False),
        _Flag("app_dir", "Directory to import MODULE from.", type=UserPath(), metavar="DIR"),
        _Flag("factory", "APP is a function that returns the application.", is_flag=True),
        _Flag(
            "env_file",
            "Load environment variables from this file.",
            type=UserPath(exists=True, dir_okay=False),
            is_eager=True,  # so that the other flags see its variables
            callback=_load_env_file,
        ),
        *(_create_option_flag(name) for name in _OPTION_FIELDS if name not in _NON_HTTP_OPTIONS),
        *_create_process_flags(),
        _Flag("per_worker_state", "Allow each worker to run its own actors.", is_flag=True),
        _Flag(
            "limit_max_requests",
            "Replace a worker, or stop a single process, after this many requests.",
            type=click.IntRange(min=1),
            metavar="N",
        ),
        _Flag(
            "limit_max_requests_jitter",
            "Maximum random number that each process adds to that limit.",
            type=click.IntRange(min=0),
            metavar="N",
        ),
        _Flag("timeout_lame_duck", "Time to keep accepting after a shutdown signal.", type=Duration()),
        *_create_reload_flags(),
        *(
            _Flag(
                setting.name,
                is_switch=setting.is_switch,
                default=None,
                hidden=True,
                expose_value=False,
                callback=setting.validate_value,
            )
            for setting in FIXED_SETTINGS
        ),
    ]
    for parameter in parameters:
        fallbacks = ["WEB_CONCURRENCY"] if parameter.name == "workers" else []
        parameter.envvar = [_VARIABLE_PREFIX + parameter.name.upper(), *fallbacks]
    return parameters


def create_config(command: Command, values: Mapping[str, Any]) -> Config:
    """Validate the parsed `values` against each other and return them as a `Config`.

    Raises `click.UsageError`, naming the flag or variable, for an invalid value or combination.
    """
    context = click.get_current_context()
    labels = {parameter.name: parameter.get_error_hint(context) for parameter in context.command.params}
    options = {name: value for name, value in values.items() if name in _OPTION_FIELDS}
    fields = {name: value for name, value in values.items() if name not in _OPTION_FIELDS}
    descriptor = fields.pop("fd")
    if descriptor is not None and options["uds"] is not None:
        raise click.UsageError(f"{labels['fd']} and {labels['uds']} are mutually exclusive")
    for name, required_name in _FLAG_DEPENDENCIES.items():
        if values.get(name) and not values[required_name]:
            raise click.UsageError(f"{labels[name]} requires {labels[required_name]}")
    if values.get("factory") and values["app"] is None:
        raise click.UsageError(f"{labels['factory']} requires MODULE:APP")
    if values.get("reload") and values["workers"] > 1:
        if context.get_parameter_source("workers") is ParameterSource.COMMANDLINE:
            raise click.UsageError(f"{labels['reload']} runs one worker; remove --workers")
        fields["workers"] = 1
    try:
        Options(**options)
        return Config(
            command=command,
            options=options,
            descriptors=get_systemd_descriptors() if descriptor is None else (descriptor,),
            env_file_variables=context.meta.get(_ENV_FILE_VARIABLES_KEY, ()),
            **fields,
        )
    except ValueError as error:
        # The message starts with the name of the invalid field.
        message = re.sub(r"^\w+", lambda name: labels.get(name[0], name[0]), str(error))
        raise click.UsageError(message) from error


def log_unknown_variables(config: Config) -> None:
    """Log a warning for each `UVICORN_*` variable that corresponds to no flag, such as a misspelled one."""
    if config.command == "http":
        parameters = click.get_current_context().command.params
        known_variables = {variable for parameter in parameters for variable in parameter.envvar or ()}
        for variable in sorted(os.environ.keys() - known_variables):
            if variable.startswith(_VARIABLE_PREFIX):
                log.warning("environment variable %r matches no flag of uvactor or uvicorn", variable)


def _create_process_flags() -> list[Parameter]:
    path = UserPath(readable=False)  # `create_tls_context` reports an unreadable file
    return [
        _Flag(
            "fd",
            "Listen on this inherited socket descriptor.",
            type=click.IntRange(0, 2**31 - 1),
            metavar="N",
        ),
        _Flag("workers", "Number of serving processes.", type=click.IntRange(1, MAX_WORKERS), metavar="N"),
        _Flag(
            "timeout_worker_healthcheck",
            "Time that a worker's event loop may be blocked before the worker is replaced.",
            type=Duration(),
        ),
        _Flag("loop", "Event loop: uvloop, asyncio, zuvloop or MODULE:FACTORY.", metavar="NAME"),
        _Flag("ssl_certfile", "Serve TLS with this PEM certificate chain.", type=path),
        _Flag("ssl_keyfile", "The private key, if it is not in the certificate file.", type=path),
        _Flag("ssl_keyfile_password", "The password of the private key."),
        _Flag(
            "ssl_ca_certs", "PEM certificates of the authorities that issue client certificates.", type=path
        ),
        _Flag(
            "ssl_cert_reqs", "Whether clients must present a certificate.", type=VerifyMode(), default="none"
        ),
        _Flag("ssl_ciphers", "OpenSSL cipher list for TLS 1.2."),
        _Flag(
            "log_level",
            "Level of the uvactor loggers.",
            type=click.Choice(list(LOG_LEVELS), case_sensitive=False),
            show_default="info",
        ),
        _Flag(
            "log_config",
            "Logging configuration in JSON, YAML or INI format.",
            type=UserPath(exists=True, dir_okay=False),
        ),
        _Flag("metrics_port", "Serve Prometheus metrics on this port.", type=_PORT, metavar="PORT"),
        _Flag("metrics_host", "Address to serve the metrics on.", type=Host()),
    ]


def _create_reload_flags() -> list[Parameter]:
    return [
        _Flag("reload", "Restart when a Python file changes; for development.", is_flag=True),
        _Flag(
            "reload_dirs",
            "Watch this directory instead of the working directory.",
            type=UserPath(exists=True, file_okay=False),
            multiple=True,
        ),
        _Flag("reload_includes", "Also watch the files that match.", multiple=True, metavar="GLOB"),
        _Flag(
            "reload_excludes", "Ignore the files and directories that match.", multiple=True, metavar="GLOB"
        ),
        _Flag("reload_delay", "Time without further changes before a reload.", type=Duration()),
    ]


def _create_option_flag(name: str) -> Parameter:
    field = _OPTION_FIELDS[name]
    attributes: dict[str, object] = {"default": field.default}
    if name in _OPTION_OVERRIDES:
        attributes |= _OPTION_OVERRIDES[name]
    elif isinstance(field.default, float):
        attributes["type"] = Duration()
    is_switch = isinstance(field.default, bool) and "type" not in attributes
    return _Flag(name, field.metadata["help"], is_switch=is_switch, **attributes)


def _load_env_file(context: Context, parameter: Parameter, path: str | None) -> str | None:
    if path is not None:
        try:
            context.meta[_ENV_FILE_VARIABLES_KEY] = load_env_file(path)
        except (StartupError, MissingExtra) as error:
            raise click.ClickException(str(error)) from error
    return path
