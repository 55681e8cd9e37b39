"""Export one tenant's conversations, profile and files as Markdown or JSON."""

import json
from collections.abc import Generator, Iterator
from contextlib import closing
from dataclasses import dataclass
from datetime import datetime
from itertools import groupby
from operator import itemgetter
from pathlib import Path
from typing import Literal
from zoneinfo import ZoneInfo

from memory.bulk_reads import run_bulk_read, split_into_fragments
from memory.home import Home
from memory.profile import ProfileService
from memory.repositories.conversations import Conversation
from memory.repositories.messages import StoredMessage
from memory.store import Store
from memory.versions import REMOVED_VERSION_PREFIX
from runtime.errors import UserError
from runtime.serialization import serialize_record

type ExportFormat = Literal["md", "json"]

SPEAKER_LABELS = {"user": "User", "note": "Pinyon", "memo": "Checkpoint note"}
# The limit on the total size of an export that is sent to a chat.
MAX_EXPORT_BYTES = 50_000_000
# A file is written to the outbox in one blocking operation, so a larger file would delay every chat.
MAX_FILE_BYTES = 10_000_000


@dataclass(frozen=True)
class SplitPoint:
    """A position in an export at which one file can end and the next can begin."""

    separator: str  # The text to emit if the export is not split here.
    footer: str  # The text that ends the current file if it is.
    header: str  # The text that begins the next file.


def stream_export(
    store: Store, tenant: str, timezone: ZoneInfo, export_format: ExportFormat, agent: str | None = None
) -> Iterator[str]:
    """Yield the fragments of one document of unlimited size, optionally restricted to one `agent`."""
    fragments = _render_export(store.db.path, tenant, timezone, export_format, agent)
    return (fragment.separator if isinstance(fragment, SplitPoint) else fragment for fragment in fragments)


async def build_export_files(
    store: Store, tenant: str, timezone: ZoneInfo, export_format: ExportFormat
) -> list[tuple[str, str]]:
    """Return the name and text of each file to send to a chat. Every file is a complete document."""
    indexed_fragments = await run_bulk_read(
        stream_file_fragments,
        str(store.db.path),
        tenant,
        timezone.key,
        export_format,
        message_count=store.messages.get_latest_id(tenant),
    )
    groups = groupby(indexed_fragments, key=itemgetter(0))
    file_texts = ["".join(fragment for _, fragment in group) for _, group in groups]
    file_count = len(file_texts)
    if file_count == 1:
        return [(f"pinyon.{export_format}", file_texts[0])]
    return [(f"pinyon-{number}-of-{file_count}.{export_format}", text) for number, text in enumerate(file_texts, 1)]


def stream_file_fragments(
    database_path: str, tenant: str, timezone_name: str, export_format: ExportFormat
) -> Iterator[tuple[int, str]]:
    """Split the export into files of about `MAX_FILE_BYTES`, and yield (file index, fragment) pairs.

    This function blocks. Raise UserError if the export exceeds `MAX_EXPORT_BYTES`.
    """
    file_texts: list[str] = []
    buffer: list[str] = []
    total_bytes = 0
    file_start_offset = 0
    fragments = _render_export(Path(database_path), tenant, ZoneInfo(timezone_name), export_format, None)
    with closing(fragments):
        for fragment in fragments:
            if not isinstance(fragment, SplitPoint):
                buffer.append(fragment)
            elif total_bytes - file_start_offset >= MAX_FILE_BYTES:
                file_texts.append("".join([*buffer, fragment.footer]))
                buffer = [fragment.header]
                file_start_offset = total_bytes
            else:
                buffer.append(fragment.separator)
            total_bytes += len(buffer[-1].encode())
            if total_bytes > MAX_EXPORT_BYTES:
                raise UserError("That is more than the 50 MB that a chat can take: use `pinyon export` on the machine.")
    file_texts.append("".join(buffer))
    for file_index, file_text in enumerate(file_texts):
        for text in split_into_fragments(file_text):
            yield file_index, text


def _render_export(
    database_path: Path, tenant: str, timezone: ZoneInfo, export_format: ExportFormat, agent: str | None
) -> Generator[str | SplitPoint]:
    """Yield the export one message at a time, in constant memory.

    The generator blocks on its own SQLite connection, so a single thread must consume all of it.
    """
    with closing(Store(database_path, read_only=True)) as store:
        profile_lines = ProfileService(store, Home(database_path.parent)).read_lines(tenant)
        renderer = ExportRenderer(store, profile_lines, timezone)
        if export_format == "json":
            yield from renderer.render_json(tenant, agent)
        else:
            yield from renderer.render_markdown(tenant, agent)


class ExportRenderer:
    """Renders an export incrementally, as text fragments and the split points between them."""

    def __init__(self, store: Store, profile_lines: list[str], timezone: ZoneInfo) -> None:
        self._store = store
        self._home = Home(store.db.path.parent)
        self._profile_lines = profile_lines
        self._timezone = timezone

    def render_json(self, tenant: str, agent: str | None) -> Iterator[str | SplitPoint]:
        document_header = _open_json_array(
            {"audience": tenant, "zone": str(self._timezone), "profile": self._profile_lines}, "conversations"
        )
        yield document_header
        for conversation_index, (conversation, title) in enumerate(self._iter_conversations(tenant, agent)):
            columns = serialize_record(conversation)
            fields = {key: columns[key] for key in ("id", "agent", "origin", "head", "main", "branch")}
            fields |= {"title": title, "summaries": self._list_summaries(conversation)}
            conversation_header = _open_json_array(fields, "messages")
            yield SplitPoint(",\n", "\n]}\n", f"{document_header}\n") if conversation_index else "\n"
            yield conversation_header
            message_split_point = SplitPoint(",\n  ", "\n]}\n]}\n", f"{document_header}\n{conversation_header}\n  ")
            for message_index, message in enumerate(self._iter_messages(conversation)):
                yield message_split_point if message_index else "\n  "
                yield json.dumps(self._serialize_message(message), ensure_ascii=False)
            yield "\n]}"
        files_header = '\n], "files": [\n'
        for file_index, file_record in enumerate(self._iter_file_records(tenant, agent)):
            separator = ",\n" if file_index else files_header
            yield SplitPoint(separator, "\n]}\n", document_header + files_header)
            yield json.dumps(file_record, ensure_ascii=False)
        yield "\n]}\n"

    def render_markdown(self, tenant: str, agent: str | None) -> Iterator[str | SplitPoint]:
        conversations = list(self._iter_conversations(tenant, agent))
        document_header = f"# Pinyon conversations\n\nTimes are in {self._timezone}.\n"
        section_split_point = SplitPoint("", "", document_header)
        yield document_header if conversations or self._profile_lines else "Nothing has been said yet.\n"
        if self._profile_lines:
            yield "\n## Profile\n" + _format_blockquote("\n".join(self._profile_lines))
        for conversation, title in conversations:
            heading = f"\n## {conversation.id}. {_collapse_whitespace(title)}\n"
            yield section_split_point
            yield heading
            yield from self._render_markdown_messages(conversation, SplitPoint("", "", document_header + heading))
            for number, summary in enumerate(self._list_summaries(conversation), 1):
                yield f"\n### Summary {number}\n{_format_blockquote(summary)}"
        for file_record in self._iter_file_records(tenant, agent):
            yield section_split_point
            yield f"\n## File: {_collapse_whitespace(file_record['name'])}\n"
            path = _collapse_whitespace(file_record["path"])
            yield f"\n{file_record['version'].capitalize()} · {file_record['date']} · {path}\n"
            if "text" in file_record:
                yield _format_blockquote(file_record["text"])

    def _render_markdown_messages(
        self, conversation: Conversation, split_point: SplitPoint
    ) -> Iterator[str | SplitPoint]:
        previous_id = conversation.branch_message_id
        for index, message in enumerate(self._iter_messages(conversation)):
            if index:
                yield split_point
            date = f"{datetime.fromtimestamp(message.created_at, self._timezone):%a %Y-%m-%d %H:%M}"
            annotations = _iter_annotations(message, previous_id)
            header = " · ".join([f"**{_format_speaker(message)}**", date, f"#{message.id}", *annotations])
            yield f"\n{_collapse_whitespace(header)}\n"
            if message.context_text:
                yield _format_blockquote(f"({message.context_text})")
            if message.text:
                yield _format_blockquote(message.text)
            if message.role != "memo":
                previous_id = message.id

    def _iter_file_records(self, tenant: str, agent: str | None) -> Iterator[dict[str, str]]:
        """Yield a record per file. Only files that agents wrote include their text, since senders have the uploads."""
        written_paths = set(self._home.list_written_files(tenant))
        for path in sorted({*written_paths, *self._home.list_uploaded_files(tenant)}):
            file_agent, kind, name = self._home.parse_file_path(path)
            if agent not in (None, file_agent) or path.name.startswith("."):
                continue
            versions_directory = self._home.get_versions_directory(file_agent, tenant)
            is_previous_version = self._home.get_tenant_directory(path) == versions_directory
            version = "removed" if path.stem.startswith(REMOVED_VERSION_PREFIX) else f"version {path.stem}"
            record = {
                "name": f"wiki/{name}" if kind == "wiki" else name,
                "date": self._format_timestamp(path.stat().st_mtime),
                "version": version if is_previous_version else "current",
                "path": self._home.get_relative_path(path),
            }
            if path in written_paths:
                record["text"] = path.read_text("utf-8-sig", "replace")
            yield record

    def _iter_conversations(self, tenant: str, agent: str | None) -> Iterator[tuple[Conversation, str]]:
        """Yield each non-empty conversation with its title."""
        for conversation in self._store.conversations.list_for_tenant(tenant):
            if agent not in (None, conversation.agent):
                continue
            first_message = self._store.messages.get_first(conversation)
            if not first_message:
                continue
            title = self._store.summaries.get(conversation.id).title
            default_title = _build_default_title(conversation, first_message)
            yield conversation, f"{title} ({default_title})" if title else default_title

    def _iter_messages(self, conversation: Conversation) -> Iterator[StoredMessage]:
        messages = self._store.messages.iter_for_conversation(conversation)
        return (message for message in messages if not message.metadata.is_summary_copy)

    def _list_summaries(self, conversation: Conversation) -> list[str]:
        """Return the distinct non-empty summaries of the conversation, oldest first."""
        summaries = [segment.summary for segment in self._store.conversations.list_segments(conversation.id)]
        summaries.append(self._store.summaries.get(conversation.id).text)
        return list(dict.fromkeys(filter(None, summaries)))

    def _serialize_message(self, message: StoredMessage) -> dict[str, object]:
        required_fields: dict[str, object] = {
            "id": message.id,
            "parent": message.parent_id,
            "date": self._format_timestamp(message.created_at),
            "role": message.role,
            "speaker": _format_speaker(message),
            "text": message.text,
            "abandoned": bool(message.is_abandoned),
        }
        optional_fields = {
            "context": message.context_text,
            "source_id": message.source_id,
            "corrects": message.edited_message_id,
            "details": message.metadata.to_dict(),
        }
        return required_fields | {key: value for key, value in optional_fields.items() if value}

    def _format_timestamp(self, timestamp: float) -> str:
        return datetime.fromtimestamp(timestamp, self._timezone).isoformat(timespec="seconds")


def _build_default_title(conversation: Conversation, first_message: StoredMessage) -> str:
    origin_kind, _, source = (conversation.origin or "").partition(":")
    if origin_kind == "import":
        return f"Imported from Telegram: {first_message.metadata.imported_from or source}"
    if origin_kind == "notes":
        return f"Notes imported from {source}"
    if conversation.import_key:
        return f"Imported from {conversation.import_key.partition(':')[0]}"
    if origin_kind == "bus":
        return f"{conversation.agent}, asked by another agent"
    if conversation.main_conversation_id:
        return (
            f"Thread with {conversation.agent}, from #{conversation.branch_message_id} "
            f"of conversation {conversation.main_conversation_id}"
        )
    return f"With {conversation.agent}"


def _iter_annotations(message: StoredMessage, previous_id: int) -> Iterator[str]:
    """Yield the labels for the header of `message`, which is rendered after the message `previous_id`."""
    if message.role != "memo" and message.parent_id != previous_id:
        yield f"branches from #{message.parent_id}" if message.parent_id else "branches from the start"
    if message.is_abandoned:
        yield "abandoned"
    if message.edited_message_id:
        yield f"edit of #{message.edited_message_id}"
    for call in message.metadata.tool_calls:
        yield f"calls {call.name}"


def _format_speaker(message: StoredMessage) -> str:
    if message.role == "tool":
        return f"Result of {message.speaker or 'a tool'}"
    if message.metadata.described_message_id:
        return f"A model's description of a photo in #{message.metadata.described_message_id}"
    return message.speaker or SPEAKER_LABELS.get(message.role, message.agent)


def _format_blockquote(text: str) -> str:
    """Quote `text`, so that its headings and unclosed code fences do not affect the rest of the document."""
    return "\n" + "".join(f"> {line}\n" for line in text.splitlines())


def _collapse_whitespace(text: str) -> str:
    return " ".join(text.split())


def _open_json_array(fields: dict[str, object], array_key: str) -> str:
    """Return the start of a JSON object: `fields`, then `array_key` and the opening bracket of its array."""
    return json.dumps(fields | {array_key: []}, ensure_ascii=False).removesuffix("]}")
