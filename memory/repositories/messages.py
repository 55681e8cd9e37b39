"""The message tree. Every query that returns messages is restricted to one tenant.

In the SQL, a unary `+` before a column prevents SQLite from choosing an index on that column.
"""

import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import batched
from typing import Annotated, Literal, TypedDict, Unpack

from knowledge.sql import IN_JSON_ARRAY
from memory.database import Database
from memory.repositories.conversations import Conversation
from memory.repositories.message_metadata import EMPTY_METADATA, MessageMetadata
from memory.repositories.pending_extractions import PendingExtractionRepository
from memory.repositories.provenance import Provenance, RowRef
from memory.repositories.timezones import TimezoneRepository
from runtime.serialization import StoredAs, deserialize_record, get_stored_keys

PAGE_SIZE = 500
BRANCH_PAGE_SIZE = 100
# SQLite treats a negative LIMIT as unlimited.
NO_LIMIT = -1

# Selects the id of a message and the ids of its ancestors. The parameters are (head_id, after_id, limit).
ANCESTORS_SQL = """WITH RECURSIVE walk(step) AS (
              SELECT ? UNION ALL SELECT parent FROM messages JOIN walk ON id = step WHERE parent > ? LIMIT ?
          ) SELECT step FROM walk"""

MessageRole = Literal[
    "user",
    "assistant",
    "tool",
    # A message from Pinyon to the model: a system prompt update, such as a new pin, or the content of a file.
    "note",
    # A searchable message outside the tree: a checkpoint or image description, a summary copy or a retired fact.
    "memo",
]


@dataclass(frozen=True)
class StoredMessage:
    """A row of the `messages` table. `engine.model.ModelMessage` is the form that is sent to the model."""

    id: int
    parent_id: Annotated[int, StoredAs("parent")]
    conversation_id: Annotated[int, StoredAs("conversation")]
    tenant: Annotated[str, StoredAs("audience")]
    agent: str
    role: MessageRole
    text: str
    created_at: Annotated[float, StoredAs("created")]
    speaker: str
    # For an imported message, its id in the source program.
    source_id: str
    # A textual description of the message's reply target, quote, forward origin or attachments.
    context_text: Annotated[str, StoredAs("context")]
    # The message of which this one is an edited version.
    edited_message_id: Annotated[int, StoredAs("corrects")]
    metadata: Annotated[MessageMetadata, StoredAs("details")]
    is_searchable: Annotated[bool, StoredAs("searchable")]
    # Whether /undo, /retry or /restore has removed the message from the current branch.
    is_abandoned: Annotated[bool, StoredAs("abandoned")]

    @property
    def is_question(self) -> bool:
        """Whether this is a user message that requires an answer."""
        return self.role == "user" and not self.metadata.is_passive

    @property
    def is_answer(self) -> bool:
        """Whether this is the assistant message that ends a turn."""
        return self.role == "assistant" and not self.metadata.tool_calls

    @property
    def is_from_user(self) -> bool:
        """Whether a user sent the message, as opposed to a relay, a scheduled run or a message between agents."""
        return self.role == "user" and not self.metadata.is_generated

    @property
    def is_reminder(self) -> bool:
        return self.metadata.is_generated and self.metadata.is_passive and not self.metadata.is_relay

    @property
    def is_scheduled_task(self) -> bool:
        """Whether this starts a scheduled run. Every other generated question names its speaker."""
        return self.is_question and self.metadata.is_generated and not self.metadata.is_speaker_shown

    @property
    def is_trusted(self) -> bool:
        """The trust label of `text`: whether an authorized user typed or dictated it.

        The label never covers `context_text`, files or images.
        """
        return _is_trusted(self.role, self.metadata)

    @property
    def quote(self) -> str:
        """The prefix of `context_text` that quotes the message to which this one replies."""
        return self.context_text[: self.metadata.quote_length]

    @property
    def is_context_only(self) -> bool:
        """Whether the message is input to the model that requires no answer."""
        return self.role in ("user", "note") and not self.is_question


def get_last_questions(messages_newest_first: Iterable[StoredMessage]) -> list[StoredMessage]:
    """Return the questions that the latest turn answers, oldest first."""
    questions: list[StoredMessage] = []
    for message in messages_newest_first:
        if questions and message.is_answer:
            # This answer ends the previous turn, so the latest turn's first question has been erased.
            break
        if message.is_question:
            questions.insert(0, message)
            if not message.metadata.is_continuation:
                break
    return questions


def _is_trusted(role: MessageRole, metadata: MessageMetadata) -> bool:
    return role == "user" and not (metadata.is_generated or metadata.is_third_party)


class OptionalMessageFields(TypedDict, total=False):
    """The fields of `StoredMessage` that can be omitted when a message is inserted."""

    created_at: Annotated[float, StoredAs("created")]
    speaker: str
    source_id: str
    context_text: Annotated[str, StoredAs("context")]
    edited_message_id: Annotated[int, StoredAs("corrects")]
    metadata: Annotated[MessageMetadata, StoredAs("details")]
    is_searchable: Annotated[bool, StoredAs("searchable")]


class MessageRepository:
    def __init__(
        self,
        db: Database,
        provenance: Provenance,
        timezones: TimezoneRepository,
        pending_extractions: PendingExtractionRepository,
        clock: Callable[[], float],
    ) -> None:
        self._db = db
        self._provenance = provenance
        self._pending_extractions = pending_extractions
        self._timezones = timezones
        self._clock = clock
        # Listeners are called after each insert, possibly inside a transaction, so they must only schedule work.
        self.listeners: list[Callable[[], None]] = []

    def append_message(
        self,
        conversation: Conversation,
        role: MessageRole,
        text: str,
        *,
        sources: Sequence[RowRef] = (),
        **optional_fields: Unpack[OptionalMessageFields],
    ) -> int:
        """Insert a child of the conversation's current head, make it the head, and return its id.

        The message is recorded as derived from `sources`. User-authored text is queued for fact extraction.
        """
        with self._db.begin_transaction():
            head_id = self._db.fetch_value("SELECT head FROM conversations WHERE id = ?", conversation.id)
            message_id = self.insert_message(conversation, head_id, role, text, **optional_fields)
            self._db.update_row("conversations", conversation.id, head=message_id)
            self._provenance.add(RowRef("messages", message_id), sources)
            if text and _is_trusted(role, optional_fields.get("metadata", EMPTY_METADATA)):
                self._pending_extractions.add(conversation, message_id, self._clock())
        return message_id

    def insert_message(
        self,
        conversation: Conversation,
        parent_id: int,
        role: MessageRole,
        text: str,
        **optional_fields: Unpack[OptionalMessageFields],
    ) -> int:
        """Insert a message without moving the conversation's head, and return its id. A memo has `parent_id` 0."""
        metadata = optional_fields.get("metadata", EMPTY_METADATA)
        if role in ("user", "note"):
            timezone_name = self._timezones.get_configured_name(conversation.tenant)
            if timezone_name:
                metadata = replace(metadata, timezone=timezone_name)
        stored_keys = get_stored_keys(OptionalMessageFields)
        optional_columns = {stored_keys[name]: value for name, value in optional_fields.items()}
        columns = {"created": self._clock(), **optional_columns, "details": metadata.to_dict()}
        message_id = self._db.insert_row(
            "messages",
            parent=parent_id,
            role=role,
            text=text,
            conversation=conversation.id,
            audience=conversation.tenant,
            agent=conversation.agent,
            **columns,
        )
        for listener in self.listeners:
            listener()
        return message_id

    def withhold_images(self, message: StoredMessage, image_count: int) -> None:
        """Exclude the last `image_count` images of `message` from future prompts."""
        metadata = replace(message.metadata, withheld_image_count=image_count)
        self._db.update_row("messages", message.id, details=metadata.to_dict())

    def delete_memo(self, memo: StoredMessage) -> None:
        self._db.execute("DELETE FROM messages WHERE id = ? AND role = 'memo'", memo.id)
        self._provenance.delete("messages", [memo.id])

    def _select_messages(
        self, tenant: str, condition: str, *parameters: object, order_by: str = "id", limit: int = NO_LIMIT
    ) -> list[StoredMessage]:
        """Return the tenant's messages that satisfy `condition`. This is the only query that loads whole rows.

        The tenant filter uses no index, so `condition` should select one.
        """
        sql = f"SELECT * FROM messages WHERE +audience = ? AND ({condition}) ORDER BY {order_by} LIMIT ?"
        rows = self._db.execute(sql, tenant, *parameters, limit)
        return [
            deserialize_record(StoredMessage, {**row, "details": MessageMetadata.from_dict(row["details"])})
            for row in rows
        ]

    def get(self, tenant: str, message_id: int) -> StoredMessage | None:
        messages = self._select_messages(tenant, "id = ?", message_id)
        return messages[0] if messages else None

    def get_many(self, tenant: str, message_ids: Iterable[int]) -> list[StoredMessage]:
        """Return the tenant's messages among `message_ids`, ordered by id."""
        return self._select_messages(tenant, f"id {IN_JSON_ARRAY}", list(message_ids))

    def iter_by_ids(self, tenant: str, message_ids: Sequence[int]) -> Iterator[StoredMessage]:
        """Yield the tenant's messages among `message_ids`, loading only `PAGE_SIZE` of them at a time."""
        for batch in batched(message_ids, PAGE_SIZE, strict=False):
            yield from self.get_many(tenant, batch)

    def iter_pages(self, tenant: str, after_id: int = 0) -> Iterator[list[StoredMessage]]:
        """Yield pages of all of the tenant's messages after `after_id`, oldest first."""
        while page := self._select_messages(tenant, "id > ?", after_id, limit=PAGE_SIZE):
            yield page
            after_id = page[-1].id

    def iter_prefiltered(self, tenant: str, text_predicate: Callable[[str], bool]) -> Iterator[StoredMessage]:
        """Yield the messages whose text satisfies `text_predicate`, or that have context, tool calls or citations.

        This is much faster than `iter_pages`, because it does not deserialize the other rows.
        """
        sql = """SELECT id, text, context != '' OR instr(details, '"calls"') OR instr(details, '"sources"')
                 FROM messages WHERE +audience = ? AND id > ? ORDER BY id LIMIT ?"""
        after_id = 0
        while rows := self._db.execute(sql, tenant, after_id, PAGE_SIZE).fetchall():
            matching_ids = [
                message_id for message_id, text, has_other_text in rows if has_other_text or text_predicate(text)
            ]
            yield from self.get_many(tenant, matching_ids)
            after_id = rows[-1][0]

    def get_first(self, conversation: Conversation) -> StoredMessage | None:
        messages = self._select_messages(conversation.tenant, "conversation = ?", conversation.id, limit=1)
        return messages[0] if messages else None

    def get_latest_edit(self, message: StoredMessage) -> StoredMessage:
        """Return the newest edited version of `message`, or `message` itself if it has none.

        An edit refers to either the original or the previous edit. An abandoned edit applies only to an abandoned
        message.
        """
        condition = "corrects != 0 AND corrects IN (?, ?) AND +id > ? AND +agent = ? AND abandoned <= ?"
        original_id = message.edited_message_id or message.id
        parameters = (message.id, original_id, message.id, message.agent, message.is_abandoned)
        edits = self._select_messages(message.tenant, condition, *parameters, order_by="+id DESC", limit=1)
        return self.get_latest_edit(edits[0]) if edits else message

    def iter_for_conversation(self, conversation: Conversation) -> Iterator[StoredMessage]:
        """Yield the conversation's messages, oldest first, including abandoned branches."""
        condition = "conversation = ? AND id > ?"
        after_id = 0
        while page := self._select_messages(conversation.tenant, condition, conversation.id, after_id, limit=PAGE_SIZE):
            yield from page
            after_id = page[-1].id

    def list_file_notes(self, conversation: Conversation, after_id: int) -> list[StoredMessage]:
        """Return the file notes after `after_id` on the conversation's current branch, oldest first."""
        condition = "conversation = ? AND id > ? AND role = 'note' AND NOT abandoned"
        notes = self._select_messages(conversation.tenant, condition, conversation.id, after_id)
        return [note for note in notes if note.metadata.is_file_note]

    def count_distinct(self, message_ids: Sequence[int], role: MessageRole) -> int:
        """Count the non-empty, non-generated messages with this `role`. The per-agent copies of one count once."""
        sql = f"""SELECT count(*) FROM (SELECT DISTINCT created, text FROM messages
                  WHERE id {IN_JSON_ARRAY} AND role = ?
                  AND text || context != '' AND json_extract(details, '$.generated') IS NULL)"""
        return int(self._db.fetch_value(sql, message_ids, role))

    def has_other_assistant_message(self, conversation_id: int, excluded_ids: Iterable[int], after_id: int) -> bool:
        """Return whether the conversation has an assistant message after `after_id` that is not in `excluded_ids`."""
        sql = f"""SELECT 1 FROM messages
                  WHERE conversation = ? AND id > ? AND role = 'assistant' AND id NOT {IN_JSON_ARRAY} LIMIT 1"""
        return bool(self._db.fetch_value(sql, conversation_id, after_id, list(excluded_ids)))

    def list_exclusive_images(self, message_ids: Sequence[int]) -> list[str]:
        """Return the relative paths of the images that no user message outside `message_ids` contains."""
        sql = f"""SELECT value FROM messages INDEXED BY messages_with_photos, json_each(details, '$.images')
                  WHERE role = 'user' AND json_extract(details, '$.images') NOT NULL
                  GROUP BY value HAVING min(messages.id {IN_JSON_ARRAY})"""
        return self._db.fetch_column(sql, message_ids)

    def list_conversation_ids(self, message_ids: Sequence[int]) -> list[int]:
        sql = f"SELECT DISTINCT conversation FROM messages WHERE id {IN_JSON_ARRAY}"
        return self._db.fetch_column(sql, message_ids)

    def get_latest_id(self, tenant: str, before_timestamp: float = math.inf) -> int:
        """Return the highest id of the tenant's messages created up to `before_timestamp`, or 0 if there are none."""
        messages = self._select_messages(tenant, "+created <= ?", before_timestamp, order_by="id DESC", limit=1)
        return messages[0].id if messages else 0

    def list_summary_edits(self, conversation: Conversation) -> list[StoredMessage]:
        """Return the system prompt updates that announced edits of the conversation's summary to the model."""
        condition = "audience = ? AND role IN ('note', 'memo') AND +conversation = ?"
        notes = self._select_messages(conversation.tenant, condition, conversation.tenant, conversation.id)
        return [note for note in notes if note.metadata.prompt_part == "summary"]

    def find_by_substring(self, tenant: str, substring: str, lookback_count: int) -> list[StoredMessage]:
        """Return up to `PAGE_SIZE` messages that contain `substring`, ignoring ASCII case, newest first.

        No index supports this query, so it scans only the table's last `lookback_count` ids.
        """
        condition = "id > (SELECT max(id) FROM messages) - ? AND instr(lower(text), lower(?))"
        return self._select_messages(tenant, condition, lookback_count, substring, order_by="id DESC", limit=PAGE_SIZE)

    def list_sent_arguments(self, tenant: str, tool_name: str, parameter: str, lookback_count: int) -> list[str]:
        """Return the distinct values of `parameter` in the tenant's successful calls of the external `tool_name`.

        No index supports this query, so it scans only the table's last `lookback_count` ids.
        """
        # A model server can give several calls one id. Their result is ignored, because one may have been declined.
        sql = """SELECT DISTINCT CAST(json_extract(call.value, '$.arguments.' || ?) AS TEXT) AS argument
                 FROM messages AS result
                 JOIN messages AS response ON response.id = (
                     SELECT max(id) FROM messages
                     WHERE conversation = result.conversation AND id < result.id AND role = 'assistant'
                 )
                 JOIN json_each(response.details, '$.calls') AS call
                 WHERE result.id > (SELECT max(id) FROM messages) - ? AND +result.audience = ?
                 AND result.role = 'tool' AND result.speaker = ? AND json_extract(result.details, '$.outside')
                 AND json_extract(call.value, '$.id') = json_extract(result.details, '$.call_id')
                 GROUP BY result.id HAVING count(*) = 1 AND argument NOT NULL"""
        return self._db.fetch_column(sql, parameter, lookback_count, tenant, tool_name)

    def list_copy_ids(self, message: StoredMessage) -> list[int]:
        """Return the ids of other agents' copies of a user message in a group.

        Copies are matched by content, because two bots receive the same message under different channel ids.
        An abandoned message has no copies.
        """
        if message.is_abandoned:
            return []
        condition = """audience = ? AND agent IN (SELECT agent FROM conversations WHERE audience = ?) AND created = ?
                  AND role = 'user' AND speaker = ? AND text = ? AND NOT abandoned"""
        parameters = (message.tenant, message.tenant, message.created_at, message.speaker, message.text)
        ids_by_agent = defaultdict(list)
        for candidate in self._select_messages(message.tenant, condition, *parameters):
            ids_by_agent[candidate.agent].append(candidate.id)
        # Two images can arrive in the same second with the same caption. All agents store them in the same order.
        index = ids_by_agent.pop(message.agent).index(message.id)
        return [message_ids[index] for message_ids in ids_by_agent.values() if index < len(message_ids)]

    def list_branch(self, tenant: str, head_id: int, after_id: int = 0, limit: int = NO_LIMIT) -> list[StoredMessage]:
        """Return the last `limit` messages after `after_id` on the branch that ends at `head_id`, oldest first."""
        condition = f"id > ? AND id IN ({ANCESTORS_SQL})"
        return self._select_messages(tenant, condition, after_id, head_id, after_id, limit)

    def list_branch_ids(self, head_id: int, after_id: int) -> list[int]:
        """Return the ids after `after_id` on the branch that ends at `head_id`, without loading the messages."""
        sql = f"{ANCESTORS_SQL} WHERE step > ? ORDER BY step"
        return self._db.fetch_column(sql, head_id, after_id, NO_LIMIT, after_id)

    def iter_branch_reversed(self, tenant: str, head_id: int, after_id: int = 0) -> Iterator[StoredMessage]:
        """Lazily yield the messages after `after_id` on the branch that ends at `head_id`, newest first."""
        while page := self.list_branch(tenant, head_id, after_id, limit=BRANCH_PAGE_SIZE):
            yield from reversed(page)
            head_id = page[0].parent_id

    def list_with_neighbors(self, message: StoredMessage, neighbor_count: int) -> list[StoredMessage]:
        """Return `message` with up to `neighbor_count` messages before it and after it on its branch."""
        messages = self.list_branch(message.tenant, message.id, limit=neighbor_count + 1)
        child_condition = "parent = ? AND +conversation = ? AND +abandoned = ?"
        for _ in range(neighbor_count):
            parameters = (messages[-1].id, message.conversation_id, message.is_abandoned)
            messages += self._select_messages(message.tenant, child_condition, *parameters, limit=1)
        return messages
