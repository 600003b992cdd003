"""`uvactor inspect`: prints the actors of a running process and of its workers."""

import time
from contextlib import suppress
lazy import json

import click
lazy import msgspec

from uvactor import inspection

_REFRESH_INTERVAL = 1.0


@click.command("inspect")
@click.argument("pid", type=click.IntRange(min=1))
@click.option("--json", "is_json", is_flag=True, help="Print one JSON object.")
@click.option("--watch", "is_watching", is_flag=True, help="Refresh every second until Ctrl-C.")
@click.option(
    "--limit", type=click.IntRange(0, 10**9), default=20, metavar="N", help="Actors to show per system."
)
def inspect_command(pid: int, is_json: bool, is_watching: bool, limit: int) -> None:
    """Print the actors of process PID and of its workers, most loaded first."""
    with suppress(KeyboardInterrupt):
        while True:
            try:
                reports = inspection.fetch_reports(pid, max_actors=limit)
            except inspection.InspectionError as error:
                raise click.ClickException(str(error)) from error
            if is_json:
                click.echo(json.dumps({"processes": msgspec.to_builtins(reports)}))
            else:
                if is_watching:
                    click.clear()
                click.echo("\n\n".join(map(str, reports)) + ("\n" if is_watching else ""))
            if not is_watching:
                return
            time.sleep(_REFRESH_INTERVAL)
