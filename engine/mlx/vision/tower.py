"""The vision tower: a transformer over image patches that merges each square of patches into one token."""

import math
from collections.abc import Generator, Mapping
from pathlib import Path
from typing import Any

import mlx.core as mx
import numpy as np
from mlx.nn.layers.activations import gelu, gelu_approx
from mlx.nn.layers.base import Module
from mlx.nn.layers.embedding import Embedding
from mlx.nn.layers.linear import Linear
from mlx.nn.layers.normalization import LayerNorm
from mlx.nn.layers.quantized import quantize

from engine.mlx.vision.image import Pixels
from engine.mlx.vision.positions import apply_rotary_embedding

_WEIGHT_PREFIXES = ("vision_tower.", "model.visual.")  # mlx-vlm's conversions use the first, Qwen's files the second.
_FUSED_HEAD_DIMS = (64, 80, 128)  # Metal has a fused attention kernel for these head dimensions.
_ROPE_BASE = 10_000.0
_LAYER_NORM_EPSILON = 1e-6


class VisionTower(Module):
    """Qwen's vision transformer. The attribute names of its submodules must match the names in the weight files."""

    def __init__(self, config: Mapping[str, Any]) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        hidden_size = config["hidden_size"]
        self._head_count = config["num_heads"]
        self._patch_size = config["patch_size"]
        self._merge_size = config["spatial_merge_size"]
        self._position_grid_size = math.isqrt(config["num_position_embeddings"])
        self.token_side_pixels: int = self._patch_size * self._merge_size
        self.patch_embed = {"proj": Linear(3 * self._patch_size**2, hidden_size)}
        self.pos_embed = Embedding(self._position_grid_size**2, hidden_size)
        self.blocks = [
            _VisionBlock(hidden_size, self._head_count, config["intermediate_size"]) for _ in range(config["depth"])
        ]
        self.merger = _PatchMerger(hidden_size, hidden_size * self._merge_size**2, config["out_hidden_size"])

    def embed_pixels(self, pixels: Pixels) -> Generator[None, None, mx.array]:
        """Return the embeddings of an image's tokens, yielding after each transformer block."""
        patch_size = self._patch_size
        merge_size = self._merge_size
        row_count = pixels.shape[0] // patch_size
        column_count = pixels.shape[1] // patch_size
        # Order the patches so that those of one token are consecutive.
        grid = np.indices((row_count, column_count)).reshape(2, row_count // merge_size, merge_size, -1, merge_size)
        row_indices, column_indices = grid.swapaxes(2, 3).reshape(2, -1)
        patch_grid = pixels.reshape(row_count, patch_size, column_count, patch_size, 3)
        patches = patch_grid[row_indices, :, column_indices].reshape(len(row_indices), -1)
        projection = self.patch_embed["proj"]
        hidden_states = projection((mx.array(patches) / 127.5 - 1).astype(projection.bias.dtype))
        position_table = self._interpolate_position_embeddings(row_count, column_count)
        hidden_states += position_table[mx.array(row_indices), mx.array(column_indices)].astype(hidden_states.dtype)
        del position_table  # The suspended generator would otherwise keep this large array in memory.
        frequency_count = hidden_states.shape[-1] // self._head_count // 4
        frequencies = _ROPE_BASE ** -(np.arange(frequency_count) / frequency_count)
        angles = mx.array(
            np.hstack([np.outer(row_indices, frequencies), np.outer(column_indices, frequencies)]), mx.float32
        )
        for block in self.blocks:
            hidden_states = block(hidden_states, angles)
            mx.eval(hidden_states)
            yield
        embeddings = self.merger(hidden_states)
        mx.eval(embeddings)
        return embeddings

    def _interpolate_position_embeddings(self, row_count: int, column_count: int) -> mx.array:
        """Resize the learned square grid of position embeddings bilinearly to `row_count` by `column_count` patches."""
        grid_size = self._position_grid_size
        table = self.pos_embed(mx.arange(grid_size * grid_size)).astype(mx.float32).reshape(grid_size, -1)
        rows: mx.array = (_build_interpolation_matrix(grid_size, row_count) @ table).reshape(row_count, grid_size, -1)
        return _build_interpolation_matrix(grid_size, column_count) @ rows


class _VisionBlock(Module):
    def __init__(self, hidden_size: int, head_count: int, intermediate_size: int) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._head_count = head_count
        self.norm1 = LayerNorm(hidden_size, _LAYER_NORM_EPSILON)
        self.norm2 = LayerNorm(hidden_size, _LAYER_NORM_EPSILON)
        self.attn = {"qkv": Linear(hidden_size, 3 * hidden_size), "proj": Linear(hidden_size, hidden_size)}
        self.mlp = {
            "linear_fc1": Linear(hidden_size, intermediate_size),
            "linear_fc2": Linear(intermediate_size, hidden_size),
        }

    def __call__(self, hidden_states: mx.array, angles: mx.array) -> mx.array:
        qkv = self.attn["qkv"](self.norm1(hidden_states)).reshape(1, len(hidden_states), 3, self._head_count, -1)
        queries, keys, values = qkv.transpose(2, 0, 3, 1, 4)
        queries = apply_rotary_embedding(queries, angles)
        keys = apply_rotary_embedding(keys, angles)
        attention_output = _compute_attention(queries, keys, values).swapaxes(1, 2).reshape(hidden_states.shape)
        hidden_states = hidden_states + self.attn["proj"](attention_output)
        activations = gelu_approx(self.mlp["linear_fc1"](self.norm2(hidden_states)))
        return hidden_states + self.mlp["linear_fc2"](activations)


class _PatchMerger(Module):
    def __init__(self, hidden_size: int, merged_size: int, output_size: int) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._merged_size = merged_size
        self.norm = LayerNorm(hidden_size, _LAYER_NORM_EPSILON)
        self.linear_fc1 = Linear(merged_size, merged_size)
        self.linear_fc2 = Linear(merged_size, output_size)

    def __call__(self, hidden_states: mx.array) -> mx.array:
        merged_states = self.norm(hidden_states).reshape(-1, self._merged_size)
        return self.linear_fc2(gelu(self.linear_fc1(merged_states)))


def _compute_attention(queries: mx.array, keys: mx.array, values: mx.array) -> mx.array:
    """Compute attention with heads zero-padded to a size that the fused kernel supports. Qwen 3.6 has a size of 72."""
    head_dim = queries.shape[-1]
    padding = next((fused_dim - head_dim for fused_dim in _FUSED_HEAD_DIMS if fused_dim >= head_dim), 0)
    queries, keys, values = (mx.pad(array, [(0, 0), (0, 0), (0, 0), (0, padding)]) for array in (queries, keys, values))
    return mx.fast.scaled_dot_product_attention(queries, keys, values, scale=head_dim**-0.5)[..., :head_dim]


def _build_interpolation_matrix(input_size: int, output_size: int) -> mx.array:
    """Return the matrix that linearly resamples `input_size` values to `output_size`, with the endpoints aligned."""
    distances = np.linspace(0, input_size - 1, output_size)[:, None] - np.arange(input_size)
    return mx.array(np.maximum(0, 1 - abs(distances)), mx.float32)


def load_vision_tower(directory: Path, config: Mapping[str, Any]) -> VisionTower | None:
    """Load the tower, or return None if the weight files contain none, as after a conversion by mlx-lm.

    Raise ValueError if the weights do not match the architecture.
    """
    weights = {  # `mx.load` is lazy, so only the tower's weights are read.
        name.removeprefix(prefix): array
        for path in directory.glob("model*.safetensors")
        for name, array in mx.load(str(path)).items()  # type: ignore[union-attr]
        for prefix in _WEIGHT_PREFIXES
        if name.startswith(prefix)
    }
    if not weights:
        return None
    weights["patch_embed.proj.weight"] = _collapse_temporal_kernel(weights["patch_embed.proj.weight"])
    tower = VisionTower(config["vision_config"])
    quantization = config.get("quantization", {})

    def get_layer_quantization(layer_path: str, _: Module) -> bool | dict[str, Any]:
        return f"{layer_path}.scales" in weights and quantization.get(f"vision_tower.{layer_path}", True)

    default_options = {name: quantization[name] for name in ("group_size", "bits", "mode") if name in quantization}
    quantize(tower, **default_options, class_predicate=get_layer_quantization)
    tower.load_weights(list(weights.items()))
    return tower


def _collapse_temporal_kernel(kernel: mx.array) -> mx.array:
    """Sum the video patch kernel over its frames, which is equivalent for an image because its frames are identical."""
    if kernel.shape[-1] != 3:  # PyTorch's layout is channels-first.
        kernel = kernel.moveaxis(1, -1)
    return kernel.sum(axis=1).reshape(len(kernel), -1)
