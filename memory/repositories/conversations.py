"""Conversations and their context segments. A conversation points to a head in the message tree and to a segment."""

from dataclasses import dataclass
from typing import Annotated, TypedDict, Unpack

from memory.database import Database
from runtime.serialization import StoredAs, get_stored_keys, serialize_record

DELEGATION_ORIGIN_PREFIX = "bus:"


@dataclass(frozen=True)
class Conversation:
    id: int
    tenant: Annotated[str, StoredAs("audience")]
    agent: str
    # This is 0 for an imported conversation until it is resumed.
    chat_id: Annotated[int, StoredAs("chat")]
    # Whether this is the agent's current conversation in the chat.
    is_active: Annotated[bool, StoredAs("active")]
    head_id: Annotated[int, StoredAs("head")]
    # This is 0 until the first turn.
    segment_id: Annotated[int, StoredAs("window")]
    # The segment that a background compaction has prepared to replace the current one.
    next_segment_id: Annotated[int, StoredAs("next_window")]
    # The override set by /think, or None to use the persona's setting.
    thinking: bool | None
    is_context_warning_sent: Annotated[bool, StoredAs("warned")]
    # This is set by /compact.
    is_compaction_requested: Annotated[bool, StoredAs("compaction_asked")]
    # The number of consecutive crashes during background jobs for this conversation.
    crash_count: Annotated[int, StoredAs("crashes")]
    # The digest of the summary file when it was last written or read.
    summary_digest: str
    # For a thread, the conversation and the message from which it branched.
    main_conversation_id: Annotated[int, StoredAs("main")]
    branch_message_id: Annotated[int, StoredAs("branch")]
    # For a conversation that is never active in a chat: "bus:<message id>:<call index>", "import:<chat>",
    # "notes:<program>" or "scheduled:<inbox item id>".
    origin: str | None
    # For a conversation imported from another assistant: "<program>:<conversation id in that program>".
    import_key: Annotated[str | None, StoredAs("imported")] = None

    @property
    def delegating_message_id(self) -> int:
        """The message whose tool call started this subagent conversation, or 0 for any other conversation."""
        if not self.origin or not self.origin.startswith(DELEGATION_ORIGIN_PREFIX):
            return 0
        return int(self.origin.split(":")[1])


@dataclass(frozen=True)
class ContextSegment:
    """The frozen parts of a system prompt, and the position at which the prompt's history starts."""

    id: int
    conversation_id: Annotated[int, StoredAs("conversation")]
    # The history consists of the messages after this one.
    after_message_id: Annotated[int, StoredAs("after")]
    # The newest message that was in context when the summary was generated.
    last_summarized_id: Annotated[int, StoredAs("covers")]
    persona: str
    # The lines of the wiki pages "pins", "preferences" and "mistakes".
    pinned_notes: Annotated[str, StoredAs("standing")]
    summary: str
    compaction_count: Annotated[int, StoredAs("compactions")]
    # How a thread's context is built from its main conversation.
    thread_strategy: Annotated[str, StoredAs("strategy")]
    profile: str = ""
    # The titles and open tasks of the preceding conversations.
    recent_conversations: Annotated[str, StoredAs("recent")] = ""


class ConversationUpdate(TypedDict, total=False):
    """The fields of `Conversation` that `ConversationRepository.update` accepts."""

    chat_id: Annotated[int, StoredAs("chat")]
    is_active: Annotated[bool, StoredAs("active")]
    head_id: Annotated[int, StoredAs("head")]
    segment_id: Annotated[int, StoredAs("window")]
    next_segment_id: Annotated[int, StoredAs("next_window")]
    thinking: bool | None
    is_context_warning_sent: Annotated[bool, StoredAs("warned")]
    is_compaction_requested: Annotated[bool, StoredAs("compaction_asked")]
    crash_count: Annotated[int, StoredAs("crashes")]
    summary_digest: str
    main_conversation_id: Annotated[int, StoredAs("main")]
    branch_message_id: Annotated[int, StoredAs("branch")]


class ConversationRepository:
    def __init__(self, db: Database) -> None:
        self._db = db

    def get(self, conversation_id: int) -> Conversation:
        return self._db.fetch_all(Conversation, "SELECT * FROM conversations WHERE id = ?", conversation_id)[0]

    def list_for_tenant(self, tenant: str) -> list[Conversation]:
        return self._db.fetch_all(Conversation, "SELECT * FROM conversations WHERE audience = ? ORDER BY id", tenant)

    def get_tenants_by_conversation(self) -> dict[int, str]:
        return dict(self._db.execute("SELECT id, audience FROM conversations").fetchall())

    def list_recent(self, limit: int) -> list[Conversation]:
        """Return up to `limit` active conversations that have had a turn, ordered by newest head."""
        sql = "SELECT * FROM conversations WHERE active AND window ORDER BY head DESC LIMIT ?"
        return self._db.fetch_all(Conversation, sql, limit)

    def get_or_create_active(self, chat_id: int, tenant: str, agent: str) -> Conversation:
        sql = "SELECT * FROM conversations WHERE chat = ? AND agent = ? AND active"
        conversation = self._db.fetch_one(Conversation, sql, chat_id, agent)
        return conversation or self.start_conversation(chat_id, tenant, agent)

    def start_conversation(
        self,
        chat_id: int,
        tenant: str,
        agent: str,
        *,
        thinking: bool | None = None,
        main_conversation_id: int = 0,
        branch_message_id: int = 0,
    ) -> Conversation:
        """Create a conversation whose head is `branch_message_id`, and make it the agent's active one in the chat."""
        with self._db.begin_transaction():
            conversation_id = self._db.insert_row("conversations", chat=chat_id, audience=tenant, agent=agent)
            conversation = self.update(
                self.get(conversation_id),
                thinking=thinking,
                main_conversation_id=main_conversation_id,
                branch_message_id=branch_message_id,
                head_id=branch_message_id,
            )
            return self.set_active(conversation, chat_id)

    def get_or_create_by_origin(self, chat_id: int, tenant: str, agent: str, origin: str) -> Conversation:
        """Return the conversation with this `origin`, creating it if necessary. It never becomes active."""
        sql = "SELECT * FROM conversations WHERE audience = ? AND agent = ? AND origin = ?"
        if conversation := self._db.fetch_one(Conversation, sql, tenant, agent, origin):
            return conversation
        conversation_id = self._db.insert_row(
            "conversations", chat=chat_id, audience=tenant, agent=agent, origin=origin
        )
        return self.get(conversation_id)

    def set_active(self, conversation: Conversation, chat_id: int) -> Conversation:
        """Move `conversation` to the chat, and make it the agent's only active conversation there."""
        with self._db.begin_transaction():
            sql = "UPDATE conversations SET active = 0 WHERE chat = ? AND agent = ? AND active"
            self._db.execute(sql, chat_id, conversation.agent)
            return self.update(conversation, is_active=True, chat_id=chat_id)

    def update(self, conversation: Conversation, **changes: Unpack[ConversationUpdate]) -> Conversation:
        """Store `changes` and return the reloaded conversation."""
        stored_keys = get_stored_keys(ConversationUpdate)
        columns = {stored_keys[name]: value for name, value in changes.items()}
        self._db.update_row("conversations", conversation.id, **columns)
        return self.get(conversation.id)

    def increment_crash_count(self, conversation_id: int) -> None:
        self._db.execute("UPDATE conversations SET crashes = crashes + 1 WHERE id = ?", conversation_id)

    def get_segment(self, segment_id: int) -> ContextSegment:
        return self._db.fetch_all(ContextSegment, "SELECT * FROM windows WHERE id = ?", segment_id)[0]

    def list_segments(self, conversation_id: int) -> list[ContextSegment]:
        sql = "SELECT * FROM windows WHERE conversation = ? ORDER BY id"
        return self._db.fetch_all(ContextSegment, sql, conversation_id)

    def list_prompted_notes(self, tenant: str) -> list[str]:
        """Return every version of the tenant's pinned notes and profile that has appeared in a prompt."""
        sql = """SELECT standing || char(10) || profile FROM windows
                 JOIN conversations ON conversations.id = conversation WHERE audience = ?1
                 UNION SELECT json_extract(details, '$.value') FROM messages
                 WHERE audience = ?1 AND role IN ('note', 'memo')
                 AND json_extract(details, '$.part') IN ('standing', 'profile')"""
        return [text for text in self._db.fetch_column(sql, tenant) if text]

    def replace_notes(self, tenant: str, agent: str, *, pinned_notes: str, profile: str) -> None:
        """Overwrite the pinned notes and the profile, and clear `recent_conversations`, in current and old segments."""
        subquery = "SELECT id FROM conversations WHERE audience = ? AND agent = ?"
        sql = f"UPDATE windows SET standing = ?, profile = ?, recent = '' WHERE conversation IN ({subquery})"
        self._db.execute(sql, pinned_notes, profile, tenant, agent)

    def replace_recent_conversations(self, segment_id: int, recent_conversations: str) -> None:
        self._db.update_row("windows", segment_id, recent=recent_conversations)

    def add_segment(self, segment: ContextSegment) -> int:
        """Insert `segment`, ignoring its `id`, and return the assigned id."""
        columns = serialize_record(segment) | {"id": None}
        return self._db.insert_row("windows", **columns)
