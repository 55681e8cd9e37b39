"""Tests for polling Telegram for updates, and for fetching a bot's configuration."""

import asyncio

import pytest

from bot.channels.telegram.bot_info import BotInfo, TelegramConnectionError, fetch_bot_info
from bot.channels.telegram.poller import (
    CONCURRENT_POLLER_MESSAGE,
    DATABASE_WRITE_ERROR_MESSAGE,
    NETWORK_ERROR_MESSAGE,
    WEBHOOK_CONFLICT_MESSAGE,
)
from runtime.errors import ConfigurationError
from tests.harness.polling import wait_until


async def list_inbound_texts(telegram_harness):
    return [text for _, text in await telegram_harness.list_inbound_kinds_and_texts()]


async def test_poller_receives_backlog_in_order(telegram_harness):
    texts = [str(index) for index in range(250)]
    for text in texts:
        telegram_harness.ann.send_text(text)
    telegram_harness.start_channel()
    assert await telegram_harness.list_inbound_kinds_and_texts() == [("message", text) for text in texts]
    await wait_until(lambda: telegram_harness.bot.commands == [("help", "What I can do")])


async def test_poller_stores_redelivered_update_once(telegram_harness):
    user = telegram_harness.ann
    user.edit_message(user.send_text("one"), "uno")
    user.send_text("/status")
    original_updates = list(telegram_harness.bot.updates)
    telegram_harness.start_channel()
    await telegram_harness.bot.wait_until_confirmed()
    await telegram_harness.stop_channels()

    telegram_harness.bot.updates = original_updates
    telegram_harness.start_channel()
    assert await telegram_harness.list_inbound_kinds_and_texts() == [
        ("message", "one"),
        ("edit", "uno"),
        ("command", "/status"),
    ]


async def test_poller_handles_repeated_and_decreasing_update_ids(telegram_harness):
    telegram_harness.start_channel()
    for text, update_id in [("a", 500), ("b", 500), ("c", 3)]:
        telegram_harness.bot.next_update_id = update_id
        telegram_harness.ann.send_text(text)
        await telegram_harness.bot.wait_until_confirmed()

    await telegram_harness.telegram.stop()
    await wait_until(lambda: NETWORK_ERROR_MESSAGE in telegram_harness.errors)
    telegram_harness.bot.next_update_id = 1
    telegram_harness.ann.send_text("d")
    await telegram_harness.telegram.start()
    assert await list_inbound_texts(telegram_harness) == list("abcd")


async def test_malformed_update_does_not_fail_its_batch(telegram_harness):
    telegram_harness.ann.send_text("before")
    telegram_harness.bot.push_update({"message": {"nonsense": 1}})
    telegram_harness.ann.send_text("malformed entity", entities=[{"type": "bold"}])
    telegram_harness.ann.send_text("lone surrogate \ud83d")
    telegram_harness.start_channel()
    assert await list_inbound_texts(telegram_harness) == ["before", "malformed entity", "lone surrogate �"]


async def test_poller_confirms_no_updates_while_disk_is_full(telegram_harness):
    store = telegram_harness.store
    page_count = store.db.fetch_value("PRAGMA page_count")
    store.db.execute(f"PRAGMA max_page_count={page_count}")
    for index in range(10):
        telegram_harness.ann.send_text(f"{index} " + "long " * 800)
    telegram_harness.start_channel()
    await wait_until(lambda: telegram_harness.errors.count(DATABASE_WRITE_ERROR_MESSAGE) > 2)
    assert len(telegram_harness.bot.updates) == 10
    assert store.inbox.count_open_items() == 0

    store.db.execute("PRAGMA max_page_count=100000")
    assert [text[0] for text in await list_inbound_texts(telegram_harness)] == list("0123456789")
    assert telegram_harness.errors[-1] == ""


@pytest.mark.parametrize("fault", ["hang", "unanswered", "drop", "502", "429"])
async def test_poller_recovers_from_transient_fault(telegram_harness, fault):
    telegram_harness.bot.inject_fault("getUpdates", fault)
    telegram_harness.ann.send_text("hello")
    telegram_harness.start_channel(poll_timeout_seconds=0, request_timeout_seconds=1)
    assert await telegram_harness.list_inbound_kinds_and_texts() == [("message", "hello")]


async def test_channel_retries_if_network_is_down_at_startup(telegram_harness):
    await telegram_harness.telegram.stop()
    telegram_harness.ann.send_text("hello")
    telegram_harness.enqueue_reply(telegram_harness.ann, "waiting")
    telegram_harness.start_channel()
    await wait_until(lambda: telegram_harness.errors.count(NETWORK_ERROR_MESSAGE) > 2)

    await telegram_harness.telegram.start()
    assert await telegram_harness.list_inbound_kinds_and_texts() == [("message", "hello")]
    await telegram_harness.ann.wait_for_reply("waiting")


async def test_poller_reports_webhook_and_concurrent_poller_conflicts(telegram_harness):
    telegram_harness.bot.webhook_url = "https://example.com/hook"
    telegram_harness.start_channel()
    await wait_until(lambda: WEBHOOK_CONFLICT_MESSAGE in telegram_harness.errors)

    telegram_harness.bot.webhook_url = ""
    telegram_harness.start_channel()
    await wait_until(lambda: CONCURRENT_POLLER_MESSAGE in telegram_harness.errors)


async def test_fetch_bot_info_returns_configuration(telegram_harness):
    bot = telegram_harness.telegram.add_bot("other_bot", can_read_group_messages=False, has_topics=True)
    assert await fetch_bot_info(bot.token, telegram_harness.telegram.url) == BotInfo(
        username="other_bot",
        webhook_url="",
        can_read_group_messages=False,
        has_topics=True,
        can_users_create_topics=True,
    )


async def test_fetch_bot_info_rejects_invalid_token_without_leaking_it(telegram_harness):
    with pytest.raises(ConfigurationError, match="BotFather") as exc_info:
        await fetch_bot_info("1:wrong-secret", telegram_harness.telegram.url)
    assert "wrong-secret" not in str(exc_info.value)
    assert exc_info.value.__suppress_context__


async def test_fetch_bot_info_raises_connection_error_on_bad_gateway(telegram_harness):
    telegram_harness.bot.inject_fault("getMe", "502")
    with pytest.raises(TelegramConnectionError):
        await asyncio.wait_for(fetch_bot_info(telegram_harness.bot.token, telegram_harness.telegram.url), 30)
