"""Render anydoc's document model as Markdown, and parse that.

anydoc's own Markdown output is not used, because it escapes characters such as $ and leaves merged cells empty.
"""

from collections.abc import Iterable, Iterator
from dataclasses import replace
from itertools import groupby
from typing import Any

import anydoc

from knowledge.errors import ParseError
from knowledge.parsers.markdown import parse_markdown_text
from knowledge.parsers.office.package import build_omission_chunks
from knowledge.parsers.office.preprocessing import SLIDE_START_MARKER
from knowledge.parsers.superscripts import render_script_markers
from knowledge.parsers.table import Block, Grid

ROMAN_NUMERALS = dict(m=1000, cm=900, d=500, cd=400, c=100, xc=90, l=50, xl=40, x=10, ix=9, v=5, iv=4, i=1)  # noqa: C408
MAX_ALPHABETIC_LABEL_CHARS = 10
SOFT_HYPHEN = "\xad"


def parse_office_document(data: bytes, document_format: anydoc.Format | None = None) -> Iterator[Block]:
    try:
        document = anydoc.to_document(data, document_format)
    except anydoc.EncryptedError as error:
        raise ParseError("It is encrypted or copy-protected: save a copy that is not.") from error
    except anydoc.ResourceLimitError as error:
        raise ParseError("It is too large or too deeply nested to read: split it into smaller files.") from error
    text, *slides = render_script_markers(_MarkdownRenderer(document).render_document()).split(SLIDE_START_MARKER)
    yield from parse_markdown_text(text)
    for slide_number, slide in enumerate(slides, 1):
        location = f"slide {slide_number}"
        for block in parse_markdown_text(slide):
            yield Grid(block.rows, location) if isinstance(block, Grid) else replace(block, location=location)
    yield from build_omission_chunks(media_count=len(document.assets), embedded_file_count=0)


class _MarkdownRenderer:
    def __init__(self, document: anydoc.Document) -> None:
        self._document = document
        self._note_numbers = {note.id: number for number, note in enumerate(document.notes, 1)}

    def render_document(self) -> str:
        """Return the document's body, followed by its footnotes and endnotes."""
        body = self._render_blocks(self._document.blocks)
        notes = [
            f"[note {self._note_numbers[note.id]}] {self._render_blocks(note.blocks)}" for note in self._document.notes
        ]
        return "\n\n".join([body, *notes])

    def _render_blocks(self, blocks: Iterable[Any], separator: str = "\n\n") -> str:
        return separator.join(filter(str.strip, map(self._render_block, blocks)))

    def _render_block(self, block: Any) -> str:
        match block.kind:
            case "heading":
                return " ".join(["#" * block.level, *self._render_inlines(block.content).split()])
            case "paragraph":
                return self._render_inlines(block.content).strip()
            case "list":
                return "\n".join(self._render_list_items(block.list))
            case "table":
                return self._render_table(block.table)
            case "block_quote":
                return "> " + self._render_blocks(block.blocks).replace("\n", "\n> ")
            case "code_block":
                return f"```\n{block.text}\n```"
        return block.text or ""

    def _render_list_items(self, list_node: Any) -> Iterator[str]:
        for number, item in enumerate(list_node.items, list_node.start):
            label = item.marker_label or _format_list_label(list_node.marker, number)
            yield f"{label} " + self._render_blocks(item.blocks, "\n").replace("\n", "\n  ")

    def _render_table(self, table: Any) -> str:
        """Return a Markdown table in which a merged cell is repeated in each row that it spans.

        A layout table, a table that contains another table and a single column are rendered as consecutive blocks.
        """
        grid = table.grid
        blocks = [block for row in grid for slot in row if slot.cell for block in slot.cell.blocks]
        if table.kind == "layout" or any(block.kind == "table" for block in blocks):
            return self._render_blocks(blocks)
        text_rows = []
        for row in grid:
            texts = []
            for column_index, slot in enumerate(row):
                cell = slot.cell
                if not cell and slot.origin_col == column_index:
                    cell = grid[slot.origin_row][column_index].cell
                text = self._render_blocks(cell.blocks) if cell else ""
                texts.append(" ".join(text.split()).replace("|", "\\|"))
            text_rows.append(texts)
        column_count = max(map(len, text_rows), default=0)
        if column_count < 2:
            return self._render_blocks(blocks)
        header, *body = text_rows
        header += [""] * (column_count - len(header))
        delimiter_row = ["-"] * column_count
        return "\n".join(f"| {' | '.join(texts)} |" for texts in (header, delimiter_row, *body))

    def _render_inlines(self, inlines: Iterable[Any]) -> str:
        texts = []
        for is_strikethrough, run in groupby(inlines, key=lambda inline: bool(inline.style and inline.style.strike)):
            text = "".join(map(self._render_inline, run))
            texts.append(f"~~{text}~~" if is_strikethrough else text)
        return "".join(texts)

    def _render_inline(self, inline: Any) -> str:
        match inline.kind:
            case "link":
                text = self._render_inlines(inline.content)
                url = inline.target.value
                if inline.target.kind == "external" and url.removeprefix("mailto:").rstrip("/") not in text:
                    return f"{text} ({url})"
                return text
            case "image":
                return f"[picture: {' '.join(inline.alt.split())}]" if inline.alt else ""
            case "note_ref":
                return f"[note {self._note_numbers.get(inline.note_id, '')}]"
            case "checkbox":
                return "☒" if inline.checked else "☐"
            case "line_break":
                return "\n"
        return (inline.text or "").replace(SOFT_HYPHEN, "")


def _format_list_label(marker_style: str, number: int) -> str:
    """Return the label of list item `number`, such as "-", "3.", "c." or "III."."""
    if marker_style == "bullet":
        return "-"
    label = str(number)
    if marker_style.endswith("alpha") and number > 0:
        letter = chr(ord("a") + (number - 1) % 26)
        label = letter * min(MAX_ALPHABETIC_LABEL_CHARS, (number + 25) // 26)
    elif marker_style.endswith("roman") and 0 < number < 4000:
        label = ""
        for numeral, value in ROMAN_NUMERALS.items():
            repeat_count, number = divmod(number, value)
            label += numeral * repeat_count
    if marker_style.startswith("upper"):
        label = label.upper()
    return f"{label}."
