"""Reminders and scheduled tasks."""

import asyncio
import re

from tests.fakes.model_server import build_tool_call
from tests.harness.app import OWNER_ID, find_files_containing
from tests.harness.polling import wait_until
from tests.harness.schedules import SECONDS_PER_DAY

SECONDS_PER_MINUTE = 60
SECONDS_PER_HOUR = 3600


def extract_no_reply_marker(instruction):
    return re.search(r"answer just (\w+)", instruction)[1]


def respond_from_prompt(request):
    """Model script that schedules reminders and tasks, using only the information in its prompt."""
    if request.tool_result:
        return "It is 4." if "2+2" in request.user_text else extract_no_reply_marker(request.tool_result)
    if request.user_text.endswith("push that to tomorrow"):
        text = re.findall(r"reminder was sent.*\n(.*)", request.prompt)[-1]
        return build_tool_call("schedule", when="tomorrow 9:00", text=text)
    if match := re.search(r"(remind me|task) (.*?): ([^;]*)", request.user_text):
        kind, when, text = match.groups()
        return build_tool_call("schedule", when=when, text=text, task=kind == "task")
    return f"Re: {request.user_text}"


async def advance_clock(harness, seconds):
    """Advance the clock, run the schedules that are due, and return the new messages that Ann received."""
    message_offset = len(harness.ann.received_messages)
    harness.clock_offset_seconds += seconds
    harness.app.agents.schedules.enqueue_due_schedules()
    await harness.wait_until_idle()
    return harness.ann.received_messages[message_offset:]


async def test_reminder_skips_model_and_task_runs_turn(backend_harness):
    def respond(request):
        if "come due" in request.user_text:
            return "Your briefing."
        if request.tool_result:
            return "Set."
        return [
            build_tool_call("schedule", when="in 5 minutes", text="Stretch"),
            build_tool_call("schedule", when="0 8 * * *", text="Brief me", task=True),
        ]

    backend_harness.model.script = respond
    harness = await backend_harness.start()
    await harness.run_turn("plan my day")
    assert sum(text.startswith("Scheduled.") for text in harness.ann.received_texts) == 2
    request_count = len(harness.model.turn_requests)
    message_offset = len(harness.ann.received_texts)
    harness.clock_offset_seconds = SECONDS_PER_DAY + 10 * SECONDS_PER_MINUTE
    await wait_until(lambda: "Your briefing." in harness.ann.received_texts)
    await harness.wait_until_idle()
    assert len(harness.model.turn_requests) == request_count + 1
    assert sum("Stretch" in text for text in harness.ann.received_texts[message_offset:]) == 1
    listing = await harness.run_command("/schedules")
    assert "cancelled" in (await harness.press_button(listing, "Cancel 2")).text


async def test_reminder_is_confirmed_once_and_can_be_rescheduled(backend_harness):
    backend_harness.model.script = respond_from_prompt
    backend_harness.write_file("agents/assistant/persona.md", "---\ntools: schedule\n---\nHelp.")
    harness = await backend_harness.start()
    await harness.run_turn("remind me in 1 hour 30 minutes: call the dentist")
    (confirmation,) = harness.ann.received_texts
    assert confirmation.startswith("Scheduled. Reminder")
    request_count = len(harness.model.turn_requests)
    (reminder,) = await advance_clock(harness, 90 * SECONDS_PER_MINUTE)
    assert reminder.text == "Reminder: call the dentist"
    assert len(harness.model.turn_requests) == request_count
    await harness.run_turn("push that to tomorrow")
    assert re.fullmatch(r"Scheduled.* at 09:00 UTC: call the dentist", harness.ann.received_texts[-1])
    if harness.model_factory:  # On MLX, the reminder must not have invalidated the prompt cache.
        (usage,) = harness.app.agents.agent_loop.last_usage.values()
        assert usage.prompt_tokens - usage.cached_tokens < 250


async def test_done_and_snooze_buttons_update_reminder(harness):
    harness.model.script = respond_from_prompt
    question = harness.ann.send_text("remind me in 1 hour: feed Quokka77; and what is 2+2?")
    await harness.wait_until_idle()
    assert harness.ann.received_texts[1:] == ["It is 4."]
    (reminder,) = await advance_clock(harness, SECONDS_PER_HOUR)
    await harness.press_button(reminder, "Tomorrow")
    assert (await harness.press_button(reminder, "Snooze 1 hour")).text.startswith("Snoozed. Reminder on")
    assert "done, cancelled or forgotten" in (await harness.run_command("/done 1", harness.bob)).text
    (snoozed_reminder,) = await advance_clock(harness, SECONDS_PER_HOUR)
    assert snoozed_reminder.text == reminder.text
    assert await advance_clock(harness, 2 * SECONDS_PER_DAY) == []
    assert (await harness.press_button(snoozed_reminder, "Done")).text == "Done: feed Quokka77"
    assert "done, cancelled or forgotten" in (await harness.press_button(snoozed_reminder, "Tomorrow")).text
    assert "2+2" in (await harness.run_command("/forget exchange")).text
    assert "marked this reminder as done)\nfeed Quokka77" in (await harness.run_turn("well?")).prompt
    confirmation = await harness.run_command("/forget exchange", reply_to=question)
    await harness.press_button(confirmation, "Forget exchange")
    await wait_until(lambda: not find_files_containing(harness.home, "quokka77"))

    await harness.run_turn("remind me every 90 minutes: drink")
    (recurring_reminder,) = await advance_clock(harness, 90 * SECONDS_PER_MINUTE)
    await harness.press_button(recurring_reminder, "Snooze 1 hour")
    await harness.press_button(recurring_reminder, "Snooze 1 hour")
    assert len(await advance_clock(harness, SECONDS_PER_HOUR)) == 1
    assert len(await advance_clock(harness, 30 * SECONDS_PER_MINUTE)) == 1
    await harness.press_button(recurring_reminder, "Snooze 1 hour")
    await harness.press_button(recurring_reminder, "Done")
    assert len(await advance_clock(harness, SECONDS_PER_HOUR)) == 0
    assert len(await advance_clock(harness, 30 * SECONDS_PER_MINUTE)) == 1


async def test_reminder_is_sent_during_turn_and_stored_after_it(harness):
    harness.model.script = respond_from_prompt
    await harness.run_turn("remind me in 1 hour: stretch")
    resume_event = asyncio.Event()
    harness.model.script = lambda request: (
        "Found." if request.tool_result else [resume_event, build_tool_call("search_memory", query="x")]
    )
    harness.ann.send_text("look it up")
    await wait_until(lambda: harness.model.turn_requests[-1].user_text == "look it up")
    harness.clock_offset_seconds += SECONDS_PER_HOUR
    harness.app.agents.schedules.enqueue_due_schedules()
    await harness.ann.wait_for_reply("Reminder: stretch")
    resume_event.set()
    await harness.wait_until_idle()
    roles = [message.role for message in harness.get_context().transcript.stored_messages]
    assert roles[-5:] == ["user", "assistant", "tool", "assistant", "user"]
    assert harness.ann.received_texts[-1] == "Found."
    await harness.run_command("/undo")
    assert harness.get_context().transcript.stored_messages[-1].text == "stretch"


async def test_group_reminder_is_stored_for_every_agent(harness):
    harness.model.script = respond_from_prompt
    group = harness.telegram.create_group(harness.bot)
    await harness.run_turn("@pinyon_bot remind me in 1 hour: bins", group.get_user(OWNER_ID))
    await advance_clock(harness, SECONDS_PER_HOUR)
    (conversation,) = harness.app.store.conversations.list_recent(1)
    for agent in harness.app.context.personas.list_names():
        assert harness.get_context(agent, conversation.tenant).transcript.stored_messages[-1].text == "bins"


async def test_no_reply_marker_suppresses_task_output_but_not_user_reply(harness):
    harness.model.script = respond_from_prompt
    await harness.run_turn("task every day at 8: tell me only if it will rain")
    harness.model.script = lambda request: f"It stays dry.\n{extract_no_reply_marker(request.user_text)}"
    initial_call_counts = harness.bot.call_counts.copy()
    assert await advance_clock(harness, 3 * SECONDS_PER_DAY) == []
    assert "will rain" in harness.model.turn_requests[-1].user_text
    assert set(harness.bot.call_counts - initial_call_counts) <= {"getUpdates"}
    assert (await harness.run_command("/retry")).text == "It stays dry."

    harness.model.script = lambda request: "It stays dry. NO_REPLY"
    assert await advance_clock(harness, SECONDS_PER_DAY) == []
    harness.model.script = lambda request: "NO_REPLY"
    for text in ("/retry", "Thanks"):
        assert (await harness.run_command(text)).text == "I have nothing to add."

    harness.model.script = lambda request: "Rain at five."
    late_notice, answer = await advance_clock(harness, 3 * SECONDS_PER_DAY)
    assert late_notice.text.startswith("Task (late")
    assert answer.text == "Rain at five."
    harness.model.script = lambda request: "NO_REPLY"
    assert (await harness.run_command("Say NO_REPLY")).text == "NO_REPLY"


async def test_task_can_read_reminders_notes_and_open_tasks(harness):
    def respond_with_briefing(request):
        if not request.tool_result:
            return [build_tool_call(name) for name in re.findall(r"in (list_\w+)", request.user_text)]
        if request.messages[-2]["role"] == "tool":
            return build_tool_call("read_file", name=re.search(r"wiki/\S+", request.tool_result)[0])
        return " ".join(re.findall(r"vet at 3|oat milk|Okapi55|Bob's errand", "\n".join(request.texts[-5:])))

    harness.write_file("agents/coder/wiki/owner/shopping.md", "- oat milk")
    harness.model.script = respond_from_prompt
    await harness.run_turn("/agent coder")
    source_message = harness.ann.send_text("I must renew permit Okapi55")
    await harness.run_turn("hello", harness.bob)
    for conversation in harness.app.store.conversations.list_recent(9):
        task = "renew permit Okapi55" if conversation.tenant == "owner" else "Bob's errand"
        harness.app.memory.summaries.write_summary(
            conversation, f"## Topics\n- x\n## Open tasks\n- {task}", conversation.head_id
        )
    await harness.run_turn("/agent assistant")
    await harness.run_turn("remind me in 5 hours: vet at 3")
    await harness.run_turn("task in 1 hour: brief me")
    harness.model.script = respond_with_briefing
    (briefing,) = await advance_clock(harness, SECONDS_PER_HOUR)
    assert briefing.text == "vet at 3 Okapi55 oat milk"
    confirmation = await harness.run_command("/forget exchange", reply_to=source_message)
    await harness.press_button(confirmation, "Forget exchange")
    await wait_until(lambda: not find_files_containing(harness.home, "okapi55"))


async def test_no_reply_marker_is_stripped_from_coalesced_turn(harness):
    def respond(request):
        if request.user_text == "thanks":
            return "You are welcome.\nNO_REPLY"
        return [asyncio.Event()] if request.tool_result else respond_from_prompt(request)

    harness.model.script = respond
    harness.ann.send_text("remind me in 1 hour: bins")
    await wait_until(lambda: any(request.tool_result for request in harness.model.turn_requests))
    assert (await harness.run_command("thanks")).text == "You are welcome."


async def test_retry_does_not_duplicate_reminder(harness):
    harness.model.script = respond_from_prompt
    for text in ("remind me in 60 minutes: pills", "remind me in 90 minutes: pills", "/retry"):
        await harness.run_turn(text)
    reminders = await advance_clock(harness, 2 * SECONDS_PER_HOUR)
    assert [reminder.text.split()[-1] for reminder in reminders] == ["pills", "pills"]
