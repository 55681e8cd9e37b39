"""Runs crash-prone or CPU-bound functions in worker processes, with time and memory limits."""

import asyncio
import signal
from collections.abc import AsyncGenerator, Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass

import psutil

from runtime.environment import build_base_environment
from runtime.errors import PinyonError, WorkerCrashedError, WorkerMemoryError, WorkerTimeoutError
from runtime.worker_process import (
    WorkerConnection,
    WorkerProcess,
    WorkerResponse,
    resolve_reference,
    serialize_reference,
)

MEMORY_CHECK_INTERVAL_SECONDS = 0.2


@dataclass(frozen=True)
class WorkerLimits:
    """The limits of each worker in a pool. A worker that exceeds one is killed."""

    result_timeout_seconds: int  # Restarts at each result that the function yields.
    max_memory_bytes: int  # Compared with the resident set size.
    idle_timeout_seconds: float


class ProcessPool:
    """Runs generator functions in workers that start on demand. Each concurrent call has its own worker."""

    def __init__(
        self, limits: WorkerLimits, build_environment: Callable[[], Mapping[str, str]] = build_base_environment
    ) -> None:
        self._limits = limits
        self._build_environment = build_environment
        self._idle_timers: dict[WorkerProcess, asyncio.TimerHandle] = {}

    async def run[*Arguments, Result](
        self, function: Callable[[*Arguments], Iterator[Result]], *arguments: *Arguments
    ) -> AsyncGenerator[Result]:
        """Yield the results of `function(*arguments)`, which runs in a worker.

        `function` must be defined at module level. Its arguments and results are passed as JSON, so tuples arrive as
        lists. Raise the PinyonError that `function` raises, or a WorkerError if the worker crashes or exceeds a limit.
        """
        worker = await self._acquire_worker()
        is_reusable = False
        try:
            worker.send_request([serialize_reference(function), arguments, self._limits.result_timeout_seconds])
            response = await self._receive_response(worker)
            while not response.is_final:
                yield response.value
                response = await self._receive_response(worker)
            is_reusable = True
        finally:
            if is_reusable:
                self._release_worker(worker)
            else:
                await worker.stop()
        response.raise_for_error()

    async def close(self) -> None:
        """Stop the idle workers. A later call to `run` starts a new one."""
        while worker := self._pop_idle_worker():
            await worker.stop()

    async def _acquire_worker(self) -> WorkerProcess:
        while worker := self._pop_idle_worker():
            if worker.is_running:
                return worker
        return await WorkerProcess.start(_serve_requests, environment=self._build_environment())

    def _pop_idle_worker(self) -> WorkerProcess | None:
        if not self._idle_timers:
            return None
        worker, timer = self._idle_timers.popitem()
        timer.cancel()
        return worker

    def _release_worker(self, worker: WorkerProcess) -> None:
        def kill_idle_worker() -> None:
            del self._idle_timers[worker]
            worker.kill()

        loop = asyncio.get_running_loop()
        self._idle_timers[worker] = loop.call_later(self._limits.idle_timeout_seconds, kill_idle_worker)

    async def _receive_response(self, worker: WorkerProcess) -> WorkerResponse:
        while True:
            self._check_memory_limit(worker)
            try:
                async with asyncio.timeout(MEMORY_CHECK_INTERVAL_SECONDS):
                    return await worker.receive_response()
            except TimeoutError:
                continue
            except WorkerCrashedError:
                if await worker.wait_for_exit() != -signal.SIGALRM:
                    raise
                timeout_seconds = self._limits.result_timeout_seconds
                raise WorkerTimeoutError(f"worker {worker.pid} sent no result in {timeout_seconds} seconds") from None

    def _check_memory_limit(self, worker: WorkerProcess) -> None:
        max_bytes = self._limits.max_memory_bytes
        with suppress(psutil.Error):
            resident_bytes = psutil.Process(worker.pid).memory_info().rss
            if resident_bytes > max_bytes:
                raise WorkerMemoryError(f"worker {worker.pid} uses {resident_bytes} bytes, the limit is {max_bytes}")


def _serve_requests(connection: WorkerConnection) -> None:
    for reference, arguments, timeout_seconds in connection.iter_requests():
        connection.run_handler(_stream_results, connection, reference, arguments, timeout_seconds)


def _stream_results(
    connection: WorkerConnection, reference: tuple[str, str], arguments: Sequence[object], timeout_seconds: int
) -> None:
    signal.alarm(timeout_seconds)  # The default action of SIGALRM terminates even a loop in native code.
    try:
        function = resolve_reference(*reference)
        for result in function(*arguments):
            connection.send_partial_response(result)
            signal.alarm(timeout_seconds)
    except PinyonError:
        signal.alarm(0)
        raise
    # The alarm stays set after any other exception, in case the interpreter hangs while it exits.
    signal.alarm(0)
