"""Matching of texts against the query of `/forget about`."""

import re
import unicodedata
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property

from knowledge.search.terms import PREFIX_TERM_MARKER, get_word_terms, iter_term_spans, iter_word_spans, normalize_word
from memory.erasure.codes import (
    compile_code_pattern,
    compile_phone_pattern,
    is_code,
    list_national_numbers,
    normalize_text,
    remove_separators,
)
from memory.erasure.distinctive_terms import RarityFunction

MAX_STOPWORD_RARITY = 2.7  # Query words up to this rarity, such as "my" and "the", are optional.
STEM_PREFIX_CHARS = 3  # A word is assumed to share up to this many leading characters with its stem.
MAX_CODE_WORDS = 20  # A code in a query consists of at most this many consecutive words.
MIN_LONG_CODE_CHARS = 8
WORD_JOINER_PATTERN = re.compile("[-_./:@'’\u0300-\u036f]")


@dataclass(frozen=True)
class _QueryWord:
    """A required word of a query."""

    text: str
    codes: list[str]  # These are the spans of the query that include the word and can be a code, shortest first.
    is_number: bool = False  # If true, `text` is an entire numeric query, whose groups of digits must be adjacent.

    @cached_property
    def stems(self) -> list[str]:
        """The stem of the word and those of its parts: "ZX-4471" has "zx4471", "zx" and "4471"."""
        return [term for term in get_word_terms(self.text) if not term.startswith(PREFIX_TERM_MARKER)]

    @cached_property
    def prefixes(self) -> list[str]:
        stems = self.stems[1:] or self.stems
        return [_fold_text(stem[: min(STEM_PREFIX_CHARS, max(len(stem) - 2, 1))]) for stem in stems]

    @cached_property
    def national_numbers(self) -> list[str]:
        return list_national_numbers(self.text) if self.is_number else []

    @cached_property
    def code_prefilter(self) -> re.Pattern[str]:
        """A pattern that matches wherever one of `codes` does."""
        return compile_code_pattern(self.text, is_prefilter=True)


class _SearchedText:
    """A text with its derived forms, which are computed on demand."""

    def __init__(self, text: str) -> None:
        self._text = text

    @cached_property
    def folded(self) -> str:
        return _fold_text(self._text)

    @cached_property
    def normalized(self) -> str:
        return normalize_text(self._text)

    @cached_property
    def unseparated(self) -> str:
        return remove_separators(self.normalized)

    @cached_property
    def terms(self) -> set[str]:
        return {term for _, _, term in iter_term_spans(" ".join(set(self._text.split())))}

    def may_contain_word(self, word: _QueryWord) -> bool:
        """Apply a cheap prefilter for `contains_word`. Stemming every message of a large database takes minutes."""
        return not word.is_number and all(prefix in self.folded for prefix in word.prefixes)

    def contains_word(self, word: _QueryWord) -> bool:
        """Return whether the text has the stem of `word`, or the stems of all of its parts."""
        if not self.may_contain_word(word):
            return False
        full_stem, *part_stems = word.stems
        return full_stem in self.terms or bool(part_stems and self.terms.issuperset(part_stems))

    def iter_code_matches(self, word: _QueryWord) -> Iterator[re.Match[str]]:
        """Yield the occurrences in `normalized` of each code that includes `word`."""
        if word.codes and word.code_prefilter.search(self.normalized):
            for code in word.codes:
                if remove_separators(code) in self.unseparated:
                    yield from compile_code_pattern(code).finditer(self.normalized)
        for national_number in word.national_numbers:
            yield from compile_phone_pattern(national_number).finditer(self.normalized)


class QueryMatcher:
    """Matches a text that contains all words of a query, in any order and inflection.

    Consecutive words that form a number or a code also match the same characters with any separators.
    """

    def __init__(self, query: str, get_rarities: RarityFunction | None = None) -> None:
        """Compile `query`. Without `get_rarities`, stopwords are required too."""
        self._words: list[_QueryWord]
        normalized_query = normalize_text(query)
        if remove_separators(normalized_query).isdecimal() and is_code(normalized_query):
            self._words = [_QueryWord(normalized_query, [normalized_query], is_number=True)]
        else:
            words = [normalize_word(word) for _, _, word in iter_word_spans(query)]
            indexes: Sequence[int] = range(len(words))
            if get_rarities:
                rarities = get_rarities(words)
                indexes = [index for index in indexes if rarities[index] > MAX_STOPWORD_RARITY] or indexes
            self._words = [_QueryWord(words[index], _list_codes(words, index)) for index in indexes]
        code_words = [word.text for word in self._words if re.search(r"\d", word.text)]
        # A long code does not occur by chance in binary data, Base64 or the keywords of a file format.
        self.has_long_code = len(remove_separators("".join(code_words))) >= MIN_LONG_CODE_CHARS

    def matches_text(self, text: str) -> bool:
        searched_text = _SearchedText(text)
        unmatched_words = []
        for word in self._words:
            if not any(searched_text.iter_code_matches(word)):
                if not searched_text.may_contain_word(word):
                    return False
                unmatched_words.append(word)
        return bool(self._words) and all(map(searched_text.contains_word, unmatched_words))

    def select_contributing_lines(self, lines: Sequence[str]) -> list[str]:
        """Return the lines with a word of the query or a part of its code, if `lines` match when they are joined."""
        text = "\n".join(lines)
        if not self.matches_text(text):
            return []
        searched_text = _SearchedText(text)
        code_line_indexes: set[int] = set()
        for word in self._words:
            for match in searched_text.iter_code_matches(word):
                first_index = match.string.count("\n", 0, match.start())
                code_line_indexes.update(range(first_index, first_index + match[0].count("\n") + 1))
        return [
            line
            for index, line in enumerate(lines)
            if index in code_line_indexes or any(map(_SearchedText(line).contains_word, self._words))
        ]


def _list_codes(words: list[str], word_index: int) -> list[str]:
    """Return the spans of `words` that include `word_index` and can be a code, shortest first."""
    spans = {
        normalize_text(" ".join(words[start:stop]))
        for start in range(word_index + 1)
        for stop in range(word_index + 1, min(start + MAX_CODE_WORDS, len(words)) + 1)
    }
    return sorted(filter(is_code, spans), key=len)


def _fold_text(text: str) -> str:
    """Fold case, and remove diacritics and the punctuation that joins the parts of a word."""
    lowercase_text = text.lower() if text.isascii() else unicodedata.normalize("NFKD", text).casefold()
    return WORD_JOINER_PATTERN.sub("", lowercase_text)
