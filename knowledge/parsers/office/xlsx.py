"""Stream the sheets of an XLSX workbook."""

import re
from collections.abc import Iterator
from contextlib import closing
from pathlib import Path
from typing import Any

import openpyxl
from openpyxl.cell.rich_text import CellRichText
from openpyxl.utils import range_boundaries

from knowledge.parsers.office.cells import CommentsByPosition, MergedRange, build_cell, build_sheet_grid
from knowledge.parsers.office.package import OfficePackage
from knowledge.parsers.office.preprocessing import SCRIPT_MARKERS_BY_ALIGNMENT, extract_ooxml_text, format_comment
from knowledge.parsers.superscripts import SCRIPT_END, render_script_markers
from knowledge.parsers.table import Block
from knowledge.search.chunk import Chunk

MERGE_CELL_PATTERN = re.compile(rb"""<(?:\w+:)?mergeCell\s+ref=["']([A-Z]+\d+:[A-Z]+\d+)""")


def parse_sheets(path: Path, package: OfficePackage) -> Iterator[Block]:
    """Yield a grid for each sheet, followed by the text of the sheet's drawings."""
    with (
        path.open("rb") as values_file,  # Given a path, openpyxl would reject any suffix that it does not know.
        path.open("rb") as formulas_file,
        closing(openpyxl.load_workbook(values_file, read_only=True, data_only=True, rich_text=True)) as values_workbook,
        closing(openpyxl.load_workbook(formulas_file, read_only=True)) as formulas_workbook,
    ):
        for values_sheet, formulas_sheet in zip(values_workbook.worksheets, formulas_workbook.worksheets, strict=True):
            # Many programs store wrong dimensions, which would hide rows.
            values_sheet.reset_dimensions()
            formulas_sheet.reset_dimensions()
            rows = (
                list(map(_parse_cell, value_row, formula_row, strict=False))
                for value_row, formula_row in zip(values_sheet, formulas_sheet, strict=True)
            )
            part_name = formulas_sheet._worksheet_path
            grid = build_sheet_grid(
                formulas_sheet.title,
                rows,
                _read_merged_ranges(package, part_name),
                _read_comments(package, part_name),
                is_hidden=formulas_sheet.sheet_state != "visible",
            )
            yield grid
            for drawing in package.iter_related_parts(part_name, "drawing"):
                yield Chunk(extract_ooxml_text(drawing), grid.location)


def _parse_cell(value_cell: Any, formula_cell: Any) -> str:
    value = value_cell.value
    if value is None:
        # A generated workbook can have formulas without a cached result. The formula itself is then the text.
        return formula_cell.value if isinstance(formula_cell.value, str) and value_cell.data_type == "n" else ""
    if isinstance(value, CellRichText):
        value = render_script_markers("".join(map(_render_rich_text_run, value)))
    return build_cell(value, value_cell.number_format or "", is_strikethrough=bool(value_cell.font.strike))


def _render_rich_text_run(run: Any) -> str:
    start_marker = None if isinstance(run, str) else SCRIPT_MARKERS_BY_ALIGNMENT.get(run.font.vertAlign)
    return f"{start_marker}{run}{SCRIPT_END}" if start_marker else str(run)


def _read_merged_ranges(package: OfficePackage, part_name: str) -> list[MergedRange]:
    """Read a sheet's merged ranges from its XML, because openpyxl omits them in read-only mode."""
    references = MERGE_CELL_PATTERN.findall(package.read(part_name))
    boundaries = (range_boundaries(reference.decode()) for reference in references)
    return [(first_row - 1, first_column - 1, last_row - 1) for first_column, first_row, _, last_row in boundaries]


def _read_comments(package: OfficePackage, part_name: str) -> CommentsByPosition:
    """Read a sheet's comments from their XML, because openpyxl omits them in read-only mode."""
    comments = {}
    for comments_part in package.iter_related_parts(part_name, "comments"):
        for comment in comments_part.iter("{*}comment"):
            column_number, row_number, *_ = range_boundaries(comment.get("ref"))
            text = "".join(text_element.text or "" for text_element in comment.iter("{*}t"))
            text = re.sub(r"(?s)^\[Threaded comment\].*?\nComment:", "", text)
            comments[row_number - 1, column_number - 1] = format_comment(text)
    return comments
