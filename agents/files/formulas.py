"""Escaping of CSV cells that a spreadsheet application would evaluate as formulas.

The application chooses the delimiter by its locale, so the text is checked under each delimiter that it may assume.
"""

import re
from collections.abc import Iterator, Set
from itertools import pairwise

DELIMITERS = ",;\t"
DECLARED_DELIMITER_PATTERN = re.compile(r'\ufeff?"?sep=(.)', re.IGNORECASE)  # Excel obeys such a first line.
FORMULA_START_PATTERN = re.compile(r'\ufeff?(?:"[\s"]*|\s*)(?=[=+@-])')
# A signed number, optionally with a currency or percent sign, or a run of dashes.
SAFE_CELL_PATTERN = re.compile(
    r"\s*([+-]\s?[$€£¥]?\s?[\d.,]+( \d{3}([.,]\d+)?)*(e[+-]?\d+)?\s?[%$€£¥]?|-+)\s*", re.IGNORECASE
)
ARITHMETIC_CHARS = "0123456789.,; \t\n+-*/^&=<>%:)"
# A function call, a DDE link and an external reference each need one of these characters.
INVOCATION_PATTERN = re.compile(r"[(|!\[]")


def escape_formulas(text: str, original_text: str) -> str:
    """Insert an apostrophe before every formula in `text`, unless `original_text` has the same cell."""
    delimiters = DELIMITERS
    if declaration := DECLARED_DELIMITER_PATTERN.match(text):
        delimiters += declaration[1]
    original_cells_by_delimiter = {
        delimiter: {cell for _, cell in _iter_signed_cells(original_text, delimiter)} for delimiter in delimiters
    }
    all_original_cells = set().union(*original_cells_by_delimiter.values())
    offsets = {
        offset
        for delimiter, original_cells in original_cells_by_delimiter.items()
        for offset, cell in _iter_signed_cells(text, delimiter)
        if cell not in original_cells and not _is_inert(cell, all_original_cells)
    }
    boundaries = [0, *sorted(offsets), len(text)]
    return "'".join(text[start:end] for start, end in pairwise(boundaries))


def _iter_signed_cells(text: str, delimiter: str) -> Iterator[tuple[int, str]]:
    """Yield the offset of the first character and the value of each cell that starts with one of `=+@-`."""
    cell_pattern = rf'\ufeff?(?:"(?:[^"]++|"")*+"?)?[^{re.escape(delimiter)}\r\n]*'
    for cell_match in re.finditer(cell_pattern, text):
        if start_match := FORMULA_START_PATTERN.match(cell_match[0]):
            value = cell_match[0][start_match.end() :]
            is_quoted = '"' in start_match[0]
            yield cell_match.start() + start_match.end(), value.removesuffix('"') if is_quoted else value


def _is_inert(cell: str, original_cells: Set[str]) -> bool:
    """Return whether `cell` is a number, or several cells of another delimiter that cannot combine into a call.

    The row `-5.20,Coffee` is a single cell if the delimiter is a semicolon, and escaping it would corrupt the amount.
    """
    if SAFE_CELL_PATTERN.fullmatch(cell):
        return True
    for delimiter in DELIMITERS:
        first_cell, separator, remainder = cell.partition(delimiter)
        if separator and (SAFE_CELL_PATTERN.fullmatch(first_cell) or first_cell in original_cells):
            return not _can_invoke(remainder)
    return False


def _can_invoke(remainder: str) -> bool:
    """Return whether `remainder`, after a number and a delimiter, can continue a formula that contains a call."""
    prefix = remainder.removesuffix(remainder.lstrip(ARITHMETIC_CHARS))
    expression = prefix.rstrip(DELIMITERS + " ")
    # A word that follows a number and a separator, with no operator between them, is a syntax error.
    is_syntax_error = not expression or (expression != prefix and expression[-1].isdigit())
    return not is_syntax_error and bool(INVOCATION_PATTERN.search(remainder))
