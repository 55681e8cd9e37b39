"""Each conversation's title and current summary. The summary is also a Markdown file that the person may edit."""

import secrets
import shutil
from collections.abc import Callable, Sequence, Set
from contextlib import suppress
from dataclasses import replace
from hashlib import sha256
from pathlib import Path

from memory.home import Home, read_editable_file, read_text_lenient, write_text_atomic
from memory.repositories.conversations import Conversation
from memory.repositories.message_metadata import MessageMetadata
from memory.repositories.messages import StoredMessage
from memory.repositories.summaries import ConversationOverview, Summary
from memory.store import Store
from memory.summary_text import (
    OPEN_TASKS_HEADING,
    list_open_tasks,
    mark_tasks_closed,
    match_tasks,
    merge_corrections,
    normalize_title,
    strip_sentences,
)
from runtime.errors import ActionableError


class SummaryService:
    def __init__(self, store: Store, home: Home, unindex: Callable[[list[StoredMessage]], None]) -> None:
        self._store = store
        self._rows = store.summaries
        self._home = home
        self._unindex = unindex

    def get_path(self, conversation: Conversation) -> Path:
        return self._home.get_summary_path(conversation.agent, conversation.id)

    def get_current_text(self, conversation: Conversation) -> str:
        return self.get_pending_edit(conversation) or self._rows.get(conversation.id).text

    def apply_file_edit(self, listed: ConversationOverview) -> ConversationOverview:
        """A conversation that was left is not told of an edit to its file until it is resumed."""
        with suppress(ActionableError):  # whoever resumes it is told what is wrong with the file
            return replace(listed, summary=self.get_current_text(self._store.conversations.get(listed.id)))
        return listed

    def set_title(self, conversation: Conversation, title: str) -> None:
        """By the person, so the model does not rename it."""
        self._keep(
            conversation, replace(self._rows.get(conversation.id), title=normalize_title(title), has_custom_title=True)
        )

    def suggest_title(self, conversation: Conversation, title: str) -> None:
        if title and not (summary := self._rows.get(conversation.id)).has_custom_title:
            self._keep(conversation, replace(summary, title=title))

    def write_summary(
        self, conversation: Conversation, written: str, covers: int, *, keep_corrections: bool = True
    ) -> None:
        """Never over an edit that the model has not been told of."""
        if self.get_pending_edit(conversation) is None:
            old = self._rows.get(conversation.id)
            text = merge_corrections(written, old.generated_text, old.text) if keep_corrections else written
            if keep_corrections:  # a task gets done, so a correction of one holds through one rewrite only
                written = merge_corrections(written, old.generated_text, old.text, only_section=OPEN_TASKS_HEADING)
            with self._store.db.begin_transaction():
                self._keep(conversation, replace(old, text=text, generated_text=written, last_summarized_id=covers))
                self._store.conversations.update(conversation, summary_digest=_digest(text))
                _save(self.get_path(conversation), conversation.tenant, text)

    def edit_summary(self, conversation: Conversation, text: str) -> None:
        """As a person's editor would, so the model is told of it in the same way."""
        _save(self.get_path(conversation), conversation.tenant, text)

    def close_tasks(self, closer: Conversation, lines: Sequence[str]) -> None:
        """In the audience's other conversations, each of which is told of it as of an edit."""
        listing = self._rows.list_overviews(closer.tenant) if lines else []
        others = [self.apply_file_edit(each) for each in listing if each.id != closer.id]
        tasks = match_tasks(lines, [task for each in others for task in list_open_tasks(each.summary)])
        for each in others:
            if (text := mark_tasks_closed(each.summary, tasks)) != each.summary:
                conversation = self._store.conversations.get(each.id)
                self.edit_summary(conversation, text)
                self._keep(conversation, replace(self._rows.get(each.id), text=text))

    def get_pending_edit(self, conversation: Conversation) -> str | None:
        text = read_editable_file(self.get_path(conversation))
        return text if text and _digest(text) != self._store.conversations.get(conversation.id).summary_digest else None

    def accept_edit(self, conversation: Conversation, text: str) -> None:
        self._keep(conversation, replace(self._rows.get(conversation.id), text=text))
        self._store.conversations.update(conversation, summary_digest=_digest(text))

    def sync_with_branch(self, conversation: Conversation, *, same_segment: bool) -> None:
        """After a move in the tree: a summary that knows what was left gives way to the window's own."""
        messages, summary = self._store.messages, self._rows.get(conversation.id)
        edits = [
            edit
            for edit in messages.list_summary_edits(conversation)
            if edit.metadata.segment_id == conversation.segment_id
        ]
        last_known = messages.get(conversation.tenant, summary.last_summarized_id)
        if not same_segment or (last_known and last_known.is_abandoned):
            window = self._store.conversations.get_segment(conversation.segment_id) if conversation.segment_id else None
            written, covers = (window.summary, window.last_summarized_id) if window else ("", 0)
            if not same_segment:
                told = [edit.metadata.prompt_part_text for edit in edits if not edit.is_abandoned]
                self._rows.save_summary(replace(summary, generated_text=written, text=told[-1] if told else written))
            self.write_summary(conversation, written, covers)
            self._rows.set_due(conversation.id, bool(summary.last_summarized_id))
        if same_segment and edits and edits[-1].is_abandoned:  # it was announced on the branch that was left
            self._store.conversations.update(conversation, summary_digest="")

    def remove_sentences(self, conversation: Conversation, sentences: Set[str]) -> None:
        """An edit that the model has not been told of stays one."""
        old = self._rows.get(conversation.id)
        title, text, written = (strip_sentences(each, sentences) for each in (old.title, old.text, old.generated_text))
        self._keep(
            conversation,
            replace(
                old,
                title=title,
                has_custom_title=old.has_custom_title and bool(title),
                text=text,
                generated_text=written,
            ),
        )
        for path in self._home.find_summary_paths(conversation.id):
            text = read_text_lenient(path, sentences)
            _save(path, conversation.tenant, kept := strip_sentences(text, sentences))
            if _digest(text) == conversation.summary_digest:
                self._store.conversations.update(conversation, summary_digest=_digest(kept))

    def delete_for_tenant(self, audience: str) -> None:
        own = {each.id for each in self._store.conversations.list_for_tenant(audience)}
        self._rows.delete(sorted(own))
        for path in self._home.list_summary_paths():
            if int(path.stem) in own:
                _save(path, audience, "")

    def create_missing_memos(self) -> None:
        """Those from before summaries had memos, and those whose memo a /forget has taken."""
        with self._store.db.begin_transaction():
            for summary in self._rows.list_without_memo():
                self._keep(self._store.conversations.get(summary.conversation_id), summary)

    def quarantine_orphaned_files(self) -> None:
        """A database that is put back from a copy gives ids out again, and a new conversation must not adopt a file."""
        audiences = self._store.conversations.get_tenants_by_conversation()
        for path in self._home.list_summary_paths():
            audience, label = audiences.get(int(path.stem)), _label_of(path)
            if audience and not label.exists():
                write_text_atomic(label, audience)
            elif not audience or read_editable_file(label) != audience:
                folder = self._home.quarantined_summaries_directory
                folder.mkdir(parents=True, exist_ok=True, mode=0o700)
                shutil.move(path, folder / f"{path.stem}-{secrets.token_hex(3)}.md")
                label.unlink(missing_ok=True)

    def _keep(self, conversation: Conversation, summary: Summary) -> None:
        """Search reads messages, so a memo holds a copy."""
        messages, copy = self._store.messages, f"{summary.title}\n{summary.text}".strip()
        memo = messages.get(conversation.tenant, summary.memo_id)
        with self._store.db.begin_transaction():
            if memo and memo.text != copy:
                self._unindex([memo])
                messages.delete_memo(memo)
            if copy and not (memo and memo.text == copy):
                speaker = f"The summary of “{summary.title}”" if summary.title else "A conversation's summary"
                details = MessageMetadata(is_summary_copy=True)
                made = messages.insert_message(conversation, 0, "memo", copy, speaker=speaker, metadata=details)
                summary = replace(summary, memo_id=made)
            self._rows.save_summary(summary)


def _save(path: Path, audience: str, text: str) -> None:
    label = _label_of(path)
    if not text:
        path.unlink(missing_ok=True)
        label.unlink(missing_ok=True)
        return
    if not label.exists():
        write_text_atomic(label, audience)
    write_text_atomic(path, text + "\n")


def _label_of(path: Path) -> Path:
    """A hidden file beside the summary, which names its audience."""
    return path.with_name(f".{path.stem}.audience")


def _digest(text: str) -> str:
    return sha256(text.strip().encode(errors="surrogateescape")).hexdigest()
