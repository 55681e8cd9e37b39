"""Tests the online rebuild of the full-text index and the audit of its stored pages."""

import asyncio
import sqlite3

import pytest

from knowledge.search import fts_rebuild
from knowledge.search.chunk import Chunk
from knowledge.search.fts_audit import find_stale_terms

CHUNK_COUNT = 2000


@pytest.fixture
def index(keyword_index, store):
    """Return an index of several batches, from which the chunk "qqzzsecret" has been deleted."""
    keyword_index.replace_chunks("s", "secret", [Chunk("qqzzsecret")])
    with store.db.begin_transaction():
        for number in range(CHUNK_COUNT):
            keyword_index.replace_chunks("s", str(number), [Chunk(f"item{number} общий {'k' * 200}{number}")])
    keyword_index.remove_chunks("s", ["secret"])
    return keyword_index


def list_tables(db):
    return db.fetch_column("SELECT name FROM sqlite_schema WHERE type = 'table' ORDER BY name")


async def search_keys(index, query):
    return [hit.key for hit in await index.search_chunks(["s"], query, 1)]


async def test_purge_removes_exactly_the_audited_stale_terms(index, store):
    select_rows = "SELECT rowid || ' ' || terms FROM words"
    expected_tables = list_tables(store.db)
    expected_rows = store.db.fetch_column(select_rows)
    assert find_stale_terms(store.db.connection) == {b"1xqqzzsecret", "1x·qqzzs".encode()}
    await index.purge_deleted()
    assert find_stale_terms(store.db.connection) == set()
    assert store.db.fetch_column(select_rows) == expected_rows
    assert list_tables(store.db) == expected_tables
    assert store.db.fetch_value("PRAGMA integrity_check") == "ok"


async def test_purge_raises_if_a_deleted_term_is_still_stored(index, monkeypatch):
    monkeypatch.setattr(fts_rebuild.FtsRebuild, "_copy_batch", lambda self: False)
    with pytest.raises(sqlite3.DatabaseError, match="still stores 2 deleted terms"):
        await index.purge_deleted()


async def test_purge_allows_concurrent_searches_insertions_and_deletions(index, store, monkeypatch):
    monkeypatch.setattr(fts_rebuild, "COPY_BATCH_ROWS", 20)
    await index.warm_up()
    purge_task = asyncio.create_task(index.purge_deleted())
    write_count = 0
    while not purge_task.done():
        index.remove_chunks("s", [str(write_count), str(CHUNK_COUNT - 1 - write_count)])
        index.replace_chunks("s", f"new{write_count}", [Chunk(f"added{write_count}")])
        assert await search_keys(index, f"added{write_count}") == [f"new{write_count}"]
        write_count += 1
    await purge_task
    assert write_count > 2
    expected_rowids = store.db.fetch_column("SELECT id * 1024 + length FROM passages ORDER BY id")
    assert store.db.fetch_column("SELECT rowid FROM words") == expected_rowids


@pytest.mark.parametrize("leftover_table", ["words_staging", "detached_words_retired_data"])
async def test_purge_recovers_from_an_interrupted_rebuild(index, store, home, leftover_table):
    expected_tables = list_tables(store.db)
    purge_task = asyncio.create_task(index.purge_deleted())
    while leftover_table not in list_tables(store.db):
        assert not purge_task.done()
        await asyncio.sleep(0)
    purge_task.cancel()
    await asyncio.wait([purge_task])
    assert store.db.fetch_value("PRAGMA quick_check") == "ok"
    index.remove_chunks("s", ["7"])
    await index.purge_deleted()
    assert store.db.truncate_wal()
    assert b"qqzz" not in home.database_path.read_bytes()
    assert list_tables(store.db) == expected_tables
    assert store.db.fetch_value("SELECT count(*) FROM words") == CHUNK_COUNT - 1
    assert await search_keys(index, "item8") == ["8"]
