import pytest

from engine.mlx.throughput import ThroughputEstimator
from tests.fakes.metal import estimate_step_seconds, simulate_prefill


@pytest.fixture
def throughput():
    """Return an estimator that has recorded only the calibration prefill at startup."""
    estimator = ThroughputEstimator()
    estimator.record_prefill(0, 80, estimate_step_seconds(0, 80))
    return estimator


def test_long_metal_prefill_is_nearly_as_fast_as_2048_token_steps(throughput):
    step_durations = simulate_prefill(throughput, 32_768)
    baseline_seconds = sum(estimate_step_seconds(offset, 2048) for offset in range(0, 32_768, 2048))
    assert baseline_seconds / sum(step_durations) >= 0.9
    assert max(step_durations) < 1.25


@pytest.mark.parametrize("offset", [1000, 8192, 100_000])
def test_step_size_ignores_one_slow_step_and_shrinks_after_two(throughput, offset):
    simulate_prefill(throughput, 8192)
    step_size = throughput.get_prefill_step_size(offset)
    slow_step_seconds = estimate_step_seconds(offset, step_size) + 3
    throughput.record_prefill(offset, step_size, slow_step_seconds)
    assert throughput.get_prefill_step_size(offset) == step_size
    throughput.record_prefill(offset, step_size, slow_step_seconds)
    assert throughput.get_prefill_step_size(offset) < step_size / 2


def test_short_prefills_on_idle_gpu_do_not_shrink_step_size(throughput):
    simulate_prefill(throughput, 4096)
    step_size = throughput.get_prefill_step_size(4096)
    for token_count in (5, 40, 400, 130, 500):
        throughput.record_prefill(4096, token_count, estimate_step_seconds(4096, token_count) + 0.3)
    assert throughput.get_prefill_step_size(4096) == step_size
