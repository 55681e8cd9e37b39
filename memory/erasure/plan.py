"""The target, plan and proposal of an erasure, and the repository that persists its progress."""

from dataclasses import dataclass, field
from typing import Annotated

from memory.database import Database
from memory.repositories.provenance import TableName
from runtime.serialization import StoredAs, deserialize_record, serialize_record

PROPOSAL_KEY_PREFIX = "offer "
PLAN_KEY_PREFIX = "erasure "
STARTED_ITEM_IDS_KEY = "erasures begun by"
UNPURGED_COUNT_KEY = "unscrubbed"
VACUUM_PENDING_KEY = "awaits vacuum"
MAX_PREVIOUS_ITEM_IDS = 100
REDACTED_TEXT = "(removed by /forget)"


@dataclass(frozen=True)
class ErasureTarget:
    """What to erase: one exchange, one conversation, all matches of `query` or, if none is set, the entire tenant."""

    tenant: Annotated[str, StoredAs("audience")]
    message_id: Annotated[int, StoredAs("message")] = 0
    conversation_id: Annotated[int, StoredAs("conversation")] = 0
    query: Annotated[str, StoredAs("words")] = ""
    # With `query`, this is the latest message that existed when the matches were shown to the user.
    max_message_id: Annotated[int, StoredAs("newest")] = 0

    @property
    def is_entire_tenant(self) -> bool:
        return not (self.message_id or self.conversation_id or self.query)


@dataclass
class ErasurePlan:
    """Everything that one erasure deletes or redacts. Paths are relative to the home directory.

    The plan is stored before it is executed, so that an erasure can be completed after a crash.
    """

    tenant: Annotated[str, StoredAs("audience")]
    is_entire_tenant: Annotated[bool, StoredAs("everything")] = False
    row_ids: Annotated[dict[TableName, list[int]], StoredAs("rows")] = field(default_factory=dict)
    # These messages remain in the message tree, but their text is removed.
    redacted_message_ids: Annotated[list[int], StoredAs("repetitions")] = field(default_factory=list)
    # These user replies lose only the text that they quote.
    quoting_message_ids: Annotated[list[int], StoredAs("quotations")] = field(default_factory=list)
    # These responses lose the names of the files that they cite.
    citing_message_ids: Annotated[list[int], StoredAs("citations")] = field(default_factory=list)
    checkpoint_ids: Annotated[list[int], StoredAs("checkpoints")] = field(default_factory=list)
    file_paths: Annotated[list[str], StoredAs("files")] = field(default_factory=list)
    wiki_lines: dict[str, list[str]] = field(default_factory=dict)  # The key is the path of the page.
    # These notes were removed earlier, but still appear in system prompts or prompt updates.
    revoked_notes: Annotated[list[str], StoredAs("former_notes")] = field(default_factory=list)
    summary_sentences: dict[int, list[str]] = field(default_factory=dict)  # The key is the conversation id.


@dataclass(frozen=True)
class ErasureProposal:
    """The targets that a user was asked to confirm."""

    item_id: Annotated[int, StoredAs("id")]  # The confirmation buttons carry this id of the requesting inbox item.
    targets: dict[str, ErasureTarget]  # The key is the keyword of the button.
    created_at: Annotated[float, StoredAs("made")]


class ErasureRepository:
    """Persists the stage of each erasure (proposed, started, executed, purged) in the `state` table."""

    def __init__(self, db: Database) -> None:
        self._db = db

    def save_proposal(self, tenant: str, requester: str, proposal: ErasureProposal) -> None:
        self._db.set_state(_build_proposal_key(tenant, requester), serialize_record(proposal))

    def get_proposal(self, tenant: str, requester: str) -> ErasureProposal | None:
        record = self._db.get_state(_build_proposal_key(tenant, requester))
        return deserialize_record(ErasureProposal, record) if record else None

    def delete_proposal(self, tenant: str, requester: str) -> None:
        self._db.delete_state(_build_proposal_key(tenant, requester))

    def begin_erasure(self, plan: ErasurePlan, item_id: int) -> None:
        """Store `plan` as pending, and record that the inbox item `item_id` started it.

        All proposals of the tenant are deleted, because their queries may contain erased text.
        """
        with self._db.begin_transaction():
            for key in self._db.list_state_keys(_build_proposal_key(plan.tenant, requester="")):
                self._db.delete_state(key)
            self._db.set_state(PLAN_KEY_PREFIX + plan.tenant, serialize_record(plan))
            previous_item_ids = self._db.get_state(STARTED_ITEM_IDS_KEY, [])[-MAX_PREVIOUS_ITEM_IDS:]
            self._db.set_state(STARTED_ITEM_IDS_KEY, [*previous_item_ids, item_id])

    def is_started_by_item(self, item_id: int) -> bool:
        return item_id in self._db.get_state(STARTED_ITEM_IDS_KEY, [])

    def list_pending_tenants(self) -> list[str]:
        return [key.removeprefix(PLAN_KEY_PREFIX) for key in self._db.list_state_keys(PLAN_KEY_PREFIX)]

    def get_pending_plan(self, tenant: str) -> ErasurePlan | None:
        record = self._db.get_state(PLAN_KEY_PREFIX + tenant)
        return deserialize_record(ErasurePlan, record) if record else None

    def finish_erasure(self, tenant: str) -> None:
        """Delete the tenant's pending plan and count the erasure as awaiting a purge."""
        with self._db.begin_transaction():
            self._db.delete_state(PLAN_KEY_PREFIX + tenant)
            self._db.set_state(UNPURGED_COUNT_KEY, self.count_unpurged() + 1)

    def count_unpurged(self) -> int:
        """Return the number of erasures that have finished since the last completed purge began."""
        return int(self._db.get_state(UNPURGED_COUNT_KEY, 0))

    def mark_purged(self, erasure_count: int) -> None:
        self._db.set_state(UNPURGED_COUNT_KEY, self.count_unpurged() - erasure_count)

    def is_vacuum_pending(self) -> bool:
        return bool(self._db.get_state(VACUUM_PENDING_KEY))

    def set_vacuum_pending(self, is_pending: bool) -> None:
        self._db.set_state(VACUUM_PENDING_KEY, is_pending)


def _build_proposal_key(tenant: str, requester: str) -> str:
    return f"{PROPOSAL_KEY_PREFIX}{tenant} {requester}"
