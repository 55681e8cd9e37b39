"""Parse office documents, presentations, workbooks and e-books. Each workbook library is imported lazily."""

import re
from collections.abc import Iterator
from pathlib import Path

from knowledge.errors import ParseError
from knowledge.parsers.formats import MAX_DOCUMENT_XML_BYTES, MAX_SHEET_XML_BYTES
from knowledge.parsers.office import preprocessing
from knowledge.parsers.office.documents import parse_office_document
from knowledge.parsers.office.package import COMPOUND_FILE_SIGNATURE, OfficePackage, read_file_header
from knowledge.parsers.table import Block
from knowledge.parsers.text import parse_csv, parse_text

PRESENTATION_PART_NAME = "ppt/presentation.xml"


def parse_docx(path: Path) -> Iterator[Block]:
    """Parse a ZIP-based document: DOCX, PPTX, OpenDocument text or presentation, or EPUB."""
    with OfficePackage(path, MAX_DOCUMENT_XML_BYTES) as package:
        is_presentation = PRESENTATION_PART_NAME in package.part_names
        if is_presentation and not package.parse_part(PRESENTATION_PART_NAME).findall(".//{*}sldId"):
            raise ParseError("It has no slides: check that it is the right file.")
        yield from parse_office_document(package.repack_parts(preprocessing.preprocess_part))
        yield from package.iter_omissions()


def parse_rtf(path: Path) -> Iterator[Block]:
    if b"{\\rtf" not in read_file_header(path):
        return parse_text(path)
    return parse_office_document(preprocessing.preprocess_rtf(path.read_bytes()), "rtf")


def parse_xlsx(path: Path) -> Iterator[Block]:
    from knowledge.parsers.office import xlsx

    with OfficePackage(path, MAX_SHEET_XML_BYTES) as package:
        yield from xlsx.parse_sheets(path, package)
        yield from package.iter_omissions()


def parse_xls(path: Path) -> Iterator[Block]:
    """Select the parser by the file's signature, because exports use `.xls` for any format that Excel opens."""
    from knowledge.parsers.html import parse_html
    from knowledge.parsers.office import xls

    header = read_file_header(path)
    if header.startswith(b"PK"):
        return parse_xlsx(path)
    if header.startswith((COMPOUND_FILE_SIGNATURE, *xls.BIFF_SIGNATURES)):
        return xls.parse_sheets(path)
    if re.match(rb"[^\w<]*<", header):
        return parse_html(path)
    return parse_csv(path)


def parse_ods(path: Path) -> Iterator[Block]:
    from knowledge.parsers.office import ods

    with OfficePackage(path, MAX_SHEET_XML_BYTES) as package:
        yield from ods.parse_sheets(package)
        yield from package.iter_omissions()
