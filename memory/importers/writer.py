"""Idempotent storage of imported records in the owner's memory. A record that is already stored is only counted."""

import shutil
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from datetime import datetime, tzinfo
from itertools import groupby

from knowledge.documents.filesystem import sanitize_filename
from memory.home import Home, write_text_atomic
from memory.importers.records import ImportedMessage, ImportedSkill
from memory.profile import ProfileService, format_profile_line, strip_date_prefix
from memory.repositories.chats import OWNER_TENANT
from memory.repositories.conversations import Conversation
from memory.repositories.imports import ImportRepository
from memory.repositories.message_metadata import MessageMetadata
from memory.repositories.provenance import build_message_refs
from memory.store import Store
from memory.summaries import SummaryService
from memory.summary_text import normalize_title
from runtime.encodings import replace_lone_surrogates


@dataclass(kw_only=True)
class ImportWriter:
    """Stores records for one agent. The public methods return a count per outcome, which `ImportReport` formats."""

    store: Store
    home: Home
    summaries: SummaryService
    profiles: ProfileService
    agent: str
    owner_id: int | None  # This is the owner's Telegram user id, if it is known.
    timezone: tzinfo
    fits_profile_budget: Callable[[list[str]], bool]

    def write_messages(self, batch: Sequence[ImportedMessage]) -> Counter[str]:
        """Store `batch` in one transaction, which blocks the event loop."""
        counts: Counter[str] = Counter()
        with self.store.db.begin_transaction():
            for _, records in groupby(batch, lambda record: (record.program, record.kind, record.chat_key)):
                self._write_chat(list(records), counts)
        return counts

    def write_skill(self, skill: ImportedSkill) -> Counter[str]:
        """Create the directory of `skill` atomically, unless the agent already has access to a skill of that name."""
        name = sanitize_filename(skill.name)
        directory = self.home.get_skills_directory(self.agent) / name
        if directory.exists() or (self.home.get_skills_directory() / name).exists():
            return Counter(["present skill"])
        staging_directory = directory.with_name(f".{name}.partial")
        shutil.rmtree(staging_directory, ignore_errors=True)
        for relative_path, text in skill.files.items():
            path = staging_directory.joinpath(*map(sanitize_filename, relative_path.split("/")))
            write_text_atomic(path, text)
        staging_directory.rename(directory)
        return Counter(["skill"])

    def _write_chat(self, records: list[ImportedMessage], counts: Counter[str]) -> None:
        """Store `records`, which all belong to one chat, and add their outcomes to `counts`."""
        imports = ImportRepository(self.store.db)
        first_record = records[0]
        import_key = f"{first_record.program}:{first_record.chat_key}"
        if first_record.kind == "conversation":
            conversations = imports.list_conversations(OWNER_TENANT, self.agent, import_key)
            copy_ids = imports.list_copy_ids(OWNER_TENANT, "imported", import_key)
        else:
            is_chat = first_record.kind == "chat"
            origin = f"import:{first_record.chat_key}" if is_chat else f"notes:{first_record.program}"
            conversations = [self.store.conversations.get_or_create_by_origin(0, OWNER_TENANT, self.agent, origin)]
            copy_ids = imports.list_copy_ids(OWNER_TENANT, "origin", origin)
        for record in records:
            if imports.is_erased(copy_ids, record.source_id):
                counts["forgotten"] += 1
                continue
            conversation_ids = [conversation.id for conversation in conversations]
            message_id = min(imports.list_message_ids(conversation_ids, record.source_id), default=None)
            if message_id is None:
                # A conversation that was resumed in a chat has diverged, and may be in the middle of a turn.
                if not conversations or conversations[-1].chat_id:
                    conversations.append(imports.create_conversation(OWNER_TENANT, self.agent, import_key))
                conversation = conversations[-1]
                if record.kind == "conversation" and not self.store.conversations.get(conversation.id).head_id:
                    self.summaries.suggest_title(conversation, self._select_title(record, copy_ids))
                    counts["conversation"] += 1
                duplicate_ids = imports.list_message_ids(copy_ids, record.source_id)
                message_id = self._append_message(conversation, record)
                self.store.provenance.link_bidirectionally(message_id, duplicate_ids)
                counts["note" if record.kind == "note" else "message"] += 1
            elif record.edited_at and self._append_edit(conversations[-1], message_id, record):
                counts["edit"] += 1
            else:
                counts["present"] += 1
            if record.is_about_owner:
                self._add_profile_line(record, message_id, counts)

    def _select_title(self, record: ImportedMessage, copy_ids: list[int]) -> str:
        """Return the title of the first of `copy_ids`, which /forget may have erased, or else the title of `record`."""
        if copy_ids:
            return self.store.summaries.get(copy_ids[0]).title
        return normalize_title(replace_lone_surrogates(record.title))

    def _append_message(self, conversation: Conversation, record: ImportedMessage) -> int:
        """Store `record` at the head of `conversation`, and return the id of the new message."""
        if self.owner_id and record.author:
            is_from_owner = record.author == f"user{self.owner_id}"
        else:
            is_from_owner = record.is_from_owner
        is_response = record.role == "assistant"
        is_third_party = not (is_from_owner or is_response)
        is_owner_prompt = is_from_owner and record.kind == "conversation" and not is_response
        metadata = MessageMetadata(
            imported_from=record.title if record.kind == "chat" else record.program,
            is_third_party=is_third_party,
            is_passive=record.is_attachment,
            is_speaker_shown=record.kind == "conversation" and bool(record.speaker) and is_third_party,
        )
        source_ids = ImportRepository(self.store.db).list_last_question_ids(conversation) if is_response else []
        message_id = self.store.messages.append_message(
            conversation,
            record.role,
            record.text,
            sources=build_message_refs(source_ids),
            metadata=metadata,
            source_id=record.source_id,
            created_at=record.created_at,
            speaker="" if is_owner_prompt else record.speaker,
            context_text=record.context_text,
        )
        self.store.pending_extractions.move_to_backlog([message_id])
        return message_id

    def _append_edit(self, conversation: Conversation, message_id: int, record: ImportedMessage) -> bool:
        """Store `record` as an edit of `message_id` if it changed since the last import, and return whether it did.

        The text is compared too, because Telegram's export also updates the edit time for a reaction.
        """
        [original] = self.store.messages.get_many(OWNER_TENANT, [message_id])
        latest = self.store.messages.get_latest_edit(original)
        if record.edited_at <= latest.created_at or replace_lone_surrogates(record.text) == latest.text:
            return False
        edit_id = self.store.messages.append_message(
            conversation,
            original.role,
            record.text,
            metadata=original.metadata,
            created_at=record.edited_at,
            speaker=original.speaker,
            context_text=record.context_text,
            edited_message_id=original.id,
        )
        self.store.provenance.link_bidirectionally(edit_id, [latest.id])
        self.store.pending_extractions.move_to_backlog([edit_id])
        return True

    def _add_profile_line(self, record: ImportedMessage, message_id: int, counts: Counter[str]) -> None:
        """Add `record` to the owner's profile, unless the profile has or once had the same line.

        A line that exceeds the profile's budget is not recorded, so the next import tries it again.
        """
        line = format_profile_line(datetime.fromtimestamp(record.created_at, self.timezone).date(), "", record.text)
        current_lines = self.profiles.read_lines(OWNER_TENANT)
        fact_lines = [fact.line for fact in self.profiles.facts.list_for_tenant(OWNER_TENANT)]
        if strip_date_prefix(line) in map(strip_date_prefix, [*current_lines, *fact_lines]):
            return
        if not self.fits_profile_budget([*current_lines, line]):
            counts["no room"] += 1
            return
        self.profiles.add_fact(OWNER_TENANT, line, message_id, record.text)
        counts["profile line"] += 1
