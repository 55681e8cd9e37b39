"""Importer for the home directory of Hermes Agent (~/.hermes by default). Each profile in it has the same layout."""

import json
import re
from collections.abc import Iterator
from dataclasses import replace
from datetime import tzinfo
from functools import partial
from hashlib import md5
from pathlib import Path
from typing import Any

from memory.importers.external_home import (
    SKIPPED_AUTOMATED_SESSION,
    ExternalHome,
    SenderResolver,
    extract_content_text,
    parse_files,
    parse_records,
    read_optional_text,
)
from memory.importers.records import (
    ABANDONED_BRANCHES_DESCRIPTION,
    SKIPPED_INTERNAL_MESSAGE,
    ImportedMessage,
    ImportRecord,
    SkippedItem,
    derive_source_id,
    get_path_to_leaf,
    parse_timestamp,
)

PROGRAM = "Hermes Agent"
JSON_CONTENT_PREFIX = "\0json:"
SYSTEM_MESSAGE_PATTERN = re.compile(
    r"\[(CONTEXT COMPACTION|CONTEXT SUMMARY|IMPORTANT:|SYSTEM:|System( note)?:|Your active task)"
)
SKILL_INSTRUCTION_PATTERN = re.compile(r"alongside the skill invocation: (.*?)(?:\n\n\[Runtime note:|\Z)", re.DOTALL)
AUTOMATED_SOURCES = ("cron", "subagent", "tool", "webhook", "batch")  # These are values of `sessions.source`.


def is_home(root: Path) -> bool:
    names = {path.name for path in root.iterdir()}
    marker_names = names & {"state.db", "memories", "SOUL.md", "config.yaml"}
    return bool(names & {"state.db", "memories"}) and len(marker_names) > 1


def read_home(root: Path, timezone: tzinfo) -> Iterator[ImportRecord]:
    home = ExternalHome(PROGRAM, root, timezone)
    directories = {"hermes": root} | {f"hermes_{path.name}": path for path in sorted(root.glob("profiles/*/"))}
    records = (record for agent, directory in directories.items() for record in _read_profile(home, agent, directory))
    return home.sanitize_records(records)


def _read_profile(home: ExternalHome, agent: str, directory: Path) -> Iterator[ImportRecord]:
    yield home.read_agent(agent, directory / "SOUL.md")
    memory_directory = directory / "memories"
    yield from home.read_note_files(
        memory_directory / "USER.md", memory_directory / "MEMORY.md", serves_owner=directory == home.root
    )
    skills_directory = directory / "skills"
    manifest = read_optional_text(skills_directory / ".bundled_manifest")
    bundled_digests = {line.rpartition(":")[2] for line in manifest.splitlines()}
    yield from home.read_skills(
        skills_directory, is_bundled=lambda path: bool(bundled_digests) and _hash_skill(path) in bundled_digests
    )
    yield from parse_files([directory / "state.db"], partial(_read_database, home))


def _hash_skill(directory: Path) -> str:
    """Return the digest that Hermes records for each bundled skill in order to detect local changes."""
    paths = (path for path in sorted(directory.rglob("*")) if path.is_file())
    content = b"".join(bytes(path.relative_to(directory)) + path.read_bytes() for path in paths)
    return md5(content, usedforsecurity=False).hexdigest()


def _read_database(home: ExternalHome, path: Path) -> Iterator[ImportRecord]:
    with home.open_database(path) as db:
        session_rows = db.execute("SELECT * FROM sessions ORDER BY started_at")
        # The system prompts are unused, and are dropped to save memory.
        sessions = {row["id"]: row | {"system_prompt": None} for row in session_rows}
        chats = ((session["source"], _get_private_user_id(session)) for session in sessions.values())
        sender_resolver = SenderResolver((channel, user_id) for channel, user_id in chats if user_id)
        predecessor_ids = _get_predecessor_ids(sessions)
        for session_id, session in sessions.items():
            if session["source"] in AUTOMATED_SOURCES or "_delegate_from" in (session.get("model_config") or ""):
                yield SKIPPED_AUTOMATED_SESSION
                continue
            template = ImportedMessage(
                program=PROGRAM,
                chat_key=get_path_to_leaf(session_id, predecessor_ids)[0],
                title=str(session.get("title") or ""),
                source_id="",
                created_at=0,
                text="",
            )
            template = sender_resolver.assign_sender(template, session["source"], _get_private_user_id(session))
            message_rows = db.execute("SELECT * FROM messages WHERE session_id = ? ORDER BY id", (session_id,))
            yield from parse_records(message_rows, partial(_parse_message, template, home.timezone))


def _get_predecessor_ids(sessions: dict[str, dict[str, Any]]) -> dict[str, str | None]:
    """Map each session id to the session that it continues, or to None.

    A compressed session continues in its child. Any other child is a subagent session or a branch.
    """
    compressed_ids = {
        session_id for session_id, session in sessions.items() if session.get("end_reason") == "compression"
    }
    parent_ids = {session_id: session.get("parent_session_id") for session_id, session in sessions.items()}
    return {
        session_id: parent_id if parent_id in compressed_ids else None for session_id, parent_id in parent_ids.items()
    }


def _get_private_user_id(session: dict[str, Any]) -> str:
    """Return the id of the user of a private chat, or an empty string for any other session."""
    return str(session.get("user_id") or "") if session.get("chat_type") in (None, "dm") else ""


def _parse_message(template: ImportedMessage, timezone: tzinfo, row: dict[str, Any]) -> Iterator[ImportRecord]:
    content = row["content"] or ""
    if content.startswith(JSON_CONTENT_PREFIX):
        content = json.loads(content.removeprefix(JSON_CONTENT_PREFIX))
    text = extract_content_text(content)
    if SYSTEM_MESSAGE_PATTERN.match(text):
        instruction_match = SKILL_INSTRUCTION_PATTERN.search(text)
        text = instruction_match[1] if instruction_match else ""
    if row.get("active") == 0 and not row.get("compacted"):
        yield SkippedItem(ABANDONED_BRANCHES_DESCRIPTION)
        return
    if not text or row["role"] not in ("user", "assistant"):
        yield SKIPPED_INTERNAL_MESSAGE
        return
    # Row ids are not stable, because a compaction inserts the latest messages again.
    source_id = derive_source_id(row["role"], row["timestamp"], text)
    message = replace(template, source_id=source_id, created_at=parse_timestamp(row["timestamp"], timezone), text=text)
    if row["role"] == "assistant":
        yield replace(message, role="assistant", speaker="Hermes")
    elif row.get("observed") or text.startswith("["):
        # Hermes prefixes the user's text with a quoted message, file content or an image caption in brackets.
        yield replace(message, is_from_owner=False, author="")
    else:
        yield message
