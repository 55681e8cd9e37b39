"""Checkpoints, undo, retry, threads and exports."""

import asyncio
import json
import re

import pytest

from agents.dispatch.branches import MAX_LOOKBACK_MESSAGES
from memory.export import build_export_files
from memory.repositories.message_metadata import MessageMetadata
from tests.fakes.model_server import build_tool_call
from tests.harness.app import OWNER_ID, build_filler_text
from tests.harness.polling import wait_until


def get_history_text(request):
    """Return the text of the messages between the system prompt and the last message."""
    return "\n".join(request.texts[1:-1])


def find_restore_commands(message):
    return re.findall(r"/restore \d", message.text)


def append_filler_messages(harness, message_count, **message_fields):
    """Append messages directly to the stored conversation, without running turns."""
    store = harness.app.store
    conversation = harness.get_context().conversation
    with store.db.begin_transaction():
        for _ in range(message_count):
            store.messages.append_message(conversation, "user", "chatter", is_searchable=False, **message_fields)


async def test_restore_is_reversible(harness):
    await harness.run_turn("first")
    await harness.run_command("/checkpoint early")
    await harness.run_turn("The parcel number is QX-77812")
    await harness.trigger_compactions(1)
    assert "/restore 4 returns" in (await harness.run_command("/restore early")).text
    request = await harness.run_turn("What is the parcel number?")
    assert "first" in get_history_text(request)
    assert "QX-77812" not in request.prompt
    assert "Summary" not in request.system_prompt

    await harness.run_command("/restore 4")
    request = await harness.run_turn("What is the parcel number?")
    assert "QX-77812" in request.last_user_content
    assert "Summary" in request.system_prompt


async def test_restore_reopens_earlier_conversation(harness):
    await harness.run_turn("first")
    await harness.run_command("/checkpoint")
    await harness.run_command("/new")
    assert "Working on the plan." in (await harness.run_command("/checkpoints")).text
    await harness.run_command("/restore 1")
    assert "first" in get_history_text(await harness.run_turn("hello"))
    assert "no such checkpoint" in (await harness.run_command("/restore 1", harness.bob)).text


async def test_restore_checkpoints_head_of_target_conversation(harness):
    await harness.run_turn("first")
    await harness.run_command("/checkpoint a")
    await harness.run_turn("The parcel number is QX-77812")
    await harness.run_command("/new")
    assert find_restore_commands(await harness.run_command("/restore a")) == ["/restore 2"]
    assert "QX-77812" not in (await harness.run_turn("What is the parcel number?")).prompt
    await harness.run_command("/restore 2")
    assert "QX-77812" in get_history_text(await harness.run_turn("hello"))


async def test_restore_lists_checkpoint_for_every_abandoned_conversation(harness):
    for text in ("first", "/checkpoint a", "apples", "/new", "pears", "/agent coder", "plums"):
        await harness.run_turn(text)
    restore_commands = find_restore_commands(await harness.run_command("/restore a"))
    await harness.run_command("/restore")
    assert (await harness.run_turn("/retry")).user_text == "plums"
    for command, expected_text in zip(restore_commands, ("apples", "pears", "plums"), strict=True):
        await harness.run_command(command)
        assert (await harness.run_turn("/retry")).user_text == expected_text


async def test_restore_at_head_lists_no_automatic_checkpoint(harness):
    await harness.run_turn("first")
    await harness.run_command("/checkpoint")
    assert (await harness.run_command("/restore")).text == "Restored checkpoint 1."


@pytest.mark.parametrize("label", ["todo: fix roof", "#kitchen", "two  spaces", "long " * 60])
async def test_checkpoint_with_unusual_label_is_listed_and_restored(harness, label):
    await harness.run_turn("first")
    await harness.run_command(f"/checkpoint {label}")
    assert (await harness.run_command("/checkpoints")).text.splitlines()[1] == "    Working on the plan."
    await harness.run_command("/checkpoint other")
    assert (await harness.run_command(f"/restore {label}")).text == "Restored checkpoint 1."


@pytest.mark.parametrize("command", ["/undo", "/retry", "/restore"])
async def test_abandoned_branch_is_labelled_and_only_found_by_explicit_search(harness, command):
    for text in ("first", "/checkpoint"):
        await harness.run_turn(text)
    harness.model.script = lambda request: "The parcel number is QX-77812"
    await harness.run_turn("guess")
    harness.model.script = lambda request: "No idea."
    await harness.run_command(command)
    await harness.run_turn("next")
    await harness.run_command("/new")
    assert "QX-77812" not in (await harness.run_turn("What is the parcel number?")).prompt

    labelled_text = 'on a branch that was left] assistant said "The parcel number is QX-77812"'
    assert labelled_text in (await harness.run_command("/recall QX-77812")).text
    assert "left] Ann" not in (await harness.run_command("/recall first")).text.split("\n")[0]

    harness.model.script = lambda request: (
        "Found." if request.tool_result else build_tool_call("search_memory", query="QX-77812")
    )
    search_result = (await harness.run_turn("look")).tool_result
    message_id = int(re.search(rf"#(\d+) .*{labelled_text}", search_result)[1])
    harness.model.script = lambda request: (
        "Read." if request.tool_result else build_tool_call("read_memory", message=message_id)
    )
    read_result = (await harness.run_turn("read")).tool_result
    assert labelled_text in read_result
    assert "guess" in read_result
    assert "No idea." not in read_result


async def test_passive_message_retained_by_undo_is_not_labelled_abandoned(harness):
    ann = harness.telegram.create_group(harness.bot).get_user(OWNER_ID, "Ann")
    for text in ("assistant, hello", "I will bring lemonade", "/undo"):
        await harness.run_turn(text, ann)
    reply = await harness.run_command("/recall lemonade", ann)
    matching_lines = [line for line in reply.text.splitlines() if "lemonade" in line]
    assert matching_lines
    assert not any("left" in line for line in matching_lines)


async def test_slow_restore_allows_status_and_applies_once_after_restart(harness, monkeypatch):
    for text in ("first", "/checkpoint", "The parcel number is QX-77812"):
        await harness.run_turn(text)
    append_filler_messages(harness, 20)
    update_abandoned_flags = harness.app.memory.checkpoints.update_abandoned_flags

    def stall_after_first_batch(conversation):
        yield next(update_abandoned_flags(conversation))
        while True:
            yield

    monkeypatch.setattr("memory.repositories.checkpoints.UPDATE_BATCH_SIZE", 3)
    monkeypatch.setattr(harness.app.memory.checkpoints, "update_abandoned_flags", stall_after_first_batch)
    harness.ann.mark_all_read()
    harness.ann.send_text("/restore")
    await wait_until(lambda: len(harness.app.memory.checkpoints.list_for_tenant("owner")) == 2)
    assert "Restored" not in await harness.ann.send_and_wait("/status")

    await harness.start()
    assert "Restored checkpoint 1." in (await harness.ann.wait_for_reply("/restore 2 returns")).text
    assert "QX-77812" not in (await harness.run_turn("What is the parcel number?")).prompt
    assert len(harness.app.memory.checkpoints.list_for_tenant("owner")) == 2


async def test_undo_stops_at_lookback_limit(stopped_harness):
    stopped_harness.model.context_window = 100_000
    harness = await stopped_harness.start()
    await harness.run_turn("first")
    append_filler_messages(harness, MAX_LOOKBACK_MESSAGES, metadata=MessageMetadata(is_passive=True))
    assert (await harness.run_command("/undo")).text == "There is nothing to undo in the last 500 messages."


@pytest.mark.parametrize("max_file_bytes", [100, 700])
async def test_large_export_is_split_into_valid_files_without_duplicates(harness, monkeypatch, max_file_bytes):
    sent_texts = [build_filler_text(number, 100) for number in range(4)]
    for text in (*sent_texts[:2], "/new", *sent_texts[2:]):
        await harness.run_turn(text)
    monkeypatch.setattr("memory.export.MAX_FILE_BYTES", max_file_bytes)

    await harness.run_command("/export json")
    json_files = [message for message in harness.ann.received_messages if message.filename.endswith("json")]
    assert len(json_files) > 1
    assert json_files[0].filename == f"pinyon-1-of-{len(json_files)}.json"
    exported_messages = [
        message
        for file in json_files
        for conversation in json.loads(file.file_bytes)["conversations"]
        for message in conversation["messages"]
    ]
    assert [message["text"] for message in exported_messages if message["role"] == "user"] == sent_texts

    await harness.run_command("/export")
    markdown_texts = [
        message.file_bytes.decode() for message in harness.ann.received_messages if message.filename.endswith("md")
    ]
    assert len(markdown_texts) > 1
    assert all(re.match(r"# Pinyon.*\n## \d", text, re.S) for text in markdown_texts)
    assert re.findall(r"^> (Message.*)", "".join(markdown_texts), re.M) == sent_texts


async def test_undo_and_retry_remove_messages_from_prompt(harness):
    await harness.run_turn("keep")
    await harness.run_turn("drop")
    await harness.run_command("/undo")
    await harness.run_turn("again")
    harness.model.script = lambda request: "Second try."
    request = await harness.run_turn("/retry")
    assert [text.split("] ")[-1] for text in request.texts[1:]] == ["keep", "Re: keep", "again"]
    assert harness.ann.received_texts[-1] == "Second try."


async def test_undo_reverts_compaction_that_covers_undone_turn(harness):
    await harness.run_turn("keep")
    await harness.run_turn("drop")
    harness.model.summary_script = lambda request: "- said drop"
    await harness.run_command("/compact")
    await harness.run_command("/undo")
    request = await harness.run_turn("hello")
    assert "drop" not in request.prompt
    assert "keep" in request.prompt


async def test_checkpoint_note_is_searchable_by_other_agent(harness):
    await harness.run_turn("first")
    await harness.run_command("/checkpoint kitchen")
    await harness.run_command("/agent coder")
    harness.model.script = lambda request: request.tool_result or build_tool_call("search_memory", query="kitchen plan")
    assert "Checkpoint 1 kitchen: Working on the plan." in (await harness.run_command("look")).text


async def test_thread_inherits_history_to_branch_point_and_is_isolated(harness):
    parent_request = await harness.run_turn("alpha")
    reply = harness.ann.received_messages[-1]
    await harness.run_turn("beta")
    await harness.run_command("/thread", reply_to=reply)
    await harness.start()
    request = await harness.run_turn("gamma")
    assert request.messages[:2] == parent_request.messages
    assert "beta" not in request.prompt
    assert "up to where it began" in (await harness.run_command("/status")).text
    await harness.run_command("/undo")
    assert "nothing to undo" in (await harness.run_command("/undo")).text

    await harness.run_command("/back")
    request = await harness.run_turn("hello")
    assert "beta" in get_history_text(request)
    assert "gamma" not in request.prompt


async def test_thread_opens_in_new_topic_if_topics_are_enabled(stopped_harness):
    stopped_harness.bot.has_topics = True
    harness = await stopped_harness.start()
    await harness.run_turn("alpha")
    await harness.run_command("/thread")
    (topic_id,) = harness.ann.chat.topics
    assert "alpha" in get_history_text(await harness.run_turn("gamma", harness.ann.with_topic(topic_id)))
    assert "gamma" not in (await harness.run_turn("hello")).prompt


async def test_thread_uses_three_strategies_before_compacting(harness):
    await harness.fill_context_until(lambda context: context.tracker.pressure > 0.55, 400)
    await harness.run_command("/thread")
    branch_message_id = harness.get_context().conversation.branch_message_id
    contexts_by_strategy = {}
    for index in range(60):
        await harness.run_turn(build_filler_text(100 + index, 400))
        context = harness.get_context()
        contexts_by_strategy.setdefault(context.segment.thread_strategy, context)
        if context.segment.compaction_count:
            break
    assert list(contexts_by_strategy) == ["sliding window", "smart selection", "summary"]
    selection_context = contexts_by_strategy["smart selection"]
    assert selection_context.transcript.find_index_after(branch_message_id) == 5
    assert "abbreviated" in selection_context.system_prompt.text
    assert "what was said earlier" in contexts_by_strategy["summary"].system_prompt.text
    assert context.segment.compaction_count == 1
    assert harness.model.overflow_count == 0


async def test_thread_from_unstored_message_inherits_last_eight_messages(harness):
    for index in range(6):
        await harness.run_turn(f"note {index}")
    help_message = await harness.run_command("/help")
    assert "last eight" in (await harness.run_command("/thread", reply_to=help_message)).text
    assert len((await harness.run_turn("hello")).messages) == 1 + 8 + 1


async def test_export_does_not_block_chat_and_resumes_after_restart(harness, monkeypatch):
    export_calls = []
    resume_event = asyncio.Event()

    async def build_files_after_resume(*arguments):
        export_calls.append(arguments)
        await resume_event.wait()
        return await build_export_files(*arguments)

    monkeypatch.setattr("bot.commands.memory.build_export_files", build_files_after_resume)
    await harness.ann.send_and_wait("before", "Re: before")
    for text in ("/export", "/export json"):
        harness.ann.send_text(text)
    await harness.ann.send_and_wait("meanwhile", "Re: meanwhile")
    assert len(export_calls) == 1

    await harness.start()
    resume_event.set()
    await harness.wait_until_idle()
    filenames = [message.filename for message in harness.ann.received_messages if message.filename]
    assert [filename.rpartition(".")[2] for filename in filenames] == ["md", "json"]
