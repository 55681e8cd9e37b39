"""Identify the rows of a table body that are totals or remarks instead of data.

A matching sum is stronger evidence than a keyword, because a merchant can be named "Total".
"""

import math
import re
from typing import Literal

from knowledge.parsers.table import NumberedRow
from knowledge.tabular.columns import ColumnParser

type RowClass = Literal["total", "wrong total", "possible total", "remark"]

TOTAL_KEYWORDS_PATTERN = (
    r"(?:grand |sub-? ?|sous-)?tota(?:ls?|le|al|ux)|sum|(?:gesamt|zwischen)?summe|(?:ins)?gesamt|suma|summa|soma|razem"
    r"|celkem|toplam|итого|всего|合计|总计|小计|合計|小計|average|mean"
)
CONTAINS_TOTAL_PATTERN = re.compile(rf"\b(?:{TOTAL_KEYWORDS_PATTERN})\b", re.IGNORECASE)
TOTAL_LABEL_PATTERN = re.compile(rf"\W*(?:{TOTAL_KEYWORDS_PATTERN})\W*", re.IGNORECASE)
SAMPLE_ROW_COUNT = 99
MAX_KEYWORD_SEARCH_CHARS = 60
SUM_TOLERANCE = 0.005


class RowClassifier:
    """Classifies each row of `body` on construction. A label is a non-empty cell in a column that is not numeric.

    `numeric_columns` holds the values of each numeric column, with 0 for a missing value.
    """

    def __init__(
        self, body: list[NumberedRow], parsers: list[ColumnParser], numeric_columns: list[list[float]]
    ) -> None:
        self._body = body
        self._parsers = parsers
        self._running_sums = _RunningSums(numeric_columns) if numeric_columns else None
        self._label_columns = [parser.cells for parser in parsers if parser.data_type != "number"]
        label_counts = sorted(map(self._count_labels, range(min(len(body), SAMPLE_ROW_COUNT))))
        self._min_label_count = min(2, label_counts[len(label_counts) // 2])
        self._keyword_cells = {
            cell
            for parser in parsers
            for cell in set(parser.cells)
            if CONTAINS_TOTAL_PATTERN.search(cell[:MAX_KEYWORD_SEARCH_CHARS])
        }
        self.data_row_indexes: list[int] = []  # These are indexes into `body`.
        self.rows_by_class: dict[RowClass, list[NumberedRow]] = {}
        for index, row in enumerate(body):
            row_class = self._classify_total(index)
            if row_class is None and self._is_remark(index):
                row_class = "remark"
            if row_class:
                self.rows_by_class.setdefault(row_class, []).append(row)
            if row_class in (None, "possible total"):
                self.data_row_indexes.append(index)
            elif row_class != "remark" and self._running_sums:
                self._running_sums.start_section()

    def _classify_total(self, index: int) -> RowClass | None:
        """Return the class of total that row `index` has, or None if it is not a total."""
        _, cells = self._body[index]
        label_count = self._count_labels(index)
        has_keyword = not self._keyword_cells.isdisjoint(cells)
        lacks_labels = label_count < self._min_label_count
        is_last_row = index == len(self._body) - 1
        if not (self._running_sums and (has_keyword or lacks_labels or is_last_row)):
            return None
        if index == 0:
            summed_row_count = self._running_sums.count_rows_summed_by_first_row()
        else:
            summed_row_count = self._running_sums.count_summed_rows(index, self.data_row_indexes)
        is_first_or_last = index == 0 or is_last_row
        is_separated = is_first_or_last or self._follows_blank_row(index) or self._follows_blank_row(index + 1)
        has_total_label = has_keyword and any(map(TOTAL_LABEL_PATTERN.fullmatch, cells))
        if summed_row_count > 1 and (has_keyword or (lacks_labels and (is_separated or summed_row_count > 3))):
            return "total"
        if has_total_label and label_count < 2 and (summed_row_count or lacks_labels or is_separated):
            return "total" if summed_row_count else "wrong total"
        if summed_row_count and has_keyword and lacks_labels:
            return "total"
        if (has_keyword and label_count < 2) or (has_total_label and is_first_or_last) or summed_row_count > 2:
            return "possible total"
        return None

    def _is_remark(self, index: int) -> bool:
        """Return whether row `index` holds units below the header, only text in a typed column, or a footer."""
        _, cells = self._body[index]
        if index > 0 and len(cells) - cells.count("") > 1:
            return False
        nonempty_cells = [(parser, parser.cells[index]) for parser in self._parsers if parser.cells[index]]
        if len(self._parsers) < 2 or any(parser.has_value(cell) for parser, cell in nonempty_cells):
            return False
        invalid_cells = [cell for parser, cell in nonempty_cells if not parser.is_valid_cell(cell)]
        if len(nonempty_cells) > 1 and any(cell[0].isdigit() for cell in invalid_cells):
            return False  # A cell such as "10 CR" is an invalid amount, not a unit.
        is_footer = index > len(self._body) - 4 and self._follows_blank_row(index)
        return is_footer or bool(invalid_cells)

    def _count_labels(self, index: int) -> int:
        return sum([column[index] != "" for column in self._label_columns])

    def _follows_blank_row(self, index: int) -> bool:
        return index > 0 and self._body[index - 1][0] < self._body[index][0] - 1


class _RunningSums:
    """The sum of each numeric column over all data rows so far, and over those since the last total row."""

    def __init__(self, numeric_columns: list[list[float]]) -> None:
        self._columns = numeric_columns
        self._row_count = 0
        self._sums = [0.0] * len(numeric_columns)
        self._section_start = (0, self._sums)

    def start_section(self) -> None:
        self._section_start = (self._row_count, self._sums)

    def count_summed_rows(self, index: int, data_row_indexes: list[int]) -> int:
        """Return the number of preceding data rows whose sum row `index` holds, or 0 if it holds no such sum."""
        new_indexes = data_row_indexes[self._row_count :]
        self._row_count = len(data_row_indexes)
        increments = (math.fsum(column[new_index] for new_index in new_indexes) for column in self._columns)
        self._sums = [total + increment for total, increment in zip(self._sums, increments, strict=True)]
        table_start = (0, [0.0] * len(self._sums))
        for start_row_count, start_sums in (table_start, self._section_start):
            sums = [total - start_total for total, start_total in zip(self._sums, start_sums, strict=True)]
            if self._matches_sums(index, sums):
                return self._row_count - start_row_count
        return 0

    def count_rows_summed_by_first_row(self) -> int:
        """Return the number of rows below the first if the first row holds their sum, or else 0."""
        sums = [math.fsum(column[1:]) for column in self._columns]
        return len(self._columns[0]) - 1 if self._matches_sums(0, sums) else 0

    def _matches_sums(self, index: int, sums: list[float]) -> bool:
        """Return whether at least half of the row's nonzero values equal `sums`. Others may be averages or balances."""
        values = (column[index] for column in self._columns)
        matches = [
            math.isclose(value, total, abs_tol=SUM_TOLERANCE)
            for value, total in zip(values, sums, strict=True)
            if value
        ]
        return any(matches) and 2 * sum(matches) >= len(matches)
