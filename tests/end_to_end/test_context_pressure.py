"""Compaction, retrieval and tool limits as the context window fills."""

import asyncio
import random
from itertools import pairwise

import pytest

from memory.summary_text import REQUIRED_HEADINGS
from tests.fakes.model_server import ScriptedHttpError, build_tool_call
from tests.harness.app import build_filler_text
from tests.harness.polling import wait_until

CHARS_PER_TOKEN = 4  # The fake model server counts tokens with this ratio.


async def fill_context_to_pressure(harness, min_pressure, message_char_count=1200):
    await harness.fill_context_until(lambda context: context.tracker.pressure >= min_pressure, message_char_count)


async def wait_for_summary_request(harness):
    await wait_until(lambda: any(request.kind == "summary" for request in harness.model.requests))


async def sync_knowledge_directory(harness):
    await harness.app.knowledge.document_store.sync_directory(harness.app.home.get_knowledge_directory("assistant"))


def count_pressure_warnings(harness):
    return sum("nearly full" in text for text in harness.ann.received_texts)


def reject_request(request):
    raise ScriptedHttpError(400, "no")


async def test_context_warns_once_at_80_percent_and_compacts_at_90(harness):
    await fill_context_to_pressure(harness, 0.8, 600)
    await harness.run_turn("one more")
    full_context = harness.get_context()
    assert count_pressure_warnings(harness) == 1
    assert full_context.conversation.next_segment_id
    assert full_context.segment.compaction_count == 0

    history_capacity = full_context.tracker.get_history_capacity(0.9)
    await harness.fill_context_until(lambda context: context.segment.compaction_count, 300)
    compacted_context = harness.get_context()
    assert compacted_context.tracker.pressure < 0.7
    assert 0.3 < compacted_context.tracker.history_tokens / history_capacity < 0.45
    checkpoints = harness.app.memory.checkpoints.list_for_tenant("owner")
    assert [checkpoint.label for checkpoint in checkpoints] == ["nearly full", "before summarising"]
    summary = harness.app.memory.summaries.get_path(compacted_context.conversation).read_text()
    assert all(f"## {heading}" in summary for heading in REQUIRED_HEADINGS)
    assert "what was said earlier" in (await harness.run_turn("hello")).system_prompt

    await fill_context_to_pressure(harness, 0.8)
    assert count_pressure_warnings(harness) == 2


@pytest.mark.parametrize(("context_window", "reply_char_count"), [(8192, 3500), (262_144, 200_000)])
async def test_long_conversation_never_overflows_and_survives_a_restart(
    stopped_harness, context_window, reply_char_count
):
    stopped_harness.model.context_window = context_window
    harness = await stopped_harness.start()
    store = harness.app.store
    rng = random.Random(1)
    words = build_filler_text(0).split()
    harness.model.script = lambda request: " ".join(rng.choices(words, k=reply_char_count // 5))
    store.outbox.listeners.clear()  # Delivering these replies within Telegram's rate limits would take minutes.
    total_char_count = 0
    while total_char_count < 5 * context_window * CHARS_PER_TOKEN:
        harness.ann.send_text(f"go on {total_char_count}")
        await harness.bot.wait_until_confirmed()
        await wait_until(lambda: not (store.inbox.count_open_items() or harness.app.background.scheduler.tasks))
        store.db.execute("DELETE FROM outbox")
        total_char_count += len(harness.get_context().transcript.stored_messages[-1].text)
    assert harness.model.overflow_count == 0
    assert max(map(harness.model.count_tokens, harness.model.turn_requests)) > context_window * 0.6

    last_user_text = harness.model.turn_requests[-1].user_text
    harness.model.script = lambda request: "Here."
    await harness.start()
    request = await harness.run_turn("still there?")
    assert "what was said earlier" in request.system_prompt
    assert last_user_text in request.prompt


async def test_message_is_recalled_after_three_compactions(harness):
    await harness.run_turn("My sister Odile keeps bees in Carcassonne")
    await harness.trigger_compactions(3)
    request = await harness.run_turn("Where does Odile keep her bees?")
    assert 'Ann said "My sister Odile keeps bees in Carcassonne"' in request.last_user_content
    request = await harness.run_turn("thanks!")
    assert "<quoted" not in request.last_user_content
    assert "Carcassonne" not in request.prompt


async def test_urls_sent_before_and_during_compaction_stay_in_the_prompt(harness):
    resume_event = asyncio.Event()
    await harness.run_turn("See https://example.org/first?id=1")
    await fill_context_to_pressure(harness, 0.74, 600)
    harness.model.summary_script = lambda request: [resume_event, "## Topics\n- links"]
    await harness.ann.send_and_wait("before: https://example.org/a " + build_filler_text(0, 1850), "Re: before")
    await wait_for_summary_request(harness)
    await harness.ann.send_and_wait("during: https://example.org/b", "Re: during")
    resume_event.set()
    await harness.trigger_compactions(1)
    request = await harness.run_turn("hello")
    assert "https://example.org/first?id=1" in request.system_prompt
    assert "before: https://example.org/a" in request.prompt
    assert "during: https://example.org/b" in request.prompt


@pytest.mark.parametrize(
    "summary_script",
    [
        pytest.param(reject_request, id="error"),
        pytest.param(lambda request: "", id="empty"),
        pytest.param(lambda request: ["again and again and "] * 400, id="repetition"),
        pytest.param(lambda request: [asyncio.Event()], id="hang"),
    ],
)
async def test_failing_summarizer_does_not_block_turns(harness, summary_script):
    harness.model.summary_script = summary_script
    for index in range(24):
        await harness.ann.send_and_wait(build_filler_text(index, 1200), f"Re: Message {index}.")
    system_prompt = harness.model.turn_requests[-1].system_prompt
    assert harness.model.overflow_count == 0
    assert "## Excerpts\n- Ann: Message" in system_prompt
    assert "again and again" not in system_prompt


async def test_compact_summarizes_the_history_into_the_system_prompt(harness):
    await harness.run_turn("Task A is finished")
    await harness.run_turn("Begin task B")
    harness.model.summary_script = lambda request: "**Topics**\n- A: done\n### open tasks:\n- B"
    assert "Summarised" in (await harness.run_command("/compact")).text
    summary_request = next(request for request in harness.model.requests if request.kind == "summary")
    assert "Begin task B" in summary_request.prompt
    assert "Mark finished work as done" in summary_request.last_user_content
    system_prompt = (await harness.run_turn("continue")).system_prompt
    assert "## Topics\n- A: done" in system_prompt
    assert "## Open tasks\n- B" in system_prompt


async def test_paste_larger_than_the_context_is_stored_and_searchable(harness):
    fragments = [build_filler_text(index, 3900) for index in range(15)]
    fragments[7] += " The vault code is zanzibar. "
    fragments.append("end")
    for fragment in fragments:
        harness.ann.send_text(fragment)
    await harness.wait_until_idle()
    assert len(harness.model.turn_requests) == 1
    assert harness.get_context().transcript.stored_messages[0].text == "\n".join(fragments)
    assert "zanzibar" in (await harness.run_turn("What is the vault code?")).last_user_content
    assert harness.model.overflow_count == 0


@pytest.mark.parametrize(
    "error_template", ["maximum context length is 8192 tokens, your request has {} tokens", "context length"]
)
async def test_token_estimate_is_calibrated_from_context_length_errors(harness, error_template):
    def respond_if_prompt_fits(request):
        token_count = harness.model.count_tokens(request)
        if token_count > 8192:
            raise ScriptedHttpError(400, error_template.format(token_count))
        return "Fits."

    await fill_context_to_pressure(harness, 0.75)
    count_tokens = harness.model.count_tokens
    harness.model.count_tokens = lambda request: 2 * count_tokens(request)
    harness.model.context_window = 10**6  # The script enforces the limit, so that it controls the error message.
    harness.model.script = respond_if_prompt_fits
    await harness.ann.send_and_wait("hello", "Fits.")
    await harness.wait_until_idle()
    assert harness.get_context().token_budget.context_window == 8192
    assert harness.get_context().segment.compaction_count > 0


async def test_prompt_extends_the_warmed_prefix_despite_retrieval(harness):
    harness.write_file("agents/assistant/knowledge/a.md", "Marmots hibernate for eight months.")
    harness.write_file("agents/assistant/knowledge/b.md", "Basalt forms from cooled lava.")
    await sync_knowledge_directory(harness)
    group_user = harness.telegram.create_group(harness.bot).get_user(7, "Ann")
    for question in ("How long do marmots hibernate?", "What does basalt form from?") * 2:
        assert "<quoted" in (await harness.run_turn(question)).last_user_content
        await harness.run_turn(f"assistant, {question}", group_user)

    # Only the messages of a group have the speaker's name after the timestamp.
    private_requests = [request for request in harness.model.requests if ", Ann]" not in "".join(request.texts[1:2])]
    request_pairs = [(previous, request) for previous, request in pairwise(private_requests) if request.kind == "turn"]
    assert len(request_pairs) == 3
    for warmup_request, turn_request in request_pairs:
        prefix = turn_request.messages[:-1]
        assert prefix == warmup_request.messages[: len(prefix)]
    assert "(Passages were shown from: a.md)" in private_requests[-1].prompt
    assert "eight months" not in private_requests[-1].prompt


async def test_retrieval_shrinks_to_one_short_chunk_under_pressure(harness):
    for index in range(5):
        harness.write_file(f"agents/assistant/knowledge/{index}.md", f"Marmots hibernate in burrow {index}. " * 16)
    await sync_knowledge_directory(harness)
    assert (await harness.run_turn("Where do marmots hibernate?")).last_user_content.count('.md">') == 3

    await fill_context_to_pressure(harness, 0.8, 600)
    content = (await harness.run_turn("Where do marmots hibernate?")).last_user_content
    assert content.count('.md">') == 1
    chunk_text = content.split('.md">\n')[1].split("\n</quoted>")[0]
    assert len(chunk_text) <= 300


async def test_summary_and_persona_edits_are_notices_until_compaction(harness):
    await harness.trigger_compactions(1)
    original_system_prompt = (await harness.run_turn("hello")).system_prompt
    summary_path = harness.app.memory.summaries.get_path(harness.get_context().conversation)
    summary_path.write_text("## Key facts\n- The cat is Miso")
    harness.write_file("agents/assistant/persona.md", "You are a pirate.")
    await harness.start()
    request = await harness.run_turn("hello")
    assert request.system_prompt == original_system_prompt
    assert request.prompt.count("The cat is Miso") == 1
    assert request.prompt.count("You are a pirate") == 1
    assert (await harness.run_turn("hello")).prompt.count("You are a pirate") == 1

    harness.model.summary_script = lambda request: ""
    await harness.run_command("/compact")
    system_prompt = (await harness.run_turn("hello")).system_prompt
    assert system_prompt.startswith("You are a pirate")
    assert "The cat is Miso" in system_prompt


async def test_new_command_does_not_wait_for_a_slow_summary(harness):
    harness.model.summary_script = lambda request: [asyncio.Event()]
    await harness.run_turn("earlier")
    harness.ann.send_text("/compact")
    await wait_for_summary_request(harness)
    harness.ann.send_text("/new")
    assert await harness.ann.send_and_wait("hi", "Re: hi")
    assert len(harness.model.turn_requests[-1].messages) == 2


async def test_tool_rounds_are_limited_and_repeated_calls_are_rejected(harness):
    harness.model.script = lambda request: build_tool_call("search_memory", query="same")
    assert "kept calling tools" in (await harness.run_command("hello")).text
    tool_results = [request.tool_result for request in harness.model.turn_requests]
    assert len(tool_results) == 10
    assert "already made this very call" in tool_results[2]
    assert "too many calls" in tool_results[-1]


@pytest.mark.parametrize(
    ("tool_call", "expected_error"),
    [
        (build_tool_call("launch"), "no such tool"),
        (build_tool_call("search_memory"), "query"),
        ({"name": "search_memory", "arguments": "{oops"}, "Error"),
        (build_tool_call("read_memory", message=10**30), "no message"),
    ],
)
async def test_invalid_tool_call_returns_an_error_to_the_model(harness, tool_call, expected_error):
    harness.model.script = lambda request: request.tool_result or tool_call
    assert expected_error in (await harness.run_command("hello")).text
