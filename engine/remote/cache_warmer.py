"""Prefill of a long prompt on a server in short batches, so that an interactive request can run between them.

A server checks for cancellation only about every 2,048 tokens, and some servers then discard the partial prefill.
"""

from collections.abc import Awaitable, Callable, Iterator
from dataclasses import replace

from engine.model import ModelMessage, ModelRequest, ModelResponse, TokenUsage

BATCH_SECONDS = 1
BYTES_PER_TOKEN = 4
# Some repeated prefill is normal, because llama.cpp resumes a recurrent model from an earlier checkpoint.
MAX_REPEATED_PREFILL_TOKENS = 1024
# A server may cache only its last few prompts, and each batch counts as one. The active prompt is therefore resent
# after this many batches, which prevents its eviction.
MAX_CONSECUTIVE_BATCHES = 3


class CacheWarmer:
    """Fills a server's prompt cache with one-token requests for successively longer prefixes of a prompt."""

    def __init__(self, send_request: Callable[[ModelRequest], Awaitable[ModelResponse]]) -> None:
        self._send_request = send_request
        self._message_hashes: dict[str, list[int]] = {}  # These describe the last prefilled prompt of each cache key.
        self._active_request: ModelRequest | None = None  # This is the last request that was completely warmed.

    async def warm_cache(self, request: ModelRequest, prompt_tps: float) -> None:
        """Prefill `request` in batches of about `BATCH_SECONDS`.

        If `prompt_tps` is 0, prefill it in one request: such a server does not report whether it cached a batch.
        """
        active_request = self._active_request
        batch_ends = self._iter_batch_ends(request, prompt_tps * BATCH_SECONDS) if prompt_tps else ()
        previous_prompt_tokens = 0
        for batch_number, end in enumerate(batch_ends, 1):
            usage = await self._prefill_prompt(replace(request, messages=request.messages[:end]))
            if previous_prompt_tokens - usage.cached_tokens > MAX_REPEATED_PREFILL_TOKENS:
                break  # The server did not reuse the previous batch, so every batch would be prefilled from the start.
            previous_prompt_tokens = usage.prompt_tokens
            is_refresh_due = batch_number % MAX_CONSECUTIVE_BATCHES == 0
            if is_refresh_due and active_request and active_request.cache_key != request.cache_key:
                await self._prefill_prompt(replace(active_request, on_scheduled=request.on_scheduled))
        await self._prefill_prompt(request)
        self._active_request = request

    def record_prefill(self, request: ModelRequest) -> None:
        self._message_hashes[request.cache_key] = [hash(message) for message in request.messages]

    def release_cache(self, cache_key: str) -> None:
        self._message_hashes.pop(cache_key, None)
        if self._active_request and self._active_request.cache_key == cache_key:
            self._active_request = None

    def clear_active_request(self) -> None:
        self._active_request = None

    async def _prefill_prompt(self, request: ModelRequest) -> TokenUsage:
        messages = (*request.messages, ModelMessage("user", "."))
        response = await self._send_request(replace(request, messages=messages, max_tokens=1, max_thinking_tokens=0))
        return response.usage

    def _count_cached_messages(self, request: ModelRequest) -> int:
        """Return how many leading messages `request` shares with the last prefilled prompt of its cache key."""
        cached_count = 0
        for cached_hash, message in zip(
            self._message_hashes.get(request.cache_key, ()), request.messages, strict=False
        ):
            if cached_hash != hash(message):
                break
            cached_count += 1
        return cached_count

    def _iter_batch_ends(self, request: ModelRequest, max_batch_tokens: float) -> Iterator[int]:
        """Yield the end index in `request.messages` of every batch except the last.

        A batch ends before a user turn, because every chat template accepts a prompt that is truncated there.
        """
        messages = request.messages
        start = self._count_cached_messages(request)
        end = start
        for index in range(start + 1, len(messages) + 1):
            is_boundary = index == len(messages) or (
                messages[index].role == "user" and messages[index - 1].role != "user"
            )
            if not is_boundary:
                continue
            batch_bytes = sum(len(message.text.encode(errors="replace")) for message in messages[start:index])
            if batch_bytes / BYTES_PER_TOKEN > max_batch_tokens and end > start:
                yield end
                start = end
            end = index
