"""The `uvactor` command: parses the arguments, and chooses between one process, workers and the reloader."""

import click

import uvactor
from uvactor.extras import MissingExtra, require

from ._cli import flags
from ._cli.entities import entities
from ._cli.inspect import inspect_command
from ._errors import StartupError
from ._process.config import Config, WorkerStartupError
from ._process.environment import open_standard_streams
from ._process.logs import configure_logging
from ._process.runner import run_single_process
lazy from ._workers.reloader import run_with_reload
lazy from ._workers.supervisor import run_workers

_BUILD = "compiled" if uvactor.COMPILED else "interpreted"


@click.group(context_settings={"help_option_names": ["-h", "--help"], "show_default": True})
@click.version_option(uvactor.__version__, message=f"uvactor %(version)s ({_BUILD})")
def main() -> None:
    """Run and inspect servers in which every connection is an actor."""
    open_standard_streams()


@main.command("echo", params=flags.create_echo_flags())
def serve_echo(**values: object) -> None:
    """Run a TCP echo server."""
    _run_command(flags.create_config("echo", values))


@main.command("http", params=flags.create_http_flags())
def serve_http(**values: object) -> None:
    """Serve an App or an ASGI application. Without MODULE:APP, GET / returns an empty 200 response."""
    _run_command(flags.create_config("http", values))


main.add_command(entities)
main.add_command(inspect_command)


def _run_command(config: Config) -> None:
    """Serve until shutdown. A start-up error that the user can correct is printed without a traceback."""
    try:
        configure_logging(config)
        flags.log_unknown_variables(config)
        if config.metrics_port is not None:
            require("metrics", "prometheus_client")
        if config.reload:
            require("reload", "watchfiles")
            run_with_reload(config)
        elif config.workers > 1:
            run_workers(config)
        else:
            run_single_process(config)
    except WorkerStartupError as error:
        click.echo(str(error), err=True)
        raise SystemExit(1) from None
    except (StartupError, MissingExtra) as error:
        raise click.ClickException(str(error)) from error
