"""Importer for ChatGPT's data export. A conversation is a message tree whose active branch ends at `current_node`."""

import json
import re
from collections.abc import Iterator
from dataclasses import replace
from datetime import tzinfo
from typing import Any

from memory.importers.records import (
    ABANDONED_BRANCHES_DESCRIPTION,
    MALFORMED_DATA_ERRORS,
    MEDIA_DESCRIPTION,
    SKIPPED_INTERNAL_MESSAGE,
    SKIPPED_MALFORMED_MESSAGE,
    ImportedMessage,
    ImportRecord,
    SkippedItem,
    get_path_to_leaf,
    parse_timestamp,
)

PROGRAM = "ChatGPT"
# ChatGPT renders this markup as links and cards. The name of an entity is retained, because it is part of a sentence.
ENTITY_PATTERN = re.compile('\ue200entity\ue202\\["[^"]*", ?"([^"]*)"[^\ue201]*\ue201')
CITATION_PATTERN = re.compile(" ?\ue200[^\ue201]*\ue201|[\ue203\ue204\ue206]|【[\\d:]+†[^】]*】")


def read_conversation(conversation: dict[str, Any], timezone: tzinfo) -> Iterator[ImportRecord]:
    """Yield the messages of the active branch. Without a valid `current_node`, the newest message ends that branch."""
    nodes = conversation["mapping"]
    leaf_id = conversation.get("current_node")
    if leaf_id not in nodes:
        leaf_id = max(
            reversed(nodes), key=lambda node_id: (nodes[node_id].get("message") or {}).get("create_time") or 0
        )
    branch_ids = get_path_to_leaf(leaf_id, {node_id: node.get("parent") for node_id, node in nodes.items()})
    template = ImportedMessage(
        program=PROGRAM,
        chat_key=str(conversation.get("conversation_id") or conversation.get("id") or branch_ids[0]),
        title=str(conversation.get("title") or ""),
        source_id="",
        created_at=0,
        text="",
    )
    timestamp = conversation.get("create_time")
    for node_id in branch_ids:
        message = nodes[node_id].get("message")
        if not message:
            continue
        try:
            timestamp = message.get("create_time") or timestamp
            created_at = parse_timestamp(timestamp, timezone)
            yield from _parse_message(replace(template, source_id=node_id, created_at=created_at), message)
        except MALFORMED_DATA_ERRORS:
            yield SKIPPED_MALFORMED_MESSAGE
    abandoned_count = sum(bool(nodes[node_id].get("message")) for node_id in nodes.keys() - branch_ids)
    yield SkippedItem(ABANDONED_BRANCHES_DESCRIPTION, abandoned_count)


def _parse_message(template: ImportedMessage, message: dict[str, Any]) -> Iterator[ImportRecord]:
    role = message["author"]["role"]
    content = message["content"]
    metadata = message.get("metadata") or {}
    parts = (content.get("parts") or []) if content["content_type"] in ("text", "multimodal_text") else []
    text = _extract_text(message, parts)
    attachments = [f"file: {attachment.get('name')}" for attachment in metadata.get("attachments") or ()]
    if not attachments:
        attachments = ["photo" for part in parts if isinstance(part, dict) and "image" in part.get("content_type", "")]
    yield SkippedItem(MEDIA_DESCRIPTION, len(attachments))
    if content["content_type"] == "user_editable_context":
        yield SkippedItem("copies of your custom instructions")
    elif metadata.get("is_visually_hidden_from_conversation"):
        yield SKIPPED_INTERNAL_MESSAGE
    elif role == "user" and (text.strip() or attachments):
        attachment_text = "; ".join(attachments)
        if text:
            yield replace(template, text=text, context_text=attachment_text, is_from_owner=True)
        else:
            yield replace(template, text=f"[{attachment_text}]")
    elif role == "assistant" and text.strip():
        plain_text = CITATION_PATTERN.sub("", ENTITY_PATTERN.sub(r"\1", text))
        yield replace(template, role="assistant", speaker=PROGRAM, text=plain_text)
    else:
        yield SKIPPED_INTERNAL_MESSAGE


def _extract_text(message: dict[str, Any], parts: list[Any]) -> str:
    """Return the visible text of `message`. It is empty for a call of any tool other than the canvas."""
    part_texts = (part if isinstance(part, str) else (part or {}).get("text") for part in parts)
    text = "\n".join(filter(None, part_texts))
    recipient = message.get("recipient")
    if recipient == "canmore.create_textdoc":
        document: str = json.loads(text or message["content"]["text"])["content"]
        return document
    if recipient == "canmore.update_textdoc":
        # Without the updates, only the first version of a canvas would be imported.
        updates = json.loads(text or message["content"]["text"])["updates"]
        return "\n\n".join(map(_format_canvas_update, updates))
    return text if recipient in (None, "all") else ""


def _format_canvas_update(update: dict[str, Any]) -> str:
    """Describe a canvas update. Its pattern is an untrusted regular expression, which is quoted and never executed."""
    if update["pattern"] == ".*":
        return f"The canvas now reads:\n{update['replacement']}"
    return f"In the canvas, I replaced:\n{update['pattern']}\nwith:\n{update['replacement'] or '(nothing)'}"
