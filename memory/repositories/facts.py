"""The history of the lines that Pinyon added to or removed from profiles, used for undo, erasure and deduplication."""

from dataclasses import dataclass
from typing import Annotated, Literal

from memory.database import Database
from memory.repositories.provenance import RowRef
from runtime.serialization import StoredAs

FactState = Literal["current", "replaced", "retired", "undone"]

LAST_NOTICE_ID_KEY = "profile notices"


@dataclass(frozen=True)
class Fact:
    id: int
    tenant: Annotated[str, StoredAs("audience")]
    line: str
    # The message from which the fact was extracted, or 0 if it was added manually or merged by an earlier release.
    message_id: Annotated[int, StoredAs("message")]
    quote: str
    state: FactState
    # The fact that replaced this one.
    successor_id: Annotated[int, StoredAs("successor")]
    # The notice that reported the latest change: None while one is pending, and 0 if the change needs none.
    notice_id: Annotated[int | None, StoredAs("notice")]

    @property
    def ref(self) -> RowRef:
        return RowRef("facts", self.id)


class FactRepository:
    def __init__(self, db: Database) -> None:
        self._db = db

    def list_for_tenant(self, tenant: str) -> list[Fact]:
        return self._db.fetch_all(Fact, "SELECT * FROM facts WHERE audience = ? ORDER BY id", tenant)

    def list_unnotified(self, tenant: str) -> list[Fact]:
        sql = (
            "SELECT * FROM facts WHERE audience = ? AND notice IS NULL AND state IN ('current', 'retired') ORDER BY id"
        )
        return self._db.fetch_all(Fact, sql, tenant)

    def add(self, tenant: str, line: str, message_id: int = 0, quote: str = "") -> Fact:
        fact_id = self._db.insert_row("facts", audience=tenant, line=line, message=message_id, quote=quote)
        return Fact(fact_id, tenant, line, message_id, quote, "current", successor_id=0, notice_id=None)

    def set_state(self, fact: Fact, state: FactState, *, successor_id: int = 0) -> None:
        """Change the state of `fact`.

        Only "retired" needs a notice. Any other change is reported with the successor, or was made by the user.
        """
        notice_id = None if state == "retired" else 0
        self._db.update_row("facts", fact.id, state=state, successor=successor_id, notice=notice_id)

    def mark_notified(self, facts: list[Fact]) -> int:
        """Assign `facts` to a new notice, and return its id."""
        notice_id = int(self._db.get_state(LAST_NOTICE_ID_KEY, 0)) + 1
        self._db.set_state(LAST_NOTICE_ID_KEY, notice_id)
        for fact in facts:
            self._db.update_row("facts", fact.id, notice=notice_id)
        return notice_id
