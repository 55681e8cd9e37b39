"""Reads and writes the `documents` table. A row is written in the same transaction as its chunks."""

import asyncio
import secrets
import sqlite3
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Annotated

from knowledge.search.chunk import Chunk
from knowledge.search.index import SearchIndex
from knowledge.search.store import ChunkStore
from knowledge.sql import begin_transaction
from runtime.serialization import StoredAs, deserialize_record, get_stored_keys, serialize_record

WRITES_PER_COMMIT = 25
EVENT_LOOP_YIELD_SECONDS = 0.001  # With sleep(0), other tasks would advance only one step between two commits.


@dataclass(frozen=True)
class Document:
    """The index state of one file."""

    directory: Annotated[Path, StoredAs("folder")]
    name: str
    key: str = field(default_factory=lambda: secrets.token_hex(8))
    # The file's size and times when it was parsed. An empty string makes the next sync parse it again.
    stat_signature: Annotated[str, StoredAs("stamp")] = ""
    digest: str = ""
    batch_count: Annotated[int, StoredAs("parts")] = 0  # Each batch of chunks is indexed under its own key.
    chunk_count: Annotated[int, StoredAs("passages")] = 0
    error: Annotated[str | None, StoredAs("problem")] = None  # Why there are no chunks, or what they omit.
    source: str | None = None  # The URI from which `pinyon ingest` copied the file.
    source_digest: str | None = None
    scan_digest: Annotated[str, StoredAs("scan")] = ""  # The file's digest, set only if it has scanned pages.

    @property
    def is_rejected(self) -> bool:
        return not (self.chunk_count or self.scan_digest)

    @property
    def path(self) -> Path:
        return self.directory / self.name

    @property
    def batch_keys(self) -> list[str]:
        return [f"{self.key}.{batch_index}" for batch_index in range(self.batch_count)]


COLUMNS = tuple(key for key in get_stored_keys(Document).values() if key != "folder")


class DocumentRepository:
    """The documents of one directory.

    Writes are buffered until `commit_pending` or until there are WRITES_PER_COMMIT of them. One commit per small file
    would cost more than embedding it, and a single commit for a large file would block the event loop.
    """

    def __init__(self, connection: sqlite3.Connection, index: SearchIndex, namespace: str, directory: Path) -> None:
        self._connection = connection
        self._index = index
        self._namespace = namespace
        self._directory = directory
        self._pending_rows: dict[str, Document | None] = {}  # By document key. None deletes the row.
        self._pending_batches: dict[str, Sequence[Chunk]] = {}  # By batch key.

    def list_all(self) -> list[Document]:
        return self._select_documents("TRUE")

    def list_with_errors(self) -> list[Document]:
        return self._select_documents("problem NOT NULL")

    def list_by_scan_digest(self, scan_digest: str) -> list[Document]:
        return self._select_documents("scan = ? AND scan != ''", scan_digest)

    def list_with_pending_pages(self) -> list[Document]:
        return self._select_documents("scan != '' AND scan IN (SELECT scan FROM scanned_pages WHERE text IS NULL)")

    def get_by_key(self, key: str) -> Document | None:
        return next(iter(self._select_documents("key = ?", key)), None)

    def get_indexed_by_name(self, name: str) -> Document | None:
        """Return the document named `name` if it has indexed chunks or scanned pages."""
        return next(iter(self._select_documents("name = ? AND (parts > 0 OR scan != '')", name)), None)

    def _select_documents(self, condition: str, *parameters: object) -> list[Document]:
        sql = f"SELECT {', '.join(COLUMNS)} FROM documents WHERE shelf = ? AND {condition} ORDER BY name"
        rows = self._connection.execute(sql, (self._namespace, *parameters))
        return [
            deserialize_record(Document, dict(zip(COLUMNS, row, strict=True)) | {"folder": self._directory})
            for row in rows
        ]

    def list_names(self) -> list[str]:
        rows = self._connection.execute("SELECT name FROM documents WHERE shelf = ? ORDER BY name", (self._namespace,))
        return [name for (name,) in rows]

    def get_stat_signatures(self) -> set[tuple[str, str]]:
        """Return the name and the stat signature of each document."""
        rows = self._connection.execute("SELECT name, stamp FROM documents WHERE shelf = ?", (self._namespace,))
        return {(name, stat_signature) for name, stat_signature in rows}

    async def save_document(
        self, document: Document, batch_index: int | None = None, chunks: Sequence[Chunk] = ()
    ) -> None:
        """Buffer a write of the row. With `batch_index`, also replace that batch with `chunks`."""
        self._pending_rows[document.key] = document
        if batch_index is not None:
            self._pending_batches[f"{document.key}.{batch_index}"] = chunks
        await self._commit_if_full()

    def append_batch(self, document: Document, chunks: Sequence[Chunk]) -> Document:
        """Append `chunks` as a new batch, commit immediately, and return the updated document."""
        document = replace(
            document, batch_count=document.batch_count + 1, chunk_count=document.chunk_count + len(chunks)
        )
        self._pending_rows[document.key] = document
        self._pending_batches[document.batch_keys[-1]] = chunks
        self.commit_pending()
        return document

    async def delete(self, document: Document) -> None:
        self._pending_rows[document.key] = None
        await self._commit_if_full()

    async def _commit_if_full(self) -> None:
        # The size of a batch that is being removed is unknown, so it counts as a full buffer.
        chunk_write_count = sum(len(chunks) or WRITES_PER_COMMIT for chunks in self._pending_batches.values())
        if len(self._pending_rows) + chunk_write_count >= WRITES_PER_COMMIT:
            self.commit_pending()
            await asyncio.sleep(EVENT_LOOP_YIELD_SECONDS)

    def commit_pending(self) -> None:
        """Write the buffered changes in one transaction. They are discarded if the transaction fails."""
        rows = self._pending_rows
        batches = self._pending_batches
        self._pending_rows = {}
        self._pending_batches = {}
        if not rows:
            return
        with begin_transaction(self._connection):
            for batch_key, chunks in batches.items():
                self._index.replace_chunks(self._namespace, batch_key, chunks)
            for key, document in rows.items():
                self._connection.execute("DELETE FROM documents WHERE key = ?", (key,))
                if document:
                    self._insert_document(document)

    def _insert_document(self, document: Document) -> None:
        column_values = serialize_record(document)
        self._connection.execute(
            f"INSERT INTO documents (shelf, {', '.join(COLUMNS)}) VALUES (?{', ?' * len(COLUMNS)})",
            (self._namespace, *(column_values[column] for column in COLUMNS)),
        )


def list_document_namespaces(connection: sqlite3.Connection) -> list[str]:
    return [namespace for (namespace,) in connection.execute("SELECT DISTINCT shelf FROM documents")]


def rename_namespace_root(connection: sqlite3.Connection, old_root: str, new_root: str) -> None:
    """Rename each namespace whose first path component is `old_root`.

    If the new namespace already has documents, the old one is left for the next sync to remove.
    """
    namespaces = list_document_namespaces(connection)
    for namespace in namespaces:
        root, _, relative_path = namespace.partition("/")
        new_namespace = f"{new_root}/{relative_path}"
        if root == old_root and new_namespace not in namespaces:
            connection.execute("UPDATE documents SET shelf = ? WHERE shelf = ?", (new_namespace, namespace))
            ChunkStore(connection).rename_namespace(namespace, new_namespace)


def invalidate_documents_with_error(connection: sqlite3.Connection, error_message: str) -> None:
    """Make the next sync parse every document whose error is `error_message`."""
    connection.execute("UPDATE documents SET stamp = '' WHERE problem = ?", (error_message,))
