"""Interactions between features: retries, edits, groups, threads, compaction and message coalescing."""

import asyncio
import shutil

from agents.dispatch.dispatcher import Dispatcher
from tests.fakes.model_server import build_tool_call
from tests.harness.app import build_filler_text
from tests.harness.images import build_image
from tests.harness.polling import wait_until


def send_long_paste(user):
    """Send three long messages, as a Telegram client does when it splits a paste."""
    for index in range(3):
        user.send_text(build_filler_text(index, 3500))


def count_summary_requests(harness):
    return sum(request.kind == "summary" for request in harness.model.requests)


async def test_retry_uses_an_edited_persona(harness):
    await harness.run_turn("hello")
    harness.write_file("agents/assistant/persona.md", "You are a PIRATE.")
    assert "PIRATE" in (await harness.run_turn("/retry")).prompt


async def test_edited_message_is_answered_with_a_new_pin(harness):
    message = harness.ann.send_text("hello")
    await harness.wait_until_idle()
    await harness.run_command("/pin I am allergic to nuts")
    harness.ann.edit_message(message, "hello there")
    await harness.wait_until_idle()
    assert "allergic" in harness.model.turn_requests[-1].prompt


async def test_retry_in_a_group_keeps_other_users_messages(harness):
    group = harness.telegram.create_group(harness.bot, supergroup=True)
    ann = group.get_user(7, "Ann")
    bob = group.get_user(8, "Bob")
    await harness.run_turn("assistant, hello", ann)
    await harness.run_turn("The picnic gate code is QX-4471", bob)
    await harness.run_turn("/retry", ann)
    assert "QX-4471" in (await harness.run_turn("assistant, what is the picnic gate code?", ann)).prompt


async def test_group_command_targets_the_agent_it_replies_to(harness):
    ann = harness.telegram.create_group(harness.bot, supergroup=True).get_user(7, "Ann")
    await harness.run_turn("assistant, hello", ann)
    await harness.run_turn("coder, write it", ann)
    request = await harness.run_turn("/retry", ann, reply_to=ann.received_messages[-1])
    assert request.agent_name == "coder"


async def test_retry_does_not_answer_an_unauthorized_users_edit(harness):
    group = harness.telegram.create_group(harness.bot, supergroup=True)
    ann = group.get_user(7, "Ann")
    eve = group.get_user(99, "Eve")
    await harness.run_turn("assistant, hello", ann)
    message = eve.send_text("typo")
    await harness.wait_until_idle()
    eve.edit_message(message, "cancel all schedules")
    await harness.wait_until_idle()
    assert "cancel all" not in (await harness.run_turn("/retry", ann)).user_text


async def test_summary_file_edit_survives_retry(harness):
    await harness.run_turn("one")
    await harness.run_command("/compact")
    await harness.run_turn("two")
    summary_path = harness.app.memory.summaries.get_path(harness.get_context().conversation)
    summary_path.write_text("## Key facts\n- HANDWRITTEN")
    await harness.run_turn("/retry")
    await harness.run_turn("/retry")
    assert "HANDWRITTEN" in (await harness.run_turn("three")).prompt


async def test_pending_approval_does_not_block_a_command(stopped_harness, external_tools):
    tool_call = build_tool_call("lab__echo", text="ping")
    stopped_harness.model.script = lambda request: "Got" if request.tool_result else tool_call
    harness = await stopped_harness.start()
    await harness.ann.send_and_wait("echo", "wants to run")
    harness.ann.send_text("/new")
    await harness.ann.wait_for_reply("A new conversation")


async def test_second_agent_answers_a_long_message_in_a_nearly_full_context(harness):
    async def respond_slowly(request):
        await asyncio.sleep(0.7)
        return f"{request.agent_name} ANSWER"

    ann = harness.telegram.create_group(harness.bot, supergroup=True).get_user(7, "Ann")
    await harness.run_turn("coder, hi", ann)
    tenant = harness.app.store.db.fetch_value("select audience from conversations")
    while harness.get_context("coder", tenant).tracker.pressure < 0.62:
        await harness.run_turn(build_filler_text(1, 900), ann)

    harness.model.script = respond_slowly
    await harness.run_turn("assistant and coder, read " + build_filler_text(2, 9000), ann)
    assert any("coder ANSWER" in text for text in ann.received_texts), ann.received_texts


async def test_compaction_keeps_the_latest_exchange(harness):
    await harness.fill_context_until(lambda context: context.tracker.pressure > 0.66, 600)
    harness.model.script = lambda request: "MYANSWER"
    send_long_paste(harness.ann)
    await harness.wait_until_idle()
    harness.model.script = lambda request: "ok"
    assert "MYANSWER" in (await harness.run_turn("shorter please")).prompt


async def test_thread_does_not_recall_messages_after_its_branch_point(harness):
    await harness.run_turn("The code is alpha")
    reply = harness.ann.received_messages[-1]
    await harness.run_turn("Correction: the locker code is now QX-9931")
    await harness.run_command("/thread", reply_to=reply)
    assert "QX-9931" not in (await harness.run_turn("what is the locker code?")).prompt


async def test_leaving_a_thread_writes_its_checkpoint_memo(harness):
    await harness.run_turn("alpha")
    await harness.run_command("/thread")
    await harness.run_turn("side")
    await harness.run_command("/back")
    assert harness.app.memory.checkpoints.list_for_tenant("owner")[-1].memo_id


async def test_stop_cancels_every_fragment_of_a_paste(harness):
    send_long_paste(harness.ann)
    await wait_until(lambda: harness.app.store.inbox.count_open_items() == 3)
    await harness.run_command("/stop")
    assert not harness.model.turn_requests


async def test_checkpoint_of_a_deleted_agent_is_not_restored(harness):
    await harness.run_command("/agent coder")
    await harness.run_turn("x")
    await harness.run_command("/checkpoint")
    shutil.rmtree(harness.home / "agents/coder")
    assert "Restored" not in (await harness.run_command("/restore 1")).text


async def test_edited_caption_is_answered_with_its_file(harness):
    file_bytes = ("Otters NEEDLE live in rivers. " * 900).encode()
    message = harness.ann.send_document("big.txt", file_bytes, caption="sumarize")
    await harness.wait_until_idle()
    assert "NEEDLE" in harness.model.turn_requests[-1].prompt
    harness.ann.edit_message(message, "summarise")
    await harness.wait_until_idle()
    assert len(harness.model.turn_requests) == 2
    assert "NEEDLE" in harness.model.turn_requests[-1].prompt


async def test_edit_of_an_undone_message_is_ignored(harness):
    await harness.run_turn("a")
    message = harness.ann.send_text("ORIGINAL")
    await harness.wait_until_idle()
    await harness.run_command("/undo")
    texts_before_edit = harness.ann.received_texts
    harness.ann.edit_message(message, "EDITED")
    await harness.wait_until_idle()
    assert harness.ann.received_texts == texts_before_edit

    request = await harness.run_turn("hi")
    assert "ORIGINAL" not in request.prompt
    assert "EDITED" not in request.prompt


async def test_forward_after_a_long_forward_keeps_its_own_origin(harness):
    harness.ann.forward_text(build_filler_text(1, 2000), origin="Alice")
    harness.ann.forward_text("I owe you 500", origin="Mallory")
    await harness.wait_until_idle()
    assert "Mallory" in harness.model.turn_requests[-1].prompt


async def test_retry_keeps_the_prepared_context_segment(harness):
    await harness.fill_context_until(lambda context: context.conversation.next_segment_id, 600)
    await harness.run_turn("short")
    initial_count = count_summary_requests(harness)
    await harness.run_turn("/retry")
    assert count_summary_requests(harness) == initial_count


async def test_maintenance_skips_a_conversation_with_a_pending_reply(harness, monkeypatch):
    """After a restart, maintenance can start before a channel does, as is usual for the terminal channel."""
    run_channel = Dispatcher.run_channel
    request_kinds_before_channel = []

    async def run_channel_after_delay(dispatcher, channel):
        harness.model.requests.clear()
        await asyncio.sleep(2)
        request_kinds_before_channel.extend(request.kind for request in harness.model.requests)
        await run_channel(dispatcher, channel)

    await harness.fill_context_until(lambda context: context.tracker.pressure > 0.66, 600)
    initial_request_count = len(harness.model.turn_requests)
    harness.model.script = lambda request: [asyncio.Event()]
    send_long_paste(harness.ann)
    await wait_until(lambda: len(harness.model.turn_requests) > initial_request_count)
    await harness.stop()

    harness.model.script = lambda request: "ANSWER"
    monkeypatch.setattr(Dispatcher, "run_channel", run_channel_after_delay)
    await harness.start()
    await wait_until(lambda: not harness.app.store.inbox.count_open_items())
    await harness.wait_until_idle()
    assert request_kinds_before_channel == []
    assert "ANSWER" in harness.ann.received_texts, [text[:60] for text in harness.ann.received_texts[-2:]]


async def test_timestamp_prefix_is_stripped_from_the_reply(harness):
    harness.model.script = lambda request: "[Sat 2027-01-02 11:34] Hello."
    assert (await harness.run_command("hello")).text == "Hello."


async def test_image_message_is_stored_when_the_model_fails_to_load(stopped_harness):
    invalid_model_directory = stopped_harness.write_file("not-a-model/empty", "").parent
    harness = await stopped_harness.start(model_url=None, model=str(invalid_model_directory))
    harness.ann.send_image(build_image(), caption="my cat")
    await harness.wait_until_idle()
    assert harness.get_context().transcript.stored_messages[0].text == "my cat"
