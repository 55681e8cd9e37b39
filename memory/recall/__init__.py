"""Indexing and retrieval of past messages."""
