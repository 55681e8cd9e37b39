"""Helpers that build test images and inspect the images in a model request."""

import base64
import io

from PIL import Image, ImageColor
from reportlab.pdfgen.canvas import Canvas

COLORS = ("red", "lime", "blue", "yellow", "cyan", "magenta", "black", "white")


def build_image(color="red", size=(64, 48), image_format="JPEG"):
    buffer = io.BytesIO()
    Image.new("RGB", size, color).save(buffer, image_format)
    return buffer.getvalue()


def build_scanned_pdf(*pages):
    """Return a PDF. Each of `pages` is a name in COLORS, for a scanned page of that color, or the page's text."""
    buffer = io.BytesIO()
    canvas = Canvas(buffer, pagesize=(600, 800), invariant=True)
    for page in pages:
        if page in COLORS:
            canvas.drawInlineImage(Image.new("RGB", (8, 8), page), 0, 0, 600, 800)
        else:
            canvas.drawString(50, 700, page)
        canvas.showPage()
    canvas.save()
    return buffer.getvalue()


def decode_request_images(request):
    parts = (
        part for message in request.messages if isinstance(message["content"], list) for part in message["content"]
    )
    encoded_images = (part["image_url"]["url"].partition(",")[2] for part in parts if "image_url" in part)
    return [Image.open(io.BytesIO(base64.b64decode(encoded_image))) for encoded_image in encoded_images]


def get_pixel_color(image, position=(0, 0)):
    """Return the name in COLORS that is nearest to the pixel at `position`."""
    pixel = image.getpixel(position)

    def compute_distance(color):
        channel_pairs = zip(ImageColor.getrgb(color), pixel, strict=True)
        return sum(abs(expected - actual) for expected, actual in channel_pairs)

    return min(COLORS, key=compute_distance)


def list_request_image_colors(request):
    return [get_pixel_color(image) for image in decode_request_images(request)]
