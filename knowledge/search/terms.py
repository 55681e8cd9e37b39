"""Language-independent tokenization and stemming of indexed text and queries."""

import unicodedata
from collections.abc import Iterator
from functools import lru_cache

import regex
from Stemmer import Stemmer

UNSPACED_SCRIPT_PATTERN = r"[\p{Han}\p{Hiragana}\p{Katakana}ー\p{Hangul}\p{Thai}\p{Lao}\p{Khmer}\p{Myanmar}]"
ALPHANUMERIC_RUN_PATTERN = rf"[[\p{{L}}\p{{N}}][\p{{M}}--\p{{Variation_Selector}}]--{UNSPACED_SCRIPT_PATTERN}]+"
WORD_PATTERN = regex.compile(
    rf"(?P<unspaced>{UNSPACED_SCRIPT_PATTERN}+)|{ALPHANUMERIC_RUN_PATTERN}(?:[-_./:@'’]{ALPHANUMERIC_RUN_PATTERN})*",
    regex.V1,
)
WORD_PART_PATTERN = regex.compile(ALPHANUMERIC_RUN_PATTERN, regex.V1)
STEMMER_LANGUAGES_BY_SCRIPT = {
    "CYRILLIC": "russian",
    "GREEK": "greek",
    "ARABIC": "arabic",
    "DEVANAGARI": "hindi",
    "TAMIL": "tamil",
}
MAX_TERM_CHARS = 64
PREFIX_TERM_MARKER = "·"  # It distinguishes a word's prefix term from a stem.
PREFIX_TERM_CHARS = 5
MIN_IDENTIFIER_CHARS = 5
MIN_IDENTIFIER_DIGITS = 3


def iter_word_spans(text: str) -> Iterator[tuple[int, int, str]]:
    """Yield the start, end and text of each word. Scripts without spaces yield character unigrams and bigrams."""
    for match in WORD_PATTERN.finditer(text):
        start, end = match.span()
        if match.lastgroup == "unspaced":
            for index in range(start, end):
                yield index, index + 1, text[index]
                if index + 2 <= end:
                    yield index, index + 2, text[index : index + 2]
        else:
            yield start, end, match[0]


def iter_term_spans(text: str) -> Iterator[tuple[int, int, str]]:
    """Yield each term of `text`, preceded by the start and end of its word."""
    return ((start, end, term) for start, end, word in iter_word_spans(text) for term in get_word_terms(word))


def normalize_word(word: str) -> str:
    return unicodedata.normalize("NFKC", word).casefold().replace("’", "'")


@lru_cache(maxsize=20_000)
def get_word_terms(word: str) -> tuple[str, ...]:
    """Return the index terms of `word`. A compound such as ZX-4471 is indexed both whole and by its parts."""
    word = normalize_word(word)
    if regex.match(UNSPACED_SCRIPT_PATTERN, word):
        return (word,)
    parts = WORD_PART_PATTERN.findall(word.removesuffix("'s"))
    if len(parts) > 1:
        parts.insert(0, "".join(parts))
    return tuple(term for part in parts for term in _derive_terms(part[:MAX_TERM_CHARS]))


def is_identifier(term: str) -> bool:
    """Return whether `term` is a code or long number that texts do not share by chance, unlike a year or 10000."""
    significant_chars = term.rstrip("0")
    if len(significant_chars) < MIN_IDENTIFIER_CHARS:
        return False
    return sum(char.isdigit() for char in significant_chars) >= MIN_IDENTIFIER_DIGITS


def _derive_terms(word: str) -> list[str]:
    """Return the stem of `word` and its prefix term, which serves languages whose script selects no stemmer."""
    if any(char.isdigit() for char in word):
        return [word]
    script = unicodedata.name(word[0], "").partition(" ")[0]
    if script == "LATIN" and not word.isascii():
        word = regex.sub(r"\p{M}", "", unicodedata.normalize("NFD", word))
    stemmer = Stemmer(STEMMER_LANGUAGES_BY_SCRIPT.get(script, "english"), 0)
    stem: str = stemmer.stemWord(word) or word
    if len(word) < PREFIX_TERM_CHARS:
        return [stem]
    return [stem, PREFIX_TERM_MARKER + word[:PREFIX_TERM_CHARS]]
