"""Turns, commands, model errors and personas in a private chat."""

import asyncio
import re

import pytest

from bot.commands.registry import COMMANDS, build_command_menu
from tests.fakes.model_server import ScriptedHttpError, build_tool_call
from tests.harness.polling import wait_until


def pause_responses(harness):
    """Make every response stall after its first words, and return the event that resumes it."""
    resume_event = asyncio.Event()
    harness.model.script = lambda request: ["Thinking it over", resume_event, f" {request.user_text}"]
    return resume_event


async def test_messages_sent_during_turn_are_answered_in_order(harness):
    resume_event = pause_responses(harness)
    harness.ann.send_text("one")
    await wait_until(lambda: harness.ann.chat.chat_action_topic_ids and harness.ann.chat.previews)
    for text in ("two", "three"):
        harness.ann.send_text(text)
    await harness.bot.wait_until_confirmed()
    resume_event.set()
    await harness.wait_until_idle()
    assert harness.ann.received_texts == [f"Thinking it over {text}" for text in ("one", "three")]
    assert [request.unanswered_texts for request in harness.model.turn_requests] == [["one"], ["two", "three"]]


async def test_status_checkpoint_and_stop_respond_during_turn(harness):
    pause_responses(harness)
    harness.ann.send_text("a long question")
    await wait_until(lambda: harness.model.turn_requests)
    status = await harness.ann.send_and_wait("/status", "Running for")
    for expected_text in (
        "░",
        "8,192 tokens",
        "room: not yet",
        "Last checkpoint: none",
        "1 in this chat, 1 at the model",
    ):
        assert expected_text in status
    await harness.ann.send_and_wait("/checkpoint", "Checkpoint 1 saved")
    await harness.ann.send_and_wait("/stop", "Stopped")
    harness.model.script = lambda request: "Fine."
    request = await harness.run_turn("next")
    assert "a long question" in request.prompt
    assert "Stopped" not in request.prompt
    assert harness.ann.received_texts[-1] == "Fine."


async def test_busy_chat_does_not_block_other_chats(stopped_harness):
    harness = await stopped_harness.start(model_concurrency=2)
    harness.model.script = lambda request: [asyncio.Event()] if request.user_text == "slow" else "quick"
    harness.ann.send_text("slow")
    await wait_until(lambda: harness.model.turn_requests)
    assert await harness.bob.send_and_wait("hello") == "quick"


async def test_split_paste_is_joined_into_one_message(harness):
    fragments = ("a" * 4096, "b" * 2000, "what is this?")
    for fragment in fragments:
        harness.ann.send_text(fragment)
    await harness.wait_until_idle()
    assert [request.user_text for request in harness.model.turn_requests] == ["\n".join(fragments)]


async def test_replies_forwards_and_edits_are_labelled_in_prompt(harness):
    message = harness.ann.send_text("We meet at five")
    await harness.wait_until_idle()
    harness.ann.edit_message(message, "We meet at six")
    await harness.wait_until_idle()
    assert (
        harness.model.turn_requests[-1].user_text
        == '(Edits their earlier message "We meet at five" to read)\nWe meet at six'
    )
    harness.ann.edit_message(message, "We meet at six")
    await harness.wait_until_idle()
    assert len(harness.model.turn_requests) == 2
    assert "We meet at six" in (await harness.run_turn("still true?", reply_to=message)).user_text
    harness.ann.forward_text("/new", origin="The Council")
    await harness.wait_until_idle()
    assert "The Council" in harness.model.turn_requests[-1].user_text


async def test_each_topic_and_agent_has_separate_conversation(harness):
    await harness.run_turn("about gardens")
    ann_in_topic = harness.ann.create_topic()
    assert "gardens" not in (await harness.run_turn("hello", ann_in_topic)).prompt
    await harness.run_command("/agent coder")
    request = await harness.run_turn("hello")
    assert request.agent_name == "coder"
    assert "gardens" not in request.prompt
    await harness.run_command("/agent assistant")
    assert "about gardens" in (await harness.run_turn("hello")).prompt


async def test_commands_run_in_order(harness):
    for text in ("/agent coder", "/new", "/status"):
        harness.ann.send_text(text)
    await harness.wait_until_idle()
    assert harness.ann.received_texts[-1].startswith("coder on")


async def test_every_menu_command_responds_in_empty_home(harness):
    await wait_until(lambda: harness.bot.commands)
    assert harness.bot.commands == build_command_menu()
    for name, _ in build_command_menu():
        message_count = len(harness.ann.received_messages)
        answer = await harness.run_command(f"/{name}")
        assert len(harness.ann.received_messages) == message_count + 1, name
        assert "went wrong" not in answer.text, name


async def test_start_help_and_status_are_short_and_free_of_jargon(harness):
    greeting = (await harness.run_command("/start")).text
    description, question = greeting.split("\n\n")
    assert len(description.splitlines()) == 3
    assert "who are you?" in question
    help_text = (await harness.run_command("/help")).text
    introduction, first_section, *_ = help_text.split("\n\n")
    assert "files, photos and voice" in introduction
    assert len(first_section.splitlines()) <= 6
    documented_commands = [name for name, command in COMMANDS.items() if command.description]
    assert sorted(re.findall(r"^/(\w+)", help_text, re.M)) == sorted(documented_commands)
    await harness.run_turn("I am Ann")
    status = (await harness.run_command("/status")).text
    assert re.search(r"is [0-2]% full", status)
    assert "answered: nothing" in status
    assert status.count("•") == 4
    jargon_pattern = r"(?i)window|\bzones\b|compaction|audience|tenant|upkeep|cache|\bRAG"
    assert not re.search(jargon_pattern, greeting + help_text + status)
    harness.write_file("profiles/owner.md", "- 2027-01-02: Her name is Ann.\n")
    assert "who are you" not in (await harness.run_command("/start")).text


async def test_mistyped_command_gets_suggestion_and_path_is_plain_text(harness):
    assert (await harness.run_command("/stauts")).text == "There is no /stauts: did you mean /status?"
    assert (await harness.run_turn("/tmp is full")).user_text == "/tmp is full"


async def test_think_command_enables_thinking_and_hides_it(harness):
    harness.model.script = lambda request: ["<think>secret</th", "ink>Plain."]
    await harness.run_command("/think on")
    request = await harness.run_turn("hello")
    assert request.body["chat_template_kwargs"]["enable_thinking"] is True
    assert harness.ann.received_texts[-1] == "Plain."


async def test_model_error_is_reported_and_excluded_from_history(harness):
    def reject_request(request):
        raise ScriptedHttpError(401, "no")

    harness.model.script = reject_request
    assert "PINYON_MODEL_API_KEY" in (await harness.run_command("hello")).text
    harness.model.script = lambda request: "Back."
    assert "PINYON_MODEL_API_KEY" not in (await harness.run_turn("/retry")).prompt
    assert harness.ann.received_texts[-1] == "Back."


async def test_empty_response_is_retried(harness):
    responses = iter(["", "There."])
    harness.model.script = lambda request: next(responses)
    assert (await harness.run_command("hello")).text == "There."
    harness.model.script = lambda request: ""
    assert "no answer" in (await harness.run_command("again")).text


async def test_text_accompanying_tool_call_is_delivered(harness):
    harness.model.script = lambda request: (
        "" if request.tool_result else ["It is blue.", build_tool_call("search_memory", query="sky")]
    )
    assert (await harness.run_command("hello")).text == "It is blue."


@pytest.mark.parametrize(
    ("persona_text", "expected_error"),
    [
        ("---\ndescription: a: b\n---\nHi", "not valid YAML"),
        ("---\ndescription: a\nHi", "not closed"),
        ("---\ncolour: red\n---\nHi", "`colour` is not one of"),
        ("---\nwindow: big\n---\nHi", "`window` is wrong"),
        ("---\nsampling: {temp: 1}\n---\nHi", "sampling.temp"),
        ("", "no plain-text prompt"),
        ("{\\rtf1 Hi}", "no plain-text prompt"),
        ("word " * 9000, "shorten its persona.md"),
    ],
    ids=lambda value: value[:24],
)
async def test_invalid_persona_is_reported_and_other_agents_work(harness, persona_text, expected_error):
    harness.write_file("agents/assistant/persona.md", persona_text)
    assert expected_error in (await harness.run_command("hello")).text
    await harness.run_command("/agent coder")
    assert (await harness.run_command("hello")).text == "Re: hello"


async def test_persona_with_bom_and_crlf_is_parsed(harness):
    path = harness.write_file("agents/assistant/persona.md", "")
    path.write_bytes("\ufeff---\r\nDescription: cooks\r\ntools: write_note\r\n---\r\nYou cook crêpes.\r\n".encode())
    request = await harness.run_turn("hello")
    assert request.system_prompt.startswith("You cook crêpes.\n")
    assert [tool["function"]["name"] for tool in request.body["tools"]] == ["write_note"]


async def test_only_owner_can_authorize_users(harness):
    carol = harness.bot.get_private_user(9, "Carol")
    assert "Only the owner" in (await harness.run_command("/people admit 9", harness.bob)).text
    await harness.run_command("/people admit 9")
    assert (await harness.run_command("hello", carol)).text == "Re: hello"
    await harness.run_command("/people remove 9")
    assert (await harness.run_turn("again", carol)).user_text == "hello"
