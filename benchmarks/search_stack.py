"""Pinyon's search components in a temporary home directory, and a plain Chroma baseline."""

import asyncio
import tempfile
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from dataclasses import dataclass
from pathlib import Path
from uuid import uuid4
from zoneinfo import ZoneInfo

from bot.settings import Settings
from knowledge.documents import DocumentStore
from knowledge.search.index import SearchIndex
from memory.home import Home
from memory.recall.service import RecallService
from memory.store import Store

DEFAULT_EMBEDDING_MODEL = Settings.model_fields["embedding_model"].default
BASELINE_EMBEDDING_MODEL = "sentence-transformers/all-MiniLM-L6-v2"
# A search that times out uses keywords only. A long timeout keeps machine load from changing results or hiding latency.
VECTOR_SEARCH_TIMEOUT_SECONDS = 120


@dataclass(frozen=True)
class SearchStack:
    home: Home
    store: Store
    search_index: SearchIndex
    recall: RecallService

    def create_document_store(self) -> DocumentStore:
        return DocumentStore(
            self.store.db.connection, self.search_index, self.home.agents_directory, self.home.indexed_directory_globs
        )

    @asynccontextmanager
    async def run_vector_worker(self) -> AsyncIterator[None]:
        worker_task = asyncio.create_task(self.search_index.run())
        try:
            yield
        finally:
            worker_task.cancel()
            await asyncio.wait([worker_task])


@asynccontextmanager
async def open_search_stack() -> AsyncIterator[SearchStack]:
    with tempfile.TemporaryDirectory() as home_directory:
        home = Home(Path(home_directory))
        store = Store(home.database_path)
        search_index = SearchIndex(
            store.db.connection,
            home.database_path,
            home.index_directory,
            DEFAULT_EMBEDDING_MODEL,
            timeout_seconds=VECTOR_SEARCH_TIMEOUT_SECONDS,
        )
        yield SearchStack(home, store, search_index, RecallService(store, search_index, ZoneInfo("UTC")))
        store.db.close()


class ChromaBaseline:
    """Top-k vector search with Chroma's default embedding model."""

    def __init__(self) -> None:
        import chromadb
        from sentence_transformers import SentenceTransformer

        self._model = SentenceTransformer(BASELINE_EMBEDDING_MODEL, device="cpu")
        self._client = chromadb.EphemeralClient(chromadb.Settings(anonymized_telemetry=False))

    def search_texts(self, texts_by_id: dict[str, str], queries: list[str], limit: int) -> list[list[str]]:
        """Return the ids of the `limit` nearest texts for each query."""
        collection = self._client.create_collection(uuid4().hex, embedding_function=None)
        collection.add(list(texts_by_id), self._model.encode(list(texts_by_id.values())))
        return collection.query(self._model.encode(queries), n_results=limit)["ids"]
