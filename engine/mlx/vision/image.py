"""Converts an image file to tokens and to pixels.

An image's tokens are negative integers derived from the file's digest. Prompt caches, which compare only tokens, can
therefore distinguish images, and a cached image is never decoded.
"""

import hashlib
import io
import math
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import numpy as np
from PIL import Image

from engine.memory_plan import MAX_IMAGE_TOKENS
from engine.model import InvalidImageError

type Tokens = np.typing.NDArray[np.int32]
type Pixels = np.typing.NDArray[np.uint8]

MIN_IMAGE_TOKENS = 64  # Qwen upscales smaller images.
MAX_IMAGE_PIXELS = 80_000_000
MAX_IMAGE_BYTES = 100_000_000
MAX_ASPECT_RATIO = 200  # This is the limit of Qwen's image processor.
_SUPPORTED_FORMATS = ("JPEG", "PNG", "WEBP", "GIF", "BMP")
_TOO_LARGE_REASON = (
    f"is over {MAX_IMAGE_PIXELS // 10**6} megapixels or {MAX_IMAGE_BYTES // 10**6} MB: send a smaller one"
)


class ImageTokenFormat(NamedTuple):
    """How a model represents images in a prompt."""

    placeholder_token_id: int  # The chat template renders this token once per image.
    token_side_pixels: int  # Each image token covers a square with this side length.


@dataclass(frozen=True)
class ImageInput:
    """An image file and the dimensions of its token grid."""

    path: Path
    digest: bytes
    row_count: int
    column_count: int

    @classmethod
    def from_path(cls, path: Path, token_side_pixels: int) -> ImageInput:
        """Hash the file and read its dimensions, without decoding its pixels."""
        with _open_image(path) as (image, digest):
            grid_shape = _compute_grid_shape(image.height / token_side_pixels, image.width / token_side_pixels)
            return cls(path, digest, *grid_shape)

    def __len__(self) -> int:
        return self.row_count * self.column_count

    def compute_tokens(self) -> Tokens:
        """Return the image's tokens, of which the even ones advance the rotary position and the odd ones do not.

        An image occupies only as many positions as the longer side of its grid has tokens.
        """
        seed = self.digest + f"{self.row_count}x{self.column_count}".encode()
        hash_values = np.frombuffer(hashlib.shake_256(seed).digest(4 * len(self)), np.int32)
        even_negative_tokens = hash_values & -2 | np.int32(-(2**31))
        is_positionless = np.arange(len(self)) >= max(self.row_count, self.column_count)
        return (even_negative_tokens + is_positionless).astype(np.int32)

    def load_pixels(self, token_side_pixels: int) -> Pixels:
        """Decode the image to RGB, resized to its grid. Raise InvalidImageError if the file is invalid or changed."""
        with _open_image(self.path) as (image, digest):
            if digest != self.digest:
                raise InvalidImageError(self.path, "changed while it was in use: ask again")
            size = (self.column_count * token_side_pixels, self.row_count * token_side_pixels)
            return np.asarray(image.convert("RGB").resize(size, Image.Resampling.BICUBIC))


class ImageSpan(NamedTuple):
    """An image and the range of its tokens in a prompt."""

    start: int
    image: ImageInput

    @property
    def end(self) -> int:
        return self.start + len(self.image)


def get_positionless_mask(tokens: Tokens) -> np.typing.NDArray[np.bool_]:
    """Return a mask of the image tokens that do not advance the rotary position."""
    mask: np.typing.NDArray[np.bool_] = (tokens < 0) & (tokens % 2 == 1)
    return mask


@contextmanager
def _open_image(path: Path) -> Iterator[tuple[Image.Image, bytes]]:
    """Yield the undecoded image and its file's digest. Any failure, also in the body, raises InvalidImageError."""
    try:
        if path.stat().st_size > MAX_IMAGE_BYTES:
            raise InvalidImageError(path, _TOO_LARGE_REASON)
        data = path.read_bytes()
    except OSError as error:
        raise InvalidImageError(path, "is missing or cannot be opened: send it again") from error
    try:
        with Image.open(io.BytesIO(data), formats=_SUPPORTED_FORMATS) as image:
            if image.width * image.height > MAX_IMAGE_PIXELS:
                raise InvalidImageError(path, _TOO_LARGE_REASON)
            if max(image.size) > MAX_ASPECT_RATIO * min(image.size):
                raise InvalidImageError(
                    path, f"is over {MAX_ASPECT_RATIO} times as long as it is wide: send it in parts"
                )
            yield image, hashlib.sha256(data).digest()
    except InvalidImageError:
        raise
    except Image.DecompressionBombError as error:
        raise InvalidImageError(path, _TOO_LARGE_REASON) from error
    except Exception as error:  # Pillow's decoders raise many exception types.
        raise InvalidImageError(
            path, "is damaged, or of a kind that cannot be read: send it again as JPEG or PNG"
        ) from error


def _compute_grid_shape(height: float, width: float) -> tuple[int, int]:
    """Round a size in tokens to rows and columns within the token limits, as Qwen's `smart_resize` does."""
    row_count = round(height)
    column_count = round(width)
    if row_count * column_count < MIN_IMAGE_TOKENS:
        divisor = math.sqrt(height * width / MIN_IMAGE_TOKENS)
        return math.ceil(height / divisor), math.ceil(width / divisor)
    if row_count * column_count > MAX_IMAGE_TOKENS:
        divisor = math.sqrt(height * width / MAX_IMAGE_TOKENS)
        return math.floor(height / divisor), math.floor(width / divisor)
    return row_count, column_count
