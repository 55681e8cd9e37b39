import asyncio
import json
import random
import re
from dataclasses import fields, replace
from itertools import product
from zoneinfo import ZoneInfo

import pytest

from memory.export import stream_export
from memory.repositories.chats import OWNER_TENANT
from memory.repositories.checkpoints import CheckpointRepository
from memory.repositories.conversations import ContextSegment
from memory.repositories.message_metadata import MessageMetadata, StoredToolCall
from memory.store import Store

TIMEZONE = ZoneInfo("Asia/Tokyo")
TOOL_CALL = {"id": "c1", "name": "search_memory", "arguments": {"query": "gate"}, "error": ""}


def render_export(store, tenant, export_format, agent=None):
    return "".join(stream_export(store, tenant, TIMEZONE, export_format, agent))


@pytest.fixture
def store(tmp_path):
    return Store(tmp_path / "log.db", lambda: 1_800_000_000)


@pytest.fixture
def populated_store(store):
    """A store with a branched conversation, a thread of that conversation, and an empty conversation."""
    conversation = store.conversations.get_or_create_active(1, OWNER_TENANT, "assistant")
    append_message = store.messages.append_message
    append_message(
        conversation, "user", "the gate code?\n```\n# unclosed", speaker="Owner", context_text="in reply to a photo"
    )
    append_message(conversation, "assistant", "", metadata=MessageMetadata(tool_calls=(StoredToolCall(**TOOL_CALL),)))
    append_message(conversation, "tool", "found 4417", metadata=MessageMetadata(tool_call_id="c1"))
    append_message(conversation, "assistant", "It is 4471.")
    CheckpointRepository(store).rewind_conversation(conversation, head_id=3, segment_id=0)
    append_message(conversation, "assistant", "It is 4417.")
    store.messages.insert_message(conversation, 0, "memo", "Checkpoint 1: gates")
    append_message(conversation, "user", "the door code?", edited_message_id=1)

    # Two segments have the same summary, which an export must contain only once.
    empty_segment = ContextSegment(**{field.name: field.type() for field in fields(ContextSegment)})
    for _ in range(2):
        segment = replace(empty_segment, conversation_id=conversation.id, summary="Topics: gates")
        store.conversations.add_segment(segment)

    thread = store.conversations.start_conversation(
        2, OWNER_TENANT, "coder", main_conversation_id=conversation.id, branch_message_id=5
    )
    append_message(thread, "user", "thread question")
    store.conversations.start_conversation(3, OWNER_TENANT, "coder")
    return store


async def test_json_export_contains_tree_tool_calls_and_summaries(populated_store):
    text = await asyncio.to_thread(render_export, populated_store, OWNER_TENANT, "json")

    conversation, thread = json.loads(text)["conversations"]
    messages = conversation["messages"]
    assert [(message["parent"], message["abandoned"]) for message in messages[3:5]] == [(3, True), (3, False)]
    assert messages[0]["date"] == "2027-01-15T17:00:00+09:00"
    assert messages[0]["speaker"] == "Owner"
    assert messages[1]["details"]["calls"] == [TOOL_CALL]
    assert messages[2]["text"] == "found 4417"
    assert conversation["summaries"] == ["Topics: gates"]
    assert thread["main"] == conversation["id"]
    assert thread["branch"] == 5


def test_markdown_export_annotates_branches_and_quotes_text(populated_store):
    text = render_export(populated_store, OWNER_TENANT, "md")

    expected_first_message = (
        "**Owner** · Fri 2027-01-15 17:00 · #1\n\n> (in reply to a photo)\n\n> the gate code?\n> ```\n> # unclosed"
    )
    assert expected_first_message in text
    assert re.findall(r"(#\d+) · (.*)", text) == [
        ("#2", "calls search_memory"),
        ("#4", "abandoned"),
        ("#5", "branches from #3"),
        ("#7", "edit of #1"),
    ]
    assert text.count("> Topics: gates") == 1
    assert "## 2. Thread with coder, from #5 of conversation 1" in text


def test_export_is_valid_for_tenant_without_messages(populated_store):
    assert json.loads(render_export(populated_store, "user9", "json"))["conversations"] == []
    assert render_export(populated_store, "user9", "md") == "Nothing has been said yet.\n"


def test_export_contains_exactly_the_requested_tenant_and_agent(store):
    rng = random.Random(2)
    scopes = list(product((OWNER_TENANT, "user2", "group3"), ("assistant", "coder")))
    texts_by_scope = {scope: [] for scope in scopes}
    with store.db.begin_transaction():
        for index in range(3600):
            scope = rng.choice(scopes)
            text = f"<{index}>" + "".join(rng.choices('"\\}],\n #я🌲', k=5))
            texts_by_scope[scope].append(text)
            chat_id = scopes.index(scope)
            conversation = store.conversations.get_or_create_active(chat_id, *scope)
            store.messages.append_message(conversation, "user", text)

    for tenant, agent in [*scopes, (OWNER_TENANT, None)]:
        expected_texts = sorted(
            text
            for (scope_tenant, scope_agent), texts in texts_by_scope.items()
            if scope_tenant == tenant and agent in (None, scope_agent)
            for text in texts
        )
        conversations = json.loads(render_export(store, tenant, "json", agent))["conversations"]
        json_texts = [message["text"] for conversation in conversations for message in conversation["messages"]]
        assert sorted(json_texts) == expected_texts
        markdown_markers = re.findall(r"<\d+>", render_export(store, tenant, "md", agent))
        assert sorted(markdown_markers) == re.findall(r"<\d+>", "".join(expected_texts))
