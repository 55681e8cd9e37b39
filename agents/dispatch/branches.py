"""Undo, retry, restore and resume. They move a conversation's head in the message tree and delete nothing."""

import asyncio
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import chain, islice
from typing import Annotated

from agents.background.scheduler import BackgroundScheduler
from agents.context.transcript import TranscriptCache
from agents.personas import PersonaRegistry
from memory.repositories.chats import Chat
from memory.repositories.checkpoints import Checkpoint, CheckpointRepository
from memory.repositories.conversations import Conversation
from memory.repositories.edits import EditRecord
from memory.repositories.messages import StoredMessage, get_last_questions
from memory.store import Store
from memory.summaries import SummaryService
from runtime.errors import UserError
from runtime.serialization import StoredAs, deserialize_record, serialize_record

# A group may have talked for months since an agent was last addressed, and an undo copies all of those messages.
MAX_LOOKBACK_MESSAGES = 500
BEFORE_RESTORE_LABEL = "before restore"


@dataclass(frozen=True)
class RestoreResult:
    """The outcome of a restore. Its last three fields are automatic checkpoints that revert it, or 0 if unneeded."""

    inbox_item_id: Annotated[int, StoredAs("request")]
    checkpoint_id: Annotated[int, StoredAs("checkpoint")]
    conversation_id: Annotated[int, StoredAs("conversation")]
    is_same_segment: Annotated[bool, StoredAs("same_window")]
    # The previous head of the restored conversation.
    rewound_checkpoint_id: Annotated[int, StoredAs("rewound")]
    # The conversation that was active for the restored agent, if it is neither the restored nor the current one.
    replaced_checkpoint_id: Annotated[int, StoredAs("replaced")]
    # The user's current conversation, if it is not the restored one.
    departure_checkpoint_id: Annotated[int, StoredAs("left")]


@dataclass(kw_only=True)
class BranchManager:
    """Switches a conversation to another branch, together with that branch's context segment and summary file."""

    store: Store
    checkpoints: CheckpointRepository
    summaries: SummaryService
    personas: PersonaRegistry
    transcripts: TranscriptCache
    background_scheduler: BackgroundScheduler

    def undo_last_exchange(self, conversation: Conversation) -> list[StoredMessage]:
        """Abandon the last exchange, and return its questions."""
        questions = self._require_last_questions(conversation, "undo")
        ancestors = self.store.messages.iter_branch_reversed(conversation.tenant, questions[0].parent_id)
        head_id = next((message.id for message in ancestors if not message.metadata.is_file_note), 0)
        self._rewind_exchange(conversation, questions[0], head_id, dropped_ids={question.id for question in questions})
        return questions

    def retry_last_exchange(self, conversation: Conversation) -> None:
        """Abandon the last reply, so that its questions are pending again."""
        first_question, *later_questions = self._require_last_questions(conversation, "retry")
        head_id = first_question.id
        for question in later_questions:
            if question.parent_id == head_id:  # A question that follows a round of tool calls is copied instead.
                head_id = question.id
        self._rewind_exchange(conversation, first_question, head_id, dropped_ids=set())

    def list_last_edits(self, conversation: Conversation, command_name: str) -> list[EditRecord]:
        """Return the file and note edits of the last exchange, newest first. `command_name` is for the error."""
        first_question = self._require_last_questions(conversation, command_name)[0]
        return self.store.edits.list_after_message(first_question.id, conversation.id)

    def get_last_answer(self, conversation: Conversation) -> StoredMessage | None:
        return next((message for message in self._iter_recent_messages(conversation, 0) if message.is_answer), None)

    def resume_conversation(self, chat: Chat, current: Conversation, target: Conversation) -> None:
        """Make `target` the active conversation of `chat`. Its head does not move, so its prompt cache stays valid."""
        if target.chat_id != chat.id and any(
            target.id in item.pending_conversation_ids for item in self.store.inbox.list_open_items(target.chat_id)
        ):
            raise UserError("That conversation is being answered in another chat: try again when that is done.")
        replaced = self.store.conversations.get_or_create_active(chat.id, chat.tenant, target.agent)
        self.store.conversations.set_active(target, chat.id)
        self.store.chats.set_agent(chat, target.agent)
        self.background_scheduler.restart_task(target.id)
        for conversation in (replaced, current):
            if conversation.id != target.id:
                self.background_scheduler.schedule_final_summary(conversation)

    async def restore_checkpoint(
        self, chat: Chat, current: Conversation, checkpoint_name: str, inbox_item_id: int
    ) -> RestoreResult:
        """Restore a checkpoint of `chat`. Repeating an interrupted `inbox_item_id` only completes its restore."""
        state_key = f"last restore {chat.id}"
        stored_result = self.store.db.get_state(state_key)
        if stored_result and stored_result["request"] == inbox_item_id:
            result = deserialize_record(RestoreResult, stored_result)
        else:
            checkpoint = self.checkpoints.find_by_name(chat, checkpoint_name)
            if checkpoint is None:
                raise UserError("There is no such checkpoint in this chat: /checkpoints lists them.")
            with self.store.db.begin_transaction():
                result = self._move_to_checkpoint(chat, current, checkpoint, inbox_item_id)
                self.store.db.set_state(state_key, serialize_record(result))
        with self._switch_branch(result.conversation_id, is_same_segment=result.is_same_segment):
            for _ in self.checkpoints.update_abandoned_flags(result.conversation_id):
                await asyncio.sleep(0.001)  # Other chats run between the batches.
        return result

    def _move_to_checkpoint(
        self, chat: Chat, current: Conversation, checkpoint: Checkpoint, inbox_item_id: int
    ) -> RestoreResult:
        conversations = self.store.conversations
        target = conversations.get(checkpoint.conversation_id)
        agent = self.personas.get(target.agent).name
        active = target if target.is_active else conversations.get_or_create_active(chat.id, chat.tenant, target.agent)
        # The user's current position is saved last, because /restore without a name uses the latest checkpoint.
        replaced_id = self._save_automatic_checkpoint(active) if active.id not in (target.id, current.id) else 0
        rewound_id = self._save_automatic_checkpoint(target) if target.head_id != checkpoint.head_id else 0
        departure_id = self._save_automatic_checkpoint(current) if current.id != target.id else 0
        conversations.set_active(target, chat.id)
        self.store.chats.set_agent(chat, agent)
        conversations.update(
            target,
            head_id=checkpoint.head_id,
            segment_id=checkpoint.segment_id,
            next_segment_id=0,
            thinking=checkpoint.thinking,
        )
        is_same_segment = target.segment_id == checkpoint.segment_id
        return RestoreResult(
            inbox_item_id, checkpoint.id, target.id, is_same_segment, rewound_id, replaced_id, departure_id
        )

    def _save_automatic_checkpoint(self, conversation: Conversation) -> int:
        """Save a checkpoint at the head of `conversation` and return its id, or return 0 if it has no messages."""
        if not conversation.head_id:
            return 0
        self.background_scheduler.restart_task(conversation.id)  # The task writes the checkpoint's memo.
        return self.checkpoints.add(conversation, BEFORE_RESTORE_LABEL, is_automatic=True).id

    def _iter_recent_messages(self, conversation: Conversation, after_id: int) -> Iterator[StoredMessage]:
        branch = self.store.messages.iter_branch_reversed(conversation.tenant, conversation.head_id, after_id)
        return islice(branch, MAX_LOOKBACK_MESSAGES)

    def _require_last_questions(self, conversation: Conversation, command_name: str) -> list[StoredMessage]:
        """Return the questions of the last exchange. Raise UserError, naming `command_name`, if there are none."""
        if questions := get_last_questions(self._iter_recent_messages(conversation, conversation.branch_message_id)):
            return questions
        message_count = len(list(self._iter_recent_messages(conversation, conversation.branch_message_id)))
        scope = f"in the last {MAX_LOOKBACK_MESSAGES} messages" if message_count == MAX_LOOKBACK_MESSAGES else "yet"
        raise UserError(f"There is nothing to {command_name} {scope}.")

    def _rewind_exchange(
        self, conversation: Conversation, question: StoredMessage, head_id: int, dropped_ids: set[int]
    ) -> None:
        """Move the head to `head_id`, and copy the later user messages, except `dropped_ids`, to the new branch."""
        store = self.store
        segment_id = self._find_segment_before(conversation, question)
        later_messages = store.messages.list_branch(
            question.tenant, conversation.head_id, after_id=max(question.id, head_id)
        )
        is_same_segment = segment_id == conversation.segment_id
        with store.db.begin_transaction(), self._switch_branch(conversation.id, is_same_segment=is_same_segment):
            self.checkpoints.rewind_conversation(conversation, head_id, segment_id)
            if conversation.next_segment_id:
                next_segment = store.conversations.get_segment(conversation.next_segment_id)
                if not is_same_segment or next_segment.last_summarized_id >= question.id:
                    store.conversations.update(conversation, next_segment_id=0)
            for message in later_messages:
                is_retained = not dropped_ids if message.metadata.is_file_note else message.role == "user"
                if is_retained and dropped_ids.isdisjoint({message.id, message.edited_message_id}):
                    self._copy_message(conversation, message)

    def _copy_message(self, conversation: Conversation, message: StoredMessage) -> None:
        copy_id = self.store.messages.append_message(
            conversation,
            message.role,
            message.text,
            created_at=message.created_at,
            speaker=message.speaker,
            context_text=message.context_text,
            edited_message_id=message.edited_message_id,
            metadata=message.metadata,
            is_searchable=message.is_searchable,
        )
        self.store.provenance.copy_sources(message.id, copy_id)
        self.store.chats.copy_links(message.id, copy_id)

    def _find_segment_before(self, conversation: Conversation, question: StoredMessage) -> int:
        """Return the id of the latest segment that starts before `question` and whose summary excludes it, or 0."""
        segments_by_id = {segment.id: segment for segment in self.store.conversations.list_segments(conversation.id)}
        branch = self.store.messages.iter_branch_reversed(question.tenant, conversation.head_id)
        used_segment_ids = (message.metadata.segment_id for message in branch)
        for segment_id in chain([conversation.segment_id], used_segment_ids, segments_by_id):
            segment = segments_by_id.get(segment_id)
            if segment and max(segment.after_message_id, segment.last_summarized_id) < question.id:
                return segment.id
        return 0

    @contextmanager
    def _switch_branch(self, conversation_id: int, *, is_same_segment: bool) -> Iterator[None]:
        """Suspend background work while the head moves, and then discard what belonged to the old branch."""
        with self.background_scheduler.suspend_conversation(conversation_id):
            self.background_scheduler.discard_unfinished_jobs(conversation_id)
            yield
            conversation = self.store.conversations.get(conversation_id)
            self.transcripts.evict_segment(conversation.segment_id)  # It is reloaded in pages, without blocking.
            self.summaries.sync_with_branch(conversation, is_same_segment=is_same_segment)
