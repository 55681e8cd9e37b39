"""Detection of the format of an import source, and streaming of its records. All calls block, in the CLI process."""

import re
import time
import zipfile
import zlib
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from dataclasses import dataclass
from datetime import tzinfo
from functools import partial
from pathlib import Path, PurePath
from typing import IO

import ijson

from memory.importers import chatgpt, claude, hermes, nanobot, openclaw, telegram
from memory.importers.external_home import parse_records
from memory.importers.json_stream import JsonStream
from memory.importers.records import MALFORMED_DATA_ERRORS, UNCOUNTED, ImportedMessage, ImportRecord, SkippedItem
from memory.importers.redaction import SecretRedactor
from runtime.errors import UserError

SUPPORTED_SOURCES_HINT = (
    "give ChatGPT's or Claude's data export (the zip, its folder or its conversations.json), a Telegram Desktop export "
    "in JSON (result.json), or the home folder of OpenClaw, Hermes Agent or nanobot (~/.openclaw, ~/.hermes, "
    "~/.nanobot). `pinyon ingest` adds documents, and `pinyon restore` takes Pinyon's own backups"
)
# ChatGPT splits a large export into numbered files.
HISTORY_FILE_PATTERN = re.compile(r"(conversations(-\d+)?|result)\.json")
# Such archives are nested in the export of OpenAI's privacy portal, and in a multipart export from Claude.
NESTED_ZIP_PATTERN = re.compile(r"(conversations.*|(projects|memories)-\d+)\.zip", re.IGNORECASE)
# Each key names either a JSON file that holds a list, or a directory with one JSON file per element.
CLAUDE_SUPPLEMENT_READERS = {"memories": claude.read_memories, "projects": claude.read_project}
# Each key is the JSON key that identifies a conversation in that program's format.
CONVERSATION_READERS = {"mapping": chatgpt.read_conversation, "chat_messages": claude.read_conversation}
CORRUPT_FILE_ERRORS = (ijson.JSONError, UnicodeError, zipfile.BadZipFile, zlib.error, EOFError)
ZIP_MAGIC_NUMBER = b"PK\3\4"
ZIP_ENCRYPTED_FLAG = 1
MAX_REPORTED_FILE_NAMES = 10


@dataclass(frozen=True)
class SourceFile:
    """A file on disk or a member of a zip archive."""

    name: str
    size_bytes: int
    modified_at: float
    open: Callable[[], IO[bytes]]
    directory_name: str

    @property
    def supplement_kind(self) -> str:
        """The key of `CLAUDE_SUPPLEMENT_READERS` that this JSON file or its directory is named after, or ""."""
        if not self.name.endswith(".json"):
            return ""
        names = (self.name.removesuffix(".json"), self.directory_name)
        return next((name for name in names if name in CLAUDE_SUPPLEMENT_READERS), "")


class ImportSource:
    """A data export or another assistant's home directory, read as a stream of records."""

    def __init__(self, path: Path, timezone: tzinfo) -> None:
        self._path = path
        self._timezone = timezone
        self.description = ""  # This names the detected format, and is set by the time the first message is yielded.
        self.processed_bytes = 0
        self.total_bytes = 0  # This remains 0 if the size is unknown.

    def iter_records(self) -> Iterator[ImportRecord]:
        """Yield the records of the source. Raise `UserError` if it is unreadable, corrupt or in an unknown format."""
        try:
            yield from self._read_external_home() or SecretRedactor().redact_records(self._read_export())
        except OSError as error:
            name = error.filename or self._path
            raise UserError(f"{name} cannot be read ({error.strerror}): check its name and permissions.") from error
        except CORRUPT_FILE_ERRORS:
            hint = "export or download it again, and the import will go on, keeping what it has added"
            raise UserError(f"{self._path} is cut short or damaged: {hint}.") from None
        if not self.description:
            raise UserError(f"{self._path} holds no history that Pinyon knows: {SUPPORTED_SOURCES_HINT}.")

    def _read_external_home(self) -> Iterator[ImportRecord] | None:
        """Return the records of a supported assistant's home directory, or None if the path is not one."""
        if not self._path.is_dir():
            return None
        for importer in (hermes, openclaw, nanobot):
            if importer.is_home(self._path):
                self.description = f"the home of {importer.PROGRAM}"
                records: Iterator[ImportRecord] = importer.read_home(self._path, self._timezone)
                return records
        return None

    def _read_export(self) -> Iterator[ImportRecord]:
        with ExitStack() as exit_stack:
            files = list(self._iter_files(exit_stack))
            history_files = [file for file in files if HISTORY_FILE_PATTERN.fullmatch(file.name)]
            if len(files) == 1:  # A single file is read whatever its name.
                history_files = files
            self.total_bytes = sum(file.size_bytes for file in history_files)
            for file in history_files:
                yield from self._read_history_file(file)
            unread_names = set()
            for file in files:
                if file in history_files:
                    continue
                if file.supplement_kind and claude.PROGRAM in self.description:
                    yield from _read_claude_supplement(file)
                elif file.name.endswith((".json", ".html")):
                    unread_names.add(file.name)
            if unread_names:
                reported_names = sorted(unread_names)[:MAX_REPORTED_FILE_NAMES]
                yield SkippedItem(f"other files: {', '.join(reported_names)}", UNCOUNTED)

    def _iter_files(self, exit_stack: ExitStack) -> Iterator[SourceFile]:
        """Yield the files of the export, with archives expanded. `exit_stack` keeps the archives open."""
        root = self._path
        if root.is_dir():
            patterns = ("*", "*/conversations*.json", *(f"{name}/*.json" for name in CLAUDE_SUPPLEMENT_READERS))
            paths = sorted({path for pattern in patterns for path in root.glob(pattern)})
        else:
            paths = [root]
        for path in paths:
            # A dangling symlink in a directory is skipped, but for a missing root stat() raises the error to report.
            if path != root and not path.exists():
                continue
            stat_result = path.stat()
            if not path.is_file():
                continue
            file = SourceFile(
                path.name, stat_result.st_size, stat_result.st_mtime, partial(_open_binary, path), path.parent.name
            )
            if path == root or NESTED_ZIP_PATTERN.fullmatch(path.name):
                yield from _expand_zip(file, exit_stack)
            else:
                yield file

    def _read_history_file(self, file: SourceFile) -> Iterator[ImportRecord]:
        start_bytes = self.processed_bytes
        with file.open() as handle, file.open() as lookahead_handle:
            stream = JsonStream(handle)
            if stream.first_byte == b"{":
                records = telegram.read_chats(stream, JsonStream(lookahead_handle), self._timezone)
            elif stream.first_byte == b"[":
                records = self._read_conversations(stream)
            else:
                records = iter(())
            try:
                for record in records:
                    if isinstance(record, ImportedMessage):
                        self.description = f"an export from {record.program}"
                    self.processed_bytes = start_bytes + handle.tell()
                    yield record
            except ijson.JSONError:
                # A file with an unknown name and no messages may not be JSON at all, so it does not count as corrupt.
                if self.description or HISTORY_FILE_PATTERN.fullmatch(file.name):
                    raise
        self.processed_bytes = start_bytes + file.size_bytes

    def _read_conversations(self, stream: JsonStream) -> Iterator[ImportRecord]:
        for conversation in ijson.items(stream, "item"):
            try:
                # The unpacking raises ValueError unless exactly one format matches.
                [read_conversation] = (reader for key, reader in CONVERSATION_READERS.items() if key in conversation)
                yield from read_conversation(conversation, self._timezone)
            except MALFORMED_DATA_ERRORS:
                yield SkippedItem("unreadable conversations")


def _read_claude_supplement(file: SourceFile) -> Iterator[ImportRecord]:
    parse_record = partial(CLAUDE_SUPPLEMENT_READERS[file.supplement_kind], created_at=file.modified_at)
    with file.open() as handle:
        stream = JsonStream(handle)
        prefix = "item" if stream.first_byte == b"[" else ""
        yield from parse_records(ijson.items(stream, prefix), parse_record)


def _open_binary(path: Path) -> IO[bytes]:
    return path.open("rb")


def _expand_zip(file: SourceFile, exit_stack: ExitStack, *, expand_nested: bool = True) -> Iterator[SourceFile]:
    """Yield the members of `file` without extracting them to disk, or `file` itself if it is not a zip archive."""
    handle = exit_stack.enter_context(file.open())
    if handle.read(len(ZIP_MAGIC_NUMBER)) != ZIP_MAGIC_NUMBER:
        yield file
        return
    archive = exit_stack.enter_context(zipfile.ZipFile(handle))
    for member in sorted(archive.infolist(), key=lambda member: member.filename):
        if member.flag_bits & ZIP_ENCRYPTED_FLAG:
            raise UserError(f"{file.name} has a password: unpack it, and give the folder.")
        if member.is_dir():
            continue
        path = PurePath(member.filename)
        modified_at = time.mktime((*member.date_time, 0, 0, -1))
        member_file = SourceFile(
            path.name, member.file_size, modified_at, partial(archive.open, member), path.parent.name
        )
        if expand_nested and NESTED_ZIP_PATTERN.fullmatch(path.name):
            yield from _expand_zip(member_file, exit_stack, expand_nested=False)
        else:
            yield member_file
