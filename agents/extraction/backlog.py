"""Fact extraction from old and imported messages. It runs in batches, newest first, while the inbox is idle."""

from dataclasses import dataclass

from agents.crash_marker import MAX_CRASH_COUNT
from agents.extraction.service import ExtractionService
from agents.prompts.tokens import approximate_tokens
from memory.repositories.messages import StoredMessage
from memory.store import Store

MIN_IDLE_SECONDS = 300
BATCH_DELAY_SECONDS = 30
FAILURE_BACKOFF_SECONDS = 3600
MAX_FAILURE_COUNT = 3  # A batch is skipped after this many consecutive failures.
MAX_BATCH_MESSAGES = 40
MESSAGE_OVERHEAD_TOKENS = 20  # This covers the timestamp and the speaker that precede each message.
MIN_FACTS_PER_NOTICE = 15  # Without a minimum, a long history would produce a notice for every batch.


@dataclass(kw_only=True)
class ExtractionBacklog:
    """Selects and processes batches of backlog messages, with a delay between batches and a backoff after failures."""

    store: Store
    extraction_service: ExtractionService
    _delay_started_at: float = 0
    _consecutive_failure_count: int = 0

    def get_next_batch(self) -> list[StoredMessage]:
        """Return one tenant's next batch, oldest message first. It is empty if there is none or none is due yet."""
        now = self.store.clock()
        delay_seconds = FAILURE_BACKOFF_SECONDS if self._consecutive_failure_count else BATCH_DELAY_SECONDS
        has_delay_elapsed = abs(now - self._delay_started_at) >= delay_seconds
        is_idle = self.store.inbox.is_idle_since(now - MIN_IDLE_SECONDS)
        if not (self.extraction_service.is_enabled and is_idle and has_delay_elapsed):
            return []
        self._delay_started_at = now
        tenants = set(self.store.conversations.get_tenants_by_conversation().values())
        for tenant in filter(self._is_authorized, sorted(tenants)):
            if batch := self._build_batch(tenant):
                return batch
        return []

    async def process_batch(self, batch: list[StoredMessage]) -> None:
        """Extract facts from `batch`, and dequeue it unless it failed and can be retried."""
        conversation = self.store.conversations.get(batch[0].conversation_id)
        is_crashing = conversation.crash_count >= MAX_CRASH_COUNT
        fact_extractor = self.extraction_service.fact_extractor
        is_extracted = not is_crashing and await fact_extractor.extract_standalone(conversation, batch)
        self._consecutive_failure_count = 0 if is_extracted else self._consecutive_failure_count + 1
        if is_extracted or is_crashing or self._consecutive_failure_count == MAX_FAILURE_COUNT:
            self.extraction_service.mark_processed(batch)
            self._consecutive_failure_count = 0
        self._delay_started_at = self.store.clock()
        await self._notify_facts_if_due(conversation.tenant)

    async def _notify_facts_if_due(self, tenant: str) -> None:
        """Report new facts in the tenant's latest active conversation, once there are enough or the backlog ends."""
        has_enough_facts = len(self.extraction_service.profiles.facts.list_unnotified(tenant)) >= MIN_FACTS_PER_NOTICE
        conversations = self.store.conversations.list_for_tenant(tenant)
        active_conversations = [conversation for conversation in conversations if conversation.is_active]
        if not active_conversations:
            return
        if has_enough_facts or not self.store.pending_extractions.list_backlog_ids(tenant, 1):
            latest_conversation = max(active_conversations, key=lambda conversation: conversation.head_id)
            await self.extraction_service.finalize_new_facts(latest_conversation)

    def _is_authorized(self, tenant: str) -> bool:
        """Return whether the tenant has an authorized chat, or has no chats at all."""
        chats = self.store.chats.list_for_tenant(tenant)
        return not chats or any(map(self.extraction_service.users.is_authorized, chats))

    def _build_batch(self, tenant: str) -> list[StoredMessage]:
        """Return the newest backlog messages that fit the token budget, oldest first. The newest is always included."""
        remaining_tokens = self.extraction_service.fact_extractor.get_batch_token_budget()
        message_ids = self.store.pending_extractions.list_backlog_ids(tenant, MAX_BATCH_MESSAGES)
        messages = self.store.messages.get_many(tenant, message_ids)
        batch: list[StoredMessage] = []
        for message in reversed(self.extraction_service.filter_eligible_messages(messages)):
            remaining_tokens -= approximate_tokens(message.text) + MESSAGE_OVERHEAD_TOKENS
            if remaining_tokens >= 0 or not batch:
                batch.append(message)
        return batch[::-1]
