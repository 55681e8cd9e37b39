"""`pinyon mcp` and `pinyon import` as real processes, with the real MCP client."""

import json
import re
import subprocess
import sys

import pytest
from mcp import Client, StdioServerParameters

from memory.home import Home
from memory.repositories.chats import OWNER_TENANT
from memory.store import Store
from tests.fakes.telegram import FakeTelegram
from tests.harness.cli import REPOSITORY_ROOT


@pytest.fixture
async def environment(tmp_path):
    (tmp_path / "home").mkdir(mode=0o700)
    async with FakeTelegram() as telegram:
        yield {
            "PYTHONPATH": str(REPOSITORY_ROOT),
            "PINYON_HOME": str(tmp_path / "home"),
            "PINYON_EMBEDDING_MODEL": "none",
            "PINYON_TIMEZONE": "UTC",
            "PINYON_MODEL_URL": f"{telegram.url}/v1",  # This URL serves no model, and the tests need none.
            "TELEGRAM_API_URL": telegram.url,
        }


def create_mcp_client(environment, working_directory):
    return Client(
        StdioServerParameters(command=sys.executable, args=["-m", "bot", "mcp"], env=environment, cwd=working_directory)
    )


async def call_tool(client, tool_name, *, expect_error=False, **arguments):
    """Return the text of the tool's result, after asserting that its error flag equals `expect_error`."""
    result = await client.call_tool(tool_name, arguments)
    assert result.is_error == expect_error, result.content
    return result.content[0].text


def create_conversation(store, address, tenant):
    chat = store.chats.get_or_create("bot", address, 0, tenant)
    return store.conversations.get_or_create_active(chat.id, tenant, "coder")


async def test_mcp_tools_search_read_and_write_only_owner_memory(environment, tmp_path):
    home = Home(tmp_path / "home")
    store = Store(home.database_path)
    owner_conversation = create_conversation(store, 1, OWNER_TENANT)
    other_conversation = create_conversation(store, 2, "user2")
    store.messages.append_message(owner_conversation, "user", "The gate code is 4417.")
    store.messages.append_message(owner_conversation, "assistant", "Noted, thank you.")
    other_message_id = store.messages.append_message(other_conversation, "user", "My gate code is 9999.")
    store.db.close()

    async with create_mcp_client(environment, tmp_path) as client:
        assert len((await client.list_tools()).tools) == 5
        search_result = await call_tool(client, "search_memory", query="gate code")
        assert "4417" in search_result
        assert "9999" not in search_result
        message_id = int(re.search(r"#(\d+).*4417", search_result)[1])
        assert "Noted, thank you." in await call_tool(client, "read_memory", message_id=message_id)
        assert "no message" in await call_tool(client, "read_memory", expect_error=True, message_id=other_message_id)

        await call_tool(client, "write_note", text="The boiler is a Zephyr 900.", page="../House")
        page_path = home.get_wiki_directory("assistant", OWNER_TENANT) / "house.md"
        assert page_path.read_text() == "- The boiler is a Zephyr 900.\n"
        assert "Zephyr 900" in await call_tool(client, "search_memory", query="Zephyr boiler")
        for invalid_arguments, expected_error in [
            ({"page": "Pins"}, "only the user"),
            ({"agent": "../nobody"}, "no agent"),
            ({"text": " "}, "empty"),
            ({"text": "x" * 10_001}, "shorten"),
        ]:
            arguments = {"text": "x"} | invalid_arguments
            assert expected_error in await call_tool(client, "write_note", expect_error=True, **arguments)

        assert await call_tool(client, "list_checkpoints") == "There are no checkpoints yet."
        checkpoint_arguments = {"label": "before the move", "note": "We chose Quokka as the database."}
        save_result = await call_tool(client, "save_checkpoint", **checkpoint_arguments)
        assert save_result.endswith("with coder) before the move")
        assert await call_tool(client, "save_checkpoint", **checkpoint_arguments) == save_result
        assert "with researcher" in await call_tool(client, "save_checkpoint", agent="Researcher")
        assert re.findall(r"^(\d) \(", await call_tool(client, "list_checkpoints"), re.MULTILINE) == ["2", "1"]
        assert "Quokka" in await call_tool(client, "search_memory", query="which database did we choose")


async def test_import_during_mcp_session_is_searchable_and_exported(environment, tmp_path):
    def run_cli(*arguments):
        command = [sys.executable, "-m", "bot", *arguments]
        return subprocess.run(command, env=environment, cwd=tmp_path, capture_output=True, text=True)

    message = {"id": 7, "date": "2020-05-01T09:00:00", "from": "A", "text": ["The cabin key is under the ", "anvil."]}
    (tmp_path / "result.json").write_text(json.dumps({"name": "Cabin", "id": 3, "messages": [message]}))
    async with create_mcp_client(environment, tmp_path) as client:
        assert "anvil" not in await call_tool(client, "search_memory", query="cabin key")
        assert run_cli("import", "result.json").stdout.endswith("Imported 1 new message for assistant.\n")
        assert "under the anvil." in await call_tool(client, "search_memory", query="cabin key")
    [conversation] = json.loads(run_cli("export", "--format", "json").stdout)["conversations"]
    assert conversation["title"] == "Imported from Telegram: Cabin"
    assert conversation["messages"][0]["source_id"] == "7"
