"""Access to the database from a command that does not host the home directory."""

from pathlib import Path

from bot.control.locks import acquire_host_lock
from bot.control.protocol import VERSION_MISMATCH_MESSAGE
from memory.database import load_migrations
from memory.home import Home
from memory.store import Store
from runtime.errors import ConfigurationError


def open_store_for_reading(home: Path) -> Store:
    """Open the store, migrating it only if no host is running. Raise ConfigurationError if a host's schema differs."""
    database_path = Home(home).database_path
    if host_lock := acquire_host_lock(home):
        with host_lock:
            return Store(database_path)
    store = Store(database_path, read_only=True)
    if store.db.fetch_value("PRAGMA user_version") != len(load_migrations()):
        store.close()
        raise ConfigurationError(VERSION_MISMATCH_MESSAGE)
    return store
