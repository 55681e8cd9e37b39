"""Open, validate, migrate and query the SQLite database."""

import errno
import json
import re
import sqlite3
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing, contextmanager
from importlib.resources import files
from pathlib import Path
from typing import Any

from knowledge.sql import begin_transaction, open_read_only_connection
from memory.home import Home, compute_file_fingerprint
from runtime.encodings import replace_lone_surrogates
from runtime.errors import StorageError
from runtime.files import atomic_write
from runtime.serialization import deserialize_record

CORRUPT_MESSAGE = "is damaged"
SCHEMA_TOO_NEW_MESSAGE = "was written by a newer Pinyon"
RECOVERY_HINTS = {
    CORRUPT_MESSAGE: "stop Pinyon, move it and its -wal file aside, then put the newest copy from the backups "
    "directory in its place or use `pinyon restore`",
    SCHEMA_TOO_NEW_MESSAGE: "upgrade Pinyon",
}
# The low byte of an extended SQLite result code is the primary result code.
PRIMARY_RESULT_CODE_MASK = 0xFF
# The ids of these tables appear in listings and Undo buttons, which outlive the restoration of a backup.
USER_VISIBLE_ID_TABLES = ("file_ids", "edits", "notes")
MIN_SKIPPED_ID_COUNT = 1000


def load_migrations() -> list[str]:
    """Return the SQL of each migration, in order. The number of migrations is the current schema version."""
    scripts = sorted((files("memory") / "migrations").iterdir(), key=lambda script: script.name)
    # The pattern excludes files created by Finder and editors, each of which would count as a schema version.
    return [script.read_text(encoding="utf-8") for script in scripts if re.fullmatch(r"\d{3}_\w+\.sql", script.name)]


def copy_database(source_path: Path, target_path: Path) -> None:
    """Atomically write a consistent snapshot, without free pages, to `target_path`. The daemon may be writing."""
    with atomic_write(target_path) as partial_path, closing(sqlite3.connect(source_path)) as connection:
        connection.execute("VACUUM INTO ?", (str(partial_path),))


def is_transient_storage_error(error: Exception) -> bool:
    """Return whether `error` reports a full or busy disk, so that the operation can be retried unchanged."""
    if isinstance(error, sqlite3.OperationalError):
        primary_code = error.sqlite_errorcode & PRIMARY_RESULT_CODE_MASK
        return primary_code in (sqlite3.SQLITE_FULL, sqlite3.SQLITE_IOERR, sqlite3.SQLITE_BUSY)
    return isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)


def is_disk_full_error(error: Exception) -> bool:
    """Return whether `error` reports a full disk. SQLite reports a full quota or a failed sync as an I/O error."""
    if isinstance(error, OSError):
        return is_transient_storage_error(error)
    error_code = getattr(error, "sqlite_errorcode", 0)  # It is absent if the error does not come from the C library.
    return error_code & PRIMARY_RESULT_CODE_MASK in (sqlite3.SQLITE_FULL, sqlite3.SQLITE_IOERR)


def vacuum_database(database_path: Path) -> None:
    """Rewrite the database file to remove all remnants of deleted rows. This blocks other writers.

    `secure_delete` is not sufficient: a row that moved between pages leaves a copy in the old page's unused space.
    """
    with closing(sqlite3.connect(database_path, isolation_level=None)) as connection:
        connection.execute("PRAGMA fullfsync=ON")
        connection.execute("VACUUM")


def find_database_error(database_path: Path) -> str | None:
    """Return why the database is unusable, as a phrase to follow its name, or None if it is usable.

    The check reads every page and writes nothing.
    """
    with closing(open_read_only_connection(database_path)) as connection:
        return _diagnose_database(connection, check_all_pages=True)


def check_database(database_path: Path) -> None:
    """Raise StorageError if the database is corrupt or has a newer schema."""
    _raise_for_error(database_path, find_database_error(database_path))


def _diagnose_database(connection: sqlite3.Connection, *, check_all_pages: bool) -> str | None:
    try:
        if connection.execute("PRAGMA user_version").fetchone()[0] > len(load_migrations()):
            return SCHEMA_TOO_NEW_MESSAGE
        connection.execute("SELECT count(*) FROM sqlite_schema").fetchall()
        if check_all_pages and connection.execute("PRAGMA quick_check(1)").fetchone()[0] != "ok":
            return CORRUPT_MESSAGE
    except sqlite3.DatabaseError as error:
        primary_code = error.sqlite_errorcode & PRIMARY_RESULT_CODE_MASK
        if primary_code not in (sqlite3.SQLITE_CORRUPT, sqlite3.SQLITE_NOTADB, sqlite3.SQLITE_ERROR):
            raise
        return CORRUPT_MESSAGE
    return None


def _raise_for_error(database_path: Path, error_message: str | None) -> None:
    if error_message:
        raise StorageError(f"{database_path} {error_message} and was left as it is: {RECOVERY_HINTS[error_message]}.")


class Database:
    """A SQLite connection with query helpers. Opening it applies pending migrations, unless `read_only` is set.

    Use it only from the thread that created it, normally the event loop's. A transaction must not span an `await`.
    """

    def __init__(self, path: Path, *, read_only: bool = False) -> None:
        self.path = path
        self._commit_callbacks: list[Callable[[], None]] = []
        self._rollback_callbacks: list[Callable[[], None]] = []
        sqlite3.register_converter("JSON_TEXT", json.loads)
        path.touch(mode=0o600)
        self.connection = sqlite3.connect(path, isolation_level=None, detect_types=sqlite3.PARSE_DECLTYPES)
        self.connection.row_factory = sqlite3.Row
        try:
            if read_only:
                # A reader may run newer code than the daemon after an upgrade, and must not migrate its tables.
                self.execute("PRAGMA query_only=ON")
            else:
                self._apply_migrations()
        except BaseException:
            self.connection.close()
            raise

    def _apply_migrations(self) -> None:
        """Configure durability, back up an existing database, and apply all pending migrations in one transaction."""
        migrations = load_migrations()
        latest_version = len(migrations)
        _raise_for_error(self.path, _diagnose_database(self.connection, check_all_pages=False))
        version = self.fetch_value("PRAGMA user_version")
        if version > 0 and self.fetch_value("PRAGMA journal_mode") != "wal":  # Only a backup is not in WAL mode.
            self._skip_issued_ids()
        for pragma in ("journal_mode=WAL", "synchronous=FULL", "fullfsync=ON", "secure_delete=ON"):
            self.execute(f"PRAGMA {pragma}")
        if version >= latest_version:
            return
        home = Home(self.path.parent)
        if version > 0:
            copy_database(self.path, home.get_migration_backup_path(version))
        # 006_sources.sql calls this SQL function.
        self.connection.create_function(
            "fingerprint", 1, lambda relative_path: compute_file_fingerprint(home.root / relative_path)
        )
        pending_sql = "\n".join(migrations[version:])
        self.connection.executescript(f"BEGIN;\n{pending_sql}\nPRAGMA user_version={latest_version}; COMMIT;")

    def _skip_issued_ids(self) -> None:
        """Advance the sequences of a restored backup past the ids that may have been issued since it was written.

        The gap grows by one id per second since the last message, so it also covers an earlier restoration.
        """
        sql = "SELECT max(CAST(? - created AS INTEGER), 0) FROM messages ORDER BY id DESC LIMIT 1"
        skipped_count = MIN_SKIPPED_ID_COUNT + (self.fetch_value(sql, time.time()) or 0)
        with self.begin_transaction():
            for table in USER_VISIBLE_ID_TABLES:
                last_id = self.fetch_value("SELECT seq FROM sqlite_sequence WHERE name = ?", table) or 0
                self.execute("DELETE FROM sqlite_sequence WHERE name = ?", table)
                self.insert_row("sqlite_sequence", name=table, seq=last_id + skipped_count)

    @contextmanager
    def begin_transaction(self) -> Iterator[None]:
        """Run the block in a write transaction, and then its callbacks. A nested call joins the enclosing one."""
        if self.connection.in_transaction:
            yield
            return
        callbacks = self._rollback_callbacks
        try:
            with begin_transaction(self.connection):
                yield
            callbacks = self._commit_callbacks
        finally:
            self._commit_callbacks = []
            self._rollback_callbacks = []
            for callback in callbacks:
                callback()

    def call_after_commit(self, callback: Callable[[], None]) -> None:
        """Call `callback` once the outermost open `begin_transaction` block has committed."""
        self._commit_callbacks.append(callback)

    def call_after_rollback(self, callback: Callable[[], None]) -> None:
        self._rollback_callbacks.append(callback)

    def execute(self, sql: str, *parameters: object) -> sqlite3.Cursor:
        """Execute one statement. Dict and sequence parameters are bound as JSON."""
        return self.connection.execute(sql, [_adapt_parameter(parameter) for parameter in parameters])

    def insert_row(self, table: str, **columns: object) -> int:
        """Insert a row and return its id."""
        placeholders = ", ".join("?" * len(columns))
        sql = f"INSERT INTO {table} ({', '.join(columns)}) VALUES ({placeholders})"
        return self.execute(sql, *columns.values()).lastrowid or 0

    def update_row(self, table: str, row_id: int, **columns: object) -> None:
        assignments = ", ".join(f"{name} = ?" for name in columns)
        self.execute(f"UPDATE {table} SET {assignments} WHERE id = ?", *columns.values(), row_id)

    def fetch_value(self, sql: str, *parameters: object) -> Any:
        """Return the first column of the first row, or None if there are no rows."""
        rows = self.execute(sql, *parameters).fetchall()
        return rows[0][0] if rows else None

    def fetch_column(self, sql: str, *parameters: object) -> list[Any]:
        """Return the first column of every row."""
        return [row[0] for row in self.execute(sql, *parameters)]

    def fetch_all[Record](self, record_type: type[Record], sql: str, *parameters: object) -> list[Record]:
        """Return every row as a `record_type`, whose stored keys must include the column names."""
        cursor = self.execute(sql, *parameters)
        column_names = [column[0] for column in cursor.description]
        return [deserialize_record(record_type, dict(zip(column_names, row, strict=True))) for row in cursor]

    def fetch_one[Record](self, record_type: type[Record], sql: str, *parameters: object) -> Record | None:
        """Return the first row as a `record_type`, or None if there are no rows."""
        records = self.fetch_all(record_type, sql, *parameters)
        return records[0] if records else None

    def get_state(self, key: str, default: Any = None) -> Any:
        """Return the JSON value of `key` in the key-value table `state`, or `default`."""
        value = self.fetch_value("SELECT value FROM state WHERE key = ?", key)
        return default if value is None else value

    def set_state(self, key: str, value: object) -> None:
        self.execute("INSERT OR REPLACE INTO state VALUES (?, ?)", key, json.dumps(value))

    def delete_state(self, key: str) -> None:
        self.execute("DELETE FROM state WHERE key = ?", key)

    def list_state_keys(self, prefix: str) -> list[str]:
        return self.fetch_column("SELECT key FROM state WHERE substr(key, 1, ?) = ?", len(prefix), prefix)

    def truncate_wal(self) -> bool:
        """Checkpoint and truncate the write-ahead log, which contains old versions of pages.

        Return False if a read on another connection prevented the truncation.
        """
        original_timeout_ms = self.fetch_value("PRAGMA busy_timeout")
        self.execute("PRAGMA busy_timeout = 20")
        try:
            is_busy = self.fetch_value("PRAGMA wal_checkpoint(TRUNCATE)")
            return not is_busy
        finally:
            self.execute(f"PRAGMA busy_timeout = {original_timeout_ms}")

    def close(self) -> None:
        self.connection.close()


def _adapt_parameter(value: object) -> object:
    """Convert `value` to a type that SQLite can bind, replacing lone surrogates, which UTF-8 cannot encode."""
    if isinstance(value, str):
        return replace_lone_surrogates(value)
    if isinstance(value, dict | Sequence) and not isinstance(value, bytes):
        return replace_lone_surrogates(json.dumps(value, ensure_ascii=False))
    return value
