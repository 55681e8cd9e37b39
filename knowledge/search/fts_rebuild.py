"""Replaces the FTS5 table `words` with a new table that has never contained the deleted rows.

FTS5 records a deletion as a tombstone for each term of the row, and a tombstone contains its term. A merge discards
tombstones only when it writes to the last level of the index, so neither 'merge' nor 'optimize' guarantees their
removal. FTS5's own 'rebuild' is one transaction, which would block every other writer on a large database.
"""

import asyncio
import re
import sqlite3
import time
from collections.abc import Callable, Sequence
from contextlib import closing, suppress
from functools import partial
from pathlib import Path

from knowledge.search.fts_audit import find_stale_terms
from knowledge.sql import begin_transaction, open_read_only_connection, relax_durability

COPY_BATCH_ROWS = 200
DELETE_BATCH_ROWS = 200
_ASCII_TOKEN = re.compile(rb"[0-9a-z\x80-\xff]+")  # A token of FTS5's `ascii` tokenizer, after case folding.


class FtsRebuild:
    """One online rebuild. It runs in short transactions, between which `words` can be searched and written."""

    def __init__(self, connection: sqlite3.Connection, database_path: Path) -> None:
        self._connection = connection
        self._database_path = database_path
        self._is_copying = False
        self._last_copied_rowid = 0
        self._concurrently_deleted_terms: set[bytes] = set()

    async def run(self) -> None:
        """Rebuild and verify `words`. Raise sqlite3.DatabaseError if a previously deleted term is still stored."""
        for table in ("words_staging", "words_retired"):  # An interrupted rebuild leaves these, or their shadow tables.
            await self._drop_table(table)
        try:
            await self._copy_table()
        except sqlite3.Error:
            with suppress(sqlite3.Error):  # On a full disk, new messages need the pages of the partial copy.
                await self._drop_table("words_staging")
            raise
        await self._drop_table("words_retired")
        stale_terms = await asyncio.to_thread(self._find_stale_terms)
        stale_terms -= self._concurrently_deleted_terms
        if stale_terms:
            raise sqlite3.DatabaseError(f"the rebuilt full-text index still stores {len(stale_terms)} deleted terms")

    def mirror_deletions(self, rowids: Sequence[int]) -> None:
        """Call this in the transaction that deletes `rowids` from `words`, before it deletes them.

        Verification ignores their terms: if they are deleted by an erasure, that erasure runs its own rebuild.
        """
        for rowid in rowids:
            for row in self._connection.execute("SELECT terms FROM words WHERE rowid = ?", (rowid,)).fetchall():
                self._concurrently_deleted_terms.update(_ASCII_TOKEN.findall(row[0].encode().lower()))
            if self._is_copying:
                self._connection.execute("DELETE FROM words_staging WHERE rowid = ?", (rowid,))

    async def _copy_table(self) -> None:
        with relax_durability(self._connection):
            self._connection.execute(
                "CREATE VIRTUAL TABLE words_staging USING fts5 (terms, tokenize = 'ascii', columnsize = 0)"
            )
        self._is_copying = True
        try:
            await self._run_batches(self._copy_batch)
        finally:
            self._is_copying = False

    def _copy_batch(self) -> bool:
        """Copy the next rows and return whether more remain. The last batch also swaps the tables.

        Rowids only increase, so a later batch copies the rows that are inserted during the rebuild.
        """
        rows = self._connection.execute(
            "SELECT rowid, terms FROM words WHERE rowid > ? ORDER BY rowid LIMIT ?",
            (self._last_copied_rowid, COPY_BATCH_ROWS),
        ).fetchall()
        self._connection.executemany("INSERT INTO words_staging (rowid, terms) VALUES (?, ?)", rows)
        if len(rows) == COPY_BATCH_ROWS:
            self._last_copied_rowid = rows[-1][0]
            return True
        self._connection.execute("ALTER TABLE words RENAME TO words_retired")
        self._connection.execute("ALTER TABLE words_staging RENAME TO words")
        self._is_copying = False
        return False

    async def _drop_table(self, table: str) -> None:
        """Drop an FTS5 table incrementally, because with secure_delete DROP TABLE overwrites every page in one call.

        Its two large shadow tables first become ordinary tables. Emptying them in place would make
        `PRAGMA quick_check` report a damaged database.
        """
        execute = self._connection.execute
        detached_tables = {f"{table}_{suffix}": f"detached_{table}_{suffix}" for suffix in ("content", "data")}
        if self._has_table(table):
            with relax_durability(self._connection), begin_transaction(self._connection):
                for shadow_table, detached_table in detached_tables.items():
                    execute(f"ALTER TABLE {shadow_table} RENAME TO {detached_table}")
                    # FTS5 must open the table to drop it, for which it reads the rows with ids 1 and 10.
                    execute(f"CREATE TABLE {shadow_table} AS SELECT * FROM {detached_table} WHERE id <= 10")
                execute(f"DROP TABLE {table}")
        for detached_table in filter(self._has_table, detached_tables.values()):
            await self._run_batches(partial(self._delete_batch, detached_table))

    def _has_table(self, table: str) -> bool:
        return bool(self._connection.execute("SELECT 1 FROM sqlite_schema WHERE name = ?", (table,)).fetchall())

    def _delete_batch(self, table: str) -> bool:
        """Delete the next rows and return whether more remain. The last batch also drops the table."""
        sql = f"DELETE FROM {table} WHERE id IN (SELECT id FROM {table} LIMIT ?)"
        if self._connection.execute(sql, (DELETE_BATCH_ROWS,)).rowcount == DELETE_BATCH_ROWS:
            return True
        self._connection.execute(f"DROP TABLE {table}")
        return False

    async def _run_batches(self, run_batch: Callable[[], bool]) -> None:
        """Call `run_batch` in a new transaction until it returns False, using at most half of the event loop's time."""
        while True:
            start_time = time.monotonic()
            with relax_durability(self._connection), begin_transaction(self._connection):
                has_more_rows = run_batch()
            if not has_more_rows:
                return
            await asyncio.sleep(time.monotonic() - start_time)

    def _find_stale_terms(self) -> set[bytes]:
        with closing(open_read_only_connection(self._database_path)) as connection:
            return find_stale_terms(connection)
