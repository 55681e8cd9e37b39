"""Lookup of the model's selection in a user's message, and its expansion to whole sentences.

A selection can omit a negation or the subject, so it is only used to locate the quotation. An ambiguous sentence
boundary is ignored: a quotation that is too long is still true, whereas one that is too short may not be.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import pairwise

import regex

from knowledge.search.terms import ALPHANUMERIC_RUN_PATTERN, UNSPACED_SCRIPT_PATTERN, normalize_word

# A sentence shorter than this, such as "Not really.", depends on its neighbors. Bytes are comparable across scripts.
MIN_INDEPENDENT_SENTENCE_BYTES = 14
MAX_ABBREVIATION_CHARS = 4
QUESTION_MARKS = ("?", "？", "؟")
OMISSION_MARK = "…"
# Symbols are tokens, so that A+ differs from A-, and C++ from C#.
TOKEN_PATTERN = regex.compile(
    rf"{UNSPACED_SCRIPT_PATTERN}|{ALPHANUMERIC_RUN_PATTERN}(?:['’]{ALPHANUMERIC_RUN_PATTERN})*|[[\p{{S}}#%-]--`]",
    regex.V1,
)
CODE_OR_BLOCKQUOTE_PATTERN = regex.compile(r"```.*?(?:```|\Z)|^>.*?$", regex.DOTALL | regex.MULTILINE)
BOUNDARY_PATTERN = regex.compile(
    # A colon at the end of a line introduces a list or a quotation, which extends to the next blank line.
    r"(?P<enclosed>[:：][ \t]*\n\s*+(?:[^\n]++|\n(?![ \t]*\n))*+"
    # A sentence inside quotation marks or parentheses depends on the sentence around it.
    r"""|"[^"]*+"|[“„][^“”„]*+[”“]|«[^«»]*+»|「[^「」]*+」|\([^()]*+\)|(?<!\w)['‘](?:[^'‘’]|\b['’]\b)*+['’]"""
    r"|\.{2,}+)"
    r"|(?P<period>\.)\s++|[!?؟।]++\s++|[。！？]++\s*+|\n[ \t]*+\n\s*+"
)
LAST_WORD_PATTERN = regex.compile(r"\S*$", regex.REVERSE)


@dataclass(frozen=True)
class Quotation:
    text: str  # These are the whole sentences that contain the selection, with whitespace collapsed.
    preceding_text: str  # This is the part of the message before `text`.


def tokenize_text(text: str) -> list[str]:
    """Return the words and symbols of `text` in lowercase, without punctuation."""
    return [normalize_word(token) for token in TOKEN_PATTERN.findall(text)]


def contains_phrase(text: str, phrase: str) -> bool:
    """Return whether the tokens of `phrase` occur consecutively in `text`. An empty phrase never does."""
    return _find_phrase_span(text, phrase) is not None


def find_phrase(text: str, phrase: str) -> str:
    """Return `phrase` as `text` spells it outside code blocks and blockquotes, or "" if it does not occur."""
    own_text = _omit_pasted_text(text)
    start, end = _find_phrase_span(own_text, phrase) or (0, 0)
    return " ".join(own_text[start:end].split())


def find_quotation(text: str, selection: str) -> Quotation | None:
    """Return the sentences of `text` around the last occurrence of `selection`, or None if it does not occur.

    Code blocks and blockquotes are neither searched nor quoted, because their author is not the user.
    """
    own_text = _omit_pasted_text(text)
    span = _find_phrase_span(own_text, selection)
    if span is None:
        return None
    boundaries = _list_boundaries(own_text)
    start = max(offset for offset in boundaries if offset <= span[0])
    end = min(offset for offset in boundaries if offset >= span[1])
    return Quotation(" ".join(own_text[start:end].split()), own_text[:start])


def _omit_pasted_text(text: str) -> str:
    return str(CODE_OR_BLOCKQUOTE_PATTERN.sub(OMISSION_MARK, text))


def _find_phrase_span(text: str, phrase: str) -> tuple[int, int] | None:
    """Return the start and end offsets of the last occurrence of `phrase` in `text`."""
    phrase_tokens = tokenize_text(phrase)
    if not phrase_tokens:
        return None
    matches = list(TOKEN_PATTERN.finditer(text))
    tokens = [normalize_word(match[0]) for match in matches]
    token_count = len(phrase_tokens)
    for index in range(len(tokens) - token_count, -1, -1):
        if tokens[index] == phrase_tokens[0] and tokens[index : index + token_count] == phrase_tokens:
            return matches[index].start(), matches[index + token_count - 1].end()
    return None


def _list_boundaries(text: str) -> Sequence[int]:
    """Return 0, the length of `text`, and the offsets at which it can be split without changing its meaning."""
    offsets = [0, *_iter_sentence_starts(text), len(text)]
    is_independent = [
        len(text[start:end].strip().encode(errors="replace")) >= MIN_INDEPENDENT_SENTENCE_BYTES
        for start, end in pairwise(offsets)
    ]
    inner_offsets = [
        offset for offset, neighbors in zip(offsets[1:-1], pairwise(is_independent), strict=True) if all(neighbors)
    ]
    return [0, *inner_offsets, len(text)]


def _iter_sentence_starts(text: str) -> Iterator[int]:
    for match in BOUNDARY_PATTERN.finditer(text):
        if match["enclosed"] or match.end() == len(text):
            continue
        if not (match["period"] and _may_end_abbreviation(text, match.start(), text[match.end()])):
            yield match.end()


def _may_end_abbreviation(text: str, period_offset: int, next_char: str) -> bool:
    """Return whether the period may belong to a word such as "Dr.", "e.g." or "approx."."""
    match = LAST_WORD_PATTERN.search(text, endpos=period_offset)
    word = match[0] if match else ""
    is_title = word.istitle() and len(word) <= MAX_ABBREVIATION_CHARS
    return is_title or len(word) == 1 or "." in word or next_char.islower() or next_char.isdigit()
