"""The start-up of `pinyon run`: the setup wizard if no bot is configured, and then the daemon."""

import asyncio
import re
import shutil
import sys
from functools import partial
from pathlib import Path

import click

from bot.app import App
from bot.channels.telegram.pairing import pair_owner
from bot.channels.terminal.chat import TerminalChat
from bot.cli.import_optimization import optimize_imports
from bot.cli.models import download_embedder, download_model, select_model
from bot.control.client import ControlClient
from bot.control.host import run_host, wait_for_host_lock
from bot.control.locks import Rank
from bot.daemon.process import Daemon, serve_bots
from bot.env_file import write_env
from bot.settings import BOT_TOKEN_FORMAT_HINT, BOT_TOKEN_PATTERN, Settings, read_explicit_settings
from memory.home import Home
from runtime.errors import ActionableError, UserError
from runtime.services import Service

REDUCED_CONTEXT_WINDOW_TOKENS = 65_536
NO_TOKEN_MESSAGE = (
    "No Telegram bot is set up. To get one, send /newbot to @BotFather in Telegram, "
    "and put its token in {env_file} as TELEGRAM_BOT_TOKEN."
)
WEB_ACCESS_PROMPT = "May agents search the web and read pages? Search words and addresses then leave this machine."
CONTEXT_WINDOW_TRADEOFF_MESSAGE = """\
This machine can hold {max_tokens:,} tokens of a conversation at once. Either way nothing is forgotten.
  whole  The model sees the most word for word, but a long chat slows down and takes minutes to read again.
  quick  {quick_tokens:,} tokens. Answers stay fast, and older messages are summarised and recalled when they matter."""


def run_setup_wizard(settings: Settings) -> Settings | None:
    """Set up a bot interactively, and return the new settings.

    Return None if a bot is already configured, stdin is not a terminal, or the user declines.
    """
    if settings.bot_tokens:
        return None
    env_file = Home(settings.home).env_file
    click.echo(NO_TOKEN_MESSAGE.format(env_file=env_file), err=True)
    if not (sys.stdin.isatty() and click.confirm("Set one up now? Otherwise you can chat right here.", default=False)):
        return None
    token, bot_username = _prompt_bot_token(settings.api_url)
    write_env(settings.home, {"TELEGRAM_BOT_TOKEN": token})
    settings = select_model(settings.model_copy(update={"bot_token": token}))
    asyncio.run(_run_pairing(settings, bot_username))
    settings = prompt_web_access(settings)
    model_directory = download_model(settings)
    if model_directory and not settings.context_window:
        settings = prompt_context_window(settings, model_directory)
    download_embedder(settings)
    click.echo(f"The settings are in {env_file}.")
    return settings


def confirm_service_install() -> bool:
    """Return whether launchd is available and the user agrees to install the service."""
    question = "Install Pinyon as a service, so that it starts by itself and stays running?"
    return bool(shutil.which("launchctl")) and click.confirm(question, default=True)


def run_daemon(daemon: Daemon, settings: Settings, *, is_service: bool) -> None:
    """Run `daemon` until it stops. Without a bot, and unless it is a service, it also runs a terminal chat."""
    settings = select_model(settings)
    if not is_service and (sys.stderr.isatty() or not settings.bot_tokens):
        download_model(settings)
    if settings.bot_tokens:
        with optimize_imports():  # The daemon imports this module later, when other threads are running.
            import bot.channels.telegram.runner  # noqa: F401
    service_factories = [] if settings.bot_tokens or is_service else [_build_chat_services]
    asyncio.run(daemon.run(settings, *service_factories))


def _build_chat_services(app: App) -> list[Service]:
    chat = TerminalChat(ControlClient(app.settings, Rank.DAEMON), None)
    return [Service(run=chat.run, stops_all_on_return=True)]


def _prompt_bot_token(api_url: str) -> tuple[str, str]:
    """Prompt until the user enters a usable token. Return the token and the bot's username."""
    from bot.channels.telegram.bot_info import fetch_bot_info

    while True:
        user_input = click.prompt("Paste the token (it stays hidden)", hide_input=True)
        token_match = re.search(BOT_TOKEN_PATTERN, user_input)
        try:
            if not token_match:
                raise UserError(f"That is not a token: paste {BOT_TOKEN_FORMAT_HINT}.")
            bot_info = asyncio.run(fetch_bot_info(token_match[0], api_url))
            if bot_info.webhook_url:
                raise UserError("Another program gets this bot's messages by a webhook: make a new bot for Pinyon.")
        except ActionableError as error:
            click.echo(str(error))
        else:
            return token_match[0], bot_info.username


async def _run_pairing(settings: Settings, bot_username: str) -> None:
    """Host the home directory and serve the bot until a user has become the owner."""

    def build_services(app: App) -> list[Service]:
        return [
            Service(run=partial(pair_owner, app, bot_username), stops_all_on_return=True),
            Service(run=partial(serve_bots, app)),
        ]

    with await wait_for_host_lock(settings.home):
        await run_host(settings, Rank.DAEMON, build_services)


def prompt_web_access(settings: Settings) -> Settings:
    """Offer web access unless PINYON_WEB is set. Save and return the resulting settings."""
    if "PINYON_WEB" in read_explicit_settings() or not click.confirm(WEB_ACCESS_PROMPT, default=False):
        return settings
    write_env(settings.home, {"PINYON_WEB": "true"})
    return settings.model_copy(update={"web": True})


def prompt_context_window(settings: Settings, model_directory: Path) -> Settings:
    """Offer the reduced context window if a larger one fits in memory. Save and return the resulting settings."""
    from engine.catalog import estimate_footprint, plan_host_memory

    max_tokens = plan_host_memory(estimate_footprint(model_directory)).context_window
    if max_tokens <= REDUCED_CONTEXT_WINDOW_TOKENS:
        return settings
    click.echo(
        CONTEXT_WINDOW_TRADEOFF_MESSAGE.format(max_tokens=max_tokens, quick_tokens=REDUCED_CONTEXT_WINDOW_TOKENS)
    )
    if click.prompt("Which window", type=click.Choice(["whole", "quick"]), default="whole") == "whole":
        return settings
    write_env(settings.home, {"PINYON_CONTEXT_WINDOW": str(REDUCED_CONTEXT_WINDOW_TOKENS)})
    return settings.model_copy(update={"context_window": REDUCED_CONTEXT_WINDOW_TOKENS})
