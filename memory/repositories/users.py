"""The users and groups that are authorized to talk to the agents, and invitations for new users."""

import hashlib
import re
import secrets
from collections.abc import Sequence
from dataclasses import dataclass

from memory.repositories.chats import OWNER_TENANT, Chat
from memory.store import Store
from runtime.errors import UserError

INVITATION_CODE_PATTERN = re.compile(r"([0-9]{4})[ -]?([0-9]{4})")
INVITATION_TTL_SECONDS = 3600
MAX_FAILED_ATTEMPTS = 10  # This many wrong codes, from any senders, revoke every open invitation.


@dataclass(frozen=True)
class User:
    id: int
    name: str


class UserRepository:
    def __init__(self, store: Store, configured_user_ids: Sequence[int]) -> None:
        """`configured_user_ids` are always authorized. The first becomes the owner if there is none yet."""
        self._store = store
        self._db = store.db
        self._clock = store.clock
        self._configured_user_ids = tuple(configured_user_ids)
        if configured_user_ids:
            self._set_owner_if_unset(configured_user_ids[0])

    @property
    def owner_id(self) -> int | None:
        owner_id: int | None = self._db.get_state("owner")
        return owner_id

    def get_user_tenant(self, user_id: int) -> str | None:
        """Return the tenant of the user's private chats, or None if the user is not authorized."""
        is_configured = user_id in self._configured_user_ids
        if not is_configured and not self._db.fetch_value("SELECT 1 FROM people WHERE id = ?", user_id):
            return None
        return OWNER_TENANT if user_id == self.owner_id else f"user{user_id}"

    def is_authorized(self, chat: Chat, user_id: int = 0) -> bool:
        """Return whether work may run in `chat` and be sent to it, on behalf of `user_id` if that is not 0."""
        if self._store.chats.is_local(chat):
            return True
        return bool(self.get_tenant_by_address(chat.address) and (not user_id or self.get_user_tenant(user_id)))

    def is_owner(self, chat: Chat, user_id: int) -> bool:
        """Return whether work in `chat` on behalf of `user_id` is the owner's. Local chats have no user ids."""
        return chat.tenant == OWNER_TENANT or user_id == self.owner_id

    def get_tenant_by_address(self, address: int) -> str | None:
        """Return the tenant of a user or group, or None if it is not authorized. Groups have negative addresses."""
        return self.get_group_tenant(address) if address < 0 else self.get_user_tenant(address)

    def list_users(self) -> list[User]:
        stored_names = dict(self._db.execute("SELECT id, name FROM people").fetchall())
        names_by_id = dict.fromkeys(self._configured_user_ids, "") | stored_names
        return [User(user_id, name) for user_id, name in names_by_id.items()]

    def add(self, user_id: int, name: str = "") -> None:
        if not 0 < user_id < 2**63:
            raise UserError(f"{user_id} is not a Telegram user id: give a positive number, or send an invitation.")
        self._db.execute("INSERT OR REPLACE INTO people VALUES (?, ?)", user_id, name)
        self._store.notify_queue_listeners()

    def delete(self, user_id: int) -> None:
        if user_id == self.owner_id:
            raise UserError("The owner cannot be removed.")
        if user_id in self._configured_user_ids:
            raise UserError(f"{user_id} is in TELEGRAM_ALLOWED_USERS: take the id out of that setting and restart.")
        if user_id not in (user.id for user in self.list_users()):
            raise UserError(f"Nobody with the id {user_id} has been admitted.")
        self._db.execute("DELETE FROM people WHERE id = ?", user_id)

    def create_invitation(self, *, as_owner: bool = False) -> str:
        """Return a new single-use code. Only its hash is stored."""
        code = "-".join(f"{secrets.randbelow(10_000):04}" for _ in range(2))
        expires_at = self._clock() + INVITATION_TTL_SECONDS
        sql = "INSERT OR REPLACE INTO invitations VALUES (?, ?, ?, 0)"
        self._db.execute(sql, _hash_code(code), as_owner, expires_at)
        return code

    def redeem_invitation(self, code: str, user_id: int, name: str) -> bool:
        """Authorize the user and return True if `code` is valid. Text in another format is not a failed attempt."""
        if not INVITATION_CODE_PATTERN.fullmatch(code):
            return False
        with self._db.begin_transaction():
            sql = "DELETE FROM invitations WHERE expires <= ? OR guesses >= ?"
            self._db.execute(sql, self._clock(), MAX_FAILED_ATTEMPTS)
            sql = "DELETE FROM invitations WHERE digest = ? RETURNING as_owner"
            as_owner = self._db.fetch_value(sql, _hash_code(code))
            if as_owner is None:
                self._db.execute("UPDATE invitations SET guesses = guesses + 1")
                return False
            self.add(user_id, name)
            if as_owner:
                self._set_owner_if_unset(user_id)
        return True

    def get_group_tenant(self, address: int) -> str | None:
        """Return the group's tenant, or None unless the user who authorized the group is still authorized."""
        row = self._db.execute("SELECT audience, opened_by FROM groups WHERE address = ?", address).fetchone()
        return row["audience"] if row and self.get_user_tenant(row["opened_by"]) else None

    def authorize_group(self, address: int, user_id: int) -> None:
        """Authorize the group on behalf of `user_id`, if that user is authorized and the group is not."""
        if self.get_user_tenant(user_id) and not self.get_group_tenant(address):
            sql = "INSERT INTO groups VALUES (?, ?, ?) ON CONFLICT DO UPDATE SET opened_by = excluded.opened_by"
            self._db.execute(sql, address, f"group{abs(address)}", user_id)
            self._store.notify_queue_listeners()

    def migrate_group(self, old_address: int, new_address: int) -> None:
        """Move the tenant and chats of a group that has become a supergroup. The operation is idempotent."""
        with self._db.begin_transaction():
            sql = "REPLACE INTO groups SELECT ?, audience, opened_by FROM groups WHERE address = ?"
            self._db.execute(sql, new_address, old_address)
            self._db.execute("UPDATE OR IGNORE chats SET address = ? WHERE address = ?", new_address, old_address)

    def get_current_address(self, address: int) -> int:
        """Return `address`, or that of the supergroup that it has become, which is always the lower number."""
        sql = "SELECT min(address) FROM groups WHERE audience = (SELECT audience FROM groups WHERE address = ?)"
        return self._db.fetch_value(sql, address) or address

    def _set_owner_if_unset(self, user_id: int) -> None:
        if self.owner_id is None:
            self._db.set_state("owner", user_id)


def _hash_code(code: str) -> str:
    return hashlib.sha256(INVITATION_CODE_PATTERN.sub(r"\1\2", code).encode()).hexdigest()
