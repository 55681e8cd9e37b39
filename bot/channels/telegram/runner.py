"""Start-up and supervision of a channel for every configured bot token."""

import asyncio
import sqlite3
from functools import partial

import structlog
from telegram.error import InvalidToken

from bot.app import App
from bot.channels.telegram.api import BotApiClient, TimingConfig, format_invalid_token_message
from bot.channels.telegram.channel import TelegramChannel
from bot.commands.registry import build_command_menu
from bot.settings import AGENT_TOKEN_PREFIX, get_bot_id, to_agent_token_key
from memory.chat_migrator import migrate_chats
from runtime.errors import ConfigurationError


async def run_bots(app: App, timing: TimingConfig | None = None) -> None:
    """Run all bots until cancelled. Raise ConfigurationError once Telegram has rejected every token."""
    setting_by_token: dict[str, str] = {}  # A token that appears in several settings is one bot.
    for setting, token in app.settings.bot_tokens.items():
        setting_by_token.setdefault(token, setting)
    _migrate_chats(app)
    async with asyncio.TaskGroup() as task_group:
        for token, setting in setting_by_token.items():
            task_group.create_task(_run_bot(app, setting, token, timing or TimingConfig()))
    raise ConfigurationError(format_invalid_token_message(" or ".join(setting_by_token.values())))


async def _run_bot(app: App, setting: str, token: str, timing: TimingConfig) -> None:
    list_agents = partial(_list_bot_agents, app, token)

    def report_polling_error(error_message: str) -> None:
        _set_bot_error(app, setting, error_message or _describe_missing_agent(app, token))

    channel = TelegramChannel(
        BotApiClient(token, app.settings.api_url, timing),
        app.store,
        app.memory.users,
        list_agents=list_agents,
        command_menu=build_command_menu(),
        report_error=report_polling_error,
        on_first_contact=partial(_migrate_chats, app),
        serves_default_agent=lambda: list_agents()[:1] == app.context.personas.list_names()[:1],
    )
    try:
        await app.dispatcher.run_channel(channel)
    except InvalidToken:
        _set_bot_error(app, setting, format_invalid_token_message(setting))


def _migrate_chats(app: App, address: int | None = None) -> None:
    agents_by_channel = {get_bot_id(token): _list_bot_agents(app, token) for token in app.settings.bot_tokens.values()}
    try:
        migrate_chats(app.store, agents_by_channel, address)
    except sqlite3.OperationalError as error:  # The migration is repeated at a bot's first contact with each address.
        structlog.get_logger().warning("chat_migration_failed", cause=str(error))


def _list_bot_agents(app: App, token: str) -> list[str]:
    """Return the agents of the bot `token`. An agent without a token of its own uses the shared bot."""
    agent_tokens = app.settings.agent_tokens
    names = app.context.personas.list_names()
    served_names = [
        name for name in names if agent_tokens.get(to_agent_token_key(name), app.settings.bot_token) == token
    ]
    return served_names or [name for name in agent_tokens if agent_tokens[name] == token] or names[:1] or ["assistant"]


def _describe_missing_agent(app: App, token: str) -> str:
    """Return an error message if `token` is configured for an agent that does not exist, or else an empty string."""
    for name, agent_token in app.settings.agent_tokens.items():
        if agent_token == token and name not in map(to_agent_token_key, app.context.personas.list_names()):
            setting = f"{AGENT_TOKEN_PREFIX}{name.upper()}"
            return f"{setting} is set, but there is no agent called {name}: add it, or rename that."
    return ""


def _set_bot_error(app: App, setting: str, error_message: str) -> None:
    """Record and log `error_message` for the bot of `setting`. An empty message clears the error."""
    active_errors = app.core.active_errors
    if not error_message:
        active_errors.pop(setting, None)
    elif active_errors.get(setting) != error_message:
        active_errors[setting] = error_message
        structlog.get_logger().warning("bot_error", setting=setting, error=error_message)
