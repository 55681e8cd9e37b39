"""The inbox: the durable queue of work that has been accepted and is not finished."""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Annotated, Literal

from memory.database import Database
from memory.repositories.provenance import Provenance, RowRef
from runtime.serialization import StoredAs, deserialize_record, serialize_record

COMMAND_PATTERN = re.compile(r"/([A-Za-z_]\w*)(?:\s+(.*))?", re.DOTALL | re.ASCII)
IDEMPOTENCY_KEY_TTL_SECONDS = 7 * 24 * 3600  # Telegram redelivers an update for at most one day.
# Recordings that are made in the chat have no file name, and are given these.
VOICE_NOTE_FILE_NAME = "voice.ogg"
VIDEO_NOTE_FILE_NAME = "video_note.mp4"

AttachmentKind = Literal["document", "voice", "photo", "other"]  # "voice" is any audio or video recording.
InboundKind = Literal[
    "message", "edit", "command", "aside", "heard", "relay", "scheduled", "detached", "reminder", "task", "result"
]
InboxStage = Literal[
    "command",  # The command is run. /retry continues in "answer".
    "task",  # The delegated task is run.
    "intake",  # The message is stored in the conversations that receive it, and continues in "answer" if it needs one.
    "answer",  # Each pending conversation runs a turn.
]


@dataclass(frozen=True)
class KindPolicy:
    """How the inbox items of one kind are processed."""

    initial_stage: InboxStage
    is_sequential: bool = True  # It waits for the earlier sequential items of its chat.
    is_passive: bool = False  # It is stored as context and is not answered.
    is_interactive: bool = True  # A user waits for it, so its turn has the highest priority.
    requires_authorized_user: bool = True  # Otherwise it is enough that the chat is authorized.


KIND_POLICIES: dict[InboundKind, KindPolicy] = {
    # A message that is addressed to an agent.
    "message": KindPolicy("intake"),
    # A correction of the message with the same source_id.
    "edit": KindPolicy("intake", requires_authorized_user=False),
    # A slash command, typed or sent by a button.
    "command": KindPolicy("command"),
    # A slow command that has reached the head of the queue, and that later messages need not wait for.
    "aside": KindPolicy("command", is_sequential=False),
    # A group message that addresses no agent, or that comes from an unauthorized member.
    "heard": KindPolicy("intake", is_passive=True, requires_authorized_user=False),
    # Another agent's reply in the same group.
    "relay": KindPolicy("intake", is_passive=True, requires_authorized_user=False),
    # A scheduled task that is due.
    "scheduled": KindPolicy("intake", is_interactive=False),
    # A scheduled task that runs in a conversation of its own, because its chat's turn waits for an approval.
    "detached": KindPolicy("intake", is_sequential=False, is_interactive=False),
    # A notice that a reminder was sent, snoozed or marked as done.
    "reminder": KindPolicy("intake", is_passive=True, requires_authorized_user=False),
    # A task that one agent has delegated to another.
    "task": KindPolicy("task", is_sequential=False, is_interactive=False),
    # The result of a delegated task.
    "result": KindPolicy("intake", is_interactive=False),
}
ALL_KINDS = tuple(KIND_POLICIES)
SCHEDULED_KINDS: tuple[InboundKind, ...] = ("scheduled", "detached")
SEQUENTIAL_KINDS = tuple(kind for kind, policy in KIND_POLICIES.items() if policy.is_sequential)


@dataclass(frozen=True)
class Attachment:
    kind: AttachmentKind
    file_id: str  # The handle with which the channel downloads the file.
    name: str
    size_bytes: Annotated[int, StoredAs("size")] = 0


@dataclass(frozen=True)
class InboundMessage:
    """The payload of an inbox item, from a channel or from Pinyon itself. It is stored as JSON."""

    kind: InboundKind
    text: str
    sent_at: float
    speaker: str = ""
    user_id: Annotated[int, StoredAs("person")] = 0
    is_from_owner: Annotated[bool, StoredAs("by_owner")] = False
    source_id: str = ""  # The channel's id of this message.
    reply_to_source_id: Annotated[str, StoredAs("reply_to")] = ""
    # Text for the model that describes what the message replies to, quotes or forwards.
    context_text: Annotated[str, StoredAs("context")] = ""
    # The text was not written by an authorized sender, as with a forward or another member's message.
    is_third_party: Annotated[bool, StoredAs("secondhand")] = False
    album_id: Annotated[str, StoredAs("album")] = ""
    attachments: tuple[Attachment, ...] = ()
    replied_attachments: tuple[Attachment, ...] = ()  # The attachments of the message that it replies to.
    agents: tuple[str, ...] = ()  # The agents that must answer, or empty for the chat's current agent.
    conversation_id: Annotated[int, StoredAs("conversation")] = 0  # The conversation in which a task runs.
    file: str = ""  # The versioned name of the file that a task must read.
    chain_id: Annotated[int, StoredAs("chain")] = 0
    caller_agents: Annotated[tuple[str, ...], StoredAs("callers")] = ()  # The agents earlier in the delegation chain.
    preface: str = ""  # A notice that is sent before the reply, unless the model chooses not to reply.

    @property
    def policy(self) -> KindPolicy:
        return KIND_POLICIES[self.kind]


@dataclass(frozen=True)
class InboxItem:
    """An open row of the inbox."""

    id: int
    chat_id: int
    inbound: InboundMessage
    received_at: float
    stage: InboxStage
    pending_conversation_ids: tuple[int, ...]  # The conversations that have yet to answer.
    crash_count: int


class InboxRepository:
    def __init__(self, db: Database, provenance: Provenance, clock: Callable[[], float]) -> None:
        self._db = db
        self._provenance = provenance
        self._clock = clock
        # A listener receives a chat id, possibly inside a transaction, so it must only schedule work.
        self.listeners: list[Callable[[int], None]] = []

    def add(
        self, chat_id: int, inbound: InboundMessage, key: str | None = None, *, sources: Sequence[RowRef] = ()
    ) -> bool:
        """Enqueue `inbound`. Return False and do nothing if the idempotency key `key` was used before."""
        if key and self._db.fetch_value("SELECT 1 FROM inbox WHERE key = ?", key):
            return False
        with self._db.begin_transaction():
            item_id = self._db.insert_row(
                "inbox", key=key, chat=chat_id, incoming=serialize_record(inbound), received=self._clock()
            )
            self._provenance.add(RowRef("inbox", item_id), sources)
        self.notify_listeners(chat_id)
        return True

    def notify_listeners(self, chat_id: int) -> None:
        for listener in self.listeners:
            listener(chat_id)

    def list_open_items(
        self, chat_id: int, kinds: Sequence[InboundKind] = ALL_KINDS, limit: int = -1, after_id: int = 0
    ) -> list[InboxItem]:
        """Return the chat's unfinished items of the given `kinds`, oldest first. A `limit` of -1 means all."""
        sql = """SELECT * FROM inbox WHERE chat = ? AND id > ? AND incoming IS NOT NULL
               AND json_extract(incoming, '$.kind') IN (SELECT value FROM json_each(?)) ORDER BY id LIMIT ?"""
        items = []
        for row in self._db.execute(sql, chat_id, after_id, kinds, limit):
            inbound = deserialize_record(InboundMessage, row["incoming"])
            pending_ids = tuple(row["conversations"] or ())
            stage: InboxStage = "answer" if pending_ids else inbound.policy.initial_stage
            items.append(InboxItem(row["id"], chat_id, inbound, row["received"], stage, pending_ids, row["crashes"]))
        return items

    def list_open_chat_ids(self) -> list[int]:
        return self._db.fetch_column("SELECT DISTINCT chat FROM inbox WHERE incoming IS NOT NULL")

    def is_idle_since(self, timestamp: float) -> bool:
        """Return whether no item has been received after `timestamp`."""
        return (self._db.fetch_value("SELECT received FROM inbox ORDER BY id DESC LIMIT 1") or 0) <= timestamp

    def count_open_items(self) -> int:
        return int(self._db.fetch_value("SELECT count(*) FROM inbox WHERE incoming IS NOT NULL"))

    def is_busy(self, chat_id: int) -> bool:
        """Return whether the chat has open items, not counting those that wait for the user's approval."""
        sql = """SELECT 1 FROM inbox WHERE chat = ?1 AND incoming IS NOT NULL
                 AND received > (SELECT coalesce(max(created), 0) FROM calls WHERE chat = ?1 AND state = 'asked')"""
        return bool(self._db.fetch_value(sql, chat_id))

    def update_inbound(self, item_id: int, inbound: InboundMessage) -> None:
        self._db.update_row("inbox", item_id, incoming=serialize_record(inbound))

    def set_pending_conversations(self, item_id: int, conversation_ids: list[int]) -> None:
        """Record the conversations that have yet to answer. An empty list finishes the item."""
        if conversation_ids:
            self._db.update_row("inbox", item_id, conversations=conversation_ids)
        else:
            self.finish_item(item_id)

    def finish_item(self, item_id: int) -> None:
        """Clear the item's payload. The row remains for its idempotency key."""
        self._db.update_row("inbox", item_id, incoming=None, conversations=None)

    def supersede_item(self, item: InboxItem, successor_id: int) -> None:
        """Finish `item`, whose turn the later item `successor_id` takes over together with its crash count."""
        self._db.update_row("inbox", successor_id, crashes=item.crash_count)
        self.finish_item(item.id)

    def increment_crash_count(self, item_id: int) -> None:
        self._db.execute("UPDATE inbox SET crashes = crashes + 1 WHERE id = ?", item_id)

    def prune_finished(self) -> None:
        """Delete the finished items whose idempotency keys have expired."""
        sql = "DELETE FROM inbox WHERE incoming IS NULL AND received < ?"
        self._db.execute(sql, self._clock() - IDEMPOTENCY_KEY_TTL_SECONDS)
