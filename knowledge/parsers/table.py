"""Format the tables of any file format as lines of text in which each value is labeled with its column header."""

import re
from collections.abc import Iterable, Iterator, Sequence
from itertools import chain, groupby, islice, zip_longest
from operator import itemgetter
from typing import NamedTuple, Self

from knowledge.parsers.formats import MAX_CHUNK_CHARS
from knowledge.search.chunk import Chunk

type NumberedRow = tuple[int, list[str]]  # The 1-based row number and the cells.

MAX_HEADER_SEARCH_ROWS = 30
MAX_KEY_VALUE_ROWS = 20  # A shorter table with alternating label and value columns is treated as a form.
DIGIT_PATTERN = re.compile(r"\d")
YEAR_PATTERN = re.compile(r"^(19|20)\d\d$")
# Years are excluded because, unlike other numbers, they are common as headers.
NUMERIC_CELL_PATTERN = re.compile(r"(?!(19|20)\d\d$)\W*\d[\d\W]*")


class Grid(NamedTuple):
    """The raw cells of a sheet, or of a table in a document."""

    rows: Iterable[Sequence[str]]
    location: str = ""
    warning: str = ""


type Block = Chunk | Grid  # The unit that a parser yields.


class Cell(str):
    """The display text of a spreadsheet cell whose value differs from it, because of rounding, markup or a comment."""

    plain_text: str  # The display text without comments and strikethrough markup.
    numeric_value: float | None

    def __new__(cls, text: str, plain_text: str, numeric_value: float | None = None) -> Self:
        cell = super().__new__(cls, text)
        cell.plain_text = plain_text
        cell.numeric_value = numeric_value
        return cell

    @classmethod
    def append_comment(cls, cell: str, comment: str) -> Self:
        """Return a cell that has the value of `cell`, with `comment` appended to its display text."""
        if isinstance(cell, Cell):
            return cls(cell + comment, cell.plain_text, cell.numeric_value)
        return cls(cell + comment, cell)


def iter_table_sections(rows: Iterable[Sequence[str]], location: str = "") -> Iterator[Chunk]:
    """Yield the rows of a grid as sections, each with `location` and its row range as its location."""
    for table_rows in split_stacked_tables(rows):
        yield from _iter_single_table_sections(table_rows, location)


def split_stacked_tables(rows: Iterable[Sequence[str]]) -> Iterator[Iterator[NumberedRow]]:
    """Yield the non-empty rows of each table, for a sheet that may have several tables below each other."""
    for _, indexed_rows in groupby(_assign_table_indexes(rows), key=itemgetter(0)):
        yield (row for _, row in indexed_rows)


def _assign_table_indexes(rows: Iterable[Sequence[str]]) -> Iterator[tuple[int, NumberedRow]]:
    """Yield each non-empty row with the index of its table.

    A new table starts after a blank row, at a row that has no numbers and has text in a previously numeric column.
    """
    table_index = 0
    numeric_columns: set[int] = set()
    follows_blank_row = False
    for row_number, row in enumerate(rows, 1):
        cells = [" ".join(cell.split()) for cell in row]
        nonempty_columns = {column_index for column_index, cell in enumerate(cells) if cell}
        if len(nonempty_columns) > 1:
            previous_numeric_columns = numeric_columns
            numeric_columns = {index for index in nonempty_columns if NUMERIC_CELL_PATTERN.fullmatch(cells[index])}
            if follows_blank_row and not numeric_columns and previous_numeric_columns & nonempty_columns:
                table_index += 1
            follows_blank_row = False
        if nonempty_columns:
            yield table_index, (row_number, cells)
        else:
            follows_blank_row = True


def _iter_single_table_sections(rows: Iterator[NumberedRow], location: str) -> Iterator[Chunk]:
    leading_rows = list(islice(rows, MAX_HEADER_SEARCH_ROWS))
    header_start, header_end = find_header_range(leading_rows)
    _, header = leading_rows[header_start]
    leading_body_rows = leading_rows[header_end:]
    title_rows = leading_rows[:header_start] if leading_body_rows else leading_rows
    title_lines = [(row_number, _format_nonempty_cells(cells)) for row_number, cells in title_rows]
    body_rows = chain(leading_body_rows, rows)
    if header_end - header_start == 1 and _is_header(header, [cells for _, cells in leading_body_rows]):
        body_lines = ((row_number, _format_labeled_row(header, cells)) for row_number, cells in body_rows)
        yield from _pack_lines(chain(title_lines, body_lines), location)
    else:
        # The header is uncertain, so labels could be wrong. Repeating its rows in each section is always correct.
        prefix = "".join(_format_aligned_row(cells) + "\n" for _, cells in leading_rows[header_start:header_end])
        body_lines = ((row_number, _format_aligned_row(cells)) for row_number, cells in body_rows)
        yield from _pack_lines(title_lines, location)
        yield from _pack_lines(body_lines, location, prefix)


def format_table_lines(rows: list[list[str]]) -> list[str]:
    """Return one line for each row of a table that is embedded in the text of a page."""
    cell_counts = [sum(map(bool, cells)) for cells in rows]
    header_index = next(index for index, count in enumerate(cell_counts) if count >= max(cell_counts) - 1)
    header, *body = rows[header_index:]
    # A second row without digits may be a continuation of the header.
    if _is_header(header, body) and DIGIT_PATTERN.search("".join(body[0])):
        title_lines = [_format_nonempty_cells(cells) for cells in rows[:header_index]]
        body_lines = [_format_labeled_row(header, cells) for cells in body]
        return [*title_lines, _format_aligned_row(header), *body_lines]
    return [" | ".join(cells).strip() for cells in rows]


def _is_header(row: list[str], body: list[list[str]]) -> bool:
    """Return whether `row` has text above a numeric column of `body`, and the table is not a key-value form."""
    columns = [[cell for cell in column if cell] for column in zip_longest(*body, fillvalue="")]
    names = list(filter(None, row))
    if len(names) < 2 or any(NUMERIC_CELL_PATTERN.fullmatch(name) or name.endswith(":") for name in names):
        return False
    column_count = sum(1 for name, column in zip_longest(row, columns) if name or column)
    numeric_flags = [sum(map(_has_min_digit_ratio, column)) > 0.8 * len(column) for column in columns]
    label_flags = [len(set(column)) == len(body) and not DIGIT_PATTERN.search("".join(column)) for column in columns]
    is_multicolumn_form = column_count in (4, 6) and all(label_flags[::2]) and len(body) < MAX_KEY_VALUE_ROWS
    if column_count == 2 or is_multicolumn_form:
        return False
    return any(
        is_numeric and not DIGIT_PATTERN.match(YEAR_PATTERN.sub("", name))
        for name, is_numeric in zip(row, numeric_flags, strict=False)
    )


def _has_min_digit_ratio(cell: str) -> bool:
    """Return whether `cell` has a digit, and at most four letters per digit."""
    digit_count = len(DIGIT_PATTERN.findall(cell))
    return digit_count > 0 and 4 * digit_count >= sum(map(str.isalpha, cell))


def find_header_range(rows: list[NumberedRow]) -> tuple[int, int]:
    """Return the start index and the exclusive end index of the header in `rows`.

    The header ends with the first row that has the typical number of non-empty cells. The first column is not counted,
    because a header often leaves it empty. Up to two rows directly above also belong to the header, unless they hold
    only a title in the first column.
    """
    cell_counts = [sum(map(bool, cells[1:])) for _, cells in rows]
    typical_count = sorted(cell_counts)[len(cell_counts) * 2 // 3]
    last_index = next(index for index, count in enumerate(cell_counts) if count >= typical_count)
    start = last_index
    while start > max(0, last_index - 2) and cell_counts[start - 1] and rows[start - 1][0] == rows[start][0] - 1:
        start -= 1
    return start, last_index + 1


def _format_aligned_row(cells: list[str]) -> str:
    """Join `cells`, including the empty ones before the last value, so that each value keeps its column."""
    return " | ".join(cells).rstrip(" |")


def _format_nonempty_cells(cells: list[str]) -> str:
    return " | ".join(filter(None, cells))


def _format_labeled_row(header: list[str], cells: list[str]) -> str:
    return " | ".join(f"{name}: {cell}" if name else cell for name, cell in zip_longest(header, cells) if cell)


def _pack_lines(lines: Iterable[tuple[int, str]], location: str, prefix: str = "") -> Iterator[Chunk]:
    """Pack numbered lines into sections of about `MAX_CHUNK_CHARS` characters, each starting with `prefix`."""
    row_numbers: list[int] = []
    text = prefix
    for row_number, line in lines:
        if row_numbers and len(text) + len(line) > MAX_CHUNK_CHARS:
            yield Chunk(text, _format_location(location, row_numbers))
            row_numbers = []
            text = prefix[:MAX_CHUNK_CHARS]
        row_numbers.append(row_number)
        text += line + "\n"
    if row_numbers:
        yield Chunk(text, _format_location(location, row_numbers))


def _format_location(table_location: str, row_numbers: list[int]) -> str:
    row_range = f"row {row_numbers[0]}" if len(row_numbers) == 1 else f"rows {row_numbers[0]}-{row_numbers[-1]}"
    return f"{table_location}, {row_range}" if table_location else row_range
