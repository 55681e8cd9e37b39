"""Connects the vision tower to mlx-lm's language model."""

from collections.abc import Callable, Generator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor, wait
from pathlib import Path
from typing import Any

import mlx.core as mx
import numpy as np
import structlog

from engine.memory_plan import MAX_CACHED_IMAGES, has_vision_tower
from engine.mlx.vision.image import ImageInput, ImageSpan, ImageTokenFormat, Tokens
from engine.mlx.vision.positions import MultimodalRope, compute_coordinates
from engine.mlx.vision.tower import VisionTower, load_vision_tower

log = structlog.get_logger()

type ImageEmbeddings = Mapping[ImageSpan, mx.array]  # Each array has one row per image token.

_DECODE_POLL_INTERVAL_SECONDS = 0.02


class VisionEncoder:
    """Encodes images and prefills their embeddings.

    The most recent embeddings are cached, because a turn is prefilled again when it becomes part of the history.
    """

    def __init__(self, model: Any, tower: VisionTower, placeholder_token_id: int) -> None:
        self.tower = tower
        self.image_format = ImageTokenFormat(placeholder_token_id, tower.token_side_pixels)
        self._model = model
        # The key is the tenant and the file digest. The least recently used item comes first.
        self._embedding_cache: dict[tuple[str, bytes], mx.array] = {}
        self._decode_executor = ThreadPoolExecutor(1, "image-decoder")  # A large file takes longer than a time slice.
        attention_layers = [layer.self_attn for layer in model.layers if not layer.is_linear]
        mrope_sections = model.language_model.args.rope_parameters["mrope_section"]
        self.rope = MultimodalRope(attention_layers[0].rope, mrope_sections)
        for attention_layer in attention_layers:
            attention_layer.rope = self.rope

    def encode_image(self, tenant: str, image: ImageInput) -> Generator[None, None, mx.array]:
        """Return the embeddings of the image's tokens, yielding wherever a time slice may end."""
        embeddings = self._embedding_cache.get((tenant, image.digest))
        if embeddings is not None:
            return embeddings
        pixels_future = self._decode_executor.submit(image.load_pixels, self.tower.token_side_pixels)
        while not wait([pixels_future], _DECODE_POLL_INTERVAL_SECONDS).done:
            yield
        return (yield from self.tower.embed_pixels(pixels_future.result()))

    def cache_embeddings(self, tenant: str, image: ImageInput, embeddings: mx.array) -> None:
        key = (tenant, image.digest)
        self._embedding_cache.pop(key, None)
        self._embedding_cache[key] = embeddings
        if len(self._embedding_cache) > MAX_CACHED_IMAGES:
            del self._embedding_cache[next(iter(self._embedding_cache))]

    def erase_caches(self, tenant: str) -> None:
        self._embedding_cache = {key: array for key, array in self._embedding_cache.items() if key[0] != tenant}

    def prefill_tokens(
        self, tokens: Tokens, step_size: int, image_embeddings: ImageEmbeddings, cache: list[Any]
    ) -> None:
        """Lazily append the last `step_size` of `tokens` to `cache`. The step may start or end inside an image."""
        offset = len(tokens) - step_size
        token_ids = mx.array(np.maximum(tokens[offset:], 0))
        input_embeddings = self._model.model.embed_tokens(token_ids)
        for span, embeddings in image_embeddings.items():
            start = max(span.start, offset)
            end = min(span.end, len(tokens))
            input_embeddings[start - offset : end - offset] = embeddings[start - span.start : end - span.start]
        with self.rope.override_positions(coordinates=compute_coordinates(tokens, image_embeddings)[offset:]):
            self._model(token_ids[None], cache=cache, input_embeddings=input_embeddings[None])


class ImageEncodingState:
    """The progress of one request in encoding its images.

    It holds the embeddings for the next prefill step, even if other requests evict them from the encoder's cache.
    """

    def __init__(self, tenant: str, is_erased: Callable[[], bool]) -> None:
        self._tenant = tenant
        self._is_erased = is_erased
        self._embeddings: dict[ImageSpan, mx.array] = {}
        self._pending_encodings: dict[ImageSpan, Generator[None, None, mx.array]] = {}  # There is at most one.

    def advance_encoding(self, encoder: VisionEncoder, spans: Sequence[ImageSpan]) -> ImageEmbeddings | None:
        """Do one increment of work. Return the embeddings of `spans`, or None if another call is needed."""
        for span in spans:
            if span in self._embeddings:
                continue
            if span not in self._pending_encodings:
                self._pending_encodings = {span: encoder.encode_image(self._tenant, span.image)}
            try:
                next(self._pending_encodings[span])
            except StopIteration as stop:
                self._embeddings[span] = stop.value
                self._pending_encodings = {}
            else:
                return None
            if not self._is_erased():
                encoder.cache_embeddings(self._tenant, span.image, self._embeddings[span])
        self._embeddings = {span: self._embeddings[span] for span in spans}
        return self._embeddings


def load_vision_encoder(directory: Path, config: Mapping[str, Any], model: Any) -> VisionEncoder | None:
    """Return the model's vision encoder, or None if it has no supported vision tower and so accepts only text."""
    try:
        tower = load_vision_tower(directory, config) if has_vision_tower(config) else None
        return None if tower is None else VisionEncoder(model, tower, config["image_token_id"])
    except (ValueError, KeyError, AttributeError) as error:  # The weight layout or the RoPE variant is unsupported.
        log.warning("vision_tower_load_failed", error=repr(error)[:200])
        return None
