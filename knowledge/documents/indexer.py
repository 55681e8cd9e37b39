"""Synchronizes the search index with the files in one directory."""

import asyncio
from collections.abc import Callable
from contextlib import aclosing
from dataclasses import replace
from pathlib import Path

from knowledge.documents import filesystem
from knowledge.documents.filesystem import FileIssue
from knowledge.documents.repository import EVENT_LOOP_YIELD_SECONDS, Document, DocumentRepository
from knowledge.documents.scans import (
    ScannedPage,
    ScannedPageRepository,
    format_transcription_status,
    split_page_into_chunks,
)
from knowledge.errors import ParseError, translate_worker_errors
from knowledge.parsers import entry_points
from knowledge.parsers.formats import OMISSION_MARKER, SCAN_MARKER, format_open_error
from knowledge.search.chunk import Chunk
from runtime.process_pool import ProcessPool

type ProgressCallback = Callable[[int, int], None]  # Receives the completed count and the total count.

MAX_SMALL_FILE_BYTES = 50_000


class DirectoryIndexer:
    """Indexes the files of one directory in one namespace.

    In its methods, `document` is a stored row, and `file` is an unsaved Document that describes the file on disk.
    """

    def __init__(
        self,
        directory: Path,
        documents: DocumentRepository,
        scanned_pages: ScannedPageRepository,
        parser_pool: ProcessPool,
    ) -> None:
        self.directory = directory
        self.documents = documents
        self.lock = asyncio.Lock()
        self._scanned_pages = scanned_pages
        self._parser_pool = parser_pool

    async def sync_directory(self, on_progress: ProgressCallback | None = None) -> list[FileIssue]:
        """Index the changes in the directory, and return the files that cannot be parsed.

        The caller must hold `lock`. Every commit leaves a state from which the next sync can resume.
        """
        issues: list[FileIssue] = []
        current_signatures = await asyncio.to_thread(lambda: set(filesystem.scan_directory(self.directory, issues)))
        stored_signatures = self.documents.get_stat_signatures()
        changed_signatures = sorted(current_signatures - stored_signatures, key=_get_size_and_name)
        changed_files = [
            await asyncio.to_thread(self._inspect_file, name, signature) for name, signature in changed_signatures
        ]
        stale_documents = self._list_by_signatures(stored_signatures - current_signatures)
        try:
            pending_pairs = await self._reconcile_changes(changed_files, stale_documents)
            for completed_count, (document, file) in enumerate(pending_pairs, 1):
                await self._index_file(document, file)
                if on_progress:
                    on_progress(completed_count, len(pending_pairs))
        finally:
            self.documents.commit_pending()
        rejected_documents = [document for document in self.documents.list_with_errors() if document.is_rejected]
        return issues + [FileIssue(document.name, str(document.error)) for document in rejected_documents]

    def index_scanned_page(self, page: ScannedPage, transcription: str) -> None:
        """Add the transcription to every document that contains `page`. The caller must hold `lock`."""
        if not transcription:
            return
        for document in self.documents.list_by_scan_digest(page.scan_digest):
            self.documents.append_batch(document, split_page_into_chunks(page.page_number, transcription))

    def describe_omissions(self, document: Document) -> str:
        """Return a message for the user about the parts of `document` that are not indexed, or ""."""
        scan_status = ""
        if document.scan_digest:
            scan_status = format_transcription_status(self._scanned_pages.get_transcriptions(document.scan_digest))
        return " ".join(filter(None, [document.error, scan_status]))

    def _list_by_signatures(self, signatures: set[tuple[str, str]]) -> list[Document]:
        if not signatures:
            return []
        return [
            document for document in self.documents.list_all() if (document.name, document.stat_signature) in signatures
        ]

    def _inspect_file(self, name: str, stat_signature: str) -> Document:
        """Return an unsaved Document with the file's digest, or with the error that prevents parsing it."""
        file = Document(self.directory, name, stat_signature=stat_signature)
        try:
            return replace(file, digest=filesystem.compute_parse_digest(file.path))
        except ParseError as error:
            return replace(file, error=str(error))
        except OSError as error:
            return replace(file, error=format_open_error(error))

    async def _reconcile_changes(
        self, changed_files: list[Document], stale_documents: list[Document]
    ) -> list[tuple[Document, Document]]:
        """Update the rows of touched, renamed and deleted files. Return a (document, file) pair for each other file."""
        stale_by_digest: dict[str, dict[str, Document]] = {}
        for document in stale_documents:
            stale_by_digest.setdefault(document.digest, {})[document.name] = document
        unparsed_files = []
        matched_keys = set()
        for file in changed_files:
            candidates = stale_by_digest.get(file.digest)
            if file.digest and candidates:
                document = candidates.pop(file.name) if file.name in candidates else candidates.popitem()[1]
                matched_keys.add(document.key)
                document = replace(document, name=file.name, stat_signature=file.stat_signature)
                await self.documents.save_document(document)
            else:
                unparsed_files.append(file)
        stale_by_name = {document.name: document for document in stale_documents if document.key not in matched_keys}
        pairs = [(stale_by_name.get(file.name, file), file) for file in unparsed_files]
        matched_keys |= {document.key for document, _ in pairs}
        for document in stale_documents:
            if document.key not in matched_keys:
                empty_document = await self._truncate_batches(document, 0)
                await self.documents.delete(empty_document)
        return pairs

    async def _index_file(self, document: Document, file: Document) -> None:
        """Replace the chunks of the stored `document` with the current chunks of `file`."""
        document = replace(document, stat_signature="", digest="", chunk_count=0, error=file.error, scan_digest="")
        batch_count = 0
        scanned_page_numbers: list[int] = []
        if filesystem.get_signature_size(file.stat_signature) > MAX_SMALL_FILE_BYTES:
            self.documents.commit_pending()  # Make the preceding files searchable while this one is parsed.
        try:
            if not file.error:
                batches = self._parser_pool.run(entry_points.iter_chunk_batches, str(file.path))
                with translate_worker_errors():
                    async with aclosing(batches):
                        async for batch in batches:
                            scanned_page_numbers += [int(text) for text, location in batch if location == SCAN_MARKER]
                            chunks = [Chunk(text, location) for text, location in batch if location != SCAN_MARKER]
                            if chunks:
                                document = await self._save_batch(document, batch_count, chunks)
                                batch_count += 1
        except ParseError as error:
            document = replace(document, chunk_count=0, error=str(error))
            batch_count = 0
            scanned_page_numbers = []
        document = await self._truncate_batches(document, batch_count)
        if scanned_page_numbers:
            document = replace(document, scan_digest=file.digest.partition(":")[0])
            document = await self._add_scanned_pages(document, scanned_page_numbers)
        # If the file was modified during parsing, the chunks may not correspond to the digest.
        is_digest_valid = not document.is_rejected and filesystem.get_stat_signature(file.path) == file.stat_signature
        digest = file.digest if is_digest_valid else ""
        await self.documents.save_document(replace(document, stat_signature=file.stat_signature, digest=digest))

    async def _save_batch(self, document: Document, batch_index: int, chunks: list[Chunk]) -> Document:
        """Replace the batch at `batch_index` with `chunks`, and return the updated document."""
        document = replace(
            document,
            batch_count=max(document.batch_count, batch_index + 1),
            chunk_count=document.chunk_count + len(chunks),
            error=next((chunk.text for chunk in chunks if chunk.location == OMISSION_MARKER), None),
        )
        await self.documents.save_document(document, batch_index, chunks)
        return document

    async def _add_scanned_pages(self, document: Document, page_numbers: list[int]) -> Document:
        """Queue the pages for transcription, and append one batch for each page that is already transcribed."""
        await self.documents.save_document(document)
        self.documents.commit_pending()
        self._scanned_pages.add_pages(document.scan_digest, page_numbers)
        for page_number, transcription in self._scanned_pages.get_transcriptions(document.scan_digest).items():
            if transcription:
                document = self.documents.append_batch(document, split_page_into_chunks(page_number, transcription))
                await asyncio.sleep(EVENT_LOOP_YIELD_SECONDS)
        return document

    async def _truncate_batches(self, document: Document, batch_count: int) -> Document:
        """Remove all but the first `batch_count` batches of `document` from the index."""
        while document.batch_count > batch_count:
            document = replace(document, stat_signature="", digest="", batch_count=document.batch_count - 1)
            await self.documents.save_document(document, document.batch_count)
        return document


def _get_size_and_name(name_and_signature: tuple[str, str]) -> tuple[int, str]:
    """Return the sort key that indexes the smallest files first."""
    name, stat_signature = name_and_signature
    return filesystem.get_signature_size(stat_signature), name
