"""Word frequencies by language. They weight query terms, for which a small namespace has too few counts of its own."""

import threading
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cache, lru_cache
from itertools import islice

import numpy as np
import wordfreq
from numpy.typing import NDArray

BANDS_PER_DECADE = 100  # wordfreq groups words into frequency bands, each a hundredth of a power of ten wide.
COMMON_BAND_COUNT = 500  # These bands contain the words with a frequency of at least 1 in 100,000.
MAX_RARITY = 6.0
ALPHABET_SAMPLE_WORD_COUNT = 2000
MAX_ALPHABET_SIZE = 80

_lexicon_lock = threading.Lock()


@dataclass(frozen=True)
class LanguageDictionary:
    """The words of one language with a frequency of at least one in a million."""

    frequency_bands: Mapping[str, int]  # A lower band means a more frequent word.
    alphabet: frozenset[str]  # It is empty if the language has more than `MAX_ALPHABET_SIZE` letters.


class Lexicon:
    """The common words of about 40 languages. They are stored as hashes, which take 4 MB where strings take 50 MB."""

    def __init__(self) -> None:
        self._wordlist_paths = sorted(wordfreq.available_languages("small").values())
        tables = []
        for language_index, path in enumerate(self._wordlist_paths):
            bands = wordfreq.read_cBpack(path)[:COMMON_BAND_COUNT]
            rows = [(hash(word), language_index, band) for band, words in enumerate(bands) for word in words]
            tables.append(np.array(rows, dtype=[("hash", "i8"), ("language", "u1"), ("band", "u2")]))
        table = np.concatenate(tables)
        order = np.argsort(table["hash"])
        self._hashes = table["hash"][order]
        self._language_indices = table["language"][order]
        self._bands = table["band"][order]

    def get_word_rarities(self, words: list[str]) -> list[float]:
        """Return -log10 of each word's frequency, in the most likely language of `words`."""
        rarities = self._build_rarity_matrix(words)
        language_index = rarities.sum(axis=0).argmin()
        return list(rarities[:, language_index].tolist())

    def select_dictionary(self, words: list[str]) -> LanguageDictionary:
        """Return the dictionary of the most likely language of `words`."""
        language_index = self._build_rarity_matrix(words).sum(axis=0).argmin()
        return _load_dictionary(self._wordlist_paths[language_index])

    def _build_rarity_matrix(self, words: list[str]) -> NDArray[np.float64]:
        """Return the rarities with one row per word and one column per language."""
        rarities = np.full((len(words), len(self._wordlist_paths)), MAX_RARITY)
        for row, word in zip(rarities, words, strict=True):
            start, end = np.searchsorted(self._hashes, [hash(word), hash(word) + 1])
            row[self._language_indices[start:end]] = self._bands[start:end] / BANDS_PER_DECADE
        return rarities


def get_shared_lexicon() -> Lexicon:
    """Return the process-wide lexicon. The first call builds it, which takes over half a second."""
    with _lexicon_lock:
        return _build_lexicon()


@cache
def _build_lexicon() -> Lexicon:
    return Lexicon()


@lru_cache(maxsize=2)
def _load_dictionary(path: str) -> LanguageDictionary:
    bands = {word: band for band, words in enumerate(wordfreq.read_cBpack(path)) for word in words}
    letters = {letter for word in islice(bands, ALPHABET_SAMPLE_WORD_COUNT) for letter in word if letter.isalpha()}
    alphabet = frozenset(letters if len(letters) <= MAX_ALPHABET_SIZE else ())
    return LanguageDictionary(bands, alphabet)
