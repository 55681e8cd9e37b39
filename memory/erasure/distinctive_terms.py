"""Detection of text that repeats another text's identifiers, rare words, word pairs or n-grams.

Rarity and surprisal are base-10 logarithms: a word of rarity `r` occurs once in `10**r` words.
"""

import math
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import cache, lru_cache
from itertools import chain, islice
from typing import Literal

from knowledge.search.terms import PREFIX_TERM_MARKER, get_word_terms, is_identifier, iter_word_spans, normalize_word
from memory.erasure.codes import iter_grouped_codes, normalize_text

type Phrase = tuple[str, ...]  # One stem, a sorted pair of nearby stems, or an n-gram of stems.
type RarityFunction = Callable[[list[str]], list[float]]  # Returns the rarity of each word.
type AuthorKind = Literal["person", "model", "other"]  # "other" is a file or an external tool.

# The lexicon returns this rarity for every word that occurs less than once in 100,000 words.
RARE_WORD_RARITY = 6.0
# A word that is missing from the lexicon is usually a name, a password or a technical term.
OUT_OF_VOCABULARY_RARITY = 8.0
YEAR_RARITY = 4.0
BASE_NUMBER_RARITY = 2.0  # Each significant digit of a number adds 1.
MAX_PAIR_DISTANCE_WORDS = 5
MIN_NGRAM_WORDS = 3
MAX_NGRAM_WORDS = 6
MIN_PAIR_WORD_RARITY = 3.3
# This is subtracted from the joint rarity of a pair, because words on one topic tend to occur together.
COOCCURRENCE_DISCOUNT = 3.0
# A match counts as a repetition if it would occur by chance in fewer than 1 in 10**3 texts of the same length.
MIN_SURPRISAL = 3.0
# A model reuses its own wording even when the earlier text is not in its context.
MODEL_AUTHOR_DISCOUNT = 2.0
IDENTIFIER_SURPRISAL = math.inf
MAX_PHRASE_COUNT = 300_000  # Beyond this count only single stems are added, which bounds memory use.
MAX_SOURCE_IDENTIFIER_COUNT = 10_000
MAX_CACHED_WORD_CHARS = 20  # Longer whitespace-delimited words seldom recur, so their stems are not cached.
DATE_OR_TIME_PATTERN = re.compile(r"\d{4}-\d\d-\d\d(?:t[\d:]+)?|\d\d?:\d\d(?::\d\d)?")
DELIMITED_DATE_OR_TIME_PATTERN = re.compile(rf"\b(?:{DATE_OR_TIME_PATTERN.pattern}|\d\d?[./]\d\d?[./]\d{{4}})\b")
YEAR_PATTERN = re.compile(r"20\d\d")
COMMON_NUMBER_PATTERN = re.compile(r"\d\d?|20\d\d")  # Matches days of the month, cents and years.
MONTH_NAMES = "january february march april may june july august september october november december"


@dataclass
class PhraseStats:
    """A phrase's highest surprisal, whether a user wrote it, and the erased messages that contain it."""

    surprisal: float = 0.0
    is_from_user: bool = False
    message_ids: set[int] = field(default_factory=set)


class DistinctiveTerms:
    """An index of the distinctive phrases in the messages that are being erased."""

    def __init__(self, get_rarities: RarityFunction) -> None:
        self._get_rarities = get_rarities
        self._stems: set[str] = set()
        self._ngram_lengths: set[int] = set()
        self.phrases: dict[Phrase, PhraseStats] = {}

    def add_text(self, text: str, message_id: int, author: AuthorKind) -> None:
        """Index the phrases of `text` whose surprisal reaches `MIN_SURPRISAL`, attributing them to `message_id`."""
        words = _extract_words(text)
        if not words:
            return
        unique_words = list(dict.fromkeys(words))
        rarity_by_word = dict(zip(unique_words, self._get_rarities(unique_words), strict=True))
        scored_stems = [(stem, _estimate_rarity(word, rarity_by_word)) for word in words for stem in _stem_word(word)]
        self._stems.update(stem for stem, _ in scored_stems)
        # A longer text is more likely to share a word with another text by chance.
        discount = math.log10(len(words)) / 2
        if author == "model":
            discount += MODEL_AUTHOR_DISCOUNT
        # In a file or a response, adjacent numbers are usually the cells of a table rather than one code.
        codes = _extract_grouped_codes(text) if author == "person" else []
        code_candidates = (((code,), IDENTIFIER_SURPRISAL) for code in codes)
        self._stems.update(codes)
        for phrase, rarity in chain(code_candidates, self._iter_candidate_phrases(scored_stems, author)):
            surprisal = rarity - discount
            if surprisal >= MIN_SURPRISAL and (len(phrase) == 1 or len(self.phrases) < MAX_PHRASE_COUNT):
                stats = self.phrases.setdefault(phrase, PhraseStats())
                stats.surprisal = max(stats.surprisal, surprisal)
                stats.is_from_user |= author == "person"
                stats.message_ids.add(message_id)

    def add_identifiers(self, source_text: str, message_id: int) -> None:
        """Index only the identifiers in the source of a file, whose other rare words are mostly markup."""
        stems = dict.fromkeys(extract_stems(" ".join(dict.fromkeys(source_text.split()))))
        for identifier in islice(filter(is_identifier, stems), MAX_SOURCE_IDENTIFIER_COUNT):
            self.add_text(identifier, message_id, "other")

    def find_phrases(self, text: str) -> set[Phrase]:
        """Return the indexed phrases that occur in `text`."""
        return self._match_phrases(extract_stems(text)) | self._match_grouped_codes(text) if self.phrases else set()

    def find_significant_phrases(self, text: str) -> set[Phrase]:
        """Return the indexed phrases in `text` that are unlikely to occur by chance in a text of its length."""
        stems = extract_stems(text) if self.phrases else []
        threshold = MIN_SURPRISAL + math.log10(len(stems) or 1)
        phrases = self._match_phrases(stems) | self._match_grouped_codes(text)
        return {phrase for phrase in phrases if self.phrases[phrase].surprisal >= threshold}

    def _iter_candidate_phrases(
        self, scored_stems: list[tuple[str, float]], author: AuthorKind
    ) -> Iterator[tuple[Phrase, float]]:
        """Yield each single stem, nearby pair and, for a user's text, n-gram together with its rarity."""
        for index, (stem, rarity) in enumerate(scored_stems):
            if not (author == "other" and COMMON_NUMBER_PATTERN.fullmatch(stem)):
                yield (stem,), _score_single_stem(stem, rarity, author)
            for neighbor, neighbor_rarity in scored_stems[index + 1 : index + 1 + MAX_PAIR_DISTANCE_WORDS]:
                if (
                    neighbor != stem
                    and min(rarity, neighbor_rarity) > MIN_PAIR_WORD_RARITY
                    # A pair such as "March 2027" heads a bank statement, but also dates many unrelated texts.
                    and not (author == "other" and _is_month_and_year(stem, neighbor))
                ):
                    yield _sort_pair(stem, neighbor), rarity + neighbor_rarity - COOCCURRENCE_DISCOUNT
        ngram_length = min(MAX_NGRAM_WORDS, len(scored_stems))
        if author == "person" and ngram_length >= MIN_NGRAM_WORDS:
            self._ngram_lengths.add(ngram_length)
            for index in range(len(scored_stems) - ngram_length + 1):
                ngram = scored_stems[index : index + ngram_length]
                yield tuple(stem for stem, _ in ngram), sum(rarity for _, rarity in ngram) / 2

    def _match_grouped_codes(self, text: str) -> set[Phrase]:
        """Return the indexed identifiers that `text` writes with separators."""
        return {(code,) for code in _extract_grouped_codes(text, include_subspans=True) if (code,) in self.phrases}

    def _match_phrases(self, stems: list[str]) -> set[Phrase]:
        matches: set[Phrase] = set()
        for index, stem in enumerate(stems):
            if stem in self._stems:
                neighbors = stems[index + 1 : index + 1 + MAX_PAIR_DISTANCE_WORDS]
                pairs = (_sort_pair(stem, neighbor) for neighbor in neighbors if neighbor in self._stems)
                ngrams = (tuple(stems[index : index + length]) for length in self._ngram_lengths)
                matches.update(phrase for phrase in ((stem,), *pairs, *ngrams) if phrase in self.phrases)
        return matches


def is_identifier_phrase(phrase: Phrase) -> bool:
    return len(phrase) == 1 and is_identifier(phrase[0])


def is_ngram(phrase: Phrase) -> bool:
    return len(phrase) >= MIN_NGRAM_WORDS


def extract_stems(text: str) -> list[str]:
    """Return the stems of `text` in order, omitting dates and times."""
    return [
        stem
        for word in text.split()
        for stem in (_stem_text_cached(word) if len(word) <= MAX_CACHED_WORD_CHARS else _stem_text(word))
    ]


def _stem_text(text: str) -> tuple[str, ...]:
    return tuple(stem for word in _extract_words(text) for stem in _stem_word(word))


# Planning one erasure can stem every message of a tenant.
_stem_text_cached = lru_cache(maxsize=100_000)(_stem_text)


def _extract_words(text: str) -> list[str]:
    """Return the normalized words of `text`, except dates and times, which prefix every message in a prompt."""
    words = (normalize_word(word) for _, _, word in iter_word_spans(text))
    return [word for word in words if not (word[0].isdigit() and DATE_OR_TIME_PATTERN.fullmatch(word))]


def _extract_grouped_codes(text: str, *, include_subspans: bool = False) -> list[str]:
    """Return the identifiers that `text` writes in groups, ignoring dates and times."""
    if not re.search(r"\d\d", text):
        return []
    undated_text = DELIMITED_DATE_OR_TIME_PATTERN.sub("\n", normalize_text(text))
    return list(filter(is_identifier, iter_grouped_codes(undated_text, include_subspans=include_subspans)))


def _stem_word(word: str) -> list[str]:
    return [term for term in get_word_terms(word) if not term.startswith(PREFIX_TERM_MARKER)]


def _estimate_rarity(word: str, rarity_by_word: dict[str, float]) -> float:
    """Return the rarity of `word`, with an estimate for numbers and Chinese character bigrams.

    The lexicon lacks all numbers and most bigrams, including common ones.
    """
    if word.isdecimal():
        return YEAR_RARITY if re.fullmatch(r"(19|20)\d\d", word) else BASE_NUMBER_RARITY + len(word.strip("0"))
    if len(word) == 2 and not word.isascii() and word[0] in rarity_by_word and word[1] in rarity_by_word:
        return min(rarity_by_word[word], max(rarity_by_word[word[0]], rarity_by_word[word[1]]) + 1)
    return rarity_by_word[word]


def _score_single_stem(stem: str, rarity: float, author: AuthorKind) -> float:
    if is_identifier(stem):
        return IDENTIFIER_SURPRISAL
    if rarity >= RARE_WORD_RARITY and author != "model":
        return OUT_OF_VOCABULARY_RARITY
    return rarity


def _is_month_and_year(first_stem: str, second_stem: str) -> bool:
    year, month = _sort_pair(first_stem, second_stem)  # Digits sort before letters.
    return bool(YEAR_PATTERN.fullmatch(year)) and month in _get_month_stems()


@cache
def _get_month_stems() -> set[str]:
    return {stem for month in MONTH_NAMES.split() for stem in extract_stems(f"{month} {month[:3]}")}


def _sort_pair(first_stem: str, second_stem: str) -> Phrase:
    return (first_stem, second_stem) if first_stem < second_stem else (second_stem, first_stem)
