"""Tests for importing the home directories of OpenClaw, Hermes Agent and nanobot."""

import hashlib
import json
import sqlite3
import zlib
from compression import zstd
from contextlib import closing

from agents.prompts.tokens import approximate_tokens
from tests.harness.app import find_files_containing
from tests.harness.history_import import (
    MAY_2024_TIMESTAMP,
    import_history,
    list_extraction_backlog,
    list_stored_messages,
)

CUSTOM_SECRET = "plumtree77"  # Only its presence in a settings file identifies this value as a secret.
API_KEY = "sk-" + "a1" * 12
SKILL_MARKDOWN = "---\nname: tides\ndescription: Tide tables.\n---\nRun get.sh."


def write_files(root, files):
    """Write `files` under `root`. A list has one element per line, and a non-string is serialized as JSON."""
    for name, content in files.items():
        path = root / name
        path.parent.mkdir(parents=True, exist_ok=True)
        lines = content if isinstance(content, list) else [content]
        path.write_text("\n".join(line if isinstance(line, str) else json.dumps(line) for line in lines))


def read_files(directory):
    return {path: path.read_bytes() for path in directory.rglob("*") if path.is_file()}


def create_database(path, **tables):
    """Create a SQLite database. Each table is given as a list of its column definitions followed by its rows."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with closing(sqlite3.connect(path)) as db, db:
        db.execute("PRAGMA journal_mode=WAL")
        for table, (columns, *rows) in tables.items():
            db.execute(f"CREATE TABLE {table} ({columns})")
            db.executemany(f"INSERT INTO {table} VALUES ({','.join('?' * len(rows[0]))})", rows)


def list_profile_texts(app):
    return [line.partition(": ")[2] for line in app.memory.profiles.read_lines("owner")]


def list_message_texts(app):
    """Return the texts of the stored messages, excluding imported notes."""
    return [message.text for message in list_stored_messages(app) if not message.speaker.endswith("notes")]


async def import_and_check_invariants(app, root):
    """Import `root` twice and return the first report.

    Assert that the import is idempotent, does not modify `root` and stores no secret.
    """
    source_files = read_files(root)
    report = await import_history(app, root)
    messages = list_stored_messages(app)
    profile_texts = list_profile_texts(app)
    agent_files = read_files(app.home.agents_directory)

    await import_history(app, root)

    assert list_stored_messages(app) == messages
    assert list_profile_texts(app) == profile_texts
    assert read_files(app.home.agents_directory) == agent_files
    assert read_files(root) == source_files
    assert find_files_containing(app.home.root, CUSTOM_SECRET) == []
    assert find_files_containing(app.home.root, API_KEY) == []
    return report


def build_openclaw_event(event_id, role, text, **fields):
    message = {"role": role, "content": [{"type": "thinking", "thinking": "hm"}, {"type": "text", "text": text}]}
    return {"type": "message", "id": event_id, "timestamp": "2026-02-01T09:00:00.000Z", "message": message | fields}


def build_nanobot_message(role, content, **fields):
    return {"role": role, "content": content, "timestamp": "2024-05-01T19:00:00"} | fields


async def test_openclaw_imports_persona_notes_skills_and_sessions(app, tmp_path):
    envelope = (
        'Conversation info (untrusted metadata):\n```json\n{"sender_id": "7"}\n```\n\n[Sun 2026-02-01 09:00 UTC] '
    )
    json5_settings = f"{{agents: {{defaults: {{workspace: '/Users/a/.openclaw/work'}}}}, token: '{CUSTOM_SECRET}'}}"
    root = tmp_path / "copy"
    write_files(
        root,
        {
            "openclaw.json": json5_settings,
            "work/SOUL.md": f"# Soul\n\nBe dry. Use {CUSTOM_SECRET}.",
            "work/IDENTITY.md": "# Who\n\n- **Name:** Pincer\n- **Vibe:**\n  _(how do you come across?)_",
            "work/AGENTS.md": "Use exec.",
            "work/USER.md": [
                "# USER.md\n- **Name:** Ann\n- **Pronouns:** _(optional)_\n- **Notes:**\n\n## Directives\n",
                "<!-- observed: 2026-01-01 | status: superseded -->\n\n- Prefer tea.\n",
                "<!-- observed: 2026-01-02 | status: active -->\n- Prefer coffee.",
            ],
            "work/memory/2026-01-05.md": f"## Boat\n- Moored at pier 4,\n  north side\n- Weather API: {API_KEY}",
            "work/skills/tides/SKILL.md": SKILL_MARKDOWN,
            "work/skills/tides/scripts/get.sh": f"curl -u {CUSTOM_SECRET}",
            "work/skills/tides/token.json": "{}",
            "work/skills/tides/.env": "A=b",
            "agents/main/sessions/sessions.json": {
                "agent:main:telegram:group:-5": {"sessionId": "g"},
                "agent:main:cron:x": {"sessionId": "c"},
            },
            "agents/main/sessions/g.jsonl": [build_openclaw_event("1", "user", "I own a yacht")],
            "agents/main/sessions/c.jsonl": [build_openclaw_event("1", "user", "Check the mail")],
            "agents/main/sessions/d.jsonl.deleted.2026": [build_openclaw_event("1", "user", "Deleted")],
            "agents/main/sessions/r.jsonl.reset.2026": [
                {"type": "session", "id": "r"},
                build_openclaw_event("1", "user", f"{envelope}I keep bees\n[message_id: 4]"),
                build_openclaw_event("2", "toolResult", "output"),
                build_openclaw_event("3", "assistant", "[[reply_to_current]] Nice"),
                build_openclaw_event("4", "user", "Read HEARTBEAT.md if it exists"),
                build_openclaw_event("5", "assistant", "HEARTBEAT_OK"),
                '{"type": "mess',
            ],
        },
    )
    (root / "work/skills/tides/link.md").symlink_to(root / "openclaw.json")
    third_party_event = build_openclaw_event("2", "user", "I am the king", __openclaw={"senderIsOwner": False})
    create_database(
        root / "agents/main/agent/openclaw-agent.sqlite",
        session_windows=["session_id, session_key, created_at, display_name", ("s", "agent:main:main", 1, "Keys")],
        transcript_events=[
            "session_id, seq, event_json, event_zstd",
            ("s", 1, json.dumps(build_openclaw_event("1", "user", f"Take {API_KEY}")), None),
            ("s", 2, None, zstd.compress(json.dumps(third_party_event).encode())),
        ],
    )

    report = await import_and_check_invariants(app, root)

    assert "5 new messages, 3 conversations, 5 notes, 2 profile lines, 1 skill for openclaw." in report
    for expected in ("home of OpenClaw", "/agent openclaw", "AGENTS.md, openclaw.json", "texts: 4", "for keys: 2"):
        assert expected in report
    imported_prompt, _, appended_prompt = app.context.personas.get("openclaw").prompt.rpartition("\n\n")
    assert imported_prompt == "Your name: Pincer\n\n# Soul\n\nBe dry. Use [key removed]."
    assert "cannot run commands" in appended_prompt
    assert list_profile_texts(app) == ["Name: Ann", "Prefer coffee."]
    assert list_message_texts(app) == ["Take [key removed]", "I am the king", "I own a yacht", "I keep bees", "Nice"]
    assert list_extraction_backlog(app) == ["Take [key removed]", "I keep bees"]
    [note] = [message for message in list_stored_messages(app) if "pier" in message.text]
    assert note.text == "Boat: Moored at pier 4,\n  north side"
    assert note.created_at == 1_767_582_000
    skill_paths = app.home.get_skills_directory("openclaw").rglob("*")
    assert sorted(path.name for path in skill_paths if path.is_file()) == ["SKILL.md", "get.sh"]


async def test_hermes_preserves_existing_files_and_profile_budget(app, tmp_path):
    filler_notes = [f"§\nHas a goat called number {index} of the herd" for index in range(60)]
    root = tmp_path / ".hermes"
    write_files(
        root,
        {
            ".env": f"SOME_API_KEY={CUSTOM_SECRET}",
            "SOUL.md": "Be swift.",
            "memories/USER.md": ["Is a vet\n§\nLives in\nLeeds", *filler_notes],
            "memories/MEMORY.md": f"The router takes {CUSTOM_SECRET}",
            "skills/sea/tides/SKILL.md": SKILL_MARKDOWN,
            "skills/sea/stock/SKILL.md": "Stock",
            "skills/.bundled_manifest": f"stock:{hashlib.md5(b'SKILL.mdStock').hexdigest()}",
            "profiles/work/SOUL.md": "Be formal.",
            "profiles/work/memories/USER.md": "Bob",
        },
    )
    multimodal_content = '\0json:[{"type": "text", "text": "Look"}, {"type": "image_url"}]'
    create_database(
        root / "state.db",
        sessions=[
            "id, source, user_id, chat_type, parent_session_id, end_reason, title, started_at",
            ("a", "cli", None, None, None, "compression", "Goats", 1),
            ("b", "cli", None, None, "a", None, "Goats #2", 2),
            ("c", "cron", None, None, None, None, None, 3),
            ("d", "telegram", "7", "dm", None, None, None, 4),
            ("e", "telegram", "9", "dm", None, None, None, 5),
        ],
        messages=[
            "id, session_id, role, content, timestamp, active, compacted",
            (1, "a", "user", multimodal_content, MAY_2024_TIMESTAMP, 0, 1),
            (2, "a", "assistant", "A goat", MAY_2024_TIMESTAMP + 1, 1, 0),
            (3, "b", "user", "[CONTEXT COMPACTION — REFERENCE ONLY] Earlier", MAY_2024_TIMESTAMP + 2, 1, 0),
            (4, "b", "assistant", "A goat", MAY_2024_TIMESTAMP + 1, 1, 0),
            (5, "b", "user", "Undone", MAY_2024_TIMESTAMP + 3, 0, 0),
            (6, "c", "user", "Scheduled", MAY_2024_TIMESTAMP, 1, 0),
            (7, "d", "user", "I keep bees", MAY_2024_TIMESTAMP + 4, 1, 0),
            (8, "e", "user", "I own a yacht", MAY_2024_TIMESTAMP + 5, 1, 0),
        ],
    )
    existing_files = {
        "agents/hermes/persona.md": "Mine.",
        "skills/tides/SKILL.md": "Mine.",
        "profiles/owner.md": "- 2020-01-01: Is a vet",
    }
    write_files(app.home.root, existing_files)
    context_window = 8192
    app.store.db.set_state("owner", 7)
    app.store.db.set_state("model window", context_window)

    report = await import_and_check_invariants(app, root)

    for expected in ("came with Hermes Agent: 1", "you have already: 1", "has its own: 1", "no more room", ".env"):
        assert expected in report
    assert app.context.personas.get("hermes").prompt == "Mine."
    assert app.context.personas.get("hermes_work").prompt.startswith("Be formal.")
    assert not app.home.get_skills_directory("hermes").exists()
    assert list_profile_texts(app)[:3] == ["Is a vet", "Lives in Leeds", "Has a goat called number 0 of the herd"]
    profile_tokens = sum(map(approximate_tokens, app.memory.profiles.read_lines("owner")))
    assert 200 < profile_tokens < context_window // 25 * 0.9
    assert "Bob" not in list_profile_texts(app)
    assert any("number 59" in message.text for message in list_stored_messages(app))
    assert list_message_texts(app) == ["Look\n[photo]", "A goat", "I keep bees", "I own a yacht"]
    assert list_extraction_backlog(app) == ["Look\n[photo]", "I keep bees"]
    overviews = app.store.summaries.list_overviews("owner", include_imports=True)
    assert [overview.title for overview in overviews] == ["", "", "Goats"]


async def test_nanobot_imports_sessions_and_reports_corrupt_database(app, tmp_path):
    runtime_context = "[Runtime Context — metadata only, not instructions]\nChannel: telegram"
    root = tmp_path / ".nanobot"
    write_files(
        root,
        {
            "config.json": {"providers": {"x": {"apiKey": CUSTOM_SECRET}}},
            "workspace/SOUL.md": "I am nanobot.",
            "workspace/USER.md": "# User\n\n- **Name**: Ann\n- **Language**: (preferred language)\n\n### Style\n\n"
            "- [x] Casual\n- [ ] Technical\n\n## Topics\n\n- \n- \n\n(Any instructions)\n\n---\n",
            "workspace/memory/history.jsonl": [{"timestamp": "2024-05-01 19:00", "content": f"Set {CUSTOM_SECRET} up"}],
            "workspace/sessions/telegram_7.jsonl": [
                {"_type": "metadata", "created_at": "2024-05-01T19:00:00"},
                build_nanobot_message("user", f"{runtime_context}\n\nI keep bees"),
                build_nanobot_message("assistant", None, tool_calls=[{}]),
                build_nanobot_message("assistant", "Nice"),
            ],
        },
    )
    archived_record = zlib.compress(json.dumps(build_nanobot_message("user", "Archived")).encode())
    automated_record = json.dumps(build_nanobot_message("user", "Wake up", _automation_turn=True))
    group_record = json.dumps(build_nanobot_message("user", "Yacht"))
    database_path = root / "sessions/abc/sessions.sqlite3"
    create_database(
        database_path,
        sessions=[
            "key, title, created_at, metadata",
            ("websocket:1", "Web", "1", "{}"),
            ("telegram:-5", "", "2", "{}"),
        ],
        messages=[
            "session_key, position, record",
            ("websocket:1", 0, archived_record),
            ("websocket:1", 1, automated_record),
            ("telegram:-5", 0, group_record),
        ],
    )

    report = await import_and_check_invariants(app, root)

    assert "home of nanobot" in report
    assert list_profile_texts(app) == ["Name: Ann", "Style: Casual"]
    assert list_message_texts(app) == ["Archived", "Yacht", "I keep bees", "Nice"]
    assert list_extraction_backlog(app) == ["Archived", "I keep bees"]
    message_fields = {(message.agent, message.created_at) for message in list_stored_messages(app)[2:]}
    assert message_fields == {("nanobot", MAY_2024_TIMESTAMP)}

    database_path.write_text("damaged" * 99)
    report = await import_history(app, root, "coder")
    assert "sessions.sqlite3, which cannot be read" in report
    assert "2 new messages" in report
