"""Parse plain text, source code, CSV and TSV."""

import csv
import io
import re
from collections import Counter
from collections.abc import Generator, Iterator
from itertools import islice
from pathlib import Path

from knowledge.errors import ParseError
from knowledge.parsers.formats import MAX_TEXT_CHARS, OMISSION_MARKER
from knowledge.parsers.table import Block, Grid
from knowledge.search.chunk import Chunk
from runtime.encodings import DETECTED_ENCODING_MESSAGE, decode_bytes

DELIMITERS = "\t;,|"
DELIMITER_SAMPLE_CHARS = 100_000
DELIMITER_SAMPLE_ROWS = 200
# Matches one header cell above a column of numbers. The commas in such a file are decimal separators.
SINGLE_COLUMN_PATTERN = re.compile(r"(?=.*[^\W\d])[^,;\n]*(?:\n(?:[-€ ]*\d[\d.]*(?:,\d{1,3})?[ €]*)?\r?)+")


def decode_text(data: bytes) -> Generator[Chunk, None, str]:
    """Return the decoded text. Yield a warning if the encoding had to be detected, which can corrupt letters."""
    text, detected_encoding = decode_bytes(data)
    if "\0" in text:
        raise ParseError("It is not text, as it holds NUL bytes: save it as UTF-8 text, PDF, DOCX or XLSX.")
    if detected_encoding:
        yield Chunk(f"Its {DETECTED_ENCODING_MESSAGE.format(detected_encoding)}", OMISSION_MARKER)
    return text


def parse_text(path: Path) -> Iterator[Chunk]:
    text = yield from decode_text(path.read_bytes())
    yield Chunk(text)


def parse_csv(path: Path) -> Iterator[Block]:
    csv.field_size_limit(MAX_TEXT_CHARS)
    text = yield from decode_text(path.read_bytes())
    text = re.sub(r"\Asep=.\n", "", text)  # Excel's delimiter declaration is not a row.
    yield Grid(_iter_validated_rows(text, _detect_delimiter(text)))


def _detect_delimiter(text: str) -> str:
    """Return the delimiter that splits `text` most consistently. `csv.Sniffer` fails on a title or a short row."""
    sample = text[:DELIMITER_SAMPLE_CHARS]
    delimiter = max(DELIMITERS, key=lambda candidate: _count_consistent_rows(sample, candidate))
    complete_lines = sample.rpartition("\n")[0] or text
    if delimiter == "," and SINGLE_COLUMN_PATTERN.fullmatch(complete_lines):
        return ";"
    return delimiter


def _count_consistent_rows(sample: str, delimiter: str) -> int:
    """Return the largest number of sampled rows that `delimiter` splits into the same number (2 or more) of cells."""
    rows = islice(_iter_rows(sample, delimiter), DELIMITER_SAMPLE_ROWS)
    row_counts_by_width = Counter(len(row) for row in rows if len(row) > 1)
    return max(row_counts_by_width.values(), default=0)


def _iter_validated_rows(text: str, delimiter: str) -> Iterator[list[str]]:
    """Yield the rows of `text`, and raise `ParseError` at an unclosed quotation mark.

    An unclosed field consumes all later rows, so it is detected by a NUL sentinel row appended to `text`.
    """
    for row_number, row in enumerate(_iter_rows(f"{text}\n\0", delimiter), 1):
        if row == ["\0"]:
            return
        if row and row[-1].endswith("\0"):
            raise ParseError(f"A quotation mark in row {row_number} is never closed: close or remove it.")
        yield row


def _iter_rows(text: str, delimiter: str) -> Iterator[list[str]]:
    return csv.reader(io.StringIO(text), delimiter=delimiter, skipinitialspace=True)
