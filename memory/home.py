"""The layout of the home directory, and functions that read and write the files in it."""

import os
import re
import time
from collections.abc import Collection, Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from hashlib import file_digest, sha256
from itertools import chain
from pathlib import Path

from runtime.encodings import DETECTED_ENCODING_MESSAGE, decode_bytes
from runtime.errors import StorageError, UserError
from runtime.files import atomic_write

DEFAULT_AGENT = "assistant"
# The pattern applies to agents that Pinyon creates or renames. A manually created directory may have any name.
AGENT_NAME_PATTERN = r"[a-z][a-z0-9_]{0,31}"
# This file is read from both the home directory and the working directory.
ENV_FILE_NAME = ".env"
RENDITION_DIGEST_CHARS = 24
WINDOWS_CODE_PAGES = ("cp1252", "cp1250", "cp1251", "cp1253", "cp1254", "cp1255", "cp1256", "cp1257", "cp1258")
# The "surrogateescape" error handler maps each undecodable byte to a code point from U+DC80 to U+DCFF.
UNDECODABLE_BYTE_PATTERN = re.compile("[\udc80-\udcff]")
NON_ASCII_CHAR_PATTERN = re.compile("[^\0-\x7f\udc80-\udcff]")


@dataclass(frozen=True)
class Home:
    """The paths of all files and directories under the home directory `root`.

    A tenant's files are stored under `agents/<agent>/<kind>/<tenant>/`, where `kind` is "uploads", "media", "written",
    "wiki" or "versions".
    """

    root: Path

    @property
    def env_file(self) -> Path:
        return self.root / ENV_FILE_NAME

    @property
    def mcp_config_path(self) -> Path:
        return self.root / "mcp.json"

    @property
    def crash_marker_path(self) -> Path:
        return self.root / "job"

    @property
    def run_directory(self) -> Path:
        """The directory for sockets, locks and other runtime state."""
        return self.root / "run"

    @property
    def socket_path(self) -> Path:
        return self.run_directory / "control.sock"

    @property
    def last_run_path(self) -> Path:
        return self.run_directory / "last-run.json"

    @property
    def staging_directory(self) -> Path:
        """The directory to which a CLI command copies files that the host process may lack permission to open."""
        return self.run_directory / "staging"

    @property
    def temporary_renditions_directory(self) -> Path:
        """The directory that holds the image of a scanned page while the model transcribes it."""
        return self.run_directory / "views"

    def get_lock_path(self, name: str) -> Path:
        return self.run_directory / f"{name}.lock"

    @property
    def database_path(self) -> Path:
        return self.root / "pinyon.db"

    @property
    def index_directory(self) -> Path:
        return self.root / "index"

    @property
    def cache_directory(self) -> Path:
        return self.root / "cache"

    @property
    def logs_directory(self) -> Path:
        return self.root / "logs"

    @property
    def backups_directory(self) -> Path:
        return self.root / "backups"

    @property
    def backups_lock_path(self) -> Path:
        return self.backups_directory / ".lock"

    @property
    def unverified_backup_path(self) -> Path:
        """The path of a new backup. It has its own directory, because verification leaves SQLite sidecar files."""
        return self.backups_directory / "unchecked" / self.database_path.name

    @property
    def quarantined_summaries_directory(self) -> Path:
        return self.backups_directory / "set-aside-summaries"

    def get_migration_backup_path(self, version: int) -> Path:
        return self.backups_directory / f"before-migration-{version}.db"

    def get_daily_backup_path(self, now: float) -> Path:
        return self.backups_directory / time.strftime("daily-%Y-%m-%d.db", time.gmtime(now))

    def list_daily_backups(self) -> list[Path]:
        """Return the daily backups, newest first."""
        return sorted(self.backups_directory.glob("daily-*.db"), reverse=True)

    def list_partial_backups(self) -> list[Path]:
        return list(self.backups_directory.glob("daily-*.partial*"))

    def list_automatic_backups(self) -> list[Path]:
        """Return the files and directories that Pinyon created in the backups directory without a user's request."""
        prefixes = ("daily", "before-migration", "set-aside")
        return [path for prefix in prefixes for path in self.backups_directory.glob(f"{prefix}-*")]

    def is_excluded_from_archive(self, path: Path) -> bool:
        """Return whether `path` is derived or disposable data, or the live database, which is archived as a copy."""
        database_paths = [self.root / f"{self.database_path.name}{suffix}" for suffix in ("", "-wal", "-shm")]
        return path in (
            self.index_directory,
            self.cache_directory,
            self.logs_directory,
            self.backups_directory,
            self.run_directory,
            self.crash_marker_path,
            *database_paths,
        )

    def is_unused(self) -> bool:
        """Return whether the home contains only `.env` and what Finder or a read-only command creates."""
        ignored_paths = {self.run_directory, self.logs_directory, self.env_file, self.root / ".DS_Store"}
        return set(self.root.iterdir()) <= ignored_paths

    @cached_property
    def agents_directory(self) -> Path:
        return self.root / "agents"

    def get_agent_directory(self, agent: str) -> Path:
        return self.agents_directory / agent

    def get_default_marker_path(self, agent: str) -> Path:
        """Return the path of the empty file that makes `agent` the default agent, regardless of its name."""
        return self.agents_directory.joinpath(agent, "default")

    def get_persona_path(self, agent: str) -> Path:
        return self.agents_directory.joinpath(agent, "persona.md")

    def list_agent_names(self) -> list[str]:
        return [path.parent.name for path in self.agents_directory.glob("[!.]*/persona.md")]

    def get_persona_history_path(self, agent: str) -> Path:
        return self.get_persona_path(agent).with_name("earlier_personas")

    def get_knowledge_directory(self, agent: str) -> Path:
        return self.agents_directory / agent / "knowledge"

    def get_skills_directory(self, agent: str = "") -> Path:
        """Return the skills directory of `agent`, or the one that all agents share if `agent` is empty."""
        parent_directory = self.agents_directory / agent if agent else self.root
        return parent_directory / "skills"

    def get_uploads_directory(self, agent: str, tenant: str) -> Path:
        return self.agents_directory / agent / "uploads" / tenant

    def get_written_directory(self, agent: str, tenant: str) -> Path:
        return self.agents_directory / agent / "written" / tenant

    def get_versions_directory(self, agent: str, tenant: str) -> Path:
        return self.agents_directory / agent / "versions" / tenant

    def get_media_directory(self, agent: str, tenant: str) -> Path:
        """Return the directory for images, voice messages and other files that are stored but not indexed."""
        return self.agents_directory / agent / "media" / tenant

    def get_rendition_prefix(self, agent: str, tenant: str, fingerprint: str) -> Path:
        """Return the path prefix of the renditions of the uploaded image with this `fingerprint`.

        Renditions are hidden files and uploads never are, so their names cannot collide.
        """
        _, _, digest = fingerprint.partition(":")
        return self.get_media_directory(agent, tenant) / f".{digest[:RENDITION_DIGEST_CHARS]}"

    def get_profile_path(self, tenant: str) -> Path:
        return self.root / "profiles" / f"{tenant}.md"

    def get_wiki_directory(self, agent: str, tenant: str) -> Path:
        return self.agents_directory / agent / "wiki" / tenant

    @property
    def indexed_directory_globs(self) -> list[str]:
        """Glob patterns, relative to `agents_directory`, for the directories whose files are indexed."""
        directories = (
            self.get_knowledge_directory("*"),
            self.get_uploads_directory("*", "*"),
            self.get_wiki_directory("*", "*"),
            self.get_written_directory("*", "*"),
            self.get_versions_directory("*", "*"),  # Only /forget searches previous versions.
        )
        return [directory.relative_to(self.agents_directory).as_posix() for directory in directories]

    def get_summary_path(self, agent: str, conversation_id: int) -> Path:
        return self.agents_directory / agent / "summaries" / f"{conversation_id}.md"

    # The following methods search the directories of all agents, because one may have been renamed manually.

    def list_summary_paths(self) -> list[Path]:
        """Return the summary files whose stem is a conversation id."""
        paths = self.agents_directory.glob("*/summaries/*.md")
        return [path for path in paths if path.stem.isascii() and path.stem.isdecimal()]

    def find_summary_paths(self, conversation_id: int) -> list[Path]:
        return list(self.agents_directory.glob(f"*/summaries/{conversation_id}.md"))

    def list_wiki_directories(self, tenant: str) -> list[Path]:
        return list(self.agents_directory.glob(f"*/wiki/{tenant}"))

    def list_wiki_pages(self, tenant: str) -> list[Path]:
        directories = self.list_wiki_directories(tenant)
        return [path for directory in directories for path in directory.rglob("*.md") if path.is_file()]

    def list_uploaded_files(self, tenant: str) -> list[Path]:
        """Return the tenant's uploads and media files, including previous versions."""
        directories = self._list_directories(tenant, "uploads", "media")
        directories += self.agents_directory.glob(f"*/versions/{tenant}/uploads")
        return [path for directory in directories for path in directory.rglob("*") if path.is_file()]

    def list_renditions(self, tenant: str, upload_path: Path) -> list[Path]:
        """Return the renditions of an uploaded file. This blocks while it hashes the file."""
        prefix = self.get_rendition_prefix("*", tenant, compute_file_fingerprint(upload_path))
        return list(self.root.glob(f"{self.get_relative_path(prefix)}-*"))

    def list_written_files(self, tenant: str) -> list[Path]:
        """Return the tenant's wiki pages and the files that agents wrote, including previous versions."""
        directories = self._list_directories(tenant, "written")
        for kind in ("wiki", "written"):
            directories += self.agents_directory.glob(f"*/versions/{tenant}/{kind}")
        paths = (path for directory in directories for path in directory.rglob("*"))
        return self.list_wiki_pages(tenant) + [path for path in paths if path.is_file() and not path.is_symlink()]

    def remove_empty_directories(self, tenant: str) -> None:
        """Remove the tenant's empty subdirectories, whose names would reveal the names of deleted files."""
        directories = self._list_directories(tenant, "uploads", "written", "versions")
        paths = (path for directory in directories for path in directory.rglob("*"))
        for path in sorted(paths, reverse=True):
            with suppress(OSError):
                path.rmdir()

    def list_tenant_directories(self, tenant: str) -> list[Path]:
        return self._list_directories(tenant, "wiki", "uploads", "media", "written", "versions")

    def list_file_directories(self, tenant: str) -> list[Path]:
        """Return the directories of the tenant's uploads and of the files that agents wrote for the tenant."""
        return self._list_directories(tenant, "uploads", "written")

    def list_version_directories(self, tenant: str) -> list[Path]:
        return self._list_directories(tenant, "versions")

    def list_current_directories(self, tenant: str) -> list[Path]:
        """Return the directories of the current versions of the tenant's files and wiki pages."""
        return self._list_directories(tenant, "uploads", "written", "wiki")

    def _list_directories(self, tenant: str, *kinds: str) -> list[Path]:
        return [directory for kind in kinds for directory in sorted(self.agents_directory.glob(f"*/{kind}/{tenant}"))]

    def parse_file_path(self, path: Path) -> tuple[str, str, str]:
        """Return the agent, the directory kind and the relative name of a tenant's file.

        For a previous version, return the values of the current file.
        """
        agent, kind, _, *name_parts = path.relative_to(self.agents_directory).parts
        if kind == "versions":
            kind, *name_parts = name_parts[:-1]
        return agent, kind, "/".join(name_parts)

    def get_tenant_directory(self, path: Path) -> Path:
        """Return the `<agent>/<kind>/<tenant>` directory that contains `path`."""
        return self.agents_directory.joinpath(*path.relative_to(self.agents_directory).parts[:3])

    def get_relative_path(self, path: Path) -> str:
        """Return `path` as it is stored: relative to the home, which may be restored to another location."""
        return path.relative_to(self.root).as_posix()

    def get_namespace_and_name(self, path: Path) -> tuple[str, str]:
        """Return the search namespace of a tenant's file, `<agent>/<kind>/<tenant>`, and its name in it."""
        parts = path.relative_to(self.agents_directory).parts
        return "/".join(parts[:3]), "/".join(parts[3:])


def validate_agent_name(name: str) -> None:
    if not re.fullmatch(AGENT_NAME_PATTERN, name):
        raise UserError("An agent's name is up to 32 lower-case letters, digits and underscores, such as chef.")


def get_agent_sort_key(agent: str) -> tuple[bool, str]:
    """Return the sort key of `agent`. The first agent is the default, unless one has a default marker."""
    return agent != DEFAULT_AGENT, agent


def is_rendition(path: Path) -> bool:
    return path.name.startswith(".") and path.suffix == ".jpg"


def compute_file_fingerprint(path: Path) -> str:
    """Return `<size>:<SHA-256 digest>` for the file, or an empty string if it cannot be read."""
    try:
        with path.open("rb") as file:
            return f"{path.stat().st_size}:{file_digest(file, 'sha256').hexdigest()}"
    except OSError:
        return ""


def compute_bytes_fingerprint(data: bytes) -> str:
    return f"{len(data)}:{sha256(data).hexdigest()}"


def read_text_lenient(path: Path, known_lines: Collection[str] = ()) -> str:
    """Decode a text file in any encoding without raising, so that an invalid byte cannot make /forget fail.

    Invalid bytes in a UTF-8 file become surrogate escapes, which `write_text_atomic` writes back unchanged.
    `known_lines` are lines that Pinyon wrote to the file. They identify a code page more reliably than detection does.
    """
    data = path.read_bytes()
    detected_text, detected_encoding = decode_bytes(data)
    if not detected_encoding:
        return detected_text
    utf8_text = path.read_text(encoding="utf-8-sig", errors="surrogateescape")
    invalid_byte_count = len(UNDECODABLE_BYTE_PATTERN.findall(utf8_text))
    non_ascii_char_count = len(NON_ASCII_CHAR_PATTERN.findall(utf8_text))
    if invalid_byte_count <= non_ascii_char_count:
        # The file is mostly UTF-8, and any other encoding would corrupt its valid non-ASCII characters.
        return utf8_text
    non_ascii_lines = {line for line in known_lines if not line.isascii()}
    candidates = [detected_text]
    candidates += ("\n".join(data.decode(code_page, "replace").splitlines()) for code_page in WINDOWS_CODE_PAGES)
    return max(candidates, key=lambda candidate: sum(line in candidate for line in non_ascii_lines))


def write_text_atomic(path: Path, text: str) -> None:
    with atomic_write(path) as partial_path:
        partial_path.write_text(text, encoding="utf-8", errors="surrogateescape")


def fsync_path(path: Path) -> None:
    """Flush a file or a directory to disk."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def read_editable_file(path: Path, known_lines: Collection[str] = ()) -> str:
    """Return the stripped text of a user-editable file, or an empty string if the file does not exist.

    Raise StorageError if the file mixes UTF-8 with invalid bytes. `read_text_lenient` describes `known_lines`.
    """
    try:
        text = read_text_lenient(path, known_lines)
    except FileNotFoundError:
        return ""
    if UNDECODABLE_BYTE_PATTERN.search(text):
        raise StorageError(f"{path} is only partly UTF-8 text: save it again as plain text in UTF-8.")
    return text.strip()


def iter_encoding_warnings(home: Home) -> Iterator[str]:
    """Yield a warning for each user-editable file whose encoding had to be detected heuristically."""
    absolute_patterns = (
        home.get_persona_path("*"),
        home.get_wiki_directory("*", "*") / "*.md",
        home.get_profile_path("*"),
        home.get_skills_directory("*") / "*/SKILL.md",
        home.get_skills_directory() / "*/SKILL.md",
    )
    matches = (home.root.glob(home.get_relative_path(pattern)) for pattern in absolute_patterns)
    for path in sorted(chain(home.list_summary_paths(), *matches)):
        with suppress(OSError):
            if not path.is_file():
                continue
            if encoding := decode_bytes(path.read_bytes()).detected_encoding:
                yield f"In {path}, the {DETECTED_ENCODING_MESSAGE.format(encoding)}"
