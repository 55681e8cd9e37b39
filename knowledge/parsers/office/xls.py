"""Parse Excel workbooks in the binary (BIFF) format from before 2007."""

import io
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import xlrd
from openpyxl.styles.numbers import is_timedelta_format
from openpyxl.utils.datetime import MAC_EPOCH, WINDOWS_EPOCH, from_excel

from knowledge.errors import ParseError
from knowledge.parsers.office.cells import build_cell, build_sheet_grid
from knowledge.parsers.office.preprocessing import format_comment
from knowledge.parsers.table import Grid

# A workbook that is not stored in a compound file starts with one of these.
BIFF_SIGNATURES = (b"\x09\x00", b"\x09\x02", b"\x09\x04", b"\x09\x08")


def parse_sheets(path: Path) -> Iterator[Grid]:
    try:
        workbook = xlrd.open_workbook(path, logfile=io.StringIO(), formatting_info=True, ragged_rows=True)
    except xlrd.XLRDError as error:
        if "encrypted" in str(error):
            raise ParseError("It is encrypted: save a copy without a password.") from error
        raise
    for sheet in workbook.sheets():
        rows = ([_parse_cell(workbook, cell) for cell in row] for row in sheet.get_rows())
        merged_ranges = [(start_row, column, end_row - 1) for start_row, end_row, column, _ in sheet.merged_cells]
        comments = {position: format_comment(note.text) for position, note in sheet.cell_note_map.items()}
        yield build_sheet_grid(sheet.name, rows, merged_ranges, comments, is_hidden=bool(sheet.visibility))


def _parse_cell(workbook: Any, cell: Any) -> str:
    value = cell.value
    if value == "":
        return ""
    cell_style = workbook.xf_list[cell.xf_index]
    number_format = getattr(workbook.format_map.get(cell_style.format_key), "format_str", None) or ""
    if cell.ctype == xlrd.XL_CELL_DATE:
        epoch = MAC_EPOCH if workbook.datemode else WINDOWS_EPOCH
        try:
            value = from_excel(value, epoch, is_timedelta_format(number_format))
        except OverflowError, ValueError:
            number_format = ""
    elif cell.ctype == xlrd.XL_CELL_BOOLEAN:
        value = bool(value)
    elif cell.ctype == xlrd.XL_CELL_ERROR:
        value = xlrd.error_text_from_code.get(value, "#N/A")
    fonts = workbook.font_list
    is_strikethrough = cell_style.font_index < len(fonts) and bool(fonts[cell_style.font_index].struck_out)
    return build_cell(value, number_format, is_strikethrough=is_strikethrough)
