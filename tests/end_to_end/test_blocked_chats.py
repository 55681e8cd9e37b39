"""Chats whose turn cannot proceed, because an approval is open or the disk is full."""

import asyncio
from types import SimpleNamespace

import pytest

from agents.channel import DISK_FULL_MESSAGE
from agents.dispatch import dispatcher
from bot.channels.terminal.channel import TerminalChannel
from runtime.tasks import cancel_and_wait
from tests.fakes.model_server import build_tool_call
from tests.harness.app import OWNER_ID
from tests.harness.polling import wait_until

LONG_TEXT = "long " * 500


def respond_with_schedule_or_external_call(request):
    """Model script: schedule a task or a reminder, call an external tool for "echo", and otherwise repeat the text."""
    if request.tool_result:
        return "Result: ping" if "ping" in request.tool_result else "Set."
    text = request.user_text.splitlines()[-1].removeprefix("assistant, ")
    command, _, argument = text.partition(" ")
    if command in ("task", "remind"):
        return build_tool_call("schedule", when="in 5 minutes", text=argument, task=command == "task")
    if text.endswith("echo"):
        return build_tool_call("lab__echo", text="ping")
    return f"Re: {text}"


@pytest.fixture
async def approval_harness(stopped_harness, external_tools):
    stopped_harness.write_file("agents/assistant/persona.md", "---\ntools: schedule, lab\n---\nHelp.")
    stopped_harness.model.script = respond_with_schedule_or_external_call
    return await stopped_harness.start()


def enqueue_schedules(harness):
    harness.clock_offset_seconds += 301
    harness.app.agents.schedules.enqueue_due_schedules()


def list_approval_requests(user):
    return [message for message in user.received_messages if "wants to run" in message.text]


async def wait_for_text(user, text):
    await wait_until(lambda: any(text in received_text for received_text in user.received_texts), description=text)


@pytest.mark.parametrize("is_group", [False, True])
async def test_open_approval_does_not_block_scheduled_task_or_reminder(approval_harness, is_group):
    harness = approval_harness
    ann = harness.telegram.create_group(harness.bot).get_user(OWNER_ID, "Ann") if is_group else harness.ann
    await harness.run_turn("assistant, task check the tides", ann)
    await harness.run_turn("assistant, remind water the fern", ann)
    await ann.send_and_wait("assistant, echo", "wants to run")

    enqueue_schedules(harness)

    await wait_for_text(ann, "Reminder: water the fern")
    await wait_for_text(ann, "Re: check the tides")
    (request,) = list_approval_requests(ann)
    assert "ping" in (await harness.press_button(request, "Approve", ann)).text
    assert "Re: check the tides" in (await harness.run_turn("assistant, thanks", ann)).prompt
    assert sum("Re: check the tides" in text for text in ann.received_texts) == 1


async def test_approval_of_scheduled_task_does_not_block_next_task_across_restart(approval_harness):
    harness = approval_harness
    for text in ("task echo", "task second echo", "task check the tides"):
        await harness.run_turn(text)

    enqueue_schedules(harness)

    await wait_for_text(harness.ann, "Re: check the tides")
    await wait_until(
        lambda: len(list_approval_requests(harness.ann)) == 2 and not harness.app.store.outbox.count_pending()
    )
    await harness.start()
    for request in list_approval_requests(harness.ann):
        harness.ann.press_button(request, "Approve")
    await harness.wait_until_idle()
    assert harness.ann.received_texts.count("Result: ping") == 2


def fill_disk(harness):
    """Make every write that needs a new database page fail with SQLITE_FULL."""
    db = harness.app.store.db
    db.execute("VACUUM")
    db.execute(f"PRAGMA max_page_count={db.fetch_value('PRAGMA page_count')}")


def free_disk(harness):
    harness.app.store.db.execute("PRAGMA max_page_count=1000000")


async def test_full_disk_is_reported_once_and_received_messages_are_answered_later(harness):
    await harness.run_turn("hello")
    stranger = harness.bot.get_private_user(666, "Eve")
    fill_disk(harness)
    stranger.send_text("hello")
    for index in range(3):
        harness.ann.send_text(f"{index} {LONG_TEXT}")

    await wait_until(lambda: harness.app.core.active_errors, description="a second failed write")
    await wait_for_text(harness.ann, DISK_FULL_MESSAGE)
    free_disk(harness)
    await harness.wait_until_idle()

    assert harness.ann.received_texts.count(DISK_FULL_MESSAGE) == 1
    assert not stranger.received_texts
    assert all(f"{index} long" in harness.model.turn_requests[-1].prompt for index in range(3))


async def test_full_disk_during_turn_is_reported_once_and_reply_is_delivered_later(harness, monkeypatch):
    monkeypatch.setattr(dispatcher, "STORAGE_RETRY_SECONDS", 0.01)

    def fill_disk_and_respond(_):
        if len(harness.model.turn_requests) == 1:
            fill_disk(harness)
        return "Answer: " + "".join(map(chr, range(0x4E00, 0x4E00 + 2500)))  # Its UTF-8 exceeds a database page.

    harness.model.script = fill_disk_and_respond
    harness.ann.send_text("hello")

    await wait_until(lambda: len(harness.model.turn_requests) > 2)
    await wait_for_text(harness.ann, DISK_FULL_MESSAGE)
    free_disk(harness)
    await harness.wait_until_idle()

    notice, answer = harness.ann.received_texts
    assert notice == DISK_FULL_MESSAGE
    assert answer.startswith("Answer:")


async def test_terminal_shows_full_disk_and_answers_line_later(harness):
    input_events = asyncio.Queue()
    output_events = []
    connection = SimpleNamespace(receive_event=input_events.get, send_event=lambda **event: output_events.append(event))
    session_task = asyncio.create_task(TerminalChannel(harness.app).serve_session(connection, None, 0))
    await wait_until(lambda: output_events)
    fill_disk(harness)

    input_events.put_nowait({"say": LONG_TEXT * 2, "key": "first"})

    await wait_until(lambda: any(event.get("status") == DISK_FULL_MESSAGE for event in output_events))
    assert not any(event.get("idle") == "first" for event in output_events)
    free_disk(harness)
    await wait_until(lambda: any("long long" in event.get("message", "") for event in output_events))
    await cancel_and_wait([session_task])
