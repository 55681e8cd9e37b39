"""The rendered history of a context segment, which is cached and extended incrementally."""

import asyncio
import operator
from bisect import bisect_right
from collections import OrderedDict
from collections.abc import Iterable, Iterator
from dataclasses import replace
from datetime import tzinfo
from pathlib import Path
from typing import get_args

from agents.context.message_rendering import render_message
from agents.prompts.image_selection import ImageSelector
from agents.prompts.token_budget import TokenBudget
from agents.prompts.tokens import ZERO_FEATURES, TokenFeatures, extract_message_features
from agents.prompts.turns import UNKNOWN_OUTCOME_PROMPT
from engine.model import ModelMessage, ToolCall
from memory.repositories.conversations import ContextSegment, Conversation
from memory.repositories.message_metadata import SystemPromptPart
from memory.repositories.messages import StoredMessage, get_last_questions
from memory.store import Store
from runtime.serialization import serialize_record

MAX_CACHED_TRANSCRIPTS = 256
RENDER_BATCH_SIZE = 400  # This many messages are rendered before control returns to the event loop.


class Transcript:
    """The history as two parallel lists, `stored_messages` and `model_messages`.

    A tool call that never received a result gets a placeholder result, which repeats the preceding stored message.
    """

    def __init__(
        self, segment: ContextSegment, token_budget: TokenBudget, timezone: tzinfo, image_selector: ImageSelector
    ) -> None:
        self.segment = segment
        self.token_budget = token_budget
        self.stored_messages: list[StoredMessage] = []
        self.model_messages: list[ModelMessage] = []
        self.pending_calls: list[ToolCall] = []
        segment_columns = serialize_record(segment)
        # The latest text of each section that the model has received, in the system prompt or in a change notice.
        self.announced_sections: dict[SystemPromptPart, str] = {
            part: segment_columns[part] for part in get_args(SystemPromptPart)
        }
        self._timezone = timezone
        self._feature_prefix_sums = [ZERO_FEATURES]
        self._image_selector = image_selector
        self._was_vision_supported = image_selector.is_vision_supported()
        self._attached_image_paths: list[Path] = []

    @property
    def head_id(self) -> int:
        return self.stored_messages[-1].id if self.stored_messages else self.segment.after_message_id

    def append_messages(self, messages: Iterable[StoredMessage]) -> None:
        for message in messages:
            metadata = message.metadata
            if message.role == "tool":
                del self.pending_calls[:1]
            else:
                for placeholder_result in self.build_missing_results():
                    self._append_rendered(self.stored_messages[-1], placeholder_result)
            # A summary notice from an earlier segment is superseded by this segment's own summary.
            if metadata.prompt_part and (metadata.prompt_part != "summary" or metadata.segment_id == self.segment.id):
                self.announced_sections[metadata.prompt_part] = metadata.prompt_part_text
            if metadata.cited_files:
                self._annotate_cited_files(metadata.cited_files)
            model_message = render_message(message, self.token_budget, self._timezone)
            if metadata.images:
                model_message = self._image_selector.attach_history_images(message, model_message, self.token_budget)
                self._attached_image_paths += model_message.image_paths
            self._append_rendered(message, model_message)
            if message.role != "tool":
                self.pending_calls = list(model_message.tool_calls)

    def has_valid_images(self) -> bool:
        """Return False if vision support has changed since rendering, or an attached image is missing or corrupt."""
        if self._was_vision_supported != self._image_selector.is_vision_supported():
            return False
        return all(map(self._image_selector.is_available, self._attached_image_paths))

    def list_image_message_ids(self) -> list[int]:
        message_pairs = zip(self.stored_messages, self.model_messages, strict=True)
        return [message.id for message, model_message in message_pairs if model_message.image_paths]

    def build_missing_results(self) -> list[ModelMessage]:
        """Return a placeholder result for each pending tool call."""
        return [ModelMessage("tool", UNKNOWN_OUTCOME_PROMPT, tool_call_id=call.id) for call in self.pending_calls]

    def get_features(self, start: int = 0, end: int | None = None) -> TokenFeatures:
        """Return the summed features of `model_messages[start:end]` in constant time."""
        end_sum = self._feature_prefix_sums[-1 if end is None else end]
        return tuple(map(operator.sub, end_sum, self._feature_prefix_sums[start], strict=False))

    def find_index_after(self, message_id: int) -> int:
        """Return the index of the first message whose id is greater than `message_id`."""
        return bisect_right(self.stored_messages, message_id, key=lambda message: message.id)

    def has_message(self, message: StoredMessage) -> bool:
        index = self.find_index_after(message.id - 1)
        return index < len(self.stored_messages) and self.stored_messages[index].id == message.id

    def list_turn_questions(self) -> list[StoredMessage]:
        """Return the message, or the coalesced messages, that the latest turn answers."""
        return get_last_questions(reversed(self.stored_messages))

    def find_turn_start(self) -> int:
        """Return the index of the latest turn's first question, or 0 if there is none."""
        questions = self.list_turn_questions()
        return self.find_index_after(questions[0].id - 1) if questions else 0

    def find_exchange_start(self) -> int:
        """Return the start index of the latest turn, including the file notes that directly precede it."""
        start = self.find_turn_start()
        while start and self.stored_messages[start - 1].metadata.is_file_note:
            start -= 1
        return start

    def list_file_notes(self) -> list[str]:
        return [message.text for message in self.stored_messages if message.metadata.is_file_note]

    def list_turn_responses(self) -> list[StoredMessage]:
        """Return the assistant messages of the latest turn."""
        return [message for message in self.stored_messages[self.find_turn_start() :] if message.role == "assistant"]

    def is_awaiting_answer(self) -> bool:
        for message in reversed(self.stored_messages):
            if not message.is_context_only:
                return message.role != "assistant" or bool(message.metadata.tool_calls)
        return False

    def iter_cut_indexes(self, *, reverse: bool = False) -> Iterator[int]:
        """Yield the indexes at which a cut neither splits a turn nor separates a question from its file notes."""
        turn_start = self.find_turn_start()
        indexes = range(len(self.model_messages))
        for index in reversed(indexes) if reverse else indexes:
            if self.model_messages[index].role != "user":
                continue
            if index and self.stored_messages[index - 1].metadata.is_file_note:
                continue
            if index == turn_start or not self.stored_messages[index].metadata.is_continuation:
                yield index

    def _append_rendered(self, message: StoredMessage, model_message: ModelMessage) -> None:
        self.stored_messages.append(message)
        self.model_messages.append(model_message)
        features = extract_message_features(model_message)
        prefix_sum = tuple(map(operator.add, self._feature_prefix_sums[-1], features, strict=False))
        self._feature_prefix_sums.append(prefix_sum)

    def _annotate_cited_files(self, file_names: tuple[str, ...]) -> None:
        """Append `file_names` to the latest question, because the injected chunks do not stay in the history."""
        turn_start = self.find_turn_start()
        last_questions = self.list_turn_questions()[-1:]
        rendered_turn = list(zip(self.stored_messages[turn_start:], self.model_messages[turn_start:], strict=True))
        del self.stored_messages[turn_start:]
        del self.model_messages[turn_start:]
        del self._feature_prefix_sums[turn_start + 1 :]
        for message, model_message in rendered_turn:
            if message in last_questions:
                text = f"{model_message.text}\n(Passages were shown from: {', '.join(file_names)})"
                model_message = replace(model_message, text=text)
            self._append_rendered(message, model_message)


class TranscriptCache:
    """An LRU cache of transcripts, so that a turn renders only its new messages."""

    def __init__(self, store: Store, timezone: tzinfo, image_selector: ImageSelector) -> None:
        self._store = store
        self._timezone = timezone
        self._image_selector = image_selector
        self._transcripts: OrderedDict[int, Transcript] = OrderedDict()  # The key is the segment id.

    def get_transcript(
        self, tenant: str, segment: ContextSegment, token_budget: TokenBudget, head_id: int
    ) -> Transcript:
        """Return the transcript of `segment` up to `head_id`. A cached transcript is extended in place if possible."""
        transcript = self._transcripts.pop(segment.id, None)
        if transcript and not _is_reusable(transcript, segment, token_budget):
            transcript = None
        if transcript is None or not self._extend_to_head(transcript, tenant, head_id):
            transcript = Transcript(segment, token_budget, self._timezone, self._image_selector)
            transcript.append_messages(self._store.messages.list_branch(tenant, head_id, segment.after_message_id))
        self._transcripts[segment.id] = transcript
        if len(self._transcripts) > MAX_CACHED_TRANSCRIPTS:
            self._transcripts.popitem(last=False)
        return transcript

    async def preload_transcript(self, conversation: Conversation, segment_id: int, token_budget: TokenBudget) -> None:
        """Render a long history in batches, so that it does not block the event loop."""
        if not segment_id or segment_id in self._transcripts:
            return
        segment = self._store.conversations.get_segment(segment_id)
        message_ids = self._store.messages.list_branch_ids(conversation.head_id, segment.after_message_id)
        for head_id in message_ids[RENDER_BATCH_SIZE::RENDER_BATCH_SIZE]:
            transcript = self.get_transcript(conversation.tenant, segment, token_budget, head_id)
            await asyncio.sleep(0)
            if self._transcripts.get(segment_id) is not transcript or transcript.head_id != head_id:
                return  # A concurrent command has completed or evicted the transcript.

    def withhold_images(self, message: StoredMessage, withheld_count: int) -> None:
        """Store how many images of `message` later prompts omit, and evict the transcripts that contain it."""
        self._store.messages.withhold_images(message, withheld_count)
        for segment_id, transcript in list(self._transcripts.items()):
            if transcript.has_message(message):
                del self._transcripts[segment_id]

    def evict_segment(self, segment_id: int) -> None:
        self._transcripts.pop(segment_id, None)

    def evict_all(self) -> None:
        self._transcripts.clear()

    def _extend_to_head(self, transcript: Transcript, tenant: str, head_id: int) -> bool:
        """Append the messages up to `head_id`. Return False if it is not the transcript's head or a descendant."""
        new_messages = self._store.messages.list_branch(tenant, head_id, after_id=transcript.head_id)
        base_id = new_messages[0].parent_id if new_messages else head_id
        if base_id != transcript.head_id:
            return False
        transcript.append_messages(new_messages)
        return True


def _is_reusable(transcript: Transcript, segment: ContextSegment, token_budget: TokenBudget) -> bool:
    return transcript.segment == segment and transcript.token_budget == token_budget and transcript.has_valid_images()
