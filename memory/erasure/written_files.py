"""Selection of the wiki pages and agent-written files to erase, including their old versions. All calls block."""

import re
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path

from memory.erasure.traversal import ProvenanceTraversal
from memory.home import Home, compute_file_fingerprint
from memory.repositories.provenance import RowRef
from memory.store import Store
from memory.wiki import PINNED_PAGES, WikiNote, get_page_key


class WrittenFileScanner:
    """Finds the file versions to delete entirely.

    A version is deleted with the edit that created it. Other versions lose only the lines derived from erased content.
    """

    def __init__(self, store: Store, home: Home, tenant: str, notes: list[WikiNote]) -> None:
        self._store = store
        self._home = home
        self._tenant = tenant
        self._notes = notes
        self._edits = store.edits.list_file_edits(tenant)
        self.paths = home.list_written_files(tenant)

    def find_rows_with_revealing_names(self, traversal: ProvenanceTraversal) -> Iterator[RowRef]:
        """Yield the notes and edits of every file whose name reveals erased content.

        A name is evaluated as of the earliest message that used it.
        """
        links = self._store.provenance.list_sources("edits", [edit.id for edit in self._edits])
        message_id_by_edit = {link.derived.id: link.source.id for link in links}
        rows_by_title: dict[str, list[tuple[int, RowRef]]] = defaultdict(list)
        for edit in self._edits:
            message_id = message_id_by_edit.get(edit.id, 0)
            rows_by_title[extract_title(edit.file_name)].append((message_id, RowRef("edits", edit.id)))
        for note in self._notes:
            rows_by_title[extract_title(note.page)].append((note.message_id, RowRef("notes", note.id)))
        for title, rows in rows_by_title.items():
            first_message_id = min(message_id for message_id, _ in rows)
            if title not in PINNED_PAGES and traversal.is_revealing_name(title, first_message_id):
                yield from (row for _, row in rows)

    def find_erased_versions(self, traversal: ProvenanceTraversal) -> Iterator[Path]:
        """Yield each version whose edits are all erased, or that has no remaining note and a revealing name."""
        # A version is identified by its file name and the fingerprint of its content.
        is_erased_by_version: dict[tuple[str, str], bool] = defaultdict(lambda: True)
        for edit in self._edits:
            version = (Path(edit.file_name).name, edit.fingerprint)
            is_erased_by_version[version] &= edit.id in traversal.erased_ids["edits"]
        erased_names = {name for (name, _), is_erased in is_erased_by_version.items() if is_erased}
        retained_pages = {note.page for note in self._notes if note.id not in traversal.erased_ids["notes"]}
        retained_pages.update(PINNED_PAGES)
        for path in self.paths:
            name = Path(self._home.parse_file_path(path)[2]).name
            page_key = self.get_page_key(path)
            if name in erased_names and is_erased_by_version.get((name, compute_file_fingerprint(path))):
                yield path
            elif page_key not in retained_pages:
                as_of_id = self._store.messages.get_latest_id(self._tenant, before_timestamp=path.stat().st_mtime)
                title = extract_title(page_key)
                if traversal.is_revealing_name(title, as_of_id) and traversal.copies_erased_content(title, as_of_id):
                    yield path

    def get_page_key(self, path: Path) -> str:
        return get_page_key(*self._home.parse_file_path(path)[1:])


def extract_title(name: str) -> str:
    """Return the words of a file name or page key, without its prefix, extension and separators."""
    return re.sub(r"^(wiki/|file:)|\.\w{1,5}$|[-_/]", " ", name).strip()
