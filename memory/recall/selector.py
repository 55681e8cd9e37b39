"""Selects excerpts of ranked messages that fit a token budget, without duplicates."""

from collections.abc import Callable, Iterable, Iterator, Sequence, Set
from dataclasses import dataclass, replace
from functools import cached_property

from knowledge.search.sentences import (
    MAX_SENTENCE_CHARS,
    SENTENCE_END_PATTERN,
    expand_to_adjacent_sentences,
    is_short_sentence,
    split_after_patterns,
)
from memory.recall.dates import DateRange
from memory.recall.indexer import MAX_CHUNK_CHARS
from memory.recall.ranking import Candidate, filter_recallable
from memory.repositories.messages import MessageRepository, StoredMessage

SNIPPET_CHARS = 300
ANCHOR_CHARS = 40  # This many characters at an end of an excerpt locate it in its message.
MAX_FULL_CHUNK_COUNT = 6
MIN_FULL_CHUNK_BUDGET_TOKENS = 400  # This is enough for several full chunks.
MAX_OVERSIZED_COUNT = 3  # The budget counts as exhausted after this many candidates did not fit.
MAX_DESCRIPTION_CHARS = 2400
MAX_EDIT_CHARS = 4096


@dataclass(frozen=True)
class RecalledMessage:
    """A past message and the excerpt of it that is shown."""

    message: StoredMessage
    text: str  # The verbatim excerpt, in which "…" marks omitted text.
    is_low_relevance: bool = False  # True if the search had no relevant match and this is only a nearest result.

    @cached_property
    def sort_key(self) -> tuple[float, int, int]:
        """The key that orders excerpts chronologically, and by offset within one message."""
        offset = self.message.text.find(self.text.strip("… ")[:ANCHOR_CHARS])
        return self.message.created_at, self.message.id, offset

    @cached_property
    def text_with_ellipses(self) -> str:
        """The excerpt, with "…" added at each end beyond which the message continues."""
        full_text = self.message.text.strip()
        excerpt = self.text.strip()
        prefix = "" if excerpt.startswith("…") or full_text.startswith(excerpt[:ANCHOR_CHARS]) else "…"
        suffix = "" if excerpt.endswith("…") or full_text.endswith(excerpt[-ANCHOR_CHARS:]) else "…"
        return prefix + excerpt + suffix


@dataclass(frozen=True)
class RecallResult:
    """The recalled context that is injected into a turn."""

    memories: Sequence[RecalledMessage] = ()  # They are ordered oldest first.
    date_range: DateRange | None = None  # The period that the query asks about.
    period_message_count: int = 0  # The total number of messages in `date_range`.


@dataclass(frozen=True)
class RecallBudget:
    """The token limits for the recalled context of one turn."""

    max_tokens: int
    weak_evidence_tokens: int  # The limit for sentences that have only weak evidence.
    count_tokens: Callable[[RecallResult], int]  # It measures the rendered result, including dates and speaker names.
    prompt_text: str = ""  # The rest of the model's input. Sentences that occur in it are not recalled.


def deduplicate_sentences(
    recalled: RecalledMessage, selected_messages: Iterable[RecalledMessage], prompt_text: str = ""
) -> RecalledMessage | None:
    """Return `recalled` without the sentences in `selected_messages` or `prompt_text`, or None if nothing is new.

    The same sentence from a different user is not a duplicate.
    """
    selected_texts = [
        selected.text for selected in selected_messages if not _are_different_users(selected.message, recalled.message)
    ]
    if any(recalled.text.strip("… ") == text.strip("… ") for text in selected_texts):
        return None
    excerpt = ""
    has_new_sentence = False
    has_omission = False
    for fragment in split_after_patterns(recalled.text, SENTENCE_END_PATTERN):
        sentence = fragment.strip().strip("…")
        is_new = not any(sentence in text for text in (excerpt, *selected_texts, prompt_text))
        has_new_sentence |= is_new
        if is_new or is_short_sentence(sentence):
            excerpt += fragment
        elif not excerpt.endswith("… "):
            excerpt += "… "
            has_omission = True
    # A short duplicate is retained only as context, so it is useless if all other sentences were omitted.
    if not excerpt.strip("… \n") or (has_omission and not has_new_sentence):
        return None
    return RecalledMessage(recalled.message, excerpt.strip())


class ResultSelector:
    """Accumulates the recalled messages of one turn. `base_result` supplies the other fields of the result."""

    def __init__(self, budget: RecallBudget, base_result: RecallResult) -> None:
        self._budget = budget
        self._base_result = base_result
        self.recalled_messages: list[RecalledMessage] = []
        self.token_count = 0  # This is an upper bound.

    def build_result(self, recalled_messages: list[RecalledMessage]) -> RecallResult:
        return replace(self._base_result, memories=sorted(recalled_messages, key=lambda recalled: recalled.sort_key))

    def select_chunks(self, candidates: Iterable[Candidate], token_limit: float) -> None:
        """Add the top candidates as full chunks while the budget allows several, and the others as snippets."""
        oversized_count = 0
        seen_keys = set()
        for candidate in candidates:
            key = (candidate.message.id, candidate.hit.text)
            if key in seen_keys:
                continue
            seen_keys.add(key)
            if not self._try_add_chunk(candidate, token_limit):
                oversized_count += 1
            if oversized_count == MAX_OVERSIZED_COUNT:
                break
        self._try_set_selection(self.recalled_messages, token_limit)  # This makes `token_count` exact.

    def select_sentences(self, candidates: Iterable[Candidate], max_count: int, token_limit: float) -> None:
        """Add up to `max_count` sentences, and then extend each with adjacent sentences as `token_limit` allows.

        An adjacent sentence often completes the fact, as in "I got a dog. Her name is Biscuit."
        """
        first_index = len(self.recalled_messages)
        for candidate in candidates:
            if len(self.recalled_messages) >= first_index + max_count:
                break
            self._try_add_excerpt(candidate.message, candidate.hit.extract_snippet(MAX_SENTENCE_CHARS), token_limit)
        for index in range(first_index, len(self.recalled_messages)):
            self._expand_excerpt(index, token_limit)

    def _expand_excerpt(self, index: int, token_limit: float) -> None:
        """Extend the excerpt at `index` with adjacent sentences, unless they are duplicates or do not fit."""
        recalled = self.recalled_messages[index]
        expanded_text = expand_to_adjacent_sentences(recalled.message.text, recalled.text, MAX_SENTENCE_CHARS)
        expanded = RecalledMessage(recalled.message, expanded_text)
        if expanded == recalled:
            return
        preceding = self.recalled_messages[:index]
        following = self.recalled_messages[index + 1 :]
        if deduplicate_sentences(expanded, preceding + following, self._budget.prompt_text) == expanded:
            self._try_set_selection([*preceding, expanded, *following], token_limit)

    def _try_add_chunk(self, candidate: Candidate, token_limit: float) -> bool:
        """Add the longest permitted excerpt of `candidate` that fits. Return False if none fits."""
        message = candidate.message
        allow_full_chunk = (
            len(self.recalled_messages) < MAX_FULL_CHUNK_COUNT
            and token_limit - self.token_count > MIN_FULL_CHUNK_BUDGET_TOKENS
        )
        if allow_full_chunk and message.metadata.described_message_id:
            # An image's caption and its transcribed text may be in different chunks of its description.
            self._try_add_excerpt(message, message.text[:MAX_DESCRIPTION_CHARS], token_limit)
        preferred_chars = MAX_CHUNK_CHARS if allow_full_chunk else SNIPPET_CHARS
        for max_chars in (preferred_chars, SNIPPET_CHARS // 2):
            if self._try_add_excerpt(message, candidate.hit.extract_snippet(max_chars), token_limit):
                return True
        return False

    def _try_add_excerpt(self, message: StoredMessage, excerpt: str, token_limit: float) -> bool:
        """Add the sentences of `excerpt` that are not duplicates. Return False only if they do not fit."""
        recalled = deduplicate_sentences(
            RecalledMessage(message, excerpt), self.recalled_messages, self._budget.prompt_text
        )
        if not recalled:
            return True
        # An excerpt adds at most its standalone token count, so this bound avoids recounting the whole selection.
        upper_bound = self.token_count + self._budget.count_tokens(self.build_result([recalled]))
        if upper_bound <= min(token_limit, self._budget.max_tokens):
            self.recalled_messages = [*self.recalled_messages, recalled]
            self.token_count = upper_bound
            return True
        return self._try_set_selection([*self.recalled_messages, recalled], token_limit)

    def _try_set_selection(self, recalled_messages: list[RecalledMessage], token_limit: float) -> bool:
        """Replace the selection if the exact token count of `recalled_messages` fits, and return whether it does."""
        token_count = self._budget.count_tokens(self.build_result(recalled_messages)) if recalled_messages else 0
        if token_count > min(token_limit, self._budget.max_tokens):
            return False
        self.recalled_messages = recalled_messages
        self.token_count = token_count
        return True


def insert_latest_edits(
    repository: MessageRepository, candidates: Iterable[Candidate], excluded_ids: Set[int]
) -> Iterator[Candidate]:
    """Yield each candidate after its latest edit, so that no budget admits the old text but drops the new text."""
    for candidate in candidates:
        for edit in filter_recallable([repository.get_latest_edit(candidate.message)], excluded_ids):
            if edit is not candidate.message:
                edit_hit = replace(candidate.hit, text=edit.text[:MAX_EDIT_CHARS])
                snippet_hit = replace(edit_hit, text=edit_hit.extract_snippet(MAX_CHUNK_CHARS))
                yield replace(candidate, message=edit, hit=snippet_hit)
        yield candidate


def drop_abandoned_duplicates(candidates: list[Candidate]) -> list[Candidate]:
    """Drop each abandoned message that has a live copy. An undo copies other users' messages to the new branch."""
    live_keys = {_get_content_key(candidate.message) for candidate in candidates if not candidate.message.is_abandoned}
    return [
        candidate
        for candidate in candidates
        if not (candidate.message.is_abandoned and _get_content_key(candidate.message) in live_keys)
    ]


def interleave_candidates(primary: list[Candidate], secondary: list[Candidate], ratio: int = 1) -> list[Candidate]:
    """Merge the lists, taking `ratio` candidates from `primary` before each candidate from `secondary`."""
    secondary_ranks = [((index + 1) * ratio - 0.5, candidate) for index, candidate in enumerate(secondary)]
    ranked_candidates = sorted([*enumerate(primary), *secondary_ranks], key=lambda item: item[0])
    return [candidate for _, candidate in ranked_candidates]


def _get_content_key(message: StoredMessage) -> tuple[int, float, str, str]:
    return message.conversation_id, message.created_at, message.speaker, message.text


def _are_different_users(first: StoredMessage, second: StoredMessage) -> bool:
    return first.role == second.role == "user" and first.speaker != second.speaker
