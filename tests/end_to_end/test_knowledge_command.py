"""/knowledge acts on stable file ids, and each of its changes can be undone."""

import re

import pytest

FILE_NAMES = ("a.txt", "b.txt", "c.txt")


@pytest.fixture
async def file_ids(harness):
    """Upload three files as the owner, and return their numbers in the listing, by name."""
    for name in FILE_NAMES:
        harness.ann.send_document(name, f"The boiler code in {name} is Vorlanthic".encode())
    await harness.wait_until_idle()
    return await list_file_ids(harness)


async def list_file_ids(harness):
    listing = await harness.run_command("/knowledge")
    return {name: int(number) for number, name in re.findall(r"^(\d+)\. (\S+)", listing.text, re.MULTILINE)}


def list_names(harness, directory):
    return sorted(path.name for path in (harness.home / "agents/assistant" / directory).iterdir())


@pytest.mark.parametrize(("subcommand", "expected_shared_names"), [("share", ["a.txt", "b.txt"]), ("remove", [])])
async def test_numbers_of_one_listing_stay_valid(harness, file_ids, subcommand, expected_shared_names):
    for name in ("a.txt", "a.txt", "b.txt"):
        await harness.run_command(f"/knowledge {subcommand} {file_ids[name]}")

    assert list_names(harness, "uploads/owner") == ["c.txt"]
    assert list_names(harness, "knowledge") == expected_shared_names


@pytest.mark.parametrize("subcommand", ["share", "remove"])
async def test_undo_restores_file_with_its_number_after_agent_switch(harness, file_ids, subcommand):
    reply = await harness.run_command(f"/knowledge {subcommand} {file_ids['b.txt']}")
    await harness.run_command("/agent coder")

    await harness.press_button(reply, "Undo")

    assert list_names(harness, "uploads/owner") == list(FILE_NAMES)
    assert list_names(harness, "knowledge") == []
    assert await list_file_ids(harness) == file_ids


async def test_unshared_file_is_no_longer_retrieved_for_other_users(harness, file_ids):
    file_id = file_ids["a.txt"]
    await harness.run_command(f"/knowledge share {file_id}")
    assert f"Shared from here:\n{file_id}. a.txt" in (await harness.run_command("/knowledge")).text
    assert "Only the owner" in (await harness.run_command(f"/knowledge unshare {file_id}", harness.bob)).text

    await harness.run_command(f"/knowledge unshare {file_id}")

    assert "Vorlanthic" not in (await harness.run_turn("What is the boiler code?", harness.bob)).prompt


async def test_unshare_keeps_newer_file_with_same_name(harness, file_ids):
    reply = await harness.run_command(f"/knowledge share {file_ids['a.txt']}")
    harness.ann.send_document("a.txt", b"newer")
    await harness.wait_until_idle()

    assert "Another file is named a.txt" in (await harness.press_button(reply, "Undo")).text
    assert (harness.home / "agents/assistant/uploads/owner/a.txt").read_bytes() == b"newer"


async def test_number_of_file_of_another_tenant_is_unknown(harness, file_ids):
    reply = await harness.run_command(f"/knowledge remove {file_ids['a.txt']}", harness.bob)

    assert "no such file" in reply.text
    assert list_names(harness, "uploads/owner") == list(FILE_NAMES)
