"""Storage of uploaded documents and zips, and their descriptions for the model."""

import asyncio
import tempfile
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

from agents.files import version_matching
from agents.files.archives import ExtractedZip, NamedContent, extract_zip
from agents.files.catalog import CatalogFile, FileCatalog, normalize_name
from agents.files.name_matching import strip_copy_number
from agents.files.received_versions import find_versions, is_zip_name, select_stored_files
from knowledge.documents.filesystem import sanitize_filename
from knowledge.errors import ParseError
from knowledge.parsers import formats
from memory.home import compute_bytes_fingerprint

MAX_LISTED_FILES = 40
MAX_LISTED_NAME_CHARS = 120
MAX_ZIP_ERROR_NOTICES = 3
# The files of a zip that exceeds either limit are listed, but are not injected into the prompt.
MAX_INJECTED_FILES = 12
MAX_INJECTED_BYTES = 60_000
# An upload that matches no file within these limits is kept as another file.
MAX_COMPARED_FILES = 4
COMPARISON_TIMEOUT_SECONDS = 10
DOWNLOAD_PREFIX = ".arriving-"  # Directory scans ignore a name that starts with a dot.


@dataclass
class UploadResult:
    """What one document or zip adds to its message."""

    stored_name: str  # The name of the file or, with a trailing slash, of the directory of a zip's files.
    files: list[CatalogFile]
    names_to_inject: list[str] = field(default_factory=list)  # Versioned names, such as "config.py@2".
    descriptions: list[str] = field(default_factory=list)  # For the model.
    notices: list[str] = field(default_factory=list)  # For the user.
    parse_error: str = ""  # The reason why the document cannot be parsed. It is stored regardless.


@dataclass(frozen=True, kw_only=True)
class UploadWriter:
    """Saves uploads for one message. The caller serializes a tenant's uploads, so that two never take one name."""

    file_catalog: FileCatalog
    agent: str
    tenant: str
    # If false, no existing file is replaced or shadowed, and no existing directory gains a file.
    can_replace: bool
    record_fingerprints: Callable[[list[str]], None]  # It is called before the contents are written.

    async def save_upload(self, untrusted_name: str, data: bytes) -> UploadResult:
        """Save a document, or the files in a zip. Raise ParseError for an invalid zip, or OSError."""
        name = sanitize_filename(untrusted_name)
        if self.can_replace:
            files = await asyncio.to_thread(self.file_catalog.list_tenant_files, self.agent, self.tenant)
        else:
            files = await self.file_catalog.list_files(self.agent, self.tenant)
        save = self._save_zip if is_zip_name(name) else self._save_document
        return await save(name, data, files)

    async def _save_document(self, name: str, data: bytes, files: list[CatalogFile]) -> UploadResult:
        fingerprints = await self._record_contents([(name, data)])
        same_name_files = await asyncio.to_thread(version_matching.list_same_name_files, name, files)
        identical_versions = await asyncio.to_thread(
            find_versions, self.file_catalog, self.tenant, same_name_files, fingerprints
        )
        identical_version = min(identical_versions, key=lambda version: version.is_outdated, default=None)
        if identical_version and not self.can_replace:
            return describe_versions(name, identical_version.name, [identical_version])
        revised_file = identical_version
        if self.can_replace and not revised_file:
            revised_file = await self._find_revised_file(name, data, same_name_files, files)
        if revised_file:
            stored_name = revised_file.name
        else:
            stored_name = await self._allocate_name(name, files)
        result = await self._save_contents(stored_name, [(stored_name, data)])
        (file,) = result.files
        is_renamed = normalize_name(stored_name) != normalize_name(name)
        if revised_file and (not identical_version or identical_version.is_outdated):
            _describe_revision(name, file, result, is_renamed=is_renamed)
        elif is_renamed and revised_file:
            result.descriptions.append(f"Sent the file {name}, which is the same as {stored_name}")
            result.notices.append(f"I already have this {name}, as {stored_name}.")
        elif is_renamed:
            other_names = _format_names([other.name for other in same_name_files]) or "one of a similar name"
            result.descriptions.append(
                f"Sent the file {name}, which is stored as {stored_name}, because it differs from {other_names}. "
                "All of them are kept"
            )
            result.notices.append(f"I already have a file called {name}, so I keep this one too, as {stored_name}.")
        else:
            result.descriptions.append(f"Sent the file {file.name}")
        return result

    async def _find_revised_file(
        self, name: str, data: bytes, same_name_files: list[CatalogFile], tenant_files: list[CatalogFile]
    ) -> CatalogFile | None:
        """Return the file of which `data` is a revision, if there is one."""
        if formats.is_text_format(Path(name)):

            def score_text_files() -> dict[CatalogFile, float]:
                working_file = version_matching.find_working_file(name, data, tenant_files)
                candidates = [*same_name_files, *filter(None, [working_file])]
                return {file: version_matching.compute_text_revision_score(file, data) for file in candidates}

            scores = await asyncio.to_thread(score_text_files)
        else:
            scores = await self._score_binary_files(name, data, same_name_files)
        return max((file for file in scores if scores[file]), key=scores.__getitem__, default=None)

    async def _score_binary_files(self, name: str, data: bytes, files: list[CatalogFile]) -> dict[CatalogFile, float]:
        """Return the revision scores of the newest of `files`, from the text that worker processes extract."""
        scores: dict[CatalogFile, float] = {}
        if not files:
            return scores
        newest_files = sorted(files, key=lambda file: file.modified_at, reverse=True)[:MAX_COMPARED_FILES]
        directory = self.file_catalog.home.get_uploads_directory(self.agent, self.tenant)
        directory.mkdir(parents=True, exist_ok=True, mode=0o700)
        with (
            tempfile.NamedTemporaryFile(prefix=DOWNLOAD_PREFIX, suffix=Path(name).suffix, dir=directory) as stream,
            suppress(ParseError, TimeoutError),
        ):
            temporary_path = Path(stream.name)
            await asyncio.to_thread(temporary_path.write_bytes, data)
            async with asyncio.timeout(COMPARISON_TIMEOUT_SECONDS):
                new_text = await self._extract_text(temporary_path)
                for file in newest_files:
                    old_text = await self._extract_text(file.path)
                    scores[file] = await asyncio.to_thread(
                        version_matching.compute_revision_score, file.path, old_text, new_text
                    )
        return scores

    async def _extract_text(self, path: Path) -> str:
        """Return the text of a document, or an empty string if it has pages that are not transcribed."""
        contents = await self.file_catalog.document_store.get_contents(path)
        return "" if contents.pending_pages else await asyncio.to_thread(contents.get_text, contents.full_span)

    async def _save_zip(self, name: str, data: bytes, files: list[CatalogFile]) -> UploadResult:
        archive = await asyncio.to_thread(extract_zip, name, data)
        fingerprints = await self._record_contents(archive.named_contents)
        root_directory = version_matching.get_root_directory(archive.named_contents)
        top_name, _, subdirectory = root_directory.partition("/")
        directory = None
        if self.can_replace:
            directory = await asyncio.to_thread(version_matching.resolve_zip_directory, archive.named_contents, files)
        elif stored_copy := await asyncio.to_thread(self._find_stored_zip, name, top_name, fingerprints, files):
            return stored_copy
        is_renamed = False
        if directory is None:
            directory = f"{await self._allocate_name(top_name, files)}/{subdirectory}"
            is_renamed = directory != root_directory
        named_contents = [
            (directory + member_name.removeprefix(root_directory), content)
            for member_name, content in archive.named_contents
        ]
        unchanged_names, replaced_names, missing_names = await asyncio.to_thread(
            version_matching.compare_with_existing, directory, named_contents, files
        )
        result = await self._save_contents(directory, named_contents)
        result.notices = result.notices[:MAX_ZIP_ERROR_NOTICES]
        if is_renamed:
            result.notices.append(f"The name {top_name} is in use, so I keep the files of {name} in {directory}.")
        if replaced_names:
            result.notices.append(
                f"From {name} I keep new versions of {_format_names(replaced_names)}. "
                "The earlier versions are kept, but not searched."
            )
        _describe_zip_files(name, result, unchanged_names, missing_names)
        _describe_zip_omissions(name, archive, result)
        return result

    def _find_stored_zip(
        self, name: str, top_name: str, fingerprints: set[str], files: list[CatalogFile]
    ) -> UploadResult | None:
        """Return the stored versions if a directory named after the zip has all of `fingerprints`. This blocks."""
        key = normalize_name(top_name)
        for directory_name in sorted({file.name.partition("/")[0] for file in files}):
            if key in (normalize_name(directory_name), normalize_name(strip_copy_number(directory_name))):
                directory_files = select_stored_files(f"{directory_name}/", files)
                versions = find_versions(self.file_catalog, self.tenant, directory_files, fingerprints)
                if set(versions.values()) == fingerprints:
                    return describe_versions(name, f"{directory_name}/", list(versions))
        return None

    async def _allocate_name(self, name: str, files: list[CatalogFile]) -> str:
        return await asyncio.to_thread(version_matching.allocate_file_name, name, files, is_strict=not self.can_replace)

    async def _record_contents(self, named_contents: Sequence[NamedContent]) -> set[str]:
        """Pass the fingerprints of `named_contents` to `record_fingerprints`, and return them."""
        fingerprints = await asyncio.to_thread(lambda: [compute_bytes_fingerprint(data) for _, data in named_contents])
        self.record_fingerprints(fingerprints)
        return set(fingerprints)

    async def _save_contents(self, stored_name: str, named_contents: list[NamedContent]) -> UploadResult:
        """Save and index `named_contents`, and report the errors that indexing them produced."""
        catalog = self.file_catalog
        files = await catalog.save_files(self.agent, self.tenant, named_contents, "uploads")
        result = UploadResult(stored_name, files)
        for file in files:
            directory = catalog.home.get_tenant_directory(file.path)
            if document := catalog.document_store.find_document_with_error(directory, file.path):
                if document.is_rejected and not stored_name.endswith("/"):
                    result.parse_error = str(document.error)
                    return result
                result.notices.append(f"{file.name}: {document.error}")
            result.names_to_inject.append(_get_versioned_name(file))
        return result


def describe_versions(attachment_name: str, stored_name: str, versions: list[CatalogFile]) -> UploadResult:
    """Return the result for an attachment that is already stored as `versions`, which is empty if it was removed."""
    result = UploadResult(stored_name, versions)
    listing = _format_names([_get_versioned_name(file) if file.is_outdated else file.name for file in versions])
    if not versions:
        result.descriptions.append(f"Sent {attachment_name}, which has been removed since, so you cannot see it")
        result.notices.append(f"{attachment_name} has been removed: send it again if I should have it.")
    elif is_zip_name(attachment_name):
        result.descriptions.append(f"Sent {attachment_name}, which is unpacked as {listing}")
    else:
        result.descriptions.append(f"Sent the file {listing}")
    if outdated_names := [file.name for file in versions if file.is_outdated]:
        result.descriptions.append(f"Changed since then: {_format_names(outdated_names)}")
    if is_zip_name(attachment_name) and _exceeds_injection_limits(versions):
        result.descriptions.append("You are shown none of them: read what you need")
    else:
        result.names_to_inject = [_get_versioned_name(file) for file in versions]
    return result


def _describe_revision(name: str, file: CatalogFile, result: UploadResult, *, is_renamed: bool) -> None:
    previous_name = f"{file.name}@{file.version - 1}"
    if is_renamed:
        result.descriptions.append(f"Sent the file {name}, which is now the current version of {file.name}")
        notice = f"I keep {name} as the new version of {file.name}."
    else:
        result.descriptions.append(f"Sent the file {file.name}")
        notice = f"I keep {name} as the new version of the file of that name."
    result.notices.append(f"{notice} The earlier one is kept as {previous_name}, but is not searched.")


def _describe_zip_files(name: str, result: UploadResult, unchanged_names: list[str], missing_names: list[str]) -> None:
    descriptions = result.descriptions
    changed_files = [file for file in result.files if file.name not in unchanged_names]
    listing = _format_names([file.name for file in changed_files])
    if unchanged_names:
        changes = f"New or changed: {listing}. The rest is as it was" if changed_files else "Nothing in it has changed"
        descriptions.append(f"Sent {name}, the current version of the files in {result.stored_name}. {changes}")
    else:
        descriptions.append(f"Sent {name}, which is unpacked as {listing}")
    if _exceeds_injection_limits(result.files):
        injected_files = [] if _exceeds_injection_limits(changed_files) else changed_files
        result.names_to_inject = [_get_versioned_name(file) for file in injected_files]
        descriptions.append(f"You are shown {'only those' if injected_files else 'none of them'}: read what you need")
    if unchanged_names and missing_names:
        descriptions.append(f"Not in this zip, so perhaps deleted: {_format_names(missing_names)}")


def _describe_zip_omissions(name: str, archive: ExtractedZip, result: UploadResult) -> None:
    if archive.hidden_names:
        listing = _format_names(archive.hidden_names)
        result.descriptions.append(f"It also has hidden files, which you cannot see unless pasted: {listing}")
    if archive.unreadable_paths:
        listing = _format_names(archive.unreadable_paths)
        result.descriptions.append(f"Left out, as not text: {listing}")
        result.notices.append(f"From {name} I kept only text and documents, and so not {listing}.")
    if archive.overlong_paths:
        listing = _format_names(archive.overlong_paths)
        result.descriptions.append(f"Left out, as the path is too long: {listing}")
        result.notices.append(f"From {name} I did not keep these, whose paths are too long: {listing}.")
    if archive.renames:
        listing = _format_names([f"{path} as {base_name}" for path, base_name in archive.renames])
        result.notices.append(f"Some names in {name} cannot be told apart on disk, so I keep {listing}.")


def _get_versioned_name(file: CatalogFile) -> str:
    return f"{file.name}@{file.version}"


def _exceeds_injection_limits(files: list[CatalogFile]) -> bool:
    return len(files) > MAX_INJECTED_FILES or sum(file.size_bytes for file in files) > MAX_INJECTED_BYTES


def _format_names(names: list[str]) -> str:
    """Return the first `MAX_LISTED_FILES` of `names` on one line, followed by the number of the others."""
    listing = ", ".join(" ".join(name.split())[-MAX_LISTED_NAME_CHARS:] for name in names[:MAX_LISTED_FILES])
    omitted_count = len(names) - MAX_LISTED_FILES
    return f"{listing} and {omitted_count} more" if omitted_count > 0 else listing
