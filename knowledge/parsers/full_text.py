"""Worker entry points that return the complete text of a file and the outline of a PDF."""

from collections.abc import Iterator
from contextlib import closing
from itertools import batched, islice
from pathlib import Path

from knowledge.parsers.chunking import iter_sections

SECTIONS_PER_BATCH = 50
MAX_BOOKMARK_COUNT = 2000
MAX_BOOKMARK_DEPTH = 2


def iter_section_batches(path: str) -> Iterator[list[tuple[str, str]]]:
    """Yield each section's text and location, in batches."""
    for batch in batched(iter_sections(Path(path)), SECTIONS_PER_BATCH, strict=False):
        yield [(section.text, section.location) for section in batch]


def read_pdf_outline(path: str) -> Iterator[tuple[int, list[tuple[int, str]]]]:
    """Yield one pair: the PDF's page count, and the page number and title of each bookmark."""
    import pypdfium2

    with closing(pypdfium2.PdfDocument(path)) as document:
        outline = []
        for bookmark in islice(document.get_toc(MAX_BOOKMARK_DEPTH), MAX_BOOKMARK_COUNT):
            destination = bookmark.get_dest()
            title = bookmark.get_title()
            page_index = destination and destination.get_index()
            if page_index is not None:
                outline.append((page_index + 1, title))
        yield len(document), outline
