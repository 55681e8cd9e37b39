"""Downloads a URL with limits on size, time and redirects, and rejects local addresses."""

import asyncio
import re
import socket
import ssl
import zlib
from collections.abc import Sequence
from contextlib import aclosing
from dataclasses import dataclass
from functools import cached_property
from ipaddress import ip_address

import httpx

from agents.web.addresses import IPAddress, is_allowlisted, is_local_address, parse_url
from runtime.errors import ToolError

MAX_RESPONSE_BYTES = 20_000_000
FETCH_TIMEOUT_SECONDS = 30
CONNECT_TIMEOUT_SECONDS = 8  # Applies to each address of a host.
MAX_REDIRECTS = 5
GZIP_OR_ZLIB_WBITS = zlib.MAX_WBITS | 32  # Makes zlib detect either header.
GZIP_FIRST_BYTE = b"\x1f"
# httpx's `charset_encoding` is not used, because it runs any codec that an RFC 2231 parameter names.
CHARSET_PATTERN = re.compile(r""";\s*charset=["']?([\w.:-]{1,40})""", re.ASCII)
TRUNCATED_BODY_MESSAGE = "The site sent a truncated response, so nothing was read: try again."
REQUEST_HEADERS = {"User-Agent": "Mozilla/5.0 (compatible; Pinyon)", "Accept": "*/*", "Accept-Encoding": "gzip"}
LOCAL_ADDRESS_MESSAGE = (
    "That address is on this machine or its local network, or leads there: the owner can list it in PINYON_WEB_LOCAL."
)


class Network:
    """DNS resolution and the HTTP transport, which are the only I/O of a Fetcher."""

    async def resolve_host(self, host: str) -> list[str]:
        address_infos = await asyncio.get_running_loop().getaddrinfo(host, None, type=socket.SOCK_STREAM)
        return [str(socket_address[0]) for *_, socket_address in address_infos]

    def create_transport(self) -> httpx.AsyncBaseTransport:
        """Return a transport without a proxy, because a proxy would resolve the host again. The first call blocks."""
        return httpx.AsyncHTTPTransport(verify=self.ssl_context)

    @cached_property
    def ssl_context(self) -> ssl.SSLContext:
        return httpx.create_ssl_context()


@dataclass(frozen=True)
class Download:
    url: httpx.URL  # The final URL, after redirects.
    media_type: str
    charset: str
    data: bytes


@dataclass(kw_only=True)
class Fetcher:
    network: Network
    local_allowlist: Sequence[str]  # The local host names, addresses and networks that may be fetched.

    async def fetch_url(self, url: httpx.URL) -> Download:
        """Download `url`, following redirects. Raise ToolError, whose message contains no text from the server."""
        try:
            async with asyncio.timeout(FETCH_TIMEOUT_SECONDS):
                for _ in range(MAX_REDIRECTS + 1):
                    result = await self._fetch_once(url)
                    if isinstance(result, Download):
                        return result
                    url = result
        except TimeoutError:
            raise ToolError(f"The site took more than {FETCH_TIMEOUT_SECONDS} seconds: try later.") from None
        except (httpx.HTTPError, httpx.InvalidURL, zlib.error, OSError, UnicodeError) as error:
            raise ToolError(
                f"The site could not be reached or read ({type(error).__name__}): check the address."
            ) from error
        raise ToolError("The site keeps redirecting: try another address.")

    async def _fetch_once(self, url: httpx.URL) -> Download | httpx.URL:
        """Return the download, or the target URL if the response is a redirect."""
        addresses = await self._resolve_and_validate_host(url)
        transport = await asyncio.to_thread(self.network.create_transport)
        async with transport, aclosing(await _send_request(transport, url, addresses)) as response:
            if response.has_redirect_location:
                return parse_url(str(url.join(response.headers["location"])))
            if not response.is_success:
                raise ToolError(f"The site answered with error {response.status_code}, so nothing was read.")
            if response.status_code == httpx.codes.PARTIAL_CONTENT:
                raise ToolError(TRUNCATED_BODY_MESSAGE)
            content_type = response.headers.get("content-type", "").lower()
            media_type = content_type.partition(";")[0].strip()
            charset_match = CHARSET_PATTERN.search(content_type)
            return Download(url, media_type, charset_match[1] if charset_match else "", await _read_body(response))

    async def _resolve_and_validate_host(self, url: httpx.URL) -> list[IPAddress]:
        """Return the host's addresses. Raise ToolError if any of them is local and not allowlisted."""
        host = url.raw_host.decode()
        addresses = [ip_address(address) for address in dict.fromkeys(await self.network.resolve_host(host))]
        for address in addresses:
            if is_local_address(address) and not is_allowlisted(host, address, self.local_allowlist):
                raise ToolError(LOCAL_ADDRESS_MESSAGE)
        return addresses


async def _send_request(
    transport: httpx.AsyncBaseTransport, url: httpx.URL, addresses: list[IPAddress]
) -> httpx.Response:
    """Send a GET request to the first reachable one of `addresses`. Connecting by address prevents DNS rebinding."""
    address, *fallback_addresses = addresses
    headers = REQUEST_HEADERS | {"Host": url.netloc.decode()}
    extensions = {"sni_hostname": url.raw_host.decode(), "timeout": {"connect": CONNECT_TIMEOUT_SECONDS}}
    request = httpx.Request("GET", url.copy_with(host=str(address)), headers=headers, extensions=extensions)
    try:
        return await transport.handle_async_request(request)
    except httpx.ConnectError, httpx.ConnectTimeout:
        if not fallback_addresses:
            raise
    return await _send_request(transport, url, fallback_addresses)


class BodyDecompressor:
    """Decompresses a zlib stream or concatenated gzip members. Like a browser, it ignores other trailing data."""

    def __init__(self) -> None:
        self._decompressor = zlib.decompressobj(GZIP_OR_ZLIB_WBITS)
        self._has_trailing_data = False

    @property
    def is_complete(self) -> bool:
        """Whether the last member has ended with a valid checksum."""
        return self._decompressor.eof

    def decompress_chunk(self, chunk: bytes, max_bytes: int) -> bytes:
        """Return the output for `chunk`, discarding any beyond `max_bytes`. This call blocks, and raises zlib.error."""
        output = bytearray()
        while chunk and len(output) < max_bytes:
            if self._decompressor.eof:
                self._has_trailing_data |= not chunk.startswith(GZIP_FIRST_BYTE)
                if self._has_trailing_data:
                    break
                self._decompressor = zlib.decompressobj(GZIP_OR_ZLIB_WBITS)
            output += self._decompressor.decompress(chunk, max_bytes - len(output))
            chunk = self._decompressor.unused_data
        return bytes(output)


async def _read_body(response: httpx.Response) -> bytes:
    """Read and decompress the body. Raise ToolError if it is truncated or exceeds `MAX_RESPONSE_BYTES`.

    httpx's own decoder runs on the event loop, accepts a truncated stream and does not limit its output.
    """
    is_compressed = response.headers.get("content-encoding", "identity").lower() != "identity"
    decompressor = BodyDecompressor()
    body = bytearray()
    async for chunk in response.aiter_raw():
        if is_compressed:
            body += await asyncio.to_thread(decompressor.decompress_chunk, chunk, MAX_RESPONSE_BYTES + 1 - len(body))
        else:
            body += chunk
        if len(body) > MAX_RESPONSE_BYTES:
            raise ToolError(f"It is larger than {MAX_RESPONSE_BYTES // 10**6} MB: ask the user to download it.")
    if is_compressed and not decompressor.is_complete:
        raise ToolError(TRUNCATED_BODY_MESSAGE)
    return bytes(body)
