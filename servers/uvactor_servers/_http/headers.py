"""Read-only mappings in which a name can repeat: headers and query strings."""

# Compiled by mypyc.

from collections.abc import Iterator, Mapping
from typing import Any, Final
from urllib.parse import unquote

from .fields import find_field, find_next_line, get_field_value, split_fields

_MAX_UNINDEXED_COUNT: Final = 16


class MultiMap(Mapping[str, str]):
    """A mapping from each name to its first value."""

    def pairs(self) -> list[tuple[str, str]]:
        """Return all names and values in order, including repeated names."""
        raise NotImplementedError

    def _get_first(self, name: str) -> str | None:
        raise NotImplementedError

    def get(self, name: object, default: Any = None) -> Any:
        value = self._get_first(name) if isinstance(name, str) else None
        return default if value is None else value

    def __getitem__(self, name: object) -> str:
        value: str | None = self.get(name)
        if value is None:
            raise KeyError(name)
        return value

    def __contains__(self, name: object) -> bool:
        return self.get(name) is not None

    def __iter__(self) -> Iterator[str]:
        return iter(dict(self.pairs()))

    def __len__(self) -> int:
        return len(dict(self.pairs()))

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self.pairs()!r})"


class Query(MultiMap):
    """The parameters of a query string. `[name]` and `get` return the first value, `get_all` all values."""

    def __init__(self, query: bytes) -> None:
        # Equivalent to urllib's parse_qsl with keep_blank_values=True, and several times faster.
        self._pairs: list[tuple[str, str]] = []
        self._values_by_name: dict[str, list[str]] | None = None
        for item in query.decode("utf-8", "replace").replace("+", " ").split("&"):
            if item:
                name, _, value = item.partition("=")
                if "%" in item:
                    name, value = unquote(name), unquote(value)
                self._pairs.append((name, value))

    def pairs(self) -> list[tuple[str, str]]:
        return list(self._pairs)

    def get_all(self, name: str) -> list[str]:
        """Return all values of `name`, in order."""
        return list(self._get_index().get(name, ()))

    def _get_index(self) -> dict[str, list[str]]:
        if self._values_by_name is None:
            self._values_by_name = {}
            for key, value in self._pairs:
                self._values_by_name.setdefault(key, []).append(value)
        return self._values_by_name

    def _get_first(self, name: str) -> str | None:
        if len(self._pairs) > _MAX_UNINDEXED_COUNT:  # a caller may look up each of thousands of names
            values = self._get_index().get(name)
            return None if values is None else values[0]
        for key, value in self._pairs:
            if key == name:
                return value
        return None


class Headers(MultiMap):
    """Case-insensitive headers. `[name]` and `get` return the first value, `get_all` all values."""

    def __init__(self, section: str) -> None:
        self._section = section

    def pairs(self) -> list[tuple[str, str]]:
        return [
            (name.decode("latin-1"), value.decode("latin-1")) for name, value in split_fields(self._section)
        ]

    def get_all(self, name: str) -> list[str]:
        """Return all values of `name`, in order."""
        section, encoded_name = self._section, name.lower().encode()
        values: list[str] = []
        start = find_field(section, encoded_name, 0)
        while start >= 0:
            end = find_next_line(section, start)
            values.append(get_field_value(section, start, end))
            start = find_field(section, encoded_name, end)
        return values

    def _get_first(self, name: str) -> str | None:
        section = self._section
        start = find_field(section, name.lower().encode(), 0)
        if start < 0:
            return None
        return get_field_value(section, start, find_next_line(section, start))
