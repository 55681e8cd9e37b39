"""Retrieves one tenant's past messages by keyword, vector similarity and date."""

import asyncio
from collections.abc import Sequence, Set
from dataclasses import dataclass
from functools import cached_property
from itertools import batched, chain, zip_longest

from knowledge.search.chunk import SearchHit
from knowledge.search.index import SearchIndex
from knowledge.sql import IN_JSON_ARRAY
from memory.recall.dates import TimestampRange
from memory.recall.indexer import get_message_namespace, get_sentence_namespace
from memory.recall.ranking import (
    Candidate,
    SearchMatches,
    build_prefix_hit,
    filter_recallable,
    find_named_speakers,
    rank_messages,
    rank_sentences,
    strip_speaker_names,
)
from memory.recall.selector import SNIPPET_CHARS
from memory.store import Store

CANDIDATE_POOL_SIZE = 80  # A query retrieves this many chunks and half as many sentences.
UPDATE_POOL_SIZE = 10  # The search for updates to the top message retrieves this many chunks.
MIN_SCORE_RATIO = 0.2  # A message below this fraction of the top score is noise.
MIN_UPDATE_SCORE_RATIO = 0.15  # The same threshold, for a later message that updates the top message.
SAME_TOPIC_SCORE_RATIO = 0.6  # A message above this fraction of the top score has the same topic as the top message.
MAX_PERIOD_MESSAGE_COUNT = 2000
RECENT_MESSAGE_COUNT = 200  # Speaker names are collected from this many user messages per agent.
PERIOD_BUCKET_COUNT = 8  # A period's messages are sampled evenly from this many consecutive buckets.
PERIOD_INTERLEAVE_RATIO = 3  # A period query returns this many of the period's messages per general match.


@dataclass(frozen=True)
class MessageRetriever:
    """Searches the messages between `tenant` and `agents`, except for `excluded_ids`."""

    store: Store
    search_index: SearchIndex
    tenant: str
    agents: Sequence[str | None]  # None selects the tenant's memos.
    excluded_ids: Set[int]

    async def correct_spelling(self, query: str) -> str:
        return await self.search_index.correct_spelling(self._namespaces, query, self._excluded_keys)

    def prefetch_embeddings(self, match_queries: Sequence[str], sentence_queries: Sequence[str]) -> None:
        """Start embedding the queries of upcoming calls to `find_matches` and `search_sentences`."""
        stripped_queries = (strip_speaker_names(query, self._recent_speakers) for query in match_queries)
        self.search_index.prefetch_embeddings(self._namespaces, [*match_queries, *stripped_queries, *sentence_queries])

    async def find_matches(
        self, query: str, period_message_ids: Sequence[int] = (), pool_size: int = CANDIDATE_POOL_SIZE
    ) -> SearchMatches:
        """Search chunks and sentences. An additional search adds the best chunks among `period_message_ids`."""
        searches = [
            self._search_chunks(query, pool_size),
            self.search_sentences(strip_speaker_names(query, self._recent_speakers), pool_size // 2),
        ]
        if period_message_ids:
            searches.append(self._search_chunks(query, pool_size // 2, keys=list(map(str, period_message_ids))))
        chunk_hits, sentence_hits, *period_hit_lists = await asyncio.gather(*searches)
        named_speakers = find_named_speakers(query, chunk_hits)
        return SearchMatches([*chunk_hits, *chain(*period_hit_lists)], sentence_hits, named_speakers)

    async def search_sentences(self, query: str, limit: int) -> list[SearchHit]:
        namespaces = [get_sentence_namespace(self.tenant, agent) for agent in self.agents if agent]
        return await self.search_index.search_chunks(
            namespaces, query, limit, excluded_keys=self._excluded_keys, penalize_typical=True
        )

    def rank_matches(
        self, matches: SearchMatches, time_range: TimestampRange | None, period_only: bool = False
    ) -> list[Candidate]:
        """Return the messages for `matches`, best first. `time_range` is a boost, or with `period_only` a filter."""
        boosted_range = None if period_only else time_range
        candidates = rank_messages(self.store, self.tenant, matches, self.excluded_ids, boosted_range)
        if time_range and period_only:
            candidates = _filter_by_time_range(candidates, time_range)
        return [candidate for candidate in candidates if candidate.score >= MIN_SCORE_RATIO * candidates[0].score]

    def rank_sentences(self, matches: SearchMatches, min_evidence: float) -> list[Candidate]:
        return rank_sentences(self.store, self.tenant, matches, self.excluded_ids, min_evidence)

    def list_message_ids_in_period(
        self, time_range: TimestampRange, roles: Sequence[str] = ("user", "assistant")
    ) -> list[int]:
        """Return the ids, oldest first. A group message is listed once, although each agent stores a copy."""
        sql = f"""SELECT min(id) FROM messages WHERE audience = ? AND agent {IN_JSON_ARRAY}
                  AND created >= ? AND created < ? AND role {IN_JSON_ARRAY} AND searchable AND text != ''
                  GROUP BY created, speaker, text ORDER BY created, 1"""
        agents = [agent for agent in self.agents if agent]
        message_ids = self.store.db.fetch_column(sql, self.tenant, agents, *time_range, list(roles))
        return [message_id for message_id in message_ids if message_id not in self.excluded_ids]

    def select_period_candidates(self, candidates: list[Candidate], time_range: TimestampRange) -> list[Candidate]:
        """Return the period's on-topic candidates, then a sample of its user messages, then one of its replies."""
        period_candidates = [
            candidate
            for candidate in _filter_by_time_range(candidates, time_range)
            if candidate.score >= SAME_TOPIC_SCORE_RATIO * candidates[0].score
        ]
        for role in ("user", "assistant"):
            period_candidates += self._sample_evenly(self.list_message_ids_in_period(time_range, [role]))
        return period_candidates

    async def add_later_updates(self, candidates: list[Candidate]) -> list[Candidate]:
        """Insert the messages that may update the top candidate directly after it.

        An update to a fact can rank below many repetitions of the old fact, or share terms with the old fact only.
        """
        if not candidates:
            return []
        best_match = max(candidates, key=lambda candidate: candidate.hit.score)
        min_hit_score = SAME_TOPIC_SCORE_RATIO * best_match.hit.score
        on_topic_candidates = [candidate for candidate in candidates if candidate.hit.score >= min_hit_score]
        newest_on_topic = max(
            [best_match, *on_topic_candidates],
            key=lambda candidate: (
                candidate.message.role == "user",
                candidate.message.created_at,
                candidate.message.id,
            ),
        )
        updates = await self._find_updates(candidates[0])
        return [candidates[0], newest_on_topic, *updates[:1], *candidates[1:]]

    async def _find_updates(self, original: Candidate) -> list[Candidate]:
        """Return the later user messages that share terms with `original`, best first."""
        hits = await self._search_chunks(original.hit.text, UPDATE_POOL_SIZE, use_vectors=False)
        hits_by_id = {int(hit.key): hit for hit in hits}
        min_score = MIN_UPDATE_SCORE_RATIO * max((hit.score for hit in hits_by_id.values()), default=0)
        messages = filter_recallable(self.store.messages.get_many(self.tenant, hits_by_id), self.excluded_ids)
        updates = [
            Candidate(message, hits_by_id[message.id], 0)
            for message in messages
            if message.role == "user"
            and message.created_at >= original.message.created_at
            and message.id != original.message.id
            and hits_by_id[message.id].score >= min_score
        ]
        return sorted(updates, key=lambda candidate: -candidate.hit.score)

    def _sample_evenly(self, message_ids: list[int]) -> list[Candidate]:
        """Divide the messages into consecutive buckets, and take from the buckets round-robin, longest first."""
        stride = len(message_ids) // CANDIDATE_POOL_SIZE + 1
        messages = self.store.messages.get_many(self.tenant, message_ids[::stride])
        bucket_size = len(messages) // PERIOD_BUCKET_COUNT + 1
        buckets = [
            sorted(bucket, key=lambda message: -min(len(message.text), SNIPPET_CHARS))
            for bucket in batched(messages, bucket_size, strict=False)
        ]
        round_robin = chain.from_iterable(zip_longest(*buckets))
        return [Candidate(message, build_prefix_hit(message), 0) for message in round_robin if message]

    async def _search_chunks(
        self, query: str, limit: int, keys: list[str] | None = None, use_vectors: bool = True
    ) -> list[SearchHit]:
        return await self.search_index.search_chunks(
            self._namespaces,
            query,
            limit,
            keys=keys,
            excluded_keys=self._excluded_keys,
            use_vectors=use_vectors,
            penalize_typical=True,
        )

    @cached_property
    def _recent_speakers(self) -> set[str]:
        sql = """SELECT speaker FROM messages WHERE audience = ? AND agent = ? AND role = 'user'
                 ORDER BY created DESC LIMIT ?"""
        return {
            speaker
            for agent in self.agents
            for speaker in self.store.db.fetch_column(sql, self.tenant, agent, RECENT_MESSAGE_COUNT)
        }

    @property
    def _namespaces(self) -> list[str]:
        return [get_message_namespace(self.tenant, agent) for agent in self.agents]

    @cached_property
    def _excluded_keys(self) -> list[str]:
        return [str(message_id) for message_id in self.excluded_ids]


def _filter_by_time_range(candidates: list[Candidate], time_range: TimestampRange) -> list[Candidate]:
    start, end = time_range
    return [candidate for candidate in candidates if start <= candidate.message.created_at < end]
