"""Coalescing of consecutive messages into one turn."""

import asyncio

from agents.dispatch.coalescer import MAX_COALESCED_MESSAGES
from tests.fakes.model_server import build_tool_call
from tests.harness.app import OWNER_ID, SECOND_USER_ID
from tests.harness.polling import wait_until

BURST_TEXTS = ["hey so", "about the roof", "who repairs it?"]


def echo_unanswered_texts(request):
    return "Re: " + " + ".join(request.unanswered_texts)


def block_forever(request):
    return [asyncio.Event()]


def list_transcript_texts(harness):
    return [message.text for message in harness.get_context().transcript.stored_messages]


async def start_blocked_turn(harness, text):
    """Send `text`, wait until the model has a request for it that never completes, and return the message."""
    harness.model.script = block_forever
    request_count = len(harness.model.turn_requests)
    message = harness.ann.send_text(text)
    await wait_until(lambda: len(harness.model.turn_requests) > request_count)
    return message


async def test_retry_undo_forget_and_edit_apply_to_coalesced_turn(harness):
    ann = harness.ann
    harness.model.script = echo_unanswered_texts
    await harness.run_turn("good morning")
    for text in BURST_TEXTS:
        ann.send_text(text)
    await harness.wait_until_idle()
    assert ann.received_texts == ["Re: good morning", "Re: hey so + about the roof + who repairs it?"]
    assert (await harness.run_turn("/retry")).unanswered_texts == BURST_TEXTS
    assert "hey so / about the roof / who repairs it?" in (await harness.run_command("/undo")).text
    assert "roof" not in "".join(list_transcript_texts(harness))

    messages = [ann.send_text(text) for text in ("my locker code is 731904", "and the gym opens at six", "got it?")]
    await harness.wait_until_idle()
    confirmation = await harness.run_command("/forget exchange", reply_to=messages[0])
    await harness.press_button(confirmation, "Forget exchange")
    assert "731904" not in harness.read_all_files()
    assert list_transcript_texts(harness)[2:] == ["and the gym opens at six", "got it?"]
    ann.edit_message(messages[1], "and the gym opens at five")
    await harness.wait_until_idle()
    assert "opens at five" in ann.received_texts[-1]


async def test_forgetting_answer_erases_all_coalesced_messages(harness):
    for is_reply in (True, False):
        for text in ("my locker code is 731904", "keep that"):
            harness.ann.send_text(text)
        await harness.wait_until_idle()
        reply_to = harness.ann.received_messages[-1] if is_reply else None
        confirmation = await harness.run_command("/forget exchange", reply_to=reply_to)
        await harness.press_button(confirmation, "Forget exchange")
        assert "731904" not in harness.read_all_files()
        assert list_transcript_texts(harness) == []


async def test_messages_coalesce_across_restart_until_answer_is_visible(harness):
    ann = harness.ann
    resume_event = asyncio.Event()
    harness.model.script = lambda request: [resume_event, echo_unanswered_texts(request)]
    ann.send_text("is this a scam?")
    await wait_until(lambda: harness.model.turn_requests)
    ann.forward_text("You have won", "Lottery")
    await wait_until(lambda: len(harness.model.turn_requests) == 2)
    await harness.stop()
    ann.send_text("be honest")
    harness.model.script = echo_unanswered_texts
    await harness.start()
    await harness.wait_until_idle()
    (answer,) = ann.received_texts
    assert answer.startswith("Re: is this a scam? + <quoted")
    assert "(Forwarded from Lottery" in answer
    assert answer.endswith("won\n</quoted> + be honest")

    harness.model.script = lambda request: [f"About {request.user_text}", resume_event, ", yes."]
    ann.send_text("tiles")
    await wait_until(lambda: any("About tiles" in text for _, text in ann.chat.previews))
    ann.send_text("slates")
    await harness.bot.wait_until_confirmed()
    resume_event.set()
    await harness.wait_until_idle()
    assert ann.received_texts[1:] == ["About tiles, yes.", "About slates, yes."]


async def test_coalescing_does_not_repeat_completed_tool_call(harness):
    def respond(request):
        if not request.tool_result:
            return build_tool_call("schedule", when="in 2 hours", text="roofer")
        return echo_unanswered_texts(request) if request.user_text == "thanks" else block_forever(request)

    harness.model.script = respond
    harness.ann.send_text("remind me")
    await wait_until(lambda: len(harness.model.turn_requests) == 2)
    request = await harness.run_turn("thanks")
    assert [message["role"] for message in request.messages[1:5]] == ["user", "assistant", "tool", "user"]
    assert len(harness.app.agents.schedules.describe_schedules("owner")) == 1
    assert harness.ann.received_texts[1:] == ["Re: remind me + thanks"]

    harness.model.script = echo_unanswered_texts
    request = await harness.run_turn("/retry")
    assert [message["role"] for message in request.messages[1:]] == ["user", "user"]


async def test_message_flood_is_answered_completely_and_in_order(harness):
    short_texts = [f"n{index}" for index in range(MAX_COALESCED_MESSAGES + 5)]
    long_texts = [f"paste{index} " + "tile " * 300 for index in range(12)]
    sent_texts = short_texts + long_texts
    for text in sent_texts:
        harness.ann.send_text(text)
    await harness.wait_until_idle()
    answered_texts = [text.strip() for request in harness.model.turn_requests for text in request.unanswered_texts]
    assert answered_texts == [text.strip() for text in sent_texts]
    assert 2 < len(harness.model.turn_requests) < 6


async def test_group_messages_coalesce_only_per_user_and_agent(harness):
    harness.model.script = lambda request: (
        f"{request.agent_name} has read {request.user_text.removesuffix('\n</quoted>')[-6:]}"
    )
    group = harness.telegram.create_group(harness.bot)
    ann = group.get_user(OWNER_ID, "Ann")
    bob = group.get_user(SECOND_USER_ID, "Bob")
    ann.send_text("assistant, is this a scam?")
    bob.edit_message(bob.send_text("I am of"), "I am off")
    ann.forward_text("Send $5")
    ann.send_text("coder, a loop")
    bob.send_text("coder, a list")
    await harness.wait_until_idle()
    assert [text.splitlines()[-1].rpartition(": ")[2] for text in ann.received_texts] == [
        "assistant has read end $5",
        "coder has read a loop",
        "coder has read a list",
    ]


async def test_stop_cancels_coalesced_turn_and_retains_its_messages(harness):
    ann = harness.ann
    for is_turn_running in (False, True):
        if is_turn_running:
            await start_blocked_turn(harness, BURST_TEXTS[0])
        else:
            ann.send_text(BURST_TEXTS[0])
        harness.model.script = echo_unanswered_texts
        for text in (*BURST_TEXTS[1:], "/stop", "never mind"):
            ann.send_text(text)
        await harness.wait_until_idle()
        assert ann.received_texts[-2:] == ["Stopped.", "Re: " + " + ".join([*BURST_TEXTS, "never mind"])]
    assert len(ann.received_texts) == 4


async def test_edit_is_coalesced_before_answer_is_visible(harness):
    ann = harness.ann
    # Telegram can report a reaction as an edit whose text is unchanged, which is the second case.
    for edited_text in ("weather in Paris", "wether in Pris"):
        message = await start_blocked_turn(harness, "wether in Pris")
        harness.model.script = echo_unanswered_texts
        ann.edit_message(message, edited_text)
        ann.send_text("tomorrow")
        await harness.wait_until_idle()
        assert ann.received_texts[-1].endswith(f"{edited_text} + tomorrow")
    assert len(ann.received_texts) == 2
    for _ in range(2):
        await harness.run_turn("/undo")
    assert list_transcript_texts(harness) == []
