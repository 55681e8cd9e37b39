"""Tests for delivering the outbox to Telegram."""

import asyncio

import pytest

from agents.channel import Activity
from bot.channels.telegram import sender
from tests.fakes.telegram import build_bad_request_error
from tests.harness.polling import wait_until

# Each paragraph fills one fragment, and starts with its index.
PARAGRAPHS = [f"{index} " + "word " * 700 + "end" for index in range(4)]
LONG_REPLY = "\n\n".join(PARAGRAPHS)


def get_received_indexes(user):
    """Return the first character of each message that `user` received, which is the index of its paragraph."""
    return "".join(text[0] for text in user.received_texts)


@pytest.mark.parametrize(
    ("fault", "expected_indexes"),
    [("429", "0123"), ("502", "0123"), ("hang", "0123"), ("drop", "01123"), ("unanswered", "01123")],
)
async def test_sender_retries_only_the_failed_fragment(telegram_harness, fault, expected_indexes):
    user = telegram_harness.ann
    telegram_harness.bot.inject_fault("sendMessage", fault, skip_count=1)
    telegram_harness.start_channel(request_timeout_seconds=2 if fault in ("hang", "unanswered") else 20)
    telegram_harness.enqueue_reply(user, LONG_REPLY, buttons=[("Again", "/retry")])
    await telegram_harness.wait_until_outbox_empty()
    assert get_received_indexes(user) == expected_indexes
    assert {text.strip() for text in user.received_texts} == set(PARAGRAPHS)
    *earlier_messages, last_message = user.received_messages
    assert not any(message.buttons for message in earlier_messages)
    assert last_message.buttons == {"Again": "/retry"}


async def test_sender_resumes_at_next_fragment_after_restart(telegram_harness):
    telegram_harness.bot.inject_fault("sendMessage", "hang", skip_count=2)
    telegram_harness.enqueue_reply(telegram_harness.ann, LONG_REPLY)
    telegram_harness.enqueue_reply(telegram_harness.ann, "4")
    telegram_harness.start_channel()
    await wait_until(lambda: telegram_harness.bot.call_counts["sendMessage"] == 3)
    await telegram_harness.stop_channels()

    telegram_harness.start_channel()
    await telegram_harness.wait_until_outbox_empty()
    assert get_received_indexes(telegram_harness.ann) == "01234"


async def test_sender_does_not_resend_fragment_if_database_write_fails(telegram_harness):
    telegram_harness.enqueue_reply(telegram_harness.ann, LONG_REPLY)
    telegram_harness.store.db.execute("PRAGMA query_only=ON")
    telegram_harness.start_channel()
    await telegram_harness.ann.wait_for_reply()
    await asyncio.sleep(0.3)

    telegram_harness.store.db.execute("PRAGMA query_only=OFF")
    await telegram_harness.wait_until_outbox_empty()
    assert get_received_indexes(telegram_harness.ann) == "0123"


async def test_failing_chats_do_not_block_other_chats(telegram_harness):
    bot = telegram_harness.bot
    blocking_user = bot.get_private_user(20)
    blocking_user.chat.is_blocked = True
    unreachable_user = bot.get_private_user(21)
    del bot.chats[unreachable_user.chat.id]
    rate_limited_user = bot.get_private_user(22)
    bot.inject_fault("sendMessage", "429", fault_count=1000, chat_id=rate_limited_user.chat.id)
    for user in (blocking_user, unreachable_user, rate_limited_user, telegram_harness.ann):
        telegram_harness.enqueue_reply(user, "**hello**")

    telegram_harness.start_channel()
    await telegram_harness.ann.wait_for_reply("hello")
    expected_pending_ids = {telegram_harness.get_chat(user).id for user in (unreachable_user, rate_limited_user)}
    await wait_until(lambda: set(telegram_harness.store.outbox.list_pending_chat_ids()) == expected_pending_ids)


async def test_sender_falls_back_to_main_chat_if_topic_is_deleted(telegram_harness):
    telegram_harness.start_channel()
    telegram_harness.enqueue_reply(telegram_harness.ann.with_topic(55), "a reminder")
    await telegram_harness.ann.wait_for_reply("a reminder")


async def test_sender_falls_back_to_plain_text_if_entities_are_rejected(telegram_harness):
    user = telegram_harness.ann
    telegram_harness.bot.inject_fault("sendMessage", build_bad_request_error("can't parse entities"))
    telegram_harness.start_channel()
    telegram_harness.enqueue_reply(user, "**See** [this](https://example.com/a)", buttons=[("Ok", "/ok")])
    reply = await user.wait_for_reply()
    assert reply.text == "See this\nhttps://example.com/a"
    assert reply.entities == []
    assert reply.buttons == {"Ok": "/ok"}


async def test_sender_delivers_plain_notices_and_splits_large_files(telegram_harness, monkeypatch):
    user = telegram_harness.ann
    outbox = telegram_harness.store.outbox
    telegram_harness.start_channel()
    chat_id = telegram_harness.get_chat(user).id
    outbox.add(chat_id, "  ")
    outbox.add(chat_id, "**as is**")
    outbox.add(chat_id, "é" * 6, filename="export.md")
    await telegram_harness.wait_until_outbox_empty()

    monkeypatch.setattr(sender, "MAX_UPLOAD_BYTES", 8)
    outbox.add(chat_id, "0123456789", filename="big.md")
    await telegram_harness.wait_until_outbox_empty()
    assert [(message.text, message.filename, message.file_bytes.decode()) for message in user.received_messages] == [
        ("**as is**", "", ""),
        ("", "export.md", "éééééé"),
        ("", "big.md.001", "01234567"),
        ("", "big.md.002", "89"),
    ]


async def test_group_reply_has_speaker_prefix_and_reply_target(telegram_harness):
    telegram_harness.start_channel(agents=["assistant", "coder"])
    user = telegram_harness.telegram.create_group(telegram_harness.bot).get_user(7)
    question = user.send_text("coder?")
    [inbound] = await telegram_harness.list_inbound_messages()
    telegram_harness.enqueue_reply(user, "😀 `x`", agent="coder", reply_to_source_id=inbound.source_id)
    reply = await user.wait_for_reply()
    assert reply.text == "coder:\n😀 x"
    assert reply.reply_to is question
    assert [(entity["type"], entity["offset"]) for entity in reply.entities] == [("bold", 0), ("code", 10)]

    user.chat.messages.remove(question)
    telegram_harness.enqueue_reply(user, "still here", reply_to_source_id=inbound.source_id)
    await user.wait_for_reply("still here")


async def test_sender_delivers_to_200_chats_concurrently(telegram_harness):
    channel = telegram_harness.start_channel()
    users = [telegram_harness.bot.get_private_user(user_id) for user_id in range(100, 300)]
    with telegram_harness.store.db.begin_transaction():
        for user in users:
            channel.show_activity(telegram_harness.get_chat(user), Activity(partial_text="for"))
            telegram_harness.enqueue_reply(user, f"for {user.chat.id}")
    await telegram_harness.wait_until_outbox_empty()
    for user in users:
        assert user.received_texts == [f"for {user.chat.id}"]
