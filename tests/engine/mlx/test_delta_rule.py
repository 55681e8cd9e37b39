import mlx.core as mx
import numpy as np
import pytest

from engine.mlx.delta_rule import CHUNK_TOKENS, compute_chunked_delta_rule, compute_sequential_delta_rule

TOKEN_COUNTS = [1, 9, CHUNK_TOKENS, CHUNK_TOKENS + 1, 3 * CHUNK_TOKENS - 1, 150]


@pytest.mark.parametrize("seed", range(12))
def test_chunked_delta_rule_matches_sequential(seed):
    """The inputs include repeated keys, gates of 0 and 1, and left-padded rows as in a server's batch."""
    rng = np.random.default_rng(seed)
    batch_size = 1 + seed % 2
    token_count = TOKEN_COUNTS[seed // 2]
    q, k = rng.normal(size=(2, batch_size, token_count, 2, 16))
    k[:, token_count // 2 :] = k[:, -1:]
    q /= np.linalg.norm(q, axis=-1, keepdims=True)
    k /= np.linalg.norm(k, axis=-1, keepdims=True)
    g = rng.choice([0, 1e-20, 0.5, 0.999, 1], (batch_size, token_count, 4), p=[0.01, 0.01, 0.08, 0.6, 0.3])
    v = rng.normal(size=(batch_size, token_count, 4, 8))
    beta = rng.random(g.shape)
    initial_state = rng.normal(size=(batch_size, 4, 8, 16))
    inputs = [mx.array(array, mx.float32) for array in (q, k, v, g, beta, initial_state)]
    is_unpadded = np.arange(token_count) >= np.array([[0], [token_count // 3]])[:batch_size]
    mask = mx.array(is_unpadded) if batch_size > 1 else None

    outputs, state = compute_chunked_delta_rule(*inputs, mask)
    expected_outputs, expected_state = compute_sequential_delta_rule(*inputs, mask)
    np.testing.assert_allclose(np.array(outputs)[is_unpadded], np.array(expected_outputs)[is_unpadded], atol=1e-4)
    np.testing.assert_allclose(np.array(state), np.array(expected_state), atol=1e-4)
