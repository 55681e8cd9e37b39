"""The catalog of files that an agent can access for a tenant. A name is a lookup key, and is never used as a path."""

import asyncio
import difflib
import errno
import os
import re
import unicodedata
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cache
from pathlib import Path, PurePosixPath
from typing import Literal

from agents.skills import SKILLS_PREFIX
from knowledge.documents import DocumentStore
from knowledge.documents.contents import FileContents
from knowledge.documents.filesystem import (
    get_signature_size,
    get_stat_signature,
    sanitize_filename,
    scan_directory,
)
from knowledge.errors import ParseError
from memory.home import Home, compute_bytes_fingerprint, compute_file_fingerprint
from memory.journal import FileMove, build_move, discard_staged_files, stage_file
from memory.repositories.file_ids import FileKey, build_file_key
from memory.store import Store
from memory.versions import FileVersionStore
from memory.wiki import PINNED_PAGES, normalize_page_name
from runtime.encodings import replace_lone_surrogates
from runtime.errors import ActionableError, ToolError, UserError

# "uploads" were sent in a chat or fetched from the web. "shared" files belong to the agent, not to a tenant.
type FileKind = Literal["uploads", "written", "wiki", "shared"]

WIKI_PREFIX = "wiki/"
KNOWLEDGE_PREFIX = "knowledge/"
VERSIONED_NAME_PATTERN = re.compile(r"(.+)@(\d{1,9})")
MAX_NAME_BYTES = 700  # macOS limits a whole path, which includes the home directory, to 1,024 bytes.
HTML_SUFFIXES = (".html", ".htm", ".xhtml")
MAX_HTML_SOURCE_BYTES = 50_000  # A larger HTML file is a saved web page, which consists mostly of scripts.
LARGE_FILE_BYTES = 1_000_000
INDEXING_TIMEOUT_SECONDS = 3  # It applies when more than LARGE_FILE_BYTES are saved at once.
MAX_ERROR_OPTIONS = 10  # The number of names or versions that an error message lists.
MAX_ERROR_NAME_CHARS = 200


class UnknownFileError(ToolError):
    """No file matches the name, so a new file can take it."""


@dataclass(frozen=True)
class CatalogFile:
    """One version of a file."""

    name: str  # "config.py" is the current version, and "config.py@1" is a previous one.
    path: Path
    kind: FileKind
    version: int = 1  # Listings leave it at 1. Only the methods that find or save a file compute it.
    is_outdated: bool = False

    @property
    def is_read_only(self) -> bool:
        return self.kind == "shared" or self.is_outdated or (self.kind == "wiki" and self.path.suffix != ".md")

    @property
    def is_verbatim(self) -> bool:
        """Whether the file is read as raw text regardless of its format, which editing it requires."""
        is_html_source = (
            self.kind == "uploads"
            and self.path.suffix.lower() in HTML_SUFFIXES
            and self.size_bytes <= MAX_HTML_SOURCE_BYTES
        )
        return is_html_source or self.kind in ("written", "wiki")

    @property
    def title(self) -> str:
        """The name for the model, annotated with the version and with any omission of markup."""
        annotations = []
        if self.is_outdated:
            annotations.append("an outdated version")
        elif self.version > 1:
            annotations.append(f"version {self.version}, which replaces {self.name}@{self.version - 1}")
        if self.path.suffix.lower() in HTML_SUFFIXES and not self.is_verbatim:
            annotations.append("its text only: you cannot see its markup")
        return f"{self.name} ({'; '.join(annotations)})" if annotations else self.name

    @property
    def size_bytes(self) -> int:
        return get_signature_size(get_stat_signature(self.path))

    @property
    def modified_at(self) -> float:
        return self.path.stat().st_mtime


@dataclass(frozen=True)
class _StagedVersion:
    """A version whose content is on disk, and which `moves` make current."""

    file: CatalogFile
    replaced_file: CatalogFile | None
    archived_path: Path | None = None  # The new path of `replaced_file`.
    moves: Sequence[FileMove] = ()


@dataclass(kw_only=True)
class FileCatalog:
    """Finds and saves versioned files, and keeps the search index in sync with them."""

    store: Store
    home: Home
    document_store: DocumentStore
    # A provider maps an agent to further read-only directories, each with its name prefix, such as "skills/x/".
    shared_directory_providers: list[Callable[[str], Iterable[tuple[str, Path]]]] = field(default_factory=list)
    _write_locks_by_tenant: dict[str, asyncio.Lock] = field(default_factory=lambda: defaultdict(asyncio.Lock))

    async def list_files(self, agent: str, tenant: str) -> list[CatalogFile]:
        """Return the current versions of the tenant's files, followed by the agent's shared files."""
        return await asyncio.to_thread(self._list_all_files, agent, tenant)

    async def find_file(self, agent: str, tenant: str, name: str) -> CatalogFile:
        """Return the file that `name` identifies. It may differ in case, and omit the directory or the suffix.

        Raise UnknownFileError if no file matches, and ToolError if several do or the version does not exist.
        """
        indexed_files = self._get_indexed_shared_files(agent, [name])
        return await asyncio.to_thread(lambda: self._create_name_resolver(agent, tenant, indexed_files)(name))

    async def find_files(self, agent: str, tenant: str, names: Sequence[str]) -> list[CatalogFile]:
        """Return the files that `names` identify, and skip every name for which `find_file` would raise."""
        indexed_files = self._get_indexed_shared_files(agent, names)

        def resolve_names() -> list[CatalogFile]:
            resolve_name = self._create_name_resolver(agent, tenant, indexed_files)
            files = []
            for name in names:
                with suppress(ActionableError):
                    files.append(resolve_name(name))
            return files

        return await asyncio.to_thread(resolve_names)

    async def get_tenant_files_by_id(self, agent: str, tenant: str) -> dict[int, CatalogFile]:
        """Return the tenant's files, except for wiki pages, by their stable ids and in the order of their names."""
        tenant_files = await asyncio.to_thread(self.list_tenant_files, agent, tenant)
        files = sorted((file for file in tenant_files if file.kind != "wiki"), key=lambda file: file.name)
        keys: dict[FileKey, None] = {}
        for file in files:
            key = self.get_file_key(file.path)
            # A user can put one name in both the uploads and the written directory of an agent.
            keys[build_file_key(key.agent, f"/{file.name}") if key in keys else key] = None
        with self.store.db.begin_transaction():
            file_ids = self.store.file_ids.assign_ids(tenant, list(keys))
            self.store.file_ids.retire_other_ids(tenant, file_ids)
        return dict(zip(file_ids, files, strict=True))

    async def get_tenant_file(self, agent: str, tenant: str, file_id: int) -> CatalogFile:
        """Return the tenant's file with the id `file_id`, or raise UserError."""
        files_by_id = await self.get_tenant_files_by_id(agent, tenant)
        if file_id not in files_by_id:
            raise UserError("There is no such file among those sent here: /knowledge lists them.")
        return files_by_id[file_id]

    def get_file_key(self, path: Path) -> FileKey:
        """Return the key under which the id of the upload or written file at `path` is stored."""
        owning_agent, _, name = self.home.parse_file_path(path)
        return build_file_key(owning_agent, name)

    def get_write_lock(self, tenant: str) -> asyncio.Lock:
        """Return the lock that must be held from finding a tenant's file until a change to it is applied."""
        return self._write_locks_by_tenant[tenant]

    async def read_contents(self, file: CatalogFile) -> FileContents:
        """Return the text of `file`, or raise ParseError."""
        return await self.document_store.get_contents(file.path, raw=file.is_verbatim)

    async def read_contents_for_tool(self, file: CatalogFile) -> FileContents:
        """Return the text of `file`, or raise ToolError."""
        try:
            return await self.read_contents(file)
        except ParseError as error:
            raise ToolError(f"{file.name} cannot be read. {error}") from error

    async def save_file(
        self,
        agent: str,
        tenant: str,
        name: str,
        data: bytes,
        source_message_ids: Sequence[int],
        kind: FileKind = "uploads",
    ) -> CatalogFile:
        """Store and index `data` as the current version of `name`, or raise OSError.

        The file is erased once all of `source_message_ids` are erased.
        """
        with self.store.db.begin_transaction():
            for message_id in source_message_ids:
                self.store.files.add(tenant, compute_bytes_fingerprint(data), message_id)
        (file,) = await self.save_files(agent, tenant, [(name, data)], kind)
        return file

    async def save_files(
        self, agent: str, tenant: str, named_contents: Iterable[tuple[str, bytes]], kind: FileKind
    ) -> list[CatalogFile]:
        """Store and index all or none of the files like `save_file`. The caller records their source messages."""
        async with self.get_write_lock(tenant):
            saved_files, versions = await asyncio.to_thread(self._stage_versions, agent, tenant, named_contents, kind)
            moves = [move for version in versions for move in version.moves]
            with self.store.db.begin_transaction():
                self.store.db.call_after_rollback(lambda: discard_staged_files(moves))
                entry_id = self.store.file_journal.add_entry(moves)
                for version in versions:
                    self._update_references(tenant, version)
            await self.store.file_journal.apply_entry_in_thread(entry_id, moves)
        replaced_files = [version.replaced_file for version in versions]
        is_large = sum(file.size_bytes for file in saved_files) > LARGE_FILE_BYTES
        # After a timeout the directory watcher indexes the files. Meanwhile they can be read by page or line.
        with suppress(TimeoutError):
            async with asyncio.timeout(INDEXING_TIMEOUT_SECONDS if is_large else None):
                await self.index_files(*saved_files, *replaced_files)
        return saved_files

    def write_version(
        self, agent: str, tenant: str, name: str, data: bytes, kind: FileKind, current_file: CatalogFile | None
    ) -> CatalogFile:
        """Stage a small file, which becomes current when the caller's transaction commits.

        The caller holds the write lock, sanitizes `name` beforehand and indexes the result.
        """
        version = self._stage_version(agent, tenant, name, data, kind, current_file)
        with self.store.db.begin_transaction():
            self.store.file_journal.commit_moves(version.moves)
            self._update_references(tenant, version)
        return version.file

    async def index_files(self, *files: CatalogFile | None) -> None:
        """Wait until the search index reflects the creation, modification or removal of `files`."""
        await self.index_paths(*(file.path for file in files if file))

    async def index_paths(self, *paths: Path) -> None:
        for directory in {self.home.get_tenant_directory(path) for path in paths}:
            await self.document_store.sync_directory(directory)

    def revert_to_version(self, tenant: str, file: CatalogFile, version: int) -> CatalogFile | None:
        """Replace `file` with `version` when the caller's transaction commits, and return the restored file.

        If `version` does not exist, delete `file` and return None. The caller holds the write lock and indexes both.
        """
        archived_path = self.list_previous_versions(tenant, file).get(version)
        if not archived_path:
            self.store.file_journal.commit_moves([build_move(file.path, None)])
            return None
        restored_path = FileVersionStore(self.home, tenant).get_current_path(archived_path)
        moves = [build_move(archived_path, restored_path)]
        if restored_path != file.path:
            moves.append(build_move(file.path, None))
        self.store.file_journal.commit_moves(moves)
        return replace(file, path=restored_path)

    async def list_source_message_ids(self, tenant: str, file: CatalogFile) -> list[int]:
        """Return the messages that `file` came from. A tool that quotes it adds them to `quoted_message_ids`."""
        if file.kind == "shared":
            return []
        fingerprint = await asyncio.to_thread(compute_file_fingerprint, file.path)
        return self.store.files.list_source_message_ids(tenant, fingerprint)

    def list_tenant_files(self, agent: str, tenant: str) -> list[CatalogFile]:
        """Return the tenant's files from the directories of all agents. This blocks.

        If two files have the same name, the older one is prefixed with the name of its agent.
        """
        candidates = []
        for directory in self.home.list_current_directories(tenant):
            owning_agent, directory_kind, _ = self.home.parse_file_path(directory)
            is_other_agent_wiki = directory_kind == "wiki" and owning_agent != agent
            prefix = WIKI_PREFIX if directory_kind == "wiki" else ""
            for name, _ in scan_directory(directory, []):
                if is_other_agent_wiki and name.removesuffix(".md") in PINNED_PAGES:
                    continue
                try:
                    sort_key = (is_other_agent_wiki, -(directory / name).stat().st_mtime_ns)
                except FileNotFoundError:
                    continue
                file = CatalogFile(prefix + name, directory / name, _get_file_kind(directory_kind))
                candidates.append((sort_key, owning_agent, file))
        files_by_name: dict[str, CatalogFile] = {}
        for _, owning_agent, file in sorted(candidates, key=lambda candidate: candidate[0]):
            name = f"{owning_agent}/{file.name}" if normalize_name(file.name) in files_by_name else file.name
            files_by_name[normalize_name(name)] = replace(file, name=name)
        return list(files_by_name.values())

    def list_previous_versions(self, tenant: str, file: CatalogFile) -> dict[int, Path]:
        """Return the paths of the versions before the current one, by version number. This blocks."""
        return {} if file.kind == "shared" else FileVersionStore(self.home, tenant).list_previous_versions(file.path)

    def _list_all_files(self, agent: str, tenant: str) -> list[CatalogFile]:
        tenant_files = self.list_tenant_files(agent, tenant)
        tenant_names = {normalize_name(file.name) for file in tenant_files}
        return [*tenant_files, *self._iter_shared_files(agent, tenant_names)]

    def _iter_shared_files(self, agent: str, tenant_names: set[str]) -> Iterator[CatalogFile]:
        """Yield the agent's read-only files. A name that is in `tenant_names` gets `KNOWLEDGE_PREFIX`."""
        directories = [("", self.home.get_knowledge_directory(agent))]
        for provider in self.shared_directory_providers:
            directories += provider(agent)
        for prefix, directory in directories:
            for name, _ in scan_directory(directory, [], prefix):
                unique_name = KNOWLEDGE_PREFIX + name if normalize_name(name) in tenant_names else name
                yield CatalogFile(unique_name, directory / name.removeprefix(prefix), "shared")

    def _get_indexed_shared_files(self, agent: str, names: Sequence[str]) -> dict[str, CatalogFile]:
        """Return the files of the agent's knowledge directory that are indexed under exactly one of `names`."""
        directory = self.home.get_knowledge_directory(agent)
        files = (
            CatalogFile(name, directory / name, "shared")
            for name in names
            if self.document_store.is_indexed(directory, replace_lone_surrogates(name))
        )
        return _key_by_name(file for file in files if file.path.is_file() and not file.path.is_symlink())

    def _create_name_resolver(
        self, agent: str, tenant: str, indexed_files: dict[str, CatalogFile]
    ) -> Callable[[str], CatalogFile]:
        """Return a function that resolves a name. Shared directories may be large, so it scans them only on a miss."""
        tenant_files = _key_by_name(self.list_tenant_files(agent, tenant))

        @cache
        def get_all_files() -> dict[str, CatalogFile]:
            return tenant_files | _key_by_name(self._iter_shared_files(agent, set(tenant_files)))

        def resolve_name(requested_name: str) -> CatalogFile:
            name = normalize_name(requested_name.strip(" \"'`"))
            version = None
            if name not in tenant_files and (match := VERSIONED_NAME_PATTERN.fullmatch(name)):
                name = match[1]
                version = int(match[2])
            file = tenant_files.get(name) or indexed_files.get(name) or _match_file(name, get_all_files())
            return self._get_version(tenant, file, version)

        return resolve_name

    def _get_version(self, tenant: str, file: CatalogFile, version: int | None) -> CatalogFile:
        """Return that version of `file`, or the current one with its number if `version` is None."""
        previous_versions = self.list_previous_versions(tenant, file)
        file = replace(file, version=max(previous_versions, default=0) + 1)
        if version is None or version == file.version:
            return file
        if version not in previous_versions:
            available_versions = ", ".join(map(str, [*previous_versions, file.version][-MAX_ERROR_OPTIONS:]))
            raise ToolError(f"{file.name} has no version {version}, only {available_versions}.")
        path = previous_versions[version]
        _, directory_kind, _ = self.home.parse_file_path(path)
        return CatalogFile(f"{file.name}@{version}", path, _get_file_kind(directory_kind), version, is_outdated=True)

    def _stage_versions(
        self, agent: str, tenant: str, named_contents: Iterable[tuple[str, bytes]], kind: FileKind
    ) -> tuple[list[CatalogFile], list[_StagedVersion]]:
        """Return the file for each of `named_contents`, and the staged versions. The last content of a name wins."""
        tenant_files = _key_by_name(self.list_tenant_files(agent, tenant))
        contents = [(sanitize_stored_name(untrusted_name, kind), data) for untrusted_name, data in named_contents]
        contents_by_key = {normalize_name(name): (name, data) for name, data in contents}
        versions: dict[str, _StagedVersion] = {}
        try:
            for key, (name, data) in contents_by_key.items():
                versions[key] = self._stage_version(agent, tenant, name, data, kind, tenant_files.get(key))
            for version in versions.values():
                _reject_directory(version.file.path)  # A later name may have created a directory with this path.
        except OSError:
            discard_staged_files([move for version in versions.values() for move in version.moves])
            self.home.remove_empty_directories(tenant)
            raise
        return [versions[normalize_name(name)].file for name, _ in contents], list(versions.values())

    def _stage_version(
        self, agent: str, tenant: str, name: str, data: bytes, kind: FileKind, current_file: CatalogFile | None
    ) -> _StagedVersion:
        """Stage `data` as the version after `current_file`, or raise OSError. Identical content needs no moves."""
        get_directory = {
            "uploads": self.home.get_uploads_directory,
            "written": self.home.get_written_directory,
            "wiki": self.home.get_wiki_directory,
        }[kind]
        if current_file:
            owning_agent, _, relative_name = self.home.parse_file_path(current_file.path)
            file = CatalogFile(current_file.name, get_directory(owning_agent, tenant) / relative_name, kind)
        else:
            file = CatalogFile(name, get_directory(agent, tenant) / name.removeprefix(WIKI_PREFIX), kind)
        if (
            current_file
            and current_file.kind in (kind, "uploads")
            and compute_file_fingerprint(current_file.path) == compute_bytes_fingerprint(data)
        ):
            return _StagedVersion(self._get_version(tenant, current_file, None), current_file)
        # A name that cannot be stored must fail here, before the transaction commits.
        if len(os.fsencode(name)) > MAX_NAME_BYTES:
            raise OSError(errno.ENAMETOOLONG, os.strerror(errno.ENAMETOOLONG))
        _reject_directory(file.path)
        file.path.parent.mkdir(parents=True, exist_ok=True, mode=0o700)
        file = self._get_version(tenant, file, None)
        if not current_file:
            return _StagedVersion(file, None, moves=[build_move(stage_file(self.home, file.path, data), file.path)])
        archived_path = FileVersionStore(self.home, tenant).get_version_path(current_file.path, str(file.version))
        archived_path.parent.mkdir(parents=True, exist_ok=True, mode=0o700)
        archive_move = build_move(current_file.path, archived_path)
        staged_path = stage_file(self.home, file.path, data)
        if file.path == current_file.path:
            moves = [build_move(staged_path, file.path, backup=archived_path)]
        else:
            moves = [build_move(staged_path, file.path), archive_move]
        return _StagedVersion(replace(file, version=file.version + 1), current_file, archived_path, moves)

    def _update_references(self, tenant: str, version: _StagedVersion) -> None:
        """Keep a new file from inheriting a deleted file's id, and keep the content of queued outbound messages."""
        if not version.replaced_file and version.file.kind != "wiki":
            self.store.file_ids.retire_id(tenant, self.get_file_key(version.file.path))
        if version.replaced_file and version.archived_path:
            self.store.outbox.update_file_path(
                self.home.get_relative_path(version.replaced_file.path),
                self.home.get_relative_path(version.archived_path),
            )


def _reject_directory(path: Path) -> None:
    if path.is_dir():
        raise IsADirectoryError(errno.EISDIR, os.strerror(errno.EISDIR))


def normalize_name(name: str) -> str:
    """Return the form in which the default macOS file system compares names."""
    return unicodedata.normalize("NFC", name).casefold()


def sanitize_stored_name(untrusted_name: str, kind: FileKind) -> str:
    """Return a safe relative name. Only a wiki page can start with a reserved prefix."""
    if kind == "wiki":
        return f"{WIKI_PREFIX}{normalize_page_name(untrusted_name.rpartition('/')[2])}.md"
    parts = [sanitize_filename(part) for part in re.split(r"[/\\]", untrusted_name) if part.strip(". ")]
    name = "/".join(parts) or "file"
    return f"_{name}" if normalize_name(name).startswith((WIKI_PREFIX, SKILLS_PREFIX)) else name


def _key_by_name(files: Iterable[CatalogFile]) -> dict[str, CatalogFile]:
    return {normalize_name(file.name): file for file in files}


def _match_file(requested_name: str, files_by_name: dict[str, CatalogFile]) -> CatalogFile:
    """Match the normalized `requested_name` exactly, then as a path suffix, and then without punctuation."""
    if requested_name in files_by_name:
        return files_by_name[requested_name]
    path_suffix = f"/{requested_name.removeprefix(KNOWLEDGE_PREFIX)}"
    matches = [file for name, file in files_by_name.items() if f"/{name}".endswith(path_suffix)]
    fuzzy_key = _get_fuzzy_key(requested_name)
    if fuzzy_key and not matches:
        matches = [
            file
            for name, file in files_by_name.items()
            if fuzzy_key in (_get_fuzzy_key(name), _get_fuzzy_key(PurePosixPath(name).stem))
        ]
    if len(matches) > 1:
        matching_names = ", ".join(file.name for file in matches[:MAX_ERROR_OPTIONS])
        raise ToolError(f"Several files fit that name, so say which: {matching_names}.")
    if matches:
        return matches[0]
    truncated_name = requested_name[:MAX_ERROR_NAME_CHARS]
    similar_names = difflib.get_close_matches(truncated_name, files_by_name, cutoff=0.6)
    suggestions = ", ".join(files_by_name[name].name for name in similar_names)
    hint = f"the nearest are {suggestions}." if suggestions else "see list_files."
    raise UnknownFileError(f"There is no file {truncated_name}: {hint}")


def _get_fuzzy_key(name: str) -> str:
    """Return the letters and digits of the last path component of `name`."""
    return re.sub(r"[\W_]+", "", name.rpartition("/")[2])


def _get_file_kind(directory_kind: str) -> FileKind:
    match directory_kind:
        case "wiki" | "written":
            return directory_kind
    return "uploads"
