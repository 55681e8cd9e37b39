"""Token sampling with temperature, top-k, top-p and a presence penalty."""

import secrets

import mlx.core as mx

from engine.model import SamplingParams

_TOP_K_BLOCK_SIZE = 64


class Sampler:
    """Samples the tokens of one response. Results are lazy, so that the next forward pass can be enqueued early."""

    def __init__(self, params: SamplingParams) -> None:
        self._params = params
        # The presence penalty covers the whole response, as the model card intends.
        self._penalties: mx.array | None = None

    def __call__(self, logits: mx.array) -> mx.array:
        presence_penalty = self._params.presence_penalty
        if not presence_penalty:
            return self._sample_token(logits)
        penalties = mx.zeros(logits.shape) if self._penalties is None else self._penalties
        token = self._sample_token(logits - penalties)
        penalties[token] = presence_penalty
        self._penalties = penalties
        return token

    def _sample_token(self, logits: mx.array) -> mx.array:
        params = self._params
        if not params.temperature:
            return mx.argmax(logits)
        candidate_count = params.top_k if params.top_k and params.top_k > 0 else logits.size
        candidates = select_top_k(logits, candidate_count)
        scores = logits[candidates].astype(mx.float32) / params.temperature
        if params.top_p is not None:
            is_in_nucleus = mx.cumsum(mx.softmax(scores), inclusive=False) <= params.top_p
            scores = mx.where(is_in_nucleus, scores, -mx.inf)
        return candidates[mx.random.categorical(scores, key=mx.random.key(secrets.randbits(63)))]


def select_top_k(logits: mx.array, count: int) -> mx.array:
    """Return the indices of the `count` largest logits, in descending order of logit.

    All of them lie in the `count` blocks with the largest maxima, so the other blocks need no sorting.
    """
    count = min(count, logits.size)
    padding = -logits.size % _TOP_K_BLOCK_SIZE
    if padding:
        logits = mx.pad(logits, (0, padding), constant_values=-mx.inf)
    blocks = logits.reshape(-1, _TOP_K_BLOCK_SIZE)
    block_indices = _argsort_top_k(blocks.max(axis=1), count)
    indices = _argsort_top_k(blocks[block_indices].reshape(-1), count)
    return block_indices[indices // _TOP_K_BLOCK_SIZE] * _TOP_K_BLOCK_SIZE + indices % _TOP_K_BLOCK_SIZE


def _argsort_top_k(scores: mx.array, count: int) -> mx.array:
    return mx.argsort(-scores)[:count]
