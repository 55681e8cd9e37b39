"""Runs a stdio MCP server and limits the size of its messages, for which the MCP SDK has no option.

It runs as a script, `python -I -S stdout_filter.py MAX_BYTES COMMAND [ARGUMENT…]`, so that the daemon never reads an
oversized message. It may therefore import only the standard library.
"""

import json
import os
import signal
import subprocess
import sys
import threading
from collections.abc import Iterable
from contextlib import suppress

OVERSIZED_RESPONSE_CODE = -31413  # This is outside the range of error codes that JSON-RPC reserves.
FLUSH_TIMEOUT_SECONDS = 1


def _run_filtered_command(max_bytes: int, command: list[str]) -> None:
    signal.signal(signal.SIGTERM, lambda *_: None)  # The parent monitor kills the server as soon as this process exits.
    process = subprocess.Popen(command, stdout=subprocess.PIPE)
    os.close(0)
    # A child of the server can keep the pipe open, so the server's exit ends this process even without EOF.
    relay_thread = threading.Thread(target=_relay_lines, args=(process.stdout, max_bytes), daemon=True)
    relay_thread.start()
    process.wait()
    relay_thread.join(FLUSH_TIMEOUT_SECONDS)
    os._exit(0)


def _relay_lines(lines: Iterable[bytes], max_bytes: int) -> None:
    with os.fdopen(1, "wb") as output:
        for line in lines:
            output.write(line if len(line) <= max_bytes else _build_error_line(line, max_bytes))
            output.flush()


def _build_error_line(line: bytes, max_bytes: int) -> bytes:
    """Return an error response with the id of the response in `line`, or b"" if `line` is not a response."""
    with suppress(ValueError, RecursionError):
        message = json.loads(line.decode(errors="replace"))
        if isinstance(message, dict) and "id" in message and "method" not in message:
            error = {"code": OVERSIZED_RESPONSE_CODE, "message": f"The response exceeds {max_bytes} bytes."}
            error_line = json.dumps({"jsonrpc": "2.0", "id": message["id"], "error": error}).encode() + b"\n"
            if len(error_line) <= max_bytes:  # The id itself can be oversized.
                return error_line
    return b""


if __name__ == "__main__":
    _run_filtered_command(int(sys.argv[1]), sys.argv[2:])
