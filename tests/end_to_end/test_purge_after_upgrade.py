"""A home whose earlier purge left erased terms in the full-text index is purged again after the upgrade."""

import time

import pytest

from knowledge.search.chunk import Chunk
from memory import backups, database
from memory.erasure.plan import ErasureRepository
from tests.harness.app import find_files_containing
from tests.harness.polling import wait_until

SECONDS_PER_DAY = 86_400


@pytest.mark.parametrize(
    ("namespace", "has_purge_counter", "expects_purge"),
    [("documents", True, True), ("/messages/owner/assistant", False, True), ("documents", False, False)],
    ids=["erased in 0.2.0", "erased before 0.2.0", "never erased"],
)
async def test_upgrade_purges_only_home_with_previous_erasure(
    harness, monkeypatch, namespace, has_purge_counter, expects_purge
):
    app = harness.app
    app.knowledge.search_index.replace_chunks(namespace, "secret", [Chunk("qqzzsecret")])
    app.knowledge.search_index.remove_chunks(namespace, ["secret"])
    if has_purge_counter:
        app.store.db.set_state("unscrubbed", 0)
    app.store.db.execute("PRAGMA user_version = 12")
    migrations = database.load_migrations()[:13]  # The database already has the tables of the later migrations.
    monkeypatch.setattr(database, "load_migrations", lambda: migrations)
    backups.create_daily_backup(app.home, time.time() - 3 * SECONDS_PER_DAY)
    assert any("backups" in path for path in find_files_containing(harness.home, "qqzzsecret"))

    await harness.start()
    erasures = ErasureRepository(harness.app.store.db)
    await wait_until(lambda: not erasures.count_unpurged() and not erasures.is_vacuum_pending())
    is_purged = not find_files_containing(harness.home, "qqzzsecret")
    assert is_purged == expects_purge
