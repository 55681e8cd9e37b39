"""A chunked gated delta rule for Qwen's recurrent layers. Without Metal, mlx-lm processes one token at a time.

Each token updates the state as S = g·S + u·kᵀ, with the correction u = β·(v − g·S·k), and outputs S·q. The corrections
within a chunk depend only on its initial state and on each other, so one triangular system yields all of them, and a
chunk takes only a few matrix products.
"""

import mlx.core as mx
from mlx_lm.models import gated_delta

CHUNK_TOKENS = 32
MIN_CHUNKED_TOKENS = 8  # The sequential implementation is faster for shorter inputs.
MIN_GATE = 1e-12  # Gates are clamped to this value, so that their logarithm is finite.

compute_sequential_delta_rule = gated_delta.gated_delta_ops


def enable_chunked_prefill() -> None:
    """Patch mlx-lm for every model in this process. Do not call this on Metal, which has no matrix inversion."""
    gated_delta.gated_delta_ops = compute_chunked_delta_rule


def compute_chunked_delta_rule(
    q: mx.array, k: mx.array, v: mx.array, g: mx.array, beta: mx.array, state: mx.array, mask: mx.array | None = None
) -> tuple[mx.array, mx.array]:
    """Return the outputs and the final state. The leading axes of `q` to `beta` are (batch, token, head)."""
    batch_size, token_count, head_count, head_dim = v.shape
    has_per_dimension_gates = g.ndim > 3  # Models other than Qwen have these.
    if token_count < MIN_CHUNKED_TOKENS or has_per_dimension_gates:
        return compute_sequential_delta_rule(q, k, v, g, beta, state, mask)  # type: ignore[no-any-return]
    output_dtype = q.dtype
    log_g = mx.log(mx.maximum(g, MIN_GATE))
    if mask is not None:
        log_g = log_g * mask[..., None]
        beta = beta * mask[..., None]
    q, k = (mx.repeat(array, head_count // array.shape[2], axis=2) for array in (q, k))
    q, k, v, log_g, beta = map(_split_into_chunks, (q, k, v, log_g[..., None], beta[..., None]))

    # `decay` applies to the chunk's initial state at each token, and `pairwise_decay` to a correction at a later token.
    log_decay = mx.cumsum(log_g, axis=-2)
    decay = mx.exp(log_decay)
    pairwise_decay = mx.tril(mx.exp(mx.tril(log_decay - _transpose_matrices(log_decay))))
    coupling = mx.tril(beta * pairwise_decay * (k @ _transpose_matrices(k)), -1)
    inverse = mx.linalg.tri_inv(mx.eye(CHUNK_TOKENS) + coupling)
    value_terms = inverse @ (beta * v)
    state_coefficients = inverse @ (beta * decay * k)
    decayed_keys = _transpose_matrices(pairwise_decay[..., -1:, :]) * k

    initial_states = []
    corrections = []
    for index in range(len(q)):
        initial_states.append(_transpose_matrices(state))
        corrections.append(value_terms[index] - state_coefficients[index] @ initial_states[-1])
        state = decay[index, ..., -1:, :] * state + _transpose_matrices(corrections[-1]) @ decayed_keys[index]
    inter_chunk_outputs = (decay * q) @ mx.stack(initial_states)
    intra_chunk_outputs = (pairwise_decay * (q @ _transpose_matrices(k))) @ mx.stack(corrections)
    outputs = inter_chunk_outputs + intra_chunk_outputs
    outputs = outputs.transpose(1, 0, 3, 2, 4).reshape(batch_size, -1, head_count, head_dim)
    return outputs[:, :token_count].astype(output_dtype), state


def _split_into_chunks(array: mx.array) -> mx.array:
    """Reshape to the axes (chunk, batch, head, token, dimension). The zero padding does not change the state."""
    batch_size, token_count, head_count, head_dim = array.shape
    padded_array = mx.pad(array.astype(mx.float32), [(0, 0), (0, -token_count % CHUNK_TOKENS), (0, 0), (0, 0)])
    return padded_array.reshape(batch_size, -1, CHUNK_TOKENS, head_count, head_dim).transpose(1, 0, 3, 2, 4)


def _transpose_matrices(array: mx.array) -> mx.array:
    return array.swapaxes(-1, -2)
