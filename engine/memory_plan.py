"""Allocation of a machine's memory among model weights, prompt caches and prefill scratch space."""

from bisect import bisect_right
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from engine.model import ModelError

GIB = 2**30
SNAPSHOT_INTERVAL_TOKENS = 16_384
TURN_SNAPSHOT_COUNT = 3  # These are at the start of the last two turns and of the next one.
EXTRA_STATE_COUNT = 3  # These are the snapshots after the system prompt and before the response, and the live state.
MIN_CONTEXT_WINDOW = 2048
CONTEXT_WINDOW_ALIGNMENT = 1024  # A context window that memory limits is rounded down to a multiple of this.
MAX_PREFILL_STEP_TOKENS = 2048
CONCURRENT_WINDOW_FACTOR = 1.5  # The next context segment is prefilled while the full one is still in use.
MAX_IMAGE_TOKENS = 1024  # This corresponds to one megapixel.
MAX_CACHED_IMAGES = 16  # The embeddings of this many images stay in memory, which is more than one album.
MAX_USABLE_MEMORY_PERCENT = 74
MIN_RESERVED_MEMORY_BYTES = 6 * GIB
MAX_PREFILL_SCRATCH_BYTES = 2 * GIB
FLOAT32_BYTES = 4


@dataclass(frozen=True)
class ModelFootprint:
    """The memory requirements of a model."""

    weight_bytes: int
    kv_bytes_per_token: int
    snapshot_bytes: int  # A snapshot is one copy of the recurrent state.
    attention_score_bytes: int  # Attention needs this much scratch space per pair of query and key tokens.
    context_window: int
    tower_scratch_bytes: int = 0  # One block of the vision tower needs this much for the largest image.
    image_cache_bytes: int = 0

    @classmethod
    def from_config(cls, config: Mapping[str, Any], weight_bytes: int, dtype_bytes: int = 2) -> ModelFootprint:
        """Compute the footprint from a `config.json`. `dtype_bytes` is the size of one activation element."""
        text_config = config.get("text_config", config)
        layer_count = text_config["num_hidden_layers"]
        head_count = text_config["num_attention_heads"]
        attention_layer_count = layer_count // text_config.get("full_attention_interval", 1)
        head_dim = text_config.get("head_dim") or text_config["hidden_size"] // head_count
        kv_dim = text_config.get("num_key_value_heads", head_count) * head_dim

        snapshot_bytes = 0
        if attention_layer_count < layer_count:
            recurrent_layer_count = layer_count - attention_layer_count
            snapshot_bytes = recurrent_layer_count * _get_recurrent_state_bytes(text_config, dtype_bytes)

        tower_scratch_bytes = 0
        image_cache_bytes = 0
        if has_vision_tower(config):
            vision_config = config["vision_config"]
            tower_scratch_bytes = _count_tower_scratch_elements(vision_config) * dtype_bytes
            image_cache_bytes = MAX_CACHED_IMAGES * MAX_IMAGE_TOKENS * vision_config["out_hidden_size"] * dtype_bytes

        return cls(
            weight_bytes=weight_bytes,
            kv_bytes_per_token=2 * attention_layer_count * kv_dim * dtype_bytes,
            snapshot_bytes=snapshot_bytes,
            attention_score_bytes=head_count * dtype_bytes,
            context_window=text_config["max_position_embeddings"],
            tower_scratch_bytes=tower_scratch_bytes,
            image_cache_bytes=image_cache_bytes,
        )

    def get_cache_bytes(self, token_count: int) -> int:
        """Return the size of a prompt cache with a capacity of `token_count`, including all of its snapshots."""
        snapshot_count = token_count // SNAPSHOT_INTERVAL_TOKENS + TURN_SNAPSHOT_COUNT + EXTRA_STATE_COUNT
        return token_count * self.kv_bytes_per_token + snapshot_count * self.snapshot_bytes


def has_vision_tower(config: Mapping[str, Any]) -> bool:
    """Return whether `config` describes a vision tower that the engine supports."""
    return config.get("model_type") in ("qwen3_5", "qwen3_5_moe") and bool(config.get("vision_config"))


def _count_tower_scratch_elements(vision_config: Mapping[str, Any]) -> int:
    """Return the peak number of activation elements in one vision block, including attention scores."""
    patch_count = MAX_IMAGE_TOKENS * vision_config["spatial_merge_size"] ** 2
    scores_per_patch = vision_config["num_heads"] * patch_count
    activations_per_patch = 3 * vision_config["intermediate_size"] + 24 * vision_config["hidden_size"]
    return int(patch_count * (scores_per_patch + activations_per_patch))


def _get_recurrent_state_bytes(text_config: Mapping[str, Any], dtype_bytes: int) -> int:
    """Return the state size of one linear attention layer. Its state matrix is float32 whatever the model's dtype."""
    key_dim = text_config["linear_num_key_heads"] * text_config["linear_key_head_dim"]
    value_dim = text_config["linear_num_value_heads"] * text_config["linear_value_head_dim"]
    convolution_bytes = (text_config["linear_conv_kernel_dim"] - 1) * (2 * key_dim + value_dim) * dtype_bytes
    matrix_bytes = value_dim * text_config["linear_key_head_dim"] * FLOAT32_BYTES
    return int(convolution_bytes + matrix_bytes)


@dataclass(frozen=True)
class MemoryPlan:
    """The context window and the memory budgets of one model on one machine."""

    footprint: ModelFootprint
    context_window: int
    cache_budget_bytes: int  # All prompt caches and snapshots share this budget.
    scratch_bytes: int  # One prefill step, or one block of the vision tower, may use this much.
    buffer_cache_bytes: int  # MLX may retain this much in freed buffers for reuse.

    def get_max_prefill_step_size(self, offset: int) -> int:
        """Return the largest prefill step, in tokens, whose attention scores fit in scratch space at `offset`."""
        score_bytes_per_token = self.footprint.attention_score_bytes * (offset + MAX_PREFILL_STEP_TOKENS)
        return max(1, min(MAX_PREFILL_STEP_TOKENS, self.scratch_bytes // score_bytes_per_token))


def get_usable_memory_bytes(memory_bytes: int, working_set_bytes: int | None = None) -> int:
    """Return the memory that the model may use, which is at most the GPU's `working_set_bytes`.

    The system, the daemon and its worker need about a quarter and at least 6 GiB, but never get more than half.
    """
    unreserved_bytes = min(memory_bytes * MAX_USABLE_MEMORY_PERCENT // 100, memory_bytes - MIN_RESERVED_MEMORY_BYTES)
    return min(working_set_bytes or memory_bytes, max(memory_bytes // 2, unreserved_bytes))


def build_memory_plan(
    footprint: ModelFootprint,
    memory_bytes: int,
    context_window: int | None = None,
    cache_budget_bytes: int | None = None,
    working_set_bytes: int | None = None,
) -> MemoryPlan:
    """Return a plan that reduces the requested `context_window` and `cache_budget_bytes` until they fit in memory.

    Raise ModelError if the smallest context window does not fit in `memory_bytes` or the GPU's `working_set_bytes`.
    """
    usable_bytes = get_usable_memory_bytes(memory_bytes, working_set_bytes)
    prefill_scratch_bytes = min(MAX_PREFILL_SCRATCH_BYTES, usable_bytes // 12)
    scratch_bytes = max(prefill_scratch_bytes, footprint.tower_scratch_bytes)
    buffer_cache_bytes = scratch_bytes // 2
    fixed_bytes = footprint.weight_bytes + footprint.image_cache_bytes + scratch_bytes + buffer_cache_bytes
    available_bytes = usable_bytes - fixed_bytes

    requested_budget_bytes = cache_budget_bytes or 2 * footprint.get_cache_bytes(footprint.context_window)
    budget_bytes = min(available_bytes, requested_budget_bytes)
    max_cache_bytes = min(budget_bytes, int(available_bytes / CONCURRENT_WINDOW_FACTOR))

    requested_window = min(context_window or footprint.context_window, footprint.context_window)
    max_window = bisect_right(range(1, requested_window + 1), max_cache_bytes, key=footprint.get_cache_bytes)
    if max_window >= min(requested_window, MIN_CONTEXT_WINDOW):
        if max_window != requested_window:
            max_window = max_window // CONTEXT_WINDOW_ALIGNMENT * CONTEXT_WINDOW_ALIGNMENT
        return MemoryPlan(footprint, max_window, budget_bytes, scratch_bytes, buffer_cache_bytes)

    if max_cache_bytes == cache_budget_bytes:
        raise ModelError("PINYON_CACHE_MEMORY_GB is too small to hold one conversation: raise it, or leave it unset.")
    gpu_detail = f", of which macOS gives the GPU {usable_bytes / GIB:.0f}" if usable_bytes == working_set_bytes else ""
    raise ModelError(
        f"The model does not fit in {memory_bytes / GIB:.0f} GB of memory{gpu_detail}: "
        "set PINYON_MODEL to a smaller one."
    )
