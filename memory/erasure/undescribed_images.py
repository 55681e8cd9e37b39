"""Tracking of erased images that have no caption or transcription.

There is no text to match repetitions against, so all that the model wrote with such an image in context is erased.
"""

from bisect import bisect_right
from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

from memory.repositories.descriptions import MessageImage
from memory.repositories.messages import StoredMessage
from memory.repositories.provenance import Derivation


class _ResponseContext(NamedTuple):
    """An assistant message, and the messages whose undescribed images were in context when it was generated."""

    response_id: int
    image_message_ids: set[int]


class UndescribedImageTracker:
    """Records which undescribed images were in the model's context at each response of each conversation."""

    def __init__(self) -> None:
        self._image_message_ids: set[int] = set()
        self._responses_by_conversation: dict[int, list[_ResponseContext]] = defaultdict(list)

    def register_erased_messages(self, messages: Sequence[StoredMessage], *, scans_transcribed: bool) -> None:
        """Track each user message in `messages` that has an image with neither a caption nor a transcription."""
        described_paths = {
            message.metadata.images[0] for message in messages if message.metadata.described_message_id and message.text
        }
        for message in messages:
            if message.role != "user":
                continue
            images = (
                MessageImage(message.id, message.tenant, message.conversation_id, path)
                for path in message.metadata.images
            )
            is_described = all(
                image.relative_path in described_paths or (image.is_scanned_page and scans_transcribed)
                for image in images
            )
            if not is_described:
                self._image_message_ids.add(message.id)

    def visit_message(self, message: StoredMessage, sources: list[Derivation]) -> None:
        """Record the tracked images among `sources`. Call this for every message, oldest first."""
        if self._image_message_ids and message.role == "assistant":
            # The direct response to an image is linked to it only by "made from".
            source_ids = {link.source.id for link in sources if link.relation in ("saw photos", "made from")}
            response = _ResponseContext(message.id, source_ids & self._image_message_ids)
            self._responses_by_conversation[message.conversation_id].append(response)

    def get_in_context_message_ids(self, conversation_id: int, as_of_id: float) -> set[int]:
        """Return the tracked messages whose images were in context at the last response up to message `as_of_id`."""
        responses = self._responses_by_conversation[conversation_id]
        index = bisect_right(responses, as_of_id, key=lambda response: response.response_id)
        return set(responses[index - 1].image_message_ids) if index else set()
