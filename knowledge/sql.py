"""SQLite helpers that the search index and the memory store share."""

import sqlite3
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

# The parameter is one JSON array, so SQLite's limit on the number of bound variables does not apply.
IN_JSON_ARRAY = "IN (SELECT value FROM json_each(?))"


@contextmanager
def begin_transaction(connection: sqlite3.Connection) -> Iterator[None]:
    """Run the block in a write transaction. A nested call joins the enclosing transaction."""
    if connection.in_transaction:
        yield
        return
    connection.execute("BEGIN IMMEDIATE")
    with connection:
        yield


@contextmanager
def relax_durability(connection: sqlite3.Connection) -> Iterator[None]:
    """Commit without fsync inside the block. Use it only for writes that are redone if a power failure loses them."""
    [previous_level] = connection.execute("PRAGMA synchronous").fetchone()
    connection.execute("PRAGMA synchronous=NORMAL")
    try:
        yield
    finally:
        connection.execute(f"PRAGMA synchronous={previous_level}")


def open_read_only_connection(database_path: Path) -> sqlite3.Connection:
    return sqlite3.connect(f"{database_path.absolute().as_uri()}?mode=ro", uri=True, isolation_level=None)
