"""Editing of a tenant's files and wiki pages, with one notice of the edits per turn and an undo operation."""

import asyncio
import re
from collections import Counter
from dataclasses import dataclass, replace
from pathlib import Path

from agents.context.window_limits import ContextWindowLimits
from agents.files.catalog import (
    KNOWLEDGE_PREFIX,
    WIKI_PREFIX,
    CatalogFile,
    FileCatalog,
    FileKind,
    UnknownFileError,
    normalize_name,
    sanitize_stored_name,
)
from agents.files.formulas import escape_formulas
from agents.files.text_edits import encode_text, normalize_text, replace_text
from agents.personas import PersonaRegistry
from agents.prompts.files import (
    LEADING_DOT_REMOVED_PROMPT,
    format_file_created_result,
    format_file_location_note,
    format_file_replaced_result,
)
from agents.prompts.tokens import approximate_tokens
from agents.prompts.turns import format_undo_note
from agents.tool import ToolContext
from knowledge.parsers import formats
from memory.home import compute_bytes_fingerprint, compute_file_fingerprint
from memory.repositories.chats import OWNER_TENANT, Chat
from memory.repositories.edits import EditRecord
from memory.repositories.message_metadata import MessageMetadata
from memory.repositories.provenance import ANY_MESSAGE, RowRef
from memory.store import Store
from memory.wiki import DUPLICATE_NOTE_KEPT_MESSAGE, PINNED_PAGES, PINS_PAGE, Wiki, WikiNote, get_page_key
from runtime.encodings import replace_lone_surrogates
from runtime.errors import ActionableError, ToolError, UserError

MAX_EDITABLE_BYTES = formats.MEGABYTE
MAX_NOTICE_LINES = 6
MAX_NOTICE_LINE_CHARS = 100
MIN_DISTINCTIVE_LINE_CHARS = 12  # A shorter line may occur in two files by coincidence.


@dataclass(frozen=True)
class _PreparedEdit:
    """A validated edit. Its texts have no byte order mark, and their line endings are normalized."""

    name: str
    kind: FileKind
    current_file: CatalogFile | None
    original_text: str
    edited_text: str
    data: bytes  # The content of the new version.


@dataclass(kw_only=True)
class FileEditor:
    """Applies, reports and reverts the edits that agents make."""

    store: Store
    file_catalog: FileCatalog
    wiki: Wiki
    personas: PersonaRegistry
    window_limits: ContextWindowLimits

    async def apply_edit(self, tool_context: ToolContext, requested_name: str, new_text: str, old_text: str) -> str:
        """Replace `old_text`, or the whole file if it is empty, with `new_text`. Return the tool result."""
        agent = tool_context.conversation.agent
        tenant = tool_context.conversation.tenant
        async with self.file_catalog.get_write_lock(tenant):
            edit = await self._prepare_edit(agent, tenant, requested_name, new_text, old_text)
            if edit.current_file and edit.edited_text == edit.original_text:
                return f"{edit.name} already says that."
            file = self._commit_edit(tool_context, edit)
        await self.file_catalog.index_files(file, edit.current_file)
        result = _format_edit_result(edit, requested_name, is_partial=bool(old_text))
        if location := self._get_unexpected_location(agent, tenant, file):
            result += f" {format_file_location_note(location=location)}"
        return result

    async def preview_pinned_edit(
        self, tool_context: ToolContext, requested_name: str, new_text: str, old_text: str
    ) -> str | None:
        """Return the lines that `apply_edit` would add to a pinned page, or None if it would not write to one."""
        conversation = tool_context.conversation
        try:
            edit = await self._prepare_edit(conversation.agent, conversation.tenant, requested_name, new_text, old_text)
        except ActionableError:
            return None  # `apply_edit` raises the same error.
        if not _is_pinned_page(edit.name):
            return None
        return "\n".join(_count_lines(edit.edited_text) - _count_lines(edit.original_text))

    def record_note_edit(self, tool_context: ToolContext, note: WikiNote) -> None:
        action = "will always keep in mind" if note.page in PINNED_PAGES else "noted"
        description = f"{note.agent} {action} ({note.page}):\n{note.line}"
        file_name = f"{WIKI_PREFIX}{note.page}.md"
        previous_version = max(self.wiki.list_previous_versions(note), default=0)
        edit = _build_edit_record(
            tool_context, file_name, description, previous_version=previous_version, note_id=note.id
        )
        self.store.edits.add(edit, RowRef("notes", note.id))

    def notify_edits(self, item_id: int) -> None:
        """Queue one notice, with an Undo button, of all edits that the item's turn has made since its last notice."""
        edits = self.store.edits.list_unnotified(item_id)
        if not edits:
            return
        lines_by_heading: dict[str, list[str]] = {}
        for edit in edits:
            heading, *lines = edit.description.split("\n")
            lines_by_heading.setdefault(heading, []).extend(lines)
        text = "\n\n".join("\n".join([heading, *lines]) for heading, lines in lines_by_heading.items())
        sources = [RowRef("edits", edit.id) for edit in edits]
        if not all(edit.note_id for edit in edits):
            sources.append(ANY_MESSAGE)  # The diff of a file may contain lines from any earlier message.
        buttons = [("Undo", f"/unwrite {edits[0].id}")]
        with self.store.db.begin_transaction():
            self.store.outbox.add(edits[0].chat_id, text, buttons=buttons, sources=sources)
            self.store.edits.mark_notified(edits)

    def notify_pending_edits(self) -> None:
        """Queue the notices of the turns that a crash interrupted."""
        for item_id in self.store.edits.list_unnotified_item_ids():
            self.notify_edits(item_id)

    async def undo_notice(self, chat: Chat, notice_id: int) -> str:
        """Revert the edits of a notice, and return the outcome for the user.

        The outcome is also appended to the agent's history, which would otherwise show the edits as applied.
        """
        edits = self.store.edits.list_for_notice(chat.tenant, notice_id)
        if not edits:
            raise UserError("That is already undone.")
        outcome = await self.revert_edits(edits)
        conversation = self.store.conversations.get_or_create_active(chat.id, chat.tenant, edits[0].agent)
        if conversation.head_id:
            self.store.messages.append_message(
                conversation,
                "note",
                format_undo_note(outcome=outcome),
                speaker="Pinyon",
                metadata=MessageMetadata(is_file_note=True, is_speaker_shown=True),
                is_searchable=False,
            )
        return outcome

    async def revert_edits(self, edits: list[EditRecord]) -> str:
        """Revert `edits`, which are ordered newest first. Return one line for each file and one for all notes."""
        outcomes_by_file_name = {}  # The key for all removed notes is the empty string.
        kept_note_outcomes = []
        for edit in edits:
            if not edit.note_id:
                outcomes_by_file_name[edit.file_name] = await self._revert_file_edit(edit)
                continue
            note = self.wiki.get_note(edit.tenant, edit.note_id)
            async with self.file_catalog.get_write_lock(edit.tenant):
                with self.store.db.begin_transaction():
                    if note:
                        self.wiki.undo_note(note, edit.previous_version)
                    self.store.edits.delete(edit)
            if note and note.is_duplicate:
                kept_note_outcomes = [DUPLICATE_NOTE_KEPT_MESSAGE]
                continue
            has_other_notes = "" in outcomes_by_file_name
            outcomes_by_file_name[""] = "The notes are removed." if has_other_notes else "The note is removed."
        return "\n".join([*reversed(outcomes_by_file_name.values()), *kept_note_outcomes])

    async def _revert_file_edit(self, edit: EditRecord) -> str:
        async with self.file_catalog.get_write_lock(edit.tenant):
            files = await self.file_catalog.find_files(edit.agent, edit.tenant, [edit.file_name])
            if not (files and self._is_edit_target(edit, files[0])):
                return f"{edit.file_name} has been removed, shared or replaced since, so nothing is undone in it."
            if compute_file_fingerprint(files[0].path) != edit.fingerprint:
                advice = "undo the later change first, or ask for this one"
                return f"{edit.file_name} has changed since, so it stays: {advice}."
            # A wiki page's version is deleted with its last note, so a missing one was empty.
            version_numbers = {0, *self.file_catalog.list_previous_versions(edit.tenant, files[0])}
            if files[0].kind != "wiki" and edit.previous_version not in version_numbers:
                return f"{edit.file_name} stays, because its earlier version has been deleted."
            with self.store.db.begin_transaction():
                self.store.edits.delete(edit)
                restored_file = self.file_catalog.revert_to_version(edit.tenant, files[0], edit.previous_version)
        await self.file_catalog.index_files(files[0], restored_file)
        return f"{edit.file_name} is back as it was." if restored_file else f"{edit.file_name} is removed."

    def _is_edit_target(self, edit: EditRecord, file: CatalogFile) -> bool:
        """Return whether `file` can be the one that `edit` wrote, rather than a fuzzy match or a new upload."""
        if file.is_read_only or file.kind == "uploads":
            return False
        # `edit.file_name` may have a prefix for the wiki or for an agent.
        _, _, stored_name = self.file_catalog.home.parse_file_path(file.path)
        return f"/{normalize_name(edit.file_name)}".endswith(f"/{normalize_name(stored_name)}")

    async def _prepare_edit(
        self, agent: str, tenant: str, requested_name: str, new_text: str, old_text: str
    ) -> _PreparedEdit:
        """Resolve `requested_name` and compute its new content, or raise ToolError. Nothing is written."""
        current_file = await self._find_target(agent, tenant, requested_name, must_exist=bool(old_text))
        is_wiki_page = current_file.kind == "wiki" if current_file else _has_wiki_prefix(requested_name)
        kind: FileKind = "wiki" if is_wiki_page else "written"
        name = current_file.name if current_file else sanitize_stored_name(requested_name, kind)
        if not formats.is_text_format(Path(name)):
            raise ToolError(
                f"You can write only text, so not {name}: use a name that ends in .md, .txt, .csv or .html."
            )
        edit = await asyncio.to_thread(_compute_edit, name, kind, current_file, new_text, old_text)
        self._validate_edit(agent, name, edit.original_text, edit.edited_text)
        return edit

    def _commit_edit(self, tool_context: ToolContext, edit: _PreparedEdit) -> CatalogFile:
        """Make the new version current in one transaction with its provenance and its undo record."""
        agent = tool_context.conversation.agent
        tenant = tool_context.conversation.tenant
        record = None
        try:
            with self.store.db.begin_transaction():
                file = self.file_catalog.write_version(
                    agent, tenant, edit.name, edit.data, edit.kind, edit.current_file
                )
                record = self._record_file_edit(tool_context, edit, file)
        except OSError as error:
            if record:  # The transaction has committed, but the staged file could not be moved.
                self.store.edits.delete(record)
            raise ToolError(
                f"{edit.name} cannot be written ({error.strerror}): try another name, or tell the user."
            ) from error
        return file

    async def _find_target(self, agent: str, tenant: str, name: str, *, must_exist: bool) -> CatalogFile | None:
        """Return the file to edit, or None if a new one is to be created.

        A fuzzy match of `name` suffices for a partial edit (`must_exist`), but not for overwriting a whole file.
        """
        try:
            file = await self.file_catalog.find_file(agent, tenant, name)
        except ActionableError as error:
            if must_exist or (not isinstance(error, UnknownFileError) and not Path(name).suffix):
                raise
            return None
        if not must_exist:
            is_exact_match = f"/{normalize_name(file.name)}".endswith(f"/{normalize_name(name)}") or "@" in name
            is_wiki_match = file.kind == "wiki" and Path(name).suffix in ("", ".md")
            if not (is_exact_match or is_wiki_match):
                return None
            if _has_wiki_prefix(name) and file.kind != "wiki":
                return None
        if file.is_read_only:
            raise ToolError(f"{file.name} is read-only: write your text under another name.")
        return file

    def _get_unexpected_location(self, agent: str, tenant: str, file: CatalogFile) -> str:
        """Return the path of a written `file` that could be mistaken for one in the knowledge directory, or else "".

        That applies if the directory is a link, such as to a vault, or if the name starts with it or a subdirectory.
        """
        if file.kind != "written":
            return ""
        home = self.file_catalog.home
        knowledge_directory = home.get_knowledge_directory(agent)
        top_directory, separator, _ = file.name.partition("/")
        is_ambiguous = (
            knowledge_directory.is_symlink()
            or normalize_name(file.name).startswith(KNOWLEDGE_PREFIX)
            or (separator and (knowledge_directory / top_directory).is_dir())
        )
        if not is_ambiguous:
            return ""
        # Only the owner is told where the home is.
        return str(file.path) if tenant == OWNER_TENANT else home.get_relative_path(file.path)

    def _validate_edit(self, agent: str, name: str, original_text: str, edited_text: str) -> None:
        """Raise ToolError for an empty new file, for the pins page, or if a pinned page grows beyond its budget."""
        if not (original_text or edited_text.strip()):
            raise ToolError("The text is empty: give what the file is to say.")
        if name == f"{WIKI_PREFIX}{PINS_PAGE}.md":
            raise ToolError("The pins are the user's own words: they change them with /pin and /memory.")
        if _is_pinned_page(name):
            max_tokens = self.window_limits.get_token_budget(self.personas.get(agent)).pinned_tokens
            if approximate_tokens(edited_text) > max(max_tokens, approximate_tokens(original_text)):
                raise ToolError("That is more than you can always keep in mind: make it shorter, or use another page.")

    def _record_file_edit(self, tool_context: ToolContext, edit: _PreparedEdit, file: CatalogFile) -> EditRecord:
        """Record the edit and its provenance.

        Every new line derives from the calling message. A version that retains a distinctive line of `current_file`
        also inherits the source messages of that file.
        """
        agent = tool_context.conversation.agent
        tenant = tool_context.conversation.tenant
        name = edit.name
        current_file = edit.current_file
        old_line_counts = _count_lines(edit.original_text)
        new_line_counts = _count_lines(edit.edited_text)
        # The notice compares counts, because source code often adds or removes a line that also occurs elsewhere.
        inserted_lines = list(new_line_counts - old_line_counts)
        deleted_lines = list(old_line_counts - new_line_counts)
        if current_file:
            heading = f"{agent} changed {name}"
            diff_lines = _format_notice_lines("− ", deleted_lines)
            diff_lines += _format_notice_lines("+ ", inserted_lines, is_complete=_is_pinned_page(name))
        else:
            heading = f"{agent} wrote {name}"
            diff_lines = _format_notice_lines("", inserted_lines, is_complete=_is_pinned_page(name))
        if location := self._get_unexpected_location(agent, tenant, file):
            heading += f" (saved as {location}, not in the knowledge folder)"
        description = "\n".join([f"{heading}:", *diff_lines])
        _, directory_kind, relative_name = self.file_catalog.home.parse_file_path(file.path)
        page_key = get_page_key(directory_kind, relative_name)
        fingerprint = compute_bytes_fingerprint(edit.data)
        previous_version = current_file.version if current_file else 0
        record = _build_edit_record(
            tool_context, name, description, fingerprint=fingerprint, previous_version=previous_version
        )
        edit_ref = self.store.edits.add(record, RowRef("messages", tool_context.message_id))
        added_lines = [line for line in new_line_counts if line not in old_line_counts]
        removed_lines = [line for line in old_line_counts if line not in new_line_counts]
        self.wiki.record_lines(agent, tenant, page_key, added_lines, removed_lines, tool_context.message_id, edit_ref)
        retained_lines = (line for line in new_line_counts if line in old_line_counts)
        if current_file and any(len(line.strip()) >= MIN_DISTINCTIVE_LINE_CHARS for line in retained_lines):
            self.store.files.inherit_sources(tenant, compute_file_fingerprint(current_file.path), fingerprint)
        return replace(record, id=edit_ref.id)


def _compute_edit(
    name: str, kind: FileKind, current_file: CatalogFile | None, new_text: str, old_text: str
) -> _PreparedEdit:
    """Read `current_file` and apply the edit to its text, or raise ToolError. This blocks."""
    stored_text = _read_editable_text(current_file) if current_file else ""
    original_text = normalize_text(stored_text)
    edited_text = replace_text(original_text, old_text, replace_lone_surrogates(new_text))
    if name.lower().endswith((".csv", ".tsv")):
        edited_text = escape_formulas(edited_text, original_text)
    data = encode_text(name, edited_text, stored_text)
    return _PreparedEdit(name, kind, current_file, original_text, edited_text, data)


def _build_edit_record(
    tool_context: ToolContext,
    file_name: str,
    description: str,
    *,
    fingerprint: str = "",
    previous_version: int = 0,
    note_id: int = 0,
) -> EditRecord:
    return EditRecord(
        tenant=tool_context.conversation.tenant,
        agent=tool_context.conversation.agent,
        chat_id=tool_context.run_context.chat.id,
        item_id=tool_context.run_context.inbox_item_id,
        file_name=file_name,
        description=description,
        fingerprint=fingerprint,
        previous_version=previous_version,
        note_id=note_id,
    )


def _format_edit_result(edit: _PreparedEdit, requested_name: str, *, is_partial: bool) -> str:
    if is_partial:
        return f"Changed {edit.name}."
    if edit.current_file:
        return format_file_replaced_result(file_name=edit.name, previous_version=edit.current_file.version)
    if edit.kind == "wiki":
        return f"Created {edit.name}."
    result = format_file_created_result(file_name=edit.name)
    has_leading_dot = re.search(r"(^|/)\.\w", requested_name)
    return f"{result} {LEADING_DOT_REMOVED_PROMPT}" if has_leading_dot else result


def _is_pinned_page(name: str) -> bool:
    return normalize_name(name) in (f"{WIKI_PREFIX}{page}.md" for page in PINNED_PAGES)


def _has_wiki_prefix(name: str) -> bool:
    return normalize_name(name).startswith(WIKI_PREFIX)


def _read_editable_text(file: CatalogFile) -> str:
    if file.size_bytes > MAX_EDITABLE_BYTES:
        raise ToolError(f"{file.name} is too large to change: write what you need under another name.")
    try:
        return file.path.read_bytes().decode()
    except OSError as error:
        raise ToolError(f"{file.name} cannot be read ({error.strerror}): tell the user.") from error
    except UnicodeError as error:
        raise ToolError(f"{file.name} is not UTF-8 text: write what you need under another name.") from error


def _count_lines(text: str) -> Counter[str]:
    """Return the number of occurrences of each non-blank line."""
    return Counter(line for line in text.splitlines() if line.strip())


def _format_notice_lines(prefix: str, lines: list[str], *, is_complete: bool = False) -> list[str]:
    """Return `lines` with their indentation. Unless `is_complete` is set, limit their number and length."""
    lines = [line.removeprefix("- ").rstrip() for line in lines]
    if is_complete:
        return [prefix + line for line in lines]
    notice_lines = [prefix + _truncate_line(line) for line in lines[:MAX_NOTICE_LINES]]
    if len(lines) > MAX_NOTICE_LINES:
        notice_lines.append(f"{prefix}… and {len(lines) - MAX_NOTICE_LINES} more")
    return notice_lines


def _truncate_line(line: str) -> str:
    return line if len(line) <= MAX_NOTICE_LINE_CHARS else f"{line[:MAX_NOTICE_LINE_CHARS]}…"
