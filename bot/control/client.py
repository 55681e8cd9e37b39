"""The client of the control socket. It connects to the running host, or starts a host in its own process."""

import asyncio
from contextlib import ExitStack, closing
from typing import Any, Self

from bot.control.locks import Rank, acquire_host_lock, acquire_rank_lock, is_higher_rank_locked, prepare_home
from bot.control.protocol import ControlConnection, HostStoppedError, ProgressCallback, send_request
from bot.settings import Settings
from runtime.errors import UserError
from runtime.tasks import cancel_and_wait

CONNECT_TIMEOUT_SECONDS = 60  # A process that holds the host lock must open its socket within this time.
RETRY_DELAY_SECONDS = 0.05
MAX_ATTEMPTS = 3  # Only host crashes count against this limit. Planned stops do not.


class ControlClient:
    """An async context manager that sends requests to the host.

    A client may stay open for days. Its in-process host stops when a process of a higher rank starts, and the first
    request after that process has exited starts a new one.
    """

    def __init__(self, settings: Settings, rank: Rank = Rank.COMMAND) -> None:
        self._settings = settings
        self._rank = rank
        self._host_task: asyncio.Task[None] | None = None

    async def __aenter__(self) -> Self:
        prepare_home(self._settings.home)
        return self

    async def __aexit__(self, *_: object) -> None:
        if self._host_task:
            await cancel_and_wait([self._host_task])

    async def call_operation(
        self, operation: str, /, *, on_progress: ProgressCallback | None = None, **arguments: object
    ) -> Any:
        """Return the result of `operation`, or raise UserError with the host's error message.

        The request is resent if the host stops or crashes, so the operation must be idempotent.
        """
        crash_count = 0
        while crash_count < MAX_ATTEMPTS:
            with closing(await self.open_connection(operation, **arguments)) as connection:
                try:
                    return await _receive_result(connection, on_progress)
                except HostStoppedError:
                    continue
                except ConnectionError:
                    crash_count += 1
        raise UserError("Pinyon keeps stopping during this command: `pinyon service logs` shows why.")

    async def open_connection(self, operation: str, /, **arguments: object) -> ControlConnection:
        """Send a request as soon as a host accepts it, and return its connection. Raise UserError on a timeout."""
        for _ in range(int(CONNECT_TIMEOUT_SECONDS / RETRY_DELAY_SECONDS)):
            self._try_start_host()
            if connection := await send_request(self._settings.home, operation, **arguments):
                return connection
            await asyncio.sleep(RETRY_DELAY_SECONDS)
        raise UserError(f"Another Pinyon holds {self._settings.home}: let its set-up or download finish, or stop it.")

    def _try_start_host(self) -> None:
        """Start a host in this process, unless a process of the same or a higher rank holds the home's locks."""
        if self._host_task and self._host_task.done():
            finished_task = self._host_task
            self._host_task = None
            finished_task.result()  # This raises the host's exception, if it failed.
        home = self._settings.home
        # A client of the daemon rank runs inside the daemon, which is already the host.
        if self._host_task or self._rank is Rank.DAEMON or is_higher_rank_locked(home, self._rank):
            return
        lock_file = acquire_host_lock(home) if self._rank is Rank.COMMAND else acquire_rank_lock(home, self._rank)
        if lock_file:
            self._host_task = asyncio.create_task(self._run_host())
            self._host_task.add_done_callback(lambda _: lock_file.close())

    async def _run_host(self) -> None:
        from bot.control.host import run_host, wait_for_host_lock

        with ExitStack() as locks:
            if self._rank is not Rank.COMMAND:  # So far this process holds only its rank lock.
                locks.enter_context(await wait_for_host_lock(self._settings.home))
            await run_host(self._settings, self._rank)


async def _receive_result(connection: ControlConnection, on_progress: ProgressCallback | None) -> Any:
    """Pass progress events to `on_progress` until the result arrives, and return it."""
    while True:
        event = await connection.receive_event()
        if "result" in event:
            return event["result"]
        if on_progress:
            on_progress(*event["progress"])
