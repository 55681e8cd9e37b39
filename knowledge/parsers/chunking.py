"""Run a file's parser in the worker process, convert its blocks into sections, and split those into chunks."""

import re
import textwrap
import unicodedata
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import batched
from pathlib import Path

from semantic_text_splitter import TextSplitter

from knowledge.errors import ParseError
from knowledge.parsers import formats
from knowledge.parsers.formats import CHUNK_OVERLAP_CHARS, MAX_CHUNK_CHARS
from knowledge.parsers.table import Block, Grid, iter_table_sections
from knowledge.search.chunk import Chunk
from runtime.encodings import replace_lone_surrogates

MAX_LOCATION_CHARS = 120
CHUNKS_PER_BATCH = 25
# The splitter takes quadratic time on text without separators, so it receives about 10,000 characters at a time.
SPLITTER_INPUT_PATTERN = re.compile(
    "|".join(f".{{1,10000}}{separator}" for separator in (r"(\Z|\n\n)", r"\n", r"(。|\. )", " ", "")), re.DOTALL
)


@contextmanager
def translate_parser_errors(path: Path) -> Iterator[None]:
    """Convert any exception raised while parsing `path` into a `ParseError`."""
    try:
        yield
    except ParseError:
        raise
    except (FileNotFoundError, PermissionError) as error:
        raise ParseError(formats.format_open_error(error)) from error
    except Exception as error:  # Parser libraries raise arbitrary exception types on a corrupt file.
        format_name = path.suffix[1:].upper() or "text"
        raise ParseError(f"It is cut short, damaged or not really {format_name}: save or copy it again.") from error


def iter_blocks(path: Path) -> Iterator[Block]:
    """Import the parser for the format of `path` and yield its output."""
    yield from formats.get_parser_spec(path).parse(path)


def iter_sections(path: Path) -> Iterator[Chunk]:
    """Yield the file's pages, chapters and row groups, then one section with all omission and encoding warnings.

    Raises `ParseError` if the file is invalid, has no text, or has more than `MAX_TEXT_CHARS` characters.
    """
    char_count = 0
    omissions: dict[str, None] = {}  # The keys are an ordered set.
    with translate_parser_errors(path):
        for block in iter_blocks(path):
            sections = iter_table_sections(block.rows, block.location) if isinstance(block, Grid) else [block]
            for section in sections:
                text = _normalize_unicode(section.text).strip()
                if section.location == formats.OMISSION_MARKER:
                    omissions[text] = None
                    continue
                char_count += len(text)
                if char_count > formats.MAX_TEXT_CHARS:
                    raise ParseError(formats.TEXT_TOO_LARGE_MESSAGE)
                if text:
                    yield Chunk(text, _normalize_unicode(section.location)[-MAX_LOCATION_CHARS:])
    warning = textwrap.shorten(" ".join(omissions), MAX_CHUNK_CHARS, placeholder=" …")
    if not char_count:
        raise ParseError(
            f"It holds no text. {warning}" if warning else "It holds no text: check that it is the right file."
        )
    if warning:
        yield Chunk(warning, formats.OMISSION_MARKER)


def _normalize_unicode(text: str) -> str:
    """Return `text` in NFC, because macOS writes "é" as two code points and a keyboard produces one."""
    return unicodedata.normalize("NFC", replace_lone_surrogates(text))


def iter_chunks(path: Path) -> Iterator[Chunk]:
    """Yield the file's sections, split into overlapping chunks of at most `MAX_CHUNK_CHARS` characters."""
    splitter = TextSplitter(MAX_CHUNK_CHARS, overlap=CHUNK_OVERLAP_CHARS)
    for section in iter_sections(path):
        for match in SPLITTER_INPUT_PATTERN.finditer(section.text):
            for text in splitter.chunks(match[0]):
                yield Chunk(text, section.location)


def iter_chunk_batches(path: str) -> Iterator[list[tuple[str, str]]]:
    """Yield each chunk's text and location, in batches small enough for the daemon to index without stalling."""
    for batch in batched(iter_chunks(Path(path)), CHUNKS_PER_BATCH, strict=False):
        yield [(chunk.text, chunk.location) for chunk in batch]
