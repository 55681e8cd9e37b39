"""Prompts, recall and attribution when two users have private chats and share a group."""

import pytest

from memory.recall.intent import is_first_person_lookup
from tests.fakes.model_server import build_tool_call
from tests.harness.app import OWNER_ID, SECOND_USER_ID
from tests.harness.schedules import SECONDS_PER_DAY


@pytest.fixture
async def group_users(harness):
    """Ann and Bob in a group to which Ann has just added the bot."""
    group = harness.telegram.create_group()
    ann = group.get_user(OWNER_ID, "Ann")
    bob = group.get_user(SECOND_USER_ID, "Bob")
    ann.add_bot(harness.bot)
    await harness.wait_until_idle()
    return ann, bob


def build_schedule_script(when, text):
    return lambda request: "NO_REPLY" if request.tool_result else build_tool_call("schedule", when=when, text=text)


async def test_greeting_and_prompts_state_that_chats_are_isolated(harness, group_users):
    ann, _ = group_users
    (greeting,) = ann.received_texts
    assert "begin with “assistant,”" in greeting
    assert "nothing from your private chats" in greeting
    group_request = await harness.run_turn("assistant, what can I bake for Mia?", ann)
    assert "cannot see or reach anyone's private chat" in group_request.system_prompt
    private_request = await harness.run_turn("Add coffee to the family's list")
    assert "reach no group or other person" in private_request.system_prompt
    assert "group chat" not in private_request.system_prompt


async def test_commands_named_in_system_prompt_exist(harness):
    system_prompt = (await harness.run_turn("I have landed in New York. And forget what I said.")).system_prompt
    help_text = (await harness.run_command("/help")).text
    for command in ("/forget", "/memory", "/timezone", "/help"):
        assert command in system_prompt
        assert f"\n{command} " in help_text


async def test_replies_name_agent_after_second_agent_is_addressed(harness, group_users):
    ann, _ = group_users
    harness.model.script = lambda request: "Yes."
    replies = [await harness.run_command(f"{agent}, hi", ann) for agent in ("assistant", "coder", "assistant")]
    assert [reply.text for reply in replies] == ["Yes.", "coder:\nYes.", "assistant:\nYes."]


@pytest.mark.parametrize("mention", ["assistant,", "@pinyon_bot"])
async def test_agent_mention_is_not_used_as_recall_query(harness, group_users, mention):
    ann, bob = group_users
    harness.model.script = lambda request: "Noted."
    for text in ("I got a detention", "the plumber is Gary Holt", "we need bin bags"):
        await harness.run_turn(f"{mention} {text}", bob)
    await harness.run_turn("/new", ann)
    assert "<quoted" not in (await harness.run_turn(f"{mention} hello", ann)).last_user_content
    request = await harness.run_turn(f"{mention} who is the plumber?", ann)
    assert "Gary Holt" in request.last_user_content
    assert "detention" not in request.last_user_content


async def test_recall_attributes_forwarded_message_to_its_origin(harness):
    harness.model.script = lambda request: "Noted."
    harness.ann.forward_text("I am expecting twins in June", "Jo")
    await harness.run_turn("/new")
    request = await harness.run_turn("Who is expecting twins?")
    assert 'Ann forwarded from Jo: "I am expecting twins' in request.last_user_content


def test_reminder_request_is_not_first_person_lookup():
    assert not is_first_person_lookup("Remind us tonight at 10 to lock up")
    assert not is_first_person_lookup("remind me to ring my mum")
    assert is_first_person_lookup("Remind me what my shoe size is")
    assert is_first_person_lookup("remind me our plumber's name")


async def test_recall_omits_no_reply_marker(harness):
    harness.model.script = build_schedule_script("in 2 hours", "Ring the vet")
    await harness.run_turn("Remind me to ring the vet")
    harness.model.script = lambda request: "You did."
    await harness.run_turn("/new")
    request = await harness.run_turn("What did we talk about today? Was it the vet?")
    assert "ring the vet" in request.last_user_content
    assert "NO_REPLY" not in request.last_user_content


async def test_group_edit_is_answered_only_for_last_question(harness, group_users):
    ann, bob = group_users
    earlier_question = ann.send_text("assistant, hello")
    await harness.wait_until_idle()
    last_question = ann.send_text("assistant, the dentist is at 10")
    await harness.wait_until_idle()
    passive_message = bob.send_text("I will driv")
    bob.edit_message(passive_message, "I will drive")
    ann.edit_message(earlier_question, "assistant, hi")
    await harness.wait_until_idle()
    assert len(harness.model.turn_requests) == 2

    ann.edit_message(last_question, "assistant, the dentist is at 11")
    await harness.wait_until_idle()
    assert len(harness.model.turn_requests) == 3
    assert ann.received_texts[-1].endswith("at 11")
    assert ann.received_messages[-1].reply_to is last_question


async def test_group_question_edited_before_answer_is_answered_once(harness, group_users):
    ann, _ = group_users
    question = ann.send_text("assistant, the dentist is at 10")
    ann.edit_message(question, "assistant, the dentist is at 11")
    ann.send_text("on Saturday")
    await harness.wait_until_idle()
    assert len(ann.received_texts) == 2  # The first is the greeting.
    assert "at 11" in harness.model.turn_requests[-1].prompt


async def test_done_button_names_user_in_group_and_prompt(harness, group_users):
    ann, bob = group_users
    harness.model.script = build_schedule_script("every Tuesday at 19:00", "Bins")
    assert "at 19:00 every Tuesday," in (await harness.run_command("assistant, remind us of the bins", ann)).text
    harness.clock_offset_seconds = 7 * SECONDS_PER_DAY
    harness.app.agents.schedules.enqueue_due_schedules()
    await harness.wait_until_idle()
    assert (await harness.press_button(ann.received_messages[-1], "Done", bob)).text == "Done by Bob: Bins"
    harness.model.script = lambda request: "Bob."
    assert "Bob has marked this reminder as done" in (await harness.run_turn("assistant, who did them?", ann)).prompt


async def test_group_fact_names_its_speaker(harness, group_users):
    _, bob = group_users
    facts = ("Bob is off dairy", "Mia hates tomatoes")
    tool_calls = [build_tool_call("remember", fact=fact, quote=fact) for fact in facts]
    harness.model.script = lambda request: "Noted." if request.tool_result else tool_calls
    await harness.run_turn("assistant, Bob is off dairy. Mia hates tomatoes.", bob)
    expected_notice = "I will remember:\n• Bob: “assistant, Bob is off dairy.”\n• Bob: “Mia hates tomatoes.”"
    assert bob.silent_notices[-1].text == expected_notice
