"""Smoke tests that `pinyon doctor` runs against the configured model."""

from collections.abc import Awaitable, Callable
from contextlib import aclosing
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory

from PIL import Image, ImageDraw

from engine.mlx.model import MlxModel
from engine.model import (
    BackendUnavailable,
    Model,
    ModelError,
    ModelMessage,
    ModelRequest,
    ModelResponse,
    SamplingParams,
    ToolSchema,
)

SELFTEST_TENANT = "selftest"
MAX_RESTORE_DIVERGENCE = 0.01  # This limits the total variation distance between next-token distributions.
TEST_IMAGE_NUMBER = "4729"
_WEATHER_TOOL = ToolSchema(
    "get_weather",
    "Look up the weather in a city.",
    {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]},
)


@dataclass(frozen=True)
class CheckResult:
    """The outcome of one check."""

    name: str
    ok: bool
    detail: str  # This states the observation and, for a failure, the fix.


async def run_checks(model: Model) -> list[CheckResult]:
    """Run the checks that apply to `model`. If it cannot answer a simple question, skip the remaining checks."""
    results = [await _run_check("reply", lambda: _check_response(model))]
    if results[0].ok:
        results.append(await _run_check("tool call", lambda: _check_tool_call(model)))
        profile = await model.wait_until_ready()
        if profile.supports_images:
            results.append(await _run_check("photo", lambda: _check_vision(model)))
        if isinstance(model, MlxModel):
            results.append(await _run_check("restored cache", lambda: _check_cache_restore(model)))
    await model.erase_caches(SELFTEST_TENANT)
    return results


async def _run_check(name: str, check: Callable[[], Awaitable[tuple[bool, str]]]) -> CheckResult:
    try:
        ok, detail = await check()
    except ModelError as error:
        return CheckResult(name, False, str(error))
    return CheckResult(name, ok, detail)


async def _check_response(model: Model) -> tuple[bool, str]:
    response = await _get_response(model, "What is the capital of France?")
    if "paris" in response.text.lower():
        return True, "The model answers a simple question."
    return False, "The model cannot name the capital of France: download it again, or choose another PINYON_MODEL."


async def _check_tool_call(model: Model) -> tuple[bool, str]:
    response = await _get_response(model, "Use your tool to look up the weather in Oslo.", _WEATHER_TOOL)
    if any(not call.error and "oslo" in str(call.arguments).lower() for call in response.tool_calls):
        return True, "The model calls a tool correctly."
    return False, "The model did not call a tool when told to, so agents can only chat: choose a larger PINYON_MODEL."


async def _check_vision(model: Model) -> tuple[bool, str]:
    image = Image.new("RGB", (512, 256), "white")
    ImageDraw.Draw(image).text((256, 128), TEST_IMAGE_NUMBER, "black", anchor="mm", font_size=140)
    with TemporaryDirectory() as directory:
        image_path = Path(directory, "number.png")
        image.save(image_path)
        prompt = "Which number is in this picture? Answer in digits."
        response = await _get_response(model, prompt, image_paths=(image_path,))
    digits = "".join(filter(str.isdigit, response.text))
    if TEST_IMAGE_NUMBER in digits:
        return True, "The model reads a number from a picture."
    if isinstance(model, MlxModel):
        hint = "choose another PINYON_MODEL"
    else:
        hint = "give the server a vision model, or set PINYON_MODEL_SEES_IMAGES=false"
    return False, f"The model cannot read a number from a picture, so it will misread photos: {hint}."


async def _check_cache_restore(model: MlxModel) -> tuple[bool, str]:
    divergence = await model.measure_restore_divergence()
    if divergence <= MAX_RESTORE_DIVERGENCE:
        return True, f"A restored cache agrees with a cold prefill to within {divergence:.1e}."
    hint = "serve this model through PINYON_MODEL_URL"
    return False, f"A restored cache differs from a cold prefill by {divergence:.2f}: {hint}."


async def _get_response(
    model: Model, prompt: str, *tools: ToolSchema, image_paths: tuple[Path, ...] = ()
) -> ModelResponse:
    """Return the greedy response to `prompt`. Raise ModelError instead of waiting for an unavailable backend."""
    request = ModelRequest(
        messages=(
            ModelMessage("system", "You are a helpful assistant."),
            ModelMessage("user", prompt, image_paths=image_paths),
        ),
        tenant=SELFTEST_TENANT,
        cache_key=SELFTEST_TENANT,
        tools=tools,
        max_tokens=96,
        sampling=SamplingParams(temperature=0),
    )
    async with aclosing(model.stream_response(request)) as events:
        while True:
            event = await anext(events)
            if isinstance(event, ModelResponse):
                return event
            if isinstance(event, BackendUnavailable):
                raise ModelError(f"No answer ({event.reason}): check the network and the model's settings.")
