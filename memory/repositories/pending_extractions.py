"""The queue of user-authored messages that await fact extraction.

Recent messages are processed in the context of their conversation. The backlog is processed when the system is idle.
"""

from collections.abc import Sequence

from knowledge.sql import IN_JSON_ARRAY
from memory.database import Database
from memory.repositories.conversations import Conversation

# The sentinel enqueue time that marks a message as part of the backlog.
BACKLOG_TIMESTAMP = 0


class PendingExtractionRepository:
    def __init__(self, db: Database) -> None:
        self._db = db

    def add(self, conversation: Conversation, message_id: int, now: float) -> None:
        """Enqueue a message. It goes to the backlog if `conversation` has an origin, and so is never active."""
        enqueued_at = BACKLOG_TIMESTAMP if conversation.origin else now
        sql = "INSERT INTO unreviewed VALUES (?, ?, ?, ?)"
        self._db.execute(sql, message_id, conversation.tenant, conversation.id, enqueued_at)

    def get_enqueue_times(self, conversation_id: int) -> dict[int, float]:
        """Return the enqueue times of the conversation's messages by message id, excluding the backlog."""
        sql = "SELECT message, since FROM unreviewed WHERE conversation = ? AND since != 0 ORDER BY +message"
        return dict(self._db.execute(sql, conversation_id).fetchall())

    def get_latest_enqueue_times(self) -> dict[int, float]:
        """Return the latest enqueue time by conversation id, excluding the backlog."""
        sql = "SELECT conversation, max(since) FROM unreviewed WHERE since != 0 GROUP BY conversation"
        return dict(self._db.execute(sql).fetchall())

    def list_backlog_ids(self, tenant: str, limit: int) -> list[int]:
        """Return up to `limit` message ids from the tenant's backlog, newest first."""
        sql = "SELECT message FROM unreviewed WHERE audience = ? AND since = 0 ORDER BY message DESC LIMIT ?"
        return self._db.fetch_column(sql, tenant, limit)

    def move_to_backlog(self, message_ids: Sequence[int]) -> None:
        sql = f"UPDATE unreviewed SET since = ? WHERE message {IN_JSON_ARRAY}"
        self._db.execute(sql, BACKLOG_TIMESTAMP, message_ids)

    def delete(self, message_ids: Sequence[int]) -> None:
        self._db.execute(f"DELETE FROM unreviewed WHERE message {IN_JSON_ARRAY}", message_ids)
