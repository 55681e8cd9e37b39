"""Conversations, schedules and pending work migrate when a different bot serves a user or a group."""

import asyncio
import itertools

import pytest

from bot.channels.telegram.notifications import notify_owner
from tests.harness.app import OWNER_ID
from tests.harness.polling import wait_until
from tests.harness.schedules import SECONDS_PER_DAY, advance_one_day, respond_with_daily_schedule


@pytest.fixture
def new_bot(harness):
    harness.model.script = respond_with_daily_schedule
    return harness.telegram.add_bot("new_bot")


async def restart_with_bot(harness, bot):
    harness.bot = bot
    await harness.start()


def list_last_words(texts):
    return [text.split()[-1] for text in texts]


async def test_schedules_pending_work_and_history_migrate_to_new_bot(harness, new_bot):
    old_bot = harness.bot
    for text in ("the otter is called Pip", "daily pills", "daily brief me"):
        await harness.run_turn(text)
    old_bot.inject_fault("sendMessage", "502", fault_count=10**6)
    harness.model.script = lambda request: (
        [asyncio.Event()] if "slow" in request.unanswered_texts else respond_with_daily_schedule(request)
    )
    harness.ann.send_text("unsent")
    await wait_until(harness.app.store.outbox.count_pending)
    harness.ann.send_text("slow")
    await wait_until(lambda: harness.model.turn_requests[-1].user_text == "slow")
    harness.ann.send_text("queued")
    await old_bot.wait_until_confirmed()

    harness.model.script = respond_with_daily_schedule
    ann = new_bot.get_private_user(OWNER_ID)
    await restart_with_bot(harness, new_bot)
    await harness.wait_until_idle()
    assert ann.received_texts == ["Re: unsent", "Re: queued"]
    assert harness.model.turn_requests[-1].unanswered_texts == ["slow", "queued"]
    await advance_one_day(harness)
    assert any(text.endswith("pills") for text in ann.received_texts)
    assert ann.received_texts[-1].endswith("brief me")
    assert "Re: the otter is called Pip" in (await harness.run_turn("go on", ann)).texts

    old_bot.faults.clear()
    await restart_with_bot(harness, old_bot)
    assert "Re: go on" in (await harness.run_turn("and back")).texts


async def test_outbox_is_deferred_until_user_messages_new_bot(harness, new_bot):
    await harness.run_turn("daily pills")
    await harness.stop()
    harness.clock_offset_seconds = 2 * SECONDS_PER_DAY
    await restart_with_bot(harness, new_bot)
    notify_owner(harness.app.store, harness.app.settings, "disk", "The disk is full.", cooldown_seconds=1)
    await wait_until(lambda: new_bot.call_counts["sendMessage"] and harness.app.health.get_status()["unsent"] == 2)
    ann = new_bot.get_private_user(OWNER_ID)
    await harness.run_turn("hello", ann)
    assert sorted(list_last_words(ann.received_texts)) == ["full.", "hello", "pills"]


async def test_group_reminder_is_deferred_until_new_bot_is_added(harness, new_bot):
    ann = harness.telegram.create_group(harness.bot).get_user(OWNER_ID)
    await harness.run_turn("assistant, daily tea", ann)
    harness.clock_offset_seconds = 2 * SECONDS_PER_DAY
    await restart_with_bot(harness, new_bot)
    await wait_until(lambda: new_bot.call_counts["sendMessage"])
    ann.add_bot(new_bot)
    assert (await ann.wait_for_reply("late")).bot is new_bot
    assert "Set." in (await harness.run_turn("assistant, go on", ann)).texts
    assert not harness.app.health.get_status()["unanswered"]


async def test_agent_migrates_to_dedicated_bot_after_first_message(harness, new_bot):
    for text in ("daily tea", "/agent coder", "daily builds"):
        await harness.run_turn(text)
    await harness.start(agent_tokens={"coder": new_bot.token})
    message_offset = len(harness.ann.received_texts)
    await advance_one_day(harness)
    assert sorted(list_last_words(harness.ann.received_texts[message_offset:])) == ["builds", "tea"]

    ann_on_new_bot = new_bot.get_private_user(OWNER_ID)
    await ann_on_new_bot.send_and_wait("go on")
    prompt = harness.model.turn_requests[-1].prompt
    assert "daily builds" in prompt
    assert "daily tea" not in prompt
    await advance_one_day(harness)
    assert list_last_words(harness.ann.received_texts[message_offset + 2 :]) == ["tea"]
    assert list_last_words(ann_on_new_bot.received_texts[1:]) == ["builds"]


async def test_message_id_reused_by_new_bot_resolves_to_new_message(harness, new_bot):
    old_message = harness.ann.send_text("the otter is called Pip")
    await harness.wait_until_idle()
    new_bot.message_id_counter = itertools.count(old_message.ids_by_bot[harness.bot.id])
    await restart_with_bot(harness, new_bot)
    ann = new_bot.get_private_user(OWNER_ID)
    new_message = ann.send_text("something else")
    await harness.wait_until_idle()
    ann.edit_message(new_message, "something new")
    await harness.wait_until_idle()
    prompt = harness.model.turn_requests[-1].prompt
    assert 'earlier message "something else"' in prompt
    assert 'earlier message "the otter' not in prompt
