import base64
import io

import pytest
from PIL import Image, ImageOps

from engine import selftest
from engine.remote.model import RemoteModel
from tests.fakes.model_server import FakeModelServer


async def run_vision_check(image_response, *, supports_images):
    """Run all checks, and return the vision check's result, or None if it was skipped, and the last request."""
    async with FakeModelServer() as server:
        server.script = lambda request: image_response if "picture" in request.last_user_content else "Paris."
        model = RemoteModel(server.url, None, supports_images=supports_images)
        results = await selftest.run_checks(model)
        await model.close()
    vision_result = next((result for result in results if result.name == "photo"), None)
    return vision_result, server.requests[-1]


async def test_vision_check_is_skipped_without_image_support():
    result, _ = await run_vision_check("", supports_images=False)
    assert result is None


@pytest.mark.parametrize(("image_response", "expected_ok"), [("4,729", True), ("A cat.", False)])
async def test_vision_check_sends_legible_number_and_grades_response(image_response, expected_ok):
    result, request = await run_vision_check(image_response, supports_images=True)
    assert result.ok == expected_ok
    assert ("PINYON_MODEL_SEES_IMAGES" in result.detail) != expected_ok

    data_url = request.messages[-1]["content"][0]["image_url"]["url"]
    image = Image.open(io.BytesIO(base64.b64decode(data_url.partition(",")[2])))
    left, top, right, bottom = ImageOps.invert(image).getbbox()
    assert left > 0
    assert right < image.width
    assert right - left > 200
    assert bottom - top > 80
