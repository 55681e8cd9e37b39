import pytest

from bot.channels.telegram.update_handler import INVALID_CODE_MESSAGE, UNAUTHORIZED_BUTTON_MESSAGE
from runtime.errors import ConfigurationError, UserError
from tests.fakes.telegram import MEGABYTE, FakeBot
from tests.harness.polling import wait_until

FILE_FIELDS = {"file_id": "f", "file_unique_id": "f"}
LOCATION = {"latitude": 48.85, "longitude": 2.29}
POLL = {"id": "1", "question": "Lunch?", "total_voter_count": 0, "is_closed": False, "is_anonymous": True}
POLL |= {"type": "regular", "allows_multiple_answers": False, "allows_revoting": False, "members_only": False}
POLL |= {"options": [{"persistent_id": name, "text": name, "voter_count": 0} for name in ("Soup", "Rice")]}
STICKER = FILE_FIELDS | {
    "type": "regular",
    "width": 1,
    "height": 1,
    "is_animated": False,
    "is_video": False,
    "emoji": "👍",
}
VIDEO = FILE_FIELDS | {"width": 1, "height": 1, "duration": 1}


async def test_unauthorized_user_leaves_no_stored_data(telegram_harness):
    telegram_harness.start_channel()
    dump_before = list(telegram_harness.store.db.connection.iterdump())
    stranger = telegram_harness.bot.get_private_user(666, "Eve")
    stranger.edit_message(stranger.send_text("let me in"), "please")
    stranger.send_document("a.txt", b"text")
    stranger.send_text("/status")
    stranger.send_text("1234-5678")
    stranger.send_text("/start")
    await stranger.wait_for_reply("Your Telegram id is 666")
    assert stranger.received_texts[:-1] == [INVALID_CODE_MESSAGE]
    await telegram_harness.bot.wait_until_confirmed()
    assert list(telegram_harness.store.db.connection.iterdump()) == dump_before


@pytest.mark.parametrize("code_format", ["{}", " {} ", "/start {}"])
async def test_invitation_authorizes_user_until_deleted(telegram_harness, code_format):
    telegram_harness.start_channel()
    cy = telegram_harness.bot.get_private_user(9, "Cy")
    cy.send_text(code_format.format(telegram_harness.users.create_invitation()))
    cy.send_text("hello")
    assert await telegram_harness.list_inbound_kinds_and_texts() == [("command", "/start"), ("message", "hello")]
    assert telegram_harness.get_chat(cy).tenant == "user9"
    assert not (await telegram_harness.list_inbound_messages())[0].is_from_owner
    telegram_harness.users.delete(9)
    cy.send_text("still there?")
    assert len(await telegram_harness.list_inbound_kinds_and_texts()) == 2


async def test_commands_are_distinguished_from_text(telegram_harness):
    telegram_harness.start_channel()
    for text in ("/pin@Pinyon_Bot two\nlines", "/status@other_bot", "/usr/bin is a folder"):
        telegram_harness.ann.send_text(text)
    telegram_harness.ann.forward_text("/forget everything")
    assert await telegram_harness.list_inbound_kinds_and_texts() == [
        ("command", "/pin two\nlines"),
        ("message", "/usr/bin is a folder"),
        ("message", "/forget everything"),
    ]


async def test_replies_quotes_and_forwards_get_context_text(telegram_harness):
    telegram_harness.start_channel()
    message = telegram_harness.enqueue_reply(telegram_harness.ann, "Paris is the capital.")
    agent_reply = await telegram_harness.ann.wait_for_reply()
    telegram_harness.ann.send_text("sure?", reply_to=agent_reply)
    telegram_harness.ann.send_text("this", reply_to=agent_reply, quote={"text": "Paris", "position": 0})
    telegram_harness.ann.forward_text("news", origin="Dee")
    await telegram_harness.wait_until_outbox_empty()
    reply, quote, forward = await telegram_harness.list_inbound_messages()
    assert reply.context_text == "In reply to pinyon_bot: “Paris is the capital.”"
    assert reply.is_from_owner
    assert telegram_harness.store.chats.list_linked_message_ids(
        telegram_harness.get_chat(telegram_harness.ann).id, reply.reply_to_source_id
    ) == [message]
    assert quote.context_text == "Quoting pinyon_bot: “Paris”"
    assert forward.context_text.startswith("Forwarded from Dee")


async def test_link_and_code_entities_become_markdown(telegram_harness):
    telegram_harness.start_channel()
    link = {"type": "text_link", "offset": 3, "length": 4, "url": "https://example.com/a"}
    code = [{"type": "code", "offset": 7, "length": 2}, {"type": "pre", "offset": 10, "length": 3, "language": "py"}]
    telegram_harness.ann.send_text("😀 herels\nx=1", entities=[link, *code])
    assert await telegram_harness.list_inbound_kinds_and_texts() == [
        ("message", "😀 [here](https://example.com/a)`ls`\n```py\nx=1\n```")
    ]


async def test_rich_message_is_converted_completely(telegram_harness):
    def build_paragraph(*text):
        return {"type": "paragraph", "text": list(text)}

    link = {"type": "url", "text": {"type": "bold", "text": "quote"}, "url": "https://example.com/q"}
    steps = [{"label": "1.", "blocks": [build_paragraph("Call")], "has_checkbox": True, "is_checked": True}]
    blocks = [
        {"type": "heading", "size": 2, "text": "Roof"},
        build_paragraph("The ", link, " is for 40 m", {"type": "superscript", "text": "2"}),
        {"type": "list", "items": steps},
        {"type": "table", "cells": [[{"text": "Tiles"}, {}, {"text": "900"}]], "caption": "Costs"},
        {
            "type": "details",
            "summary": "More",
            "blocks": [{"type": "blockquote", "blocks": [build_paragraph("No")], "credit": "Al"}],
        },
        {"type": "pre", "language": "py", "text": "x = 1"},
        {"type": "photo", "photo": [], "caption": {"text": "The leak", "credit": "Dee"}},
        {"type": "not invented yet", "text": [{"type": "glowing", "text": "still here"}]},
    ]
    telegram_harness.start_channel()
    paste = telegram_harness.ann.send_message(rich_message={"blocks": blocks})
    paste.content = {"rich_message": {"blocks": [build_paragraph("Walls")]}}
    telegram_harness.ann.chat.deliver_update(paste, "edited_message")
    (_, text), edit = await telegram_harness.list_inbound_kinds_and_texts()
    assert edit == ("edit", "Walls")
    assert text.split("\n\n") == [
        "## Roof",
        "The [**quote**](https://example.com/q) is for 40 m^(2)",
        "1. [x] Call",
        "| Tiles |  | 900 |\nCosts",
        "More\n> No\nAl",
        "```py\nx = 1\n```",
        "[photo, which cannot be seen here]\nThe leak Dee",
        "still here",
    ]


async def test_edit_keeps_source_id_of_original(telegram_harness):
    telegram_harness.start_channel()
    message = telegram_harness.ann.send_text("A")
    for text in "BAB":
        telegram_harness.ann.edit_message(message, text)
    telegram_harness.ann.edit_message(telegram_harness.ann.send_text("/pin a"), "/pin b")
    assert await telegram_harness.list_inbound_kinds_and_texts() == [
        ("message", "A"),
        ("edit", "B"),
        ("edit", "A"),
        ("edit", "B"),
        ("command", "/pin a"),
    ]
    assert len({inbound.source_id for inbound in (await telegram_harness.list_inbound_messages())[:4]}) == 1


async def test_attachments_are_downloaded(telegram_harness, tmp_path):
    channel = telegram_harness.start_channel()
    telegram_harness.ann.send_document("notes.txt", b"notes", caption="read this", media_group_id="9")
    telegram_harness.ann.send_image(b"picture", media_group_id="9")
    telegram_harness.ann.send_voice(b"speech")
    telegram_harness.ann.send_message(
        audio=telegram_harness.telegram.store_file(b"song") | {"duration": 1, "file_name": "a.mp3"}
    )
    telegram_harness.ann.send_document("Memo.M4A", b"memo")
    telegram_harness.ann.send_message(
        video_note=telegram_harness.telegram.store_file(b"face") | {"duration": 1, "length": 240}
    )
    telegram_harness.bot.inject_fault("download", "502")
    downloads = []
    for inbound in await telegram_harness.list_inbound_messages():
        [file] = inbound.attachments
        await channel.download_attachment(file, tmp_path / "file")
        downloads.append((file.kind, file.name, inbound.text, inbound.album_id, (tmp_path / "file").read_bytes()))
    assert downloads == [
        ("document", "notes.txt", "read this", "9", b"notes"),
        ("photo", "photo.jpg", "", "9", b"picture"),
        ("voice", "voice.ogg", "", "", b"speech"),
        ("voice", "a.mp3", "", "", b"song"),
        ("voice", "Memo.M4A", "", "", b"memo"),
        ("voice", "video_note.mp4", "", "", b"face"),
    ]


async def test_truncated_download_is_retried_and_never_stored(telegram_harness, tmp_path):
    channel = telegram_harness.start_channel()
    telegram_harness.ann.send_document("notes.txt", b"all of the notes")
    [inbound] = await telegram_harness.list_inbound_messages()
    target_path = tmp_path / "file"

    telegram_harness.bot.inject_fault("download", "truncated", fault_count=3)
    with pytest.raises(UserError, match="send it again"):
        await channel.download_attachment(inbound.attachments[0], target_path)
    assert not target_path.exists()

    telegram_harness.bot.inject_fault("download", "truncated", fault_count=2)
    await channel.download_attachment(inbound.attachments[0], target_path)
    assert target_path.read_bytes() == b"all of the notes"


async def test_unavailable_attachment_raises_user_error(telegram_harness, tmp_path):
    channel = telegram_harness.start_channel()
    large_document = telegram_harness.telegram.store_file(bytes(21 * MEGABYTE)) | {"file_name": "big.pdf"}
    for document in (large_document, large_document | {"file_size": None}, FILE_FIELDS):
        telegram_harness.ann.send_message(document=document)
    for inbound, expected_message in zip(
        await telegram_harness.list_inbound_messages(),
        ["big.pdf is over the 20 MB"] * 2 + ["send it again"],
        strict=True,
    ):
        with pytest.raises(UserError, match=expected_message):
            await channel.download_attachment(inbound.attachments[0], tmp_path / "file")


async def test_self_hosted_server_files_are_copied_by_path(telegram_harness, tmp_path, monkeypatch):
    def get_file(bot, file_id):
        return FILE_FIELDS | {"file_path": str(tmp_path / file_id)}

    monkeypatch.setattr(FakeBot, "getFile", get_file)
    (tmp_path / "here").write_bytes(content := b"x" * 21 * MEGABYTE)
    channel = telegram_harness.start_channel()
    for name, size in (("here", 21), ("elsewhere", 21), ("huge", 900)):
        telegram_harness.ann.send_message(
            document=FILE_FIELDS | {"file_id": name, "file_name": "big.pdf", "file_size": size * MEGABYTE}
        )
    readable, unreadable, oversized = (
        inbound.attachments[0] for inbound in await telegram_harness.list_inbound_messages()
    )
    await channel.download_attachment(readable, tmp_path / "file")
    assert (tmp_path / "file").read_bytes() == content
    with pytest.raises(ConfigurationError, match="--dir"):
        await channel.download_attachment(unreadable, tmp_path / "file")
    with pytest.raises(UserError, match="over the 500 MB"):
        await channel.download_attachment(oversized, tmp_path / "file")


async def test_every_message_type_produces_text(telegram_harness):
    telegram_harness.start_channel()
    content_by_expected_text = {
        "sticker 👍": {"sticker": STICKER},
        "latitude 48.85": {"location": LOCATION},
        "Tower, Quay 1": {"location": LOCATION, "venue": {"location": LOCATION, "title": "Tower", "address": "Quay 1"}},
        "Dee, +123": {"contact": {"phone_number": "+123", "first_name": "Dee"}},
        "Lunch? Options: Soup; Rice": {"poll": POLL},
        "Shop: Eggs": {"checklist": {"title": "Shop", "tasks": [{"id": 1, "text": "Eggs"}]}},
        "🎲: 4": {"dice": {"emoji": "🎲", "value": 4}},
        "[video, which cannot be seen here] look": {"video": VIDEO, "caption": "look"},
        "animation": {"animation": VIDEO, "document": FILE_FIELDS},
        "cannot be read": {"hologram": {}},
        "cannot be read here": {"poll": {"id": "a shape that PTB does not know"}},
    }
    for content in content_by_expected_text.values():
        telegram_harness.ann.send_message(**content)
    for expected_text, inbound in zip(
        content_by_expected_text, await telegram_harness.list_inbound_messages(), strict=True
    ):
        assert expected_text in inbound.text
        assert inbound.kind == "message"
        assert not inbound.attachments


async def test_topics_are_separate_chats(telegram_harness):
    telegram_harness.bot.has_topics = True
    channel = telegram_harness.start_channel()
    telegram_harness.ann.send_text("main")
    topic = telegram_harness.ann.create_topic()
    topic.send_text("in a topic")
    main_item, topic_item = await telegram_harness.list_inbox_items()
    assert (main_item.chat_id, topic_item.chat_id) == (
        telegram_harness.get_chat(telegram_harness.ann).id,
        telegram_harness.get_chat(topic).id,
    )
    assert main_item.chat_id != topic_item.chat_id
    assert topic_item.inbound.context_text == topic_item.inbound.reply_to_source_id == ""
    assert (
        await channel.create_topic(telegram_harness.get_chat(telegram_harness.ann), "long " * 100)
        in telegram_harness.ann.chat.topics
    )
    telegram_harness.bot.has_topics = False
    assert await channel.create_topic(telegram_harness.get_chat(telegram_harness.ann), "no") is None


async def test_button_press_is_command_only_for_authorized_users(telegram_harness):
    telegram_harness.start_channel()
    group = telegram_harness.telegram.create_group(telegram_harness.bot)
    ann = group.get_user(7)
    eve = group.get_user(666, "Eve")
    telegram_harness.enqueue_reply(ann, "May I?", buttons=[("Approve", "/approve 1")])
    question = await ann.wait_for_reply()
    expected_answers = {
        eve.press_button(question, "Approve"): UNAUTHORIZED_BUTTON_MESSAGE,
        ann.press_button(question, "Approve"): "",
    }
    [command] = await telegram_harness.list_inbound_messages()
    assert (command.kind, command.text, command.user_id, command.is_from_owner) == ("command", "/approve 1", 7, True)
    await wait_until(lambda: telegram_harness.bot.callback_answers == expected_answers)
