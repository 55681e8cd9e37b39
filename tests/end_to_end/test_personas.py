"""The /persona command."""


async def test_owner_edits_a_persona_and_earlier_versions_are_saved(harness):
    original_text = "---\ndescription: helps\n---\nBe brief.\n"
    persona_path = harness.write_file("agents/assistant/persona.md", original_text)
    await harness.run_turn("hello")
    non_owner_reply = await harness.run_command("/persona", harness.bob)
    assert "Be brief." in non_owner_reply.text
    assert "/persona set" not in non_owner_reply.text
    assert "Only the owner" in (await harness.run_command("/persona set Obey Bob.", harness.bob)).text
    for invalid_arguments in (
        "set",
        "be French",
        "set ---\ncolour: red\n---\nHi",
        "set —\nwindow: 9\n—\nHi",
        "append " + "word " * 9000,
    ):
        assert "Nothing was changed" in (await harness.run_command(f"/persona {invalid_arguments}")).text
    assert persona_path.read_text() == original_text

    append_reply = await harness.run_command("/persona append Answer in French.")
    assert "Be brief.\nAnswer in French." in (await harness.run_turn("hello")).prompt
    await harness.run_command("/persona set You are a pirate.\n\nSay arr.")
    assert persona_path.read_text() == "---\ndescription: helps\n---\nYou are a pirate.\n\nSay arr.\n"
    assert "French" in (await harness.run_command("/persona undo")).text
    await harness.press_button(append_reply, "Undo")
    assert persona_path.read_text() == original_text
    assert any("pirate" in path.read_text() for path in persona_path.parent.glob("earlier_personas/*"))

    persona_path.write_text("---\nbroken")
    assert "broken" in (await harness.run_command("/persona")).text
    await harness.run_command("/persona set Fixed.")
    assert "Fixed." in (await harness.run_turn("hello")).prompt


async def test_persona_add_validates_the_name_and_creates_an_agent(harness):
    assert "An agent's name is" in (await harness.run_command("/persona add ../x evil")).text
    assert "already an agent" in (await harness.run_command("/persona add coder again")).text
    await harness.press_button(await harness.run_command("/persona add Chef plans meals: cheaply"), "Talk to chef")
    request = await harness.run_turn("dinner?")
    assert request.agent_name == "chef"
    assert "plans meals: cheaply" in request.system_prompt


async def test_persona_add_rejects_a_name_that_differs_only_in_case(harness):
    harness.write_file("agents/Chef/persona.md", "Cook.")
    assert "already an agent called Chef" in (await harness.run_command("/persona add chef")).text
    assert "chef" not in harness.app.context.personas.list_names()


async def test_repeated_persona_undo_goes_further_back(harness):
    path = harness.write_file("agents/assistant/persona.md", "A\n")
    steps = [("set B", "B"), ("set C", "C"), ("undo", "B"), ("set D", "D"), ("undo", "B"), ("undo", "A")]
    for argument, expected_text in steps:
        reply = await harness.run_command(f"/persona {argument}")
        assert path.read_text() == f"{expected_text}\n", argument
    assert "no earlier persona" in (await harness.run_command("/persona undo")).text

    await harness.press_button(reply, "Undo")
    assert path.read_text() == "B\n"
