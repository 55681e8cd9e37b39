"""Renders Markdown as plain text with style spans.

The spans are sent as entities instead of using one of Telegram's parse modes, so no text needs escaping.
"""

import re
from collections import Counter
from dataclasses import dataclass
from itertools import chain, zip_longest

from markdown_it.tree import SyntaxTreeNode

from bot.channels.telegram.markdown_parser import ChatMarkdownParser

ENTITY_TYPES_BY_NODE_TYPE = {
    "strong": "bold",
    "em": "italic",
    "s": "strikethrough",
    "heading": "bold",
    "blockquote": "blockquote",
}
# Telegram supports neither a blockquote inside a blockquote nor code inside a link.
FORBIDDEN_ANCESTORS_BY_STYLE = {"blockquote": ("blockquote",), "code": ("link", "image")}
# Telegram rejects a whole message for one link entity whose URL it considers invalid, such as http://localhost.
LINK_URL_PATTERN = re.compile(
    r"https?://([a-z0-9-]+\.)+[a-z]{2,}(:[0-9]{1,4})?([/?#][!-~]{0,500})?", re.IGNORECASE | re.ASCII
)
CODE_LANGUAGE_PATTERN = re.compile(r"[\w+#.-]{1,30}")
LINE_BREAK_PATTERN = re.compile(r" *<br ?/?> *", re.IGNORECASE)
WINDOWS_PATH_PREFIX_PATTERN = re.compile(r"(?:\b[A-Z]:|\\\w[^\s\\]*)\Z")
WINDOWS_PATH_LOOKBEHIND_CHARS = 200
MAX_TABLE_WIDTH_COLUMNS = 34  # A longer line of monospace text wraps on a phone.
COLUMN_SEPARATOR = " | "


@dataclass(frozen=True)
class Span:
    """A styled range of text, with `start` and `end` counted in code points.

    Attributes:
        style: A Telegram entity type.
        attribute: The URL of a link, or the language of a code block.
    """

    style: str
    start: int
    end: int
    attribute: str = ""


@dataclass(frozen=True)
class StyledText:
    """Plain text and the spans that format it."""

    text: str
    spans: tuple[Span, ...] = ()


def render_markdown(markdown: str) -> StyledText:
    """Render `markdown`, or return it verbatim if the result would be blank or would lose a letter or a digit."""
    renderer = _Renderer()
    try:
        renderer.render_children(SyntaxTreeNode(ChatMarkdownParser().parse(markdown)), "\n\n")
    except RecursionError:  # A run of hundreds of asterisks nests emphasis beyond the recursion limit.
        return StyledText(markdown)
    preserved_text = renderer.text + renderer.replaced_source + "".join(span.attribute for span in renderer.spans)
    dropped_characters = Counter(markdown) - Counter(preserved_text)
    if not renderer.text.strip() or any(character.isalnum() for character in dropped_characters):
        return StyledText(markdown)
    return StyledText(renderer.text, tuple(sorted(renderer.spans, key=lambda span: (span.start, -span.end))))


class _Renderer:
    """Accumulates text and spans while traversing a syntax tree.

    Attributes:
        replaced_source: The source of formulas and <br> tags. They are deliberately rendered as other characters, so
            they must not count as dropped text.
    """

    def __init__(self, *, allow_links: bool = True) -> None:
        self.text = ""
        self.spans: list[Span] = []
        self.replaced_source = ""
        self._allow_links = allow_links
        self._indent = ""

    def render_children(self, parent: SyntaxTreeNode, separator: str = "") -> None:
        for index, node in enumerate(parent.children):
            if index:
                self.text += separator
            self._render_node(node)

    def _render_node(self, node: SyntaxTreeNode) -> None:
        match node.type:
            case "text" if _has_ancestor(node, "table"):
                self.text += LINE_BREAK_PATTERN.sub("\n", node.content)
                self.replaced_source += "".join(LINE_BREAK_PATTERN.findall(node.content))
            case "text":
                self.text += node.content
            case "text_special":
                self._render_escape(node)
            case "formula":
                self.text += node.content
                self.replaced_source += node.markup
            case "code_inline":
                start = len(self.text)
                self.text += node.content
                self._add_span("code", node, start)
            case "softbreak" | "hardbreak":
                self.text += "\n" + self._indent
            case "fence" | "code_block":
                self._render_code_block(node)
            case "table":
                self._render_table(node)
            case "hr":
                self.text += "———"
            case "link" | "image":
                self._render_link(node)
            case "bullet_list" | "ordered_list":
                self.render_children(node, "\n" + self._indent)
            case "list_item":
                self._render_list_item(node)
            case _:
                self._render_container(node)

    def _render_escape(self, node: SyntaxTreeNode) -> None:
        r"""Drop a backslash that escapes markup, but keep those of \(x\), \\server and C:\logs\*.txt."""
        preceding_text = self.text[-WINDOWS_PATH_LOOKBEHIND_CHARS:]
        is_escape = node.content in "*_`~|#$" and not WINDOWS_PATH_PREFIX_PATTERN.search(preceding_text)
        self.text += node.content if is_escape else node.markup

    def _render_container(self, node: SyntaxTreeNode) -> None:
        start = len(self.text)
        self.render_children(node, "\n\n" if node.type == "blockquote" else "")
        if node.type in ("em", "strong") and _has_literal_delimiters(node, self.text[start:]):
            self.text = self.text[:start] + node.markup + self.text[start:] + node.markup
        elif node.type in ENTITY_TYPES_BY_NODE_TYPE:
            self._add_span(ENTITY_TYPES_BY_NODE_TYPE[node.type], node, start)

    def _render_list_item(self, item: SyntaxTreeNode) -> None:
        outer_indent = self._indent
        self.text += f"{item.info}{item.markup} " if item.info or _is_marker_an_operator(item) else "• "
        self._indent += "    "
        self.render_children(item, "\n" + self._indent)
        self._indent = outer_indent

    def _render_code_block(self, node: SyntaxTreeNode) -> None:
        self._remove_trailing_indent()
        start = len(self.text)
        info_string = node.info.strip()
        language = info_string if CODE_LANGUAGE_PATTERN.fullmatch(info_string) else ""
        if info_string != language:
            self.text += f"{info_string}\n"
        self.text += node.content.removesuffix("\n")
        self._add_span("pre", node, start, language)

    def _render_table(self, table: SyntaxTreeNode) -> None:
        """Render `table` as a monospace grid if that fits a phone screen, and otherwise as one record for each row."""
        self._remove_trailing_indent()
        start = len(self.text)
        rows = [row.children for section in table.children for row in section.children]
        cell_texts = [[self._render_plain_cell(cell) for cell in row] for row in rows]
        grid = _format_grid(cell_texts)
        if grid is not None:
            self.text += grid
            self._add_span("pre", table, start)
            return
        header_row, *body_rows = rows
        if not body_rows:
            self._render_record([""] * len(header_row), header_row)
        for index, row in enumerate(body_rows):
            if index:
                self.text += "\n\n"
            self._render_record(cell_texts[0], row)

    def _render_record(self, headers: list[str], row: list[SyntaxTreeNode]) -> None:
        """Render `row` as one "header: value" line for each cell, with the first line in bold."""
        for index, (header, cell) in enumerate(zip(headers, row, strict=True)):
            start = len(self.text)
            if index:
                self.text += "\n"
            if header:
                self.text += f"{header}: "
            self.render_children(cell)
            if not index:
                self._add_span("bold", cell, start)

    def _render_plain_cell(self, cell: SyntaxTreeNode) -> str:
        renderer = _Renderer(allow_links=False)
        renderer.render_children(cell)
        self.replaced_source += renderer.replaced_source
        return renderer.text

    def _remove_trailing_indent(self) -> None:
        if self.text.endswith("\n" + self._indent):
            self.text = self.text.rstrip(" ")

    def _render_link(self, node: SyntaxTreeNode) -> None:
        """Render a link or an image as a link span where possible, and otherwise as its label followed by its URL."""
        start = len(self.text)
        url = str(node.attrs.get("href", node.attrs.get("src", "")))
        self.render_children(node)
        label = self.text[start:]
        is_link_allowed = self._allow_links and not _has_ancestor(node, "link", "image")
        if is_link_allowed and label.strip() and LINK_URL_PATTERN.fullmatch(url):
            self._add_span("text_link", node, start, url)
        elif url not in ("", label):
            self.text += f" ({url})" if label else url
        if title := node.attrs.get("title"):
            self.text += f" ({title})"

    def _add_span(self, style: str, node: SyntaxTreeNode, start: int, attribute: str = "") -> None:
        """Style the text from `start` to the current end, unless it is empty or Telegram forbids the nesting."""
        forbidden_ancestors = FORBIDDEN_ANCESTORS_BY_STYLE.get(style, ())
        if len(self.text) > start and not _has_ancestor(node, *forbidden_ancestors):
            self.spans.append(Span(style, start, len(self.text), attribute))


def _has_ancestor(node: SyntaxTreeNode, *node_types: str) -> bool:
    return node.parent is not None and (node.parent.type in node_types or _has_ancestor(node.parent, *node_types))


def _has_literal_delimiters(emphasis: SyntaxTreeNode, text: str) -> bool:
    """Return whether the delimiters around `text` are part of an identifier (__init__) or a glob (**/build/**)."""
    if not all(child.type == "text" for child in emphasis.children):
        return False
    if emphasis.markup == "__":
        return text.isidentifier()
    return text.startswith("/") and text.endswith("/")


def _is_marker_an_operator(item: SyntaxTreeNode) -> bool:
    """Return whether the list marker is an operator, as in the lines "- 3" and "+ 4" of a vertical calculation."""
    first_text = next((node.content for node in item.walk() if node.type == "inline"), "")
    has_result_line = any(node.type == "inline" and "\n=" in node.content for node in item.siblings[-1].walk())
    starts_with_operand = bool(re.match(r"[\d($]", first_text))
    return item.markup == "+" or (starts_with_operand and (len(item.siblings) == 1 or has_result_line))


def _format_grid(rows: list[list[str]]) -> str | None:
    """Return `rows` in aligned columns, or None if they are wider than `MAX_TABLE_WIDTH_COLUMNS`.

    Widths are display columns, of which a CJK character or an emoji takes two.
    """
    from wcwidth import ljust, width

    lines_by_row = [list(zip_longest(*(cell.split("\n") for cell in row), fillvalue="")) for row in rows]
    lines = list(chain.from_iterable(lines_by_row))
    column_widths = [max(map(width, column)) for column in zip(*lines, strict=True)]
    if sum(column_widths) + len(COLUMN_SEPARATOR) * (len(column_widths) - 1) > MAX_TABLE_WIDTH_COLUMNS:
        return None
    header_line_count = len(lines_by_row[0])
    lines.insert(header_line_count, tuple("-" * column_width for column_width in column_widths))
    return "\n".join(COLUMN_SEPARATOR.join(map(ljust, line, column_widths, strict=False)).rstrip() for line in lines)
