"""Split Markdown into blocks at its headings and tables. HTML and office documents are converted to Markdown first."""

import re
from collections.abc import Iterator
from pathlib import Path

from markdown_it import MarkdownIt

from knowledge.parsers.table import Block, Grid
from knowledge.parsers.text import decode_text
from knowledge.search.chunk import Chunk


def parse_markdown(path: Path) -> Iterator[Block]:
    markdown = yield from decode_text(path.read_bytes())
    yield from parse_markdown_text(markdown)


def parse_markdown_text(markdown: str) -> Iterator[Block]:
    """Yield a chunk for each section and a grid for each table. The location of each is its heading path."""
    lines = markdown.split("\n")
    headings: dict[str, str] = {}  # The headings that enclose the current line, keyed by tag ("h1" to "h6").
    section_start = 0
    has_body = False
    tokens = MarkdownIt().enable("table").disable("inline").parse(markdown)
    for token_index, token in enumerate(tokens):
        if token.level or not token.map:
            continue
        token_start, token_end = token.map
        is_front_matter = token_start == 1 and lines[0] == "---"
        is_heading = token.type == "heading_open" and not is_front_matter
        if not is_heading and token.type != "table_open":
            has_body = True
            continue
        location = " > ".join(headings.values())
        if has_body or not is_heading:  # A heading without a body is merged into the next section.
            yield Chunk("\n".join(lines[section_start:token_start]), location)
            section_start = token_start
            has_body = False
        if is_heading:
            headings = {tag: title for tag, title in headings.items() if tag < token.tag}
            headings[token.tag] = tokens[token_index + 1].content.strip("*_ ")
        else:
            header, _, *body = lines[token_start:token_end]
            yield Grid(map(_split_table_row, [header, *body]), location)
            section_start = token_end
    yield Chunk("\n".join(lines[section_start:]), " > ".join(headings.values()))


def _split_table_row(line: str) -> list[str]:
    """Split a source line into cells. The tokens are not used, because markdown-it drops cells without a header."""
    cells = re.split(r"(?<!\\)\|", line.strip().removeprefix("|"))
    return [cell.replace("\\|", "|") for cell in cells]
