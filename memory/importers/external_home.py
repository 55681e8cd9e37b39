"""Reading of the Markdown files, skills and session logs in the homes of OpenClaw, Hermes Agent and nanobot."""

import json
import os
import re
import sqlite3
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass, field, replace
from datetime import tzinfo
from pathlib import Path
from typing import Any

from knowledge.documents.filesystem import IGNORED_NAME_PATTERN
from memory.importers.notes import FRONT_MATTER_PATTERN, read_notes
from memory.importers.records import (
    MALFORMED_DATA_ERRORS,
    SKIPPED_MALFORMED_MESSAGE,
    UNCOUNTED,
    ImportedAgent,
    ImportedMessage,
    ImportedSkill,
    ImportRecord,
    SkippedItem,
    parse_timestamp,
)
from memory.importers.redaction import SECRET_FILE_PATTERN, SecretRedactor

LOCAL_CHANNELS = ("cli", "tui", "desktop", "webui", "webchat", "websocket", "acp")  # Only the owner can use these.
SKIPPED_AUTOMATED_SESSION = SkippedItem("sessions of scheduled jobs and subagents")
SETTINGS_GLOBS = (
    *(".env", "skills/**/.env", "config.*", "openclaw.json", "*bot.json"),
    *("*auth*.json", "*secret*.json", "*token*.json", "credentials/**/*.json", "agents/*/agent/*.json"),
)
MAX_SKILL_FILE_BYTES = 1_000_000
MAX_SKILL_DEPTH = 3  # This many directory levels are searched for a SKILL.md.
MAX_AGENT_NAME_CHARS = 32


@dataclass
class ExternalHome:
    """Another program's home directory. It tracks which paths were read, so that the others can be reported."""

    program: str
    root: Path
    timezone: tzinfo
    _consumed_paths: set[Path] = field(default_factory=set)

    def sanitize_records(self, records: Iterable[ImportRecord], *workspaces: Path) -> Iterator[ImportRecord]:
        """Yield `records` with their secrets redacted, then report the redactions and the unread files.

        Every record from an external home must pass through this method.
        """
        directories = dict.fromkeys((self.root, *self.root.glob("profiles/*"), *filter(Path.is_dir, workspaces)))
        settings_paths = (
            path for directory in directories for pattern in SETTINGS_GLOBS for path in directory.glob(pattern)
        )
        redactor = SecretRedactor(read_optional_text(path) for path in settings_paths)
        yield from redactor.redact_records(records)
        if unread_names := self._list_unread_names(directories):
            yield SkippedItem(f"settings and other files: {', '.join(unread_names)}", UNCOUNTED)

    def mark_consumed(self, path: Path) -> Path:
        """Record that `path` is being read, and return it."""
        self._consumed_paths.add(path)
        return path

    def read_agent(self, name: str, soul_path: Path, identity: str = "") -> ImportedAgent:
        """Build an agent whose prompt is `identity` followed by a SOUL.md, unless that file has only headings."""
        markdown = FRONT_MATTER_PATTERN.sub("", read_optional_text(self.mark_consumed(soul_path)))
        body = re.sub(r"<!--.*?-->", "", markdown, flags=re.DOTALL)
        if not any(line.strip() and not line.startswith("#") for line in body.splitlines()):
            body = ""
        return ImportedAgent(
            name=re.sub(r"[^a-z0-9]+", "_", name.lower())[:MAX_AGENT_NAME_CHARS],
            description=f"Brought over from {self.program}.",
            prompt=f"{identity}\n\n{body}".strip(),
        )

    def read_note_files(
        self, user_path: Path, *memory_paths: Path, serves_owner: bool = True
    ) -> Iterator[ImportedMessage]:
        """Yield the notes in a USER.md and in memory files, dated by the file's name or else its modification time.

        The notes in `user_path` go into the profile only if `serves_owner`, since other agents may have other users.
        """
        for path in filter(Path.is_file, (user_path, *memory_paths)):
            date_match = re.match(r"20\d\d-(0[1-9]|1[0-2])-(0[1-9]|[12]\d|3[01])", path.name)
            if date_match:
                created_at = parse_timestamp(f"{date_match[0]}T12:00", self.timezone)
            else:
                created_at = path.stat().st_mtime
            markdown = read_optional_text(self.mark_consumed(path))
            is_about_owner = serves_owner and path == user_path
            yield from read_notes(self.program, path.name, markdown, created_at, is_about_owner=is_about_owner)

    def read_skills(self, root: Path, is_bundled: Callable[[Path], bool] = lambda _: False) -> Iterator[ImportRecord]:
        """Yield the skills under `root`, except those for whose directory `is_bundled` returns true."""
        for directory in _find_skill_directories(self.mark_consumed(root)):
            if is_bundled(directory):
                yield SkippedItem(f"skills that came with {self.program}")
                continue
            paths = list(_iter_skill_files(directory))
            files = {}
            for path in paths:
                if text := _read_skill_file(path):
                    files[path.relative_to(directory).as_posix()] = text
            yield SkippedItem("skills' files that are not text, or are for keys", len(paths) - len(files))
            if "SKILL.md" in files:
                yield ImportedSkill(directory.name, files)

    @contextmanager
    def open_database(self, path: Path) -> Iterator[sqlite3.Connection]:
        """Open a SQLite database read-only, with rows as dicts.

        A database without a WAL file is opened as immutable, since even a read-only connection would create one.
        """
        mode = "mode=ro" if path.with_name(f"{path.name}-wal").exists() else "immutable=1"
        uri = f"{self.mark_consumed(path).absolute().as_uri()}?{mode}"
        with closing(sqlite3.connect(uri, uri=True, check_same_thread=False)) as connection:
            connection.row_factory = lambda cursor, row: {
                column[0]: value for column, value in zip(cursor.description, row, strict=True)
            }
            connection.text_factory = lambda data: data.decode(errors="replace")
            yield connection

    def _list_unread_names(self, directories: Iterable[Path]) -> list[str]:
        """Return the sorted names of the children of `directories` from which nothing was read."""
        read_paths = {ancestor for path in self._consumed_paths for ancestor in (path, *path.parents)}
        names = {
            path.name
            for directory in directories
            if directory.is_dir()
            for path in directory.iterdir()
            if path not in read_paths
        }
        return sorted(name for name in names if not name.endswith((".DS_Store", "-wal", "-shm", ".lock")))


class SenderResolver:
    """Attributes messages to the owner, who is assumed to be the only user with a private chat on a channel."""

    def __init__(self, private_chats: Iterable[tuple[str, str]]) -> None:
        """Index `private_chats`, which are pairs of a channel and a user id."""
        self._user_ids_by_channel: dict[str, set[str]] = defaultdict(set)
        for channel, user_id in private_chats:
            self._user_ids_by_channel[channel].add(user_id)

    def assign_sender(self, message: ImportedMessage, channel: str, user_id: str) -> ImportedMessage:
        """Return a copy of `message` with `is_from_owner`, `author` and `speaker` set for this sender."""
        user_ids = self._user_ids_by_channel[channel]
        is_from_owner = channel in LOCAL_CHANNELS or user_ids == {user_id}
        author = f"user{user_id}" if channel == "telegram" and user_id in user_ids else ""
        speaker = "" if is_from_owner else f"Someone on {channel or 'a channel'}"
        return replace(message, is_from_owner=is_from_owner, author=author, speaker=speaker)


def parse_records(
    raw_records: Iterable[Any], parse_record: Callable[[Any], Iterable[ImportRecord]]
) -> Iterator[ImportRecord]:
    """Apply `parse_record` to each raw record, and skip the malformed ones, such as a line truncated by a crash."""
    for raw_record in raw_records:
        try:
            yield from parse_record(raw_record)
        except MALFORMED_DATA_ERRORS:
            yield SKIPPED_MALFORMED_MESSAGE


def parse_files(paths: Iterable[Path], parse_file: Callable[[Path], Iterable[ImportRecord]]) -> Iterator[ImportRecord]:
    """Apply `parse_file` to each of `paths` that is a file. After an error, report the file and go on to the next."""
    for path in filter(Path.is_file, paths):
        try:
            yield from parse_file(path)
        except (OSError, sqlite3.Error, *MALFORMED_DATA_ERRORS) as error:
            yield SkippedItem(f"all or part of {path.name}, which cannot be read ({error})", UNCOUNTED)


def extract_content_text(content: Any) -> str:
    """Return the text of a message's `content`, which is a string or a list of blocks. An image becomes "[photo]"."""
    if not isinstance(content, list):
        return str(content or "").strip()
    texts = []
    for block in content:
        if block["type"] == "text":
            texts.append(block["text"])
        elif "image" in block["type"]:
            texts.append("[photo]")
    return "\n".join(texts).strip()


def read_optional_text(path: Path) -> str:
    """Return the text of `path`, or an empty string if it is not a file."""
    return path.read_text(encoding="utf-8-sig", errors="replace") if path.is_file() else ""


def read_optional_json(path: Path) -> dict[str, Any]:
    """Return the JSON object in `path`, or an empty dict if the file is missing or malformed."""
    try:
        return dict(json.loads(read_optional_text(path)))
    except MALFORMED_DATA_ERRORS:
        return {}


def resolve_workspace(root: Path, configured_path: object, default_path: Path) -> Path:
    """Return the workspace directory that `configured_path` refers to, or `default_path` if there is none.

    The path is first rebased onto `root`, because a home that was copied from another machine still has the old paths.
    """
    if not isinstance(configured_path, str):
        return default_path
    relative_path = re.split(r"/\.(?:openclaw|clawdbot|moltbot|nanobot)/", configured_path)[-1]
    # Path.expanduser() would raise for "~name" if that account does not exist on this machine.
    candidates = (root / os.path.expanduser(relative_path), Path(os.path.expanduser(configured_path)))  # noqa: PTH111
    return next(filter(Path.is_dir, candidates), default_path)


def _find_skill_directories(root: Path, depth: int = 0) -> Iterator[Path]:
    if depth and (root / "SKILL.md").is_file():
        yield root
    elif depth < MAX_SKILL_DEPTH and root.is_dir():
        for child in sorted(root.iterdir()):
            if not IGNORED_NAME_PATTERN.fullmatch(child.name):
                yield from _find_skill_directories(child, depth + 1)


def _iter_skill_files(directory: Path) -> Iterator[Path]:
    for path in sorted(directory.iterdir()):
        if IGNORED_NAME_PATTERN.fullmatch(path.name) or path.name == "venv":
            continue
        if path.is_dir() and not path.is_symlink():
            yield from _iter_skill_files(path)
        else:
            yield path


def _read_skill_file(path: Path) -> str:
    """Return the text of `path`, or an empty string if the file must not be imported.

    That applies to credential files, to binary and oversized files, which cannot be scanned for secrets, and to
    symlinks, which can point to any of the owner's files.
    """
    if path.is_symlink() or not path.is_file() or SECRET_FILE_PATTERN.fullmatch(path.name):
        return ""
    if path.stat().st_size > MAX_SKILL_FILE_BYTES:
        return ""
    text = read_optional_text(path)
    return "" if "\0" in text else text
