"""In-memory extraction of zip archives that are uploaded in a chat. These functions block."""

import io
import os
import re
import struct
import zipfile
import zlib
from dataclasses import dataclass
from pathlib import Path, PurePosixPath

from agents.files.catalog import MAX_NAME_BYTES, normalize_name, sanitize_stored_name
from agents.files.name_matching import iter_numbered_names
from knowledge.documents.filesystem import IGNORED_NAME_PATTERN, MAX_STEM_BYTES
from knowledge.errors import ParseError
from knowledge.parsers import formats

type NamedContent = tuple[str, bytes]

MAX_ARCHIVE_FILES = 200
MAX_UNCOMPRESSED_BYTES = 20 * formats.MEGABYTE
# This admits about 20,000 entries, since ignored directories such as node_modules are listed too.
MAX_CENTRAL_DIRECTORY_BYTES = 3 * formats.MEGABYTE
MAX_PATH_DEPTH = 64
MAX_PATH_CHARS = 4096
# The files may be stored in another directory than the one that is named after the zip.
MAX_MEMBER_NAME_BYTES = MAX_NAME_BYTES - MAX_STEM_BYTES
PATH_SEPARATOR_PATTERN = re.compile(r"[/\\]")
# Names that start with "._" are macOS metadata files, so they do not count as hidden files.
HIDDEN_NAME_PATTERN = re.compile(r"(?:^|/)(\.[^./_][^/]*)")
IGNORED_HIDDEN_NAMES = {".DS_Store", ".git"}
# `zipfile` decompresses the other types without a bound on memory.
SUPPORTED_COMPRESSION_TYPES = (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED)
ENCRYPTED_FLAG_BIT = 1
MALFORMED_ZIP_ERRORS = (
    zipfile.BadZipFile,
    zlib.error,
    struct.error,
    EOFError,
    NotImplementedError,
    OverflowError,
    ValueError,
)


@dataclass(frozen=True)
class ExtractedZip:
    named_contents: list[NamedContent]  # The names are sanitized, distinct, and in a directory named after the zip.
    unreadable_paths: list[str]
    overlong_paths: list[str]
    hidden_names: list[str]
    renames: list[tuple[str, str]]  # The path and the new base name of each member whose name was already in use.


class _BoundedReader(io.BytesIO):
    """A buffer that rejects a large read, because `zipfile` parses the whole central directory from a single read."""

    max_read_bytes: int | None = MAX_CENTRAL_DIRECTORY_BYTES

    def read(self, size: int | None = -1, /) -> bytes:
        if self.max_read_bytes and size and size > self.max_read_bytes:
            raise ParseError("Its list of files is too long, so it was not kept: send the part that matters.")
        return super().read(size)


def extract_zip(zip_name: str, data: bytes) -> ExtractedZip:
    """Return the readable files of a zip, or raise ParseError if it is invalid, is too large or has none."""
    reader = _BoundedReader(data)
    try:
        with zipfile.ZipFile(reader) as archive:
            reader.max_read_bytes = None
            _validate_paths(archive.namelist())
            members = [member for member in archive.infolist() if not (member.is_dir() or _is_ignored(member.filename))]
            hidden_names = _list_hidden_names(archive)
            document_members = [member for member in members if _is_document(Path(member.filename))]
            _validate_members(document_members)
            contents = {member: _read_member(archive, member) for member in document_members}
    except MALFORMED_ZIP_ERRORS as error:
        raise ParseError("It is cut short, damaged or not really a zip: make it again.") from error
    prefix = f"{PurePosixPath(zip_name).stem}/"
    names = {
        member: _sanitize_name(prefix + member.filename.removeprefix(prefix))
        for member, content in contents.items()
        if _is_readable(member.filename, content)
    }
    unreadable_paths = [member.filename for member in members if member not in names and member.file_size]
    storable_names = {member: name for member, name in names.items() if len(os.fsencode(name)) <= MAX_MEMBER_NAME_BYTES}
    if names and not storable_names:
        raise ParseError("The paths in it are too long: send its files one by one.")
    if not names:
        raise ParseError("It holds no text files or documents: send its files one by one.")
    unique_names = _deduplicate_names(storable_names)
    return ExtractedZip(
        named_contents=[(name, contents[member]) for member, name in unique_names.items()],
        unreadable_paths=unreadable_paths,
        overlong_paths=[member.filename for member in names if member not in storable_names],
        hidden_names=hidden_names,
        renames=[
            (member.filename, PurePosixPath(name).name)
            for member, name in unique_names.items()
            if name != names[member]
        ],
    )


def _validate_paths(paths: list[str]) -> None:
    """Raise ParseError for an excessive path. The memory for a path's ancestors is quadratic in its depth."""
    for path in paths:
        if len(path) > MAX_PATH_CHARS or len(PATH_SEPARATOR_PATTERN.findall(path)) > MAX_PATH_DEPTH:
            limits = f"{MAX_PATH_DEPTH} levels or {MAX_PATH_CHARS:,} characters"
            raise ParseError(f"A path in it has more than {limits}, so it was not kept: send the part that matters.")


def _sanitize_name(name: str) -> str:
    """Return a name that the catalog stores unchanged. Truncation can expose a character that a second pass removes."""
    while (sanitized_name := sanitize_stored_name(name, "uploads")) != name:
        name = sanitized_name
    return name


def _deduplicate_names(names: dict[zipfile.ZipInfo, str]) -> dict[zipfile.ZipInfo, str]:
    """Number each name that a case-insensitive file system cannot distinguish from an earlier name or a directory."""
    keys = {normalize_name(name) for name in names.values()}
    used_keys = {parent.as_posix() for key in keys for parent in PurePosixPath(key).parents}
    unique_names = {}
    for member, name in names.items():
        if normalize_name(name) in used_keys:
            reserved_keys = keys | used_keys
            candidates = map(_sanitize_name, iter_numbered_names(name))
            unique_names[member] = next(other for other in candidates if normalize_name(other) not in reserved_keys)
        else:
            unique_names[member] = name
        used_keys.add(normalize_name(unique_names[member]))
    return unique_names


def _list_hidden_names(archive: zipfile.ZipFile) -> list[str]:
    matches = map(HIDDEN_NAME_PATTERN.search, archive.namelist())
    return sorted({match[1] for match in matches if match} - IGNORED_HIDDEN_NAMES)


def _validate_members(members: list[zipfile.ZipInfo]) -> None:
    """Raise ParseError if `members` exceed the limits, are encrypted or use an unsupported compression type."""
    if len(members) > MAX_ARCHIVE_FILES or sum(member.file_size for member in members) > MAX_UNCOMPRESSED_BYTES:
        limits = f"{MAX_ARCHIVE_FILES} files or {MAX_UNCOMPRESSED_BYTES // formats.MEGABYTE} MB"
        raise ParseError(f"It holds more than {limits}, so it was not kept: send the part that matters.")
    for member in members:
        if member.flag_bits & ENCRYPTED_FLAG_BIT or member.compress_type not in SUPPORTED_COMPRESSION_TYPES:
            raise ParseError("It is encrypted or packed in an unusual way: make an ordinary zip of it.")


def _read_member(archive: zipfile.ZipFile, member: zipfile.ZipInfo) -> bytes:
    with archive.open(member) as file:
        # The explicit size bounds the decompression even if the header understates the real size.
        return file.read(member.file_size + 1)


def _is_document(path: Path) -> bool:
    return not formats.get_conversion_hint(path) and path.suffix.lower() not in formats.PARSEABLE_IMAGE_SUFFIXES


def _is_ignored(name: str) -> bool:
    return any(
        part == "__MACOSX" or (part not in (".", "..") and IGNORED_NAME_PATTERN.fullmatch(part))
        for part in name.split("/")
    )


def _is_readable(name: str, content: bytes) -> bool:
    """Return whether `content` is non-empty and, for a plain text format, is UTF-8 without NUL characters."""
    try:
        return bool(content) and (not formats.is_plain_text_format(Path(name)) or "\0" not in content.decode())
    except UnicodeError:
        return False
