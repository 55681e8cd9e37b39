"""Build cells and grids for the spreadsheet parsers."""

from collections.abc import Iterable, Iterator
from datetime import date

from knowledge.parsers.office.number_formats import apply_number_format, is_identifier_format
from knowledge.parsers.table import Cell, Grid

type MergedRange = tuple[int, int, int]  # The 0-based indexes of the first row, the first column and the last row.
type CommentsByPosition = dict[tuple[int, int], str]  # The key is the 0-based row index and column index.


def build_cell(value: object, number_format: str, *, is_strikethrough: bool = False) -> str:
    """Return the display text of `value`, as a `Cell` if SQL queries need a different value."""
    text = apply_number_format(value, number_format)
    display_text = f"~~{text}~~" if is_strikethrough else text
    if isinstance(value, int | float) and not isinstance(value, bool) and not is_identifier_format(number_format):
        return Cell(display_text, text, value)
    if isinstance(value, date):
        return Cell(display_text, apply_number_format(value, "ymd"))
    if is_strikethrough and text:
        return Cell(display_text, text)
    return text


def build_sheet_grid(
    sheet_name: str,
    rows: Iterable[list[str]],
    merged_ranges: Iterable[MergedRange],
    comments: CommentsByPosition,
    is_hidden: bool,
) -> Grid:
    location = f"sheet {sheet_name}"
    if is_hidden:
        location += " (hidden)"
    expanded_rows = _expand_merged_cells(rows, merged_ranges)
    return Grid(_append_comments(expanded_rows, comments), location)


def _expand_merged_cells(rows: Iterable[list[str]], merged_ranges: Iterable[MergedRange]) -> Iterator[list[str]]:
    """Yield `rows` with the text of each merged cell repeated in every non-empty row that it spans."""
    ranges_by_first_row: dict[int, dict[int, int]] = {}
    for first_row_index, column_index, last_row_index in merged_ranges:
        ranges_by_first_row.setdefault(first_row_index, {})[column_index] = last_row_index
    spanning_cells: dict[int, tuple[str, int]] = {}  # Maps a column index to a merged cell's text and last row index.
    for row_index, row in enumerate(rows):
        for column_index, (text, last_row_index) in spanning_cells.items():
            if row_index <= last_row_index and any(row):
                row += [""] * (column_index + 1 - len(row))
                row[column_index] = text
        for column_index, last_row_index in ranges_by_first_row.get(row_index, {}).items():
            if column_index < len(row):
                spanning_cells[column_index] = (row[column_index], last_row_index)
        yield row


def _append_comments(rows: Iterator[list[str]], comments: CommentsByPosition) -> Iterator[list[str]]:
    """Yield `rows` with each comment appended to its cell. Add empty rows and cells for comments beyond the data."""
    row_count = 0
    row: list[str] = []
    for (row_index, column_index), comment in sorted(comments.items()):
        while row_count <= row_index:
            if row_count:
                yield row
            row = next(rows, [])
            row_count += 1
        row += [""] * (column_index + 1 - len(row))
        row[column_index] = Cell.append_comment(row[column_index], comment)
    if row_count:
        yield row
    yield from rows
