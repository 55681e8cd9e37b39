"""Crashes inside an edit. A copy of the home directory at a system call equals what SIGKILL would leave there."""

import os
import shutil

import pytest

from memory.journal import STAGED_FILE_PREFIX
from tests.fakes.model_server import build_tool_call
from tests.harness.app import AppHarness
from tests.harness.files import run_tool_calls

ORIGINAL_TEXT = "- eggs\n"
EDITED_TEXT = "- eggs\n- milk\n"
WIKI_PATH = "agents/assistant/wiki/owner/shopping.md"
UPLOAD_PATH = "agents/assistant/uploads/owner/shopping.md"
WRITE_FILE_CALL = build_tool_call("write_file", name="shopping.md", text=EDITED_TEXT)
WRITE_NOTE_CALL = build_tool_call("write_note", page="shopping", text="milk")


def record_snapshots(monkeypatch, home, output_directory):
    """Copy `home` before each call that syncs, links or renames a file, and return the growing list of copies."""
    snapshots = []

    def wrap_function(function):
        def call_after_snapshot(*arguments, **options):
            snapshot = output_directory / f"snapshot{len(snapshots)}"
            snapshots.append(shutil.copytree(home, snapshot, ignore=shutil.ignore_patterns("run", "index", "*-shm")))
            return function(*arguments, **options)

        return call_after_snapshot

    for name in ("fsync", "link", "replace"):
        monkeypatch.setattr(os, name, wrap_function(getattr(os, name)))
    return snapshots


async def read_shopping_list(harness):
    (file,) = await harness.app.agents.file_catalog.list_files("assistant", "owner")
    return file.path.read_text()


@pytest.mark.parametrize(
    ("path", "call"),
    [(WIKI_PATH, WRITE_FILE_CALL), (UPLOAD_PATH, WRITE_FILE_CALL), (WIKI_PATH, WRITE_NOTE_CALL)],
    ids=["wiki", "upload", "note"],
)
async def test_crash_leaves_original_file_or_complete_edit_with_undo(harness, monkeypatch, tmp_path, path, call):
    harness.write_file(path, ORIGINAL_TEXT)
    with monkeypatch.context() as patcher:
        snapshots = record_snapshots(patcher, harness.home, tmp_path)
        await run_tool_calls(harness, call)
    await harness.stop()

    recovered_texts = set()
    for snapshot in snapshots:
        assert any((snapshot / name).exists() for name in (path, path.replace("uploads", "written")))
        async with AppHarness(snapshot) as recovered:
            await recovered.start()
            await recovered.wait_until_idle()
            text = await read_shopping_list(recovered)
            recovered_texts.add(text)
            notices = [message for message in recovered.ann.received_messages if "Undo" in message.buttons]
            assert text == (EDITED_TEXT if notices else ORIGINAL_TEXT)
            for notice in reversed(notices):
                await recovered.press_button(notice, "Undo")
            assert await read_shopping_list(recovered) == ORIGINAL_TEXT
            assert not list(snapshot.rglob(f"{STAGED_FILE_PREFIX}*"))
    assert EDITED_TEXT in recovered_texts
