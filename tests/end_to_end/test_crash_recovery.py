"""Recovery after the daemon process is killed with SIGKILL."""

import asyncio
import sqlite3
from contextlib import closing

import pytest

from tests.fakes.model_server import DEFAULT_SUMMARY, build_tool_call
from tests.harness.app import build_filler_text
from tests.harness.daemon import DaemonProcess
from tests.harness.polling import wait_until


@pytest.fixture
def daemon(stopped_harness):
    return DaemonProcess(stopped_harness.home, stopped_harness.telegram, stopped_harness.bot, stopped_harness.model)


def hang_mid_response(request):
    return ["Half an ans", asyncio.Event()]


def list_model_replies(user):
    return [text for text in user.received_texts if text.startswith("Re: ")]


async def test_messages_survive_a_crash_during_generation(stopped_harness, daemon):
    ann = stopped_harness.ann
    model = stopped_harness.model
    echo_script = model.script
    model.script = hang_mid_response
    async with daemon:
        ann.send_text("one")
        ann.send_text("two")
        await stopped_harness.bot.wait_until_confirmed()
        await wait_until(lambda: ann.chat.previews)
        await daemon.kill_process()
        for text in ("three", "four", "five"):
            ann.send_text(text)
        model.script = echo_script
        await daemon.start()
        await ann.wait_for_reply("Re: five")
    assert list_model_replies(ann) == ["Re: five"]
    assert model.turn_requests[-1].unanswered_texts == ["one", "two", "three", "four", "five"]


async def test_compaction_resumes_after_a_crash(stopped_harness, daemon):
    ann = stopped_harness.ann
    model = stopped_harness.model
    model.summary_script = hang_mid_response
    async with daemon:
        for index in range(3):
            await ann.send_and_wait(build_filler_text(index), f"Message {index}")
        ann.send_text("/compact")
        await wait_until(lambda: any(request.kind == "summary" for request in model.requests))
        await daemon.kill_process()
        model.summary_script = lambda request: DEFAULT_SUMMARY
        await daemon.start()
        await ann.wait_for_reply("Summarised")
        await daemon.kill_and_restart()
        await ann.send_and_wait("hello", "Re: hello")
    assert "what was said earlier" in model.turn_requests[-1].system_prompt
    assert "Message 2" in model.turn_requests[-1].prompt


async def test_split_reply_resumes_after_a_crash_without_duplicates(stopped_harness, daemon):
    def build_paragraph(paragraph_index):
        words = [f"{paragraph_index}x{word_index}" for word_index in range(500)]
        return f"Re: Message {paragraph_index} " + " ".join(words)

    ann = stopped_harness.ann
    paragraphs = [build_paragraph(index) for index in range(3)]
    stopped_harness.model.script = lambda request: "\n\n".join(paragraphs)
    stopped_harness.bot.inject_fault("sendMessage", "hang", skip_count=1)
    async with daemon:
        ann.send_text("go")
        await wait_until(lambda: stopped_harness.bot.call_counts["sendMessage"] == 2)
        await daemon.kill_and_restart()
        await ann.wait_for_reply("Message 2")
    assert [text.strip() for text in list_model_replies(ann)] == paragraphs
    assert len(stopped_harness.model.turn_requests) == 1


async def test_crashing_turn_gets_a_short_prompt_and_is_then_quarantined(stopped_harness, daemon):
    ann = stopped_harness.ann
    bob = stopped_harness.bob
    model = stopped_harness.model
    echo_script = model.script
    daemon.env["TELEGRAM_ALLOWED_USERS"] = "7,8"
    model.script = lambda request: hang_mid_response(request) if request.user_text == "poison" else echo_script(request)

    def list_poison_requests():
        return [request for request in model.turn_requests if request.user_text == "poison"]

    async with daemon:
        for index in range(6):
            await ann.send_and_wait(f"note {index}", f"Re: note {index}")
        ann.send_text("poison")
        for attempt in (1, 2, 3):
            await wait_until(lambda attempt=attempt: len(list_poison_requests()) == attempt)
            if attempt == 3:
                bob.send_text("innocent")
                await stopped_harness.bot.wait_until_confirmed()
            await daemon.kill_and_restart()
        await ann.wait_for_reply("set it aside")
        await bob.wait_for_reply("Re: innocent")
    assert [len(request.messages) for request in list_poison_requests()] == [14, 14, 8]


async def test_delegation_resumes_in_the_subagent_after_a_crash(stopped_harness, daemon):
    def respond(request):
        if request.agent_name == "coder":
            return "Forty-two." if has_restarted else hang_mid_response(request)
        if request.tool_result:
            return f"Re: {request.tool_result}"
        return build_tool_call("ask_agent", agent="coder", question="?")

    ann = stopped_harness.ann
    model = stopped_harness.model
    has_restarted = False
    model.script = respond
    async with daemon:
        ann.send_text("go")
        await wait_until(lambda: any(request.agent_name == "coder" for request in model.turn_requests))
        await ann.wait_for_reply("is asking coder")
        await daemon.kill_process()
        has_restarted = True
        await daemon.start()
        await ann.wait_for_reply("Forty-two.")
    assert [request.agent_name for request in model.turn_requests] == ["assistant", "coder", "coder", "assistant"]


async def test_approval_survives_a_crash_and_a_started_call_is_not_rerun(stopped_harness, daemon, external_tools):
    def fetch_call_states():
        with closing(sqlite3.connect(stopped_harness.home / "pinyon.db")) as db:
            return db.execute("SELECT state FROM calls").fetchall()

    ann = stopped_harness.ann
    stopped_harness.model.script = lambda request: (
        f"Re: {request.tool_result}" if request.tool_result else build_tool_call("lab__freeze")
    )
    async with daemon:
        ann.send_text("go")
        approval_request = await ann.wait_for_reply("wants to run")
        await daemon.kill_and_restart()
        ann.press_button(approval_request, "Approve")
        await wait_until(lambda: fetch_call_states() == [("started",)])
        await daemon.kill_and_restart()
        await ann.wait_for_reply("whether it took effect is unknown")


async def test_scheduled_task_completes_once_after_a_crash(stopped_harness, daemon):
    def respond(request):
        if "come due" in request.user_text:
            return "Re: briefing" if has_restarted else hang_mid_response(request)
        if request.tool_result:
            return "Set."
        return build_tool_call("schedule", when="in 5 minutes", text="Brief me", task=True)

    ann = stopped_harness.ann
    model = stopped_harness.model
    has_restarted = False
    model.script = respond
    await stopped_harness.start()
    await stopped_harness.run_turn("plan")
    await stopped_harness.stop()
    with closing(sqlite3.connect(stopped_harness.home / "pinyon.db")) as db, db:
        db.execute("UPDATE schedules SET due = due - 3600")
    async with daemon:
        await wait_until(lambda: "come due" in model.turn_requests[-1].user_text)
        await daemon.kill_process()
        has_restarted = True
        await daemon.start()
        await ann.wait_for_reply("Re: briefing")
        await ann.send_and_wait("/schedules", "Nothing is scheduled")
    assert list_model_replies(ann) == ["Re: briefing"]
    assert "late" in model.turn_requests[-1].user_text
