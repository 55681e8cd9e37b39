"""Parses a query into terms weighted by rarity, and detects small talk."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import lru_cache

from knowledge.search.lexicon import Lexicon
from knowledge.search.small_talk import SMALL_TALK_PATTERN
from knowledge.search.terms import PREFIX_TERM_MARKER, get_word_terms, iter_word_spans, normalize_word

MAX_QUERY_TERMS = 96
# A word's weight rises linearly from 0 to 1 between these two rarities.
# For scale, "the" has a rarity of 1.3, "what" 2.6, "name" 3.4, "dog" 3.9 and "passport" 5.
ZERO_WEIGHT_RARITY = 2.4
FULL_WEIGHT_RARITY = 4.4
MAX_FILLER_RARITY = 3.2  # Next to a small talk phrase, a word with a lower rarity carries no information.
MIN_TERM_WEIGHT = 0.02  # A stop word has this weight.
PREFIX_WEIGHT_RATIO = 0.5  # This fraction of a word's weight goes to its prefix term instead of its stem.


@dataclass(frozen=True)
class ParsedQuery:
    text: str
    term_weights: Mapping[str, float]  # The weights of the terms of one rare word sum to 1.
    is_small_talk: bool


@lru_cache(maxsize=16)  # A turn runs the same query against several namespaces.
def parse_query(text: str, lexicon: Lexicon) -> ParsedQuery:
    words = _list_normalized_words(text)
    rarities = dict(zip(words, lexicon.get_word_rarities(words), strict=True))
    term_weights: dict[str, float] = {}
    for word, rarity in rarities.items():
        word_weight = _compute_word_weight(rarity)
        for term, ratio in _compute_term_ratios(word).items():
            term_weights[term] = max(term_weights.get(term, 0), ratio * word_weight)
    top_term_weights = dict(sorted(term_weights.items(), key=lambda item: -item[1])[:MAX_QUERY_TERMS])
    return ParsedQuery(text, top_term_weights, is_small_talk=not words or _is_small_talk(text, rarities))


def _is_small_talk(text: str, rarities: Mapping[str, float]) -> bool:
    remaining_text, phrase_count = SMALL_TALK_PATTERN.subn(" ", normalize_word(text))
    words = _list_normalized_words(remaining_text)
    # A real question can consist entirely of common words, as in "Thanks! Where do I work?".
    has_question = "?" in remaining_text and len(words) > 2
    return phrase_count > 0 and not has_question and all(rarities.get(word, 0) < MAX_FILLER_RARITY for word in words)


def _list_normalized_words(text: str) -> list[str]:
    return [normalize_word(word) for _, _, word in iter_word_spans(text)]


def _compute_word_weight(rarity: float) -> float:
    weight = (rarity - ZERO_WEIGHT_RARITY) / (FULL_WEIGHT_RARITY - ZERO_WEIGHT_RARITY)
    return min(max(weight, MIN_TERM_WEIGHT), 1)


def _compute_term_ratios(word: str) -> dict[str, float]:
    """Return the fraction of the weight of `word` that each of its terms receives."""
    terms = get_word_terms(word)
    prefixes = [term for term in terms if term.startswith(PREFIX_TERM_MARKER)]
    stems = [term for term in terms if term not in prefixes]
    prefix_ratio = PREFIX_WEIGHT_RATIO if prefixes else 0
    stem_ratios = {term: (1 - prefix_ratio) / len(stems) ** 0.5 for term in stems}
    prefix_ratios = {term: prefix_ratio / len(prefixes) for term in prefixes}
    return stem_ratios | prefix_ratios
