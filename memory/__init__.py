"""Persistent storage: the SQLite database, and the files that are stored beside it in the home directory."""
