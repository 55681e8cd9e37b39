"""Stream the sheets of an OpenDocument spreadsheet, which stores both the display text and the value of each cell."""

from collections.abc import Iterator
from itertools import groupby
from typing import Any

from lxml import etree

from knowledge.parsers.office.cells import MergedRange, build_sheet_grid
from knowledge.parsers.office.package import OfficePackage
from knowledge.parsers.office.preprocessing import (
    ODF_TAG_TEMPLATE,
    extract_opendocument_text,
    flatten_opendocument,
    get_opendocument_script_styles,
)
from knowledge.parsers.superscripts import render_script_markers
from knowledge.parsers.table import Cell, Grid

# These are LibreOffice's sheet limits.
MAX_ROW_COUNT = 2**20
MAX_COLUMN_COUNT = 2**14


def parse_sheets(package: OfficePackage) -> Iterator[Grid]:
    script_markers: dict[str, str] = {}

    def iter_row_elements() -> Iterator[Any]:
        tags = ("{*}automatic-styles", "{*}table-row")
        for _, element in etree.iterparse(package.open("content.xml"), tag=tags, resolve_entities=False):
            if element.tag.endswith("styles"):
                script_markers.update(get_opendocument_script_styles(element))
            else:
                yield element
            element.clear()

    for table, row_elements in groupby(iter_row_elements(), key=lambda row: next(row.iterancestors("{*}table"))):
        rows: list[list[str]] = []
        merged_ranges: list[MergedRange] = []
        for row_element in row_elements:
            flatten_opendocument(row_element, script_markers)
            cells = _parse_row(row_element, len(rows), merged_ranges)
            repeat_count = min(_get_count_attribute(row_element, "number-rows-repeated"), MAX_ROW_COUNT - len(rows))
            rows += [cells] * repeat_count
        while rows and not rows[-1]:
            rows.pop()
        sheet_name = table.get(ODF_TAG_TEMPLATE % ("table", "name"), "")
        yield build_sheet_grid(sheet_name, map(list, rows), merged_ranges, comments={}, is_hidden=False)


def _parse_row(row_element: Any, row_index: int, merged_ranges: list[MergedRange]) -> list[str]:
    """Return the row's cells, and append the merged ranges that start in the row to `merged_ranges`."""
    cells: list[str] = []
    column_index = 0
    for cell_element in row_element.iterchildren("{*}table-cell", "{*}covered-table-cell"):
        repeat_count = _get_count_attribute(cell_element, "number-columns-repeated")
        repeat_count = min(repeat_count, MAX_COLUMN_COUNT - column_index)
        if text := _parse_cell(cell_element):
            cells += [""] * (column_index - len(cells)) + [text] * repeat_count
            row_span = _get_count_attribute(cell_element, "number-rows-spanned")
            if row_span > 1:
                merged_ranges.append((row_index, column_index, row_index + row_span - 1))
        column_index += repeat_count
    return cells


def _parse_cell(cell_element: Any) -> str:
    text = render_script_markers(extract_opendocument_text(cell_element))
    value = cell_element.get(ODF_TAG_TEMPLATE % ("office", "value"))
    has_leading_zero = text[:1] == "0" and text[1:2].isdigit()
    if date_value := cell_element.get(ODF_TAG_TEMPLATE % ("office", "date-value")):
        text = date_value[:19].replace("T", " ").removesuffix(" 00:00:00")
    elif value and not has_leading_zero:
        text = Cell(text or value, text, float(value))
    # `flatten_opendocument` has replaced the cell's annotations with spans.
    comment = "".join(span.text or "" for span in cell_element.iterchildren("{*}span"))
    return Cell.append_comment(text, comment) if comment else text


def _get_count_attribute(element: Any, attribute: str) -> int:
    return int(element.get(ODF_TAG_TEMPLATE % ("table", attribute), 1))
