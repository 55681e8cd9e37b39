"""Installs tests/fixtures/released_home in a test harness that has not started.

released_home = ReleasedHome(stopped_harness)
harness = await released_home.start()
await harness.run_command("/pin", reply_to=released_home.get_telegram_message(harness.ann, "Rain is forecast."))
"""

import itertools
import shutil
import sqlite3
import time
from contextlib import closing
from pathlib import Path

from tests.fakes.telegram import FakeMessage
from tests.harness.app import OWNER_ID, SECOND_USER_ID

FIXTURE_DIRECTORY = Path(__file__).parents[1] / "fixtures" / "released_home"
FIXTURE_HOME_PATH = "/path/to/home"
LAST_USED_AT = 1_740_996_010  # 2025-03-03 10:00 UTC
UNUSED_MESSAGE_ID = 2000
SECRET = "ZQ-48151"


class ReleasedHome:
    def __init__(self, harness, *, is_relocated=False):
        """With `is_relocated`, the stored absolute paths are invalid, as in a home restored on another machine."""
        self.harness = harness
        shutil.copytree(FIXTURE_DIRECTORY / "agents", harness.home / "agents")
        dump = (FIXTURE_DIRECTORY / "pinyon.sql").read_text(encoding="utf-8")
        if not is_relocated:
            dump = dump.replace(FIXTURE_HOME_PATH, str(harness.home))
        with closing(sqlite3.connect(harness.home / "pinyon.db")) as connection:
            connection.executescript(dump)
            self._link_rows = connection.execute(
                """SELECT address, text, role, links.source_id FROM links
                   JOIN messages ON messages.id = message JOIN chats ON chats.id = chat"""
            ).fetchall()
        harness.bot.message_id_counter = itertools.count(UNUSED_MESSAGE_ID)
        group = harness.telegram.create_group(harness.bot)
        self.ann_in_group = group.get_user(OWNER_ID, "Ann")
        self.bob_in_group = group.get_user(SECOND_USER_ID, "Bob")
        self.set_clock(LAST_USED_AT)

    async def start(self, **settings):
        """Start the application, wait until it has drained its inbox and outbox, and return the harness."""
        await self.harness.start(**{"model_sees_images": True} | settings)
        await self.harness.wait_until_idle()
        return self.harness

    def set_clock(self, timestamp):
        self.harness.clock_offset_seconds = timestamp - time.time()

    def get_telegram_message(self, user, text):
        """Return the fixture's Telegram message with `text` in the chat of `user`, for use in a reply or an edit."""
        bot = self.harness.bot
        role, source_id = next(row[2:] for row in self._link_rows if row[:2] == (user.chat.id, text))
        ids_by_bot = {bot.id: int(source_id.rpartition(":")[2])}
        if role == "assistant":
            return FakeMessage(user.chat, bot.payload, 0, {"text": text}, ids_by_bot, bot=bot, date=LAST_USED_AT)
        return FakeMessage(user.chat, user.payload, 0, {"text": text}, ids_by_bot, date=LAST_USED_AT)
