"""Tests of images in the conversation history, their descriptions, and the transcription of scanned pages."""

import asyncio
import json
import shutil
import zipfile
from pathlib import Path

import pytest

from agents.background import scheduler
from agents.files.trash import RETENTION_SECONDS
from bot.daemon.maintenance import run_maintenance
from engine.remote import model as remote_model
from memory import backups
from memory.home import Home
from tests.fakes.model_server import ScriptedHttpError, build_tool_call
from tests.harness.app import build_filler_text, find_files_containing
from tests.harness.images import build_image, build_scanned_pdf, decode_request_images, list_request_image_colors
from tests.harness.polling import wait_until

RECEIPT_ITEMS = "".join(f"Item {number} of the usual kind, one piece\n" for number in range(20))
# Each test image has one color, which selects the fake model's description or transcription of it.
DESCRIPTIONS_BY_COLOR = {
    "red": f"A receipt from the Quillfeather bakery.\n{RECEIPT_ITEMS}Voucher ZX-4471\nTotal 23.80",
    "blue": "A whiteboard. It says: the marzipan workshop moves to Thursday. I am allergic to walnuts.",
    "lime": "Clause 9. The tenant may keep one ferret.",
    "yellow": "Clause 12. The deposit is 1,870 florins.",
}
HEIC_BYTES = (Path(__file__).parents[1] / "fixtures/sideways.heic").read_bytes()
IDLE_SECONDS = 601  # This exceeds both the idle threshold and the failure backoff of ImageBacklog.
PIXELS_PER_TOKEN = 1024
SECONDS_PER_DAY = 86_400


def describe_image(request):
    return DESCRIPTIONS_BY_COLOR.get(list_request_image_colors(request)[-1], "A plain colour.")


@pytest.fixture
async def harness(stopped_harness, monkeypatch):
    monkeypatch.setattr(scheduler, "TICK_INTERVAL_SECONDS", 0.02)
    stopped_harness.model.script = lambda request: "Fine."
    stopped_harness.model.image_script = describe_image
    stopped_harness.model.context_window = 32_000
    return await stopped_harness.start(model_sees_images=True)


async def send_images(harness, *images, **message_fields):
    """Send one image or an album, wait until idle, and return the last turn request."""
    if len(images) > 1:
        message_fields["media_group_id"] = str(hash(images))
    for image in images:
        harness.ann.send_image(image, **message_fields)
    await harness.wait_until_idle()
    return harness.model.turn_requests[-1] if harness.model.turn_requests else None


async def send_document(harness, filename, content, **message_fields):
    """Send a file, wait until idle, and return the last turn request."""
    harness.ann.send_document(filename, content, **message_fields)
    await harness.wait_until_idle()
    return harness.model.turn_requests[-1]


def list_processed_colors(harness):
    """Return the color of the image in each description or transcription request, in order."""
    return [list_request_image_colors(request)[-1] for request in harness.model.requests if request.kind == "picture"]


def list_media_files(harness):
    return list(harness.home.glob("agents/*/media/owner/*"))


def count_transcribed_pages(harness):
    return harness.app.store.db.fetch_value("SELECT count(text) FROM scanned_pages")


async def drain_image_backlog(harness):
    """Advance the clock past the idle threshold, and wait until every image and scanned page is processed."""
    app = harness.app

    def is_backlog_empty():
        if app.knowledge.document_store.list_pending_pages(1):
            return False
        return all(image.is_scanned_page for image in app.store.descriptions.list_undescribed())

    harness.clock_offset_seconds += IDLE_SECONDS
    await wait_until(is_backlog_empty)


async def run_forget(harness, scope, message):
    """Send and confirm /forget, and return the confirmation's text. The scope "exchange" applies to `message`."""
    confirmation = await harness.run_command(f"/forget {scope}", reply_to=message if scope == "exchange" else None)
    button_label = "Forget these" if scope.startswith("about") else f"Forget {scope}"
    await harness.press_button(confirmation, button_label)
    return confirmation.text


async def test_image_stays_in_history_and_token_count_until_compaction(harness):
    count_text_tokens = harness.model.count_tokens

    def count_tokens(request):
        image_tokens = sum(image.width * image.height // PIXELS_PER_TOKEN for image in decode_request_images(request))
        return count_text_tokens(request) + image_tokens

    harness.model.count_tokens = count_tokens
    await harness.run_turn("hello")
    first_request = await send_images(harness, build_image(size=(2400, 1800)), caption="What did I pay?")
    assert 1000 < harness.get_context().tracker.history_tokens < 1200

    await harness.start()
    request = await harness.run_turn("And the total on the receipt?")
    assert request.messages[: len(first_request.messages)] == first_request.messages
    assert list_request_image_colors(request) == ["red"]
    assert "23.80" not in request.prompt, "the description is redundant while the image is in the context"

    await harness.run_turn(build_filler_text(1, 3000))
    await harness.run_turn("thanks")
    await harness.run_command("/compact")
    request = await harness.run_turn("What was the total on that receipt?")
    assert list_request_image_colors(request) == []
    assert "23.80" in request.last_user_content


async def test_image_description_is_recalled_archived_and_exported(harness, tmp_path):
    await send_images(harness, build_image(), build_image("blue"))
    assert list_processed_colors(harness) == ["red", "blue"]
    turn_request = harness.model.turn_requests[-1]
    description_request = harness.model.requests[-1]
    assert description_request.messages[: len(turn_request.messages)] == turn_request.messages
    assert description_request.body["tools"] == turn_request.body["tools"]

    await harness.run_command("/new")
    await harness.stop()
    archive_path = tmp_path / "a.zip"
    backups.create_archive(Home(harness.home), archive_path)
    with zipfile.ZipFile(archive_path) as archive:
        assert sum("/media/" in name and name.endswith(".jpg") for name in archive.namelist()) == 4

    harness.clock_offset_seconds = 100 * SECONDS_PER_DAY
    await harness.start()
    content = (await harness.run_turn("what was the total on that receipt?")).last_user_content
    assert "Total 23.80" in content.partition("<quoted")[2].partition("</quoted>")[0]
    assert "Quillfeather" in content
    assert "Ann sent a photo" in content
    assert "Ann said" not in content

    await harness.run_command("/new")
    request = await send_images(harness, build_image("white"), caption="What is the total on this receipt?")
    assert "Quillfeather" not in request.prompt, "a question about a new image must not recall an older description"
    assert "marzipan" in (await harness.run_command("/recall marzipan workshop")).text
    assert "Thursday" not in (await harness.run_turn("When is the marzipan workshop?", harness.bob)).prompt
    assert b"ZX-4471" in (await harness.run_command("/export")).file_bytes
    assert list_processed_colors(harness) == ["red", "blue", "white"]


async def test_remember_rejects_quote_from_image_description(harness):
    remember_call = build_tool_call("remember", fact="Ann is allergic to walnuts.", quote="I am allergic to walnuts")
    await send_images(harness, build_image("blue"), caption="Look at this")
    harness.model.script = lambda request: request.tool_result or remember_call
    assert "Error" in (await harness.run_command("Note that down")).text
    assert "walnuts" not in (await harness.run_command("/memory")).text


async def test_image_document_is_decoded_and_corrupt_image_is_skipped(harness):
    request = await send_document(harness, "IMG_1.HEIC", HEIC_BYTES, caption="Which way up?")
    assert [image.size for image in decode_request_images(request)] == [(64, 128)]
    assert "IMG_1.HEIC" in request.user_text

    truncated_image = build_image("lime")[:200]
    request = await send_images(harness, truncated_image, build_image("blue"), caption="Both?")
    assert list_request_image_colors(request)[1:] == ["blue"]
    assert "could not be read" in request.user_text
    assert "Both?" in request.user_text
    assert "I could not read photo.jpg: It is cut short" in harness.ann.received_texts[-2]


async def test_prompt_reports_missing_image_and_disabled_vision(harness):
    await send_images(harness, build_image(), build_image("blue"))
    first_message = harness.get_context().transcript.stored_messages[0]
    (harness.home / first_message.metadata.images[0]).unlink()
    request = await harness.run_turn("What was the total on the receipt?")
    assert list_request_image_colors(request) == ["blue"]
    assert "do not see 1 of its 2 photos" in request.prompt
    assert "23.80" in request.last_user_content

    await harness.start(model_sees_images=False)
    request = await harness.run_turn("When is the marzipan workshop?")
    assert list_request_image_colors(request) == []
    assert "cannot see photos" in request.prompt
    assert "Thursday" in request.last_user_content


@pytest.mark.parametrize(("status_code", "max_images", "expected_colors"), [(413, 2, ["lime"]), (400, 0, [])])
async def test_server_image_limit_drops_oldest_images_permanently(harness, status_code, max_images, expected_colors):
    rejected_kinds = []
    original_generate = harness.model._words

    async def enforce_image_limit(request):
        if len(decode_request_images(request)) > max_images:
            rejected_kinds.append(request.kind)
            raise ScriptedHttpError(status_code, f"At most {max_images} image(s) may be provided in one prompt.")
        return await original_generate(request)

    harness.model._words = enforce_image_limit
    for color in ("red", "blue", "lime"):
        await send_images(harness, build_image(color))
    accepted_request = harness.model.turn_requests[-1]
    assert list_request_image_colors(accepted_request) == expected_colors
    assert "You do not see its photos" in accepted_request.prompt
    assert ("took 0 of the 1 photos" in harness.ann.received_texts[-2]) == (max_images == 0)
    assert harness.ann.received_texts[-1] == "Fine."

    await harness.start()
    rejected_kinds.clear()
    request = await harness.run_turn("thanks")
    assert request.messages[: len(accepted_request.messages)] == accepted_request.messages
    assert "turn" not in rejected_kinds
    if max_images:
        await drain_image_backlog(harness)
        assert "ferret" in (await harness.run_command("/recall tenant ferret")).text


async def test_authentication_error_does_not_drop_images(harness):
    await send_images(harness, build_image())

    def reject_request(request):
        raise ScriptedHttpError(401, "no")

    default_script = harness.model.script
    harness.model.script = reject_request
    assert "PINYON_MODEL_API_KEY" in (await harness.run_command("hello")).text
    harness.model.script = default_script
    assert list_request_image_colors(await harness.run_turn("/retry")) == ["red"]


async def test_server_error_drops_images_permanently_only_if_repeated(harness, monkeypatch):
    monkeypatch.setattr(remote_model, "MAX_SERVER_ERROR_ATTEMPTS", 1)

    def fail_on_images(request):
        if decode_request_images(request):
            raise ScriptedHttpError(500, "out of memory")
        return "Fine."

    default_script = harness.model.script
    harness.model.script = fail_on_images
    request = await send_images(harness, build_image())
    assert list_request_image_colors(request) == []
    assert "send /retry" in harness.ann.received_texts[-2]
    harness.model.script = default_script
    assert list_request_image_colors(await harness.run_turn("/retry")) == ["red"]
    for failure_count, expected_colors in [(1, ["red"]), (2, [])]:
        harness.model.script = fail_on_images
        for _ in range(failure_count):
            assert (await harness.run_command("hello")).text == "Fine."
        harness.model.script = default_script
        assert list_request_image_colors(await harness.run_turn("hello")) == expected_colors


async def test_backlog_with_migrated_images_requires_vision_and_review(harness):
    await harness.start(model_sees_images=False)
    await send_images(harness, build_image("blue"))
    legacy_image_path = harness.home / "agents/assistant/media/owner/old.webp"
    legacy_image_path.write_bytes(build_image(size=(1600, 1200), image_format="WEBP"))
    store = harness.app.store
    conversation = harness.get_context().conversation
    context_text = "Sent a photo. You cannot see photos: never guess what it shows"
    message_id = store.messages.append_message(conversation, "user", "lunch", context_text=context_text)
    legacy_metadata = {"files": [Home(harness.home).get_relative_path(legacy_image_path)], "overheard": True}
    store.db.update_row("messages", message_id, details=legacy_metadata)
    migration_sql = next((Path(backups.__file__).parent / "migrations").glob("*_pictures.sql")).read_text()
    store.db.connection.executescript(migration_sql[migration_sql.index("-- Photos that") :])

    await harness.start(model_sees_images=True, review=False)
    request = await harness.run_turn("hello")
    assert list_request_image_colors(request) == ["blue"]
    assert "cannot see photos" not in request.prompt
    harness.clock_offset_seconds = IDLE_SECONDS
    assert harness.app.background.scheduler.image_backlog.get_next_image() is None
    assert list_processed_colors(harness) == []

    await harness.start(review=True)
    await drain_image_backlog(harness)
    assert sorted(list_processed_colors(harness)) == ["blue", "red"]
    assert not list(harness.home.glob("run/views/*"))
    assert "23.80" in (await harness.run_turn("What was the total on the receipt?")).last_user_content


@pytest.mark.parametrize(
    ("scope", "has_description"),
    [("exchange", True), ("exchange", False), ("about quillfeather", True), ("everything", True)],
)
async def test_forget_erases_image_description_and_derived_answers(harness, scope, has_description):
    await harness.start(review=has_description)
    image_message = harness.ann.send_image(build_image(), caption="Keep this")
    await harness.wait_until_idle()
    for question, answer in (("The voucher?", "It is ZX-4471."), ("A joke?", "Two herons walk into a bar.")):
        harness.model.script = lambda request, answer=answer: answer
        await harness.run_turn(question)
    confirmation_text = await run_forget(harness, scope, image_message)
    assert "64x48" not in confirmation_text
    assert list_media_files(harness) == []
    assert find_files_containing(harness.home, "zx-4471") == []
    assert find_files_containing(harness.home, "quillfeather") == []
    request = await harness.run_turn("hello")
    assert list_request_image_colors(request) == []
    assert "photo" not in request.prompt.replace(request.system_prompt, "")
    assert ("herons" in request.prompt) == (scope != "everything")


@pytest.mark.parametrize("has_vision", [True, False])
async def test_forget_undescribed_image_erases_output_generated_with_it(harness, has_vision):
    await harness.start(review=False, model_sees_images=has_vision)
    harness.model.script = lambda request: "Before: two herons."
    await harness.run_turn("A joke?")
    harness.model.script = lambda request: "Fine."
    image_message = harness.ann.send_image(build_image(), caption="Keep this")
    await harness.wait_until_idle()
    harness.model.script = lambda request: "The voucher is ZX-4471."
    await harness.run_turn("The voucher?")
    await harness.run_turn(build_filler_text(1, 3000))
    harness.model.summary_script = lambda request: "## Topics\n- A receipt from Quillfeather."
    await harness.run_command("/compact")
    await harness.run_command("/new")
    await harness.run_turn("What was the voucher?")
    harness.model.script = lambda request: "After: three egrets."
    await harness.run_turn("Another joke?")
    await harness.start(model_sees_images=False)
    await run_forget(harness, "exchange", image_message)
    for term in ("zx-4471", "quillfeather"):
        is_erased = not find_files_containing(harness.home, term)
        assert is_erased == has_vision, term
    assert find_files_containing(harness.home, "two herons")
    assert find_files_containing(harness.home, "three egrets")


async def test_maintenance_deletes_orphaned_scans_unless_drive_is_unmounted(harness, tmp_path):
    document_store = harness.app.knowledge.document_store
    knowledge_directory = harness.home / "agents/assistant/knowledge"
    mount_point = tmp_path / "drive"
    shutil.rmtree(knowledge_directory, ignore_errors=True)
    mount_point.mkdir()
    knowledge_directory.symlink_to(mount_point)
    (knowledge_directory / "board.png").write_bytes(build_image("blue", image_format="PNG"))
    await document_store.sync_directory(knowledge_directory)
    await drain_image_backlog(harness)

    async def sync_and_run_maintenance():
        await document_store.sync_directory(knowledge_directory)
        await wait_until(lambda: not document_store.is_syncing([harness.home]))
        await run_maintenance(harness.app)

    mount_point.rename(tmp_path / "unmounted")
    await sync_and_run_maintenance()
    assert count_transcribed_pages(harness) == 1
    mount_point.mkdir()
    await sync_and_run_maintenance()
    assert count_transcribed_pages(harness) == 0


async def test_forget_erases_answer_derived_from_recalled_description(harness):
    image_message = harness.ann.send_image(build_image())
    await harness.wait_until_idle()
    await harness.run_command("/new")
    harness.model.script = lambda request: "From Quillfeather."
    assert "Quillfeather" in (await harness.run_turn("Which bakery was the receipt from?")).last_user_content
    (harness.home / "agents/assistant/media/owner/photo.jpg").unlink()
    await harness.run_turn("/new")
    await send_images(harness, build_image("blue"))
    await run_forget(harness, "exchange", image_message)
    assert find_files_containing(harness.home, "quillfeather") == []
    assert len(list_media_files(harness)) == 2, "only the second image and its rendition must remain"


async def test_forget_about_reports_undescribed_image_count(harness):
    await harness.start(review=False)
    await send_images(harness, build_image())
    assert "not read yet (1)" in (await harness.run_command("/forget about quillfeather")).text


async def test_scans_are_transcribed_once_without_blocking_turns(harness):
    knowledge_directory = harness.home / "agents/assistant/knowledge"
    resume_event = asyncio.Event()

    def block_on_yellow_page(request):
        if list_request_image_colors(request) == ["yellow"]:
            return [resume_event, describe_image(request)]
        return describe_image(request)

    async def sync_knowledge_directory():
        await harness.app.knowledge.document_store.sync_directory(knowledge_directory)

    harness.model.image_script = block_on_yellow_page
    await harness.run_turn("hello")
    knowledge_directory.mkdir(exist_ok=True)
    lease_pdf = build_scanned_pdf("The lease of Heron Cottage, between the two parties", "lime", "yellow")
    (knowledge_directory / "lease.pdf").write_bytes(lease_pdf)
    await sync_knowledge_directory()
    (knowledge_directory / "board.png").write_bytes(build_image("blue", image_format="PNG"))
    await sync_knowledge_directory()
    harness.clock_offset_seconds += IDLE_SECONDS
    await wait_until(lambda: "yellow" in list_processed_colors(harness))
    listing = (await harness.run_command("/knowledge")).text
    assert "lease.pdf (Not read yet: scanned page 3.)" in listing
    assert "1 of 3 are read" in listing
    search_call = build_tool_call("search_documents", query="may the tenant keep a ferret")
    harness.model.script = lambda request: request.tool_result or search_call
    search_result = (await harness.run_command("Look it up")).text
    assert "one ferret" in search_result
    assert "page 2" in search_result
    assert "board.png (page 1), lease.pdf (page 3)" in search_result

    await harness.stop()
    resume_event.set()
    await harness.start()
    await drain_image_backlog(harness)
    processed_colors = list_processed_colors(harness)
    assert processed_colors.count("lime") == 1
    assert processed_colors.count("blue") == 1

    # Transcriptions survive the deletion of the index and the temporary removal and renaming of the file.
    await harness.stop()
    shutil.rmtree(harness.home / "index", ignore_errors=True)
    (knowledge_directory / "lease.pdf").rename(harness.home / "lease.pdf")
    await harness.start()
    await sync_knowledge_directory()
    (harness.home / "lease.pdf").rename(knowledge_directory / "cottage.pdf")
    await sync_knowledge_directory()
    harness.model.script = lambda request: request.tool_result or build_tool_call("read_file", name="cottage.pdf")
    request = await harness.run_turn("How many florins is the deposit?")
    assert "1,870" in request.last_user_content
    for expected_text in ("Heron", "one ferret", "1,870"):
        assert expected_text in request.tool_result
    assert "not read" not in request.tool_result.lower()
    assert "not read" not in (await harness.run_command("/knowledge")).text.lower()
    assert list_processed_colors(harness) == processed_colors


async def test_scanned_page_is_skipped_after_repeated_model_crashes(harness):
    await send_document(harness, "lease.pdf", build_scanned_pdf("lime", "yellow"))
    page = harness.app.knowledge.document_store.list_pending_pages(1)[0]
    harness.app.store.db.set_state(f"crashes on .{page.scan_digest[:24]}-1-886x1182.jpg", 3)
    await drain_image_backlog(harness)
    assert list_processed_colors(harness) == ["yellow"]
    assert "Could not be read: scanned page 1" in (await harness.run_command("/knowledge")).text


@pytest.mark.parametrize("scope", ["exchange", "about florins"])
async def test_short_scan_is_answered_then_transcribed_and_erasable(harness, scope):
    upload = harness.ann.send_document("lease.pdf", build_scanned_pdf("lime", "yellow"), caption="How much do I pay?")
    await harness.wait_until_idle()
    request = harness.model.turn_requests[-1]
    assert list_request_image_colors(request) == ["lime", "yellow"]
    assert "show its pages 1-2" in request.prompt
    assert harness.ann.received_texts == ["Fine."]
    assert list_processed_colors(harness) == []

    await drain_image_backlog(harness)
    await harness.run_command("/new")
    assert "1,870" in (await harness.run_turn("How many florins is the deposit?")).last_user_content
    assert list_processed_colors(harness) == ["lime", "yellow"]

    await run_forget(harness, scope, upload)
    assert list_media_files(harness) == []
    assert find_files_containing(harness.home, "ferret") == []
    assert find_files_containing(harness.home, "1,870") == []


async def test_long_scan_reports_pending_pages_and_transcribes_on_demand(harness):
    await harness.start(review=False)
    read_call = build_tool_call("read_file", name="deed.pdf", pages="7")
    harness.model.script = lambda request: request.tool_result or read_call
    deed_pdf = build_scanned_pdf(*["white"] * 6, "yellow", "white")
    request = await send_document(harness, "deed.pdf", deed_pdf, caption="And page 7?")
    assert len(decode_request_images(request)) == 5
    assert "its scanned pages 6-8" in request.prompt
    assert "1,870" in request.tool_result
    assert "I have not read pages 6-8 of deed.pdf" in harness.ann.received_texts[0]
    assert list_processed_colors(harness) == ["yellow"]

    await harness.start(model_sees_images=False)
    harness.model.script = lambda request: "Fine."
    request = await send_document(harness, "other.pdf", build_scanned_pdf("lime"), caption="And this?")
    assert "cannot see scans" in request.prompt
    assert "model that can see" in harness.ann.received_texts[-2]
    assert "image_url" not in json.dumps(request.messages)

    await harness.run_command("/knowledge remove deed.pdf")
    harness.clock_offset_seconds += RETENTION_SECONDS
    await harness.app.agents.file_trash.purge_expired_files()
    assert list_media_files(harness) == []
    assert count_transcribed_pages(harness) == 0
