"""Composition of a working summary: identifier extraction, fallback excerpts, and trimming to a token limit."""

import re
from collections.abc import Callable, Sequence

from memory.repositories.messages import StoredMessage
from memory.summary_text import EXCERPTS_HEADING, IDENTIFIERS_HEADING, SummarySections, parse_sections, render_sections

# It matches URLs, email addresses, paths, currency amounts, and uppercase or numeric codes other than years.
_IDENTIFIER_PATTERN = re.compile(
    r"""https?://[^\s<>"'`)\]]{1,300}
      | (?<![\w.+-])[\w.+-]{1,64}@[\w-]+(?:\.[\w-]+)+
      | (?<![\w/])(?:~|\.{1,2})?(?:/[\w.@-]+){2,}
      | [$€£¥₽]\s?\d[\d,.]*[kKmM]? | (?<![\d,.])\d[\d,.]{0,20}\s?(?:[€₽]|(?:USD|EUR|GBP)\b)
      | (?<![\w-])(?!(?:19|20)\d\d\b)(?=[A-Z-]{0,40}\d)[A-Z0-9][A-Z0-9-]{3,60}(?![\w-])""",
    re.VERBOSE,
)
# Code blocks and stack traces are skipped, because their paths and constants would displace the other identifiers.
_SOURCE_CODE_PATTERN = re.compile(r"^```.*?^```|^ +(?:File \"|at )[^\n]*", re.DOTALL | re.MULTILINE)
_MAX_EXCERPT_CHARS = 160
_MAX_SCANNED_MESSAGES = 2000
_MAX_SCANNED_CHARS = 20_000  # It applies to each message.
_MAX_SECTION_LINES = 300  # This is more than any summary budget can hold.


def compose_summary(
    previous_summary: str,
    generated_summary: str,
    removed_messages: Sequence[StoredMessage],
    max_tokens: int,
    count_tokens: Callable[[str], int],
) -> str:
    """Return the summary that replaces `removed_messages` in the prompt.

    If `generated_summary` has no content, use `previous_summary` with excerpts of the removed messages.
    """
    previous_sections = parse_sections(previous_summary)
    sections = parse_sections(generated_summary)
    if not any(sections.values()):
        excerpt_lines = previous_sections[EXCERPTS_HEADING] + _list_excerpt_lines(removed_messages)
        sections = previous_sections | {EXCERPTS_HEADING: excerpt_lines}
    identifier_lines = previous_sections[IDENTIFIERS_HEADING] + _list_identifier_lines(removed_messages)
    unique_lines_newest_first = dict.fromkeys(reversed(identifier_lines))
    sections[IDENTIFIERS_HEADING] = list(reversed(unique_lines_newest_first))[-_MAX_SECTION_LINES:]
    _trim_sections({IDENTIFIERS_HEADING: sections[IDENTIFIERS_HEADING]}, max_tokens // 4, count_tokens)
    heading_tokens = count_tokens("".join(f"## {heading}\n\n" for heading in sections))
    _trim_sections(sections, max_tokens - heading_tokens, count_tokens)
    return render_sections(sections)


def _list_identifier_lines(messages: Sequence[StoredMessage]) -> list[str]:
    texts = [
        _SOURCE_CODE_PATTERN.sub("", message.text[:_MAX_SCANNED_CHARS])
        for message in messages[-_MAX_SCANNED_MESSAGES:]
        if message.role in ("user", "assistant")
    ]
    return [f"- {match[0].rstrip('.,;:!?')}" for text in texts for match in _IDENTIFIER_PATTERN.finditer(text)]


def _list_excerpt_lines(messages: Sequence[StoredMessage]) -> list[str]:
    return [
        f"- {message.speaker or 'User'}: {' '.join(message.text[:_MAX_EXCERPT_CHARS].split())}"
        for message in messages[-_MAX_SECTION_LINES:]
        if message.role == "user" and message.text
    ]


def _trim_sections(sections: SummarySections, max_tokens: int, count_tokens: Callable[[str], int]) -> None:
    """Trim the line lists in place until they fit: drop the largest section's first line, or halve its only line."""
    token_counts = {heading: sum(count_tokens(line) + 1 for line in lines) for heading, lines in sections.items()}
    while sum(token_counts.values()) > max(max_tokens, 0):
        heading = max(token_counts, key=lambda candidate: token_counts[candidate])
        lines = sections[heading]
        line = lines.pop(0)
        token_counts[heading] -= count_tokens(line) + 1
        if not lines and len(line) > _MAX_EXCERPT_CHARS and heading != IDENTIFIERS_HEADING:
            lines.append(line[: len(line) // 2])
            token_counts[heading] += count_tokens(lines[0]) + 1
