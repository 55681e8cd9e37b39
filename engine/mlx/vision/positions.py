"""Multimodal rotary position embedding (M-RoPE).

Qwen gives each token three coordinates: time, row and column. They are equal for text, the only case that mlx-lm
supports. An image's tokens share one time and span rows and columns, and the following text resumes after the image's
longer side. From the first image on, a token's position therefore lags behind its index.
"""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import mlx.core as mx
import numpy as np

from engine.mlx.vision.image import ImageSpan, Tokens, get_positionless_mask

type Coordinates = np.typing.NDArray[np.int64]  # The shape is (token count, 3).


def compute_position_lag(tokens: Tokens) -> int:
    """Return the index minus the position of a text token that follows `tokens`."""
    return int(np.count_nonzero(get_positionless_mask(tokens)))


def compute_coordinates(tokens: Tokens, spans: Iterable[ImageSpan]) -> Coordinates:
    """Return the coordinates of a prompt's tokens. They are valid only for text and for the images in `spans`."""
    positions = np.cumsum(~get_positionless_mask(tokens)) - 1
    coordinates = np.stack([positions] * 3, axis=1)
    for start, image in spans:
        grid = np.indices((1, image.row_count, image.column_count)).reshape(3, -1).T
        coordinates[start : start + len(image)] = positions[start] + grid[: len(tokens) - start]
    return coordinates


def apply_rotary_embedding(heads: mx.array, angles: mx.array) -> mx.array:
    """Rotate the first `2 * angles.shape[-1]` dimensions of `heads` by per-token angles, and keep the others."""
    angle_count = angles.shape[-1]
    first_half = heads[..., :angle_count]
    second_half = heads[..., angle_count : 2 * angle_count]
    remainder = heads[..., 2 * angle_count :]
    cos = mx.cos(angles)
    sin = mx.sin(angles)
    rotated_halves = [first_half * cos - second_half * sin, second_half * cos + first_half * sin]
    return mx.concatenate([*rotated_halves, remainder], -1).astype(heads.dtype)


class MultimodalRope:
    """Replaces mlx-lm's rotary embedding in every attention layer, because its model accepts no position argument."""

    def __init__(self, text_rope: Any, sections: Sequence[int]) -> None:
        """Wrap `text_rope`. `sections` gives the number of frequencies per coordinate, which are interleaved."""
        self._text_rope = text_rope
        frequency_count = text_rope.dims // 2
        self._frequencies = text_rope.scale * text_rope.base ** -(np.arange(frequency_count) / frequency_count)
        self._frequency_axes = [
            index % 3 if index // 3 < sections[index % 3] else 0 for index in range(frequency_count)
        ]
        self._position_lag = 0
        self._angles: mx.array | None = None

    def __call__(self, heads: mx.array, offset: int = 0) -> mx.array:
        if self._angles is not None:
            return apply_rotary_embedding(heads, self._angles)
        rotated_heads: mx.array = self._text_rope(heads, offset=offset - self._position_lag)
        return rotated_heads

    @contextmanager
    def override_positions(self, position_lag: int = 0, coordinates: Coordinates | None = None) -> Iterator[None]:
        """For one forward pass, shift text positions back by `position_lag`, or use explicit `coordinates`."""
        self._position_lag = position_lag
        if coordinates is not None:
            angles = coordinates[:, self._frequency_axes] * self._frequencies % (2 * np.pi)
            self._angles = mx.array(angles.astype(np.float32))
        try:
            yield
        finally:
            self._position_lag = 0
            self._angles = None
