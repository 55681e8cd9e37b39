"""The interface between the agents and a channel. Messages themselves pass through the inbox and the outbox."""

from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Protocol

from memory.repositories.chats import ChannelCapabilities, Chat
from memory.repositories.inbox import Attachment
from runtime.serialization import StoredAs

DISK_FULL_MESSAGE = (
    "The disk of the computer that I run on is full or cannot be written, so I cannot answer now. "
    "I will go on by myself once there is space. Unless that takes over a day, you need not send anything again."
)


@dataclass(frozen=True)
class Activity:
    """The progress of a running turn. With both fields empty, it stands for a typing indicator."""

    partial_text: Annotated[str, StoredAs("draft")] = ""  # The reply so far, as Markdown.
    status: str = ""  # The cause of a delay, as text for the user.


class Channel(Protocol):
    """A transport through which users write: one Telegram bot, or the terminal."""

    name: str  # The value of `Chat.channel` for its chats.
    capabilities: ChannelCapabilities

    async def run(self) -> None:
        """Exchange messages until cancelled, and then release the channel's resources.

        `Dispatcher.run_channel` calls this, and processes the channel's inbox items only until it returns.
        """

    def list_agents(self) -> list[str]:
        """Return the names of the agents that answer on this channel, with the default agent first."""

    def show_activity(self, chat: Chat, activity: Activity | None) -> None:
        """Display `activity`, or clear it if it is None. This is called for every token, so it must not block."""

    def report_disk_full(self, chat: Chat) -> None:
        """Show `DISK_FULL_MESSAGE` without using the outbox. Every retry calls this, but one message is enough."""

    def has_visible_text(self, chat: Chat) -> bool:
        """Return whether the user can already see part of the reply in progress."""

    async def download_attachment(self, attachment: Attachment, target_path: Path) -> None:
        """Download `attachment`, retrying through network outages. Raise ActionableError if it is unavailable."""

    async def create_topic(self, chat: Chat, title: str) -> int | None:
        """Create a topic beside `chat` and return its id, or return None if the chat has no topics."""
