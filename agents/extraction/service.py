"""Scheduling of fact extraction and summaries, and notification of new facts. Progress is recorded in the store."""

from dataclasses import dataclass, field
from functools import cache

from agents.context.context import ConversationContext
from agents.extraction.fact_extractor import FactExtractor
from agents.extraction.profile_compactor import compact_profile
from agents.extraction.remember_tool import REMEMBER_TOOL_NAME
from agents.extraction.summarizer import Summarizer
from agents.personas import PersonaRegistry
from memory.profile import ProfileService, strip_date_prefix
from memory.repositories.conversations import Conversation
from memory.repositories.facts import Fact
from memory.repositories.messages import StoredMessage
from memory.repositories.users import UserRepository
from memory.store import Store
from runtime.errors import ActionableError

MIN_IDLE_SECONDS = 120
EXTRACTION_INTERVAL_MESSAGES = 10
MAX_BATCH_MESSAGES = 20
# No task is processing a conversation whose messages are pending for this long, so they move to the backlog.
STALE_AFTER_SECONDS = 24 * 3600
# A new summary requires this much text since the last one. The second minimum applies once the user has left.
MIN_SUMMARY_INPUT_CHARS = 600
MIN_FINAL_SUMMARY_INPUT_CHARS = 60


@dataclass(kw_only=True)
class ExtractionService:
    """Decides when a conversation needs fact extraction or a summary, and maintains the queue of pending messages."""

    store: Store
    users: UserRepository
    personas: PersonaRegistry
    profiles: ProfileService
    fact_extractor: FactExtractor
    summarizer: Summarizer
    is_enabled: bool
    # This holds the latest enqueue time, by conversation id, of the conversations that were idle at the last poll.
    _idle_enqueue_times: dict[int, float] = field(default_factory=dict)

    def is_due(self, conversation: Conversation) -> bool:
        """Return whether `conversation` has pending messages, and has enough of them, is idle or has been left."""
        # This check precedes the query, because every message ever sent is pending while extraction is disabled.
        if not self._can_extract(conversation):
            return False
        enqueue_times = self.store.pending_extractions.get_enqueue_times(conversation.id)
        if not enqueue_times:
            return False
        is_idle = abs(self.store.clock() - max(enqueue_times.values())) >= MIN_IDLE_SECONDS
        return len(enqueue_times) >= EXTRACTION_INTERVAL_MESSAGES or is_idle or self._has_user_left(conversation)

    def list_pending_summary_conversation_ids(self) -> list[int]:
        """Return the ids of the conversations whose summary is still due, as after a shutdown or a model failure."""
        return [
            conversation_id
            for conversation_id in self.store.summaries.list_due_conversation_ids()
            if self._can_extract(self.store.conversations.get(conversation_id))
        ]

    def poll_idle_conversation_ids(self) -> list[int]:
        """Return the ids of idle conversations with pending messages, once per idle period. Defer the stale ones."""
        now = self.store.clock()
        latest_enqueue_times = self.store.pending_extractions.get_latest_enqueue_times() if self.is_enabled else {}
        idle_enqueue_times = {}
        newly_idle_ids = []
        for conversation_id, enqueued_at in latest_enqueue_times.items():
            was_reported = self._idle_enqueue_times.get(conversation_id) == enqueued_at
            if was_reported and now - enqueued_at > STALE_AFTER_SECONDS:
                self.defer_to_backlog(self.store.conversations.get(conversation_id))
            elif abs(now - enqueued_at) >= MIN_IDLE_SECONDS:
                idle_enqueue_times[conversation_id] = enqueued_at
                if not was_reported:
                    newly_idle_ids.append(conversation_id)
        self._idle_enqueue_times = idle_enqueue_times
        return newly_idle_ids

    async def extract_facts(self, context: ConversationContext) -> None:
        """Extract facts from the latest pending messages in `context`, and move the unprocessed ones to the backlog."""
        conversation = context.conversation
        if not self._can_extract(conversation):
            return
        queue = self.store.pending_extractions
        enqueue_times = queue.get_enqueue_times(conversation.id)
        pending_ids = list(enqueue_times)
        pending_messages = [message for message in context.transcript.stored_messages if message.id in enqueue_times]
        if not context.persona.profile:
            queue.delete(pending_ids)
        elif messages := self.filter_eligible_messages(pending_messages[-MAX_BATCH_MESSAGES:]):
            if any(schema.name == REMEMBER_TOOL_NAME for schema in context.tool_schemas):
                is_extracted = await self.fact_extractor.extract_in_context(context, messages)
            else:
                is_extracted = await self.fact_extractor.extract_standalone(conversation, messages)
            if is_extracted:
                self.mark_processed(messages)
        with self.store.db.begin_transaction():
            queue.move_to_backlog(pending_ids)
            if pending_ids and self._has_enough_text_for_summary(context):
                self.store.summaries.set_due(conversation.id, True)

    def filter_eligible_messages(self, messages: list[StoredMessage]) -> list[StoredMessage]:
        """Return the `messages` that may contribute to the profile, and dequeue the others.

        A message is ineligible if it is abandoned, or if its agent or all the agents that it addressed have opted out.
        """
        is_profile_enabled = cache(self._is_profile_enabled)

        def is_eligible(message: StoredMessage) -> bool:
            addressed_agents = [copy.agent for copy in (message, *self._list_copies(message)) if copy.is_question]
            if not is_profile_enabled(message.agent) or message.is_abandoned:
                return False
            return not addressed_agents or any(map(is_profile_enabled, addressed_agents))

        eligible_messages = list(filter(is_eligible, messages))
        self.store.pending_extractions.delete([message.id for message in messages if message not in eligible_messages])
        return eligible_messages

    def mark_processed(self, messages: list[StoredMessage]) -> None:
        """Dequeue `messages`, and the passive copies of them that the other agents in a group have stored."""
        agents = {message.agent for message in messages}
        passive_copy_ids = [
            copy.id
            for message in messages
            for copy in self._list_copies(message)
            if copy.metadata.is_passive and copy.agent not in agents
        ]
        self.store.pending_extractions.delete([message.id for message in messages] + passive_copy_ids)

    async def update_summary_if_due(self, context: ConversationContext) -> None:
        """Update the working summary if it is due. It remains due if the model fails."""
        if self.store.summaries.get(context.conversation.id).is_due and self._can_extract(context.conversation):
            # A compaction may have written a summary since this one became due.
            is_current = not self._has_enough_text_for_summary(context) or await self.summarizer.update_summary(context)
            self.store.summaries.set_due(context.conversation.id, not is_current)

    def defer_to_backlog(self, conversation: Conversation) -> None:
        """Move the pending messages of `conversation` to the backlog, and cancel its pending summary."""
        pending_ids = list(self.store.pending_extractions.get_enqueue_times(conversation.id))
        self.store.pending_extractions.move_to_backlog(pending_ids)
        self.store.summaries.set_due(conversation.id, False)

    async def finalize_new_facts(self, conversation: Conversation) -> None:
        """Compact the profile if its new facts require that, and report them in the chat of `conversation`."""
        if not self.profiles.facts.list_unnotified(conversation.tenant):
            return
        await compact_profile(
            self.profiles, self.fact_extractor, conversation, use_model=self._can_extract(conversation)
        )
        self.notify_new_facts(conversation)

    def notify_new_facts(self, conversation: Conversation) -> None:
        """Report every profile change that the tenant has not been shown yet, in the chat of `conversation`."""
        tenant = conversation.tenant
        facts = self.profiles.facts
        changed_facts = facts.list_unnotified(tenant)
        if not changed_facts:
            return
        changed_ids = {fact.id for fact in changed_facts}
        replaced_facts = [fact for fact in facts.list_for_tenant(tenant) if fact.successor_id in changed_ids]
        text = _format_notice(changed_facts, replaced_facts)
        with self.store.db.begin_transaction():
            notice_id = facts.mark_notified(changed_facts)
            self.store.outbox.add(
                conversation.chat_id,
                text,
                buttons=[("Undo", f"/unlearn {notice_id}")],
                sources=[fact.ref for fact in changed_facts + replaced_facts],
                is_silent=True,
            )

    def _list_copies(self, message: StoredMessage) -> list[StoredMessage]:
        """Return the copies of `message`, such as those that the other agents in a group have stored."""
        links = self.store.provenance.list_sources("messages", [message.id])
        copy_ids = (
            link.source.id for link in links if link.relation == "made from" and link.source.table == "messages"
        )
        return self.store.messages.get_many(message.tenant, copy_ids)

    def _is_profile_enabled(self, agent: str) -> bool:
        """Return whether `agent` contributes to the profile. A missing or invalid persona is assumed to opt out."""
        try:
            return self.personas.get(agent).profile
        except ActionableError:
            return False

    def _has_user_left(self, conversation: Conversation) -> bool:
        """Return whether the user has switched to another conversation or, in a private chat, to another agent.

        A group talks to several agents at once, so its current agent is ignored.
        """
        chat = self.store.chats.get(conversation.chat_id)
        has_switched_agent = not chat.is_group and chat.agent not in ("", conversation.agent)
        return not conversation.is_active or has_switched_agent

    def _can_extract(self, conversation: Conversation) -> bool:
        return self.is_enabled and self.users.is_authorized(self.store.chats.get(conversation.chat_id))

    def _has_enough_text_for_summary(self, context: ConversationContext) -> bool:
        conversation = context.conversation
        transcript = context.transcript
        last_summarized_id = max(
            self.store.summaries.get(conversation.id).last_summarized_id,
            context.segment.last_summarized_id,
            conversation.branch_message_id,
        )
        new_messages = transcript.stored_messages[transcript.find_index_after(last_summarized_id) :]
        min_chars = MIN_FINAL_SUMMARY_INPUT_CHARS if self._has_user_left(conversation) else MIN_SUMMARY_INPUT_CHARS
        return sum(len(message.text) for message in new_messages if message.role != "note") >= min_chars


def _format_notice(changed_facts: list[Fact], replaced_facts: list[Fact]) -> str:
    """Return the message that lists the added, replaced and retired facts for the user."""
    facts_by_heading = {
        "I will remember:": [fact for fact in changed_facts if fact.state == "current"],
        "In place of:": replaced_facts,
        "To make room, these are now found only by searching:": [
            fact for fact in changed_facts if fact.state == "retired"
        ],
    }
    return "\n\n".join(
        "\n".join([heading, *(f"• {strip_date_prefix(fact.line)}" for fact in facts)])
        for heading, facts in facts_by_heading.items()
        if facts
    )
