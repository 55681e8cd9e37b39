"""Determines which bot a command is for, and which agents a group message addresses."""

import re
from collections.abc import Callable

from telegram import Message

from agents.context.mentions import find_addressed_names, find_mentioned_names
from bot.channels.telegram.message_parser import extract_markdown, format_source_id, get_reply_target
from memory.repositories.chats import Chat
from memory.repositories.inbox import COMMAND_PATTERN
from memory.store import Store

ADDRESSED_COMMAND_PATTERN = re.compile(r"(/\w+)@(\w+)(.*)", re.DOTALL | re.ASCII)


def parse_command(message: Message) -> tuple[str, str]:
    """Return the command text without its @username suffix, and that username in lower case.

    Both are empty if `message` is not a command or was forwarded.
    """
    text = message.text or ""
    username = ""
    if match := ADDRESSED_COMMAND_PATTERN.fullmatch(text):
        text = match[1] + match[3]
        username = match[2].lower()
    if message.forward_origin or not COMMAND_PATTERN.fullmatch(text):
        return "", ""
    return text, username


class MessageRouter:
    """Resolves the addressees of the messages that one bot receives."""

    def __init__(self, store: Store, bot_id: str, username: str, list_agents: Callable[[], list[str]]) -> None:
        self._store = store
        self._bot_id = bot_id
        self._username = username.lower()
        self._list_agents = list_agents

    def is_command_for_other_bot(self, message: Message) -> bool:
        """Return whether `message` is a command that names another bot, or names none and replies to another bot."""
        command, username = parse_command(message)
        if not command:
            return False
        if username:
            return username != self._username
        target = get_reply_target(message)
        return bool(target and target.from_user and target.from_user.is_bot and not self._is_reply_to_bot(message))

    def is_addressed_to_bot(self, message: Message) -> bool:
        command, _ = parse_command(message)
        return bool(
            command or self._is_reply_to_bot(message) or self._mentions_bot(message) or self._find_named_agents(message)
        )

    def get_addressed_agents(self, message: Message, chat: Chat) -> tuple[str, ...]:
        """Return the agents that `message` replies to or names, or the chat's agent if it addresses only the bot."""
        bot_agents = self._list_agents()
        addressed_agents = [agent for agent in self.get_reply_target_agents(message, chat) if agent in bot_agents]
        addressed_agents += self._find_named_agents(message)
        if not addressed_agents and (self._is_reply_to_bot(message) or self._mentions_bot(message)):
            addressed_agents = [chat.agent if chat.agent in bot_agents else bot_agents[0]]
        return tuple(dict.fromkeys(addressed_agents))

    def get_reply_target_agents(self, message: Message, chat: Chat) -> tuple[str, ...]:
        """Return the agents that wrote the message that `message` replies to, if it was sent through this bot."""
        target = get_reply_target(message)
        if not target:
            return ()
        message_ids = self._store.chats.list_linked_message_ids(chat.id, format_source_id(message.chat_id, target.id))
        linked_messages = self._store.messages.get_many(chat.tenant, message_ids)
        return tuple({linked_message.agent for linked_message in linked_messages if linked_message.role == "assistant"})

    def _is_reply_to_bot(self, message: Message) -> bool:
        target = get_reply_target(message)
        return bool(target and target.from_user and str(target.from_user.id) == self._bot_id)

    def _mentions_bot(self, message: Message) -> bool:
        if find_mentioned_names(_get_authored_text(message), [f"@{self._username}"]):
            return True
        mentioned_users = (entity.user for entity in message.entities or message.caption_entities)
        return any(user and str(user.id) == self._bot_id for user in mentioned_users)

    def _find_named_agents(self, message: Message) -> list[str]:
        """Return the agents addressed by name. If the bot is mentioned, an agent's name counts anywhere in the text."""
        text = _get_authored_text(message)
        if addressed_agents := find_addressed_names(text, self._list_agents()):
            return addressed_agents
        return find_mentioned_names(text, self._list_agents()) if self._mentions_bot(message) else []


def _get_authored_text(message: Message) -> str:
    """Return the text that the sender wrote, which is empty for a forwarded message."""
    if message.forward_origin:
        return ""
    return message.text or message.caption or extract_markdown(message)
