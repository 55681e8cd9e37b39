"""Importer for the home directory of nanobot (~/.nanobot by default).

Sessions are stored in SQLite or, by older versions, in one JSONL file each.
"""

import json
import re
import zlib
from collections.abc import Iterable, Iterator
from dataclasses import replace
from datetime import tzinfo
from functools import partial
from pathlib import Path
from typing import Any

from memory.importers.external_home import (
    SKIPPED_AUTOMATED_SESSION,
    ExternalHome,
    SenderResolver,
    extract_content_text,
    parse_files,
    parse_records,
    read_optional_json,
    read_optional_text,
    resolve_workspace,
)
from memory.importers.notes import read_notes
from memory.importers.records import (
    MALFORMED_DATA_ERRORS,
    SKIPPED_INTERNAL_MESSAGE,
    ImportedMessage,
    ImportRecord,
    derive_source_id,
    parse_timestamp,
)

PROGRAM = "nanobot"
RUNTIME_CONTEXT_PATTERN = re.compile(
    r"\[Runtime Context — [^\]]*\](?:.*?\[/Runtime Context\]|.*?(?:\n\n|\Z))", re.DOTALL
)
INTERNAL_MESSAGE_KEYS = ("_hidden_history", "_automation_turn", "_session_message", "injected_event")
AUTOMATED_CHANNELS = ("cron", "heartbeat", "dream", "system", "subagent")
GROUP_CHAT_PATTERN = re.compile(r"-.*|.*@g\.us|.*:.*")  # Matches Telegram groups, WhatsApp groups and any thread.
# On these channels the chat id does not identify the sender.
SHARED_CHANNELS = ("discord", "slack", "matrix", "email", "feishu")


def is_home(root: Path) -> bool:
    is_workspace = (root / "SOUL.md").is_file() and (root / "memory" / "MEMORY.md").is_file()
    return is_workspace or ((root / "config.json").is_file() and _find_workspace(root).is_dir())


def read_home(root: Path, timezone: tzinfo) -> Iterator[ImportRecord]:
    home = ExternalHome(PROGRAM, root, timezone)
    workspace = root if (root / "SOUL.md").is_file() else _find_workspace(root)
    return home.sanitize_records(_read_workspace(home, workspace), workspace)


def _find_workspace(root: Path) -> Path:
    default_path = root / "workspace"
    try:
        configured_path = read_optional_json(root / "config.json")["agents"]["defaults"]["workspace"]
        return resolve_workspace(root, configured_path, default_path)
    except MALFORMED_DATA_ERRORS:
        return default_path


def _read_workspace(home: ExternalHome, workspace: Path) -> Iterator[ImportRecord]:
    yield home.read_agent(PROGRAM, workspace / "SOUL.md")
    yield from home.read_note_files(workspace / "USER.md", *sorted(workspace.glob("memory/**/*.md")))
    history_lines = read_optional_text(workspace / "memory" / "history.jsonl").split("\n")
    yield from parse_records(filter(None, history_lines), partial(_parse_history_line, home.timezone))
    yield from home.read_skills(workspace / "skills")
    yield from parse_files(home.root.glob("sessions/*/sessions.sqlite3"), partial(_read_database, home))
    log_paths = [
        path
        for directory in dict.fromkeys((home.root / "sessions", workspace / "sessions"))
        for pattern in ("*.jsonl", "*/*.jsonl")
        for path in sorted(directory.glob(pattern))
        if path.parent.name != "jsonl-backup"
    ]
    sender_resolver = _build_sender_resolver(str(_read_log_header(path).get("key")) for path in log_paths)
    yield from parse_files(log_paths, partial(_read_log, home, sender_resolver))


def _parse_history_line(timezone: tzinfo, line: str) -> Iterator[ImportRecord]:
    record = json.loads(line)
    return read_notes(PROGRAM, "history.jsonl", record["content"], parse_timestamp(record["timestamp"], timezone))


def _build_sender_resolver(session_keys: Iterable[str]) -> SenderResolver:
    """Build a resolver from the private chats among `session_keys`, which have the form "channel:chat_id"."""
    private_chats = []
    for session_key in session_keys:
        channel, _, chat_id = session_key.partition(":")
        if not (GROUP_CHAT_PATTERN.fullmatch(chat_id) or channel in SHARED_CHANNELS):
            private_chats.append((channel, chat_id))
    return SenderResolver(private_chats)


def _read_database(home: ExternalHome, path: Path) -> Iterator[ImportRecord]:
    with home.open_database(path) as db:
        sessions = db.execute("SELECT key, title, created_at, metadata FROM sessions ORDER BY created_at").fetchall()
        sender_resolver = _build_sender_resolver(session["key"] for session in sessions)
        for session in sessions:
            rows = db.execute("SELECT record FROM messages WHERE session_key = ? ORDER BY position", (session["key"],))
            header = session | {"metadata": json.loads(session["metadata"])}
            lines = (_decompress_record(row["record"]) for row in rows)
            yield from _parse_session(home, sender_resolver, header, lines)


def _decompress_record(record: str | bytes) -> str | bytes:
    """Return the JSON of a message record, which is a zlib blob if its session is archived."""
    try:
        return zlib.decompress(record) if isinstance(record, bytes) else record
    except zlib.error as error:
        raise ValueError(error) from error


def _read_log_header(path: Path) -> dict[str, Any]:
    """Return the metadata in the first line of a log. Early versions omit the key, so the file name supplies it."""
    defaults = {"key": path.stem.replace("_", ":", 1)}
    try:
        with path.open("rb") as file:
            header = json.loads(file.readline())
        return defaults | header if header.get("_type") == "metadata" else defaults
    except (OSError, *MALFORMED_DATA_ERRORS):
        return defaults


def _read_log(home: ExternalHome, sender_resolver: SenderResolver, path: Path) -> Iterator[ImportRecord]:
    with home.mark_consumed(path).open("rb") as file:
        yield from _parse_session(home, sender_resolver, _read_log_header(path), filter(bytes.strip, file))


def _parse_session(
    home: ExternalHome, sender_resolver: SenderResolver, header: dict[str, Any], lines: Iterable[Any]
) -> Iterator[ImportRecord]:
    channel, _, chat_id = header["key"].partition(":")
    metadata = header.get("metadata") or {}
    if channel in AUTOMATED_CHANNELS or metadata.get("parent_session_key"):
        yield SKIPPED_AUTOMATED_SESSION
        return
    title = str(header.get("title") or metadata.get("title") or "")
    template = ImportedMessage(
        program=PROGRAM, chat_key=header["key"], title=title, source_id="", created_at=0, text=""
    )
    template = sender_resolver.assign_sender(template, channel, chat_id)
    yield from parse_records(lines, partial(_parse_message, template, header.get("created_at"), home.timezone))


def _parse_message(
    template: ImportedMessage, default_timestamp: str | None, timezone: tzinfo, line: str | bytes
) -> Iterator[ImportRecord]:
    record = json.loads(line)
    if "_type" in record:
        return
    runtime_suffix = (record.get("_runtime_context") or {}).get("suffix") or ""
    text = extract_content_text(record.get("content")).removesuffix(runtime_suffix.strip())
    text = RUNTIME_CONTEXT_PATTERN.sub("", text).strip()
    if not text or record["role"] not in ("user", "assistant") or any(map(record.get, INTERNAL_MESSAGE_KEYS)):
        yield SKIPPED_INTERNAL_MESSAGE
        return
    timestamp = record.get("timestamp") or default_timestamp
    message = replace(
        template,
        source_id=derive_source_id(record["role"], timestamp, text),
        created_at=parse_timestamp(timestamp, timezone),
        text=text,
    )
    if record["role"] == "assistant":
        yield replace(message, role="assistant", speaker=PROGRAM)
    elif text.startswith("["):  # nanobot encloses a quoted message or a subagent's result in brackets.
        yield replace(message, is_from_owner=False, author="")
    else:
        yield message
