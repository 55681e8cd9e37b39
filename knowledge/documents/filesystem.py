"""Scans the indexed directories, computes file digests and allocates file names. These functions do blocking I/O."""

import hashlib
import os
import re
import unicodedata
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import count
from pathlib import Path
from typing import Annotated

from knowledge.parsers import formats
from runtime.serialization import StoredAs

IGNORED_NAME_PATTERN = re.compile(
    r"(\.|~\$).*|.*(~|\.tmp|\.part|\.crdownload)|Thumbs\.db|desktop\.ini|Icon\r|node_modules|__pycache__"
)
BUNDLE_SUFFIXES = (".pages", ".numbers", ".rtfd")  # Directories that macOS displays as a single file.
MAX_STEM_BYTES = 180  # A whole file name is limited to 255 bytes.
MAX_SUFFIX_CHARS = 12  # A longer suffix is treated as part of the stem.


@dataclass(frozen=True)
class FileIssue:
    """A file that cannot be parsed, wholly or in part."""

    name: str
    reason: Annotated[str, StoredAs("cause")]  # One sentence with the cause and the fix.


def list_indexed_directories(root: Path, patterns: Sequence[str]) -> list[Path]:
    """Return the directories under `root` that match a glob in `patterns` and have no ignored path component."""
    directories = (path for pattern in patterns for path in root.glob(pattern) if path.is_dir())
    return [path for path in directories if not any(map(IGNORED_NAME_PATTERN.fullmatch, path.relative_to(root).parts))]


def scan_directory(directory: Path, issues: list[FileIssue], prefix: str = "") -> Iterator[tuple[str, str]]:
    """Yield the relative name and stat signature of each file under `directory`, and append failures to `issues`.

    Symbolic links are skipped. If a link's target is inside the directory, the scan finds the target itself.
    """
    try:
        directory_entries = sorted(os.scandir(directory), key=lambda directory_entry: directory_entry.name)
    except FileNotFoundError, NotADirectoryError:
        return
    except OSError as error:
        issues.append(FileIssue(prefix or directory.name, formats.format_open_error(error)))
        return
    for directory_entry in directory_entries:
        name = directory_entry.name
        if IGNORED_NAME_PATTERN.fullmatch(name) or directory_entry.is_symlink():
            continue
        decoded_name = os.fsencode(name).decode(errors="replace")
        if decoded_name != name:
            issues.append(FileIssue(prefix + decoded_name, "Its name is not valid UTF-8: rename it."))
        elif directory_entry.is_file() or name.endswith(BUNDLE_SUFFIXES):
            yield prefix + name, get_stat_signature(directory_entry.path)
        elif directory_entry.is_dir():
            yield from scan_directory(Path(directory_entry.path), issues, f"{prefix}{name}/")


def get_stat_signature(path: Path | str) -> str:
    """Return a string that changes with every write to the file, and with PARSER_VERSION.

    It includes the ctime in order to detect an edit that restores the mtime.
    """
    try:
        stat = os.lstat(path)
    except OSError:
        return "0:missing"
    return f"{stat.st_size}:{stat.st_mtime_ns}:{stat.st_ctime_ns}:{formats.PARSER_VERSION}"


def get_signature_size(stat_signature: str) -> int:
    """Return the file size in bytes that `stat_signature` records."""
    return int(stat_signature.partition(":")[0])


def compute_file_digest(path: Path) -> str:
    """Return the SHA-256 of the parser's `frozen_id` and the file's bytes, by which ingestion recognizes its copies.

    Raise ParseError or OSError if the file is unsupported or unreadable.
    """
    formats.validate_file(path)
    parser = formats.get_parser_spec(path)
    with path.open("rb") as file:
        return hashlib.file_digest(file, lambda: hashlib.sha256(parser.frozen_id)).hexdigest()


def compute_parse_digest(path: Path) -> str:
    """Return a digest that is equal for files that yield equal chunks. The plain text parser has no version."""
    file_digest = compute_file_digest(path)
    is_versioned = formats.get_parser_spec(path).is_versioned
    return f"{file_digest}:{formats.PARSER_VERSION}" if is_versioned else file_digest


def sanitize_filename(untrusted_name: str) -> str:
    """Return a single path component that file systems accept and that `scan_directory` does not ignore."""
    name = unicodedata.normalize("NFC", re.split(r"[/\\]", untrusted_name)[-1])
    name = "".join(filter(str.isprintable, name)).lstrip(".~ ").rstrip(". ") or "file"
    suffix = Path(name).suffix
    if len(suffix) > MAX_SUFFIX_CHARS:
        suffix = ""
    stem = name.removesuffix(suffix)
    name = stem.encode()[:MAX_STEM_BYTES].decode(errors="ignore") + suffix
    return name + "_" if IGNORED_NAME_PATTERN.fullmatch(name) else name


def allocate_unique_path(directory: Path, untrusted_name: str) -> Path:
    """Return an unused path directly inside `directory`, creating the directory if necessary."""
    directory.mkdir(parents=True, exist_ok=True, mode=0o700)
    candidates = iter_numbered_paths(directory / sanitize_filename(untrusted_name))
    return next(path for path in candidates if not os.path.lexists(path))


def iter_numbered_paths(path: Path) -> Iterator[Path]:
    """Yield `path`, then the same path with "name (2)", "name (3)" and so on as its stem."""
    yield path
    yield from (path.with_stem(f"{path.stem} ({number})") for number in count(2))
