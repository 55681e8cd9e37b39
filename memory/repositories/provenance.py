"""The graph of which rows were derived from which. Edges are added with each row, and /forget traverses them."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple

from knowledge.sql import IN_JSON_ARRAY
from memory.database import Database

TableName = Literal["messages", "notes", "facts", "schedules", "files", "edits", "inbox", "outbox"]
type ProvenanceRelation = Literal[
    # The derived row is erased with its source.
    "made from",
    # The derived row contains the source's text, which is removed from it when the source is erased.
    "quotes",
    # The source was in context when the derived row was generated, so the row is erased if it repeats the source.
    "saw",
    # The same as "saw", for the source's images, which recall does not add to the context.
    "saw photos",
    # The derived row is an inbox item that is storing the source, a file, which its message then adopts.
    "stores",
]


class RowRef(NamedTuple):
    """A reference to a database row."""

    table: TableName
    id: int


# A wildcard source that matches every earlier message of the same tenant.
ANY_MESSAGE = RowRef("messages", 0)


def build_message_refs(message_ids: Iterable[int]) -> list[RowRef]:
    return [RowRef("messages", message_id) for message_id in message_ids]


@dataclass(frozen=True)
class Derivation:
    """An edge of the provenance graph: a derived row and one of its sources."""

    derived: RowRef
    source: RowRef
    relation: ProvenanceRelation


class Provenance:
    def __init__(self, db: Database) -> None:
        self._db = db

    def add(self, derived: RowRef, sources: Iterable[RowRef], relation: ProvenanceRelation = "made from") -> None:
        """Add an edge from `derived` to each of `sources`. An existing edge keeps its relation."""
        for source in sources:
            self._db.execute("INSERT OR IGNORE INTO sources VALUES (?, ?, ?, ?, ?)", *derived, *source, relation)

    def link_bidirectionally(self, message_id: int, related_ids: Iterable[int]) -> None:
        """Link a message with its copies or edits in both directions, so that erasing one erases all."""
        message_ref = RowRef("messages", message_id)
        for related_ref in build_message_refs(related_ids):
            self.add(message_ref, [related_ref])
            self.add(related_ref, [message_ref])

    def copy_sources(self, original_id: int, copy_id: int) -> None:
        """Give the copy of a message the sources of the original, and link the two so that they are erased together."""
        for derivation in self.list_sources("messages", [original_id]):
            self.add(RowRef("messages", copy_id), [derivation.source], derivation.relation)
        self.link_bidirectionally(copy_id, [original_id])

    def list_sources(self, table: TableName, row_ids: Sequence[int]) -> list[Derivation]:
        """Return the edges whose derived row is one of `row_ids`."""
        return self._select_derivations(f"kind = ? AND id {IN_JSON_ARRAY}", table, row_ids)

    def list_derived(self, table: TableName, row_ids: Sequence[int]) -> list[Derivation]:
        """Return the "made from" edges whose source is one of `row_ids`."""
        condition = f"source_kind = ? AND source {IN_JSON_ARRAY} AND source != 0 AND relation = 'made from'"
        return self._select_derivations(condition, table, row_ids)

    def delete(self, table: TableName, row_ids: Sequence[int]) -> None:
        """Delete the edges to and from `row_ids`."""
        self._db.execute(f"DELETE FROM sources WHERE kind = ? AND id {IN_JSON_ARRAY}", table, row_ids)
        self._db.execute(
            f"DELETE FROM sources WHERE source_kind = ? AND source {IN_JSON_ARRAY} AND source != 0", table, row_ids
        )

    def _select_derivations(self, condition: str, *parameters: object) -> list[Derivation]:
        sql = f"SELECT kind, id, source_kind, source, relation FROM sources WHERE {condition}"
        return [
            Derivation(RowRef(derived_table, derived_id), RowRef(source_table, source_id), relation)
            for derived_table, derived_id, source_table, source_id, relation in self._db.execute(sql, *parameters)
        ]
