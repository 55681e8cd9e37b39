"""The changes that agents made to files and wiki pages, recorded for each turn's notice and its Undo button."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Annotated

from knowledge.sql import IN_JSON_ARRAY
from memory.database import Database
from memory.repositories.provenance import Provenance, RowRef
from runtime.serialization import StoredAs, serialize_record


@dataclass(frozen=True, kw_only=True)
class EditRecord:
    """One call of a tool that writes a file or a wiki page."""

    id: int = 0
    tenant: Annotated[str, StoredAs("audience")]
    agent: str
    chat_id: Annotated[int, StoredAs("chat")]
    # The inbox item whose turn made the edit.
    item_id: Annotated[int, StoredAs("item")]
    file_name: Annotated[str, StoredAs("name")]
    # The text for the notice. It is cleared once the notice is in the outbox.
    description: Annotated[str, StoredAs("change")]
    # The fingerprint of the version that the edit created.
    fingerprint: str = ""
    # The number of the version that the edit replaced, or 0 for a new file. For a note, the newest archived one.
    previous_version: Annotated[int, StoredAs("replaced")] = 0
    # The note that `write_note` added. It is set instead of `fingerprint`.
    note_id: Annotated[int, StoredAs("note")] = 0
    # The id of the first edit in the same notice, or 0 until the notice is in the outbox.
    notice_id: Annotated[int, StoredAs("notice")] = 0


class EditRepository:
    def __init__(self, db: Database, provenance: Provenance) -> None:
        self._db = db
        self._provenance = provenance

    def add(self, edit: EditRecord, source: RowRef) -> RowRef:
        """Insert `edit` as derived from `source`, ignoring its `id`, and return a reference to the new row."""
        columns = serialize_record(edit) | {"id": None}
        edit_ref = RowRef("edits", self._db.insert_row("edits", **columns))
        self._provenance.add(edit_ref, [source])
        return edit_ref

    def list_unnotified(self, item_id: int) -> list[EditRecord]:
        return self._db.fetch_all(EditRecord, "SELECT * FROM edits WHERE notice = 0 AND item = ? ORDER BY id", item_id)

    def list_unnotified_item_ids(self) -> list[int]:
        return self._db.fetch_column("SELECT DISTINCT item FROM edits WHERE notice = 0")

    def mark_notified(self, edits: Sequence[EditRecord]) -> None:
        """Assign `edits` to one notice, whose id is the id of the first edit."""
        edit_ids = [edit.id for edit in edits]
        self._db.execute(f"UPDATE edits SET change = '', notice = ? WHERE id {IN_JSON_ARRAY}", edit_ids[0], edit_ids)

    def list_for_notice(self, tenant: str, notice_id: int) -> list[EditRecord]:
        """Return the edits of the notice, newest first."""
        sql = "SELECT * FROM edits WHERE notice = ? AND notice AND audience = ? ORDER BY id DESC"
        return self._db.fetch_all(EditRecord, sql, notice_id, tenant)

    def list_after_message(self, message_id: int, conversation_id: int, *, abandoned: bool = False) -> list[EditRecord]:
        """Return the edits made after `message_id`, newest first, including those of the subagents called there.

        `abandoned` selects the abandoned branches instead of the current branch.
        """
        sql = """WITH later AS (SELECT id FROM messages WHERE conversation = ? AND id > ? AND +abandoned = ?)
                 SELECT edits.* FROM edits
                 CROSS JOIN sources ON kind = 'edits' AND sources.id = edits.id
                 CROSS JOIN messages ON messages.id = CASE source_kind
                     WHEN 'messages' THEN source WHEN 'notes' THEN (SELECT message FROM notes WHERE id = source) END
                 CROSS JOIN conversations ON conversations.id = messages.conversation
                 WHERE messages.id IN later OR (origin GLOB 'bus:*' AND CAST(substr(origin, 5) AS INTEGER) IN later)
                 ORDER BY edits.id DESC"""
        return self._db.fetch_all(EditRecord, sql, conversation_id, message_id, abandoned)

    def list_file_edits(self, tenant: str) -> list[EditRecord]:
        """Return the tenant's edits, except those made by `write_note`."""
        return self._db.fetch_all(EditRecord, "SELECT * FROM edits WHERE audience = ? AND NOT note", tenant)

    def delete(self, edit: EditRecord) -> None:
        """Delete `edit` but keep its provenance, because other conversations may have read the file."""
        self._db.execute("DELETE FROM edits WHERE id = ?", edit.id)
