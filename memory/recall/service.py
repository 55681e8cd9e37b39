"""Retrieves verbatim excerpts of messages that are no longer in context. It runs on every turn, so it calls no LLM."""

import asyncio
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence, Set
from contextlib import closing
from dataclasses import replace
from datetime import datetime
from zoneinfo import ZoneInfo

from knowledge.search.evidence import STRONG_EVIDENCE, WEAK_EVIDENCE
from knowledge.search.index import SearchIndex
from knowledge.search.terms import iter_word_spans, normalize_word
from memory.recall.dates import DateRange, to_timestamp_range
from memory.recall.indexer import (
    MessageIndexer,
    SentenceIndexer,
    get_namespace_agent,
    list_message_namespaces,
    run_indexers,
)
from memory.recall.intent import is_question
from memory.recall.policy import RecallPolicy, detect_period
from memory.recall.ranking import Candidate, is_user_statement
from memory.recall.retriever import (
    CANDIDATE_POOL_SIZE,
    PERIOD_INTERLEAVE_RATIO,
    SAME_TOPIC_SCORE_RATIO,
    MessageRetriever,
)
from memory.recall.selector import (
    RecallBudget,
    RecalledMessage,
    RecallResult,
    deduplicate_sentences,
    drop_abandoned_duplicates,
    insert_latest_edits,
    interleave_candidates,
)
from memory.repositories.messages import StoredMessage, get_last_questions
from memory.store import Store

OVERFETCH_FACTOR = 3  # A filter is given this many times its result limit as input.


class RecallService:
    """Retrieves a tenant's past messages, automatically for a turn or for an explicit search."""

    def __init__(self, store: Store, search_index: SearchIndex, default_timezone: ZoneInfo) -> None:
        self._store = store
        self._search_index = search_index
        self._default_timezone = default_timezone
        self._indexers = (MessageIndexer(store, search_index), SentenceIndexer(store, search_index))

    async def run(self) -> None:
        """Index new messages until cancelled."""
        await run_indexers(self._store, self._indexers)

    async def preload_resources(self) -> None:
        """Load the word frequency lists and compile the date patterns, so that the first turn does not wait."""
        await self._search_index.warm_up()
        await asyncio.to_thread(detect_period, "first search", datetime.now(self._default_timezone))

    async def index_pending(self, on_progress: Callable[[int, int], None] | None = None) -> None:
        for indexer in self._indexers:
            await indexer.index_pending(on_progress)

    def remove_from_index(self, messages: Iterable[StoredMessage]) -> None:
        keys_by_namespace = defaultdict(list)
        for message in messages:
            agent = get_namespace_agent(message.role, message.agent, message.metadata.described_message_id)
            for namespace in list_message_namespaces(message.tenant, agent):
                keys_by_namespace[namespace].append(str(message.id))
        for namespace, keys in keys_by_namespace.items():
            self._search_index.remove_chunks(namespace, keys)

    async def recall_for_turn(
        self,
        tenant: str,
        agent: str,
        query: str,
        *,
        recent_texts: Sequence[str],
        excluded_ids: Set[int],
        budget: RecallBudget,
    ) -> RecallResult:
        """Return the past messages to inject for `query`.

        `recent_texts` are the messages that precede it, and `excluded_ids` are the messages already in context.
        """
        if await self._search_index.is_small_talk(query):
            return RecallResult()
        abandoned_ids = self._store.db.fetch_column("SELECT id FROM messages WHERE audience = ? AND abandoned", tenant)
        retriever = self._create_retriever(tenant, agent, {*excluded_ids, *abandoned_ids})
        policy = RecallPolicy(retriever, self.get_local_time(tenant))
        return await policy.recall_messages(query, recent_texts, budget)

    async def is_label_only(self, caption: str) -> bool:
        """Return whether `caption` only labels its attachment, as "March" or "keep this" does, and needs no recall."""
        return not is_question(caption) and await self._search_index.compute_information_content(caption) < 1

    def has_only_messages(self, tenant: str, agent: str, message_ids: Set[int]) -> bool:
        """Return whether `message_ids` contains every searchable message, in which case a search can be skipped."""
        sql = "SELECT id FROM messages WHERE audience = ? AND agent = ? AND searchable ORDER BY created"
        with closing(self._store.db.execute(sql, tenant, agent)) as rows:
            return all(row[0] in message_ids for row in rows)

    def get_message_ids_after(self, conversation_id: int, message_id: int) -> set[int]:
        sql = "SELECT id FROM messages WHERE conversation = ? AND id > ?"
        return set(self._store.db.fetch_column(sql, conversation_id, message_id))

    async def search_messages(
        self,
        tenant: str,
        query: str,
        *,
        agent: str | None = None,
        limit: int = 10,
        date_range: DateRange | None = None,
        excluded_ids: Set[int] = frozenset(),
    ) -> list[RecalledMessage]:
        """Return up to `limit` messages, best first, including those on abandoned branches.

        If `agent` is None, the search covers all of the tenant's agents and its memos.
        """
        retriever = self._create_retriever(tenant, agent, excluded_ids)
        candidates = await self._find_candidates(retriever, query, date_range, max(CANDIDATE_POOL_SIZE, limit))
        has_evidence = any(candidate.evidence >= WEAK_EVIDENCE for candidate in candidates)
        is_relevant = has_evidence or self._is_period_query(tenant, query)
        results = self._deduplicate_candidates(retriever, candidates, limit)
        return [replace(result, is_low_relevance=not is_relevant) for result in results]

    async def search_top_messages(self, tenant: str, query: str, limit: int) -> list[RecalledMessage]:
        """Return up to `limit` messages for display to a user, best first.

        Omit results that are far weaker than the best one, and replies and questions that add no information.
        """
        retriever = self._create_retriever(tenant, None, set())
        candidates = await self._find_candidates(retriever, query, None, CANDIDATE_POOL_SIZE)
        min_evidence = 0.0
        if not self._is_period_query(tenant, query):
            max_evidence = max((candidate.evidence for candidate in candidates), default=0)
            min_evidence = max(WEAK_EVIDENCE, SAME_TOPIC_SCORE_RATIO * max_evidence)
        candidates = [candidate for candidate in candidates if candidate.evidence >= min_evidence]
        results = self._deduplicate_candidates(retriever, candidates, OVERFETCH_FACTOR * limit)
        informative_results = await self._filter_informative(results, query)
        return informative_results[:limit]

    def list_message_ids_in_period(self, tenant: str, date_range: DateRange, excluded_ids: Set[int]) -> list[int]:
        """Return the ids of the messages in `date_range` with any agent, oldest first."""
        retriever = self._create_retriever(tenant, None, excluded_ids)
        time_range = to_timestamp_range(date_range, self.get_local_time(tenant).tzinfo)
        return retriever.list_message_ids_in_period(time_range)

    def get_turn_message_ids(self, tenant: str, message_id: int) -> set[int]:
        """Return the ids of the turn up to `message_id`, including every other occurrence of its question.

        In a group, each agent stores a copy of the question. A delegated question also includes the delegating turn.
        """
        repository = self._store.messages
        questions = get_last_questions(repository.iter_branch_reversed(tenant, message_id))
        if not questions:
            return set()
        turn_message_ids = set(repository.list_branch_ids(message_id, questions[0].id - 1))
        for question in questions:
            turn_message_ids |= {question.edited_message_id, *repository.list_copy_ids(question)}
            if question.is_searchable:
                continue
            for edge in self._store.provenance.list_sources("messages", [question.id]):
                if edge.source.table == "messages" and edge.source.id < question.id:
                    turn_message_ids |= self.get_turn_message_ids(tenant, edge.source.id)
        return turn_message_ids

    def get_local_time(self, tenant: str) -> datetime:
        timezone = self._store.timezones.get(tenant, self._default_timezone)
        return datetime.fromtimestamp(self._store.clock(), timezone)

    def _is_period_query(self, tenant: str, query: str) -> bool:
        _, is_period_query = detect_period(query, self.get_local_time(tenant))
        return is_period_query

    def _create_retriever(self, tenant: str, agent: str | None, excluded_ids: Set[int]) -> MessageRetriever:
        for indexer in self._indexers:
            indexer.index_next_batch()  # The background task may not have indexed the newest messages yet.
        agents: Sequence[str | None] = [agent] if agent else [None, *self._list_agents(tenant)]
        return MessageRetriever(self._store, self._search_index, tenant, agents, excluded_ids)

    def _list_agents(self, tenant: str) -> list[str]:
        return sorted({conversation.agent for conversation in self._store.conversations.list_for_tenant(tenant)})

    async def _find_candidates(
        self, retriever: MessageRetriever, query: str, date_range: DateRange | None, pool_size: int
    ) -> list[Candidate]:
        """Return the ranked candidates. `date_range` is a filter, whereas a period in `query` is only a boost."""
        query = await retriever.correct_spelling(query)
        now = self.get_local_time(retriever.tenant)
        period, is_period_query = (None, False) if date_range else detect_period(query, now)
        effective_range = period.date_range if period else date_range
        time_range = to_timestamp_range(effective_range, now.tzinfo) if effective_range else None
        period_message_ids = []
        if time_range:
            period_message_ids = retriever.list_message_ids_in_period(time_range, ("user", "assistant", "tool"))
        matches = await retriever.find_matches(query, period_message_ids, pool_size)
        candidates = retriever.rank_matches(matches, time_range, period_only=bool(date_range))
        has_strong_evidence = any(candidate.evidence >= STRONG_EVIDENCE for candidate in candidates)
        if time_range and is_period_query and not has_strong_evidence:
            period_candidates = retriever.select_period_candidates(candidates, time_range)
            return interleave_candidates(period_candidates, candidates, PERIOD_INTERLEAVE_RATIO)
        return candidates

    def _deduplicate_candidates(
        self, retriever: MessageRetriever, candidates: list[Candidate], limit: int
    ) -> list[RecalledMessage]:
        """Return up to `limit` results that repeat neither a message nor its content, with latest edits inserted."""
        candidates = drop_abandoned_duplicates(candidates)[: OVERFETCH_FACTOR * limit]
        results: list[RecalledMessage] = []
        for candidate in insert_latest_edits(self._store.messages, candidates, retriever.excluded_ids):
            recalled = RecalledMessage(candidate.message, candidate.hit.text)
            if (
                len(results) < limit
                and deduplicate_sentences(recalled, results)
                and all(candidate.message.id != result.message.id for result in results)
            ):
                results.append(recalled)
        covered_conversation_ids = {
            result.message.conversation_id for result in results if not _is_title_only(result.message)
        }
        return [
            result
            for result in results
            if not (_is_title_only(result.message) and result.message.conversation_id in covered_conversation_ids)
        ]

    async def _filter_informative(self, results: list[RecalledMessage], query: str) -> list[RecalledMessage]:
        """Keep user statements, and other results that add the weight of one rare word. Keep at least one result."""
        informative_results: list[RecalledMessage] = []
        seen_words = _extract_words(query)
        statements_first = sorted(results, key=lambda result: not is_user_statement(result.message, result.text))
        for result in statements_first:
            new_words = _extract_words(result.text) - seen_words
            if (
                is_user_statement(result.message, result.text)
                or not informative_results
                or await self._search_index.compute_information_content(" ".join(new_words)) >= 1
            ):
                informative_results.append(result)
                seen_words |= new_words
        return [result for result in results if result in informative_results]


def _is_title_only(message: StoredMessage) -> bool:
    """Return whether `message` is a summary that only repeats a conversation's title, as an import's summary may.

    Such a result locates a conversation, but is redundant next to a message from that conversation.
    """
    return message.metadata.is_summary_copy and message.speaker.endswith(f"“{message.text}”")


def _extract_words(text: str) -> set[str]:
    return {normalize_word(word) for _, _, word in iter_word_spans(text)}
