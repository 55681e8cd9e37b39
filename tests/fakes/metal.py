"""A cost model of prefill for Qwen 3.6 35B-A3B on an M4 Pro. It is derived from published figures, not measured."""

MIN_BATCHED_KERNEL_TOKENS = 128  # MLX uses its batched expert kernel for steps of at least this size.
COST_DOUBLING_OFFSET = 44_000  # At this offset, attention doubles the cost of a token.
MAX_PREFILL_STEP_TOKENS = 2048


def estimate_step_seconds(offset, token_count):
    if token_count >= MIN_BATCHED_KERNEL_TOKENS:
        overhead_seconds = 0.17
        seconds_per_token = 0.00095
    else:
        overhead_seconds = 0.015
        seconds_per_token = 0.0023
    return overhead_seconds + token_count * seconds_per_token * (1 + offset / COST_DOUBLING_OFFSET)


def simulate_prefill(throughput, prompt_length):
    """Return the duration in seconds of each prefill step, with step sizes chosen by the estimator `throughput`."""
    offset = 0
    step_durations = []
    while offset < prompt_length:
        token_count = min(throughput.get_prefill_step_size(offset), MAX_PREFILL_STEP_TOKENS, prompt_length - offset)
        elapsed_seconds = estimate_step_seconds(offset, token_count)
        throughput.record_prefill(offset, token_count, elapsed_seconds)
        step_durations.append(elapsed_seconds)
        offset += token_count
    return step_durations
