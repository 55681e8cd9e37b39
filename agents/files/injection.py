"""Injection of the files that a message attaches or mentions, as notes that precede it in the history.

Each note is a separate message, so a cached prefix that includes it stays valid whatever is later injected before the
user's question.
"""

import asyncio
import re
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

from agents.context.context import ContextFactory, ConversationContext
from agents.context.system_prompt import SystemPromptManager
from agents.files.catalog import CatalogFile, FileCatalog, normalize_name
from agents.files.name_matching import match_file_names
from agents.files.spans import fit_span
from agents.prompts.files import (
    NO_FILE_ACCESS_PROMPT,
    READ_FILE_HINT_PROMPT,
    format_candidate_files_note,
    format_file_changed_note,
    format_file_removed_note,
    format_long_file_note,
    format_tables_note,
    format_unreadable_file_note,
    format_whole_file,
)
from agents.prompts.images import format_attached_scans_note
from agents.prompts.quoting import quote_untrusted
from agents.prompts.tokens import approximate_tokens
from agents.vision.scan_transcriber import ScanTranscriber
from engine.model import BackendUnavailable, ModelError
from knowledge.documents.contents import FileContents
from knowledge.documents.scans import format_page_ranges
from knowledge.errors import ParseError
from knowledge.tabular.query_service import TableQueryService
from memory.home import compute_file_fingerprint
from memory.repositories.conversations import Conversation
from memory.repositories.descriptions import SCANNED_PAGE_MARKER
from memory.repositories.message_metadata import MessageMetadata
from memory.repositories.messages import StoredMessage
from memory.repositories.provenance import RowRef, build_message_refs
from memory.wiki import PINNED_PAGES
from runtime.errors import ActionableError

MAX_FILE_PREFILL_SECONDS = 60
DEFAULT_PROMPT_TPS = 500
MIN_FILE_BUDGET_TOKENS = 4000
# The fraction of the context window that may be in use after an injection, so that it does not cause a compaction.
MAX_PRESSURE_AFTER_INJECTION = 0.78
MAX_MENTIONED_FILES = 4  # It limits both the files that a message's mentions inject and those that they suggest.
MAX_INJECTED_PAGES = 5  # It limits the untranscribed scanned pages that are attached as images.
PAGE_IMAGE_TOKENS = 1050
SMALL_FILE_BYTES = 2000  # A single-word match of its name is enough to inject a file up to this size.
MAX_OUTLINE_COUNT = 4
MAX_OUTLINE_ENTRIES = 24
RETRIEVAL_TOKENS_PER_OUTLINE_ENTRY = 60
MAX_SCANNED_MESSAGE_CHARS = 4000  # Names are searched for in this many characters at each end of a message.
MAX_NOTE_HEADER_CHARS = 2000
# It matches the start of a note that contains a whole file, outlines it, or reports that it changed or was removed.
FILE_NOTE_PATTERN = re.compile(
    r"(?:(?P<whole>All of the)|The) file (?P<name>.+?)(?: \((?:version|its text) .*\))?"
    r"(?:, \d+ \w+:$| has (?:\d+ \w+, |changed since |been removed ))",
    re.MULTILINE,
)


@dataclass(frozen=True)
class FileNote:
    text: str
    source_message_ids: list[int]  # The messages that the file came from.
    is_attachment: bool = False  # The file is attached to the current message.


@dataclass
class FileInjection:
    """The file content that accompanies one message in one conversation. Paths are relative to the home directory."""

    notes: list[FileNote] = field(default_factory=list)
    long_file_paths: list[str] = field(default_factory=list)  # The paths of outlined files, whose chunks are retrieved.
    rendition_paths: list[str] = field(default_factory=list)  # The paths of the images of scanned pages.
    notices: list[str] = field(default_factory=list)  # For the user.


@dataclass(kw_only=True)
class FileInjector:
    """Selects the files for a message, and fits their contents or outlines to the context window."""

    file_catalog: FileCatalog
    table_queries: TableQueryService
    scan_transcriber: ScanTranscriber
    context_factory: ContextFactory
    system_prompts: SystemPromptManager

    async def prepare_injection(
        self,
        conversation: Conversation,
        message_text: str,
        attached_names: Sequence[str],
        on_unavailable: Callable[[BackendUnavailable], None],
    ) -> FileInjection:
        """Return the notes on attached files, on mentioned files, and on injected files that have since changed."""
        mentioned_names, candidate_names = await self._find_mentioned_names(conversation, message_text)
        attached_files = await self._find_unique_files(conversation, attached_names)
        mentioned_files = await self._find_unique_files(conversation, mentioned_names)
        files = attached_files + [file for file in mentioned_files if file not in attached_files]
        candidate_files = [] if files else await self._find_unique_files(conversation, candidate_names)
        injection = FileInjection()
        if files or candidate_files:
            with suppress(ActionableError, ModelError):  # The turn reports the error after the message is stored.
                segmented_conversation = self.system_prompts.ensure_first_segment(conversation.id)
                context = await self.context_factory.load_context(segmented_conversation, on_unavailable)
                available_tokens = self._compute_available_tokens(context, message_text)
                await self._inject_contents(context, files, attached_files, available_tokens, injection)
                await self._inject_table_schemas(context, files, injection)
                await self._inject_candidate_names(context, candidate_files, injection)
        injection.notes += await self._build_change_notes(conversation, excluded_files=files)
        return injection

    def record_injection(self, conversation: Conversation, injection: FileInjection) -> list[RowRef]:
        """Append the notes to `conversation`, and return references to them.

        The caller then stores the user's message, and records it as a source of each note.
        """
        store = self.file_catalog.store
        note_refs = []
        for note in injection.notes:
            metadata = MessageMetadata(is_file_note=True, is_speaker_shown=True, is_external=note.is_attachment)
            message_id = store.messages.append_message(
                conversation, "note", note.text, speaker="Pinyon", metadata=metadata, is_searchable=False
            )
            note_ref = RowRef("messages", message_id)
            store.provenance.add(note_ref, build_message_refs(note.source_message_ids), "quotes")
            note_refs.append(note_ref)
        return note_refs

    async def _find_mentioned_names(self, conversation: Conversation, message_text: str) -> tuple[list[str], list[str]]:
        """Return the names of the files to inject, and the names that are only suggested to the model."""
        agent = conversation.agent
        tenant = conversation.tenant
        catalog = self.file_catalog
        shared_names = catalog.document_store.list_document_names(catalog.home.get_knowledge_directory(agent))
        pinned_paths = {catalog.home.get_wiki_directory(agent, tenant) / f"{page}.md" for page in PINNED_PAGES}
        if len(message_text) > 2 * MAX_SCANNED_MESSAGE_CHARS:
            message_text = f"{message_text[:MAX_SCANNED_MESSAGE_CHARS]} {message_text[-MAX_SCANNED_MESSAGE_CHARS:]}"

        def select_names() -> tuple[list[str], list[str]]:
            tenant_files = {
                file.name: file for file in catalog.list_tenant_files(agent, tenant) if file.path not in pinned_paths
            }
            matches = match_file_names(message_text, dict.fromkeys([*tenant_files, *shared_names]))
            small_file_names = [
                name
                for name in matches.single_word_matches
                if name in tenant_files and tenant_files[name].size_bytes <= SMALL_FILE_BYTES
            ]
            mentioned_names = matches.exact_matches + small_file_names
            if len(mentioned_names) > MAX_MENTIONED_FILES:
                return [], mentioned_names[: MAX_MENTIONED_FILES * 2]
            candidate_names = matches.single_word_matches + matches.partial_matches
            if len(candidate_names) > MAX_MENTIONED_FILES:
                return mentioned_names, []
            return mentioned_names, candidate_names

        return await asyncio.to_thread(select_names)

    async def _build_change_notes(
        self, conversation: Conversation, excluded_files: list[CatalogFile]
    ) -> list[FileNote]:
        """Return a note for each file that the history contains in full and that has since changed or been removed."""
        messages_by_name = self._get_whole_file_messages(conversation)
        files = await self._find_unique_files(conversation, list(messages_by_name))
        notes = []
        for file in files:
            message = messages_by_name.get(file.name)
            if message and file not in excluded_files and _has_changed_since(file, message):
                source_message_ids = await self.file_catalog.list_source_message_ids(conversation.tenant, file)
                notes.append(FileNote(format_file_changed_note(file_name=file.title), source_message_ids))
        existing_names = {normalize_name(file.name) for file in files}
        for name, message in messages_by_name.items():
            if normalize_name(name) not in existing_names:
                notes.append(FileNote(format_file_removed_note(file_name=name), [message.id]))
        return notes

    def _get_whole_file_messages(self, conversation: Conversation) -> dict[str, StoredMessage]:
        """Return the latest note on each file in the current segment, if that note contains the whole file."""
        store = self.file_catalog.store
        after_message_id = 0
        if conversation.segment_id:
            after_message_id = store.conversations.get_segment(conversation.segment_id).after_message_id
        latest_messages = {}
        for message in store.messages.list_file_notes(conversation, after_message_id):
            if match := FILE_NOTE_PATTERN.match(message.text):
                latest_messages[match["name"]] = message if match["whole"] else None
        return {name: message for name, message in latest_messages.items() if message}

    async def _find_unique_files(self, conversation: Conversation, names: Sequence[str]) -> list[CatalogFile]:
        if not names:
            return []
        files = await self.file_catalog.find_files(conversation.agent, conversation.tenant, names)
        return list({file.path: file for file in files}.values())

    def _compute_available_tokens(self, context: ConversationContext, message_text: str) -> int:
        """Return the tokens that files may use, given the file budget, the prefill time and the free context."""
        prompt_tps = self.context_factory.model.get_status().prompt_tps or DEFAULT_PROMPT_TPS
        max_prefill_tokens = max(MIN_FILE_BUDGET_TOKENS, prompt_tps * MAX_FILE_PREFILL_SECONDS)
        history_capacity = context.tracker.get_history_capacity(MAX_PRESSURE_AFTER_INJECTION)
        free_tokens = history_capacity - approximate_tokens(message_text)
        available_tokens = int(min(context.token_budget.file_tokens, max_prefill_tokens, free_tokens))
        if context.transcript.is_awaiting_answer():
            # Messages that are coalesced into one turn share the budget.
            available_tokens -= context.estimate_history_tokens(context.transcript.find_exchange_start())
        return available_tokens

    async def _inject_contents(
        self,
        context: ConversationContext,
        files: list[CatalogFile],
        attached_files: list[CatalogFile],
        available_tokens: int,
        injection: FileInjection,
    ) -> None:
        """Add a note with the text of each file that fits, or else its outline, unless the history has that note."""
        history_notes = context.transcript.list_file_notes()
        outline_count = 0
        for file in files:
            previous_text = _find_latest_note(history_notes, file)
            try:
                contents = await self.file_catalog.read_contents(file)
            except ParseError as error:
                text = format_unreadable_file_note(file_name=file.title, cause=str(error))
            else:
                text = _format_whole_file_note(file, contents, context.token_budget.file_tokens)
                if text and previous_text.startswith(text):
                    continue
                token_count = max(approximate_tokens(text), context.estimator.estimate_text_tokens(text)) if text else 0
                if text and token_count <= available_tokens:
                    available_tokens -= token_count
                else:
                    outline_count += 1
                    max_entries = _get_max_outline_entries(context) if outline_count <= MAX_OUTLINE_COUNT else 0
                    text = await asyncio.to_thread(_format_outline_note, context, file, contents, max_entries)
                    injection.long_file_paths.append(self.file_catalog.home.get_relative_path(file.path))
                if contents.pending_pages:
                    if previous_text.startswith(text):
                        continue
                    pages = await self._inject_page_images(context, file, contents, available_tokens, injection)
                    available_tokens -= PAGE_IMAGE_TOKENS * len(pages)
                    text += f"\n{self._report_pending_pages(context, file, contents, pages, injection)}"
            if text != previous_text:
                source_message_ids = await self.file_catalog.list_source_message_ids(context.conversation.tenant, file)
                injection.notes.append(FileNote(text, source_message_ids, is_attachment=file in attached_files))

    async def _inject_page_images(
        self,
        context: ConversationContext,
        file: CatalogFile,
        contents: FileContents,
        available_tokens: int,
        injection: FileInjection,
    ) -> list[int]:
        """Attach the first untranscribed pages as images, and return their numbers.

        Encoding the image of a page is much faster than generating its transcription.
        """
        if not self.scan_transcriber.image_transcriber.is_vision_supported():
            return []
        home = self.file_catalog.home
        min_page_count = (
            0 if injection.rendition_paths else 1
        )  # A message gets one page even if that exceeds the budget.
        budgeted_page_count = max(available_tokens // PAGE_IMAGE_TOKENS, min_page_count)
        page_count = min(MAX_INJECTED_PAGES - len(injection.rendition_paths), budgeted_page_count)
        fingerprint = await asyncio.to_thread(compute_file_fingerprint, file.path)
        prefix = home.get_rendition_prefix(context.conversation.agent, context.conversation.tenant, fingerprint)
        attached_pages = []
        for page in contents.pending_pages[:page_count]:
            with suppress(ParseError):
                page_prefix = Path(f"{prefix}{SCANNED_PAGE_MARKER}{page}")
                rendition_path = await self.file_catalog.document_store.write_jpeg_rendition(
                    file.path, page, page_prefix
                )
                injection.rendition_paths.append(home.get_relative_path(rendition_path))
                attached_pages.append(page)
        return attached_pages

    def _report_pending_pages(
        self,
        context: ConversationContext,
        file: CatalogFile,
        contents: FileContents,
        attached_pages: list[int],
        injection: FileInjection,
    ) -> str:
        """Return the model's note on the untranscribed pages, and notify the user of those that are not attached."""
        sentences = []
        if attached_pages:
            sentences.append(format_attached_scans_note(pages=format_page_ranges(attached_pages)))
        omitted_pages = [page for page in contents.pending_pages if page not in attached_pages]
        if omitted_pages:
            status = self.scan_transcriber.get_status_message()
            injection.notices.append(
                f"I have not read {format_page_ranges(omitted_pages)} of {file.name} yet. {status}"
            )
            can_request_pages = _has_tool(context, "read_file")
            sentences.append(
                self.scan_transcriber.render_pending_pages_note(omitted_pages, can_request_pages=can_request_pages)
            )
        return " ".join(sentences)

    async def _inject_table_schemas(
        self, context: ConversationContext, files: list[CatalogFile], injection: FileInjection
    ) -> None:
        if not _has_tool(context, "query_table"):
            return
        tenant = context.conversation.tenant
        history_notes = context.transcript.list_file_notes()
        for file in files[:MAX_OUTLINE_COUNT]:
            table_schemas = await self.table_queries.describe_tables(tenant, file.path)
            if not table_schemas:
                continue
            text = format_tables_note(table_schemas=quote_untrusted(file.name, table_schemas))
            if text not in history_notes:
                injection.notes.append(FileNote(text, await self.file_catalog.list_source_message_ids(tenant, file)))

    async def _inject_candidate_names(
        self, context: ConversationContext, files: list[CatalogFile], injection: FileInjection
    ) -> None:
        """Add a note that suggests those of `files` that no note in the history mentions."""
        history_notes = context.transcript.list_file_notes()
        new_files = [file for file in files if not any(file.name in text for text in history_notes)]
        if not (new_files and _has_tool(context, "read_file")):
            return
        source_message_ids = []
        for file in new_files:
            source_message_ids += await self.file_catalog.list_source_message_ids(context.conversation.tenant, file)
        text = format_candidate_files_note(file_names=", ".join(file.name for file in new_files))
        injection.notes.append(FileNote(text, source_message_ids))


def _has_tool(context: ConversationContext, name: str) -> bool:
    return any(schema.name == name for schema in context.tool_schemas)


def _has_changed_since(file: CatalogFile, note_message: StoredMessage) -> bool:
    is_same_version = f"file {file.title}, " in note_message.text[:MAX_NOTE_HEADER_CHARS]
    return not is_same_version or file.modified_at > note_message.created_at


def _find_latest_note(history_notes: list[str], file: CatalogFile) -> str:
    """Return the last note whose first line names `file`, or an empty string."""
    return next((text for text in reversed(history_notes) if f"file {file.name}" in text.partition("\n")[0]), "")


def _get_max_outline_entries(context: ConversationContext) -> int:
    return min(MAX_OUTLINE_ENTRIES, context.token_budget.retrieval_tokens // RETRIEVAL_TOKENS_PER_OUTLINE_ENTRY)


def _format_whole_file_note(file: CatalogFile, contents: FileContents, max_tokens: int) -> str:
    """Return a note with the whole text of `file`, or an empty string if the text exceeds `max_tokens`."""
    if fit_span(contents.lines, contents.full_span, max_tokens) != contents.full_span:
        return ""
    text = quote_untrusted(file.name, contents.get_text(contents.full_span).rstrip("\n"))
    return format_whole_file(file_name=file.title, size=contents.size_label, text=text)


def _format_outline_note(
    context: ConversationContext, file: CatalogFile, contents: FileContents, max_entries: int
) -> str:
    """Return the note for a file that does not fit. This blocks."""
    access_hint = READ_FILE_HINT_PROMPT if _has_tool(context, "read_file") else NO_FILE_ACCESS_PROMPT
    outline = quote_untrusted(f"outline of {file.name}", contents.build_outline(max_entries)) if max_entries else ""
    note = format_long_file_note(
        file_name=file.title, size=contents.size_label, access_hint=access_hint, outline=outline
    )
    return note.rstrip()
