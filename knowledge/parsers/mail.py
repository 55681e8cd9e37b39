"""Parse an email message and its attachments."""

import email.policy
from collections.abc import Iterator
from dataclasses import replace
from email.message import EmailMessage
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from knowledge.errors import ParseError
from knowledge.parsers import formats
from knowledge.parsers.chunking import iter_blocks, translate_parser_errors
from knowledge.parsers.html import parse_html_text
from knowledge.parsers.table import Block, Grid
from knowledge.parsers.text import decode_text
from knowledge.search.chunk import Chunk
from runtime.encodings import get_codec_name

INDEXED_HEADERS = ("From", "To", "Cc", "Bcc", "Reply-To", "Date", "Subject")
MAX_SUFFIX_CHARS = 12


def parse_mail(path: Path) -> Iterator[Block]:
    yield from _parse_message(email.message_from_bytes(path.read_bytes(), policy=email.policy.default))


def _parse_message(message: EmailMessage) -> Iterator[Block]:
    header_lines = [f"{name}: {value}" for name in INDEXED_HEADERS for value in message.get_all(name, ())]
    yield Chunk("\n".join(header_lines), "headers")
    yield from _parse_mime_part(message)


def _parse_mime_part(part: Any) -> Iterator[Block]:
    content_type = part.get_content_type()
    filename = part.get_filename()
    if content_type == "multipart/encrypted":
        raise ParseError("It is encrypted: save a copy that is not.")
    if content_type == "message/rfc822":
        yield from _parse_message(part.get_content())
    elif content_type == "multipart/alternative" and part.is_multipart():
        # The last alternative is the most complete. The plain text one loses tables, or only refers to the HTML one.
        alternatives = [subpart for subpart in part.iter_parts() if subpart.get_content_type() != "text/calendar"]
        if alternatives:
            yield from _parse_mime_part(alternatives[-1])
    elif part.is_multipart():
        for subpart in part.get_payload():
            yield from _parse_mime_part(subpart)
    elif part.get_content_maintype() in ("text", "multipart") and not filename:
        text = yield from decode_text(_transcode_body(part))
        if content_type == "text/html":
            yield from parse_html_text(text)
        else:
            yield Chunk(text)
    elif not content_type.endswith("-signature"):
        yield from _parse_attachment(filename or content_type.replace("/", "."), part.get_payload(decode=True))


def _transcode_body(part: Any) -> bytes:
    """Return the payload in UTF-8, or unchanged if its declared charset is unknown or cannot decode it."""
    payload: bytes = part.get_payload(decode=True)
    try:
        charset = part.get_content_charset("utf-8").replace("iso-8859-1", "cp1252")
        return payload.decode(get_codec_name(charset)).encode()
    except LookupError, UnicodeError:
        return payload


def _parse_attachment(filename: str, data: bytes) -> list[Block]:
    """Return the attachment's blocks as a list, so that its temporary file is deleted before any block is yielded."""
    with TemporaryDirectory() as directory:
        suffix = "".join(filter(str.isprintable, Path(filename).suffix[:MAX_SUFFIX_CHARS]))
        path = Path(directory, "attachment" + suffix)
        path.write_bytes(data)
        try:
            with translate_parser_errors(path):
                formats.validate_file(path)
                return [_label_block(block, f"attachment {filename}") for block in iter_blocks(path)]
        except ParseError as error:
            return [Chunk(f"Its attachment {filename} was not read. {error}", formats.OMISSION_MARKER)]


def _label_block(block: Block, attachment_label: str) -> Block:
    """Return a copy of `block` that names its attachment. A scan marker becomes an omission warning."""
    location = ", ".join(filter(None, [attachment_label, block.location]))
    if isinstance(block, Grid):
        return Grid(list(block.rows), location)
    if block.location == formats.SCAN_MARKER:
        warning = f"Its {attachment_label} was not read where it is a picture: save it apart and add it."
        return Chunk(warning, formats.OMISSION_MARKER)
    if block.location == formats.OMISSION_MARKER:
        return replace(block, text=f"Its {attachment_label}: {block.text}")
    return replace(block, location=location)
