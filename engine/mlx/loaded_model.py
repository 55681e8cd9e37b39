"""Loads a model's weights and measures the layout of its cache."""

import hashlib
import json
from contextlib import nullcontext
from importlib.metadata import version
from pathlib import Path
from typing import Any

import mlx.core as mx
import mlx_lm
from mlx.utils import tree_flatten
from mlx_lm.models.cache import ArraysCache, KVCache, make_prompt_cache

from engine.catalog import is_cpu_backend
from engine.mlx.delta_rule import enable_chunked_prefill
from engine.mlx.template import ChatTemplate
from engine.mlx.vision.encoder import load_vision_encoder
from engine.model import ModelError


class LoadedModel:
    """The weights and chat template in memory, with the measured layout of the model's cache."""

    def __init__(self, directory: Path) -> None:
        if is_cpu_backend():
            enable_chunked_prefill()
        try:
            self.model, tokenizer = mlx_lm.load(str(directory))[:2]
        except Exception as error:  # A corrupt file can raise an exception from any of four libraries.
            raise ModelError(f"mlx-lm cannot load {directory}: check PINYON_MODEL, or download it again.") from error
        config = json.loads((directory / "config.json").read_bytes())
        self.vision_encoder = load_vision_encoder(directory, config, self.model)
        modules = [self.model, self.vision_encoder.tower] if self.vision_encoder else [self.model]
        if is_cpu_backend():
            for module in modules:
                module.set_dtype(mx.float32)  # BLAS has no half-precision routines.
        parameters = [module.parameters() for module in modules]
        mx.eval(parameters)
        image_format = self.vision_encoder.image_format if self.vision_encoder else None
        self.template = ChatTemplate(tokenizer, image_format)
        self.fingerprint = _compute_fingerprint(directory)
        self.weight_bytes = sum(array.nbytes for _, array in tree_flatten(parameters))  # type: ignore[union-attr,str-unpack]
        self._measure_cache_layout()

    def create_cache(self) -> list[Any]:
        return list(make_prompt_cache(self.model))

    def compute_logits(self, tokens: mx.array, cache: list[Any], position_lag: int = 0) -> mx.array:
        """Lazily append text tokens to `cache`, and return the next-token logits at each of them.

        `position_lag` is the result of `compute_position_lag` for the tokens that are already in `cache`.
        """
        with self.vision_encoder.rope.override_positions(position_lag) if self.vision_encoder else nullcontext():
            logits: mx.array = self.model(tokens[None], cache=cache)
        return logits[0]

    def _measure_cache_layout(self) -> None:
        cache = self.create_cache()
        layer_types = {type(layer) for layer in cache}
        if KVCache not in layer_types or layer_types - {KVCache, ArraysCache}:
            raise ModelError("This model's cache cannot be rewound: serve it elsewhere and set PINYON_MODEL_URL.")
        logits = self.compute_logits(mx.array([0, 0]), cache)
        mx.eval(logits)  # The first forward pass compiles kernels, so it must precede any throughput measurement.
        kv_arrays = [array for layer in cache if isinstance(layer, KVCache) for array in (layer.keys, layer.values)]
        state_arrays = [array for layer in cache if isinstance(layer, ArraysCache) for array in layer.cache]
        self.kv_layout = [(array.shape[1], array.shape[3], array.dtype) for array in kv_arrays]
        self.state_layout = [(tuple(array.shape), array.dtype) for array in state_arrays]
        self.kv_bytes_per_token = sum(
            head_count * head_dim * dtype.size for head_count, head_dim, dtype in self.kv_layout
        )
        self.snapshot_bytes = sum(array.nbytes for array in state_arrays)


def _compute_fingerprint(directory: Path) -> str:
    """Hash everything that could change the values in a prompt cache."""
    weight_files = [(path.resolve(), path.stat()) for path in sorted(directory.glob("*.safetensors"))]
    fingerprint_input = (
        [(str(path), stat.st_size, stat.st_mtime_ns) for path, stat in weight_files],
        (directory / "config.json").read_bytes(),
        (version("mlx"), version("mlx-lm"), is_cpu_backend()),
    )
    return hashlib.sha256(repr(fingerprint_input).encode()).hexdigest()[:16]
