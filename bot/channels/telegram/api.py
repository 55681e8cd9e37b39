"""The Bot API client of one bot, with its timeouts, retries and rate limit handling."""

import asyncio
from collections.abc import Awaitable, Callable, Iterator
from dataclasses import dataclass
from datetime import timedelta
from typing import Any

import structlog
from telegram import Bot, LinkPreviewOptions
from telegram.error import BadRequest, NetworkError, RetryAfter, TelegramError

from bot.channels.telegram.connection_pool import ConnectionPool
from bot.settings import get_bot_id

MAX_CONCURRENT_REQUESTS = 32
ALLOWED_UPDATE_TYPES = ("message", "edited_message", "callback_query", "my_chat_member", "stopped_message_generation")
# To build a link preview, Telegram would fetch any URL that the model generates, leaking the data embedded in it.
NO_LINK_PREVIEW = LinkPreviewOptions(is_disabled=True)


@dataclass(frozen=True)
class TimingConfig:
    """The timeouts, retry delays and send intervals of one bot.

    Attributes:
        request_timeout_seconds: The timeout of a request. A long poll gets `poll_timeout_seconds` in addition.
        private_send_interval_seconds: The interval between previews, and between the later fragments of a long
            reply, in a private chat. `group_send_interval_seconds` is the same for a group.
        draft_idle_timeout_seconds: The time without new text after which a draft is ended.
    """

    poll_timeout_seconds: int = 20
    request_timeout_seconds: float = 15
    initial_retry_delay_seconds: float = 0.2
    max_retry_delay_seconds: float = 10
    private_send_interval_seconds: float = 1
    group_send_interval_seconds: float = 5
    draft_idle_timeout_seconds: float = 5

    def get_send_interval_seconds(self, is_group: bool) -> float:
        return self.group_send_interval_seconds if is_group else self.private_send_interval_seconds

    def iter_retry_delays(self) -> Iterator[float]:
        """Yield an endless sequence of delays, in seconds, with capped exponential backoff."""
        delay_seconds = self.initial_retry_delay_seconds
        while True:
            yield delay_seconds
            delay_seconds = min(2 * delay_seconds, self.max_retry_delay_seconds)


class RawBot(Bot):
    async def get_raw_updates(self, offset: int | None, timing: TimingConfig) -> Any:
        """Return updates as decoded JSON, because `get_updates` fails a whole batch if one update cannot be parsed."""
        parameters = {"offset": offset, "timeout": timing.poll_timeout_seconds, "allowed_updates": ALLOWED_UPDATE_TYPES}
        read_timeout_seconds = timing.poll_timeout_seconds + timing.request_timeout_seconds
        return await self._post("getUpdates", parameters, read_timeout=read_timeout_seconds)


class BotApiClient:
    """A connection to the Bot API for one token.

    Never log `repr(self.bot)` or the `file_path` of a Telegram file: both contain the token.
    """

    def __init__(self, token: str, api_url: str, timing: TimingConfig) -> None:
        self.bot_id = get_bot_id(token)
        self.timing = timing
        self._pool = ConnectionPool(api_url, timing.request_timeout_seconds)
        self.bot = RawBot(token, f"{api_url}/bot", f"{api_url}/file/bot", self._pool, self._pool)
        self._request_semaphore = asyncio.Semaphore(MAX_CONCURRENT_REQUESTS)
        self._rate_limit_deadlines: dict[int, float] = {}  # Event loop times, keyed by chat address.

    async def close(self) -> None:
        await self._pool.shutdown()

    def get_rate_limit_delay_seconds(self, address: int) -> float:
        """Return the time until Telegram accepts requests for `address` again, or 0 if it is not rate limited."""
        return max(0, self._rate_limit_deadlines.get(address, 0) - asyncio.get_running_loop().time())

    def record_rate_limit(self, address: int, error: RetryAfter) -> None:
        self._rate_limit_deadlines[address] = asyncio.get_running_loop().time() + get_retry_after_seconds(error)

    async def call_with_retries[T](self, send_request: Callable[[], Awaitable[T]], address: int = 0) -> T:
        """Call `send_request`, retrying without limit after rate limits and transient errors.

        Raises:
            TelegramError: If Telegram rejects the request.
        """
        retry_delays = self.timing.iter_retry_delays()
        while True:
            try:
                async with self._request_semaphore:
                    return await send_request()
            except RetryAfter as error:
                self.record_rate_limit(address, error)
                await asyncio.sleep(self.get_rate_limit_delay_seconds(address))
            except TelegramError as error:
                if not is_transient(error):
                    raise
                structlog.get_logger().warning("telegram_call_failed", bot_id=self.bot_id, error=type(error).__name__)
                await asyncio.sleep(next(retry_delays))


def is_transient(error: TelegramError) -> bool:
    # In python-telegram-bot, BadRequest subclasses NetworkError, and a non-JSON response raises a bare TelegramError.
    return type(error) is TelegramError or (isinstance(error, NetworkError) and not isinstance(error, BadRequest))


def get_retry_after_seconds(error: RetryAfter) -> float:
    retry_after = error.retry_after
    return retry_after.total_seconds() if isinstance(retry_after, timedelta) else retry_after


def format_invalid_token_message(setting_name: str) -> str:
    return f"Telegram does not accept {setting_name}: copy the token again from @BotFather (/mybots, API Token)."
