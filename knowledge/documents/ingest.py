"""Copies files into an indexed directory. A copy overwrites only an unmodified earlier copy of the same source."""

import asyncio
import os
import shutil
import tempfile
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Annotated, Literal

import psutil

from knowledge.documents import filesystem
from knowledge.documents.filesystem import FileIssue
from knowledge.documents.indexer import DirectoryIndexer, ProgressCallback
from knowledge.documents.repository import Document
from knowledge.errors import ParseError
from knowledge.parsers import formats
from runtime.files import atomic_write
from runtime.serialization import StoredAs


@dataclass(frozen=True)
class IngestReport:
    """The file and chunk counts of one ingestion, and the files that could not be parsed completely."""

    added_count: Annotated[int, StoredAs("added")]
    updated_count: Annotated[int, StoredAs("updated")]
    unchanged_count: Annotated[int, StoredAs("unchanged")]
    chunk_count: Annotated[int, StoredAs("passages")]
    errors: Annotated[list[FileIssue], StoredAs("problems")]
    warnings: Annotated[list[FileIssue], StoredAs("gaps")]  # The files that were indexed only in part.


@dataclass(frozen=True)
class CopyResult:
    name: str  # The path of the copy, relative to the indexed directory.
    source_uri: str
    digest: str
    outcome: Literal["added", "updated", "unchanged"]


@dataclass(frozen=True)
class StagedFile:
    """A file to ingest. Only `staged_path` is opened, because macOS denies a service Downloads and Documents."""

    source: str
    name: str
    staged_path: Annotated[str, StoredAs("staged")]


@contextmanager
def stage_files(
    paths: Sequence[Path], staging_root: Path, on_progress: ProgressCallback | None = None
) -> Iterator[tuple[list[StagedFile], list[FileIssue]]]:
    """Yield temporary copies of the files under `paths`, and the failures. This runs in the CLI process."""
    staging_root.mkdir(parents=True, exist_ok=True, mode=0o700)
    _remove_abandoned_directories(staging_root)
    issues: list[FileIssue] = []
    sources = list(_iter_source_files(paths, issues))
    staged_files = []
    with tempfile.TemporaryDirectory(prefix=f"{os.getpid()}-", dir=staging_root) as directory:
        for number, (source_path, name) in enumerate(sources, 1):
            with _collect_errors(issues, name):
                formats.validate_file(source_path)
                staged_path = shutil.copyfile(source_path, Path(directory, f"{number}{source_path.suffix}"))
                staged_files.append(StagedFile(str(source_path), name, str(staged_path)))
            if on_progress:
                on_progress(number, len(sources))
        yield staged_files, issues


def _remove_abandoned_directories(staging_root: Path) -> None:
    """Remove the staging directories of processes that were killed."""
    for directory in staging_root.glob("[0-9]*-*"):
        pid = int(directory.name.partition("-")[0])
        if not psutil.pid_exists(pid):
            shutil.rmtree(directory, ignore_errors=True)


async def ingest_files(
    indexer: DirectoryIndexer, files: Sequence[StagedFile], on_progress: ProgressCallback | None
) -> IngestReport:
    """Copy `files` into the indexer's directory and index them. The caller must hold `indexer.lock`."""
    repository = indexer.documents
    await indexer.sync_directory(on_progress)
    errors: list[FileIssue] = []
    copies = await _copy_files(indexer, files, errors)
    for document in repository.list_with_errors():
        if document.name in copies and copies[document.name].outcome == "unchanged":
            # Ingesting a failed file again retries it, although it has not changed.
            await repository.save_document(replace(document, stat_signature=""))
    repository.commit_pending()
    errors += [issue for issue in await indexer.sync_directory(on_progress) if issue.name in copies]
    documents = [document for document in repository.list_all() if document.name in copies]
    for document in documents:
        copy = copies[document.name]
        if document.source in (None, copy.source_uri) and document.source_digest != copy.digest:
            await repository.save_document(replace(document, source=copy.source_uri, source_digest=copy.digest))
    repository.commit_pending()
    indexed_documents = [document for document in documents if not document.is_rejected]
    outcome_counts = Counter(copies[document.name].outcome for document in indexed_documents)
    omissions = [FileIssue(document.name, indexer.describe_omissions(document)) for document in indexed_documents]
    return IngestReport(
        added_count=outcome_counts["added"],
        updated_count=outcome_counts["updated"],
        unchanged_count=outcome_counts["unchanged"],
        chunk_count=sum(document.chunk_count for document in documents),
        errors=errors,
        warnings=[issue for issue in omissions if issue.reason],
    )


async def _copy_files(
    indexer: DirectoryIndexer, files: Sequence[StagedFile], issues: list[FileIssue]
) -> dict[str, CopyResult]:
    """Return the result of each successful copy by document name, and append the failures to `issues`."""
    documents_by_source: dict[str, list[Document]] = {}
    for document in indexer.documents.list_all():
        if document.source:
            documents_by_source.setdefault(document.source, []).append(document)
    copies: dict[str, CopyResult] = {}
    resolved_directory = indexer.directory.resolve()
    for file in files:
        source_path = Path(file.source)
        source_uri = source_path.as_uri()
        name = file.name
        if source_path.is_relative_to(resolved_directory):
            name = source_path.relative_to(resolved_directory).as_posix()
        previous_copies = documents_by_source.get(source_uri, [])
        with _collect_errors(issues, name):
            copy = await asyncio.to_thread(
                _copy_file, Path(file.staged_path), source_uri, indexer.directory, name, previous_copies
            )
            copies.setdefault(copy.name, copy)
    return copies


@contextmanager
def _collect_errors(issues: list[FileIssue], name: str) -> Iterator[None]:
    """Suppress a ParseError or an OSError, and append it to `issues` under `name`."""
    try:
        yield
    except ParseError as error:
        issues.append(FileIssue(name, str(error)))
    except OSError as error:
        issues.append(FileIssue(name, f"It cannot be copied ({error.strerror}): check its path and the disk."))


def _iter_source_files(paths: Sequence[Path], issues: list[FileIssue]) -> Iterator[tuple[Path, str]]:
    """Yield the real path and the document name of each file under `paths`."""
    for path in paths:
        real_path = Path(os.path.realpath(path))
        name = filesystem.sanitize_filename(os.path.abspath(path))  # noqa: PTH100
        if os.path.isdir(real_path) and real_path.suffix not in filesystem.BUNDLE_SUFFIXES:  # noqa: PTH112
            relative_names = [relative_name for relative_name, _ in filesystem.scan_directory(real_path, issues)]
            if not relative_names:
                issues.append(FileIssue(name, "It is a folder with no files to add: check its path."))
            for relative_name in relative_names:
                yield real_path / relative_name, f"{name}/{relative_name}"
        elif filesystem.IGNORED_NAME_PATTERN.fullmatch(path.name):
            issues.append(FileIssue(path.name, "It is a hidden or temporary file: rename it to add it."))
        else:
            yield real_path, name


def _copy_file(
    staged_path: Path, source_uri: str, directory: Path, name: str, previous_copies: list[Document]
) -> CopyResult:
    digest = filesystem.compute_file_digest(staged_path)
    for document in previous_copies:
        if document.source_digest == digest:
            return CopyResult(document.name, source_uri, digest, "unchanged")
    for document in previous_copies:
        is_unmodified = _compute_existing_digest(document.path) == document.source_digest
        if is_unmodified:
            _copy_atomically(staged_path, document.path)
            return CopyResult(document.name, source_uri, digest, "updated")
    candidates = filesystem.iter_numbered_paths(directory / name)
    target_path = next(path for path in candidates if _compute_existing_digest(path) in (None, digest))
    target_name = target_path.relative_to(directory).as_posix()
    if target_path.exists():
        return CopyResult(target_name, source_uri, digest, "unchanged")
    _copy_atomically(staged_path, target_path)
    return CopyResult(target_name, source_uri, digest, "added")


def _compute_existing_digest(path: Path) -> str | None:
    """Return the file's digest, None if `path` is unused, or a placeholder that is equal to no digest."""
    if not os.path.lexists(path):
        return None
    try:
        return "link" if path.is_symlink() else filesystem.compute_file_digest(path)
    except ParseError, OSError:
        return "unreadable"


def _copy_atomically(source_path: Path, target_path: Path) -> None:
    with atomic_write(target_path, fsync=False) as temporary_path:
        shutil.copyfile(source_path, temporary_path)
