"""Maintenance of idle conversations: cache warming, compaction, fact extraction, checkpoint memos and captions."""

import asyncio
import sqlite3
from collections import Counter
from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import count

import structlog

from agents.context.background_client import NO_CONVERSATION_ID, BackgroundModelClient
from agents.context.compaction import Compactor, find_cut_index
from agents.context.context import SELECTION_STRATEGY, SUMMARY_STRATEGY, ContextFactory, ConversationContext
from agents.context.system_prompt import SystemPromptManager
from agents.context.threads import ThreadManager
from agents.crash_marker import MAX_CRASH_COUNT
from agents.extraction.backlog import ExtractionBacklog
from agents.extraction.service import ExtractionService
from agents.extraction.summarizer import Summarizer
from agents.prompts.image_selection import ImageSelector
from agents.prompts.maintenance import CHECKPOINT_MEMO_PROMPT
from agents.prompts.token_budget import COMPACTION_THRESHOLD, WARNING_THRESHOLD
from agents.vision.backlog import ImageBacklog
from engine.model import InvalidImageError
from memory.repositories.checkpoints import CheckpointRepository
from memory.repositories.conversations import ContextSegment, Conversation
from memory.repositories.messages import StoredMessage
from memory.store import Store
from runtime.tasks import cancel_and_wait

MAX_MEMO_TOKENS = 200
MAX_FALLBACK_MEMO_CHARS = 300
MAX_SINGLE_CACHE_HISTORY_TOKENS = 2000  # A Mac can prefill this much history in a short gap between messages.
TICK_INTERVAL_SECONDS = 2
TICKS_PER_HOUR = 3600 // TICK_INTERVAL_SECONDS
START_DELAY_SECONDS = 0.02  # This lets a message that is already queued start first.


@dataclass(kw_only=True)
class BackgroundScheduler:
    """Runs at most one maintenance task per conversation.

    A task can be cancelled at any await. Its successor resumes from the store and the engine's prompt cache.
    """

    store: Store
    context_factory: ContextFactory
    system_prompts: SystemPromptManager
    compactor: Compactor
    threads: ThreadManager
    checkpoints: CheckpointRepository
    background_client: BackgroundModelClient
    summarizer: Summarizer
    extraction_service: ExtractionService
    extraction_backlog: ExtractionBacklog
    image_backlog: ImageBacklog
    image_selector: ImageSelector
    # The next three mappings are keyed by conversation id.
    tasks: dict[int, asyncio.Task[None]] = field(default_factory=dict)
    _suspension_counts: Counter[int] = field(default_factory=Counter)
    _compaction_events: dict[int, asyncio.Event] = field(default_factory=dict)
    _image_backlog_task: asyncio.Task[None] | None = None  # Any other maintenance preempts this task.

    @contextmanager
    def suspend_conversation(self, conversation_id: int) -> Iterator[None]:
        """Suspend the maintenance of a conversation while the caller changes it, and restart it on exit."""
        self._suspension_counts[conversation_id] += 1
        self.restart_task(conversation_id)
        try:
            yield
        finally:
            self._suspension_counts -= Counter([conversation_id])  # The subtraction drops a key that reaches zero.
            self.restart_task(conversation_id)

    @contextmanager
    def suspend_conversations(self, conversations: list[Conversation]) -> Iterator[None]:
        """Suspend the maintenance of `conversations`, and discard their unfinished jobs.

        On exit, only those that were active or had a task are restarted, so that old ones are not prefilled again.
        """
        restart_ids = [
            conversation.id for conversation in conversations if conversation.is_active or conversation.id in self.tasks
        ]
        suspensions = Counter(conversation.id for conversation in conversations)
        self._suspension_counts.update(suspensions)
        for conversation_id in suspensions:
            self.restart_task(conversation_id)
            self.discard_unfinished_jobs(conversation_id)
        self.discard_unfinished_jobs(NO_CONVERSATION_ID)
        try:
            yield
        finally:
            self._suspension_counts -= suspensions
            for conversation_id in restart_ids:
                self.restart_task(conversation_id)

    def restart_task(self, conversation_id: int) -> None:
        """Cancel the conversation's task, and start a new one unless the conversation is suspended."""
        if self._image_backlog_task:
            self._image_backlog_task.cancel()
        if task := self.tasks.pop(conversation_id, None):
            task.cancel()
        if conversation_id not in self._suspension_counts:
            self._start_task(conversation_id, partial(self._maintain_conversation, conversation_id))

    def schedule_final_summary(self, conversation: Conversation) -> None:
        """Schedule a summary of a conversation that the user has left, for the system prompt of the next one."""
        if conversation.segment_id:
            self.store.summaries.set_due(conversation.id, True)
            self.restart_task(conversation.id)

    async def run(self) -> None:
        """Start the time-triggered work, which is extraction from idle conversations and the two backlogs."""
        for tick in count():
            with suppress(sqlite3.Error):  # An error such as a full disk may be resolved by the next tick.
                self._start_due_conversations(retry_summaries=tick % TICKS_PER_HOUR == 0)
                self._start_backlog_if_idle()
            await asyncio.sleep(TICK_INTERVAL_SECONDS)

    def can_compact(self, conversation: Conversation) -> bool:
        return bool(find_cut_index(self.system_prompts.preview_context(conversation), is_requested=True))

    async def compact_conversation(self, conversation_id: int) -> None:
        """Request a compaction, and wait until it succeeds or fails. It continues if the wait is cancelled."""
        with self.suspend_conversation(conversation_id):
            conversation = self.system_prompts.ensure_first_segment(conversation_id)
            self.store.conversations.update(conversation, is_compaction_requested=True)
        await self._compaction_events.setdefault(conversation_id, asyncio.Event()).wait()

    def discard_unfinished_jobs(self, conversation_id: int) -> None:
        self.background_client.discard_unfinished_jobs(conversation_id)

    async def close(self) -> None:
        tasks = list(self.tasks.values())
        if self._image_backlog_task:
            tasks.append(self._image_backlog_task)
        await cancel_and_wait(tasks)

    def _start_due_conversations(self, *, retry_summaries: bool) -> None:
        pending_summary_ids = self.extraction_service.list_pending_summary_conversation_ids() if retry_summaries else []
        for conversation_id in (*pending_summary_ids, *self.extraction_service.poll_idle_conversation_ids()):
            if conversation_id not in self.tasks:
                self.restart_task(conversation_id)

    def _start_backlog_if_idle(self) -> None:
        """Start the extraction backlog or else the image backlog, unless a conversation has a task or is suspended."""
        if self.tasks or self._suspension_counts:
            return
        if batch := self.extraction_backlog.get_next_batch():
            # The batch runs as the task of its conversation, so that /forget cancels it.
            self._start_task(batch[0].conversation_id, partial(self._process_extraction_batch, batch))
            return
        is_processing_images = self._image_backlog_task and not self._image_backlog_task.done()
        if not is_processing_images and self.image_backlog.get_next_image():
            self._image_backlog_task = asyncio.create_task(self._process_image_backlog())

    def _start_task(self, conversation_id: int, job: Callable[[], Awaitable[None]]) -> None:
        self.tasks[conversation_id] = asyncio.create_task(self._run_job(conversation_id, job))

    async def _run_job(self, conversation_id: int, job: Callable[[], Awaitable[None]]) -> None:
        try:
            await asyncio.sleep(START_DELAY_SECONDS)
            await job()
            conversation = self.store.conversations.get(conversation_id)
            if conversation.crash_count:
                self.store.conversations.update(conversation, crash_count=0)
        except InvalidImageError as error:
            self.image_selector.quarantine_image(error.path)
            self.restart_task(conversation_id)
        except Exception:
            # No turn depends on the result of maintenance, and the next reply restarts the task.
            structlog.get_logger().exception("conversation_maintenance_failed", conversation_id=conversation_id)
        finally:
            if self.tasks.get(conversation_id) is asyncio.current_task():
                del self.tasks[conversation_id]
                self._notify_compaction_waiters(conversation_id)

    def _notify_compaction_waiters(self, conversation_id: int) -> None:
        if event := self._compaction_events.pop(conversation_id, None):
            event.set()

    async def _process_extraction_batch(self, batch: list[StoredMessage]) -> None:
        await self.extraction_backlog.process_batch(batch)
        # On a server with a single prompt cache, the batch has evicted the conversation most likely to continue.
        for latest_conversation in self.store.conversations.list_recent(1):
            if latest_conversation.id == batch[0].conversation_id:
                await self._maintain_conversation(latest_conversation.id)
            else:
                self.restart_task(latest_conversation.id)

    async def _process_image_backlog(self) -> None:
        while not self.tasks and (image := self.image_backlog.get_next_image()):
            await self.image_backlog.process_image(image)
            await asyncio.sleep(START_DELAY_SECONDS)
        # The images may have evicted the prompt cache of the conversation most likely to continue.
        for latest_conversation in self.store.conversations.list_recent(1):
            if not self.tasks:
                self.restart_task(latest_conversation.id)

    async def _maintain_conversation(self, conversation_id: int) -> None:
        conversation = self.store.conversations.get(conversation_id)
        next_items = self.store.inbox.list_open_items(conversation.chat_id, limit=1)
        is_answer_pending = any(conversation_id in item.pending_conversation_ids for item in next_items)
        if conversation.segment_id and not conversation.origin and not is_answer_pending:
            context = await self.context_factory.load_context(conversation)
            self.system_prompts.append_change_notices(context)
            await self._run_maintenance_steps(context)

    async def _run_maintenance_steps(self, context: ConversationContext) -> None:
        self.compactor.update_pressure_warning(context)
        if context.conversation.crash_count >= MAX_CRASH_COUNT:
            # This conversation keeps crashing the engine, so it is maintained without the model.
            if _should_prepare_compaction(context):
                self.compactor.compact_context(context)
            self.extraction_service.defer_to_backlog(context.conversation)
            return
        if context.conversation.is_active:
            await self.background_client.warm_cache(context)
            if context.conversation.main_conversation_id:
                await self._update_thread_strategy(context)
            if _should_prepare_compaction(context):
                await self._prepare_compaction(context)
        await self._run_extraction(context)
        await self._write_checkpoint_memos(context)
        if context.conversation.is_active:
            await self.image_backlog.image_captioner.caption_in_context(context)

    async def _run_extraction(self, context: ConversationContext) -> None:
        """Extract facts and update the summary if they are due, and prefill any change notices that result."""
        if self.extraction_service.is_due(context.conversation):
            await self.extraction_service.extract_facts(context)
        await self.extraction_service.finalize_new_facts(context.conversation)
        await self.extraction_service.update_summary_if_due(context)
        previous_head_id = context.transcript.head_id
        self.system_prompts.append_change_notices(context)
        if context.conversation.is_active and context.transcript.head_id != previous_head_id:
            await self.background_client.warm_cache(context)

    async def _prepare_compaction(self, context: ConversationContext) -> None:
        """Build and prefill the next context segment, and switch to it if the compaction is due.

        A server with a single prompt cache cannot prefill the next segment while it holds the current one.
        In that case the switch is immediate, and the next segment has a short history.
        """
        conversation = context.conversation
        model_profile = await self.background_client.model.wait_until_ready()
        has_single_cache = model_profile.has_single_prompt_cache
        await self.context_factory.transcripts.preload_transcript(
            conversation, conversation.next_segment_id, context.token_budget
        )
        next_context = self.compactor.get_prepared_context(context)
        if next_context is None:
            cut_index = find_cut_index(context, is_requested=conversation.is_compaction_requested)
            if not cut_index:
                return
            # An interrupted job indicates short idle periods, in which the compaction has priority over extraction.
            if not self.background_client.has_interrupted_job(context):
                await self.extraction_service.extract_facts(context)
            if has_single_cache:
                cut_index = max(cut_index, _find_single_cache_cut_index(context))
            next_segment = await self._build_summarized_segment(context, cut_index)
            next_context = self.compactor.prepare_next_context(context, next_segment)
        if not has_single_cache:
            await self.background_client.warm_cache(next_context)
        context.refresh_from_store()
        is_due = context.tracker.pressure >= COMPACTION_THRESHOLD or context.conversation.is_compaction_requested
        if is_due or has_single_cache:
            self.compactor.compact_context(context)
            self._notify_compaction_waiters(conversation.id)
            self.discard_unfinished_jobs(conversation.id)
            await self.background_client.warm_cache(context)

    async def _update_thread_strategy(self, context: ConversationContext) -> None:
        """Switch a thread to a new, prefilled segment if it now needs another view of its main conversation."""
        strategy = self.threads.select_strategy(context)
        if strategy == context.segment.thread_strategy:
            return
        segment = self.threads.build_selection_segment(context)
        if strategy != SELECTION_STRATEGY:
            parent_context = self.threads.get_parent_context(context)
            cut_index = parent_context.transcript.find_turn_start()
            summarized_segment = await self._build_summarized_segment(parent_context, cut_index)
            segment = replace(summarized_segment, thread_strategy=SUMMARY_STRATEGY)
        stored_segment = self.system_prompts.save_segment(context, segment)
        await self.background_client.warm_cache(context.with_segment(stored_segment))
        self.compactor.swap_segment(context, stored_segment)

    async def _write_checkpoint_memos(self, context: ConversationContext) -> None:
        """Attach a memo to each checkpoint that has none.

        The model can describe only the current branch, so a checkpoint on an abandoned one gets its last question.
        """
        conversation = context.conversation
        generated_memo = None
        for checkpoint in self.checkpoints.list_without_memo(conversation):
            branch = self.store.messages.iter_branch_reversed(conversation.tenant, checkpoint.head_id)
            question = next((message for message in branch if message.role == "user"), None)
            if question is None:
                continue
            memo = question.text[:MAX_FALLBACK_MEMO_CHARS]
            if not question.is_abandoned:
                if generated_memo is None:
                    generated_memo = await self.background_client.generate_text(
                        context, CHECKPOINT_MEMO_PROMPT, MAX_MEMO_TOKENS
                    )
                memo = generated_memo or memo
            self.checkpoints.attach_memo(conversation, checkpoint, memo)

    async def _build_summarized_segment(self, context: ConversationContext, cut_index: int) -> ContextSegment:
        """Return a segment whose history starts at `cut_index`, with a summary of the earlier messages."""
        generated_summary = await self.summarizer.summarize_for_compaction(context)
        stored_summary = self.store.summaries.get(context.conversation.id)
        return await asyncio.to_thread(
            self.compactor.build_next_segment, context, cut_index, generated_summary, stored_summary
        )


def _should_prepare_compaction(context: ConversationContext) -> bool:
    return context.tracker.pressure >= WARNING_THRESHOLD or context.conversation.is_compaction_requested


def _find_single_cache_cut_index(context: ConversationContext) -> int:
    """Return the first cut index that leaves at most MAX_SINGLE_CACHE_HISTORY_TOKENS, or only the last exchange."""
    last_exchange_index = context.transcript.find_exchange_start()
    for index in context.transcript.iter_cut_indexes():
        if index < last_exchange_index and context.estimate_history_tokens(index) <= MAX_SINGLE_CACHE_HISTORY_TOKENS:
            return index
    return last_exchange_index
