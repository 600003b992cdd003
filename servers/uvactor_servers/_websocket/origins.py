"""The Origin check, which stops a page on another site from opening a WebSocket with the user's cookies."""

from collections.abc import Iterable
from urllib.parse import urlsplit

_DEFAULT_PORTS = {"http": 80, "https": 443}

type _Origin = tuple[str, str, int | None]  # scheme, host, port


class OriginPolicy:
    """The origins that may connect to one route, in addition to the request's own host."""

    def __init__(self, allowed_origins: Iterable[str]) -> None:
        """Raises `ValueError` if an entry of `allowed_origins` is neither an origin nor `*`."""
        entries = [allowed_origins] if isinstance(allowed_origins, str) else list(allowed_origins)
        self._allows_any = "*" in entries
        self._origins: set[_Origin] = set()
        for entry in entries:
            if origin := _parse_origin(entry):
                self._origins.add(origin)
            elif entry != "*":
                raise ValueError(
                    f"allowed_origins must contain '*' or origins such as 'https://example.com', not {entry!r}"
                )

    def is_allowed(self, origin_header: str | None, host_header: str) -> bool:
        """Return True if the handshake may proceed. Only browsers send Origin, so it may be absent."""
        if origin_header is None or self._allows_any:
            return True
        origin = _parse_origin(origin_header)
        # A proxy may have terminated TLS, so the Host header is interpreted in the origin's scheme.
        return origin is not None and (
            origin in self._origins or origin == _parse_origin(f"{origin[0]}://{host_header}")
        )


def _parse_origin(text: str) -> _Origin | None:
    """Return the normalized parts of `scheme://host[:port]`, or None if `text` has any other form."""
    try:
        url = urlsplit(text.strip())
        port = url.port or _DEFAULT_PORTS.get(url.scheme)
    except ValueError:
        return None
    has_other_parts = url.path not in ("", "/") or url.query or url.fragment or "@" in url.netloc
    if not url.scheme or not url.hostname or "*" in url.hostname or has_other_parts:
        return None
    return url.scheme, url.hostname, port
