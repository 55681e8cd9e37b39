"""Ranges of a file's lines: fitting them to a token budget, and parsing the ranges that the model requests."""

import re
from collections.abc import Iterator, Sequence

from agents.prompts.tokens import approximate_tokens
from knowledge.documents.contents import FileContents
from runtime.errors import ToolError

RANGE_PATTERN = re.compile(r"\D*(\d{1,9})\s*(?:(-|–|to|:|\.\.)\s*(\d{1,9})?)?\D*")
MAX_CHARS_PER_TOKEN = 8


def fit_span(texts: Sequence[str], span: range, max_tokens: int) -> range:
    """Return a prefix of `span` whose `texts` fit in `max_tokens`. It includes the first element regardless."""
    # A character count gives a cheap upper bound, which the token estimate then shrinks proportionally.
    char_count = 0
    end = span.start
    while end < span.stop:
        char_count += len(texts[end])
        if char_count > max_tokens * MAX_CHARS_PER_TOKEN:
            break
        end += 1
    while end > span.start + 1:
        token_count = approximate_tokens("".join(texts[span.start : end]))
        if token_count <= max_tokens:
            break
        end = span.start + (end - span.start) * max_tokens // token_count
    return range(span.start, min(span.stop, max(end, span.start + 1)))


def fit_page_aligned_span(contents: FileContents, span: range, max_tokens: int) -> range:
    """Return a prefix of `span` like `fit_span`, but end it at a page boundary if it contains one."""
    fitted_span = fit_span(contents.lines, span, max_tokens)
    if fitted_span.stop < span.stop and contents.page_start_indexes:
        aligned_end = contents.page_start_indexes[contents.get_page_number(fitted_span.stop) - 1]
        return range(span.start, aligned_end) or fitted_span
    return fitted_span


def split_into_spans(contents: FileContents, max_tokens: int) -> Iterator[range]:
    """Yield consecutive page-aligned spans that cover all of `contents`."""
    remaining_span = contents.full_span
    while remaining_span:
        span = fit_page_aligned_span(contents, remaining_span, max_tokens)
        yield span
        remaining_span = remaining_span[len(span) :]


def parse_requested_span(contents: FileContents, pages: str, lines: str) -> range:
    """Return the line indexes that the `lines` or else the `pages` argument selects, or all if both are empty."""
    if lines:
        first_line, last_line = _parse_range(lines, len(contents.lines), "lines")
        return range(first_line - 1, last_line)
    if not pages:
        return contents.full_span
    if not contents.page_start_indexes:
        if re.fullmatch(r"1(\D.*)?", pages):  # Models assume that every file has a first page.
            return contents.full_span
        raise ToolError(f"It has no pages, but {contents.size_label}: give lines.")
    first_page, last_page = _parse_range(pages, len(contents.page_start_indexes), "pages")
    return contents.get_page_span(first_page, last_page)


def _parse_range(text: str, max_number: int, unit: str) -> tuple[int, int]:
    """Return the inclusive, 1-based bounds of a range such as "3", "3-7" or "3-", clamped to `max_number`."""
    match = RANGE_PATTERN.fullmatch(text)
    if not match:
        raise ToolError(f'Give {unit} as one number or one range, such as "3" or "3-7".')
    first_digits, separator, last_digits = match.groups()
    first = max(int(first_digits), 1)
    default_last = max_number if separator else first
    last = min(max(int(last_digits or default_last), 1), max_number)
    if first > last:
        raise ToolError(f"It has {unit} 1-{max_number}: ask for some of those.")
    return first, last
