"""A redo journal that makes changes to a tenant's files atomic with a database transaction.

New content is first staged in a hidden file and synced. The transaction then commits the moves that make it current,
together with its other rows. The moves are applied after the commit, or at the next start after a crash.
"""

import asyncio
import os
import secrets
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import structlog

from knowledge.sql import relax_durability
from memory.database import Database
from memory.home import Home, fsync_path

STAGED_FILE_PREFIX = ".staged-"


@dataclass(frozen=True)
class FileMove:
    """An atomic rename of `source` to `target`, or the deletion of `source` if `target` is None."""

    source: Path
    # The move is skipped unless `source` has this mtime, so a replay cannot affect a later file at the same path.
    source_mtime_ns: int
    target: Path | None
    backup: Path | None = None  # The file that `target` replaces is archived here first.


def build_move(source: Path, target: Path | None, backup: Path | None = None) -> FileMove:
    return FileMove(source, source.stat().st_mtime_ns, target, backup)


def stage_file(home: Home, target: Path, data: bytes) -> Path:
    """Write and sync `data` to a hidden file in the tenant directory of `target`, and return its path. This blocks."""
    directory = home.get_tenant_directory(target)
    directory.mkdir(parents=True, exist_ok=True, mode=0o700)
    staged_path = directory / f"{STAGED_FILE_PREFIX}{secrets.token_hex(8)}"
    staged_path.touch(mode=0o600)
    try:
        staged_path.write_bytes(data)
        fsync_path(staged_path)
        fsync_path(directory)
    except OSError:
        staged_path.unlink()
        raise
    return staged_path


def discard_staged_files(moves: Sequence[FileMove]) -> None:
    for move in moves:
        if move.source.name.startswith(STAGED_FILE_PREFIX):
            move.source.unlink(missing_ok=True)


def _apply_or_discard_moves(moves: Sequence[FileMove]) -> None:
    try:
        _apply_moves(moves)
    except OSError:
        discard_staged_files(moves)
        raise


def _apply_moves(moves: Sequence[FileMove]) -> None:
    """Apply and sync those of `moves` that have not been applied yet, in order. This blocks."""
    changed_directories = set()
    for move in moves:
        if not (move.source.exists() and move.source.stat().st_mtime_ns == move.source_mtime_ns):
            continue
        changed_directories.add(move.source.parent)
        if not move.target:
            move.source.unlink()
            continue
        if move.backup and move.target.exists():
            move.backup.parent.mkdir(parents=True, exist_ok=True, mode=0o700)
            move.backup.unlink(missing_ok=True)
            try:
                os.link(move.target, move.backup)
            except OSError:
                # exFAT and some network volumes have no hard links. `target` is then missing until the next rename.
                move.target.replace(move.backup)
            changed_directories.add(move.backup.parent)
        move.target.parent.mkdir(parents=True, exist_ok=True, mode=0o700)
        move.source.replace(move.target)
        changed_directories.add(move.target.parent)
    for directory in changed_directories:
        fsync_path(directory)


class FileJournal:
    """The rows of `file_journal`. Paths are stored relative to the home."""

    def __init__(self, db: Database, home: Home) -> None:
        self._db = db
        self._home = home

    def commit_moves(self, moves: Sequence[FileMove]) -> None:
        """Apply `moves` once the current transaction commits, or discard their staged files if it rolls back."""
        with self._db.begin_transaction():
            self._db.call_after_rollback(lambda: discard_staged_files(moves))
            entry_id = self.add_entry(moves)
            self._db.call_after_commit(lambda: self._apply_entry(entry_id, moves))

    def add_entry(self, moves: Sequence[FileMove]) -> int:
        """Record `moves` and return the entry's id. Call `apply_entry_in_thread` after the commit."""
        records = [
            {
                "source": self._home.get_relative_path(move.source),
                "source_mtime_ns": move.source_mtime_ns,
                "target": move.target and self._home.get_relative_path(move.target),
                "backup": move.backup and self._home.get_relative_path(move.backup),
            }
            for move in moves
        ]
        return self._db.insert_row("file_journal", moves=records)

    async def apply_entry_in_thread(self, entry_id: int, moves: Sequence[FileMove]) -> None:
        """Apply an entry without blocking the event loop. A cancellation takes effect once the entry is applied."""
        task = asyncio.create_task(asyncio.to_thread(_apply_or_discard_moves, moves))
        try:
            await asyncio.shield(task)
        finally:
            await asyncio.wait([task])
            self._delete_entry(entry_id)

    def recover_files(self) -> None:
        """Apply the entries that a crash interrupted, and delete uncommitted staged files. Call this at startup."""
        root = self._home.root
        for entry_id, records in self._db.execute("SELECT id, moves FROM file_journal ORDER BY id").fetchall():
            moves = [
                FileMove(
                    source=root / record["source"],
                    source_mtime_ns=record["source_mtime_ns"],
                    target=record["target"] and root / record["target"],
                    backup=record["backup"] and root / record["backup"],
                )
                for record in records
            ]
            try:
                self._apply_entry(entry_id, moves)
            except OSError as error:
                structlog.get_logger().error("file_journal_replay_failed", entry_id=entry_id, cause=error.strerror)
        for kind in ("uploads", "written", "wiki"):
            for staged_path in self._home.agents_directory.glob(f"*/{kind}/*/{STAGED_FILE_PREFIX}*"):
                staged_path.unlink()

    def _apply_entry(self, entry_id: int, moves: Sequence[FileMove]) -> None:
        """Apply `moves`. The entry is deleted even if one fails, since a later replay could undo a newer change."""
        try:
            _apply_or_discard_moves(moves)
        finally:
            self._delete_entry(entry_id)

    def _delete_entry(self, entry_id: int) -> None:
        with relax_durability(self._db.connection):
            self._db.execute("DELETE FROM file_journal WHERE id = ?", entry_id)
