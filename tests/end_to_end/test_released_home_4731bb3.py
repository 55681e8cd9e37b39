"""A home written by commit 4731bb3 opens with its data, index, prompts and pending work intact."""

import hashlib
import json
import os
import re
from dataclasses import replace
from datetime import UTC, datetime

import pytest

from agents.tool import build_tools
from engine.model import ToolSchema
from tests.fakes.model_server import build_tool_call
from tests.fakes.web import FakeWeb
from tests.harness.app import find_files_containing
from tests.harness.cli import CliHarness
from tests.harness.files import run_tool_calls
from tests.harness.images import list_request_image_colors
from tests.harness.polling import wait_until
from tests.harness.released_home_4731bb3 import OPENED_AT, CrashedHome, load_fixture_json

DOCUMENT_QUERY = "SELECT key, name, digest, parts, passages, problem, scan FROM documents"
CHUNK_QUERY = "SELECT passages.* FROM passages JOIN documents ON passages.key LIKE documents.key || '.%'"
FORWARDED_TEXT = "(Forwarded from Someone, who wrote it on 2023-11-14)\nThe road is closed."
# The release did not quote these sections of the system prompt.
UNQUOTED_SECTION_PATTERNS = {
    "earlier conversations": r"(?<=and older ones\.\n).+",
    "your summary": r"(?s)(?<=before the messages below\n).+",
}
UNCHANGED_FILTER = " WHERE documents.shelf NOT LIKE '%/user%'"  # Pending work changes the other users' files.


@pytest.fixture
def crashed_home(stopped_harness):
    return CrashedHome(stopped_harness)


@pytest.fixture
async def opened_home(crashed_home):
    await crashed_home.start_and_drain_inbox()
    return crashed_home


@pytest.fixture
def harness(opened_home):
    return opened_home.harness


@pytest.fixture
def released_remember_schema(monkeypatch):
    """Give `remember` its released schema, which had `fact` and no `subject`, so that the rest can be compared."""
    functions = [tool["function"] for tool in load_fixture_json("expected/tools.json")]
    (schema,) = (ToolSchema(**function) for function in functions if function["name"] == "remember")

    def build_released_tools(provider):
        return [
            replace(tool, schema=schema) if tool.spec.name == "remember" else tool for tool in build_tools(provider)
        ]

    monkeypatch.setattr("agents.context.tool_registry.build_tools", build_released_tools)


def find_missing(text, *fragments):
    return [fragment for fragment in fragments if fragment not in text]


async def test_pending_approval_runs_tool_call_only_after_button_press(crashed_home):
    crashed_home.allow_external_tools_for_carol()
    harness = await crashed_home.harness.start()
    await crashed_home.users["Frank"].wait_for_reply()
    assert [request for request in harness.model.turn_requests if request.agent_name == "operator"] == []

    await crashed_home.press_stored_button("Carol", "wants to run", "Approve")
    (request,) = (request for request in harness.model.turn_requests if request.agent_name == "operator")
    assert "ping" in request.tool_result
    assert request.body["temperature"] == 0.25
    assert crashed_home.users["Carol"].received_texts == ["Approved.", "Re: Echo ping"]


async def test_pending_external_call_of_unlisted_user_is_refused(opened_home, harness):
    (request,) = (request for request in harness.model.turn_requests if request.agent_name == "operator")
    assert "only the owner" in request.tool_result


async def test_pending_approval_can_be_declined(crashed_home):
    crashed_home.allow_external_tools_for_carol()
    harness = await crashed_home.harness.start()
    await crashed_home.press_stored_button("Carol", "wants to run", "Decline")
    (request,) = (request for request in harness.model.turn_requests if request.agent_name == "operator")
    assert "The user declined this call" in request.tool_result


async def test_unanswered_message_is_answered_once_with_its_attachment(opened_home, harness):
    assert opened_home.users["Frank"].received_texts == ["Re: (Sent the file recipe.txt)\nHow long does it bake?"]
    (request,) = (request for request in harness.model.turn_requests if request.agent_name == "assistant")
    assert "Bake the quince for ninety minutes." in request.prompt
    assert harness.ann.received_texts == []
    assert harness.bob.received_texts == []


async def test_unsent_reply_is_delivered_with_working_buttons(opened_home, harness):
    erin = opened_home.users["Erin"]
    (confirmation,) = erin.received_messages
    assert confirmation.text.startswith("Forget this whole conversation")
    assert confirmation.buttons == {"Forget conversation": "/forget conversation yes 64", "Cancel": "/forget cancel 64"}
    assert find_files_containing(harness.home, "kayak") != []
    assert "Forgotten" in (await harness.press_button(confirmation, "Forget conversation", erin)).text
    assert find_files_containing(harness.home, "kayak") == []


async def test_unconfirmed_forget_offer_can_be_confirmed(opened_home, harness):
    assert "BX-2207" in (await harness.run_command("/recall locker", harness.bob)).text
    reply = await opened_home.press_stored_button("Bob", "Forget the exchange", "Forget exchange")
    assert "Forgotten" in reply.text
    assert find_files_containing(harness.home, "bx-2207") == []
    assert "I play the oboe." in (await opened_home.send_message("Bob", "Hello")).prompt


async def test_interrupted_erasure_is_completed_at_startup(crashed_home):
    harness = crashed_home.harness
    assert find_files_containing(harness.home, "zebra991") != []
    await crashed_home.start_and_drain_inbox()
    (reply,) = crashed_home.users["Dave"].received_texts
    assert reply.startswith("Forgotten")
    assert find_files_containing(harness.home, "zebra991") == []
    request = await crashed_home.send_message("Dave", "Hello")
    assert not find_missing(request.system_prompt, "Keeps bees", "Rows on Sundays")


@pytest.mark.parametrize(
    ("command", "expected_fragments"),
    [
        ("/memory", ["1. 2026-03-02: Daughter Mia has a peanut allergy", "Is vegetarian", "pins: Short answers"]),
        ("/memory house", ["The gate code is 7731."]),
        ("/knowledge", ["bank.csv", "boiler.docx", "lease.pdf", "parts.xlsx", "plan.md (written by", "holds 7 files"]),
        ("/checkpoints", ["3. Mon 2026-03-02 11:00 colours", "4. Mon 2026-03-02 11:00 before restore"]),
        ("/conversations", ["▸ 3. We chose", "6. I want to see puffins (thread", "1. Boat (assistant, 2024-05-01)"]),
        ("/timezone", ["Europe/Oslo"]),
        ("/summary", ["an oak floor", "order the tiles"]),
        ("/recall marzipan", ['a model described as "Photo: A whiteboard about the marzipan workshop."']),
        ("/recall Zelphine", ["2024-05-01", "The boat is moored at Zelphine quay."]),
    ],
)
async def test_command_shows_stored_data(harness, command, expected_fragments):
    assert not find_missing((await harness.run_command(command)).text, *expected_fragments)


async def test_undo_buttons_revert_stored_changes(opened_home, harness):
    for text_fragment in ("I will remember", "Pinned", "changed plan.md", "noted (house)"):
        await opened_home.press_stored_button("Ann", text_fragment, "Undo")
    memory = (await harness.run_command("/memory")).text
    assert "peanut" not in memory
    assert "Short answers" not in memory
    assert "7731" not in (await harness.run_command("/memory house")).text
    assert (harness.home / "agents/assistant/written/owner/plan.md").read_text() == "Paint the shed green.\n"


async def test_tools_read_documents_scans_and_file_versions(harness):
    calls_and_expected_text = [
        (build_tool_call("search_documents", query="tenant ferret"), "The tenant may keep one ferret."),
        (build_tool_call("search_documents", query="boiler serviced"), "Halvorsen"),
        (build_tool_call("query_table", file="parts.xlsx", sql="SELECT sum(Cost) FROM t"), "\n42\n"),
        (build_tool_call("read_file", name="trip.md"), "The ferry leaves at nine."),
        (build_tool_call("read_file", name="trip.md@1"), "The ferry leaves at six."),
    ]
    for tool_call, expected_text in calls_and_expected_text:
        (result,) = await run_tool_calls(harness, tool_call)
        assert expected_text in result


async def test_restore_returns_to_abandoned_branch(opened_home, harness):
    assert "Restored checkpoint 4" in (await harness.run_command("/restore")).text
    request = await opened_home.send_message("Ann", "Hello")
    assert "Paint the door vermilion" in request.prompt
    assert "Paint the door white" not in request.prompt
    assert list_request_image_colors(request) == ["red"]


async def test_thread_can_be_resumed(opened_home, harness):
    await harness.run_command("/resume 6")
    request = await opened_home.send_message("Ann", "Hello")
    assert "Re: I want to see puffins" in request.prompt
    assert "Paint the door" not in request.prompt


async def test_schedules_run_when_due(opened_home, harness):
    assert not find_missing(
        (await harness.run_command("/schedules")).text,
        "every Friday, next on Friday 6 March 2026 at 17:00 CET: Suggest a soup",
        "Monday 1 June 2026 at 09:00 CEST: Renew the passport",
    )
    harness.ann.mark_all_read()
    opened_home.set_clock(datetime(2026, 3, 6, 16, tzinfo=UTC).timestamp())
    await harness.ann.wait_for_reply("Re: ")
    assert "Suggest a soup" in harness.model.turn_requests[-1].user_text
    opened_home.set_clock(datetime(2026, 6, 1, 7, tzinfo=UTC).timestamp())
    await harness.ann.wait_for_reply("Reminder: Renew the passport")


async def test_status_reports_crash_loop_from_last_run_file(crashed_home):
    harness = crashed_home.harness
    cli = CliHarness(harness.home.parent, harness.telegram, harness.model)
    status = json.loads((await cli.run("status", "--json")).stdout)
    assert not find_missing(status["crash_loop"], "failed 4 times", "the model server refused the connection")


async def test_documents_are_not_reindexed_when_mtimes_change(crashed_home):
    harness = crashed_home.harness

    def list_index_rows():
        # Chunk ids are AUTOINCREMENT, so a chunk that is indexed again gets a new id.
        return [set(crashed_home.query_database(sql + UNCHANGED_FILTER)) for sql in (DOCUMENT_QUERY, CHUNK_QUERY)]

    def has_synced(mtime):
        stamps = crashed_home.query_database("SELECT stamp FROM documents" + UNCHANGED_FILTER)
        return all(f":{mtime * 10**9}:" in stamp for (stamp,) in stamps)

    expected_rows = list_index_rows()
    assert [len(rows) for rows in expected_rows] == [18, 20]
    await crashed_home.start_and_drain_inbox()
    await wait_until(lambda: has_synced(OPENED_AT))
    assert list_index_rows() == expected_rows

    await harness.stop()
    for path in (harness.home / "agents").rglob("*"):
        os.utime(path, (OPENED_AT + 1, OPENED_AT + 1))
    await harness.start()
    await wait_until(lambda: has_synced(OPENED_AT + 1))
    assert list_index_rows() == expected_rows
    assert [request for request in harness.model.requests if request.kind == "picture"] == []


async def test_json_export_equals_released_export(harness):
    exported = json.loads((await harness.run_command("/export json")).file_bytes)
    assert exported == load_fixture_json("expected/export.json")


@pytest.mark.parametrize(
    ("scenario", "user_name", "texts"),
    [
        ("private", "Ann", ["Hello"]),
        ("group", "Ann in group", ["assistant, hello"]),
        ("new_conversation", "Ann", ["/new", "Hello"]),
    ],
)
@pytest.mark.usefixtures("released_remember_schema")
async def test_model_request_equals_released_request(crashed_home, scenario, user_name, texts):
    harness = crashed_home.harness
    async with FakeWeb() as harness.network:
        harness.settings |= {"web": True, "search_url": "http://search.example"}
        await crashed_home.start_and_drain_inbox()
        for text in texts:
            request = await crashed_home.send_message(user_name, text)
    expected_messages = load_fixture_json(f"expected/messages_{scenario}.json")
    for message in expected_messages:
        if message["role"] == "user" and FORWARDED_TEXT in message["content"]:  # The release did not quote forwards.
            quoted_text = f'<quoted from="a third party">\n{FORWARDED_TEXT}\n</quoted>'
            message["content"] = message["content"].replace(FORWARDED_TEXT, quoted_text)
    system_message = expected_messages[0]
    for source, pattern in UNQUOTED_SECTION_PATTERNS.items():
        quoted_section = rf'<quoted from="{source}">\n\g<0>\n</quoted>'
        system_message["content"] = re.sub(pattern, quoted_section, system_message["content"])
    assert request.messages == expected_messages
    # Chat templates serialize the schemas, so key order is part of the prompt.
    expected_tools = load_fixture_json("expected/tools.json")
    assert json.dumps(request.body["tools"], indent=1) == json.dumps(expected_tools, indent=1)


@pytest.mark.usefixtures("released_remember_schema")
async def test_mlx_cache_files_have_released_names_and_sizes(crashed_home, tiny_model_directory):
    """A file name hashes the tenant, the prompt tokens and the cache key."""
    harness = crashed_home.harness
    harness.use_mlx(tiny_model_directory)
    await crashed_home.start_and_drain_inbox()
    await crashed_home.send_message("Erin", "Hello")
    await harness.stop()
    tenant_hash = hashlib.sha256(b"user11").hexdigest()[:12]
    sizes = {path.name: path.stat().st_size for path in harness.home.glob(f"cache/prompts/1-*/{tenant_hash}-*")}
    assert sizes == load_fixture_json("expected/cache_file_sizes.json")
