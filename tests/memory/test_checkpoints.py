import random
from itertools import islice

from memory.repositories.chats import OWNER_TENANT
from memory.repositories.checkpoints import CheckpointRepository
from memory.store import Store


def test_abandoned_flags_match_branch_after_interrupted_update(tmp_path, monkeypatch):
    monkeypatch.setattr("memory.repositories.checkpoints.UPDATE_BATCH_SIZE", 3)
    store = Store(tmp_path / "log.db")
    checkpoints = CheckpointRepository(store)
    conversation = store.conversations.get_or_create_active(1, OWNER_TENANT, "assistant")
    rng = random.Random(1)
    latest_id = 0
    with store.db.begin_transaction():
        for _ in range(100):
            for _ in range(rng.randint(1, 6)):
                latest_id = store.messages.append_message(conversation, "user", "hello")
            head_id = rng.randint(max(latest_id - 30, 0), latest_id)
            store.conversations.update(conversation, head_id=head_id)

            # Interrupt one update after a random number of batches, then run another to completion.
            list(islice(checkpoints.update_abandoned_flags(conversation.id), rng.randint(0, 20)))
            list(checkpoints.update_abandoned_flags(conversation.id))

            messages = store.messages.iter_for_conversation(conversation)
            live_ids = [message.id for message in messages if not message.is_abandoned]
            assert live_ids == store.messages.list_branch_ids(head_id, 0)


def test_abandoned_message_has_no_copies(tmp_path):
    store = Store(tmp_path / "log.db")
    conversation = store.conversations.get_or_create_active(1, OWNER_TENANT, "assistant")
    message_id = store.messages.append_message(conversation, "user", "hello")
    CheckpointRepository(store).rewind_conversation(conversation, 0, 0)
    (message,) = store.messages.get_many(OWNER_TENANT, [message_id])
    assert message.is_abandoned
    assert store.messages.list_copy_ids(message) == []
