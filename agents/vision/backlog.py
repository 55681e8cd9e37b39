"""The lowest-priority model work: captioning images that are out of context, and then transcribing scanned pages."""

from collections import Counter
from dataclasses import dataclass, field

import structlog

from agents.extraction.backlog import MIN_IDLE_SECONDS
from agents.vision.image_captioner import ImageCaptioner
from agents.vision.scan_transcriber import ScanTranscriber
from knowledge.documents.scans import ScannedPage
from memory.repositories.descriptions import MessageImage
from memory.store import Store

POLL_DELAY_SECONDS = 20
FAILURE_BACKOFF_SECONDS = 600
# This many consecutive failures start the backoff. An image with this many failures is skipped until a restart.
MAX_FAILURE_COUNT = 3

type PendingImage = MessageImage | ScannedPage


@dataclass(kw_only=True)
class ImageBacklog:
    """Selects and processes pending images one at a time while the inbox is idle."""

    store: Store
    image_captioner: ImageCaptioner
    scan_transcriber: ScanTranscriber
    # A model server may evict a conversation's prompt cache for an image, so it requires a longer idle period.
    is_remote_model: bool
    _failure_counts: Counter[PendingImage] = field(default_factory=Counter)
    _consecutive_failure_count: int = 0
    _delay_started_at: float = 0

    def get_next_image(self) -> PendingImage | None:
        """Return the pending image with the fewest failures, or None if there is none or the backlog must wait."""
        now = self.store.clock()
        is_backing_off = self._consecutive_failure_count >= MAX_FAILURE_COUNT
        delay_seconds = FAILURE_BACKOFF_SECONDS if is_backing_off else POLL_DELAY_SECONDS
        min_idle_seconds = MIN_IDLE_SECONDS if self.is_remote_model else POLL_DELAY_SECONDS
        is_idle = self.store.inbox.is_idle_since(now - min_idle_seconds)
        if abs(now - self._delay_started_at) < delay_seconds or not is_idle:
            return None
        pending_images: list[PendingImage] = [
            *self.image_captioner.list_pending_images(),
            *self.scan_transcriber.list_pending_pages(1 + len(self._failure_counts)),
        ]
        next_image = min(pending_images, key=lambda image: self._failure_counts[image], default=None)
        if next_image is None or self._failure_counts[next_image] >= MAX_FAILURE_COUNT:
            self._delay_started_at = now
            return None
        return next_image

    async def process_image(self, image: PendingImage) -> None:
        """Caption or transcribe `image`. A failure is counted instead of raised."""
        try:
            if isinstance(image, MessageImage):
                is_processed = await self.image_captioner.caption_standalone(image)
            else:
                is_processed = await self.scan_transcriber.transcribe_page(image)
        except Exception:  # Nothing awaits the backlog's task, so an error such as a full disk is logged here.
            structlog.get_logger().exception("image_transcription_failed")
            is_processed = False
        if is_processed:
            self._consecutive_failure_count = 0
            return
        self._failure_counts[image] += 1
        self._consecutive_failure_count += 1
        self._delay_started_at = self.store.clock()
