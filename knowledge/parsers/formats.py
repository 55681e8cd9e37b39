"""The supported file formats and their limits. The daemon imports this module, so it loads no parser library."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from knowledge.errors import ParseError
from knowledge.parsers import entry_points

if TYPE_CHECKING:
    from knowledge.parsers.table import Block

MEGABYTE = 1_000_000
MAX_FILE_BYTES = 500 * MEGABYTE  # For PDF and Office files, whose size is mostly images.
MAX_TEXT_FILE_BYTES = 50 * MEGABYTE
MAX_DOCUMENT_XML_BYTES = 100 * MEGABYTE  # A document's XML is parsed in memory, whereas a sheet's is streamed.
MAX_SHEET_XML_BYTES = 300 * MEGABYTE
MAX_TEXT_CHARS = 200 * MEGABYTE  # Bounds the extracted text, which can be much larger than the file.
MAX_PAGE_COUNT = 10_000
MAX_IMAGE_BYTES = 50 * MEGABYTE
MAX_IMAGE_PIXELS = 120_000_000  # Counts only the pixels that must be decoded.
MAX_CHUNK_CHARS = 600
CHUNK_OVERLAP_CHARS = 100
PARSER_VERSION = 2  # Files that were indexed with an earlier version are parsed again.


@dataclass(frozen=True)
class ParserSpec:
    """The parser of one file format, and the properties of that format."""

    frozen_id: bytes  # Hashed into stored document digests. It must not change when the parser is moved or renamed.
    parse: Callable[[Path], Iterator[Block]]  # Call it only in a worker process.
    is_binary: bool = False
    is_plain_text: bool = False  # The model is shown the file's source text instead of the parser's output.
    is_versioned: bool = True  # The digest of the parser's output includes PARSER_VERSION.
    max_file_bytes: int = MAX_TEXT_FILE_BYTES


PDF_PARSER = ParserSpec(
    frozen_id=b"knowledge.readers.pdf:read_pdf",
    parse=entry_points.parse_pdf,
    is_binary=True,
    max_file_bytes=MAX_FILE_BYTES,
)
DOCX_PARSER = ParserSpec(
    frozen_id=b"knowledge.readers.office:read_docx",
    parse=entry_points.parse_docx,
    is_binary=True,
    max_file_bytes=MAX_FILE_BYTES,
)
XLSX_PARSER = ParserSpec(
    frozen_id=b"knowledge.readers.office:read_xlsx",
    parse=entry_points.parse_xlsx,
    is_binary=True,
    max_file_bytes=MAX_FILE_BYTES,
)
XLS_PARSER = ParserSpec(
    frozen_id=b"knowledge.readers.office:read_xls",
    parse=entry_points.parse_xls,
    is_binary=True,
    max_file_bytes=MAX_FILE_BYTES,
)
ODS_PARSER = ParserSpec(
    frozen_id=b"knowledge.readers.office:read_ods",
    parse=entry_points.parse_ods,
    is_binary=True,
    max_file_bytes=MAX_FILE_BYTES,
)
RTF_PARSER = ParserSpec(
    frozen_id=b"knowledge.readers.office:read_rtf",
    parse=entry_points.parse_rtf,
    is_binary=True,
    max_file_bytes=MAX_FILE_BYTES,
)
IMAGE_PARSER = ParserSpec(
    frozen_id=b"knowledge.readers.pictures:read_picture",
    parse=entry_points.parse_image,
    is_binary=True,
)
MAIL_PARSER = ParserSpec(
    frozen_id=b"knowledge.readers.mail:read_mail",
    parse=entry_points.parse_mail,
)
CSV_PARSER = ParserSpec(
    frozen_id=b"knowledge.readers.text:read_csv",
    parse=entry_points.parse_csv,
    is_plain_text=True,
)
HTML_PARSER = ParserSpec(
    frozen_id=b"knowledge.readers.html:read_html",
    parse=entry_points.parse_html,
)
MARKDOWN_PARSER = ParserSpec(
    frozen_id=b"knowledge.readers.markdown:read_markdown",
    parse=entry_points.parse_markdown,
    is_plain_text=True,
)
TEXT_PARSER = ParserSpec(
    frozen_id=b"knowledge.readers.text:read_text",
    parse=entry_points.parse_text,
    is_plain_text=True,
    is_versioned=False,
)

PARSEABLE_IMAGE_SUFFIXES = (
    ".jpg",
    ".jpeg",
    ".png",
    ".webp",
    ".heic",
    ".heif",
    ".avif",
    ".gif",
    ".bmp",
    ".tif",
    ".tiff",
)
PARSERS_BY_SUFFIX = {
    ".pdf": PDF_PARSER,
    **dict.fromkeys((".docx", ".docm", ".pptx", ".pptm", ".ppsx", ".odt", ".odp", ".epub"), DOCX_PARSER),
    **dict.fromkeys((".xlsx", ".xlsm"), XLSX_PARSER),
    ".xls": XLS_PARSER,
    ".ods": ODS_PARSER,
    ".rtf": RTF_PARSER,
    **dict.fromkeys(PARSEABLE_IMAGE_SUFFIXES, IMAGE_PARSER),
    ".eml": MAIL_PARSER,
    **dict.fromkeys((".csv", ".tsv"), CSV_PARSER),
    **dict.fromkeys((".html", ".htm", ".xhtml"), HTML_PARSER),
    **dict.fromkeys((".md", ".markdown"), MARKDOWN_PARSER),
}
CONVERSION_HINTS = {
    ".doc .pages .mobi": "save it as DOCX or PDF",
    ".xlsb .numbers": "save it as XLSX or CSV",
    ".ppt .keynote": "save it as PPTX or PDF",
    ".msg .mht .mhtml .webarchive .rtfd": "save it as PDF",
    ".zip .tar .gz .tgz .bz2 .xz .7z .rar": "unpack it first",
    ".svg": "save it as PNG or PDF",
    ".mp3 .m4a .wav .ogg .flac .mp4 .mov .mkv .webm": "add a transcript instead",
}
# The location of a chunk that describes what the parser omitted or inferred.
OMISSION_MARKER = "left unread by Pinyon"
# The location of a chunk whose text is the number of a scanned page.
SCAN_MARKER = "left to a model by Pinyon"
TEXT_TOO_LARGE_MESSAGE = f"It holds more than {MAX_TEXT_CHARS // MEGABYTE} MB of text: split it into smaller files."


def get_parser_spec(path: Path) -> ParserSpec:
    """Return the parser for `path`. An unknown suffix is parsed as text, because source code has too many to list."""
    return PARSERS_BY_SUFFIX.get(path.suffix.lower(), TEXT_PARSER)


def get_conversion_hint(path: Path) -> str:
    """Return how to convert a file whose suffix is a known unsupported format, or "" for any other file."""
    return next((hint for suffixes, hint in CONVERSION_HINTS.items() if path.suffix.lower() in suffixes.split()), "")


def is_plain_text_format(path: Path) -> bool:
    """Return whether the model is shown the file's source text instead of the parser's output."""
    return get_parser_spec(path).is_plain_text


def is_text_format(path: Path) -> bool:
    """Return whether a file with this suffix can be a text file."""
    is_binary = get_parser_spec(path).is_binary or bool(get_conversion_hint(path))
    return path.suffix.lower() in (".svg", ".eml") or not is_binary


def validate_file(path: Path) -> None:
    """Raise ParseError if the file's suffix, type or size shows that it cannot be parsed."""
    size_bytes = path.stat().st_size
    if hint := get_conversion_hint(path):
        raise ParseError(f"Pinyon does not read {path.suffix.lower()} files: {hint}.")
    if not path.is_file():
        raise ParseError("It is not an ordinary file: save its contents as one.")
    if size_bytes == 0:
        raise ParseError("It is empty: save or copy it again.")
    max_bytes = get_parser_spec(path).max_file_bytes
    if size_bytes > max_bytes:
        raise ParseError(f"It is larger than {max_bytes // MEGABYTE} MB: split it into smaller files.")


def format_open_error(error: OSError) -> str:
    return f"It cannot be opened ({error.strerror}): check that it is there and that Pinyon may read it."
