"""Parameter types, and the options that `run`, `load` and `gate` share."""

import functools
import math
import os
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

import click

from .._run.plan import TrafficOverrides

_MAX_CONNECTIONS = 60_000  # limited by the ports of one source address
_SECONDS_PER_UNIT = {"ms": 0.001, "s": 1, "m": 60, "h": 3600}


class Number(click.FloatRange):
    """A range that also rejects NaN, for which every range comparison is false."""

    name = "number"

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> float:
        number: float = super().convert(value, param, ctx)
        return self.fail(f"{value} is not a number.", param, ctx) if math.isnan(number) else number


class Seconds(Number):
    """A duration in seconds, or with a unit: 500ms, 10s, 2m."""

    name = "seconds"

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> float:
        if match := re.fullmatch(r"(\d*\.?\d+) ?(ms|s|m|h)", str(value)):
            value = float(match[1]) * _SECONDS_PER_UNIT[match[2]]
        return super().convert(value, param, ctx)


class Milliseconds(Seconds):
    """A duration in milliseconds, or with a unit."""

    name = "ms"

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> float:
        return super().convert(value, param, ctx) * (1000 if str(value).endswith(("s", "m", "h")) else 1)


CONNECTION_COUNT = click.IntRange(1, _MAX_CONNECTIONS)
SECONDS = Seconds(0.001, 86_400)
MILLISECONDS = Milliseconds(0, 1e9, min_open=True)
POSITIVE_NUMBER = Number(0.001, 1e9)
DIRECTORY = click.Path(file_okay=False, path_type=Path)

p99_limit_option = click.option(
    "--p99-limit",
    type=MILLISECONDS,
    default=10.0,
    show_default=True,
    help="The p99 that a sweep's rates must meet.",
)


def parse_connection_counts(ctx: click.Context, param: click.Parameter, values: tuple[str, ...]) -> list[int]:
    parts: list[Any] = [part.strip() for value in values for part in value.split(",")]
    if padded := [part for part in parts if part.startswith("0") and len(part) > 1]:
        raise click.BadParameter(
            f"{padded[0]} is not a count; commas separate counts, so write 1000, not 1,000"
        )
    return [CONNECTION_COUNT(part, param, ctx) for part in parts]


def parse_named_commands(
    ctx: click.Context, param: click.Parameter, values: tuple[str, ...]
) -> dict[str, str]:
    commands = {}
    for value in values:
        match = re.fullmatch(r"([^\W_][\w.+-]{0,39})=(.+)", value, re.DOTALL)
        if match is None:
            raise click.BadParameter(
                f"{value!r} is not NAME=COMMAND, with a name of letters, digits and .+-_"
            )
        if match[1] in commands:
            raise click.BadParameter(f"the name {match[1]} is given twice")
        commands[match[1]] = match[2]
    return commands


def _read_body(ctx: click.Context, param: click.Parameter, value: str | None) -> bytes | None:
    if value is not None and value.startswith("@"):
        content: bytes = click.File("rb").convert(value[1:], param, ctx).read()
        return content
    return None if value is None else os.fsencode(value)


def add_load_options(
    duration_default: str, warmup_help: str, has_path_option: bool = True
) -> Callable[[Callable[..., None]], Callable[..., None]]:
    """Return a decorator that adds the shared options. The command receives the traffic options as `overrides`."""
    options = [
        click.option("--duration", "-d", type=SECONDS, help=f"Seconds to measure.  [default: {duration_default}]"),
        click.option("--warmup", type=Seconds(0, 86_400), help=warmup_help),
        click.option("--timeout", type=SECONDS, default=5.0, show_default=True, help="Seconds allowed for a reply."),
        click.option("--size", type=click.IntRange(1, 16 << 20), help="Bytes in an echo message.  [default: 1024]"),
        click.option("--method", help="The HTTP method.  [default: GET, or POST with --body]"),
        click.option("--header", "-H", "headers", multiple=True, help="'Name: value'. May be repeated."),
        click.option("--body", callback=_read_body, help="The request body, or @FILE. May contain {random:N}."),
    ]  # fmt: skip
    if has_path_option:
        options.append(click.option("--path", help="The request's path and query. May contain {random:N}."))

    def decorate_command(command: Callable[..., None]) -> Callable[..., None]:
        @functools.wraps(command)
        def invoke_command(
            size: int | None,
            method: str | None,
            headers: tuple[str, ...],
            body: bytes | None,
            path: str | None = None,
            **other_options: object,
        ) -> None:
            command(overrides=TrafficOverrides(size, path, method, headers, body), **other_options)

        return functools.reduce(
            lambda decorated, option: option(decorated), reversed(options), invoke_command
        )

    return decorate_command
