"""Decide whether a hyphen at the end of a line splits a word or belongs to it, which a PDF does not record."""

import re

LINE_END_HYPHEN = "\ufffe"  # PDFium substitutes this character for a hyphen at the end of a line.
HYPHENATED_WORD_PATTERN = re.compile(rf"(?<!\w)(\w+){LINE_END_HYPHEN}\s?(?=([^\W_]+))")
WORD_PATTERN = re.compile(rf"(?<![\w{LINE_END_HYPHEN}])\w+(?:-\w+)?")
LANGUAGES = "en de fr es it pt nl sv da nb fi pl cs hu ro ru uk tr el"
MIN_COMMON_ZIPF_FREQUENCY = 3.0  # This is one occurrence per million words.
LANGUAGE_DETECTION_BAND_COUNT = 400  # wordfreq groups words into frequency bands, the most frequent first.


class Dehyphenator:
    """Joins split words by the document's own spelling so far, or else by word frequency. Uncertain hyphens remain."""

    def __init__(self) -> None:
        self._document_words: set[str] = set()
        self._language = ""

    def dehyphenate_page(self, text: str) -> str:
        """Return `text` with each `LINE_END_HYPHEN` removed or replaced with an ordinary hyphen."""
        self._document_words.update(WORD_PATTERN.findall(text.lower()))
        if LINE_END_HYPHEN not in text:
            return text
        return HYPHENATED_WORD_PATTERN.sub(self._resolve_hyphen, text).replace(LINE_END_HYPHEN, "-")

    def _resolve_hyphen(self, match: re.Match[str]) -> str:
        prefix, suffix = match.groups()  # The suffix is in a lookahead, so it is not part of the replaced text.
        return prefix if self._is_split_word(prefix, suffix) else prefix + "-"

    def _is_split_word(self, prefix: str, suffix: str) -> bool:
        word = (prefix + suffix).lower()
        has_capitalized_suffix = suffix[0].isupper() and not prefix.isupper()
        if not word.isalpha() or has_capitalized_suffix or f"{prefix}-{suffix}".lower() in self._document_words:
            return False
        if word in self._document_words:
            return True
        word_frequency = self._get_zipf_frequency(word)
        has_rare_part = min(map(self._get_zipf_frequency, (prefix, suffix))) < MIN_COMMON_ZIPF_FREQUENCY
        has_short_part = min(len(prefix), len(suffix)) < 4
        return word_frequency >= MIN_COMMON_ZIPF_FREQUENCY or (word_frequency > 0 and (has_rare_part or has_short_part))

    def _get_zipf_frequency(self, word: str) -> float:
        """Return the frequency of `word` in the document's language, which is detected on the first call."""
        import wordfreq

        def count_common_words(language: str) -> int:
            bands = wordfreq.get_frequency_list(language, "small")[:LANGUAGE_DETECTION_BAND_COUNT]
            return sum(len(self._document_words.intersection(band)) for band in bands)

        if not self._language:
            self._language = max(LANGUAGES.split(), key=count_common_words)
        return float(wordfreq.zipf_frequency(word, self._language))
