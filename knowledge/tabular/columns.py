"""Convert a column's cells to values of one type, with warnings about ambiguous or invalid cells.

A convention is an index into a `ParsedCell`: 0 for its primary value and 1 for its alternate value.
"""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from datetime import date, timedelta
from typing import Literal

from knowledge.tabular.cells import CellValue, ParsedCell, parse_date, parse_number

type ColumnType = Literal["number", "date", "text"]

CELL_PARSERS: dict[ColumnType, Callable[[str], ParsedCell]] = {"date": parse_date, "number": parse_number}
CONVENTION_NAMES = {"number": ("decimal_point", "decimal_comma"), "date": ("day_first", "month_first")}
NULL_VALUES = {"", "-", "--", "–", "—", "n/a", "na", "null", "none", "nan"}
TYPE_INFERENCE_SAMPLE_SIZE = 300
MAX_LISTED_UNITS = 4
DECIMAL_POINT_CURRENCIES = ("$", "£", "¥", "₹")  # With these, the comma in $1,200 is a thousands separator.
DATE_HEADER_PATTERN = re.compile(r"\b(date|datum|fecha|дата)\b", re.IGNORECASE)
IDENTIFIER_PATTERN = re.compile(r"0\d+|\+\d[\d ]{9,}|\d{16,}")  # Matches postal codes, telephone and card numbers.
EXCEL_EPOCH = date(1899, 12, 30)


@dataclass
class Column:
    name: str
    data_type: ColumnType
    values: Sequence[CellValue]
    unit: str = ""
    is_derived: bool = False  # A derived column is not in the file. It lets the model resolve a warning.
    warnings: list[str] = field(default_factory=list)  # These accompany the result of any query that reads the column.


def infer_column_type(cells: Sequence[str]) -> ColumnType:
    """Return the type that at least half of a sample of `cells` have. Any identifier makes the column text."""
    stride = len(cells) // TYPE_INFERENCE_SAMPLE_SIZE + 1
    sample = [cell for cell in cells[::stride] if cell.lower() not in NULL_VALUES]
    if not sample:
        sample = [cell for cell in cells if cell.lower() not in NULL_VALUES][:TYPE_INFERENCE_SAMPLE_SIZE]
    if not sample or any(map(IDENTIFIER_PATTERN.fullmatch, sample)):
        return "text"
    for data_type, parse_cell in CELL_PARSERS.items():
        valid_count = sum(parse_cell(cell).is_valid for cell in sample)
        if 2 * valid_count >= len(sample):
            return data_type
    return "text"


class ColumnParser:
    """Infers a column's type, and parses each distinct cell once under both conventions."""

    def __init__(self, name: str, cells: Sequence[str]) -> None:
        self.name = name
        self.cells = cells
        has_date_header = DATE_HEADER_PATTERN.search(name.replace("_", " "))
        numeric_dates = _convert_numeric_dates(cells) if has_date_header else {}
        self.data_type: ColumnType = "date" if numeric_dates else infer_column_type(cells)
        self._parsed_cells: dict[str, ParsedCell] = {}
        if parse_cell := CELL_PARSERS.get(self.data_type):
            distinct_cells = (cell for cell in dict.fromkeys(cells) if cell.lower() not in NULL_VALUES)
            self._parsed_cells = {cell: parse_cell(numeric_dates.get(cell, cell)) for cell in distinct_cells}
        # A convention is confirmed by any cell that is valid only under that convention.
        self.confirmed_conventions = {
            int(primary is None)
            for primary, alternate, _ in self._parsed_cells.values()
            if (primary is None) != (alternate is None)
        }

    def has_value(self, cell: str) -> bool:
        """Return whether `cell` holds a number or a date."""
        return cell in self._parsed_cells and self.is_valid_cell(cell)

    def is_valid_cell(self, cell: str) -> bool:
        """Return whether `cell` is null or has the column's type."""
        return cell not in self._parsed_cells or self._parsed_cells[cell].is_valid

    def get_values(self, convention: int) -> list[CellValue]:
        """Return each cell's value under `convention`, or under the other convention if only that one is valid."""
        if self.data_type == "text":
            return [cell or None for cell in self.cells]
        values_by_cell: dict[str, CellValue] = {}
        for cell, parsed_cell in self._parsed_cells.items():
            value = parsed_cell[convention]
            values_by_cell[cell] = parsed_cell[1 - convention] if value is None else value
        return list(map(values_by_cell.get, self.cells))

    def infer_convention(self, table_conventions: set[int]) -> tuple[int, bool]:
        """Return the convention for an ambiguous cell such as 1,234 or 01/02/2024, and whether it is certain.

        `table_conventions` holds the conventions that the table's columns of the same type confirm.
        """
        conventions = self.confirmed_conventions or table_conventions
        if len(conventions) == 1:
            return min(conventions), True
        ambiguous_cell = next(filter(self._is_ambiguous, self._parsed_cells), "")
        unit = self._parsed_cells[ambiguous_cell].unit if ambiguous_cell else ""
        is_certain = "," in ambiguous_cell and unit in DECIMAL_POINT_CURRENCIES and not conventions
        uses_decimal_comma = "." in ambiguous_cell and unit == "€"
        return int(uses_decimal_comma), is_certain

    def build_columns(
        self, table_conventions: set[int], row_indexes: Sequence[int], row_numbers: Sequence[int]
    ) -> list[Column]:
        """Return the column restricted to `row_indexes`, followed by the derived columns that its warnings refer to.

        `row_numbers` holds the row number in the file of each of `self.cells`.
        """
        convention, is_certain = self.infer_convention(table_conventions)
        column = Column(self.name, self.data_type, _select_rows(self.get_values(convention), row_indexes))
        columns = [column]
        cells = _select_rows(self.cells, row_indexes)
        parsed_cells = {cell: self._parsed_cells[cell] for cell in dict.fromkeys(cells) if cell in self._parsed_cells}
        units = list(dict.fromkeys(parsed_cell.unit for parsed_cell in parsed_cells.values() if parsed_cell.unit))
        column.unit = "/".join(units[:MAX_LISTED_UNITS])

        def cite_cell(cell: str) -> str:
            row_index = row_indexes[cells.index(cell)]
            return f"'{cell[:40]}' in row {row_numbers[row_index]}"

        ambiguous_cell = None if is_certain else next(filter(self._is_ambiguous, parsed_cells), None)
        if ambiguous_cell:
            other_convention = 1 - convention
            other_name = f"{self.name}_{CONVENTION_NAMES[self.data_type][other_convention]}"
            other_values = _select_rows(self.get_values(other_convention), row_indexes)
            columns.append(Column(other_name, self.data_type, other_values, column.unit, is_derived=True))
            value = format_value(parsed_cells[ambiguous_cell][convention])
            other_value = format_value(parsed_cells[ambiguous_cell][other_convention])
            column.warnings.append(
                f"{cite_cell(ambiguous_cell)} is read as {value} but may mean {other_value}"
                f', as in column "{other_name}"'
            )
        raw_column_name = f"{self.name}_as_written"
        invalid_cells = {cell for cell, parsed_cell in parsed_cells.items() if not parsed_cell.is_valid}
        if invalid_cells:
            first_invalid_cell = next(cell for cell in parsed_cells if cell in invalid_cells)
            invalid_count = sum(cell in invalid_cells for cell in cells)
            count_suffix = f", like {invalid_count - 1:,} more" if invalid_count > 1 else ""
            column.warnings.append(
                f"{cite_cell(first_invalid_cell)} is no {self.data_type} and counts as empty{count_suffix}"
                f'; see column "{raw_column_name}"'
            )
        if len(units) > 1:
            column.warnings.append(f'it mixes {column.unit}, which are not converted; see column "{raw_column_name}"')
        if invalid_cells or len(units) > 1:
            columns.append(Column(raw_column_name, "text", [cell or None for cell in cells], is_derived=True))
        return columns

    def _is_ambiguous(self, cell: str) -> bool:
        primary, alternate, _ = self._parsed_cells[cell]
        return primary is not None and alternate is not None and primary != alternate


def format_value(value: object) -> str:
    """Return `value` as text. A float is limited to 15 significant digits, which hides the error in 0.1 + 0.2."""
    if isinstance(value, float):
        return f"{value + 0.0:.15g}"  # Adding 0.0 converts -0.0 to 0.0.
    return "NULL" if value is None else str(value)


def _select_rows[T](values: Sequence[T], row_indexes: Sequence[int]) -> Sequence[T]:
    return values if len(row_indexes) == len(values) else [values[index] for index in row_indexes]


def _convert_numeric_dates(cells: Sequence[str]) -> dict[str, str]:
    """Map each cell that is a compact date (20240131) or an Excel serial date (45322) to its ISO 8601 form."""
    dates = {}
    for cell in set(cells):
        if re.fullmatch(r"(19|20)\d{6}", cell):
            dates[cell] = f"{cell[:4]}-{cell[4:6]}-{cell[6:]}"
        elif re.fullmatch(r"[2-5]\d{4}(\.0+)?", cell):
            dates[cell] = (EXCEL_EPOCH + timedelta(days=int(cell[:5]))).isoformat()
    return dates
