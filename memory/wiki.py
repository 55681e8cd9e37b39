"""Markdown wiki pages that an agent and a tenant's users both edit, with the provenance of each added line."""

import re
from collections.abc import Collection
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated

from knowledge.sql import IN_JSON_ARRAY
from memory.home import Home, read_editable_file, read_text_lenient, write_text_atomic
from memory.journal import build_move, stage_file
from memory.repositories.provenance import RowRef, build_message_refs
from memory.store import Store
from memory.versions import FileVersionStore
from runtime.encodings import BYTE_ORDER_MARK, LINE_ENDING_PATTERN, replace_lone_surrogates
from runtime.errors import UserError
from runtime.serialization import StoredAs

PINS_PAGE = "pins"
# These pages are always included in the system prompt, in this order of precedence.
PINNED_PAGES = (PINS_PAGE, "preferences", "mistakes")
PAGE_LISTING_PREFIX = "- wiki page for read_file: "
DUPLICATE_NOTE_KEPT_MESSAGE = "That note was there before, so it stays."
MAX_PAGE_NAME_CHARS = 60
MAX_LISTED_PAGE_COUNT = 20
# The maximum number of removed lines that `Wiki.record_lines` compares with each added line.
MAX_COMPARED_LINE_COUNT = 100


@dataclass(frozen=True)
class WikiNote:
    """A line that Pinyon added to a wiki page, or to a file that an agent wrote."""

    id: int
    tenant: Annotated[str, StoredAs("audience")]
    agent: str
    page: str
    line: str
    message_id: Annotated[int, StoredAs("message")]
    is_duplicate: bool = False  # The page already had the line.


def normalize_page_name(title: str) -> str:
    words = re.findall(r"\w+", title.casefold().removesuffix(".md"))
    return "-".join(words)[:MAX_PAGE_NAME_CHARS] or "notes"


def get_page_key(kind: str, name: str) -> str:
    """Return the value of `WikiNote.page` for the file `name` in a directory of this `kind`."""
    return Path(name).stem if kind == "wiki" else f"file:{name}"


def format_note_line(text: str) -> str:
    return "- " + " ".join(text.split())


class Wiki:
    def __init__(self, store: Store, home: Home) -> None:
        self._db = store.db
        self._provenance = store.provenance
        self._file_journal = store.file_journal
        self._home = home

    def get_page_path(self, agent: str, tenant: str, page: str) -> Path:
        return self._home.get_wiki_directory(agent, tenant) / f"{page}.md"

    def list_pages(self, agent: str, tenant: str) -> list[str]:
        return sorted(path.stem for path in self._home.get_wiki_directory(agent, tenant).glob("[!.]*.md"))

    def read_page(self, agent: str, tenant: str, page: str) -> str:
        return read_editable_file(self.get_page_path(agent, tenant, page))

    def list_pinned_lines(self, agent: str, tenant: str) -> list[str]:
        """Return the non-blank lines of `PINNED_PAGES`, each prefixed with the name of its page."""
        return [
            f"- {page}: {line.removeprefix('- ')}"
            for page in PINNED_PAGES
            for line in self.read_page(agent, tenant, page).splitlines()
            if line.strip()
        ]

    def build_page_listing(self, tenant: str) -> list[str]:
        """Return a system prompt line for each of the tenant's most recently modified unpinned pages, of any agent."""
        directories = self._home.list_wiki_directories(tenant)
        paths = [path for directory in directories for path in directory.glob("[!.]*.md") if path.is_file()]
        paths.sort(key=lambda path: -path.stat().st_mtime)
        names = list(dict.fromkeys(path.name for path in paths if path.stem not in PINNED_PAGES))
        lines = [f"{PAGE_LISTING_PREFIX}wiki/{name}" for name in sorted(names[:MAX_LISTED_PAGE_COUNT])]
        if len(names) > MAX_LISTED_PAGE_COUNT:
            lines.append(f"{PAGE_LISTING_PREFIX}more, which list_files shows")
        return lines

    def record_lines(
        self,
        agent: str,
        tenant: str,
        page: str,
        added_lines: list[str],
        removed_lines: list[str],
        message_id: int,
        edit_ref: RowRef,
    ) -> None:
        """Store each of `added_lines` as a note that is derived from the message and the edit.

        A line that contains all words of a removed note, such as a checked list item, is also derived from that note.
        """
        sql = f"SELECT id, line FROM notes WHERE audience = ? AND page = ? AND line {IN_JSON_ARRAY}"
        rows = self._db.execute(sql, tenant, page, removed_lines[:MAX_COMPARED_LINE_COUNT])
        removed_notes = [(RowRef("notes", note_id), _extract_words(line)) for note_id, line in rows]
        for line in added_lines:
            note_id = self._insert_note(agent, tenant, page, line, message_id)
            line_words = _extract_words(line) if removed_notes else set()
            predecessor_refs = [note_ref for note_ref, words in removed_notes if words and words <= line_words]
            sources = [RowRef("messages", message_id), edit_ref, *predecessor_refs]
            self._provenance.add(RowRef("notes", note_id), sources)

    def add_note(self, agent: str, tenant: str, page_title: str, text: str, message_id: int = 0) -> WikiNote:
        """Store a note. When the transaction commits, append its line to the page, unless the page contains it."""
        if not text.strip():
            raise UserError("The note is empty: say what to remember.")
        page = normalize_page_name(page_title)
        line = format_note_line(text)
        path = self.get_page_path(agent, tenant, page)
        known_lines = [note.line for note in self.list_notes(tenant)]
        is_duplicate = line in read_editable_file(path, known_lines).splitlines()
        with self._db.begin_transaction():
            note_id = self._insert_note(agent, tenant, page, line, message_id)
            if message_id:
                self._provenance.add(RowRef("notes", note_id), build_message_refs([message_id]))
            if is_duplicate:
                self._db.update_row("notes", note_id, is_duplicate=True)
            else:
                page_text = _read_verbatim(path, known_lines) if path.exists() else ""
                self.commit_page_text(path, _append_line(page_text, line))
        return WikiNote(note_id, tenant, agent, page, line, message_id, is_duplicate)

    def commit_page_text(self, path: Path, text: str) -> None:
        """Replace the page at `path` with `text`, or delete it if `text` is empty, when the transaction commits."""
        if text:
            move = build_move(stage_file(self._home, path, replace_lone_surrogates(text).encode()), path)
        else:
            move = build_move(path, None)
        self._file_journal.commit_moves([move])

    def get_note(self, tenant: str, note_id: int) -> WikiNote | None:
        return self._db.fetch_one(WikiNote, "SELECT * FROM notes WHERE audience = ? AND id = ?", tenant, note_id)

    def list_notes(self, tenant: str) -> list[WikiNote]:
        return self._db.fetch_all(WikiNote, "SELECT * FROM notes WHERE audience = ?", tenant)

    def undo_note(self, note: WikiNote, previous_version: int = 0) -> None:
        """Revert `add_note`, but keep the provenance, because other conversations may have read the note.

        The line of a duplicate stays on the page. So does the line in versions up to `previous_version`, which
        predate the note.
        """
        if note.is_duplicate:
            self._db.execute("DELETE FROM notes WHERE id = ?", note.id)
            return
        paths = [path for version, path in self.list_previous_versions(note).items() if version > previous_version]
        for path in (*paths, self.get_page_path(note.agent, note.tenant, note.page)):
            remove_lines(path, {note.line})
        first_note_id = note.id if previous_version else 0
        sql = "DELETE FROM notes WHERE audience = ? AND agent = ? AND page = ? AND line = ? AND id >= ?"
        self._db.execute(sql, note.tenant, note.agent, note.page, note.line, first_note_id)

    def list_previous_versions(self, note: WikiNote) -> dict[int, Path]:
        """Return the archived versions of the note's page by number."""
        page_path = self.get_page_path(note.agent, note.tenant, note.page)
        return FileVersionStore(self._home, note.tenant).list_previous_versions(page_path)

    def _insert_note(self, agent: str, tenant: str, page: str, line: str, message_id: int) -> int:
        return self._db.insert_row("notes", audience=tenant, agent=agent, page=page, line=line, message=message_id)


def _extract_words(line: str) -> set[str]:
    return set(re.findall(r"\w+", line.casefold()))


def _read_verbatim(path: Path, known_lines: Collection[str]) -> str:
    """Return a UTF-8 file's text with its byte order mark and line endings, or else use `read_text_lenient`."""
    try:
        return path.read_bytes().decode()
    except UnicodeDecodeError:
        return read_text_lenient(path, known_lines)


def _append_line(text: str, line: str) -> str:
    """Append `line` to `text`, with the last line ending that `text` uses."""
    line_ending = ["\n", *LINE_ENDING_PATTERN.findall(text)][-1]
    is_terminated = text in ("", BYTE_ORDER_MARK) or text.endswith(line_ending)
    return text + ("" if is_terminated else line_ending) + line + line_ending


def read_without_lines(path: Path, excluded_lines: Collection[str]) -> str:
    """Return the file's text without `excluded_lines`, or an empty string if only whitespace remains."""
    text = _read_verbatim(path, excluded_lines)
    byte_order_mark = BYTE_ORDER_MARK if text.startswith(BYTE_ORDER_MARK) else ""
    text = text.removeprefix(BYTE_ORDER_MARK)
    remaining_text = "".join(
        terminated_line
        for line, terminated_line in zip(text.splitlines(), text.splitlines(keepends=True), strict=True)
        if line not in excluded_lines and line.strip() not in excluded_lines
    )
    return byte_order_mark + remaining_text if remaining_text.strip() else ""


def remove_lines(path: Path, lines: Collection[str]) -> None:
    """Remove `lines` from the file if it exists, and delete the file if only whitespace remains."""
    if not path.exists():
        return
    remaining_text = read_without_lines(path, lines)
    if not remaining_text:
        path.unlink()
    elif remaining_text != read_without_lines(path, ()):
        write_text_atomic(path, remaining_text)
