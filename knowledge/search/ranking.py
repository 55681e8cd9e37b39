"""Ranks the chunks for one query: BM25 over the searched namespaces, fused with vector similarity.

FTS5's bm25() is not used because its statistics span all namespaces, so one tenant's text would affect another's
ranking.
"""

import json
import math
import sqlite3
from collections.abc import Collection, Iterable
from contextlib import closing
from pathlib import Path
from statistics import median

import numpy as np
from numpy.typing import NDArray

from knowledge.search.chunk import SearchHit
from knowledge.search.evidence import STRONG_EVIDENCE, compute_evidence
from knowledge.search.query import ParsedQuery
from knowledge.search.store import ROWID_STRIDE, SearchScope
from knowledge.search.terms import is_identifier
from knowledge.sql import IN_JSON_ARRAY, open_read_only_connection
from knowledge.vectors.client import VectorSearchResult

BM25_K1 = 0.7
BM25_B = 0.4
SIMILARITY_WEIGHT = 1.5  # The weight of vector similarity in `SearchHit.score`.
SEMANTIC_SCORE_KEYWORD_WEIGHT = 1 / 3  # The weight of the keyword score in `SearchHit.semantic_score`.
TYPICALITY_PENALTY = 0.5  # With `penalize_typical`, this fraction of typicality is subtracted from similarity.
SMALL_TALK_SIMILARITY_THRESHOLD = 0.7  # The hits of a query that is this similar to small talk have no evidence.
IDF_SMOOTHING_CHUNKS = 20  # Without this pseudo-count, every term of a very small namespace would count as common.
# A term's posting limit is the base plus its share, by weight, of the limit for the query.
BASE_POSTINGS_PER_TERM = 1000
MAX_POSTINGS_PER_QUERY = 50_000


class HybridRanker:
    """Ranks one query. The constructor computes keyword scores and blocks, so call it off the event loop."""

    def __init__(self, database_path: Path, query: ParsedQuery, scope: SearchScope) -> None:
        self.query = query
        with closing(open_read_only_connection(database_path)) as connection:
            connection.execute("BEGIN")
            sql = f"SELECT id, name, passages, length FROM shelves WHERE passages AND name {IN_JSON_ARRAY}"
            rows = connection.execute(sql, (json.dumps(list(scope.namespaces)),)).fetchall()
            self.namespaces_by_id: dict[int, str] = {row[0]: row[1] for row in rows}
            self._chunk_count = sum(row[2] for row in rows)
            total_length = sum(row[3] for row in rows)
            self._average_chunk_length = max(total_length, 1) / max(self._chunk_count, 1)
            self.allowed_chunk_ids = None if scope.keys is None else self._fetch_chunk_ids(connection, scope.keys)
            self.excluded_chunk_ids = self._fetch_chunk_ids(connection, scope.excluded_keys)
            self._compute_keyword_scores(self._fetch_postings(connection))

    def get_top_chunk_ids(self, count: int) -> list[int]:
        """Return the ids of the `count` chunks with the highest keyword scores. Ties go to the newer chunk."""
        scores = self._keyword_scores
        min_score = np.partition(scores, -count)[-count] if len(scores) > count else -math.inf
        candidate_indices = np.flatnonzero(scores >= min_score)
        top_indices = candidate_indices[np.argsort(scores[candidate_indices], kind="stable")[-count:]]
        return list(self._chunk_ids[top_indices].tolist())

    def rank_hits(
        self, rows: Iterable[sqlite3.Row], vector_result: VectorSearchResult, penalize_typical: bool
    ) -> list[SearchHit]:
        """Return a hit for each candidate in `rows`, best first. `rows` come from `ChunkStore.get_rows`."""
        penalty = TYPICALITY_PENALTY if penalize_typical else 0.0
        adjusted_similarities = {
            chunk_id: scores.similarity - penalty * scores.typicality
            for chunk_id, scores in vector_result.scores_by_chunk_id.items()
        }
        # A chunk that is not embedded yet is assigned the median similarity of the candidates.
        default_similarity = median(list(adjusted_similarities.values()) or [0.0])
        hits = []
        for chunk_id, namespace_id, key, text, location in rows:
            if namespace_id not in self.namespaces_by_id:
                continue
            keyword_score, matched_weight = self._get_keyword_match(chunk_id)
            vector_scores = vector_result.scores_by_chunk_id.get(chunk_id)
            similarity = vector_scores.similarity if vector_scores else None
            adjusted_similarity = adjusted_similarities.get(chunk_id, default_similarity)
            evidence = 0.0
            if vector_result.small_talk_similarity < SMALL_TALK_SIMILARITY_THRESHOLD:
                evidence = self._compute_chunk_evidence(chunk_id, matched_weight, similarity)
            hit = SearchHit(
                namespace=self.namespaces_by_id[namespace_id],
                key=key,
                text=text,
                location=location,
                score=keyword_score + SIMILARITY_WEIGHT * adjusted_similarity,
                evidence=evidence,
                semantic_score=adjusted_similarity + SEMANTIC_SCORE_KEYWORD_WEIGHT * keyword_score,
                chunk_id=chunk_id,
                term_weights=self._term_weights,
                match_position=vector_scores.match_position if vector_scores else 0,
            )
            hits.append(hit)
        return sorted(hits, key=lambda hit: (-hit.score, -hit.chunk_id))

    def _compute_chunk_evidence(self, chunk_id: int, matched_weight: float, similarity: float | None) -> float:
        """Return the chunk's evidence, which is at least strong if it shares an identifier with the query."""
        evidence = compute_evidence(matched_weight / self._full_match_weight, matched_weight, similarity)
        min_evidence = STRONG_EVIDENCE if chunk_id in self._identifier_chunk_ids else 0.0
        return max(evidence, min_evidence)

    def _get_keyword_match(self, chunk_id: int) -> tuple[float, float]:
        """Return the chunk's keyword score and the total weight of the query terms that it contains."""
        index = self._chunk_ids.searchsorted(chunk_id)
        if index == len(self._chunk_ids) or self._chunk_ids[index] != chunk_id:
            return 0.0, 0.0
        return float(self._keyword_scores[index]), float(self._matched_weights[index])

    def _fetch_chunk_ids(self, connection: sqlite3.Connection, keys: Collection[str]) -> list[int]:
        sql = f"SELECT id FROM passages INDEXED BY passages_by_key WHERE shelf {IN_JSON_ARRAY} AND key {IN_JSON_ARRAY}"
        rows = connection.execute(sql, (json.dumps(list(self.namespaces_by_id)), json.dumps(list(keys))))
        return [row[0] for row in rows]

    def _fetch_postings(self, connection: sqlite3.Connection) -> dict[str, NDArray[np.int64]]:
        """Return each term's FTS5 rowids, one per occurrence. To save time, omit a term that reaches its limit."""
        sql = "SELECT group_concat(doc) FROM (SELECT doc FROM postings WHERE term = ? LIMIT ?)"
        total_weight = max(sum(self.query.term_weights.values()), 1)
        postings = {}
        for term, weight in self.query.term_weights.items():
            posting_limit = BASE_POSTINGS_PER_TERM + int(MAX_POSTINGS_PER_QUERY * weight / total_weight)
            rowid_lists = [
                connection.execute(sql, (f"{namespace_id}x{term}", posting_limit)).fetchone()[0]
                for namespace_id in self.namespaces_by_id
            ]
            rowids = np.fromstring(",".join(filter(None, rowid_lists)), dtype=np.int64, sep=",")
            if len(rowids) < posting_limit:
                postings[term] = rowids
        return postings

    def _compute_keyword_scores(self, postings: dict[str, NDArray[np.int64]]) -> None:
        """Compute and store the BM25 score and the matched term weight of every matching chunk in scope."""
        rowids, term_indices, term_frequencies = _count_term_frequencies(postings)
        document_frequencies = np.bincount(term_indices, minlength=len(postings)).tolist()
        self._term_weights = {
            term: self.query.term_weights[term] * self._compute_idf(document_frequency)
            for term, document_frequency in zip(postings, document_frequencies, strict=True)
        }
        self._identifier_chunk_ids = {
            rowid // ROWID_STRIDE for term in filter(is_identifier, postings) for rowid in postings[term].tolist()
        }
        total_weight = sum(self._term_weights.values()) or 1
        # Matching all of a query that weighs less than one rare word counts as only a partial match.
        information_content = sum(self.query.term_weights.values()) or 1
        self._full_match_weight = total_weight / min(information_content, 1)

        weights = np.array(list(self._term_weights.values()))[term_indices]
        chunk_lengths = rowids % ROWID_STRIDE
        length_norms = BM25_K1 * (1 - BM25_B + BM25_B * chunk_lengths / self._average_chunk_length)
        term_scores = weights * term_frequencies * (BM25_K1 + 1) / (term_frequencies + length_norms)

        chunk_ids, chunk_indices = np.unique(rowids // ROWID_STRIDE, return_inverse=True)
        in_scope = ~np.isin(chunk_ids, self.excluded_chunk_ids)
        if self.allowed_chunk_ids is not None:
            in_scope &= np.isin(chunk_ids, self.allowed_chunk_ids)
        self._chunk_ids = chunk_ids[in_scope]
        self._matched_weights = np.bincount(chunk_indices, weights)[in_scope]
        # Normalizing by the square root gives keywords more weight relative to similarity in a longer query.
        self._keyword_scores = np.bincount(chunk_indices, term_scores)[in_scope] / math.sqrt(total_weight)

    def _compute_idf(self, document_frequency: int) -> float:
        """Return the inverse document frequency, normalized to the range from 0 to 1."""
        return 1 - math.log(max(document_frequency, 1), self._chunk_count + IDF_SMOOTHING_CHUNKS)


def _count_term_frequencies(
    postings: dict[str, NDArray[np.int64]],
) -> tuple[NDArray[np.int64], NDArray[np.int64], NDArray[np.int64]]:
    """Return parallel arrays of rowid, term index and occurrence count, with one element per chunk and term."""
    rowids = np.concatenate([np.zeros(0, np.int64), *postings.values()])
    term_indices = np.repeat(np.arange(len(postings)), [len(term_rowids) for term_rowids in postings.values()])
    # The occurrences of a term in one chunk are consecutive, so run-length encoding counts them.
    run_starts = np.flatnonzero(np.diff(rowids, prepend=-1) | np.diff(term_indices, prepend=-1))
    return rowids[run_starts], term_indices[run_starts], np.diff(run_starts, append=len(rowids))
