"""The client's address and scheme, from the X-Forwarded-* headers of a trusted proxy."""

from collections.abc import Sequence
from functools import lru_cache
from ipaddress import IPv4Network, IPv6Address, IPv6Network, ip_address, ip_interface

# Longer strings are not addresses, and are kept out of the cache.
_MAX_ADDRESS_LENGTH = 64


class TrustedProxies:
    """The peers whose X-Forwarded-For and X-Forwarded-Proto headers are trusted."""

    def __init__(self, allowed: str | Sequence[str]) -> None:
        entries = [entry.strip() for entry in (allowed.split(",") if isinstance(allowed, str) else allowed)]
        self._trusts_all = "*" in entries
        if self._trusts_all and any(entry not in ("", "*") for entry in entries):
            raise ValueError(f"forwarded_allow_ips must be either * or a list of proxies, not {allowed!r}")
        self._networks = [_parse_network(entry) for entry in entries if entry not in ("", "*")]
        self._is_listed = lru_cache(maxsize=4096)(self._match_networks)

    def resolve_client(
        self, peer: tuple[str, int] | None, headers: list[tuple[bytes, bytes]]
    ) -> tuple[str, int] | None:
        """Return the client's address according to `headers` if `peer` is trusted, and otherwise `peer`."""
        if not self._is_trusted(peer[0] if peer else ""):
            return peer
        hops = [
            _parse_address(hop.strip())
            for name, value in headers
            if name == b"x-forwarded-for"
            for hop in value.decode("latin-1").split(",")
        ]
        if not hops:
            return peer
        # Each proxy appends its own peer, so every entry before the last untrusted hop may be forged.
        client = next((hop for hop in reversed(hops) if not self._is_trusted(hop[0])), hops[0])
        return client if client[0] else peer

    def resolve_is_secure(
        self, peer: tuple[str, int] | None, is_tls: bool, headers: list[tuple[bytes, bytes]]
    ) -> bool:
        """Return whether the client uses TLS according to `headers` if `peer` is trusted, otherwise `is_tls`."""
        if self._is_trusted(peer[0] if peer else ""):
            for name, value in reversed(headers):
                if name == b"x-forwarded-proto" and value in (b"http", b"https", b"ws", b"wss"):
                    return value in (b"https", b"wss")
        return is_tls

    def _is_trusted(self, host: str) -> bool:
        return self._trusts_all or (len(host) <= _MAX_ADDRESS_LENGTH and self._is_listed(host))

    def _match_networks(self, host: str) -> bool:
        try:
            address = ip_address(host)
        except ValueError:
            return False
        if isinstance(address, IPv6Address):
            address = address.ipv4_mapped or address
        return any(address in network for network in self._networks)


def _parse_network(entry: str) -> IPv4Network | IPv6Network:
    try:
        interface = ip_interface(entry)
    except ValueError:
        raise ValueError(f"forwarded_allow_ips takes addresses, networks or *, not {entry!r}") from None
    if int(interface.ip) != int(interface.network.network_address):
        raise ValueError(
            f"forwarded_allow_ips entry {entry!r} has host bits set; "
            f"use {interface.ip} for one address or {interface.network} for the network"
        )
    return interface.network


def _parse_address(hop: str) -> tuple[str, int]:
    """Parse `host`, `host:port`, `[v6]` or `[v6]:port`. The port defaults to 0."""
    host, _, port = hop.rpartition(":")
    has_port = port.isdecimal() and len(port) <= 5 and (host.endswith("]") or ":" not in host)
    return (host.strip("[]"), int(port)) if host and has_port else (hop.strip("[]"), 0)
