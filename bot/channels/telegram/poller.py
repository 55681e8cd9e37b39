"""Long-polls Telegram for updates, and confirms each batch only after it is committed to the database."""

import asyncio
import sqlite3
from collections.abc import Callable
from typing import Any

from telegram.error import Conflict, InvalidToken, RetryAfter, TelegramError

from bot.channels.telegram.api import BotApiClient, get_retry_after_seconds

NETWORK_ERROR_MESSAGE = (
    "Telegram cannot be reached, so Pinyon keeps trying: check the network, and TELEGRAM_API_URL if it is set."
)
DATABASE_WRITE_ERROR_MESSAGE = (
    "The database cannot be written, so messages wait at Telegram for up to a day: check the free disk space."
)
WEBHOOK_CONFLICT_MESSAGE = (
    "This bot has a webhook, so its messages go to another program: "
    "call the Bot API's deleteWebhook, or make a new bot for Pinyon."
)
CONCURRENT_POLLER_MESSAGE = (
    "Another program is polling with this bot's token and takes some of its messages: stop it, or revoke the token."
)


class UpdatePoller:
    """Polls for one bot, and retries after every Telegram or database error except `InvalidToken`.

    `report_error` is called with a message for the owner after a failure, and with "" after each success.
    """

    def __init__(self, api: BotApiClient, report_error: Callable[[str], None]) -> None:
        self._api = api
        self._report_error = report_error
        self._retry_delays = api.timing.iter_retry_delays()

    async def fetch_username(self) -> str:
        """Return the bot's username, retrying until Telegram is reachable."""
        while True:
            try:
                bot_user = await self._api.bot.get_me()
            except TelegramError as error:
                await self._handle_error(error)
            else:
                self._reset_error_state()
                return bot_user.username or ""

    async def run(self, commit_updates: Callable[[list[dict[str, Any]]], None]) -> None:
        """Pass each batch of updates to `commit_updates`, until cancelled."""
        # An offset is used once and never persisted. After a week without updates, Telegram restarts update ids,
        # possibly at a lower value, and a stale offset would confirm updates that were never received. The inbox's
        # idempotency keys discard any update that is delivered twice.
        offset = None
        while True:
            try:
                updates = await self._api.bot.get_raw_updates(offset, self._api.timing)
                commit_updates(updates)
            except (TelegramError, sqlite3.Error) as error:
                offset = None
                await self._handle_error(error)
            else:
                offset = updates[-1]["update_id"] + 1 if updates else None
                self._reset_error_state()

    def _reset_error_state(self) -> None:
        self._retry_delays = self._api.timing.iter_retry_delays()
        self._report_error("")

    async def _handle_error(self, error: Exception) -> None:
        """Report `error` if the owner needs to know, and sleep until the next attempt. Re-raise `InvalidToken`."""
        if isinstance(error, InvalidToken):
            raise error
        if isinstance(error, RetryAfter):
            delay_seconds = get_retry_after_seconds(error)
        elif isinstance(error, Conflict):
            has_webhook = "webhook" in error.message.lower()
            self._report_error(WEBHOOK_CONFLICT_MESSAGE if has_webhook else CONCURRENT_POLLER_MESSAGE)
            delay_seconds = self._api.timing.max_retry_delay_seconds
        else:
            delay_seconds = next(self._retry_delays)
            is_repeated_failure = delay_seconds > self._api.timing.initial_retry_delay_seconds
            if is_repeated_failure:
                is_network_error = isinstance(error, TelegramError)
                self._report_error(NETWORK_ERROR_MESSAGE if is_network_error else DATABASE_WRITE_ERROR_MESSAGE)
        await asyncio.sleep(delay_seconds)
