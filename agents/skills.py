"""Discovery of skills, which are directories with a SKILL.md. The model reads a listed skill when it needs it."""

import os
import re
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path
from textwrap import shorten
from typing import Any

from frontmatter.default_handlers import YAMLHandler

from agents.prompts.system import format_omitted_skills_line, format_skills_section
from agents.prompts.tokens import approximate_tokens
from knowledge.documents.filesystem import IGNORED_NAME_PATTERN, get_stat_signature
from memory.home import Home, read_editable_file
from runtime.encodings import replace_lone_surrogates
from runtime.errors import ActionableError, ConfigurationError

SKILLS_PREFIX = "skills/"  # The paths of skill files start with this in prompts and tool calls.
SKILL_FILE_NAME = "SKILL.md"
MAX_DIRECTORY_DEPTH = 3
DESCRIPTION_CHAR_LIMITS = (1024, 400, 200, 100, 0)  # A listing uses the first limit with which all skills fit.
FRONT_MATTER_PATTERN = re.compile(r"---[ \t]*\n(.*?)^---[ \t]*$(.*)", re.DOTALL | re.MULTILINE)


@dataclass(frozen=True)
class Skill:
    directory: Path
    description: str = ""
    is_listed: bool = False
    error_message: str = ""  # If it is not empty, the skill cannot be used.

    @property
    def prefix(self) -> str:
        return f"{SKILLS_PREFIX}{replace_lone_surrogates(self.directory.name)}/"

    def format_listing_line(self, max_description_chars: int) -> str:
        line = f"- {self.prefix}{SKILL_FILE_NAME}"
        if not max_description_chars:
            return line
        ellipsis = "…" if len(self.description) > max_description_chars else ""
        return f"{line}: {self.description[:max_description_chars]}{ellipsis}"


class SkillRegistry:
    """Scans the skill directories on every call, so that a new or edited skill needs no restart."""

    def __init__(self, home: Home) -> None:
        self._home = home

    def list_directories(self, agent: str) -> list[tuple[str, Path]]:
        """Return the path prefix and the directory of every skill that `agent` can use."""
        return [(skill.prefix, skill.directory) for skill in self._list_valid_skills(agent)]

    def render_listing(self, agent: str, max_tokens: int) -> str:
        """Return the skills section of the system prompt, whose list takes about `max_tokens` at most.

        Descriptions are truncated before any skill is omitted.
        """
        skills = [skill for skill in self._list_valid_skills(agent) if skill.is_listed]
        if not skills:
            return ""
        for max_description_chars in DESCRIPTION_CHAR_LIMITS:
            lines = [skill.format_listing_line(max_description_chars) for skill in skills]
            excess_tokens = sum(map(approximate_tokens, lines)) - max_tokens
            if excess_tokens <= 0:
                break
        while excess_tokens > 0 and lines:
            excess_tokens -= approximate_tokens(lines.pop())
        if omitted_count := len(skills) - len(lines):
            lines.append(format_omitted_skills_line(omitted_count=omitted_count))
        return format_skills_section(skill_list="\n".join(lines))

    def list_errors(self) -> list[str]:
        """Return the error message of every invalid skill, shared or agent-specific."""
        agent_roots = map(self._home.get_skills_directory, self._home.list_agent_names())
        return [
            replace_lone_surrogates(skill.error_message)
            for root in (self._home.get_skills_directory(), *agent_roots)
            for skill in _discover_skills(root)
            if skill.error_message
        ]

    def _list_valid_skills(self, agent: str) -> list[Skill]:
        """Return the agent's own skills, then the shared skills that none of those shadows by name."""
        skills_by_prefix: dict[str, Skill] = {}
        for root in (self._home.get_skills_directory(agent), self._home.get_skills_directory()):
            for skill in _discover_skills(root):
                if not skill.error_message:
                    skills_by_prefix.setdefault(skill.prefix.casefold(), skill)
        return list(skills_by_prefix.values())


def _discover_skills(directory: Path, depth: int = 0) -> Iterator[Skill]:
    """Yield the valid and invalid skills under `directory`.

    The search is recursive, because collections and extracted archives nest their skills. It follows symbolic links to
    directories, because installers create them.
    """
    try:
        entries = [entry for entry in os.scandir(directory) if not IGNORED_NAME_PATTERN.fullmatch(entry.name)]
        entries.sort(key=lambda entry: entry.name)
        subdirectories = [Path(entry.path) for entry in entries if entry.is_dir() and entry.name != "__MACOSX"]
    except FileNotFoundError, NotADirectoryError:
        return
    except OSError as error:
        yield Skill(directory, error_message=f"{directory} cannot be read ({error.strerror}): check its permissions.")
        return
    skill_paths = (Path(entry.path) for entry in entries if entry.name.casefold() == SKILL_FILE_NAME.casefold())
    if skill_path := next(skill_paths, None):
        if depth:
            yield _load_skill(skill_path, get_stat_signature(skill_path))
            return
        error_message = f"{skill_path} needs a directory of its own: move it to {directory / 'NAME'}."
        yield Skill(directory, error_message=error_message)
    if depth >= MAX_DIRECTORY_DEPTH:
        return
    for subdirectory in subdirectories:
        skills = list(_discover_skills(subdirectory, depth + 1))
        if skills or depth:
            yield from skills
        else:
            error_message = f"{subdirectory} is not a skill: put a file called {SKILL_FILE_NAME} in it."
            yield Skill(subdirectory, error_message=error_message)


@lru_cache(maxsize=1024)
def _load_skill(path: Path, _stat_signature: str) -> Skill:
    """Load a SKILL.md. `_stat_signature` is part of the cache key, so that an edited file is read again."""
    try:
        if path.is_symlink() or not path.is_file():
            raise ConfigurationError(
                f"{path} is not a plain file: copy the text there, or link to the skill's whole directory."
            )
        front_matter, body = _split_front_matter(read_editable_file(path), path)
    except ActionableError as error:
        return Skill(path.parent, error_message=str(error))
    except OSError as error:
        return Skill(path.parent, error_message=f"{path} cannot be read ({error.strerror}): check its permissions.")
    raw_description = front_matter.get("description") or shorten(body[:999].lstrip("# \n"), 200)
    description = " ".join(str(raw_description).split())
    is_hidden = str(front_matter.get("disable-model-invocation")).lower() == "true"
    return Skill(path.parent, replace_lone_surrogates(description), is_listed=not is_hidden)


def _split_front_matter(text: str, path: Path) -> tuple[dict[str, Any], str]:
    """Return the front matter, with lowercase keys, and the body. Raise ConfigurationError if `text` is invalid."""
    if not text or text.startswith("{\\rtf") or "\0" in text:
        raise ConfigurationError(
            f"{path} holds no plain text: write the skill's instructions, and save it as UTF-8 text."
        )
    match = FRONT_MATTER_PATTERN.match(text)
    if not match:
        if text.startswith("---"):
            raise ConfigurationError(f"The front matter of {path} is not closed: end it with a line of three hyphens.")
        return {}, text
    yaml_text, body = match.groups()
    with suppress(Exception):  # PyYAML propagates any exception that the conversion of a malformed value raises.
        front_matter = {key.lower(): value for key, value in YAMLHandler().load(yaml_text).items()}
        if isinstance(front_matter.get("description", ""), str):
            return front_matter, body
    # Many published skills have an unquoted colon in their description, which is invalid YAML.
    pairs = re.findall(r"^([\w-]+):(.*(?:\n[ \t].*)*)", yaml_text, re.MULTILINE)
    return {key.lower(): value.lstrip(" >|-").strip(" \n\"'") for key, value in pairs}, body
