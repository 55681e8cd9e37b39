"""Reduces the time and memory that imports take at start-up."""

import gc
import sys
from collections.abc import Iterator
from contextlib import contextmanager

# structlog, httpx and python-telegram-bot import these if they are installed, for features that Pinyon does not use.
UNUSED_OPTIONAL_MODULES = ("rich", "cryptography")


@contextmanager
def optimize_imports() -> Iterator[None]:
    """Block the unused optional modules and suspend garbage collection.

    Both changes affect the whole process, so use this only before other threads start.
    """
    blocked_modules = [name for name in UNUSED_OPTIONAL_MODULES if name not in sys.modules]
    sys.modules.update(dict.fromkeys(blocked_modules))  # type: ignore[arg-type]
    gc.disable()  # Objects created at import live until exit, so no collection needs to scan them, now or later.
    try:
        yield
    finally:
        gc.freeze()
        gc.enable()
        for name in blocked_modules:
            del sys.modules[name]
