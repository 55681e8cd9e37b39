"""Parse a PDF one page at a time."""

from collections.abc import Iterator
from contextlib import closing
from pathlib import Path

import pypdfium2

from knowledge.errors import ParseError
from knowledge.parsers.formats import MAX_PAGE_COUNT, OMISSION_MARKER, SCAN_MARKER
from knowledge.parsers.pdf import annotations
from knowledge.parsers.pdf.dehyphenation import Dehyphenator
from knowledge.parsers.pdf.fragments import extract_lines
from knowledge.parsers.pdf.layout import render_page_text
from knowledge.search.chunk import Chunk

ENCRYPTION_ERROR_CODES = (pypdfium2.raw.FPDF_ERR_PASSWORD, pypdfium2.raw.FPDF_ERR_SECURITY)
MAX_SCANNED_PAGE_WORDS = 10  # A scanner may add a page number or its own name as text.


def parse_pdf(path: Path) -> Iterator[Chunk]:
    """Yield any omission warnings, the text of each page, and then a scan marker for each page that needs OCR."""
    try:
        document = pypdfium2.PdfDocument(path)
    except pypdfium2.PdfiumError as error:
        if error.err_code in ENCRYPTION_ERROR_CODES:
            raise ParseError("It is encrypted: save a copy without a password.") from error
        raise
    with closing(document):
        if len(document) > MAX_PAGE_COUNT:
            raise ParseError(f"It has more than {MAX_PAGE_COUNT:,} pages: split it into smaller files.")
        if document.get_formtype() == pypdfium2.raw.FORMTYPE_XFA_FULL:
            warning = "It is an XFA form, whose fields were not read: print it to a new PDF in Adobe Reader."
            yield Chunk(warning, OMISSION_MARKER)
        else:
            document.init_forms()
        if attachment_count := document.count_attachments():
            warning = f"The files attached to it ({attachment_count:,}) were not read: save them apart and add them."
            yield Chunk(warning, OMISSION_MARKER)
        has_text = False
        scanned_page_numbers = []
        nonblank_page_numbers = []
        dehyphenator = Dehyphenator()
        for page_number, page in enumerate(document, 1):
            with closing(page):
                text = render_page_text(extract_lines(page), annotations.extract_form_fields(page))
                if _is_scanned_page(page, word_count=len(text.split())):
                    scanned_page_numbers.append(page_number)
                if pypdfium2.raw.FPDFPage_CountObjects(page):
                    nonblank_page_numbers.append(page_number)
                text = "\n".join([dehyphenator.dehyphenate_page(text), *annotations.extract_comments(page)])
            has_text = has_text or bool(text.strip())
            yield Chunk(text, f"page {page_number}")
    # If the document has no text at all, its glyphs may have been converted to vector outlines.
    ocr_page_numbers = scanned_page_numbers if has_text else nonblank_page_numbers
    for page_number in ocr_page_numbers:
        yield Chunk(str(page_number), SCAN_MARKER)


def _is_scanned_page(page: pypdfium2.PdfPage, word_count: int) -> bool:
    """Return whether `page` has an image and no words, or a few words and images on more than half of its area."""
    if word_count > MAX_SCANNED_PAGE_WORDS:
        return False
    image_bounds = (image.get_bounds() for image in page.get_objects([pypdfium2.raw.FPDF_PAGEOBJ_IMAGE]))
    image_area = sum((right - left) * (top - bottom) for left, bottom, right, top in image_bounds)
    area_threshold = page.get_width() * page.get_height() / 2 if word_count else 0
    return bool(image_area > area_threshold)
