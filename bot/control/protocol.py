"""The wire protocol of the control socket: newline-delimited JSON, with one request per connection.

A request is {"op": name, "arguments": {…}}. Any number of events follow in both directions. The host's last event is
{"result": …}, an error, or a notice that it is shutting down and that the client should resend.
"""

import asyncio
import json
import sys
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from memory.home import Home
from runtime.errors import PinyonError, UserError

type ProgressCallback = Callable[[str, int, int], None]  # The arguments are a label, the completed count and the total.

# These keys never change, so that a client and a host of different versions can still report the mismatch.
ERROR_KEY = "refusal"
HOST_STOPPED_KEY = "moved"
VERSION_MISMATCH_MESSAGE = "The running Pinyon is another version than this command: restart it."

MAX_SOCKET_PATH_BYTES = 100  # macOS allows 104 bytes, and Linux 108.
NOTICE_SENTINEL = -1  # A progress event with this total is a notice, whose label stays on the screen.
STREAM_LIMIT_BYTES = sys.maxsize // 4


class HostStoppedError(PinyonError, ConnectionError):
    """The host shut down cleanly before it completed the request."""


class ControlConnection:
    """The client's or the host's end of the connection for one request."""

    def __init__(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        self._reader = reader
        self._writer = writer

    def send_event(self, **fields: object) -> None:
        """Buffer an event for sending. It is dropped if the connection is closing."""
        if not self._writer.is_closing():
            self._writer.write(json.dumps(fields).encode() + b"\n")

    def send_progress(self, label: str, completed: int, total: int) -> None:
        self.send_event(progress=[label, completed, total])

    def send_error(self, message: str) -> None:
        self.send_event(**{ERROR_KEY: message})

    def send_host_stopped(self) -> None:
        self.send_event(**{HOST_STOPPED_KEY: True})

    async def flush(self) -> None:
        await self._writer.drain()

    async def receive_event(self) -> dict[str, Any]:
        """Return the next event.

        Raise UserError for an error event, HostStoppedError if the host is shutting down, and ConnectionResetError at
        the end of the stream.
        """
        line = await self._reader.readline()
        if not line.endswith(b"\n"):
            raise ConnectionResetError
        event: dict[str, Any] = json.loads(line)
        if HOST_STOPPED_KEY in event:
            raise HostStoppedError
        if ERROR_KEY in event:
            raise UserError(event[ERROR_KEY])
        return event

    def close(self) -> None:
        self._writer.close()


@contextmanager
def resolve_socket_path(home: Path) -> Iterator[Path]:
    """Yield a path to the socket that is short enough to bind or connect to, using a temporary symlink if necessary."""
    socket_path = Home(home).socket_path
    if len(bytes(socket_path)) <= MAX_SOCKET_PATH_BYTES:
        yield socket_path
        return
    with tempfile.TemporaryDirectory(dir="/tmp") as temporary_directory:
        symlink_path = Path(temporary_directory, "link")
        symlink_path.symlink_to(socket_path.parent)
        yield symlink_path / socket_path.name


async def send_request(home: Path, operation: str, /, **arguments: object) -> ControlConnection | None:
    """Send a request and return its connection, or None if no process hosts `home`."""
    try:
        with resolve_socket_path(home) as socket_path:
            reader, writer = await asyncio.open_unix_connection(socket_path, limit=STREAM_LIMIT_BYTES)
    except FileNotFoundError, NotADirectoryError, ConnectionError:
        return None
    connection = ControlConnection(reader, writer)
    connection.send_event(op=operation, arguments=arguments)
    return connection
