"""The persona key `users`, on every path that leads to an agent."""

import pytest

from tests.harness.app import OWNER_ID, SECOND_USER_ID
from tests.harness.schedules import advance_one_day, respond_with_daily_schedule

DENIAL_TEXT = "The owner has limited who may use coder"


def set_coder_users(harness, users):
    harness.write_file("agents/coder/persona.md", f"---\nusers: {users}\n---\nYou write code.")


@pytest.mark.parametrize(
    ("users", "expected_text"),
    [
        ("all", "now talking to coder"),
        (f"[5, {SECOND_USER_ID}]", "now talking to coder"),
        (f"owner, {SECOND_USER_ID}", "now talking to coder"),
        ("owner", DENIAL_TEXT),
        ("88", DENIAL_TEXT),
        ("Bob", "`users` is wrong"),
    ],
)
async def test_users_key_decides_who_can_switch_to_agent(harness, users, expected_text):
    set_coder_users(harness, users)
    assert expected_text in (await harness.run_command("/agent coder", harness.bob)).text


async def test_excluded_user_is_refused_on_every_private_path(harness):
    bob = harness.bob
    await harness.run_command("/agent coder", bob)
    answer = await harness.run_command("hello", bob)
    await harness.run_command("/checkpoint early", bob)
    conversation_id = harness.get_context("coder", f"user{SECOND_USER_ID}").conversation.id
    set_coder_users(harness, "owner")

    for text in ("again", "/retry", "/undo", "/thread", "/compact", "/new", "/persona", "/knowledge", "/pin this"):
        assert DENIAL_TEXT in (await harness.run_command(text, bob)).text, text
    assert "coder" not in (await harness.run_command("/agent", bob)).text
    assert "coder" not in (await harness.run_command("/conversations", bob)).text
    assert "now talking to assistant" in (await harness.run_command("/agent assistant", bob)).text
    for text in (f"/resume {conversation_id}", "/restore early", "/persona coder"):
        assert DENIAL_TEXT in (await harness.run_command(text, bob)).text, text
    assert DENIAL_TEXT in (await harness.run_command("/thread", bob, reply_to=answer)).text
    assert len(harness.model.turn_requests) == 1

    await harness.run_command("/agent coder")
    assert (await harness.run_turn("from the owner")).user_text == "from the owner"


async def test_group_message_reaches_only_agents_that_allow_its_sender(harness):
    set_coder_users(harness, "owner")
    group = harness.telegram.create_group(harness.bot)
    ann = group.get_user(OWNER_ID, "Ann")
    bob = group.get_user(SECOND_USER_ID, "Bob")
    harness.model.script = lambda _: "Shall I add tests?"
    await harness.run_turn("coder, a loop", ann)

    for text in ("yes", "coder, a class"):
        assert DENIAL_TEXT in (await harness.run_command(text, bob)).text, text
    await harness.run_turn("@coder @assistant hello", bob)

    assert [request.agent_name for request in harness.model.turn_requests] == ["coder", "assistant"]


async def test_own_bot_of_agent_refuses_excluded_user(stopped_harness):
    coder_bot = stopped_harness.telegram.add_bot("coder_bot")
    set_coder_users(stopped_harness, "owner")
    await stopped_harness.start(agent_tokens={"coder": coder_bot.token})
    bob = coder_bot.get_private_user(SECOND_USER_ID, "Bob")
    for text in ("/start", "hello", "/agent"):
        bob.send_text(text)
    await coder_bot.wait_until_confirmed()
    await stopped_harness.wait_until_idle()

    assert bob.received_texts == [f"{DENIAL_TEXT}, and you are not on that list."] * 3
    assert not stopped_harness.model.turn_requests


async def test_scheduled_task_of_excluded_user_is_not_run(harness):
    harness.model.script = respond_with_daily_schedule
    await harness.run_command("/agent coder", harness.bob)
    await harness.run_turn("daily brief me", harness.bob)
    request_count = len(harness.model.turn_requests)
    set_coder_users(harness, "owner")

    await advance_one_day(harness)

    assert harness.bob.received_texts[-1].startswith(f"A scheduled task was not run. {DENIAL_TEXT}")
    assert len(harness.model.turn_requests) == request_count
