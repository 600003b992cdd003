"""Maps a method and a path to a handler, in time independent of the number of routes."""

# Compiled by mypyc.

from collections.abc import Callable
from typing import Final, final
from urllib.parse import unquote

from .._errors import HTTPError

_PERCENT_SIGN: Final = 37


@final
class Route:
    """A handler, and the positions of its parameters in the path."""

    def __init__(
        self, handler: Callable[..., object], parameters: list[tuple[str, int]], tail_name: str | None
    ) -> None:
        self.handler = handler
        self._parameters = parameters  # the name and the segment index of each
        self._tail_name = tail_name  # of the `{name:path}` parameter

    def extract_params(self, segments: list[str]) -> dict[str, str]:
        """Return the parameters' values. Raises `HTTPError(400)` if one could escape a directory."""
        params: dict[str, str] = {}
        for name, index in self._parameters:
            value = "/".join(segments[index:]) if name == self._tail_name else segments[index]
            if _is_unsafe_path(value):
                raise HTTPError(400, f"The path parameter {name} has a dot segment, a leading slash or a NUL")
            params[name] = value
        return params


@final
class RouteNode:
    """A node of the route trie, which has one level for each path segment."""

    def __init__(self) -> None:
        self.routes: dict[str, Route] = {}  # by method
        self.literal_children: dict[str, RouteNode] = {}
        self.parameter_child: RouteNode | None = None
        self.tail_child: RouteNode | None = None

    def get_route(self, method: str) -> Route | None:
        route = self.routes.get(method)
        return self.routes.get("GET") if route is None and method == "HEAD" else route

    def find_route(
        self, method: str, segments: list[str], index: int, allowed_methods: set[str] | None
    ) -> Route | None:
        """Match `segments[index:]`, trying a literal, then `{name}`, then `{name:path}`.

        The methods of each node that matches the path are added to `allowed_methods`.
        """
        if index == len(segments):
            if allowed_methods is not None:
                allowed_methods.update(self.routes)
            return self.get_route(method)
        route = None
        literal_child = self.literal_children.get(segments[index])
        if literal_child is not None:
            route = literal_child.find_route(method, segments, index + 1, allowed_methods)
        if route is None and self.parameter_child is not None and segments[index]:
            route = self.parameter_child.find_route(method, segments, index + 1, allowed_methods)
        if route is None and self.tail_child is not None:
            route = self.tail_child.find_route(method, segments, len(segments), allowed_methods)
        return route


@final
class Router:
    """The routes of one `App`."""

    def __init__(self) -> None:
        self._root = RouteNode()
        self._static_nodes: dict[bytes, RouteNode] = {}  # by path, for the routes without parameters

    def add_route(self, method: str, pattern: str, handler: Callable[..., object]) -> None:
        """Register `handler`. Raises `ValueError` if `pattern` is invalid or already registered."""
        if not pattern.startswith("/") or "?" in pattern:
            raise ValueError(f"a route must be a path that starts with / and has no query, not {pattern!r}")
        node = self._root
        parameters: list[tuple[str, int]] = []
        tail_name: str | None = None
        for index, segment in enumerate(pattern.split("/")):
            if tail_name is not None:
                raise ValueError(f"{{{tail_name}:path}} must come last in {pattern!r}")
            if "{" not in segment and "}" not in segment:
                node = node.literal_children.setdefault(unquote(segment), RouteNode())
                continue
            name = segment[1:-1].removesuffix(":path")
            if not name.isidentifier() or segment not in (f"{{{name}}}", f"{{{name}:path}}"):
                raise ValueError(
                    f"a parameter must be a whole segment, {{name}} or {{name:path}}, not {segment!r}"
                )
            if name in dict(parameters):
                raise ValueError(f"{{{name}}} appears twice in {pattern!r}")
            parameters.append((name, index))
            if segment.endswith(":path}"):
                tail_name = name
                node.tail_child = node.tail_child or RouteNode()
                node = node.tail_child
            else:
                node.parameter_child = node.parameter_child or RouteNode()
                node = node.parameter_child
        if method in node.routes:
            raise ValueError(f"{method} {pattern} already has a handler")
        node.routes[method] = Route(handler, parameters, tail_name)
        if not parameters:
            self._static_nodes[pattern.encode()] = node

    def find_static_route(self, method: str, raw_path: bytes) -> Route | None:
        """Look up a route without parameters, which avoids splitting and decoding the path."""
        node = self._static_nodes.get(raw_path)
        return None if node is None else node.get_route(method)

    def find_route(self, method: str, segments: list[str]) -> Route | None:
        return self._root.find_route(method, segments, 0, None)

    def get_allowed_methods(self, segments: list[str]) -> list[str]:
        allowed_methods: set[str] = set()
        self._root.find_route("", segments, 0, allowed_methods)
        if "GET" in allowed_methods:
            allowed_methods.add("HEAD")
        return sorted(allowed_methods)


def _is_unsafe_path(value: str) -> bool:
    if value.startswith("/") or "\0" in value:
        return True
    return "." in value and any(segment in (".", "..") for segment in value.split("/"))


def split_path(raw_path: bytes) -> list[str]:
    """Return the decoded segments of `raw_path`. Splitting comes first, so %2F stays inside its segment."""
    segments = raw_path.decode("utf-8", "replace").split("/")
    return [unquote(segment) for segment in segments] if _PERCENT_SIGN in raw_path else segments
