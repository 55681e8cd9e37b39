"""Automatic retrieval: the recalled messages and document chunks that are injected before a turn's question."""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from datetime import datetime, timedelta, tzinfo
from itertools import groupby, takewhile
from pathlib import Path

from agents.context.context import ConversationContext
from agents.context.mentions import strip_addressee
from agents.context.message_rendering import QUOTATION_TAG_PATTERN, format_speaker, format_timestamp
from agents.prompts.files import SAMPLE_ROWS_PROMPT
from agents.prompts.quoting import quote_untrusted
from agents.prompts.token_budget import WARNING_THRESHOLD
from agents.prompts.tokens import approximate_tokens
from agents.prompts.turns import (
    OTHER_FILES_PROMPT,
    PARTIAL_RECALL_PROMPT,
    SEARCH_MEMORY_HINT_PROMPT,
    format_partial_period_recall_note,
)
from engine.model import ModelMessage
from knowledge.documents import DocumentStore, Excerpt
from memory.home import Home
from memory.recall.intent import is_history_query
from memory.recall.selector import RecallBudget, RecalledMessage, RecallResult
from memory.recall.service import RecallService
from memory.repositories.chats import is_group_tenant
from memory.repositories.descriptions import ImageDescriptionRepository
from memory.repositories.messages import StoredMessage

DEFAULT_CHUNK_COUNT = 3
DEFAULT_CHUNK_CHARS = 600
REDUCED_CHUNK_COUNT = 1  # The reduced limits apply from WARNING_THRESHOLD upwards.
REDUCED_CHUNK_CHARS = 300
MAX_UPLOADED_FILE_CHUNKS = 8
MAX_CITATION_QUERY_CHARS = 1000
MAX_RETRIEVAL_PREFILL_SECONDS = 3  # This is the latency that injected text may add to a turn.
MIN_RETRIEVAL_TOKENS = 800
QUERY_MESSAGE_COUNT = 5  # A search uses this many of the latest messages, including the question.
MAX_WEAK_MATCH_TOKENS = 175  # This budget for low-confidence results takes a tenth of a second to prefill.
RESERVED_RECALL_TOKENS = 80  # Document chunks cannot use this part of MAX_WEAK_MATCH_TOKENS.

VERBATIM_REQUEST_PATTERN = re.compile(
    r"\b(quote (that|it|this|them|the (\w+ )?(passage|sentence|line|clause|text|words))|verbatim|word for word"
    r"|exact (quote|word|text|sentence|passage)|(says?|said) exactly|(which|what) page|where does it say)",
    re.IGNORECASE,
)
FORWARDED_FROM_PATTERN = re.compile(r"forwarded from ([^,;\n]{1,64})", re.IGNORECASE)
EMPTY_HEADING_PATTERN = re.compile(r"^## .*\s*(?=^## |\Z)", re.MULTILINE)


@dataclass(frozen=True)
class RetrievedContext:
    text: str = ""
    file_names: tuple[str, ...] = ()  # The files whose chunks are in `text`.
    message_ids: tuple[int, ...] = ()  # The recalled messages that are in `text`.


def get_speaker_name(message: StoredMessage) -> str:
    return format_speaker(message) or (message.agent if message.role == "assistant" else "User")


def format_reported_speech(memory: RecalledMessage) -> str:
    """Format `memory` as reported speech. Given "Ann: …", a small model continues the dialogue instead of answering."""
    message = memory.message
    speaker = get_speaker_name(message)
    text = memory.text_with_ellipses
    if message.metadata.described_message_id:
        return f'{speaker} sent a photo, which a model described as "{text}"'
    verb = "edited a message to say" if message.edited_message_id else "said"
    if message.metadata.is_third_party and (match := FORWARDED_FROM_PATTERN.match(message.context_text)):
        verb = f"forwarded from {match[1]}:"
    if message.metadata.is_generated:  # A delegated task's result has its own tags, and the caller quotes it again.
        text = QUOTATION_TAG_PATTERN.sub("", text).strip()
    if message.metadata.is_summary_copy:
        text = EMPTY_HEADING_PATTERN.sub("", text).strip()
    return f'{speaker} {verb} "{text}"'


def format_branch_label(message: StoredMessage) -> str:
    return ", on a branch that was left" if message.is_abandoned else ""


def format_memory_line(memory: RecalledMessage, timezone: tzinfo) -> str:
    timestamp = format_timestamp(memory.message.created_at, timezone)
    return f"[{timestamp}{format_branch_label(memory.message)}] {format_reported_speech(memory)}"


def format_memories_by_day(memories: Sequence[RecalledMessage], timezone: tzinfo) -> str:
    """Group consecutive `memories` under their date, because a date costs as many tokens as a short message."""
    groups = groupby(memories, lambda memory: datetime.fromtimestamp(memory.message.created_at, timezone).date())
    lines = []
    for day, day_memories in groups:
        lines.append(f"On {day:%a %Y-%m-%d}:")
        lines.extend(f"- {format_reported_speech(memory)}" for memory in day_memories)
    return "\n".join(lines)


def quote_chunk(excerpt: Excerpt) -> str:
    sample_note = SAMPLE_ROWS_PROMPT if re.search(r"(^|, )rows? [\d-]+$", excerpt.location) else ""
    source = ", ".join(filter(None, (excerpt.document_name, excerpt.location, sample_note)))
    return quote_untrusted(source, excerpt.text)


@dataclass(kw_only=True)
class ContextRetriever:
    recall: RecallService
    descriptions: ImageDescriptionRepository
    document_store: DocumentStore
    home: Home
    get_timezone: Callable[[str], tzinfo]  # It receives a tenant.

    def list_search_directories(self, agent: str, tenant: str) -> list[Path]:
        return [
            self.home.get_knowledge_directory(agent),
            self.home.get_wiki_directory(agent, tenant),
            *self.home.list_file_directories(tenant),
        ]

    async def retrieve_for_turn(
        self, context: ConversationContext, messages: Sequence[StoredMessage], prompt_tps: float
    ) -> RetrievedContext:
        """Return the text to inject. `messages` is the history in the prompt, up to and including the question."""

        def count_recall_tokens(recall_result: RecallResult) -> int:
            return context.estimator.estimate_text_tokens(self._format_recall_result(context, recall_result))

        max_tokens = context.token_budget.retrieval_tokens
        if prompt_tps:
            max_tokens = min(max_tokens, max(MIN_RETRIEVAL_TOKENS, int(prompt_tps * MAX_RETRIEVAL_PREFILL_SECONDS)))
        budget = RecallBudget(
            max_tokens, MAX_WEAK_MATCH_TOKENS, count_recall_tokens, _join_prompt_text(context, messages)
        )
        messages = [*messages[:-QUERY_MESSAGE_COUNT], *map(_strip_agent_name, messages[-QUERY_MESSAGE_COUNT:])]
        question = messages[-1]

        excerpts = await self._search_cited_files(messages) or await self._search_documents(context, question)
        file_headers = _join_attached_file_headers(messages)
        has_inline_attachment = bool(file_headers or question.metadata.images) and not question.metadata.long_files
        if has_inline_attachment:
            excerpts = await self._filter_excerpts_for_attachment(excerpts, question, file_headers)
        excerpts, budget = _fit_excerpts(context, excerpts, budget)
        recall_result = await self._recall_messages(context, messages, budget)

        sections = [self._format_recall_result(context, recall_result)]
        if excerpts and has_inline_attachment:
            sections.append(OTHER_FILES_PROMPT)  # Otherwise the model attributes the chunks to the attachment.
        sections.extend(map(quote_chunk, excerpts))
        return RetrievedContext(
            text="\n".join(filter(None, sections)),
            file_names=tuple(dict.fromkeys(excerpt.filename for excerpt in excerpts)),
            message_ids=tuple({memory.message.id for memory in recall_result.memories}),
        )

    async def _search_cited_files(self, messages: Sequence[StoredMessage]) -> list[Excerpt]:
        """Retrieve the last answer's chunks again for a request such as "quote that". The history omits chunks."""
        question = messages[-1]
        answer = next((message for message in reversed(messages) if message.role == "assistant"), None)
        if not (answer and answer.metadata.cited_files and VERBATIM_REQUEST_PATTERN.search(question.text)):
            return []
        previous_question_text = next((message.text for message in reversed(messages[:-1]) if message.is_question), "")
        directories = self.list_search_directories(question.agent, question.tenant)
        query = f"{question.text} {previous_question_text} {answer.text}"[:MAX_CITATION_QUERY_CHARS]
        excerpts = await self.document_store.search_excerpts(
            directories, query, MAX_UPLOADED_FILE_CHUNKS, DEFAULT_CHUNK_CHARS
        )
        cited_excerpts = [excerpt for excerpt in excerpts if excerpt.filename in answer.metadata.cited_files]
        return cited_excerpts[:DEFAULT_CHUNK_COUNT]

    async def _search_documents(self, context: ConversationContext, question: StoredMessage) -> list[Excerpt]:
        """Search the long files that are attached to `question`, or all documents if there are none."""
        directories = self.list_search_directories(question.agent, question.tenant)
        if uploaded_paths := [self.home.root / relative_path for relative_path in question.metadata.long_files]:
            return await self.document_store.search_excerpts(
                directories, question.text, MAX_UPLOADED_FILE_CHUNKS, DEFAULT_CHUNK_CHARS, paths=uploaded_paths
            )
        is_nearly_full = context.tracker.pressure >= WARNING_THRESHOLD
        chunk_count = REDUCED_CHUNK_COUNT if is_nearly_full else DEFAULT_CHUNK_COUNT
        chunk_chars = REDUCED_CHUNK_CHARS if is_nearly_full else DEFAULT_CHUNK_CHARS
        return await self.document_store.search_excerpts(
            directories, question.text, chunk_count, chunk_chars, relevant_only=True
        )

    async def _filter_excerpts_for_attachment(
        self, excerpts: list[Excerpt], question: StoredMessage, file_headers: str
    ) -> list[Excerpt]:
        """Return the confident excerpts of other files, or none if `question` is only a label for its attachment."""
        if await self.recall.is_label_only(question.text):
            return []
        return [
            excerpt
            for excerpt in excerpts
            if not (excerpt.is_low_confidence or f" file {excerpt.filename}" in file_headers)
        ]

    async def _recall_messages(
        self, context: ConversationContext, messages: Sequence[StoredMessage], budget: RecallBudget
    ) -> RecallResult:
        question = messages[-1]
        excluded_ids = self._get_excluded_message_ids(context, messages)
        if self.recall.has_only_messages(question.tenant, question.agent, excluded_ids):
            return RecallResult()
        recent_texts = [
            message.text for message in messages[-QUERY_MESSAGE_COUNT:-1] if message.role in ("user", "assistant")
        ]
        recall_result = await self.recall.recall_for_turn(
            question.tenant,
            context.conversation.agent,
            question.text,
            recent_texts=recent_texts,
            excluded_ids=excluded_ids,
            budget=budget,
        )
        if question.metadata.images and not is_history_query(question.text):
            # The model would mistake the caption of an earlier image for a caption of the attached one.
            memories = [memory for memory in recall_result.memories if not memory.message.metadata.described_message_id]
            return replace(recall_result, memories=memories)
        return recall_result

    def _get_excluded_message_ids(self, context: ConversationContext, messages: Sequence[StoredMessage]) -> set[int]:
        """Return the ids that recall must skip, because the prompt has their full content or must not reveal it."""
        conversation = context.conversation
        max_tokens = context.token_budget.message_tokens
        excluded_ids = {
            message.id
            for message in messages
            if message.role != "tool"
            and (len(message.text) < max_tokens or approximate_tokens(message.text) <= max_tokens)
        }
        if conversation.main_conversation_id:  # A thread sees its main conversation only up to the branch point.
            excluded_ids |= self.recall.get_message_ids_after(
                conversation.main_conversation_id, conversation.branch_message_id
            )
        image_paths = [
            self.home.get_relative_path(image_path)
            for model_message in _list_model_messages_from(context, messages[0])
            for image_path in model_message.image_paths
        ]
        excluded_ids |= self.descriptions.get_recall_excluded_ids(messages[-1].tenant, image_paths)
        return excluded_ids

    def _format_recall_result(self, context: ConversationContext, recall_result: RecallResult) -> str:
        """Return the quoted memories, after a note that says that recall is partial and how to search further."""
        if not recall_result.memories:
            return ""
        note = PARTIAL_RECALL_PROMPT
        if recall_result.date_range:
            start_date, exclusive_end_date = recall_result.date_range
            note = format_partial_period_recall_note(
                message_count=recall_result.period_message_count,
                first_date=start_date,
                last_date=exclusive_end_date - timedelta(days=1),
            )
        if any(schema.name == "search_memory" for schema in context.tool_schemas):
            note += f" {SEARCH_MEMORY_HINT_PROMPT}"
        text = format_memories_by_day(recall_result.memories, self.get_timezone(context.conversation.tenant))
        return f"({note})\n{quote_untrusted('your memory of earlier messages', text)}"


def _fit_excerpts(
    context: ConversationContext, excerpts: Sequence[Excerpt], budget: RecallBudget
) -> tuple[list[Excerpt], RecallBudget]:
    """Return the excerpts that fit `budget` and are not already in the prompt, and the budget that remains."""
    selected_excerpts = []
    for excerpt in excerpts:
        token_count = context.estimator.estimate_text_tokens(quote_chunk(excerpt))
        max_tokens = budget.max_tokens
        if excerpt.is_low_confidence:
            max_tokens = min(max_tokens, budget.weak_evidence_tokens - RESERVED_RECALL_TOKENS)
        if token_count > max_tokens or excerpt.text.strip("…").removeprefix("- ") in budget.prompt_text:
            continue
        selected_excerpts.append(excerpt)
        weak_token_count = token_count if excerpt.is_low_confidence else 0
        budget = replace(
            budget,
            max_tokens=budget.max_tokens - token_count,
            weak_evidence_tokens=budget.weak_evidence_tokens - weak_token_count,
            prompt_text=f"{budget.prompt_text}\n{excerpt.text}",
        )
    return selected_excerpts, budget


def _join_attached_file_headers(messages: Sequence[StoredMessage]) -> str:
    """Return the first line of each file note that injects a file attached to the question."""
    unanswered_messages = takewhile(lambda message: message.role != "assistant", reversed(messages))
    return "\n".join(
        message.text.partition("\n")[0]
        for message in unanswered_messages
        if message.metadata.is_file_note and message.metadata.is_external
    )


def _strip_agent_name(message: StoredMessage) -> StoredMessage:
    """Remove the agent's name from a group message, because it would match every earlier question to that agent."""
    if message.role == "user" and is_group_tenant(message.tenant):
        return replace(message, text=strip_addressee(message.text, message.agent))
    return message


def _list_model_messages_from(context: ConversationContext, first_message: StoredMessage) -> list[ModelMessage]:
    transcript = context.transcript
    return transcript.model_messages[transcript.find_index_after(first_message.id - 1) :]


def _join_prompt_text(context: ConversationContext, messages: Sequence[StoredMessage]) -> str:
    """Return all the text that the prompt contains without retrieval."""
    pinned_notes = context.transcript.announced_sections["standing"]
    model_messages = [context.system_prompt, *_list_model_messages_from(context, messages[0])]
    return "\n".join([pinned_notes, *(model_message.text for model_message in model_messages)])
