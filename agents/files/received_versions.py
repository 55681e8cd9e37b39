"""Lookup of the file versions that an earlier message brought.

A message's provenance has the fingerprints of its files, and `ReceivedDocument` has the name under which each
attachment was stored. Together they identify the versions, even after version numbers were reused. These functions
block.
"""

from collections.abc import Collection, Iterable
from dataclasses import replace
from pathlib import Path

from agents.files.catalog import CatalogFile, FileCatalog, FileKind, normalize_name
from agents.files.name_matching import strip_copy_number
from knowledge.documents.filesystem import sanitize_filename
from memory.home import compute_file_fingerprint


def is_zip_name(name: str) -> bool:
    return name.lower().endswith(".zip")


def select_stored_files(stored_name: str, files: Iterable[CatalogFile]) -> list[CatalogFile]:
    """Return the file `stored_name` or, if that ends with a slash, the files in that directory."""
    key = normalize_name(stored_name)
    if key.endswith("/"):
        return [file for file in files if normalize_name(file.name).startswith(key)]
    return [file for file in files if normalize_name(file.name) == key]


def select_candidate_files(attachment_name: str, files: Iterable[CatalogFile]) -> list[CatalogFile]:
    """Return the files that an attachment can have become, for a message that did not record its stored name."""
    name = sanitize_filename(attachment_name)
    if is_zip_name(name):
        return [file for file in files if "/" in file.name]
    key = normalize_name(strip_copy_number(name))
    return [file for file in files if normalize_name(strip_copy_number(Path(file.name).name)) == key]


def find_versions(
    file_catalog: FileCatalog, tenant: str, files: Iterable[CatalogFile], fingerprints: Collection[str]
) -> dict[CatalogFile, str]:
    """Map the newest version of each of `files` that has one of `fingerprints` to that fingerprint.

    An agent's edit is skipped, because it inherits the provenance of the version that it replaces.
    A version has the name of its file, without the "@" suffix.
    """
    file_sizes = {int(fingerprint.partition(":")[0]) for fingerprint in fingerprints if fingerprint}
    fingerprints_by_version = {}
    for file in files:
        for version in _list_versions(file_catalog, tenant, file):
            if version.kind == "written" or version.size_bytes not in file_sizes:
                continue
            fingerprint = compute_file_fingerprint(version.path)
            if fingerprint in fingerprints:
                fingerprints_by_version[version] = fingerprint
                break
    return fingerprints_by_version


def _list_versions(file_catalog: FileCatalog, tenant: str, file: CatalogFile) -> list[CatalogFile]:
    """Return all versions of `file`, newest first."""
    previous_paths = file_catalog.list_previous_versions(tenant, file)
    versions = [replace(file, version=max(previous_paths, default=0) + 1)]
    for number, path in reversed(previous_paths.items()):
        _, directory_kind, _ = file_catalog.home.parse_file_path(path)
        kind: FileKind = "uploads" if directory_kind == "uploads" else "written"
        versions.append(CatalogFile(file.name, path, kind, number, is_outdated=True))
    return versions
