"""No work runs for a user who is no longer authorized, and no message is delivered to that user."""

import asyncio

import pytest

from tests.fakes.model_server import build_tool_call
from tests.harness.app import OWNER_ID, SECOND_USER_ID
from tests.harness.polling import wait_until
from tests.harness.schedules import advance_one_day, respond_with_daily_schedule


@pytest.fixture
async def harness(stopped_harness):
    """A harness in which Bob is authorized by a command and not by the settings, so that a command can remove him."""
    stopped_harness.model.script = respond_with_daily_schedule
    await stopped_harness.start(allowed_users=[OWNER_ID], model_concurrency=4)
    await stopped_harness.run_command(f"/people admit {SECOND_USER_ID} Bob")
    return stopped_harness


def block_delivery(harness, chat_id):
    harness.bot.inject_fault("sendMessage", "502", fault_count=10**6, chat_id=chat_id)


def list_last_words(texts):
    return [text.rpartition(" ")[2] for text in texts]


async def test_unauthorized_users_schedules_are_suspended_and_cancellable(stopped_harness):
    harness = await stopped_harness.start()
    harness.model.script = respond_with_daily_schedule
    # The first user to address the bot in a group is the one who authorizes that group.
    bobs_group = harness.telegram.create_group(harness.bot)
    anns_group = harness.telegram.create_group(harness.bot)
    bob_in_own_group = bobs_group.get_user(SECOND_USER_ID, "Bob")
    ann_in_own_group = anns_group.get_user(OWNER_ID)
    await harness.run_turn("daily brief on the divorce", harness.bob)
    await harness.run_turn("daily divorce pills", harness.bob)
    await harness.run_turn("assistant, daily divorce talk", bob_in_own_group)
    await harness.run_turn("assistant, daily cake", bobs_group.get_user(OWNER_ID))
    await harness.run_turn("assistant, daily tea", ann_in_own_group)
    await harness.run_turn("assistant, daily brief on the divorce", anns_group.get_user(SECOND_USER_ID, "Bob"))
    assert (await harness.run_command("/schedules")).text.startswith("Nothing is scheduled")
    assert "no schedule 1" in (await harness.run_command("/schedules cancel 1")).text

    await harness.start(allowed_users=[OWNER_ID])
    private_offset = len(harness.bob.received_texts)
    bobs_group_offset = len(bob_in_own_group.received_texts)
    anns_group_offset = len(ann_in_own_group.received_texts)
    request_count = len(harness.model.turn_requests)
    await advance_one_day(harness)
    assert harness.bob.received_texts[private_offset:] == []
    assert bob_in_own_group.received_texts[bobs_group_offset:] == []
    assert list_last_words(ann_in_own_group.received_texts[anns_group_offset:]) == ["tea"]
    assert len(harness.model.turn_requests) == request_count
    listing = await harness.run_command("/schedules")
    assert list(listing.buttons) == [f"Cancel {schedule_id}" for schedule_id in (1, 2, 3, 4, 6)]
    assert listing.text.count("Suspended") == 5
    assert "divorce" not in listing.text
    assert "cake" not in listing.text
    assert "no schedule 1" in (await harness.run_command("/schedules cancel 1", ann_in_own_group)).text
    assert (await harness.press_button(listing, "Cancel 1")).text == "Schedule 1 is cancelled."

    await harness.start(allowed_users=[OWNER_ID, SECOND_USER_ID])
    await advance_one_day(harness)
    assert {text.rpartition(": ")[2] for text in harness.bob.received_texts[private_offset:]} == {"divorce pills"}
    assert any(text.endswith("cake") for text in bob_in_own_group.received_texts[bobs_group_offset:])


async def test_queued_work_and_unsent_replies_resume_on_reauthorization(stopped_harness):
    harness = await stopped_harness.start(model_concurrency=4)
    resume_event = asyncio.Event()

    def respond(request):
        if request.user_text == "find out" and not request.tool_result:
            return build_tool_call("hand_off", agent="coder", task="otters")
        if request.agent_name == "coder" or "slow" in request.unanswered_texts:
            return [resume_event, "Late."]
        return f"Re: {request.user_text}"

    def count_blocked_requests():
        requests = harness.model.turn_requests
        return sum(request.agent_name == "coder" or request.user_text == "slow" for request in requests)

    harness.model.script = respond
    block_delivery(harness, SECOND_USER_ID)
    harness.bob.send_text("find out")
    await wait_until(lambda: harness.app.store.outbox.count_pending() == 2)
    harness.bob.send_text("slow")
    await wait_until(lambda: count_blocked_requests() == 2)
    harness.bob.send_text("queued")
    await wait_until(lambda: harness.model.turn_requests[-1].user_text == "queued")
    await harness.stop()
    harness.bot.faults.clear()
    resume_event.set()
    request_offset = len(harness.model.turn_requests)

    await harness.start(allowed_users=[OWNER_ID])
    # Bob's suspended rows keep the application from becoming idle. Two turns take longer than his work would.
    for text in ("one", "two"):
        await harness.ann.send_and_wait(text, f"Re: {text}")
    assert harness.bob.received_texts == []
    assert [request.user_text for request in harness.model.turn_requests[request_offset:]] == ["one", "two"]

    await harness.run_command(f"/people admit {SECOND_USER_ID}")
    assert harness.bob.received_texts[:3] == ["assistant has handed a task to coder.", "Re: find out", "Late."]
    assert len(harness.bob.received_texts) == 4
    assert ["slow", "queued"] in [request.unanswered_texts for request in harness.model.turn_requests[request_offset:]]


async def test_removal_cancels_users_schedules_in_every_chat(harness):
    group = harness.telegram.create_group(harness.bot)
    ann = group.get_user(OWNER_ID)
    await harness.run_turn("assistant, daily tea", ann)
    await harness.run_turn("assistant, daily brief", group.get_user(SECOND_USER_ID, "Bob"))
    await harness.run_turn("daily pills", harness.bob)
    await harness.run_command(f"/people remove {SECOND_USER_ID}")
    await harness.run_command(f"/people admit {SECOND_USER_ID}")
    assert list((await harness.run_command("/schedules", ann)).buttons) == ["Cancel 1"]
    assert not (await harness.run_command("/schedules", harness.bob)).buttons


@pytest.mark.parametrize("is_group", [False, True])
async def test_removal_cancels_running_work_and_retains_messages(harness, is_group):
    group = harness.telegram.create_group(harness.bot)
    ann = group.get_user(OWNER_ID)
    await harness.run_turn("assistant, hello", ann)
    bob = group.get_user(SECOND_USER_ID, "Bob") if is_group else harness.bob
    resume_event = asyncio.Event()

    def respond(request):
        if request.agent_name == "coder" or request.tool_result:
            return [resume_event, "For Bob."]
        if "find out" in request.user_text:
            return build_tool_call("hand_off", agent="coder", task="x")
        return f"Re: {request.user_text}"

    harness.model.script = respond
    block_delivery(harness, SECOND_USER_ID)
    bob.send_text("assistant, find out")
    await wait_until(lambda: len(harness.model.turn_requests) == 4)
    for text in ("/think off", "assistant, the otter is called Pip", "/new"):
        bob.send_text(text)
    await harness.bot.wait_until_confirmed()
    if is_group:
        hand_off_notice = await ann.wait_for_reply("handed")
        expected_last_texts = [hand_off_notice.text]
    else:
        expected_last_texts = bob.received_texts
    await harness.ann.send_and_wait(f"/people remove {SECOND_USER_ID}", "is removed")
    harness.bot.faults.clear()
    resume_event.set()
    await harness.wait_until_idle()
    assert bob.received_texts[-1:] == expected_last_texts
    assert len(harness.model.turn_requests) == 4

    await harness.run_command(f"/people admit {SECOND_USER_ID}")
    assert "called Pip" in (await harness.run_turn("assistant, hello again", bob)).prompt


async def test_reauthorized_group_receives_pending_replies(harness):
    group = harness.telegram.create_group(harness.bot)
    ann = group.get_user(OWNER_ID)
    block_delivery(harness, group.id)
    group.get_user(SECOND_USER_ID, "Bob").send_text("assistant, hello")
    await wait_until(harness.app.store.outbox.list_pending_chat_ids)
    await harness.ann.send_and_wait(f"/people remove {SECOND_USER_ID}", "is removed")
    harness.bot.faults.clear()
    await asyncio.sleep(1)  # This is longer than the sender's retry delay.
    assert ann.received_texts == []
    await harness.run_turn("assistant, back again", ann)
    assert list_last_words(ann.received_texts) == ["hello", "again"]
