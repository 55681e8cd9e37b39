"""The Chroma collection of one namespace, and its queue of chunks to embed. This module runs in the vector worker."""

from collections import Counter
from collections.abc import Iterator
from itertools import batched
from typing import Any

import numpy as np

# Chroma's HNSW search can miss an outlier among many near-duplicates, so a collection up to this size is searched
# exhaustively in memory.
MAX_EXACT_SEARCH_VECTORS = 8000
MAX_BATCH_SIZE = 5000  # Chroma rejects larger requests.
CENTROID_SAMPLE_SIZE = 500

type ChunkVersion = tuple[int, int]  # The chunk's id and digest.


class VectorCollection:
    """The vectors of one namespace.

    A chunk has one vector per window, which is a span of text that fits the embedder's input. A vector id has the
    form `<chunk_id>-<digest>-<window_index>`.

    Attributes:
        digests: The digest of every chunk in the namespace, by chunk id.
        pending_chunk_ids: The chunks that have no vectors yet.
        max_chunk_id: The highest chunk id registered so far.
        removal_count: The namespace's removal counter at the last reconciliation.
        window_counts: The number of stored vectors of each chunk version.
    """

    def __init__(self, chroma_collection: Any) -> None:
        self.chroma_collection = chroma_collection
        self.digests: dict[int, int] = {}
        self.pending_chunk_ids: list[int] = []
        self.max_chunk_id = 0
        self.removal_count = -1
        self._centroid: Any = None
        self._centroid_chunk_count = 0  # The number of embedded chunks when the centroid was computed.
        self.window_counts: Counter[ChunkVersion] = Counter(
            parse_vector_id(vector_id)[:2] for vector_id in self._iter_stored_vector_ids()
        )
        self._cached_vectors: dict[str, Any] | None = None  # It is None if the collection is too large to cache.
        if self.window_counts.total() <= MAX_EXACT_SEARCH_VECTORS:
            self._cached_vectors = dict(self.read_vectors(self.list_vector_ids(list(self.window_counts))))

    def reconcile_chunks(self, digests: dict[int, int]) -> None:
        """Register `digests` as the complete set of chunks, and delete the vectors of all other chunk versions."""
        stale_versions = [
            (chunk_id, digest) for chunk_id, digest in self.window_counts if digests.get(chunk_id) != digest
        ]
        stale_vector_ids = self.list_vector_ids(stale_versions)
        for batch in batched(stale_vector_ids, MAX_BATCH_SIZE, strict=False):
            self.chroma_collection.delete(list(batch))
        if self._cached_vectors:
            live_vector_ids = self._cached_vectors.keys() - stale_vector_ids
            self._cached_vectors = {vector_id: self._cached_vectors[vector_id] for vector_id in live_vector_ids}
        for version in stale_versions:
            del self.window_counts[version]
        self.digests = {}
        self.pending_chunk_ids = []
        self.register_chunks(digests)

    def register_chunks(self, digests: dict[int, int]) -> None:
        """Register chunks that were added to the namespace, and queue those that have no vectors."""
        self.digests |= digests
        self.pending_chunk_ids += [
            chunk_id for chunk_id, digest in digests.items() if (chunk_id, digest) not in self.window_counts
        ]
        self.max_chunk_id = max([self.max_chunk_id, *digests])

    def add_vectors(self, vectors_by_version: dict[ChunkVersion, list[Any]]) -> None:
        """Store the window vectors of each chunk version that is current and not stored yet."""
        new_versions = [
            version for version in vectors_by_version if self._is_current(version) and version not in self.window_counts
        ]
        self.window_counts.update({version: len(vectors_by_version[version]) for version in new_versions})
        vectors = (vector for version in new_versions for vector in vectors_by_version[version])
        new_vectors = dict(zip(self.list_vector_ids(new_versions), vectors, strict=True))
        if new_vectors:
            self.chroma_collection.upsert(list(new_vectors), np.array(list(new_vectors.values())))
        if self._cached_vectors is None:
            return
        if len(self._cached_vectors) + len(new_vectors) <= MAX_EXACT_SEARCH_VECTORS:
            self._cached_vectors |= new_vectors
        else:
            self._cached_vectors = None

    def list_vector_ids(self, versions: list[ChunkVersion]) -> list[str]:
        return [
            format_vector_id(chunk_id, digest, window_index)
            for chunk_id, digest in versions
            for window_index in range(self.window_counts[chunk_id, digest])
        ]

    def list_chunk_versions(self, chunk_ids: list[int]) -> list[ChunkVersion]:
        return [(chunk_id, self.digests[chunk_id]) for chunk_id in chunk_ids if chunk_id in self.digests]

    def read_vectors(self, vector_ids: list[str]) -> Iterator[tuple[str, Any]]:
        """Yield the id and value of each vector from Chroma, bypassing the cache."""
        for batch in batched(vector_ids, MAX_BATCH_SIZE, strict=False):
            result = self.chroma_collection.get(list(batch), include=["embeddings"])
            yield from zip(result["ids"], result["embeddings"].astype(np.float32), strict=True)

    def find_nearest(
        self,
        query_vector: Any,
        count: int,
        required_chunk_ids: list[int],
        allowed_chunk_ids: list[int] | None,
        excluded_chunk_ids: list[int],
    ) -> dict[str, Any]:
        """Return the `count` nearest vectors and the vectors of `required_chunk_ids`, by vector id.

        The search is restricted to `allowed_chunk_ids` unless that is None, and omits `excluded_chunk_ids`.
        """
        required_ids = self._list_chunk_vector_ids(required_chunk_ids)
        excluded_ids = set(self._list_chunk_vector_ids(excluded_chunk_ids))
        candidate_ids = None
        if allowed_chunk_ids is not None:
            allowed_ids = self._list_chunk_vector_ids(allowed_chunk_ids)[-MAX_BATCH_SIZE:]
            candidate_ids = list({*allowed_ids, *required_ids} - excluded_ids)
        if not self.window_counts or candidate_ids == []:
            return {}
        if candidate_ids:  # Reading a subset from Chroma is faster than a query that is filtered to it.
            nearest_ids = self._search_exact(query_vector, count, candidate_ids)
        elif self._cached_vectors:
            candidate_ids = [vector_id for vector_id in self._cached_vectors if vector_id not in excluded_ids]
            nearest_ids = self._search_exact(query_vector, count, candidate_ids)
        else:
            nearest_ids = self._search_approximate(query_vector, count, excluded_ids)
        return self._get_vectors(list({*nearest_ids, *required_ids} - excluded_ids))

    def get_centroid(self) -> Any:
        """Return the mean of a sample of the vectors. It is recomputed when the chunk count changes by over 10%."""
        chunk_count = len(self.window_counts)
        if abs(chunk_count - self._centroid_chunk_count) > self._centroid_chunk_count / 10:
            stride = chunk_count // CENTROID_SAMPLE_SIZE + 1
            sample = self._get_vectors(self.list_vector_ids(sorted(self.window_counts)[::stride]))
            self._centroid = np.mean(list(sample.values()) or [0], axis=0)
            self._centroid_chunk_count = chunk_count
        return self._centroid

    def _search_exact(self, query_vector: Any, count: int, candidate_ids: list[str]) -> list[str]:
        vectors = self._get_vectors(candidate_ids)
        vector_ids = list(vectors)
        similarities = np.array(list(vectors.values())).reshape(-1, len(query_vector)) @ query_vector
        return [vector_ids[index] for index in similarities.argsort()[-count:]]

    def _search_approximate(self, query_vector: Any, count: int, excluded_ids: set[str]) -> list[str]:
        result_count = count + min(len(excluded_ids), count)
        vector_ids = self.chroma_collection.query(query_vector, n_results=result_count, include=[])["ids"][0]
        return [vector_id for vector_id in vector_ids if vector_id not in excluded_ids][:count]

    def _iter_stored_vector_ids(self) -> Iterator[str]:
        for offset in range(0, self.chroma_collection.count(), MAX_BATCH_SIZE):
            yield from self.chroma_collection.get(include=[], limit=MAX_BATCH_SIZE, offset=offset)["ids"]

    def _is_current(self, version: ChunkVersion) -> bool:
        chunk_id, digest = version
        return self.digests.get(chunk_id) == digest

    def _list_chunk_vector_ids(self, chunk_ids: list[int]) -> list[str]:
        return self.list_vector_ids(self.list_chunk_versions(chunk_ids))

    def _get_vectors(self, vector_ids: list[str]) -> dict[str, Any]:
        if self._cached_vectors:
            return {vector_id: self._cached_vectors[vector_id] for vector_id in vector_ids}
        return dict(self.read_vectors(vector_ids))


def open_collection(client: Any, name: str, model_name: str) -> VectorCollection:
    metadata = {"model": model_name, "hnsw:space": "cosine", "hnsw:M": 32}
    return VectorCollection(client.get_or_create_collection(name, metadata=metadata, embedding_function=None))


def format_vector_id(chunk_id: int, digest: int, window_index: int) -> str:
    return f"{chunk_id}-{digest}-{window_index}"


def parse_vector_id(vector_id: str) -> tuple[int, int, int]:
    chunk_id, digest, window_index = map(int, vector_id.split("-"))
    return chunk_id, digest, window_index
