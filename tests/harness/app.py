"""Runs the whole application in the test's process, between the fake Telegram and the fake model server."""

import asyncio
import json
import shutil
import time
from contextlib import AsyncExitStack
from functools import partial
from zoneinfo import ZoneInfo

from bot.app import App
from bot.channels.telegram.runner import run_bots
from bot.settings import Settings
from engine.mlx.model import MlxModel
from runtime.services import Service
from tests.fakes import tiny_qwen
from tests.fakes.model_server import FakeModelServer, RecordedRequest
from tests.fakes.telegram import FakeTelegram
from tests.harness.polling import wait_until

OWNER_ID = 7
SECOND_USER_ID = 8
MAX_FILLER_TURNS = 400


def build_filler_text(number, char_count=600):
    """Return a message that shares no rare word with any question in the tests."""
    return f"Message {number}. " + ("The weather was mild and the river ran slowly past the town. " * 999)[:char_count]


def find_files_containing(home, word):
    """Return the paths of the files under `home` that contain the lowercase `word`, ignoring ASCII case."""
    return [str(path) for path in home.rglob("*") if path.is_file() and word.encode() in path.read_bytes().lower()]


def _format_qwen_part(part):
    """Return a scripted response part, which is text or a tool call, in Qwen's output format."""
    if isinstance(part, str):
        return part
    return tiny_qwen.format_tool_call(part["name"], **json.loads(part["arguments"]))


class AppHarness:
    """An application with its fake servers and two authorized users, of whom Ann is the owner.

    Attributes:
        settings: Overrides of the default settings, which persist across restarts.
        model_factory: An optional function that creates the model to use instead of the fake model server.
        clock_offset_seconds: The offset of the application's clock from real time.
        network: A FakeWeb, which a test must set before it enables the `web` setting.
    """

    def __init__(self, home):
        self.home = home
        self.settings = {}
        self.model_factory = None
        self.clock_offset_seconds = 0
        self.network = None
        self._app_task = None

    async def __aenter__(self):
        self._exit_stack = AsyncExitStack()
        self.telegram = await self._exit_stack.enter_async_context(FakeTelegram())
        self.model = await self._exit_stack.enter_async_context(FakeModelServer())
        self.bot = self.telegram.add_bot()
        self.ann = self.bot.get_private_user(OWNER_ID, "Ann")
        self.bob = self.bot.get_private_user(SECOND_USER_ID, "Bob")
        return self

    async def __aexit__(self, *_):
        try:
            await self.stop()
        finally:
            await self._exit_stack.aclose()

    async def start(self, **settings):
        """Start or restart the application with the additional `settings`, and return the harness."""
        await self.stop()
        self.settings |= settings
        default_settings = {
            "home": self.home,
            "timezone": ZoneInfo("UTC"),
            "api_url": self.telegram.url,
            "bot_token": self.bot.token,
            "allowed_users": [OWNER_ID, SECOND_USER_ID],
            "model_url": self.model.url,
            "embedding_model": "",
        }
        model = self.model_factory() if self.model_factory else None
        assert self.network or not self.settings.get("web"), "web=True requires harness.network to be a FakeWeb"
        self.app = App(
            Settings(**default_settings | self.settings),
            model=model,
            network=self.network,
            clock=lambda: time.time() + self.clock_offset_seconds,
        )
        self.app.request_model_load()
        self._app_task = asyncio.create_task(self.app.run(Service(run=partial(run_bots, self.app))))
        return self

    def use_mlx(self, model_directory):
        """Make the real MLX engine generate the scripts' output in Qwen's format, so that its parser is tested too."""

        def run_script(model_request):
            messages = [{"role": message.role, "content": message.text} for message in model_request.messages]
            request = RecordedRequest({"messages": messages})
            self.model.requests.append(request)
            scripts_by_kind = {"turn": self.model.script, "review": self.model.extraction_script}
            script = scripts_by_kind.get(request.kind, self.model.summary_script)
            output = script(request)
            parts = output if isinstance(output, list) else [output]
            return "".join(map(_format_qwen_part, parts))

        sampler_factory = tiny_qwen.build_scripted_sampler_factory(model_directory, run_script)
        self.model_factory = lambda: MlxModel(
            str(model_directory),
            self.home / "cache",
            context_window=self.model.context_window,
            sampler_factory=sampler_factory,
        )

    async def stop(self):
        """Stop the application if it is running, and raise its exception if it failed."""
        app_task = self._app_task
        if app_task is None:
            return
        self._app_task = None
        app_task.cancel()
        await asyncio.wait([app_task])
        if not app_task.cancelled():
            app_task.result()

    async def restore_backup(self, backup_path):
        """Follow the documented procedure: stop, replace the database with the backup, and start."""
        await self.stop()
        for path in self.home.glob("pinyon.db*"):
            path.unlink()
        shutil.copy(backup_path, self.home / "pinyon.db")
        await self.start()

    def read_all_files(self):
        """Return the concatenated contents of every file in the home directory, as lowercase Latin-1 text."""
        return b"".join(path.read_bytes() for path in self.home.rglob("*") if path.is_file()).decode("latin-1").lower()

    async def wait_until_idle(self):
        """Wait until the inbox and the outbox are empty and no background task is running."""
        await self.bot.wait_until_confirmed()
        app = self.app

        def is_idle():
            return not (
                app.store.inbox.count_open_items()
                or app.background.scheduler.tasks
                or app.store.outbox.list_pending_chat_ids()
            )

        await wait_until(is_idle, description="the application to be idle")

    async def run_turn(self, text, user=None, **content):
        """Send `text` as `user` (Ann by default), wait until idle, and return the last turn request, if any."""
        user = user or self.ann
        user.send_text(text, **content)
        await self.wait_until_idle()
        return self.model.turn_requests[-1] if self.model.turn_requests else None

    async def run_command(self, text, user=None, **content):
        """Send `text` as `user` (Ann by default), wait until idle, and return the last message received."""
        user = user or self.ann
        await self.run_turn(text, user, **content)
        return user.received_messages[-1]

    async def press_button(self, message, label, user=None):
        """Press a button as `user` (Ann by default), wait until idle, and return the last message received."""
        user = user or self.ann
        user.press_button(message, label)
        await self.wait_until_idle()
        return user.received_messages[-1]

    def get_context(self, agent="assistant", tenant="owner"):
        """Return the context of the newest active conversation between `agent` and `tenant`."""
        active_conversations = [
            conversation
            for conversation in self.app.store.conversations.list_for_tenant(tenant)
            if conversation.is_active and conversation.agent == agent
        ]
        newest_conversation = max(active_conversations, key=lambda conversation: conversation.id)
        return self.app.context.system_prompts.preview_context(newest_conversation)

    async def fill_context_until(self, should_stop, char_count=1200):
        """Send filler messages until `should_stop(context)` is true."""
        for number in range(MAX_FILLER_TURNS):
            await self.run_turn(build_filler_text(number, char_count))
            if should_stop(self.get_context()):
                return
        raise AssertionError(f"should_stop is still false after {MAX_FILLER_TURNS} turns")

    async def trigger_compactions(self, count):
        """Send filler messages until the owner's conversation has been compacted `count` more times."""
        target_count = count
        if self.app.store.conversations.list_for_tenant("owner"):
            target_count += self.get_context().segment.compaction_count
        await self.fill_context_until(lambda context: context.segment.compaction_count >= target_count)

    def write_file(self, name, text):
        """Write `text` to the path `name` in the home directory, and return the absolute path."""
        path = self.home / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text)
        return path
