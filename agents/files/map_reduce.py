"""Map-reduce over a file that exceeds the context window: notes on each fragment, merged until they fit a budget."""

import asyncio
import math
from contextlib import aclosing
from dataclasses import dataclass, replace

from agents.context.window_limits import ContextWindowLimits
from agents.crash_marker import CrashMarker
from agents.delegation_limits import DelegationLimits
from agents.files.catalog import CatalogFile, FileCatalog
from agents.files.spans import fit_span, split_into_spans
from agents.personas import PersonaRegistry
from agents.prompts.files import (
    MISSING_NOTES_PROMPT,
    format_map_instruction,
    format_map_reduce_result,
    format_map_reduce_started_result,
    format_map_reduce_system_prompt,
    format_reduce_instruction,
)
from agents.prompts.quoting import quote_untrusted
from agents.prompts.token_budget import TokenBudget
from agents.prompts.tokens import approximate_tokens
from agents.tool import RunContext, ToolContext
from engine.model import Model, ModelMessage, ModelRequest, ModelResponse
from knowledge.documents.contents import FileContents
from memory.repositories.conversations import Conversation
from memory.repositories.inbox import InboundMessage
from memory.repositories.message_metadata import MessageMetadata
from memory.repositories.provenance import build_message_refs
from memory.store import Store
from runtime.errors import ToolError

# The step names are stored with the notes, so that an interrupted task resumes.
MAP_STEP = "read_piece"
REDUCE_STEP = "merge_notes"
INSTRUCTION_FORMATTERS = {MAP_STEP: format_map_instruction, REDUCE_STEP: format_reduce_instruction}

MAX_FRAGMENT_TOKENS = 8000
MAX_FRAGMENT_COUNT = 300
MAX_NOTE_TOKENS = 400  # The limit for one map or reduce step.
MAX_RESULT_TOKENS = 6000
PROGRESS_STAGE_COUNT = 4  # The chat gets a progress message after every stage except the last.
MIN_STAGE_FRAGMENTS = 3


@dataclass(frozen=True)
class SpanNotes:
    """The model's notes on a range of lines."""

    span: range
    text: str


@dataclass(kw_only=True)
class MapReduceReader:
    """Runs map-reduce tasks. The notes are messages of a subagent conversation, so a task resumes after a crash."""

    store: Store
    model: Model
    personas: PersonaRegistry
    window_limits: ContextWindowLimits
    file_catalog: FileCatalog
    delegation_limits: DelegationLimits
    crash_marker: CrashMarker

    async def start_task(self, tool_context: ToolContext, file: CatalogFile, contents: FileContents, task: str) -> str:
        """Enqueue the task, and return the tool result.

        A subagent cannot receive a result after its turn, so for a subagent the task runs inline.
        """
        run_context = tool_context.run_context
        agent = tool_context.conversation.agent
        tenant = tool_context.conversation.tenant
        token_budget = self._get_token_budget(agent)
        versioned_name = file.name if file.is_outdated else f"{file.name}@{file.version}"
        await _split_into_fragments(contents, token_budget)  # This rejects a file that is too long.
        source_message_ids = await self.file_catalog.list_source_message_ids(tenant, file)
        with self.store.db.begin_transaction():
            origin = f"read:{tool_context.message_id}:{tool_context.call_index}"
            conversation = self.store.conversations.get_or_create_by_origin(run_context.chat.id, tenant, agent, origin)
            if not conversation.head_id:
                self.delegation_limits.record_hop(run_context)
                sources = build_message_refs([tool_context.message_id, *source_message_ids])
                self.store.messages.append_message(
                    conversation,
                    "user",
                    task,
                    sources=sources,
                    speaker=agent,
                    metadata=MessageMetadata(is_generated=True),
                    is_searchable=False,
                )
                if not run_context.callers:
                    inbound = InboundMessage(
                        "task",
                        "",
                        self.store.clock(),
                        user_id=run_context.user_id,
                        conversation_id=conversation.id,
                        chain_id=run_context.chain_id,
                        caller_agents=(agent,),
                        file=versioned_name,
                    )
                    self.store.inbox.add(run_context.chat.id, inbound, sources=sources)
        if run_context.callers:
            max_result_tokens = token_budget.tool_result_tokens * 9 // 10
            result = await self.run_task(versioned_name, conversation, run_context, max_result_tokens)
            return quote_untrusted(file.name, result)
        return format_map_reduce_started_result(file_name=file.name, size=contents.size_label)

    async def run_task(
        self,
        file_name: str,
        conversation: Conversation,
        run_context: RunContext,
        max_result_tokens: int = MAX_RESULT_TOKENS,
    ) -> str:
        """Run or resume the task that is the first message of `conversation`, and return the final notes."""
        await self.window_limits.wait_until_ready(lambda _: None)
        file = await self.file_catalog.find_file(conversation.agent, conversation.tenant, file_name)
        contents = await self.file_catalog.read_contents_for_tool(file)
        token_budget = self._get_token_budget(conversation.agent)
        task_message, *note_messages = self.store.messages.iter_for_conversation(conversation)
        sources = build_message_refs([task_message.id])
        texts_by_step_key = {message.context_text: message.text for message in note_messages}
        max_result_tokens = min(max_result_tokens, token_budget.message_tokens * 3 // 4)
        max_note_tokens = min(MAX_NOTE_TOKENS, max_result_tokens // 3)

        async def run_step(step: str, span: range, input_text: str) -> SpanNotes:
            step_key = f"{step} {span.start}-{span.stop}"
            location = contents.format_location(span)
            if step_key not in texts_by_step_key:
                instruction = INSTRUCTION_FORMATTERS[step](
                    text=quote_untrusted(file.name, input_text),
                    location=location,
                    size=contents.size_label,
                    file_name=file.name,
                    task=task_message.text,
                    max_words=max_note_tokens // 2,
                )
                text = await self._generate_notes(conversation, run_context, instruction, max_note_tokens)
                self.store.messages.append_message(
                    conversation,
                    "assistant",
                    text,
                    sources=sources,
                    speaker=conversation.agent,
                    context_text=step_key,
                    is_searchable=False,
                )
                texts_by_step_key[step_key] = text
            return SpanNotes(span, f"{location}:\n{texts_by_step_key[step_key]}\n\n")

        try:
            fragments = await _split_into_fragments(contents, token_budget)
            notes = []
            for fragment in fragments:
                previous_step_count = len(texts_by_step_key)
                notes.append(await run_step(MAP_STEP, fragment, contents.get_text(fragment)))
                is_new_step = len(texts_by_step_key) > previous_step_count
                if is_new_step and _is_stage_boundary(len(notes), len(fragments)):
                    progress = f"Reading {file.name} ({contents.size_label}): {fragment.stop / len(contents.lines):.0%}"
                    self.store.outbox.add(run_context.chat.id, progress, sources=sources, is_silent=True)
            while len(notes) > 1 and approximate_tokens(_join_notes(notes)) > max_result_tokens:
                batches = _batch_notes(notes, _get_fragment_tokens(token_budget))
                notes = [await run_step(REDUCE_STEP, batch.span, batch.text) for batch in batches]
        finally:
            self.model.release_cache(_get_cache_key(conversation))
        return format_map_reduce_result(
            file_name=file.name, size=contents.size_label, notes=_join_notes(notes).rstrip()
        )

    async def _generate_notes(
        self, conversation: Conversation, run_context: RunContext, instruction: str, max_tokens: int
    ) -> str:
        messages = (
            ModelMessage("system", format_map_reduce_system_prompt(agent_name=conversation.agent)),
            ModelMessage("user", instruction),
        )
        cache_key = _get_cache_key(conversation)
        request = ModelRequest(
            messages, conversation.tenant, cache_key, priority=run_context.priority, max_tokens=max_tokens
        )
        with self.crash_marker.track_job("inbox", run_context.inbox_item_id) as on_scheduled:
            async with aclosing(self.model.stream_response(replace(request, on_scheduled=on_scheduled))) as events:
                (response,) = [event async for event in events if isinstance(event, ModelResponse)]
        return response.text.strip() or MISSING_NOTES_PROMPT

    def _get_token_budget(self, agent: str) -> TokenBudget:
        return self.window_limits.get_token_budget(self.personas.get(agent))


def _is_stage_boundary(completed_count: int, fragment_count: int) -> bool:
    fragments_per_stage = max(MIN_STAGE_FRAGMENTS, math.ceil(fragment_count / PROGRESS_STAGE_COUNT))
    return completed_count < fragment_count and completed_count % fragments_per_stage == 0


def _get_cache_key(conversation: Conversation) -> str:
    return f"c{conversation.id}:reading"


def _get_fragment_tokens(token_budget: TokenBudget) -> int:
    return min(MAX_FRAGMENT_TOKENS, token_budget.file_tokens)


async def _split_into_fragments(contents: FileContents, token_budget: TokenBudget) -> list[range]:
    """Return the line range of each map step. Raise ToolError if there are more than `MAX_FRAGMENT_COUNT`."""
    fragments = await asyncio.to_thread(lambda: list(split_into_spans(contents, _get_fragment_tokens(token_budget))))
    if len(fragments) > MAX_FRAGMENT_COUNT:
        raise ToolError(
            f"Its {contents.size_label} would take hours to read: search it, or read the part that matters."
        )
    return fragments


def _join_notes(notes: list[SpanNotes]) -> str:
    return "".join(note.text for note in notes)


def _batch_notes(notes: list[SpanNotes], max_tokens: int) -> list[SpanNotes]:
    """Concatenate adjacent notes up to `max_tokens`, but at least two at a time, so that the reduction terminates."""
    texts = [note.text for note in notes]
    batches = []
    start = 0
    while start < len(notes):
        fitted_span = fit_span(texts, range(start, len(notes)), max_tokens)
        batch = notes[start : max(start + 2, fitted_span.stop)]
        batches.append(SpanNotes(range(batch[0].span.start, batch[-1].span.stop), _join_notes(batch)))
        start += len(batch)
    return batches
