import asyncio
from contextlib import asynccontextmanager

import pytest

from bot.app import App
from bot.channels.telegram.runner import run_bots
from bot.commands.registry import build_command_menu
from bot.settings import Settings
from runtime.errors import ConfigurationError
from tests.harness.polling import wait_until

INVALID_TOKEN = "123:not-a-real-secret"


@asynccontextmanager
async def run_app_with_bots(telegram_harness, home, **tokens):
    """Yield the app and the task of `run_bots`. The tests send only commands, so the model URL gets no completions."""
    url = telegram_harness.telegram.url
    app = App(Settings(home=home, api_url=url, model_url=f"{url}/v1", allowed_users=[7], embedding_model="", **tokens))
    tasks = [asyncio.create_task(run_bots(app)), asyncio.create_task(app.run())]
    try:
        yield app, tasks[0]
    finally:
        for task in tasks:
            task.cancel()
            await asyncio.gather(task, return_exceptions=True)


async def test_agents_use_own_bot_or_shared_bot(telegram_harness, tmp_path):
    dedicated_bot = telegram_harness.telegram.add_bot("own_bot")
    tokens = {"coder": dedicated_bot.token, "chef": dedicated_bot.token}
    async with run_app_with_bots(
        telegram_harness, tmp_path / "home", bot_token=telegram_harness.bot.token, agent_tokens=tokens
    ) as (app, _):
        await wait_until(lambda: "no agent called chef" in str(app.core.active_errors))
        for name in ("chef", "poet"):
            app.context.personas.add(name, "New.")
        for user in (telegram_harness.ann, dedicated_bot.get_private_user(7)):
            user.send_text("/start")
        await wait_until(
            lambda: (
                telegram_harness.ann.received_messages
                and dedicated_bot.get_private_user(7).received_messages
                and not app.core.active_errors
            )
        )
        channels = app.dispatcher.channels
        assert channels[str(telegram_harness.bot.id)].list_agents() == ["assistant", "poet", "researcher"]
        assert channels[str(dedicated_bot.id)].list_agents() == ["chef", "coder"]
        await wait_until(lambda: telegram_harness.bot.commands == dedicated_bot.commands == build_command_menu())


async def test_invalid_token_leaves_other_bots_running(telegram_harness, tmp_path):
    async with run_app_with_bots(
        telegram_harness, tmp_path / "home", bot_token=telegram_harness.bot.token, agent_tokens={"coder": INVALID_TOKEN}
    ) as (app, _):
        error_message = await wait_until(lambda: app.core.active_errors.get("TELEGRAM_BOT_TOKEN_CODER"))
        assert "BotFather" in error_message
        assert INVALID_TOKEN not in error_message
        assert await telegram_harness.ann.send_and_wait("/help", "/status")


async def test_run_bots_raises_when_every_token_is_invalid(telegram_harness, tmp_path):
    async with run_app_with_bots(telegram_harness, tmp_path / "home", bot_token=INVALID_TOKEN) as (_, bots_task):
        with pytest.raises(ConfigurationError, match="does not accept TELEGRAM_BOT_TOKEN:") as exception_info:
            await bots_task
        assert INVALID_TOKEN not in str(exception_info.value)
        assert exception_info.value.__context__ is None
