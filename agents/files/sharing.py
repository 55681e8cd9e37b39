"""Moves a tenant's file to an agent's knowledge directory, which all of its users can read, and back."""

import asyncio
import re
import shutil
from dataclasses import dataclass
from pathlib import Path

from agents.files.catalog import FileCatalog, normalize_name
from knowledge.documents.filesystem import allocate_unique_path
from memory.home import Home, fsync_path
from memory.journal import STAGED_FILE_PREFIX, FileMove, build_move
from memory.repositories.file_ids import SHARED_TENANT, FileShare, build_file_key
from memory.store import Store
from runtime.errors import UserError

# While file 7 is shared, its version 2 has the stem "2-shared-7", which hides it from the catalog.
SHARED_VERSION_INFIX = "-shared-"


@dataclass(kw_only=True)
class FileSharing:
    """Shares and unshares files by their ids. A file keeps its id throughout.

    A command is replayed after a crash, so repeating an operation changes nothing and returns the same name.
    """

    store: Store
    home: Home
    file_catalog: FileCatalog

    def list_shares(self, tenant: str) -> list[FileShare]:
        """Return the shares of the tenant whose files are still in their knowledge directories."""
        return [share for share in self.store.file_ids.list_shares(tenant) if self._get_shared_path(share).is_file()]

    async def share_file(self, agent: str, tenant: str, file_id: int) -> str:
        """Move a tenant's file to the knowledge directory of `agent`, and return its name, or raise UserError."""
        directory = self.home.get_knowledge_directory(agent)
        async with self.file_catalog.get_write_lock(tenant):
            share = self._find_share(tenant, file_id)
            if share and share.agent == agent:
                return share.original_name
            file = await self.file_catalog.get_tenant_file(agent, tenant, file_id)
            shared_path = allocate_unique_path(directory, file.name)
            _, kind, name = self.home.parse_file_path(file.path)
            moves = await asyncio.to_thread(_stage_move, file.path, shared_path, file_id)
            # A later file with this name must not inherit the previous versions.
            previous_paths = await asyncio.to_thread(self.file_catalog.list_previous_versions, tenant, file)
            suffix = f"{SHARED_VERSION_INFIX}{file_id}"
            moves += [build_move(path, path.with_stem(f"{number}{suffix}")) for number, path in previous_paths.items()]
            with self.store.db.begin_transaction():
                self.store.file_ids.move_id(file_id, SHARED_TENANT, build_file_key(agent, shared_path.name))
                self.store.file_ids.add_share(tenant, FileShare(file_id, agent, shared_path.name, kind, name))
                self.store.file_journal.commit_moves(moves)
        await self.file_catalog.document_store.sync_directory(directory)
        await self.file_catalog.index_paths(file.path, *previous_paths.values())
        return file.name

    async def unshare_file(self, agent: str, tenant: str, file_id: int) -> str:
        """Move a file that `tenant` has shared back to it, and return its name. Raise UserError if that fails."""
        async with self.file_catalog.get_write_lock(tenant):
            if file := (await self.file_catalog.get_tenant_files_by_id(agent, tenant)).get(file_id):
                return file.name
            share = self._find_share(tenant, file_id)
            if share is None:
                raise UserError("No such file was shared from here: /knowledge lists those that were.")
            tenant_files = await asyncio.to_thread(self.file_catalog.list_tenant_files, share.agent, tenant)
            if any(normalize_name(file.name) == normalize_name(share.original_name) for file in tenant_files):
                raise UserError(f"Another file is named {share.original_name} now: remove that one first.")
            is_written = share.original_kind == "written"
            get_directory = self.home.get_written_directory if is_written else self.home.get_uploads_directory
            path = get_directory(share.agent, tenant) / share.original_name
            shared_path = self._get_shared_path(share)
            moves = await asyncio.to_thread(_stage_move, shared_path, path, file_id)
            version_moves = await asyncio.to_thread(self._build_version_restore_moves, tenant, file_id)
            moves += version_moves
            with self.store.db.begin_transaction():
                self.store.file_ids.move_id(file_id, tenant, self.file_catalog.get_file_key(path))
                self.store.file_ids.delete_share(tenant, file_id)
                self.store.file_journal.commit_moves(moves)
        await self.file_catalog.index_paths(path, *(move.source for move in version_moves))
        await self.file_catalog.document_store.sync_directory(shared_path.parent)
        return share.original_name

    def _find_share(self, tenant: str, file_id: int) -> FileShare | None:
        return next((share for share in self.list_shares(tenant) if share.file_id == file_id), None)

    def _build_version_restore_moves(self, tenant: str, file_id: int) -> list[FileMove]:
        """Return the moves that give the previous versions of a shared file their numbers back. This blocks."""
        stem_pattern = re.compile(rf"(\d+){SHARED_VERSION_INFIX}{file_id}")
        return [
            build_move(path, path.with_stem(match[1]))
            for directory in self.home.list_version_directories(tenant)
            for path in directory.rglob(f"*{SHARED_VERSION_INFIX}*")
            if (match := stem_pattern.fullmatch(path.stem)) and path.is_file()
        ]

    def _get_shared_path(self, share: FileShare) -> Path:
        return self.home.get_knowledge_directory(share.agent) / share.shared_name


def _stage_move(source: Path, target: Path, file_id: int) -> list[FileMove]:
    """Copy `source` beside `target`, which may be on another volume, and return the remaining moves. This blocks.

    The name of the copy is deterministic, so a repeated command overwrites a copy that a crash left.
    """
    staged_path = target.with_name(f"{STAGED_FILE_PREFIX}{file_id}")
    staged_path.parent.mkdir(parents=True, exist_ok=True, mode=0o700)
    try:
        shutil.copy2(source, staged_path)
        fsync_path(staged_path)
        fsync_path(staged_path.parent)
    except OSError:
        staged_path.unlink(missing_ok=True)
        raise
    return [build_move(staged_path, target), build_move(source, None)]
