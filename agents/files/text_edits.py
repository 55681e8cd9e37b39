"""Pure functions that apply an edit to a file's text, and that preserve all bytes outside the edited lines."""

import re
from collections import defaultdict, deque

from runtime.encodings import BYTE_ORDER_MARK, LINE_ENDING_PATTERN
from runtime.errors import ToolError

BULLET_PATTERN = r"[ \t]*(?:[-*+]|\d+\.) (?:\[[ xX]\] )?"


def normalize_text(stored_text: str) -> str:
    """Return `stored_text` without a byte order mark, and with LF line endings."""
    return LINE_ENDING_PATTERN.sub("\n", stored_text.removeprefix(BYTE_ORDER_MARK))


def replace_text(original_text: str, old_text: str, new_text: str) -> str:
    """Return `original_text` with its one occurrence of `old_text` replaced, or `new_text` if `old_text` is empty."""
    old_text = LINE_ENDING_PATTERN.sub("\n", old_text)
    new_text = LINE_ENDING_PATTERN.sub("\n", new_text).replace("\0", "")
    if not old_text:
        return new_text if new_text.endswith("\n") or not new_text else f"{new_text}\n"
    # A match of a whole line or list item takes precedence, so "milk" selects "- milk" and not "- milk powder".
    for prefix_pattern in ("", BULLET_PATTERN):
        line_matches = list(re.finditer(rf"^{prefix_pattern}({re.escape(old_text)})$\n?", original_text, re.MULTILINE))
        if len(line_matches) == 1 and not old_text.endswith("\n"):
            # A deletion also removes the bullet and the line break.
            start, end = line_matches[0].span(1 if new_text else 0)
            return original_text[:start] + new_text + original_text[end:]
    match_count = original_text.count(old_text)
    if match_count != 1:
        hint = "give more of the text around it" if match_count else "read the file, and copy the piece exactly"
        raise ToolError(f"`old` stands {match_count} times in the file, so nothing was changed: {hint}.")
    return original_text.replace(old_text, new_text)


def encode_text(name: str, text: str, stored_text: str) -> bytes:
    """Encode the normalized `text` as UTF-8 with the line endings and the byte order mark of `stored_text`.

    A CSV file gains a byte order mark with its first non-ASCII character, which Excel would otherwise decode wrongly.
    """
    needs_byte_order_mark = name.lower().endswith(".csv") and stored_text.isascii() and not text.isascii()
    text = _restore_line_endings(text, stored_text.removeprefix(BYTE_ORDER_MARK))
    if needs_byte_order_mark or stored_text.startswith(BYTE_ORDER_MARK):
        text = BYTE_ORDER_MARK + text
    return text.encode()


def _restore_line_endings(text: str, stored_text: str) -> str:
    """Give each line of the normalized `text` the ending that it has in `stored_text`.

    A new line gets the ending of the stored line at its index, or else that of the nearest one.
    """
    stored_lines = LINE_ENDING_PATTERN.split(stored_text)[:-1]
    stored_endings = LINE_ENDING_PATTERN.findall(stored_text)
    if not stored_endings:
        return text
    *lines, unterminated_line = text.split("\n")
    prefix_count = _count_common_prefix(lines, stored_lines)
    suffix_count = _count_common_prefix(lines[prefix_count:][::-1], stored_lines[prefix_count:][::-1])
    stored_end = len(stored_lines) - suffix_count
    endings_by_line: dict[str, deque[str]] = defaultdict(deque)
    for index in range(prefix_count, stored_end):
        endings_by_line[stored_lines[index]].append(stored_endings[index])
    endings = stored_endings[:prefix_count]
    for index in range(prefix_count, len(lines) - suffix_count):
        known_endings = endings_by_line[lines[index]]
        nearest_index = max(min(index, stored_end - 1), 0)
        endings.append(known_endings.popleft() if known_endings else stored_endings[nearest_index])
    endings += stored_endings[stored_end:]
    return "".join(line + ending for line, ending in zip(lines, endings, strict=True)) + unterminated_line


def _count_common_prefix(lines: list[str], other_lines: list[str]) -> int:
    pairs = enumerate(zip(lines, other_lines, strict=False))
    return next((index for index, (line, other) in pairs if line != other), min(len(lines), len(other_lines)))
