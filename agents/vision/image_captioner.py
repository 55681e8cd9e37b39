"""Captioning of the images that users send in a chat."""

import asyncio
from collections.abc import Collection
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from zlib import crc32

from agents.context.context import ConversationContext
from agents.prompts.images import CAPTION_IMAGE_PROMPT
from agents.vision.image_transcriber import ImageTranscriber
from engine.model import Priority
from knowledge.errors import ParseError
from memory.home import Home, is_rendition
from memory.repositories.descriptions import MessageImage
from memory.repositories.users import UserRepository
from memory.store import Store

CAPTION_PREFIX = "Photo: "  # The prefix ranks captions higher for a query such as "the photo of".
ERASURE_CAPTION_TIMEOUT_SECONDS = 60


@dataclass(kw_only=True)
class ImageCaptioner:
    """Stores a searchable caption for each image. An invalid image gets an empty one, so that it is not retried."""

    store: Store
    home: Home
    users: UserRepository
    image_transcriber: ImageTranscriber
    is_enabled: bool  # If this is false, no images are captioned in the background.
    _in_context_failures: set[MessageImage] = field(default_factory=set)

    def list_pending_images(self, conversation_id: int = 0) -> list[MessageImage]:
        """Return the images that can be captioned now, newest first. A `conversation_id` of 0 matches all."""
        if not (self.is_enabled and self.image_transcriber.is_vision_supported()):
            return []
        uncaptioned_images = self.store.descriptions.list_undescribed(conversation_id)
        images = [image for image in uncaptioned_images if not image.is_scanned_page]
        authorized_conversation_ids = set(filter(self._is_authorized, {image.conversation_id for image in images}))
        return [image for image in images if image.conversation_id in authorized_conversation_ids]

    async def caption_in_context(self, context: ConversationContext) -> None:
        """Caption the images in `context` that were addressed to its agent. The backlog retries a failure."""
        history = zip(context.transcript.stored_messages, context.transcript.model_messages, strict=True)
        context_image_paths = {
            path
            for stored_message, model_message in history
            if model_message.image_paths and stored_message.is_question
            for path in model_message.image_paths
        }
        if not context_image_paths:
            return
        for image in self.list_pending_images(context.conversation.id):
            path = self.home.root / image.relative_path
            if path not in context_image_paths or image in self._in_context_failures:
                continue
            if self._copy_existing_caption(image):
                continue
            try:
                caption = await self.image_transcriber.transcribe_in_context(context, path)
            except ParseError:
                self.store.descriptions.add(image, "")
            else:
                if not self._save_caption(image, caption):
                    self._in_context_failures.add(image)

    async def caption_standalone(self, image: MessageImage, priority: Priority = Priority.BACKGROUND) -> bool:
        """Caption `image` in a prompt without history. Return False if the model failed."""
        if self._copy_existing_caption(image):
            return True
        path = self.home.root / image.relative_path
        try:
            if is_rendition(path) and path.is_file():
                return await self._caption_rendition(image, path, priority)
            rendition_name = f"{image.message_id}-{crc32(image.relative_path.encode()):x}"
            async with self.image_transcriber.create_temporary_rendition(path, 0, rendition_name) as rendition_path:
                return await self._caption_rendition(image, rendition_path, priority)
        except ParseError:
            self.store.descriptions.add(image, "")
            return True

    async def caption_before_erasure(self, tenant: str, erased_message_ids: Collection[int]) -> bool:
        """Caption the images of `erased_message_ids` that precede a remaining answer. Return whether there were any.

        The erasure planner needs the caption to detect an answer that repeats the content of an image.
        """
        document_store = self.image_transcriber.document_store
        has_pending_scans = any(map(document_store.get_pending_scans, self.home.list_file_directories(tenant)))
        if not self.image_transcriber.is_vision_supported():
            return False
        messages = self.store.messages
        images = [
            image
            for image in self.store.descriptions.list_undescribed()
            if image.message_id in erased_message_ids
            and (has_pending_scans or not image.is_scanned_page)
            and messages.has_other_assistant_message(
                image.conversation_id, erased_message_ids, after_id=image.message_id
            )
        ]
        with suppress(TimeoutError):
            async with asyncio.timeout(ERASURE_CAPTION_TIMEOUT_SECONDS):
                for image in images:
                    await self.caption_standalone(image, Priority.INTERACTIVE)
        return bool(images)

    async def _caption_rendition(self, image: MessageImage, rendition_path: Path, priority: Priority) -> bool:
        caption = await self.image_transcriber.transcribe_standalone(
            rendition_path, CAPTION_IMAGE_PROMPT, image.tenant, priority
        )
        return self._save_caption(image, caption)

    def _copy_existing_caption(self, image: MessageImage) -> bool:
        """Copy the caption of another message with the same image file, and return whether there was one."""
        if caption := self.store.descriptions.get_text(image):
            self.store.descriptions.add(image, caption)
        return bool(caption)

    def _save_caption(self, image: MessageImage, caption: str) -> bool:
        """Store `caption` unless it is empty, and return whether it was stored."""
        if caption:
            self.store.descriptions.add(image, CAPTION_PREFIX + caption)
        return bool(caption)

    def _is_authorized(self, conversation_id: int) -> bool:
        conversation = self.store.conversations.get(conversation_id)
        return self.users.is_authorized(self.store.chats.get(conversation.chat_id))
