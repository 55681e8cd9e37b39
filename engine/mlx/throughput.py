"""Throughput measurements, which determine the prefill step size and predict the duration of a prefill."""

from collections import deque

from engine.mlx.speculative import SpeculationBudget

TIME_SLICE_SECONDS = 0.25
# On Metal, a prefill step has a fixed overhead of about 0.17 s, and steps under 128 tokens are slower still. Steps are
# therefore longer than a time slice, and pause between groups of layers.
PREFILL_STEP_SECONDS = 1.2
MIN_PREFILL_STEP_TOKENS = 8
# A token at this offset costs about twice as much as the first. This only serves to extrapolate to unmeasured offsets.
COST_DOUBLING_OFFSET = 44_000
_OFFSET_RESOLUTION_TOKENS = 2048
_SMOOTHING_FACTOR = 0.4  # This is the weight of the newest sample in the moving average of `generation_tps`.


class ThroughputEstimator:
    """Tracks the time per token at each prompt offset. The engine thread updates it, and any thread may read it."""

    def __init__(self) -> None:
        # Costs are in seconds per token, normalized to offset 0.
        self._cost_by_bucket: dict[int, float] = {}
        self._recent_costs_by_bucket: dict[int, deque[float]] = {}
        self.prompt_tps = 0.0
        self.generation_tps = 0.0
        self.speculation_budget = SpeculationBudget()

    def record_prefill(self, offset: int, token_count: int, elapsed_seconds: float) -> None:
        measured_cost = elapsed_seconds / token_count
        cost_factor = _get_cost_factor(offset)
        prior_costs = []
        if self._cost_by_bucket:
            estimated_cost = self._estimate_token_cost(offset)
            if elapsed_seconds < PREFILL_STEP_SECONDS and measured_cost > estimated_cost:
                return  # A short step is partly fixed overhead, so it may raise the throughput but not lower it.
            prior_costs.append(estimated_cost / cost_factor)
        bucket = _get_bucket(offset)
        recent_costs = self._recent_costs_by_bucket.setdefault(bucket, deque(prior_costs, maxlen=2))
        recent_costs.append(measured_cost / cost_factor)
        self._cost_by_bucket[bucket] = min(recent_costs)  # An idle GPU stalls once, so a single slow step is ignored.
        self.prompt_tps = 1 / self._estimate_token_cost(offset)

    def record_decode(self, token_count: int, elapsed_seconds: float) -> None:
        measured_tps = token_count / elapsed_seconds
        weight = _SMOOTHING_FACTOR if self.generation_tps else 1
        self.generation_tps += (measured_tps - self.generation_tps) * weight

    def get_prefill_step_size(self, offset: int) -> int:
        """Return the number of tokens to prefill in one forward pass at `offset`."""
        return max(MIN_PREFILL_STEP_TOKENS, int(PREFILL_STEP_SECONDS / self._estimate_token_cost(offset)))

    def estimate_prefill_seconds(self, start: int, end: int) -> float:
        return sum(
            min(_OFFSET_RESOLUTION_TOKENS, end - offset) * self._estimate_token_cost(offset)
            for offset in range(start, end, _OFFSET_RESOLUTION_TOKENS)
        )

    def _estimate_token_cost(self, offset: int) -> float:
        """Return the seconds per token at `offset`, extrapolated from the nearest measured bucket."""
        nearest_bucket = min(list(self._cost_by_bucket), key=lambda bucket: abs(bucket - _get_bucket(offset)))
        return self._cost_by_bucket[nearest_bucket] * _get_cost_factor(offset)


def _get_bucket(offset: int) -> int:
    """Return the index of the base-2 logarithmic bucket that contains `offset`."""
    return (offset // _OFFSET_RESOLUTION_TOKENS).bit_length()


def _get_cost_factor(offset: int) -> float:
    """Return the modelled cost of a token at `offset`, relative to the first token."""
    return 1 + offset / COST_DOUBLING_OFFSET
