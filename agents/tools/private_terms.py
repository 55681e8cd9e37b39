"""Detection of distinctive private terms in text that is about to leave the machine."""

import re
import unicodedata
from collections.abc import Callable
from dataclasses import dataclass

RARE_WORD_RARITY = 6.0  # The lexicon returns this for every word that occurs less than once in 100,000 words.
MIN_CODE_CHARS = 4
WORD_PATTERN = re.compile(r"[^\W\d_]{3,}")
ALPHANUMERIC_PATTERN = re.compile(r"[^\W_]+")
NUMBER_PATTERN = re.compile(r"\d+")
DIGIT_SEPARATOR_PATTERN = re.compile(r"(?<=\d)[ .,/_+-]{1,3}(?=\d)")
DATE_PATTERN = re.compile(r"\b(?:19|20)\d\d-[01]\d-[0-3]\d\b")
YEAR_PATTERN = re.compile(r"(?:19|20)\d\d")


@dataclass(frozen=True, kw_only=True)
class TermSources:
    """The texts from which the model can have taken a term."""

    private_text: str = ""  # The tenant's messages, files and profile.
    released_text: str = ""  # The user's request, and what has already been sent. Its terms may be sent.
    topic_text: str = ""  # The previous request and earlier queries. Their words may be sent, but not their codes.
    public_text: str = ""  # Web results. A page can list every PIN, so a private code stays private if it occurs here.


def find_private_terms(
    text: str,
    sources: TermSources,
    get_rarities: Callable[[list[str]], list[float]],
    *,
    current_year: int,
    include_unknown_codes: bool,
) -> list[str]:
    """Return the rare words and codes in `text` that come from `sources.private_text` and have not been released.

    A code is a number or an alphanumeric token with a digit. With `include_unknown_codes`, a code that occurs in no
    source is also returned, because it can be an encoded secret or come from an image. The call blocks.
    """
    text = _normalize_text(text)
    private_text = _normalize_text(sources.private_text)
    released_text = _normalize_text(sources.released_text)
    public_text = _normalize_text(sources.public_text)

    words = list(dict.fromkeys(WORD_PATTERN.findall(text)))
    rarities = get_rarities(words) if words else []
    rare_words = {word for word, rarity in zip(words, rarities, strict=True) if rarity >= RARE_WORD_RARITY}
    terms = rare_words.intersection(WORD_PATTERN.findall(private_text))
    terms.difference_update(
        WORD_PATTERN.findall(f"{released_text} {public_text} {_normalize_text(sources.topic_text)}")
    )

    codes = _extract_codes(text) | _extract_grouped_numbers(text)
    private_codes = codes & (_extract_codes(private_text) | _extract_grouped_numbers(private_text))
    if include_unknown_codes:
        unknown_codes = _extract_codes(text) - _extract_codes(public_text) - _extract_grouped_numbers(public_text)
        private_codes.update(code for code in unknown_codes if not YEAR_PATTERN.fullmatch(code))
    private_codes -= _extract_codes(released_text) | _extract_grouped_numbers(released_text)
    private_codes -= {str(current_year + offset) for offset in (-1, 0, 1)}
    return sorted(terms | private_codes)


def _normalize_text(text: str) -> str:
    """Return `text` case-folded and without ISO dates, which accompany every message and profile line."""
    return DATE_PATTERN.sub(" ", unicodedata.normalize("NFKC", text).casefold())


def _extract_codes(text: str) -> set[str]:
    tokens = {*ALPHANUMERIC_PATTERN.findall(text), *NUMBER_PATTERN.findall(text)}
    return {token for token in tokens if len(token) >= MIN_CODE_CHARS and NUMBER_PATTERN.search(token)}


def _extract_grouped_numbers(text: str) -> set[str]:
    """Return the numbers in `text` with separators removed, so that `47 19` matches `4719`."""
    numbers = NUMBER_PATTERN.findall(DIGIT_SEPARATOR_PATTERN.sub("", text))
    return {number for number in numbers if len(number) >= MIN_CODE_CHARS}
