"""Parse HTML by converting it to Markdown."""

import copy
import re
import sys
from collections.abc import Iterator
from pathlib import Path

from bs4 import BeautifulSoup, Tag, UnicodeDammit
from bs4.dammit import EncodingDetector
from markdownify import MarkdownConverter

from knowledge.errors import ParseError
from knowledge.parsers.markdown import parse_markdown_text
from knowledge.parsers.superscripts import SCRIPT_END, SUBSCRIPT_START, SUPERSCRIPT_START, render_script_markers
from knowledge.parsers.table import Block
from knowledge.parsers.text import decode_text

IGNORED_ELEMENTS_SELECTOR = "script, style, template, svg, nav, title"
MAX_CELL_SPAN = 1000  # Browsers apply the same limit.


def parse_html(path: Path) -> Iterator[Block]:
    data = path.read_bytes()
    if EncodingDetector.find_declared_encoding(data, is_html=True):
        html = UnicodeDammit(data, user_encodings=["utf-8"], is_html=True).unicode_markup or ""
    else:
        html = yield from decode_text(data)
    prefix = html[:2000]
    if "urn:schemas-microsoft-com:office:spreadsheet" in prefix and "<Workbook" in prefix:
        raise ParseError("It is in Excel's XML format of 2003: save it as XLSX.")
    yield from parse_html_text(html)


def parse_html_text(html: str) -> Iterator[Block]:
    sys.setrecursionlimit(50_000)  # Unclosed tags nest, and the converter recurses into each level.
    markdown = _convert_to_markdown(BeautifulSoup(html, "lxml"))
    return parse_markdown_text(render_script_markers(markdown))


def _convert_to_markdown(soup: BeautifulSoup) -> str:
    for element in soup.select(IGNORED_ELEMENTS_SELECTOR):
        element.extract()
    for element in soup.find_all(["sup", "sub", "input", "math"]):
        _convert_element_to_text(element)
    for table in soup.find_all("table"):
        rows = [row for row in table.find_all("tr") if row.find_parent("table") is table]
        is_layout_table = table.find("table") or len(rows) < 2
        if is_layout_table:
            cells = [cell for row in rows for cell in _get_cells(row)]
            for element in (table, *rows, *cells):
                element.name = "div"
        else:
            _expand_merged_cells(rows)
            for text in table.find_all(string=re.compile(r"\|")):
                text.replace_with(type(text)(text.replace("|", "\\|")))
    converter = MarkdownConverter(
        heading_style="atx",
        strip=["a", "img"],
        escape_asterisks=False,
        escape_underscores=False,
        table_infer_header=True,
    )
    return converter.convert_soup(soup)


def _convert_element_to_text(element: Tag) -> None:
    """Add script markers to a `sup` or `sub` element, or replace an `input` or `math` element with its value."""
    input_type = element.get("type")
    text = element.get("alttext") or element.get("value")
    if element.name in ("sup", "sub"):
        element.insert(0, SUPERSCRIPT_START if element.name == "sup" else SUBSCRIPT_START)
        element.append(SCRIPT_END)
    elif input_type in ("checkbox", "radio"):
        element.replace_with("☒ " if element.has_attr("checked") else "☐ ")
    elif text and input_type not in ("hidden", "password"):
        element.replace_with(f" {text} ")


def _get_cells(row: Tag) -> list[Tag]:
    return list(row.find_all(["td", "th"], recursive=False))


def _expand_merged_cells(rows: list[Tag]) -> None:
    """Repeat a cell in each row that it spans, and add an empty cell for each extra column that it spans.

    Markdown has no merged cells, so the values after one would otherwise shift to the wrong column.
    """
    spanning_cells: dict[tuple[int, int], Tag] = {}  # The key is the row index and the column index.
    for row_index, row in enumerate(rows):
        pending_cells = _get_cells(row)
        expanded_cells: list[Tag] = []
        while pending_cells or (row_index, len(expanded_cells)) in spanning_cells:
            if cell := spanning_cells.pop((row_index, len(expanded_cells)), None):
                expanded_cells.append(copy.copy(cell))
                continue
            cell = pending_cells.pop(0)
            row_span = _pop_span(cell, "rowspan")
            column_span = _pop_span(cell, "colspan")
            padding_cells = [Tag(name="td") for _ in range(column_span - 1)]
            for output_cell in (cell, *padding_cells):
                for offset in range(1, row_span):
                    spanning_cells[row_index + offset, len(expanded_cells)] = output_cell
                expanded_cells.append(output_cell)
        row.extend(expanded_cells)


def _pop_span(cell: Tag, attribute: str) -> int:
    """Remove the span `attribute` from `cell` and return its value, or 1 if it is missing or invalid."""
    value = str(cell.attrs.pop(attribute, ""))
    return min(int(value), MAX_CELL_SPAN) if value.isdecimal() else 1
