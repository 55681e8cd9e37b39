"""Extract the grids of a file in any format, with cells normalized for SQL queries."""

import re
from collections.abc import Iterator
from pathlib import Path

from knowledge.parsers import formats
from knowledge.parsers.chunking import iter_blocks
from knowledge.parsers.table import Cell, Grid
from knowledge.parsers.text import parse_csv
from knowledge.tabular.cells import parse_number


def extract_grids(path: Path) -> Iterator[Grid]:
    """Yield each grid in the file, with the latest parser warning that precedes it."""
    suffix = path.suffix.lower()
    if suffix == ".pdf":
        from knowledge.tabular.pdf import extract_pdf_grids

        yield from extract_pdf_grids(path)
        return
    warning = ""
    blocks = parse_csv(path) if suffix in (".txt", ".tab") else iter_blocks(path)
    for block in blocks:
        if isinstance(block, Grid):
            rows = (list(map(_normalize_cell, row)) for row in block.rows)
            yield Grid(rows, block.location, warning)
        elif block.location == formats.OMISSION_MARKER:
            warning = block.text.removesuffix(".")


def _normalize_cell(cell: str) -> str:
    """Return `cell` without markup. A spreadsheet number is returned unrounded, followed by its unit."""
    if not isinstance(cell, Cell):
        # Remove Markdown emphasis, because totals are often bold.
        return re.sub(r"^(\*\*?)([^*]+)\1$", r"\2", cell.strip()) if "*" in cell else cell
    if cell.numeric_value is None:
        return cell.plain_text
    *displayed_values, unit = parse_number(cell.plain_text)
    # A percent format normally multiplies the value by 100, but a literal percent sign leaves it unscaled.
    is_scaled_percentage = unit == "%" and not any(
        isinstance(displayed_value, float) and 0.5 < displayed_value / (cell.numeric_value or 1) < 2
        for displayed_value in displayed_values
    )
    value = cell.numeric_value * 100 if is_scaled_percentage else cell.numeric_value
    # Write 1.234 as 1.2340, so that its decimal point cannot be parsed as a thousands separator.
    digits = re.sub(r"(\.\d{3})$", r"\g<1>0", f"{value:.15g}")
    return f"{digits} {unit}".rstrip()
