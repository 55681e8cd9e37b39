"""Stable integer ids of files. An id is assigned when its file is first listed, and is never reused."""

from collections.abc import Sequence
from hashlib import sha256
from typing import NamedTuple

from knowledge.sql import IN_JSON_ARRAY
from memory.database import Database

SHARED_TENANT = ""  # The tenant of the files in an agent's knowledge directory.


class FileKey(NamedTuple):
    """Identifies a file within its tenant. It is equal for all versions of the file."""

    agent: str
    name_digest: str


class FileShare(NamedTuple):
    """A file that was moved to the knowledge directory of `agent`, with the location to which it can return."""

    file_id: int
    agent: str
    shared_name: str
    original_kind: str
    original_name: str


def _get_shares_key(tenant: str) -> str:
    return f"file shares {tenant}"


def build_file_key(agent: str, name: str) -> FileKey:
    return FileKey(agent, sha256(name.encode(errors="surrogateescape")).hexdigest())


class FileIdRepository:
    def __init__(self, db: Database) -> None:
        self._db = db

    def assign_ids(self, tenant: str, keys: Sequence[FileKey]) -> list[int]:
        """Return the id of each of `keys`, and allocate one for each key that has none."""
        sql = "SELECT agent, name_digest, id FROM file_ids WHERE audience = ? AND removal = '' ORDER BY id DESC"
        ids_by_key = {FileKey(agent, digest): file_id for agent, digest, file_id in self._db.execute(sql, tenant)}
        with self._db.begin_transaction():
            for key in keys:
                if key not in ids_by_key:
                    ids_by_key[key] = self._db.insert_row("file_ids", audience=tenant, **key._asdict())
        return [ids_by_key[key] for key in keys]

    def retire_id(self, tenant: str, key: FileKey) -> None:
        """Delete the id of `key`, so that the next file with this key gets a new one."""
        sql = "DELETE FROM file_ids WHERE audience = ? AND agent = ? AND name_digest = ? AND removal = ''"
        self._db.execute(sql, tenant, *key)

    def retire_other_ids(self, tenant: str, file_ids: Sequence[int]) -> None:
        """Delete the ids of the tenant's files, except for `file_ids` and those of restorable files."""
        sql = f"DELETE FROM file_ids WHERE audience = ? AND removal = '' AND id NOT {IN_JSON_ARRAY}"
        self._db.execute(sql, tenant, file_ids)

    def move_id(self, file_id: int, tenant: str, key: FileKey) -> None:
        """Assign `file_id` to `key` in `tenant`, in place of any id that the key has."""
        self.retire_id(tenant, key)
        self._db.update_row("file_ids", file_id, audience=tenant, removal="", **key._asdict())

    def list_shares(self, tenant: str) -> list[FileShare]:
        """Return the files that `tenant` has shared. The agent is read from the id's row, which a rename updates."""
        shares = []
        for file_id, *fields in self._db.get_state(_get_shares_key(tenant), []):
            sql = "SELECT agent FROM file_ids WHERE audience = ? AND id = ?"
            if agent := self._db.fetch_value(sql, SHARED_TENANT, file_id):
                shares.append(FileShare(file_id, agent, *fields))
        return shares

    def add_share(self, tenant: str, share: FileShare) -> None:
        self._set_shares(tenant, [*self.list_shares(tenant), share])

    def delete_share(self, tenant: str, file_id: int) -> None:
        self._set_shares(tenant, [share for share in self.list_shares(tenant) if share.file_id != file_id])

    def delete_all_shares(self, tenant: str) -> None:
        """Delete the records of the tenant's shares. The files stay shared."""
        self._db.delete_state(_get_shares_key(tenant))

    def mark_removed(self, file_id: int, removal_tag: str) -> None:
        self._db.update_row("file_ids", file_id, removal=removal_tag)

    def delete_removed(self, removal_tag: str) -> None:
        self._db.execute("DELETE FROM file_ids WHERE removal = ?", removal_tag)

    def _set_shares(self, tenant: str, shares: Sequence[FileShare]) -> None:
        records = [[share.file_id, share.shared_name, share.original_kind, share.original_name] for share in shares]
        self._db.set_state(_get_shares_key(tenant), records)
