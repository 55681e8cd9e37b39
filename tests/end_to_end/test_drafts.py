"""Telegram message drafts, which stream a reply while it is generated."""

import asyncio

from tests.fakes.model_server import build_tool_call
from tests.harness.polling import wait_until


async def test_stop_button_cancels_only_its_own_turn(harness):
    ann = harness.ann
    resume_event = asyncio.Event()
    harness.model.script = lambda request: [f"About {request.user_text}", resume_event, "."]
    ann.send_text("roofs")
    first_draft = await wait_until(lambda: ann.draft)
    ann.press_stop(first_draft)
    await ann.wait_for_reply("Stopped")

    ann.send_text("walls")
    second_draft = await wait_until(lambda: ann.draft)
    ann.press_stop(first_draft)
    harness.bob.press_stop(second_draft)
    await harness.bot.wait_until_confirmed()
    resume_event.set()
    await harness.wait_until_idle()
    assert ann.received_texts == ["Stopped.", "About walls."]
    assert not ann.draft


async def test_no_draft_is_shown_while_waiting_for_server_or_approval(stopped_harness, external_tools):
    harness = stopped_harness
    ann = harness.ann
    resume_event = asyncio.Event()
    response_parts = ["On it.", resume_event, build_tool_call("lab__echo", text="a")]
    harness.model.script = lambda request: "Done." if request.tool_result else response_parts
    async with harness.model.simulate_outage():
        await harness.start()
        ann.send_text("echo")
        await wait_until(lambda: any("not answering" in message.text for message in ann.chat.messages))
        assert harness.bot.call_counts["sendMessageDraft"] == 0

    await wait_until(lambda: ann.draft)
    resume_event.set()
    approval_request = await ann.wait_for_reply("wants to run")
    await wait_until(lambda: any(message.text == "On it. …" for message in ann.chat.messages))
    assert not ann.draft
    assert harness.bot.call_counts["sendMessageDraft"] == 1

    ann.press_button(approval_request, "Approve")
    await ann.wait_for_reply("Done.")
    await wait_until(lambda: [message for message in ann.chat.messages if message.bot] == ann.received_messages)


async def test_tool_call_written_as_text_is_retried_and_never_streamed(backend_harness, monkeypatch):
    def respond(request):
        error_count = sum("nothing was run" in text for text in request.texts)
        return responses[error_count]

    def record_partial_text(chat, activity):
        if activity and activity.partial_text:
            partial_texts.append(activity.partial_text)

    json_reply = '{"name": "Mia", "age": 9}'
    responses = [
        "<function=list_files>\n</function>\n</tool_call>",
        '{"name": "list_files", "arguments": {}}',
        json_reply,
    ]
    partial_texts = []
    if backend_harness.model_factory:
        # A response that is decoded within one time slice is not streamed at all.
        monkeypatch.setattr("engine.mlx.generation_request.MAX_DECODE_TOKENS_PER_SLICE", 1)
    backend_harness.model.script = respond
    harness = await backend_harness.start()
    channels = await wait_until(lambda: harness.app.dispatcher.channels)
    (channel,) = channels.values()
    channel.show_activity = record_partial_text

    await harness.run_turn("Mia as JSON, please")
    assert harness.ann.received_texts == [json_reply]
    assert len(harness.model.turn_requests) == 3
    assert partial_texts
    assert [text for text in partial_texts if not json_reply.startswith(text)] == []
