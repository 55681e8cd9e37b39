"""Convert a grid into tables: detect the header, parse the columns, and note the rows that were excluded."""

import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import zip_longest

from knowledge.errors import ParseError
from knowledge.parsers.table import (
    MAX_HEADER_SEARCH_ROWS,
    NUMERIC_CELL_PATTERN,
    Grid,
    NumberedRow,
    find_header_range,
    split_stacked_tables,
)
from knowledge.tabular.columns import Column, ColumnParser, ColumnType, infer_column_type
from knowledge.tabular.row_classifier import RowClass, RowClassifier

MAX_COLUMN_COUNT = 500
MAX_COLUMN_NAME_CHARS = 100
MAX_CITED_ROWS = 3
MAX_CITED_ROW_CHARS = 80
ROW_CLASS_MESSAGES: dict[RowClass, str] = {
    "total": "Left out as a total",
    "wrong total": "Doubt: left out as a total, but it is not the sum of the other rows",
    "possible total": "Doubt: counted, but may be a total",
    "remark": "Left out as a remark",
}


@dataclass(frozen=True)
class Table:
    location: str
    columns: list[Column]
    notes: list[str]  # These describe the rows that were excluded or are uncertain.

    @property
    def row_count(self) -> int:
        return len(self.columns[0].values)


def extract_tables(grid: Grid) -> Iterator[Table]:
    """Yield each table in `grid` that has at least one row below its header."""
    for table_rows in split_stacked_tables(grid.rows):
        header, body, notes = _split_header(list(table_rows))
        if grid.warning:
            notes.append(grid.warning)
        if body:
            yield _build_table(grid.location, header, body, notes)


def _split_header(rows: list[NumberedRow]) -> tuple[list[str], list[NumberedRow], list[str]]:
    """Return the column names, the body rows without any repeated header, and notes on the header."""
    start, end = find_header_range(rows[:MAX_HEADER_SEARCH_ROWS])
    sample_columns = _transpose_rows([cells for _, cells in rows[end : end + MAX_HEADER_SEARCH_ROWS]])
    # Leading data rows that have empty cells may have been included in the header range.
    while end > start and _is_data_row(rows[end - 1][1], sample_columns):
        end -= 1
    if end == start and start > 0:
        # A header that names only some of the columns may have been classified as a title.
        _, previous_cells = rows[start - 1]
        if sum(map(bool, previous_cells)) > 1 and not _is_data_row(previous_cells, sample_columns):
            start -= 1
    header_rows = [cells for _, cells in rows[start:end]]
    # A title line can have two cells too, but an upper header row never has a numeric cell.
    header_rows = [cells for cells in header_rows[:-1] if not _has_numeric_cell(cells)] + header_rows[-1:]
    header = [" ".join(dict.fromkeys(filter(None, name_parts))) for name_parts in _transpose_rows(header_rows)]
    notes = [] if header_rows else ["It has no header"]
    if skipped_rows := [(row_number, cells) for row_number, cells in rows[:start] if _has_numeric_cell(cells)]:
        notes.append(f"Left out, as above the header: {_cite_rows(skipped_rows)}")
    if any(infer_column_type([name]) == "number" for name in header):
        header_row_number, _ = rows[end - 1]
        notes.append(f"Row {header_row_number} is taken as the header")
    body = [row for row in rows[end:] if row[1] not in header_rows]
    return header, body, notes


def _has_numeric_cell(cells: list[str]) -> bool:
    return any(map(NUMERIC_CELL_PATTERN.fullmatch, cells))


def _is_data_row(cells: list[str], sample_columns: list[tuple[str, ...]]) -> bool:
    """Return whether a row has a date or a number other than a year, and matches the type of each non-text column."""
    typed_cells = [
        (cell, infer_column_type([cell]), infer_column_type(column or ()))
        for cell, column in zip_longest(cells, sample_columns)
        if cell
    ]
    has_value = any(
        cell_type == "date" or (cell_type == "number" and not re.fullmatch(r"(19|20)\d\d", cell))
        for cell, cell_type, _ in typed_cells
    )
    return has_value and all(column_type in (cell_type, "text") for _, cell_type, column_type in typed_cells)


def _build_table(location: str, header: list[str], body: list[NumberedRow], notes: list[str]) -> Table:
    """Parse the columns of `body` without its totals and remarks. The table's notes are appended to `notes`."""
    parsers = _create_column_parsers(header, body)
    if header and (overlong_rows := [row for row in body if any(row[1][len(header) :])]):
        notes.append(
            f"Doubt: more cells than the header has, so values may be in the wrong column: {_cite_rows(overlong_rows)}"
        )
    conventions_by_type: defaultdict[ColumnType, set[int]] = defaultdict(set)
    for parser in parsers:
        conventions_by_type[parser.data_type] |= parser.confirmed_conventions
    numeric_columns = []
    for parser in parsers:
        if parser.data_type == "number":
            convention, _ = parser.infer_convention(conventions_by_type[parser.data_type])
            numeric_columns.append([float(value or 0) for value in parser.get_values(convention)])
    classifier = RowClassifier(body, parsers, numeric_columns)
    for row_class, rows in classifier.rows_by_class.items():
        notes.append(f"{ROW_CLASS_MESSAGES[row_class]}: {_cite_rows(rows)}")
    row_numbers = [row_number for row_number, _ in body]
    columns = []
    for parser in parsers:
        columns += parser.build_columns(conventions_by_type[parser.data_type], classifier.data_row_indexes, row_numbers)
    return Table(location, columns, notes)


def _create_column_parsers(header: list[str], body: list[NumberedRow]) -> list[ColumnParser]:
    """Return a parser for each column that has a name or a value. Raise `ParseError` if there are too many."""
    names = []
    columns: list[Sequence[str]] = []
    body_columns = _transpose_rows([cells for _, cells in body])
    for column_number, (name, cells) in enumerate(zip_longest(header, body_columns), 1):
        if name or any(cells or ()):
            names.append(name or f"column{column_number}")
            columns.append(cells)
    if len(columns) > MAX_COLUMN_COUNT:
        raise ParseError(f"A table has more than {MAX_COLUMN_COUNT} columns: save a copy with those that are needed.")
    return [
        ColumnParser(name, cells or [""] * len(body))
        for name, cells in zip(deduplicate_column_names(names), columns, strict=True)
    ]


def deduplicate_column_names(names: list[str]) -> list[str]:
    """Return `names` made safe to quote, with a numeric suffix on each duplicate. As in SQL, case is ignored."""
    unique_names: dict[str, str] = {}  # The key is the lowercase name.
    for name in names:
        base_name = re.sub(r'["`]', "'", name)[:MAX_COLUMN_NAME_CHARS]
        unique_name = base_name
        suffix_number = 1
        while unique_name.lower() in unique_names:
            suffix_number += 1
            unique_name = f"{base_name}_{suffix_number}"
        unique_names[unique_name.lower()] = unique_name
    return list(unique_names.values())


def _transpose_rows(rows: Sequence[list[str]]) -> list[tuple[str, ...]]:
    return list(zip_longest(*rows, fillvalue=""))


def _cite_rows(rows: list[NumberedRow]) -> str:
    """Return the number and text of the first `MAX_CITED_ROWS` rows, and a count of the others."""
    citations = ", ".join(
        f"row {row_number} ({' | '.join(filter(None, cells))[:MAX_CITED_ROW_CHARS]})"
        for row_number, cells in rows[:MAX_CITED_ROWS]
    )
    if len(rows) > MAX_CITED_ROWS:
        citations += f" and {len(rows) - MAX_CITED_ROWS:,} more"
    return citations
