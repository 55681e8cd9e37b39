"""Rotating daily backups of the database, and zip archives of everything in a home that cannot be rebuilt."""

import os
import shutil
import sqlite3
import stat
import tempfile
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from pathlib import Path

from filelock import FileLock

from knowledge.sql import open_read_only_connection
from memory.database import check_database, copy_database, find_database_error
from memory.home import Home, fsync_path
from memory.repositories.file_ids import SHARED_TENANT
from runtime.errors import ConfigurationError, StorageError, UserError

RETENTION_DAYS = 7
# This state key is written only to a daily backup. Its value is the id of the backup's newest message.
LAST_BACKED_UP_MESSAGE_KEY = "copied up to"
# A backup must leave this much disk space for the messages that arrive while it is written.
MIN_FREE_BYTES = 16_000_000
# A zip member stores its Unix file mode in the upper 16 bits of `external_attr`.
ZIP_MODE_SHIFT = 16


def create_daily_backup(home: Home, now: float) -> None:
    """Create today's backup unless it exists, and delete the backups beyond `RETENTION_DAYS`.

    Raise StorageError, and delete no older backup, if a valid backup cannot be written.
    """
    with _lock_backups_directory(home):
        backup_path = home.get_daily_backup_path(now)
        if backup_path.exists():
            return
        _write_verified_backup(home, backup_path)
        previous_paths = [path for path in home.list_daily_backups() if path != backup_path]
        for path in (*previous_paths[RETENTION_DAYS - 1 :], *home.list_partial_backups()):
            path.unlink()


def replace_automatic_backups(home: Home, now: float) -> None:
    """Replace all automatic backups with one new backup, so that none contains erased data.

    Raise StorageError, and delete no older backup, if a valid backup cannot be written. The call is idempotent.
    """
    with _lock_backups_directory(home):
        backup_path = home.get_daily_backup_path(now)
        _write_verified_backup(home, backup_path)
        for path in set(home.list_automatic_backups()) - {backup_path}:
            _remove_path(path)


@contextmanager
def _lock_backups_directory(home: Home) -> Iterator[None]:
    """Hold the lock of the backups directory, and convert I/O and SQLite errors to StorageError."""
    try:
        home.backups_directory.mkdir(mode=0o700, exist_ok=True)
        with FileLock(home.backups_lock_path, mode=0o600):
            yield
    except (OSError, sqlite3.Error) as error:
        cause = getattr(error, "strerror", None) or error
        raise StorageError(
            f"The copies in {home.backups_directory} could not be written ({cause}): "
            "check that the directory is writable and its disk has free space."
        ) from error


def _write_verified_backup(home: Home, target_path: Path) -> None:
    """Copy the database to a temporary path, and move the copy to `target_path` once it is verified and synced."""
    temporary_path = home.unverified_backup_path
    temporary_directory = temporary_path.parent
    _remove_path(temporary_directory)
    check_database(home.database_path)
    _check_free_space(home)
    temporary_directory.mkdir(mode=0o700)
    try:
        copy_database(home.database_path, temporary_path)
        with closing(sqlite3.connect(temporary_path)) as connection, connection:
            sql = "REPLACE INTO state SELECT ?, '' || coalesce(max(id), 0) FROM messages"
            connection.execute(sql, (LAST_BACKED_UP_MESSAGE_KEY,))
            # This backup contains no files, so another file may have the name of an id when it is restored.
            connection.execute("DELETE FROM file_ids WHERE audience != ?", (SHARED_TENANT,))
        if find_database_error(temporary_path):
            raise StorageError(
                f"A new copy of the database in {home.backups_directory} came out damaged: check that disk."
            )
        fsync_path(temporary_path)
        temporary_path.replace(target_path)
        fsync_path(home.backups_directory)
    finally:
        _remove_path(temporary_directory)


def _check_free_space(home: Home) -> None:
    with closing(open_read_only_connection(home.database_path)) as connection:
        sql = "SELECT page_count * page_size FROM pragma_page_count, pragma_page_size"
        (database_bytes,) = connection.execute(sql).fetchone()
    required_bytes = database_bytes + MIN_FREE_BYTES
    free_bytes = shutil.disk_usage(home.backups_directory).free
    if free_bytes < required_bytes:
        raise StorageError(
            f"A new copy of the database needs {required_bytes / 1e6:,.0f} MB in {home.backups_directory}, "
            f"which has {free_bytes / 1e6:,.0f} MB: free some disk space."
        )


def _remove_path(path: Path) -> None:
    if path.is_dir() and not path.is_symlink():
        shutil.rmtree(path)
    else:
        path.unlink(missing_ok=True)


def create_archive(home: Home, archive_path: Path) -> None:
    """Write a zip archive of `home` to `archive_path` atomically. The daemon may be running."""
    if not home.database_path.exists():
        raise ConfigurationError(f"{home.root} holds nothing to back up: check PINYON_HOME.")
    if archive_path.exists():
        raise UserError(f"{archive_path} already exists: choose another name.")
    if not archive_path.parent.is_dir():
        raise UserError(f"There is no directory {archive_path.parent}: make it or choose another.")
    check_database(home.database_path)
    with tempfile.TemporaryDirectory(dir=archive_path.parent, prefix=".pinyon-") as temporary_directory:
        snapshot_path = Path(temporary_directory, home.database_path.name)
        partial_path = Path(temporary_directory, "archive")
        copy_database(home.database_path, snapshot_path)
        partial_path.touch(mode=0o600)
        with zipfile.ZipFile(partial_path, "w", zipfile.ZIP_DEFLATED, strict_timestamps=False) as archive:
            archive.write(snapshot_path, snapshot_path.name)
            for path in _iter_archivable_paths(home, home.root, {Path(temporary_directory).resolve()}):
                with suppress(FileNotFoundError):  # The file was deleted after it was listed.
                    _add_to_archive(home, path, archive)
        fsync_path(partial_path)
        partial_path.replace(archive_path)


def _iter_archivable_paths(home: Home, directory: Path, excluded_directories: set[Path]) -> Iterator[Path]:
    """Yield the files and directories under `directory` that belong in an archive.

    Symlinks are followed, because a persona may be stored outside the home. `excluded_directories` holds resolved
    paths and accumulates the ancestors of each directory, which prevents symlink cycles.
    """
    excluded_directories = excluded_directories | {directory.resolve()}
    for path in sorted(directory.iterdir()):
        if home.is_excluded_from_archive(path):
            continue
        if path.is_file() or (path.is_symlink() and _is_in_indexed_directory(home, path)):
            yield path
        elif path.is_dir() and path.resolve() not in excluded_directories:
            yield path
            yield from _iter_archivable_paths(home, path, excluded_directories)


def _is_in_indexed_directory(home: Home, path: Path) -> bool:
    """Return whether `path` is under an indexed directory, where a symlink must be archived as a symlink.

    The indexer skips symlinks. Restored as regular files, their targets would be exposed to all of the agent's users.
    """
    ancestors = (Path("/", parent) for parent in path.relative_to(home.root).parents)
    patterns = [f"/{home.agents_directory.name}/{pattern}" for pattern in home.indexed_directory_globs]
    return any(ancestor.match(pattern) for ancestor in ancestors for pattern in patterns)


def _add_to_archive(home: Home, path: Path, archive: zipfile.ZipFile) -> None:
    member_name = os.fsencode(path.relative_to(home.root)).decode(errors="backslashreplace")
    if path.is_symlink() and _is_in_indexed_directory(home, path):
        member = zipfile.ZipInfo(member_name)
        member.external_attr = (stat.S_IFLNK | 0o700) << ZIP_MODE_SHIFT
        archive.writestr(member, os.fsencode(path.readlink()))
    else:
        archive.write(path, member_name)


def restore_archive(archive_path: Path, home: Home) -> None:
    """Restore an archive into an unused `home`, keeping an existing `.env` file.

    The whole archive is extracted and validated before any file is moved into place.
    """
    if not home.is_unused():
        raise UserError(f"{home.root} is not empty: move it aside, or set PINYON_HOME to a new directory.")
    home.run_directory.mkdir(exist_ok=True)
    with tempfile.TemporaryDirectory(dir=home.run_directory) as temporary_directory:
        staging_home = Home(Path(temporary_directory))
        _extract_archive(archive_path, staging_home)
        for path in list(staging_home.root.iterdir()):
            target_path = home.root / path.name
            if not (staging_home.is_excluded_from_archive(path) or target_path.exists()):
                path.rename(target_path)
        # The database is moved last, so a home that has a database is complete.
        staging_home.database_path.rename(home.database_path)


def _extract_archive(archive_path: Path, staging_home: Home) -> None:
    """Extract an archive into `staging_home`. Raise StorageError if the archive or its database is invalid."""
    try:
        with zipfile.ZipFile(archive_path) as archive:
            archive.getinfo(staging_home.database_path.name)  # This raises KeyError if there is no database.
            members_by_path = {
                Path(archive.extract(member, staging_home.root)): member for member in archive.infolist()
            }
            # Symlinks are created last, so that no member is extracted through one.
            for path, member in members_by_path.items():
                is_symlink = stat.S_ISLNK(member.external_attr >> ZIP_MODE_SHIFT)
                if is_symlink and _is_in_indexed_directory(staging_home, path):
                    path.unlink()
                    path.symlink_to(os.fsdecode(archive.read(member)))
    except (zipfile.BadZipFile, zlib.error, EOFError, KeyError, RuntimeError, IsADirectoryError) as error:
        raise StorageError(f"{archive_path} is not a whole archive from `pinyon backup`: choose another.") from error
    if error_message := find_database_error(staging_home.database_path):
        raise StorageError(
            f"The database in {archive_path} {error_message}: choose another archive, or upgrade Pinyon if it is newer."
        )
