"""The records that every importer produces. They are sent over the control socket, so their fields are JSON values."""

from dataclasses import dataclass
from datetime import datetime, tzinfo
from hashlib import sha256
from typing import Annotated, Any, Literal

from runtime.serialization import StoredAs

# Data of an unexpected shape raises one of these. The affected message or conversation is skipped and counted.
MALFORMED_DATA_ERRORS = (AttributeError, LookupError, TypeError, ValueError, OverflowError, RecursionError)
MAX_TIMESTAMP_SECONDS = 1e11  # A larger timestamp is in milliseconds.
MAX_TIMESTAMP_MILLISECONDS = 1e14


@dataclass(frozen=True, kw_only=True)
class ImportedMessage:
    """A message or note, identified by `program`, `chat_key` and `source_id`."""

    program: str
    # A "conversation" is with an assistant, a "chat" is between people, and a "note" is an entry in a file.
    kind: Literal["conversation", "chat", "note"] = "conversation"
    chat_key: Annotated[str, StoredAs("chat")]
    title: str = ""
    source_id: str
    created_at: Annotated[float, StoredAs("created")]
    edited_at: Annotated[float, StoredAs("edited")] = 0  # This is 0 if the source reports no edit.
    role: Literal["user", "assistant"] = "user"
    text: str
    speaker: str = ""
    context_text: Annotated[str, StoredAs("context")] = ""
    # This is the Telegram id, such as "user123". It overrides `is_from_owner` when the owner's id is known.
    author: str = ""
    is_from_owner: Annotated[bool, StoredAs("own")] = False  # This is inferred from the source alone.
    is_attachment: Annotated[bool, StoredAs("attachment")] = False  # If true, `text` is the content of a file.
    is_about_owner: Annotated[bool, StoredAs("about_owner")] = False  # If true, the note is added to the profile.


@dataclass(frozen=True)
class ImportedAgent:
    """The persona of the agent to which the subsequent records belong."""

    name: str
    description: str
    prompt: str


@dataclass(frozen=True)
class ImportedSkill:
    """A skill directory. `files` maps each relative POSIX path to the text of that file."""

    name: str
    files: dict[str, str]


@dataclass(frozen=True)
class SkippedItem:
    """A count of items that are not imported, for the report."""

    description: str
    count: int = 1


type ImportRecord = ImportedMessage | ImportedAgent | ImportedSkill | SkippedItem

UNCOUNTED = -1  # A `SkippedItem` with this count is reported by its description alone.
SKIPPED_MALFORMED_MESSAGE = SkippedItem("unreadable messages")
SKIPPED_INTERNAL_MESSAGE = SkippedItem("tool calls, thinking and system messages")
ABANDONED_BRANCHES_DESCRIPTION = "messages that were edited away, regenerated or undone"
MEDIA_DESCRIPTION = "photos and files"


def parse_timestamp(value: Any, timezone: tzinfo) -> float:
    """Convert Unix seconds, Unix milliseconds or ISO 8601 text to Unix seconds. A naive time is in `timezone`."""
    if isinstance(value, str) and not value.replace(".", "", 1).isdecimal():
        parsed = datetime.fromisoformat(value)
        return parsed.replace(tzinfo=parsed.tzinfo or timezone).timestamp()
    timestamp = float(value)
    if not 0 <= timestamp < MAX_TIMESTAMP_MILLISECONDS:
        raise ValueError(f"timestamp must be in [0, {MAX_TIMESTAMP_MILLISECONDS:g}), got {value!r}")
    return timestamp / 1000 if timestamp > MAX_TIMESTAMP_SECONDS else timestamp


def derive_source_id(*parts: object) -> str:
    """Return a hash of `parts`, as the `source_id` of a record that has no stable id."""
    return sha256(ascii(parts).encode()).hexdigest()[:16]


def get_path_to_leaf(leaf_id: str | None, parent_ids: dict[str, str | None]) -> list[str]:
    """Return the node ids from the root of a tree to `leaf_id`. A missing parent or a cycle ends the path."""
    path: dict[str, None] = {}  # The dict serves as an ordered set.
    node_id = leaf_id
    while node_id is not None and node_id in parent_ids and node_id not in path:
        path[node_id] = None
        node_id = parent_ids[node_id]
    return list(reversed(path))
