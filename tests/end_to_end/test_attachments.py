"""Receiving and storing documents, voice messages and images."""

import shutil
from functools import partial
from importlib.resources import files
from pathlib import Path

import pytest

from memory import backups
from memory.home import Home
from tests.harness.app import build_filler_text
from tests.harness.images import build_image, list_request_image_colors

VOICE_PATH = Path(__file__).parents[1] / "fixtures" / "voice.ogg"


async def test_short_file_is_injected_and_long_file_is_retrieved_in_chunks(harness):
    harness.ann.send_document("list.md", b"# List\n\nEggs and saffron", caption="what is on it?")
    await harness.wait_until_idle()
    assert "Eggs and saffron" in harness.model.turn_requests[-1].texts[-2]

    paragraphs = [build_filler_text(index, 500) for index in range(80)]
    paragraphs[50] = "The turbine must be greased every March."
    harness.ann.send_document("manual.txt", "\n\n".join(paragraphs).encode(), caption="When is the turbine greased?")
    await harness.wait_until_idle()
    request = harness.model.turn_requests[-1]
    assert "greased every March" in request.last_user_content
    assert "greased every March" not in request.user_text


async def test_album_starts_one_turn_and_reports_its_unreadable_file(harness):
    harness.ann.send_document("a.txt", b"apples", media_group_id="1", caption="compare")
    harness.ann.send_document("../../b.txt", b"pears", media_group_id="1")
    harness.ann.send_document("c.pdf", b"%PDF-1.4 cut off", media_group_id="1")
    await harness.wait_until_idle()
    (request,) = harness.model.turn_requests
    assert "apples" in request.prompt
    assert "pears" in request.prompt
    assert harness.ann.received_texts[0].startswith("I could not read c.pdf")
    assert len(list((harness.home / "agents/assistant/uploads/owner").iterdir())) == 3


async def test_upload_is_private_to_its_tenant_until_the_owner_shares_it(harness):
    for user, file_bytes in ((harness.ann, b"The boiler is serviced in June"), (harness.bob, b"Nothing")):
        for _ in range(2):
            user.send_document("home.txt", file_bytes)
    await harness.wait_until_idle()
    assert (await harness.run_command("/knowledge")).text.startswith("Sent here:\n1. home.txt\n/knowledge")
    assert "June" not in (await harness.run_turn("When is the boiler serviced?", harness.bob)).prompt
    assert "Only the owner" in (await harness.run_command("/knowledge share 1", harness.bob)).text

    await harness.run_command("/knowledge share 1")
    assert "June" in (await harness.run_turn("When is the boiler serviced?", harness.bob)).last_user_content
    await harness.run_command("/knowledge remove home.txt", harness.bob)
    assert not list((harness.home / "agents/assistant/uploads/user8").iterdir())


async def test_group_attachment_is_downloaded_only_when_referenced(harness):
    group = harness.telegram.create_group(harness.bot)
    await harness.run_turn("assistant, hello", group.get_user(7, "Ann"))
    document_message = group.get_user(99, "Eve").send_document("menu.txt", b"Soup of nettles")
    await harness.wait_until_idle()
    assert not list(harness.home.rglob("menu.txt"))
    request = await harness.run_turn("assistant, read it", group.get_user(7, "Ann"), reply_to=document_message)
    assert "nettles" in request.prompt


async def test_voice_message_is_transcribed_echoed_and_stored(stopped_harness):
    harness = await stopped_harness.start(whisper_model="openai/whisper-tiny")
    harness.ann.send_voice(VOICE_PATH.read_bytes())
    echo_message = await harness.ann.wait_for_reply("🎙", timeout_seconds=200)
    transcription = echo_message.text.removeprefix("🎙 ")
    await harness.wait_until_idle()
    assert len(transcription.split()) > 3
    assert harness.get_context().transcript.stored_messages[0].text == transcription


async def test_image_is_stored_and_sent_only_to_a_vision_model(harness):
    harness.ann.send_image(build_image(), caption="my cat")
    await harness.wait_until_idle()
    assert "cannot see photos" in harness.ann.received_texts[0]
    assert "cannot see" in harness.model.turn_requests[-1].user_text
    assert [path.read_bytes() for path in harness.home.glob("agents/*/media/owner/[!.]*")] == [build_image()]

    await harness.start(model_sees_images=True)
    harness.ann.send_image(build_image("blue"))
    await harness.wait_until_idle()
    request = harness.model.turn_requests[-1]
    assert list_request_image_colors(request) == ["red", "blue"]
    assert "cannot see" not in request.texts[2]


@pytest.mark.parametrize("directory_name", ["uploads", "media"])
async def test_message_is_answered_when_its_attachment_cannot_be_stored(harness, directory_name):
    blocking_path = harness.write_file(f"agents/assistant/{directory_name}", "a file instead of the directory")
    if directory_name == "uploads":
        send_attachment = partial(harness.ann.send_document, "list.txt")
        file_bytes = b"eggs"
    else:
        send_attachment = harness.ann.send_image
        file_bytes = build_image()
    send_attachment(file_bytes, caption="for Sunday")
    await harness.wait_until_idle()
    notice, reply = harness.ann.received_texts
    assert "could not store" in notice
    assert f"agents/assistant/{directory_name}" in notice
    assert "Not a directory" in notice
    assert "for Sunday" in reply
    assert "could not be stored" in harness.model.turn_requests[-1].user_text
    assert harness.get_context().transcript.stored_messages[0].text == "for Sunday"

    blocking_path.unlink()
    send_attachment(file_bytes)
    await harness.wait_until_idle()
    assert [path.read_bytes() for path in blocking_path.glob("owner/[!.]*")] == [file_bytes]


@pytest.mark.parametrize("has_absolute_paths", [False, True])
async def test_images_resolve_after_a_restore_to_another_directory(stopped_harness, tmp_path, has_absolute_paths):
    harness = await stopped_harness.start(model_sees_images=True)
    for image_bytes in (build_image(), build_image("blue")):
        harness.ann.send_image(image_bytes, media_group_id="1")
    await harness.wait_until_idle()
    original_request = harness.model.turn_requests[-1]
    assert list_request_image_colors(original_request) == ["red", "blue"]

    if has_absolute_paths:
        # Paths were absolute before migration 007. This home directory's own path resembles that of an image.
        db = harness.app.store.db
        message = harness.get_context().transcript.stored_messages[0]
        image_paths = [f"/Users/zoë/agents/a/media/{name}" for name in message.metadata.images]
        db.update_row("messages", message.id, details=message.metadata.to_dict() | {"images": image_paths})
        db.connection.executescript((files("memory") / "migrations/007_details.sql").read_text())
    await harness.stop()
    archive_path = tmp_path / "a.zip"
    backups.create_archive(Home(harness.home), archive_path)
    shutil.rmtree(harness.home)
    harness.home = tmp_path / "elsewhere"
    harness.home.mkdir()
    backups.restore_archive(archive_path, Home(harness.home))

    await harness.start()
    retry_request = await harness.run_turn("/retry")
    assert retry_request.messages[-2:] == original_request.messages[-2:]
    assert len(harness.model.turn_requests) == 2
