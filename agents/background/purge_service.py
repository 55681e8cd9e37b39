"""Removal of erased data from the search index files, the write-ahead log, free pages and automatic backups."""

import asyncio
import shutil
import sqlite3
from collections.abc import Callable
from dataclasses import dataclass, field

from knowledge.search.index import SearchIndex
from memory import backups
from memory.database import vacuum_database
from memory.erasure.plan import ErasureRepository
from memory.home import Home
from memory.store import Store
from runtime.errors import ActionableError, StorageError

RETRY_DELAY_SECONDS = 3600
# A vacuum blocks all chats, so a larger database is vacuumed only after the inbox has been idle for MIN_IDLE_SECONDS.
MAX_IMMEDIATE_VACUUM_BYTES = 32_000_000
MIN_IDLE_SECONDS = 900
MAX_WAL_CHECKPOINT_ATTEMPTS = 300
WAL_CHECKPOINT_DELAY_SECONDS = 0.1


@dataclass(kw_only=True)
class PurgeService:
    """Removes the residual copies of the rows that an erasure deleted."""

    store: Store
    home: Home
    search_index: SearchIndex
    erasures: ErasureRepository
    report_error: Callable[[str], None]  # It receives a message for the owner, or "" to clear the error.
    _lock: asyncio.Lock = field(default_factory=asyncio.Lock)

    async def run(self) -> None:
        """Retry failed purges and deferred vacuums until cancelled."""
        while True:
            await self.purge_erased_data()
            await asyncio.sleep(RETRY_DELAY_SECONDS if self.erasures.count_unpurged() else MIN_IDLE_SECONDS)

    async def purge_erased_data(self) -> bool:
        """Purge all finished erasures, and return whether that succeeded. `run` retries after a failure."""
        async with self._lock:
            try:
                if erasure_count := self.erasures.count_unpurged():
                    await self.search_index.purge_deleted()
                    self.erasures.set_vacuum_pending(True)
                    await self._truncate_wal()
                    await asyncio.to_thread(backups.replace_automatic_backups, self.home, self.store.clock())
                    self.erasures.mark_purged(erasure_count)
                if self.erasures.is_vacuum_pending() and self._can_vacuum():
                    await asyncio.to_thread(vacuum_database, self.home.database_path)
                    self.erasures.set_vacuum_pending(False)
                    await self._truncate_wal()
            except (ActionableError, OSError, sqlite3.Error) as error:
                self.report_error(_format_purge_error(error))
                return False
            self.report_error("")
            return True

    def _can_vacuum(self) -> bool:
        """Return whether a vacuum can run now. It needs free disk space of twice the size of the database."""
        database_bytes = self.home.database_path.stat().st_size
        is_idle = self.store.inbox.is_idle_since(self.store.clock() - MIN_IDLE_SECONDS)
        can_block = database_bytes <= MAX_IMMEDIATE_VACUUM_BYTES or is_idle
        return can_block and shutil.disk_usage(self.home.root).free > 2 * database_bytes

    async def _truncate_wal(self) -> None:
        """Checkpoint and truncate the write-ahead log. Raise StorageError if a reader keeps blocking that."""
        for _ in range(MAX_WAL_CHECKPOINT_ATTEMPTS):
            if self.store.db.truncate_wal():
                return
            await asyncio.sleep(WAL_CHECKPOINT_DELAY_SECONDS)
        raise StorageError("Another program, such as a backup or an export, is reading the database: let it end.")


def _format_purge_error(error: Exception) -> str:
    hint = str(error) if isinstance(error, ActionableError) else f"Run `pinyon doctor` and check the disk ({error})."
    return (
        "Something was forgotten, but the automatic backups could not be renewed, so the old ones stay "
        f"and still hold it. I will try again every hour. {hint}"
    )
