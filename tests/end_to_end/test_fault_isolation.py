"""An invalid request, server response or file may fail one turn, but not later turns or those of other users."""

import asyncio
import itertools
import json
import os

import pytest

from agents.prompts.tokens import DEFAULT_WEIGHTS
from engine.remote import model as remote_model
from tests.fakes.model_server import DISCONNECT, ScriptedHttpError
from tests.harness.app import build_filler_text
from tests.harness.images import COLORS, build_image
from tests.harness.polling import wait_until

PERSONA_PATH = "agents/assistant/persona.md"


def count_images(request):
    return json.dumps(request.messages).count("data:image")


def build_error_script(status_code, message):
    def reject_request(request):
        raise ScriptedHttpError(status_code, message)

    return reject_request


def encode_delta_event(**delta):
    return f"data: {json.dumps({'choices': [{'delta': delta}]})}\n\n".encode()


def build_front_matter_writer(front_matter):
    return lambda path: path.write_text(f"---\n{front_matter}\n---\nYou cook.")


async def assert_all_users_are_answered(harness, expected_context_window=8192):
    for user, text in ((harness.bob, "hello from Bob"), (harness.ann, "hello from Ann")):
        initial_count = len(user.received_texts)
        await harness.run_turn(text, user)
        assert f"Re: {text}" in user.received_texts[initial_count:]
    assert harness.get_context().token_budget.context_window == expected_context_window


@pytest.mark.parametrize(("tokens_per_image", "expected_image_count"), [(1400, 4), (5000, 1), (20_000, 0)])
@pytest.mark.parametrize("error_has_token_counts", [True, False])
async def test_oversized_album_is_answered_with_the_images_that_fit(
    stopped_harness, tokens_per_image, expected_image_count, error_has_token_counts
):
    harness = await stopped_harness.start(model_sees_images=True)
    await harness.run_turn("Before the album")
    count_text_tokens = harness.model.count_tokens
    echo_script = harness.model.script

    def respond_if_images_fit(request):
        if tokens_per_image * count_images(request) >= 7000:
            raise ScriptedHttpError(413, "large")
        return echo_script(request)

    if error_has_token_counts:
        harness.model.count_tokens = lambda request: (
            count_text_tokens(request) + tokens_per_image * count_images(request)
        )
    else:
        harness.model.script = respond_if_images_fit
    for index in range(8):
        harness.ann.send_image(build_image(COLORS[index]), media_group_id="album")
    await harness.wait_until_idle()

    request = harness.model.turn_requests[-1]
    expected_note = (
        f"first {expected_image_count} of the 8 photos" if expected_image_count else "You do not see its photos"
    )
    assert count_images(request) == expected_image_count
    assert expected_note in request.last_user_content
    assert "(Sent 8 photos)" in request.last_user_content
    assert f"{expected_image_count} of the 8 photos" in harness.ann.received_texts[1]
    assert harness.ann.received_texts[2].startswith("Re: ")
    system_tokens = harness.get_context().tracker.system_tokens
    assert system_tokens < count_text_tokens(request) * 1.2, "image tokens must not inflate the estimate for text"
    await assert_all_users_are_answered(harness)


async def test_history_is_trimmed_to_fit_a_large_image(stopped_harness):
    harness = await stopped_harness.start(model_sees_images=True)
    await harness.fill_context_until(lambda context: context.tracker.pressure > 0.7)
    count_text_tokens = harness.model.count_tokens
    harness.model.count_tokens = lambda request: count_text_tokens(request) + 5000 * count_images(request)
    harness.ann.send_image(build_image())
    await harness.wait_until_idle()
    assert count_images(harness.model.turn_requests[-1]) == 1
    assert "Re: (Sent a photo)" in harness.ann.received_texts

    overflow_count = harness.model.overflow_count
    await harness.run_turn("and then?")
    assert "Re: and then?" in harness.ann.received_texts
    assert harness.model.overflow_count == overflow_count, "the token count of an image must be calibrated by now"


@pytest.mark.parametrize(
    "error_message",
    [
        "maximum context length is 8192 tokens, your request has 900000 tokens",
        "maximum context length is 8192 tokens, your request has 2500 tokens",
        "maximum context length is 16 tokens, your request has 900 tokens",
        "context length",
    ],
)
async def test_spurious_context_length_error_does_not_affect_later_turns(harness, error_message):
    harness.write_file(PERSONA_PATH, "---\ntools: builtin\n---\n" + build_filler_text(0, 4000))
    await harness.run_turn("earlier", harness.bob)
    echo_script = harness.model.script
    harness.model.script = build_error_script(400, error_message)
    assert "too long" in (await harness.run_command("hello")).text
    harness.model.script = echo_script
    await assert_all_users_are_answered(harness)
    assert "earlier" in harness.model.turn_requests[-2].prompt


@pytest.mark.parametrize("reported_token_count", [10**9, 7000, 1, -5])
async def test_one_incorrect_usage_report_does_not_affect_later_turns(harness, reported_token_count):
    count_tokens = harness.model.count_tokens
    harness.model.context_window = 10**10
    await harness.start(context_window=8192)
    harness.model.count_tokens = lambda request: reported_token_count
    request = await harness.run_turn("hello")
    assert harness.get_context().tracker.system_tokens == pytest.approx(count_tokens(request), rel=0.5)
    harness.model.count_tokens = count_tokens
    await assert_all_users_are_answered(harness)


@pytest.mark.parametrize("scale_factor", [2.4, 15, float("nan")])
async def test_token_estimator_recovers_from_corrupt_stored_weights(harness, scale_factor):
    harness.write_file(PERSONA_PATH, "---\ntools: builtin\n---\n" + build_filler_text(0, 11_000))
    await harness.run_turn("hello")
    harness.app.store.db.set_state("token weights", [scale_factor * weight for weight in DEFAULT_WEIGHTS])
    await harness.start()
    await assert_all_users_are_answered(harness)


@pytest.mark.parametrize("response_parts", [[DISCONNECT], ["Half an ans", b'data: {"choices": [{"del', DISCONNECT]])
async def test_repeated_disconnects_fail_the_turn_after_the_retry_limit(harness, response_parts):
    echo_script = harness.model.script
    harness.model.script = lambda request: response_parts
    assert "keeps breaking off" in await harness.ann.send_and_wait("hello")
    assert len(harness.model.turn_requests) == remote_model.MAX_SERVER_ERROR_ATTEMPTS
    harness.model.script = echo_script
    await assert_all_users_are_answered(harness)


@pytest.mark.parametrize(
    ("build_part", "expected_text"),
    [
        pytest.param(lambda index: f"word{index} ", "cut short", id="text"),
        pytest.param(lambda index: encode_delta_event(reasoning_content=f"hm{index} "), "no answer", id="reasoning"),
        pytest.param(lambda index: f"hm{index} " if index else "<think>", "no answer", id="inline reasoning"),
        pytest.param(
            lambda index: encode_delta_event(
                tool_calls=[{"index": 0, "function": {"name": "x", "arguments": f"{index} "}}]
            ),
            "no answer",
            id="arguments",
        ),
        pytest.param(
            lambda index: encode_delta_event(tool_calls=[{"index": index, "function": {"name": "search_memory"}}]),
            "no answer",
            id="tool calls",
        ),
        pytest.param(lambda index: b": keep-alive\n\n", "without answering", id="comments"),
        pytest.param(lambda index: encode_delta_event(content=""), "without answering", id="empty deltas"),
    ],
)
async def test_infinite_response_stream_is_terminated(stopped_harness, monkeypatch, build_part, expected_text):
    with monkeypatch.context() as patch:
        if expected_text == "without answering":
            patch.setattr(remote_model, "STALL_TIMEOUT_SECONDS", 0.5)
            patch.setattr(remote_model, "MIN_PREFILL_BYTES_PER_SECOND", 10**9)
        harness = await stopped_harness.start(context_window=4096)
        echo_script = harness.model.script
        harness.model.script = lambda request: map(build_part, itertools.count())
        await harness.ann.send_and_wait("hello", expected_text)
    harness.model.script = echo_script
    await assert_all_users_are_answered(harness, 4096)


async def test_response_without_text_is_retried_once_without_thinking(harness):
    def is_thinking_enabled(request):
        return request.body["chat_template_kwargs"]["enable_thinking"]

    await harness.run_command("/think")
    harness.model.script = lambda request: (
        itertools.repeat(encode_delta_event(reasoning="hm")) if is_thinking_enabled(request) else "Yes."
    )
    assert (await harness.run_command("hello")).text == "Yes."
    harness.model.script = lambda request: ""
    assert "no answer" in (await harness.run_command("again")).text
    assert [is_thinking_enabled(request) for request in harness.model.turn_requests] == [True, False, True, False]


async def test_every_chat_is_notified_of_a_server_outage_at_startup(stopped_harness, monkeypatch):
    monkeypatch.setattr(remote_model, "MAX_RETRY_DELAY_SECONDS", 0.1)
    async with stopped_harness.model.simulate_outage():
        harness = await stopped_harness.start()
        group_user = harness.telegram.create_group(harness.bot).get_user(7, "Ann")
        users = (harness.ann, harness.bob, group_user)
        harness.ann.send_text("hello")
        harness.bob.send_image(build_image(), caption="my cat")
        group_user.send_text("assistant, hello")
        for user in users:
            await wait_until(lambda user=user: any("not answering" in text for _, text in user.chat.previews), 20)
    await asyncio.gather(*(user.wait_for_reply("Re: ") for user in users))


@pytest.mark.parametrize(
    "create_invalid_file",
    [
        pytest.param(build_front_matter_writer("2024: plans"), id="integer key"),
        pytest.param(build_front_matter_writer("yes: no"), id="boolean key"),
        pytest.param(build_front_matter_writer("~: x"), id="null key"),
        pytest.param(build_front_matter_writer("2024-01-01: x"), id="date key"),
        pytest.param(build_front_matter_writer("sampling: {1: 2}"), id="nested integer key"),
        pytest.param(build_front_matter_writer("description: !!bool maybe"), id="invalid boolean"),
        pytest.param(build_front_matter_writer("description: !!timestamp x"), id="invalid timestamp"),
        pytest.param(build_front_matter_writer('description: "\\ud800"'), id="lone surrogate"),
        pytest.param(lambda path: path.mkdir(), id="directory"),
        pytest.param(lambda path: path.symlink_to(path), id="symlink loop"),
        pytest.param(lambda path: path.write_bytes(b"\xff\xfe"), id="not UTF-8"),
        pytest.param(lambda path: path.touch(mode=0), id="no permissions"),
        pytest.param(os.mkfifo, id="FIFO"),
    ],
)
async def test_invalid_persona_file_affects_only_its_agent(harness, create_invalid_file):
    persona_path = harness.write_file("agents/chef/persona.md", "You cook.")
    await harness.run_command("/agent chef", harness.bob)
    persona_path.unlink()
    create_invalid_file(persona_path)
    assert (await harness.run_command("hello")).text == "Re: hello"
    assert "assistant" in (await harness.run_command("/agent")).text

    reply = await harness.run_command("hello", harness.bob)
    assert "inside Pinyon" not in reply.text
    # An agent that still exists reports the error. Otherwise, the default agent may answer instead.
    if "chef" in harness.app.context.personas.list_names():
        assert not reply.text.startswith("Re: ")


@pytest.mark.parametrize("has_history", [False, True])
@pytest.mark.parametrize("word_count", [4400, 9000])
async def test_conversation_recovers_when_an_oversized_persona_is_shortened(harness, has_history, word_count):
    if has_history:
        await harness.run_turn("My first words")
    harness.write_file(PERSONA_PATH, "word " * word_count)
    if has_history:
        await harness.run_turn("second")
        await harness.run_command("/compact")
    assert "shorten its persona.md" in (await harness.run_command("hello")).text

    harness.write_file(PERSONA_PATH, "Be brief.")
    assert (await harness.run_command("again")).text == "Re: again"
    request = harness.model.turn_requests[-1]
    assert request.system_prompt.startswith("Be brief.")
    assert "hello" in request.prompt


@pytest.mark.parametrize(
    ("settings", "expected_hint", "fixed_settings", "fixed_front_matter"),
    [
        ({"context_window": 4096}, "fewer tools", {}, "tools: []"),
        ({"context_window": 4096}, "raise PINYON_CONTEXT_WINDOW", {"context_window": 8192}, "tools: builtin"),
        ({}, "raise its `window`", {}, "tools: builtin\nwindow: 8192"),
    ],
)
async def test_hints_for_an_oversized_persona_fix_the_error(
    stopped_harness, settings, expected_hint, fixed_settings, fixed_front_matter
):
    prompt = build_filler_text(0, 7500)
    tool_names = "search_memory, read_memory, search_documents, write_note, schedule, ask_agent, hand_off"
    window_line = "" if settings else "window: 4096"
    stopped_harness.write_file(PERSONA_PATH, f"---\ntools: {tool_names}\n{window_line}\n---\n{prompt}")
    harness = await stopped_harness.start(**settings)
    assert expected_hint in (await harness.run_command("hello")).text

    harness.write_file(PERSONA_PATH, f"---\n{fixed_front_matter}\n---\n{prompt}")
    await harness.start(**fixed_settings)
    harness.ann.mark_all_read()
    assert await harness.ann.send_and_wait("again", "Re: again")
