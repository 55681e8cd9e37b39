"""The input and the result of a command handler."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from zoneinfo import ZoneInfo

from agents.channel import Channel
from agents.dispatch.agent_access import AgentAccess
from agents.dispatch.ingestor import get_addressed_agents
from bot.commands.deps import CommandDeps
from memory.repositories.chats import OWNER_TENANT, Chat
from memory.repositories.conversations import Conversation
from memory.repositories.inbox import InboxItem
from memory.repositories.messages import StoredMessage
from memory.repositories.outbox import Button
from memory.repositories.provenance import RowRef
from runtime.errors import UserError

MAX_INTEGER_DIGITS = 18  # Any number of this length fits a 64-bit SQLite integer.


@dataclass(frozen=True)
class CommandResult:
    """The reply to a command. A handler may return a string instead of a result that has only `text`."""

    text: str = ""
    buttons: Sequence[Button] = ()
    is_markdown: bool = False
    filename: str = ""  # If this is set, `text` is sent as a file.
    sources: Sequence[RowRef] = ()  # These are the rows that `text` quotes.
    pending_conversation_id: int = 0  # If this is set, the last message of that conversation is answered next.

    @property
    def pending_conversation_ids(self) -> list[int]:
        return [self.pending_conversation_id] if self.pending_conversation_id else []


@dataclass(frozen=True)
class CommandContext:
    """One invocation of a command, with its inbox item, its chat and its dependencies."""

    deps: CommandDeps
    item: InboxItem
    chat: Chat
    channel: Channel
    argument: str  # This is all the text after the command name.
    is_urgent: Callable[[InboxItem], bool]  # An urgent item is a command that does not wait for this one.

    @property
    def agent(self) -> str:
        """The name of the agent that the command addresses."""
        return get_addressed_agents(self.item.inbound, self.chat, self.channel)[0]

    @property
    def agent_access(self) -> AgentAccess:
        """The agents that the sender of the command may use."""
        user_id = self.item.inbound.user_id
        is_owner = self.deps.memory.users.is_owner(self.chat, user_id)
        return AgentAccess(self.deps.context.personas, self.channel.list_agents, user_id, is_owner)

    @property
    def conversation(self) -> Conversation:
        """The agent's active conversation in the chat. Each access reads it from the store, or creates it."""
        return self.deps.store.conversations.get_or_create_active(self.chat.id, self.chat.tenant, self.agent)

    @property
    def timezone(self) -> ZoneInfo:
        return self.deps.core.get_timezone(self.chat.tenant)

    @property
    def reply_targets(self) -> list[StoredMessage]:
        """The stored messages for the chat message that the command replies to."""
        store = self.deps.store
        message_ids = store.chats.list_linked_message_ids(self.chat.id, self.item.inbound.reply_to_source_id)
        return store.messages.get_many(self.chat.tenant, message_ids)

    def get_last_message(self) -> StoredMessage | None:
        """Return the conversation's latest answer or user message, excluding reminders."""
        for message in self.deps.store.messages.iter_branch_reversed(self.chat.tenant, self.conversation.head_id):
            if message.is_answer or (message.role == "user" and not message.is_reminder):
                return message
        return None

    def get_display_path(self, path: Path) -> Path:
        """Return `path` for the owner. Other tenants get a relative path, which hides the location of the home."""
        return path if self.chat.tenant == OWNER_TENANT else path.relative_to(self.deps.home.root)

    def require_owner(self) -> None:
        """Raise UserError unless the owner sent the command."""
        if not self.item.inbound.is_from_owner:
            raise UserError("Only the owner can do that.")


def parse_integer(text: str, usage: str) -> int:
    """Return `text` as a non-negative integer, or raise a UserError that shows `usage`."""
    if not (text.isascii() and text.isdecimal() and len(text) <= MAX_INTEGER_DIGITS):
        raise UserError(f"That needs a number: {usage}.")
    return int(text)
