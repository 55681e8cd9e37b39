"""File locks that elect one host per home directory. A daemon outranks a terminal chat, which outranks other commands.

They are flock locks, so the kernel releases them however the process ends.
"""

import fcntl
import time
from enum import IntEnum
from pathlib import Path
from typing import BinaryIO

from memory.home import Home
from runtime.errors import ConfigurationError

RANK_LOCK_ATTEMPTS = 5
RANK_LOCK_RETRY_DELAY_SECONDS = 0.01


class Rank(IntEnum):
    """The priority of a kind of process. A process of a higher rank preempts the host."""

    COMMAND = 0
    CHAT = 1
    DAEMON = 2


# These strings name the lock files and appear in `pinyon status --json`, so they must not change.
RANK_NAMES = {Rank.COMMAND: "command", Rank.CHAT: "chat", Rank.DAEMON: "daemon"}


def prepare_home(home: Path) -> None:
    """Create the home directory and its directory for locks, with access for the current user only."""
    try:
        home.mkdir(parents=True, exist_ok=True)
        home.chmod(0o700)
        Home(home).run_directory.mkdir(mode=0o700, exist_ok=True)
    except OSError as error:
        raise ConfigurationError(
            f"{home} cannot be used ({error.strerror}): set PINYON_HOME to a directory of yours."
        ) from error


def acquire_host_lock(home: Path) -> BinaryIO | None:
    """Acquire the exclusive right to open the model and the search index, until the returned file is closed.

    Return None if another process holds the lock.
    """
    return _try_lock(home, "host", fcntl.LOCK_EX)


def acquire_rank_lock(home: Path, rank: Rank) -> BinaryIO | None:
    """Acquire the lock of `rank`, which preempts hosts of lower ranks until the returned file is closed.

    Return None if another process holds the lock.
    """
    for _ in range(RANK_LOCK_ATTEMPTS):  # `is_rank_locked` in another process may hold the lock briefly.
        if lock_file := _try_lock(home, RANK_NAMES[rank], fcntl.LOCK_EX):
            return lock_file
        time.sleep(RANK_LOCK_RETRY_DELAY_SECONDS)
    return None


def is_rank_locked(home: Path, rank: Rank) -> bool:
    lock_file = _try_lock(home, RANK_NAMES[rank], fcntl.LOCK_SH)
    if lock_file is None:
        return True
    lock_file.close()
    return False


def is_higher_rank_locked(home: Path, rank: Rank) -> bool:
    return any(is_rank_locked(home, other_rank) for other_rank in Rank if other_rank > rank)


def _try_lock(home: Path, lock_name: str, lock_mode: int) -> BinaryIO | None:
    """Return the open, locked file, or None if locking it would block."""
    lock_file = Home(home).get_lock_path(lock_name).open("ab")
    try:
        fcntl.flock(lock_file, lock_mode | fcntl.LOCK_NB)
    except BlockingIOError:
        lock_file.close()
        return None
    return lock_file
