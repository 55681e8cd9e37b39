"""Atomic replacement of files."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

MAX_STEM_CHARS = 60  # At up to 4 bytes per character, the temporary file's name stays within 255 bytes.


@contextmanager
def atomic_write(path: Path, *, fsync: bool = True) -> Iterator[Path]:
    """Yield an empty file `.NAME.partial` with mode 0600, which replaces `path` unless the block raises.

    The temporary name is deterministic, so the next write removes a file left by a crash. Concurrent writes to one
    path are therefore not supported.
    """
    path.parent.mkdir(parents=True, exist_ok=True, mode=0o700)
    temporary_path = path.with_name(f".{path.name[:MAX_STEM_CHARS]}.partial")
    temporary_path.unlink(missing_ok=True)
    temporary_path.touch(mode=0o600)
    try:
        yield temporary_path
        if fsync:
            with temporary_path.open("rb") as file:
                os.fsync(file.fileno())
        temporary_path.replace(path)
    finally:
        temporary_path.unlink(missing_ok=True)
