"""A command and a host of different versions, as during an upgrade."""

import asyncio
import json
import sqlite3
from contextlib import closing

import pytest

from bot.control.locks import acquire_host_lock, prepare_home
from bot.control.protocol import ControlConnection, HostStoppedError
from bot.control.store_access import open_store_for_reading
from memory.database import load_migrations
from runtime.errors import ConfigurationError, UserError


@pytest.mark.parametrize(
    ("event", "expected_error"), [({"refusal": "No."}, UserError), ({"moved": True}, HostStoppedError)]
)
async def test_client_understands_final_events_of_released_host(event, expected_error):
    reader = asyncio.StreamReader()
    reader.feed_data(json.dumps(event).encode() + b"\n")
    with pytest.raises(expected_error):
        await ControlConnection(reader, None).receive_event()


def test_store_is_migrated_only_while_no_host_runs(home):
    prepare_home(home.root)
    migrations = load_migrations()
    with closing(sqlite3.connect(home.database_path)) as connection:
        connection.executescript(f"{migrations[0]}; PRAGMA user_version=1")
    with acquire_host_lock(home.root), pytest.raises(ConfigurationError, match="another version"):
        open_store_for_reading(home.root)
    with closing(open_store_for_reading(home.root)) as store:
        assert store.db.fetch_value("PRAGMA user_version") == len(migrations)
