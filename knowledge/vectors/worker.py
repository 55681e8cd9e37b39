"""The worker process that owns Chroma and the embedding model. It handles one request at a time."""

import os
import shutil
import signal
import sqlite3
from collections.abc import Callable
from pathlib import Path
from typing import Any

from filelock import FileLock

from knowledge.vectors.chroma import ChromaStore
from knowledge.vectors.client import Operation, VectorStoreError
from knowledge.vectors.embedder import Embedder
from knowledge.vectors.indexer import VectorIndexer
from runtime.root_cause import describe_root_cause
from runtime.worker_process import WorkerConnection


class VectorWorker:
    """Dispatches requests to a VectorIndexer, and rebuilds the store when Chroma's files are corrupt."""

    def __init__(self, database_path: Path, store: ChromaStore, model_name: str) -> None:
        self._database_path = database_path
        self._store = store
        self._model_name = model_name
        self._indexer: VectorIndexer  # Created by the first request, LOAD_MODEL.
        self._is_rebuilding = False  # A failure during a rebuild is not caused by corruption, so it is reported.

    def handle_request(self, operation: Operation, *arguments: Any) -> Any:
        if operation == Operation.LOAD_MODEL:
            self._load_model()
            return None
        try:
            return self._dispatch_request(operation, arguments)
        except KeyboardInterrupt, sqlite3.Error:
            raise
        except BaseException as error:  # A panic in Chroma's Rust code is not an Exception.
            if self._store.url or self._is_rebuilding:
                raise VectorStoreError(self._format_store_error(error)) from error
        self._is_rebuilding = True
        self._reset_store()
        return self.handle_request(operation, *arguments)

    def _dispatch_request(self, operation: Operation, arguments: tuple[Any, ...]) -> Any:
        if self._store.is_deleted():
            self._reset_store()
        handlers: dict[Operation, Callable[..., Any]] = {
            Operation.RUN_STEP: self._indexer.run_step,
            Operation.SEARCH_SIMILAR: self._indexer.search_similar,
            Operation.PREFETCH_EMBEDDINGS: self._indexer.prefetch_embeddings,
            Operation.PURGE_DELETED: self._indexer.purge_deleted,
        }
        result = handlers[operation](*arguments)
        if operation == Operation.RUN_STEP and all(embedded == total for embedded, total in result.values()):
            self._is_rebuilding = False
        return result

    def _reset_store(self) -> None:
        self._indexer.reset_state()
        self._store.delete_directory()

    def _load_model(self) -> None:
        try:
            embedder = Embedder(self._model_name)
        except Exception as error:
            raise VectorStoreError(
                f"The embedding model {self._model_name} could not be loaded ({describe_root_cause(error)}): "
                "fix that error, or check PINYON_EMBEDDING_MODEL."
            ) from error
        self._indexer = VectorIndexer(self._database_path, self._store, embedder)

    def _format_store_error(self, error: BaseException) -> str:
        error_name = type(error).__name__
        if self._store.url:
            return f"The Chroma server did not serve ({error_name}): start it, or check PINYON_CHROMA_URL."
        return f"Vectors cannot be kept in {self._store.directory} ({error_name}): check the disk's free space."


def serve_requests(
    connection: WorkerConnection,
    database_path: Path,
    index_directory: Path,
    model_name: str,
    chroma_url: str,
    *,
    rebuild: bool,
) -> None:
    """Handle requests until EOF or a purge, then exit the process. With `rebuild`, delete the index first."""
    # Chroma holds the GIL while it writes, so neither this handler nor the parent monitor interrupts a write.
    signal.signal(signal.SIGTERM, lambda *_: os._exit(0))
    os.umask(0o077)
    os.chdir(Path(__file__).parent)  # Chroma reads .env from the working directory, and this one has none.
    worker = VectorWorker(database_path, ChromaStore(index_directory, chroma_url), model_name)
    with FileLock(f"{index_directory}.lock"):  # The lock is outside the directory, which can be deleted at any time.
        if rebuild:
            shutil.rmtree(index_directory, ignore_errors=True)
        for operation, *arguments in connection.iter_requests():
            connection.run_handler(worker.handle_request, Operation(operation), *arguments)
            if operation == Operation.PURGE_DELETED:  # VectorIndexer.purge_deleted explains why the process exits.
                break
    os._exit(0)
