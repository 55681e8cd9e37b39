"""Stores the transcriptions of scanned pages and images, and the queue of pages that have none yet."""

import json
import sqlite3
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import groupby
from pathlib import Path

from semantic_text_splitter import TextSplitter

from knowledge.parsers.formats import CHUNK_OVERLAP_CHARS, MAX_CHUNK_CHARS
from knowledge.search.chunk import Chunk
from knowledge.sql import IN_JSON_ARRAY

type PageTranscriptions = dict[int, str | None]  # By page number. None is pending, and "" is illegible.

MAX_PAGE_RANGES = 10


@dataclass(frozen=True)
class ScannedPage:
    """A page that is not transcribed yet."""

    scan_digest: str  # The digest of the page's file.
    page_number: int
    path: Path
    stat_signature: str  # The file's signature when `scan_digest` was computed.


class ScannedPageRepository:
    def __init__(self, connection: sqlite3.Connection) -> None:
        self._connection = connection

    def add_pages(self, scan_digest: str, page_numbers: Iterable[int]) -> None:
        """Insert the pages as pending, keeping any existing transcriptions."""
        sql = "INSERT OR IGNORE INTO scanned_pages SELECT ?, value, NULL FROM json_each(?)"
        self._connection.execute(sql, (scan_digest, json.dumps(list(page_numbers))))

    def get_transcriptions(self, scan_digest: str) -> PageTranscriptions:
        sql = "SELECT page, text FROM scanned_pages WHERE scan = ? ORDER BY page"
        return dict(map(tuple, self._connection.execute(sql, (scan_digest,))))

    def save_transcription(self, page: ScannedPage, transcription: str) -> bool:
        """Save `transcription`. Return False if the page already has one or its file has been erased."""
        sql = "UPDATE scanned_pages SET text = ? WHERE scan = ? AND page = ? AND text IS NULL"
        return bool(self._connection.execute(sql, (transcription, page.scan_digest, page.page_number)).rowcount)

    def list_pending(self, root: Path, limit: int, relative_path: str = "") -> list[ScannedPage]:
        """Return pending pages, with those of uploads first.

        They belong to the file at `relative_path` under `root`, or by default to any file except previous versions.
        """
        sql = """SELECT scan, page, shelf || '/' || name AS path, stamp
                 FROM scanned_pages INDEXED BY unread_pages JOIN documents USING (scan)
                 WHERE text IS NULL AND documents.scan != '' AND stamp != ''
                 AND iif(?1 = '', shelf NOT GLOB '*/versions/*', path = ?1)
                 ORDER BY shelf GLOB '*/knowledge', scanned_pages.rowid LIMIT ?2"""
        rows = self._connection.execute(sql, (relative_path, limit))
        return [
            ScannedPage(scan_digest, page_number, root / path, stat_signature)
            for scan_digest, page_number, path, stat_signature in rows
        ]

    def get_progress(self, namespaces: Sequence[str]) -> tuple[int, int]:
        """Return the processed and total counts of scanned pages in `namespaces`."""
        subquery = f"SELECT scan FROM documents WHERE scan != '' AND shelf {IN_JSON_ARRAY}"
        sql = f"SELECT count(text), count(*) FROM scanned_pages WHERE scan IN ({subquery})"
        processed_count, total_count = self._connection.execute(sql, (json.dumps(list(namespaces)),)).fetchone()
        return processed_count, total_count

    def list_namespaces(self, scan_digest: str) -> list[str]:
        sql = "SELECT DISTINCT shelf FROM documents WHERE scan = ? AND scan != '' ORDER BY shelf"
        return [namespace for (namespace,) in self._connection.execute(sql, (scan_digest,))]

    def delete_orphaned(self) -> None:
        self._connection.execute("DELETE FROM scanned_pages WHERE scan NOT IN (SELECT scan FROM documents)")


def split_page_into_chunks(page_number: int, transcription: str) -> list[Chunk]:
    texts = TextSplitter(MAX_CHUNK_CHARS, overlap=CHUNK_OVERLAP_CHARS).chunks(transcription)
    return [Chunk(text, f"page {page_number}, read from a picture") for text in texts]


def list_pending_page_numbers(transcriptions: PageTranscriptions) -> list[int]:
    return [page_number for page_number, text in transcriptions.items() if text is None]


def format_transcription_status(transcriptions: PageTranscriptions) -> str:
    """Return a message for the user that lists the pending and illegible pages, or "" if there are none."""
    pages_by_status = {
        "Not read yet": list_pending_page_numbers(transcriptions),
        "Could not be read": [page_number for page_number, text in transcriptions.items() if text == ""],
    }
    return " ".join(
        f"{status}: scanned {format_page_ranges(page_numbers)}."
        for status, page_numbers in pages_by_status.items()
        if page_numbers
    )


def format_page_ranges(page_numbers: Sequence[int]) -> str:
    """Format ascending page numbers as, for example, "pages 2, 4-9"."""
    # Consecutive page numbers have the same difference from their index.
    groups = groupby(enumerate(page_numbers), lambda pair: pair[1] - pair[0])
    runs = [[page_number for _, page_number in group] for _, group in groups]
    ranges = ", ".join(f"{run[0]}-{run[-1]}" if len(run) > 1 else str(run[0]) for run in runs[:MAX_PAGE_RANGES])
    unit = "pages" if len(page_numbers) > 1 else "page"
    omitted_count = sum(map(len, runs[MAX_PAGE_RANGES:]))
    return f"{unit} {ranges} and {omitted_count:,} more" if omitted_count else f"{unit} {ranges}"
