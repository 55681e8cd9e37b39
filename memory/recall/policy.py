"""Decides how much to recall for a message: a few sentences on weak evidence, and whole chunks on strong evidence."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from datetime import datetime

from knowledge.search.evidence import CONCLUSIVE_EVIDENCE, STRONG_EVIDENCE, WEAK_EVIDENCE
from knowledge.search.sentences import extract_subqueries, split_sentences
from memory.recall import intent
from memory.recall.dates import Period, parse_period, to_timestamp_range
from memory.recall.ranking import Candidate, SearchMatches, find_replies
from memory.recall.retriever import (
    CANDIDATE_POOL_SIZE,
    MAX_PERIOD_MESSAGE_COUNT,
    PERIOD_INTERLEAVE_RATIO,
    MessageRetriever,
)
from memory.recall.selector import (
    RecallBudget,
    RecallResult,
    ResultSelector,
    insert_latest_edits,
    interleave_candidates,
)

WEAK_EVIDENCE_SENTENCE_COUNT = 3
FIRST_PERSON_MULTIPLIER = 4  # A first-person lookup gets this many times the sentences and tokens of weak evidence.
IMPLICIT_RECALL_BUDGET_RATIO = 1 / 3  # This applies to a topic or period that the message may only be mentioning.
FOLLOW_UP_CONTEXT_MESSAGE_COUNT = 2
FOLLOW_UP_CONTEXT_CHARS = 200  # The limit applies to each context message.


@dataclass
class RecallPolicy:
    """Collects candidates for one message and its subqueries, and selects those that fit the budget."""

    retriever: MessageRetriever
    now: datetime
    _chunk_candidates: list[Candidate] = field(default_factory=list)
    _chunk_budget_ratio: float = 0.0  # The fraction of the budget that `_chunk_candidates` may use.
    _first_person_sentences: list[Candidate] = field(default_factory=list)  # The results of first-person lookups.
    _general_sentences: list[Candidate] = field(default_factory=list)  # The results of all other queries.
    _subquery_answers: list[Candidate] = field(default_factory=list)  # The top sentence of each question subquery.
    _period_result: RecallResult = field(default_factory=RecallResult)  # The queried period, without messages.

    async def recall_messages(self, text: str, recent_texts: Sequence[str], budget: RecallBudget) -> RecallResult:
        """Return the past messages to inject for `text`. `recent_texts` are the messages that precede it."""
        text = await self.retriever.correct_spelling(text)
        subqueries = extract_subqueries(text)
        is_history_query = any(map(intent.is_history_query, subqueries or [text]))
        search_full_text = await self._is_informative(text) or detect_period(text, self.now)[1]
        history_subqueries = [subquery for subquery in subqueries if intent.is_history_query(subquery)]
        other_subqueries = [
            subquery
            for subquery in subqueries
            if subquery not in history_subqueries and await self._is_informative(subquery)
        ]
        chunk_queries = [text, *history_subqueries] if search_full_text else history_subqueries
        self.retriever.prefetch_embeddings(chunk_queries, other_subqueries)
        if search_full_text:
            await self._collect_candidates(text, is_history_query)
        for subquery in subqueries:
            if subquery in history_subqueries:
                await self._collect_candidates(subquery, is_history_query=True)
            elif subquery in other_subqueries:
                await self._collect_subquery_sentences(subquery)
        if recent_texts and await self._is_follow_up(text):
            context_texts = recent_texts[-FOLLOW_UP_CONTEXT_MESSAGE_COUNT:]
            context_lines = [context_text[:FOLLOW_UP_CONTEXT_CHARS] for context_text in context_texts]
            await self._collect_candidates("\n".join([*context_lines, text]), is_history_query, parse_dates=False)
        return self._select_result(budget, include_replies=intent.is_past_tense_lookup(text))

    async def _is_informative(self, text: str) -> bool:
        """Return whether `text` is worth a search, unlike "go on".

        A question qualifies even if it has only common words, as "Where do I live?" does.
        """
        search_index = self.retriever.search_index
        if await search_index.is_small_talk(text):
            return False
        if intent.is_question(text):
            return True
        return await search_index.compute_information_content(text) >= intent.MIN_INFORMATION_CONTENT

    async def _is_follow_up(self, text: str) -> bool:
        information_content = await self.retriever.search_index.compute_information_content(text)
        return intent.is_follow_up(text, information_content)

    async def _collect_candidates(self, query: str, is_history_query: bool, parse_dates: bool = True) -> None:
        """Search chunks and sentences for `query`, and add the results to the collected candidates."""
        retriever = self.retriever
        period, is_period_query = detect_period(query, self.now) if parse_dates else (None, False)
        time_range = to_timestamp_range(period.date_range, self.now.tzinfo) if period else None
        period_message_ids = retriever.list_message_ids_in_period(time_range) if time_range else []
        matches = await retriever.find_matches(query, period_message_ids[-MAX_PERIOD_MESSAGE_COUNT:])
        has_strong_evidence = matches.evidence >= STRONG_EVIDENCE
        budget_ratio = _compute_budget_ratio(query, matches, is_history_query)
        if is_period_query and not period_message_ids and not has_strong_evidence and not matches.named_speakers:
            budget_ratio = 0  # The period is empty, and the model would mistake other messages for the answer.
        candidates = retriever.rank_matches(matches, time_range) if budget_ratio else []
        self._collect_sentences(query, matches)
        if period and time_range and period_message_ids and is_period_query:
            # A strongly matching topic may have been discussed outside the period, so both lists get equal priority.
            interleave_ratio = 1 if has_strong_evidence else PERIOD_INTERLEAVE_RATIO
            period_candidates = retriever.select_period_candidates(candidates, time_range)
            candidates = interleave_candidates(period_candidates, candidates, interleave_ratio)
            min_budget_ratio = 1 if intent.is_personal(period.remaining_text) else IMPLICIT_RECALL_BUDGET_RATIO
            budget_ratio = max(budget_ratio, min_budget_ratio)
            self._period_result = RecallResult((), period.date_range, len(period_message_ids))
        else:
            candidates = await retriever.add_later_updates(candidates)
        self._chunk_candidates = interleave_candidates(candidates, self._chunk_candidates)
        self._chunk_budget_ratio = max(budget_ratio, self._chunk_budget_ratio)

    async def _collect_subquery_sentences(self, subquery: str) -> None:
        sentence_hits = await self.retriever.search_sentences(subquery, CANDIDATE_POOL_SIZE // 4)
        candidates = self._collect_sentences(subquery, SearchMatches([], sentence_hits))
        if intent.is_question(subquery):
            self._subquery_answers += candidates[:1]

    def _collect_sentences(self, query: str, matches: SearchMatches) -> list[Candidate]:
        """Rank the sentences in `matches`, add them to the collected sentences, and return them."""
        if intent.is_first_person_lookup(query):
            candidates = self.retriever.rank_sentences(matches, WEAK_EVIDENCE / 2)
            self._first_person_sentences = interleave_candidates(self._first_person_sentences, candidates)
        else:
            candidates = self.retriever.rank_sentences(matches, WEAK_EVIDENCE)
            self._general_sentences += candidates
            self._general_sentences.sort(key=lambda candidate: -candidate.score)
        return candidates

    def _select_result(self, budget: RecallBudget, include_replies: bool) -> RecallResult:
        """Fill `budget` with chunks, then sentences, and then replies if `include_replies` is set."""
        multiplier = FIRST_PERSON_MULTIPLIER if self._first_person_sentences else 1
        sentence_count = WEAK_EVIDENCE_SENTENCE_COUNT * multiplier
        sentences = self._merge_sentences(limit=3 * sentence_count)
        reserved_tokens = max(budget.max_tokens - budget.weak_evidence_tokens, 0) / 8 if sentences else 0
        chunk_token_limit = self._chunk_budget_ratio * (budget.max_tokens - reserved_tokens)
        selector = ResultSelector(budget, self._period_result)
        selector.select_chunks(self._insert_latest_edits(self._chunk_candidates), chunk_token_limit)

        covered_sentences = [
            sentence
            for sentence in sentences[:sentence_count]
            if any(sentence.hit.text in recalled.text for recalled in selector.recalled_messages)
        ]
        remaining_sentences = [sentence for sentence in sentences if sentence not in covered_sentences]
        token_limit = selector.token_count + budget.weak_evidence_tokens * multiplier
        selector.select_sentences(
            self._insert_latest_edits(remaining_sentences), sentence_count - len(covered_sentences), token_limit
        )

        if include_replies:  # Replies are selected last, so that they displace no fact.
            selected_ids = {recalled.message.id for recalled in selector.recalled_messages}
            selected_sentences = [sentence for sentence in sentences if sentence.message.id in selected_ids]
            replies = find_replies(self.retriever.store, selected_sentences, self.retriever.excluded_ids | selected_ids)
            selector.select_sentences(replies, sentence_count // 2, token_limit)
        return selector.build_result(selector.recalled_messages)

    def _merge_sentences(self, limit: int) -> list[Candidate]:
        """Return up to `limit` distinct sentences by priority. A period query keeps only those with strong evidence."""
        interleaved_sentences = interleave_candidates(
            self._first_person_sentences, self._general_sentences, FIRST_PERSON_MULTIPLIER
        )
        distinct_sentences = {
            (sentence.message.id, sentence.hit.text): sentence
            for sentence in (*self._subquery_answers, *interleaved_sentences)
        }
        sentences = list(distinct_sentences.values())[:limit]
        if self._period_result.date_range:
            return [sentence for sentence in sentences if sentence.evidence >= STRONG_EVIDENCE]
        return sentences

    def _insert_latest_edits(self, candidates: list[Candidate]) -> Iterator[Candidate]:
        return insert_latest_edits(self.retriever.store.messages, candidates, self.retriever.excluded_ids)


def detect_period(text: str, now: datetime) -> tuple[Period | None, bool]:
    """Return the period that `text` mentions, if any, and whether `text` asks about that period."""
    parsed_periods = (parse_period(sentence, now.date()) for sentence in split_sentences(text))
    periods = [period for period in parsed_periods if period]
    for period in periods:
        if intent.is_period_query(period):
            return period, True
    return next(iter(periods), None), False


def _compute_budget_ratio(query: str, matches: SearchMatches, is_history_query: bool) -> float:
    """Return the fraction of the token budget that the matching chunks may use."""
    is_explicit_recall = is_history_query or (matches.named_speakers and intent.is_lookup(query))
    if matches.evidence >= WEAK_EVIDENCE and is_explicit_recall:
        return 1
    confidence = (matches.evidence - STRONG_EVIDENCE) / (CONCLUSIVE_EVIDENCE - STRONG_EVIDENCE)
    max_ratio = 1 if intent.is_factual_query(query) else IMPLICIT_RECALL_BUDGET_RATIO
    return min(max(confidence, 0), 1) * max_ratio
