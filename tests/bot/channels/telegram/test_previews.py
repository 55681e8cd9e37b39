"""Tests for the typing indicator, drafts and placeholder messages that are shown while a turn runs."""

import pytest

from agents.channel import Activity
from tests.fakes.telegram import build_bad_request_error
from tests.harness.polling import wait_until


def list_chat_texts(user):
    """Return the text of every message in the user's chat, including placeholders."""
    return [message.text for message in user.chat.messages]


async def test_private_chat_shows_typing_then_status_then_draft(telegram_harness):
    user = telegram_harness.ann
    channel = telegram_harness.start_channel()
    chat = telegram_harness.get_chat(user)
    channel.show_activity(chat, Activity())
    await wait_until(lambda: user.chat.chat_action_topic_ids)

    channel.show_activity(chat, Activity(status="Asking coder"))
    await wait_until(lambda: user.chat.previews)
    assert not user.draft
    assert list_chat_texts(user) == ["Asking coder"]

    for length in range(1, 500):
        channel.show_activity(chat, Activity(partial_text="**bold** \ud83d" + "x" * length))
    await wait_until(lambda: user.draft and not user.chat.messages)
    channel.show_activity(chat, None)
    assert [text for _, text in user.chat.previews] == ["Asking coder", "bold �" + "x" * 499 + " …"]
    assert user.chat.messages == []


async def test_placeholder_replaces_draft_after_idle_timeout(telegram_harness):
    user = telegram_harness.ann
    channel = telegram_harness.start_channel(draft_idle_timeout_seconds=0.05)
    chat = telegram_harness.get_chat(user)
    channel.show_activity(chat, Activity(partial_text="Let me look"))
    await wait_until(lambda: list_chat_texts(user) == ["Let me look …"])
    assert not user.draft
    assert telegram_harness.bot.call_counts["sendMessageDraft"] == 1

    channel.show_activity(chat, Activity(status="The model server is not answering"))
    await wait_until(lambda: "not answering" in user.chat.messages[0].text)
    channel.show_activity(chat, Activity())
    await wait_until(lambda: not user.chat.messages)
    assert telegram_harness.bot.call_counts["sendMessageDraft"] == 1
    assert not user.received_messages


@pytest.mark.parametrize("fault", ["429", "hang", build_bad_request_error("TEXTDRAFT_PEER_INVALID")])
async def test_failing_preview_does_not_block_reply(telegram_harness, fault):
    user = telegram_harness.ann
    telegram_harness.bot.inject_fault("sendMessageDraft", fault, fault_count=1000)
    channel = telegram_harness.start_channel(request_timeout_seconds=600)
    channel.show_activity(telegram_harness.get_chat(user), Activity(partial_text="so far"))
    await wait_until(lambda: telegram_harness.bot.call_counts["sendMessageDraft"])

    telegram_harness.enqueue_reply(user, "so far, so good")
    await telegram_harness.wait_until_outbox_empty()
    assert user.received_texts == ["so far, so good"]


@pytest.mark.parametrize("outcome", ["finished", "crashed"])
async def test_group_placeholder_is_deleted_after_turn(telegram_harness, outcome):
    user = telegram_harness.telegram.create_group(telegram_harness.bot).get_user(7)
    channel = telegram_harness.start_channel()
    chat = telegram_harness.get_chat(user)
    channel.show_activity(chat, Activity(partial_text="so far"))
    await wait_until(lambda: user.chat.previews == [(0, "so far …")])

    telegram_harness.bot.inject_fault("editMessageText", "429")
    channel.show_activity(chat, Activity(partial_text="so far, so"))
    await wait_until(lambda: telegram_harness.bot.call_counts["editMessageText"] == 2)

    if outcome == "crashed":
        await telegram_harness.stop_channels()
        telegram_harness.start_channel()
    channel.show_activity(chat, None)
    telegram_harness.enqueue_reply(user, "so far, so good")
    await wait_until(lambda: list_chat_texts(user) == ["so far, so good"])
