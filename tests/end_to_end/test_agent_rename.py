"""Tests of `pinyon rename-agent` against a running application."""

import asyncio
import re
import sqlite3
from contextlib import closing
from unittest.mock import Mock

import pytest

from bot.cli.doctor import check_orphaned_agents
from bot.control.protocol import ControlConnection
from bot.control.rename_handler import rename_agent
from knowledge.search.chunk import Chunk
from memory import agent_renamer
from memory.agent_renamer import AgentRenamer
from memory.database import Database
from memory.repositories.inbox import InboundMessage
from memory.repositories.message_metadata import MessageMetadata
from runtime.errors import UserError
from tests.fakes.model_server import build_tool_call
from tests.harness.app import OWNER_ID
from tests.harness.polling import wait_until

# A rename does not rewrite the text of past messages and prompts, so these columns may retain the old name.
FREE_TEXT_COLUMNS = {"messages.text", "windows.persona", "passages.text", "passages.place"}


class SimulatedCrash(BaseException):
    """Bypasses `except Exception` handlers, as the termination of the process does."""


async def run_rename(harness, old_name, new_name):
    return await rename_agent(harness.app, Mock(spec=ControlConnection), old_name, new_name)


async def run_tool_calls(harness, *tool_calls):
    """Run a turn in which the model makes `tool_calls`, and return their concatenated results."""
    harness.model.script = lambda request: "Done." if request.tool_result else list(tool_calls)
    request = await harness.run_turn("go on")
    harness.model.script = lambda request: "Noted."
    return "\n".join(request.texts[-len(tool_calls) :])


async def sync_all_directories(harness):
    document_store = harness.app.knowledge.document_store
    for directory in document_store.list_directories():
        await document_store.sync_directory(directory)


def find_columns_containing(db, substring):
    """Return every `table.column` that contains `substring`. Reading the schema ensures that new tables are covered."""
    tables = db.fetch_column("SELECT name FROM sqlite_schema WHERE type = 'table' AND name NOT GLOB '*words*'")
    row_filters = {"state": "key != 'last renaming'", "messages": "json_extract(details, '$.part') IS NOT 'persona'"}
    return {
        f"{table}.{column}"
        for table in set(tables) - {"postings"}
        for column in db.fetch_column("SELECT name FROM pragma_table_info(?)", table)
        if db.fetch_value(
            f'SELECT 1 FROM {table} WHERE instr("{column}", ?) AND {row_filters.get(table, 1)}', substring
        )
    }


def get_embedding_keys(db):
    """Return the (collection, id, digest) of every chunk. A chunk is embedded again only if its key changes."""
    sql = "SELECT collection, passages.id, digest FROM passages JOIN shelves ON shelves.id = shelf"
    return set(map(tuple, db.execute(sql)))


@pytest.fixture
async def populated_harness(stopped_harness):
    """A running application whose agent `chef` has messages, files, notes, a checkpoint, a schedule and a skill."""
    harness = stopped_harness
    harness.write_file("agents/chef/persona.md", "You plan meals.")
    harness.write_file("agents/coder/persona.md", "You write code.")
    harness.write_file("agents/chef/knowledge/oven.md", "The oven is cleaned with zorbex paste.")
    harness.write_file("agents/chef/skills/braising/SKILL.md", "---\ndescription: Slow cooking\n---\nKeep the lid on.")
    harness.model.script = lambda request: "Noted."
    await harness.start()
    await harness.run_turn("My locker code is quillon 4417.")
    harness.ann.send_document("pantry.txt", b"We have nine tins of marrowfat peas.", caption="Keep this")
    await harness.wait_until_idle()
    await harness.run_command("/checkpoint early")
    await harness.run_command("/new")
    await run_tool_calls(
        harness,
        build_tool_call("write_file", name="menu.md", text="Soup"),
        build_tool_call("write_note", page="pins", text="No okra"),
    )
    await run_tool_calls(harness, build_tool_call("write_file", name="menu.md", text="Stew"))
    await run_tool_calls(harness, build_tool_call("schedule", when="in 1 hour", text="Plan dinner", task=True))
    await harness.run_command("/persona append Be brief.")
    await harness.app.knowledge.document_store.sync_directory(harness.home / "agents/chef/knowledge")
    await harness.app.memory.recall.index_pending()
    return harness


async def assert_agent_state_migrated(harness):
    """Assert that the agent `cook` has everything that `populated_harness` created for `chef`."""
    request = await harness.run_turn("What is my locker code, the quillon one?")
    assert "4417" in request.last_user_content
    assert "No okra" in request.prompt
    assert "Slow cooking" in request.prompt
    assert "Your name here is cook" in request.prompt

    await harness.app.knowledge.document_store.sync_directory(harness.home / "agents/cook/knowledge")
    tool_results = await run_tool_calls(
        harness,
        build_tool_call("read_file", name="pantry.txt"),
        build_tool_call("read_file", name="menu.md@1"),
        build_tool_call("search_documents", query="how is the oven cleaned"),
    )
    for expected_text in ("marrowfat", "Soup", "zorbex"):
        assert expected_text in tool_results

    harness.clock_offset_seconds += 3700
    harness.app.agents.schedules.enqueue_due_schedules()
    await harness.wait_until_idle()
    scheduled_request = harness.model.turn_requests[-1]
    assert "Plan dinner" in scheduled_request.last_user_content
    assert "You plan meals" in scheduled_request.prompt

    await harness.run_command("/persona undo")
    assert (harness.home / "agents/cook/persona.md").read_text() == "You plan meals.\n"
    restore_reply = await harness.run_command("/restore early")
    assert "Keep this" in (await harness.run_turn("And then?")).prompt, restore_reply.text
    assert not (harness.home / "agents/chef").exists()


async def test_rename_migrates_all_state_and_answers_running_turn_once(populated_harness):
    harness = populated_harness
    store = harness.app.store
    await harness.run_command("/agent coder")
    delegation_call = build_tool_call("ask_agent", agent="chef", question="Lunch?")
    harness.model.script = lambda request: delegation_call if "Ask about" in request.last_user_content else "Noted."
    await harness.run_turn("Ask about lunch")
    await harness.run_command("/agent chef")
    offline_chat = store.chats.get_or_create("terminal", 0, 0, "owner")
    task_result = InboundMessage("result", "Done.", 0, speaker="chef", agents=("chef",), caller_agents=("chef",))
    store.inbox.add(offline_chat.id, task_result)
    store.outbox.add(offline_chat.id, "", file_path="agents/chef/written/owner/menu.md")
    metadata = MessageMetadata(
        images=("agents/chef/media/owner/a.jpg",), long_files=("agents/chef/uploads/owner/pantry.txt",)
    )
    conversation = store.conversations.get_or_create_active(offline_chat.id, "owner", "chef")
    store.messages.append_message(conversation, "user", "Look", metadata=metadata)
    await harness.app.memory.recall.index_pending()
    original_embedding_keys = get_embedding_keys(store.db)
    reply_count = len(harness.ann.received_messages)
    expected_columns = {"messages.details", "inbox.incoming", "outbox.file", "shelves.name", "edits.agent"}
    assert expected_columns < find_columns_containing(store.db, "chef")

    harness.model.script = lambda request: "Supper is at six."
    harness.ann.send_text("When is supper?")
    await wait_until(lambda: store.inbox.count_open_items() == 2)
    assert await run_rename(harness, "Chef", "cook") == ("chef", "cook")
    assert find_columns_containing(store.db, "chef") <= FREE_TEXT_COLUMNS
    assert await run_rename(harness, "chef", "cook") == ("chef", "cook"), "a repeated rename must be idempotent"
    store.inbox.finish_item(store.inbox.list_open_items(offline_chat.id)[0].id)
    store.db.execute("DELETE FROM outbox WHERE chat = ?", offline_chat.id)
    await harness.wait_until_idle()
    assert harness.ann.received_texts[reply_count:] == ["Supper is at six."]
    await sync_all_directories(harness)
    assert original_embedding_keys <= get_embedding_keys(store.db)
    await assert_agent_state_migrated(harness)


async def test_rename_rolls_back_on_error_and_resumes_after_crash(populated_harness, monkeypatch):
    harness = populated_harness
    with monkeypatch.context() as patch:
        disk_full_error = sqlite3.OperationalError("database or disk is full")
        patch.setattr(agent_renamer, "rename_namespace_root", Mock(side_effect=disk_full_error))
        with pytest.raises(sqlite3.OperationalError):
            await run_rename(harness, "chef", "cook")
        assert harness.app.context.personas.list_names() == ["chef", "coder"]
        assert not find_columns_containing(harness.app.store.db, "agents/cook")
        assert "You plan meals" in (await harness.run_turn("Still there?")).prompt

        patch.setattr(agent_renamer, "rename_namespace_root", Mock(side_effect=SimulatedCrash))
        await harness.stop()
        with closing(Database(harness.app.home.database_path)) as db:
            with pytest.raises(SimulatedCrash):
                AgentRenamer(db, harness.app.home).rename_agent("chef", "cook")
            assert "messages.agent" in find_columns_containing(db, "chef")
            assert (harness.home / "agents/cook").exists()
    await harness.start()
    assert find_columns_containing(harness.app.store.db, "chef") <= FREE_TEXT_COLUMNS
    await assert_agent_state_migrated(harness)


async def test_doctor_detects_manual_rename_and_its_hint_repairs_it(populated_harness):
    harness = populated_harness
    assert not list(check_orphaned_agents(harness.app.home))
    await harness.stop()
    (harness.home / "agents/chef").rename(harness.home / "agents/cook")
    harness.write_file("agents/chef/uploads/owner/late.txt", "It came late.")
    await harness.start()
    await harness.run_command("/agent cook")
    assert "4417" not in (await harness.run_turn("The quillon gate opens with vexillum.")).prompt
    await harness.app.memory.recall.index_pending()

    (check_result,) = check_orphaned_agents(harness.app.home)
    old_name, new_name = re.search(r"`pinyon rename-agent (\w+) (\w+)`", check_result.message).groups()
    await run_rename(harness, old_name, new_name)
    assert not list(check_orphaned_agents(harness.app.home))
    assert (harness.home / "agents/cook/uploads/owner/late.txt").exists()
    assert "vexillum" in (await harness.run_turn("Go on")).prompt
    await harness.run_command("/new")
    assert "vexillum" in (await harness.run_turn("What opens the quillon gate?")).last_user_content
    await assert_agent_state_migrated(harness)
    await sync_all_directories(harness)
    db = harness.app.store.db
    assert find_columns_containing(db, "chef") <= FREE_TEXT_COLUMNS | {"shelves.name"}
    assert not db.fetch_value("SELECT sum(passages) FROM shelves WHERE instr(name, 'chef')")


async def test_rename_rejects_invalid_and_conflicting_names(harness):
    for agent in ("coder", "researcher", "assistant"):
        await harness.run_command(f"/agent {agent}")
        await harness.run_turn("hello")
    harness.write_file("agents/Chef/persona.md", "You plan meals.")
    harness.write_file("agents/notes/list.txt", "Not an agent.")
    (harness.home / "agents/researcher/persona.md").rename(harness.home / "kept.md")
    (harness.home / "agents/researcher").rename(harness.home / "removed")
    for old_name, new_name, expected_error in [
        ("nobody", "cook", "no agent called nobody"),
        ("../removed", "cook", "no agent called"),
        *(("coder", invalid_name, "lower-case") for invalid_name in ("", "../cook", "a b", "x" * 33)),
        ("coder", "coder", "already has"),
        *(("coder", existing_name, "already there") for existing_name in ("assistant", "chef", "notes")),
        ("coder", "researcher", "earlier agent"),
        ("researcher", "coder", "another agent"),
        ("researcher", "cook", "no folder"),
    ]:
        with pytest.raises(UserError, match=expected_error):
            await run_rename(harness, old_name, new_name)
    assert harness.app.context.personas.list_names() == ["assistant", "Chef", "coder"]
    assert "researcher NEW" in next(check_orphaned_agents(harness.app.home)).message
    await run_rename(harness, "Chef", "chef")
    await run_rename(harness, "assistant", "zed")
    await run_rename(harness, "coder", "assistant")
    assert harness.app.context.personas.list_names() == ["zed", "assistant", "chef"]


async def test_rename_preserves_agents_dedicated_bot(stopped_harness):
    dedicated_bot = stopped_harness.telegram.add_bot()
    harness = await stopped_harness.start(agent_tokens={"coder": dedicated_bot.token})
    user = dedicated_bot.get_private_user(OWNER_ID)
    harness.model.script = lambda request: "Noted."
    await user.send_and_wait("The build server is called marlinspike.")
    await run_rename(harness, "coder", "smith")
    await user.send_and_wait("And now?")
    assert user.received_texts == ["Noted."] * 2
    assert "marlinspike" in harness.model.turn_requests[-1].prompt
    assert find_columns_containing(harness.app.store.db, "coder") <= FREE_TEXT_COLUMNS


async def test_rename_waits_for_indexing_without_blocking_chats(harness):
    indexer = harness.app.knowledge.document_store._get_indexer(harness.home / "agents/coder/knowledge")
    async with indexer.lock:
        rename_task = asyncio.create_task(run_rename(harness, "coder", "smith"))
        await harness.run_turn("Chats go on meanwhile")
        assert harness.ann.received_texts
        assert not rename_task.done()
    await rename_task


@pytest.mark.parametrize("larger_namespace", ["old", "new"])
async def test_namespace_merge_preserves_embeddings_of_larger_namespace(store, keyword_index, larger_namespace):
    for namespace in ("old", "new"):
        chunk_count = 2 if namespace == larger_namespace else 1
        keyword_index.replace_chunks(namespace, namespace, [Chunk(f"{namespace} marlinspike", "here")] * chunk_count)
    original_keys = get_embedding_keys(store.db)
    keyword_index._store.rename_namespace("old", "new")
    merged_keys = get_embedding_keys(store.db)
    assert len(original_keys & merged_keys) == 2
    assert len(merged_keys) == 3
    hits = await keyword_index.search_chunks(["new"], "marlinspike", 9, use_vectors=False)
    assert {hit.key for hit in hits} == {"old", "new"}


async def test_owner_receives_admission_request_after_rename(harness):
    group = harness.telegram.create_group(harness.bot)
    await harness.run_turn("assistant, hello", group.get_user(OWNER_ID, "Ann"))
    assert await run_rename(harness, "assistant", "Alfred") == ("assistant", "alfred")
    await harness.run_turn("Alfred, help me", group.get_user(9, "Leo"))
    admission_request = harness.ann.received_messages[-1]
    assert (await harness.press_button(admission_request, "Admit Leo")).text == "Leo is admitted."
