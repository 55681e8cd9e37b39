"""The parser functions that the daemon refers to.

Each one imports its implementation when it is called, so that parser libraries are loaded only in a worker process,
and only for the formats that it parses.
"""

from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from knowledge.parsers.table import Block

# Functions that run in a ProcessPool.


def iter_chunk_batches(path: str) -> Iterator[list[tuple[str, str]]]:
    from knowledge.parsers import chunking

    return chunking.iter_chunk_batches(path)


def iter_section_batches(path: str) -> Iterator[list[tuple[str, str]]]:
    from knowledge.parsers import full_text

    return full_text.iter_section_batches(path)


def read_pdf_outline(path: str) -> Iterator[tuple[int, list[tuple[int, str]]]]:
    from knowledge.parsers import full_text

    return full_text.read_pdf_outline(path)


def write_jpeg_rendition(path: str, page_number: int, stem: str) -> Iterator[str]:
    from knowledge.parsers import images

    return images.write_jpeg_rendition(path, page_number, stem)


# The `parse` function of each ParserSpec.


def parse_pdf(path: Path) -> Iterator[Block]:
    from knowledge.parsers import pdf

    return pdf.parse_pdf(path)


def parse_docx(path: Path) -> Iterator[Block]:
    from knowledge.parsers import office

    return office.parse_docx(path)


def parse_xlsx(path: Path) -> Iterator[Block]:
    from knowledge.parsers import office

    return office.parse_xlsx(path)


def parse_xls(path: Path) -> Iterator[Block]:
    from knowledge.parsers import office

    return office.parse_xls(path)


def parse_ods(path: Path) -> Iterator[Block]:
    from knowledge.parsers import office

    return office.parse_ods(path)


def parse_rtf(path: Path) -> Iterator[Block]:
    from knowledge.parsers import office

    return office.parse_rtf(path)


def parse_image(path: Path) -> Iterator[Block]:
    from knowledge.parsers import images

    return images.parse_image(path)


def parse_mail(path: Path) -> Iterator[Block]:
    from knowledge.parsers import mail

    return mail.parse_mail(path)


def parse_csv(path: Path) -> Iterator[Block]:
    from knowledge.parsers import text

    return text.parse_csv(path)


def parse_html(path: Path) -> Iterator[Block]:
    from knowledge.parsers import html

    return html.parse_html(path)


def parse_markdown(path: Path) -> Iterator[Block]:
    from knowledge.parsers import markdown

    return markdown.parse_markdown(path)


def parse_text(path: Path) -> Iterator[Block]:
    from knowledge.parsers import text

    return text.parse_text(path)
