"""Queries that prevent an import from duplicating a message or restoring an erased one."""

from collections.abc import Sequence
from typing import Literal

from memory.database import Database
from memory.erasure.plan import REDACTED_TEXT
from memory.repositories.conversations import Conversation, ConversationRepository

# The condition `source_id != ''` lets SQLite use the partial index `messages_by_source`.
SOURCE_CONDITION_SQL = "conversation IN (SELECT value FROM json_each(?1)) AND source_id = ?2 AND source_id != ''"


class ImportRepository:
    def __init__(self, db: Database) -> None:
        self._db = db

    def list_conversations(self, tenant: str, agent: str, import_key: str) -> list[Conversation]:
        """Return the conversations that contain parts of the external conversation `import_key`, oldest first."""
        sql = "SELECT * FROM conversations WHERE imported = ? AND +audience = ? AND +agent = ? ORDER BY id"
        return self._db.fetch_all(Conversation, sql, import_key, tenant, agent)

    def create_conversation(self, tenant: str, agent: str, import_key: str) -> Conversation:
        """Create a regular conversation that belongs to no chat until it is resumed."""
        conversation_id = self._db.insert_row(
            "conversations", chat=0, audience=tenant, agent=agent, imported=import_key
        )
        return ConversationRepository(self._db).get(conversation_id)

    def list_copy_ids(self, tenant: str, column: Literal["imported", "origin"], key: str) -> list[int]:
        """Return every agent's conversations whose `column` is `key` and that have a stored or an erased message."""
        tenant_column = "+audience" if column == "imported" else "audience"  # This selects the narrower index.
        sql = f"""SELECT id FROM conversations WHERE {column} = ? AND {tenant_column} = ?
                  AND (head != 0 OR EXISTS (SELECT 1 FROM forgotten_imports WHERE conversation = conversations.id))
                  ORDER BY id"""
        return self._db.fetch_column(sql, key, tenant)

    def is_erased(self, conversation_ids: Sequence[int], source_id: str) -> bool:
        """Return whether /forget has deleted or redacted the message `source_id` in any of `conversation_ids`."""
        sql = f"""SELECT 1 FROM forgotten_imports WHERE {SOURCE_CONDITION_SQL}
                  UNION ALL SELECT 1 FROM messages WHERE {SOURCE_CONDITION_SQL} AND text = ?3"""
        return bool(self._db.fetch_column(sql, list(conversation_ids), source_id, REDACTED_TEXT))

    def list_message_ids(self, conversation_ids: Sequence[int], source_id: str) -> list[int]:
        """Return the ids of the messages in `conversation_ids` that were imported as `source_id`."""
        sql = f"SELECT id FROM messages WHERE {SOURCE_CONDITION_SQL}"
        return self._db.fetch_column(sql, list(conversation_ids), source_id)

    def list_last_question_ids(self, conversation: Conversation) -> list[int]:
        """Return a list with the id of the conversation's last user message, or an empty list if it has none."""
        sql = "SELECT id FROM messages WHERE conversation = ? AND role = 'user' ORDER BY id DESC LIMIT 1"
        return self._db.fetch_column(sql, conversation.id)
