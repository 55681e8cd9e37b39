"""Classification of Telegram updates into inbox items. Nothing from an unauthorized chat is stored."""

import sqlite3
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

import structlog
from telegram import CallbackQuery, ChatMemberUpdated, Message, Update

from bot.channels.telegram import message_parser
from bot.channels.telegram.routing import MessageRouter, parse_command
from memory.repositories.chats import OWNER_TENANT, Chat
from memory.repositories.inbox import COMMAND_PATTERN, InboundMessage
from memory.repositories.users import INVITATION_CODE_PATTERN, UserRepository
from memory.store import Store

FALLBACK_MESSAGE_FIELDS = (
    "message_id",
    "date",
    "edit_date",
    "chat",
    "from",
    "sender_chat",
    "text",
    "rich_message",
    "forward_origin",
)
TOPIC_FIELDS = ("message_thread_id", "is_topic_message")
PRIVATE_BOT_MESSAGE = "This bot is private. If its owner has invited you, send the code. Your Telegram id is {user_id}."
INVALID_CODE_MESSAGE = "That code is wrong or has expired: ask for a new one."
ACCESS_REQUEST_MESSAGE = (
    "{name} spoke to an agent in “{group}” and got no answer, not being admitted. "
    "Once admitted, they can talk to the agents there and in private. I will not ask about them again."
)
UNAUTHORIZED_BUTTON_MESSAGE = "Only people whom the owner has admitted can use this button."
MAX_CALLBACK_DATA_BYTES = 64


@dataclass(frozen=True)
class DirectReply:
    """A reply that bypasses the outbox because it needs no record: to a stranger, or to a callback query.

    It also reports a full disk, when the outbox cannot be written.
    """

    text: str
    recipient_id: int = 0
    topic_id: int = 0
    callback_query_id: str = ""  # If this is set, the reply answers the query and `recipient_id` is unused.


@dataclass(kw_only=True)
class UpdateHandler:
    store: Store
    users: UserRepository
    channel: str
    router: MessageRouter
    record_contact: Callable[[int], None]  # It receives the address of every authorized chat that sends an update.
    get_chat_by_draft_id: Callable[[int], Chat | None]
    serves_default_agent: Callable[[], bool]

    def handle_updates(self, updates: list[dict[str, Any]]) -> list[DirectReply]:
        """Commit a batch of updates. An invalid update is logged and skipped; only a database error is raised."""
        replies = []
        with self.store.db.begin_transaction():
            for update in updates:
                try:
                    replies.append(self._handle_update(_parse_update(update)))
                except sqlite3.Error:
                    raise
                except Exception:
                    structlog.get_logger().exception("update_unreadable", bot_id=self.channel)
        return [reply for reply in replies if reply]

    def list_waiting_chats(self, updates: list[dict[str, Any]]) -> list[tuple[int, int]]:
        """Return the address and topic id of each authorized chat in `updates` with an authorized sender.

        Nothing is written, and an invalid update is skipped.
        """
        waiting_chats = []
        for raw_update in updates:
            with suppress(TypeError, KeyError, ValueError, AttributeError):
                update = _parse_update(raw_update)
                message = update.effective_message
                sender = update.effective_user
                if not (message and sender and self.users.get_user_tenant(sender.id)):
                    continue
                if self.users.get_tenant_by_address(message.chat_id):
                    waiting_chats.append((message.chat_id, message_parser.get_topic_id(message)))
        return waiting_chats

    def _handle_update(self, update: Update) -> DirectReply | None:
        if update.callback_query:
            return self._handle_callback_query(update.callback_query)
        if update.my_chat_member:
            self._handle_membership_change(update.my_chat_member)
        elif stop_event := update.api_kwargs.get("stopped_message_generation"):
            self._handle_stop_button(int(stop_event["draft_id"]), stop_event["chat"]["id"])
        elif message := update.edited_message:
            self._handle_edit(message, update.update_id)
        elif message := update.message:
            if message_parser.is_service_message(message):
                self._handle_group_migration(message)
            elif message.chat.type == "private":
                return self._handle_private_message(message)
            else:
                self._handle_group_message(message)
        return None

    def _handle_private_message(self, message: Message) -> DirectReply | None:
        if not self.users.get_user_tenant(message.chat_id):
            return self._handle_unauthorized_message(message)
        if not self.router.is_command_for_other_bot(message):
            self._enqueue_inbound(message, self._build_inbound(message), self._build_idempotency_key(message))
        return None

    def _handle_unauthorized_message(self, message: Message) -> DirectReply | None:
        """Redeem an invitation code. Apart from a wrong code and /start, any other message is ignored."""
        text = (message.text or "").strip()
        user_id = message.chat_id
        code = text.removeprefix("/start").strip()
        if self.users.redeem_invitation(code, user_id, message.chat.full_name or ""):
            start_command = replace(self._build_inbound(message), kind="command", text="/start")
            self._enqueue_inbound(message, start_command, self._build_idempotency_key(message))
        elif INVITATION_CODE_PATTERN.fullmatch(code):
            return DirectReply(INVALID_CODE_MESSAGE, recipient_id=user_id)
        elif code != text:
            return DirectReply(PRIVATE_BOT_MESSAGE.format(user_id=user_id), recipient_id=user_id)
        return None

    def _handle_group_message(self, message: Message) -> None:
        if self.router.is_command_for_other_bot(message):
            return
        inbound = self._build_inbound(message)
        key = self._build_idempotency_key(message)
        is_authorized = bool(self.users.get_user_tenant(inbound.user_id))
        if is_authorized and self.router.is_addressed_to_bot(message):
            self.users.authorize_group(message.chat_id, inbound.user_id)
        chat = self._resolve_chat(message.chat_id, message_parser.get_topic_id(message))
        if chat is None:
            return
        if is_authorized and inbound.kind == "command":
            inbound = replace(inbound, agents=self.router.get_reply_target_agents(message, chat))
            _, target_username = parse_command(message)
            if not target_username:
                key = _build_cross_bot_key(message, inbound)
        else:
            agents = self.router.get_addressed_agents(message, chat)
            if agents and not is_authorized:
                agents = ()
                self._send_access_request(inbound, message.chat.title or "a group")
            inbound = replace(inbound, kind="message" if agents else "heard", agents=agents)
        self.store.inbox.add(chat.id, inbound, key)

    def _send_access_request(self, inbound: InboundMessage, group_title: str) -> None:
        """Ask the owner, once per user, to authorize the sender of `inbound`.

        The owner need not be a member of the group, so the request contains none of the message's text.
        """
        store = self.store
        owner_id = self.users.owner_id
        state_key = f"offered admission {inbound.user_id}"
        if not (inbound.user_id and owner_id and self.users.get_user_tenant(owner_id)) or store.db.get_state(state_key):
            return
        owner_chats = [
            chat
            for chat in store.chats.list_for_tenant(OWNER_TENANT)
            if not store.chats.is_local(chat) and chat.channel not in store.chats.retired_channels
        ]
        if owner_chats:
            owner_chat = min(owner_chats, key=lambda chat: chat.topic_id)
        elif self.serves_default_agent():
            owner_chat = store.chats.get_or_create(self.channel, owner_id, 0, OWNER_TENANT)
        else:
            return  # A bot cannot start a chat, and the owner may never write to this one.
        name = " ".join(inbound.speaker.split())
        command = f"/people admit {inbound.user_id} {name}"
        callback_data = command.encode(errors="replace")[:MAX_CALLBACK_DATA_BYTES].decode(errors="ignore")
        store.db.set_state(state_key, True)
        text = ACCESS_REQUEST_MESSAGE.format(name=name, group=group_title)
        store.outbox.add(owner_chat.id, text, buttons=[(f"Admit {name}", callback_data)])

    def _handle_edit(self, message: Message, update_id: int) -> None:
        # A live location arrives as a stream of edits without text. An edited command is not run again.
        if not message_parser.extract_markdown(message) or parse_command(message)[0]:
            return
        inbound = replace(self._build_inbound(message), kind="edit", attachments=(), album_id="")
        key = f"{self._build_idempotency_key(message)}:edit:{inbound.sent_at:.0f}:{update_id}"
        self._enqueue_inbound(message, inbound, key)

    def _handle_callback_query(self, query: CallbackQuery) -> DirectReply:
        """Enqueue the command that a pressed button carries as its data."""
        user = query.from_user
        message = query.message
        tenant = self.users.get_user_tenant(user.id)
        if not (tenant and message and query.data and COMMAND_PATTERN.fullmatch(query.data)):
            return DirectReply(UNAUTHORIZED_BUTTON_MESSAGE, callback_query_id=query.id)
        if message.chat.id < 0:
            self.users.authorize_group(message.chat.id, user.id)
        topic_id = message_parser.get_topic_id(message) if isinstance(message, Message) else 0
        if chat := self._resolve_chat(message.chat.id, topic_id):
            command = InboundMessage(
                "command", query.data, self.store.clock(), user.full_name, user.id, tenant == OWNER_TENANT
            )
            self.store.inbox.add(chat.id, command, f"{self.channel}:press:{query.id}")
        return DirectReply("", callback_query_id=query.id)

    def _handle_stop_button(self, draft_id: int, user_id: int) -> None:
        """Enqueue /stop if `draft_id` is still the chat's draft, so that a late press does not stop the next turn.

        The update has no sender. Only private chats have drafts, so the chat's id is the user's.
        """
        chat = self.get_chat_by_draft_id(draft_id)
        if chat and chat.address == user_id:
            command = InboundMessage(
                "command", "/stop", self.store.clock(), user_id=user_id, is_from_owner=chat.tenant == OWNER_TENANT
            )
            self.store.inbox.add(chat.id, command, f"{self.channel}:stop:{user_id}:{draft_id}")

    def _handle_membership_change(self, change: ChatMemberUpdated) -> None:
        """Authorize and greet a group to which an authorized user has added the bot."""
        non_member_statuses = ("left", "kicked")
        was_member = change.old_chat_member.status not in non_member_statuses
        is_member = change.new_chat_member.status not in non_member_statuses
        if was_member or not is_member or change.chat.type not in ("group", "supergroup"):
            return
        user_id = change.from_user.id
        self.users.authorize_group(change.chat.id, user_id)
        chat = self._resolve_chat(change.chat.id, 0)
        if chat and self.users.get_user_tenant(user_id):
            command = InboundMessage("command", "/start", change.date.timestamp(), user_id=user_id)
            self.store.inbox.add(chat.id, command, f"{self.channel}:{chat.address}:added:{command.sent_at:.0f}")

    def _handle_group_migration(self, message: Message) -> None:
        if message.migrate_to_chat_id or message.migrate_from_chat_id:
            old_address = message.migrate_from_chat_id or message.chat_id
            new_address = message.migrate_to_chat_id or message.chat_id
            self.users.migrate_group(old_address, new_address)

    def _build_inbound(self, message: Message) -> InboundMessage:
        inbound = message_parser.parse_message(message, lambda user_id: bool(self.users.get_user_tenant(user_id)))
        inbound = replace(inbound, is_from_owner=self.users.get_user_tenant(inbound.user_id) == OWNER_TENANT)
        command_text, _ = parse_command(message)
        return replace(inbound, kind="command", text=command_text) if command_text else inbound

    def _enqueue_inbound(self, message: Message, inbound: InboundMessage, key: str) -> None:
        if chat := self._resolve_chat(message.chat_id, message_parser.get_topic_id(message)):
            self.store.inbox.add(chat.id, inbound, key)

    def _resolve_chat(self, address: int, topic_id: int) -> Chat | None:
        """Return the chat and record the contact, or return None if `address` is not authorized."""
        tenant = self.users.get_tenant_by_address(address)
        if tenant is None:
            return None
        chat = self.store.chats.get_or_create(self.channel, self.users.get_current_address(address), topic_id, tenant)
        self.record_contact(chat.address)
        return chat

    def _build_idempotency_key(self, message: Message) -> str:
        """Return a key from the message's id. The update's id is unsuitable, because Telegram may reuse it."""
        return f"{self.channel}:{message.chat_id}:{message.id}"


def _parse_update(update: dict[str, Any]) -> Update:
    try:
        return Update.de_json(update)
    except TypeError, KeyError, ValueError, AttributeError:
        # The Bot API changes before python-telegram-bot does, so parse the message again with only the basic fields.
        update_type = "message" if "message" in update else "edited_message"
        message = update[update_type]
        basic_fields = {name: message[name] for name in FALLBACK_MESSAGE_FIELDS + TOPIC_FIELDS if name in message}
        basic_fields["caption"] = message.get("caption")
        return Update.de_json({"update_id": update["update_id"], update_type: basic_fields})


def _build_cross_bot_key(message: Message, inbound: InboundMessage) -> str:
    """Return an idempotency key that is equal for all bots that receive a command without a username.

    Only in a supergroup do all bots see the same message id.
    """
    if message.chat.type == "supergroup":
        return f"{message.chat_id}:{message.id}"
    command_name = inbound.text.split()[0]
    return f"{message.chat_id}:{inbound.user_id}:{inbound.sent_at:.0f}:{command_name}:{len(inbound.text)}"
