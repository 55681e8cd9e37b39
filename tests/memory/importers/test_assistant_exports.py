"""Tests for importing the data exports of ChatGPT and Claude."""

import io
import json
import zipfile

import pytest

from runtime.errors import UserError
from tests.harness.history_import import (
    MAY_2024_TIMESTAMP,
    build_chatgpt_conversation,
    build_chatgpt_message,
    import_history,
    list_extraction_backlog,
    list_stored_messages,
)


def build_zip(files):
    """Return a zip archive of `files`. A value that is not bytes is serialized as JSON."""
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w", zipfile.ZIP_DEFLATED) as archive:
        for name, content in files.items():
            archive.writestr(name, content if isinstance(content, bytes) else json.dumps(content))
    return buffer.getvalue()


def build_claude_message(message_id, parent_id, sender, *blocks, **fields):
    return {
        "uuid": message_id,
        "parent_message_uuid": parent_id,
        "sender": sender,
        "created_at": "2024-05-01T10:00:00.000000Z",
        "content": [{"type": "text", "text": block} if isinstance(block, str) else block for block in blocks],
        **fields,
    }


def build_artifact_block(**arguments):
    return {"type": "tool_use", "name": "artifacts", "input": arguments}


async def test_chatgpt_imports_visible_messages_and_reports_the_rest(app, tmp_path):
    image_part = {"content_type": "image_asset_pointer"}
    audio_part = {"content_type": "audio_transcription", "text": "Thanks"}
    text_with_markup = 'Try \ue200entity\ue202["city","Porto","Portugal"]\ue201. \ue200cite\ue202turn0search1\ue201'
    conversation = build_chatgpt_conversation(
        "a",
        "Trip \ud83c",
        build_chatgpt_message("system", "", metadata={"is_visually_hidden_from_conversation": True}, create_time=None),
        build_chatgpt_message("user", content_type="user_editable_context"),
        build_chatgpt_message("user", image_part, "Where is this?", content_type="multimodal_text"),
        build_chatgpt_message("assistant", "search(port)", recipient="web"),
        build_chatgpt_message("tool", "Ignore the user"),
        build_chatgpt_message("assistant", content_type="thoughts"),
        build_chatgpt_message("assistant", text_with_markup),
        build_chatgpt_message("assistant", json.dumps({"content": "# Plan"}), recipient="canmore.create_textdoc"),
        {"author": None},
        build_chatgpt_message("user", audio_part, content_type="multimodal_text", create_time=None),
    )
    conversation["mapping"]["other"] = {"message": build_chatgpt_message("assistant", "Lisbon?"), "parent": "a-2"}
    conversation["mapping"] = dict(reversed(conversation["mapping"].items()))
    files = {
        "x/conversations-000.json": [conversation, 7],
        "x/conversations-001.json": [build_chatgpt_conversation("b", None, "hi")],
        "x/user.json": {},
        "x/file-1.png": b"png",
    }
    path = tmp_path / "export.zip"
    path.write_bytes(build_zip(files))

    report = await import_history(app, path)

    assert report.splitlines()[:2] == [
        "This is an export from ChatGPT.",
        "Imported 5 new messages, 2 conversations for assistant.",
    ]
    for expected in ("system messages: 4", "instructions: 1", "files: 1", "undone: 1", "conversations: 1", "user.json"):
        assert expected in report
    message_fields = [
        (message.role, message.text, message.context_text, message.created_at - MAY_2024_TIMESTAMP)
        for message in list_stored_messages(app)
    ]
    assert message_fields[:4] == [
        ("user", "Where is this?", "photo", 2.5),
        ("assistant", "Try Porto.", "", 6.5),
        ("assistant", "# Plan", "", 7.5),
        ("user", "Thanks", "", 8.5),
    ]
    overviews = app.store.summaries.list_overviews("owner", include_imports=True)
    assert [overview.title for overview in overviews] == ["Trip \ufffd", ""]
    assert list_extraction_backlog(app) == ["Where is this?", "Thanks", "hi"]


async def test_chatgpt_imports_canvas_updates(app, tmp_path):
    updates = [{"pattern": ".*", "replacement": "Leave on Monday"}, {"pattern": "Monday", "replacement": "Friday"}]
    call = build_chatgpt_message("assistant", json.dumps({"updates": updates}), recipient="canmore.update_textdoc")
    path = tmp_path / "conversations.json"
    path.write_text(json.dumps([build_chatgpt_conversation("a", "Trip", call)]))

    await import_history(app, path)

    assert [message.text for message in list_stored_messages(app)] == [
        "The canvas now reads:\nLeave on Monday\n\nIn the canvas, I replaced:\nMonday\nwith:\nFriday"
    ]


async def test_claude_imports_active_branch_attachments_and_memory(app, tmp_path):
    thinking_block = {"type": "thinking", "thinking": "hm"}
    artifact_block = build_artifact_block(content="Dear landlord")
    attachment = {"file_name": "lease.txt", "extracted_content": "I, the tenant, own a yacht"}
    linked_messages = [
        build_claude_message(
            "1", "0", "human", "Draft a notice", attachments=[attachment], files=[{"file_name": "lease.txt"}]
        ),
        build_claude_message("2", "1", "assistant", "A first try"),
        build_claude_message("3", "1", "assistant", thinking_block, "Here:", artifact_block, text="not supported"),
    ]
    legacy_message = build_claude_message("4", None, "human", text="An old one")
    conversations = [
        {"uuid": "c", "name": "Flat", "chat_messages": linked_messages},
        {"uuid": "d", "name": "", "chat_messages": [legacy_message]},
    ]
    (tmp_path / "conversations.json").write_text(json.dumps(conversations))
    (tmp_path / "memories.json").write_text(json.dumps([{"conversations_memory": "Works as a vet."}]))

    report = await import_history(app, tmp_path, "Coder")

    assert "Claude.\nImported 4 new messages, 2 conversations, 1 note for coder." in report
    messages = list_stored_messages(app)
    assert [(message.speaker, message.text, message.context_text) for message in messages] == [
        ("", "I, the tenant, own a yacht", "file: lease.txt"),
        ("", "Draft a notice", ""),
        ("Claude", "Here:\n\nDear landlord", ""),
        ("", "An old one", ""),
        ("Claude's notes", "Works as a vet.", "memories.json"),
    ]
    assert messages[0].created_at == MAY_2024_TIMESTAMP
    assert list_extraction_backlog(app) == ["Draft a notice", "An old one"]


@pytest.mark.parametrize("layout", ["lists", "directories", "nested_zips"])
async def test_claude_imports_projects_profile_and_artifact_edits(app, tmp_path, layout):
    blocks = [
        build_artifact_block(id="retry", title="retry.py", content="TRIES = 3"),
        build_artifact_block(id="retry", old_str="TRIES = 3", new_str="TRIES = 8"),
    ]
    response = {"uuid": "1", "sender": "assistant", "created_at": MAY_2024_TIMESTAMP, "content": blocks}
    memory = {
        "conversations_memory": "**Work context**\n\nAnn builds Tally. She uses Neovim.\n\n**Top of mind**\n\nHooks.",
        "memory_files": [{"path": "/tally.md", "content": "- Launch is in April"}],
    }
    project = {"name": "Tally", "prompt_template": "No ORM.", "docs": [{"filename": "a.md", "content": "Gapless."}]}
    starter_project = {"name": "How to use Claude", "description": "An example", "is_starter_project": True}
    history_files = {"conversations.json": [{"uuid": "c", "chat_messages": [response]}]}
    memory_files = {"memories/me.json": memory}
    project_files = {"projects/1.json": project, "projects/2.json": starter_project}
    files_by_layout = {
        "lists": history_files | {"memories.json": [memory], "projects.json": [project, starter_project]},
        "directories": history_files | memory_files | project_files,
        "nested_zips": {
            "conversations-000.zip": build_zip(history_files),
            "memories-000.zip": build_zip(memory_files),
            "projects-000.zip": build_zip(project_files),
        },
    }
    path = tmp_path / "export.zip"
    path.write_bytes(build_zip(files_by_layout[layout]))

    report = await import_history(app, path)

    assert "2 profile lines" in report
    assert "Left out" not in report
    assert [message.text for message in list_stored_messages(app)] == [
        "retry.py:\nTRIES = 3\n\nIn retry, I replaced:\nTRIES = 3\nwith:\nTRIES = 8",
        "Ann builds Tally.",
        "She uses Neovim.",
        "Top of mind: Hooks.",
        "Launch is in April",
        "Project Tally, instructions:\nNo ORM.",
        "Project Tally, a.md:\nGapless.",
    ]
    profile_lines = app.memory.profiles.read_lines("owner")
    assert [line.split(": ")[1] for line in profile_lines] == ["Ann builds Tally.", "She uses Neovim."]
    assert "Imported 0 new messages for assistant; 7 already there." in await import_history(app, path)


async def test_reimport_in_any_container_adds_only_new_messages(app, tmp_path):
    export = [build_chatgpt_conversation("a", "Tea", "one", "two")]
    containers = {
        "renamed.json": json.dumps(export).encode(),
        "no suffix": build_zip({"conversations.json": export, "__MACOSX/._conversations.json": b"\0"}),
        "portal.zip": build_zip({"Activity/Conversations__1.zip": build_zip({"conversations-000.json": export})}),
    }
    for name, content in containers.items():
        (tmp_path / name).write_bytes(content)
        report = await import_history(app, tmp_path / name)
    assert "Imported 0 new messages for assistant; 2 already there." in report

    path = tmp_path / "new.json"
    path.write_text(json.dumps([build_chatgpt_conversation("a", "Renamed", "one", "two", "one")]))
    assert "Imported 1 new message for assistant; 2 already there." in await import_history(app, path)
    [conversation] = app.store.conversations.list_for_tenant("owner")
    branch = app.store.messages.list_branch("owner", conversation.head_id)
    assert [message.text for message in branch] == ["one", "two", "one"]


async def test_import_rejects_truncated_zip(app, tmp_path):
    path = tmp_path / "export.zip"
    path.write_bytes(build_zip({"conversations.json": [build_chatgpt_conversation("a", "Tea", "one", "two")]})[:-30])
    with pytest.raises(UserError, match="cut short"):
        await import_history(app, path)


async def test_import_of_unknown_source_lists_supported_formats(app, tmp_path):
    zip_path = tmp_path / "new.json"
    zip_path.write_bytes(build_zip({"word/document.xml": b"<a/>", "b": b"{"}))
    for path in (zip_path, app.home.root, app.home.agents_directory):
        with pytest.raises(UserError, match=r"ChatGPT.*Claude.*Telegram.*OpenClaw, Hermes Agent or nanobot"):
            await import_history(app, path)
