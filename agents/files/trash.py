"""Removal of a tenant's file that can be undone until it expires.

A removed file's versions stay in the versions directory, where /forget, backups and exports reach them. A tag in
their names, `removed-<timestamp>-<file id>`, hides them from the catalog.
"""

import asyncio
import re
from dataclasses import dataclass
from pathlib import Path

from agents.files.catalog import FileCatalog, normalize_name
from memory.home import Home
from memory.journal import build_move
from memory.store import Store
from memory.versions import REMOVED_VERSION_PREFIX, FileVersionStore
from runtime.errors import UserError

RETENTION_SECONDS = 24 * 3600
# The stem of a removed version is the tag, followed by the version number or by "current".
REMOVED_STEM_PATTERN = re.compile(
    rf"(?P<tag>{REMOVED_VERSION_PREFIX}(?P<timestamp>\d+)-(?P<file_id>\d+))-(?P<version>\d+|current)"
)


@dataclass(kw_only=True)
class FileTrash:
    """Removes, restores and purges files by their ids."""

    store: Store
    home: Home
    file_catalog: FileCatalog

    async def remove_file(self, agent: str, tenant: str, file_id: int) -> str:
        """Remove all versions of a tenant's file, and return its name. Raise UserError for an unknown `file_id`.

        Removing a removed file again changes nothing, so a command can be repeated after a crash.
        """
        async with self.file_catalog.get_write_lock(tenant):
            if removed_paths := await self._list_removed_paths(tenant, file_id):
                return self.home.parse_file_path(removed_paths[0])[2]
            file = await self.file_catalog.get_tenant_file(agent, tenant, file_id)
            tag = f"{REMOVED_VERSION_PREFIX}{int(self.store.clock())}-{file_id}"
            versions = FileVersionStore(self.home, tenant)
            previous_paths = await asyncio.to_thread(versions.list_previous_versions, file.path)
            moves = [build_move(path, path.with_stem(f"{tag}-{number}")) for number, path in previous_paths.items()]
            removed_path = versions.get_version_path(file.path, f"{tag}-current")
            moves.append(build_move(file.path, removed_path))
            with self.store.db.begin_transaction():
                self.store.file_ids.mark_removed(file_id, tag)
                self.store.file_journal.commit_moves(moves)
            self.home.remove_empty_directories(tenant)
        # The versions are indexed first, so that the transcriptions of a scan are never orphaned.
        await self.file_catalog.index_paths(removed_path, *previous_paths.values())
        await self.file_catalog.index_paths(file.path)
        return file.name

    async def restore_file(self, agent: str, tenant: str, file_id: int) -> str:
        """Restore a removed file with its id and versions, and return its name. Raise UserError if that fails.

        Restoring a current file changes nothing, so a command can be repeated after a crash.
        """
        async with self.file_catalog.get_write_lock(tenant):
            if file := (await self.file_catalog.get_tenant_files_by_id(agent, tenant)).get(file_id):
                return file.name
            tenant_files = await asyncio.to_thread(self.file_catalog.list_tenant_files, agent, tenant)
            removed_paths = await self._list_removed_paths(tenant, file_id)
            if not removed_paths:
                raise UserError(f"File {file_id} cannot be restored: it is unknown, or has been deleted for good.")
            # The last path is the newest version, which is not the current one if /forget has erased that.
            *previous_paths, latest_path = removed_paths
            _, _, name = self.home.parse_file_path(latest_path)
            for file in tenant_files:
                # A file also conflicts with a directory of the same name.
                shorter_key, longer_key = sorted(f"{normalize_name(each)}/" for each in (file.name, name))
                if longer_key.startswith(shorter_key):
                    raise UserError(f"Another file is named {file.name} now: remove that one first.")
            current_path = FileVersionStore(self.home, tenant).get_current_path(latest_path)
            moves = [build_move(path, path.with_stem(path.stem.rpartition("-")[2])) for path in previous_paths]
            moves.append(build_move(latest_path, current_path))
            with self.store.db.begin_transaction():
                self.store.file_ids.move_id(file_id, tenant, self.file_catalog.get_file_key(current_path))
                self.store.file_journal.commit_moves(moves)
        await self.file_catalog.index_paths(current_path)
        await self.file_catalog.index_paths(*removed_paths)
        return name

    async def purge_expired_files(self) -> None:
        """Delete the files that were removed at least `RETENTION_SECONDS` ago, with their renditions."""
        expiry_timestamp = self.store.clock() - RETENTION_SECONDS
        for directory in await asyncio.to_thread(self.home.list_version_directories, "*"):
            async with self.file_catalog.get_write_lock(directory.name):
                tags = await asyncio.to_thread(self._delete_expired_versions, directory, expiry_timestamp)
            if not tags:
                continue
            for tag in tags:
                self.store.file_ids.delete_removed(tag)
            await self.file_catalog.index_paths(directory)
            self.file_catalog.document_store.delete_orphaned_scans()

    def _delete_expired_versions(self, directory: Path, expiry_timestamp: float) -> set[str]:
        """Delete the versions in `directory` that were removed by `expiry_timestamp`, and return their tags."""
        tenant = directory.name
        tags = set()
        for path, match in _find_removed_versions(directory).items():
            if int(match["timestamp"]) <= expiry_timestamp:
                for expired_path in (*self.home.list_renditions(tenant, path), path):
                    expired_path.unlink(missing_ok=True)
                tags.add(match["tag"])
        if tags:
            self.home.remove_empty_directories(tenant)
        return tags

    async def _list_removed_paths(self, tenant: str, file_id: int) -> list[Path]:
        """Return the versions of the removed file `file_id`, oldest first.

        They are found by their names, because a database that was restored from a backup may lack the id.
        """
        versions_by_path: dict[Path, str] = {}
        for directory in self.home.list_version_directories(tenant):
            matches = await asyncio.to_thread(_find_removed_versions, directory)
            versions_by_path |= {
                path: match["version"] for path, match in matches.items() if int(match["file_id"]) == file_id
            }
        return sorted(versions_by_path, key=lambda path: float(versions_by_path[path].replace("current", "inf")))


def _find_removed_versions(directory: Path) -> dict[Path, re.Match[str]]:
    """Map each removed version under `directory` to its match of `REMOVED_STEM_PATTERN`. This blocks."""
    paths = (path for path in directory.rglob(f"{REMOVED_VERSION_PREFIX}*") if path.is_file())
    return {path: match for path in paths if (match := REMOVED_STEM_PATTERN.fullmatch(path.stem))}
