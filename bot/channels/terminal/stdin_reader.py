"""Reads standard input in a daemon thread, which blocks neither the event loop nor interpreter shutdown."""

import asyncio
import threading
from contextlib import suppress


def start_stdin_reader() -> asyncio.Queue[str | None]:
    """Return a queue that receives each stripped line of standard input, followed by None at the end of input."""
    loop = asyncio.get_running_loop()
    lines = asyncio.Queue[str | None]()

    def read_lines() -> None:
        with suppress(RuntimeError):  # call_soon_threadsafe raises this once the event loop has closed.
            # Descriptor 0 is reopened, because Python cannot close sys.stdin at exit during a read.
            with suppress(OSError), open(0, encoding="utf-8-sig", errors="replace", closefd=False) as stdin:
                for line in stdin:
                    loop.call_soon_threadsafe(lines.put_nowait, line.strip())
            loop.call_soon_threadsafe(lines.put_nowait, None)

    threading.Thread(target=read_lines, name="stdin_reader", daemon=True).start()
    return lines
