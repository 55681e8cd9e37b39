"""Parses documents into chunks, and provides the hybrid search over documents and messages."""
