"""Titles and summaries of conversations, and resuming an earlier conversation."""

import pytest

from tests.fakes.model_server import ScriptedHttpError, build_tool_call
from tests.harness.app import build_filler_text, find_files_containing
from tests.harness.polling import wait_until

KITCHEN_SUMMARY = (
    "Title: Kitchen refit\n## Topics\n- oak worktops\n## Open tasks\n- order the tiles\n- ring the plumber"
)


async def trigger_summary_update(harness, summary=KITCHEN_SUMMARY):
    """Run a turn, and advance the clock until the idle conversation is summarized as `summary`."""

    def count_summary_requests():
        return sum(request.kind == "summary" for request in harness.model.requests)

    harness.model.summary_script = lambda request: summary
    await harness.run_turn(build_filler_text(1))
    initial_count = count_summary_requests()
    harness.clock_offset_seconds += 200
    await wait_until(lambda: count_summary_requests() > initial_count)
    await harness.wait_until_idle()


def get_summary_path(harness):
    return harness.app.memory.summaries.get_path(harness.get_context().conversation)


async def test_closed_conversation_can_be_searched_listed_and_resumed(harness):
    harness.model.summary_script = lambda request: KITCHEN_SUMMARY
    first_request = await harness.run_turn("Let us plan the refit of my kitchen, which has not been touched in years")
    await harness.run_command("/new Tax return")
    request = await harness.run_turn("what are the open tasks?")
    assert "“Kitchen refit”. Open tasks: order the tiles; ring the plumber" in request.system_prompt
    assert "Tax return" in request.system_prompt
    assert "tiles" not in (await harness.run_turn("open tasks?", harness.bob)).prompt
    assert "oak worktops" in (await harness.run_command("/recall worktops")).text
    harness.model.script = lambda request: request.tool_result or build_tool_call("search_memory", query="plumber")
    assert "The summary of “Kitchen refit”" in (await harness.run_command("look it up")).text

    harness.model.script = lambda request: "Yes."
    harness.model.summary_script = lambda request: KITCHEN_SUMMARY.replace("Kitchen", "Other")
    await harness.run_command("/thread")
    await harness.run_turn("an aside")
    listing = await harness.run_command("/conversations")
    assert "Kitchen refit (assistant, 20" in listing.text
    assert "2 open tasks" in listing.text
    assert "Tax return" in listing.text
    assert "an aside (thread with assistant" in listing.text
    assert "Tax" not in (await harness.run_command("/conversations worktops refit")).text

    assert "no such" in (await harness.run_command(listing.buttons["1. Kitchen refit"], harness.bob)).text
    assert "order the tiles" in (await harness.press_button(listing, "1. Kitchen refit")).text
    assert (await harness.run_turn("go on")).messages[:2] == first_request.messages


async def test_delayed_summary_is_added_to_next_conversation(harness):
    await harness.run_turn(build_filler_text(1))
    await harness.start(review=False)
    await harness.run_command("/new")
    assert "tiles" not in (await harness.run_turn("hi")).prompt
    await harness.start(review=True)
    await trigger_summary_update(harness)
    assert "order the tiles" in (await harness.run_turn("what are the open tasks?")).prompt


async def test_summary_updates_without_compaction_and_merges_manual_edits(harness):
    system_prompt = (await harness.run_turn("hello")).system_prompt
    await trigger_summary_update(harness)
    path = get_summary_path(harness)
    assert "oak worktops" in (await harness.run_command("/summary")).text

    path.write_text(path.read_text().replace("- ring the plumber", "- pay the joiner"))
    await trigger_summary_update(harness, KITCHEN_SUMMARY.replace("oak", "slate"))
    summary = path.read_text()
    assert "slate" in summary
    assert "pay the joiner" in summary
    assert "plumber" not in summary
    assert (await harness.run_turn("hello")).system_prompt == system_prompt
    assert "oak worktops" not in (await harness.run_command("/recall worktops")).text

    await trigger_summary_update(harness, KITCHEN_SUMMARY)
    assert "pay the joiner" not in path.read_text()


@pytest.mark.parametrize(
    "invalid_summary", ["", "I cannot help with that.", "## Topics\n## Decisions\n(each with its reason)"]
)
async def test_invalid_summary_does_not_replace_existing_summary(harness, invalid_summary):
    await trigger_summary_update(harness)
    await trigger_summary_update(harness, invalid_summary)
    assert "order the tiles" in (await harness.run_command("/summary")).text


async def test_undo_reverts_summary_that_covers_undone_turn(harness):
    await harness.run_turn("keep")
    await trigger_summary_update(harness)
    await harness.run_command("/undo")
    assert "tiles" not in (await harness.run_command("/summary")).text
    assert "tiles" not in (await harness.run_turn("hello")).prompt


async def test_forget_erases_from_title_summary_and_next_conversation(harness):
    message = harness.ann.send_text("I breed zebrafish")
    await trigger_summary_update(
        harness, "Title: Zebrafish\n## Topics\n- roof\n## Open tasks\n- feed the zebrafish\n- fix the roof"
    )
    await harness.run_command("/new")
    harness.model.script = lambda request: "Feed the zebrafish."
    await harness.run_turn("what next?")
    confirmation = await harness.run_command("/forget exchange", reply_to=message)
    await harness.press_button(confirmation, "Forget exchange")
    assert find_files_containing(harness.home, "zebrafish") == []
    assert "fix the roof" in (await harness.run_turn("hello")).system_prompt
    assert "fix the roof" in (await harness.run_command("/recall roof")).text


async def test_checkpoints_lists_manual_before_automatic(harness):
    await harness.run_turn("one")
    await harness.run_command("/checkpoint mine")
    for index in range(11):
        await harness.run_turn(f"note {index}")
        await harness.run_command("/restore mine")
    listing = (await harness.run_command("/checkpoints")).text
    assert listing.index("mine") < listing.index("Saved automatically") < listing.index("before restore")


async def test_failed_summary_is_retried_and_reflects_manual_edit(harness):
    def reject_request(request):
        raise ScriptedHttpError(400, "no")

    harness.model.summary_script = reject_request
    await harness.run_turn(build_filler_text(1))
    path = get_summary_path(harness)
    await harness.run_command("/new")
    harness.model.summary_script = lambda request: KITCHEN_SUMMARY
    await harness.start()
    await wait_until(path.exists)
    await harness.wait_until_idle()
    path.write_text(path.read_text().replace("ring the plumber", "pay the joiner"))
    assert "order the tiles; pay the joiner" in (await harness.run_turn("open tasks?")).system_prompt
