"""Background generation that a user's messages preempt, and that resumes from its partial output."""

import asyncio

import pytest

from engine.mlx.model import MlxModel
from engine.model import PartialToolCalls, Priority
from memory.summary_text import EXCERPTS_HEADING, parse_sections
from tests.engine.request_helpers import NOTE_TOOL, build_request, collect_events, generate_words
from tests.fakes import tiny_qwen
from tests.fakes.model_server import build_tool_call
from tests.fakes.simulated_mac import MLX_LM_POLICY, OLLAMA_POLICY, SUMMARY_LAST_LINE, SimulatedMacServer
from tests.harness.app import build_filler_text
from tests.harness.polling import wait_until


async def preempt_background_job(harness, user_name, has_started):
    """Wait until `has_started(progress)` is true of a background job, and then run a turn as `user_name`."""
    jobs_by_conversation_id = harness.app.background.scheduler.background_client._unfinished
    await wait_until(
        lambda: any(has_started(progress) for jobs in jobs_by_conversation_id.values() for progress in jobs.values())
    )
    await harness.run_turn("one more thing", getattr(harness, user_name))


@pytest.mark.parametrize("cache_policy", [MLX_LM_POLICY, OLLAMA_POLICY], ids=["mlx-lm", "ollama"])
async def test_summary_completes_between_turns_without_delaying_them(stopped_harness, cache_policy):
    """The delays and latencies are in simulated seconds."""
    async with SimulatedMacServer(32_768, cache_policy) as server:
        harness = await stopped_harness.start(model_url=server.url)
        await server.simulate_conversation(harness, 99, build_filler_text, lambda: True)
        conversation = harness.get_context().conversation
        messages = harness.app.store.messages
        while harness.get_context().tracker.pressure < 0.77:
            messages.append_message(conversation, "user", build_filler_text(0, 1500))
            messages.append_message(conversation, "assistant", "I see.", speaker="assistant")
        # The second turn prefills all of the appended history, so the latency limit applies only after it.
        await server.simulate_conversation(
            harness, 4, build_filler_text, lambda: len(server.first_token_latencies) == 2
        )
        await server.simulate_conversation(
            harness, 4, build_filler_text, lambda: "## Topics" in server.turn_requests[-1].system_prompt
        )
        summary = harness.get_context().segment.summary

    summary_lines = [line for lines in parse_sections(summary).values() for line in lines]
    assert SUMMARY_LAST_LINE in summary
    assert EXCERPTS_HEADING not in summary
    assert len(summary_lines) > 40
    assert len(set(summary_lines)) == len(summary_lines)
    assert any(request.is_continuation for request in server.requests)
    assert max(server.first_token_latencies[2:]) < 3


@pytest.mark.parametrize(
    ("repeated_text", "user_name"), [("", "bob"), ("- roofs\n", "ann"), ("Title: Repairs\n## Topics\n", "ann")]
)
async def test_preempted_summary_resumes_without_duplicate_lines(harness, repeated_text, user_name):
    def write_summary(request):
        if request.is_continuation:
            return repeated_text + "- walls\n## Decisions\n- slate"
        return ["Title: Repairs\n## Topics\n- roofs\n- wa", asyncio.Event()]

    harness.model.summary_script = write_summary
    await harness.run_turn("The roof leaks.")
    harness.ann.send_text("/compact")
    await preempt_background_job(harness, user_name, lambda progress: "roofs" in progress.text)
    continuation = next(request for request in harness.model.requests if request.is_continuation)
    assert continuation.messages[-2] == {"role": "assistant", "content": "Title: Repairs\n## Topics\n- roofs"}
    assert "## Topics\n- roofs\n- walls\n\n## Decisions\n- slate" in harness.get_context().segment.summary


@pytest.mark.parametrize("user_name", ["ann", "bob"])
async def test_preempted_extraction_keeps_its_completed_tool_calls(harness, user_name):
    facts = ["My sister Ida keeps bees.", "My brother Olaf builds boats."]
    first_call, second_call = (build_tool_call("remember", fact=fact, quote=fact) for fact in facts)

    def extract_facts(request):
        if request.tool_result:  # Like a real model, this continues only if the result says that it was interrupted.
            return [second_call] if "interrupted" in request.tool_result else "none"
        return [first_call, asyncio.Event()] if "bees" in request.prompt else "none"

    harness.model.extraction_script = extract_facts
    scheduler = harness.app.background.scheduler
    await harness.run_turn(" ".join(facts))
    harness.clock_offset_seconds = 600
    scheduler.restart_task(harness.get_context().conversation.id)
    await preempt_background_job(harness, user_name, lambda progress: progress.calls)
    harness.clock_offset_seconds = 1200
    scheduler.restart_task(harness.get_context().conversation.id)
    await harness.wait_until_idle()
    assert [line.split(": ")[-1].strip("“”") for line in harness.app.memory.profiles.read_lines("owner")] == facts


async def test_mlx_model_streams_completed_tool_calls(tiny_model_directory, tmp_path):
    first_call = tiny_qwen.format_tool_call("note", text="first")
    second_call = tiny_qwen.format_tool_call("note", text=generate_words(300))
    sampler_factory = tiny_qwen.build_scripted_sampler_factory(tiny_model_directory, lambda _: first_call + second_call)
    model = MlxModel(str(tiny_model_directory), tmp_path, context_window=2048, sampler_factory=sampler_factory)
    request = build_request("Go", tools=(NOTE_TOOL,), max_tokens=999, priority=Priority.BACKGROUND)
    events = await collect_events(model, request)
    await model.close()
    streamed_arguments = [
        [call.arguments for call in event.tool_calls] for event in events if isinstance(event, PartialToolCalls)
    ]
    assert [{"text": "first"}] in streamed_arguments
