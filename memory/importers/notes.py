"""Splitting of another assistant's Markdown memory into notes that can be recalled and erased individually."""

import re
from collections.abc import Iterator
from typing import NamedTuple

from memory.importers.records import ImportedMessage, derive_source_id

FRONT_MATTER_PATTERN = re.compile(r"\A---\n.*?\n---\n", re.DOTALL)
ENTRY_PATTERN = re.compile(
    r"^```.*?^```|^#+ [^\n]*|\S.*?(?=\n(?:\s*\n|§|[-*+] |\d+\. |#+ |```|<!--)|\Z)", re.DOTALL | re.MULTILINE
)
BULLET_PATTERN = re.compile(r"\A(?:§\s*|[-*+](?:\s+|\Z)(?:\[[xX]\] )?)")
# These match unedited parts of the programs' templates: an empty checkbox, a field with a hint as its value, or advice.
PLACEHOLDER_PATTERN = re.compile(r"\[ \] [\w ]+|(?:[^:\n]{1,40}:)?\s*(?:_?\([^\n]*\)_?)?|[\W_]*|Prefer \.\.\.")
TEMPLATE_PREFIXES = (
    "Information about the user to help personalize",
    "*Edit this file to customize",
    "This file stores important information",
    "*This file is automatically updated",
    "_Learn about the person you're helping",
    "The more you know, the better you can help",
    "Store stable user preferences and profile facts",
    "Use one directive per entry",
    "```md\n<!-- observed: YYYY",
    "Begin each directive with an imperative",
    "Record the observation date and either",
    "When a preference changes, mark the old",
    "Keep stable communication style",
    "Save this file at the workspace root",
    "Replace the example below with a real directive",
    "[Agent workspace](",
)


class MarkdownEntry(NamedTuple):
    """A paragraph, list item or code block, with the heading of its section."""

    heading: str
    text: str
    is_current: bool  # This is false if a preceding comment marks the entry as superseded.


def parse_entries(markdown: str) -> Iterator[MarkdownEntry]:
    """Yield the entries of `markdown`, skipping its front matter and unedited template text."""
    heading = ""
    is_current = True
    for block in ENTRY_PATTERN.findall(FRONT_MATTER_PATTERN.sub("", markdown)):
        text = BULLET_PATTERN.sub("", block.strip())
        if text.startswith("<!--"):
            is_current = "status: superseded" not in text
            text = BULLET_PATTERN.sub("", text.partition("-->")[2].strip())
        if heading_match := re.fullmatch(r"(#+) (.*)", text):
            level = len(heading_match[1])
            heading = heading_match[2] if level > 1 else ""  # A level 1 heading is only the title of the file.
        elif not (PLACEHOLDER_PATTERN.fullmatch(text.replace("**", "")) or text.startswith(TEMPLATE_PREFIXES)):
            yield MarkdownEntry(heading, text, is_current)
            is_current = True


def read_notes(
    program: str, file_name: str, markdown: str, created_at: float, *, is_about_owner: bool = False
) -> Iterator[ImportedMessage]:
    """Yield one note per entry of `markdown`, prefixed with its heading unless it is a self-contained profile line."""
    for heading, text, is_current in parse_entries(markdown):
        if not text.startswith("```"):
            text = re.sub(r"\A\*\*(.+?)\*\*", r"\1", text)
        has_label = re.match(r"[^:\n]{1,40}: ", text)
        is_self_contained = is_about_owner and (has_label or heading in ("Directives", "Context"))
        if heading and not is_self_contained:
            text = f"{heading}: {text}"
        yield ImportedMessage(
            program=program,
            kind="note",
            chat_key=file_name,
            source_id=derive_source_id(file_name, text),
            created_at=created_at,
            text=text if is_current else f"No longer holds: {text}",
            speaker=f"{program}'s notes",
            context_text=file_name,
            is_about_owner=is_about_owner and is_current,
        )
