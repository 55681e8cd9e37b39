"""The hybrid search index for messages and documents. It falls back to keyword search when vectors are unavailable."""

import asyncio
import sqlite3
from collections.abc import Callable, Collection, Iterable, Sequence
from contextlib import AbstractContextManager
from pathlib import Path
from typing import TYPE_CHECKING

from knowledge.search.chunk import Chunk, SearchHit
from knowledge.search.store import ChunkStore, SearchScope
from knowledge.vectors.client import VectorSearchResult, VectorWorkerClient
from runtime.encodings import replace_lone_surrogates

if TYPE_CHECKING:
    from knowledge.search.lexicon import Lexicon
    from knowledge.search.query import ParsedQuery
    from knowledge.search.ranking import HybridRanker

CANDIDATE_COUNT = 40  # Keyword search and vector search each contribute at least this many candidates.
MAX_SEARCH_ATTEMPTS = 3  # A search is retried if its chunks are replaced concurrently, as when a file is reindexed.
MAX_QUERY_CHARS = 2000


class SearchIndex:
    """Stores and searches chunks, grouped by namespace and key.

    A namespace is the unit of isolation: the documents of a directory, or a tenant's messages with one agent. A key
    is the caller's name for a group of chunks in a namespace, which are replaced and removed together.
    `timeout_seconds` limits how long a search waits for the vector worker.
    """

    def __init__(
        self,
        connection: sqlite3.Connection,
        database_path: Path,
        index_directory: Path,
        embedding_model: str,
        chroma_url: str | None = None,
        *,
        timeout_seconds: float = 1.0,
    ) -> None:
        self._database_path = database_path
        self._store = ChunkStore(connection)
        self._vector_client = VectorWorkerClient(
            database_path, index_directory, embedding_model, chroma_url, timeout_seconds
        )

    def replace_chunks(self, namespace: str, key: str, chunks: Iterable[Chunk]) -> None:
        """Replace the chunks of `key`. This blocks for about 1 ms per 1,000 characters, so batch large inputs."""
        with self._store.begin_transaction():
            self._store.remove_chunks(namespace, [key])
            self.append_chunks(namespace, key, chunks)

    def append_chunks(self, namespace: str, key: str, chunks: Iterable[Chunk]) -> None:
        with self._store.begin_transaction():
            self._store.add_chunks(namespace, key, chunks)
        self._vector_client.notify_changed()

    def remove_chunks(self, namespace: str, keys: Iterable[str]) -> None:
        with self._store.begin_transaction():
            self._store.remove_chunks(namespace, keys)
        self._vector_client.notify_changed()

    async def search_chunks(
        self,
        namespaces: Sequence[str],
        query: str,
        limit: int,
        *,
        keys: Collection[str] | None = None,
        excluded_keys: Collection[str] = (),
        use_vectors: bool = True,
        penalize_typical: bool = False,
    ) -> list[SearchHit]:
        """Return up to `limit` hits, best first, restricted to `keys` if given and omitting `excluded_keys`.

        With `penalize_typical`, a chunk scores lower the more it resembles the rest of its namespace, as small talk
        does.
        """
        if not self._has_chunks(namespaces):
            return []
        scope = SearchScope(namespaces, keys, excluded_keys)
        for _ in range(MAX_SEARCH_ATTEMPTS):
            ranker = await asyncio.to_thread(self._build_ranker, query, scope)
            if not ranker.namespaces_by_id or not query.strip() or ranker.allowed_chunk_ids == [] or limit <= 0:
                return []
            candidate_count = max(limit, CANDIDATE_COUNT)
            keyword_chunk_ids = ranker.get_top_chunk_ids(candidate_count)
            vector_result = VectorSearchResult()
            if use_vectors:
                vector_result = await self._vector_client.search_similar(
                    ranker.query.text,
                    list(ranker.namespaces_by_id),
                    candidate_count,
                    keyword_chunk_ids,
                    ranker.allowed_chunk_ids,
                    ranker.excluded_chunk_ids,
                )
            rows = self._store.get_rows({*keyword_chunk_ids, *vector_result.scores_by_chunk_id})
            if {row[0] for row in rows}.issuperset(keyword_chunk_ids):
                break
        return ranker.rank_hits(rows, vector_result, penalize_typical)[:limit]

    def prefetch_embeddings(self, namespaces: Sequence[str], queries: Iterable[str]) -> None:
        """Start embedding `queries` as one batch, concurrently with keyword search. This affects only latency."""
        if not self._has_chunks(namespaces):
            return
        texts = [truncate_query(query) for query in queries if query.strip()]
        if texts:
            self._vector_client.prefetch_embeddings(texts)

    async def correct_spelling(self, namespaces: Sequence[str], query: str, excluded_keys: Collection[str] = ()) -> str:
        """Return `query` truncated to `MAX_QUERY_CHARS` and with its typos corrected."""
        query = truncate_query(query)
        if not self._has_chunks(namespaces):
            return query
        return await asyncio.to_thread(self._correct_spelling, query, SearchScope(namespaces, None, excluded_keys))

    async def warm_up(self) -> None:
        """Load numpy and the word frequency lists, so that the first search does not wait for them."""
        empty_scope = SearchScope((), None, ())
        await asyncio.to_thread(self._build_ranker, "first search", empty_scope)
        await asyncio.to_thread(self._correct_spelling, "first search", empty_scope)

    async def is_small_talk(self, text: str) -> bool:
        query = await asyncio.to_thread(self._parse_query, text)
        return query.is_small_talk

    async def compute_information_content(self, text: str) -> float:
        """Return the total weight of the terms of `text`, where one rare word weighs 1."""
        query = await asyncio.to_thread(self._parse_query, text)
        return sum(query.term_weights.values())

    def get_word_rarities(self, words: list[str]) -> list[float]:
        """Return -log10 of each word's frequency. The first call blocks while it loads the word frequency lists."""
        return _load_lexicon().get_word_rarities(words)

    async def wait_until_embedded(
        self, namespace: str | None = None, on_progress: Callable[[int, int], None] | None = None
    ) -> None:
        """Wait until every chunk of `namespace`, or of the whole index, is embedded.

        `on_progress` receives the embedded and total chunk counts. Raise VectorStoreError if the worker cannot start.
        """
        await self._vector_client.wait_until_embedded(namespace, on_progress)

    async def purge_deleted(self) -> None:
        """Erase the residual terms and vectors of removed chunks from storage."""
        await self._store.purge_deleted(self._database_path)
        await self._vector_client.purge_deleted()

    async def run(self) -> None:
        """Supervise the vector worker until cancelled."""
        await self._vector_client.run()

    def get_status(self) -> str:
        return self._vector_client.get_status()

    def throttle_indexing(self) -> AbstractContextManager[None]:
        """Return a context manager that throttles embedding, to free the CPU for a turn."""
        return self._vector_client.throttle_indexing()

    def _has_chunks(self, namespaces: Sequence[str]) -> bool:
        return any(map(self._store.has_chunks, namespaces))

    def _build_ranker(self, text: str, scope: SearchScope) -> HybridRanker:
        from knowledge.search.ranking import HybridRanker

        return HybridRanker(self._database_path, self._parse_query(text), scope)

    def _correct_spelling(self, text: str, scope: SearchScope) -> str:
        from knowledge.search.spelling import correct_spelling

        return correct_spelling(text, _load_lexicon(), self._database_path, scope)

    def _parse_query(self, text: str) -> ParsedQuery:
        from knowledge.search.query import parse_query

        return parse_query(truncate_query(text), _load_lexicon())


def truncate_query(query: str) -> str:
    """Remove the middle of a query longer than `MAX_QUERY_CHARS`, because the question in pasted text is at an end."""
    if len(query) > MAX_QUERY_CHARS:
        half_length = MAX_QUERY_CHARS // 2
        query = f"{query[:half_length]}\n{query[1 - half_length :]}"
    return replace_lone_surrogates(query)


def _load_lexicon() -> Lexicon:
    # The import is lazy so that numpy and the word frequency lists load neither at startup nor on the event loop.
    from knowledge.search.lexicon import get_shared_lexicon

    return get_shared_lexicon()
