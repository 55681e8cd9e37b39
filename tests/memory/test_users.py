import pytest

from memory.repositories.users import INVITATION_TTL_SECONDS, MAX_FAILED_ATTEMPTS, User, UserRepository
from memory.store import Store
from runtime.errors import UserError


@pytest.fixture
def store(tmp_path):
    store = Store(tmp_path / "pinyon.db", clock=lambda: store.now)
    store.now = 1000
    yield store
    store.db.close()


def test_no_user_is_authorized_by_default(store):
    users = UserRepository(store, [])
    assert (users.owner_id, users.get_user_tenant(7), users.list_users()) == (None, None, [])


def test_owner_is_recorded_once(store):
    UserRepository(store, [7, 8])
    users = UserRepository(store, [8, 7])
    assert users.redeem_invitation(users.create_invitation(as_owner=True), 9, "Cy")
    assert [users.get_user_tenant(user_id) for user_id in (7, 8, 9)] == ["owner", "user8", "user9"]


def test_first_invited_guest_does_not_become_owner(store):
    users = UserRepository(store, [])
    assert users.redeem_invitation(users.create_invitation(), 8, "Bob")
    assert users.redeem_invitation(users.create_invitation(as_owner=True).replace("-", " "), 7, "Ann")
    assert (users.get_user_tenant(8), users.get_user_tenant(7)) == ("user8", "owner")


def test_invitation_code_is_single_use_and_not_stored(store):
    users = UserRepository(store, [])
    code = users.create_invitation()
    assert not any(code in line or code.replace("-", "") in line for line in store.db.connection.iterdump())
    assert users.redeem_invitation(code, 7, "Ann")
    assert not users.redeem_invitation(code, 8, "Bob")


def test_invitation_code_expires(store):
    users = UserRepository(store, [])
    code = users.create_invitation()
    store.now += INVITATION_TTL_SECONDS
    assert not users.redeem_invitation(code, 7, "Ann")


@pytest.mark.parametrize(
    ("attempt_count", "is_accepted"), [(MAX_FAILED_ATTEMPTS - 1, True), (MAX_FAILED_ATTEMPTS, False)]
)
def test_failed_attempts_are_limited_and_ignore_other_text(store, attempt_count, is_accepted):
    users = UserRepository(store, [])
    code = users.create_invitation()
    wrong_code = str((int(code[0]) + 1) % 10) + code[1:]
    for attempt in range(attempt_count):
        assert not users.redeem_invitation(wrong_code, 100 + attempt, "")
        assert not users.redeem_invitation("hello", 100 + attempt, "")
    assert UserRepository(store, []).redeem_invitation(code, 7, "Ann") is is_accepted


def test_deleting_user_revokes_their_groups_and_rejects_invalid_ids(store):
    users = UserRepository(store, [7, 8])
    users.add(9, "Cy")
    users.authorize_group(-5, 9)
    assert User(9, "Cy") in users.list_users()
    assert users.get_group_tenant(-5) == "group5"
    users.delete(9)
    assert users.get_user_tenant(9) is None
    assert users.get_group_tenant(-5) is None
    users.authorize_group(-5, 8)
    assert users.get_group_tenant(-5) == "group5"
    for user_id, expected_message in [(7, "owner"), (8, "TELEGRAM_ALLOWED_USERS"), (9, "Nobody")]:
        with pytest.raises(UserError, match=expected_message):
            users.delete(user_id)
