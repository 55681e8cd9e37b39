"""Dispatch of inbox items: ordering, coalescing, ingestion and the delivery of replies."""
