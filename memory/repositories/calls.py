"""Tool calls that have no result and must not be run again automatically: they await approval or have started."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Annotated, Literal

from memory.database import Database
from runtime.serialization import StoredAs

ToolCallState = Literal["asked", "approved", "declined", "started"]


@dataclass(frozen=True)
class PendingToolCall:
    id: int
    message_id: Annotated[int, StoredAs("message")]
    call_index: Annotated[int, StoredAs("position")]  # The index in the message's tool calls.
    chat_id: Annotated[int, StoredAs("chat")]
    user_id: Annotated[int, StoredAs("person")]
    state: ToolCallState
    created_at: Annotated[float, StoredAs("created")]


class ToolCallRepository:
    def __init__(self, db: Database, clock: Callable[[], float]) -> None:
        self._db = db
        self._clock = clock

    def get(self, message_id: int, call_index: int) -> PendingToolCall | None:
        sql = "SELECT * FROM calls WHERE message = ? AND position = ?"
        return self._db.fetch_one(PendingToolCall, sql, message_id, call_index)

    def list_awaiting_approval(self, chat_id: int) -> list[PendingToolCall]:
        return self._db.fetch_all(PendingToolCall, "SELECT * FROM calls WHERE chat = ? AND state = 'asked'", chat_id)

    def set_state(self, message_id: int, call_index: int, state: ToolCallState, *, chat_id: int, user_id: int) -> int:
        """Insert the call or update its state, and return its id."""
        sql = """INSERT INTO calls (message, position, chat, person, state, created) VALUES (?, ?, ?, ?, ?, ?)
                 ON CONFLICT DO UPDATE SET state = excluded.state RETURNING id"""
        return int(self._db.fetch_value(sql, message_id, call_index, chat_id, user_id, state, self._clock()))

    def delete(self, message_id: int, call_index: int) -> None:
        self._db.execute("DELETE FROM calls WHERE message = ? AND position = ?", message_id, call_index)

    def delete_for_chat(self, chat_id: int, user_id: int = 0) -> None:
        """Delete the user's pending calls in the chat, or those of all users if `user_id` is 0."""
        self._db.execute("DELETE FROM calls WHERE chat = ? AND ? IN (0, person)", chat_id, user_id)
