import asyncio
import json
import subprocess
import sys
from dataclasses import replace
from itertools import groupby

import pytest

from engine import catalog, selftest
from engine.mlx import model as mlx_model
from engine.model import (
    BackendUnavailable,
    ContextLengthError,
    DiskFullError,
    ModelConnectionError,
    ModelError,
    ModelMessage,
    PartialText,
    PrefillProgress,
    Priority,
    SamplingParams,
)
from tests.engine.request_helpers import (
    LITERAL_TAG_TEXTS,
    MATRIX_TEXT,
    NOTE_TOOL,
    build_request,
    collect_events,
    count_prefilled_tokens,
    generate_words,
    get_response,
)
from tests.fakes import tiny_qwen


@pytest.fixture
def create_scripted_model(create_model, tiny_model_directory):
    """Return a factory for models that generate a fixed output for every request."""

    def build_model(output):
        sampler_factory = tiny_qwen.build_scripted_sampler_factory(tiny_model_directory, lambda _: output)
        return create_model(sampler_factory=sampler_factory)

    return build_model


async def test_fallback_model_answers_and_reports_capabilities(create_model):
    model = create_model(catalog.FALLBACK_MODEL)
    request = build_request(
        "Recalled: my cat is called Pepper.\n\nWhat is my cat called?", tools=(NOTE_TOOL,), max_tokens=16
    )
    response = await get_response(model, request)
    assert "Pepper" in response.text
    results = {result.name: result.ok for result in await selftest.run_checks(model)}
    assert results == {"reply": True, "tool call": False, "restored cache": True}
    status = model.get_status()
    assert status.state == "ready"
    assert status.profile.context_window == 8192
    assert status.queued_count == 0
    assert status.prompt_tps > 0
    assert status.generation_tps > 0


async def test_selftest_passes_tool_call_and_detects_broken_restore(create_model, tiny_model_directory, monkeypatch):
    def get_output(request):
        return tiny_qwen.format_tool_call("get_weather", city="Oslo") if request.tools else "Paris."

    model = create_model(sampler_factory=tiny_qwen.build_scripted_sampler_factory(tiny_model_directory, get_output))
    assert [result.ok for result in await selftest.run_checks(model)] == [True, True, True]
    monkeypatch.setattr("engine.mlx.prompt_cache.PromptCache._set_state", lambda *_: None)
    assert await model.measure_restore_divergence() > selftest.MAX_RESTORE_DIVERGENCE


async def test_stream_emits_progress_and_partial_text_before_response(create_scripted_model):
    output = "Привет, 世界 🙂"
    model = create_scripted_model(output)
    *events, response = await collect_events(model, build_request(generate_words(100), max_tokens=50))
    final_progress = [event for event in events if isinstance(event, PrefillProgress)][-1]
    partial_texts = [event.text for event in events if isinstance(event, PartialText)]
    assert final_progress.processed_tokens == final_progress.total_tokens
    assert final_progress.total_tokens == response.usage.prompt_tokens - 1
    assert response.text == output
    assert response.finish_reason == "stop"
    assert partial_texts
    assert all(response.text.startswith(text) for text in partial_texts)


async def test_thinking_text_and_its_tool_calls_are_not_emitted(create_scripted_model):
    model = create_scripted_model(f"secret {tiny_qwen.format_tool_call('note', text='secret')}</think>\n\nHello.")
    request = build_request("Hi", tools=(NOTE_TOOL,), max_thinking_tokens=200, max_tokens=20)
    events = await collect_events(model, request)
    assert events[-1].text == "Hello."
    assert events[-1].tool_calls == ()
    assert "secret" not in repr(events)


@pytest.mark.parametrize("thinking_text", [" secret" * 10, " secret" * 9 + tiny_qwen.EOS_TOKEN], ids=["limit", "eos"])
async def test_unclosed_thinking_block_is_closed_before_answer(create_scripted_model, thinking_text):
    model = create_scripted_model(f"{thinking_text}Hello.")
    response = await get_response(model, build_request("Hi", max_thinking_tokens=10, max_tokens=20))
    assert response.text == "Hello."
    assert response.finish_reason == "stop"


async def test_literal_tags_and_repeated_data_rows_are_preserved(create_scripted_model):
    output = "\n".join([LITERAL_TAG_TEXTS[4], *LITERAL_TAG_TEXTS[1:3], LITERAL_TAG_TEXTS[5], MATRIX_TEXT])
    model = create_scripted_model(output)
    response = await get_response(model, build_request("Hi", tools=(NOTE_TOOL,), max_tokens=2000))
    assert response.text == output
    assert response.tool_calls == ()
    assert response.finish_reason == "stop"


async def test_literal_end_tag_does_not_close_thinking_block(create_scripted_model):
    model = create_scripted_model("They ask about `</think>` and </think>, secret\n</think>\n\nHello.")
    events = await collect_events(model, build_request("Hi", max_thinking_tokens=200, max_tokens=99))
    assert events[-1].text == "Hello."
    assert "secret" not in repr(events)


async def test_repetition_loop_is_truncated(create_scripted_model):
    sentence = "Furthermore, international organisations collaborate. "
    model = create_scripted_model("Well. " + sentence * 200)
    response = await get_response(model, build_request("Hi", max_tokens=2000))
    assert response.finish_reason == "loop"
    assert response.text.count("Furthermore") == 1
    assert response.usage.output_tokens < 400


async def test_tool_round_with_malformed_call_reuses_cached_prompt(create_scripted_model):
    valid_call_text = tiny_qwen.format_tool_call("note", text="null", count=3)
    malformed_call_text = valid_call_text.replace("</parameter>", "", 1)
    model = create_scripted_model(f"On it.\n\n{valid_call_text}\n{malformed_call_text}")
    request = build_request(generate_words(300), tools=(NOTE_TOOL,), max_tokens=200)
    response = await get_response(model, request)
    assert response.text == "On it."
    valid_call, malformed_call = response.tool_calls
    assert valid_call.arguments == {"text": "null", "count": 3}
    assert not valid_call.error
    assert malformed_call.arguments == {}
    assert malformed_call.error

    results = [ModelMessage("tool", call.error or "Done.", tool_call_id=call.id) for call in response.tool_calls]
    messages = (*request.messages, ModelMessage("assistant", response.text, response.tool_calls), *results)
    assert await count_prefilled_tokens(model, replace(request, messages=messages, max_tokens=1)) < 150


async def test_response_prefix_is_continued(create_model):
    model = create_model()
    request = build_request("Go on", max_tokens=12, sampling=SamplingParams(temperature=0, presence_penalty=0))
    response = await get_response(model, replace(request, response_prefix="Once upon a time"))
    assert response.text.startswith("Once upon a time")
    assert response.usage.output_tokens == 8
    unprefixed_response = await get_response(model, request)
    assert response.usage.prompt_tokens == unprefixed_response.usage.prompt_tokens + 4


async def test_context_window_rejects_long_prompt_and_limits_output(create_model):
    model = create_model(context_window=128)
    scheduled_slices = []
    with pytest.raises(ContextLengthError) as exc_info:
        await get_response(model, build_request(generate_words(200), on_scheduled=lambda: scheduled_slices.append(1)))
    assert exc_info.value.token_count > 200
    assert exc_info.value.context_window == 128
    assert not scheduled_slices
    for max_thinking_tokens in (0, 500):
        request = build_request(generate_words(80), max_tokens=500, max_thinking_tokens=max_thinking_tokens)
        response = await get_response(model, request)
        assert response.finish_reason == "length"
        assert response.text
        assert 120 < response.usage.prompt_tokens + response.usage.output_tokens <= 128


async def test_interactive_requests_interleave_and_preempt_background(create_model):
    model = create_model()
    loop = asyncio.get_running_loop()
    first_slice_started = asyncio.Event()
    slice_tenants = []

    async def submit_request(tenant, priority):
        def record_slice():
            slice_tenants.append(tenant)
            loop.call_soon_threadsafe(first_slice_started.set)

        prompt = generate_words(2500, tenant)
        return await get_response(
            model, build_request(prompt, tenant=tenant, priority=priority, on_scheduled=record_slice)
        )

    background_task = asyncio.create_task(submit_request("background", Priority.BACKGROUND))
    await first_slice_started.wait()
    await asyncio.gather(submit_request("ann", Priority.INTERACTIVE), submit_request("bob", Priority.INTERACTIVE))
    background_response = await background_task

    interactive_indices = [index for index, tenant in enumerate(slice_tenants) if tenant != "background"]
    interactive_period = slice_tenants[interactive_indices[0] : interactive_indices[-1] + 1]
    assert "background" not in interactive_period
    assert len(list(groupby(interactive_period))) > 3
    assert slice_tenants[-1] == "background"
    assert background_response.usage.cached_tokens == 0
    assert background_response.usage.output_tokens == 3


async def test_engine_survives_failed_request_until_closed(create_model):
    model = create_model()
    with pytest.raises(ModelError, match="ZeroDivisionError"):
        await get_response(model, build_request("Hi", on_scheduled=lambda: 1 / 0))
    response = await get_response(model, build_request("Hi"))
    assert response.text
    await model.close()
    with pytest.raises(ModelError, match="closed"):
        await get_response(model, build_request("Hi"))


async def test_secondary_eos_token_ends_response(create_scripted_model):
    model = create_scripted_model("Yes.<|endoftext|>No.")
    response = await get_response(model, build_request("Hi", max_tokens=20))
    assert response.text == "Yes."


@pytest.mark.parametrize("missing_file", ["config.json", "model.safetensors", "chat_template.jinja"])
async def test_missing_model_file_raises_actionable_message(create_model, tiny_model_directory, tmp_path, missing_file):
    directory = tiny_qwen.copy_with_template(tiny_model_directory, tmp_path / "broken", tiny_qwen.read_chat_template())
    (directory / missing_file).unlink()
    with pytest.raises(ModelError, match="PINYON_MODEL"):
        await create_model(directory).wait_until_ready()


@pytest.mark.parametrize(
    ("error_type", "expected_reason"), [(ModelConnectionError, "network"), (DiskFullError, "full disk")]
)
async def test_download_is_retried_after_network_or_disk_error(
    create_model, tiny_model_directory, monkeypatch, error_type, expected_reason
):
    can_download = False

    def download_snapshot(name):
        if not can_download:
            raise error_type
        return tiny_model_directory

    monkeypatch.setattr(catalog, "download_snapshot", download_snapshot)
    monkeypatch.setattr(mlx_model, "INITIAL_DOWNLOAD_DELAY_SECONDS", 0.1)
    stream = create_model("nobody/not-downloaded").stream_response(build_request("Hi"))
    first_event = await anext(stream)
    assert isinstance(first_event, BackendUnavailable)
    assert expected_reason in first_event.reason
    can_download = True
    events = [event async for event in stream]
    assert events[-1].text


def test_constructing_model_imports_no_heavy_modules():
    program = (
        "import json, sys, pathlib, engine.mlx.model, engine.remote.model, engine.selftest;"
        "engine.mlx.model.MlxModel('x', pathlib.Path('.')).get_status(); print(json.dumps(list(sys.modules)))"
    )
    process = subprocess.run([sys.executable, "-c", program], capture_output=True, check=True)
    imported_modules = set(json.loads(process.stdout))
    assert not {"mlx", "numpy", "transformers", "huggingface_hub"} & imported_modules
