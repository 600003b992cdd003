"""click parameter types that accept the common spellings of a value and reject the rest with an example."""

import ipaddress
import os
import re
import ssl
from collections.abc import Mapping
from contextlib import suppress
from fractions import Fraction

import click
from click import Context, Parameter

_QUANTITY = re.compile(r"(\d[\d_]{0,30}(?:\.\d{1,30})?|\.\d{1,30}) ?([a-z]*)")
_SECONDS_PER_UNIT: dict[str, int | Fraction] = {
    "ms": Fraction(1, 1000),
    "s": 1,
    "m": 60,
    "min": 60,
    "h": 3600,
}
# A bare k, m or g is binary, as in nginx and Docker.
_BYTES_PER_UNIT = {"": 1, "b": 1} | {
    f"{prefix}{suffix}": base**exponent
    for exponent, prefix in enumerate("kmg", 1)
    for suffix, base in (("", 1024), ("i", 1024), ("ib", 1024), ("b", 1000))
}


def _parse_quantity(text: str, units: Mapping[str, int | Fraction]) -> Fraction | None:
    """Return the number in `text` multiplied by its unit, or None if it is not a number with one of `units`."""
    match = _QUANTITY.fullmatch(text.strip().lower())
    if match is None or match[2] not in units:
        return None
    return Fraction(match[1].replace("_", "")) * units[match[2]]


class Duration(click.ParamType[float]):
    """Seconds, as a number or with a unit: `30`, `1.5`, `500ms`, `2m`, `inf`."""

    name = "seconds"

    def convert(self, value: object, param: Parameter | None, ctx: Context | None) -> float:
        with suppress(ValueError):
            return float(str(value))
        seconds = _parse_quantity(str(value), _SECONDS_PER_UNIT)
        if seconds is None:
            self.fail(f"{value!r} is not a duration such as 30, 1.5, 500ms or 2m", param, ctx)
        return float(seconds)


class Size(click.ParamType[int]):
    """Bytes, as a number or with a unit: `65536`, `64k`, `16MiB`, `10MB`."""

    name = "bytes"

    def convert(self, value: object, param: Parameter | None, ctx: Context | None) -> int:
        byte_count = _parse_quantity(str(value), _BYTES_PER_UNIT)
        if byte_count is None or byte_count.denominator != 1:
            self.fail(f"{value!r} is not a whole number of bytes such as 65536, 64KiB or 10MB", param, ctx)
        return int(byte_count)


class Host(click.ParamType[str]):
    """A host name or an IP address. An IPv6 address may be in brackets."""

    name = "host"

    def convert(self, value: object, param: Parameter | None, ctx: Context | None) -> str:
        host = str(value).strip()
        if host.startswith("[") and host.endswith("]"):
            host = host[1:-1]
        if ":" in host or "/" in host:
            try:
                ipaddress.IPv6Address(host)
            except ValueError:
                self.fail(
                    f"{value!r} must be a host name or IP address, without a scheme or port", param, ctx
                )
        return host


class Header(click.ParamType[tuple[str, str]]):
    """A response header in the form `Name: value`."""

    name = "name:value"

    def convert(self, value: object, param: Parameter | None, ctx: Context | None) -> tuple[str, str]:
        name, separator, header_value = str(value).partition(":")
        if not separator or not name.strip():
            self.fail(f"{value!r} must have the form Name:value", param, ctx)
        return name.strip(), header_value.strip()


class VerifyMode(click.ParamType[ssl.VerifyMode]):
    """An `ssl.VerifyMode` by number or by name: `2`, `required` or `CERT_REQUIRED`."""

    name = "none|optional|required"

    def convert(self, value: object, param: Parameter | None, ctx: Context | None) -> ssl.VerifyMode:
        text = str(value).strip().upper().removeprefix("SSL.")
        for mode in ssl.VerifyMode:
            if text in (str(mode.value), mode.name, mode.name.removeprefix("CERT_")):
                return mode
        raise click.BadParameter(f"{value!r} must be none, optional or required (0, 1 or 2)", ctx, param)


class UserPath(click.Path):
    """A path in which `~` is expanded. A shell does not expand it after `--flag=` or in a unit file."""

    def convert(self, value: str | os.PathLike[str], param: Parameter | None, ctx: Context | None) -> str:
        return os.fsdecode(super().convert(os.path.expanduser(value), param, ctx))
