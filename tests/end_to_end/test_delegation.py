"""Delegation between agents with the `ask_agent` and `hand_off` tools."""

import asyncio

import pytest

from agents import delegation_limits
from tests.fakes.model_server import build_tool_call


async def test_ask_agent_answers_from_target_agents_memory(backend_harness):
    def respond(request):
        if request.agent_name == "coder":
            return "Port 6543." if "6543" in request.last_user_content else "No idea."
        if request.tool_result:
            return f"Coder says: {request.tool_result}"
        return build_tool_call("ask_agent", agent="coder", question="Which port does the staging database use?")

    backend_harness.model.script = respond
    harness = await backend_harness.start()
    await harness.run_command("/agent coder")
    await harness.run_turn("The staging database uses port 6543")
    coder_conversation = harness.get_context("coder").conversation
    await harness.run_command("/agent assistant")
    await harness.run_turn("ask coder")
    assert harness.ann.received_texts[-2] == "assistant is asking coder…"
    assert "Port 6543." in harness.ann.received_texts[-1]
    assert harness.get_context("coder").conversation == coder_conversation


async def test_hand_off_result_starts_new_turn(backend_harness):
    def respond(request):
        if request.agent_name == "researcher":
            return "Otters hold hands."
        if "Otters hold hands" in request.user_text:
            return "The researcher found that otters hold hands."
        if request.tool_result:
            return "On its way."
        return build_tool_call("hand_off", agent="researcher", task="Study otters")

    backend_harness.model.script = respond
    harness = await backend_harness.start()
    await harness.run_turn("find out")
    assert harness.ann.received_texts == [
        "assistant has handed a task to researcher.",
        "On its way.",
        "The researcher found that otters hold hands.",
    ]


async def test_ask_agent_cycle_ends_with_one_answer(harness):
    next_agents = {"assistant": "coder", "coder": "researcher", "researcher": "assistant"}
    harness.model.script = lambda request: (
        request.tool_result or build_tool_call("ask_agent", agent=next_agents[request.agent_name], question="?")
    )
    await harness.run_turn("go")
    assert len(harness.ann.received_texts) == 3
    assert "assistant is already working on this" in harness.ann.received_texts[-1]


async def test_repeated_hand_off_stops_at_hop_limit(harness):
    def respond(request):
        if request.agent_name == "coder" or request.tool_result:
            return "Done."
        return build_tool_call("hand_off", agent="coder", task="more")

    harness.model.script = respond
    await harness.run_turn("go")
    coder_request_count = sum(request.agent_name == "coder" for request in harness.model.turn_requests)
    assert coder_request_count == delegation_limits.MAX_HOP_COUNT
    assert "used up its budget" in harness.model.turn_requests[-1].tool_result


async def test_concurrent_mutual_ask_agent_does_not_deadlock(harness):
    def respond(request):
        if request.tool_result:
            return f"{request.agent_name} is done"
        other_agent = "coder" if request.agent_name == "assistant" else "assistant"
        return build_tool_call("ask_agent", agent=other_agent, question="?")

    harness.model.script = respond
    await harness.run_command("/agent coder", harness.bob)
    harness.ann.send_text("go")
    await harness.run_turn("go", harness.bob)
    assert harness.ann.received_texts[-1] == "assistant is done"
    assert harness.bob.received_texts[-1] == "coder is done"


async def test_stop_cancels_handed_off_task(stopped_harness):
    def respond(request):
        if request.agent_name == "coder":
            return [asyncio.Event()]
        return "Sent." if request.tool_result else build_tool_call("hand_off", agent="coder", task="x")

    harness = await stopped_harness.start(model_concurrency=2)
    harness.model.script = respond
    await harness.ann.send_and_wait("go", "Sent.")
    assert (await harness.run_command("/stop")).text == "Stopped."


@pytest.mark.parametrize("limit_name", ["MAX_CHAIN_TOKENS", "MAX_CHAIN_SECONDS"])
async def test_subagent_stops_at_token_or_time_limit(harness, monkeypatch, limit_name):
    def respond(request):
        if request.agent_name == "coder":
            return build_tool_call("search_memory", query=f"try {len(request.messages)}")
        return request.tool_result or build_tool_call("ask_agent", agent="coder", question="?")

    monkeypatch.setattr(delegation_limits, limit_name, 1e-6)
    harness.model.script = respond
    assert "used up its budget" in (await harness.run_command("go")).text
    assert [request.agent_name for request in harness.model.turn_requests] == ["assistant", "coder", "assistant"]
