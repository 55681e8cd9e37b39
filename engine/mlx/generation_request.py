"""The decode loop of a request, with pipelined and speculative forward passes."""

import time
from collections.abc import Callable

import mlx.core as mx
import numpy as np

from engine.mlx.cache_pool import CachePool
from engine.mlx.generation import GenerationState
from engine.mlx.prompt_cache import PromptCache
from engine.mlx.requests import ActiveRequest, Submission
from engine.mlx.speculative import MAX_DRAFT_TOKENS, PromptLookupDrafter
from engine.mlx.throughput import ThroughputEstimator
from engine.model import ModelResponse, PartialText, PartialToolCalls, PrefillProgress, Priority, TokenUsage

MAX_DECODE_TOKENS_PER_SLICE = 128
# Until there is text to stream, at most this many tokens get a time slice each, to shorten the time to the first text.
MAX_SINGLE_TOKEN_SLICES = 4
DRAFT_OVERHEAD_PASSES = 0.5  # Forward passes lost per draft, because verification disables async_eval pipelining.


class GenerationRequest(ActiveRequest):
    """Prefills the uncached part of a prompt, then decodes the response."""

    def __init__(
        self,
        submission: Submission,
        pool: CachePool,
        throughput: ThroughputEstimator,
        generation: GenerationState,
        sampler: Callable[[mx.array], mx.array],
    ) -> None:
        super().__init__(submission, pool, throughput)
        self._generation = generation
        self._sampler = sampler
        # The prompt of a tool round or a retry matches this one up to its last token.
        self._snapshot_positions |= {len(self._tokens) - 1}
        self._drafter = PromptLookupDrafter(submission.prompt.tokens)
        # The cost of a draft is measured against the mean duration of the non-speculative passes.
        self._baseline_pass_count = 0
        self._baseline_seconds = 0.0
        self._streamed_text = ""

    @property
    def required_bytes(self) -> int:
        token_count = len(self.submission.prompt.tokens) + self._generation.max_tokens + MAX_DECODE_TOKENS_PER_SLICE
        return self._pool.get_required_bytes(token_count)

    def run_slice(self, deadline: float) -> ModelResponse | None:
        cache = self._pool.get_or_create(self.pool_key)
        prefill_end = len(self._tokens) - 1  # The last token goes to a decode pass, which needs its logits.
        capacity = len(self._tokens) + MAX_DECODE_TOKENS_PER_SLICE
        if not self._acquire_cache(cache, prefill_end, capacity, deadline) or time.monotonic() > deadline:
            return None
        prompt_length = len(self.submission.prompt.tokens)
        if not cache.is_evaluated or len(cache) < max(prompt_length - 1, prefill_end - MAX_DRAFT_TOKENS - 1):
            self._advance_prefill(cache, prefill_end, deadline)
            if cache.is_evaluated and not self._generation.tokens:
                total_tokens = self._prefilled_count + prefill_end - len(cache)
                self.submission.on_event(PrefillProgress(self._prefilled_count, total_tokens))
            return None
        self._decode_slice(cache, deadline)
        if self._generation.finish_reason:
            cached_count = max(0, prompt_length - 1 - self._prefilled_count)
            usage = TokenUsage(prompt_length, cached_count, self._generation.sampled_count)
            return self._generation.build_response(usage)
        self._emit_partial_output()
        return None

    def _emit_partial_output(self) -> None:
        text = self._generation.get_partial_text()
        if text != self._streamed_text:
            self._streamed_text = text
            self.submission.on_event(PartialText(text))
        if self.priority == Priority.BACKGROUND:
            tool_calls = self._generation.build_response(TokenUsage()).tool_calls
            if tool_calls:
                self.submission.on_event(PartialToolCalls(tuple(call for call in tool_calls if not call.error)))

    def _decode_slice(self, cache: PromptCache, deadline: float) -> None:
        generation = self._generation
        started_at = time.monotonic()
        initial_count = generation.sampled_count
        is_streaming = bool(self._streamed_text) or initial_count >= MAX_SINGLE_TOKEN_SLICES
        slice_limit = MAX_DECODE_TOKENS_PER_SLICE if is_streaming else 1
        target_count = initial_count + slice_limit
        can_continue = True
        while can_continue:
            max_tokens = min(target_count - generation.sampled_count, generation.remaining_tokens)
            # After a rejected draft, the cache lags behind the accepted tokens for one forward pass.
            is_cache_current = len(cache) == len(self._tokens) - 1
            draft = self._propose_draft()[: max(0, max_tokens - 1)] if is_cache_current else []
            if draft:
                can_continue = self._verify_draft(cache, draft)
            else:
                can_continue = self._decode_pipelined(cache, max_tokens, deadline)
            is_within_limits = generation.sampled_count < target_count and generation.remaining_tokens > 0
            can_continue = can_continue and is_within_limits and time.monotonic() < deadline
        self._throughput.record_decode(generation.sampled_count - initial_count, time.monotonic() - started_at)
        generation.enforce_limits()
        self._sync_tokens()
        if cache.get_common_prefix_length(self._tokens[:-1]) < len(cache):
            # The cache holds a token that is not part of the output, so the next slice must restore it.
            cache.owner_request = None

    def _decode_pipelined(self, cache: PromptCache, max_tokens: int, deadline: float) -> bool:
        """Decode one token per forward pass until a draft is available. Return False after an EOS token."""
        started_at = time.monotonic()
        input_tokens = self._tokens[len(cache) :].tolist()
        token = self._enqueue_forward_pass(cache, mx.array(input_tokens))
        pass_count = 1
        has_draft = False
        while True:
            # The next pass is enqueued before the current token is known, so that the GPU never waits for Python.
            next_token = None
            if pass_count < max_tokens and not has_draft and time.monotonic() < deadline:
                next_token = self._enqueue_forward_pass(cache, token[None])
            token_id = int(token.item())  # type: ignore[arg-type]
            can_continue = self._generation.add_token(token_id)
            if next_token is None:
                break
            input_tokens.append(token_id)
            pass_count += 1
            if not can_continue:
                break
            token = next_token
            has_draft = bool(self._propose_draft())
        cache.record_tokens(np.array(input_tokens, np.int32))
        self._sync_tokens()
        self._baseline_pass_count += pass_count
        self._baseline_seconds += time.monotonic() - started_at
        budget = self._throughput.speculation_budget
        budget.add_passes(pass_count * budget.REFILL_PER_PASS)
        return can_continue

    def _verify_draft(self, cache: PromptCache, draft: list[int]) -> bool:
        """Score `draft` in one forward pass, and accept the prefix that the sampler agrees with plus one token.

        Return False after an EOS token.
        """
        started_at = time.monotonic()
        initial_count = self._generation.sampled_count
        input_tokens = np.array([self._tokens[-1], *draft], np.int32)
        cache.take_snapshot()
        for logits, draft_token in zip(cache.compute_logits(mx.array(input_tokens)), [*draft, None], strict=True):
            token_id = int(self._sampler(logits).item())  # type: ignore[arg-type]
            can_continue = self._generation.add_token(token_id)
            if token_id != draft_token or not can_continue:
                break
        cache.record_tokens(input_tokens)
        self._sync_tokens()
        # After a rejection, a recurrent state rolls back to the snapshot. The next pass replays the accepted tokens.
        cache.restore_to(cache.get_reusable_length(self._tokens[:-1]))
        cache.retain_snapshots(self._snapshot_positions)
        replay_fraction = (len(self._tokens) - 1 - len(cache)) / len(input_tokens)
        cost_seconds = (time.monotonic() - started_at) * (1 + replay_fraction)
        cost_passes = cost_seconds * self._baseline_pass_count / self._baseline_seconds
        accepted_count = self._generation.sampled_count - initial_count
        self._throughput.speculation_budget.add_passes(accepted_count - cost_passes - DRAFT_OVERHEAD_PASSES)
        return can_continue

    def _enqueue_forward_pass(self, cache: PromptCache, tokens: mx.array) -> mx.array:
        """Start an asynchronous forward pass over `tokens`, and return the lazily sampled next token."""
        next_token = self._sampler(cache.compute_logits(tokens)[-1])
        mx.async_eval(next_token)  # type: ignore[no-untyped-call]
        return next_token

    def _propose_draft(self) -> list[int]:
        if not self._throughput.speculation_budget.is_available:
            return []
        return self._drafter.draft_tokens(self._generation.tokens)

    def _sync_tokens(self) -> None:
        """Set the request's tokens to the prompt followed by the output so far."""
        self._tokens = np.concatenate([self.submission.prompt.tokens, np.array(self._generation.tokens, np.int32)])
