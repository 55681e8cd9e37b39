"""Stores chunks and their terms in SQLite. This part of the index is written on the event loop."""

import json
import sqlite3
import zlib
from collections.abc import Collection, Iterable, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from pathlib import Path

from knowledge.search.chunk import Chunk
from knowledge.search.fts_rebuild import FtsRebuild
from knowledge.search.terms import iter_term_spans
from knowledge.sql import IN_JSON_ARRAY, begin_transaction
from runtime.encodings import replace_lone_surrogates

# A rowid in `words` is chunk_id * ROWID_STRIDE + term_count, so BM25 gets the chunk's length without a join.
ROWID_STRIDE = 1024


@dataclass(frozen=True)
class SearchScope:
    """The chunks that one search may return."""

    namespaces: Sequence[str]
    keys: Collection[str] | None  # None allows every key.
    excluded_keys: Collection[str]


class ChunkStore:
    """Maintains the tables `shelves` (namespaces), `passages` (chunks) and `words` (the FTS5 index)."""

    def __init__(self, connection: sqlite3.Connection) -> None:
        self._connection = connection
        self._active_rebuild: FtsRebuild | None = None

    def begin_transaction(self) -> AbstractContextManager[None]:
        return begin_transaction(self._connection)

    def add_chunks(self, namespace: str, key: str, chunks: Iterable[Chunk]) -> None:
        """Append `chunks` to `key`, creating `namespace` if it does not exist."""
        execute = self._connection.execute
        namespace_id = self._get_namespace_id(namespace)
        if namespace_id is None:
            namespace_id = execute("INSERT INTO shelves (name) VALUES (?)", (namespace,)).lastrowid
        for chunk in chunks:
            location = replace_lone_surrogates(chunk.location)
            text = replace_lone_surrogates(chunk.text)
            indexed_text = f"{location}\n{text}"
            # Each term is prefixed with the namespace id, so a search reads no postings of other namespaces.
            terms = [f"{namespace_id}x{term}" for _, _, term in iter_term_spans(indexed_text)]
            term_count = min(len(terms), ROWID_STRIDE - 1)
            values = (namespace_id, key, term_count, zlib.crc32(indexed_text.encode()), location, text)
            chunk_id = execute("INSERT INTO passages VALUES (NULL, ?, ?, ?, ?, ?, ?)", values).lastrowid or 0
            rowid = chunk_id * ROWID_STRIDE + term_count
            execute("INSERT INTO words (rowid, terms) VALUES (?, ?)", (rowid, " ".join(terms)))
            execute(
                "UPDATE shelves SET passages = passages + 1, length = length + ? WHERE id = ?",
                (term_count, namespace_id),
            )

    def remove_chunks(self, namespace: str, keys: Iterable[str]) -> None:
        namespace_id = self._get_namespace_id(namespace)
        sql = "SELECT id, length FROM passages WHERE shelf = ? AND key = ?"
        # The rows are sorted by id, because FTS5 writes a new segment whenever a rowid decreases.
        rows = sorted(tuple(row) for key in set(keys) for row in self._connection.execute(sql, (namespace_id, key)))
        if not rows:
            return
        if self._active_rebuild:
            rowids = [chunk_id * ROWID_STRIDE + term_count for chunk_id, term_count in rows]
            self._active_rebuild.mirror_deletions(rowids)
        self._connection.executemany(f"DELETE FROM words WHERE rowid = ? * {ROWID_STRIDE} + ?", rows)
        self._connection.executemany("DELETE FROM passages WHERE id = ?", [(chunk_id,) for chunk_id, _ in rows])
        self._connection.execute(
            "UPDATE shelves SET passages = passages - ?, length = length - ?, removals = removals + 1 WHERE id = ?",
            (len(rows), sum(term_count for _, term_count in rows), namespace_id),
        )

    def rename_namespace(self, old_name: str, new_name: str) -> None:
        """Rename a namespace, preserving its vectors.

        If both names exist, the chunks of the smaller namespace move to the larger one and are embedded again.
        """
        execute = self._connection.execute
        sql = "SELECT name, id FROM shelves WHERE name IN (?, ?) ORDER BY passages DESC"
        namespace_rows = execute(sql, (old_name, new_name)).fetchall()
        if len(namespace_rows) == 2:
            larger_name, _ = namespace_rows[0]
            smaller_name, smaller_id = namespace_rows[1]
            sql = "SELECT key, text, place FROM passages WHERE shelf = ? ORDER BY id"
            chunk_rows = execute(sql, (smaller_id,)).fetchall()
            for key, text, location in chunk_rows:
                self.add_chunks(larger_name, key, [Chunk(text, location)])
            self.remove_chunks(smaller_name, (row[0] for row in chunk_rows))
            # The empty namespace is renamed instead of deleted, because the vector worker tracks namespaces by id.
            execute("UPDATE shelves SET name = collection WHERE id = ?", (smaller_id,))
        execute("UPDATE shelves SET name = ?2 WHERE name = ?1", (old_name, new_name))

    def get_rows(self, chunk_ids: Iterable[int]) -> list[sqlite3.Row]:
        """Return the id, namespace id, key, text and location of each of these chunks that still exists."""
        sql = f"SELECT id, shelf, key, text, place FROM passages WHERE id {IN_JSON_ARRAY}"
        return self._connection.execute(sql, (json.dumps(list(chunk_ids)),)).fetchall()

    def has_chunks(self, namespace: str) -> bool:
        sql = "SELECT 1 FROM shelves WHERE name = ? AND passages"
        return bool(self._connection.execute(sql, (namespace,)).fetchall())

    async def purge_deleted(self, database_path: Path) -> None:
        """Rebuild `words`, because FTS5 retains the terms of deleted rows. Calls must not overlap."""
        self._active_rebuild = FtsRebuild(self._connection, database_path)
        try:
            await self._active_rebuild.run()
        finally:
            self._active_rebuild = None

    def _get_namespace_id(self, namespace: str) -> int | None:
        rows = self._connection.execute("SELECT id FROM shelves WHERE name = ?", (namespace,)).fetchall()
        return rows[0][0] if rows else None
