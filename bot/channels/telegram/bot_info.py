"""Fetches a bot's username and Telegram-side configuration for onboarding and `pinyon doctor`."""

from dataclasses import dataclass

from telegram.error import InvalidToken, TelegramError

from bot.channels.telegram.api import BotApiClient, TimingConfig, format_invalid_token_message
from runtime.errors import ActionableError, ConfigurationError


@dataclass(frozen=True)
class BotInfo:
    """A bot's configuration at Telegram.

    Attributes:
        webhook_url: Empty if the bot has no webhook.
        can_read_group_messages: Whether privacy mode is off.
        has_topics: Whether topics are enabled in private chats.
        can_users_create_topics: If true, Telegram's apps create a topic for each message typed in the main view.
    """

    username: str
    webhook_url: str
    can_read_group_messages: bool
    has_topics: bool
    can_users_create_topics: bool


class TelegramConnectionError(ActionableError):
    """The Bot API is unreachable, so the token may be valid or invalid."""


async def fetch_bot_info(token: str, api_url: str) -> BotInfo:
    """Return the configuration of the bot that `token` identifies.

    Raises:
        ConfigurationError: If Telegram rejects `token`.
        TelegramConnectionError: If a request fails for any other reason.
    """
    api = BotApiClient(token, api_url, TimingConfig(request_timeout_seconds=10))
    try:
        bot_user = await api.bot.get_me()
        webhook = await api.bot.get_webhook_info()
    except InvalidToken:
        raise ConfigurationError(format_invalid_token_message("this token")) from None
    except TelegramError:
        raise TelegramConnectionError(
            "Telegram cannot be reached: check the network, and TELEGRAM_API_URL if it is set."
        ) from None
    finally:
        await api.close()
    return BotInfo(
        username=bot_user.username or "",
        webhook_url=webhook.url,
        can_read_group_messages=bool(bot_user.can_read_all_group_messages),
        has_topics=bool(bot_user.has_topics_enabled),
        can_users_create_topics=bool(bot_user.allows_users_to_create_topics),
    )
