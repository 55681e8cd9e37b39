"""The in-memory prompt cache of one context segment."""

import math
import time
from collections.abc import Collection, Iterator
from itertools import batched
from typing import Any

import mlx.core as mx
import numpy as np
from mlx_lm.models.cache import ArraysCache, KVCache

from engine.mlx.loaded_model import LoadedModel
from engine.mlx.template import Tokens
from engine.mlx.vision.encoder import ImageEmbeddings
from engine.mlx.vision.positions import compute_position_lag

LAYER_GROUP_COUNT = 5  # A prefill step is evaluated in this many groups of layers, and can pause between them.

type _ArrayLayout = list[tuple[tuple[int, ...], mx.Dtype]]


class PromptCache:
    """The attention keys and values of every token, and the recurrent state.

    The recurrent state cannot be trimmed, so snapshots of it are kept at a few positions to restore to.
    """

    def __init__(self, loaded_model: LoadedModel, tenant: str = "", cache_key: str = "") -> None:
        self.loaded_model = loaded_model
        self.tenant = tenant
        self.cache_key = cache_key
        self.layers = loaded_model.create_cache()
        self.tokens: Tokens = np.empty(0, np.int32)
        self.snapshots: dict[int, list[mx.array]] = {}  # Maps a position to the recurrent state at that position.
        self.persistent_positions: Collection[int] = ()  # The snapshots at these positions are saved to disk.
        self.is_dirty = False
        self.is_released = False  # A released cache will not be used again, so it is evicted first.
        self.owner_request: object = None  # This is the request that last modified the cache.
        self._attention_layers = [layer for layer in self.layers if isinstance(layer, KVCache)]
        self._recurrent_layers = [layer for layer in self.layers if isinstance(layer, ArraysCache)]
        # The recurrent state is valid if it is the state after the last token, which it is not during a load from disk.
        self._is_state_valid = True
        self._position_lag = 0  # Images make the next token's rotary position lag behind its index by this amount.
        self._pending_layer_groups: list[tuple[Any, ...]] = []  # The last prefill step has not evaluated these yet.

    def __len__(self) -> int:
        return len(self.tokens)

    @property
    def capacity(self) -> int:
        keys = self._attention_layers[0].keys
        return 0 if keys is None else int(keys.shape[2])

    @property
    def nbytes(self) -> int:
        snapshot_bytes = sum(array.nbytes for state in self.snapshots.values() for array in state)
        return int(snapshot_bytes + sum(layer.nbytes for layer in self.layers))

    @property
    def is_evaluated(self) -> bool:
        return not self._pending_layer_groups

    def get_common_prefix_length(self, tokens: Tokens) -> int:
        cached_tokens = self.tokens  # Read the attribute once, because the engine thread may replace it.
        length = min(len(cached_tokens), len(tokens))
        mismatch_indices = np.flatnonzero(cached_tokens[:length] != tokens[:length])
        return int(mismatch_indices[0]) if len(mismatch_indices) else length

    def get_reusable_length(self, tokens: Tokens) -> int:
        """Return the length of the prefix of `tokens` that needs no prefill. On another thread, it may be stale."""
        common_length = self.get_common_prefix_length(tokens)
        if not self._recurrent_layers or (self._is_state_valid and common_length == len(self)):
            return common_length
        return max((position for position in list(self.snapshots) if position <= common_length), default=0)

    def restore_to(self, position: int) -> None:
        """Roll the cache back to `position`, which must be a result of `get_reusable_length`."""
        if position < len(self) or not self._is_state_valid:
            self.trim_to(position)
            self._set_state(self.snapshots.get(position))

    def fork_from(self, source: PromptCache, position: int) -> None:
        """Replace the contents with `source` up to `position`. Arrays are shared until `set_capacity` copies them."""
        self.tokens = source.tokens
        self.snapshots = dict(source.snapshots)
        self._is_state_valid = source._is_state_valid
        self._position_lag = source._position_lag
        if not source.is_evaluated:
            # The fork will evaluate the source's pending step, so the owner must not record that step's duration.
            source.owner_request = None
        self._set_state(source._get_state(), is_valid=source._is_state_valid)
        for layer, source_layer in zip(self._attention_layers, source._attention_layers, strict=True):
            layer.state = (source_layer.keys[..., :position, :], source_layer.values[..., :position, :], position)
        self.restore_to(position)

    def set_capacity(self, capacity: int) -> None:
        """Reallocate the keys and values for `capacity` tokens. KVCache alone would copy them every 256 tokens."""
        kv_layout = self.loaded_model.kv_layout
        for (layer, attribute), (head_count, head_dim, dtype) in zip(self._list_kv_fields(), kv_layout, strict=True):
            contents = [getattr(layer, attribute)[..., : len(self), :]] if len(self) else []
            padding = mx.zeros((1, head_count, capacity - len(self), head_dim), dtype)
            setattr(layer, attribute, mx.concatenate([*contents, padding], axis=2))
            mx.eval(getattr(layer, attribute))  # Evaluate each array separately, so that only one exists twice.

    def take_snapshot(self) -> None:
        position = len(self)
        if self._is_state_valid and position:
            if position in self.persistent_positions and position not in self.snapshots:
                self.is_dirty = True
            self.snapshots[position] = self._get_state()

    def retain_snapshots(self, positions: Collection[int]) -> None:
        self.snapshots = {position: state for position, state in self.snapshots.items() if position in positions}

    def compute_logits(self, tokens: mx.array) -> mx.array:
        """Lazily run the model, and return next-token logits for each of `tokens`. Call `record_tokens` afterwards."""
        return self.loaded_model.compute_logits(tokens, self.layers, self._position_lag)

    def prefill_tokens(self, tokens: Tokens, image_embeddings: ImageEmbeddings | None = None) -> None:
        """Lazily append one prefill step. `evaluate_pending` evaluates it, unless its result is needed earlier."""
        self._append_tokens(tokens)
        encoder = self.loaded_model.vision_encoder
        if image_embeddings and encoder:
            encoder.prefill_tokens(self.tokens, len(tokens), image_embeddings, self.layers)
        else:
            self.compute_logits(mx.array(tokens))  # The logits are discarded, so MLX never computes them.
        group_size = math.ceil(len(self.layers) / LAYER_GROUP_COUNT)
        self._pending_layer_groups = list(batched(self.layers, group_size, strict=False))

    def evaluate_pending(self, deadline: float = math.inf) -> None:
        """Evaluate the last prefill step, one group of layers at a time, until it is complete or `deadline` passes."""
        while self._pending_layer_groups:
            layers = self._pending_layer_groups.pop(0)
            mx.eval([(layer.keys, layer.values) if isinstance(layer, KVCache) else layer.cache for layer in layers])
            if time.monotonic() > deadline:
                return

    def record_tokens(self, tokens: Tokens) -> None:
        """Evaluate the layers, and append `tokens`, whose keys and values the layers already hold."""
        mx.eval(self._get_state(), [getattr(layer, attribute) for layer, attribute in self._list_kv_fields()])
        self._append_tokens(tokens)
        self._pending_layer_groups = []

    def trim_to(self, position: int) -> None:
        """Drop the tokens from `position` on.

        The recurrent state is invalid until `restore_to` or `append_serialized_span` sets it.
        """
        self._position_lag -= compute_position_lag(self.tokens[position:])
        self.tokens = self.tokens[:position]
        self._is_state_valid = False
        self.retain_snapshots(range(position + 1))
        for layer in self._attention_layers:
            layer.offset = position

    def serialize_span(self, start: int, end: int, *, include_state: bool) -> Iterator[memoryview]:
        """Yield the raw keys and values from `start` to `end`, then the snapshot at `end` if `include_state` is set."""
        arrays: list[mx.array] = []
        if end > start:
            arrays += [getattr(layer, attribute)[..., start:end, :] for layer, attribute in self._list_kv_fields()]
        if include_state:
            arrays += self.snapshots[end]
        for array in arrays:
            yield np.array(array.reshape(-1).view(mx.uint8)).data

    def append_serialized_span(self, tokens: Tokens, data: memoryview, *, include_state: bool) -> None:
        """Append `tokens`, taking their keys, values and state from `data`, the output of `serialize_span`."""
        layout: _ArrayLayout = []
        if len(tokens):
            for head_count, head_dim, dtype in self.loaded_model.kv_layout:
                layout.append(((1, head_count, len(tokens), head_dim), dtype))
        if include_state:
            layout += self.loaded_model.state_layout
        arrays = _deserialize_arrays(data, layout)
        if len(tokens):
            for layer in self._attention_layers:
                layer.update_and_fetch(next(arrays), next(arrays))
        self._set_state(list(arrays), is_valid=include_state)
        self.record_tokens(tokens)
        if include_state:
            self.snapshots[len(self)] = self._get_state()

    def _append_tokens(self, tokens: Tokens) -> None:
        self.tokens = np.concatenate([self.tokens, tokens])
        self._position_lag += compute_position_lag(tokens)

    def _list_kv_fields(self) -> list[tuple[Any, str]]:
        """Return the layer and attribute name of every key and value array, in the order of `kv_layout`."""
        return [(layer, attribute) for layer in self._attention_layers for attribute in ("keys", "values")]

    def _get_state(self) -> list[mx.array]:
        return [array for layer in self._recurrent_layers for array in layer.cache if array is not None]

    def _set_state(self, state: list[mx.array] | None, *, is_valid: bool = True) -> None:
        arrays = iter(state or ())
        for layer in self._recurrent_layers:
            layer.cache = [next(arrays, None) for _ in layer.cache]
        self._is_state_valid = is_valid


def _deserialize_arrays(data: memoryview, layout: _ArrayLayout) -> Iterator[mx.array]:
    for shape, dtype in layout:
        byte_count = int(np.prod(shape)) * dtype.size
        yield mx.array(np.frombuffer(data[:byte_count], np.uint8)).view(dtype).reshape(shape)
        data = data[byte_count:]
