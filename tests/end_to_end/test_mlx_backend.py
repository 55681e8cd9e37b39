"""Complete conversations on the MLX backend."""

import re
import shutil

import pytest

from agents import loop
from agents.context import prompt_builder
from bot.channels.telegram.channel import TelegramChannel
from engine.catalog import FALLBACK_MODEL
from tests.fakes import tiny_qwen
from tests.fakes.model_server import build_tool_call
from tests.harness.app import build_filler_text
from tests.harness.daemon import DaemonProcess
from tests.harness.images import build_image

PERSONA_PATH = "agents/assistant/persona.md"
PERSONA_WITHOUT_TOOLS = "---\ntools: []\n---\nHelp."


def get_last_usage(harness):
    (usage,) = harness.app.agents.agent_loop.last_usage.values()
    return usage


def count_prefilled_tokens(harness):
    """Return the number of prompt tokens in the last turn that were not in the prompt cache."""
    usage = get_last_usage(harness)
    return usage.prompt_tokens - usage.cached_tokens


def list_context_image_paths(harness):
    return [path for message in harness.get_context().transcript.model_messages for path in message.image_paths]


async def test_fallback_model_answers_with_and_without_a_document(stopped_harness):
    harness = stopped_harness
    persona = "---\ntools: []\nsampling: {temperature: 0, presence_penalty: 0}\n---\nAnswer briefly."
    harness.write_file(PERSONA_PATH, persona)
    harness.write_file("agents/assistant/knowledge/lighthouse.md", "The Skerry lighthouse was built in 1847.")
    async with DaemonProcess(
        harness.home, harness.telegram, harness.bot, PINYON_MODEL=FALLBACK_MODEL, PINYON_CONTEXT_WINDOW="2048"
    ):
        harness.ann.send_text("What is the capital of France?")
        assert "Paris" in (await harness.ann.wait_for_reply(timeout_seconds=200)).text
        harness.ann.send_text("When was the Skerry lighthouse built?")
        assert "1847" in (await harness.ann.wait_for_reply(timeout_seconds=200)).text


async def test_prompt_cache_survives_compaction_restart_and_threads(stopped_harness, tiny_model_directory):
    stopped_harness.use_mlx(tiny_model_directory)
    stopped_harness.model.script = lambda request: "Fine."
    harness = await stopped_harness.start()
    thanks_text = "thanks! " * 30  # This triggers no retrieval, so its prefill has a constant size.
    prefill_counts = []
    for index in range(50):
        await harness.run_turn(thanks_text if index % 2 else build_filler_text(index, 600))
        prefill_counts.append(count_prefilled_tokens(harness))
        if index == 0:
            system_token_count = get_last_usage(harness).prompt_tokens - 140  # The user's message has about 140.
            assert system_token_count < 2000, "the default system prompt and tool schemas are too long"
    baseline_count = prefill_counts[1]
    assert harness.get_context().segment.compaction_count > 0
    assert baseline_count < 120
    assert max(prefill_counts[3::2]) <= baseline_count

    await harness.start()
    await harness.run_turn(thanks_text)
    assert count_prefilled_tokens(harness) <= baseline_count

    await harness.run_command("/compact")
    await harness.run_turn(thanks_text)
    await harness.run_command("/thread")
    await harness.run_turn(thanks_text)
    assert count_prefilled_tokens(harness) <= baseline_count


async def test_follow_up_to_an_image_prefills_only_its_own_tokens(stopped_harness, tmp_path, monkeypatch):
    stopped_harness.use_mlx(tiny_qwen.build_vision_model(tmp_path / "model"))
    stopped_harness.write_file(PERSONA_PATH, PERSONA_WITHOUT_TOOLS)
    stopped_harness.write_file("agents/assistant/knowledge/skerry.md", "The Skerry lighthouse was built in 1847.")
    stopped_harness.model.script = lambda request: "Fine."
    stopped_harness.model.summary_script = lambda request: "A red tower."
    harness = await stopped_harness.start(review=False)
    await harness.app.knowledge.document_store.sync_directory(harness.home / "agents/assistant/knowledge")
    with monkeypatch.context() as patch:
        # The follow-up arrives before any cache warming, and its prompt no longer has the retrieved chunk.
        patch.setattr(harness.app.background.scheduler, "restart_task", lambda conversation_id: None)
        harness.ann.send_image(build_image(size=(512, 384)), caption="When was the Skerry lighthouse built?")
        await harness.wait_until_idle()
        assert "1847" in harness.model.turn_requests[-1].last_user_content
        assert count_prefilled_tokens(harness) > 192
        await harness.run_turn("thanks!")
        assert count_prefilled_tokens(harness) < 140

    await harness.start(review=True)
    await harness.run_turn("thanks!")
    assert not harness.app.store.descriptions.list_undescribed()
    await harness.run_turn("What colour is the tower?")
    assert count_prefilled_tokens(harness) < 60


@pytest.mark.parametrize("detected_by", ["turn", "maintenance"])
async def test_corrupt_rendition_is_omitted_until_the_image_is_resent(stopped_harness, tmp_path, detected_by):
    stopped_harness.use_mlx(tiny_qwen.build_vision_model(tmp_path / "model"))
    stopped_harness.write_file(PERSONA_PATH, PERSONA_WITHOUT_TOOLS)
    stopped_harness.model.script = lambda request: "Fine."
    stopped_harness.model.summary_script = lambda request: "A colour."
    harness = await stopped_harness.start(review=False)
    for color in ("red", "blue"):
        harness.ann.send_image(build_image(color))
        await harness.wait_until_idle()
    if detected_by == "turn":
        for _ in range(prompt_builder.MAX_SHORT_WINDOW_TURNS):
            await harness.run_turn("thanks!")
    red_path, blue_path = list_context_image_paths(harness)

    await harness.stop()
    red_path.write_bytes(b"damaged")
    if detected_by == "turn":
        harness.ann.send_text("thanks!")
    await harness.start(review=False)
    harness.app.background.scheduler.restart_task(harness.get_context().conversation.id)
    await harness.wait_until_idle()
    assert list_context_image_paths(harness) == [blue_path]
    assert set(harness.ann.received_texts) == {"Fine."}
    await harness.run_turn("thanks!")
    assert count_prefilled_tokens(harness) < 60
    assert "do not see 1 of" in harness.model.turn_requests[-1].prompt

    harness.ann.send_image(build_image("red"))
    await harness.wait_until_idle()
    assert list_context_image_paths(harness)[-1] == red_path


async def test_cold_cache_uses_a_short_prompt_and_is_warmed_afterwards(
    stopped_harness, tiny_model_directory, monkeypatch
):
    stopped_harness.use_mlx(tiny_model_directory)
    stopped_harness.model.script = lambda request: "Fine."
    stopped_harness.write_file(PERSONA_PATH, PERSONA_WITHOUT_TOOLS)
    harness = await stopped_harness.start()
    await harness.run_turn("My sister Odile keeps bees in Carcassonne")
    await harness.fill_context_until(lambda context: context.tracker.pressure > 0.72, 1000)
    await harness.stop()
    shutil.rmtree(harness.home / "cache")
    # The tiny model prefills a full context window well within the default limit.
    monkeypatch.setattr(prompt_builder, "MAX_PREFILL_SECONDS", 0)

    harness.ann.send_text("Where does Odile keep her bees?")
    await harness.start()
    await harness.wait_until_idle()
    short_request = harness.model.turn_requests[-1]
    assert len(short_request.messages) <= 9
    assert "Carcassonne" in short_request.last_user_content
    assert len((await harness.run_turn("thanks!")).messages) > 20
    assert count_prefilled_tokens(harness) < 50


async def test_chat_template_renders_a_compaction_between_tool_calls(stopped_harness, tiny_model_directory):
    def respond_with_six_searches(request):
        round_count = sum(message["role"] == "tool" for message in request.messages)
        if "dig" not in request.user_text or round_count == 6:
            return "Fine."
        return build_tool_call("search_memory", query=f"weather river {round_count} " + "town " * 60)

    stopped_harness.use_mlx(tiny_model_directory)
    stopped_harness.model.script = respond_with_six_searches
    harness = await stopped_harness.start()
    await harness.fill_context_until(lambda context: context.tracker.pressure > 0.8, 1800)
    await harness.run_turn("dig")
    system_prompts = [request.system_prompt for request in harness.model.turn_requests if "dig" in request.user_text]
    assert len(system_prompts) == 7
    assert "Summary" not in system_prompts[0]
    assert "Summary" in system_prompts[-1]
    assert harness.ann.received_texts[-1] == "Fine."


async def test_slow_prefill_reports_its_progress(stopped_harness, tiny_model_directory, monkeypatch):
    statuses = []

    def record_status(channel, chat, activity):
        if activity:
            statuses.append(activity.status)

    stopped_harness.use_mlx(tiny_model_directory)
    harness = await stopped_harness.start()
    monkeypatch.setattr(loop, "PREFILL_PROGRESS_DELAY_SECONDS", 0)
    monkeypatch.setattr(TelegramChannel, "show_activity", record_status)
    await harness.run_turn("hello")
    assert any(re.fullmatch(r"Reading: \d+%", status) for status in statuses)
