"""Limits on the responses of an MCP server, which the MCP SDK parses on the event loop."""

from collections.abc import AsyncIterator
from typing import cast

import httpx2

EVENT_STREAM_MEDIA_TYPE = "text/event-stream"
MAX_RESPONSE_MEGABYTES = 4
MAX_RESPONSE_BYTES = MAX_RESPONSE_MEGABYTES * 2**20
OVERSIZED_RESPONSE_MESSAGE = (
    f"The server responded, but the response exceeds the limit of {MAX_RESPONSE_MEGABYTES} MB and was discarded."
)
COMPRESSED_RESPONSE_MESSAGE = (
    "The server responded, but the response is compressed despite `Accept-Encoding: identity` and was discarded."
)


class RejectedResponseError(httpx2.RequestError):
    """The MCP SDK fails only the affected request, with a ConnectionClosedError whose cause is this error."""


class _LimitedStream(httpx2.AsyncByteStream):
    def __init__(self, stream: httpx2.AsyncByteStream) -> None:
        self._stream = stream

    async def __aiter__(self) -> AsyncIterator[bytes]:
        byte_count = 0
        async for chunk in self._stream:
            byte_count += len(chunk)
            if byte_count > MAX_RESPONSE_BYTES:
                raise RejectedResponseError(OVERSIZED_RESPONSE_MESSAGE)
            yield chunk

    async def aclose(self) -> None:
        await self._stream.aclose()


async def disable_compression(request: httpx2.Request) -> None:
    request.headers["Accept-Encoding"] = "identity"


async def limit_response(response: httpx2.Response) -> None:
    """Reject a compressed body, and limit the size of any other. The MCP SDK limits an event stream per event."""
    if response.headers.get("Content-Encoding", "").lower() not in ("", "identity"):
        raise RejectedResponseError(COMPRESSED_RESPONSE_MESSAGE)
    accepts_event_stream = EVENT_STREAM_MEDIA_TYPE in response.request.headers.get("Accept", "")
    is_event_stream = response.headers.get("Content-Type", "").lower().startswith(EVENT_STREAM_MEDIA_TYPE)
    if not (accepts_event_stream and is_event_stream):
        response.stream = _LimitedStream(cast("httpx2.AsyncByteStream", response.stream))
