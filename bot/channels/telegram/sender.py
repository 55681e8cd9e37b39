"""Delivers the outbox to Telegram.

Each chat is drained in order by its own task, and each fragment is marked as sent as soon as Telegram accepts it.
"""

import asyncio
import sqlite3
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any

import structlog
from telegram import InlineKeyboardButton, InlineKeyboardMarkup, InputFile, Message, ReplyParameters
from telegram.error import BadRequest, ChatMigrated, Forbidden

from bot.channels.telegram.api import NO_LINK_PREVIEW, BotApiClient
from bot.channels.telegram.fragments import build_entities, build_fragments, prepend_speaker, strip_styles
from bot.channels.telegram.markdown_renderer import StyledText
from bot.channels.telegram.message_parser import format_source_id, parse_message_id
from memory.repositories.chats import Chat
from memory.repositories.outbox import Button, OutboundMessage
from memory.repositories.users import UserRepository
from memory.store import Store
from runtime.errors import PinyonError

MAX_UPLOAD_BYTES = 49_000_000  # Telegram's limit is 50 MB.
UPLOAD_TIMEOUT_SECONDS = 120
MAX_BURST_FRAGMENTS = 3  # Telegram tolerates a short burst, so this many fragments are sent without a delay.
MAX_KEYBOARD_ROW_CHARS = 30  # This many characters of button labels fit across a phone screen.
CHAT_UNREACHABLE_ERROR_SUBSTRINGS = ("chat not found", "can't initiate conversation", "bot is not a member")
TOPIC_ERROR_SUBSTRINGS = ("thread", "topic")

type Fragment = StyledText | InputFile


class DeliveryCancelledError(PinyonError):
    """While a message was waiting to be sent, /forget deleted it or its chat lost authorization."""


class ChatUnreachableError(PinyonError):
    """The user has never sent a message to this bot, or the bot is not a member of the group."""


class OutboxSender:
    def __init__(
        self, api: BotApiClient, store: Store, users: UserRepository, list_agents: Callable[[], list[str]]
    ) -> None:
        self._api = api
        self._store = store
        self._users = users
        self._list_agents = list_agents
        self._draining_chat_ids: set[int] = set()
        self._unreachable_addresses: set[int] = set()

    def mark_reachable(self, address: int) -> None:
        """Resume delivery to `address` if it was suspended by a `ChatUnreachableError`."""
        if address in self._unreachable_addresses:
            self._unreachable_addresses.remove(address)
            self._store.notify_queue_listeners()

    async def run(self) -> None:
        """Deliver the outbox messages of this bot's chats, until cancelled."""
        async with asyncio.TaskGroup() as task_group:

            def start_draining(chat_id: int) -> None:
                if chat_id in self._draining_chat_ids:
                    return
                if self._store.chats.get(chat_id).channel == self._api.bot_id:
                    self._draining_chat_ids.add(chat_id)
                    task_group.create_task(self._drain_chat(chat_id))

            self._store.outbox.listeners.append(start_draining)
            try:
                for chat_id in self._store.outbox.list_pending_chat_ids():
                    start_draining(chat_id)
                await asyncio.Event().wait()
            finally:
                self._store.outbox.listeners.remove(start_draining)

    async def _drain_chat(self, chat_id: int) -> None:
        retry_delays = self._api.timing.iter_retry_delays()
        while outbound := self._get_next_message(chat_id):
            try:
                await self._deliver_message(outbound)
            except DeliveryCancelledError:
                continue
            except ChatUnreachableError:
                self._unreachable_addresses.add(self._store.chats.get(chat_id).address)
                break
            except Exception:  # The message stays in the outbox for a retry, and other chats are unaffected.
                structlog.get_logger().exception("delivery_failed", chat_id=chat_id)
                await asyncio.sleep(next(retry_delays))
        self._draining_chat_ids.remove(chat_id)

    def _get_next_message(self, chat_id: int) -> OutboundMessage | None:
        if not self._users.is_authorized(self._store.chats.get(chat_id)):
            return None
        return self._store.outbox.get_next(chat_id)

    async def _deliver_message(self, outbound: OutboundMessage) -> None:
        """Send the remaining fragments of `outbound`. Delete it from the outbox if it is empty or undeliverable."""
        chat = self._store.chats.get(outbound.chat_id)
        outbox = self._store.outbox
        fragments = await self._split_message(chat, outbound)
        for index in range(outbound.sent_fragment_count, len(fragments)):
            if index >= MAX_BURST_FRAGMENTS:
                await asyncio.sleep(self._api.timing.get_send_interval_seconds(chat.is_group))
            is_last = index == len(fragments) - 1
            fragment_outbound = replace(
                outbound,
                buttons=outbound.buttons if is_last else (),
                reply_to_source_id="" if index else outbound.reply_to_source_id,
            )
            sent_message = await self._send_with_fallbacks(chat, fragments[index], fragment_outbound)
            if not sent_message:
                break
            source_id = format_source_id(sent_message.chat_id, sent_message.id)
            await self._write_with_retries(partial(outbox.mark_fragment_sent, outbound, source_id, is_last=is_last))
            if is_last:
                return
        await self._write_with_retries(partial(outbox.delete, outbound))

    async def _split_message(self, chat: Chat, outbound: OutboundMessage) -> Sequence[Fragment]:
        """Return the file parts or text fragments of `outbound`. If its file is unreadable, fall back to its text."""
        if outbound.file_path:
            with suppress(OSError):
                data = await asyncio.to_thread((self._store.db.path.parent / outbound.file_path).read_bytes)
                return _split_file(outbound.filename, data)
        elif outbound.filename:
            return _split_file(outbound.filename, outbound.text.encode())
        speaker = self._get_speaker(chat, outbound)
        fragments = await build_fragments(outbound.text, is_markdown=outbound.is_markdown)
        return [prepend_speaker(fragment, speaker) for fragment in fragments]

    def _get_speaker(self, chat: Chat, outbound: OutboundMessage) -> str:
        """Return the agent name to show above a reply in a group whose bot has several agents, and otherwise ""."""
        if not (chat.is_group and outbound.message_id and len(self._list_agents()) > 1):
            return ""
        message = self._store.messages.get(chat.tenant, outbound.message_id)
        if (
            message
            and message.role == "assistant"
            and not self._is_default_and_only_addressed_agent(message.agent, chat)
        ):
            return message.agent
        return ""

    def _is_default_and_only_addressed_agent(self, agent: str, chat: Chat) -> bool:
        """Return whether `agent` is the bot's first agent and no other agent has been addressed in the group."""
        conversations = self._store.conversations.list_for_tenant(chat.tenant)
        addressed_agents = {conversation.agent for conversation in conversations if conversation.segment_id}
        return addressed_agents | {agent} == set(self._list_agents()[:1])

    async def _send_with_fallbacks(self, chat: Chat, fragment: Fragment, outbound: OutboundMessage) -> Message | None:
        """Send `fragment`, dropping in turn the topic, the styles, and the buttons and reply if Telegram rejects it.

        Return None if Telegram rejects even the plain form, as it does when the user has blocked the bot.

        Raises:
            ChatUnreachableError: If the bot cannot write to the chat yet.
        """
        address = self._users.get_current_address(chat.address)
        topic_id = chat.topic_id
        while True:
            send_request = partial(self._send_fragment, address, topic_id, fragment, outbound)
            try:
                return await self._api.call_with_retries(send_request, address)
            except ChatMigrated as error:
                self._users.migrate_group(address, error.new_chat_id)
                address = error.new_chat_id
            except (BadRequest, Forbidden) as error:
                description = error.message.lower()
                if any(substring in description for substring in CHAT_UNREACHABLE_ERROR_SUBSTRINGS):
                    raise ChatUnreachableError from None
                if topic_id and any(substring in description for substring in TOPIC_ERROR_SUBSTRINGS):
                    topic_id = 0  # The main chat has the same members as the topic, so this discloses nothing.
                elif isinstance(fragment, StyledText) and fragment.spans:
                    fragment = strip_styles(fragment)
                elif outbound.buttons or outbound.reply_to_source_id:
                    outbound = replace(outbound, buttons=(), reply_to_source_id="")
                else:
                    structlog.get_logger().warning("message_undeliverable", chat_id=chat.id, error=type(error).__name__)
                    return None

    async def _send_fragment(
        self, address: int, topic_id: int, fragment: Fragment, outbound: OutboundMessage
    ) -> Message:
        """Make one attempt to send `fragment`.

        Raises:
            DeliveryCancelledError: If `outbound` is no longer the next message to deliver to its chat.
        """
        next_outbound = self._get_next_message(outbound.chat_id)
        if next_outbound is None or next_outbound.id != outbound.id:
            raise DeliveryCancelledError
        is_group = address < 0
        reply_to_id = parse_message_id(address, outbound.reply_to_source_id) if is_group else None
        options: dict[str, Any] = {
            "message_thread_id": topic_id or None,
            "disable_notification": bool(outbound.is_silent) or None,
            "reply_markup": _build_keyboard(outbound.buttons),
            "reply_parameters": ReplyParameters(reply_to_id, allow_sending_without_reply=True) if reply_to_id else None,
        }
        if isinstance(fragment, InputFile):
            return await self._api.bot.send_document(
                address, fragment, read_timeout=UPLOAD_TIMEOUT_SECONDS, write_timeout=UPLOAD_TIMEOUT_SECONDS, **options
            )
        entities = build_entities(fragment) or None
        return await self._api.bot.send_message(
            address, fragment.text, entities=entities, link_preview_options=NO_LINK_PREVIEW, **options
        )

    async def _write_with_retries(self, write_to_database: Callable[[], None]) -> None:
        """Retry a failed write, as on a full disk. Retrying the whole delivery would resend the fragment each time."""
        retry_delays = self._api.timing.iter_retry_delays()
        while True:
            try:
                write_to_database()
            except sqlite3.OperationalError:
                await asyncio.sleep(next(retry_delays))
            else:
                return


def _split_file(filename: str, data: bytes) -> list[InputFile]:
    """Return `data` as one upload, or as parts with the suffixes .001, .002, ... if it exceeds `MAX_UPLOAD_BYTES`."""
    if len(data) <= MAX_UPLOAD_BYTES:
        return [InputFile(data or b"\n", filename)]  # Telegram rejects an empty file.
    return [
        InputFile(data[start : start + MAX_UPLOAD_BYTES], f"{filename}.{part_number:03}")
        for part_number, start in enumerate(range(0, len(data), MAX_UPLOAD_BYTES), start=1)
    ]


def _build_keyboard(buttons: Sequence[Button]) -> InlineKeyboardMarkup | None:
    if not buttons:
        return None
    keyboard_buttons = [InlineKeyboardButton(label, callback_data=command) for label, command in buttons]
    if sum(len(button.text) for button in keyboard_buttons) <= MAX_KEYBOARD_ROW_CHARS:
        return InlineKeyboardMarkup.from_row(keyboard_buttons)
    return InlineKeyboardMarkup.from_column(keyboard_buttons)
