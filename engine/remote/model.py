"""The `Model` implementation for an OpenAI-compatible server."""

import asyncio
import json
import re
from collections.abc import AsyncGenerator, Awaitable, Callable
from dataclasses import replace
from functools import cached_property
from pathlib import Path

import httpx
from socksio import SOCKSError

from engine.mlx.cache_files import erase_tenant_files
from engine.model import (
    BackendUnavailable,
    EventCallback,
    ModelConnectionError,
    ModelError,
    ModelProfile,
    ModelRequest,
    ModelResponse,
    ModelStatus,
    PartialText,
    PartialToolCalls,
    Preempted,
    RequestRejectedError,
    StreamEvent,
)
from engine.remote.cache_warmer import CacheWarmer
from engine.remote.completion import CompletionAccumulator
from engine.remote.discovery import discover_model
from engine.remote.errors import ModelServerError, classify_http_error, parse_json_object
from engine.remote.priority_semaphore import PrioritySemaphore
from engine.remote.request_body import build_request_body, find_rejected_fields, remove_rejected_fields
from engine.streaming import stream_events
from runtime.proxies import is_proxy_allowed

MAX_SERVER_ERROR_ATTEMPTS = 3
INITIAL_RETRY_DELAY_SECONDS = 0.25
MAX_RETRY_DELAY_SECONDS = 15
HTTP_TIMEOUT_SECONDS = 10
STALL_TIMEOUT_SECONDS = 120
USAGE_TIMEOUT_SECONDS = 5  # The usage chunk may follow the finish reason by this long.
# A server may send nothing during prefill, so the stall timeout grows with the prompt size at this rate.
MIN_PREFILL_BYTES_PER_SECOND = 100
STALLED_MESSAGE = "The model server keeps taking this request without answering it: see its log, or restart it."
STREAM_INTERRUPTED_MESSAGE = "The model server keeps breaking off its answer: see its log."
# The prefill of an image takes about as long as that of 4,000 bytes of text, regardless of its file size.
_IMAGE_DATA_PATTERN = re.compile(rb'("url": "data:[^"]{4000})[^"]+')
_BROKEN_CONNECTION_ERRORS = (httpx.ReadError, httpx.WriteError, httpx.RemoteProtocolError, httpx.DecodingError)


class RemoteModel:
    """A client that retries indefinitely while the server is down, and abandons a request that fails repeatedly."""

    def __init__(
        self,
        url: str,
        name: str | None = None,
        api_key: str | None = None,
        *,
        context_window: int | None = None,
        concurrency: int = 1,
        enable_warming: bool = True,
        supports_images: bool | None = None,
        cache_directory: Path | None = None,
    ) -> None:
        self._url = url.rstrip("/")
        self._name = name
        self._api_key = api_key
        self._context_window = context_window
        self._enable_warming = enable_warming
        self._supports_images = supports_images
        self._cache_directory = cache_directory
        self._semaphore = PrioritySemaphore(concurrency)
        self._warmer = CacheWarmer(lambda request: self._generate_response(request, lambda _: None))
        self._profile: ModelProfile | None = None
        self._rejected_fields: set[str] = set()
        self._state = "connecting"
        self._prompt_tps = 0.0
        self._generation_tps = 0.0

    @cached_property
    def _client(self) -> httpx.AsyncClient:
        headers = {"Authorization": f"Bearer {self._api_key}".encode()} if self._api_key else {}
        try:
            return httpx.AsyncClient(
                headers=headers,  # type: ignore[arg-type]
                timeout=HTTP_TIMEOUT_SECONDS,
                limits=httpx.Limits(),
                verify=httpx.create_ssl_context(),
                trust_env=is_proxy_allowed(self._url),
            )
        except ValueError as error:
            raise ModelError("A proxy's address must begin with http://, https:// or socks5://.") from error

    async def wait_until_ready(
        self, on_unavailable: Callable[[BackendUnavailable], None] = lambda _: None
    ) -> ModelProfile:
        return self._profile or await self._run_with_retries(self._discover_profile, on_unavailable)

    def stream_response(self, request: ModelRequest) -> AsyncGenerator[StreamEvent]:
        return stream_events(lambda on_event: self._generate_response(request, on_event))

    async def warm_cache(self, request: ModelRequest) -> None:
        if self._enable_warming:
            await self._warmer.warm_cache(request, self._prompt_tps)

    async def estimate_prefill_seconds(self, request: ModelRequest) -> float:
        return 0  # The client cannot know what the server has cached.

    def release_cache(self, cache_key: str) -> None:
        self._warmer.release_cache(cache_key)  # The client cannot evict from the server's own cache.

    async def erase_caches(self, tenant: str) -> None:
        self._warmer.clear_active_request()
        if self._cache_directory:  # It may hold files from an in-process model that this home used earlier.
            await asyncio.to_thread(erase_tenant_files, self._cache_directory, tenant)

    def get_status(self) -> ModelStatus:
        return ModelStatus(
            name=self._name or "the server's model",
            state=self._state,
            profile=self._profile,
            prompt_tps=self._prompt_tps,
            generation_tps=self._generation_tps,
            queued_count=self._semaphore.count_foreground_requests(),
        )

    async def close(self) -> None:
        if "_client" in vars(self):  # Reading the cached property would create the client.
            await self._client.aclose()

    async def _generate_response(self, request: ModelRequest, on_event: EventCallback) -> ModelResponse:
        profile = await self.wait_until_ready(on_event)
        is_retry = False

        async def run_attempt() -> ModelResponse:
            nonlocal is_retry
            if is_retry:
                # If the server is down, this raises a connection error, which does not count as a failed attempt.
                await self._client.get(f"{self._url}/models")
            is_retry = True
            return await self._semaphore.run_operation(
                request.priority,
                lambda: self._request_completion(request, profile, on_event, self._rejected_fields),
                on_preempted=lambda: on_event(Preempted()),
            )

        response = await self._run_with_retries(run_attempt, on_event)
        self._warmer.record_prefill(request)
        return response

    async def _run_with_retries[T](
        self, operation: Callable[[], Awaitable[T]], on_unavailable: Callable[[BackendUnavailable], None]
    ) -> T:
        """Retry `operation` with exponential backoff. Only server errors count toward the attempt limit."""
        delay_seconds = INITIAL_RETRY_DELAY_SECONDS
        server_error_count = 0
        while True:
            try:
                result = await operation()
                self._state = "ready"
                return result
            except (httpx.UnsupportedProtocol, httpx.InvalidURL, httpx.LocalProtocolError) as error:
                raise ModelError("PINYON_MODEL_URL or PINYON_MODEL_API_KEY is not well formed: check both.") from error
            except ModelConnectionError as error:
                self._state = str(error)
                on_unavailable(BackendUnavailable(self._state))
            except httpx.RequestError, SOCKSError:
                self._state = "the model server is not answering"
                on_unavailable(BackendUnavailable(self._state))
            except ModelServerError:
                server_error_count += 1
                if server_error_count == MAX_SERVER_ERROR_ATTEMPTS:
                    raise
            await asyncio.sleep(delay_seconds)
            delay_seconds = min(2 * delay_seconds, MAX_RETRY_DELAY_SECONDS)

    async def _discover_profile(self) -> ModelProfile:
        await asyncio.to_thread(lambda: self._client)  # Loading the TLS certificates would block the event loop.
        self._name, profile = await discover_model(self._client, self._url, self._name, self._context_window)
        if self._supports_images is not None:
            profile = replace(profile, supports_images=self._supports_images)
        self._profile = profile
        return profile

    async def _request_completion(
        self, request: ModelRequest, profile: ModelProfile, on_event: EventCallback, omitted_fields: set[str]
    ) -> ModelResponse:
        """Send `request` without `omitted_fields`, and resend it if the server rejects further optional fields."""
        body = await asyncio.to_thread(self._encode_request, request, profile, omitted_fields)
        stall_timeout_seconds = await _compute_stall_timeout(body, profile)
        url = f"{self._url}/chat/completions"
        headers = {"Content-Type": "application/json"}
        # The read timeout of httpx cannot detect a stall, because every keep-alive resets it.
        http_timeout = httpx.Timeout(None, connect=HTTP_TIMEOUT_SECONDS)
        accumulator = CompletionAccumulator(request)
        request.on_scheduled()
        try:
            async with (
                asyncio.timeout(stall_timeout_seconds) as stall_timeout,
                self._client.stream("POST", url, content=body, headers=headers, timeout=http_timeout) as response,
            ):

                def reset_timeout() -> None:
                    timeout_seconds = USAGE_TIMEOUT_SECONDS if accumulator.finish_reason else stall_timeout_seconds
                    stall_timeout.reschedule(asyncio.get_running_loop().time() + timeout_seconds)

                if response.is_success:
                    # Only a success proves that the omitted fields caused the earlier rejection.
                    self._rejected_fields = self._rejected_fields | omitted_fields
                    return await self._read_stream(response, accumulator, on_event, reset_timeout)
                await response.aread()
        except (TimeoutError, *_BROKEN_CONNECTION_ERRORS) as error:
            if accumulator.finish_reason:
                return accumulator.build_response()
            message = STALLED_MESSAGE if isinstance(error, TimeoutError) else STREAM_INTERRUPTED_MESSAGE
            raise ModelServerError(message) from error
        http_error = classify_http_error(response.status_code, response.text)
        rejected_fields = find_rejected_fields(response.text)
        if isinstance(http_error, RequestRejectedError) and rejected_fields - omitted_fields:
            return await self._request_completion(request, profile, on_event, omitted_fields | rejected_fields)
        raise http_error

    def _encode_request(self, request: ModelRequest, profile: ModelProfile, omitted_fields: set[str]) -> bytes:
        body = build_request_body(request, self._name, include_images=profile.supports_images)
        return json.dumps(remove_rejected_fields(body, omitted_fields)).encode()

    async def _read_stream(
        self,
        response: httpx.Response,
        accumulator: CompletionAccumulator,
        on_event: EventCallback,
        on_progress: Callable[[], None],
    ) -> ModelResponse:
        emitted_text = ""
        emitted_call_count = 0
        async for data in _iter_sse_data(response):
            if data == "[DONE]":
                break
            chunk = parse_json_object(data)
            if chunk.get("error"):
                raise classify_http_error(500, data)
            if accumulator.add_chunk(chunk):
                on_progress()
            if accumulator.should_abort:
                break
            text = accumulator.get_partial_text()
            if text != emitted_text:
                emitted_text = text
                on_event(PartialText(text))
            tool_calls = accumulator.get_partial_tool_calls()
            if len(tool_calls) > emitted_call_count:
                emitted_call_count = len(tool_calls)
                on_event(PartialToolCalls(tool_calls))
        else:
            if not accumulator.finish_reason:
                raise ModelServerError(STREAM_INTERRUPTED_MESSAGE)
        self._prompt_tps = accumulator.get_prompt_tps() or self._prompt_tps
        self._generation_tps = accumulator.get_generation_tps() or self._generation_tps
        return accumulator.build_response()


async def _compute_stall_timeout(body: bytes, profile: ModelProfile) -> float:
    """Return the seconds that the server may spend without progress on the request `body`."""
    if profile.supports_images:
        body = await asyncio.to_thread(_IMAGE_DATA_PATTERN.sub, rb"\1", body)
    return STALL_TIMEOUT_SECONDS + len(body) / MIN_PREFILL_BYTES_PER_SECOND


async def _iter_sse_data(response: httpx.Response) -> AsyncGenerator[str]:
    """Yield the data of each server-sent event.

    `aiter_lines` is unsuitable, because it also splits at separators such as U+2028 inside a JSON string.
    """
    partial_line = b""
    async for received_bytes in response.aiter_bytes():
        *lines, partial_line = (partial_line + received_bytes).split(b"\n")
        for line in lines:
            if line.startswith(b"data:"):
                yield line.removeprefix(b"data:").decode(errors="replace").strip()
