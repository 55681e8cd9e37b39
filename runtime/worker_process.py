"""Runs a function of Pinyon in a worker process, and defines the protocol between that process and its parent.

Each request and each response is one line of JSON. A request is answered by any number of partial responses and then
by one final response, which holds either a value or an error:

    {"is_final": false, "value": ...}
    {"is_final": true, "value": ...}
    {"is_final": true, "error": {"class": [module, name], "message": ...}}

A `PinyonError` in the worker is raised in the parent with the same class and message. Any other exception terminates
the worker, and the parent raises `WorkerCrashedError`.
"""

import asyncio
import json
import os
import signal
import sys
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from importlib import import_module
from typing import Any, Self

from runtime.errors import PinyonError, WorkerCrashedError
from runtime.parent_monitor import start_parent_monitor

MAX_RESPONSE_BYTES = 16 * 2**20


def serialize_reference(definition: Callable[..., object]) -> tuple[str, str]:
    """Return the module and the name by which another process can import a module-level function or class."""
    return definition.__module__, definition.__qualname__


def resolve_reference(module_name: str, name: str) -> Any:
    """Import and return the function or class that `serialize_reference` described."""
    return getattr(import_module(module_name), name)


@dataclass(frozen=True)
class WorkerResponse:
    is_final: bool
    value: Any = None
    error: PinyonError | None = None

    def raise_for_error(self) -> None:
        if self.error:
            raise self.error


class WorkerProcess:
    """The parent's handle to a worker process."""

    def __init__(self, process: asyncio.subprocess.Process) -> None:
        self._process = process
        self._stdout_lock = asyncio.Lock()

    @classmethod
    async def start[*Arguments](
        cls,
        entry_point: Callable[[WorkerConnection, *Arguments], None],
        *arguments: *Arguments,
        environment: Mapping[str, str],
    ) -> Self:
        """Start a process that calls `entry_point(connection, *arguments)`.

        `entry_point` must be a module-level function. `arguments` must be strings, because they are passed in argv.
        """
        # -P keeps the working directory off sys.path.
        command = [sys.executable, "-P", "-m", __name__, str(os.getpid()), *serialize_reference(entry_point)]
        process = await asyncio.create_subprocess_exec(
            *command,
            *map(str, arguments),
            stdin=asyncio.subprocess.PIPE,
            stdout=asyncio.subprocess.PIPE,
            stderr=asyncio.subprocess.DEVNULL,  # Parser warnings quote the contents of documents.
            env=environment,
            limit=MAX_RESPONSE_BYTES,
            start_new_session=True,  # Ctrl-C must not interrupt a write, or be recorded as a parser crash.
        )
        return cls(process)

    @property
    def pid(self) -> int:
        return self._process.pid

    @property
    def is_running(self) -> bool:
        return self._process.returncode is None

    def send_request(self, request: object) -> None:
        """Send a JSON-serializable request. If the worker has exited, `receive_response` reports that."""
        assert self._process.stdin
        if not self._process.stdin.is_closing():
            self._process.stdin.write(json.dumps(request).encode() + b"\n")

    async def receive_response(self) -> WorkerResponse:
        """Return the next response, or raise WorkerCrashedError at EOF. A cancelled call consumes no response."""
        assert self._process.stdout
        async with self._stdout_lock:
            line = await self._process.stdout.readline()
        if not line.endswith(b"\n"):
            raise WorkerCrashedError(f"worker {self.pid} exited without a response")
        payload = json.loads(line)
        error = _deserialize_error(payload["error"]) if "error" in payload else None
        return WorkerResponse(payload["is_final"], payload.get("value"), error)

    async def wait_for_exit(self) -> int:
        """Wait for the process to exit, and return its exit status."""
        return await self._process.wait()

    def kill(self) -> None:
        self._send_signal(signal.SIGKILL)

    async def stop(self, grace_seconds: float = 0) -> None:
        """Kill the process and wait for it to exit. With `grace_seconds`, send SIGTERM and wait that long first."""
        try:
            if grace_seconds:
                self._send_signal(signal.SIGTERM)
                await asyncio.wait([asyncio.create_task(self.wait_for_exit())], timeout=grace_seconds)
        finally:
            self.kill()
        async with self._stdout_lock:
            await self._process.communicate()  # wait() never returns while unread output fills the pipe.

    def _send_signal(self, signal_number: signal.Signals) -> None:
        if self.is_running:
            with suppress(ProcessLookupError):
                os.kill(self.pid, signal_number)


class WorkerConnection:
    """The worker's end of the pipes to its parent."""

    def __init__(self) -> None:
        self._output = os.fdopen(os.dup(1), "w", buffering=1)
        os.dup2(2, 1)  # Redirect stdout to stderr, so that a library's output is not parsed as a response.

    def iter_requests(self) -> Iterator[Any]:
        return map(json.loads, sys.stdin)

    def send_partial_response(self, value: object) -> None:
        self._write_payload({"is_final": False, "value": value})

    def run_handler[*Arguments](self, handler: Callable[[*Arguments], object], *arguments: *Arguments) -> None:
        """Call `handler`, and send its return value, or the PinyonError that it raises, as the final response."""
        try:
            value = handler(*arguments)
        except PinyonError as error:
            self._write_payload({"is_final": True, "error": _serialize_error(error)})
        else:
            self._write_payload({"is_final": True, "value": value})

    def _write_payload(self, payload: dict[str, object]) -> None:
        print(json.dumps(payload), file=self._output)


def _serialize_error(error: PinyonError) -> dict[str, object]:
    return {"class": serialize_reference(type(error)), "message": str(error)}


def _deserialize_error(payload: dict[str, Any]) -> PinyonError:
    """Rebuild an error from its class and message. The constructor must accept the message as its only argument."""
    error_class: type[PinyonError] = resolve_reference(*payload["class"])
    if not issubclass(error_class, PinyonError):
        raise TypeError(f"the error class must be a subclass of PinyonError, got {error_class!r}")
    return error_class(payload["message"])


def _run_entry_point(parent_pid: str, module_name: str, function_name: str, *arguments: str) -> None:
    start_parent_monitor(int(parent_pid))
    connection = WorkerConnection()  # Created first, because importing the entry point may print to stdout.
    entry_point = resolve_reference(module_name, function_name)
    entry_point(connection, *arguments)


if __name__ == "__main__":
    _run_entry_point(*sys.argv[1:])
