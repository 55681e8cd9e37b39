"""Extract a PDF page's text in drawing order, split into fragments wherever a gap is wider than a space."""

import ctypes
import math
import re
from dataclasses import dataclass
from typing import Any

from pypdfium2 import raw

from knowledge.parsers.pdf.dehyphenation import LINE_END_HYPHEN
from knowledge.parsers.superscripts import SCRIPT_END, SUPERSCRIPT_START, render_script_markers

WORD_PATTERN = re.compile(rf"[^\s{LINE_END_HYPHEN}]+{LINE_END_HYPHEN}?")
LINE_PATTERN = re.compile(rf"[^\r\n{LINE_END_HYPHEN}]+{LINE_END_HYPHEN}?")
LIST_MARKER_PATTERN = re.compile(r"[^\w$€£]|\(?(\d+|[a-z]|[ivx]+)[.)]")
MAX_SPACE_WIDTH_RATIO = 0.7  # The width of a space, divided by the line height.
MAX_PROSE_CHAR_WIDTH_RATIO = 0.42  # The mean character width, divided by the line height.
MIN_FAST_PATH_LINE_CHARS = 50
PDFIUM_HYPHEN_CODE_POINT = 2  # `FPDFText_GetUnicode` returns this for a hyphen at the end of a line.

type BoundingBox = tuple[float, float, float, float]  # The order is left, bottom, right, top.


@dataclass(eq=False)
class TextFragment:
    """Adjacent words on one line: a whole line of prose, or one cell of a table."""

    text: str
    left: float
    bottom: float
    right: float
    top: float

    def is_on_same_line(self, other: TextFragment) -> bool:
        vertical_overlap = min(self.top, other.top) - max(self.bottom, other.bottom)
        return vertical_overlap > min(self.top - self.bottom, other.top - other.bottom) / 2


def extract_lines(page: Any) -> list[list[TextFragment]]:
    """Return the fragments of each line of `page`, in drawing order."""
    text_layer = _TextLayer(page.get_textpage())
    lines: list[list[TextFragment]] = []
    for line_match in LINE_PATTERN.finditer(text_layer.text):
        if prose_line := text_layer.get_prose_line(*line_match.span()):
            lines.append([prose_line])
            continue
        fragment: TextFragment | None = None
        for word_match in WORD_PATTERN.finditer(text_layer.text, *line_match.span()):
            word = text_layer.get_word(*word_match.span())
            if fragment and _continues_fragment(word, fragment):
                fragment.text += " " + word.text
                fragment.left = min(fragment.left, word.left)
                fragment.right = max(fragment.right, word.right)
                continue
            if not (fragment and word.is_on_same_line(fragment)):
                lines.append([])
            fragment = word
            lines[-1].append(fragment)
    return lines


def _continues_fragment(word: TextFragment, fragment: TextFragment) -> bool:
    """Return whether `word` is within a space of `fragment`, or within an indent if `fragment` is a list marker."""
    gap = max(word.left - fragment.right, fragment.left - word.right)
    height = max(word.top - word.bottom, 1)
    if gap < MAX_SPACE_WIDTH_RATIO * height:
        return gap > -height or word.is_on_same_line(fragment)
    return gap < 3 * height and bool(LIST_MARKER_PATTERN.fullmatch(fragment.text)) and word.text[0].isalpha()


def _decode_code_point(code_point: int) -> str:
    """Return exactly one character for a PDFium code point. Control characters except CR and LF become spaces."""
    if code_point == PDFIUM_HYPHEN_CODE_POINT:
        return LINE_END_HYPHEN
    if code_point > 31 or code_point in (10, 13):
        return chr(min(code_point, 0xFFFD))
    return " "


class _TextLayer:
    """The characters of a page and their positions.

    Only the first and last character of a word are measured, because measuring all of them takes three times as long.
    """

    def __init__(self, textpage: Any) -> None:
        self._textpage = textpage  # This reference keeps the raw handle valid.
        self._handle = textpage.raw
        self._rect = raw.FS_RECTF()
        self._rect_pointer = ctypes.byref(self._rect)
        char_count = textpage.count_chars()
        self.text: str = textpage.get_text_range(errors="surrogatepass")
        if len(self.text) != char_count:  # Indexes into the text must equal PDFium's character indexes.
            code_points = (raw.FPDFText_GetUnicode(self._handle, index) for index in range(char_count))
            self.text = "".join(map(_decode_code_point, code_points))
        sample_indexes = range(0, char_count, char_count // 9 + 1)
        angles = sorted(raw.FPDFText_GetCharAngle(self._handle, index) for index in sample_indexes)
        self._quarter_turn_count = round(angles[len(angles) // 2] / (math.pi / 2)) % 4 if angles else 0

    def get_prose_line(self, start: int, end: int) -> TextFragment | None:
        """Return a line as one fragment without measuring its words, or None if this fast path does not apply.

        It applies to a long line without digits that occupies one rectangle and is too dense to contain a gap.
        """
        text = self.text[start:end].rstrip()
        if (
            len(text) < MIN_FAST_PATH_LINE_CHARS
            or re.search(r"^\s|\d|  ", text)
            or raw.FPDFText_CountRects(self._handle, start, len(text)) > 1
        ):
            return None
        left, bottom, _, top = self._get_char_box(start)
        _, _, right, _ = self._get_char_box(start + len(text) - 1)
        if 0 < right - left < MAX_PROSE_CHAR_WIDTH_RATIO * len(text) * (top - bottom):
            return TextFragment(text, left, bottom, right, top)
        return None

    def get_word(self, start: int, end: int) -> TextFragment:
        text = self.text[start:end]
        first_box = self._get_char_box(start)
        last_box = self._get_char_box(end - 1) if end - start > 1 else first_box
        if not text.isalpha() and re.search(r".\d", text):
            text = self._render_superscripts(start, end, first_box)
        first_left, bottom, first_right, top = first_box
        last_left, _, last_right, _ = last_box
        return TextFragment(text, min(first_left, last_left), bottom, max(first_right, last_right), top)

    def _render_superscripts(self, start: int, end: int, first_box: BoundingBox) -> str:
        """Return a word's text, with its superscripts rendered (10^6) if its last digit is one."""
        _, first_bottom, _, first_top = first_box
        height = first_top - first_bottom

        def is_superscript(index: int) -> bool:
            _, bottom, _, top = self._get_char_box(index)
            return bottom > first_bottom + height / 5 and top - bottom < 0.9 * height

        last_digit_index = next((index for index in range(end - 1, start, -1) if self.text[index].isdecimal()), None)
        if last_digit_index is None or not is_superscript(last_digit_index):
            return self.text[start:end]
        marked_text = "".join(
            f"{SUPERSCRIPT_START}{self.text[index]}{SCRIPT_END}" if is_superscript(index) else self.text[index]
            for index in range(start, end)
        )
        return render_script_markers(marked_text)

    def _get_char_box(self, index: int) -> BoundingBox:
        """Return a character's bounding box, in coordinates rotated so that most of the page's text is upright."""
        raw.FPDFText_GetLooseCharBox(self._handle, index, self._rect_pointer)
        rect = self._rect
        box = (rect.left, rect.bottom, rect.right, rect.top)
        for _ in range(self._quarter_turn_count):
            left, bottom, right, top = box
            box = (-top, left, -bottom, right)
        return box
