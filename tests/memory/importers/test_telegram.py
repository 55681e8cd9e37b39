"""Tests for importing the exports of Telegram Desktop."""

import asyncio
import codecs
import json
import random
from datetime import datetime
from zoneinfo import ZoneInfo

import pytest

from bot.cli.history_import import MAX_BATCH_RECORDS
from memory.importers import json_stream
from memory.repositories.chats import OWNER_TENANT
from runtime.errors import UserError
from tests.harness.history_import import import_history, list_stored_messages

TIMEZONE = ZoneInfo("Asia/Tokyo")
LINK_ENTITY = {"type": "text_link", "text": "the map", "href": "https://example.org/m"}
RICH_BLOCKS = [
    {"type": "heading", "text": {"type": "concat", "text": [{"text": "Pl"}, {"type": "bold", "text": {"text": "an"}}]}},
    {"type": "divider"},
    {"type": "list", "items": [{"text": {"type": "plain", "text": "boots"}}, {"text": {"type": "empty"}}]},
]


def build_message(message_id, text="", **fields):
    timestamp = 1_600_000_000 + message_id
    return {"id": message_id, "type": "message", "date_unixtime": str(timestamp), "text": text} | fields


def build_chat(chat_id, messages, name="Walks"):
    return {"name": name, "type": "private_group", "id": chat_id, "messages": messages}


def get_export_path(app):
    return app.home.root.with_name("result.json")


async def import_export(app, content, on_progress=lambda *_: None):
    """Write `content` (bytes, or a value to serialize as JSON) to result.json, import it and return the report."""
    path = get_export_path(app)
    path.write_bytes(content if isinstance(content, bytes) else json.dumps(content, indent=1).encode())
    return await import_history(app, path, on_progress=on_progress)


@pytest.mark.parametrize(
    ("fields", "expected_text", "expected_context"),
    [
        ({"text": " два\n行 🌲 "}, " два\n行 🌲 ", ""),
        ({"text": ["see ", LINK_ENTITY, {"type": "bold", "text": "!"}]}, "see the map (https://example.org/m)!", ""),
        ({"rich_message": {"rtl": False, "blocks": RICH_BLOCKS}}, "Plan\nboots", ""),
        ({"photo": "photos/1.jpg"}, "[photo]", ""),
        ({"text": "here", "file": "(File not included)", "file_name": "a.pdf"}, "here", "file: a.pdf"),
        ({"file": "x", "media_type": "voice_message"}, "[voice message]", ""),
        ({"file": "x", "media_type": "sticker", "sticker_emoji": "👍"}, "[sticker: 👍]", ""),
        ({"poll": {"question": "When?", "answers": [{"text": "now"}, {"text": "no"}]}}, "[poll: When?, now, no]", ""),
        ({"todo_list": {"title": "Pack", "answers": [{"text": ["rope"], "id": 1}]}}, "[todo list: Pack, rope]", ""),
        ({"location_information": {"latitude": 1.5, "longitude": 0}}, "[location: 1.5, 0]", ""),
        (
            {"contact_information": {"first_name": "Vet", "last_name": "", "phone_number": "+1"}},
            "[contact: Vet, +1]",
            "",
        ),
        (
            {"type": "service", "action": "create_group", "title": "T", "members": ["A", None]},
            "[create group: T, A]",
            "",
        ),
        ({"text": "news", "forwarded_from": "A channel"}, "news", "forwarded from A channel"),
        ({"text": "news", "forwarded_from": None}, "news", "forwarded from someone"),
        ({"self_destruct_period_seconds": 5}, "[a message that the export leaves out]", ""),
    ],
)
async def test_every_message_type_is_converted_to_text(app, fields, expected_text, expected_context):
    report = await import_export(app, build_chat(1, [build_message(5) | fields]))

    assert "Imported 1 new message for assistant." in report
    [message] = list_stored_messages(app)
    assert message.text == expected_text
    assert message.context_text == expected_context
    assert message.source_id == "5"


async def test_account_export_preserves_chats_speakers_and_dates(app):
    legacy_message = {"id": 1, "date": "2019-05-01T09:00:00", "actor": "B", "action": "phone_call"}
    unnamed_sender_message = build_message(1, "c", from_id="user8", **{"from": None})
    account = {
        "about": "…",
        "contacts": {"list": [{"name": "not a chat", "id": 9}]},
        "chats": {
            "list": [
                build_chat(1, [build_message(1, "a", **{"from": "A"})]),
                {"type": "saved_messages", "id": 2, "messages": [legacy_message]},
            ]
        },
        "left_chats": {"list": [build_chat(3, []), build_chat(4, [unnamed_sender_message], name=None)]},
    }

    await import_export(app, codecs.BOM_UTF8 + json.dumps(account).encode())

    conversations = app.store.conversations.list_for_tenant(OWNER_TENANT)
    assert [conversation.origin for conversation in conversations] == ["import:1", "import:2", "import:4"]
    message_fields = [
        (message.speaker, message.created_at, message.parent_id, message.metadata.imported_from)
        for message in list_stored_messages(app)
    ]
    assert message_fields == [
        ("A", 1_600_000_001, 0, "Walks"),
        ("B", datetime(2019, 5, 1, 9, tzinfo=TIMEZONE).timestamp(), 0, "saved messages"),
        ("user8", 1_600_000_001, 0, "private group"),
    ]


async def test_resumed_concurrent_and_extended_imports_add_no_duplicates(app):
    message_count = 3 * MAX_BATCH_RECORDS
    messages = [build_message(index, f"line {index}" * 30) for index in range(message_count)]
    task = asyncio.create_task(import_export(app, build_chat(1, messages[:-5]), on_progress=lambda *_: task.cancel()))
    await asyncio.wait([task])
    assert len(list_stored_messages(app)) == MAX_BATCH_RECORDS

    await asyncio.gather(import_history(app, get_export_path(app)), import_history(app, get_export_path(app)))
    progress_updates = []
    report = await import_export(
        app, build_chat(1, messages, name="Renamed"), on_progress=lambda *update: progress_updates.append(update)
    )

    assert report == (
        f"This is an export from Telegram.\nImported 5 new messages for assistant; {message_count - 5} already there."
    )
    _, initial_bytes, _ = progress_updates[0]
    _, final_bytes, total_bytes = progress_updates[-1]
    assert initial_bytes < final_bytes
    assert final_bytes == total_bytes
    [conversation] = app.store.conversations.list_for_tenant(OWNER_TENANT)
    branch = app.store.messages.list_branch(OWNER_TENANT, conversation.head_id)
    assert [message.text for message in branch] == [message["text"] for message in messages]


async def test_newer_export_adds_edit_and_older_export_does_not_revert_it(app):
    first_version = build_message(1, "The gate code is 4417")
    second_version = build_message(1, "The gate code is 5500", edited_unixtime="1600005500")
    third_version = build_message(1, "The gate code is 6600", edited_unixtime="1600006600")
    # A reaction updates the edit time without changing the text.
    message_with_reaction = build_message(2, "Thanks", edited_unixtime="1600000900")
    await import_export(app, build_chat(1, [first_version, build_message(2, "Thanks")]))

    report = await import_export(app, build_chat(1, [third_version, message_with_reaction]))
    assert "0 new messages, 1 edit for" in report
    for version in (third_version, second_version, first_version):
        assert "2 already there" in await import_export(app, build_chat(1, [version, message_with_reaction]))

    messages = sorted(list_stored_messages(app), key=lambda message: message.id)
    assert len(messages) == 3
    assert app.store.messages.get_latest_edit(messages[0]).text == "The gate code is 6600"


async def test_malformed_messages_are_skipped_and_counted(app):
    malformed_messages = [
        {"id": 1, "type": "unsupported"},
        None,
        [1],
        build_message(2, 7),
        build_message(3, date_unixtime="1e99"),
        {"text": "x"},
    ]

    report = await import_export(app, build_chat(1, [*malformed_messages, build_message(9, "valid")]))

    assert "1 new message for assistant.\nLeft out:\n  unreadable messages: 6" in report
    assert [message.text for message in list_stored_messages(app)] == ["valid"]


@pytest.mark.parametrize("text", ["a\ud83db", "a\udc00b", "a\x00b"])
async def test_lone_surrogate_or_nul_does_not_abort_import(app, text):
    await import_export(app, build_chat(1, [build_message(1, text), build_message(2, "next")]))
    assert [message.text[0] for message in list_stored_messages(app)] == ["a", "n"]


@pytest.mark.parametrize("content", [b"", b"<!DOCTYPE html><html>", b"[1]", b"{}", {"messages": [{"role": "user"}]}])
async def test_import_rejects_unknown_format(app, content):
    with pytest.raises(UserError, match="holds no history"):
        await import_export(app, content)
    assert app.store.conversations.list_for_tenant(OWNER_TENANT) == []


@pytest.mark.parametrize("invalid_byte", [b"\xff", b'"'])
async def test_import_rejects_corrupt_file(app, invalid_byte):
    content = json.dumps(build_chat(1, [build_message(1, "@")])).encode().replace(b"@", invalid_byte)
    with pytest.raises(UserError, match="damaged"):
        await import_export(app, content)


async def test_import_rejects_missing_file(app, tmp_path):
    with pytest.raises(UserError, match="No such file"):
        await import_history(app, tmp_path / "nothing.json")


async def test_truncated_file_is_rejected_and_full_file_completes_import(app):
    rng = random.Random(4)
    texts = ["".join(rng.choices('ab "\\\n{}[]я字🌲', k=20)) + "." for _ in range(4 * MAX_BATCH_RECORDS)]
    messages = [build_message(index, text) for index, text in enumerate(texts)]
    content = json.dumps(build_chat(1, messages), ensure_ascii=False).encode()
    for length in sorted([1, len(content) - 1, *rng.sample(range(1, len(content)), 20)]):
        with pytest.raises(UserError, match="cut short"):
            await import_export(app, content[:length])

    await import_export(app, content)

    assert [message.text for message in list_stored_messages(app)] == texts


async def test_escapes_are_decoded_across_chunk_boundaries(app, monkeypatch):
    monkeypatch.setattr(json_stream, "READ_SIZE_BYTES", 7)  # With this size every kind of escape spans a boundary.
    rng = random.Random(2)
    escapes = {"\x1b": r"\x1B", "\x01": r"\x01", "\\": "\\\\", "x41": "x41", "🌲": r"\ud83c\udf32", "я" * 7: "я" * 7}
    fragment_lists = [["a", *rng.choices(list(escapes), k=8)] for _ in range(150)]
    content = json.dumps(build_chat(1, [build_message(index, "@") for index in range(len(fragment_lists))]))
    for fragments in fragment_lists:
        escaped_text = "".join(escapes.get(fragment, fragment) for fragment in fragments)
        content = content.replace("@", escaped_text, 1)

    await import_export(app, content.encode())

    expected_texts = ["".join(fragments) for fragments in fragment_lists]
    assert [message.text for message in list_stored_messages(app)] == expected_texts


async def test_import_accepts_json_keys_in_any_order(app):
    rng = random.Random(3)

    def shuffle_keys(value):
        if isinstance(value, dict):
            return {key: shuffle_keys(value[key]) for key in rng.sample(list(value), len(value))}
        if isinstance(value, list):
            return [shuffle_keys(item) for item in value]
        return value

    chats = [build_chat(index, [build_message(1, f"in {index}")], name=f"Chat {index}") for index in range(40)]
    account = {"chats": {"list": chats[:30]}, "left_chats": {"list": chats[30:39]}, "about": ""}

    await import_export(app, shuffle_keys(account))
    await import_export(app, dict(reversed(chats[39].items())))

    message_fields = {
        (app.store.conversations.get(message.conversation_id).origin, message.metadata.imported_from, message.text)
        for message in list_stored_messages(app)
    }
    assert message_fields == {(f"import:{index}", f"Chat {index}", f"in {index}") for index in range(40)}
