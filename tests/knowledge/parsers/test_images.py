import io
import struct
import zlib
from pathlib import Path

import numpy
import pytest
from PIL import ExifTags, Image

from knowledge.errors import ParseError
from knowledge.parsers import images
from tests.harness.images import build_image, build_scanned_pdf, get_pixel_color

FIXTURES_DIRECTORY = Path(__file__).parents[2] / "fixtures"
EXIF_ROTATE_90_CLOCKWISE = 6


def create_rendition(path, page_number=0):
    """Write a rendition of `path`, assert the properties that every rendition has, and return it."""
    (rendition_path,) = images.write_jpeg_rendition(str(path), page_number, str(path.parent / ".rendition"))
    rendition = Image.open(rendition_path)
    assert rendition.format == "JPEG"
    assert rendition.mode == "RGB"
    assert not rendition.getexif()
    assert rendition_path.endswith(f"-{rendition.width}x{rendition.height}.jpg")
    assert rendition.width * rendition.height <= images.MAX_RENDITION_PIXELS
    return rendition


def build_png_with_declared_size(width, height):
    """Return a small PNG whose header declares `width` and `height`."""
    data = build_image(image_format="PNG")
    header = b"IHDR" + struct.pack(">IIBBBBB", width, height, 8, 2, 0, 0, 0)
    return data[:12] + header + struct.pack(">I", zlib.crc32(header)) + data[33:]


@pytest.mark.parametrize("filename", ["a.jpg", "a.png", "a.webp", "a.tiff", "a.heic"])
def test_rendition_applies_exif_orientation(tmp_path, filename):
    path = tmp_path / filename
    if path.suffix == ".heic":  # pi_heif cannot encode, so the same image is stored as a fixture.
        path.write_bytes((FIXTURES_DIRECTORY / "sideways.heic").read_bytes())
    else:
        image = Image.new("RGB", (128, 64), "red")
        image.paste("blue", (64, 0, 128, 64))
        exif = Image.Exif()
        exif[ExifTags.Base.Orientation] = EXIF_ROTATE_90_CLOCKWISE
        image.save(path, exif=exif)
    rendition = create_rendition(path)
    assert rendition.size == (64, 128)
    assert get_pixel_color(rendition, (30, 10)) == "red"
    assert get_pixel_color(rendition, (30, 118)) == "blue"


@pytest.mark.parametrize("size", [(4000, 3000), (1, 1), (30_000, 2), (3, 9000)])
def test_rendition_size_is_within_vision_tower_limits(tmp_path, size):
    path = tmp_path / "a.jpg"
    path.write_bytes(build_image(size=size))
    rendition = create_rendition(path)
    assert max(rendition.size) / min(rendition.size) < 200
    if size == (4000, 3000):
        assert rendition.size == (1182, 886)


@pytest.mark.parametrize(("mode", "color"), [("RGBA", "black"), ("RGBA", "white"), ("LA", "black"), ("P", "black")])
def test_rendition_of_transparent_image_has_contrasting_background(tmp_path, mode, color):
    path = tmp_path / "a.png"
    image = Image.new("RGBA", (64, 64), (0, 0, 0, 0))
    image.paste(color, (16, 16, 48, 48))
    image.convert(mode).save(path)
    rendition = create_rendition(path).convert("L")
    assert abs(rendition.getpixel((32, 32)) - rendition.getpixel((2, 2))) > 128


@pytest.mark.parametrize("filename", ["a.png", "a.tiff"])
def test_rendition_scales_16_bit_grayscale(tmp_path, filename):
    levels = numpy.repeat(numpy.array([[1000, 32768, 65535]], "uint16"), 16, axis=1).repeat(16, axis=0)
    Image.fromarray(levels).save(tmp_path / filename)
    rendition = create_rendition(tmp_path / filename).convert("L")
    assert [rendition.getpixel((x, 8)) for x in (8, 24, 40)] == pytest.approx([4, 127, 255], abs=3)


def test_rendition_selects_pdf_or_tiff_page_by_number(tmp_path):
    pdf_path = tmp_path / "a.pdf"
    pdf_path.write_bytes(build_scanned_pdf("red", "blue"))
    tiff_path = tmp_path / "a.tif"
    first_page, second_page = (Image.new("RGB", (9, 9), color) for color in ("red", "blue"))
    first_page.save(tiff_path, save_all=True, append_images=[second_page])
    assert [chunk.text for chunk in images.parse_image(tiff_path)] == ["1", "2"]
    assert get_pixel_color(create_rendition(pdf_path, 2)) == "blue"
    assert get_pixel_color(create_rendition(tiff_path, 2)) == "blue"


def test_corrupt_or_oversized_image_raises_and_writes_nothing(tmp_path):
    noise_jpeg = io.BytesIO()
    Image.effect_noise((300, 300), 60).save(noise_jpeg, "JPEG")
    heic = (FIXTURES_DIRECTORY / "sideways.heic").read_bytes()
    postscript = b"%!PS-Adobe-3.0 EPSF-3.0\n%%BoundingBox: 0 0 9 9\n"
    path = tmp_path / "a.jpg"
    for corrupt_data in (b"", b"words", noise_jpeg.getvalue()[:9000], heic[:-20], postscript):
        path.write_bytes(corrupt_data)
        with pytest.raises(ParseError, match="damaged"):
            create_rendition(path)
    path.write_bytes(build_png_with_declared_size(60_000, 60_000))
    with pytest.raises(ParseError, match="120 megapixels"):
        create_rendition(path)
    assert list(tmp_path.iterdir()) == [path]
