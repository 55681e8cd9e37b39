"""The tools that list, read, write and send files."""

import asyncio
import re
import textwrap
from collections.abc import Callable
from dataclasses import dataclass
from datetime import datetime, tzinfo
from pathlib import PurePosixPath
from typing import Annotated

from pydantic import BeforeValidator

from agents.context.context import ContextFactory
from agents.files.catalog import CatalogFile, FileCatalog, normalize_name
from agents.files.editor import FileEditor
from agents.files.map_reduce import MapReduceReader
from agents.files.spans import fit_page_aligned_span, fit_span, parse_requested_span
from agents.prompts.files import SAMPLE_ROWS_PROMPT, format_file_part, format_remaining_range_note, format_whole_file
from agents.prompts.quoting import quote_untrusted
from agents.tool import Payload, ToolContext, ToolEffect, ToolSpec
from agents.vision.scan_transcriber import MAX_PAGES_PER_REQUEST, ScanTranscriber
from knowledge.documents.contents import FileContents
from knowledge.parsers.formats import MEGABYTE
from knowledge.tabular.query_service import SPREADSHEET_SUFFIXES, TableQueryService
from memory.repositories.provenance import build_message_refs
from memory.store import Store
from runtime.errors import ToolError

# The model may pass a single page or line as an integer.
RangeArgument = Annotated[str, BeforeValidator(lambda value: str(value or ""))]

MESSAGE_ID_PATTERN = re.compile(r"#(\d{1,15})")
FILE_READING_TOOL_NAMES = ("list_files", "read_file", "send_file", "query_table")
MAX_LISTED_FILES = 60
MAX_LISTED_VERSIONS = 2
MAX_HEADER_CHARS = 150
RESULT_OVERHEAD_TOKENS = 120  # It is reserved for the text that surrounds a file's content in a result.
MAX_SENT_FILE_BYTES = 49 * MEGABYTE  # Telegram's limit is 50 MB.
FILE_KIND_LABELS = {"uploads": "received", "written": "written", "wiki": "wiki page", "shared": "read-only"}


@dataclass(kw_only=True)
class FileTools:
    store: Store
    context_factory: ContextFactory
    file_catalog: FileCatalog
    table_queries: TableQueryService
    file_editor: FileEditor
    map_reduce_reader: MapReduceReader
    scan_transcriber: ScanTranscriber
    get_timezone: Callable[[str], tzinfo]  # The argument is a tenant.

    @ToolSpec(name="list_files", effect=ToolEffect.READ, idempotent=True, priority=120)
    async def list_files(self, tool_context: ToolContext, match: str = "") -> str:
        """List your files and wiki pages, or those with `match` in the name."""
        tenant = tool_context.conversation.tenant
        files = await self.file_catalog.list_files(tool_context.conversation.agent, tenant)
        if not files:
            return "There are no files."
        terms = [term.strip("./") for term in normalize_name(match).replace("*", " ").split()]
        matching_files = [file for file in files if all(term in normalize_name(file.name) for term in terms)]
        result = ""
        if not matching_files:
            result = f"None of the {len(files)} files has that in its name.\n"
            if len(files) > MAX_LISTED_FILES:
                return result + "search_documents looks inside them."
            matching_files = files  # The name may use a synonym, such as "tenancy agreement" for "lease".
        listed_files = matching_files[:MAX_LISTED_FILES]
        timezone = self.get_timezone(tenant)
        headers = await self.table_queries.read_headers(tenant, [file.path for file in listed_files])

        def format_lines() -> list[str]:
            return [
                self._format_listing_line(tenant, file, timezone, headers.get(file.path, [])) for file in listed_files
            ]

        lines = await asyncio.to_thread(format_lines)
        max_tokens = compute_content_budget(self.context_factory, tool_context)
        line_count = len(fit_span(lines, range(len(lines)), max_tokens))
        result += quote_untrusted("files", "".join(lines[:line_count]).rstrip())
        if line_count < len(matching_files):
            result += f"\nThese are {line_count} of {len(matching_files)}: give `match` to find others."
        return result

    @ToolSpec(name="read_file", effect=ToolEffect.READ, idempotent=True, priority=140)
    async def read_file(
        self, tool_context: ToolContext, name: str, pages: RangeArgument = "", lines: RangeArgument = "", task: str = ""
    ) -> str:
        """Read a file, or its pages or lines ("3-7"). With a task, such as a summary, all of a long file is read."""
        file = await self._find_file(tool_context, name)
        contents = await self.file_catalog.read_contents_for_tool(file)
        pending_pages = contents.list_pending_pages(parse_requested_span(contents, pages, lines))
        if pending_pages and (pages or len(pending_pages) <= MAX_PAGES_PER_REQUEST):
            priority = tool_context.run_context.priority
            await self.scan_transcriber.transcribe_requested_pages(file.path, pending_pages, priority)
            contents = await self.file_catalog.read_contents_for_tool(file)
        span = parse_requested_span(contents, pages, lines)
        result = await self._read_span(tool_context, file, contents, span, task)
        if pending_pages := contents.list_pending_pages(span):
            result += f"\n{self.scan_transcriber.render_pending_pages_note(pending_pages)}"
        return result

    async def _get_edit_payload(self, tool_context: ToolContext, name: str, text: str, old: str) -> Payload:
        return await self.file_editor.preview_pinned_edit(tool_context, name, text, old) or ""

    @ToolSpec(
        name="write_file",
        effect=ToolEffect.INSTRUCT,
        get_payload=_get_edit_payload,
        priority=110,
        invalidates=FILE_READING_TOOL_NAMES,
    )
    async def write_file(self, tool_context: ToolContext, name: str, text: str, old: str = "") -> str:
        """Write a whole text file, or replace just the exact piece `old` with text. Keep lists as wiki/NAME.md."""
        return await self.file_editor.apply_edit(tool_context, name, new_text=text, old_text=old)

    @ToolSpec(name="send_file", effect=ToolEffect.READ, priority=40)
    async def send_file(self, tool_context: ToolContext, name: str) -> str:
        """Send a file to the user, or a photo by its #number in search_memory."""
        if match := MESSAGE_ID_PATTERN.fullmatch(name):
            return self._send_images(tool_context, int(match[1]))
        file = await self._find_file(tool_context, name)
        if not 0 < file.size_bytes <= MAX_SENT_FILE_BYTES:
            reason = "larger than a chat can take" if file.size_bytes else "empty"
            raise ToolError(f"{file.name} is {reason}: tell the user.")
        filename = _get_outbound_filename(file)
        source_message_ids = await self.file_catalog.list_source_message_ids(tool_context.conversation.tenant, file)
        self.store.outbox.add(
            tool_context.run_context.chat.id,
            f"{filename} was removed before I could send it.",
            filename=filename,
            file_path=self.file_catalog.home.get_relative_path(file.path),
            message_id=tool_context.message_id,
            sources=build_message_refs([tool_context.message_id, *source_message_ids]),
        )
        return f"Sent {filename}. Do not repeat its text."

    async def _find_file(self, tool_context: ToolContext, name: str) -> CatalogFile:
        conversation = tool_context.conversation
        return await self.file_catalog.find_file(conversation.agent, conversation.tenant, name)

    async def _read_span(
        self, tool_context: ToolContext, file: CatalogFile, contents: FileContents, span: range, task: str
    ) -> str:
        """Return as much of `span` as fits. If it is a whole file that does not fit, run `task` by map-reduce."""
        fitted_span = fit_page_aligned_span(contents, span, compute_content_budget(self.context_factory, tool_context))
        if task.strip() and fitted_span != span and span == contents.full_span:
            return await self.map_reduce_reader.start_task(tool_context, file, contents, task)
        source_message_ids = await self.file_catalog.list_source_message_ids(tool_context.conversation.tenant, file)
        tool_context.quoted_message_ids.extend(source_message_ids)
        text = quote_untrusted(file.name, contents.get_text(fitted_span).rstrip("\n"))
        if fitted_span == contents.full_span:
            return format_whole_file(file_name=file.title, size=contents.size_label, text=text)
        location = contents.format_location(fitted_span)
        if contents.page_start_indexes and not _is_page_aligned(contents, fitted_span):
            location = f"lines {fitted_span.start + 1}-{fitted_span.stop}, on {location}"
        result = format_file_part(file_name=file.title, location=location, size=contents.size_label, text=text)
        if file.path.suffix.lower() in SPREADSHEET_SUFFIXES:
            result += f"\n({SAMPLE_ROWS_PROMPT})"
        if fitted_span != span:
            result += f"\n{_format_continuation_hint(contents, range(fitted_span.stop, span.stop))}"
        return result

    def _send_images(self, tool_context: ToolContext, message_id: int) -> str:
        """Queue the images of a message, which is either their upload or the stored description of one image."""
        message = self.store.messages.get(tool_context.conversation.tenant, message_id)
        if not (message and message.metadata.images):
            raise ToolError(
                f"Message {message_id} has no photo: find the number of its description with search_memory."
            )
        date = _format_date(message.created_at, self.get_timezone(message.tenant))
        for rendition_path in message.metadata.images:
            self.store.outbox.add(
                tool_context.run_context.chat.id,
                "The photo was removed before I could send it.",
                filename=f"photo {date}{PurePosixPath(rendition_path).suffix}",
                file_path=rendition_path,
                message_id=tool_context.message_id,
                sources=build_message_refs([tool_context.message_id, message.id]),
            )
        return "Sent."

    def _format_listing_line(self, tenant: str, file: CatalogFile, timezone: tzinfo, columns: list[str]) -> str:
        """Return the file's name, kind, size, date, previous versions and table columns. This blocks."""
        details = f"{FILE_KIND_LABELS[file.kind]}, {max(1, round(file.size_bytes / 1000))} KB"
        if file.kind != "shared":
            details += f", {_format_date(file.modified_at, timezone)}"
        previous_versions = list(self.file_catalog.list_previous_versions(tenant, file).items())
        if previous_versions:
            version_labels = [
                f"{file.name}@{version} of {_format_date(path.stat().st_mtime, timezone)}"
                for version, path in previous_versions[-MAX_LISTED_VERSIONS:]
            ]
            ellipsis = "… " if len(previous_versions) > MAX_LISTED_VERSIONS else ""
            details += f"; earlier: {ellipsis}{', '.join(version_labels)}"
        if columns:
            details += f"; columns: {textwrap.shorten(', '.join(columns), MAX_HEADER_CHARS, placeholder='…')}"
        return f"{file.name} ({details})\n"


def compute_content_budget(context_factory: ContextFactory, tool_context: ToolContext) -> int:
    """Return the number of tokens of file content that one tool result may contain."""
    context = context_factory.create_context(tool_context.conversation.id)
    return context.token_budget.tool_result_tokens - RESULT_OVERHEAD_TOKENS


def _get_outbound_filename(file: CatalogFile) -> str:
    """Return the base name of `file`. For a previous version, the version number precedes the suffix."""
    if not file.is_outdated:
        return PurePosixPath(file.name).name
    path = PurePosixPath(file.name.rpartition("@")[0])
    return path.with_stem(f"{path.stem} (version {file.version})").name


def _format_date(timestamp: float, timezone: tzinfo) -> str:
    return f"{datetime.fromtimestamp(timestamp, timezone):%Y-%m-%d}"


def _format_continuation_hint(contents: FileContents, remaining_span: range) -> str:
    """Return the note that gives the model the `pages` or `lines` argument for `remaining_span`."""
    if _is_page_aligned(contents, remaining_span):
        location = contents.format_location(remaining_span).replace("page ", "pages ")
        unit, _, remaining_range = location.partition(" ")
    else:
        unit = "lines"
        remaining_range = f"{remaining_span.start + 1}-{remaining_span.stop}"
    return format_remaining_range_note(unit=unit, remaining_range=remaining_range)


def _is_page_aligned(contents: FileContents, span: range) -> bool:
    """Return whether `span` starts and ends at page boundaries."""
    boundaries = {*contents.page_start_indexes, len(contents.lines)}
    return bool(contents.page_start_indexes) and {span.start, span.stop} <= boundaries
