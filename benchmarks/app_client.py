"""An in-process client of the application, which writes to its inbox and reads from its outbox."""

import asyncio
import time
from contextlib import asynccontextmanager, suppress
from functools import partial
from zoneinfo import ZoneInfo

from bot.app import App
from bot.channels.terminal import TERMINAL_CAPABILITIES, TERMINAL_CHANNEL
from bot.settings import Settings
from memory.home import DEFAULT_AGENT
from memory.repositories.chats import OWNER_TENANT
from memory.repositories.inbox import COMMAND_PATTERN, InboundMessage
from memory.repositories.message_metadata import MessageMetadata
from runtime.services import Service


class HeadlessChannel:
    """A `Channel` that replaces the terminal and has no transport."""

    name = TERMINAL_CHANNEL
    capabilities = TERMINAL_CAPABILITIES

    def __init__(self, app):
        self.app = app

    async def run(self):
        await asyncio.Event().wait()

    def list_agents(self):
        return self.app.context.personas.list_names()

    def show_activity(self, chat, activity):
        pass

    def report_disk_full(self, chat):
        pass

    def has_visible_text(self, chat):
        return True

    async def download_attachment(self, attachment, target_path):
        raise NotImplementedError(f"HeadlessChannel cannot download attachment {attachment.name!r}")

    async def create_topic(self, chat, title):
        return None


class AppClient:
    """The owner's chat with the default agent."""

    def __init__(self, app):
        self.app = app
        self.chat = app.store.chats.get_or_create(TERMINAL_CHANNEL, 0, 0, OWNER_TENANT)
        self.last_reply_time = 0.0

    @property
    def conversation(self):
        return self.app.store.conversations.get_or_create_active(self.chat.id, OWNER_TENANT, DEFAULT_AGENT)

    def get_context(self):
        return self.app.context.system_prompts.preview_context(self.conversation)

    def seed_history(self, exchanges):
        """Append `exchanges`, which are pairs of user text and assistant text, without calling the model."""
        store = self.app.store
        conversation = self.conversation
        segment_id = self.app.context.system_prompts.ensure_first_segment(conversation.id).segment_id
        metadata = MessageMetadata(segment_id=segment_id)
        with store.db.begin_transaction():
            for user_text, assistant_text in exchanges:
                store.messages.append_message(conversation, "user", user_text)
                store.messages.append_message(
                    conversation, "assistant", assistant_text, speaker=DEFAULT_AGENT, metadata=metadata
                )

    async def send_and_wait(self, text):
        """Send a message or command, wait until it is processed, and return the text of the last reply."""
        store = self.app.store
        kind = "command" if COMMAND_PATTERN.fullmatch(text) else "message"
        store.inbox.add(self.chat.id, InboundMessage(kind, text, time.time(), is_from_owner=True))
        await self.wait_until_inbox_empty()
        self.last_reply_time = time.perf_counter()
        reply_text = ""
        while outbound := store.outbox.get_next(self.chat.id):
            reply_text = outbound.text
            store.outbox.delete(outbound)
        return reply_text

    async def wait_until_inbox_empty(self):
        while self.app.store.inbox.count_open_items():
            await asyncio.sleep(0.001)

    async def wait_for_background_tasks(self):
        while self.app.background.scheduler.tasks:
            await asyncio.sleep(0.005)

    async def run_background_tasks(self):
        """Run the conversation's due background work, such as a compaction, to completion."""
        self.app.background.scheduler.restart_task(self.conversation.id)
        await self.wait_for_background_tasks()


@asynccontextmanager
async def run_app(app, channel):
    """Run `app` with `channel` for the duration of the block."""
    app_task = asyncio.create_task(app.run(Service(run=partial(app.dispatcher.run_channel, channel))))
    try:
        yield
    finally:
        app_task.cancel()
        with suppress(asyncio.CancelledError):
            await app_task


@asynccontextmanager
async def open_app_client(home_directory, model_backend=None, **settings):
    """Run an application and yield its client. If `model_backend` is None, `settings` select the model."""
    app = App(Settings(home=home_directory, timezone=ZoneInfo("UTC"), **settings), model=model_backend)
    async with run_app(app, HeadlessChannel(app)):
        client = AppClient(app)
        await app.context.window_limits.wait_until_ready(lambda _: None)
        yield client
