"""Model-generated image descriptions. Each is a memo that is derived from the image's message and has its timestamp."""

from collections.abc import Sequence
from dataclasses import dataclass

from knowledge.sql import IN_JSON_ARRAY
from memory.database import Database
from memory.repositories.conversations import ConversationRepository
from memory.repositories.message_metadata import MessageMetadata
from memory.repositories.messages import MessageRepository, StoredMessage
from memory.repositories.provenance import Provenance, RowRef, build_message_refs

# This marks the file name of a scanned page's rendition, which is transcribed with its file and needs no description.
SCANNED_PAGE_MARKER = "-page"
# A correlated subquery. The outer query supplies the message as `sent` and the image's path as `value`.
DESCRIPTION_ID_SQL = """SELECT id FROM messages INDEXED BY descriptions WHERE role = 'memo'
               AND json_extract(details, '$.images[0]') = +value AND json_extract(details, '$.describes') = sent.id"""


@dataclass(frozen=True)
class MessageImage:
    """One image of a message."""

    message_id: int
    tenant: str
    conversation_id: int
    relative_path: str  # The path is relative to the home directory.

    @property
    def is_scanned_page(self) -> bool:
        _, _, file_name = self.relative_path.rpartition("/")
        return file_name.startswith(".") and SCANNED_PAGE_MARKER in file_name


class ImageDescriptionRepository:
    def __init__(
        self, db: Database, messages: MessageRepository, conversations: ConversationRepository, provenance: Provenance
    ) -> None:
        self._db = db
        self._messages = messages
        self._conversations = conversations
        self._provenance = provenance

    def list_undescribed(self, conversation_id: int = 0) -> list[MessageImage]:
        """Return the images without a description, newest message first. A `conversation_id` of 0 matches all."""
        filter_operand = "conversation" if conversation_id else 0
        sql = f"""SELECT sent.id, audience, conversation, value
                  FROM messages AS sent INDEXED BY messages_with_photos, json_each(sent.details, '$.images')
                  WHERE role = 'user' AND json_extract(details, '$.images') NOT NULL
                  AND {filter_operand} = ? AND NOT EXISTS ({DESCRIPTION_ID_SQL})
                  ORDER BY sent.id DESC, key"""
        return [MessageImage(*row) for row in self._db.execute(sql, conversation_id)]

    def add(self, image: MessageImage, text: str) -> None:
        """Store a description, unless the message was erased or `image` already has one.

        An empty `text` records that the image cannot be described.
        """
        with self._db.begin_transaction():
            message = self._messages.get(image.tenant, image.message_id)
            if not message:
                return
            if any(memo.metadata.described_message_id == message.id for memo in self._list_memos(image)):
                return
            memo_id = self._messages.insert_message(
                self._conversations.get(message.conversation_id),
                0,
                "memo",
                text,
                created_at=message.created_at,
                speaker=message.speaker,
                is_searchable=bool(text),
                metadata=MessageMetadata(described_message_id=message.id, images=(image.relative_path,)),
            )
            self._provenance.add(RowRef("messages", memo_id), build_message_refs([message.id]))

    def get_text(self, image: MessageImage) -> str:
        """Return a description from any message with the same image, such as a reply or another agent's copy."""
        return next((memo.text for memo in self._list_memos(image) if memo.text), "")

    def get_recall_excluded_ids(self, tenant: str, context_image_paths: Sequence[str]) -> set[int]:
        """Return the ids of the descriptions of images that are already in context or are in abandoned messages."""
        sql = f"""SELECT ({DESCRIPTION_ID_SQL}) FROM messages AS sent, json_each(sent.details, '$.images')
                  WHERE audience = ? AND abandoned"""
        abandoned_ids = filter(None, self._db.fetch_column(sql, tenant))
        return {*abandoned_ids, *self._list_memo_ids(context_image_paths)}

    def _list_memos(self, image: MessageImage) -> list[StoredMessage]:
        return self._messages.get_many(image.tenant, self._list_memo_ids([image.relative_path]))

    def _list_memo_ids(self, image_paths: Sequence[str]) -> list[int]:
        sql = f"SELECT id FROM messages WHERE role = 'memo' AND json_extract(details, '$.images[0]') {IN_JSON_ARRAY}"
        return self._db.fetch_column(sql, list(image_paths))
