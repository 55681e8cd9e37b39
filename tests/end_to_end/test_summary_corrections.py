"""Corrections of the working summary with the /summary command."""


async def test_summary_command_edits_the_file_and_notifies_the_model(harness):
    harness.model.summary_script = lambda request: (
        "## Topics\n- Roof costs 900\n- Roof has 19000 tiles\n## Open tasks\n- Call Al."
    )
    await harness.run_turn("about the roof")
    await harness.run_turn("and the tiles")
    await harness.run_command("/compact")
    summary_path = harness.app.memory.summaries.get_path(harness.get_context().conversation)
    original_text = summary_path.read_text()
    for invalid_arguments in ("roof -> wall", "chimney -> wall", "set the price -> 5", "it is wrong", "set"):
        assert "nothing was changed" in (await harness.run_command(f"/summary {invalid_arguments}")).text.lower()
    assert summary_path.read_text() == original_text

    for arguments in ("900 -> 950", "call al →", "add The roofer is Dee"):
        assert (await harness.run_command(f"/summary {arguments}")).text.startswith("Corrected")
    corrected_text = summary_path.read_text()
    assert "costs 950\n- Roof has 19000" in corrected_text
    assert "## Open tasks\n\n## Key facts\n- The roofer is Dee" in corrected_text

    await harness.start()
    request = await harness.run_turn("go on")
    change_notices = [text for text in request.texts if "corrected the summary" in text]
    assert corrected_text.strip() in change_notices[-1]
    await harness.run_command("/summary set Only the roof matters.")
    assert (await harness.run_command("/summary")).text.startswith("Only the roof matters.")
