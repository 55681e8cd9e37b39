import shutil
import sqlite3
import threading
import zipfile
from contextlib import closing

import pytest

from knowledge.documents.filesystem import scan_directory
from memory import backups
from memory.home import Home
from memory.store import Store
from runtime.errors import StorageError, UserError

SECONDS_PER_DAY = 86_400
SQLITE_PAGE_BYTES = 4096


@pytest.fixture
def home(tmp_path):
    home = Home(tmp_path / "home ?#%")
    home.get_knowledge_directory("chef").mkdir(parents=True)
    with closing(Store(home.database_path).db) as db:
        db.set_state("filler", "x" * 50_000)
    return home


@pytest.fixture
def empty_home(tmp_path):
    (tmp_path / "empty").mkdir()
    return Home(tmp_path / "empty")


@pytest.fixture
def archive_path(tmp_path):
    return tmp_path / "a.zip"


def corrupt_database(database_path):
    """Overwrite the last five pages. The header and the schema stay intact, so the database still opens."""
    byte_count = 5 * SQLITE_PAGE_BYTES
    database_path.write_bytes(database_path.read_bytes()[:-byte_count] + b"\xff" * byte_count)


def read_backups(home):
    return {path.name: path.read_bytes() for path in home.backups_directory.glob("[!.]*")}


def test_daily_backup_keeps_one_file_per_day_for_a_week(home):
    for half_day_count in range(20):
        backups.create_daily_backup(home, half_day_count * SECONDS_PER_DAY / 2)

    assert sorted(read_backups(home)) == [f"daily-1970-01-{day:02}.db" for day in range(4, 11)]


def test_daily_backup_keeps_new_file_after_clock_moves_back(home):
    for day in (*range(10, 17), 0):
        backups.create_daily_backup(home, day * SECONDS_PER_DAY)

    assert "daily-1970-01-01.db" in read_backups(home)
    assert len(read_backups(home)) == 7


@pytest.mark.parametrize(
    ("create_backup", "backup_day"), [(backups.create_daily_backup, 8), (backups.replace_automatic_backups, 6)]
)
@pytest.mark.parametrize(
    ("failure_mode", "expected_message"),
    [
        ("corrupt_source", "is damaged and was left as it is"),
        ("insufficient_space", "free some disk space"),
        ("write_error", "could not be written"),
        ("corrupt_copy", "came out damaged"),
    ],
)
def test_failed_backup_preserves_existing_backups(
    home, monkeypatch, create_backup, backup_day, failure_mode, expected_message
):
    def write_corrupt_copy(source_path, target_path):
        shutil.copy(source_path, target_path)
        corrupt_database(target_path)
        if failure_mode == "write_error":
            raise sqlite3.OperationalError("database or disk is full")

    for day in range(7):
        backups.create_daily_backup(home, day * SECONDS_PER_DAY)
    (home.backups_directory / "before-migration-1.db").write_text("old")
    original_backups = read_backups(home)
    if failure_mode == "corrupt_source":
        corrupt_database(home.database_path)
    elif failure_mode == "insufficient_space":
        disk_usage = shutil.disk_usage(home.root)._replace(free=home.database_path.stat().st_size - 1)
        monkeypatch.setattr(shutil, "disk_usage", lambda _: disk_usage)
    else:
        monkeypatch.setattr(backups, "copy_database", write_corrupt_copy)
    original_database_bytes = home.database_path.read_bytes()

    with pytest.raises(StorageError, match=expected_message):
        create_backup(home, backup_day * SECONDS_PER_DAY)

    assert read_backups(home) == original_backups
    assert home.database_path.read_bytes() == original_database_bytes
    assert {path.name for path in home.backups_directory.iterdir()} <= {*original_backups, ".lock"}


def test_replace_automatic_backups_removes_deleted_text(home):
    secret = "the safe's code"
    with closing(Store(home.database_path).db) as db:
        db.set_state("secret", secret)
        backups.create_daily_backup(home, 0)
        for name in ("before-migration-1.db", "set-aside-1.md", "set-aside-2/3.md", "unchecked/pinyon.partial"):
            path = home.backups_directory / name
            path.parent.mkdir(exist_ok=True)
            path.write_text(secret)
        (home.backups_directory / "pinyon-manual.zip").touch()
        db.delete_state("secret")

        backups.replace_automatic_backups(home, 0)

    assert sorted(read_backups(home)) == ["daily-1970-01-01.db", "pinyon-manual.zip"]
    assert secret.encode() not in read_backups(home)["daily-1970-01-01.db"]


def test_archive_is_consistent_during_concurrent_writes(home, empty_home, archive_path):
    first_commit_event = threading.Event()
    stop_event = threading.Event()

    def increment_counters():
        with closing(Store(home.database_path).db) as db:
            while not stop_event.wait(0.001):
                with db.begin_transaction():
                    count = db.get_state("first_counter", 0) + 1
                    db.set_state("first_counter", count)
                    db.set_state("second_counter", count)
                first_commit_event.set()

    writer_thread = threading.Thread(target=increment_counters)
    writer_thread.start()
    try:
        assert first_commit_event.wait(60)
        backups.create_archive(home, archive_path)
    finally:
        stop_event.set()
        writer_thread.join()

    backups.restore_archive(archive_path, empty_home)
    with closing(Store(empty_home.database_path).db) as db:
        assert db.get_state("first_counter") > 0
        assert db.get_state("first_counter") == db.get_state("second_counter")


def test_archive_restores_source_data_and_overwrites_nothing(home, empty_home, tmp_path):
    (tmp_path / "linked").mkdir()
    (tmp_path / "linked/soup.md").write_text("soup")
    (home.agents_directory / "cook").symlink_to(tmp_path / "linked")
    (home.agents_directory / "chef/loop").symlink_to(home.root)
    for name in (".env", "mcp.json", "cache/big", "agents/chef/index/ü.md"):
        (home.root / name).parent.mkdir(exist_ok=True)
        (home.root / name).write_text(name)
    (empty_home.root / ".env").write_text("already here")
    archive_path = home.root / "inside.zip"

    backups.create_archive(home, archive_path)
    backups.restore_archive(archive_path, empty_home)

    restored_names = {str(path.relative_to(empty_home.root)) for path in empty_home.root.rglob("*") if path.is_file()}
    assert restored_names == {".env", "mcp.json", "pinyon.db", "agents/chef/index/ü.md", "agents/cook/soup.md"}
    assert (empty_home.root / ".env").read_text() == "already here"
    assert archive_path.stat().st_mode & 0o777 == 0o600
    with pytest.raises(UserError, match="already exists"):
        backups.create_archive(home, archive_path)
    with pytest.raises(UserError, match="not empty"):
        backups.restore_archive(archive_path, empty_home)


@pytest.mark.parametrize("indexed_directory", ["knowledge", "uploads/user8", "wiki/owner"])
def test_archive_preserves_symlinks_in_indexed_directories(home, empty_home, archive_path, tmp_path, indexed_directory):
    private_directory = tmp_path / "private"
    private_directory.mkdir()
    (private_directory / "diary.md").write_text("my diary")
    external_directory = tmp_path / "external"
    nested_directory = external_directory / "nested"
    nested_directory.mkdir(parents=True)
    (nested_directory / "soup.md").write_text("soup")
    link_targets = {
        "directory": private_directory,
        "file.md": private_directory / "diary.md",
        "dangling": tmp_path / "missing",
    }
    for name, target_path in link_targets.items():
        (nested_directory / name).symlink_to(target_path)
    indexed_path = home.agents_directory / "cook" / indexed_directory
    indexed_path.parent.mkdir(parents=True)
    indexed_path.symlink_to(external_directory)

    backups.create_archive(home, archive_path)
    backups.restore_archive(archive_path, empty_home)

    with zipfile.ZipFile(archive_path) as archive:
        assert b"my diary" not in b"".join(map(archive.read, archive.namelist()))
    restored_directory = empty_home.agents_directory / "cook" / indexed_directory
    assert not restored_directory.is_symlink()
    assert [name for name, _ in scan_directory(restored_directory, [])] == ["nested/soup.md"]
    assert {name: (restored_directory / "nested" / name).readlink() for name in link_targets} == link_targets


@pytest.mark.parametrize(
    ("defect", "expected_message"),
    [
        ("truncated", "not a whole archive"),
        ("missing_database", "not a whole archive"),
        ("corrupt_database", "is damaged"),
        ("newer_schema", "was written by a newer Pinyon"),
    ],
)
def test_restore_rejects_invalid_archive_and_leaves_home_empty(
    home, empty_home, archive_path, defect, expected_message
):
    if defect == "corrupt_database":
        corrupt_database(home.database_path)
    if defect == "newer_schema":
        with closing(sqlite3.connect(home.database_path)) as connection:
            connection.execute("PRAGMA user_version=999")
    with zipfile.ZipFile(archive_path, "w") as archive:
        archive.writestr("agents/chef/persona.md", "You cook.")
        archive.write(home.database_path, "other.db" if defect == "missing_database" else "pinyon.db")
    if defect == "truncated":
        archive_path.write_bytes(archive_path.read_bytes()[:-500])

    with pytest.raises(StorageError, match=expected_message):
        backups.restore_archive(archive_path, empty_home)

    assert [path.name for path in empty_home.root.rglob("*")] == ["run"]
