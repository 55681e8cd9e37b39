"""The persistent queue of outbound messages. A row is deleted once its last fragment has been sent."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Annotated

from memory.database import Database
from memory.repositories.chats import ChatRepository
from memory.repositories.provenance import Provenance, RowRef
from runtime.serialization import StoredAs

# A button's label, and the slash command of at most 64 bytes that it sends.
type Button = tuple[str, str]


@dataclass(frozen=True)
class OutboundMessage:
    """A row of the `outbox` table."""

    id: int
    chat_id: Annotated[int, StoredAs("chat")]
    text: str
    # If this is false, the text is displayed verbatim.
    is_markdown: Annotated[bool, StoredAs("markdown")]
    buttons: Sequence[Button]
    # If this is set, the text is sent as a file with this name.
    filename: str
    reply_to_source_id: Annotated[str, StoredAs("reply_to")]
    # The stored message that this row delivers, or 0 for a notice.
    message_id: Annotated[int, StoredAs("message")]
    sent_fragment_count: Annotated[int, StoredAs("pieces_sent")]
    # Whether to deliver the message without a notification sound.
    is_silent: Annotated[bool, StoredAs("silent")]
    # If this is set, the stored file is sent as `filename`, and the text is sent only if the file no longer exists.
    file_path: Annotated[str, StoredAs("file")]


class OutboxRepository:
    def __init__(self, db: Database, chats: ChatRepository, provenance: Provenance) -> None:
        self._db = db
        self._chats = chats
        self._provenance = provenance
        # Listeners receive a chat id after each insert, possibly inside a transaction, so they must only schedule work.
        self.listeners: list[Callable[[int], None]] = []

    def add(
        self,
        chat_id: int,
        text: str,
        *,
        is_markdown: bool = False,
        buttons: Sequence[Button] = (),
        filename: str = "",
        file_path: str = "",
        reply_to_source_id: str = "",
        message_id: int = 0,
        sources: Sequence[RowRef] = (),
        is_silent: bool = False,
    ) -> None:
        """Enqueue a message. `sources` are the rows whose text it contains: erasing one cancels the delivery."""
        with self._db.begin_transaction():
            outbound_id = self._db.insert_row(
                "outbox",
                chat=chat_id,
                text=text,
                markdown=is_markdown,
                buttons=buttons,
                filename=filename,
                file=file_path,
                reply_to=reply_to_source_id,
                message=message_id,
                silent=is_silent,
            )
            self._provenance.add(RowRef("outbox", outbound_id), sources)
        for listener in self.listeners:
            listener(chat_id)

    def add_alert(self, chat_id: int, text: str, *, subject: str, now: float, cooldown_seconds: float) -> None:
        """Enqueue an alert for the owner, unless one with this `subject` was enqueued within `cooldown_seconds`."""
        state_key = f"told-owner:{subject}"
        last_alert_at = self._db.get_state(state_key)
        # The absolute difference handles a clock that has been set back.
        if last_alert_at is None or abs(now - last_alert_at) >= cooldown_seconds:
            with self._db.begin_transaction():
                self._db.set_state(state_key, now)
                self.add(chat_id, text)

    def update_file_path(self, old_path: str, new_path: str) -> None:
        self._db.execute("UPDATE outbox SET file = ? WHERE file = ?", new_path, old_path)

    def count_pending(self) -> int:
        return int(self._db.fetch_value("SELECT count(*) FROM outbox"))

    def get_next(self, chat_id: int) -> OutboundMessage | None:
        return self._db.fetch_one(OutboundMessage, "SELECT * FROM outbox WHERE chat = ? ORDER BY id LIMIT 1", chat_id)

    def list_pending_chat_ids(self) -> list[int]:
        return self._db.fetch_column("SELECT DISTINCT chat FROM outbox")

    def mark_fragment_sent(self, outbound: OutboundMessage, source_id: str, *, is_last: bool) -> None:
        """Record that the channel accepted a fragment as `source_id`, and delete the row if `is_last` is set."""
        with self._db.begin_transaction():
            if outbound.message_id:
                self._chats.link_message(outbound.chat_id, source_id, outbound.message_id)
            self._db.execute("UPDATE outbox SET pieces_sent = pieces_sent + 1 WHERE id = ?", outbound.id)
            if is_last:
                self.delete(outbound)

    def delete(self, outbound: OutboundMessage) -> None:
        self._db.execute("DELETE FROM outbox WHERE id = ?", outbound.id)
