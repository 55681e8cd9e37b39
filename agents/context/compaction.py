"""Compaction: choosing where to cut the history, preparing the next context segment, and switching to it."""

from dataclasses import dataclass, replace

from agents.context.context import SUMMARY_STRATEGY, ConversationContext
from agents.context.summary import compose_summary
from agents.context.system_prompt import SystemPromptManager
from agents.prompts.token_budget import (
    COMPACTION_THRESHOLD,
    FORCED_COMPACTION_THRESHOLD,
    HISTORY_CUT_RATIO,
    MAX_PRESSURE_AFTER_COMPACTION,
    WARNING_THRESHOLD,
)
from memory.repositories.chats import is_group_tenant
from memory.repositories.checkpoints import CheckpointRepository
from memory.repositories.conversations import ContextSegment
from memory.repositories.summaries import Summary
from memory.store import Store
from memory.summaries import SummaryService

MAX_SUMMARY_TOKENS = 1800
SUMMARY_MARGIN_TOKENS = 32  # This covers the heading and the quotation tags of the summary section.
PRESSURE_MARGIN = 0.02  # A cut aims this far below MAX_PRESSURE_AFTER_COMPACTION.


def get_summary_budget(context: ConversationContext) -> int:
    """Return the token limit of the next summary: what the rest of the system prompt leaves, within fixed bounds."""
    non_summary_tokens = context.tracker.system_tokens - context.estimator.estimate_text_tokens(context.segment.summary)
    available_tokens = context.token_budget.system_tokens - non_summary_tokens - SUMMARY_MARGIN_TOKENS
    min_tokens = context.token_budget.context_window // 25
    return min(MAX_SUMMARY_TOKENS, max(available_tokens, min_tokens))


def find_cut_index(context: ConversationContext, *, is_requested: bool) -> int:
    """Return the index of the first message that compaction retains.

    The last exchange is retained, unless the user requested compaction and there is no earlier exchange.
    """
    transcript = context.transcript
    min_removed_tokens = _compute_tokens_to_remove(context, is_requested=is_requested)
    max_cut_index = transcript.find_exchange_start()
    if not max_cut_index and is_requested and not transcript.is_awaiting_answer():
        max_cut_index = len(transcript.model_messages)
    for cut_index in transcript.iter_cut_indexes():
        if cut_index < max_cut_index and context.estimate_history_tokens(end=cut_index) >= min_removed_tokens:
            return cut_index
    return max_cut_index


def _compute_tokens_to_remove(context: ConversationContext, *, is_requested: bool) -> float:
    tracker = context.tracker
    summary_growth = get_summary_budget(context) - context.estimator.estimate_text_tokens(context.segment.summary)
    target_tokens = tracker.get_history_capacity(MAX_PRESSURE_AFTER_COMPACTION - PRESSURE_MARGIN) - summary_growth
    excess_tokens = tracker.history_tokens - target_tokens
    baseline_tokens = tracker.history_tokens if is_requested else tracker.get_history_capacity(COMPACTION_THRESHOLD)
    return max(HISTORY_CUT_RATIO * baseline_tokens, excess_tokens, 1)


@dataclass(kw_only=True)
class Compactor:
    store: Store
    system_prompts: SystemPromptManager
    checkpoints: CheckpointRepository
    summaries: SummaryService

    def update_pressure_warning(self, context: ConversationContext) -> None:
        """Save a checkpoint and warn the user once each time that pressure rises to WARNING_THRESHOLD."""
        conversation = context.conversation
        is_above_threshold = context.tracker.pressure >= WARNING_THRESHOLD
        if is_above_threshold == bool(conversation.is_context_warning_sent) or conversation.origin:
            return
        with self.store.db.begin_transaction():
            self.store.conversations.update(conversation, is_context_warning_sent=is_above_threshold)
            context.refresh_from_store()
            if is_above_threshold:
                checkpoint = self.checkpoints.add(conversation, "nearly full", is_automatic=True)
                self.store.outbox.add(
                    conversation.chat_id,
                    f"This conversation is nearly full, so I saved checkpoint {checkpoint.id}. "
                    "Its older part will soon give way to a summary, and stays in my memory word for word.",
                    is_silent=is_group_tenant(conversation.tenant),
                )

    def build_next_segment(
        self, context: ConversationContext, cut_index: int, generated_summary: str, latest_summary: Summary
    ) -> ContextSegment:
        """Return a segment whose history starts at `cut_index`.

        If `generated_summary` is empty, its summary is the previous one plus excerpts of the removed messages.
        """
        transcript = context.transcript
        segment = context.segment
        removed_messages = transcript.stored_messages[:cut_index]
        if latest_summary.last_summarized_id > segment.last_summarized_id:
            previous_summary = latest_summary.text
        else:
            previous_summary = transcript.announced_sections["summary"]
        summary = compose_summary(
            previous_summary,
            generated_summary,
            removed_messages,
            get_summary_budget(context),
            context.estimator.estimate_text_tokens,
        )
        after_message_id = removed_messages[-1].id if removed_messages else segment.after_message_id
        if generated_summary:
            last_summarized_id = transcript.head_id
        else:
            last_summarized_id = max(after_message_id, segment.last_summarized_id, latest_summary.last_summarized_id)
        return replace(
            segment, after_message_id=after_message_id, last_summarized_id=last_summarized_id, summary=summary
        )

    def prepare_next_context(self, context: ConversationContext, segment: ContextSegment) -> ConversationContext:
        """Store `segment` as the conversation's next segment, and return a context that uses it."""
        conversation = context.conversation
        current_segment = self.store.conversations.get_segment(conversation.segment_id)
        segment = replace(segment, compaction_count=current_segment.compaction_count + 1)
        if segment.thread_strategy:
            segment = replace(segment, thread_strategy=SUMMARY_STRATEGY)
        with self.store.db.begin_transaction():
            segment = self.system_prompts.save_segment(context, segment)
            self.store.conversations.update(conversation, next_segment_id=segment.id)
        return context.with_segment(segment)

    def get_prepared_context(self, context: ConversationContext) -> ConversationContext | None:
        """Return a context for the conversation's next segment, or None if none has been prepared."""
        conversation = context.conversation
        if not conversation.next_segment_id:
            return None
        return context.with_segment(self.store.conversations.get_segment(conversation.next_segment_id))

    def compact_if_full(self, context: ConversationContext) -> None:
        """Compact during a turn only if the prompt no longer fits.

        Otherwise compaction is left to the background scheduler, which prefills the new segment before it switches.
        """
        self.update_pressure_warning(context)
        if context.tracker.pressure >= FORCED_COMPACTION_THRESHOLD:
            self.compact_context(context)

    def compact_context(self, context: ConversationContext) -> None:
        """Switch to the prepared segment. If it is missing or too full, first build one without calling the model."""
        is_requested = context.conversation.is_compaction_requested
        previous_utilization = context.tracker.history_utilization
        next_context = self.get_prepared_context(context)
        if next_context is None or next_context.tracker.pressure >= MAX_PRESSURE_AFTER_COMPACTION:
            base_context = next_context or context
            if cut_index := find_cut_index(base_context, is_requested=is_requested):
                latest_summary = self.store.summaries.get(context.conversation.id)
                segment = self.build_next_segment(base_context, cut_index, "", latest_summary)
                next_context = self.prepare_next_context(context, segment)
        if next_context is None:
            return
        with self.store.db.begin_transaction():
            self.checkpoints.add(context.conversation, "before summarising", is_automatic=True)
            self.swap_segment(context, next_context.segment)
            if is_requested:
                change = f"{previous_utilization:.0%} to {next_context.tracker.history_utilization:.0%}"
                self.store.outbox.add(
                    context.conversation.chat_id,
                    f"Summarised: this conversation went from {change} full. /summary shows what I kept.",
                )
            self.store.conversations.update(
                context.conversation,
                is_compaction_requested=False,
                is_context_warning_sent=next_context.tracker.pressure >= WARNING_THRESHOLD,
            )
        context.refresh_from_store()

    def swap_segment(self, context: ConversationContext, segment: ContextSegment) -> None:
        """Make `segment` current, and store its summary unless the conversation already has a newer one."""
        with self.store.db.begin_transaction():
            if segment.last_summarized_id >= self.store.summaries.get(context.conversation.id).last_summarized_id:
                self.summaries.write_summary(
                    context.conversation, segment.summary, segment.last_summarized_id, keep_corrections=False
                )
            self.store.conversations.update(context.conversation, segment_id=segment.id, next_segment_id=0)
        context.release_caches()
        context.refresh_from_store()
