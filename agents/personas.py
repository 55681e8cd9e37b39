"""Loading and editing of personas. An agent is a directory with a persona.md: optional front matter, then a prompt."""

import re
from importlib.resources import files
from pathlib import Path
from typing import Annotated, Literal

import frontmatter
from frontmatter.default_handlers import YAMLHandler
from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, ValidationError

from engine.model import SamplingParams
from memory.home import (
    AGENT_NAME_PATTERN,
    Home,
    get_agent_sort_key,
    read_editable_file,
    validate_agent_name,
    write_text_atomic,
)
from runtime.errors import ActionableError, ConfigurationError, StorageError, UserError

MIN_CONTEXT_WINDOW = 2048


def _split_tool_names(value: object) -> object:
    return (value or "").replace(",", " ").split() if isinstance(value, str | None) else value


def _parse_users(value: object) -> object:
    """Convert the value of `users` to "all" or to a tuple of user ids, which is empty for "owner"."""
    text = " ".join(map(str, value)) if isinstance(value, list | tuple) else str(value)
    words = [word for word in text.lower().replace(",", " ").split() if word != "owner"]
    if words == ["all"]:
        return "all"
    if not all(word.isascii() and word.isdecimal() for word in words):
        raise ValueError("expected owner, all, or Telegram user ids as /people lists them")
    return tuple(map(int, words))


class Persona(BaseModel):
    """A parsed persona.md. The aliases are its documented front matter keys, so they must not change."""

    model_config = ConfigDict(frozen=True, extra="forbid", validate_by_name=True)

    name: str = Field(validation_alias="name")
    prompt: str = Field(validation_alias="prompt")
    description: str = Field(default="", validation_alias="description")
    # None enables all built-in tools.
    tools: Annotated[tuple[str, ...] | None, BeforeValidator(_split_tool_names)] = Field(
        default=None, validation_alias="tools"
    )
    trusted: Annotated[tuple[str, ...], BeforeValidator(_split_tool_names)] = Field(
        default=(), validation_alias="trusted"
    )
    sampling: SamplingParams = Field(default=SamplingParams(), validation_alias="sampling")
    thinking: bool = Field(default=False, validation_alias="thinking")
    # If true, the agent's system prompt includes the user profile, and facts are extracted from its conversations.
    profile: bool = Field(default=True, validation_alias="profile")
    window: int | None = Field(default=None, ge=MIN_CONTEXT_WINDOW, validation_alias="window")
    # The users besides the owner who may use the agent and its external tools. None means that the key is absent.
    users: Annotated[Literal["all"] | tuple[int, ...] | None, BeforeValidator(_parse_users)] = Field(
        default=None, validation_alias="users"
    )

    def allows_user(self, user_id: int, *, is_owner: bool) -> bool:
        """Return whether an authorized user may use the agent. Without `users`, every one may."""
        return self.users is None or self.allows_external_tools(user_id, is_owner=is_owner)

    def allows_external_tools(self, user_id: int, *, is_owner: bool) -> bool:
        """Return whether an authorized user may use the agent's external tools. Without `users`, only the owner may."""
        return is_owner or self.users == "all" or user_id in (self.users or ())


class PersonaRegistry:
    """Reads the agents directory on every call, so that a new or edited persona needs no restart."""

    def __init__(self, home: Home) -> None:
        self._home = home
        self._parse_cache: dict[str, tuple[str, Persona]] = {}  # It maps a name to the file's text and its persona.

    def list_names(self) -> list[str]:
        """Return the names of all agents, with the default agent first."""
        home = self._home
        return sorted(
            home.list_agent_names(),
            key=lambda name: (not home.get_default_marker_path(name).exists(), get_agent_sort_key(name)),
        )

    def resolve_name_or_default(self, name: str | None) -> str:
        return self.get(name).name if name else self.list_names()[0]

    def get(self, name: str) -> Persona:
        return self._load_persona(self.get_canonical_name(name))

    def get_canonical_name(self, name: str) -> str:
        """Return `name` in the letter case of its directory. Raise UserError if there is no such agent."""
        names = self.list_names()
        if name in names:
            return name
        for candidate in names:
            if candidate.casefold() == name.casefold():
                return candidate
        raise UserError(f"There is no agent called {name}; the agents are {', '.join(names)}.")

    def get_descriptions(self) -> dict[str, str]:
        """Return the description of every agent by name, with a placeholder for a persona that cannot be loaded."""
        descriptions = {}
        for name in self.list_names():
            try:
                descriptions[name] = self._load_persona(name).description
            except ActionableError:
                descriptions[name] = "(its persona.md cannot be read)"
        return descriptions

    def install_starters(self) -> None:
        """Create the bundled agents, if the home has no agent yet."""
        if not self.list_names():
            for starter in (files("agents") / "starters").iterdir():
                if match := re.fullmatch(rf"({AGENT_NAME_PATTERN})\.md", starter.name):
                    self._create_agent(match[1], starter.read_text(encoding="utf-8"))

    def add(self, name: str, description: str) -> Path:
        """Create an agent and return the path of its persona.md. Raise UserError if `name` is invalid or in use."""
        validate_agent_name(name)
        self.install_starters()
        for existing_name in self.list_names():
            if existing_name.casefold() == name:  # The default macOS file system is case-insensitive.
                path = self._home.get_persona_path(existing_name)
                raise UserError(f"There is already an agent called {existing_name}: /persona or {path} changes it.")
        post = frontmatter.Post(f"You are {name}. {description}".strip(), description=description)
        return self._create_agent(name, frontmatter.dumps(post) + "\n")

    def parse_text(self, name: str, text: str) -> Persona:
        """Return the persona that agent `name` would have if `text` were its persona.md. Nothing is written."""
        return _parse_persona(name, text, Path(self._home.get_persona_path(name).name))

    def update_text(self, name: str, text: str, restored_version: int = 0) -> int:
        """Replace the agent's persona.md, and return the version number under which the old text is archived.

        If the change is an undo, `restored_version` is the archived version that `text` comes from.
        """
        version = self._get_latest_version(name) + 1
        undo_marker_path = self._get_undo_marker_path(name, version)
        if restored_version:
            write_text_atomic(undo_marker_path, f"{restored_version}\n")
        else:
            undo_marker_path.unlink(missing_ok=True)  # An interrupted undo may have written only its marker.
        write_text_atomic(self._get_version_path(name, version), self.read_text(name) + "\n")
        write_text_atomic(self._home.get_persona_path(name), text + "\n")
        return version

    def find_undo_version(self, name: str) -> int:
        """Return the archived version that precedes the latest change that has not been undone, or 0 if none does."""
        current_text = self.read_text(name)
        version = self._get_latest_version(name)
        while version > 0:
            marker_text = read_editable_file(self._get_undo_marker_path(name, version))
            if read_editable_file(self._get_version_path(name, version)) == current_text:
                version -= 1  # The change was interrupted, or has been reverted in an editor.
            elif marker_text.isdecimal():
                version = min(version, int(marker_text)) - 1
            else:
                return version
        return 0

    def read_previous_text(self, name: str, version: int) -> str:
        """Return an archived version of the agent's persona.md. Raise UserError if there is no such version."""
        text = read_editable_file(self._get_version_path(name, version))
        if not text:
            raise UserError(f"There is no earlier persona of {name} to go back to.")
        return text

    def read_text(self, name: str) -> str:
        path = self._home.get_persona_path(name)
        try:
            if not path.is_file():
                raise ConfigurationError(
                    f"{path} is not a file: replace it with a text file that says who the agent is."
                )
            return read_editable_file(path)
        except OSError as error:
            raise StorageError(f"{path} cannot be read ({error.strerror}): check its permissions.") from error

    def _get_version_path(self, name: str, version: int) -> Path:
        return self._home.get_persona_history_path(name) / f"{version}.md"

    def _get_undo_marker_path(self, name: str, version: int) -> Path:
        """Return the file that exists if an undo archived `version`. It holds the number of the restored version."""
        return self._get_version_path(name, version).with_suffix(".undo")

    def _get_latest_version(self, name: str) -> int:
        paths = self._home.get_persona_history_path(name).glob("*.md")
        return max((int(path.stem) for path in paths if path.stem.isdecimal()), default=0)

    def _load_persona(self, name: str) -> Persona:
        text = self.read_text(name)
        if name in self._parse_cache:
            cached_text, persona = self._parse_cache[name]
            if cached_text == text:
                return persona
        persona = _parse_persona(name, text, self._home.get_persona_path(name))
        self._parse_cache[name] = (text, persona)
        return persona

    def _create_agent(self, name: str, text: str) -> Path:
        self._home.get_knowledge_directory(name).mkdir(parents=True, exist_ok=True, mode=0o700)
        path = self._home.get_persona_path(name)
        write_text_atomic(path, text)
        return path


def _parse_persona(name: str, text: str, path: Path) -> Persona:
    """Parse the text of a persona.md. Raise a ConfigurationError that names `path` if it is invalid."""
    handler = YAMLHandler() if text.startswith("---") else None
    try:
        front_matter, prompt = frontmatter.parse(text, handler=handler)
    except Exception as error:  # PyYAML propagates any exception that the conversion of a malformed value raises.
        raise ConfigurationError(
            f"The front matter of {path} is not valid YAML: put quotes around values with a colon."
        ) from error
    if prompt.startswith("---"):
        raise ConfigurationError(f"The front matter of {path} is not closed: end it with a line of three hyphens.")
    if not prompt or prompt.startswith("{\\rtf") or "\0" in prompt:
        raise ConfigurationError(
            f"{path} holds no plain-text prompt: write who the agent is, and save it as UTF-8 text."
        )
    values = {str(key).lower(): value for key, value in front_matter.items()} | {"name": name, "prompt": prompt}
    try:
        return Persona.model_validate(values, by_alias=True, by_name=False)
    except ValidationError as error:
        raise ConfigurationError(_format_validation_error(error, path)) from error


def _format_validation_error(error: ValidationError, path: Path) -> str:
    detail = error.errors()[0]
    if detail["type"] == "extra_forbidden":
        aliases = [str(field.validation_alias) for field in Persona.model_fields.values()]
        valid_keys = ", ".join(alias for alias in aliases if alias not in ("name", "prompt"))
        cause = f"is not one of {valid_keys}"
    else:
        cause = f"is wrong ({detail['msg']})"
    key_path = ".".join(map(str, detail["loc"]))
    return f"In {path}, `{key_path}` {cause}: fix or remove it."
