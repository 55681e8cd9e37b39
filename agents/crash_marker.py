"""Attribution of a process crash to the one job that the inference engine was running."""

import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Literal

from memory.store import Store

MAX_CRASH_COUNT = 3  # A job is abandoned after this many crashes.
_RECORD_BYTES = 40


class CrashMarker:
    """A file that names the running job. On opening, a job that it still names has its crash count incremented.

    Writes need no fsync: the page cache survives a process crash, and a power failure is not caused by the job.
    """

    def __init__(self, path: Path, store: Store) -> None:
        self._file_descriptor = os.open(path, os.O_RDWR | os.O_CREAT, 0o600)
        self._job_name = os.read(self._file_descriptor, _RECORD_BYTES).decode(errors="replace")
        match self._job_name.split():
            case ["inbox", row_id] if row_id.isdecimal():
                store.inbox.increment_crash_count(int(row_id))
            case ["conversations", row_id] if row_id.isdecimal():
                store.conversations.increment_crash_count(int(row_id))
        self._write_job_name("")

    @contextmanager
    def track_job(self, table: Literal["inbox", "conversations"], row_id: int) -> Iterator[Callable[[], None]]:
        """Yield the callback that the engine calls whenever it schedules this job. It is a no-op after the block."""
        job_name = f"{table} {row_id}"
        is_finished = False

        def mark_running() -> None:
            if not is_finished:
                self._write_job_name(job_name)

        try:
            yield mark_running
        finally:
            is_finished = True
            if self._job_name == job_name:
                self._write_job_name("")

    def close(self) -> None:
        os.close(self._file_descriptor)

    def _write_job_name(self, job_name: str) -> None:
        if job_name != self._job_name:
            self._job_name = job_name
            with suppress(OSError):
                os.pwrite(self._file_descriptor, job_name.encode().ljust(_RECORD_BYTES), 0)
