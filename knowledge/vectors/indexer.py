"""Incrementally synchronizes each namespace's Chroma collection with its chunks in SQLite, in the vector worker.

No progress marker is stored. The collection's vector ids are compared with the chunks, so one code path handles an
interruption, a restored database and a lost index.
"""

import zlib
from collections.abc import Iterator
from contextlib import suppress
from heapq import nlargest
from pathlib import Path
from typing import Any, NamedTuple
from zipfile import BadZipFile

import numpy as np

from knowledge.sql import open_read_only_connection
from knowledge.vectors.chroma import ChromaStore
from knowledge.vectors.collection import (
    ChunkVersion,
    VectorCollection,
    format_vector_id,
    open_collection,
    parse_vector_id,
)
from knowledge.vectors.embedder import Embedder

CHUNKS_PER_BATCH = 128  # A batch is sorted by length for the embedder, and written to Chroma in one request.
MAX_STEP_TOKENS = 768  # This bounds query latency, because a query waits for at most one step.
MAX_CACHED_QUERIES = 16

type ScoredChunk = tuple[int, float, float, float]  # The chunk id, followed by the fields of `SimilarityScores`.


class _PendingWindow(NamedTuple):
    """A window that needs an embedding. The field order makes windows sort by length."""

    token_count: int
    text: str
    version: ChunkVersion
    window_index: int


class VectorIndexer:
    """Maintains and searches the vectors of all namespaces. The worker dispatches requests to its public methods."""

    def __init__(self, database_path: Path, store: ChromaStore, embedder: Embedder) -> None:
        self._connection = open_read_only_connection(database_path)
        self._store = store
        self._embedder = embedder
        # `purge_deleted` writes the live vectors to this file, so that they need not be embedded again.
        self._snapshot_path = store.directory / f"saved-{zlib.crc32(embedder.model_name.encode())}.npz"
        self._snapshot_vectors: dict[str, Any] = {}
        self._query_cache: dict[str, Any] = {}  # A turn runs the same query against several namespaces.
        self.reset_state()

    def reset_state(self) -> None:
        """Discard the client, the collections and the current batch, so that the next step reopens the store."""
        self._client: Any = None
        self._collections: dict[int, VectorCollection] = {}
        self._batch_steps: Iterator[bool] = iter(())

    def run_step(self) -> dict[str, tuple[int, int]]:
        """Run one bounded step of indexing, and return the embedded and total chunk counts of each namespace."""
        namespaces_by_id = self._sync_collections()
        if not next(self._batch_steps, False):
            self._start_next_batch()
        return {
            namespaces_by_id[namespace_id]: (len(collection.window_counts), len(collection.digests))
            for namespace_id, collection in self._collections.items()
        }

    def prefetch_embeddings(self, queries: list[str]) -> None:
        """Embed and cache `queries` in one batch, which shares the dominant cost of reading the model's weights."""
        self._query_cache = dict(list(self._query_cache.items())[-MAX_CACHED_QUERIES:])
        new_queries = [query for query in dict.fromkeys(queries) if query not in self._query_cache]
        if new_queries:
            self._query_cache.update(zip(new_queries, self._embedder.embed_queries(new_queries), strict=True))

    def search_similar(
        self,
        query: str,
        namespace_ids: list[int],
        count: int,
        required_chunk_ids: list[int],
        allowed_chunk_ids: list[int] | None,
        excluded_chunk_ids: list[int],
    ) -> tuple[list[ScoredChunk], float]:
        """Return the `count` nearest chunks plus `required_chunk_ids`, and the similarity of `query` to small talk."""
        self.prefetch_embeddings([query])
        query_vector = self._query_cache[query]
        baseline = self._embedder.baseline_similarity
        scale = 1 - baseline
        vector_count = count * 5 // 4  # The surplus allows for several windows of the same chunk.
        scored_chunks: dict[int, ScoredChunk] = {}
        for collection in filter(None, map(self._collections.get, namespace_ids)):
            vectors = collection.find_nearest(
                query_vector, vector_count, required_chunk_ids, allowed_chunk_ids, excluded_chunk_ids
            )
            centroid = collection.get_centroid()
            # In ascending order of similarity, a chunk's best window overwrites its other windows.
            for vector_id, vector in sorted(vectors.items(), key=lambda item: item[1] @ query_vector):
                chunk_id, digest, window_index = parse_vector_id(vector_id)
                if window_count := collection.window_counts[chunk_id, digest]:
                    similarity = (float(vector @ query_vector) - baseline) / scale
                    typicality = float((vector - centroid) @ centroid) / scale
                    match_position = (window_index + 0.5) / window_count
                    scored_chunks[chunk_id] = (chunk_id, similarity, typicality, match_position)
        nearest_chunk_ids = nlargest(count, scored_chunks, key=lambda chunk_id: scored_chunks[chunk_id][1])
        result_chunk_ids = scored_chunks.keys() & {*nearest_chunk_ids, *required_chunk_ids}
        small_talk_cosine = float((self._embedder.small_talk_embeddings @ query_vector).max())
        return [scored_chunks[chunk_id] for chunk_id in result_chunk_ids], (small_talk_cosine - baseline) / scale

    def purge_deleted(self) -> bool:
        """Replace the store with a snapshot of the live vectors, because Chroma only marks a vector as deleted.

        The process must exit afterwards, because Chroma writes uninitialized memory into a new collection's files.
        """
        self._sync_collections()
        live_versions = {version for collection in self._collections.values() for version in collection.digests.items()}
        live_vectors = {
            vector_id: vector
            for vector_id, vector in self._snapshot_vectors.items()
            if parse_vector_id(vector_id)[:2] in live_versions
        }
        for collection in self._collections.values():
            vector_ids = collection.list_vector_ids(list(collection.window_counts))
            live_vectors.update(collection.read_vectors(vector_ids))
            if self._store.url:
                self._client.delete_collection(collection.chroma_collection.name)
        self._store.delete_directory()
        self._store.directory.mkdir(exist_ok=True)
        np.savez(self._snapshot_path, ids=list(live_vectors), vectors=list(live_vectors.values()))
        return True

    def _sync_collections(self) -> dict[int, str]:
        """Report added and removed chunks to each collection, and return the namespaces by id."""
        rows = self._connection.execute("SELECT id, name, collection, removals FROM shelves").fetchall()
        if self._client is None:
            self._open_store({row[2] for row in rows})
        for namespace_id, _, collection_name, removal_count in rows:
            if namespace_id not in self._collections:
                self._collections[namespace_id] = self._load_collection(collection_name)
            collection = self._collections[namespace_id]
            if removal_count == collection.removal_count:
                collection.register_chunks(self._fetch_digests(namespace_id, after_chunk_id=collection.max_chunk_id))
            else:
                collection.reconcile_chunks(self._fetch_digests(namespace_id, after_chunk_id=0))
                collection.removal_count = removal_count
        return {row[0]: row[1] for row in rows}

    def _fetch_digests(self, namespace_id: int, after_chunk_id: int) -> dict[int, int]:
        sql = "SELECT id, digest FROM passages WHERE shelf = ? AND id > ? ORDER BY id"
        return dict(self._connection.execute(sql, (namespace_id, after_chunk_id)))

    def _open_store(self, collection_names: set[str]) -> None:
        """Open the client, load any snapshot, and delete collections that are orphaned or belong to another model."""
        self._client = self._store.open_client()
        with suppress(OSError, EOFError, BadZipFile), np.load(self._snapshot_path) as snapshot:
            self._snapshot_vectors = dict(zip(snapshot["ids"].tolist(), snapshot["vectors"], strict=True))
        for chroma_collection in self._client.list_collections():
            is_referenced = chroma_collection.name in collection_names
            metadata = chroma_collection.metadata or {}
            is_outdated = is_referenced and metadata.get("model") != self._embedder.model_name
            # On a server, an unreferenced collection may belong to another client.
            is_orphaned = not is_referenced and not self._store.url
            if is_outdated or is_orphaned:
                self._client.delete_collection(chroma_collection.name)

    def _load_collection(self, name: str) -> VectorCollection:
        """Open a collection and run a probe query, which fails early if it is corrupt or has lost its last writes."""
        collection = open_collection(self._client, name, self._embedder.model_name)
        probe_vector_ids = collection.list_vector_ids(list(collection.window_counts)[-1:])
        for _, vector in collection.read_vectors(probe_vector_ids):
            collection.find_nearest(vector, 1, [], None, [])
            collection.get_centroid()
        return collection

    def _start_next_batch(self) -> None:
        """Run the first step of a new batch, or delete the snapshot if no chunk is pending."""
        pending_collections = [collection for collection in self._collections.values() if collection.pending_chunk_ids]
        if not pending_collections:
            self._snapshot_vectors.clear()
            self._snapshot_path.unlink(missing_ok=True)
            return
        # The shortest queue and its newest chunks go first, so that a chat never waits for an import.
        next_collection = min(pending_collections, key=lambda collection: len(collection.pending_chunk_ids))
        self._batch_steps = self._embed_batch(next_collection)
        next(self._batch_steps, False)

    def _embed_batch(self, collection: VectorCollection) -> Iterator[bool]:
        """Embed and store one batch of pending chunks, yielding True after each step."""
        chunk_ids = collection.pending_chunk_ids[-CHUNKS_PER_BATCH:]
        del collection.pending_chunk_ids[-CHUNKS_PER_BATCH:]
        sql = f"SELECT id, digest, place, text FROM passages WHERE id IN ({','.join(map(str, chunk_ids))})"
        vectors_by_version: dict[ChunkVersion, list[Any]] = {}
        pending_windows: list[_PendingWindow] = []
        for chunk_id, digest, location, text in self._connection.execute(sql).fetchall():
            version = (chunk_id, digest)
            vectors_by_version[version] = []
            windows = self._embedder.split_into_windows(f"{location}: {text}" if location else text)
            for window_index, (window_text, token_count) in enumerate(windows):
                vector = self._snapshot_vectors.pop(format_vector_id(chunk_id, digest, window_index), None)
                vectors_by_version[version].append(vector)
                if vector is None:
                    pending_windows.append(_PendingWindow(token_count, window_text, version, window_index))
        pending_windows.sort()
        while pending_windows:
            window_count = max(MAX_STEP_TOKENS // pending_windows[-1].token_count, 1)
            step_windows = pending_windows[-window_count:]
            del pending_windows[-window_count:]
            vectors = self._embedder.embed_documents([window.text for window in step_windows])
            for window, vector in zip(step_windows, vectors, strict=True):
                vectors_by_version[window.version][window.window_index] = vector
            yield True
        collection.add_vectors(vectors_by_version)
        yield True
