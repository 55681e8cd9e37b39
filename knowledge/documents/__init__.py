"""Indexes the documents of every agent. The directories are the source of truth, and the index mirrors them."""

from knowledge.documents.filesystem import FileIssue, allocate_unique_path
from knowledge.documents.ingest import IngestReport
from knowledge.documents.repository import Document
from knowledge.documents.store import DocumentStore, Excerpt

__all__ = ["Document", "DocumentStore", "Excerpt", "FileIssue", "IngestReport", "allocate_unique_path"]
