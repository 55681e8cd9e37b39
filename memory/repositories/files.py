"""Files uploaded in a chat. They are identified by content fingerprint, because another file can reuse a name."""

from collections.abc import Iterable, Sequence
from pathlib import Path

from knowledge.sql import IN_JSON_ARRAY
from memory.database import Database
from memory.home import compute_file_fingerprint
from memory.repositories.provenance import Provenance, RowRef, build_message_refs


class FileRepository:
    def __init__(self, db: Database, provenance: Provenance) -> None:
        self._db = db
        self._provenance = provenance

    def add(self, tenant: str, fingerprint: str, message_id: int) -> None:
        """Record `message_id` as a source of the file with this `fingerprint`."""
        self._provenance.add(self._get_or_create_ref(tenant, fingerprint), build_message_refs([message_id]))

    def add_pending(self, tenant: str, fingerprints: Iterable[str], inbox_item_id: int) -> None:
        """Record that an inbox item is about to write files, so that its message adopts them even after a crash."""
        with self._db.begin_transaction():
            file_refs = [self._get_or_create_ref(tenant, fingerprint) for fingerprint in fingerprints]
            self._provenance.add(RowRef("inbox", inbox_item_id), file_refs, "stores")

    def has_pending(self, inbox_item_id: int) -> bool:
        return any(link.relation == "stores" for link in self._provenance.list_sources("inbox", [inbox_item_id]))

    def adopt_pending(self, inbox_item_id: int, message_refs: Sequence[RowRef]) -> None:
        """Record `message_refs` as the sources of the files that `add_pending` recorded for the inbox item."""
        sql = "DELETE FROM sources WHERE kind = 'inbox' AND id = ? AND relation = 'stores' RETURNING source"
        for file_id in self._db.fetch_column(sql, inbox_item_id):
            self._provenance.add(RowRef("files", file_id), message_refs)

    def list_fingerprints(self, message_ids: Sequence[int]) -> list[str]:
        """Return the fingerprints of the files that have one of `message_ids` as a source."""
        links = self._provenance.list_derived("messages", message_ids)
        file_ids = [link.derived.id for link in links if link.derived.table == "files"]
        return self._db.fetch_column(f"SELECT fingerprint FROM files WHERE id {IN_JSON_ARRAY}", file_ids)

    def list_source_message_ids(self, tenant: str, fingerprint: str) -> list[int]:
        sql = "SELECT id FROM files WHERE audience = ? AND fingerprint = ?"
        file_ids = self._db.fetch_column(sql, tenant, fingerprint)
        return [derivation.source.id for derivation in self._provenance.list_sources("files", file_ids)]

    def inherit_sources(self, tenant: str, old_fingerprint: str, new_fingerprint: str) -> None:
        """Give a modified file the source messages of its previous content, so that it is erased with them."""
        for message_id in self.list_source_message_ids(tenant, old_fingerprint):
            self.add(tenant, new_fingerprint, message_id)

    def find_paths(self, file_ids: Sequence[int], candidate_paths: Iterable[Path]) -> dict[Path, int]:
        """Map each of `candidate_paths` whose content matches one of `file_ids` to that id.

        This blocks while it hashes the candidates that have a matching size.
        """
        sql = f"SELECT fingerprint, id FROM files WHERE id {IN_JSON_ARRAY}"
        ids_by_fingerprint: dict[str, int] = dict(self._db.execute(sql, file_ids).fetchall())
        file_sizes = {int(fingerprint.partition(":")[0]) for fingerprint in ids_by_fingerprint}
        ids_by_path = {}
        for path in candidate_paths:
            if path.stat().st_size not in file_sizes:
                continue
            fingerprint = compute_file_fingerprint(path)
            if fingerprint in ids_by_fingerprint:
                ids_by_path[path] = ids_by_fingerprint[fingerprint]
        return ids_by_path

    def _get_or_create_ref(self, tenant: str, fingerprint: str) -> RowRef:
        # The no-op update makes RETURNING produce the id of an existing row.
        sql = "INSERT INTO files VALUES (NULL, ?, ?) ON CONFLICT DO UPDATE SET audience = audience RETURNING id"
        return RowRef("files", self._db.fetch_value(sql, tenant, fingerprint))
