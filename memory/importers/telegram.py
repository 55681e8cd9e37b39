"""Streaming importer for Telegram Desktop's result.json, which holds one chat or all chats of an account."""

from collections.abc import Iterator
from datetime import tzinfo
from typing import Any

import ijson

from memory.importers.json_stream import JsonStream
from memory.importers.records import (
    MALFORMED_DATA_ERRORS,
    MEDIA_DESCRIPTION,
    SKIPPED_MALFORMED_MESSAGE,
    ImportedMessage,
    ImportRecord,
    SkippedItem,
    parse_timestamp,
)

PROGRAM = "Telegram"
# These are the ijson prefixes of a single exported chat, an account's chats, and the chats that the account has left.
CHAT_PREFIXES = ("", "chats.list.item.", "left_chats.list.item.")
CHAT_HEADER_FIELDS = ("id", "name", "type")
HEADER_FIELD_BY_PREFIX = {prefix + field: field for prefix in CHAT_PREFIXES for field in CHAT_HEADER_FIELDS}
MESSAGE_LIST_PREFIXES = {prefix + "messages" for prefix in CHAT_PREFIXES}
SERVICE_FIELDS = ("title", "new_title", "members")
MEDIA_FIELDS = ("sticker_emoji", "performer", "title", "file_name", "place_name", "address")

type JsonEvents = Iterator[tuple[str, str, Any]]  # These are the (prefix, event, value) tuples of `ijson.parse`.


def read_chats(stream: JsonStream, lookahead_stream: JsonStream, timezone: tzinfo) -> Iterator[ImportRecord]:
    """Yield the messages of every chat in `stream`.

    `lookahead_stream` is a second stream of the same file. It is parsed only if a chat's header fields may follow its
    messages.
    """
    complete_headers = _iter_complete_headers(ijson.parse(lookahead_stream))
    for chat_index, header, messages in _iter_chats(ijson.parse(stream)):
        if not _is_header_complete(header):
            header = next(candidate for index, candidate in complete_headers if index == chat_index)
        if not header:
            continue
        for message in messages:
            yield _parse_message(header, message, timezone)
            if isinstance(message, dict) and ("photo" in message or "file" in message):
                yield SkippedItem(MEDIA_DESCRIPTION)


def _is_header_complete(header: dict[str, Any]) -> bool:
    if header.get("type") == "saved_messages":  # This chat has no name.
        return "id" in header
    return len(header) == len(CHAT_HEADER_FIELDS)


def _iter_chats(events: JsonEvents) -> Iterator[tuple[int, dict[str, Any], Iterator[Any]]]:
    """Yield the index, header and messages of each chat.

    The header has the fields that precede the messages. It is updated in place as later fields are parsed.
    """
    header: dict[str, Any] = {}
    chat_index = 0
    for prefix, event, value in events:
        if prefix in HEADER_FIELD_BY_PREFIX:
            header[HEADER_FIELD_BY_PREFIX[prefix]] = value
        elif event == "start_map" and f"{prefix}." in CHAT_PREFIXES:
            header = {}
        elif event == "start_array" and prefix in MESSAGE_LIST_PREFIXES:
            yield chat_index, header, _iter_array_items(events, prefix)
            chat_index += 1


def _iter_complete_headers(events: JsonEvents) -> Iterator[tuple[int, dict[str, Any]]]:
    """Yield the index and header of each chat, delayed by one chat so that all fields of the header are parsed."""
    previous = None
    for chat_index, header, _ in _iter_chats(events):
        if previous:
            yield previous
        previous = (chat_index, header)
    if previous:
        yield previous


def _iter_array_items(events: JsonEvents, array_prefix: str) -> Iterator[Any]:
    """Consume `events` up to the end of the array at `array_prefix`, and yield each of its items."""
    item_prefix = f"{array_prefix}.item"
    builder = ijson.ObjectBuilder()
    for prefix, event, value in events:
        if prefix == array_prefix:
            return
        builder.event(event, value)
        if prefix == item_prefix and event not in ("start_map", "start_array", "map_key"):
            yield builder.value
            builder = ijson.ObjectBuilder()


def _parse_message(header: dict[str, Any], message: Any, timezone: tzinfo) -> ImportRecord:
    chat_name = str(header.get("name") or str(header.get("type", "")).replace("_", " "))
    try:
        text = _flatten_text(message.get("text") or "") or "\n".join(_iter_paragraphs(message.get("rich_message")))
        attachment_text = _describe_attachment(message)
        is_forwarded = "forwarded_from" in message
        context_parts = []
        if is_forwarded:
            context_parts.append(f"forwarded from {message['forwarded_from'] or 'someone'}")
        if not text.strip():
            text = f"[{attachment_text or 'a message that the export leaves out'}]"
        elif attachment_text:
            context_parts.append(attachment_text)
        author = "" if is_forwarded or "via_bot" in message else str(message.get("from_id", ""))
        # The id of a private chat is the id of the other party.
        is_outgoing = header.get("type") in ("personal_chat", "bot_chat") and author != f"user{header.get('id')}"
        return ImportedMessage(
            program=PROGRAM,
            kind="chat",
            chat_key=str(header.get("id", chat_name)),
            title=chat_name,
            source_id=str(message["id"]),
            # Older exports have only `date`, which is in the local time of the exporting machine.
            created_at=parse_timestamp(message.get("date_unixtime") or message["date"], timezone),
            edited_at=parse_timestamp(message.get("edited_unixtime") or message.get("edited") or 0, timezone),
            text=text,
            speaker=str(message.get("from") or message.get("actor") or message.get("from_id") or ""),
            context_text="; ".join(context_parts),
            author=author,
            is_from_owner=bool(author) and (is_outgoing or header.get("type") == "saved_messages"),
        )
    except MALFORMED_DATA_ERRORS:
        return SKIPPED_MALFORMED_MESSAGE


def _flatten_text(node: Any) -> str:
    """Convert a string, a text entity or a list of them to plain text. A link is followed by its URL."""
    if isinstance(node, str):
        return node
    if isinstance(node, list):
        return "".join(map(_flatten_text, node))
    text = _flatten_text(node.get("text", ""))
    return f"{text} ({node['href']})" if node.get("href") else text


def _iter_paragraphs(node: Any) -> Iterator[str]:
    """Yield the texts of a rich message, which is a tree of headings, lists and tables."""
    if isinstance(node, dict) and "text" in node:
        yield _flatten_text(node)
    elif isinstance(node, dict | list):
        children = node.values() if isinstance(node, dict) else node
        for child in children:
            yield from filter(None, _iter_paragraphs(child))


def _describe_attachment(message: dict[str, Any]) -> str:
    """Describe the service action, poll, checklist, contact, location or media of `message`, or return ""."""
    if "action" in message:
        return _format_description(message["action"], [message.get(field) for field in SERVICE_FIELDS])
    for kind, title_field in (("poll", "question"), ("todo_list", "title")):
        if content := message.get(kind):
            nodes = (content[title_field], *content.get("answers", ()))
            return _format_description(kind, [_flatten_text(node) for node in nodes])
    if contact := message.get("contact_information"):
        return _format_description("contact", list(contact.values()))
    media_values = [message.get(field) for field in MEDIA_FIELDS]
    if location := message.get("location_information"):
        return _format_description("location", [*media_values, *location.values()])
    kind = message.get("media_type") or next((field for field in ("photo", "file") if field in message), "")
    return _format_description(kind, media_values) if kind else ""


def _format_description(kind: str, values: list[Any]) -> str:
    """Format as "kind: value, value", flattening lists and omitting empty values."""
    items = (item for value in values for item in (value if isinstance(value, list) else [value]))
    details = ", ".join(str(item) for item in items if item not in (None, ""))
    label = kind.replace("_", " ")
    return f"{label}: {details}" if details else label
