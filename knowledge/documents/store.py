"""The interface to the documents: syncing, ingesting, listing, reading and searching them."""

import sqlite3
from collections.abc import Sequence
from contextlib import AsyncExitStack, aclosing, suppress
from dataclasses import dataclass
from pathlib import Path

from knowledge.documents.contents import FileContents, read_contents
from knowledge.documents.filesystem import FileIssue, get_stat_signature, list_indexed_directories
from knowledge.documents.indexer import DirectoryIndexer, ProgressCallback
from knowledge.documents.ingest import IngestReport, StagedFile, ingest_files
from knowledge.documents.repository import (
    Document,
    DocumentRepository,
    invalidate_documents_with_error,
    list_document_namespaces,
)
from knowledge.documents.scans import PageTranscriptions, ScannedPage, ScannedPageRepository
from knowledge.documents.watcher import DirectoryWatcher
from knowledge.errors import WORKER_CRASHED_MESSAGE, ParseError, translate_worker_errors
from knowledge.parsers import entry_points
from knowledge.parsers.formats import SCAN_MARKER
from knowledge.search.chunk import SearchHit
from knowledge.search.evidence import MODERATE_EVIDENCE, STRONG_EVIDENCE
from knowledge.search.index import SearchIndex
from knowledge.search.sentences import extract_subqueries
from knowledge.sql import begin_transaction
from runtime.errors import WorkerError
from runtime.process_pool import ProcessPool, WorkerLimits

# Limits a low-confidence excerpt. It is in bytes because tokens per byte are similar in all scripts.
MAX_SNIPPET_BYTES = 200
PARSER_LIMITS = WorkerLimits(result_timeout_seconds=300, max_memory_bytes=3 * 2**30, idle_timeout_seconds=30)
MAX_CACHED_FILES = 3


@dataclass(frozen=True)
class Excerpt:
    """A truncated chunk of a document, with its source."""

    text: str
    filename: str
    location: str
    is_low_confidence: bool = False  # If true, `text` is limited to about MAX_SNIPPET_BYTES.
    document_name: str = ""  # Includes the subdirectories, which distinguish files with the same name.


class DocumentStore:
    """The files in the directories under `root` that match the globs in `patterns`. Each directory is a namespace."""

    def __init__(self, connection: sqlite3.Connection, index: SearchIndex, root: Path, patterns: Sequence[str]) -> None:
        self._connection = connection
        self._index = index
        self._root = root
        self._patterns = patterns
        self._parser_pool = ProcessPool(PARSER_LIMITS)
        self._scanned_pages = ScannedPageRepository(connection)
        self._indexers: dict[Path, DirectoryIndexer] = {}
        self._contents_cache: dict[tuple[Path, str], FileContents] = {}  # An LRU cache by path and stat signature.

    async def run(self) -> None:
        """Keep every directory in sync until cancelled."""
        with suppress(sqlite3.OperationalError):
            # Retry the files whose worker crashed, because it may have been killed for an unrelated reason.
            invalidate_documents_with_error(self._connection, WORKER_CRASHED_MESSAGE)
        try:
            max_depth = max(len(Path(pattern).parts) for pattern in self._patterns)
            await DirectoryWatcher(self._root, max_depth, self.list_directories, self.sync_directory).run()
        finally:
            await self.close()

    async def close(self) -> None:
        await self._parser_pool.close()

    async def sync_directory(self, directory: Path, on_progress: ProgressCallback | None = None) -> list[FileIssue]:
        """Index `directory` for keyword search, and return every file in it that cannot be parsed."""
        indexer = self._get_indexer(directory)
        self._contents_cache = {
            (path, stat_signature): contents
            for (path, stat_signature), contents in self._contents_cache.items()
            if get_stat_signature(path) == stat_signature
        }
        async with indexer.lock:
            return await indexer.sync_directory(on_progress)

    async def ingest_files(
        self, directory: Path, files: Sequence[StagedFile], on_progress: ProgressCallback | None = None
    ) -> IngestReport:
        """Copy `files` into `directory`, and wait until they are indexed and embedded."""
        indexer = self._get_indexer(directory)
        async with indexer.lock:
            report = await ingest_files(indexer, files, on_progress)
        await self._index.wait_until_embedded(self._get_relative_path(directory), on_progress)
        return report

    def is_syncing(self, roots: Sequence[Path]) -> bool:
        """Return whether a directory at or under one of `roots` is being synced."""
        locked_directories = (directory for directory, indexer in self._indexers.items() if indexer.lock.locked())
        return any(directory.is_relative_to(root) for directory in locked_directories for root in roots)

    def find_document_with_error(self, directory: Path, path: Path) -> Document | None:
        """Return the document at `path` if parsing it failed, wholly or in part."""
        documents = self._get_indexer(directory).documents.list_with_errors()
        return next((document for document in documents if document.path == path), None)

    def list_documents(self, directory: Path) -> list[Document]:
        return self._get_indexer(directory).documents.list_all()

    def describe_omissions(self, document: Document) -> str:
        return self._get_indexer(document.directory).describe_omissions(document)

    def get_pending_scans(self, directory: Path) -> dict[str, PageTranscriptions]:
        """Return the transcriptions of each document that has pending pages, by document name."""
        return {
            document.name: self._scanned_pages.get_transcriptions(document.scan_digest)
            for document in self._get_indexer(directory).documents.list_with_pending_pages()
        }

    def get_scan_progress(self, directories: Sequence[Path]) -> tuple[int, int]:
        """Return the processed and total counts of scanned pages in `directories`."""
        return self._scanned_pages.get_progress([self._get_relative_path(directory) for directory in directories])

    def list_pending_pages(self, limit: int, path: Path | None = None) -> list[ScannedPage]:
        """Return the pending pages of the file at `path`, or of all files, in transcription order."""
        if path and not path.is_relative_to(self._root):
            return []
        return self._scanned_pages.list_pending(self._root, limit, self._get_relative_path(path) if path else "")

    async def save_page_transcription(self, page: ScannedPage, transcription: str) -> None:
        """Save the transcription of `page`, and index it for every copy of the page's file."""
        namespaces = self._scanned_pages.list_namespaces(page.scan_digest)
        indexers = [self._get_indexer(self._root / namespace) for namespace in namespaces]
        async with AsyncExitStack() as locks:
            for indexer in indexers:
                await locks.enter_async_context(indexer.lock)
            with begin_transaction(self._connection):
                if self._scanned_pages.save_transcription(page, transcription):
                    for indexer in indexers:
                        indexer.index_scanned_page(page, transcription)
        self._contents_cache = {
            key: contents for key, contents in self._contents_cache.items() if not contents.pending_pages
        }

    def delete_orphaned_scans(self) -> None:
        """Delete the transcriptions of deleted files. A sync does not, because the file may only have been moved."""
        self._scanned_pages.delete_orphaned()

    def list_document_names(self, directory: Path) -> list[str]:
        return self._get_indexer(directory).documents.list_names()

    def is_indexed(self, directory: Path, name: str) -> bool:
        return bool(self._get_indexer(directory).documents.get_indexed_by_name(name))

    async def get_contents(self, path: Path, *, raw: bool = False) -> FileContents:
        """Return the text of any file, indexed or not, or raise ParseError.

        The most recent results are cached, because a long file is read in several calls.
        """
        key = (path, get_stat_signature(path))
        contents = self._contents_cache.pop(key, None)
        if contents is None:
            contents = await read_contents(path, self._parser_pool, self._scanned_pages, raw=raw)
        self._contents_cache = dict([*self._contents_cache.items(), (key, contents)][-MAX_CACHED_FILES:])
        return contents

    async def write_jpeg_rendition(self, path: Path, page_number: int, output_stem: Path) -> Path:
        """Write the model's rendition of a scanned page, or of an image if `page_number` is 0.

        Return its path, which starts with `output_stem`. Raise ParseError on failure.
        """
        with translate_worker_errors():
            results = self._parser_pool.run(entry_points.write_jpeg_rendition, str(path), page_number, str(output_stem))
            (rendition_path,) = [result async for result in results]
        return Path(rendition_path)

    async def search_excerpts(
        self,
        directories: Sequence[Path],
        query: str,
        limit: int,
        max_chars: int,
        *,
        relevant_only: bool = False,
        paths: Sequence[Path] = (),
    ) -> list[Excerpt]:
        """Return up to `limit` excerpts that match `query`, each of at most `max_chars` characters.

        With `paths`, search only those files, and return their leading chunks if nothing matches.
        """
        selected_documents = [
            document for document in map(self._find_document, paths) if document and document.directory in directories
        ]
        if paths and not selected_documents:
            return []
        batch_keys = [key for document in selected_documents for key in document.batch_keys] or None
        namespaces = [self._get_relative_path(directory) for directory in directories]
        query = await self._index.correct_spelling(namespaces, query)
        if relevant_only:
            hits = await self._search_relevant(namespaces, query, limit)
        else:
            hits = await self._index.search_chunks(namespaces, query, limit, keys=batch_keys)
        excerpts = []
        for hit in hits:
            document_key = hit.key.partition(".")[0]
            if document := self._get_indexer(self._root / hit.namespace).documents.get_by_key(document_key):
                is_low_confidence = relevant_only and hit.evidence < STRONG_EVIDENCE
                excerpts.append(_build_excerpt(hit, document, max_chars, is_low_confidence))
        return excerpts or await self._read_leading_excerpts(selected_documents, limit, max_chars)

    async def _search_relevant(self, namespaces: list[str], query: str, limit: int) -> list[SearchHit]:
        """Return the hits with at least moderate evidence. Strong evidence for the query or a subquery ranks first."""
        if await self._index.is_small_talk(query):
            return []
        hits = await self._index.search_chunks(namespaces, query, limit)
        hits = [hit for hit in hits if hit.evidence >= MODERATE_EVIDENCE and hit.score >= hits[0].score / 2]
        for subquery in extract_subqueries(query):
            subquery_hits = await self._index.search_chunks(namespaces, subquery, 1)
            hits += [hit for hit in subquery_hits if hit.evidence >= STRONG_EVIDENCE]
        hits_by_chunk_id: dict[int, SearchHit] = {}
        for hit in sorted(hits, key=lambda hit: hit.evidence < STRONG_EVIDENCE):
            hits_by_chunk_id.setdefault(hit.chunk_id, hit)
        return list(hits_by_chunk_id.values())[:limit]

    async def _read_leading_excerpts(self, documents: list[Document], limit: int, max_chars: int) -> list[Excerpt]:
        excerpts = []
        for document in documents[:limit]:
            chunks_per_document = max(1, limit // len(documents))
            with suppress(ParseError, WorkerError):
                batches = self._parser_pool.run(entry_points.iter_chunk_batches, str(document.path))
                async with aclosing(batches):
                    first_batch = await anext(batches)
                excerpts += [
                    Excerpt(text[:max_chars], document.path.name, location, document_name=document.name)
                    for text, location in first_batch
                    if location != SCAN_MARKER
                ][:chunks_per_document]
        return excerpts

    def _get_relative_path(self, path: Path) -> str:
        """Return `path` relative to the root. For an indexed directory, this is its namespace."""
        return path.relative_to(self._root).as_posix()

    def _get_indexer(self, directory: Path) -> DirectoryIndexer:
        if directory not in self._indexers:
            documents = DocumentRepository(self._connection, self._index, self._get_relative_path(directory), directory)
            self._indexers[directory] = DirectoryIndexer(directory, documents, self._scanned_pages, self._parser_pool)
        return self._indexers[directory]

    def _find_document(self, path: Path) -> Document | None:
        for directory in path.parents:
            if directory.is_relative_to(self._root):
                name = path.relative_to(directory).as_posix()
                if document := self._get_indexer(directory).documents.get_indexed_by_name(name):
                    return document
        return None

    def list_directories(self) -> set[Path]:
        """Return the indexed directories, including deleted ones that still have documents in the index."""
        stored_directories = (self._root / namespace for namespace in list_document_namespaces(self._connection))
        return {*list_indexed_directories(self._root, self._patterns), *stored_directories}


def _build_excerpt(hit: SearchHit, document: Document, max_chars: int, is_low_confidence: bool) -> Excerpt:
    if is_low_confidence:
        max_chars = min(max_chars, MAX_SNIPPET_BYTES * len(hit.text) // len(hit.text.encode()))
    return Excerpt(hit.extract_snippet(max_chars), document.path.name, hit.location, is_low_confidence, document.name)
