"""Checkpoints: saved pointers into the message tree. Creating one copies nothing, and restoring one deletes nothing."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import batched
from typing import Annotated

from knowledge.sql import IN_JSON_ARRAY
from memory.repositories.chats import Chat
from memory.repositories.conversations import Conversation
from memory.store import Store
from runtime.serialization import StoredAs

MAX_LABEL_CHARS = 200
COLUMNS = "id, audience, conversation, head, window, thinking, label, created, note AS memo, automatic"
# The number of messages that `update_abandoned_flags` reads or updates between two yields.
UPDATE_BATCH_SIZE = 2000


@dataclass(frozen=True)
class Checkpoint:
    id: int
    tenant: Annotated[str, StoredAs("audience")]
    conversation_id: Annotated[int, StoredAs("conversation")]
    head_id: Annotated[int, StoredAs("head")]
    segment_id: Annotated[int, StoredAs("window")]
    thinking: bool | None
    label: str
    created_at: Annotated[float, StoredAs("created")]
    memo_id: Annotated[int, StoredAs("memo")]  # The memo that describes the checkpoint, or 0 until it is generated.
    is_automatic: Annotated[bool, StoredAs("automatic")]  # Whether it was created without a user's request.


class CheckpointRepository:
    def __init__(self, store: Store) -> None:
        self._store = store

    def add(self, conversation: Conversation, label: str, *, is_automatic: bool = False) -> Checkpoint:
        """Create a checkpoint from the conversation's stored state, which may be newer than `conversation`."""
        conversation = self._store.conversations.get(conversation.id)
        checkpoint_id = self._store.db.insert_row(
            "checkpoints",
            audience=conversation.tenant,
            label=normalize_label(label),
            created=self._store.clock(),
            automatic=is_automatic,
            conversation=conversation.id,
            head=conversation.head_id,
            window=conversation.segment_id,
            thinking=conversation.thinking,
        )
        return self._select_checkpoints(conversation.tenant, "id = ?", checkpoint_id)[0]

    def list_for_tenant(self, tenant: str) -> list[Checkpoint]:
        return self._select_checkpoints(tenant, "1")

    def list_for_chat(self, chat: Chat) -> list[Checkpoint]:
        condition = "conversation IN (SELECT id FROM conversations WHERE chat = ?)"
        return self._select_checkpoints(chat.tenant, condition, chat.id)

    def find_by_name(self, chat: Chat, name: str) -> Checkpoint | None:
        """Return the chat's checkpoint whose id is `name`, otherwise the latest one whose label is `name`.

        An empty `name` matches every label.
        """
        checkpoints = self.list_for_chat(chat)[::-1]
        name = normalize_label(name).casefold()
        id_matches = (checkpoint for checkpoint in checkpoints if name.lstrip("#") == str(checkpoint.id))
        label_matches = (checkpoint for checkpoint in checkpoints if name in ("", checkpoint.label.casefold()))
        return next(id_matches, None) or next(label_matches, None)

    def list_for_conversation(self, conversation: Conversation) -> list[Checkpoint]:
        return self._select_checkpoints(conversation.tenant, "conversation = ?", conversation.id)

    def list_without_memo(self, conversation: Conversation) -> list[Checkpoint]:
        return self._select_checkpoints(conversation.tenant, "conversation = ? AND NOT note", conversation.id)

    def attach_memo(self, conversation: Conversation, checkpoint: Checkpoint, text: str) -> None:
        with self._store.db.begin_transaction():
            memo_id = self._store.messages.insert_message(
                conversation, 0, "memo", _format_memo_prefix(checkpoint) + text, speaker=conversation.agent
            )
            self._store.db.update_row("checkpoints", checkpoint.id, note=memo_id)

    def get_memo_text(self, checkpoint: Checkpoint) -> str:
        """Return the text of the checkpoint's memo, or an empty string if it has none yet."""
        memo = self._store.messages.get(checkpoint.tenant, checkpoint.memo_id)
        return memo.text.removeprefix(_format_memo_prefix(checkpoint)) if memo else ""

    def rewind_conversation(self, conversation: Conversation, head_id: int, segment_id: int) -> None:
        """Move the head back to its ancestor `head_id`, and mark the messages after that as abandoned.

        This loads all of those messages in one transaction, so use it only for short distances.
        """
        store = self._store
        with store.db.begin_transaction():
            current_head_id = store.conversations.get(conversation.id).head_id
            abandoned_messages = store.messages.list_branch(conversation.tenant, current_head_id, after_id=head_id)
            abandoned_ids = [message.id for message in abandoned_messages]
            store.db.execute(f"UPDATE messages SET abandoned = 1 WHERE id {IN_JSON_ARRAY}", abandoned_ids)
            store.conversations.update(conversation, head_id=head_id, segment_id=segment_id)

    def update_abandoned_flags(self, conversation_id: int) -> Iterator[None]:
        """Mark exactly the messages outside the head's branch as abandoned, after the head has moved any distance.

        The generator yields after each batch, so that the caller can run other tasks.
        """
        stale_ids: list[int] = []
        for page in self._iter_stale_flag_ids(conversation_id):
            stale_ids += page
            yield
        # Update the oldest first. After a crash, all flags below the newest live message are then still correct.
        sql = f"UPDATE messages SET abandoned = NOT abandoned WHERE id {IN_JSON_ARRAY}"
        for batch in batched(reversed(stale_ids), UPDATE_BATCH_SIZE, strict=False):
            self._store.db.execute(sql, batch)
            yield

    def _iter_stale_flag_ids(self, conversation_id: int) -> Iterator[list[int]]:
        """Yield pages of the ids of messages whose `abandoned` flag is incorrect, newest first.

        The scan stops at the nearest common ancestor of the old and the new branch.
        """
        next_ancestor_id = self._store.conversations.get(conversation_id).head_id
        before_id = math.inf
        sql = """SELECT id, parent, abandoned FROM messages
                  WHERE conversation = ? AND id < ? AND role != 'memo' ORDER BY id DESC LIMIT ?"""
        while rows := self._store.db.execute(sql, conversation_id, before_id, UPDATE_BATCH_SIZE).fetchall():
            stale_ids: list[int] = []
            for message_id, parent_id, is_abandoned in rows:
                if message_id == next_ancestor_id:
                    if not is_abandoned:
                        yield stale_ids
                        return
                    stale_ids.append(message_id)
                    next_ancestor_id = parent_id
                elif not is_abandoned:
                    stale_ids.append(message_id)
            before_id = rows[-1]["id"]
            yield stale_ids

    def _select_checkpoints(self, tenant: str, condition: str, *parameters: object) -> list[Checkpoint]:
        sql = f"SELECT {COLUMNS} FROM checkpoints WHERE audience = ? AND {condition} ORDER BY id"
        return self._store.db.fetch_all(Checkpoint, sql, tenant, *parameters)


def normalize_label(text: str) -> str:
    return " ".join(text.split())[:MAX_LABEL_CHARS].rstrip()


def _format_memo_prefix(checkpoint: Checkpoint) -> str:
    """Return the prefix of the memo's stored text, which lets a search for the label find the memo."""
    return f"Checkpoint {checkpoint.id} {checkpoint.label}".strip() + ": "
