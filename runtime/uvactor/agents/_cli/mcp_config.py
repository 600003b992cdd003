"""The `--mcp-config` file: a JSON object whose `mcpServers` or `servers` field maps names to servers."""

import os
import re
from pathlib import Path

import msgspec

from uvactor.agents._http_client import parse_server_url
from uvactor.agents._tools.mcp import DEFAULT_TIMEOUT, ServerConfig

_VARIABLE_REFERENCE = re.compile(r"\$\{(?:env:)?(?P<name>\w+)(?::-(?P<default>[^}]*))?\}")
_TRANSPORT_TYPES = (None, "stdio", "http", "streamable-http", "streamable_http", "streamableHttp")


class _ServerEntry(msgspec.Struct):
    command: str | None = None
    args: list[str | int] | None = None
    env: dict[str, str | bool | int | float] | None = None
    cwd: str | None = None
    url: str | None = None
    headers: dict[str, str] | None = None
    type: str | None = None


class _EntryFlags(msgspec.Struct):
    disabled: bool = False
    enabled: bool = True


class _ConfigFile(msgspec.Struct, rename="camel"):
    mcp_servers: dict[str, object] | None = None
    servers: dict[str, object] | None = None


def read_mcp_config(path: Path) -> list[ServerConfig]:
    """Return the enabled servers in the file. Raises ValueError if it is unreadable or invalid."""
    try:
        file = msgspec.json.decode(path.read_text(encoding="utf-8-sig"), type=_ConfigFile)
    except UnicodeError:
        raise ValueError(f"--mcp-config {path} is not UTF-8; save it as UTF-8") from None
    except (OSError, msgspec.DecodeError) as error:
        raise ValueError(f"invalid --mcp-config {path}: {error}") from None
    if (file.mcp_servers is None) == (file.servers is None):
        raise ValueError(f"invalid --mcp-config {path}: it must have exactly one of mcpServers and servers")
    configs = []
    for name, entry in (file.mcp_servers or file.servers or {}).items():
        try:
            flags = msgspec.convert(entry, _EntryFlags)
            if flags.enabled and not flags.disabled:
                configs.append(_convert_entry(name, msgspec.convert(entry, _ServerEntry)))
        except (ValueError, msgspec.ValidationError) as error:
            raise ValueError(f"invalid --mcp-config {path}: server {name!r}: {error}") from None
    return configs


def _convert_entry(name: str, entry: _ServerEntry) -> ServerConfig:
    if entry.type not in _TRANSPORT_TYPES:
        raise ValueError(f"type {entry.type!r} is not supported; the supported types are stdio and http")
    if bool(entry.command) == bool(entry.url):
        raise ValueError("it must have exactly one of command and url")
    return ServerConfig(
        name,
        command=[_expand_path(entry.command), *map(_expand_value, entry.args or ())]
        if entry.command
        else None,
        url=str(parse_server_url(_expand_value(entry.url))) if entry.url else None,
        env={variable: _expand_value(value) for variable, value in (entry.env or {}).items()},
        cwd=_expand_path(entry.cwd) if entry.cwd else None,
        headers={header: _expand_value(value) for header, value in (entry.headers or {}).items()},
        timeout=DEFAULT_TIMEOUT,
    )


def _expand_path(path: str) -> str:
    return os.path.expanduser(_expand_value(path))


def _expand_value(value: str | float) -> str:
    """Return a string with its variables substituted, or the JSON text of a number or boolean."""
    if not isinstance(value, str):
        return msgspec.json.encode(value).decode()
    if "${input:" in value:
        raise ValueError("${input:...} is not supported; use an environment variable, as ${NAME}")
    return _VARIABLE_REFERENCE.sub(_substitute_variable, value)


def _substitute_variable(match: re.Match[str]) -> str:
    value = os.environ.get(match["name"])
    if not value and match["default"] is not None:  # As in a shell, `:-` also replaces an empty value.
        return match["default"]
    if value is None:
        raise ValueError(f"it uses the environment variable {match['name']}, which is not set")
    return value
