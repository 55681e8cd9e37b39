"""Reads the full text of a file, addressable by line and by page."""

import asyncio
import math
import re
from bisect import bisect_right
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from knowledge.documents.filesystem import compute_file_digest
from knowledge.documents.scans import PageTranscriptions, ScannedPageRepository, list_pending_page_numbers
from knowledge.errors import ParseError, translate_worker_errors
from knowledge.parsers import entry_points, formats
from runtime.process_pool import ProcessPool

type Section = tuple[str, str]  # The text and its location.
type Bookmark = tuple[int, str]  # The page number and the title.

# A line of more than 1,000 characters is split into several, at a space if possible.
LINE_PATTERN = re.compile(r"[^\n]{0,1000}\n|[^\n]{500,1000} |[^\n]{1,1000}")
HEADING_PATTERN = re.compile(r"#{1,3} \S|\[sheet .*, rows? [12]\b|(export |pub |async )*(def|class|function|func|fn) ")
MAX_TITLE_CHARS = 60
PENDING_PAGE_MARKER = "(a picture)"
TRANSCRIBED_PAGE_MARKER = "(read from a picture)"
ILLEGIBLE_PAGE_MARKER = "(a picture that could not be read)"


@dataclass(frozen=True)
class FileContents:
    """The text of a file. A span is a range of indexes into `lines`. Page numbers start at 1."""

    lines: Sequence[str]  # Each line includes its line ending.
    page_start_indexes: Sequence[int] = ()  # The index of the first line of each page.
    bookmarks: Sequence[Bookmark] = ()
    pending_pages: Sequence[int] = ()  # The numbers of the scanned pages that are not transcribed yet.

    @property
    def full_span(self) -> range:
        return range(len(self.lines))

    @property
    def size_label(self) -> str:
        unit = "page" if self.page_start_indexes else "line"
        count = len(self.page_start_indexes or self.lines)
        return f"{count} {unit}{'' if count == 1 else 's'}"

    def get_text(self, span: range) -> str:
        return "".join(self.lines[span.start : span.stop])

    def get_page_span(self, first_page: int, last_page: int) -> range:
        has_next_page = last_page < len(self.page_start_indexes)
        end = self.page_start_indexes[last_page] if has_next_page else len(self.lines)
        return range(self.page_start_indexes[first_page - 1], end)

    def get_page_number(self, line_index: int) -> int:
        return bisect_right(self.page_start_indexes, line_index)

    def list_pending_pages(self, span: range) -> list[int]:
        first_page = self.get_page_number(span.start)
        last_page = self.get_page_number(span.stop - 1)
        return [page_number for page_number in self.pending_pages if first_page <= page_number <= last_page]

    def format_location(self, span: range) -> str:
        if self.page_start_indexes:
            return _format_range("page", self.get_page_number(span.start), self.get_page_number(span.stop - 1))
        return _format_range("line", span.start + 1, span.stop)

    def build_outline(self, max_entries: int) -> str:
        """List the bookmarks or headings, or else the start of evenly spaced pages or lines. This call blocks."""
        if self.bookmarks:
            bookmarks = _sample_evenly(self.bookmarks, max_entries)
            return "\n".join(f"page {number}: {_format_title(title)}" for number, title in bookmarks)
        if self.page_start_indexes:
            page_numbers = _sample_evenly(range(1, len(self.page_start_indexes) + 1), max_entries)
            return "\n".join(f"page {number} begins: {self._get_page_title(number)}" for number in page_numbers)
        heading_indexes = [index for index, line in enumerate(self.lines) if HEADING_PATTERN.match(line)]
        if heading_indexes:
            indexes = _sample_evenly(heading_indexes, max_entries)
        else:
            indexes = _sample_evenly(self.full_span, max_entries // 4)
        return "\n".join(
            f"line {index + 1}: {_format_title(self.lines[index])}" for index in indexes if self.lines[index].strip()
        )

    def _get_page_title(self, page_number: int) -> str:
        """Return the start of the line that follows the page's "[page N]" label."""
        return _format_title(self.get_text(self.get_page_span(page_number, page_number)[1:2]))


async def read_contents(
    path: Path, parser_pool: ProcessPool, scanned_pages: ScannedPageRepository, *, raw: bool
) -> FileContents:
    """Return the text of `path`, or raise ParseError.

    Plain text, code, Markdown and CSV are returned verbatim. With `raw`, so is any other text file.
    """
    try:
        if not raw:
            formats.validate_file(path)
        if raw or formats.is_plain_text_format(path):
            with suppress(UnicodeError):  # The parser detects the encoding, or reports why it cannot.
                if contents := await asyncio.to_thread(_read_plain_text, path):
                    return contents
    except OSError as error:
        raise ParseError(formats.format_open_error(error)) from error
    with translate_worker_errors():
        return await _parse_contents(path, parser_pool, scanned_pages)


def _read_plain_text(path: Path) -> FileContents | None:
    """Return the lines of a UTF-8 file, or None if it contains a NUL character."""
    text = path.read_text(encoding="utf-8-sig")
    if "\0" in text:
        return None
    # Unlike finditer, findall would hold the GIL for the whole text.
    return FileContents([match[0] for match in LINE_PATTERN.finditer(text)])


async def _parse_contents(path: Path, parser_pool: ProcessPool, scanned_pages: ScannedPageRepository) -> FileContents:
    batches = parser_pool.run(entry_points.iter_section_batches, str(path))
    sections = [section async for batch in batches for section in batch]
    transcriptions: PageTranscriptions = {
        int(text): None for text, location in sections if location == formats.SCAN_MARKER
    }
    if transcriptions:
        with suppress(OSError):  # The file may have been deleted since it was parsed.
            scan_digest = await asyncio.to_thread(compute_file_digest, path)
            transcriptions |= scanned_pages.get_transcriptions(scan_digest)
    page_count = len(transcriptions)
    bookmarks: list[Bookmark] = []
    if path.suffix.lower() == ".pdf":
        (outline,) = [result async for result in parser_pool.run(entry_points.read_pdf_outline, str(path))]
        page_count, bookmarks = outline
    return await asyncio.to_thread(_build_contents, sections, page_count, bookmarks, transcriptions)


def _build_contents(
    sections: list[Section], page_count: int, bookmarks: list[Bookmark], transcriptions: PageTranscriptions
) -> FileContents:
    if page_count:
        sections = _build_page_sections(sections, page_count, transcriptions)
    lines: list[str] = []
    start_indexes = []
    for text, location in sections:
        start_indexes.append(len(lines))
        needs_label = location and (page_count or not text.startswith("#"))
        lines += LINE_PATTERN.findall(f"[{location}]\n{text}\n\n" if needs_label else f"{text}\n\n")
    return FileContents(lines, start_indexes[:page_count], bookmarks, list_pending_page_numbers(transcriptions))


def _build_page_sections(sections: list[Section], page_count: int, transcriptions: PageTranscriptions) -> list[Section]:
    """Return one section per page, including its transcription, followed by the sections that are not pages."""
    texts_by_location = {location: text for text, location in sections if location != formats.SCAN_MARKER}
    for page_number, transcription in transcriptions.items():
        location = f"page {page_number}"
        parsed_text = texts_by_location.get(location, "")
        texts_by_location[location] = f"{parsed_text}\n{_format_transcription(transcription)}".lstrip()
    blank_pages = {f"page {page_number}": "(no text)" for page_number in range(1, page_count + 1)}
    return [(text, location) for location, text in (blank_pages | texts_by_location).items()]


def _format_transcription(transcription: str | None) -> str:
    if transcription is None:
        return PENDING_PAGE_MARKER
    return f"{TRANSCRIBED_PAGE_MARKER} {transcription}" if transcription else ILLEGIBLE_PAGE_MARKER


def _format_range(unit: str, first: int, last: int) -> str:
    return f"{unit} {first}" if first >= last else f"{unit}s {first}-{last}"


def _sample_evenly[T](items: Sequence[T], max_count: int) -> Sequence[T]:
    stride = math.ceil(len(items) / max(max_count, 1))
    return items[:: max(1, stride)]


def _format_title(text: str) -> str:
    return " ".join(text.removeprefix(TRANSCRIBED_PAGE_MARKER).split())[:MAX_TITLE_CHARS]
