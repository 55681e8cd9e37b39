"""Extract the tables of a PDF, from ruling lines where a table has them and otherwise from the positions of words."""

import re
from collections.abc import Iterator
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path

import pypdfium2

from knowledge.parsers.pdf import layout
from knowledge.parsers.pdf.dehyphenation import LINE_END_HYPHEN
from knowledge.parsers.pdf.fragments import extract_lines
from knowledge.parsers.pdf.layout import TextLine
from knowledge.parsers.table import DIGIT_PATTERN, NUMERIC_CELL_PATTERN, Grid
from knowledge.tabular.cells import parse_date, parse_number
from knowledge.tabular.row_classifier import CONTAINS_TOTAL_PATTERN

type Rows = list[list[str]]

MAX_HEADER_SEARCH_ROWS = 6  # A header that is repeated on a later page is within this many rows of the table's top.
MAX_DESCRIBED_PAGES = 12
YEAR_PATTERN = re.compile(r"(?<![\d,])20\d\d(?![.,]?\d)")


@dataclass
class _MultiPageTable[Row]:
    rows: list[Row]
    first_page: int
    last_page: int

    @property
    def location(self) -> str:
        if self.first_page == self.last_page:
            return f"page {self.first_page}"
        return f"pages {self.first_page}-{self.last_page}"

    def append_rows(self, rows: list[Row], page_number: int) -> None:
        self.rows = self.rows + rows
        self.last_page = page_number


def is_short_pdf_with_table(path: Path, min_row_count: int) -> bool:
    """Return whether a PDF has at most `MAX_DESCRIBED_PAGES` pages and a table of at least `min_row_count` rows.

    Only word positions are used, because detecting ruling lines is slow.
    """
    with closing(pypdfium2.PdfDocument(path)) as document:
        if len(document) > MAX_DESCRIBED_PAGES:
            return False
        regions = (region for page in document for region in layout.detect_tables(extract_lines(page)))
        return any(len(region) >= min_row_count for region in regions)


def extract_pdf_grids(path: Path) -> Iterator[Grid]:
    """Yield the ruled tables and then the unruled ones. A table that continues over a page break is one grid."""
    import pdfplumber

    ruled_tables: list[_MultiPageTable[list[str]]] = []
    unruled_tables: list[_MultiPageTable[TextLine]] = []
    years: set[str] = set()
    with pdfplumber.open(path) as plumber_document, closing(pypdfium2.PdfDocument(path)) as pdfium_document:
        for page_number, plumber_page in enumerate(plumber_document.pages, 1):
            with closing(pdfium_document[page_number - 1]) as pdfium_page:
                lines = extract_lines(pdfium_page)
                years.update(YEAR_PATTERN.findall(" ".join(fragment.text for line in lines for fragment in line)))
                # A region is a table that was detected from word positions.
                regions = [part for region in layout.detect_tables(lines) for part in _split_at_header(region)]
                has_paths = any(pdfium_page.get_objects([pypdfium2.raw.FPDF_PAGEOBJ_PATH]))
            raw_tables = plumber_page.extract_tables() if has_paths else []
            for raw_table in raw_tables:
                rows = [[cell or "" for cell in row] for row in raw_table]
                words = {word for row in rows for cell in row for word in cell.split()}
                if _has_ruled_rows(rows) and not any(_extends_beyond_table(region, words) for region in regions):
                    _add_ruled_table(ruled_tables, rows, page_number)
                    regions = [region for region in regions if not _is_covered_by_table(region, words)]
            plumber_page.close()
            for region in regions:
                has_numbers = any(_has_number(_get_texts(line[1:])) for line in region)
                if has_numbers and (len(region) > 1 or _is_date(region[0][0].text)):
                    _add_unruled_table(unruled_tables, region, page_number)
    for ruled_table in ruled_tables:
        yield _build_grid(ruled_table.rows, ruled_table.location, years)
    for unruled_table in unruled_tables:
        rows = layout.split_into_cells(unruled_table.rows)
        rows = [[cell.replace(LINE_END_HYPHEN, "-") for cell in row] for row in rows]
        yield _build_grid(_merge_transaction_rows(rows), unruled_table.location, years)


def _split_at_header(region: list[TextLine]) -> list[list[TextLine]]:
    """Split `region` at its header if the lines above it are a summary with different columns."""
    header_indexes = (
        index
        for index, line in enumerate(region)
        if len(line) > 2 and not DIGIT_PATTERN.search("".join(_get_texts(line)))
    )
    header_index = next(header_indexes, 0)
    summary_lines = region[:header_index]
    table_lines = region[header_index:]
    has_summary = len(table_lines) > 2 and any(_has_number(_get_texts(line)) for line in summary_lines)
    if has_summary and not layout.is_aligned_with_columns(summary_lines, table_lines, allow_outliers=False):
        return [summary_lines, table_lines]
    return [region]


def _is_covered_by_table(lines: list[TextLine], table_words: set[str]) -> bool:
    """Return whether most numbers in `lines`, outside the first column, are in the words of a ruled table."""
    numbers = [text for line in lines for text in _get_texts(line[1:]) if _is_number(text)]
    covered_count = sum(table_words.issuperset(number.split()) for number in numbers)
    return 2 * covered_count > len(numbers)


def _extends_beyond_table(region: list[TextLine], table_words: set[str]) -> bool:
    """Return whether the ruled table that has `table_words` is only a small part of `region`.

    Shading on alternate rows is detected as small ruled tables within one long table.
    """
    inner_lines = [
        line for line in region if len(line) > 1 and table_words.issuperset(" ".join(_get_texts(line)).split())
    ]
    outer_lines = [
        line for line in region if _has_number(_get_texts(line[1:])) and not _is_covered_by_table([line], table_words)
    ]
    if not 0 < len(inner_lines) < len(outer_lines):
        return False
    return layout.is_aligned_with_columns(inner_lines, outer_lines, allow_outliers=True)


def _has_ruled_rows(rows: Rows) -> bool:
    """Return whether ruling lines separate the data rows.

    A bank statement may rule only its header, or only its columns, which puts many lines of numbers into one cell.
    """
    has_data = len(rows[0]) > 1 and (len(rows) > 1 or _has_number(rows[0]))
    lines_per_cell = (cell.splitlines() for row in rows for cell in row)
    return has_data and not any(len(lines) > 2 and all(map(_is_number, lines)) for lines in lines_per_cell)


def _add_ruled_table(tables: list[_MultiPageTable[list[str]]], rows: Rows, page_number: int) -> None:
    """Append `rows` to the table on the previous page that they continue, or else add them as a new table."""
    first_row = rows[0]
    for table in reversed(tables):
        repeats_header = first_row in table.rows[:3]
        continues_last_table = table is tables[-1] and any(map(NUMERIC_CELL_PATTERN.fullmatch, first_row))
        has_same_width = len(first_row) == len(table.rows[0])
        if table.last_page == page_number - 1 and has_same_width and (repeats_header or continues_last_table):
            table.append_rows(rows, page_number)
            return
    tables.append(_MultiPageTable(rows, page_number, page_number))


def _add_unruled_table(tables: list[_MultiPageTable[TextLine]], lines: list[TextLine], page_number: int) -> None:
    """Append `lines` to the table that they continue, or else add them as a new table if there are several.

    Lines are joined before they are split into cells, because a column may be empty on one page. They can also continue
    a table on the same page that a vertical gap interrupted, such as the gap between the days of a bank statement.
    """
    for table in reversed(tables):
        if table.last_page < page_number - 1:
            continue
        leading_rows = map(_get_texts, table.rows[:MAX_HEADER_SEARCH_ROWS])
        header_rows = [texts for texts in leading_rows if len(texts) > 2 and not _has_number(texts)]
        header_indexes = [
            index for index, line in enumerate(lines[:MAX_HEADER_SEARCH_ROWS]) if _get_texts(line) in header_rows
        ]
        if header_indexes:
            body_lines = lines[header_indexes[-1] + 1 :]
            may_continue = table.last_page < page_number
        else:
            body_lines = lines
            may_continue = table is tables[-1] and _has_number(_get_texts(lines[0]))
        if may_continue and layout.is_aligned_with_columns(body_lines, table.rows, allow_outliers=bool(header_indexes)):
            table.append_rows(body_lines, page_number)
            return
    if len(lines) > 1:
        tables.append(_MultiPageTable(lines, page_number, page_number))


def _merge_transaction_rows(rows: Rows) -> Rows:
    """Return one dated row per transaction if the first column holds dates, or else `rows` unchanged.

    A bank statement may print the date once per day, and a transaction on several lines with the amount on the first
    or the last of them.
    """
    dated_rows = [row for row in rows if _is_date(row[0])]
    if not dated_rows or 2 * len(dated_rows) < sum(bool(row[0]) for row in rows[1:]):
        return rows
    is_amount_on_last_line = 2 * sum(_has_number(row[1:]) for row in dated_rows) < len(dated_rows)
    start = rows.index(dated_rows[0])
    merged_rows = rows[:start]
    current_date = ""
    is_awaiting_amount = False
    for row in rows[start:]:
        if _is_date(row[0]):
            current_date = row[0]
        has_amount = _has_number(row[1:])
        is_continuation = is_awaiting_amount if is_amount_on_last_line else not has_amount
        if not row[0] and is_continuation:
            merged_rows[-1] = [f"{upper} {lower}".strip() for upper, lower in zip(merged_rows[-1], row, strict=True)]
        elif row[0] or any(map(CONTAINS_TOTAL_PATTERN.search, row)):
            merged_rows.append(row)
        else:
            merged_rows.append([current_date, *row[1:]])
        is_awaiting_amount = not has_amount
    return merged_rows


def _build_grid(rows: Rows, location: str, years: set[str]) -> Grid:
    """Return a grid of `rows`. If `years` has exactly one year, add it to the first column's dates that lack one.

    No year is added if one of those dates is in December, because it may belong to the previous year.
    """
    if len(years) != 1:
        return Grid(rows, location)
    (year,) = years
    dates_by_cell = {row[0]: _complete_date(row[0], year) for row in rows}
    completed_dates = {cell: date for cell, date in dates_by_cell.items() if date not in ("", cell)}
    mostly_lacks_year = completed_dates and 2 * len(completed_dates) >= len(dates_by_cell)
    if not mostly_lacks_year or any(map(_is_in_december, completed_dates.values())):
        return Grid(rows, location)
    completed_rows = [[completed_dates.get(row[0], row[0]), *row[1:]] for row in rows]
    return Grid(completed_rows, location, f"Its dates have no year, so {year} is taken from its text")


def _complete_date(cell: str, year: str) -> str:
    """Return `cell` as a full date, with `year` appended if it has none, or an empty string if it is not a date."""
    candidates = (cell, f"{cell} {year}", f"{cell}/{year}", f"{cell}{year}")
    return next((candidate for candidate in candidates if parse_date(candidate).is_valid), "")


def _is_in_december(date: str) -> bool:
    parsed_date = parse_date(date)
    return "-12-" in str(parsed_date.primary or parsed_date.alternate)


def _is_date(cell: str) -> bool:
    """Return whether `cell` is a date, with or without a year. The placeholder is a leap year, to allow February 29."""
    return bool(_complete_date(cell, "2000"))


def _is_number(cell: str) -> bool:
    return parse_number(cell).is_valid


def _has_number(cells: list[str]) -> bool:
    return any(map(_is_number, cells))


def _get_texts(line: TextLine) -> list[str]:
    return [fragment.text for fragment in line]
