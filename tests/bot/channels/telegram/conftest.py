"""Real channels on a real store, against the fake Bot API. Tests read the inbox and write the outbox directly."""

import asyncio

import pytest

from bot.channels.telegram.api import BotApiClient, TimingConfig
from bot.channels.telegram.channel import TelegramChannel
from memory.repositories.users import UserRepository
from memory.store import Store
from tests.fakes.telegram import FakeTelegram
from tests.harness.polling import wait_until

FAST_TIMING = TimingConfig(
    poll_timeout_seconds=5,
    request_timeout_seconds=20,
    initial_retry_delay_seconds=0.01,
    max_retry_delay_seconds=0.05,
    private_send_interval_seconds=0.02,
    group_send_interval_seconds=0.02,
)
OWNER_ID = 7
SECOND_USER_ID = 8


class TelegramHarness:
    def __init__(self, telegram, database_path):
        self.telegram = telegram
        self.bot = telegram.add_bot()
        self.store = Store(database_path)
        self.users = UserRepository(self.store, [OWNER_ID, SECOND_USER_ID])
        self.ann = self.bot.get_private_user(OWNER_ID, "Ann")
        self.errors = []
        self.channel_tasks = []

    def start_channel(self, bot=None, agents=("assistant",), **timing_overrides):
        bot = bot or self.bot
        api = BotApiClient(bot.token, self.telegram.url, TimingConfig(**vars(FAST_TIMING) | timing_overrides))
        channel = TelegramChannel(
            api,
            self.store,
            self.users,
            list_agents=lambda: list(agents),
            command_menu=[("help", "What I can do")],
            report_error=self.errors.append,
        )
        self.channel_tasks.append(asyncio.create_task(channel.run()))
        return channel

    async def stop_channels(self):
        while self.channel_tasks:
            task = self.channel_tasks.pop()
            task.cancel()
            [result] = await asyncio.gather(task, return_exceptions=True)
            assert isinstance(result, asyncio.CancelledError), result

    async def list_inbox_items(self):
        """Wait until all updates are confirmed, and return the open items of all chats, oldest first."""
        for bot in self.telegram.bots.values():
            await bot.wait_until_confirmed()
        inbox = self.store.inbox
        return sorted(
            (item for chat_id in inbox.list_open_chat_ids() for item in inbox.list_open_items(chat_id)),
            key=lambda item: item.id,
        )

    async def list_inbound_messages(self):
        return [item.inbound for item in await self.list_inbox_items()]

    async def list_inbound_kinds_and_texts(self):
        return [(inbound.kind, inbound.text) for inbound in await self.list_inbound_messages()]

    def get_chat(self, user, bot=None):
        address = user.chat.id
        if address < 0:
            self.users.authorize_group(address, OWNER_ID)
        elif not self.users.get_user_tenant(address):
            self.users.add(address)
        tenant = self.users.get_tenant_by_address(address)
        return self.store.chats.get_or_create(str((bot or self.bot).id), address, user.topic_id, tenant)

    def enqueue_reply(self, user, text, agent="assistant", **outbox_fields):
        """Store and enqueue an agent's reply as a turn does, and return its message id."""
        chat = self.get_chat(user)
        conversation = self.store.conversations.get_or_create_active(chat.id, chat.tenant, agent)
        message = self.store.messages.append_message(conversation, "assistant", text)
        self.store.outbox.add(chat.id, text, is_markdown=True, message_id=message, **outbox_fields)
        return message

    async def wait_until_outbox_empty(self):
        await wait_until(lambda: not self.store.outbox.list_pending_chat_ids())


@pytest.fixture
async def telegram_harness(tmp_path):
    async with FakeTelegram() as telegram:
        harness = TelegramHarness(telegram, tmp_path / "pinyon.db")
        yield harness
        await harness.stop_channels()
        harness.store.db.close()
