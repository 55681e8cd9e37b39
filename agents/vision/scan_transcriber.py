"""Transcription of the scanned pages and image files in the document store."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from pathlib import Path

from agents.prompts.images import (
    CAPTION_IMAGE_PROMPT,
    NO_SCAN_VISION_PROMPT,
    TRANSCRIBE_PAGE_PROMPT,
    format_scan_transcription_hint,
    format_untranscribed_scans_note,
)
from agents.vision.image_transcriber import ImageTranscriber
from engine.model import Priority
from knowledge.documents import DocumentStore
from knowledge.documents.filesystem import get_stat_signature
from knowledge.documents.scans import ScannedPage, format_page_ranges
from knowledge.errors import ParseError
from knowledge.parsers.formats import MAX_PAGE_COUNT
from memory.home import Home

MAX_PAGES_PER_REQUEST = 3  # This bounds the time for which a user waits.
SHARED_TENANT = "knowledge"  # Shared files belong to no tenant, so the name of their top directory is used as one.
PAGED_DOCUMENT_SUFFIXES = (".pdf", ".tif", ".tiff")


@dataclass(kw_only=True)
class ScanTranscriber:
    """Transcribes pending pages in the background or on request, and saves their text in the document store."""

    home: Home
    document_store: DocumentStore
    image_transcriber: ImageTranscriber
    is_enabled: bool  # If this is false, pages are transcribed only on request.

    def list_pending_pages(self, limit: int) -> list[ScannedPage]:
        """Return up to `limit` pages that can be transcribed in the background now."""
        if not (self.is_enabled and self.image_transcriber.is_vision_supported()):
            return []
        return self.document_store.list_pending_pages(limit)

    def get_status_message(self) -> str:
        """Return a message that tells the user when pending pages will be transcribed."""
        if not self.image_transcriber.is_vision_supported():
            return "Scans wait for a model that can see pictures."
        if not self.is_enabled:
            return "With PINYON_REVIEW off, I read a scanned page only when you ask about it by its number."
        return "I read scans while nobody is writing, and a page at once if you ask about it by its number."

    def render_pending_pages_note(self, page_numbers: Sequence[int], can_request_pages: bool = True) -> str:
        """Return a note that tells the model that `page_numbers` are not transcribed, and how to request them."""
        if not self.image_transcriber.is_vision_supported():
            hint = NO_SCAN_VISION_PROMPT
        elif can_request_pages:
            hint = format_scan_transcription_hint(max_pages=MAX_PAGES_PER_REQUEST)
        else:
            hint = ""
        return format_untranscribed_scans_note(pages=format_page_ranges(page_numbers), hint=hint).rstrip()

    async def transcribe_page(self, page: ScannedPage, priority: Priority = Priority.BACKGROUND) -> bool:
        """Transcribe and save `page`. Return False if the model failed or the file changed since it was indexed."""
        directory = self.home.get_tenant_directory(page.path)
        tenant = SHARED_TENANT if directory.parent.name == SHARED_TENANT else directory.name
        is_paged_document = page.path.suffix.lower() in PAGED_DOCUMENT_SUFFIXES
        instruction = TRANSCRIBE_PAGE_PROMPT if is_paged_document else CAPTION_IMAGE_PROMPT
        rendition_name = f"{page.scan_digest[:24]}-{page.page_number}"
        transcriber = self.image_transcriber
        try:
            async with transcriber.create_temporary_rendition(page.path, page.page_number, rendition_name) as path:
                text = await transcriber.transcribe_standalone(path, instruction, tenant, priority)
            if not text:
                return False
        except ParseError:
            text = ""  # An empty transcription marks the page as processed.
        if get_stat_signature(page.path) != page.stat_signature:
            return False
        await self.document_store.save_page_transcription(page, text)
        return True

    async def transcribe_requested_pages(self, path: Path, page_numbers: Collection[int], priority: Priority) -> None:
        """Transcribe the first MAX_PAGES_PER_REQUEST pending pages of `path` that are in `page_numbers`."""
        if not self.image_transcriber.is_vision_supported():
            return
        pending_pages = self.document_store.list_pending_pages(MAX_PAGE_COUNT, path)
        requested_pages = [page for page in pending_pages if page.page_number in page_numbers]
        for page in requested_pages[:MAX_PAGES_PER_REQUEST]:
            await self.transcribe_page(page, priority)
