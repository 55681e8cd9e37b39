"""Detection of repetition loops in generated text."""

import re

from engine.model import ModelRequest

MIN_LOOP_CHARS = 1000
MIN_LOOP_REPEATS = 5
MAX_DATA_ROW_REPEATS = 128  # Identical rows are normal in a matrix, a blank form or sample data.
SPELLED_OUT_REPEAT_COUNT = 100  # A count that is not written in digits is assumed to have this value.

_SUFFIX_CHARS = 48  # The distance to an earlier occurrence of a suffix of this length is a candidate period.
_WORD_PATTERN = re.compile(r"[^\W\d]{2}")
# This matches a row of a table, an array, LaTeX or CSV.
_DATA_ROW_PATTERN = re.compile(r"\n *[|\[({]|\\\\ *\n|\S[,;\t]\S+[,;\t]\S")
_REPEAT_COUNT_PATTERN = re.compile(
    r"\b(?:(\d{1,4})|(?:twen|thir|for|fif|six|seven|eigh|nine)ty(?:-\w+)?|hundred|dozen|ten|twelve|fifteen)"
    r" ?(?:times|copies|lines|veces|fois|mal|раза?|[x×])\b|(?:(\d{1,4})|[十百])[一二三四五六七八九]? ?[遍次回行]",
    re.IGNORECASE,
)


def get_requested_repeat_count(request: ModelRequest) -> int:
    """Return the number of repetitions that the last user message requests ("write this line 50 times"), or 0."""
    user_text = next((message.text for message in reversed(request.messages) if message.role == "user"), "")
    unquoted_text = user_text.rpartition("</quoted>")[2]
    matches = _REPEAT_COUNT_PATTERN.finditer(unquoted_text)
    return max((int(match[1] or match[2] or SPELLED_OUT_REPEAT_COUNT) for match in matches), default=0)


def truncate_repetition(text: str, requested_repeat_count: int = 0) -> str | None:
    """If `text` ends in a repetition loop, return it truncated after the first period. Otherwise return None.

    Twice `requested_repeat_count` repetitions are allowed, because models count inaccurately.
    """
    suffix = text[-_SUFFIX_CHARS:]
    suffix_start = len(text) - _SUFFIX_CHARS
    occurrence_start = suffix_start
    for _ in range(MIN_LOOP_REPEATS):  # The suffix may occur more than once per period.
        occurrence_start = text.rfind(suffix, 0, occurrence_start + _SUFFIX_CHARS - 1)
        period = suffix_start - occurrence_start
        min_loop_length = max(MIN_LOOP_CHARS, MIN_LOOP_REPEATS * period)
        if occurrence_start < 0 or min_loop_length > len(text):
            return None
        loop_start = len(text) - min_loop_length
        if text[loop_start:-period] == text[loop_start + period :]:
            while loop_start and text[loop_start - 1] == text[loop_start - 1 + period]:
                loop_start -= 1
            truncated_text = text[: loop_start + period]
            max_repeats = 2 * requested_repeat_count
            if _ends_with_data(truncated_text, period):
                max_repeats = max(max_repeats, MAX_DATA_ROW_REPEATS)
            return None if len(text) - loop_start < max_repeats * period else truncated_text
    return None


def _ends_with_data(text: str, period: int) -> bool:
    """Return whether the last `period` characters are numbers, a data row or one line of a code block."""
    unit = text[-period:]
    if not _WORD_PATTERN.search(unit):
        return True
    is_single_line = unit.count("\n") == 1
    # The unit may start in the middle of a row, so only two copies of it are certain to contain a complete row.
    return is_single_line and bool(_DATA_ROW_PATTERN.search(2 * unit) or text.count("```") % 2)
