"""The metadata of a stored message. It is stored as JSON in `messages.details`, with empty fields omitted."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Annotated, Any, Literal

from memory.repositories.inbox import Attachment
from runtime.serialization import StoredAs, deserialize_record, serialize_record

SystemPromptPart = Literal["persona", "profile", "standing", "recent", "summary"]


@dataclass(frozen=True)
class StoredToolCall:
    id: str
    name: str
    arguments: Mapping[str, Any]
    error: str = ""


@dataclass(frozen=True)
class ReceivedDocument:
    """The name under which an attachment was stored. The message's provenance identifies the versions."""

    attachment_name: str
    size_bytes: int
    stored_name: str  # For a zip, this is a directory and ends with a slash.


@dataclass(frozen=True)
class MessageMetadata:
    # Fields of user messages.

    # The message is context only, and needs no answer.
    is_passive: Annotated[bool, StoredAs("overheard")] = False
    # The message joined the turn of the preceding question.
    is_continuation: Annotated[bool, StoredAs("continues")] = False
    # Pinyon or an agent created the message, not a user.
    is_generated: Annotated[bool, StoredAs("generated")] = False
    # The message was forwarded, is a recording, or comes from an unauthorized user.
    is_third_party: Annotated[bool, StoredAs("secondhand")] = False
    # The sender is a group member who is not authorized. Such a message is also third-party.
    is_sender_unauthorized: bool = False
    # For a third-party recording, the length of the prefix of the text that the sender typed as its caption.
    caption_length: int = 0
    # Another agent sent the message in the same group.
    is_relay: Annotated[bool, StoredAs("relay")] = False
    # The prompt includes the speaker's name even in a private chat.
    is_speaker_shown: Annotated[bool, StoredAs("named")] = False
    # The text combines several inbound messages, or includes a transcript.
    is_merged: Annotated[bool, StoredAs("joined")] = False
    # The length of the prefix of `context_text` that quotes another message.
    quote_length: int = 0
    # The paths in `files`, `long_files` and `images` are relative to the home directory.
    files: tuple[str, ...] = ()
    long_files: tuple[str, ...] = ()
    # The renditions of the message's images.
    images: tuple[str, ...] = ()
    # The number of trailing `images` that the model rejected.
    withheld_image_count: Annotated[int, StoredAs("photos_withheld")] = 0
    # Attachments that were posted in a group, and are downloaded only when a user asks about them.
    unfetched_attachments: Annotated[tuple[Attachment, ...], StoredAs("unfetched")] = ()
    received_documents: tuple[ReceivedDocument, ...] = ()
    imported_from: Annotated[str, StoredAs("chat")] = ""
    # The tenant's time zone when the message was stored, so that a later change does not alter its rendering.
    timezone: str = ""

    # Fields of assistant messages.

    # The context segment in which the message was created. System prompt updates also set this field.
    segment_id: Annotated[int, StoredAs("window")] = 0
    tool_calls: Annotated[tuple[StoredToolCall, ...], StoredAs("calls")] = ()
    # The files whose chunks were in the prompt.
    cited_files: Annotated[tuple[str, ...], StoredAs("sources")] = ()
    # For a message with tool calls, which has no `cited_files`, whether file chunks were in the prompt.
    has_file_chunks: bool = False

    # Fields of tool results.

    tool_call_id: Annotated[str, StoredAs("call_id")] = ""
    # The content came from outside Pinyon. A file note also sets this if the file was attached to its question.
    is_external: Annotated[bool, StoredAs("outside")] = False

    # Fields of memos.

    is_summary_copy: Annotated[bool, StoredAs("copies_summary")] = False
    # The message whose image this memo describes. The memo's `images` contains the path of that image.
    described_message_id: Annotated[int, StoredAs("describes")] = 0

    # Fields of notes.

    # The note precedes a question, and contains a file's text or a list of the available files.
    is_file_note: Annotated[bool, StoredAs("shows_file")] = False
    # For a system prompt update, the part that changed and its complete new text.
    prompt_part: Annotated[SystemPromptPart | None, StoredAs("part")] = None
    prompt_part_text: Annotated[str, StoredAs("value")] = ""

    def to_dict(self) -> dict[str, Any]:
        """Return the non-empty fields by stored key."""
        return {key: value for key, value in serialize_record(self).items() if value}

    @staticmethod
    def from_dict(mapping: Mapping[str, Any]) -> MessageMetadata:
        return deserialize_record(MessageMetadata, mapping) if mapping else EMPTY_METADATA


EMPTY_METADATA = MessageMetadata()
