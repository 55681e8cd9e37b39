"""Parses URLs, finds them in text, and classifies IP addresses as local or public."""

import re
import socket
from collections.abc import Iterator, Sequence
from contextlib import suppress
from ipaddress import IPv4Address, IPv4Network, IPv6Address, IPv6Network, ip_address, ip_network

import httpx
import psutil

from runtime.errors import ActionableError, ToolError

type IPAddress = IPv4Address | IPv6Address

NAT64_NETWORK = ip_network("64:ff9b::/96")
URL_PATTERN = re.compile(
    r"""(?:https?://|(?<![\w@./-])(?=[\w-]+\.[\w-]))(?:(?!\]\()[^\s<>"“”«»，。])+""", re.IGNORECASE
)
SCHEME_PATTERN = re.compile(r"[a-zA-Z][\w+.-]*:(?!\d)")  # A colon before a digit introduces a port.
TRAILING_PUNCTUATION = ".,;:!?)]'*_`"
MAX_URL_END_CANDIDATES = 5  # Trailing punctuation may belong to the URL, so several end offsets are tried.


def parse_url(text: str) -> httpx.URL:
    """Parse an HTTP(S) URL, with https as the default scheme, and remove its fragment, which is never sent.

    Raise ToolError if the URL is invalid or contains credentials.
    """
    text = text.strip()
    with suppress(httpx.InvalidURL, ValueError):
        url = httpx.URL(text if SCHEME_PATTERN.match(text) else f"https://{text}")
        if url.scheme in ("http", "https") and url.host and not url.userinfo and (url.port or 0) < 2**16:
            return url.copy_with(fragment=None)
    raise ToolError("That is not an http:// or https:// address without a password.")


def is_url_in_text(url: httpx.URL, text: str) -> bool:
    """Return whether `text` contains exactly `url`.

    A prefix match is not enough: a longer URL could exfiltrate data, and a shorter one is a different resource.
    """
    for candidate in URL_PATTERN.findall(text):
        min_length = len(candidate.rstrip(TRAILING_PUNCTUATION))
        for end in range(min_length, len(candidate) + 1)[:MAX_URL_END_CANDIDATES]:
            with suppress(ActionableError):
                if _get_comparison_key(parse_url(candidate[:end])) == _get_comparison_key(url):
                    return True
    return False


def is_url_in_list(url: httpx.URL, candidates: Sequence[str]) -> bool:
    """Return whether one of `candidates` is exactly `url`. Unlike `is_url_in_text`, this ignores embedded URLs."""
    for candidate in candidates:
        with suppress(ToolError):
            if _get_comparison_key(parse_url(candidate)) == _get_comparison_key(url):
                return True
    return False


def _get_comparison_key(url: httpx.URL) -> tuple[bytes, bytes]:
    return url.netloc, url.raw_path.removesuffix(b"/")


def is_local_address(address: IPAddress) -> bool:
    """Return whether `address` is non-public, or in the subnet of a local interface, which in IPv6 may be public."""
    if isinstance(address, IPv6Address):
        if embedded_address := _extract_ipv4_address(address):
            return is_local_address(embedded_address)
        if address.is_site_local:
            return True
    is_public = address.is_global and not (address.is_multicast or address.is_reserved)
    return not is_public or any(address in network for network in _iter_interface_networks())


def _extract_ipv4_address(address: IPv6Address) -> IPv4Address | None:
    """Return the IPv4 address that is embedded in a NAT64, IPv4-mapped or 6to4 address."""
    if address in NAT64_NETWORK:
        return IPv4Address(address.packed[-4:])
    return address.ipv4_mapped or address.sixtofour


def is_allowlisted(host: str, address: IPAddress, allowlist: Sequence[str]) -> bool:
    """Return whether `allowlist` contains `host`, `address` or a network that includes `address`."""
    for host_or_network in allowlist:
        with suppress(ValueError):  # A host name is not a valid network.
            if address in ip_network(host_or_network):
                return True
    return host.rstrip(".") in allowlist


def _iter_interface_networks() -> Iterator[IPv4Network | IPv6Network]:
    for interface_addresses in psutil.net_if_addrs().values():
        for interface_address in interface_addresses:
            if interface_address.family in (socket.AF_INET, socket.AF_INET6):
                address = ip_address(interface_address.address.partition("%")[0])
                netmask = interface_address.netmask
                prefix_length = int(ip_address(netmask)).bit_count() if netmask else 0
                yield ip_network((address, prefix_length or address.max_prefixlen), strict=False)
