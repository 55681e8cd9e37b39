"""Turns search hits into ranked messages, using conversation structure: message order, speakers and dates."""

import math
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence, Set
from dataclasses import dataclass, replace

from knowledge.search.chunk import SearchHit
from knowledge.search.sentences import QUESTION_MARK_PATTERN, expand_to_adjacent_sentences
from knowledge.search.terms import iter_term_spans
from memory.recall.dates import TimestampRange
from memory.recall.indexer import MAX_CHUNK_CHARS
from memory.repositories.messages import StoredMessage
from memory.store import Store

# An answer rarely repeats the terms of its question, so a message propagates these fractions of its score to its
# neighbors, nearest first. `ANSWER_WEIGHTS` replaces `FOLLOWING_WEIGHTS` after a question.
PRECEDING_WEIGHTS = (0.3, 0.2, 0.1)
FOLLOWING_WEIGHTS = (0.2, 0.2, 0.1)
ANSWER_WEIGHTS = (0.7, 0.2, 0.1)
MAX_PROPAGATION_SOURCE_COUNT = 20  # Only this many top messages propagate their scores.
QUESTION_SUFFIX_CHARS = 80  # A message counts as a question if a suffix of this length contains a question mark.
SPEAKER_SCAN_CHARS = 200  # Speaker names are matched in this many characters at each end of a query.
NAMED_SPEAKER_BOOST = 2.2
PERIOD_BOOST = 0.5
PERIOD_GRACE_SECONDS = 3 * 86400  # Users often report an event a few days after it happened.
USER_MESSAGE_BOOST = 1.6  # Facts originate in user messages. Replies and tool results only repeat them.
BASELINE_SCORE_RATIO = 0.8  # This fraction of the lowest hit's score estimates the score of an unrelated message.
SENTENCE_SCORE_WEIGHT = 0.5  # A message's best sentence score is added to its best chunk score with this weight.
NON_STATEMENT_WEIGHT = 0.8  # The weight of a question or a reply, relative to a user's statement.
SHORT_MESSAGE_CHARS = 200  # A shorter message rarely contains a fact.
SHORT_MESSAGE_PENALTY = 0.15
LONG_MESSAGE_PENALTY = 0.1  # A message with many chunks has more chances of a spurious match.

NEIGHBORS_SQL = """SELECT id FROM messages WHERE conversation = ? AND id {} ? AND role IN ('user', 'assistant')
             AND text != '' AND abandoned = ? ORDER BY id {} LIMIT 3"""
PRECEDING_NEIGHBORS_SQL = NEIGHBORS_SQL.format("<", "DESC")
FOLLOWING_NEIGHBORS_SQL = NEIGHBORS_SQL.format(">", "ASC")


@dataclass(frozen=True)
class Candidate:
    """A message that may be recalled."""

    message: StoredMessage
    hit: SearchHit  # The message's best chunk, or its prefix if it was selected as a neighbor or by date.
    score: float
    evidence: float = 0.0


@dataclass(frozen=True)
class SearchMatches:
    """The search hits for one query."""

    chunk_hits: list[SearchHit]
    sentence_hits: list[SearchHit]
    named_speakers: Set[str] = frozenset()  # The speakers whose names occur in the query.

    @property
    def evidence(self) -> float:
        """The highest evidence of any hit."""
        return max((hit.evidence for hit in (*self.chunk_hits, *self.sentence_hits)), default=0)


def rank_messages(
    store: Store, tenant: str, matches: SearchMatches, excluded_ids: Set[int], time_range: TimestampRange | None
) -> list[Candidate]:
    """Return the matching messages and their neighbors, best first. Messages in `time_range` are boosted."""
    chunk_hits = _get_best_hit_by_message(matches.chunk_hits)
    sentence_hits = _get_best_hit_by_message(matches.sentence_hits)
    messages = filter_recallable(store.messages.get_many(tenant, chunk_hits | sentence_hits), excluded_ids)
    chunk_scores = _compute_scores_above_baseline(matches.chunk_hits)
    sentence_scores = _compute_scores_above_baseline(matches.sentence_hits)
    direct_scores = {
        message.id: chunk_scores[message.id] + SENTENCE_SCORE_WEIGHT * sentence_scores[message.id]
        for message in messages
    }
    max_direct_score = max(direct_scores.values(), default=0)
    evidence_by_id: dict[int, float] = defaultdict(float)
    for hit in (*matches.chunk_hits, *matches.sentence_hits):
        message_id = int(hit.key)
        evidence_by_id[message_id] = max(hit.evidence, evidence_by_id[message_id])
    scores, questions_by_answer_id = _propagate_scores(store, messages, direct_scores)
    neighbor_ids = scores.keys() - direct_scores.keys()
    messages += filter_recallable(store.messages.get_many(tenant, neighbor_ids), excluded_ids)

    def compute_score(message: StoredMessage) -> float:
        score = scores[message.id]
        if time_range and time_range[0] <= message.created_at < time_range[1] + PERIOD_GRACE_SECONDS:
            period_weight = 1 if message.created_at < time_range[1] else 0.5
            score += PERIOD_BOOST * max_direct_score * period_weight
        speaker_boost = NAMED_SPEAKER_BOOST if message.speaker in matches.named_speakers else 1
        role_boost = USER_MESSAGE_BOOST if message.role == "user" else 1
        score *= speaker_boost * role_boost
        score /= 1 + LONG_MESSAGE_PENALTY * math.log(max(len(message.text) / MAX_CHUNK_CHARS, 1))
        return score * math.pow(min(len(message.text) / SHORT_MESSAGE_CHARS, 1), SHORT_MESSAGE_PENALTY)

    def compute_message_evidence(message: StoredMessage) -> float:
        """Return the message's own evidence, or a fraction of that of the question it answers if that is higher."""
        evidence = evidence_by_id[message.id]
        question = questions_by_answer_id.get(message.id)
        if not question or (question.role, question.speaker) == (message.role, message.speaker):
            return evidence
        if question.id in sentence_hits and is_user_statement(question, sentence_hits[question.id].text):
            return evidence  # The reply to "I have a bad knee. How do I merge PDFs?" is not about knees.
        return max(evidence, ANSWER_WEIGHTS[0] * evidence_by_id[question.id])

    candidates = [
        Candidate(
            message,
            _select_display_hit(message, chunk_hits.get(message.id), sentence_hits.get(message.id)),
            compute_score(message),
            compute_message_evidence(message),
        )
        for message in messages
    ]
    return _sort_by_score(candidates)


def rank_sentences(
    store: Store, tenant: str, matches: SearchMatches, excluded_ids: Set[int], min_evidence: float
) -> list[Candidate]:
    """Return the sentences with at least `min_evidence`, best first.

    A message without a sentence hit contributes its chunk hits. Of a speaker's identical sentences, the newest is kept.
    """
    sentence_keys = {hit.key for hit in matches.sentence_hits}
    fallback_hits = [hit for hit in matches.chunk_hits if hit.key not in sentence_keys]
    hits = [hit for hit in (*matches.sentence_hits, *fallback_hits) if hit.evidence >= min_evidence]
    messages = filter_recallable(store.messages.get_many(tenant, {int(hit.key) for hit in hits}), excluded_ids)
    messages_by_key = {str(message.id): message for message in messages}
    candidates = []
    for hit in hits:
        if message := messages_by_key.get(hit.key):
            weight = 1 if is_user_statement(message, hit.text) else NON_STATEMENT_WEIGHT
            evidence = hit.evidence * weight
            if evidence >= min_evidence:
                candidates.append(Candidate(message, hit, hit.semantic_score * weight, evidence))
    candidates.sort(key=lambda candidate: candidate.message.created_at)
    newest_candidates = {(candidate.message.speaker, candidate.hit.text): candidate for candidate in candidates}
    return _sort_by_score(newest_candidates.values())


def find_replies(store: Store, candidates: Iterable[Candidate], excluded_ids: Set[int]) -> Iterator[Candidate]:
    """Yield the assistant's reply to each candidate sentence that is a user's question."""
    for candidate in candidates:
        question = candidate.message
        if question.role != "user" or is_user_statement(question, candidate.hit.text):
            continue
        following_ids = _fetch_neighbor_ids(store, question, FOLLOWING_NEIGHBORS_SQL)
        for message in filter_recallable(store.messages.get_many(question.tenant, following_ids[:1]), excluded_ids):
            if message.role == "assistant":
                yield Candidate(message, build_prefix_hit(message), candidate.score)


def is_user_statement(message: StoredMessage, excerpt: str) -> bool:
    """Return whether `excerpt` is a statement in a user message or a memo. Questions and replies rarely add a fact."""
    return message.role in ("user", "memo") and not QUESTION_MARK_PATTERN.match(excerpt[-1:])


def find_named_speakers(query: str, hits: Sequence[SearchHit]) -> set[str]:
    """Return the speakers of `hits` whose names occur near either end of `query`."""
    query_terms = _extract_name_terms(query[:SPEAKER_SCAN_CHARS] + " " + query[-SPEAKER_SCAN_CHARS:])
    speakers = {hit.location for hit in hits}
    return {speaker for speaker in speakers if _extract_name_terms(speaker) & query_terms}


def strip_speaker_names(query: str, speakers: Set[str]) -> str:
    """Remove the names of `speakers` from `query`.

    Users do not write their own names, so a speaker's sentences are more similar to the query without the name.
    """
    name_terms = {term for speaker in speakers for term in _extract_name_terms(speaker)}
    name_spans = {(start, end) for start, end, term in iter_term_spans(query) if term in name_terms}
    for start, end in sorted(name_spans, reverse=True):
        query = query[:start] + query[end:].removeprefix(" ")
    return query


def filter_recallable(messages: Iterable[StoredMessage], excluded_ids: Set[int]) -> list[StoredMessage]:
    return [
        message for message in messages if message.is_searchable and message.text and message.id not in excluded_ids
    ]


def build_prefix_hit(message: StoredMessage) -> SearchHit:
    """Return a zero-score hit for the start of a message that no search matched."""
    return SearchHit("", str(message.id), message.text[:MAX_CHUNK_CHARS], message.speaker, 0.0)


def _sort_by_score(candidates: Iterable[Candidate]) -> list[Candidate]:
    return sorted(candidates, key=lambda candidate: (-candidate.score, -candidate.message.id))


def _get_best_hit_by_message(hits: Sequence[SearchHit]) -> dict[int, SearchHit]:
    return {int(hit.key): hit for hit in sorted(hits, key=lambda hit: hit.score)}


def _compute_scores_above_baseline(hits: Sequence[SearchHit]) -> dict[int, float]:
    """Return each message's best score minus the baseline, by message id. A missing id maps to 0."""
    min_score = min((hit.score for hit in hits), default=0)
    baseline = BASELINE_SCORE_RATIO * max(min_score, 0)
    scores = {message_id: max(hit.score - baseline, 0) for message_id, hit in _get_best_hit_by_message(hits).items()}
    return defaultdict(float, scores)


def _select_display_hit(
    message: StoredMessage, chunk_hit: SearchHit | None, sentence_hit: SearchHit | None
) -> SearchHit:
    """Return the best chunk, unless the best sentence lies outside it and has more evidence.

    If the returned text contains the sentence, `match_position` points to it, so that a snippet includes it.
    """
    if not sentence_hit:
        return chunk_hit or build_prefix_hit(message)
    if chunk_hit and sentence_hit.text in chunk_hit.text:
        text = chunk_hit.text
    elif chunk_hit and chunk_hit.evidence >= sentence_hit.evidence:
        return chunk_hit
    else:
        text = expand_to_adjacent_sentences(message.text, sentence_hit.text, MAX_CHUNK_CHARS)
    sentence_midpoint = text.find(sentence_hit.text) + len(sentence_hit.text) / 2
    return replace(chunk_hit or sentence_hit, text=text, match_position=sentence_midpoint / len(text))


def _propagate_scores(
    store: Store, messages: list[StoredMessage], direct_scores: dict[int, float]
) -> tuple[dict[int, float], dict[int, StoredMessage]]:
    """Add a fraction of each top message's score to its neighbors.

    Return the resulting scores by message id, and each question by the id of the message that follows it.
    """
    scores = defaultdict(float, direct_scores)
    questions_by_answer_id = {}
    top_messages = sorted(messages, key=lambda message: -direct_scores[message.id])[:MAX_PROPAGATION_SOURCE_COUNT]
    for message in top_messages:
        if message.role == "memo":
            continue
        is_question = QUESTION_MARK_PATTERN.search(message.text[-QUESTION_SUFFIX_CHARS:])
        preceding_ids = _fetch_neighbor_ids(store, message, PRECEDING_NEIGHBORS_SQL)
        following_ids = _fetch_neighbor_ids(store, message, FOLLOWING_NEIGHBORS_SQL)
        following_weights = ANSWER_WEIGHTS if is_question else FOLLOWING_WEIGHTS
        for neighbor_ids, weights in (preceding_ids, PRECEDING_WEIGHTS), (following_ids, following_weights):
            for neighbor_id, weight in zip(neighbor_ids, weights, strict=False):
                scores[neighbor_id] += weight * direct_scores[message.id]
        if is_question and following_ids:
            questions_by_answer_id[following_ids[0]] = message
    return scores, questions_by_answer_id


def _fetch_neighbor_ids(store: Store, message: StoredMessage, sql: str) -> list[int]:
    return store.db.fetch_column(sql, message.conversation_id, message.id, message.is_abandoned)


def _extract_name_terms(text: str) -> set[str]:
    """Return the terms of the words that have at least two characters."""
    return {term for start, end, term in iter_term_spans(text) if end - start > 1}
