"""Checks that the documentation matches the code, and that its links resolve."""

import re
from pathlib import Path

import pytest

from agents.personas import Persona
from bot.commands.registry import COMMANDS, build_command_menu

REPOSITORY_ROOT = Path(__file__).parents[2]
DOCS_DIRECTORY = REPOSITORY_ROOT / "docs"
PAGE_PATHS = [*sorted(DOCS_DIRECTORY.glob("*.md")), REPOSITORY_ROOT / "README.md", REPOSITORY_ROOT / "CHANGELOG.md"]


def find_in_first_column(page_name, pattern):
    """Return the matches of `pattern` in the code cells of the first column of the page's tables."""
    cells = re.findall(r"^\| (`.*?`) \| ", (DOCS_DIRECTORY / page_name).read_text(), re.MULTILINE)
    return set(re.findall(pattern, " ".join(cells)))


def get_heading_anchors(page_path):
    headings = re.findall(r"^#+ (.*)", page_path.read_text(), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def test_docs_list_every_command_and_the_urgent_ones():
    command_names = {name for name, _ in build_command_menu()}
    assert find_in_first_column("commands.md", r"`/(\w+)") == command_names
    urgent_names = {name for name in command_names if COMMANDS[name].dispatch_mode != "sequential"}
    sentence = re.search(r"\n\n([^|]*?) answer at\s+once", (DOCS_DIRECTORY / "commands.md").read_text())[1]
    assert set(re.findall(r"`/(\w+)", sentence)) == urgent_names


async def test_docs_list_every_persona_key_and_tool(harness):
    request = await harness.run_turn("hello")
    tool_names = {tool["function"]["name"] for tool in request.body["tools"]}
    persona_keys = set(Persona.model_fields) - {"name", "prompt"}
    assert find_in_first_column("agents.md", r"`(\w+)`") == tool_names | persona_keys


@pytest.mark.parametrize("page_path", PAGE_PATHS, ids=lambda page_path: page_path.name)
def test_relative_links_resolve(page_path):
    prose = re.sub(r"`[^`\n]+`", "", page_path.read_text())
    for relative_path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", prose):
        target_path = page_path.parent / relative_path if relative_path else page_path
        assert target_path.is_file(), f"{relative_path} is not a file"
        if anchor:
            assert anchor in get_heading_anchors(target_path), f"{target_path.name} has no heading for #{anchor}"
