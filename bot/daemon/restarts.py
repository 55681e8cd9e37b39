"""A persistent record of how the daemon's last run ended, for crash-loop backoff and for reporting the cause."""

import json
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Annotated

from memory.home import Home, write_text_atomic
from runtime.serialization import StoredAs, deserialize_record, serialize_record

MIN_STABLE_UPTIME_SECONDS = 60  # A run that lasts this long resets the crash count.
BACKOFF_CRASH_THRESHOLD = 3
INITIAL_BACKOFF_SECONDS = 15
MAX_BACKOFF_SECONDS = 300
MAX_BACKOFF_EXPONENT = 10
UNKNOWN_CAUSE_MESSAGE = "it was killed, ran out of memory or lost power"


@dataclass(frozen=True)
class LastRun:
    # This is set at start-up, and cleared by a clean exit.
    is_unclean_exit: Annotated[bool, StoredAs("unfinished")] = False
    # This counts the service's consecutive starts that did not reach `MIN_STABLE_UPTIME_SECONDS`.
    consecutive_crash_count: Annotated[int, StoredAs("quick_crashes")] = 0
    cause: str = UNKNOWN_CAUSE_MESSAGE

    @property
    def backoff_seconds(self) -> int:
        """The delay before the service's next start, which is 0 outside a crash loop."""
        if self.consecutive_crash_count < BACKOFF_CRASH_THRESHOLD:
            return 0
        exponent = min(self.consecutive_crash_count - BACKOFF_CRASH_THRESHOLD, MAX_BACKOFF_EXPONENT)
        return min(MAX_BACKOFF_SECONDS, int(INITIAL_BACKOFF_SECONDS * 2**exponent))

    @property
    def crash_loop_message(self) -> str:
        """A description of the crash loop for the user, or an empty string if there is none."""
        if not self.backoff_seconds:
            return ""
        return (
            f"The service failed {self.consecutive_crash_count} times in a row "
            f"and waits {self.backoff_seconds} s between tries; "
            f"fix the cause, then run `pinyon service restart`. Last cause: {self.cause.rstrip('.')}."
        )


class RestartTracker:
    """Stores the `LastRun` in its own file, because the database may be the cause of the failure."""

    def __init__(self, home: Path) -> None:
        self._path = Home(home).last_run_path

    def read_last_run(self) -> LastRun:
        """Return the stored record, or that of a clean exit if the file is missing or invalid."""
        try:
            return deserialize_record(LastRun, json.loads(self._path.read_text(encoding="utf-8")))
        except OSError, ValueError, TypeError:
            return LastRun()

    def record_start(self, *, is_service: bool) -> None:
        """Record this run as a crash in advance, because a killed process cannot record anything."""
        crash_count = self.read_last_run().consecutive_crash_count + 1 if is_service else 0
        self._write_last_run(LastRun(is_unclean_exit=True, consecutive_crash_count=crash_count))

    def record_failure(self, cause: str) -> None:
        self._write_last_run(replace(self.read_last_run(), cause=cause))

    def reset_backoff(self) -> None:
        self._write_last_run(replace(self.read_last_run(), consecutive_crash_count=0))

    def record_clean_exit(self) -> None:
        self._path.unlink(missing_ok=True)  # Unlike a write, this succeeds on a full disk.

    def _write_last_run(self, last_run: LastRun) -> None:
        with suppress(OSError):  # A full disk must not prevent the daemon from running.
            write_text_atomic(self._path, json.dumps(serialize_record(last_run)))
