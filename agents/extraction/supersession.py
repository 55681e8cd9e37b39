"""The rule by which a new profile line replaces an older one: it must supersede all of it."""

from collections.abc import Collection

from agents.extraction.quotation import tokenize_text
from knowledge.search.terms import get_word_terms
from memory.profile import HEALTH_PATTERN, strip_date_prefix


def find_superseded_line(
    replaces: str, new_line: str, profile_lines: list[str], retracted_lines: Collection[str]
) -> str | None:
    """Return the one line of `profile_lines` that `replaces` identifies and `new_line` supersedes entirely.

    Every token of that line must be in `replaces`, which declares it outdated, or be repeated in `new_line`.
    A line about health must be repeated in full, because the model may declare a line outdated for one of its clauses.
    That does not apply to `retracted_lines`, whose quotation the user has edited out of its message.
    """
    outdated_stems = _extract_stems(replaces)
    new_stems = _extract_stems(new_line)

    def is_superseded(line: str) -> bool:
        is_protected = HEALTH_PATTERN.search(line) and line not in retracted_lines
        covered_stems = new_stems if is_protected else new_stems | outdated_stems
        return bool(outdated_stems) and outdated_stems <= _extract_stems(line) <= covered_stems

    candidates = list(filter(is_superseded, profile_lines))
    if len(candidates) > 1:
        outdated_tokens = _tokenize_line(replaces)
        candidates = [line for line in candidates if _tokenize_line(line) == outdated_tokens][:1]
    return candidates[0] if candidates else None


def _tokenize_line(line: str) -> list[str]:
    return tokenize_text(strip_date_prefix(line.strip()))


def _extract_stems(line: str) -> set[str]:
    """Return the stem of each word of `line` after its date, and each symbol."""
    return {next(iter(get_word_terms(token)), token) for token in _tokenize_line(line)}
