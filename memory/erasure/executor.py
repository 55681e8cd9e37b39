"""Application of an erasure plan to the database, in short idempotent transactions."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from itertools import batched

from knowledge.sql import IN_JSON_ARRAY
from memory.erasure.plan import REDACTED_TEXT, ErasurePlan
from memory.repositories.messages import StoredMessage
from memory.repositories.provenance import ANY_MESSAGE, TableName
from memory.store import Store
from memory.summary_text import strip_sentences

MESSAGE_POINTER_COLUMNS = (
    ("messages", "parent"),
    ("conversations", "head"),
    ("conversations", "branch"),
    ("checkpoints", "head"),
)
BATCH_SIZE = 100
TENANT_CHATS_SQL = "chat IN (SELECT id FROM chats WHERE audience = ?)"


class ErasureExecutor:
    """Deletes and redacts the database rows that an `ErasurePlan` lists."""

    def __init__(
        self, store: Store, plan: ErasurePlan, remove_from_index: Callable[[list[StoredMessage]], None]
    ) -> None:
        self._store = store
        self._db = store.db
        self._plan = plan
        self._tenant = plan.tenant
        self._remove_from_index = remove_from_index

    def iter_steps(self) -> Iterator[None]:
        """Apply the plan, yielding between transactions so that the caller can run other work."""
        plan = self._plan
        with self._db.begin_transaction():
            self._delete_derived_rows()
        for update_message, message_ids in (
            (self._redact_message, plan.redacted_message_ids),
            (self._remove_quote, plan.quoting_message_ids),
            (self._remove_citations, plan.citing_message_ids),
        ):
            for batch in batched(message_ids, BATCH_SIZE, strict=False):
                with self._db.begin_transaction():
                    for message in self._store.messages.get_many(self._tenant, batch):
                        update_message(message)
                yield
        for conversation_id, sentences in plan.summary_sentences.items():
            with self._db.begin_transaction():
                self._remove_summary_sentences(conversation_id, set(sentences))
            yield
        for message_id_batch in self._iter_message_id_batches():
            with self._db.begin_transaction():
                self._delete_messages(self._store.messages.get_many(self._tenant, message_id_batch))
            yield
        with self._db.begin_transaction():
            self._delete_unsent_listings()
            self._reset_empty_conversations()

    def _delete_derived_rows(self) -> None:
        """Delete the plan's rows in every table except `messages`."""
        db = self._db
        row_ids = self._plan.row_ids
        tables: tuple[TableName, ...] = ("notes", "facts", "schedules", "files", "edits")
        if self._plan.is_entire_tenant:
            row_ids = {
                table: db.fetch_column(f"SELECT id FROM {table} WHERE audience = ?", self._tenant) for table in tables
            }
            row_ids["outbox"] = db.fetch_column(f"SELECT id FROM outbox WHERE {TENANT_CHATS_SQL}", self._tenant)
            inbox_sql = f"SELECT id FROM inbox JOIN sources USING (id) WHERE kind = 'inbox' AND {TENANT_CHATS_SQL}"
            row_ids["inbox"] = db.fetch_column(inbox_sql, self._tenant)
            db.execute("DELETE FROM checkpoints WHERE audience = ?", self._tenant)
            self._store.file_ids.delete_all_shares(self._tenant)
            db.execute("DELETE FROM file_ids WHERE audience = ?", self._tenant)
        # If an erased fact was itself replaced, its predecessors point to its successor and so remain outdated.
        successor_sql = "SELECT successor FROM facts WHERE id = ?1 AND state = 'replaced'"
        for fact_id in sorted(row_ids.get("facts", ()), reverse=True):
            db.execute(
                f"UPDATE facts SET successor = coalesce(({successor_sql}), successor) WHERE successor = ?1", fact_id
            )
        for table in (*tables, "outbox"):
            db.execute(f"DELETE FROM {table} WHERE id {IN_JSON_ARRAY}", row_ids.get(table, []))
        for table in tables:
            self._store.provenance.delete(table, row_ids.get(table, []))
        for item_id in row_ids.get("inbox", ()):
            self._store.inbox.finish_item(item_id)
        db.execute(f"DELETE FROM checkpoints WHERE id {IN_JSON_ARRAY}", self._plan.checkpoint_ids)
        self._delete_unsent_listings()

    def _delete_unsent_listings(self) -> None:
        """Delete the tenant's outbox rows whose source is `ANY_MESSAGE`, because they may contain erased text."""
        listings_sql = "SELECT id FROM sources WHERE kind = 'outbox' AND source_kind = ? AND source = ?"
        self._db.execute(
            f"DELETE FROM outbox WHERE {TENANT_CHATS_SQL} AND id IN ({listings_sql})", self._tenant, *ANY_MESSAGE
        )

    def _redact_message(self, message: StoredMessage) -> None:
        self._remove_from_index([message])
        tool_calls = tuple(replace(call, arguments={}, error="") for call in message.metadata.tool_calls)
        metadata = replace(message.metadata, tool_calls=tool_calls, cited_files=())
        text = REDACTED_TEXT if message.text else ""
        self._db.update_row("messages", message.id, text=text, context="", details=metadata.to_dict(), searchable=False)

    def _remove_quote(self, message: StoredMessage) -> None:
        metadata = replace(message.metadata, quote_length=0)
        context_text = message.context_text[len(message.quote) :].lstrip(". ")
        self._db.update_row("messages", message.id, context=context_text, details=metadata.to_dict())

    def _remove_citations(self, message: StoredMessage) -> None:
        metadata = replace(message.metadata, cited_files=())
        self._db.update_row("messages", message.id, details=metadata.to_dict())

    def _remove_summary_sentences(self, conversation_id: int, sentences: set[str]) -> None:
        """Remove `sentences` from the conversation's segment summaries and from its summary edit messages."""
        for segment in self._store.conversations.list_segments(conversation_id):
            self._db.update_row("windows", segment.id, summary=strip_sentences(segment.summary, sentences))
        for edit in self._store.messages.list_summary_edits(self._store.conversations.get(conversation_id)):
            summary = strip_sentences(edit.metadata.prompt_part_text, sentences)
            text = edit.text.replace(edit.metadata.prompt_part_text, summary)
            metadata = replace(edit.metadata, prompt_part_text=summary)
            self._db.update_row("messages", edit.id, text=text, details=metadata.to_dict())

    def _iter_message_id_batches(self) -> Iterator[Sequence[int]]:
        """Yield the ids of the messages to delete, newest first.

        In that order a message is seldom re-parented just before it is deleted itself.
        """
        if self._plan.is_entire_tenant:
            latest_sql = "SELECT id FROM messages WHERE conversation = ? ORDER BY id DESC LIMIT ?"
            for conversation in reversed(self._store.conversations.list_for_tenant(self._tenant)):
                while batch := self._db.fetch_column(latest_sql, conversation.id, BATCH_SIZE):
                    yield batch
            return
        # Prompt update messages are deleted too, since they only duplicate what the next system prompt is built from.
        updates_sql = """SELECT id FROM messages WHERE audience = ? AND role IN ('note', 'memo')
                 AND json_extract(details, '$.part') IN ('standing', 'profile', 'recent')"""
        message_ids = {*self._plan.row_ids.get("messages", ()), *self._db.fetch_column(updates_sql, self._tenant)}
        yield from batched(sorted(message_ids, reverse=True), BATCH_SIZE, strict=False)

    def _delete_messages(self, messages: list[StoredMessage]) -> None:
        """Delete `messages` (oldest first), and redirect each pointer to them to the nearest surviving ancestor."""
        db = self._db
        message_ids = [message.id for message in messages]
        self._remove_from_index(messages)
        ancestor_ids: dict[int, int] = {}
        for message in messages:
            ancestor_ids[message.id] = ancestor_ids.get(message.parent_id, message.parent_id)
        db.execute(f"DELETE FROM messages WHERE id {IN_JSON_ARRAY}", message_ids)
        db.execute(f"UPDATE checkpoints SET note = 0 WHERE note {IN_JSON_ARRAY}", message_ids)
        for table, column in MESSAGE_POINTER_COLUMNS:
            pointers_sql = f"SELECT id, {column} FROM {table} WHERE {column} {IN_JSON_ARRAY}"
            for row_id, deleted_id in db.execute(pointers_sql, message_ids).fetchall():
                db.update_row(table, row_id, **{column: ancestor_ids[deleted_id]})
        for table in ("links", "calls", "unreviewed"):
            db.execute(f"DELETE FROM {table} WHERE message {IN_JSON_ARRAY}", message_ids)
        self._store.provenance.delete("messages", message_ids)

    def _reset_empty_conversations(self) -> None:
        for conversation in self._store.conversations.list_for_tenant(self._tenant):
            if self._plan.is_entire_tenant:
                self._db.execute("UPDATE windows SET summary = '' WHERE conversation = ?", conversation.id)
                self._db.execute("DELETE FROM forgotten_imports WHERE conversation = ?", conversation.id)
            if conversation.segment_id and not conversation.head_id:
                self._store.conversations.update(conversation, segment_id=0, next_segment_id=0)
