"""The requests that the scheduler runs, one time slice per call.

A request owns only its tokens. Between two slices, its cache may be changed by another request, evicted, or erased by
/forget, so each slice resumes from the longest prefix that is still cached.
"""

import time
from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import dataclass

from engine.mlx.cache_pool import CachePool
from engine.mlx.prompt_cache import PromptCache
from engine.mlx.template import TokenizedPrompt
from engine.mlx.throughput import ThroughputEstimator
from engine.mlx.vision.encoder import ImageEmbeddings, ImageEncodingState
from engine.model import EventCallback, ModelRequest, ModelResponse


@dataclass
class _PrefillStep:
    """One forward pass of a prefill, whose evaluation may span several time slices."""

    offset: int
    token_count: int
    elapsed_seconds: float = 0


@dataclass(frozen=True)
class Submission:
    """A tokenized request, with its callbacks to the event loop."""

    request: ModelRequest
    prompt: TokenizedPrompt
    on_event: EventCallback
    is_erased: Callable[[], bool]  # Returns whether the tenant's caches were erased after the request was submitted.


class ActiveRequest:
    """A request in the scheduler's queue, with its progress."""

    def __init__(self, submission: Submission, pool: CachePool, throughput: ThroughputEstimator) -> None:
        self.submission = submission
        self._pool = pool
        self._throughput = throughput
        self.pool_key = (submission.request.tenant, submission.request.cache_key)
        self.priority = submission.request.priority
        self.result: Future[ModelResponse] = Future()
        self.served_seconds = 0.0  # This is the time that the engine thread has spent on the request.
        self._tokens = submission.prompt.tokens
        self._snapshot_positions = submission.prompt.snapshot_positions
        self._prefilled_count = 0
        self._prefill_step: _PrefillStep | None = None
        self._image_encoding = ImageEncodingState(submission.request.tenant, submission.is_erased)

    @property
    def required_bytes(self) -> int:
        """The maximum memory that the request's cache may use."""
        return self._pool.get_required_bytes(len(self.submission.prompt.tokens) + self._pool.headroom_tokens)

    def run_slice(self, deadline: float) -> ModelResponse | None:
        """Run until approximately `deadline` at most. Return the response if the request is finished, else None."""
        raise NotImplementedError

    def _acquire_cache(self, cache: PromptCache, end: int, capacity: int, deadline: float) -> bool:
        """Restore `cache` to a prefix of the request's first `end` tokens, and reserve `capacity` tokens in it.

        Return False if that needs another time slice.
        """
        if cache.owner_request is not self:
            cache.owner_request = None
            self._prefill_step = None
            cache.persistent_positions = (
                () if self.submission.is_erased() else self.submission.prompt.snapshot_positions
            )
            if not self._pool.restore_best_prefix(cache, self._tokens[:end], capacity, deadline):
                return False
            cache.owner_request = self
            cache.is_dirty = True
            cache.retain_snapshots(self._snapshot_positions)
            self._take_snapshot_if_due(cache)
        self._pool.reserve_capacity(cache, capacity, deadline)
        return True

    def _advance_prefill(self, cache: PromptCache, end: int, deadline: float) -> None:
        """Continue the pending prefill step, or start the next step towards position `end`."""
        started_at = time.monotonic()
        if cache.is_evaluated:
            offset = len(cache)
            step_end = self._get_step_end(offset, end)
            image_embeddings = self._encode_images(cache, step_end)
            if image_embeddings is None:
                return
            started_at = time.monotonic()  # Exclude the vision tower's time from the prefill throughput.
            cache.prefill_tokens(self._tokens[offset:step_end], image_embeddings)
            self._prefill_step = _PrefillStep(offset, step_end - offset)
            self._prefilled_count += step_end - offset
            self._take_snapshot_if_due(cache)
        cache.evaluate_pending(deadline)
        step = self._prefill_step
        if step and cache.owner_request is self:
            step.elapsed_seconds += time.monotonic() - started_at
            if cache.is_evaluated:
                self._throughput.record_prefill(step.offset, step.token_count, step.elapsed_seconds)
                self._prefill_step = None

    def _get_step_end(self, offset: int, end: int) -> int:
        """Return the end of the prefill step that starts at `offset`. A step never crosses a snapshot position."""
        max_step_size = self._pool.plan.get_max_prefill_step_size(offset)
        step_size = min(self._throughput.get_prefill_step_size(offset), max_step_size)
        later_snapshot_positions = [position for position in self._snapshot_positions if position > offset]
        return min(end, offset + step_size, *later_snapshot_positions)

    def _encode_images(self, cache: PromptCache, step_end: int) -> ImageEmbeddings | None:
        """Return the embeddings of the images between the cache's end and `step_end`, or None if more work remains."""
        encoder = cache.loaded_model.vision_encoder
        if not encoder:
            return {}
        spans = [span for span in self.submission.prompt.images if span.start < step_end and span.end > len(cache)]
        return self._image_encoding.advance_encoding(encoder, spans)

    def _take_snapshot_if_due(self, cache: PromptCache) -> None:
        if len(cache) in self._snapshot_positions:
            cache.take_snapshot()


class CacheWarmRequest(ActiveRequest):
    """Prefills a prompt into its cache and saves the cache to disk."""

    def run_slice(self, deadline: float) -> ModelResponse | None:
        cache = self._pool.get_or_create(self.pool_key)
        end = len(self._tokens)
        if self.submission.is_erased() or not end:
            return ModelResponse("")
        # A later turn may already have extended the cache, and restoring it to `end` would discard that turn's tokens.
        is_warm = cache.get_reusable_length(self._tokens) == end and end in cache.snapshots
        if not cache.is_evaluated:
            self._advance_prefill(cache, end, deadline)
        elif cache.is_dirty and (is_warm or cache.owner_request is self):
            self._pool.disk_cache.save_cache(cache, deadline)
        elif is_warm:
            return ModelResponse("")
        elif self._acquire_cache(cache, end, end + self._pool.headroom_tokens, deadline) and len(cache) < end:
            self._advance_prefill(cache, end, deadline)
        return None
