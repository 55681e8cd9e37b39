"""Importer for the conversations, projects and memories in Claude's data export."""

import re
from collections.abc import Iterator
from dataclasses import replace
from datetime import tzinfo
from typing import Any

from memory.importers.notes import parse_entries, read_notes
from memory.importers.records import (
    ABANDONED_BRANCHES_DESCRIPTION,
    MALFORMED_DATA_ERRORS,
    MEDIA_DESCRIPTION,
    SKIPPED_INTERNAL_MESSAGE,
    SKIPPED_MALFORMED_MESSAGE,
    ImportedMessage,
    ImportRecord,
    SkippedItem,
    derive_source_id,
    get_path_to_leaf,
    parse_timestamp,
)
from memory.summary_text import SENTENCE_END_PATTERN

PROGRAM = "Claude"
PROFILE_HEADINGS = ("Work context", "Personal context")  # These sections of Claude's memory hold long-term facts.
BOLD_HEADING_PATTERN = re.compile(r"^\*\*?([^*\n]{1,60})\*\*?$", re.MULTILINE)


def read_conversation(conversation: dict[str, Any], timezone: tzinfo) -> Iterator[ImportRecord]:
    """Yield the messages of a conversation. If they have parent links, yield only the branch of the last message."""
    messages = conversation["chat_messages"]
    if messages and all(isinstance(message, dict) and message.get("parent_message_uuid") for message in messages[1:]):
        messages_by_id = {message["uuid"]: message for message in messages}
        parent_ids = {message_id: message.get("parent_message_uuid") for message_id, message in messages_by_id.items()}
        branch_ids = get_path_to_leaf(messages[-1]["uuid"], parent_ids)
        if len(branch_ids) > 1:  # Otherwise the parent ids do not refer to messages in the export.
            yield SkippedItem(ABANDONED_BRANCHES_DESCRIPTION, len(messages) - len(branch_ids))
            messages = [messages_by_id[message_id] for message_id in branch_ids]
    template = ImportedMessage(
        program=PROGRAM,
        chat_key=str(conversation["uuid"]),
        title=str(conversation.get("name") or ""),
        source_id="",
        created_at=0,
        text="",
    )
    for message in messages:
        try:
            created_at = parse_timestamp(message.get("created_at") or conversation["created_at"], timezone)
            yield from _parse_message(replace(template, source_id=str(message["uuid"]), created_at=created_at), message)
        except MALFORMED_DATA_ERRORS:
            yield SKIPPED_MALFORMED_MESSAGE


def read_memories(memories: dict[str, Any], created_at: float) -> Iterator[ImportRecord]:
    """Yield Claude's memories as notes. The profile sections of the main memory become one note per sentence."""
    texts = [memories.get("conversations_memory"), *(memories.get("project_memories") or {}).values()]
    texts += [memory_file.get("content") for memory_file in memories.get("memory_files") or ()]
    for index, text in enumerate(texts):
        for entry in parse_entries(BOLD_HEADING_PATTERN.sub(r"## \1", text or "")):
            is_about_owner = index == 0 and entry.heading in PROFILE_HEADINGS
            if is_about_owner:
                markdown = "\n\n".join(SENTENCE_END_PATTERN.split(entry.text))
            else:
                markdown = f"## {entry.heading}\n{entry.text}"
            markdown = markdown.removeprefix("## \n")  # An entry without a heading has this prefix.
            yield from read_notes(PROGRAM, "memories.json", markdown, created_at, is_about_owner=is_about_owner)


def read_project(project: dict[str, Any], created_at: float) -> Iterator[ImportRecord]:
    """Yield the description, the instructions and each document of a project as notes."""
    if project.get("is_starter_project"):
        return
    sections = [("description", project.get("description")), ("instructions", project.get("prompt_template"))]
    sections += [(document.get("filename"), document.get("content")) for document in project.get("docs") or ()]
    for section_name, text in sections:
        if text:
            label = f"Project {project.get('name')}, {section_name}"
            yield ImportedMessage(
                program=PROGRAM,
                kind="note",
                chat_key="projects.json",
                source_id=derive_source_id(label, text),
                created_at=created_at,
                text=f"{label}:\n{text}",
                speaker=f"{PROGRAM}'s notes",
                context_text="projects.json",
            )


def _parse_message(template: ImportedMessage, message: dict[str, Any]) -> Iterator[ImportRecord]:
    # The "text" field has a placeholder for every tool call, so it is used only in older exports, which have no blocks.
    block_texts = [_extract_block_text(block) for block in message.get("content") or ()] or [message.get("text") or ""]
    text = "\n\n".join(filter(None, block_texts))
    yield replace(SKIPPED_INTERNAL_MESSAGE, count=block_texts.count(None))
    if message["sender"] == "assistant":
        if text.strip():
            yield replace(template, role="assistant", speaker=PROGRAM, text=text)
        return
    attachments = [attachment for attachment in message.get("attachments") or () if attachment.get("extracted_content")]
    for index, attachment in enumerate(attachments):
        yield replace(
            template,
            source_id=f"{template.source_id}/{index}",
            text=str(attachment["extracted_content"]),
            context_text=f"file: {attachment.get('file_name') or 'pasted text'}",
            is_attachment=True,
        )
    extracted_names = {attachment.get("file_name") for attachment in attachments}
    file_names = [file.get("file_name") for file in message.get("files") or ()]
    file_labels = [f"file: {name}" for name in file_names if name not in extracted_names]
    yield SkippedItem(MEDIA_DESCRIPTION, len(file_labels))
    if text.strip() or file_labels:
        attachment_text = "; ".join(file_labels)
        if text:
            yield replace(template, text=text, context_text=attachment_text, is_from_owner=True)
        else:
            yield replace(template, text=f"[{attachment_text}]")


def _extract_block_text(block: dict[str, Any]) -> str | None:
    """Return the visible text of a content block, or None for a block that Claude's interface collapses."""
    if block["type"] == "tool_use" and block.get("name") in ("artifacts", "create_file", "str_replace"):
        arguments = block.get("input") or {}
        name = arguments.get("title") or arguments.get("path") or arguments.get("id")
        if arguments.get("old_str"):  # Without the edits, only the first version of an artifact would be imported.
            return f"In {name}, I replaced:\n{arguments['old_str']}\nwith:\n{arguments.get('new_str') or '(nothing)'}"
        content = arguments.get("content") or arguments.get("file_text")
        if not content:
            return None
        return f"{name}:\n{content}" if name else content
    return str(block.get("text") or "") if block["type"] in ("text", "voice_note") else None
