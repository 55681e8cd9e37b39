"""A home written by an earlier release opens with its data intact, as observed through the chat and the prompts."""

import base64
import json
from datetime import UTC, datetime

import pytest

from tests.fakes.model_server import build_tool_call
from tests.harness.app import find_files_containing
from tests.harness.released_home import SECRET, ReleasedHome


@pytest.fixture
async def released_home(stopped_harness):
    released_home = ReleasedHome(stopped_harness)
    await released_home.start()
    return released_home


@pytest.fixture
def harness(released_home):
    return released_home.harness


def find_missing(text, *fragments):
    return [fragment for fragment in fragments if fragment not in text]


async def test_pending_inbox_and_outbox_are_processed_once(harness):
    await harness.start()
    await harness.wait_until_idle()
    assert harness.bob.received_texts == ["Soak the reed for three minutes."]
    assert len(harness.ann.received_texts) == 1
    (request,) = harness.model.turn_requests
    assert request.unanswered_texts[-2:] == ["Which glue holds cork?", "And which holds felt?"]


async def test_conversation_resumes_with_summary_and_history(harness):
    request = await harness.run_turn("hello")
    assert not find_missing(request.system_prompt, "an oak floor", "a granite sink", "order the tiles")
    assert not find_missing(
        request.prompt,
        "measure the pantry",
        "In reply to pinyon_bot: “The ferry leaves",
        f"With {SECRET}.",
        "The dentist is on Thursday.",
        "My bicycle is locked behind the bakery.",
        "Use a checksum, such as sha256.",
        "Eggs and saffron",
    )
    for word in ("Okonkwo", "vermilion", "puffins", "oboe", "lighthouse"):
        assert word not in request.prompt
    assert "measure the pantry" in (await harness.run_command("/summary")).text


async def test_unsynced_manual_summary_edit_appears_in_prompt(harness):
    request = await harness.run_turn("hello", harness.bob)
    assert not find_missing(request.prompt, "find a teacher", "buy a metronome", "I live in Tromsø", "Soak the reed")
    assert SECRET not in request.prompt
    assert "pantry" not in request.prompt
    assert "buy a metronome" in (await harness.run_command("/summary", harness.bob)).text


async def test_group_history_is_retained_for_each_agent(released_home, harness):
    for agent in ("assistant", "coder"):
        request = await harness.run_turn(f"{agent}, hello", released_home.bob_in_group)
        assert request.agent_name == agent
        assert not find_missing(request.prompt, "at the lighthouse", "lemonade", "A blanket.")
        assert SECRET not in request.prompt
        assert "oboe" not in request.prompt


async def test_messages_outside_context_are_recalled(harness):
    assert "The plumber is called Okonkwo." in (await harness.run_turn("What is the plumber called?")).last_user_content
    assert "I want to see puffins" in (await harness.run_command("/recall puffins")).text
    assert "BX-2207" in (await harness.run_command("/recall locker", harness.bob)).text
    assert "BX-2207" not in (await harness.run_command("/recall locker")).text
    harness.model.script = lambda request: (
        request.tool_result or build_tool_call("search_memory", query="checkpoint fix roof")
    )
    assert "Working on the plan." in (await harness.run_command("look")).text


@pytest.mark.parametrize(
    ("checkpoint", "expected_text", "excluded_text"),
    [
        ("bicycle", "bakery", "oak"),
        ("3", "vermilion", "Okonkwo"),
        ("5", "brass", "dentist"),
        ("6", "puffins", "dentist"),
    ],
)
async def test_checkpoint_can_be_restored(harness, checkpoint, expected_text, excluded_text):
    listing = (await harness.run_command("/checkpoints")).text
    assert not find_missing(listing, "2025-03-03 10:00 bicycle", "todo: fix roof", "Working on the plan.")
    await harness.run_command(f"/restore {checkpoint}")
    request = await harness.run_turn("hello")
    assert expected_text in request.prompt
    assert excluded_text not in request.prompt


async def test_pins_and_notes_are_retained(harness):
    pinned_texts = ("The ferry leaves at quarter past six.", "I am allergic to walnuts", "Short answers")
    assert not find_missing((await harness.run_command("/memory")).text, *pinned_texts)
    assert SECRET in (await harness.run_command("/memory house")).text
    await harness.run_command("/new")
    assert not find_missing((await harness.run_turn("hello")).system_prompt, *pinned_texts)


async def test_uploads_are_listed_and_searchable(harness):
    assert not find_missing((await harness.run_command("/knowledge")).text, "list.md", "manual.txt")
    assert "greased every March" in (await harness.run_turn("When is the turbine greased?")).last_user_content
    assert "every March" not in (await harness.run_turn("When is the turbine greased?", harness.bob)).prompt


async def test_stored_image_is_sent_to_model_on_retry(harness):
    await harness.run_command("/undo")
    request = await harness.run_turn("/retry")
    assert "My cat Biscuit" in request.user_text
    assert base64.b64encode(b"\xff\xd8a tabby cat").decode() in json.dumps(request.messages)


async def test_schedules_are_listed_and_run_when_due(released_home, harness):
    assert not find_missing((await harness.run_command("/schedules")).text, "Renew the passport", "Suggest a soup")
    harness.ann.mark_all_read()
    released_home.set_clock(datetime(2025, 3, 7, 17, tzinfo=UTC).timestamp())
    await harness.ann.wait_for_reply("Re: ")
    assert "Suggest a soup" in harness.model.turn_requests[-1].user_text
    released_home.set_clock(datetime(2025, 6, 1, 9, tzinfo=UTC).timestamp())
    await harness.ann.wait_for_reply("Reminder: Renew the passport")


async def test_old_telegram_message_resolves_to_stored_message(released_home, harness):
    await harness.run_command(
        "/thread", reply_to=released_home.get_telegram_message(harness.ann, "A long way for tiles.")
    )
    request = await harness.run_turn("hello")
    assert "Okonkwo" in request.prompt
    assert "granite" not in request.prompt


async def test_export_contains_every_conversation_of_tenant(harness):
    export_text = (await harness.run_command("/export")).file_bytes.decode()
    assert not find_missing(
        export_text, "bakery", "vermilion", "puffins", "How are two files compared?", "My cat Biscuit"
    )
    assert "oboe" not in export_text
    assert "lighthouse" not in export_text


async def test_forget_erases_data_that_predates_provenance_records(released_home, harness):
    message = released_home.get_telegram_message(harness.ann, f"The safe opens with {SECRET}.")
    confirmation = await harness.run_command("/forget exchange", reply_to=message)
    assert f"With {SECRET}" in confirmation.text
    await harness.press_button(confirmation, "Forget exchange")
    assert find_files_containing(harness.home, "48151") == []
    assert "pantry" in (await harness.run_command("/summary")).text
    assert "Reminder" in (await harness.run_command("/schedules")).text
    assert "bicycle" in (await harness.run_command("/recall bicycle")).text
