"""Configuration and chat helpers that the randomized end-to-end tests share.

The environment variables SECRETS_TEST_SEEDS and SECRETS_TEST_STEPS set the number of runs of each test and the number
of steps in each run. SECRETS_TEST_FIRST_SEED sets the first seed.
"""

import asyncio
import os
from contextlib import asynccontextmanager, contextmanager, suppress

from tests.harness.app import OWNER_ID, SECOND_USER_ID
from tests.harness.polling import POLL_INTERVAL_SECONDS

FIRST_SEED = int(os.environ.get("SECRETS_TEST_FIRST_SEED", 0))
SEEDS = range(FIRST_SEED, FIRST_SEED + int(os.environ.get("SECRETS_TEST_SEEDS", 2)))
STEP_COUNT = int(os.environ.get("SECRETS_TEST_STEPS", 40))
UNAUTHORIZED_USER_ID = 99
CONSONANTS = "bcdfghkmnprtvwxz"  # A string of them is in no lexicon.


def create_tenant_users(harness):
    """Return a user for each of three tenants: the owner, a second user, and a group in which the owner speaks."""
    group = harness.telegram.create_group(harness.bot, supergroup=True)
    return {
        "owner": harness.ann,
        f"user{SECOND_USER_ID}": harness.bob,
        f"group{abs(group.id)}": group.get_user(OWNER_ID, "Ann"),
    }


def is_in_group(user):
    return user.chat.payload["type"] != "private"


def list_bot_messages(user):
    """Return every message that a bot has sent to the chat of `user`, including silent ones."""
    return [message for message in user.chat.messages if message.bot]


@contextmanager
def annotate_failure(action_log):
    """Add `action_log` to an exception that the block raises."""
    try:
        yield
    except Exception as error:
        error.add_note("\n".join(["Actions:", *map(str, action_log)]))
        raise


@asynccontextmanager
async def answer_approval_requests(users_by_tenant, should_approve):
    """Press Approve or Decline on each approval request, as `should_approve(tenant, message)` decides."""
    answered_messages = set()

    async def poll_chats():
        while True:
            for tenant, user in users_by_tenant.items():
                for message in user.chat.messages:
                    if message not in answered_messages and "Approve" in message.buttons:
                        answered_messages.add(message)
                        user.press_button(message, "Approve" if should_approve(tenant, message) else "Decline")
            await asyncio.sleep(POLL_INTERVAL_SECONDS)

    task = asyncio.create_task(poll_chats())
    try:
        yield
    finally:
        task.cancel()
        with suppress(asyncio.CancelledError):
            await task
