"""Approval of calls to MCP tools, and truncation of their results."""

import re

from tests.fakes.model_server import build_tool_call
from tests.harness.app import OWNER_ID, SECOND_USER_ID

THIRD_USER_ID = 9


def respond_with_echo_call(request):
    return f"Got {request.tool_result}" if request.tool_result else build_tool_call("lab__echo", text="ping")


async def test_only_requesting_user_can_approve_tool_call(backend_harness, external_tools):
    backend_harness.model.script = respond_with_echo_call
    backend_harness.write_file("agents/assistant/persona.md", "---\ntools: lab\nusers: all\n---\nHelp.")
    harness = await backend_harness.start(allowed_users=[OWNER_ID, SECOND_USER_ID, THIRD_USER_ID])
    group = harness.telegram.create_group(harness.bot)
    bob = group.get_user(SECOND_USER_ID, "Bob")
    carol = group.get_user(THIRD_USER_ID, "Carol")
    bob.send_text("assistant, echo")
    approval_request = await bob.wait_for_reply("wants to run lab__echo")
    assert '"text": "ping"' in approval_request.text
    carol.press_button(approval_request, "Approve")
    await carol.wait_for_reply("Only the person who asked")
    bob.press_button(approval_request, "Approve")
    assert "ping" in (await bob.wait_for_reply("Got")).text
    assert "no longer open" in (await harness.press_button(approval_request, "Approve", bob)).text


async def test_button_or_new_message_declines_call_and_trusted_tool_runs(stopped_harness, external_tools):
    stopped_harness.model.script = respond_with_echo_call
    harness = await stopped_harness.start()
    harness.ann.send_text("echo")
    approval_request = await harness.ann.wait_for_reply("wants to run")
    harness.ann.press_button(approval_request, "Decline")
    await harness.ann.wait_for_reply("user declined")

    await harness.ann.send_and_wait("echo", "wants to run")
    harness.model.script = lambda request: (
        f"Got {request.tool_result[:60]}" if request.tool_result else build_tool_call("lab__about")
    )
    await harness.ann.send_and_wait("never mind", '"pid"')
    assert "did not approve" in harness.model.turn_requests[-1].prompt


async def test_oversized_result_is_stored_in_full_and_truncated_in_prompt(stopped_harness, external_tools):
    stopped_harness.write_file("agents/assistant/persona.md", "---\ntools: read_memory, lab\ntrusted: lab\n---\nHelp.")
    text = "start " + "middle " * 700 + "end"
    stopped_harness.model.script = lambda request: (
        "Done." if request.tool_result else build_tool_call("lab__echo", text=text)
    )
    harness = await stopped_harness.start()
    truncated_result = (await harness.run_turn("echo")).tool_result
    message_id = int(re.search(r"read_memory with message (\d+)", truncated_result)[1])
    assert len(truncated_result) < len(text)
    assert harness.app.store.messages.get("owner", message_id).text == text

    harness.model.script = lambda request: (
        "Done." if request.tool_result else build_tool_call("read_memory", message=message_id, offset=4800)
    )
    request = await harness.run_turn("the rest?")
    assert "middle end" in request.tool_result
    earlier_result = next(message["content"] for message in request.messages if message["role"] == "tool")
    assert len(earlier_result) < len(truncated_result) / 3
