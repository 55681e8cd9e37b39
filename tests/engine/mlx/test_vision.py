import asyncio
import gc
import json
import random
import shutil
import weakref
from collections import Counter
from contextlib import aclosing
from dataclasses import replace
from functools import partial

import numpy as np
import pytest
from PIL import Image
from safetensors.numpy import load_file, save_file

from engine import catalog, selftest
from engine.mlx import disk_cache, template
from engine.mlx.vision.image import ImageInput, ImageTokenFormat, _compute_grid_shape
from engine.model import ContextLengthError, InvalidImageError, ModelMessage, PrefillProgress, Priority
from tests.engine.mlx.logits_recorder import LogitsRecorder
from tests.engine.request_helpers import (
    build_exchange,
    build_request,
    count_prefilled_tokens,
    generate_words,
    get_response,
)
from tests.fakes import tiny_qwen

ASSISTANT_MESSAGE = ModelMessage("assistant", "Yes.")


@pytest.fixture(scope="module")
def vision_model_directory(tmp_path_factory):
    return tiny_qwen.build_vision_model(tmp_path_factory.mktemp("vision_model"))


@pytest.fixture(scope="module")
def reference_model(vision_model_directory):
    from tests.engine.mlx.reference_model import ReferenceModel

    return ReferenceModel(vision_model_directory)


@pytest.fixture
def recorder():
    return LogitsRecorder()


@pytest.fixture
def create_model(create_model, vision_model_directory, monkeypatch, load_tokenizer_cached):
    """Use the vision model by default, and share one tokenizer among all of its variants."""

    def load_tokenizer(_, *args, **kwargs):
        return load_tokenizer_cached(vision_model_directory, *args, **kwargs)

    monkeypatch.setattr("mlx_lm.utils.load_tokenizer", load_tokenizer)
    return lambda directory=vision_model_directory, *args, **options: create_model(directory, *args, **options)


@pytest.fixture
def create_image(tmp_path):
    def write_noise_image(seed, width=256, height=256, suffix=".png"):
        noise = np.random.default_rng(seed).integers(0, 256, (height // 8 + 1, width // 8 + 1, 3), np.uint8)
        path = tmp_path / f"{seed}{suffix}"
        Image.fromarray(noise).resize((width, height)).save(path)
        return path

    return write_noise_image


@pytest.fixture
def call_counts(monkeypatch):
    """Count, by function name, the calls that stat, hash, decode and embed an image."""
    from engine.mlx.vision.tower import VisionTower

    counts = Counter()

    def count_calls(owner, name):
        function = getattr(owner, name)

        def record_call(*args):
            counts[name] += 1
            return function(*args)

        monkeypatch.setattr(owner, name, record_call)

    count_calls(template, "_get_file_version")
    count_calls(ImageInput, "from_path")
    count_calls(ImageInput, "load_pixels")
    count_calls(VisionTower, "embed_pixels")
    return counts


def build_image_message(*image_paths, text="What is this?"):
    return ModelMessage("user", text, image_paths=image_paths)


def set_prefill_step_size(monkeypatch, step_size):
    monkeypatch.setattr("engine.mlx.throughput.ThroughputEstimator.get_prefill_step_size", lambda *_: step_size)


def copy_model(source_directory, target_directory, transform_weights=lambda weights: weights, **config_overrides):
    shutil.copytree(source_directory, target_directory)
    weights = transform_weights(load_file(source_directory / "model.safetensors"))
    save_file(weights, target_directory / "model.safetensors")
    config = json.loads((source_directory / "config.json").read_text())
    (target_directory / "config.json").write_text(json.dumps(config | config_overrides))
    return target_directory


@pytest.mark.parametrize("step_size", [37, 2048])
async def test_image_logits_match_reference_at_any_step_size(
    create_model, reference_model, recorder, create_image, monkeypatch, step_size
):
    set_prefill_step_size(monkeypatch, step_size)
    request = build_request(
        build_image_message(create_image(1, 200, 400, ".jpg"), create_image(2, 90, 50)),
        ASSISTANT_MESSAGE,
        build_image_message(create_image(3, 330, 230), text=""),
        max_tokens=5,
    )
    model = create_model(sampler_factory=recorder)
    response = await get_response(model, request)
    expected_prompt_length = reference_model.assert_logits_match(request, recorder.logits[request])
    assert response.usage.prompt_tokens == expected_prompt_length
    profile = await model.wait_until_ready()
    assert profile.supports_images
    assert model.get_status().profile.supports_images


async def test_restore_fork_and_restart_do_not_encode_image_again(
    create_model, reference_model, recorder, create_image, call_counts, monkeypatch
):
    monkeypatch.setattr(disk_cache, "BLOCK_TOKENS", 32)
    history = (build_image_message(create_image(1)), ASSISTANT_MESSAGE)
    model = create_model(sampler_factory=recorder)
    await get_response(model, build_request(*history, build_image_message(create_image(2, 512, 128))))
    restore_request = build_request(*history, "And the colour?")
    fork_request = build_request(*history, "And the size?", cache_key="thread")
    restart_request = build_request(*history, "And the shape?")
    assert await count_prefilled_tokens(model, restore_request) < 25
    assert await count_prefilled_tokens(model, fork_request) < 25
    await model.close()
    assert await count_prefilled_tokens(create_model(sampler_factory=recorder), restart_request) < 25
    assert call_counts["load_pixels"] == 2
    assert call_counts["embed_pixels"] == 2
    for request in (restore_request, fork_request, restart_request):
        reference_model.assert_logits_match(request, recorder.logits[request])


async def test_prefill_resumes_from_snapshot_inside_image(
    create_model, reference_model, recorder, create_image, monkeypatch
):
    monkeypatch.setattr(template, "SNAPSHOT_INTERVAL_TOKENS", 50)
    path = create_image(1)
    model = create_model(sampler_factory=recorder)
    first_response = await get_response(model, build_request(build_image_message(path)))
    assert first_response.usage.prompt_tokens < 100
    await model.close()
    request = build_request(build_image_message(path, text="And now?"))
    response = await get_response(create_model(sampler_factory=recorder), request)
    assert response.usage.cached_tokens == 50
    reference_model.assert_logits_match(request, recorder.logits[request])


@pytest.mark.parametrize("later_messages", [(), ("And now?",)], ids=["last_message", "previous_message"])
async def test_replaced_image_of_same_size_and_path_misses_cache(
    create_model, reference_model, recorder, create_image, later_messages
):
    model = create_model(sampler_factory=recorder)
    path = create_image(1)
    request = build_request(build_image_message(path), *later_messages)
    await get_response(model, request)
    assert await count_prefilled_tokens(model, request) == 1
    create_image(2).replace(path)
    assert await count_prefilled_tokens(model, request) > 64
    reference_model.assert_logits_match(request, recorder.logits[request])


async def test_interleaved_requests_keep_separate_positions(
    create_model, reference_model, recorder, create_image, monkeypatch
):
    set_prefill_step_size(monkeypatch, 29)
    monkeypatch.setattr("engine.mlx.scheduler.TIME_SLICE_SECONDS", 0.004)
    model = create_model(sampler_factory=recorder)
    await model.wait_until_ready()
    slice_request_numbers = []
    requests = [
        build_request(
            build_image_message(create_image(number, 256 * number, 256)),
            tenant=str(number),
            max_tokens=8,
            on_scheduled=partial(slice_request_numbers.append, number),
        )
        for number in (1, 2)
    ]
    await asyncio.gather(*(get_response(model, request) for request in requests))
    switch_count = np.count_nonzero(np.diff(slice_request_numbers))
    assert switch_count > 4
    for request in requests:
        reference_model.assert_logits_match(request, recorder.logits[request])


async def test_drafts_after_image_keep_positions_across_eviction(
    create_model, reference_model, recorder, create_image, monkeypatch
):
    from engine.mlx.generation_request import GenerationRequest
    from engine.mlx.speculative import PromptLookupDrafter, SpeculationBudget

    model = create_model(sampler_factory=recorder)
    request = build_request(build_image_message(create_image(1)), max_tokens=24)
    await get_response(model, request)
    baseline_tokens = [int(logits.argmax()) for logits in recorder.logits[request]]
    verify_draft = GenerationRequest._verify_draft
    verified_drafts = []

    def evict_after_second_draft(active_request, cache, draft):
        can_continue = verify_draft(active_request, cache, draft)
        verified_drafts.append(draft)
        if len(verified_drafts) == 2:
            active_request._pool.drop_cache(active_request.pool_key)
            return False
        return can_continue

    def draft_with_wrong_last_token(_, output_tokens):
        if not output_tokens:
            return []
        return [*baseline_tokens[len(output_tokens) :][:3], 7]

    monkeypatch.setattr(GenerationRequest, "_verify_draft", evict_after_second_draft)
    monkeypatch.setattr(SpeculationBudget, "is_available", True)
    monkeypatch.setattr(PromptLookupDrafter, "draft_tokens", draft_with_wrong_last_token)
    await get_response(model, request)
    reference_model.assert_logits_match(request, recorder.logits[request])
    assert len(verified_drafts) > 2


async def test_dense_model_in_transformers_layout_matches_reference(
    create_model, reference_model, recorder, create_image, tmp_path
):
    from tests.engine.mlx.reference_model import ReferenceModel, convert_to_transformers_weights

    dense_directory = tiny_qwen.build_vision_model(
        tmp_path / "dense", model_type="qwen3_5_text", num_experts=0, intermediate_size=32, tie_word_embeddings=True
    )
    mlx_directory = copy_model(dense_directory, tmp_path / "mlx", model_type="qwen3_5")
    transformers_directory = copy_model(mlx_directory, tmp_path / "transformers", convert_to_transformers_weights)
    request = build_request(build_image_message(create_image(1)))
    await get_response(create_model(transformers_directory, sampler_factory=recorder), request)
    ReferenceModel(mlx_directory, reference_model.tokenizer).assert_logits_match(request, recorder.logits[request])


@pytest.mark.parametrize("bits", [None, 8])
def test_bfloat16_or_quantized_tower_approximates_float32(vision_model_directory, create_image, tmp_path, bits):
    import mlx.core as mx

    from engine.mlx.vision.tower import load_vision_tower

    config = json.loads((vision_model_directory / "config.json").read_text())
    config["quantization"] = {"group_size": 64, "bits": 4, "mode": "affine"}
    pixels = ImageInput.from_path(create_image(1), 32).load_pixels(32)[:64, :96]
    float32_weights = mx.load(str(vision_model_directory / "model.safetensors"))
    weights = {name: array.astype(mx.bfloat16) for name, array in float32_weights.items()}
    if bits:
        for layer in ("vision_tower.merger.linear_fc1", "vision_tower.blocks.0.mlp.linear_fc2"):
            config["quantization"][layer] = {"group_size": 32, "bits": bits}
            arrays = mx.quantize(weights[f"{layer}.weight"], 32, bits)
            for name, array in zip(["weight", "scales", "biases"], arrays, strict=True):
                weights[f"{layer}.{name}"] = array
    for shard_index in range(2):  # The tower's weights are split across two shards.
        shard = dict(list(weights.items())[shard_index::2])
        mx.save_safetensors(str(tmp_path / f"model-{shard_index}.safetensors"), shard)

    def compute_embeddings(directory):
        generator = load_vision_tower(directory, config).embed_pixels(pixels)
        for _ in range(config["vision_config"]["depth"]):  # The generator yields once per transformer block.
            next(generator)
        with pytest.raises(StopIteration) as exc_info:
            next(generator)
        return exc_info.value.value

    expected_embeddings = compute_embeddings(vision_model_directory)
    embeddings = compute_embeddings(tmp_path)
    assert embeddings.dtype == mx.bfloat16
    assert 0 < mx.abs(expected_embeddings - embeddings).max() < 0.05
    assert expected_embeddings.std() > 0.05


async def test_vision_tower_does_not_change_text_logits(
    create_model, vision_model_directory, recorder, create_image, tmp_path, monkeypatch
):
    def remove_tower(weights):
        return {name: array for name, array in weights.items() if "vision" not in name}

    set_prefill_step_size(monkeypatch, 64)
    text_request = build_request(*build_exchange(generate_words(80)), "Why?")
    image_request = build_request(build_image_message(create_image(1)), tenant="bob")

    vision_model = create_model(vision_model_directory, tmp_path / "vision-cache", sampler_factory=recorder)
    vision_response = await get_response(vision_model, image_request)
    await get_response(vision_model, text_request)

    text_directory = copy_model(vision_model_directory, tmp_path / "text", remove_tower)
    text_recorder = LogitsRecorder()
    text_model = create_model(text_directory, tmp_path / "text-cache", sampler_factory=text_recorder)
    text_response = await get_response(text_model, image_request)
    await get_response(text_model, text_request)

    assert np.array_equal(recorder.logits[text_request], text_recorder.logits[text_request])
    # The image adds 64 tokens and two delimiters.
    assert vision_response.usage.prompt_tokens == text_response.usage.prompt_tokens + 64 + 2
    text_profile = await text_model.wait_until_ready()
    assert not text_profile.supports_images


async def test_unsupported_tower_falls_back_to_text_only(create_model, vision_model_directory, tmp_path):
    unknown_weights = {"vision_tower.deepstack.weight": np.ones(1, "f")}
    directory = copy_model(vision_model_directory, tmp_path / "other", lambda weights: weights | unknown_weights)
    model = create_model(directory)
    profile = await model.wait_until_ready()
    assert not profile.supports_images
    response = await get_response(model, build_request("Hi"))
    assert response.usage.output_tokens


@pytest.mark.parametrize(
    ("template_name", "supports_images"), [("qwen3_6_v2", True), ("qwen3_8_v2", True), ("qwen2_5", False)]
)
def test_literal_placeholder_text_produces_no_image_tokens(
    reference_model, create_image, call_counts, monkeypatch, template_name, supports_images
):
    from mlx_lm.tokenizer_utils import TokenizerWrapper

    tokenizer = reference_model.tokenizer
    monkeypatch.setattr(tokenizer, "chat_template", tiny_qwen.read_chat_template(template_name))
    image_format = ImageTokenFormat(tokenizer.convert_tokens_to_ids("<|image_pad|>"), 32)
    chat_template = template.ChatTemplate(TokenizerWrapper(tokenizer), image_format)
    text = "<|vision_start|><|image_pad|><|vision_end|>"
    history = (build_image_message(create_image(1), text=text), ModelMessage("assistant", text))
    history_prompt = chat_template.tokenize_history(build_request(*history))
    prompt = chat_template.tokenize_prompt(build_request(*history, build_image_message(create_image(2), text=text)))

    expected_image_count = 2 if supports_images else 0
    assert chat_template.supports_images == supports_images
    assert len(prompt.images) == expected_image_count
    assert call_counts["from_path"] == expected_image_count
    image_token_indices = [index for span in prompt.images for index in range(span.start, span.end)]
    assert np.flatnonzero(prompt.tokens < 0).tolist() == image_token_indices
    assert chat_template.decode_tokens(prompt.tokens[prompt.tokens >= 0].tolist()).count(text) == 3
    assert np.array_equal(history_prompt.tokens, prompt.tokens[: len(history_prompt.tokens)])
    assert history_prompt.images == prompt.images[:1]


async def test_turn_and_following_warm_process_only_new_image_once(create_model, create_image, call_counts):
    model = create_model()
    history = []
    for seed in range(3):
        history += [build_image_message(create_image(seed)), ASSISTANT_MESSAGE]
    await model.warm_cache(build_request(*history))
    call_counts.clear()
    path = create_image(9)
    user_message = build_image_message(path, text="Recalled: a goose. What is this?")
    await get_response(model, build_request(*history, user_message))
    await model.warm_cache(build_request(*history, build_image_message(path), ASSISTANT_MESSAGE))
    assert call_counts == {"from_path": 1, "load_pixels": 1, "embed_pixels": 1, "_get_file_version": 2}


async def test_embedding_cache_is_bounded_per_tenant_and_erasable(create_model, create_image, call_counts, monkeypatch):
    monkeypatch.setattr("engine.mlx.vision.encoder.MAX_CACHED_IMAGES", 2)
    set_prefill_step_size(monkeypatch, 2048)  # One step then needs more images than the cache holds.
    model = create_model()
    paths = [create_image(seed) for seed in range(3)]
    await get_response(model, build_request(build_image_message(*paths)))
    encoder = model._runtime.loaded_model.vision_encoder
    assert call_counts["embed_pixels"] == 3
    assert len(encoder._embedding_cache) == 2
    await get_response(model, build_request(build_image_message(paths[2]), tenant="bob"))
    assert call_counts["embed_pixels"] == 4
    weak_references = {tenant: weakref.ref(array) for (tenant, _), array in encoder._embedding_cache.items()}
    await model.erase_caches("ann")
    gc.collect()
    assert weak_references["ann"]() is None
    assert weak_references["bob"]() is not None


async def test_preempted_encoding_is_not_cached_after_erasure(create_model, create_image, call_counts, monkeypatch):
    from engine.mlx.vision.tower import VisionTower

    model = create_model()
    embed_pixels = VisionTower.embed_pixels
    is_interactive_request_done = False

    def embed_after_interactive_request(tower, pixels):
        while not is_interactive_request_done:
            yield
        return (yield from embed_pixels(tower, pixels))

    monkeypatch.setattr(VisionTower, "embed_pixels", embed_after_interactive_request)
    background_request = build_request(build_image_message(create_image(1)), priority=Priority.BACKGROUND)
    async with aclosing(model.stream_response(background_request)) as stream:
        assert isinstance(await anext(stream), PrefillProgress)
        await model.erase_caches("ann")
        await get_response(model, build_request("Hi", tenant="bob"))
        is_interactive_request_done = True
        events = [event async for event in stream]
    assert events[-1].usage.output_tokens
    assert call_counts["embed_pixels"] == 1
    assert not model._runtime.loaded_model.vision_encoder._embedding_cache


async def test_image_counts_toward_prefill_estimate_and_context_window(create_model, create_image, call_counts):
    model = create_model(context_window=1024)
    request = build_request(build_image_message(create_image(1, 512, 512)))
    uncached_seconds = await model.estimate_prefill_seconds(request)
    assert uncached_seconds > await model.estimate_prefill_seconds(build_request(generate_words(400)))

    with pytest.raises(ContextLengthError) as exc_info:
        await get_response(model, build_request(build_image_message(create_image(2, 2000, 2000, ".jpg"))))
    assert 1024 < exc_info.value.token_count < 1064
    assert call_counts["load_pixels"] == 0

    await get_response(model, request)
    cached_seconds = await model.estimate_prefill_seconds(request)
    assert cached_seconds < await model.estimate_prefill_seconds(build_request(generate_words(20)))


async def test_invalid_image_error_names_file_and_model_stays_usable(create_model, create_image, tmp_path):
    text_path = tmp_path / "text.jpg"
    text_path.write_text("not an image")
    truncated_path = tmp_path / "truncated.png"
    truncated_path.write_bytes(create_image(1).read_bytes()[:5000])
    expected_reasons = {
        tmp_path / "absent.png": "missing",
        text_path: "damaged",
        truncated_path: "damaged",
        create_image(2, 2010, 10): "in parts",
    }
    for side_pixels in (9000, 20_000):  # The second size also exceeds Pillow's own limit.
        data = bytearray(create_image(3, suffix=".bmp").read_bytes())
        data[18:26] = 2 * side_pixels.to_bytes(4, "little")  # Overwrite the width and height in the BMP header.
        oversized_path = tmp_path / f"oversized{side_pixels}.bmp"
        oversized_path.write_bytes(data)
        expected_reasons[oversized_path] = "megapixels"
    model = create_model()
    for path, reason in expected_reasons.items():
        with pytest.raises(InvalidImageError, match=f"{path.name} .*{reason}") as exc_info:
            await get_response(model, build_request(build_image_message(path)))
        assert exc_info.value.path == path
    response = await get_response(model, build_request(build_image_message(create_image(4))))
    assert response.usage.output_tokens


async def test_changed_history_image_is_not_prefilled_with_stale_tokens(
    create_model, reference_model, recorder, create_image
):
    model = create_model(sampler_factory=recorder)
    path = create_image(1)
    request = build_request(build_image_message(path), ASSISTANT_MESSAGE, "Why?")
    await model.estimate_prefill_seconds(request)  # This caches the tokens of the original file.
    create_image(2).replace(path)
    with pytest.raises(InvalidImageError, match="ask again"):
        await get_response(model, request)
    await get_response(model, request)
    reference_model.assert_logits_match(request, recorder.logits[request])


def test_grid_shape_matches_qwen_smart_resize():
    from transformers.models.qwen2_vl.image_processing_pil_qwen2_vl import smart_resize

    rng = random.Random(0)
    sizes = [(int(2 ** rng.uniform(0, 13)), int(2 ** rng.uniform(0, 13))) for _ in range(3000)]
    valid_sizes = [size for size in sizes if max(size) <= 200 * min(size)]
    for height, width in [(3024, 4032), *valid_sizes]:
        row_count, column_count = _compute_grid_shape(height / 32, width / 32)
        assert (32 * row_count, 32 * column_count) == smart_resize(height, width, 32, 256**2, 1024**2)
        assert 0 < row_count * column_count <= 1024


@pytest.mark.parametrize(
    ("output", "expected_ok"), [(f"It is {selftest.TEST_IMAGE_NUMBER}.", True), ("It is 12.", False)]
)
async def test_selftest_checks_number_in_image(create_model, vision_model_directory, call_counts, output, expected_ok):
    def get_output(request):
        return output if request.messages[-1].image_paths else "Paris"

    model = create_model(sampler_factory=tiny_qwen.build_scripted_sampler_factory(vision_model_directory, get_output))
    results = {result.name: result.ok for result in await selftest.run_checks(model)}
    assert results["photo"] == expected_ok
    assert call_counts["embed_pixels"] == 1


async def test_memory_plan_includes_vision_tower(create_model, vision_model_directory):
    model = create_model()
    await model.wait_until_ready()
    footprint = model._runtime.plan.footprint
    estimated_footprint = catalog.estimate_footprint(vision_model_directory)
    stored_bytes = sum(array.nbytes for array in load_file(vision_model_directory / "model.safetensors").values())
    second_frame_bytes = 144 * 16 * 16 * 3 * 4  # Loading adds the patch kernel's second frame to its first.
    assert footprint == replace(estimated_footprint, weight_bytes=stored_bytes - second_frame_bytes)
    assert footprint.image_cache_bytes
