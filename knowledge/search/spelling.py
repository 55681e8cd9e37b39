"""Corrects typos in a query. A word in neither the dictionary nor the index is replaced by one at edit distance 1."""

import json
import re
import sqlite3
from collections.abc import Collection, Iterable
from contextlib import closing
from pathlib import Path

from knowledge.search.lexicon import LanguageDictionary, Lexicon
from knowledge.search.store import ROWID_STRIDE, SearchScope
from knowledge.search.terms import get_word_terms, iter_word_spans, normalize_word
from knowledge.sql import IN_JSON_ARRAY, open_read_only_connection

CORRECTABLE_WORD_PATTERN = re.compile(r"[^\W\d_]{3,20}")
MAX_CORRECTION_COUNT = 4  # A text with more unknown words is probably source code or another language.
MIN_NAME_CHARS = 5  # A shorter word has too many neighbors at edit distance 1.


def correct_spelling(text: str, lexicon: Lexicon, database_path: Path, scope: SearchScope) -> str:
    """Return `text` with up to `MAX_CORRECTION_COUNT` unknown words corrected, longest first."""
    words = [word for _, _, word in iter_word_spans(text)]
    dictionary = lexicon.select_dictionary([normalize_word(word) for word in words])
    non_dictionary_words = {
        word
        for word in words
        if CORRECTABLE_WORD_PATTERN.fullmatch(word) and normalize_word(word) not in dictionary.frequency_bands
    }
    if not non_dictionary_words:
        return text
    with closing(open_read_only_connection(database_path)) as connection:
        vocabulary = _IndexVocabulary(connection, scope)
        indexed_stems = vocabulary.filter_indexed(map(_get_stem, non_dictionary_words))
        unknown_words = [
            word for word in non_dictionary_words if _get_stem(word) not in indexed_stems and not word.isupper()
        ]
        unknown_words.sort(key=lambda word: (-len(word), word))
        for word in unknown_words[:MAX_CORRECTION_COUNT]:
            if correction := _find_correction(normalize_word(word), dictionary, vocabulary):
                text = re.sub(rf"\b{word}\b", correction, text)
    return text


class _IndexVocabulary:
    """The terms indexed in a scope. Excluded keys do not count, because the query's own message is indexed too."""

    def __init__(self, connection: sqlite3.Connection, scope: SearchScope) -> None:
        self._connection = connection
        self._excluded_keys_json = json.dumps(list(scope.excluded_keys))
        sql = f"SELECT id FROM shelves WHERE name {IN_JSON_ARRAY}"
        self._namespace_ids = [row[0] for row in connection.execute(sql, (json.dumps(list(scope.namespaces)),))]

    def filter_indexed(self, terms: Iterable[str]) -> set[str]:
        """Return the subset of `terms` that occurs in the scope."""
        sql = f"""SELECT requested.value FROM json_each(?) AS requested WHERE EXISTS (
            SELECT 1 FROM postings CROSS JOIN passages ON id = doc / {ROWID_STRIDE}
            WHERE term = requested.value AND key NOT {IN_JSON_ARRAY})"""
        scoped_terms = [f"{namespace_id}x{term}" for term in set(terms) for namespace_id in self._namespace_ids]
        rows = self._connection.execute(sql, (json.dumps(scoped_terms), self._excluded_keys_json))
        return {scoped_term.partition("x")[2] for (scoped_term,) in rows}


def _find_correction(word: str, dictionary: LanguageDictionary, vocabulary: _IndexVocabulary) -> str | None:
    """Return the best word at edit distance 1 from `word`, or None.

    The order of preference is an indexed dictionary word, an indexed name, and then any dictionary word. Among
    dictionary words, transpositions come first and then the most frequent.
    """
    candidates = sorted(_generate_edits(word, dictionary.alphabet) & dictionary.frequency_bands.keys())
    candidates.sort(key=lambda candidate: (sorted(candidate) != sorted(word), dictionary.frequency_bands[candidate]))
    indexed_stems = vocabulary.filter_indexed(map(_get_stem, candidates))
    for candidate in candidates:
        if _get_stem(candidate) in indexed_stems:
            return candidate
    if len(word) >= MIN_NAME_CHARS:
        indexed_names = vocabulary.filter_indexed(_generate_edits(_get_stem(word), dictionary.alphabet))
        if indexed_names:
            return min(indexed_names)
    return candidates[0] if candidates else None


def _generate_edits(word: str, alphabet: Collection[str]) -> set[str]:
    """Return the strings that one deletion, transposition, substitution or insertion produces from `word`."""
    splits = [(word[:index], word[index:]) for index in range(len(word) + 1)]
    deletions = (prefix + suffix[1:] for prefix, suffix in splits)
    transpositions = (prefix + suffix[1:2] + suffix[:1] + suffix[2:] for prefix, suffix in splits)
    substitutions = (prefix + letter + suffix[1:] for prefix, suffix in splits for letter in alphabet)
    insertions = (prefix + letter + suffix for prefix, suffix in splits for letter in alphabet)
    return {*deletions, *transpositions, *substitutions, *insertions}


def _get_stem(word: str) -> str:
    terms = get_word_terms(word)
    return terms[0] if terms else word
