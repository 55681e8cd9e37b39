"""File ids and Undo buttons after a database rollback, a name reuse, or on a file system without hard links."""

import errno
import os
import re
import shutil
import time

import pytest

from memory.backups import replace_automatic_backups
from memory.home import Home
from tests.fakes.model_server import build_tool_call
from tests.harness.app import AppHarness
from tests.harness.files import run_tool_calls, upload_document


async def list_file_ids(harness):
    listing = await harness.run_command("/knowledge")
    return {name: int(number) for number, name in re.findall(r"^(\d+)\. (\S+)", listing.text, re.MULTILINE)}


async def write_file(harness, name, text):
    """Make the model write a file, and return the notice of the edit."""
    await run_tool_calls(harness, build_tool_call("write_file", name=name, text=text))
    return next(message for message in reversed(harness.ann.received_messages) if message.buttons)


async def read_files(harness):
    files = await harness.app.agents.file_catalog.list_files("assistant", "owner")
    return {file.name: file.path.read_text() for file in files}


@pytest.fixture
async def backup_path(harness):
    """Write kept.txt, list it, and return the path of a new daily backup."""
    await write_file(harness, "kept.txt", "kept")
    await list_file_ids(harness)
    home = Home(harness.home)
    replace_automatic_backups(home, time.time())
    return home.list_daily_backups()[0]


async def test_edit_and_undo_work_without_hard_links(harness, monkeypatch):
    def reject_link(*_, **__):
        raise OSError(errno.ENOTSUP, os.strerror(errno.ENOTSUP))

    monkeypatch.setattr(os, "link", reject_link)
    await write_file(harness, "a.txt", "one")

    notice = await write_file(harness, "a.txt", "two")
    assert await read_files(harness) == {"a.txt": "two\n"}

    await harness.press_button(notice, "Undo")
    assert await read_files(harness) == {"a.txt": "one\n"}


async def test_ids_issued_after_backup_are_not_reused(harness, backup_path):
    stale_notice = await write_file(harness, "z.txt", "z")
    stale_ids = await list_file_ids(harness)
    await harness.restore_backup(backup_path)
    await write_file(harness, "a.txt", "a")
    file_ids = await list_file_ids(harness)

    await harness.press_button(stale_notice, "Undo")
    await harness.run_command(f"/knowledge share {stale_ids['z.txt']}")

    assert set(file_ids.values()).isdisjoint(stale_ids.values())
    assert await list_file_ids(harness) == file_ids
    assert list(file_ids) == ["a.txt", "kept.txt", "z.txt"]


@pytest.mark.parametrize("name", ["kept.txt", "new.txt"])
async def test_removal_after_backup_can_be_undone(harness, backup_path, name):
    await write_file(harness, "new.txt", "new")
    reply = await harness.run_command(f"/knowledge remove {name}")
    await harness.restore_backup(backup_path)
    await list_file_ids(harness)

    await harness.press_button(reply, "Undo")

    assert await read_files(harness) == {"kept.txt": "kept\n", "new.txt": "new\n"}


@pytest.mark.parametrize("copy_name", ["plan.txt", "archive/plan.txt"])
async def test_undo_of_removed_file_keeps_copy_with_same_content(harness, copy_name):
    notice = await write_file(harness, "plan.txt", "Go north")
    await harness.run_command("/knowledge remove plan.txt")
    if copy_name == "plan.txt":
        await upload_document(harness, copy_name, b"Go north\n", "Keep this")
    else:
        await write_file(harness, copy_name, "Go north")

    await harness.press_button(notice, "Undo")

    assert await read_files(harness) == {copy_name: "Go north\n"}


async def test_undo_keeps_file_whose_previous_version_was_deleted(harness):
    await write_file(harness, "a.txt", "one")
    notice = await write_file(harness, "a.txt", "two")
    shutil.rmtree(harness.home / "agents/assistant/versions")

    reply = await harness.press_button(notice, "Undo")

    assert "earlier version has been deleted" in reply.text
    assert await read_files(harness) == {"a.txt": "two\n"}


async def test_restore_reports_file_with_name_of_its_directory(harness):
    await write_file(harness, "project/a.txt", "one")
    removal_reply = await harness.run_command("/knowledge remove project/a.txt")
    harness.write_file("agents/assistant/written/owner/project", "text")

    reply = await harness.press_button(removal_reply, "Undo")

    assert reply.text == "Another file is named project now: remove that one first."


async def test_removal_by_name_interrupted_by_crash_is_reported_with_undo(harness, monkeypatch, tmp_path):
    await write_file(harness, "a.txt", "one")
    snapshot = tmp_path / "snapshot"

    def copy_home(*_):
        shutil.copytree(harness.home, snapshot, ignore=shutil.ignore_patterns("run", "index", "*-shm"))

    with monkeypatch.context() as patcher:
        patcher.setattr(Home, "remove_empty_directories", copy_home)  # This call follows the removal.
        await harness.run_command("/knowledge remove a.txt")

    async with AppHarness(snapshot) as recovered:
        await recovered.start()
        await recovered.wait_until_idle()
        await recovered.press_button(recovered.ann.received_messages[-1], "Undo")
        assert await read_files(recovered) == {"a.txt": "one\n"}


async def test_versions_of_shared_file_are_not_inherited_and_return_with_it(harness):
    await write_file(harness, "a.txt", "one")
    notice = await write_file(harness, "a.txt", "two")
    share_reply = await harness.run_command("/knowledge share a.txt")
    await upload_document(harness, "a.txt", b"unrelated", "Keep this")
    assert "which replaces a.txt@1" not in harness.model.turn_requests[-1].prompt
    await harness.run_command("/knowledge remove a.txt")

    await harness.press_button(share_reply, "Undo")
    await harness.press_button(notice, "Undo")

    assert await read_files(harness) == {"a.txt": "one\n"}
