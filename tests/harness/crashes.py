"""Crashes at a chosen write step, which is a file system call or a commit to the main database.

Usage: python -m tests.harness.crashes TRIGGER_PATH

This runs the daemon. Once TRIGGER_PATH exists, the daemon skips the number of steps in that file, starting at the next
file system call, and sends itself SIGKILL.
"""

import asyncio
import os
import shutil
import signal
import sqlite3
import sys
import threading
from contextlib import closing
from pathlib import Path

from bot.cli import main
from tests.harness.daemon import DaemonProcess
from tests.harness.polling import wait_until

FILE_SYSTEM_FUNCTION_NAMES = ("fsync", "link", "rename", "replace", "unlink")


class CrashTrigger:
    """Counts write steps while it is armed, and calls `crash` before the chosen one."""

    def __init__(self, crash):
        self._crash = crash
        self.disarm()

    def arm(self, skip_count, *, starts_at_file_step):
        self._remaining_count = skip_count
        self._is_counting = not starts_at_file_step

    def disarm(self):
        self._remaining_count = None

    def count_step(self, *, is_file_step):
        if self._remaining_count is None:
            return
        self._is_counting |= is_file_step
        self._remaining_count -= self._is_counting
        if self._remaining_count < 0:
            self.disarm()
            self._crash()


def install_step_hook(set_attribute, on_step):
    """Call `on_step(is_file_step=...)` before each write step. It applies to connections that are opened later."""
    original_connect = sqlite3.connect

    def wrap_function(function):
        def call_after_hook(*arguments, **options):
            on_step(is_file_step=True)
            return function(*arguments, **options)

        return call_after_hook

    def connect_with_hook(database, *arguments, **options):
        connection = original_connect(database, *arguments, **options)

        def trace_statement(sql):
            is_autocommit = sql.startswith(("INSERT", "UPDATE", "DELETE")) and not connection.in_transaction
            if is_autocommit or sql.startswith("COMMIT"):
                on_step(is_file_step=False)

        if str(database).endswith("pinyon.db"):
            connection.set_trace_callback(trace_statement)
        return connection

    set_attribute(sqlite3, "connect", connect_with_hook)
    for name in FILE_SYSTEM_FUNCTION_NAMES:
        set_attribute(os, name, wrap_function(getattr(os, name)))


class InProcessCrasher:
    """Simulates SIGKILL for an `AppHarness`, which must start after this object is created.

    At the chosen step, it copies the home directory and makes Telegram reject every request. The application then
    restarts from the copy, so nothing that it did after that step has any effect.
    """

    def __init__(self, harness, monkeypatch):
        self._harness = harness
        self._snapshot_directory = harness.home.with_name("snapshot")
        self._loop = asyncio.get_running_loop()
        self._has_crashed = asyncio.Event()
        self._trigger = CrashTrigger(self._crash)
        install_step_hook(monkeypatch.setattr, self._trigger.count_step)

    def schedule_crash(self, rng):
        starts_at_file_step = rng.random() < 0.7
        self._trigger.arm(rng.randrange(10 if starts_at_file_step else 20), starts_at_file_step=starts_at_file_step)

    async def wait_until_idle(self):
        """Wait until the application is idle, restarting it if it crashes. Return whether it crashed."""
        harness = self._harness
        idle_task = asyncio.create_task(harness.wait_until_idle())
        crash_task = asyncio.create_task(self._has_crashed.wait())
        await asyncio.wait([idle_task, crash_task], return_when=asyncio.FIRST_COMPLETED)
        self._trigger.disarm()
        crash_task.cancel()
        if not self._has_crashed.is_set():
            await idle_task
            return False
        idle_task.cancel()
        await harness.stop()
        shutil.rmtree(harness.home)
        self._snapshot_directory.rename(harness.home)
        self._has_crashed.clear()
        harness.bot.fault_hook = None
        await harness.start()
        await wait_until_polling(harness.bot)
        await harness.wait_until_idle()
        return True

    def _crash(self):
        if threading.current_thread() is threading.main_thread():
            self._take_snapshot()
            return

        async def take_snapshot_on_loop():  # The event loop must not write while the home directory is copied.
            self._take_snapshot()

        asyncio.run_coroutine_threadsafe(take_snapshot_on_loop(), self._loop).result()

    def _take_snapshot(self):
        self._harness.bot.fault_hook = lambda method, parameters: "502"
        shutil.copytree(self._harness.home, self._snapshot_directory, ignore=shutil.ignore_patterns("*.sock", "*-shm"))
        self._has_crashed.set()


class KilledDaemon(DaemonProcess):
    """A real daemon that sends itself SIGKILL inside a write. It has the methods of `InProcessCrasher`."""

    def __init__(self, harness, **settings):
        super().__init__(harness.home, harness.telegram, harness.bot, harness.model, **settings)
        self._bot = harness.bot
        self._trigger_path = harness.home.with_name("crash_trigger")

    async def start(self):
        self.home.mkdir(parents=True, exist_ok=True)
        command = [sys.executable, "-m", __name__, self._trigger_path]
        self.process = await asyncio.create_subprocess_exec(
            *command, env=self.env, cwd=self.home, stdin=asyncio.subprocess.DEVNULL
        )
        await wait_until_polling(self._bot)

    def schedule_crash(self, rng):
        partial_path = self._trigger_path.with_suffix(".partial")
        partial_path.write_text(str(rng.randrange(8)))
        partial_path.replace(self._trigger_path)

    async def wait_until_idle(self):
        """Wait until the daemon is idle, restarting it if it was killed. Return whether it was killed."""
        await wait_until(lambda: self.process.returncode is not None or self._is_idle())
        self._trigger_path.unlink(missing_ok=True)
        if self.process.returncode is None:
            return False
        assert self.process.returncode == -signal.SIGKILL
        await self.start()
        await wait_until(self._is_idle)
        return True

    def _is_idle(self):
        if self._bot.updates:
            return False
        sql = "SELECT (SELECT count(*) FROM inbox WHERE incoming IS NOT NULL) + (SELECT count(*) FROM outbox)"
        with closing(sqlite3.connect(f"file:{self.home}/pinyon.db?mode=ro", uri=True)) as connection:
            return connection.execute(sql).fetchone() == (0,)


async def wait_until_polling(bot):
    """Wait for the next request for updates, which an application sends once it has recovered from a crash."""
    poll_count = bot.call_counts["getUpdates"]
    await wait_until(lambda: bot.call_counts["getUpdates"] > poll_count, description="a getUpdates request")


def run_daemon(trigger_path):
    trigger = CrashTrigger(lambda: os.kill(os.getpid(), signal.SIGKILL))
    is_armed = False

    def count_step(*, is_file_step):
        nonlocal is_armed
        if not trigger_path.exists():
            is_armed = False
            trigger.disarm()
        elif not is_armed:
            is_armed = True
            trigger.arm(int(trigger_path.read_text()), starts_at_file_step=True)
        trigger.count_step(is_file_step=is_file_step)

    install_step_hook(setattr, count_step)
    sys.argv[1:] = ["run"]
    main()


if __name__ == "__main__":
    run_daemon(Path(sys.argv[1]))
