"""Chats, the tenant that each belongs to, and the links from channel message ids to stored messages."""

from dataclasses import dataclass
from typing import Annotated

from memory.database import Database
from runtime.serialization import StoredAs

OWNER_TENANT = "owner"  # The tenant of the owner's private chats and of local channels.


def is_group_tenant(tenant: str) -> bool:
    return tenant.startswith("group")


@dataclass(frozen=True, kw_only=True)
class ChannelCapabilities:
    """The properties of a channel that change how its chats are handled."""

    # Only the owner can reach a local channel. Its chats need no authorization, get no alerts and never migrate.
    is_local: bool = False
    # The client sends a long paste or an album as several messages, which are joined on ingestion.
    splits_messages: bool = False


@dataclass(frozen=True)
class Chat:
    id: int
    channel: Annotated[str, StoredAs("door")]
    address: int  # The channel's id of the user or group.
    topic_id: Annotated[int, StoredAs("topic")]
    tenant: Annotated[str, StoredAs("audience")]  # OWNER_TENANT, "user<id>" or "group<original id>".
    agent: str  # The agent selected with /agent, or empty for the channel's default.

    @property
    def is_group(self) -> bool:
        return is_group_tenant(self.tenant)


class ChatRepository:
    def __init__(self, db: Database) -> None:
        self._db = db
        self._capabilities_by_channel: dict[str, ChannelCapabilities] = {}
        self.retired_channels: set[str] = set()  # The channels of bots that are no longer configured.

    def declare_channel(self, channel: str, capabilities: ChannelCapabilities) -> None:
        """Record the capabilities of `channel`, which also apply while it is not running."""
        self._capabilities_by_channel[channel] = capabilities

    def is_local(self, chat: Chat) -> bool:
        """Return whether the channel of `chat` was declared as local."""
        capabilities = self._capabilities_by_channel.get(chat.channel)
        return capabilities is not None and capabilities.is_local

    def get_or_create(self, channel: str, address: int, topic_id: int, tenant: str) -> Chat:
        sql = "SELECT * FROM chats WHERE door = ? AND address = ? AND topic = ?"
        if chat := self._db.fetch_one(Chat, sql, channel, address, topic_id):
            return chat
        return self.get(self._db.insert_row("chats", door=channel, address=address, topic=topic_id, audience=tenant))

    def get(self, chat_id: int) -> Chat:
        return self._db.fetch_all(Chat, "SELECT * FROM chats WHERE id = ?", chat_id)[0]

    def list_for_tenant(self, tenant: str) -> list[Chat]:
        return self._db.fetch_all(Chat, "SELECT * FROM chats WHERE audience = ? ORDER BY id", tenant)

    def list_remote_chats(self, address: int | None = None) -> list[Chat]:
        """Return the chats of all channels that are not local, optionally only those with `address`."""
        sql = "SELECT * FROM chats WHERE address = coalesce(?, address) ORDER BY id"
        return [chat for chat in self._db.fetch_all(Chat, sql, address) if not self.is_local(chat)]

    def set_agent(self, chat: Chat, agent: str) -> None:
        self._db.update_row("chats", chat.id, agent=agent)

    def link_message(self, chat_id: int, source_id: str, message_id: int) -> None:
        """Record that the channel's message `source_id` is stored as `message_id`."""
        self._db.execute("INSERT OR IGNORE INTO links VALUES (?, ?, ?)", chat_id, source_id, message_id)

    def copy_links(self, original_message_id: int, copy_message_id: int) -> None:
        sql = "INSERT INTO links SELECT chat, source_id, ? FROM links WHERE message = ?"
        self._db.execute(sql, copy_message_id, original_message_id)

    def list_linked_message_ids(self, chat_id: int, source_id: str) -> list[int]:
        """Return the stored messages for the channel's message `source_id`. In a group, each agent has a copy."""
        return self._db.fetch_column("SELECT message FROM links WHERE chat = ? AND source_id = ?", chat_id, source_id)

    def list_placeholders(self, channel: str) -> list[tuple[int, int]]:
        """Return the address and id of each placeholder for a reply, so that they can be deleted after a crash."""
        return [(address, message_id) for address, message_id in self._db.get_state(f"placeholders:{channel}", [])]

    def set_placeholders(self, channel: str, placeholders: list[tuple[int, int]]) -> None:
        self._db.set_state(f"placeholders:{channel}", placeholders)
