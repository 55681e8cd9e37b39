"""History imported from another assistant is recalled, resumed, erased and exported like native history."""

import json

from memory.export import stream_export
from tests.harness.app import build_filler_text, find_files_containing
from tests.harness.history_import import (
    build_chatgpt_conversation,
    import_history,
    list_extraction_backlog,
    list_stored_messages,
)

BOAT_MESSAGES = [
    "The boat is moored at Zelphine quay.",
    "Noted, Zelphine quay it is.",
    *(build_filler_text(number, 900) for number in range(120)),
]


def write_chatgpt_export(directory, *conversations):
    path = directory / "conversations.json"
    path.write_text(json.dumps(conversations))
    return path


async def test_imported_conversation_is_recalled_and_resumed(harness, tmp_path):
    export_path = write_chatgpt_export(tmp_path, build_chatgpt_conversation("a", "Boat", *BOAT_MESSAGES))
    await import_history(harness.app, export_path)
    prompt = (await harness.run_turn("Where is the boat moored?")).prompt
    assert "Zelphine quay" in prompt
    assert "2024-05-01" in prompt

    listing = await harness.run_command("/conversations")
    assert "1. Boat (assistant, 2024-05-01)" in listing.text
    assert "Back in “Boat”" in (await harness.press_button(listing, "1. Boat")).text
    for command in ("/status", "/summary"):
        assert "failed" not in (await harness.run_command(command)).text
    harness.model.script = lambda request: "Bring a kumquat."
    request = await harness.run_turn("What shall I pack?")
    assert "Message 119." in request.prompt
    assert "Message 90." not in request.prompt
    assert "only its end is shown" in request.system_prompt
    assert "2024-05-01" in request.texts[1]
    assert "Zelphine quay" in (await harness.run_turn("Where is the boat moored?")).prompt
    hits = await harness.app.memory.recall.search_messages("owner", "kumquat")
    assert hits[0].message.conversation_id == 1

    # The resumed conversation has diverged, so the new messages of a later export go into a separate conversation.
    head_id = harness.get_context().conversation.head_id
    extended_conversation = build_chatgpt_conversation("a", "Boat", *BOAT_MESSAGES, "I sold it", "Oh")
    export_path = write_chatgpt_export(tmp_path, extended_conversation)
    for _ in range(2):
        await import_history(harness.app, export_path)
    store = harness.app.store
    assert store.conversations.get(1).head_id == head_id
    new_messages = [message for message in list_stored_messages(harness.app) if message.text == "I sold it"]
    assert [message.conversation_id for message in new_messages] == [3]

    await harness.run_command("/new")
    assert store.summaries.get(1).text
    assert not store.pending_extractions.get_enqueue_times(1)
    assert {"review", "summary"} <= {request.kind for request in harness.model.requests}


async def test_reimport_skips_erased_messages_until_forget_everything(harness, tmp_path):
    await harness.start(review=False)  # Otherwise, idle fact extraction could drain the backlog during the test.
    export_path = write_chatgpt_export(
        tmp_path,
        build_chatgpt_conversation("a", "Zelphine", *BOAT_MESSAGES[:2]),
        build_chatgpt_conversation("b", "Tea", "Oolong", "Good"),
    )
    hermes_directory = tmp_path / ".hermes"
    memories_directory = hermes_directory / "memories"
    memories_directory.mkdir(parents=True)
    (memories_directory / "USER.md").write_text("Sails from Zelphine\n§\nIs a vet")
    (hermes_directory / "config.yaml").touch()
    await import_history(harness.app, export_path)
    await import_history(harness.app, hermes_directory)
    assert "Sails from Zelphine" in (await harness.run_turn("hello")).system_prompt
    markdown = "".join(stream_export(harness.app.store, "owner", harness.app.settings.timezone, "md"))
    assert "Tea (Imported from ChatGPT)" in markdown
    assert "Notes imported from Hermes Agent" in markdown

    confirmation = await harness.run_command("/forget about zelphine")
    await harness.press_button(confirmation, "Forget these")
    assert "has erased: 2" in await import_history(harness.app, export_path)
    assert "has erased: 1" in await import_history(harness.app, hermes_directory)
    assert find_files_containing(harness.home, "zelphine") == []
    assert list_extraction_backlog(harness.app) == ["Oolong"]
    assert "Is a vet" in (await harness.run_turn("hello")).system_prompt

    confirmation = await harness.run_command("/forget everything")
    await harness.press_button(confirmation, "Forget everything")
    assert find_files_containing(harness.home, "oolong") == []
    assert "Imported 4 new messages" in await import_history(harness.app, export_path)
    assert "Tea" in (await harness.run_command("/conversations")).text


async def test_undo_and_retry_work_immediately_after_resuming_import(harness, tmp_path):
    conversation = build_chatgpt_conversation("a", "Tea", "Oolong?", "Good", "Sencha?", "Bitter", "Mate?", "No")
    await import_history(harness.app, write_chatgpt_export(tmp_path, conversation))
    await harness.run_command("/resume 1")
    harness.model.script = lambda request: "Grassy"
    await harness.run_command("/undo")
    assert (await harness.run_command("/retry")).text == "Grassy"
    request = harness.model.turn_requests[-1]
    assert "Sencha?" in request.texts[-1]
    assert "Good" in request.texts
    assert "Mate?" not in request.prompt
    assert "only its end is shown" not in request.system_prompt
