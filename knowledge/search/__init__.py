"""Hybrid search over messages and documents: keyword search in SQLite, fused with `knowledge.vectors`."""
