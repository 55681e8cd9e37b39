"""The title and the current summary of each conversation."""

from collections.abc import Sequence
from dataclasses import astuple, dataclass
from typing import Annotated

from knowledge.sql import IN_JSON_ARRAY
from memory.database import Database
from runtime.serialization import StoredAs


@dataclass(frozen=True)
class Summary:
    """A row of the `summaries` table. The field order must match the column order."""

    conversation_id: Annotated[int, StoredAs("conversation")]
    title: str = ""
    # Whether the user chose the title.
    has_custom_title: Annotated[bool, StoredAs("named")] = False
    # The summary, including the user's corrections.
    text: str = ""
    # The summary as the model generated it.
    generated_text: Annotated[str, StoredAs("written")] = ""
    # The newest message that was in context when the summary was generated.
    last_summarized_id: Annotated[int, StoredAs("covers")] = 0
    # The memo that contains a searchable copy.
    memo_id: Annotated[int, StoredAs("memo")] = 0
    # Whether the next fact extraction must also update the summary.
    is_due: Annotated[bool, StoredAs("due")] = False


@dataclass(frozen=True)
class ConversationOverview:
    """The fields that describe a conversation in a list of conversations."""

    id: int
    agent: str
    is_thread: bool
    title: str
    has_custom_title: Annotated[bool, StoredAs("named")]
    summary: str
    # The first 200 characters of the first user message.
    first_message_text: Annotated[str, StoredAs("opening")]
    last_used_at: Annotated[float | None, StoredAs("last_used")]


class SummaryRepository:
    def __init__(self, db: Database) -> None:
        self._db = db

    def get(self, conversation_id: int) -> Summary:
        """Return the conversation's summary, or an empty `Summary` if none is stored."""
        summary = self._db.fetch_one(Summary, "SELECT * FROM summaries WHERE conversation = ?", conversation_id)
        return summary or Summary(conversation_id)

    def save_summary(self, summary: Summary) -> None:
        self._db.execute("REPLACE INTO summaries VALUES (?, ?, ?, ?, ?, ?, ?, ?)", *astuple(summary))

    def set_due(self, conversation_id: int, is_due: bool) -> None:
        sql = "INSERT INTO summaries (conversation, due) VALUES (?1, ?2) ON CONFLICT DO UPDATE SET due = ?2"
        self._db.execute(sql, conversation_id, is_due)

    def list_due_conversation_ids(self) -> list[int]:
        return self._db.fetch_column("SELECT conversation FROM summaries WHERE due")

    def list_without_memo(self) -> list[Summary]:
        sql = (
            "SELECT * FROM summaries WHERE title || text != '' AND NOT EXISTS (SELECT 1 FROM messages WHERE id = memo)"
        )
        return self._db.fetch_all(Summary, sql)

    def delete(self, conversation_ids: Sequence[int]) -> None:
        self._db.execute(f"DELETE FROM summaries WHERE conversation {IN_JSON_ARRAY}", conversation_ids)

    def list_overviews(self, tenant: str, *, include_imports: bool = False) -> list[ConversationOverview]:
        """Return the tenant's chat conversations that have a custom title or a user message, most recently used first.

        `include_imports` adds imported conversations that have not been resumed. There may be thousands of them, which
        makes the query too slow to run during a turn.
        """
        from_clause = "FROM messages WHERE messages.conversation = conversations.id AND role = 'user'"
        sql = f"""SELECT id, agent, main != 0 AS is_thread, coalesce(title, '') AS title,
                  coalesce(named, 0) AS named, coalesce(text, '') AS summary,
                  coalesce((SELECT substr(text, 1, 200) {from_clause} ORDER BY id LIMIT 1), '') AS opening,
                  (SELECT created {from_clause} ORDER BY id DESC LIMIT 1) AS last_used
                  FROM conversations LEFT JOIN summaries ON conversation = id
                  WHERE audience = ? AND origin IS NULL
                  AND (summaries.named OR (window OR ? AND imported NOTNULL) AND last_used)
                  ORDER BY last_used DESC NULLS FIRST, id DESC"""
        return self._db.fetch_all(ConversationOverview, sql, tenant, include_imports)
