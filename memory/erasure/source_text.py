"""Extraction of the text that a file holds but its parser omits, such as scripts and metadata. All calls block."""

import email
import html
import re
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from urllib.parse import unquote

from knowledge.parsers import formats
from runtime.encodings import decode_bytes

MAX_IMAGE_HEADER_BYTES = 256_000  # The metadata of an image precedes its pixels.
MAX_DECOMPRESSED_BYTES = 100_000_000
BOUNDED_COMPRESSION_TYPES = (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED)  # `zipfile` cannot limit the others' output.
CORRUPT_ARCHIVE_ERRORS = (zipfile.BadZipFile, zlib.error, EOFError, RuntimeError, ValueError)
PRINTABLE_RUN_PATTERN = re.compile(rb"[\t\n\r -~]{6,}")
TAG_PATTERN = re.compile(r"<[^<>]*+>")
# This matches tag names and attribute names.
MARKUP_KEYWORD_PATTERN = re.compile(r"</?[A-Za-z][\w:-]*+|\s[\w:-]++(?==[\"'])")
BASE64_RUN_PATTERN = re.compile(r"[A-Za-z0-9+/]{60,}")
BACKSLASH_ESCAPE_PATTERN = re.compile(r"\\(?:u([0-9A-Fa-f]{4})|[nrt])")
ENTITY_PATTERN = re.compile(r"&#?\w{1,10};")


def read_source_text(path: Path, *, include_opaque_data: bool) -> str:
    """Return the source of a text file, also with its escapes decoded. An unreadable file has no text.

    With `include_opaque_data`, the result also has markup keywords, Base64 runs, the printable strings of a binary file
    and the members of a zip-based document. Words occur in those by chance: every DOCX file names the font "Shruti".
    """
    try:
        return "\n".join(_iter_source_texts(path, include_opaque_data=include_opaque_data))
    except OSError:
        return ""


def _iter_source_texts(path: Path, *, include_opaque_data: bool) -> Iterator[str]:
    parser_spec = formats.get_parser_spec(path)
    if formats.is_text_format(path):
        data = path.read_bytes()
        payloads = _list_mail_payloads(data) if parser_spec is formats.MAIL_PARSER else []
        for payload in (data, *payloads):
            text = decode_bytes(payload).text
            if include_opaque_data:
                yield from _list_decodings(text)
            elif "\0" not in text:
                markup_free_text = text if parser_spec.is_plain_text else MARKUP_KEYWORD_PATTERN.sub(" ", text)
                yield from _list_decodings(BASE64_RUN_PATTERN.sub(" ", markup_free_text))
    elif include_opaque_data:
        with path.open("rb") as file:
            data = file.read(MAX_IMAGE_HEADER_BYTES if parser_spec is formats.IMAGE_PARSER else -1)
        # Removing NUL bytes makes the ASCII characters of UTF-16 strings adjacent.
        for variant in (data, data.replace(b"\0", b"")):
            yield b"\n".join(PRINTABLE_RUN_PATTERN.findall(variant)).decode()
        with suppress(*CORRUPT_ARCHIVE_ERRORS):
            for text in _iter_member_texts(path):
                yield text
                yield TAG_PATTERN.sub("", text)  # A word processor splits a word into several elements.


def _list_mail_payloads(data: bytes) -> list[bytes]:
    """Return the text parts of an email without their transfer encoding, including every alternative."""
    with suppress(RecursionError):
        parts = email.message_from_bytes(data).walk()
        payloads = (part.get_payload(decode=True) for part in parts if part.get_content_maintype() == "text")
        return [payload for payload in payloads if isinstance(payload, bytes)]
    return []


def _iter_member_texts(path: Path) -> Iterator[str]:
    """Yield the text members of a zip-based document, up to `MAX_DECOMPRESSED_BYTES` in total."""
    remaining_bytes = MAX_DECOMPRESSED_BYTES
    with zipfile.ZipFile(path) as archive:
        for member in archive.infolist():
            if member.compress_type in BOUNDED_COMPRESSION_TYPES and formats.is_text_format(Path(member.filename)):
                with archive.open(member) as file:
                    data = file.read(remaining_bytes)
                remaining_bytes -= len(data)
                yield data.decode(errors="replace")


def _list_decodings(text: str) -> list[str]:
    """Return `text` and, if it differs, `text` with its backslash, HTML and percent escapes decoded."""
    decoded_text = BACKSLASH_ESCAPE_PATTERN.sub(lambda match: chr(int(match[1], 16)) if match[1] else " ", text)
    decoded_text = unquote(ENTITY_PATTERN.sub(lambda match: html.unescape(match[0]), decoded_text))
    return [text] if decoded_text == text else [text, decoded_text]
