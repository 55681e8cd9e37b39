"""The input and output types of the search index, and snippet extraction."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field

from knowledge.search.sentences import SENTENCE_END_PATTERN
from knowledge.search.terms import iter_term_spans

MAX_WORD_BACKTRACK_CHARS = 20
# Only matches in this leading fraction of a snippet count, because the words after a match are often the answer.
SNIPPET_MATCH_RATIO = 0.75
TRAILING_PARTIAL_WORD_PATTERN = re.compile(r"\s\S{0,20}$")


@dataclass(frozen=True)
class Chunk:
    """A span of text that is indexed and retrieved as a unit."""

    text: str
    location: str = ""  # A page, a heading, a sheet and row, or a speaker. It is indexed with the text.


@dataclass(frozen=True)
class SearchHit:
    """A chunk that a search returned, with its scores.

    Attributes:
        score: The hybrid score. It is comparable only within one search.
        evidence: The absolute relevance from `compute_evidence`. It is comparable between searches.
        semantic_score: A score dominated by vector similarity, for ranking hits that share few terms with the query.
        chunk_id: The row id, which increases through the chunks of a key.
        term_weights: The weight of each query term.
        match_position: The position of the best vector match, as a fraction of the length of `text`.
    """

    namespace: str
    key: str
    text: str
    location: str
    score: float
    evidence: float = 0.0
    semantic_score: float = 0.0
    chunk_id: int = 0
    term_weights: Mapping[str, float] = field(default_factory=dict, repr=False)
    match_position: float = 0.0

    def extract_snippet(self, max_chars: int) -> str:
        """Return at most `max_chars` characters around the best match, with "…" at each truncated end."""
        if len(self.text) <= max_chars:
            return self.text
        length = max(max_chars - 2, 0)  # Two characters are reserved for the ellipses.
        start = self._find_snippet_start(length)
        snippet = self.text[start : start + length]
        if start + length < len(self.text):
            snippet = TRAILING_PARTIAL_WORD_PATTERN.sub("", snippet) + "…"
        if start:
            snippet = "…" + snippet
        return snippet[:max_chars]

    def _find_snippet_start(self, length: int) -> int:
        """Return the offset of the span of `length` characters that covers the most query term weight.

        Ties go to a span that starts a sentence, and then to the span nearest to `match_position`.
        """
        term_spans = [span for span in iter_term_spans(self.text) if span[2] in self.term_weights]
        sentence_starts = {0, *(match.end() for match in SENTENCE_END_PATTERN.finditer(self.text))}
        match_offset = self.match_position * len(self.text)
        max_start = len(self.text) - length

        def score_start(start: int) -> tuple[float, bool, float]:
            counted_length = length if start == max_start else length * SNIPPET_MATCH_RATIO
            end = start + counted_length
            covered_terms = {
                term for term_start, term_end, term in term_spans if start <= term_start and term_end <= end
            }
            weight = round(sum(self.term_weights[term] for term in covered_terms), 6)
            return weight, start in sentence_starts, -abs(start + length / 2 - match_offset)

        starts_before_terms = {self._find_word_start(max(start - length // 3, 0)) for start, _, _ in term_spans}
        centered_start = self._find_word_start(max(int(match_offset - length / 2), 0))
        starts = {*sentence_starts, *starts_before_terms, centered_start}
        return max(sorted({min(start, max_start) for start in starts}), key=score_start)

    def _find_word_start(self, offset: int) -> int:
        """Return the start of the word at `offset`, or `offset` itself if no space precedes it closely."""
        space_index = self.text.rfind(" ", max(offset - MAX_WORD_BACKTRACK_CHARS, 0), offset)
        return space_index + 1 if space_index >= 0 else offset
