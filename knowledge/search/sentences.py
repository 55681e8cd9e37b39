"""Language-independent sentence segmentation."""

import re
from itertools import pairwise

SENTENCE_END_PATTERN = re.compile(
    r"""(?<=[.!?…؟।])(?<!\b[A-Z]\.)(?<!\b[DMS][rst]\.)(?<!Mrs\.)["”')]*\s+|[。！？]+|\n\s*"""
)
# Users often append a question to a statement without ending the sentence first.
QUESTION_BOUNDARY_PATTERN = re.compile(
    r"(?:[,;:–—]|\b(?:also|btw|and)) (?=wh(?:at|en|ere|ich|om?)\b|how\b)| (?=Wh(?:at|en|ere|ich|om?)\b|How\b)"
)
CLAUSE_BOUNDARY_PATTERNS = (re.compile(r"[,;:]\s+|\s[-–—]\s|[，；、]"), re.compile(r"\s+"))  # In order of preference.
QUESTION_MARK_PATTERN = re.compile("[?？؟]")
MIN_SENTENCE_BYTES = 24  # Unlike characters, UTF-8 bytes measure content about equally in all scripts.
MAX_SENTENCE_CHARS = 200
MIN_SUBQUERY_CHARS = 4
MAX_SUBQUERY_COUNT = 3


def partition_sentences(text: str) -> list[str]:
    """Split `text` into sentences whose concatenation equals `text`.

    A very short sentence is merged with the next one, and a very long one is split at clause boundaries.
    """
    boundaries = [0]
    sentence_ends = [match.end() for match in SENTENCE_END_PATTERN.finditer(text)]
    for end in (*sentence_ends, len(text)):
        if not is_short_sentence(text[boundaries[-1] : end]):
            boundaries += _split_long_sentence(text, boundaries[-1], end)
    if len(boundaries) > 1:
        boundaries.pop()  # The last sentence absorbs any short remainder.
    boundaries.append(len(text))
    return [text[start:end] for start, end in pairwise(boundaries)]


def split_sentences(text: str) -> list[str]:
    """Return the non-empty sentences of `text`, without surrounding whitespace."""
    sentences = (sentence.strip() for sentence in partition_sentences(text))
    return [sentence for sentence in sentences if sentence]


def expand_to_adjacent_sentences(text: str, excerpt: str, max_chars: int) -> str:
    """Extend `excerpt` with adjacent whole sentences of `text`, up to `max_chars`, preferring following sentences."""
    start = text.find(excerpt)
    if start < 0:
        return excerpt
    end = start + len(excerpt)
    following_sentences = partition_sentences(text[end : end + 2 * max_chars])
    preceding_sentences = partition_sentences(text[max(start - 2 * max_chars, 0) : start])
    while True:
        previous_length = end - start
        if following_sentences and end - start + len(following_sentences[0].rstrip()) <= max_chars:
            end += len(following_sentences.pop(0))
        if preceding_sentences and end - start + len(preceding_sentences[-1]) <= max_chars:
            start -= len(preceding_sentences.pop())
        if end - start == previous_length:
            return text[start:end].strip()


def split_after_patterns(text: str, *patterns: re.Pattern[str]) -> list[str]:
    """Split `text` at the end of every match of any of `patterns`, keeping all characters."""
    match_ends = (match.end() for pattern in patterns for match in pattern.finditer(text))
    boundaries = sorted({0, *match_ends, len(text)})
    return [text[start:end] for start, end in pairwise(boundaries)]


def is_short_sentence(text: str) -> bool:
    return len(text.strip().encode(errors="replace")) < MIN_SENTENCE_BYTES


def extract_subqueries(text: str) -> list[str]:
    """Return the sentences of a multi-sentence message that are worth a separate search.

    Questions come first. Otherwise the order runs from both ends of the message toward its middle.
    """
    sentences = [
        sentence
        for fragment in split_after_patterns(text, SENTENCE_END_PATTERN, QUESTION_BOUNDARY_PATTERN)
        for sentence in split_sentences(fragment)
        if len(sentence) >= MIN_SUBQUERY_CHARS
    ]
    if len(sentences) <= 1:
        return []
    outermost_pairs = zip(reversed(sentences), sentences, strict=True)
    outermost_first = dict.fromkeys(sentence for pair in outermost_pairs for sentence in pair)
    questions_first = sorted(outermost_first, key=lambda sentence: not QUESTION_MARK_PATTERN.search(sentence))
    return questions_first[:MAX_SUBQUERY_COUNT]


def _split_long_sentence(text: str, start: int, end: int) -> list[int]:
    """Bisect `text[start:end]` into fragments of at most `MAX_SENTENCE_CHARS`, and return their end offsets."""
    if end - start <= MAX_SENTENCE_CHARS:
        return [end]
    split_offset = _find_split_offset(text, start, end)
    return _split_long_sentence(text, start, split_offset) + _split_long_sentence(text, split_offset, end)


def _find_split_offset(text: str, start: int, end: int) -> int:
    """Return the most central clause boundary in the middle half of `text[start:end]`, or else the midpoint."""
    midpoint = (start + end) // 2
    margin = (end - start) // 4
    for pattern in CLAUSE_BOUNDARY_PATTERNS:
        offsets = [match.end() for match in pattern.finditer(text, start + margin, end - margin)]
        if offsets:
            return min(offsets, key=lambda offset: abs(offset - midpoint))
    return midpoint
