"""The daemon's client of the vector worker. It supervises the process, throttles indexing and bounds search latency."""

import asyncio
import shutil
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from enum import StrEnum, auto
from pathlib import Path
from typing import Any

import structlog

from runtime.environment import build_hub_environment
from runtime.errors import PinyonError, WorkerCrashedError, WorkerError, WorkerTimeoutError
from runtime.worker_process import WorkerConnection, WorkerProcess

type ChunkCounts = dict[str, list[int]]  # The embedded and total chunk counts of each namespace.

REQUEST_TIMEOUT_SECONDS = 180
LOAD_TIMEOUT_SECONDS = 30
# Throttling slows indexing without stopping it, so that a turn that waits for embeddings still finishes.
THROTTLED_STEP_INTERVAL_SECONDS = 5
CRASHES_BEFORE_REBUILD = 2
MAX_BACKOFF_SECONDS = 600
SHUTDOWN_GRACE_SECONDS = 2
WORKER_RESTART_MESSAGE = "The search worker stopped unexpectedly and is being restarted."
WORKER_ENVIRONMENT = {
    "ANONYMIZED_TELEMETRY": "False",
    "TOKENIZERS_PARALLELISM": "false",
    "OMP_WAIT_POLICY": "PASSIVE",  # Spin-waiting threads would occupy cores that the language model needs.
}


class VectorStoreError(PinyonError):
    """The vector worker cannot serve requests. The message is one sentence with the cause and the fix."""


class Operation(StrEnum):
    """A request to the vector worker. All but LOAD_MODEL call the `VectorIndexer` method of the same name."""

    LOAD_MODEL = auto()
    RUN_STEP = auto()
    SEARCH_SIMILAR = auto()
    PREFETCH_EMBEDDINGS = auto()
    PURGE_DELETED = auto()


@dataclass(frozen=True)
class SimilarityScores:
    """The semantic similarity of one chunk to a query."""

    similarity: float  # 0 for unrelated texts.
    typicality: float  # The chunk's similarity to the rest of its namespace, minus the typical value there.
    match_position: float  # The position of the best match, as a fraction of the chunk's length.


@dataclass(frozen=True)
class VectorSearchResult:
    scores_by_chunk_id: Mapping[int, SimilarityScores] = field(default_factory=dict)
    small_talk_similarity: float = 0.0  # The query's similarity to greetings and similar phrases.


class VectorWorkerClient:
    """Restarts the worker when it fails, and returns empty search results while it is slow or unavailable."""

    def __init__(
        self,
        database_path: Path,
        index_directory: Path,
        model_name: str,
        chroma_url: str | None,
        search_timeout_seconds: float,
    ) -> None:
        self._database_path = database_path.absolute()
        self._index_directory = index_directory.absolute()
        self._model_name = model_name
        # A local model needs an absolute path, because the worker changes its working directory.
        self._model_source = str(Path(model_name).absolute()) if Path(model_name).is_dir() else model_name
        self._chroma_url = chroma_url or ""
        self._search_timeout_seconds = search_timeout_seconds

        self._worker: WorkerProcess | None = None
        self._is_ready = False
        self._is_purging = False
        self._error_message = ""
        # Both counts are reset when every chunk has been embedded.
        self._failure_count = 0
        self._crash_count = 0

        self._chunk_counts: ChunkCounts | None = None  # None while the counts are stale.
        self._last_started_step = 0
        self._last_completed_step = 0
        self._counts_changed = asyncio.Event()
        self._chunks_changed = asyncio.Event()

        self._throttle_count = 0
        self._unthrottled = asyncio.Event()
        self._unthrottled.set()

        self._request_lock = asyncio.Lock()
        self._overdue_searches: set[asyncio.Task[Any]] = set()
        self._prefetch_tasks: set[asyncio.Task[Any]] = set()  # Strong references, because nothing awaits them.

    def notify_changed(self) -> None:
        """Schedule an indexing step, because chunks have changed."""
        self._chunks_changed.set()

    @contextmanager
    def throttle_indexing(self) -> Iterator[None]:
        self._throttle_count += 1
        self._unthrottled.clear()
        try:
            yield
        finally:
            self._throttle_count -= 1
            if not self._throttle_count:
                self._unthrottled.set()

    def get_status(self) -> str:
        if not self._model_name:
            return "words only"
        if not self._is_ready:
            return f"words only for now. {self._error_message or 'Search by meaning is starting.'}"
        embedded_count, total_count = self._get_progress(None)
        if embedded_count == total_count:
            return "ready"
        return f"still reading, {embedded_count:,} of {total_count:,} passages done"

    def prefetch_embeddings(self, queries: list[str]) -> None:
        if self._is_ready and not self._overdue_searches:
            task = asyncio.create_task(self._try_request(Operation.PREFETCH_EMBEDDINGS, queries))
            self._prefetch_tasks.add(task)
            task.add_done_callback(self._prefetch_tasks.discard)

    async def search_similar(self, *arguments: object) -> VectorSearchResult:
        """Call `VectorIndexer.search_similar`. The result is empty if the worker fails or does not respond in time."""
        if not self._is_ready or self._overdue_searches:
            return VectorSearchResult()
        task = asyncio.create_task(self._try_request(Operation.SEARCH_SIMILAR, *arguments))
        try:
            await asyncio.wait([task], timeout=self._search_timeout_seconds)
        finally:
            if not task.done():  # The response must still be consumed. Until then, searches use keywords only.
                self._overdue_searches.add(task)
                task.add_done_callback(self._overdue_searches.discard)
        if not task.done() or task.result() is None:
            return VectorSearchResult()
        rows, small_talk_similarity = task.result()
        scores_by_chunk_id = {chunk_id: SimilarityScores(*scores) for chunk_id, *scores in rows}
        return VectorSearchResult(scores_by_chunk_id, small_talk_similarity)

    async def wait_until_embedded(self, namespace: str | None, on_progress: Callable[[int, int], None] | None) -> None:
        """Wait until every chunk in `namespace`, or in all namespaces if it is None, is embedded.

        Raise VectorStoreError if the worker has failed and a restart is unlikely to help.
        """
        # The step in progress may have read the database before the caller's last write.
        stale_step = self._last_started_step
        self.notify_changed()
        while self._model_name:
            await self._counts_changed.wait()
            may_recover = 0 < self._crash_count <= CRASHES_BEFORE_REBUILD
            if self._error_message and not may_recover:
                raise VectorStoreError(self._error_message)
            if self._chunk_counts is not None and self._last_completed_step > stale_step:
                embedded_count, total_count = self._get_progress(namespace)
                if on_progress:
                    on_progress(embedded_count, total_count)
                if embedded_count == total_count:
                    return

    async def purge_deleted(self) -> None:
        """Remove the vectors of deleted chunks from disk."""
        if self._worker and not self._is_ready and not self._error_message:
            with suppress(VectorStoreError, TimeoutError):
                # No namespace is named "", so this waits only for the worker to load.
                await asyncio.wait_for(self.wait_until_embedded("", None), LOAD_TIMEOUT_SECONDS)
        if self._is_ready:
            self._is_ready = False
            self._is_purging = True
            if await asyncio.shield(self._try_request(Operation.PURGE_DELETED)):
                return
        # Only the worker can remove individual vectors, so without it the whole index is deleted.
        await asyncio.to_thread(shutil.rmtree, self._index_directory, ignore_errors=True)

    async def run(self) -> None:
        """Supervise the worker until cancelled."""
        if not self._model_name:
            await asyncio.Event().wait()
        try:
            await self._supervise_worker()
        finally:
            self._worker = None

    async def _supervise_worker(self) -> None:
        while True:
            try:
                await self._start_worker()
                await self._run_indexing_loop()
            except (VectorStoreError, WorkerError, OSError) as error:
                if self._is_purging:  # The worker exits intentionally after a purge.
                    continue
                self._record_error(error)
            finally:
                await self._stop_worker()
            self._publish_counts(None)
            self._failure_count += 1
            await self._wait_before_restart()

    def _record_error(self, error: Exception) -> None:
        if isinstance(error, WorkerError):
            self._error_message = WORKER_RESTART_MESSAGE
            self._crash_count += 1
        else:
            self._error_message = str(error)
            self._crash_count = 0
        structlog.get_logger().warning("vector_worker_failed", cause=self._error_message)

    async def _wait_before_restart(self) -> None:
        exponent = min(self._failure_count - 1, 5)
        backoff_seconds = min(4**exponent, MAX_BACKOFF_SECONDS)
        for _ in range(backoff_seconds):
            await asyncio.sleep(1)
            self._publish_counts(None)  # Wake new callers of `wait_until_embedded`, so that they raise the error.

    async def _start_worker(self) -> None:
        self._worker = await WorkerProcess.start(
            _run_vector_worker,
            str(self._database_path),
            str(self._index_directory),
            self._model_source,
            self._chroma_url,
            "rebuild" if self._crash_count >= CRASHES_BEFORE_REBUILD else "",
            environment=build_hub_environment() | WORKER_ENVIRONMENT,
        )
        await self._send_request(Operation.LOAD_MODEL, timeout_seconds=None)  # It may have to download the model.
        await self._send_request(Operation.RUN_STEP)
        self._is_ready = True
        self._error_message = ""

    async def _run_indexing_loop(self) -> None:
        assert self._worker
        exit_task = asyncio.create_task(self._worker.wait_for_exit())
        exit_task.add_done_callback(lambda _: self.notify_changed())
        while True:
            self._chunks_changed.clear()
            self._last_started_step += 1
            chunk_counts = await self._send_request(Operation.RUN_STEP)
            self._last_completed_step = self._last_started_step
            self._publish_counts(chunk_counts)
            if all(embedded_count == total_count for embedded_count, total_count in chunk_counts.values()):
                self._failure_count = 0
                self._crash_count = 0
                await self._chunks_changed.wait()
            with suppress(TimeoutError):
                async with asyncio.timeout(THROTTLED_STEP_INTERVAL_SECONDS):
                    await self._unthrottled.wait()

    async def _stop_worker(self) -> None:
        self._is_ready = False
        self._is_purging = False
        if self._worker:
            await self._worker.stop(SHUTDOWN_GRACE_SECONDS)

    async def _try_request(self, operation: Operation, *arguments: object) -> Any:
        """Return the result of the request, or None if it fails."""
        try:
            return await self._send_request(operation, *arguments)
        except VectorStoreError, WorkerError:
            return None
        finally:
            self.notify_changed()  # The next step repairs any damage that this request detected.

    async def _send_request(
        self, operation: Operation, *arguments: object, timeout_seconds: float | None = REQUEST_TIMEOUT_SECONDS
    ) -> Any:
        worker = self._worker
        if not worker:
            raise WorkerCrashedError(f"the vector worker is not running, cannot send {operation}")
        async with self._request_lock:
            worker.send_request([operation, *arguments])
            try:
                async with asyncio.timeout(timeout_seconds):
                    response = await worker.receive_response()
            except WorkerCrashedError:
                worker.kill()
                raise
            except TimeoutError:
                worker.kill()
                raise WorkerTimeoutError(f"{operation} took more than {timeout_seconds} seconds") from None
        response.raise_for_error()
        return response.value

    def _publish_counts(self, chunk_counts: ChunkCounts | None) -> None:
        self._chunk_counts = chunk_counts
        self._counts_changed.set()
        self._counts_changed.clear()

    def _get_progress(self, namespace: str | None) -> tuple[int, int]:
        """Return the embedded and total chunk counts of `namespace`, or of all namespaces if it is None."""
        counts = [pair for name, pair in (self._chunk_counts or {}).items() if namespace in (None, name)]
        return sum(embedded_count for embedded_count, _ in counts), sum(total_count for _, total_count in counts)


def _run_vector_worker(
    connection: WorkerConnection, database_path: str, index_directory: str, model: str, chroma_url: str, mode: str
) -> None:
    """Run in the worker process. The lazy import keeps Chroma and the embedding model out of the daemon."""
    from knowledge.vectors.worker import serve_requests

    serve_requests(connection, Path(database_path), Path(index_directory), model, chroma_url, rebuild=mode == "rebuild")
