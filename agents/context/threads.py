"""Threads: side conversations that inherit a main conversation up to a branch point and never modify it."""

from dataclasses import dataclass, replace
from itertools import islice

from agents.context.context import (
    SELECTION_STRATEGY,
    SLIDING_WINDOW_STRATEGY,
    SUMMARY_STRATEGY,
    ContextFactory,
    ConversationContext,
)
from agents.context.system_prompt import SystemPromptManager
from memory.repositories.chats import Chat
from memory.repositories.conversations import ContextSegment, Conversation
from memory.repositories.messages import StoredMessage
from memory.store import Store

SELECTION_THRESHOLD = 0.6
SUMMARY_THRESHOLD = 0.9
SELECTED_MESSAGE_COUNT = 5
DEFAULT_INHERITED_MESSAGE_COUNT = 8


@dataclass(kw_only=True)
class ThreadManager:
    """Creates threads, and selects how much of the main conversation their prompts include."""

    store: Store
    context_factory: ContextFactory
    system_prompts: SystemPromptManager

    def create_thread(
        self, chat: Chat, main_conversation: Conversation, branch_message: StoredMessage | None
    ) -> Conversation:
        """Create a thread that branches at `branch_message`, or at the head of `main_conversation` if that is None.

        The thread copies the segment in which `branch_message` was generated, so that it hits the same prompt cache.
        """
        conversations = self.store.conversations
        if branch_message:
            agent = branch_message.agent
            branch_message_id = branch_message.id
            segment = conversations.get_segment(branch_message.metadata.segment_id)
        else:
            agent = main_conversation.agent
            branch_message_id = main_conversation.head_id
            segment_id = self.system_prompts.ensure_first_segment(main_conversation.id).segment_id
            after_message_id = self._find_id_before_last_messages(
                main_conversation.tenant, branch_message_id, DEFAULT_INHERITED_MESSAGE_COUNT
            )
            segment = replace(conversations.get_segment(segment_id), after_message_id=after_message_id)
        with self.store.db.begin_transaction():
            thread = conversations.start_conversation(
                chat.id,
                chat.tenant,
                agent,
                main_conversation_id=main_conversation.id,
                branch_message_id=branch_message_id,
            )
            first_segment_id = conversations.add_segment(
                replace(segment, conversation_id=thread.id, compaction_count=0, thread_strategy=SLIDING_WINDOW_STRATEGY)
            )
            self.store.chats.set_agent(chat, agent)
            return conversations.update(thread, segment_id=first_segment_id, thinking=main_conversation.thinking)

    async def fit_to_context_window(self, thread: Conversation) -> None:
        """Abbreviate the history that a new thread inherits, if it uses too much of the context window."""
        factory = self.context_factory
        token_budget = factory.window_limits.get_token_budget(factory.personas.get(thread.agent), thread.id)
        await factory.transcripts.preload_transcript(thread, thread.segment_id, token_budget)
        context = factory.create_context(thread.id)
        if self.select_strategy(context) != SLIDING_WINDOW_STRATEGY:
            segment = self.system_prompts.save_segment(context, self.build_selection_segment(context))
            self.store.conversations.update(thread, segment_id=segment.id)

    def get_parent_context(self, context: ConversationContext) -> ConversationContext:
        """Return the context of a thread's main conversation up to the branch point."""
        thread = context.conversation
        return context.with_segment(self.store.conversations.list_segments(thread.id)[0], thread.branch_message_id)

    def select_strategy(self, context: ConversationContext) -> str:
        """Return the strategy for the pressure that the thread would have with its inherited history unabbreviated."""
        current_strategy = context.segment.thread_strategy
        if current_strategy == SUMMARY_STRATEGY:
            return SUMMARY_STRATEGY
        pressure = context.tracker.pressure
        if current_strategy == SELECTION_STRATEGY:
            thread_start = context.transcript.find_index_after(context.conversation.branch_message_id)
            thread_tokens = context.estimate_history_tokens(thread_start)
            parent_tokens = self.get_parent_context(context).tracker.used_tokens
            pressure = (parent_tokens + thread_tokens) / context.token_budget.context_window
        if pressure > SUMMARY_THRESHOLD:
            return SUMMARY_STRATEGY
        return SELECTION_STRATEGY if pressure >= SELECTION_THRESHOLD else current_strategy

    def build_selection_segment(self, context: ConversationContext) -> ContextSegment:
        """Return a segment that inherits only the last SELECTED_MESSAGE_COUNT messages before the branch point."""
        thread = context.conversation
        after_message_id = self._find_id_before_last_messages(
            thread.tenant, thread.branch_message_id, SELECTED_MESSAGE_COUNT
        )
        return replace(context.segment, after_message_id=after_message_id, thread_strategy=SELECTION_STRATEGY)

    def _find_id_before_last_messages(self, tenant: str, head_id: int, message_count: int) -> int:
        """Return the id of the message before the branch's last `message_count` user-visible messages, or 0."""
        visible_messages = (
            message
            for message in self.store.messages.iter_branch_reversed(tenant, head_id)
            if message.role in ("user", "assistant") and not message.metadata.tool_calls
        )
        last_messages = list(islice(visible_messages, message_count))
        return last_messages[-1].parent_id if last_messages else 0
