"""The numbers in /memory are ids, and a removal can be undone."""

import pytest

from tests.harness.app import find_files_containing

PINS_PATH = "agents/assistant/wiki/owner/pins.md"


@pytest.fixture
async def listed_harness(harness):
    """A harness whose owner has listed three manually added profile lines, a manually added pin and a /pin."""
    harness.write_file("profiles/owner.md", "- Born in Hull\nKeeps bees\n- Sails to Vorlanthic\n")
    harness.write_file(PINS_PATH, "Mention Zelphine\n")
    await harness.run_command("/pin Short answers")
    await harness.run_command("/memory")
    return harness


async def list_numbered_lines(harness):
    return [line for line in (await harness.run_command("/memory")).text.splitlines() if line[:1].isdigit()]


async def test_ids_survive_removals_manual_edits_and_restart(listed_harness):
    harness = listed_harness
    assert (await harness.run_command("/memory remove 1")).text == "Removed: Born in Hull"
    assert (await harness.run_command("/memory remove 2")).text == "Removed: Keeps bees"
    harness.write_file("profiles/owner.md", "- Rows on Sundays\n- Sails to Vorlanthic\n")
    await harness.start()
    assert (await harness.run_command("/memory remove 4")).text == "Removed: Mention Zelphine"
    assert "There is no line 1" in (await harness.run_command("/memory remove 1")).text
    assert await list_numbered_lines(harness) == [
        "6. Rows on Sundays",
        "3. Sails to Vorlanthic",
        "5. pins: Short answers",
    ]
    assert harness.ann.silent_notices == []


async def test_undo_restores_line_with_its_id_once_and_only_for_its_tenant(listed_harness):
    harness = listed_harness
    expected_lines = await list_numbered_lines(harness)
    for line_id in (2, 4, 5):
        reply = await harness.run_command(f"/memory remove {line_id}")
        assert "changed already" in (await harness.run_command(reply.buttons["Undo"], harness.bob)).text
        assert "Restored" in (await harness.press_button(reply, "Undo")).text
        assert "changed already" in (await harness.run_command(reply.buttons["Undo"])).text
    assert sorted(await list_numbered_lines(harness)) == expected_lines


@pytest.mark.parametrize(("line_id", "word"), [(3, "Vorlanthic"), (4, "Zelphine")])
async def test_forget_erases_removed_line(listed_harness, line_id, word):
    harness = listed_harness
    reply = await harness.run_command(f"/memory remove {line_id}")
    await harness.press_button(await harness.run_command(f"/forget about {word}"), "Forget these")
    assert "changed already" in (await harness.run_command(reply.buttons["Undo"])).text
    assert find_files_containing(harness.home, word.lower()) == []


async def test_undo_of_duplicate_pin_keeps_the_original(listed_harness):
    harness = listed_harness
    await harness.press_button(await harness.run_command("/pin Short answers"), "Undo")
    assert "5. pins: Short answers" in await list_numbered_lines(harness)
