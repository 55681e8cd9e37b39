"""Parse image files, and write renditions.

A rendition is the form in which a model receives an image or a PDF page: an upright JPEG of at most one megapixel.
"""

import math
from collections.abc import Iterator
from contextlib import closing
from pathlib import Path

import numpy
import pi_heif
import pypdfium2
from PIL import Image, ImageOps, ImageStat

from knowledge.errors import ParseError
from knowledge.parsers.chunking import translate_parser_errors
from knowledge.parsers.formats import MAX_IMAGE_BYTES, MAX_IMAGE_PIXELS, MAX_PAGE_COUNT, MEGABYTE, SCAN_MARKER
from knowledge.search.chunk import Chunk
from runtime.files import atomic_write

MAX_RENDITION_PIXELS = 1024 * 1024
MAX_ASPECT_RATIO = 100  # Qwen's vision tower rejects a ratio of 200.
# Some of Pillow's other decoders start external programs.
ALLOWED_IMAGE_FORMATS = ("JPEG", "PNG", "WEBP", "HEIF", "AVIF", "GIF", "BMP", "TIFF")
LIGHT_LUMINANCE_THRESHOLD = 200  # The scale is 0 to 255.

pi_heif.register_heif_opener()
Image.MAX_IMAGE_PIXELS = None  # `_validate_pixel_count` replaces Pillow's limit and raises a `ParseError`.


def open_image(path: Path) -> Image.Image:
    """Open an image and read only its header. Raise `ParseError` if it has too many bytes or pixels."""
    if path.stat().st_size > MAX_IMAGE_BYTES:
        raise ParseError(f"It is larger than {MAX_IMAGE_BYTES // MEGABYTE} MB: use a smaller copy.")
    image = Image.open(path, formats=ALLOWED_IMAGE_FORMATS)
    side_length = math.isqrt(MAX_RENDITION_PIXELS)
    image.draft(None, (side_length, side_length))  # Draft mode decodes a JPEG at a scale as small as 1/8.
    _validate_pixel_count(image)
    return image


def parse_image(path: Path) -> Iterator[Chunk]:
    """Yield a scan marker for each page of a TIFF, such as a fax, or for the first frame of any other image."""
    with open_image(path) as image:
        page_count = min(getattr(image, "n_frames", 1), MAX_PAGE_COUNT) if image.format == "TIFF" else 1
    for page_number in range(1, page_count + 1):
        yield Chunk(str(page_number), SCAN_MARKER)


def write_jpeg_rendition(path: str, page: int, stem: str) -> Iterator[str]:
    """Write a rendition to `{stem}-{width}x{height}.jpg` and yield that path. This is a worker entry point.

    `page` is a 1-based page number, or 0 for a single image.
    """
    source_path = Path(path)
    with translate_parser_errors(source_path):
        if page and source_path.suffix.lower() == ".pdf":
            rendition = _render_pdf_page(source_path, page)
        else:
            rendition = _render_image(source_path, page)
    min_side_length = math.ceil(max(rendition.size) / MAX_ASPECT_RATIO)
    right_padding = max(min_side_length - rendition.width, 0)
    bottom_padding = max(min_side_length - rendition.height, 0)
    rendition = ImageOps.expand(rendition, (0, 0, right_padding, bottom_padding), "white")
    rendition = _downscale_image(rendition)
    rendition.info.clear()  # Remove metadata such as the GPS position.
    output_path = Path(f"{stem}-{rendition.width}x{rendition.height}.jpg")
    try:
        # A valid file is not rewritten: another Pillow version could change pixels that a prompt cache was built from.
        if not _is_valid_jpeg(output_path):
            with atomic_write(output_path) as temporary_path:
                rendition.save(temporary_path, "JPEG", quality=90, subsampling=0)
    except OSError as error:
        raise ParseError(f"A copy for the model cannot be written ({error.strerror}): check the disk.") from error
    yield str(output_path)


def _is_valid_jpeg(path: Path) -> bool:
    try:
        with Image.open(path, formats=["JPEG"]) as image:
            image.load()
    except OSError:
        return False
    return True


def _validate_pixel_count(image: Image.Image) -> None:
    if image.width * image.height > MAX_IMAGE_PIXELS:
        raise ParseError(f"It has more than {MAX_IMAGE_PIXELS // 10**6} megapixels: use a smaller copy.")


def _render_pdf_page(path: Path, page_number: int) -> Image.Image:
    with closing(pypdfium2.PdfDocument(path)) as document:
        document.init_forms()
        page_index = page_number - 1
        width, height = document[page_index].get_size()
        # Rendering at twice the final size and downscaling gives smoother small text.
        scale = 2 * math.sqrt(MAX_RENDITION_PIXELS / width / height)
        image: Image.Image = document[page_index].render(scale=scale).to_pil()
        return _downscale_image(image.convert("RGB"))


def _render_image(path: Path, page_number: int) -> Image.Image:
    """Return one frame of an image file as an upright, opaque and downscaled RGB image."""
    with open_image(path) as source_image:
        if page_number > 1:
            source_image.seek(page_number - 1)
        _validate_pixel_count(source_image)
        image = ImageOps.exif_transpose(source_image)
    if image.mode.startswith(("I", "F")):  # Pillow would clip grayscale values of more than 8 bits to white.
        levels = numpy.asarray(image, "float32").clip(0)
        scale = 255 / (levels.max() or 1)
        image = Image.fromarray((levels * scale).astype("uint8"))
    if not image.has_transparency_data:
        return _downscale_image(image.convert("RGB"))
    image = _downscale_image(image.convert("RGBA"))
    alpha = image.getchannel("A")
    is_light = bool(alpha.getbbox()) and ImageStat.Stat(image.convert("L"), alpha).mean[0] > LIGHT_LUMINANCE_THRESHOLD
    background_color = "dimgray" if is_light else "white"  # White text must stay visible.
    opaque_image = Image.new("RGB", image.size, background_color)
    opaque_image.paste(image, mask=alpha)
    return opaque_image


def _downscale_image(image: Image.Image) -> Image.Image:
    """Return `image` resized to at most `MAX_RENDITION_PIXELS` pixels."""
    scale = min(1, math.sqrt(MAX_RENDITION_PIXELS / image.width / image.height))
    width, height = (max(1, int(side_length * scale)) for side_length in image.size)
    return image.resize((width, height), Image.Resampling.LANCZOS, reducing_gap=3)
