"""The ids by which /memory lists, removes and restores profile lines and pinned notes."""

from dataclasses import dataclass

from memory.home import read_editable_file
from memory.profile import ProfileService
from memory.repositories.provenance import RowRef
from memory.store import Store
from memory.wiki import PINNED_PAGES, Wiki, read_without_lines

STATE_KEY_PREFIX = "memory line ids "


@dataclass(frozen=True)
class MemoryLine:
    id: int
    text: str
    page: str  # This is the name of a pinned page, or "" for the profile.


class MemoryLineRegistry:
    """Assigns consecutive ids to a tenant's lines when they are first listed. An id is never reused.

    An id refers to a row of `facts` or `notes`, which a manually added line gets too. The registry stores no text,
    and a removed line keeps its row, so that /forget erases what Undo would restore.
    """

    def __init__(self, store: Store, profiles: ProfileService, wiki: Wiki, tenant: str) -> None:
        self._db = store.db
        self._profiles = profiles
        self._wiki = wiki
        self._tenant = tenant

    def list_lines(self, agent: str) -> list[MemoryLine]:
        """Return the profile lines, followed by the pinned notes of `agent`."""
        with self._db.begin_transaction():
            entries = [(fact.ref, fact.line, "") for fact in self._profiles.register_lines(self._tenant)]
            entries += self._register_pinned_notes(agent)
            stored_refs = self._load_refs()
            refs = list(dict.fromkeys([*stored_refs, *(ref for ref, _, _ in entries)]))
            if refs != stored_refs:
                self._db.set_state(STATE_KEY_PREFIX + self._tenant, refs)
        ids_by_ref = {ref: line_id for line_id, ref in enumerate(refs, 1)}
        return [MemoryLine(ids_by_ref[ref], text, page) for ref, text, page in entries]

    def remove_line(self, agent: str, line_id: int) -> MemoryLine | None:
        """Remove and return the line, or return None if no listed line has `line_id`."""
        line = next((line for line in self.list_lines(agent) if line.id == line_id), None)
        if line and line.page:
            path = self._wiki.get_page_path(agent, self._tenant, line.page)
            self._wiki.commit_page_text(path, read_without_lines(path, {line.text}))
        elif line:
            self._profiles.remove_line(self._tenant, line.text)
        return line

    def restore_line(self, line_id: int) -> str | None:
        """Restore a removed line and return its text. Return None if it is present, superseded or erased."""
        refs = self._load_refs()
        if not 0 < line_id <= len(refs):
            return None
        ref = refs[line_id - 1]
        if ref.table == "facts":
            return self._profiles.restore_removed_fact(self._tenant, ref.id)
        note = self._wiki.get_note(self._tenant, ref.id)
        if note is None:
            return None
        path = self._wiki.get_page_path(note.agent, self._tenant, note.page)
        page_lines = read_editable_file(path).splitlines()
        if note.line in page_lines:
            return None
        self._wiki.commit_page_text(path, "\n".join([*page_lines, note.line, ""]))
        return note.line

    def _load_refs(self) -> list[RowRef]:
        """Return the row of each id, starting with id 1."""
        return [RowRef(*ref) for ref in self._db.get_state(STATE_KEY_PREFIX + self._tenant, [])]

    def _register_pinned_notes(self, agent: str) -> list[tuple[RowRef, str, str]]:
        """Return the row, text and page of each pinned line. Insert a row for a line that has none."""
        notes = sorted(self._wiki.list_notes(self._tenant), key=lambda note: -note.id)
        # The oldest of several rows with the same text is used, so that pinning a line again does not change its id.
        note_ids = {(note.page, note.line): note.id for note in notes if note.agent == agent}
        entries = []
        for page in PINNED_PAGES:
            page_lines = self._wiki.read_page(agent, self._tenant, page).splitlines()
            for line in dict.fromkeys(filter(str.strip, page_lines)):
                note_id = note_ids.get((page, line)) or self._db.insert_row(
                    "notes", audience=self._tenant, agent=agent, page=page, line=line, message=0
                )
                entries.append((RowRef("notes", note_id), line, page))
        return entries
