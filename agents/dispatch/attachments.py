"""Download and storage of documents, recordings and images, and their descriptions for the model."""

import asyncio
import filecmp
import re
from collections import defaultdict
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

from agents.channel import Activity, Channel
from agents.files.catalog import FileCatalog
from agents.files.injection import FileInjection
from agents.files.uploads import DOWNLOAD_PREFIX, UploadResult, UploadWriter
from engine.model import Model, ModelError
from knowledge.documents import DocumentStore, allocate_unique_path
from knowledge.errors import ParseError
from knowledge.speech.transcriber import SpeechTranscriber
from memory.home import Home, compute_file_fingerprint
from memory.repositories.chats import Chat
from memory.repositories.inbox import VIDEO_NOTE_FILE_NAME, Attachment
from memory.repositories.message_metadata import ReceivedDocument
from runtime.errors import ActionableError

MIN_PROGRESS_STATUS_BYTES = 200_000  # The user sees a status while a larger document is processed.
UNNAMED_IMAGE_DESCRIPTION = "Sent a photo"
DEFAULT_IMAGE_NAME_PATTERN = re.compile(r"photo( \(\d+\))?\.jpg")  # It matches an image that was sent with no name.


@dataclass
class AttachmentResult:
    """What a message's attachments add to it. Paths are relative to the home directory, which may be moved."""

    inbox_item_id: int = 0  # The item whose message adopts the stored files.
    voice_transcripts: list[str] = field(default_factory=list)
    descriptions: list[str] = field(default_factory=list)  # For the model.
    referenced_descriptions: list[str] = field(default_factory=list)  # For the attachments of earlier messages.
    notices: list[str] = field(default_factory=list)  # For the user.
    files: list[str] = field(default_factory=list)
    received_documents: list[ReceivedDocument] = field(default_factory=list)
    document_names: list[str] = field(default_factory=list)  # The names in the file catalog.
    injections: dict[int, FileInjection] = field(default_factory=dict)  # The key is a conversation id.
    images: list[str] = field(default_factory=list)
    source_message_ids: list[int] = field(default_factory=list)  # The earlier messages whose attachments were loaded.
    has_usable_content: bool = False  # The message is answered even if it has no text.

    def add_upload(self, upload: UploadResult) -> None:
        self.document_names += upload.names_to_inject
        self.descriptions += upload.descriptions
        self.notices += upload.notices
        self.has_usable_content = True

    def merge_descriptions(self) -> list[str]:
        """Return the descriptions, with those of several unnamed images replaced by one that counts them."""
        image_count = self.descriptions.count(UNNAMED_IMAGE_DESCRIPTION)
        other_descriptions = [text for text in self.descriptions if text != UNNAMED_IMAGE_DESCRIPTION]
        return [f"Sent {image_count} photos", *other_descriptions] if image_count > 1 else self.descriptions


@dataclass(kw_only=True)
class AttachmentReceiver:
    home: Home
    model: Model
    document_store: DocumentStore
    file_catalog: FileCatalog
    transcriber: SpeechTranscriber
    _upload_locks_by_tenant: dict[str, asyncio.Lock] = field(default_factory=lambda: defaultdict(asyncio.Lock))

    async def receive_attachments(
        self,
        channel: Channel,
        chat: Chat,
        agent: str,
        attachments: Sequence[Attachment],
        result: AttachmentResult,
        *,
        can_replace: bool = True,
    ) -> None:
        """Download and process `attachments` into `result`. A failure becomes a description and a notice.

        Unless `can_replace` is true, a document never becomes a new version of an existing file.
        """
        writer = UploadWriter(
            file_catalog=self.file_catalog,
            agent=agent,
            tenant=chat.tenant,
            can_replace=can_replace,
            record_fingerprints=partial(self._record_fingerprints, chat, result),
        )
        for attachment in attachments:
            try:
                if attachment.kind == "document":
                    await self._receive_document(channel, chat, writer, attachment, result)
                else:
                    await self._receive_media(channel, chat, agent, attachment, result)
            except (ActionableError, ParseError, ModelError) as error:
                result.descriptions.append(f"Sent {attachment.name}, which could not be read: {error}")
                result.notices.append(f"I could not read {attachment.name}: {error}")

    async def _receive_document(
        self, channel: Channel, chat: Chat, writer: UploadWriter, attachment: Attachment, result: AttachmentResult
    ) -> None:
        directory = self.home.get_uploads_directory(writer.agent, chat.tenant)
        if attachment.size_bytes > MIN_PROGRESS_STATUS_BYTES:
            channel.show_activity(chat, Activity(status=f"Opening {attachment.name}"))
        try:
            async with self._download_attachment(channel, chat, attachment, directory, result) as (temporary_path, _):
                content = await asyncio.to_thread(temporary_path.read_bytes)
            async with self._upload_locks_by_tenant[chat.tenant]:
                upload = await writer.save_upload(attachment.name, content)
        except OSError as error:
            self._record_write_error(attachment, directory, error, result)
            return
        result.files += [self.home.get_relative_path(file.path) for file in upload.files[:1]]
        result.received_documents.append(ReceivedDocument(attachment.name, attachment.size_bytes, upload.stored_name))
        if upload.parse_error:
            result.notices += upload.notices
            raise ParseError(upload.parse_error)
        result.add_upload(upload)

    async def _receive_media(
        self, channel: Channel, chat: Chat, agent: str, attachment: Attachment, result: AttachmentResult
    ) -> None:
        directory = self.home.get_media_directory(agent, chat.tenant)
        try:
            async with self._download_attachment(channel, chat, attachment, directory, result) as download:
                temporary_path, fingerprint = download
                path = await asyncio.to_thread(_move_deduplicated, temporary_path, attachment.name)
        except OSError as error:
            self._record_write_error(attachment, directory, error, result)
            return
        result.files.append(self.home.get_relative_path(path))
        match attachment.kind:
            case "voice":
                await self._transcribe_recording(path, result)
            case "photo":
                await self._prepare_image(channel, chat, agent, path, fingerprint, result)
            case "other":
                result.descriptions.append(f"Sent {path.name}, which is stored but which you cannot open")
                result.has_usable_content = True

    @asynccontextmanager
    async def _download_attachment(
        self, channel: Channel, chat: Chat, attachment: Attachment, directory: Path, result: AttachmentResult
    ) -> AsyncIterator[tuple[Path, str]]:
        """Yield the path and the fingerprint of a temporary file in `directory` that contains `attachment`."""
        directory.mkdir(parents=True, exist_ok=True, mode=0o700)
        temporary_path = directory / f"{DOWNLOAD_PREFIX}{chat.id}"
        try:
            await channel.download_attachment(attachment, temporary_path)
            fingerprint = await asyncio.to_thread(compute_file_fingerprint, temporary_path)
            self._record_fingerprints(chat, result, [fingerprint])
            yield temporary_path, fingerprint
        finally:
            temporary_path.unlink(missing_ok=True)

    def _record_fingerprints(self, chat: Chat, result: AttachmentResult, fingerprints: list[str]) -> None:
        self.file_catalog.store.files.add_pending(chat.tenant, filter(None, fingerprints), result.inbox_item_id)

    def _record_write_error(
        self, attachment: Attachment, directory: Path, error: OSError, result: AttachmentResult
    ) -> None:
        result.descriptions.append(f"Sent {attachment.name}, which could not be stored, so you cannot see it")
        result.notices.append(
            f"I could not store {attachment.name}, because {directory.relative_to(self.home.root)} in Pinyon's folder "
            f"cannot be written ({error.strerror}): send it again once that is fixed."
        )

    async def _transcribe_recording(self, path: Path, result: AttachmentResult) -> None:
        transcript = await self.transcriber.transcribe_audio(path)
        result.voice_transcripts.append(transcript)
        is_video = path.name.startswith(Path(VIDEO_NOTE_FILE_NAME).stem)
        result.descriptions.append(f"A {'video note that you cannot see' if is_video else 'voice note'}, transcribed")
        result.notices.append(f"🎙 {transcript}")
        result.has_usable_content = True

    async def _prepare_image(
        self, channel: Channel, chat: Chat, agent: str, path: Path, fingerprint: str, result: AttachmentResult
    ) -> None:
        """Write the image's rendition, even for a model without vision, since a later model may have it."""
        rendition_prefix = self.home.get_rendition_prefix(agent, chat.tenant, fingerprint)
        rendition_path = await self.document_store.write_jpeg_rendition(path, 0, rendition_prefix)
        result.images.append(self.home.get_relative_path(rendition_path))
        is_unnamed = DEFAULT_IMAGE_NAME_PATTERN.fullmatch(path.name)
        result.descriptions.append(UNNAMED_IMAGE_DESCRIPTION if is_unnamed else f"Sent the photo {path.name}")
        with suppress(ModelError):  # The turn reports the error.
            model_profile = await self.model.wait_until_ready(
                lambda event: channel.show_activity(chat, Activity(status=event.reason))
            )
            if not model_profile.supports_images:
                result.notices.append("I cannot see photos with this model. It is stored with its caption.")
                return
        result.has_usable_content = True


def _move_deduplicated(temporary_path: Path, name: str) -> Path:
    """Rename `temporary_path` and return its new path, or the path of an identical file in its directory."""
    directory = temporary_path.parent
    target_path = allocate_unique_path(directory, name)
    for path in directory.iterdir():
        is_candidate = path.suffix == target_path.suffix and not path.name.startswith(DOWNLOAD_PREFIX)
        if is_candidate and filecmp.cmp(path, temporary_path, shallow=False):
            return path
    return temporary_path.replace(target_path)
