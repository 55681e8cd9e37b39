"""Installs tests/fixtures/released_home_4731bb3 in a test harness that has not started."""

import itertools
import json
import os
import shutil
import sqlite3
import sys
import time
from contextlib import closing
from pathlib import Path

from tests.fakes.telegram import FakeMessage

FIXTURE_DIRECTORY = Path(__file__).parents[1] / "fixtures" / "released_home_4731bb3"
OPENED_AT = 1_772_447_520  # 2026-03-02 10:32 UTC, less than two minutes after the crash
UNUSED_MESSAGE_ID = 2000
USER_IDS = {"Ann": 7, "Bob": 8, "Carol": 9, "Dave": 10, "Erin": 11, "Frank": 12}
PENDING_ATTACHMENT_ID = "file15"


def load_fixture_json(name):
    return json.loads((FIXTURE_DIRECTORY / name).read_text(encoding="utf-8"))


class CrashedHome:
    """The home that commit 4731bb3 left in a crash, and the Telegram chats that belong to it."""

    def __init__(self, harness):
        self.harness = harness
        self._install_files()
        self.users = {name: harness.bot.get_private_user(user_id, name) for name, user_id in USER_IDS.items()}
        self.users["Ann in group"] = harness.telegram.create_group(harness.bot).get_user(USER_IDS["Ann"], "Ann")
        harness.bot.message_id_counter = itertools.count(UNUSED_MESSAGE_ID)
        harness.telegram.id_counter = itertools.count(UNUSED_MESSAGE_ID)
        harness.telegram.files[PENDING_ATTACHMENT_ID] = b"Bake the quince for ninety minutes.\n"
        harness.model.context_window = 32_000
        harness.settings |= {"model_sees_images": True, "allowed_users": list(USER_IDS.values())}
        self.set_clock(OPENED_AT)

    def _install_files(self):
        home = self.harness.home
        shutil.copytree(FIXTURE_DIRECTORY / "home", home)
        for path in home.rglob("*"):
            os.utime(path, (OPENED_AT, OPENED_AT))  # File listings and exports contain mtimes.
        with closing(sqlite3.connect(home / "pinyon.db")) as connection:
            connection.executescript((FIXTURE_DIRECTORY / "pinyon.sql").read_text(encoding="utf-8"))
        server = {"command": sys.executable, "args": [str(Path(__file__).parents[1] / "fakes/mcp_server.py"), "stdio"]}
        self.harness.write_file("mcp.json", json.dumps({"mcpServers": {"lab": server}}))

    def allow_external_tools_for_carol(self):
        """Perform the documented upgrade step, without which only the owner may use the operator's MCP tools."""
        path = self.harness.home / "agents/operator/persona.md"
        path.write_text(path.read_text().replace("---\n", f"---\nusers: {USER_IDS['Carol']}\n", 1))

    async def start_and_drain_inbox(self):
        """Start the application and approve Carol's pending tool call, which would keep the inbox open."""
        await self.harness.start()
        await self.press_stored_button("Carol", "wants to run", "Approve")

    def set_clock(self, timestamp):
        self.harness.clock_offset_seconds = timestamp - time.time()

    def query_database(self, sql):
        with closing(sqlite3.connect(self.harness.home / "pinyon.db")) as connection:
            return connection.execute(sql).fetchall()

    async def send_message(self, user_name, text):
        """Send `text` with a fixed date, and return the last model request."""
        self.set_clock(OPENED_AT)
        return await self.harness.run_turn(text, self.users[user_name], date=OPENED_AT)

    async def press_stored_button(self, user_name, text_fragment, label):
        """Press `label` on the message containing `text_fragment` that the release sent, and return the reply."""
        user = self.users[user_name]
        bot = self.harness.bot
        (stored_message,) = (
            message
            for message in load_fixture_json("sent_buttons.json")
            if message["chat"] == user.chat.id and text_fragment in message["text"]
        )
        keyboard = [[{"text": label, "callback_data": stored_message["buttons"][label]}]]
        content = {"text": stored_message["text"], "reply_markup": {"inline_keyboard": keyboard}}
        message = FakeMessage(
            user.chat, bot.payload, 0, content, {bot.id: stored_message["message_id"]}, bot=bot, date=OPENED_AT
        )
        return await self.harness.press_button(message, label, user)
