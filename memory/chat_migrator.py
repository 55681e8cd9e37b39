"""Migration of chats after the configured bots change. A chat belongs to one bot, so its contents must move."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

from memory.repositories.chats import Chat
from memory.store import Store

type AgentsByChannel = Mapping[str, Sequence[str]]


def migrate_chats(store: Store, agents_by_channel: AgentsByChannel, address: int | None = None) -> None:
    """Move the contents of all chats, or of those with `address`, to the channels that now serve their agents.

    Restoring the earlier configuration moves everything back.
    """
    chats = store.chats.list_remote_chats(address)
    store.chats.retired_channels |= {chat.channel for chat in chats} - agents_by_channel.keys()
    migrator = ChatMigrator(store, agents_by_channel, {(chat.channel, chat.address) for chat in chats})
    with store.db.begin_transaction():
        for chat in chats:
            migrator.migrate_chat(chat)
    store.notify_queue_listeners()


class ChatMigrator:
    """Moves a chat's queues, schedules and conversations to the channels that now serve its agents."""

    def __init__(self, store: Store, agents_by_channel: AgentsByChannel, contacts: set[tuple[str, int]]) -> None:
        """`contacts` has a (channel, address) pair for every chat that existed before the migration."""
        self._store = store
        self._db = store.db
        self._agents_by_channel = agents_by_channel
        self._contacts = contacts

    def migrate_chat(self, chat: Chat) -> None:
        """Move the contents of `chat`. Message links are not moved, because message ids are specific to a bot."""
        sql = "SELECT agent FROM conversations WHERE chat = ? AND origin IS NULL ORDER BY head DESC"
        agents = self._db.fetch_column(sql, chat.id)
        if chat.channel not in self._agents_by_channel:
            default_agent = chat.agent or next(iter(agents), "")
            # Even an empty chat gets a target, so that its user can still receive alerts.
            self._get_or_create_target_chat(chat, default_agent)
            self._move_inbox(chat, default_agent)
            self._move_outbox(chat, default_agent)
        agents += self._db.fetch_column("SELECT agent FROM schedules WHERE chat = ? AND due IS NOT NULL", chat.id)
        for agent in dict.fromkeys(agents):
            target_chat = self._get_or_create_target_chat(chat, agent)
            if target_chat.id != chat.id:
                sql = "UPDATE schedules SET chat = ? WHERE chat = ? AND agent = ?"
                self._db.execute(sql, target_chat.id, chat.id, agent)
                self._move_conversations(chat, target_chat, agent)

    def _get_or_create_target_chat(self, chat: Chat, agent: str) -> Chat:
        """Return the chat in which `agent` continues.

        A bot cannot start a chat, so a bot that already has one with the address is preferred to the agent's own.
        """
        agents_by_channel = self._agents_by_channel
        if agent in agents_by_channel.get(chat.channel, ()):
            return chat
        channels = sorted(
            agents_by_channel, key=lambda channel: (agent not in agents_by_channel[channel], channel != chat.channel)
        )
        channel = next((channel for channel in channels if (channel, chat.address) in self._contacts), channels[0])
        target_chat = self._store.chats.get_or_create(channel, chat.address, chat.topic_id, chat.tenant)
        is_new_contact = (channel, chat.address) not in self._contacts
        if chat.agent == agent and agent in agents_by_channel[channel] and is_new_contact:
            self._store.chats.set_agent(target_chat, agent)
        return target_chat

    def _move_inbox(self, chat: Chat, default_agent: str) -> None:
        inbox = self._store.inbox
        for item in inbox.list_open_items(chat.id):
            inbound = item.inbound
            if inbound.kind == "relay":  # Every bot in the group has its own copy of a relay.
                inbox.finish_item(item.id)
                continue
            if inbound.kind == "edit" and item.stage == "intake":  # The target chat has no link to the original.
                inbound = replace(inbound, kind="heard", context_text="Edits an earlier message to read")
            agent = next(iter(inbound.agents or inbound.caller_agents), default_agent)
            agents = inbound.agents or ((agent,) if agent else ())
            inbox.update_inbound(item.id, replace(inbound, source_id="", reply_to_source_id="", agents=agents))
            self._db.update_row("inbox", item.id, chat=self._get_or_create_target_chat(chat, agent).id)
        # The buttons of open approval requests belong to the old bot. Deleting the rows makes the requests repeat.
        self._db.execute("DELETE FROM calls WHERE chat = ? AND state = 'asked'", chat.id)

    def _move_outbox(self, chat: Chat, default_agent: str) -> None:
        sql = "SELECT o.id, m.agent FROM outbox o LEFT JOIN messages m ON m.id = o.message WHERE o.chat = ?"
        for outbox_id, agent in self._db.execute(sql, chat.id).fetchall():
            target_chat = self._get_or_create_target_chat(chat, agent or default_agent)
            self._db.update_row("outbox", outbox_id, chat=target_chat.id, reply_to="")

    def _move_conversations(self, chat: Chat, target_chat: Chat, agent: str) -> None:
        """Move the agent's conversations that have no pending reply. An active one in the target stays active."""
        open_items = self._store.inbox.list_open_items(chat.id)
        pending_ids = {conversation_id for item in open_items for conversation_id in item.pending_conversation_ids}
        sql = "SELECT 1 FROM conversations WHERE chat = ? AND agent = ? AND active"
        target_has_active = self._db.fetch_value(sql, target_chat.id, agent)
        sql = "SELECT id, active FROM conversations WHERE chat = ? AND agent = ? AND origin IS NULL"
        for conversation_id, was_active in self._db.execute(sql, chat.id, agent).fetchall():
            if conversation_id not in pending_ids:
                is_active = was_active and not target_has_active
                self._db.update_row("conversations", conversation_id, chat=target_chat.id, active=is_active)
