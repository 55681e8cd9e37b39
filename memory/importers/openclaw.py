"""Importer for the home directory of OpenClaw (~/.openclaw by default).

Sessions are stored in SQLite or, by older versions, in one JSONL file each.
"""

import json
import re
from collections.abc import Iterable, Iterator
from compression import zstd
from contextlib import suppress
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
from memory.importers.notes import parse_entries
from memory.importers.records import (
    MALFORMED_DATA_ERRORS,
    SKIPPED_INTERNAL_MESSAGE,
    ImportedMessage,
    ImportRecord,
    SkippedItem,
    derive_source_id,
    parse_timestamp,
)

ZSTD_MAGIC_NUMBER = b"\x28\xb5\x2f\xfd"
PROGRAM = "OpenClaw"
SETTINGS_FILE_NAMES = ("openclaw.json", "clawdbot.json", "moltbot.json")  # The last two use OpenClaw's former names.
MAIN_AGENT = "main"
DATABASE_FILE_NAME = "openclaw-agent.sqlite"
IDENTITY_LABELS = ("name", "creature", "vibe", "theme", "emoji")
# Logs with these suffixes are skipped. The log of a session that was reset also has a suffix, but is imported.
IGNORED_LOG_PATTERN = re.compile(r"\.(deleted|lock|bak|trajectory|checkpoint)\b")
# The next two patterns match the text that OpenClaw adds around a user's message.
METADATA_PATTERN = re.compile(
    r"^[^\n]*(?:\(untrusted[^\n]*\):|⟦openclaw:ctx⟧)\n(?:```json\n.*?\n```|.*?(?=\n\n|\Z))", re.DOTALL | re.MULTILINE
)
ENVELOPE_PATTERN = re.compile(
    r"\A(?:System: \[[^\n]*\n+)*\s*(?:\[[^\]\n]*\d{4}-\d\d-\d\d[ T]\d\d:\d\d[^\]\n]*\] *)?"
    r"|\n\[message_id: [^\]]*\]\s*\Z"
)
DIRECTIVE_PATTERN = re.compile(r"\[\[ ?(?:reply_to|audio_as_voice)[^\]]*\]\]|</?final>|<think>.*?</think>", re.DOTALL)
SYSTEM_MESSAGE_PATTERN = re.compile(
    r"Read HEARTBEAT\.md|A new session was started via|Pre-compaction memory flush|(?:HEARTBEAT_OK|NO_REPLY)\Z"
    r"|\[(?:cron:|Subagent |System Message|OpenClaw heartbeat|Inter-session message)"
)
THIRD_PARTY_CONTENT_PATTERN = re.compile(
    r'"(?:is_group_chat": true|group_subject")|\A\[[^\]\n]*(?:id:-\d|@g\.us|channel id:)'
    r"|Forwarded (?:message|from)|\[Replying to|\[Chat messages since|UNTRUSTED_CONTENT|<file "
)
SENDER_ID_PATTERN = re.compile(r'"sender_id": ?"([^"]+)"')
PRIVATE_CHAT_PATTERN = re.compile(r"agent:[^:]+:(?:([^:]+):)?(?:[^:]+:)?(?:dm|direct):([^:]+).*")
AUTOMATED_SESSION_PATTERN = re.compile(r"(?:^|:)(?:cron|subagent|hook|heartbeat)(?::|$)")


def is_home(root: Path) -> bool:
    marker_globs = (
        *SETTINGS_FILE_NAMES,
        "agents/*/sessions",
        f"agents/*/agent/{DATABASE_FILE_NAME}",
        "IDENTITY.md",
        "workspace/IDENTITY.md",
    )
    return any(any(root.glob(pattern)) for pattern in marker_globs)


def read_home(root: Path, timezone: tzinfo) -> Iterator[ImportRecord]:
    home = ExternalHome(PROGRAM, root, timezone)
    workspaces = _find_workspaces(root)
    records = (record for agent, workspace in workspaces.items() for record in _read_agent(home, agent, workspace))
    return home.sanitize_records(records, *workspaces.values())


def _find_workspaces(root: Path) -> dict[str, Path]:
    """Return the workspace directory of each agent."""
    if (root / "SOUL.md").is_file():
        return {MAIN_AGENT: root}
    configured_paths = _read_configured_workspaces(root)
    directory_names = [directory.name for directory in sorted(root.glob("agents/[!.]*/"))]
    workspaces = {}
    for agent in dict.fromkeys([*configured_paths, *directory_names]):
        default_name = "workspace" if agent == MAIN_AGENT else f"workspace-{agent}"
        workspaces[agent] = resolve_workspace(root, configured_paths.get(agent), root / default_name)
    return workspaces


def _read_configured_workspaces(root: Path) -> dict[str, Any]:
    """Return the `workspace` setting of each agent.

    A settings file that a user has edited may be JSON5. Then only its first workspace is read, as the main agent's.
    """
    candidates = [root / name for name in SETTINGS_FILE_NAMES]
    settings_path = next(filter(Path.is_file, candidates), candidates[0])
    match = re.search(r"""\bworkspace["']?\s*:\s*["']([^"']+)""", read_optional_text(settings_path))
    configured_paths: dict[str, Any] = {MAIN_AGENT: match[1] if match else None}
    with suppress(*MALFORMED_DATA_ERRORS):
        settings = read_optional_json(settings_path)["agents"]
        configs = settings.get("entries") or {config["id"]: config for config in settings.get("list", ())}
        configured_paths = {MAIN_AGENT: settings.get("defaults", {}).get("workspace")}
        configured_paths |= {agent: config["workspace"] for agent, config in configs.items() if "workspace" in config}
    return configured_paths


def _read_agent(home: ExternalHome, agent: str, workspace: Path) -> Iterator[ImportRecord]:
    identity = _format_identity(read_optional_text(home.mark_consumed(workspace / "IDENTITY.md")))
    persona_name = "openclaw" if agent == MAIN_AGENT else f"openclaw_{agent}"
    yield home.read_agent(persona_name, workspace / "SOUL.md", identity)
    memory_paths = [*workspace.glob("[Mm][Ee][Mm][Oo][Rr][Yy].md"), *sorted(workspace.glob("memory/**/*.md"))]
    yield from home.read_note_files(workspace / "USER.md", *memory_paths, serves_owner=agent == MAIN_AGENT)
    for directory in dict.fromkeys((workspace / "skills", workspace / ".agents" / "skills", home.root / "skills")):
        yield from home.read_skills(directory)
    agent_directory = home.root / "agents" / agent
    yield from parse_files([agent_directory / "agent" / DATABASE_FILE_NAME], partial(_read_database, home))
    session_index = read_optional_json(agent_directory / "sessions" / "sessions.json")
    session_keys = {
        str(session.get("sessionId")): session_key
        for session_key, session in session_index.items()
        if isinstance(session, dict)
    }
    log_paths = sorted(
        path for path in agent_directory.glob("sessions/**/*.jsonl*") if not IGNORED_LOG_PATTERN.search(path.name)
    )
    yield from parse_files(log_paths, partial(_read_log, home, session_keys))


def _format_identity(markdown: str) -> str:
    """Convert the fields of an IDENTITY.md to prompt lines of the form "Your label: value"."""
    lines = []
    for entry in parse_entries(markdown):
        label, _, value = " ".join(entry.text.replace("**", "").split()).partition(": ")
        if label.lower() in IDENTITY_LABELS:
            lines.append(f"Your {label.lower()}: {value}")
    return "\n".join(lines)


def _read_database(home: ExternalHome, path: Path) -> Iterator[ImportRecord]:
    with home.open_database(path) as db:
        tables = {row["name"] for row in db.execute("SELECT name FROM sqlite_master")}
        if "transcript_events" not in tables:  # In some versions the database holds only settings.
            return
        session_table = "session_windows" if "session_windows" in tables else "sessions"
        sessions = db.execute(f"SELECT * FROM {session_table} ORDER BY created_at").fetchall()
        session_keys = {session["session_id"]: session["session_key"] for session in sessions}
        for session in sessions:
            session_id = session["session_id"]
            rows = db.execute("SELECT * FROM transcript_events WHERE session_id = ? ORDER BY seq", (session_id,))
            lines = (row["event_json"] or _decompress_zstd(row["event_zstd"]) for row in rows)
            yield from _parse_session(home, session_keys, session_id, lines, title=session.get("display_name") or "")
        if "session_transcript_archives" in tables:
            for archive in db.execute("SELECT * FROM session_transcript_archives WHERE reason = 'reset'"):
                session_keys[archive["session_id"]] = archive["session_key"]
                archive_lines = _decompress_zstd(archive["archive_blob"]).splitlines()
                yield from _parse_session(home, session_keys, archive["session_id"], archive_lines)
        if "session_transcript_cold_archives" in tables:
            count_row = db.execute("SELECT count(*) AS count FROM session_transcript_cold_archives").fetchone()
            yield SkippedItem("sessions in OpenClaw's cold storage", count_row["count"])


def _decompress_zstd(data: bytes) -> bytes:
    """Decompress `data` if it is a Zstandard frame, and otherwise return it unchanged."""
    if not data.startswith(ZSTD_MAGIC_NUMBER):
        return data
    try:
        return zstd.decompress(data)
    except zstd.ZstdError as error:
        raise ValueError(error) from error


def _read_log(home: ExternalHome, session_keys: dict[str, str], path: Path) -> Iterator[ImportRecord]:
    session_id = re.split(r"\.jsonl|-topic-", path.name)[0]
    with home.mark_consumed(path).open("rb") as file:
        lines = _decompress_zstd(file.read()).splitlines() if path.suffix == ".zst" else file
        yield from _parse_session(home, session_keys, session_id, filter(bytes.strip, lines))


def _parse_session(
    home: ExternalHome, session_keys: dict[str, str], session_id: str, lines: Iterable[Any], *, title: str = ""
) -> Iterator[ImportRecord]:
    """Yield the messages of one session. `session_keys` maps session ids to keys, which encode the channel and chat."""
    session_key = session_keys.get(session_id, "")
    if AUTOMATED_SESSION_PATTERN.search(session_key):
        yield SKIPPED_AUTOMATED_SESSION
        return
    template = ImportedMessage(
        program=PROGRAM, chat_key=session_id, title=title, source_id="", created_at=0, text="", is_from_owner=True
    )
    private_chat = _parse_private_chat(session_key)
    if private_chat:
        sender_resolver = SenderResolver(filter(None, map(_parse_private_chat, session_keys.values())))
        template = sender_resolver.assign_sender(template, *private_chat)
    elif re.search(":(group|channel|room):", session_key):
        template = replace(template, is_from_owner=False, speaker="Someone in a group")
    records = list(parse_records(lines, partial(_parse_event, template, bool(private_chat), home.timezone)))
    # By default all private chats share one session. If it has several senders, only `author` can identify the owner.
    authors = {record.author for record in records if isinstance(record, ImportedMessage) and record.author}
    for record in records:
        if private_chat or not isinstance(record, ImportedMessage):
            yield record
        elif len(authors) > 1:
            yield replace(record, is_from_owner=False)
        else:
            yield replace(record, author="")


def _parse_private_chat(session_key: str) -> tuple[str, str] | None:
    """Return the channel (possibly empty) and user id in `session_key`, or None if it is not a private chat's key."""
    match = PRIVATE_CHAT_PATTERN.fullmatch(session_key)
    return (match[1] or "", match[2]) if match else None


def _parse_event(
    template: ImportedMessage, is_private_chat: bool, timezone: tzinfo, line: str | bytes
) -> Iterator[ImportRecord]:
    event = json.loads(line)
    if event["type"] != "message":
        return
    payload = event["message"]
    role = payload["role"]
    raw_text = extract_content_text(payload.get("content"))
    if role == "assistant":
        text = DIRECTIVE_PATTERN.sub("", raw_text).strip()
    else:
        text = ENVELOPE_PATTERN.sub("", METADATA_PATTERN.sub("", raw_text).strip()).strip()
    is_relayed = (payload.get("provenance") or {}).get("kind", "external_user") != "external_user"
    if not text or role not in ("user", "assistant") or is_relayed or SYSTEM_MESSAGE_PATTERN.match(text):
        yield SKIPPED_INTERNAL_MESSAGE
        return
    timestamp = event.get("timestamp") or payload["timestamp"]
    message = replace(
        template,
        source_id=str(event.get("id") or derive_source_id(timestamp, text)),
        created_at=parse_timestamp(timestamp, timezone),
        text=text,
    )
    if role == "assistant":
        yield replace(message, role="assistant", speaker=PROGRAM, author="")
    elif THIRD_PARTY_CONTENT_PATTERN.search(raw_text):
        yield replace(message, is_from_owner=False, author="")
    elif not message.is_from_owner or (payload.get("__openclaw") or {}).get("senderIsOwner") is False:
        yield replace(message, is_from_owner=False)
    elif not is_private_chat and (sender_match := SENDER_ID_PATTERN.search(raw_text)):
        yield replace(message, author=f"user{sender_match[1]}")
    else:
        yield message
