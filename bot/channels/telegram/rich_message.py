"""Converts a rich message to Markdown. Telegram delivers a formatted paste as a tree of blocks without plain text."""

from collections.abc import Mapping
from typing import Any

MARKDOWN_DELIMITERS = {"code": "`", "strikethrough": "~~", "bold": "**", "italic": "*"}
MEDIA_BLOCK_TYPES = ("animation", "audio", "photo", "video", "voice_note")
MAX_HEADING_LEVEL = 6
MAX_COLSPAN = 50


def convert_blocks_to_markdown(blocks: Any) -> str:
    return "\n\n".join(filter(None, map(_render_block, blocks or ())))


def _render_block(block: Mapping[str, Any]) -> str:
    """Render one block. A block of an unknown type keeps its text and its nested blocks."""
    block_type = block.get("type")
    text = _render_inline(block.get("text"))
    nested_text = convert_blocks_to_markdown(block.get("blocks"))
    match block_type:
        case "heading":
            level = min(block.get("size", 1), MAX_HEADING_LEVEL)
            text = f"{'#' * level} {text}"
        case "pre":
            text = f"```{block.get('language', '')}\n{text}\n```"
        case "divider":
            text = "---"
        case "mathematical_expression":
            text = f"$${block.get('expression', '')}$$"
        case "list":
            text = "\n".join(map(_render_list_item, block.get("items", ())))
        case "table":
            text = "\n".join(map(_render_table_row, block.get("cells", ())))
        case "blockquote" | "pullquote":
            text = "> " + (text or nested_text).replace("\n", "\n> ")
            nested_text = ""
        case "map":
            text = "[a map: latitude {latitude}, longitude {longitude}]".format_map(block["location"])
        case _ if block_type in MEDIA_BLOCK_TYPES:
            text = f"[{block_type.replace('_', ' ')}, which cannot be seen here]"
    summary = _render_inline(block.get("summary"))
    caption = _render_inline(block.get("caption"))
    credit = _render_inline(block.get("credit"))
    return "\n".join(filter(None, [summary, text, nested_text, caption, credit]))


def _render_list_item(item: Mapping[str, Any]) -> str:
    marker = item.get("label") or "-"
    checkbox = ""
    if item.get("has_checkbox"):
        checkbox = "[x] " if item.get("is_checked") else "[ ] "
    body = convert_blocks_to_markdown(item.get("blocks")).replace("\n", "\n  ")
    return f"{marker} {checkbox}{body}"


def _render_table_row(cells: Any) -> str:
    line = "|"
    for cell in cells:
        text = " ".join(_render_inline(cell.get("text")).split()).replace("|", "\\|")
        colspan = min(cell.get("colspan", 1), MAX_COLSPAN)
        line += f" {text} " + "|" * colspan
    return line


def _render_inline(node: Any) -> str:
    """Render rich text, which is a string, a formatted node, a list of those, or None."""
    if isinstance(node, str):
        return node
    if not isinstance(node, Mapping):
        return "".join(map(_render_inline, node or ()))
    node_type = node.get("type")
    text = _render_inline(node.get("text"))
    match node_type:
        case "url" if node.get("url") != text:
            return f"[{text}]({node.get('url')})"
        case "mathematical_expression":
            return f"${node.get('expression', '')}$"
        case "superscript":
            return f"^({text})"
        case "subscript":
            return f"_({text})"
    delimiter = MARKDOWN_DELIMITERS.get(node_type or "", "")
    credit = _render_inline(node.get("credit"))
    return " ".join(filter(None, [f"{delimiter}{text}{delimiter}", node.get("alternative_text"), credit]))
