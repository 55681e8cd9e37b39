"""Rename an agent's directory and every reference to the agent in the database.

The directory and the rows cannot change atomically together, so an intent record in the `state` table lets the next
start complete a rename that a crash interrupted.
"""

import json
import os
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from knowledge.documents.repository import rename_namespace_root
from knowledge.search.store import ChunkStore
from memory.database import Database
from memory.erasure.plan import ErasureRepository
from memory.home import Home, fsync_path, get_agent_sort_key, validate_agent_name
from runtime.errors import UserError

# The value of each of these state keys is [old name, new name].
PENDING_RENAME_KEY = "renaming"
LAST_RENAME_KEY = "last renaming"

# The tables that have an `agent` column.
AGENT_TABLES = ("chats", "conversations", "messages", "notes", "schedules", "edits", "file_ids")
PATH_METADATA_KEYS = ("files", "long_files", "images")
DELEGATION_TOOLS = ("ask_agent", "hand_off")


class AgentRenamer:
    def __init__(self, db: Database, home: Home) -> None:
        self._db = db
        self._home = home

    def validate_names(self, old_name: str, new_name: str) -> tuple[str, str]:
        """Return both names in their stored letter case, or raise UserError if the rename is not possible.

        An `old_name` that has conversations but no directory belongs to an agent whose directory was renamed
        manually. In that case `new_name` must be the directory's current name.
        """
        agent_names = self._home.list_agent_names()
        source_name = _match_name(old_name, [*agent_names, *self._list_stored_agent_names()])
        existing_target_name = _match_name(new_name, agent_names)
        if not source_name:
            # A client repeats its request when the host stops before replying, so the rename must be idempotent.
            if existing_target_name and self._is_last_rename(old_name, new_name):
                return old_name, existing_target_name
            raise UserError(f"There is no agent called {old_name}; the agents are {', '.join(sorted(agent_names))}.")
        if ErasureRepository(self._db).list_pending_tenants():
            raise UserError("A /forget is being carried out: try again when it is done.")
        if source_name in agent_names:
            self._check_name_available(source_name, new_name.lower())
            return source_name, new_name.lower()
        if not existing_target_name:
            raise UserError(f"{source_name} has no folder any more: give the name that its folder has now.")
        if self._are_distinct_agents(source_name, existing_target_name):
            raise UserError(
                f"{existing_target_name} is another agent than {source_name}, with memory of its own: "
                "choose another name."
            )
        return source_name, existing_target_name

    def rename_agent(self, old_name: str, new_name: str) -> None:
        """Rename the agent, and move its directory back if that fails.

        The names must come from `validate_names`, and nothing else may use the agent during the call.
        """
        has_directory = old_name in self._home.list_agent_names()
        self._db.set_state(PENDING_RENAME_KEY, [old_name, new_name])
        try:
            if has_directory:
                self._move_directory(old_name, new_name)
            self._finalize_rename(old_name, new_name)
        except Exception:
            if has_directory and new_name in self._home.list_agent_names():
                self._move_directory(new_name, old_name)
            self._db.delete_state(PENDING_RENAME_KEY)
            raise

    def resume_rename(self) -> None:
        """Complete a rename that a crash interrupted. Call this at startup, before anything reads the agents.

        If the directory was not moved, nothing has changed, and the rename is discarded.
        """
        pending_rename = self._db.get_state(PENDING_RENAME_KEY)
        if not pending_rename:
            return
        old_name, new_name = pending_rename
        if new_name in self._home.list_agent_names():
            self._finalize_rename(old_name, new_name)
        self._db.delete_state(PENDING_RENAME_KEY)

    def find_orphaned_agents(self, prompts_by_agent: Mapping[str, str]) -> dict[str, str | None]:
        """Map each agent that has conversations but no directory to its probable new name, or to None."""
        orphan_names = sorted(set(self._list_stored_agent_names()) - set(self._home.list_agent_names()))
        return {name: self._infer_new_name(name, prompts_by_agent) for name in orphan_names}

    def _infer_new_name(self, old_name: str, prompts_by_agent: Mapping[str, str]) -> str | None:
        """Return the only agent whose directory has a prompt, a summary or an upload of `old_name`, or None."""
        conversation_ids = self._db.fetch_column("SELECT id FROM conversations WHERE agent = ?", old_name)
        sql = """SELECT persona FROM windows WHERE conversation IN (SELECT id FROM conversations WHERE agent = ?1)
                 UNION SELECT json_extract(details, '$.value') FROM messages
                 WHERE agent = ?1 AND role = 'note' AND json_extract(details, '$.part') = 'persona'"""
        persona_texts = [text for text in self._db.fetch_column(sql, old_name) if text]
        sql = """SELECT value FROM messages, json_each(details, '$.files')
                 WHERE agent = ? AND role = 'user' AND instr(details, 'files')"""
        upload_paths = self._db.fetch_column(sql, old_name)

        def has_summary(name: str) -> bool:
            paths = (self._home.get_summary_path(name, conversation_id) for conversation_id in conversation_ids)
            return any(path.exists() for path in paths)

        def has_upload(name: str) -> bool:
            for path in upload_paths:
                new_path = self._rewrite_path(path, old_name, name)
                if new_path != path and (self._home.root / new_path).exists():
                    return True
            return False

        candidates = []
        for name, prompt in prompts_by_agent.items():
            has_prompt = any(text.startswith(f"{prompt}\n") for text in persona_texts)
            if (has_prompt or has_summary(name) or has_upload(name)) and not self._are_distinct_agents(old_name, name):
                candidates.append(name)
        return candidates[0] if len(candidates) == 1 else None

    def _list_stored_agent_names(self) -> list[str]:
        """Return the agents that have a non-empty conversation, whether or not they have a directory."""
        return self._db.fetch_column("SELECT DISTINCT agent FROM conversations WHERE head")

    def _is_last_rename(self, old_name: str, new_name: str) -> bool:
        last_names = [name.casefold() for name in self._db.get_state(LAST_RENAME_KEY, ())]
        return last_names == [old_name.casefold(), new_name.casefold()]

    def _are_distinct_agents(self, old_name: str, new_name: str) -> bool:
        """Return whether the first answer of `new_name` precedes the last answer of `old_name`.

        That order is impossible if `new_name` is only the renamed directory of `old_name`.
        """
        from_clause = "FROM messages WHERE role = 'assistant' AND agent"
        sql = f"SELECT (SELECT min(id) {from_clause} = ?) < (SELECT max(id) {from_clause} = ?)"
        return bool(self._db.fetch_value(sql, new_name, old_name))

    def _check_name_available(self, old_name: str, new_name: str) -> None:
        validate_agent_name(new_name)
        if new_name == old_name:
            raise UserError(f"{old_name} already has that name.")
        # Names are compared case-insensitively, because the file system may be case-insensitive.
        directory_names = [path.name for path in self._home.agents_directory.iterdir() if path.name != old_name]
        if conflicting_name := _match_name(new_name, directory_names):
            directory = self._home.get_agent_directory(conflicting_name)
            raise UserError(f"{directory} is already there: choose another name.")
        stored_names = [name for name in self._list_stored_agent_names() if name != old_name]
        if conflicting_name := _match_name(new_name, stored_names):
            raise UserError(
                f"The memory of an earlier agent called {conflicting_name} is still kept: choose another name."
            )

    def _move_directory(self, old_name: str, new_name: str) -> None:
        self._home.get_agent_directory(old_name).rename(self._home.get_agent_directory(new_name))
        # Without the fsync, a power failure could persist the database transaction but not the move.
        fsync_path(self._home.agents_directory)

    def _finalize_rename(self, old_name: str, new_name: str) -> None:
        """Perform the steps that follow the directory move. All database changes are one transaction."""
        self._preserve_default_agent(old_name, new_name)
        directory_names = {path.name for path in self._home.agents_directory.iterdir()}
        if old_name in directory_names.difference(self._home.list_agent_names()):
            # After a manual rename, a running daemon may have written files under the old name.
            _merge_directory(self._home.get_agent_directory(old_name), self._home.get_agent_directory(new_name))
        with self._db.begin_transaction():
            self._resolve_conversation_conflicts(old_name, new_name)
            self._rewrite_speakers(old_name, new_name)
            self._rewrite_metadata(old_name, new_name)
            self._rewrite_queues(old_name, new_name)
            self._rename_namespaces(old_name, new_name)
            for table in AGENT_TABLES:
                self._db.execute(f"UPDATE {table} SET agent = ? WHERE agent = ?", new_name, old_name)
            self._db.delete_state(PENDING_RENAME_KEY)
            self._db.set_state(LAST_RENAME_KEY, [old_name, new_name])

    def _preserve_default_agent(self, old_name: str, new_name: str) -> None:
        """Create a default marker if the rename would change the default agent.

        Without a marker, the default is the first agent in sort order, so a rename could switch a chat's agent.
        """
        agent_names = self._home.list_agent_names()
        if any(self._home.get_default_marker_path(name).exists() for name in agent_names):
            return
        previous_names = [old_name if name == new_name else name for name in agent_names]
        previous_default = min(previous_names, key=get_agent_sort_key)
        default_name = new_name if previous_default == old_name else previous_default
        if default_name != min(agent_names, key=get_agent_sort_key):
            self._home.get_default_marker_path(default_name).touch()

    def _resolve_conversation_conflicts(self, old_name: str, new_name: str) -> None:
        """Change the conversations that would violate a unique index once both names are the same agent.

        A manually renamed agent may already have conversations under `new_name`. The non-empty ones stay active.
        """
        sql = """UPDATE conversations SET active = 0 WHERE active AND agent = ?
                 AND chat IN (SELECT chat FROM conversations WHERE active AND agent = ? AND head >= ?)"""
        self._db.execute(sql, old_name, new_name, 1)
        self._db.execute(sql, new_name, old_name, 0)
        sql = """UPDATE conversations SET origin = origin || ':' || id WHERE agent = ?
                 AND (audience, origin) IN (SELECT audience, origin FROM conversations WHERE agent = ?)"""
        self._db.execute(sql, new_name, old_name)

    def _rewrite_speakers(self, old_name: str, new_name: str) -> None:
        """Rename the speaker of the agent's messages, but not a user or a tool that has the same name."""
        sql = """UPDATE messages SET speaker = ? WHERE speaker = ?
                 AND (role IN ('assistant', 'memo') OR (role = 'user' AND json_extract(details, '$.generated')))"""
        self._db.execute(sql, new_name, old_name)

    def _rewrite_metadata(self, old_name: str, new_name: str) -> None:
        """Rewrite file paths and delegation arguments in message metadata.

        This covers the messages of all agents, because agents share files in a group and call each other by name.
        """
        escaped_name = json.dumps(old_name, ensure_ascii=False)[1:-1]
        sql = "SELECT id FROM messages WHERE instr(lower(details), lower(?))"
        for message_id in self._db.fetch_column(sql, escaped_name):
            metadata = self._db.fetch_value("SELECT details FROM messages WHERE id = ?", message_id)
            for key in metadata.keys() & PATH_METADATA_KEYS:
                metadata[key] = [self._rewrite_path(path, old_name, new_name) for path in metadata[key]]
            for call in metadata.get("calls", ()):
                if call["name"] in DELEGATION_TOOLS and _match_name(str(call["arguments"].get("agent")), [old_name]):
                    call["arguments"]["agent"] = new_name
            self._db.update_row("messages", message_id, details=metadata)

    def _rewrite_queues(self, old_name: str, new_name: str) -> None:
        """Rewrite agent names in open inbox items, and file paths in the outbox."""
        inbox_rows = self._db.execute("SELECT id, incoming FROM inbox WHERE incoming IS NOT NULL").fetchall()
        for item_id, inbound in inbox_rows:
            changes: dict[str, Any] = {
                key: [new_name if name == old_name else name for name in inbound.get(key, ())]
                for key in ("agents", "callers")
            }
            if inbound["kind"] in ("relay", "result") and inbound.get("speaker") == old_name:
                changes["speaker"] = new_name
            self._db.update_row("inbox", item_id, incoming=inbound | changes)
        outbox_rows = self._db.execute("SELECT id, file FROM outbox WHERE file != ''").fetchall()
        for outbound_id, path in outbox_rows:
            self._db.update_row("outbox", outbound_id, file=self._rewrite_path(path, old_name, new_name))

    def _rename_namespaces(self, old_name: str, new_name: str) -> None:
        """Rename the agent's document namespaces and its message namespaces, `/<kind>/<tenant>/<agent>`."""
        rename_namespace_root(self._db.connection, old_name, new_name)
        for namespace in self._db.fetch_column("SELECT name FROM shelves WHERE name GLOB '/*/*/*'"):
            prefix, _, agent = namespace.rpartition("/")
            if agent == old_name:
                ChunkStore(self._db.connection).rename_namespace(namespace, f"{prefix}/{new_name}")

    def _rewrite_path(self, relative_path: str, old_name: str, new_name: str) -> str:
        """Return `relative_path` under the directory of `new_name` if it is under that of `old_name`."""
        old_prefix = self._home.get_relative_path(self._home.get_agent_directory(old_name))
        new_prefix = self._home.get_relative_path(self._home.get_agent_directory(new_name))
        if relative_path.startswith(f"{old_prefix}/"):
            return new_prefix + relative_path.removeprefix(old_prefix)
        return relative_path


def _match_name(name: str, candidates: list[str]) -> str | None:
    """Return the candidate that equals `name`, otherwise the first case-insensitive match, otherwise None."""
    if name in candidates:
        return name
    return next((candidate for candidate in candidates if candidate.casefold() == name.casefold()), None)


def _merge_directory(source_directory: Path, target_directory: Path) -> None:
    """Move the files of `source_directory` into `target_directory`, except those that would overwrite a file."""
    for source_path in sorted(source_directory.rglob("*"), reverse=True):
        target_path = target_directory / source_path.relative_to(source_directory)
        if source_path.is_dir():
            with suppress(OSError):
                source_path.rmdir()
        elif not os.path.lexists(target_path):
            target_path.parent.mkdir(parents=True, exist_ok=True, mode=0o700)
            source_path.rename(target_path)
    with suppress(OSError):
        source_directory.rmdir()
