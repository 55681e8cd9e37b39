"""Decides which connections may use the proxy that is configured in the environment or in macOS."""

from ipaddress import ip_address
from urllib.parse import urlsplit


def is_proxy_allowed(url: str) -> bool:
    """Return False for a loopback URL: a proxy would see the local traffic, and route it to its own host."""
    return not _is_loopback(url)


def _is_loopback(url: str) -> bool:
    host = ""
    try:
        host = (urlsplit(url).hostname or "").removesuffix(".")
        address = ip_address(host.removeprefix("::ffff:"))
    except ValueError:
        return host.rpartition(".")[2] == "localhost"
    return address.is_loopback or address.is_unspecified
