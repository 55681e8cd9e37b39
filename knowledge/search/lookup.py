"""Exact, unranked queries on the index tables, through a connection that the caller supplies."""

import json
import sqlite3
from collections.abc import Iterator, Sequence

from knowledge.search.store import ROWID_STRIDE
from knowledge.sql import IN_JSON_ARRAY


def find_chunks_with_terms(
    connection: sqlite3.Connection, namespaces: Sequence[str], terms: Sequence[str]
) -> Iterator[tuple[str, str]]:
    """Yield the key and text of each chunk that contains all of `terms`, oldest first."""
    rows = connection.execute(f"SELECT id FROM shelves WHERE name {IN_JSON_ARRAY}", (json.dumps(list(namespaces)),))
    namespace_ids = [row[0] for row in rows]
    if not namespace_ids:
        return
    conjunctions = [" AND ".join(f'"{namespace_id}x{term}"' for term in terms) for namespace_id in namespace_ids]
    match_expression = " OR ".join(f"({conjunction})" for conjunction in conjunctions)
    sql = f"""SELECT key, text FROM words CROSS JOIN passages ON passages.id = words.rowid / {ROWID_STRIDE}
              WHERE words MATCH ? ORDER BY words.rowid"""
    yield from connection.execute(sql, (match_expression,))


def list_document_chunks(connection: sqlite3.Connection, namespace: str, document_name: str) -> list[str]:
    """Return the text of each indexed chunk of a document, in order."""
    sql = """SELECT text FROM documents JOIN shelves ON shelves.name = documents.shelf
             JOIN passages ON passages.shelf = shelves.id AND passages.key > documents.key
                 AND passages.key < documents.key || '/'
             WHERE documents.shelf = ? AND documents.name = ? ORDER BY passages.id"""
    return [row[0] for row in connection.execute(sql, (namespace, document_name))]
