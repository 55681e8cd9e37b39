"""The channel of one Telegram bot."""

import asyncio
import os
import shutil
import sqlite3
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

from telegram import File
from telegram.error import BadRequest, InvalidToken, TelegramError

from agents.channel import DISK_FULL_MESSAGE, Activity
from bot.channels.telegram.api import BotApiClient
from bot.channels.telegram.poller import UpdatePoller
from bot.channels.telegram.previews import PreviewManager
from bot.channels.telegram.routing import MessageRouter
from bot.channels.telegram.sender import OutboxSender
from bot.channels.telegram.update_handler import DirectReply, UpdateHandler
from knowledge.parsers.formats import MAX_FILE_BYTES, MEGABYTE
from memory.database import is_disk_full_error
from memory.repositories.chats import ChannelCapabilities, Chat
from memory.repositories.inbox import Attachment
from memory.repositories.users import UserRepository
from memory.store import Store
from runtime.errors import ConfigurationError, UserError
from runtime.tasks import run_until_first_completed

MAX_QUEUED_DIRECT_REPLIES = 100
MAX_TOPIC_NAME_CHARS = 64
MAX_DOWNLOAD_ATTEMPTS = 3
DISK_FULL_RESET_SECONDS = 900  # After this long without a failed write, a chat is notified of the next one again.


class TelegramChannel:
    capabilities = ChannelCapabilities(splits_messages=True)

    def __init__(
        self,
        api: BotApiClient,
        store: Store,
        users: UserRepository,
        *,
        list_agents: Callable[[], list[str]],
        command_menu: Sequence[tuple[str, str]],
        report_error: Callable[[str], None],
        on_first_contact: Callable[[int], None] = lambda _: None,
        serves_default_agent: Callable[[], bool] = lambda: True,
    ) -> None:
        """Create a channel that owns `api`.

        `report_error` receives the message of a polling error, or an empty string when polling succeeds.
        `on_first_contact` receives each address the first time that this bot hears from it after a start.
        """
        self.name = api.bot_id
        self._api = api
        self._store = store
        self._users = users
        self._list_agents = list_agents
        self._command_menu = command_menu
        self._report_error = report_error
        self._on_first_contact = on_first_contact
        self._serves_default_agent = serves_default_agent
        self._contacted_addresses: set[int] = set()
        self._last_write_failure_times: dict[tuple[int, int], float] = {}  # The key is an address and a topic id.
        self._sender = OutboxSender(api, store, users, list_agents)
        self._previews = PreviewManager(api, store)
        self._direct_replies: asyncio.Queue[DirectReply] = asyncio.Queue(MAX_QUEUED_DIRECT_REPLIES)

    async def run(self) -> None:
        """Poll and send until cancelled. Raise InvalidToken if Telegram rejects the bot's token."""
        try:
            await run_until_first_completed(
                self._poll_updates(), self._sender.run(), self._previews.run(), self._send_direct_replies()
            )
        finally:
            await self._api.close()

    def list_agents(self) -> list[str]:
        return self._list_agents()

    def show_activity(self, chat: Chat, activity: Activity | None) -> None:
        self._previews.set_activity(chat, activity)

    def report_disk_full(self, chat: Chat) -> None:
        self._send_disk_full_notice(self._users.get_current_address(chat.address), chat.topic_id)

    def has_visible_text(self, chat: Chat) -> bool:
        return self._previews.has_visible_text(chat)

    async def download_attachment(self, attachment: Attachment, target_path: Path) -> None:
        if attachment.size_bytes > MAX_FILE_BYTES:
            max_megabytes = MAX_FILE_BYTES // MEGABYTE
            raise UserError(f"{attachment.name} is over the {max_megabytes} MB that Pinyon takes: send it in parts.")
        # Telegram's server refuses files over 20 MB and a self-hosted one need not, so the server decides.
        try:
            await self._api.call_with_retries(partial(self._download_file, attachment, target_path))
        except TelegramError as error:
            if "too big" in error.message.lower():
                raise UserError(
                    f"{attachment.name} is over the 20 MB that Telegram lets a bot fetch: "
                    "send it in parts, or add it with `pinyon ingest`."
                ) from None
            raise UserError(f"Telegram would not hand over {attachment.name}: please send it again.") from None

    async def create_topic(self, chat: Chat, title: str) -> int | None:
        topic_name = " ".join(title.split())[:MAX_TOPIC_NAME_CHARS] or "Thread"
        try:
            topic = await self._api.bot.create_forum_topic(chat.address, topic_name)
        except TelegramError:  # There is no retry, because each lost response would leave an empty topic.
            return None
        return topic.message_thread_id

    async def _download_file(self, attachment: Attachment, target_path: Path) -> None:
        bot = self._api.bot
        # A self-hosted server responds only when it has the whole file, so the timeout grows by a second per megabyte.
        timeout_seconds = self._api.timing.request_timeout_seconds + attachment.size_bytes / MEGABYTE
        file = await bot.get_file(attachment.file_id, read_timeout=timeout_seconds)
        # With --local, such a server returns an absolute path on its own disk.
        server_path = (file.file_path or "").removeprefix(f"{bot.base_file_url}/")
        is_local_path = server_path.startswith("/")
        if is_local_path and os.access(server_path, os.R_OK):
            await asyncio.to_thread(shutil.copyfile, server_path, target_path)
            return
        try:
            content = await _download_complete_content(file)
        except InvalidToken, PermissionError:  # python-telegram-bot raises InvalidToken for HTTP 404.
            if not is_local_path:
                raise
            raise ConfigurationError(
                f"The Bot API server keeps {attachment.name} in a folder that Pinyon cannot read: "
                "make the server's --dir readable here under the same path, and send it again."
            ) from None
        await asyncio.to_thread(target_path.write_bytes, content)

    def _send_disk_full_notice(self, address: int, topic_id: int) -> None:
        """Record a failed write for the chat, and notify the chat if it is the first of a series."""
        now = self._store.clock()
        last_failure_time = self._last_write_failure_times.get((address, topic_id))
        self._last_write_failure_times[address, topic_id] = now
        if last_failure_time is None or now - last_failure_time > DISK_FULL_RESET_SECONDS:
            self._enqueue_direct_reply(DirectReply(DISK_FULL_MESSAGE, recipient_id=address, topic_id=topic_id))

    def _enqueue_direct_reply(self, reply: DirectReply) -> None:
        with suppress(asyncio.QueueFull):
            self._direct_replies.put_nowait(reply)

    def _record_contact(self, address: int) -> None:
        if address not in self._contacted_addresses:
            self._contacted_addresses.add(address)
            self._on_first_contact(address)
        self._sender.mark_reachable(address)

    async def _poll_updates(self) -> None:
        poller = UpdatePoller(self._api, self._report_error)
        update_handler = UpdateHandler(
            store=self._store,
            users=self._users,
            channel=self.name,
            router=MessageRouter(self._store, self.name, await poller.fetch_username(), self._list_agents),
            record_contact=self._record_contact,
            get_chat_by_draft_id=self._previews.get_chat_by_draft_id,
            serves_default_agent=self._serves_default_agent,
        )

        def handle_updates(updates: list[dict[str, Any]]) -> None:
            try:
                replies = update_handler.handle_updates(updates)
            except sqlite3.Error as error:
                if is_disk_full_error(error):
                    for address, topic_id in update_handler.list_waiting_chats(updates):
                        self._send_disk_full_notice(address, topic_id)
                raise
            for reply in replies:
                self._enqueue_direct_reply(reply)

        await poller.run(handle_updates)

    async def _send_direct_replies(self) -> None:
        """Set the command menu, then send direct replies serially, so that strangers cannot exhaust the rate limit."""
        bot = self._api.bot
        with suppress(TelegramError):
            await self._api.call_with_retries(partial(bot.set_my_commands, self._command_menu))
        while reply := await self._direct_replies.get():
            with suppress(TelegramError):
                if reply.callback_query_id:
                    await bot.answer_callback_query(reply.callback_query_id, reply.text or None)
                else:
                    await bot.send_message(reply.recipient_id, reply.text, message_thread_id=reply.topic_id or None)
                    await asyncio.sleep(self._api.timing.initial_retry_delay_seconds)


async def _download_complete_content(file: File) -> bytearray:
    """Download `file`, and retry if the body is truncated, which HTTP cannot detect without a Content-Length.

    Raises:
        BadRequest: If every attempt is truncated. It is not retried, so a wrong `file_size` cannot block the chat.
    """
    for _ in range(MAX_DOWNLOAD_ATTEMPTS):
        content = await file.download_as_bytearray()
        if len(content) >= (file.file_size or 0):
            return content
    raise BadRequest(f"Expected {file.file_size} bytes, got {len(content)}")
